//! Watches one container until it is empty: the time limit, OOM kills, the stop sequence and its output.

mod finish;
mod leftovers;
mod peers;
mod readers;
mod stop;

use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, OwnedFd};
use std::time::{Duration, Instant};

use anyhow::Result;
use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::process::{Signal, WaitOptions, WaitStatus};

use super::logs::Stream;
use super::protocol::Event;
use super::record::Made;
use super::tree::Tree;
use super::watcher::{self, Sighting};
use crate::cgroup::{Cgroup, OomWatch};
use crate::container::{ContainerId, Ending, Gauges, OomKill, OomPolicy, Reason};
use crate::folder::Folder;
use crate::wire::Channel;

use leftovers::Leftovers;
pub(super) use peers::Peers;

/// How often to look for a container's last processes. Those that are not our descendants end unannounced.
const EMPTY_CHECK: Duration = Duration::from_millis(200);
const WATCHER_RETRY: Duration = Duration::from_secs(1);

pub(super) fn monotonic_ms() -> u64 {
    let now = rustix::time::clock_gettime(rustix::time::ClockId::Monotonic);
    now.tv_sec as u64 * 1000 + now.tv_nsec as u64 / 1_000_000
}

/// Pauses that double from a millisecond to a second.
fn backoff() -> impl Iterator<Item = Duration> {
    (0..=10).map(|doublings| Duration::from_millis(1 << doublings))
}

/// Removes a cgroup whose processes have been killed. It stays busy until the last has quite gone.
pub(super) fn remove_when_empty(cgroup: &Cgroup) -> Result<()> {
    for pause in backoff() {
        if cgroup.remove().is_ok() {
            return Ok(());
        }
        cgroup.kill();
        std::thread::sleep(pause);
    }
    cgroup.remove()
}

/// The command's own process.
pub(super) enum Main {
    /// `report` closes at the exec, or says why there was none.
    Child {
        report: Option<File>,
        own_session: bool,
    },
    /// Started by a monitor that died. Without a pidfd it has ended.
    Adopted { pidfd: Option<OwnedFd> },
}

pub(super) struct Container {
    pub made: Made,
    pub pid: i32,
    pub main: Main,
    pub oom: Option<OomWatch>,
    pub id: ContainerId,
}

#[derive(Clone, Copy)]
enum Wake {
    Children,
    Report,
    MainGone,
    Oom,
    Watcher,
    Listener,
    Link,
    Client,
    Pipe(Stream),
}

pub(super) struct Monitor<'a> {
    folder: &'a Folder,
    tree: &'a Tree,
    container: Container,
    peers: &'a mut Peers,
    status: Option<WaitStatus>,
    /// Why we ended the container, if we did.
    cause: Option<(Reason, Option<String>)>,
    oom_kill: Option<OomKill>,
    time_is_up: Option<Instant>,
    /// When to send KILL, or to send it again. Set from the start of the stop sequence on.
    kill_at: Option<Instant>,
    kills_sent: usize,
    had_grace: bool,
    /// A signal to end that the job has been sent. Of several, TERM counts, because every process got it.
    interrupted_by: Option<Signal>,
    /// Whether Ctrl-Z has stopped the container's processes.
    suspended: bool,
    /// Set while what the command left running may finish on its own.
    leftovers: Option<Leftovers>,
    /// What the ending is to say of processes that we had to stop or kill.
    notes: Vec<String>,
    /// When to look for an announced OOM kill again, and how often we have.
    oom_recheck: Option<(Instant, usize)>,
    output_watch: Option<u64>,
    /// The pipe of a [`super::protocol::Command::FindReader`] that has not been answered.
    reader_wanted: Option<u64>,
    has_terminal: bool,
    watcher: Option<Channel>,
    /// When to replace a watcher that has died.
    watch_again_at: Option<Instant>,
    /// What the watcher saw last.
    seen: Gauges,
}

impl<'a> Monitor<'a> {
    pub fn new(
        folder: &'a Folder,
        tree: &'a Tree,
        container: Container,
        peers: &'a mut Peers,
    ) -> Self {
        let made = &container.made;
        let elapsed =
            Duration::from_millis(monotonic_ms().saturating_sub(made.started_monotonic_ms + 1));
        let time_is_up = made
            .limits
            .time
            .map(|limit| Instant::now() + limit.0.saturating_sub(elapsed));
        Self {
            has_terminal: peers
                .streams
                .client
                .as_ref()
                .is_some_and(|client| client.hello.tty),
            folder,
            tree,
            container,
            peers,
            status: None,
            cause: None,
            oom_kill: None,
            time_is_up,
            kill_at: None,
            kills_sent: 0,
            had_grace: false,
            interrupted_by: None,
            suspended: false,
            leftovers: None,
            notes: Vec::new(),
            oom_recheck: None,
            output_watch: None,
            reader_wanted: None,
            watcher: None,
            watch_again_at: None,
            seen: Gauges::default(),
        }
    }

