//! The attached side of `run`: it carries the job's streams and signals until the job ends.
//!
//! The connection that submits the job is handed on to the job's monitor, so once the job runs, the
//! agent can come and go. Until then a lost connection is made again; if it is too late for that,
//! the logs stand in.

use std::io::{self, ErrorKind, IsTerminal};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use nix::sys::signal::{SigSet, Signal};
use rustix::event::{PollFd, PollFlags, Timespec};

use super::output::{self, ReaderGone, say};
use super::terminal::{self, Terminal, status_after};
use super::{logs, wait};
use crate::api::client::{Agent, Request};
use crate::api::{ATTACH_INPUT, ATTACH_PIPES, ATTACH_TTY, ID_HEADER, KillBody, TOKEN_HEADER};
use crate::container::{
    ContainerId, ContainerSpec, Ending, OWN_FAILURE, Reason, ends_a_process, status,
};
use crate::executor::logs::Stream;
use crate::executor::protocol::{Command, Event, Hello};
use crate::wire::{Channel, MESSAGE};

const PASSED_ON: [Signal; 5] = [
    Signal::SIGINT,
    Signal::SIGQUIT,
    Signal::SIGTERM,
    Signal::SIGUSR1,
    Signal::SIGUSR2,
];
/// How long an interrupted `run` waits to learn its job's id, so as to cancel it.
const ID_PATIENCE: Duration = Duration::from_secs(2);
const ATTACHED: u16 = 101;
/// The statuses which say that the last attempt was the job's end. With 404 its record has expired.
const NO_OTHER_ATTEMPT: [u16; 2] = [404, 410];

/// How the threads that wait for signals and for typed input reach the job.
#[derive(Default)]
struct Reach {
    id: Option<ContainerId>,
    /// While the job is queued, commands wait in this socket for its monitor.
    connection: Option<UnixStream>,
    has_started: bool,
    /// Whether there is a monitor to ask. If not, the job gets all that is typed.
    finds_readers: bool,
    /// The answer to the last [`Command::FindReader`].
    has_reader: Option<bool>,
    last_signal: Option<Signal>,
}

#[derive(Default)]
struct Shared {
    reach: Mutex<Reach>,
    changed: Condvar,
}

impl Shared {
    fn reach(&self) -> MutexGuard<'_, Reach> {
        self.reach.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn command(&self, command: Command) -> bool {
        let reach = self.reach();
        reach
            .connection
            .as_ref()
            .is_some_and(|socket| Channel::new(socket).send(&command).is_ok())
    }

    fn update(&self, change: impl FnOnce(&mut Reach)) {
        change(&mut self.reach());
        self.changed.notify_all();
    }

    /// Whether the job waits to read this pipe. While the job is queued, so does the answer.
    fn is_reading(&self, pipe: u64) -> bool {
        let wait_while = |is_pending: fn(&mut Reach) -> bool| {
            let reach = self.changed.wait_while(self.reach(), is_pending);
            reach.unwrap_or_else(PoisonError::into_inner)
        };
        {
            let mut reach = wait_while(|reach| !reach.has_started);
            if !reach.finds_readers {
                return true;
            }
            reach.has_reader = None;
        }
        self.command(Command::FindReader { pipe })
            && wait_while(|reach| reach.has_reader.is_none()).has_reader == Some(true)
    }

    /// Ctrl-Z stops the job with us, and `fg` or `bg` lets both go on.
    fn suspend(&self) {
        self.command(Command::Suspend);
        crate::sys::raise(Signal::SIGTSTP);
        self.command(Command::Resume);
    }

