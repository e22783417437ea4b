//! Tells the agent that a task is getting on, so that it can give up a stalled one and let a long one run.

use std::io::{self, Read};
use std::os::unix::net::UnixStream;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec};

/// Progress is looked for this often.
const INTERVAL: Duration = Duration::from_secs(1);

/// Steps that this process has made: a block read, or a file opened, listed or removed.
pub static OWN: Steps = Steps(AtomicU64::new(0));
/// Steps seen of another worker that fetches what this one waits for. They are counted apart, or two
/// stalled workers that wait for each other would keep each other going.
pub static AWAITED: Steps = Steps(AtomicU64::new(0));

pub struct Steps(AtomicU64);

impl Steps {
    pub fn add(&self) {
        self.0.fetch_add(1, Relaxed);
    }

    pub fn count(&self) -> u64 {
        self.0.load(Relaxed)
    }
}

/// A reader of which each read is a step.
pub struct Counted<R>(pub R);

impl<R: Read> Read for Counted<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.read(buffer).inspect(|_| OWN.add())
    }
}

/// Runs `work`. Meanwhile another thread calls `changed` whenever `probe` gives something new.
pub fn watch<V: PartialEq + Send, T>(
    probe: impl Fn() -> V + Send,
    changed: impl Fn() + Send,
    work: impl FnOnce() -> T,
) -> T {
    let (working, done) = mpsc::channel::<()>();
    let mut last = probe();
    std::thread::scope(move |scope| {
        let _working = working;
        scope.spawn(move || {
            while done.recv_timeout(INTERVAL) == Err(RecvTimeoutError::Timeout) {
                if std::mem::replace(&mut last, probe()) != last {
                    changed();
                }
            }
        });
        work()
    })
}

/// Calls `tell` after each interval in which there was a step, until the peer of `socket` hangs up.
pub fn report(socket: &UnixStream, tell: impl Fn()) {
    let steps = || OWN.count() + AWAITED.count();
    let (interval, mut last) = (Timespec::try_from(INTERVAL).ok(), steps());
    let mut hangup = [PollFd::new(socket, PollFlags::RDHUP)];
    while rustix::event::poll(&mut hangup, interval.as_ref()).unwrap_or(0) == 0 {
        if std::mem::replace(&mut last, steps()) != last {
            tell();
        }
    }
}
