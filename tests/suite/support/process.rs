//! Runs commands with a bound on every wait, and says all that they printed when one disappoints.

use std::fs::File;
use std::os::fd::OwnedFd;
use std::os::unix::fs::FileExt;
use std::os::unix::process::ExitStatusExt;
use std::process::{Child, Command, Stdio};

use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::process::{Pid, PidfdFlags, Signal};
use serde_json::Value;

use super::{patience, wait_until};

/// A process, held by a pidfd so that no signal can go to a later owner of its number.
pub struct Process {
    pub pid: i32,
    pidfd: OwnedFd,
}

impl Process {
    pub fn find(pid: i32) -> Option<Self> {
        let pidfd = rustix::process::pidfd_open(Pid::from_raw(pid)?, PidfdFlags::empty()).ok()?;
        Some(Self { pid, pidfd })
    }

    #[track_caller]
    pub fn at(pid: i32) -> Self {
        Self::find(pid).expect("the process is gone")
    }

    pub fn signal(&self, signal: Signal) {
        let _ = rustix::process::pidfd_send_signal(&self.pidfd, signal);
    }

    fn ends_within(&self, time: Timespec) -> bool {
        let mut fds = [PollFd::new(&self.pidfd, PollFlags::IN)];
        rustix::io::retry_on_intr(|| rustix::event::poll(&mut fds, Some(&time))) == Ok(1)
    }

    pub fn is_alive(&self) -> bool {
        !self.ends_within(Timespec::default())
    }

    /// Waits for its end, and says whether that came.
    #[must_use]
    pub fn ends(&self) -> bool {
        self.ends_within(patience().try_into().unwrap())
    }

    #[track_caller]
    pub fn kill(&self) {
        self.signal(Signal::KILL);
        assert!(self.ends(), "{} survives KILL", self.pid);
    }

    pub fn details(&self) -> procfs::process::Process {
        procfs::process::Process::new(self.pid).unwrap()
    }

    #[track_caller]
    pub fn parent(&self) -> Self {
        Self::at(self.details().stat().unwrap().ppid)
    }
}

pub trait Launch {
    /// Ends the arguments with `-- sh -c SCRIPT`.
    fn sh(&mut self, script: &str) -> &mut Self;
    fn start(&mut self) -> Running;
    #[track_caller]
    fn finish(&mut self) -> Finished {
        self.start().finish()
    }
}

impl Launch for Command {
    fn sh(&mut self, script: &str) -> &mut Self {
        self.args(["--", "sh", "-c", script])
    }

    fn start(&mut self) -> Running {
        let [stdout, stderr] = [(); 2].map(|()| tempfile::tempfile().unwrap());
        self.stdout(stdout.try_clone().unwrap());
        let child = self.stderr(stderr.try_clone().unwrap()).spawn().unwrap();
        self.stdin(Stdio::null());
        let words = self.get_args().map(|word| word.to_string_lossy());
        Running {
            what: format!("{:.600}", words.collect::<Vec<_>>().join(" ")),
            process: Process::at(child.id() as i32),
            child,
            streams: [stdout, stderr],
        }
    }
}

/// A command that has been started. It is killed when this is dropped.
pub struct Running {
    what: String,
    pub process: Process,
    pub child: Child,
    streams: [File; 2],
}

impl Running {
    fn printed(&self, stream: usize) -> Vec<u8> {
        let file = &self.streams[stream];
        let mut bytes = vec![0; file.metadata().unwrap().len() as usize];
        file.read_exact_at(&mut bytes, 0).unwrap();
        bytes
    }

    pub fn stdout(&self) -> String {
        String::from_utf8_lossy_owned(self.printed(0))
    }

    pub fn stderr(&self) -> String {
        String::from_utf8_lossy_owned(self.printed(1))
    }

    /// Waits until it has printed `text` on either stream.
    #[track_caller]
    pub fn prints(&self, text: &str) -> &Self {
        wait_until(&format!("{text:?} from {}", self.what), || {
            let alive = self.process.is_alive();
            let printed = self.stdout() + &self.stderr();
            let found = printed.contains(text);
            assert!(found || alive, "ended without {text:?}: {printed}");
            found
        });
        self
    }

    #[track_caller]
    pub fn finish(mut self) -> Finished {
        assert!(self.process.ends(), "{} does not end", self.what);
        let status = self.child.wait().unwrap();
        Finished {
            what: self.what.clone(),
            status: status.code().or(status.signal().map(|n| 128 + n)).unwrap(),
            stdout: self.stdout(),
            stderr: self.stderr(),
        }
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
        if std::thread::panicking() {
            let (stdout, stderr) = (self.stdout(), self.stderr());
            eprintln!("--- {}\n{stdout:.2000}{stderr:.6000}", self.what);
        }
    }
}

pub struct Finished {
    what: String,
    /// As a shell gives it.
    pub status: i32,
    pub stdout: String,
    pub stderr: String,
}

impl Finished {
    #[track_caller]
    fn require(self, holds: bool, wanted: &str) -> Self {
        assert!(
            holds,
            "wanted {wanted} from {}\nstatus: {}\nstdout: {:.3000}\nstderr: {:.3000}",
            self.what, self.status, self.stdout, self.stderr
        );
        self
    }

    #[track_caller]
    pub fn exits(self, status: i32) -> Self {
        let holds = self.status == status;
        self.require(holds, &format!("status {status}"))
    }

    #[track_caller]
    pub fn succeeds(self) -> Self {
        self.exits(0)
    }

    /// Its standard output is exactly `text`.
    #[track_caller]
    pub fn prints(self, text: &str) -> Self {
        let holds = self.stdout == text;
        self.require(holds, &format!("the output {text:?}"))
    }

    /// Its standard error has each of `words`.
    #[track_caller]
    pub fn says(self, words: &[&str]) -> Self {
        let holds = words.iter().all(|word| self.stderr.contains(word));
        self.require(holds, &format!("the words {words:?}"))
    }

    /// It failed in nodeward's own way, with an error that has each of `words`.
    #[track_caller]
    pub fn refuses(self, words: &[&str]) -> Self {
        self.exits(125).says(words)
    }

    #[track_caller]
    pub fn json(self) -> Value {
        serde_json::from_str(&self.succeeds().stdout).unwrap()
    }
}
