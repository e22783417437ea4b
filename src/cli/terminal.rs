//! Connects the user's terminal to a job: through a pseudo-terminal for `run --tty`, and otherwise
//! through a pipe. Our end closes when we die, which hangs the job up or ends its input.

use std::fs::File;
use std::io::{self, Read};
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::Duration;

use anyhow::{Context, Result};
use rustix::event::{PollFd, PollFlags};
use rustix::termios::{self, OptionalActions, Termios};

use super::output::write_all;
use crate::executor::users::Identity;

const END_OF_FILE_KEY: u8 = 4;
/// The longest that typed input waits after the job has begun to read.
const LONGEST_PAUSE: Duration = Duration::from_millis(500);

/// Returns `status`, unless Ctrl-C's `signal` ended the job. Then it ends this process too, because a
/// shell leaves a loop or a script only for a command that died of the signal.
pub fn status_after(signal: Option<i32>, status: i32) -> i32 {
    if signal == Some(libc::SIGINT) {
        crate::sys::raise(nix::sys::signal::SIGINT);
    }
    status
}

/// Copies standard input to `to` until either ends. `await_turn` returns when the next read is due.
fn feed(to: impl AsFd, await_turn: impl Fn()) {
    let mut buffer = [0; 4096];
    loop {
        await_turn();
        match rustix::io::read(io::stdin(), &mut buffer) {
            Ok(count @ 1..) if write_all(&to, &buffer[..count]).is_ok() => {}
            // We are in the background, and nothing says when that changes.
            Err(rustix::io::Errno::IO | rustix::io::Errno::AGAIN) => {
                std::thread::sleep(Duration::from_millis(200))
            }
            _ => return,
        }
    }
}

/// A pipe that carries what is typed, while `is_reading` says of its inode number that the job waits for
/// that. All else stays in the terminal, for the shell.
pub fn piped_input(is_reading: impl Fn(u64) -> bool + Send + 'static) -> Result<OwnedFd> {
    let (reader, writer) = io::pipe()?;
    let pipe = rustix::fs::fstat(&reader)?.st_ino;
    let await_reader = move || {
        let mut pause = Duration::from_millis(1);
        loop {
            let typed = PollFd::from_borrowed_fd(rustix::stdio::stdin(), PollFlags::IN);
            let _ = rustix::event::poll(&mut [typed], None);
            if is_reading(pipe) {
                return;
            }
            std::thread::sleep(pause);
            pause = LONGEST_PAUSE.min(pause * 2);
        }
    };
    std::thread::spawn(move || feed(writer, await_reader));
    Ok(reader.into())
}

pub struct Terminal {
    master: Arc<File>,
    /// The user's own settings, while their terminal is raw.
    saved: Option<Termios>,
    output: Option<JoinHandle<()>>,
}

impl Terminal {
    /// A terminal like the user's, and the job's end of it. Root makes it `user`'s.
    pub fn open(user: Option<&str>) -> Result<(Self, OwnedFd)> {
        let pair = nix::pty::openpty(None, None).context("cannot open a pseudo-terminal")?;
        if let Ok(settings) = termios::tcgetattr(io::stdin()) {
            termios::tcsetattr(&pair.slave, OptionalActions::Now, &settings)?;
        }
        if let Some(user) = user.filter(|_| nix::unistd::geteuid().is_root()) {
            std::os::unix::fs::fchown(&pair.slave, Some(Identity::look_up(user)?.uid), None)?;
        }
        let terminal = Self {
            master: Arc::new(pair.master.into()),
            saved: None,
            output: None,
        };
        terminal.resizer()();
        Ok((terminal, pair.slave))
    }

    /// Gives the job's terminal the size of the user's, whenever it is called.
    pub fn resizer(&self) -> impl Fn() + Send + use<> {
        let master = self.master.clone();
        move || {
            let _ = termios::tcgetwinsize(io::stdin())
                .and_then(|size| termios::tcsetwinsize(&master, size));
        }
    }

    /// Starts relaying. Until now the user's terminal was as they had it, so Ctrl-C cancelled the job.
    pub fn begin(&mut self) -> Result<()> {
        self.saved = termios::tcgetattr(io::stdin()).ok();
        if let Some(mut raw) = self.saved.clone() {
            raw.make_raw();
            termios::tcsetattr(io::stdin(), OptionalActions::Drain, &raw)?;
        }
        let master = self.master.clone();
        std::thread::spawn(move || {
            feed(&master, || {});
            // The first ends a line that had no newline.
            let _ = write_all(&master, &[END_OF_FILE_KEY; 2]);
        });
        let mut master = self.master.clone();
        self.output = Some(std::thread::spawn(move || {
            let mut buffer = [0; 4096];
            while let Ok(count @ 1..) = master.read(&mut buffer) {
                let _ = write_all(io::stdout(), &buffer[..count]);
            }
        }));
        Ok(())
    }

    /// Shows the last of the output of a job that has ended.
    pub fn close(mut self) {
        let _ = self.output.take().map(JoinHandle::join);
    }
}

impl Drop for Terminal {
    fn drop(&mut self) {
        if let Some(saved) = &self.saved {
            let _ = termios::tcsetattr(io::stdin(), OptionalActions::Drain, saved);
        }
    }
}
