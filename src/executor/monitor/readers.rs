//! Finds out whether a job is waiting to read its standard input.
//!
//! What `run` has read from a terminal cannot be put back for the shell, so it reads only when the job
//! asks. A pipe does not tell its writer that, but `/proc` shows the system call that each thread sleeps in.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

/// No more descriptors than this are looked at in one call of `poll` or `select`.
const MOST_DESCRIPTORS: u64 = 4096;

/// The system calls in which a thread can wait for input.
enum Call {
    Read,
    Poll,
    Select,
    Epoll,
}

impl Call {
    fn of(number: libc::c_long) -> Option<Self> {
        Some(match number {
            libc::SYS_read | libc::SYS_readv | libc::SYS_preadv2 => Self::Read,
            libc::SYS_splice | libc::SYS_tee => Self::Read,
            // After Ctrl-Z, `poll` goes on as `restart_syscall`, with its arguments still in place.
            libc::SYS_ppoll | libc::SYS_restart_syscall => Self::Poll,
            libc::SYS_pselect6 => Self::Select,
            libc::SYS_epoll_pwait | libc::SYS_epoll_pwait2 => Self::Epoll,
            #[cfg(target_arch = "x86_64")]
            libc::SYS_poll => Self::Poll,
            #[cfg(target_arch = "x86_64")]
            libc::SYS_select => Self::Select,
            #[cfg(target_arch = "x86_64")]
            libc::SYS_epoll_wait => Self::Epoll,
            _ => return None,
        })
    }
}

/// Whether a thread of these processes waits for the pipe with this inode number. One that the kernel
/// does not let us look at may be waiting, and so counts.
pub(super) fn any_waits_for(pids: &[i32], pipe: u64) -> bool {
    let pipe = PathBuf::from(format!("pipe:[{pipe}]"));
    let mut threads = pids
        .iter()
        .flat_map(|pid| fs::read_dir(format!("/proc/{pid}/task")))
        .flatten()
        .flatten();
    threads.any(|thread| {
        let thread = thread.path();
        let is_pipe =
            |fd| fs::read_link(thread.join(format!("fd/{fd}"))).is_ok_and(|to| to == pipe);
        match awaited_descriptors(&thread) {
            Ok(descriptors) => descriptors.into_iter().any(is_pipe),
            Err(error) => error.kind() == ErrorKind::PermissionDenied,
        }
    })
}

/// The descriptors from which a sleeping thread waits to read.
fn awaited_descriptors(thread: &Path) -> io::Result<Vec<u64>> {
    // The call's number, then its arguments in hexadecimal. A thread that runs has only `running`.
    let text = fs::read_to_string(thread.join("syscall"))?;
    let mut words = text.split_whitespace();
    let call = words.next().and_then(|word| Call::of(word.parse().ok()?));
    let mut arguments = words.flat_map(|word| u64::from_str_radix(&word[2..], 16));
    let (Some(call), Some(first), Some(second)) = (call, arguments.next(), arguments.next()) else {
        return Ok(Vec::new());
    };
    let memory = |address, length: u64| {
        let mut bytes = vec![0; length as usize];
        File::open(thread.join("mem"))?.read_exact_at(&mut bytes, address)?;
        io::Result::Ok(bytes)
    };
    Ok(match call {
        Call::Read => vec![first],
        Call::Poll => {
            let entries = memory(first, second.min(MOST_DESCRIPTORS) * 8)?;
            let readable = |&[a, b, c, d, e, f, _, _]: &[u8; 8]| {
                let wants_input = i16::from_ne_bytes([e, f]) & libc::POLLIN != 0;
                wants_input.then(|| u32::from_ne_bytes([a, b, c, d]).into())
            };
            entries.as_chunks().0.iter().filter_map(readable).collect()
        }
        Call::Select => {
            let count = first.min(MOST_DESCRIPTORS);
            let set = memory(second, count.div_ceil(8))?;
            Vec::from_iter((0..count).filter(|fd| set[*fd as usize / 8] >> (fd % 8) & 1 == 1))
        }
        Call::Epoll => {
            let text = fs::read_to_string(thread.join(format!("fdinfo/{first}")))?;
            let target = |line: &str| {
                line.strip_prefix("tfd:")?
                    .split_whitespace()
                    .next()?
                    .parse()
                    .ok()
            };
            text.lines().filter_map(target).collect()
        }
    })
}
