//! The end of an application: its logs are aggregated, its files removed, and the caches trimmed.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, anyhow};

use super::ledger::{App, Stage};
use super::outcome::Outcome;
use super::proto::{AppId, UploadReport, VIEW_APP};
use super::worker::{Aggregation, Task, Upload};
use super::workers::Owner;
use super::{EXECUTOR_TIME, Yarn, executor_within, now_ms};
use crate::executor::protocol::Request;
use crate::hadoop::keytab::Keytab;

/// The hidden verb that makes the root of the aggregated logs, as the node's principal.
pub const LOG_ROOT_VERB: &str = "make-log-root";

/// The ResourceManager calls an aggregation timed out after ten minutes.
const UPLOAD_PAUSES: [u64; 4] = [1, 10, 60, 180];
/// After those the upload is reported as failed, and tried this often for as long as the logs are kept.
const LATE_UPLOAD_PAUSE: Duration = Duration::from_secs(300);
/// The longest wait for the caches to be removed. After it the executor goes on alone.
const REMOVAL_TIME: Duration = Duration::from_secs(300);

impl Yarn {
    pub(super) fn owner(&self, app: AppId) -> Option<Owner> {
        let submitter = self.with(|ledger| Some(ledger.apps.get(&app)?.submitter.clone()))?;
        Some(Owner { app, submitter })
    }

    pub(super) fn resume_retirements(self: &Arc<Self>) {
        self.with(|ledger| {
            for (id, ended_at_ms) in ledger
                .apps
                .values()
                .filter_map(|app| Some((app.id, app.ended_at_ms?)))
            {
                tokio::spawn(self.clone().retire(id, ended_at_ms));
            }
        });
    }

    /// Stops what is left of an application, and then retires it.
    pub(super) fn end_app(self: &Arc<Self>, app: AppId, outcome: &Outcome) {
        let now = now_ms();
        if let Some(unfinished) = self.with(|ledger| ledger.end_app(app, now)) {
            unfinished
                .into_iter()
                .for_each(|id| self.stop(id, outcome.clone()));
            tokio::spawn(self.clone().retire(app, now));
        }
    }

    /// Gives up if the application starts another container here: its next end begins afresh.
    async fn retire(self: Arc<Self>, id: AppId, ended_at_ms: i64) -> Option<()> {
        let still_ended = || {
            self.with(|ledger| {
                let app = ledger
                    .apps
                    .get(&id)
                    .filter(|app| app.ended_at_ms == Some(ended_at_ms))?;
                Some(app.clone())
            })
        };
        let reach = |stage| {
            still_ended()?;
            self.with(|ledger| ledger.change_app(id, |app| app.stage = stage));
            Some(())
        };
        let left_of = |keep: Duration| {
            let waited = Duration::from_millis((now_ms() - ended_at_ms).try_into().unwrap_or(0));
            keep.saturating_sub(waited)
        };
        let after = |keep| tokio::time::sleep(left_of(keep));
        let (app, owner) = (still_ended()?, self.owner(id)?);
        drop(app.in_use.write().await);

        let clear_files = async {
            if app.stage == Stage::HasFiles {
                after(self.settings.keep_files).await;
                let alone = app.in_use.write().await;
                still_ended()?;
                self.shuffle.close_app(id);
                self.tidy(&owner, Task::RemoveApp).await;
                self.workers.dismiss(&owner);
                drop(alone);
                self.trim_caches(&owner).await;
                reach(Stage::HasLogs)?;
            }
            Some(())
        };
        let aggregate = async {
            let Some(to) = &self.settings.aggregation else {
                return Some(false);
            };
            if app.uploaded {
                return Some(true);
            }
            let mut failures = 0;
            let uploaded = loop {
                if let Err(error) = self
                    .log_root
                    .get_or_try_init(|| self.make_log_root(to))
                    .await
                {
                    tracing::warn!("cannot make {}: {:?}", to.root, format!("{error:#}"));
                }
                let alone = app.in_use.write().await;
                // Its tokens may have been renewed since the last try.
                let task = upload(&still_ended()?, to);
                let tried = self.workers.perform(&owner, &task).await;
                drop(alone);
                match (
                    tried,
                    upload_pause(failures, left_of(self.settings.keep_logs)),
                ) {
                    (Err(error), Some(pause)) => {
                        tracing::warn!(
                            "the logs of {id} are not aggregated yet: {:?}",
                            format!("{error:#}")
                        );
                        if failures == UPLOAD_PAUSES.len() {
                            self.report_upload(id, Err(error));
                        }
                        failures += 1;
                        tokio::time::sleep(pause).await
                    }
                    (uploaded, _) => break uploaded,
                }
            };
            let whole = |gap: Option<String>| gap.map_or(Ok(()), |gap| Err(anyhow!(gap)));
            Some(self.report_upload(id, uploaded.and_then(whole)))
        };
        let (cleared, uploaded) = tokio::join!(clear_files, aggregate);
        if cleared.and(uploaded)? {
            still_ended()?;
        } else {
            after(self.settings.keep_logs).await;
        }

        let _alone = app.in_use.write().await;
        still_ended()?;
        if let Err(error) = self.workers.remove_logs(&owner).await {
            tracing::warn!("cannot remove the logs of {id}: {:?}", format!("{error:#}"));
        }
        still_ended()?;
        self.with(|ledger| ledger.remove_app(id));
        Some(())
    }

