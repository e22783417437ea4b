//! Clears an empty container away, and works out how it ended.

use rustix::process::WaitStatus;

use crate::container::{Ending, Gauges, OomPolicy, Reason};
use crate::units::now_ms;

use super::{Monitor, hung_up, remove_when_empty};

impl Monitor<'_> {
    pub(super) fn finish(mut self) -> Ending {
        let oom = self
            .container
            .oom
            .take()
            .and_then(|mut watch| watch.kills());
        let made = &self.container.made;
        let usage = made.cgroup.usage();
        let removed = remove_when_empty(&made.cgroup);
        let oom_ends = made.limits.oom == OomPolicy::End;
        self.reap();
        self.peers.streams.drain(self.folder);

        let signal = self.status.and_then(WaitStatus::terminating_signal);
        let own_code = self
            .status
            .and_then(WaitStatus::exit_status)
            .or(signal.map(|signal| 128 + signal));
        let gauges = Gauges {
            gpu_percent: None,
            gpu_memory_bytes: None,
            ..self.gauges(&[])
        };
        let (reason, message) = match self.cause {
            Some(cause) => cause,
            None if oom.is_some() && (oom_ends || signal == Some(libc::SIGKILL)) => {
                (Reason::OutOfMemory, None)
            }
            None if self.status.is_none() => (
                Reason::Lost,
                Some("the container's monitor died, and its exit status with it".into()),
            ),
            // The kernel's hang-up can come before we see `run` go.
            None if self.has_terminal && signal == Some(libc::SIGHUP) => hung_up(),
            None if signal.is_some() => (Reason::Signalled, None),
            None => (Reason::Exited, None),
        };
        // A container that was cut short has not succeeded, whatever its command made of it.
        let exit_code = match reason {
            Reason::OutOfMemory => Some(128 + libc::SIGKILL),
            Reason::Killed if own_code == Some(0) => Some(128 + libc::SIGTERM),
            Reason::TimeLimit
            | Reason::Preempted
            | Reason::GpuMemoryLimit
            | Reason::ScratchLimit => own_code
                .filter(|&code| code != 0)
                .or(Some(128 + libc::SIGTERM)),
            _ => own_code,
        };
        let notes = [
            oom.map(|oom| oom.describe(usage.peak_memory_bytes)),
            self.peers
                .streams
                .log_error
                .take()
                .map(|error| format!("part of the log could not be written: {error}")),
            removed.err().map(|error| format!("{error:#}")),
        ];
        let mut ending = Ending {
            reason,
            exit_code,
            signal,
            message,
            oom,
            usage,
            gauges,
            finished_at_ms: now_ms(),
        };
        (self.notes.into_iter())
            .chain(notes.into_iter().flatten())
            .for_each(|note| ending.add_note(note));
        ending
    }
}