    fn pass_on(&self, signal: Signal, agent: &Agent) {
        self.reach().last_signal = Some(signal);
        let has_started = self.reach().has_started;
        if has_started && self.command(Command::Signal(signal as i32)) {
            return;
        }
        let known = self
            .changed
            .wait_timeout_while(self.reach(), ID_PATIENCE, |reach| reach.id.is_none());
        let id = known.unwrap_or_else(PoisonError::into_inner).0.id.clone();
        let body = KillBody {
            signal: Some(signal as i32),
            wait: None,
        };
        let sent = id
            .context("the agent has not answered")
            .and_then(|id| agent.send(&Request::post(&format!("containers/{id}/kill"), &body)?));
        if let Err(error) = sent {
            say(format_args!("the job may go on: {error:#}"));
            std::process::exit(status_after(Some(signal as i32), 128 + signal as i32));
        }
    }
}

/// The job's standard input, kept for another attempt.
struct Replay {
    input: OwnedFd,
    /// Where in a file the job started.
    start: Option<u64>,
    /// Whether another attempt can be given all of it.
    is_whole: bool,
}

impl Replay {
    fn of(input: &OwnedFd) -> Result<Self> {
        let start = rustix::fs::tell(input).ok();
        let has_ended = || {
            let mut fds = [PollFd::new(input, PollFlags::IN)];
            rustix::event::poll(&mut fds, Some(&Timespec::default())) == Ok(1) && is_empty(input)
        };
        Ok(Self {
            input: input.try_clone()?,
            start,
            is_whole: start.is_some() || io::stdin().is_terminal() || has_ended(),
        })
    }

    fn again(&self) -> Result<OwnedFd> {
        if let Some(start) = self.start {
            rustix::fs::seek(&self.input, rustix::fs::SeekFrom::Start(start))?;
        }
        Ok(self.input.try_clone()?)
    }
}

struct Session {
    shared: Arc<Shared>,
    /// What the connection is upgraded to.
    protocol: &'static str,
    /// The most retries that the job can have left.
    retries: u32,
    hello: Hello,
    /// The job's standard input, kept until a monitor has it.
    input: Option<OwnedFd>,
    replay: Option<Replay>,
    terminal: Option<Terminal>,
    /// For each stream: the bytes received, and the reading end of the job's pipe.
    received: [u64; 2],
    pipes: [Option<OwnedFd>; 2],
    failure: Option<anyhow::Error>,
}

/// How a job ended: the reason, the exit code, the signal and the message.
type Outcome = (Reason, Option<i32>, Option<i32>, Option<String>);

fn outcome(ending: Ending) -> Outcome {
    (
        ending.reason,
        ending.exit_code,
        ending.signal,
        ending.message,
    )
}

fn is_empty(input: &OwnedFd) -> bool {
    rustix::io::ioctl_fionread(input).unwrap_or(0) == 0
}

pub fn submit(agent: Agent, spec: &ContainerSpec, token: &str, tty: bool) -> Result<i32> {
    let mut handled: SigSet = PASSED_ON.into_iter().collect();
    // With TTIN blocked, reading the terminal from the background fails and does not stop us.
    handled.extend([Signal::SIGWINCH, Signal::SIGTSTP, Signal::SIGTTIN]);
    handled.thread_block()?;
    let mut session = Session::open(spec, tty)?;
    session.pass_on_signals(handled, agent.clone());

    let headers = [("upgrade", session.protocol), (TOKEN_HEADER, token)];
    let request = Request::post_with("containers", spec, &headers)?;
    let response = agent.send(&request)?.accepted()?;
    let id: ContainerId = response
        .header(ID_HEADER)
        .context("the agent's answer has no job id")?;
    session.shared.update(|reach| reach.id = Some(id.clone()));

    let outcome = session.follow(&agent.patiently(), &id, response.into_channel())?;
    Ok(session.close(&id, outcome))
}

