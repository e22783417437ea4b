//! Signals a container, and stops it: TERM, the grace period, then KILL.

use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal};

use crate::container::{GRACE_CAP, Reason, Service, ends_a_process};
use crate::executor::protocol::Event;
use crate::units::Span;

use super::leftovers::{self, Leftovers};
use super::{Main, Monitor};

/// How often Ctrl-Z looks again for processes that were forked while it stopped the others.
const SUSPEND_ROUNDS: usize = 8;

impl Monitor<'_> {
    /// Signals the command's process group, or the command alone where it shares its caller's.
    pub(super) fn signal_main(&self, signal: Signal) {
        let _ = match (&self.container.main, Pid::from_raw(self.container.pid)) {
            (Main::Adopted { pidfd: Some(pidfd) }, _) => {
                rustix::process::pidfd_send_signal(pidfd, signal)
            }
            // Until we reap the child, its number cannot be given to another process or group.
            (&Main::Child { own_session, .. }, Some(pid)) if self.status.is_none() => {
                let to_group =
                    own_session && rustix::process::kill_process_group(pid, signal).is_ok();
                if to_group {
                    Ok(())
                } else {
                    rustix::process::kill_process(pid, signal)
                }
            }
            _ => Ok(()),
        };
    }

    /// The container's processes. With no cgroup at all they are our children, orphans included.
    pub(super) fn processes(&self) -> Vec<i32> {
        let cgroup = &self.container.made.cgroup;
        if !cgroup.dirs.is_empty() {
            return cgroup.pids().into_iter().collect();
        }
        let children = std::fs::read_to_string("/proc/thread-self/children").unwrap_or_default();
        children.split_whitespace().flat_map(str::parse).collect()
    }

    pub(super) fn signal_all(&self, signal: Signal) {
        let cgroup = &self.container.made.cgroup;
        let reached = self.processes();
        if cgroup.dirs.is_empty() {
            for pid in reached.into_iter().filter_map(Pid::from_raw) {
                let _ = rustix::process::kill_process(pid, signal);
            }
            return;
        }
        // The command is outside while it starts, or if it had the right to leave.
        if !reached.contains(&self.container.pid) {
            self.signal_main(signal);
        }
        if signal == Signal::KILL {
            cgroup.kill()
        } else {
            cgroup.signal(signal)
        }
    }

    /// Delivers a signal that somebody sent to the job. TERM goes to every process, and any other to the
    /// command's process group, as from a terminal.
    pub(super) fn pass_on(&mut self, signal: Signal) {
        if !self.main_has_ended() {
            match signal {
                Signal::TERM => self.signal_all(signal),
                _ => self.signal_main(signal),
            }
        }
        self.note_signal(signal);
    }

    /// Takes note of a signal that the command has been sent. The command decides what follows, unless
    /// it has ended already.
    pub(super) fn note_signal(&mut self, signal: Signal) {
        if !ends_a_process(signal.as_raw()) {
            return;
        }
        match (self.main_has_ended(), signal) {
            (false, _) if self.interrupted_by == Some(Signal::TERM) => {}
            (false, _) => self.interrupted_by = Some(signal),
            (true, Signal::KILL) => self.stop(Reason::Killed, None, Duration::ZERO),
            (true, _) => self.stop(Reason::Killed, None, self.container.made.limits.grace.0),
        }
    }

    /// Stops every process, as Ctrl-Z would. TSTP will not do: the kernel discards it for a process
    /// group that has no parent in its session.
    pub(super) fn suspend(&mut self) {
        if self.kill_at.is_some() {
            return;
        }
        self.suspended = true;
        for _ in 0..SUSPEND_ROUNDS {
            let before = self.processes();
            self.signal_all(Signal::STOP);
            if self.processes() == before {
                break;
            }
        }
    }

    pub(super) fn resume(&mut self) {
        if std::mem::take(&mut self.suspended) {
            self.signal_all(Signal::CONT);
        }
    }

    /// The grace for a stop that the job's owner did not ask for.
    pub(super) fn capped_grace(&self) -> Duration {
        self.container.made.limits.grace.min(GRACE_CAP).0
    }

    /// Holds the present stop, and any later one, to this grace.
    pub(super) fn limit_grace(&mut self, most: Span) {
        let grace = &mut self.container.made.limits.grace;
        *grace = most.min(*grace);
        self.kill_at = self.kill_at.map(|at| at.min(Instant::now() + most.0));
    }

    fn main_has_succeeded(&self) -> bool {
        self.status.and_then(|status| status.exit_status()) == Some(0)
    }

    /// Called at each turn from the command's end, while other processes remain and are not being stopped.
    pub(super) fn attend_to_leftovers(&mut self) {
        let made = &self.container.made;
        let grace = made.limits.grace.0;
        if made.cgroup.dirs.is_empty() {
            // With no cgroup, it would count as one of the container's processes.
            self.watcher = None;
        }
        match self.interrupted_by {
            // Every process has had its TERM, and a second one could cut its clean-up short.
            Some(Signal::TERM) => return self.begin_stopping(None, grace),
            Some(_) if !self.main_has_succeeded() => return self.terminate(grace),
            // As on the NodeManager.
            _ if made.service == Service::Yarn => return self.terminate(grace),
            _ => {}
        }
        let now = Instant::now();
        let cpu_seconds = || made.cgroup.usage().cpu_seconds.unwrap_or(0.0);
        // Time under Ctrl-Z, or spent waiting for whoever reads `run`'s output, does not count.
        let is_paused = self.suspended || self.peers.streams.is_held_up();
        let counting = self.leftovers.take().filter(|_| !is_paused);
        let mut leftovers = counting.unwrap_or_else(|| Leftovers::new(now, cpu_seconds()));
        if leftovers.due() <= now {
            let pids = self.processes();
            let is_busy = leftovers::any_is_busy(&pids);
            if let Some(why) = leftovers.reason_to_stop(now, cpu_seconds(), is_busy) {
                self.notes.push(format!(
                    "stopped {} that the command left running, {why}",
                    leftovers::describe(&pids)
                ));
                return self.terminate(self.capped_grace());
            }
        }
        self.leftovers = Some(leftovers);
    }

    /// Has the ending name the processes that are about to get the first KILL, unless there was no grace.
    pub(super) fn note_kill(&mut self) {
        if self.kills_sent == 0 && self.had_grace {
            let pids = self.processes();
            let note = || {
                format!(
                    "killed {} when the grace ran out",
                    leftovers::describe(&pids)
                )
            };
            self.notes.extend((!pids.is_empty()).then(note));
        }
    }

    /// A job is not over while what its command left running is finishing, so cutting that short counts
    /// as it would for the command. If the command has failed, that failure stands.
    pub(super) fn stop(&mut self, reason: Reason, message: Option<String>, grace: Duration) {
        let is_finishing = self.main_has_succeeded()
            && self.container.made.service == Service::Local
            && self.kill_at.is_none()
            && !self.processes().is_empty();
        if self.cause.is_none() && (!self.main_has_ended() || is_finishing) {
            self.cause = Some((reason, message));
        }
        self.terminate(grace);
    }

    fn terminate(&mut self, grace: Duration) {
        self.begin_stopping(Some(Signal::TERM), grace);
    }

    /// Sends `first` to every process, and KILL after `grace`. A later call can only shorten the grace.
    pub(super) fn begin_stopping(&mut self, first: Option<Signal>, grace: Duration) {
        self.had_grace = !grace.is_zero();
        if self.kill_at.is_none() {
            (self.leftovers, self.suspended) = (None, false);
            if self.had_grace {
                first.inspect(|&signal| self.signal_all(signal));
                // A stopped process would sleep through its grace.
                self.signal_all(Signal::CONT);
            }
            self.peers.tell(&Event::Stopping);
        }
        self.kill_at = self
            .kill_at
            .into_iter()
            .chain([Instant::now() + grace])
            .min();
    }
}