    pub fn run(mut self) -> Ending {
        if self.has_started() {
            self.greet_link();
            self.start_watcher();
        }
        // Commands may have come in the same read as the order.
        self.hear_link();
        self.hear_client();
        while !(self.main_has_ended() && self.processes().is_empty()) {
            if self.main_has_ended() && self.kill_at.is_none() {
                self.attend_to_leftovers();
            }
            for wake in self.wait() {
                self.handle(wake);
            }
            self.keep_time();
            self.report_reader();
            if self
                .output_watch
                .take_if(|past| self.peers.streams.logged() > *past)
                .is_some()
            {
                self.peers.tell(&Event::Output);
            }
        }
        self.finish()
    }

    fn has_started(&self) -> bool {
        !matches!(
            self.container.main,
            Main::Child {
                report: Some(_),
                ..
            }
        )
    }

    fn main_has_ended(&self) -> bool {
        self.status.is_some() || matches!(self.container.main, Main::Adopted { pidfd: None })
    }

    fn wait(&self) -> Vec<Wake> {
        let peers = &*self.peers;
        let readable = |fd| PollFd::from_borrowed_fd(fd, PollFlags::IN);
        let mut sources = vec![(Wake::Children, readable(peers.children.as_fd()))];
        match &self.container.main {
            Main::Child {
                report: Some(report),
                ..
            } => sources.insert(0, (Wake::Report, readable(report.as_fd()))),
            Main::Adopted { pidfd: Some(pidfd) } => {
                sources.push((Wake::MainGone, readable(pidfd.as_fd())))
            }
            _ => {}
        }
        sources.extend(
            self.container
                .oom
                .as_ref()
                .map(|oom| (Wake::Oom, oom.poll_fd())),
        );
        sources.extend(
            self.watcher
                .as_ref()
                .map(|watcher| (Wake::Watcher, readable(watcher.as_fd()))),
        );
        sources.extend(
            peers
                .link
                .as_ref()
                .map(|link| (Wake::Link, readable(link.as_fd()))),
        );
        sources.extend(
            peers
                .listener
                .as_ref()
                .map(|listener| (Wake::Listener, readable(listener.as_fd()))),
        );
        let held_up = peers.streams.is_held_up();
        if let Some(client) = &peers.streams.client {
            let flags = if held_up {
                PollFlags::IN | PollFlags::OUT
            } else {
                PollFlags::IN
            };
            sources.push((Wake::Client, PollFd::new(&client.channel, flags)));
        }
        // `run` hears of the start before any output, because descriptors go with that message.
        if !held_up && self.has_started() {
            sources.extend(
                peers
                    .streams
                    .pipes()
                    .map(|(stream, pipe)| (Wake::Pipe(stream), readable(pipe))),
            );
        }

        let timers = [
            self.time_is_up,
            self.kill_at,
            self.watch_again_at,
            self.main_has_ended().then(|| Instant::now() + EMPTY_CHECK),
            self.oom_recheck.map(|(at, _)| at),
        ];
        let timeout = timers
            .into_iter()
            .flatten()
            .min()
            .map(|at| at.saturating_duration_since(Instant::now()));
        let timeout = timeout.and_then(|timeout| Timespec::try_from(timeout).ok());
        let (wakes, mut fds): (Vec<Wake>, Vec<PollFd>) = sources.into_iter().unzip();
        let _ = rustix::event::poll(&mut fds, timeout.as_ref());
        let ready = wakes
            .into_iter()
            .zip(fds)
            .filter(|(_, fd)| !fd.revents().is_empty());
        ready.map(|(wake, _)| wake).collect()
    }

    fn handle(&mut self, wake: Wake) {
        match wake {
            Wake::Children => self.reap(),
            Wake::Report => self.hear_report(),
            Wake::MainGone => self.container.main = Main::Adopted { pidfd: None },
            Wake::Oom => {
                let early = self
                    .container
                    .oom
                    .as_ref()
                    .is_some_and(OomWatch::announces_early);
                self.oom_recheck = early.then(|| (Instant::now(), 0));
                self.check_oom();
            }
            Wake::Watcher => self.hear_watcher(),
            Wake::Listener => self.accept(),
            Wake::Link => self.hear_link(),
            Wake::Client => self.hear_client(),
            Wake::Pipe(stream) => {
                self.peers.streams.pump(self.folder, stream);
                self.flush_client();
            }
        }
    }

