//! What a monitor says to the agent, an `exec` or an attached `run`, and what it hears from them.

use std::io::ErrorKind;
use std::os::unix::net::UnixListener;
use std::time::Duration;

use anyhow::Result;
use nix::sys::signal::SigSet;
use nix::sys::signalfd::{SfdFlags, SignalFd};
use rustix::process::Signal;

use crate::container::{Ending, Reason};
use crate::executor::child::Errand;
use crate::executor::protocol::{Command, Event, Started, VERSION};
use crate::executor::streams::Streams;
use crate::wire::Channel;

use super::{Monitor, hung_up, readers};

const READER_SEARCH_LIMIT: Duration = Duration::from_secs(1);

/// Everybody that a monitor talks to.
pub struct Peers {
    /// The agent, or `exec`. A new agent's connection replaces the old one's.
    pub(super) link: Option<Channel>,
    /// The container does not outlive an `exec`.
    pub(super) for_exec: bool,
    pub listener: Option<UnixListener>,
    pub streams: Streams,
    pub(super) children: SignalFd,
}

impl Peers {
    pub fn new(link: Channel, for_exec: bool) -> Result<Self> {
        link.stream().set_nonblocking(true)?;
        let signals = SigSet::from(nix::sys::signal::SIGCHLD);
        // Where the caller ignored SIGCHLD, the kernel would discard our child's status.
        crate::sys::default_action(libc::SIGCHLD);
        let children =
            SignalFd::with_flags(&signals, SfdFlags::SFD_CLOEXEC | SfdFlags::SFD_NONBLOCK)?;
        Ok(Self {
            link: Some(link),
            for_exec,
            listener: None,
            streams: Streams::default(),
            children,
        })
    }

    pub(super) fn tell(&mut self, event: &Event) {
        // Events are few and small, so the socket always has room. A dead link shows up in `poll`.
        let _ = self.link.as_mut().map(|link| link.send(event));
    }

    /// Says how the container ended, and stays until an attached `run` has all of its output.
    pub fn part(mut self, ending: Ending) {
        let ended = Event::Ended(ending);
        self.tell(&ended);
        (self.link, self.listener) = (None, None);
        if let Some(client) = &mut self.streams.client {
            let _ = client.channel.stream().set_nonblocking(false);
            let _ = client.channel.send(&ended);
        }
    }
}

