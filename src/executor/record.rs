//! A container's record: one JSON line for each step. Its monitor holds a lock on it.
//!
//! The lines fit one disk block, so the ending can still be written when the disk is full.

use std::fs::{File, TryLockError};
use std::io::Write;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::FileExt;

use anyhow::{Context, Result};
use rustix::fs::OFlags;
use serde::{Deserialize, Serialize};

use crate::cgroup::Cgroup;
use crate::container::{Ending, Limits, Service};
use crate::folder::Folder;
use crate::grant::Grant;

/// Written before the cgroup or any process exists.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Made {
    pub version: u32,
    pub boot_id: String,
    pub service: Service,
    pub uid: u32,
    pub cgroup: Cgroup,
    pub limits: Limits,
    pub grant: Grant,
    pub started_at_ms: u64,
    /// The monotonic clock at the start, from which the time limit counts.
    pub started_monotonic_ms: u64,
    /// From the order.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub time_limit_grace: Option<crate::units::Span>,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub(super) enum Entry {
    /// Starts the record of a later attempt.
    Attempt(u32),
    Made(Made),
    Pid(i32),
    Ended(Ending),
}

#[derive(Default)]
pub struct History {
    /// Whether anything was ever written. If so the command may have run, and must not run again.
    pub begun: bool,
    pub attempt: u32,
    pub made: Option<Made>,
    pub pid: Option<i32>,
    pub ending: Option<Ending>,
}

pub struct Record {
    file: File,
    name: String,
}

impl Record {
    /// Opens or makes the record and locks it. `None` if a monitor has it.
    pub(super) fn take(folder: &Folder, kind: &str, id: &str) -> Result<Option<Self>> {
        let name = format!("{kind}/{id}");
        let file = folder.file(&name, OFlags::RDWR | OFlags::CREATE | OFlags::APPEND);
        let file = file.with_context(|| folder.cannot("write", &name))?;
        match file.try_lock() {
            Ok(()) => Ok(Some(Self { file, name })),
            Err(TryLockError::WouldBlock) => Ok(None),
            Err(TryLockError::Error(error)) => {
                Err(error).with_context(|| folder.cannot("lock", &name))
            }
        }
    }

    fn open(folder: &Folder, kind: &str, id: &str) -> Option<Self> {
        let name = format!("{kind}/{id}");
        let file = folder.file(&name, OFlags::RDONLY).ok()?;
        Some(Self { file, name })
    }

    pub fn peek(folder: &Folder, kind: &str, id: &str) -> Option<History> {
        Some(Self::open(folder, kind, id)?.history())
    }

    pub(super) fn is_held(folder: &Folder, kind: &str, id: &str) -> bool {
        Self::open(folder, kind, id).is_some_and(|record| record.file.try_lock_shared().is_err())
    }

    pub(super) fn history(&self) -> History {
        let length = self.file.metadata().map_or(0, |stat| stat.len());
        let mut bytes = vec![0; length.min(1 << 20) as usize];
        let _ = self.file.read_exact_at(&mut bytes, 0);
        History::of(&bytes)
    }

    /// Clears the record for a later attempt. Its first byte stays, and with that its disk block.
    pub(super) fn restart(&self, attempt: u32) -> Result<()> {
        self.file.set_len(1)?;
        self.append(&Entry::Attempt(attempt))
    }

    /// Claims the record's disk block, without marking the container as begun.
    pub(super) fn reserve(&self) -> Result<()> {
        Ok((&self.file).write_all(b"\n")?)
    }

    pub(super) fn append(&self, entry: &Entry) -> Result<()> {
        // The newline leads, so that a line torn by a crash does not swallow the next.
        let mut line = vec![b'\n'];
        serde_json::to_writer(&mut line, entry)?;
        (&self.file).write_all(&line).with_context(|| {
            format!(
                "cannot write the record {} in the state directory",
                self.name
            )
        })
    }

    /// Adds to a record that its monitor holds.
    pub(super) fn amend(folder: &Folder, id: &str, entry: &Entry) -> Result<()> {
        let name = format!("{}/{id}", super::state::RECORDS);
        let file = folder.file(&name, OFlags::WRONLY | OFlags::APPEND);
        let file = file.with_context(|| folder.cannot("write", &name))?;
        Self { file, name }.append(entry)
    }

    pub(super) fn delete(self, folder: &Folder) {
        folder.remove(&self.name);
    }
}

impl AsFd for Record {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }
}

impl History {
    fn of(bytes: &[u8]) -> Self {
        let lines = || bytes.split(|&byte| byte == b'\n');
        let is_attempt = |line| matches!(serde_json::from_slice(line), Ok(Entry::Attempt(_)));
        let mut history = Self {
            begun: lines().any(|line| !line.is_empty() && !is_attempt(line)),
            ..Self::default()
        };
        for entry in lines().flat_map(serde_json::from_slice) {
            match entry {
                Entry::Attempt(attempt) => history.attempt = attempt,
                Entry::Made(made) => history.made = Some(made),
                Entry::Pid(pid) => history.pid = Some(pid),
                Entry::Ended(ending) => history.ending = Some(ending),
            }
        }
        history
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::container::Reason;

    /// As version 1 wrote it. Monitors outlive upgrades, so this must always read.
    const VERSION_1: &str = r#"
{"made":{"version":1,"boot_id":"b","service":"local","uid":1000,"cgroup":[{"path":"/sys/fs/cgroup/t/capped/local/7","v2":true,"controllers":["cpu","memory","pids","cpuacct","freezer"]}],"limits":{"vcores":1.5,"memory":"64 MiB","gpus":0,"time":"1h","strict":true,"oom":"end","grace":"5s"},"grant":{},"started_at_ms":1,"started_monotonic_ms":2}}
{"pid":4242}
{"ended":{"reason":"out-of-memory","exit_code":137,"signal":9,"message":"m","oom":{"kills":1,"limit":"container","limit_bytes":67108864},"cpu_seconds":0.5,"throttled_seconds":0.0,"peak_memory_bytes":67108864,"finished_at_ms":3}}"#;

    #[test]
    fn a_version_1_record_reads_whole() {
        let history = History::of(VERSION_1.as_bytes());
        assert_eq!(history.made.unwrap().limits.memory.unwrap().0, 64 << 20);
        assert_eq!(history.pid, Some(4242));
        let ending = history.ending.unwrap();
        assert_eq!(
            (ending.reason, ending.usage.cpu_seconds),
            (Reason::OutOfMemory, Some(0.5))
        );
    }

    #[test]
    fn a_damaged_record_still_counts_as_begun() {
        for cut in 2..VERSION_1.len() {
            let history = History::of(&VERSION_1.as_bytes()[..cut]);
            assert!(history.begun && history.ending.is_none());
        }
        assert!(History::of(&[0; 400]).begun);
    }
}