impl Session {
    fn open(spec: &ContainerSpec, tty: bool) -> Result<Self> {
        let shared = Arc::<Shared>::default();
        let (terminal, input) = match (tty, io::stdin().is_terminal()) {
            (true, _) => Terminal::open(spec.user.as_deref())
                .map(|(terminal, jobs_end)| (Some(terminal), jobs_end))?,
            // Not the terminal itself, or a job that outlived us would go on reading from it.
            (false, true) => {
                let shared = shared.clone();
                (
                    None,
                    terminal::piped_input(move |pipe| shared.is_reading(pipe))?,
                )
            }
            (false, false) => (None, io::stdin().as_fd().try_clone_to_owned()?),
        };
        let identity =
            |fd: BorrowedFd| rustix::fs::fstat(fd).map(|stat| (stat.st_dev, stat.st_ino));
        Ok(Self {
            shared,
            protocol: match tty {
                true => ATTACH_TTY,
                false if io::stdin().is_terminal() || is_empty(&input) => ATTACH_PIPES,
                false => ATTACH_INPUT,
            },
            retries: spec.retries,
            hello: Hello {
                tty,
                merged: identity(io::stdout().as_fd()) == identity(io::stderr().as_fd()),
            },
            // A terminal's far end would see no end of it while we held the job's.
            replay: (!tty).then(|| Replay::of(&input)).transpose()?,
            input: Some(input),
            terminal,
            received: [0; 2],
            pipes: [None, None],
            failure: None,
        })
    }

    fn pass_on_signals(&self, handled: SigSet, agent: Agent) {
        let (shared, resizer) = (
            self.shared.clone(),
            self.terminal.as_ref().map(Terminal::resizer),
        );
        std::thread::spawn(move || {
            while let Ok(signal) = handled.wait() {
                match signal {
                    Signal::SIGWINCH => resizer.iter().for_each(|resize| resize()),
                    Signal::SIGTSTP => shared.suspend(),
                    Signal::SIGTTIN => {}
                    _ => shared.pass_on(signal, &agent),
                }
            }
        });
    }

    /// Follows the job through its attempts. After each, the agent says whether there is another.
    fn follow(&mut self, agent: &Agent, id: &ContainerId, mut channel: Channel) -> Result<Outcome> {
        let mut ended = 0;
        loop {
            let mut ending = self.relay(channel, id)?;
            self.shared.update(|reach| {
                (reach.connection, reach.has_started, reach.has_reader) = (None, false, Some(false))
            });
            if let Some(last) = &mut ending {
                if !self.could_go_on(agent, id, last)? {
                    return Ok(outcome(last.clone()));
                }
                ended += 1;
                self.retries -= u32::from(last.reason != Reason::Preempted);
            }
            let path = format!("containers/{id}/attach?attempt={ended}");
            let again = agent.send(&Request::post_with(
                &path,
                &(),
                &[("upgrade", self.protocol)],
            )?)?;
            match (ending, &self.replay) {
                (Some(last), _) if NO_OTHER_ATTEMPT.contains(&again.status) => {
                    return Ok(outcome(last));
                }
                (Some(_), Some(replay)) if again.status == ATTACHED => {
                    self.input = Some(replay.again()?)
                }
                // Only so that input which the next attempt misses is noticed.
                (Some(_), Some(replay)) => self.input = Some(replay.input.try_clone()?),
                _ => {}
            }
            if again.status != ATTACHED {
                return self.follow_logs(agent, id);
            }
            channel = again.into_channel();
        }
    }

    /// Whether to ask for another attempt. One that we could not serve is cancelled.
    fn could_go_on(&self, agent: &Agent, id: &ContainerId, ending: &mut Ending) -> Result<bool> {
        let is_preempted = ending.reason == Reason::Preempted;
        // Any other job is over without a word from the agent, which may be away.
        let is_open = is_preempted || (self.retries > 0 && ending.deserves_retry());
        let Some(replay) = self.replay.as_ref().filter(|_| is_open) else {
            return Ok(false);
        };
        let last_signal = self.shared.reach().last_signal;
        if !last_signal.is_some_and(|signal| ends_a_process(signal as i32)) {
            if replay.is_whole {
                return Ok(true);
            }
            // On part of its input it could succeed with a wrong result.
            ending.add_note("it is not run again, because its standard input cannot be read twice: redirect that from a file or from /dev/null");
        }
        let path = format!("containers/{id}/kill");
        agent.send(&Request::post(&path, &KillBody::default())?)?;
        Ok(false)
    }

