//! The work that no request waits for: syncing endings, expiring old jobs, and a drain's deadline.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;

use super::Node;
use super::job::{DONE, key};
use crate::container::ContainerId;
use crate::executor::logs::Stream;
use crate::executor::protocol::Request;
use crate::units::{counted, now_ms};

/// Keeps a job's number from being used again after its record has expired.
pub(super) const LAST_NUMBER: &str = "node/last-number";
/// Endings gather for this long, so that a busy node spends one sync and one request on many.
const GATHER: Duration = Duration::from_millis(200);
const RETRY_MS: u64 = 5000;
const MOST_EXPIRED_AT_ONCE: usize = 5000;
/// The part of a low disk that finished jobs' logs may keep.
const LOGS_PERCENT: u64 = 10;

impl Node {
    pub(super) async fn keep_up(self: Arc<Self>) {
        loop {
            let deadline = self.enforce_drain();
            let expiry = self.tidy().await;
            self.set_problem(
                "upkeep",
                expiry.as_ref().err().map(|error| format!("{error:#}")),
            );
            let due = deadline
                .into_iter()
                .chain(expiry.unwrap_or(Some(now_ms() + RETRY_MS)))
                .min();
            let sleep = tokio::time::sleep(Duration::from_millis(
                due.unwrap_or(0).saturating_sub(now_ms()),
            ));
            tokio::select! {
                () = sleep, if due.is_some() => {}
                () = self.upkeep.notified() => tokio::time::sleep(GATHER).await,
            }
        }
    }

    /// Stops what still runs after a drain's deadline. Returns the deadline if it is yet to come.
    fn enforce_drain(self: &Arc<Self>) -> Option<u64> {
        let deadline = self.report().drain.as_ref()?.deadline_ms?;
        if deadline > now_ms() {
            return Some(deadline);
        }
        let running: Vec<ContainerId> = self
            .state()
            .live
            .values()
            .filter(|live| live.job.admitted.is_some())
            .map(|live| live.job.id.clone())
            .collect();
        running.iter().for_each(|id| self.stop(id));
        running.iter().for_each(|id| self.cap_grace(id));
        None
    }

    /// Returns when the next job expires.
    async fn tidy(&self) -> Result<Option<u64>> {
        {
            let state = &mut *self.state();
            for job in std::mem::take(&mut state.unsaved).into_values() {
                self.save_finished(state, job);
            }
        }
        let (expired, next) = self.expired();
        if !expired.is_empty() {
            let count = expired.len();
            self.executor
                .ask::<()>(&Request::Forget { ids: expired })
                .await?;
            let state = &mut *self.state();
            // Removing makes room, so it goes ahead even if this cannot be written.
            let _ = self.store.put(LAST_NUMBER, &state.last_number);
            for id in state.finished.drain(..count) {
                self.store.remove(&key(DONE, &id));
            }
        }
        self.shed_logs().await?;
        self.store.sync().await?;
        anyhow::ensure!(
            self.state().unsaved.is_empty(),
            "some endings are not yet in the journal: its disk is full"
        );
        Ok(next)
    }

    /// While the node is closed for lack of disk space, removes the largest logs of finished jobs until
    /// the rest fit their share. Otherwise one user's output could keep it closed for days.
    async fn shed_logs(&self) -> Result<()> {
        if self.report().health.paused.is_none() && self.disk_full().is_none() {
            return Ok(());
        }
        let folder = &self.executor.folder;
        let disk = rustix::fs::fstatvfs(folder)?;
        let share = disk.f_blocks * disk.f_frsize / 100 * LOGS_PERCENT;
        if self.store.free_bytes() > share {
            return Ok(());
        }
        let mut logs: Vec<(u64, ContainerId)> = {
            let state = self.state();
            let size = |id| Stream::BOTH.iter().map(|log| log.on_disk(folder, id)).sum();
            // The record goes with the log, and has the only copy of an unsaved ending.
            let saved = state
                .finished
                .iter()
                .filter(|id| !state.unsaved.contains_key(id));
            saved.map(|id| (size(id), id.clone())).collect()
        };
        logs.sort_by_key(|(size, _)| *size);
        let mut kept = 0;
        logs.retain(|(size, _)| {
            kept += size;
            kept > share
        });
        if logs.is_empty() {
            return Ok(());
        }
        self.store.sync().await?;
        let ids = Vec::from_iter(logs.into_iter().map(|(_, id)| id));
        tracing::warn!(
            "the disk is low, so the logs of {} go early",
            counted(ids.len(), "finished job")
        );
        self.executor
            .ask::<()>(&Request::Forget { ids: ids.clone() })
            .await?;
        let state = &mut *self.state();
        for id in ids {
            let mut job = self.job_in(state, &id)?;
            if let Some(ending) = &mut job.ending {
                ending.add_note("its log was removed because the disk was low");
            }
            self.save_finished(state, job);
        }
        Ok(())
    }

    /// The oldest finished jobs that are past the limits, and when the next one will be.
    fn expired(&self) -> (Vec<ContainerId>, Option<u64>) {
        let (state, report) = (self.state(), self.report());
        let limits = &report.config.jobs;
        let surplus = state.finished.len().saturating_sub(limits.keep_finished);
        let agent_started_ms =
            now_ms().saturating_sub(self.started_at.elapsed().as_millis() as u64);
        let mut expired = Vec::new();
        for id in state
            .finished
            .iter()
            .take_while(|id| !state.unsaved.contains_key(id))
        {
            let finished_at_ms = self
                .job_in(&state, id)
                .ok()
                .and_then(|job| job.ending)
                .map_or(0, |ending| ending.finished_at_ms);
            // Even a surplus job stays a moment, for those who are waiting to hear of it. If it ended
            // while the agent was down, they are only now connecting again.
            let expires_at_ms = match expired.len() < surplus {
                true => finished_at_ms.max(agent_started_ms) + 1000,
                false => finished_at_ms + limits.keep_finished_for.0.as_millis() as u64,
            };
            if expires_at_ms > now_ms() || expired.len() == MOST_EXPIRED_AT_ONCE {
                return (
                    expired,
                    Some(expires_at_ms.max(now_ms() + GATHER.as_millis() as u64)),
                );
            }
            expired.push(id.clone());
        }
        (expired, None)
    }
}
