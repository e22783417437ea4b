//! Decides how long the processes that a command leaves running may go on.
//!
//! A shell does not wait for the process behind `>(gzip >out.gz)`, so it is still writing when the script
//! exits. A forgotten daemon looks the same at first, but then sits idle.

use std::time::{Duration, Instant};

use procfs::process::Process;

use crate::units::Span;

const IDLE_LIMIT: Span = Span::secs(5);
const TOTAL_LIMIT: Span = Span::secs(300);
/// Processes that use less than this part of one CPU, and are not busy in another way, are idle.
const IDLE_CPU: f64 = 0.02;
/// An ending must fit one disk block, so it names only this many processes.
const MOST_NAMED: usize = 3;

pub(super) struct Leftovers {
    since: Instant,
    /// When they were last found working, and the container's CPU seconds then.
    working: (Instant, f64),
}

impl Leftovers {
    pub fn new(now: Instant, cpu_seconds: f64) -> Self {
        Self {
            since: now,
            working: (now, cpu_seconds),
        }
    }

    /// When to call [`Self::reason_to_stop`].
    pub fn due(&self) -> Instant {
        self.working.0 + IDLE_LIMIT.0
    }

    pub fn reason_to_stop(
        &mut self,
        now: Instant,
        cpu_seconds: f64,
        is_busy: bool,
    ) -> Option<String> {
        let (then, before) = std::mem::replace(&mut self.working, (now, cpu_seconds));
        let used = Duration::from_secs_f64((cpu_seconds - before).max(0.0));
        if !is_busy && used < (now - then).mul_f64(IDLE_CPU) {
            return Some(format!("idle for {IDLE_LIMIT}"));
        }
        (now - self.since >= TOTAL_LIMIT.0).then(|| format!("still working after {TOTAL_LIMIT}"))
    }
}

/// Whether any of these processes wants a CPU, waits for a disk, or has output that nobody has taken yet.
pub(super) fn any_is_busy(pids: &[i32]) -> bool {
    let mut stats = pids.iter().flat_map(|&pid| Process::new(pid)?.stat());
    stats.any(|stat| matches!(stat.state, 'R' | 'D') || is_writing(stat.pid))
}

fn is_writing(pid: i32) -> bool {
    let call = std::fs::read_to_string(format!("/proc/{pid}/syscall")).unwrap_or_default();
    let number = call.split(' ').next().and_then(|word| word.parse().ok());
    matches!(number, Some(libc::SYS_write | libc::SYS_writev))
}

/// Such as `2 processes ("gzip", "tee")`.
pub(super) fn describe(pids: &[i32]) -> String {
    let stats = pids.iter().flat_map(|&pid| Process::new(pid)?.stat());
    let mut names = Vec::from_iter(stats.take(MOST_NAMED).map(|it| format!("{:?}", it.comm)));
    names.extend((pids.len() > MOST_NAMED).then(|| "…".into()));
    let count = match pids.len() {
        1 => "1 process".into(),
        many => format!("{many} processes"),
    };
    format!("{count} ({})", names.join(", "))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// After how many seconds leftovers are stopped that behave so at each look, and why.
    fn stopped(behaviour: impl Fn(u64) -> (f64, bool)) -> (u64, String) {
        let start = Instant::now();
        let mut leftovers = Leftovers::new(start, 100.0);
        loop {
            let now = leftovers.due();
            let seconds = (now - start).as_secs();
            let (cpu_seconds, is_busy) = behaviour(seconds);
            if let Some(why) = leftovers.reason_to_stop(now, 100.0 + cpu_seconds, is_busy) {
                return (seconds, why);
            }
        }
    }

    #[test]
    fn idle_leftovers_go_soon_and_working_ones_late() {
        let idle = |seconds| (seconds, "idle for 5s".to_owned());
        let working = (300, "still working after 5m".to_owned());
        assert_eq!(stopped(|_| (0.0, false)), idle(5));
        assert_eq!(stopped(|at| (at as f64 * 0.005, false)), idle(5));
        assert_eq!(stopped(|at| (at.min(42) as f64, false)), idle(50));
        assert_eq!(stopped(|at| (0.0, at <= 20)), idle(25));
        assert_eq!(stopped(|at| (at as f64, false)), working);
        assert_eq!(stopped(|_| (0.0, true)), working);
    }
}