    fn follow_logs(&mut self, agent: &Agent, id: &ContainerId) -> Result<Outcome> {
        if self.input.is_none() {
            // The job has our pipe, and its monitor is gone.
            (self.shared).update(|reach| (reach.has_started, reach.finds_readers) = (true, false));
        }
        let unread = self.input.take().is_some_and(|input| !is_empty(&input));
        if unread && self.protocol == ATTACH_PIPES {
            let lost = anyhow!("job {id} started while `run` was away, and did not get its input");
            self.failure.get_or_insert(lost);
        }
        logs::copy(agent, id, self.received, true)?;
        let job = wait::for_end(agent, id)?;
        Ok((
            job.reason.unwrap_or(Reason::Lost),
            job.exit_code,
            job.signal,
            job.message,
        ))
    }

    /// Says what there is to say of the job's end, and returns our exit status.
    fn close(self, id: &ContainerId, (reason, exit_code, signal, message): Outcome) -> i32 {
        if let Some(terminal) = self.terminal {
            terminal.close();
        }
        let passed_on = self.shared.reach().last_signal.map(|signal| signal as i32);
        if let (Reason::Killed, None, Some(signal)) = (reason, exit_code, passed_on) {
            return status_after(passed_on, 128 + signal);
        }
        message
            .or((reason == Reason::Killed).then(|| format!("job {id} was killed")))
            .iter()
            .for_each(say);
        match (self.failure, status(reason, exit_code)) {
            (Some(error), status) => {
                say(format_args!("{error:#}; see `nodeward logs {id}`"));
                if status == 0 { OWN_FAILURE } else { status }
            }
            (None, status) if reason == Reason::Killed => status_after(passed_on, status),
            (None, status) => status_after(signal, status),
        }
    }

    /// Relays until the job ends, or until the connection does.
    fn relay(&mut self, mut channel: Channel, id: &ContainerId) -> Result<Option<Ending>> {
        if let Some(input) = &self.input {
            let _ = channel.send_with(&self.hello, &[input.as_fd()]);
        }
        self.shared.reach().connection = Some(channel.stream().try_clone()?);
        loop {
            let frame = channel.take_frame(|kind, body| match kind {
                MESSAGE => serde_json::from_slice::<Event>(body).ok(),
                _ => {
                    self.write(
                        if kind == Stream::Stdout as u8 {
                            Stream::Stdout
                        } else {
                            Stream::Stderr
                        },
                        body,
                    );
                    None
                }
            });
            match frame? {
                Some(Some(Event::Ended(ending))) => return Ok(Some(ending)),
                Some(Some(Event::Waiting(reason))) => {
                    say(format_args!("job {id} is queued: {reason}"))
                }
                Some(Some(Event::Started(started))) => {
                    self.pipes = [channel.take_descriptor(), channel.take_descriptor()];
                    self.shared.update(|reach| {
                        (reach.has_started, reach.finds_readers) = (true, started.finds_readers)
                    });
                    self.input = None;
                    self.terminal.as_mut().map(Terminal::begin).transpose()?;
                }
                Some(Some(Event::Reader(found))) => {
                    self.shared.update(|reach| reach.has_reader = Some(found))
                }
                Some(_) => {}
                None => match channel.fill() {
                    Err(error)
                        if matches!(
                            error.kind(),
                            ErrorKind::UnexpectedEof | ErrorKind::ConnectionReset
                        ) =>
                    {
                        return Ok(None);
                    }
                    filled => filled?,
                },
            }
        }
    }

    fn write(&mut self, stream: Stream, bytes: &[u8]) {
        let index = stream as usize - 1;
        self.received[index] += bytes.len() as u64;
        match output::write_all(logs::sink(stream), bytes) {
            Err(error) if error.is::<ReaderGone>() => {
                if self.pipes[index].take().is_some() {
                    self.shared.command(Command::Close(stream));
                }
            }
            Err(error) => drop(self.failure.get_or_insert(error)),
            Ok(()) => {}
        }
    }
}