    /// Under Kerberos a worker cannot claim to be the daemon.
    async fn make_log_root(&self, to: &Aggregation) -> Result<()> {
        if self.login.is_none() || to.root.scheme == "file" {
            return Ok(());
        }
        let (mut maker, url) = (
            tokio::process::Command::new("/proc/self/exe"),
            to.root.to_string(),
        );
        maker.arg0("nodeward").args([LOG_ROOT_VERB, "--"]);
        maker
            .args(&self.node.report().config.yarn.conf_dir)
            .arg(&url);
        let keytab =
            executor_within(EXECUTOR_TIME, self.node.executor().keytab(Keytab::Node)).await?;
        crate::node::visit(maker, &url, &keytab).await.map(drop)
    }

    /// Whether some application's logs have yet to be aggregated and removed.
    pub(super) fn is_uploading(&self) -> bool {
        self.settings.aggregation.is_some()
            && self.with(|ledger| ledger.apps.values().any(|app| !app.upload_failed))
    }

    fn report_upload(&self, app: AppId, uploaded: Result<()>) -> bool {
        let failure = uploaded
            .err()
            .map(|error| format!("{error:#}").replace(char::is_control, " "));
        let problem = failure.as_ref().map(|why| {
            format!("the logs of {app} were not aggregated, and stay on this node: {why}")
        });
        self.node.set_problem("log aggregation", problem);
        let succeeded = failure.is_none();
        self.with(|ledger| {
            ledger.change_app(app, |app| {
                app.uploaded = succeeded && app.ended_at_ms.is_some();
                app.upload_failed = !succeeded && app.ended_at_ms.is_some();
            });
            let (status, diagnostics) =
                (if succeeded { 4 } else { 5 }, failure.unwrap_or_default());
            ledger.uploads.push(UploadReport {
                app,
                status,
                diagnostics,
            });
        });
        self.news.notify_one();
        succeeded
    }

    /// Holds all caches together to the target. The submitters who have been away longest lose theirs first.
    async fn trim_caches(&self, latest: &Owner) {
        let target = self.settings.cache_bytes;
        let trim = async |submitter: &String, bytes| {
            let owner = Owner {
                app: latest.app,
                submitter: submitter.clone(),
            };
            let sizes = self
                .workers
                .perform::<[u64; 2]>(&owner, &Task::Trim(bytes))
                .await;
            self.workers.dismiss(&owner);
            sizes
                .inspect_err(|error| {
                    tracing::warn!("cannot trim a cache: {:?}", format!("{error:#}"))
                })
                .unwrap_or_default()
        };
        let [private, mut public] = trim(&latest.submitter, target).await;
        let caches = self.with(|ledger| {
            ledger.note_cache(&latest.submitter, private, true);
            ledger.caches.clone()
        });
        let mut total: u64 = caches.iter().map(|(_, bytes)| bytes).sum();
        for (submitter, bytes) in caches {
            let Some(excess @ 1..) = (total + public).checked_sub(target) else {
                return;
            };
            let left;
            [left, public] = trim(&submitter, (bytes + public).saturating_sub(excess)).await;
            total = total - bytes + left;
            self.with(|ledger| ledger.note_cache(&submitter, left, false));
        }
    }

    /// Leaves the local directories as a NodeManager expects them, once no application has files there.
    pub(super) async fn vacate(&self) -> bool {
        if self.with(|ledger| ledger.apps.values().any(|app| app.stage == Stage::HasFiles)) {
            return false;
        }
        match executor_within(REMOVAL_TIME, self.node.executor().ask(&Request::Vacate)).await {
            Ok(()) => self.with(|ledger| ledger.forget_caches()),
            Err(error) => tracing::warn!("YARN: {error:#}"),
        }
        true
    }

    pub(super) async fn tidy(&self, owner: &Owner, task: Task) {
        if let Err(error) = self.workers.perform::<()>(owner, &task).await {
            tracing::warn!(
                "cannot clean up after {}: {:?}",
                owner.app,
                format!("{error:#}")
            );
        }
    }
}

/// The pause after a failed upload with so many failures before it, or `None` to give up.
fn upload_pause(earlier: usize, kept_for: Duration) -> Option<Duration> {
    match UPLOAD_PAUSES.get(earlier) {
        Some(&seconds) => Some(Duration::from_secs(seconds)),
        None => (!kept_for.is_zero()).then_some(kept_for.min(LATE_UPLOAD_PAUSE)),
    }
}

fn upload(app: &App, to: &Aggregation) -> Task {
    let name = |&kind| {
        if kind == VIEW_APP {
            "VIEW_APP"
        } else {
            "MODIFY_APP"
        }
    };
    Task::UploadLogs(Upload {
        to: to.clone(),
        app: app.id,
        acls: app
            .acls
            .iter()
            .map(|(kind, acl)| (name(kind).into(), acl.clone()))
            .collect(),
        choice: app.logs.clone(),
        tokens: app.tokens.tokens(None),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_upload_is_tried_until_the_logs_are_removed() {
        let tries = |keep| {
            let (mut times, keep) = (vec![Duration::ZERO], Duration::from_secs(keep));
            while let Some(&now) = times.last()
                && let Some(pause) = upload_pause(times.len() - 1, keep.saturating_sub(now))
            {
                times.push(now + pause);
            }
            Vec::from_iter(times.iter().map(Duration::as_secs))
        };
        assert_eq!(tries(1), [0, 1, 11, 71, 251]);
        assert_eq!(tries(1000), [0, 1, 11, 71, 251, 551, 851, 1000]);
    }
}