    fn reap(&mut self) {
        while let Ok(Some(_)) = self.peers.children.read_signal() {}
        while let Ok(Some((pid, status))) = rustix::process::wait(WaitOptions::NOHANG) {
            if pid.as_raw_pid() == self.container.pid && self.status.is_none() {
                self.hear_report();
                self.status = Some(status);
            }
        }
    }

    fn hear_report(&mut self) {
        let Main::Child { report, .. } = &mut self.container.main else {
            return;
        };
        let Some(report) = report.take() else { return };
        match io::read_to_string(report) {
            Ok(cause) if !cause.is_empty() => {
                self.cause = Some((Reason::LaunchFailed, Some(cause)))
            }
            _ => {
                self.greet_link();
                let started = self.started();
                if let Some(mut client) = self.peers.streams.client.take() {
                    let pipes: Vec<_> = self.peers.streams.pipes().map(|(_, pipe)| pipe).collect();
                    let _ = client.channel.send_with(&started, &pipes);
                    self.peers.streams.client = Some(client);
                }
            }
        }
        if self.peers.for_exec {
            // The streams were only ours to pass on; a reader must see their end when the command's close.
            if let Ok(null) = File::options().read(true).write(true).open("/dev/null") {
                let _ = (
                    rustix::stdio::dup2_stdin(&null),
                    rustix::stdio::dup2_stdout(&null),
                    rustix::stdio::dup2_stderr(&null),
                );
            }
        }
        self.start_watcher();
    }

    fn start_watcher(&mut self) {
        let Container { id, made, .. } = &self.container;
        match watcher::start(self.folder, self.tree, id.as_str(), &made.grant) {
            Ok(watcher) => self.watcher = watcher,
            Err(_) => self.watch_again_at = Some(Instant::now() + WATCHER_RETRY),
        }
    }

    fn hear_watcher(&mut self) {
        while let Some(watcher) = &mut self.watcher {
            match watcher.receive() {
                Ok(Sighting { gauges, breach }) => {
                    let peak_gpu_memory_bytes = gauges
                        .peak_gpu_memory_bytes
                        .max(self.seen.peak_gpu_memory_bytes);
                    self.seen = Gauges {
                        peak_gpu_memory_bytes,
                        ..gauges
                    };
                    match breach {
                        // In its grace it would go on filling the disk.
                        Some((reason @ Reason::ScratchLimit, why)) => {
                            self.stop(reason, Some(why), Duration::ZERO)
                        }
                        Some((reason, why)) => self.stop(reason, Some(why), self.capped_grace()),
                        None => {}
                    }
                }
                Err(error) if error.kind() == ErrorKind::WouldBlock => return,
                Err(_) => {
                    (self.watcher, self.watch_again_at) =
                        (None, Some(Instant::now() + WATCHER_RETRY))
                }
            }
        }
    }

    fn gauges(&self, living: &[i32]) -> Gauges {
        // What an earlier monitor's children did is not known.
        let ours = matches!(self.container.main, Main::Child { .. });
        let traffic = super::io::traffic(living).filter(|_| ours || !living.is_empty());
        let (io_read_bytes, io_write_bytes) = traffic.unzip();
        Gauges {
            io_read_bytes,
            io_write_bytes,
            ..self.seen
        }
    }

    fn check_oom(&mut self) {
        self.oom_kill = self.container.oom.as_mut().and_then(OomWatch::kills);
        if self.oom_kill.is_some() && self.container.made.limits.oom == OomPolicy::End {
            self.stop(Reason::OutOfMemory, None, Duration::ZERO);
        }
    }

    fn keep_time(&mut self) {
        let now = Instant::now();
        if self.time_is_up.take_if(|at| *at <= now).is_some() {
            let limits = self.container.made.limits;
            let message = limits
                .time
                .map(|limit| format!("the container reached its time limit of {limit}"));
            let grace = self.container.made.time_limit_grace;
            self.stop(Reason::TimeLimit, message, grace.unwrap_or(limits.grace).0);
        }
        if self.watch_again_at.take_if(|at| *at <= now).is_some() && self.kill_at.is_none() {
            self.start_watcher();
        }
        if let Some((_, done)) = self.oom_recheck.take_if(|(at, _)| *at <= now) {
            self.oom_recheck = backoff().nth(done).map(|pause| (now + pause, done + 1));
            self.check_oom();
        }
        if self.kill_at.is_some_and(|at| at <= Instant::now()) {
            self.note_kill();
            // A process stuck in the kernel dies when it comes out; until then it holds the container.
            self.signal_all(Signal::KILL);
            self.kills_sent += 1;
            self.kill_at = backoff()
                .take(self.kills_sent)
                .last()
                .map(|pause| now + pause);
        }
    }
}

fn hung_up() -> (Reason, Option<String>) {
    (Reason::Killed, Some("its terminal hung up".into()))
}
