//! What the agent does while the executor's own service is down: it starts nothing, says why, and keeps
//! nobody waiting for an answer that cannot come.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, anyhow, bail};
use serde::de::DeserializeOwned;
use tokio::time::{Instant, sleep, sleep_until};

use super::executor_link::{PATIENCE, pause};
use super::{Node, NodeReport};
use crate::executor::protocol::{Reply, Request};
use crate::executor::tree::AGENT_LOCK;
use crate::folder::Folder;

pub const EXECUTOR_DOWN: &str =
    "the executor is not running; see `systemctl status nodeward-executor`";
/// Up to this long after it went down, the executor is taken to be restarting.
const RESTART_TIME: Duration = Duration::from_secs(5);
/// More than a user's look-up may take.
const ANSWER_TIME_LIMIT: Duration = Duration::from_secs(45);

/// The executor holds its lock for as long as it runs. Opening it may fail for want of descriptors,
/// which says nothing of the executor.
fn is_running(folder: &Folder) -> bool {
    match folder.file(AGENT_LOCK, rustix::fs::OFlags::RDONLY) {
        Ok(lock) => lock.try_lock_shared().is_err(),
        Err(error) => error.kind() != std::io::ErrorKind::NotFound,
    }
}

/// For an agent that is starting, before it opens its socket, where clients would wait for it.
pub fn await_executor(folder: &Folder) -> Result<()> {
    let deadline = Instant::now() + PATIENCE;
    while !is_running(folder) {
        if Instant::now() > deadline {
            bail!(EXECUTOR_DOWN);
        }
        std::thread::sleep(Duration::from_millis(50));
    }
    Ok(())
}

impl NodeReport {
    pub fn executor_is_down(&self) -> bool {
        self.executor_down_since.is_some()
    }
}

impl Node {
    /// Keeps the report true to whether the executor runs.
    pub async fn watch_executor(self: Arc<Self>) {
        let folder = &self.executor.folder;
        loop {
            match folder.file(AGENT_LOCK, rustix::fs::OFlags::RDONLY) {
                // The lock is let go at once, so that the next executor can have it.
                Ok(lock) => drop(tokio::task::spawn_blocking(move || lock.lock_shared()).await),
                Err(_) => sleep(RESTART_TIME).await,
            }
            if is_running(folder) {
                sleep(Duration::from_millis(50)).await;
                continue;
            }
            tracing::warn!("nothing new will start: {EXECUTOR_DOWN}");
            self.change_report(|report| report.executor_down_since = Some(Instant::now()));
            for tries in (0..7).chain(std::iter::repeat(7)) {
                pause(tries).await;
                if is_running(folder) {
                    break;
                }
            }
            tracing::info!("the executor is back");
            self.change_report(|report| report.executor_down_since = None);
        }
    }

    /// Asks the executor something that a user is waiting for.
    pub(super) async fn ask_promptly<T: DeserializeOwned>(
        &self,
        request: &Request,
    ) -> Result<Reply<T>> {
        let mut reports = self.reports();
        let stays_down = async {
            loop {
                let since = reports.borrow_and_update().executor_down_since;
                let due = since.unwrap_or_else(Instant::now) + RESTART_TIME;
                tokio::select! {
                    () = sleep_until(due), if since.is_some() => return,
                    _ = reports.changed() => {}
                }
            }
        };
        tokio::select! {
            biased;
            answer = self.executor.open(request) => Ok(answer?.0),
            () = stays_down => Err(anyhow!(EXECUTOR_DOWN)),
            () = sleep(ANSWER_TIME_LIMIT) => Err(anyhow!(
                "the executor gave no answer within {ANSWER_TIME_LIMIT:?}; see `systemctl status nodeward-executor`"
            )),
        }
    }
}
