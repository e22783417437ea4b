//! Runs the health checks, each at its own pace, and adds their findings up.
//!
//! A ResourceManager kills everything on a node that is unhealthy, so only failed disks and health scripts say that.
//! Low space merely pauses admission.

mod disk;

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::{join, join_all};
use tokio::sync::watch;
use tokio::time::sleep;

use super::{Health, Node};
use crate::config::{Checks, Config, DiskGroup, Script};

const AWAITING_SCRIPTS: &str = "the health scripts have not run yet";

impl Health {
    /// What to report until the checks have answered.
    pub(super) fn at_start(config: &Config) -> Self {
        let checks = config.health_checks();
        let waits = checks.scripts_first && !checks.scripts.is_empty();
        Self {
            paused: waits.then(|| AWAITING_SCRIPTS.into()),
            ..Self::default()
        }
    }

    fn sum<'a>(findings: impl Iterator<Item = &'a Self> + Clone) -> Self {
        let reasons = |of: fn(&Self) -> Option<&str>| {
            let mut reasons: Vec<_> = findings.clone().filter_map(of).collect();
            reasons.dedup();
            (!reasons.is_empty()).then(|| reasons.join("; "))
        };
        Self {
            unhealthy: reasons(|finding| finding.unhealthy.as_deref()),
            paused: reasons(|finding| finding.paused.as_deref()),
            bad_directories: findings
                .clone()
                .flat_map(|finding| finding.bad_directories.clone())
                .collect(),
        }
    }
}

impl Node {
    pub(super) async fn check_health(self: Arc<Self>) {
        let mut reports = self.reports();
        loop {
            let checks = self.report().config.health_checks();
            tokio::select! {
                () = self.run_checks(&checks) => {}
                _ = reports.wait_for(|report| report.config.health_checks() != checks) => {}
            }
        }
    }

    /// Never returns: there is always the state directory to watch.
    async fn run_checks(self: &Arc<Self>, checks: &Checks) {
        let scripts = &checks.scripts;

        // Until a check has answered, what was last reported stands in for it.
        let before = self.report().health.clone();
        let findings = watch::Sender::new(vec![None; scripts.len() + checks.disks.len()]);
        let note = |slot: usize, finding: Health| {
            let unusable = scripts.iter().find(|script| !script.is_executable());
            self.set_problem("health script", unusable.map(not_run));
            findings.send_modify(|findings| findings[slot] = Some(finding));
            let findings = findings.borrow().clone();
            let pending = findings.contains(&None).then_some(&before);
            self.announce(match pending {
                Some(before) if *before != Health::default() => before.clone(),
                _ => Health::sum(findings.iter().flatten()),
            });
        };
        let note = &note;
        let disks = checks.disks.iter().zip(scripts.len()..);
        let disks =
            disks.map(|(group, slot)| watch_disks(group, move |finding| note(slot, finding)));
        let scripts = scripts.iter().zip(0..);
        let own = self.report().config.health.script.clone();
        let scripts = scripts.map(|(script, slot)| {
            let is_own = own.as_ref() == Some(&script.program);
            watch_script(script, is_own, move |finding| note(slot, finding))
        });
        join(join_all(scripts), join_all(disks)).await;
    }

    fn announce(self: &Arc<Self>, health: Health) {
        let before = &self.report().health;
        if health == *before {
            return;
        }
        match health.unhealthy.as_ref().or(health.paused.as_ref()) {
            Some(reason) => tracing::warn!("nothing new will start: {reason}"),
            None if before.unhealthy.is_some() || before.paused.is_some() => {
                tracing::info!("the health checks pass")
            }
            None => {}
        }
        let bad: Vec<_> = health
            .bad_directories
            .iter()
            .map(|directory| directory.display().to_string())
            .collect();
        self.set_problem(
            "disks",
            (!bad.is_empty()).then(|| format!("full or failed: {}", bad.join(", "))),
        );
        self.set_health(health);
    }
}

fn not_run(script: &Script) -> String {
    let program = script.program.display();
    format!("the health script {program} is not run: make it executable for the agent's account")
}

/// `is_own` tells `health.script` from those of `yarn-site.xml`.
async fn watch_script(script: &Script, is_own: bool, note: impl Fn(Health)) {
    loop {
        while is_own && !script.is_executable() {
            note(Health {
                paused: Some(not_run(script)),
                ..Health::default()
            });
            sleep(script.interval.0.min(Duration::from_secs(1))).await;
        }
        // Hadoop ignores one that it cannot run: a stale path must not cost the node its containers.
        let unhealthy = match script.is_executable() {
            true => script.complaint().await,
            false => None,
        };
        note(Health {
            unhealthy,
            ..Health::default()
        });
        sleep(script.interval.0).await;
    }
}

async fn watch_disks(group: &DiskGroup, note: impl Fn(Health)) {
    let mut disks: Vec<_> = group
        .directories
        .iter()
        .map(|_| disk::Watched::default())
        .collect();
    loop {
        let checks = disks.iter_mut().zip(&group.directories);
        let states = join_all(checks.map(|(disk, directory)| disk.check(group, directory))).await;
        note(group.judge(&states));
        sleep(group.interval.0).await;
    }
}