impl Monitor<'_> {
    pub(super) fn started(&self) -> Event {
        let made = &self.container.made;
        Event::Started(Started {
            version: VERSION,
            pid: self.container.pid,
            cgroup: made.cgroup.clone(),
            started_at_ms: made.started_at_ms,
            finds_readers: true,
        })
    }

    pub(super) fn greet_link(&mut self) {
        self.peers.tell(&self.started());
        if self.kill_at.is_some() {
            self.peers.tell(&Event::Stopping);
        }
    }

    pub(super) fn accept(&mut self) {
        if let Some(Ok((socket, _))) = self.peers.listener.as_ref().map(UnixListener::accept)
            && socket.set_nonblocking(true).is_ok()
        {
            self.peers.link = Some(Channel::new(socket));
            if self.has_started() {
                self.greet_link();
            }
        }
    }

    pub(super) fn hear_link(&mut self) {
        let (commands, open) = self
            .peers
            .link
            .as_mut()
            .map_or((Vec::new(), true), commands);
        commands.into_iter().for_each(|command| self.obey(command));
        if !open {
            self.peers.link = None;
            if self.peers.for_exec {
                self.stop(Reason::Killed, None, Duration::ZERO);
            }
        }
    }

    pub(super) fn hear_client(&mut self) {
        let Some(client) = &mut self.peers.streams.client else {
            return;
        };
        let (commands, open) = commands(&mut client.channel);
        commands.into_iter().for_each(|command| self.obey(command));
        match open {
            true => self.flush_client(),
            false => self.lose_client(),
        }
    }

    pub(super) fn flush_client(&mut self) {
        let flushed = self
            .peers
            .streams
            .client
            .as_mut()
            .map(|client| client.channel.flush());
        if flushed.is_some_and(|flushed| {
            flushed.is_err_and(|error| error.kind() != ErrorKind::WouldBlock)
        }) {
            self.lose_client();
        }
    }

    /// A job goes on into its log, unless it had a terminal, which the kernel has now hung up.
    pub(super) fn lose_client(&mut self) {
        self.peers.streams.client = None;
        self.resume();
        if self.has_terminal && self.cause.is_none() && !self.main_has_ended() {
            self.cause = Some(hung_up());
            self.begin_stopping(Some(Signal::HUP), self.container.made.limits.grace.0);
        }
    }

    /// Waits for `run` to take what it has been sent, so that one which only asks cannot make us grow.
    pub(super) fn report_reader(&mut self) {
        let is_held_up = self.peers.streams.is_held_up();
        if let Some(pipe) = self.reader_wanted.take_if(|_| !is_held_up) {
            let answer = Event::Reader(self.has_reader(pipe));
            if let Some(client) = &mut self.peers.streams.client {
                let _ = client.channel.queue(&answer);
            }
        }
    }

    /// Where that cannot be found out the answer is yes, so that the job is never left without its input.
    fn has_reader(&self, pipe: u64) -> bool {
        let pids = self.processes();
        let search = || readers::any_waits_for(&pids, pipe);
        if self.container.made.cgroup.dirs.is_empty() {
            // Only our own children are known.
            return true;
        }
        if !nix::unistd::geteuid().is_root() {
            // Without privileges, Yama lets only an ancestor of the job look.
            return search();
        }
        // The search reads the job's memory, which can hang on a file server.
        let errand = Errand {
            what: "looking for a reader",
            time_limit: READER_SEARCH_LIMIT,
            advice: "",
            cgroup: Default::default(),
        };
        errand.run(|| Ok(search())).unwrap_or(true)
    }

    pub(super) fn obey(&mut self, command: Command) {
        match command {
            Command::Stop => self.stop(Reason::Killed, None, self.container.made.limits.grace.0),
            Command::Preempt(grace) => {
                let why = "preempted, because another pool was under its share";
                self.stop(Reason::Preempted, Some(why.into()), grace.0)
            }
            Command::Signal(number) => Signal::from_named_raw(number)
                .into_iter()
                .for_each(|signal| self.pass_on(signal)),
            Command::Typed(number) => Signal::from_named_raw(number)
                .into_iter()
                .for_each(|signal| self.note_signal(signal)),
            Command::LimitGrace(most) => self.limit_grace(most),
            Command::Suspend => self.suspend(),
            Command::Resume => self.resume(),
            Command::FindReader { pipe } => self.reader_wanted = Some(pipe),
            Command::WatchOutput(past) if self.peers.streams.logged() > past => {
                self.peers.tell(&Event::Output)
            }
            Command::WatchOutput(past) => self.output_watch = Some(past),
            Command::Close(stream) => self.peers.streams.close(stream),
            Command::Measure => {
                let gauges = self.gauges(&self.processes());
                self.peers.tell(&Event::Measured(gauges))
            }
        }
    }
}

/// The commands that have arrived, and whether the channel is still open. A peer that never stops
/// talking gets a turn like anything else.
fn commands(channel: &mut Channel) -> (Vec<Command>, bool) {
    let open = channel
        .fill()
        .map_or_else(|error| error.kind() == ErrorKind::WouldBlock, |()| true);
    let mut commands = Vec::new();
    loop {
        match channel.take_frame(|_, body| serde_json::from_slice::<Command>(body)) {
            Ok(Some(command)) => commands.extend(command),
            Ok(None) => return (commands, open),
            Err(_) => return (commands, false),
        }
    }
}
