//! A JVM that a test has started.

use std::fs;
use std::net::TcpStream;
use std::path::{Path, PathBuf};
use std::process::Child;
use std::time::{Duration, Instant};

use crate::support::read;

const PATIENCE: Duration = Duration::from_secs(150);

/// A Java process, killed when this is dropped. Its output goes to a file.
pub struct Java {
    pub(super) child: Child,
    pub(super) log: PathBuf,
}

impl Java {
    pub fn output(&self) -> String {
        String::from_utf8_lossy_owned(fs::read(&self.log).unwrap())
    }

    pub fn pid(&self) -> i32 {
        self.child.id().cast_signed()
    }

    #[track_caller]
    pub fn prints(&mut self, text: &str) {
        until(text, || {
            let ended = self.child.try_wait().unwrap().is_some();
            let printed = self.output().contains(text);
            assert!(printed || !ended, "it ended without printing {text:?}");
            printed
        });
    }

    pub(super) fn listens(mut self, ports: &[u16]) -> Java {
        until("a Hadoop daemon to listen", || {
            assert!(
                self.child.try_wait().unwrap().is_none(),
                "a Hadoop daemon ended"
            );
            ports
                .iter()
                .all(|&port| TcpStream::connect(("127.0.0.1", port)).is_ok())
        });
        self
    }

    /// Sends TERM, and waits for it to end.
    pub fn stop(mut self) {
        nix::sys::signal::kill(
            nix::unistd::Pid::from_raw(self.pid()),
            nix::sys::signal::SIGTERM,
        )
        .unwrap();
        until("a Hadoop daemon to stop", || {
            self.child.try_wait().unwrap().is_some()
        });
    }

    /// Waits for it to end, and gives whether it succeeded and its output.
    pub fn ends(&mut self) -> (bool, String) {
        until("a Hadoop client to finish", || {
            self.child.try_wait().unwrap().is_some()
        });
        (self.child.wait().unwrap().success(), self.output())
    }

    /// Waits for it to succeed, and gives its output.
    pub fn succeeds(mut self) -> String {
        let (succeeded, output) = self.ends();
        assert!(succeeded, "{} failed", self.log.display());
        output
    }
}

impl Drop for Java {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
        if std::thread::panicking() {
            show_end(&self.log, 30);
        }
    }
}

pub(super) fn show_end(log: &Path, count: usize) {
    let text = read(log);
    let lines: Vec<_> = text
        .lines()
        .filter(|line| !line.starts_with("\tat "))
        .collect();
    let tail = lines[lines.len().saturating_sub(count)..]
        .iter()
        .map(|line| format!("{line:.400}\n"));
    eprintln!(
        "--- the end of {}\n{}",
        log.display(),
        tail.collect::<String>()
    );
}

/// Waits for something that takes JVMs to bring about.
#[track_caller]
pub fn until(what: &str, mut holds: impl FnMut() -> bool) {
    let deadline = Instant::now() + PATIENCE;
    while !holds() {
        assert!(Instant::now() < deadline, "gave up waiting for {what}");
        std::thread::sleep(Duration::from_millis(50));
    }
}
