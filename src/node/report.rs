//! What the node tells its schedulers, and the changes to it: reload, discovery, health and drain.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};
use tokio::sync::watch;

use super::gather::Gathered;
use super::{EXECUTOR_DOWN, Happening, Node, RefusalKind};
use crate::capacity::Capacity;
use crate::cgroup::Placement;
use crate::config::Config;
use crate::executor::protocol::{Configured, Request};
use crate::hardware::gpu::Inventory;
use crate::units::{Span, now_ms};

pub(super) const DRAIN: &str = "node/drain";
/// For this long after the start, answers wait for discovery so as not to lack the GPUs.
const DISCOVERY_GRACE: Duration = Duration::from_secs(2);

/// Every reporter reads this, through [`Node::reports`].
#[derive(Clone, Debug, PartialEq)]
pub struct NodeReport {
    pub config: Config,
    pub capacity: Capacity,
    pub placement: Placement,
    /// Absent until discovery has answered.
    pub gpu: Option<Inventory>,
    pub hardware_labels: Vec<String>,
    /// The administrator's set, which stands in for the config's labels.
    pub administered: Option<Vec<String>>,
    /// Whether that set is empty only because no copy of it could be read.
    pub administered_lost: bool,
    pub gathered: Gathered,
    /// Whether the labels file and scripts have been asked since the start.
    pub labels_read: bool,
    pub health: Health,
    pub drain: Option<Drain>,
    pub executor_down_since: Option<tokio::time::Instant>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(test, derive(utoipa::ToSchema))]
pub struct Health {
    /// Failed disks or a health script. A ResourceManager that hears this kills every container.
    pub unhealthy: Option<String>,
    /// A reason to start nothing new, such as low disk space. It harms nothing that runs.
    pub paused: Option<String>,
    /// Those that are full or have failed, which new containers should keep off.
    #[cfg_attr(test, schema(value_type = Vec<String>))]
    pub bad_directories: Vec<PathBuf>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(test, derive(utoipa::ToSchema))]
pub struct Drain {
    pub since_ms: u64,
    /// When the containers that are still running get stopped.
    pub deadline_ms: Option<u64>,
    pub reason: Option<String>,
}

/// The state of the connection to a scheduler.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(test, derive(utoipa::ToSchema))]
pub struct Link {
    pub connected: bool,
    /// To whom, or why not.
    pub detail: String,
}

impl NodeReport {
    pub fn gpus(&self) -> &[crate::hardware::gpu::Gpu] {
        self.gpu.as_ref().map_or(&[], |inventory| &inventory.gpus)
    }

    /// Whether GPUs may yet turn up: discovery has not answered, or NVML is there but not working.
    pub fn gpus_unknown(&self) -> bool {
        self.gpu
            .as_ref()
            .is_none_or(|gpus| gpus.trouble().is_some())
    }

    /// Why nothing new may start, if so.
    pub fn closed(&self) -> Option<String> {
        let drain = self.drain.as_ref().map(|drain| match &drain.reason {
            Some(reason) => format!("the node is draining: {reason}"),
            None => "the node is draining".into(),
        });
        (self.executor_is_down().then(|| EXECUTOR_DOWN.into()))
            .or(drain)
            .or_else(|| self.health.unhealthy.clone())
            .or_else(|| self.health.paused.clone())
    }
}

impl Node {
    pub fn report(&self) -> Arc<NodeReport> {
        self.reports.borrow().clone()
    }

    /// Fires whenever the report changes.
    pub fn reports(&self) -> watch::Receiver<Arc<NodeReport>> {
        self.reports.subscribe()
    }

    /// The report, after giving discovery a moment if the agent has only just started.
    pub async fn settled_report(&self) -> Arc<NodeReport> {
        let mut reports = self.reports();
        let discovered = reports.wait_for(|report| report.gpu.is_some() && report.labels_read);
        let _ = tokio::time::timeout_at(self.started_at + DISCOVERY_GRACE, discovered).await;
        self.report()
    }

    pub(super) fn change_report(self: &Arc<Self>, change: impl FnOnce(&mut NodeReport)) {
        let mut report = NodeReport::clone(&self.report());
        change(&mut report);
        if report != *self.report() {
            let before = self.reports.send_replace(report.into());
            let of_labels = |it: &NodeReport| (it.sourced_labels(), it.unread_labels());
            if of_labels(&before) != of_labels(&self.report()) {
                self.review_all(&mut self.state());
            }
            let closed = self.report().closed();
            if closed != before.closed() {
                let what = closed.map_or(Happening::Opened, |why| Happening::Closed { why });
                self.state().events.tell(what);
            }
            self.upkeep.notify_one();
            self.admit(&mut self.state());
        }
    }

    /// `node.hostname`, or else the host's canonical name, which may take a DNS query.
    pub async fn hostname(&self) -> Result<String> {
        if let Some(configured) = &self.report().config.node.hostname {
            return Ok(configured.clone());
        }
        let resolve = || async { tokio::task::spawn_blocking(canonical_hostname).await? };
        self.fqdn.get_or_try_init(resolve).await.cloned()
    }

    pub fn set_health(self: &Arc<Self>, health: Health) {
        self.change_report(|report| report.health = health);
    }

    pub fn set_link(&self, scheduler: &'static str, link: Link) {
        let state = &mut *self.state();
        if state.links.get(scheduler).map(|old| old.connected) != Some(link.connected) {
            state.events.tell(Happening::Scheduler {
                name: scheduler.into(),
                connected: link.connected,
                detail: link.detail.clone(),
            });
        }
        state.links.insert(scheduler, link);
    }

    pub fn link(&self, scheduler: &str) -> Option<Link> {
        self.state().links.get(scheduler).cloned()
    }

    pub fn remove_link(&self, scheduler: &'static str) {
        self.state().links.remove(scheduler);
    }

    /// Shows something that needs attention in `status`, and logs it once. `None` clears it.
    pub fn set_problem(&self, subject: &'static str, problem: Option<String>) {
        let problems = &mut self.state().problems;
        match problem {
            Some(problem) if problems.get(subject) != Some(&problem) => {
                tracing::warn!("{problem}");
                problems.insert(subject, problem);
            }
            Some(_) => {}
            None => drop(problems.remove(subject)),
        }
    }

    /// Has the executor read the config again and apply it to the running containers.
    pub async fn reload(self: &Arc<Self>) -> Result<()> {
        let request = Request::Configure {
            agent_starting: false,
        };
        let answer = self.ask_promptly(&request).await?;
        let configured: Configured = answer.map_err(anyhow::Error::msg)?;
        self.note_refused_config(configured.refusal.as_deref());
        if let Some(refusal) = configured.refusal {
            return Err(
                RefusalKind::Invalid.because(format!("the old config stays in force: {refusal}"))
            );
        }
        let tree = configured.in_force;
        tracing::info!("reloaded the config: {}", tree.capacity.cpu_arithmetic);
        self.state().standings.clear();
        let adopted = (self.accepted_pools(&tree.config))
            .map(|plan| self.adopt_pools(&mut self.state(), plan))
            .context("the config was applied, but the old pools stay in force");
        self.set_problem("pools", adopted.as_ref().err().map(|it| format!("{it:#}")));
        self.change_report(|report| {
            (report.config, report.capacity, report.placement) =
                (tree.config, tree.capacity, tree.placement)
        });
        self.admit(&mut self.state());
        self.refresh_labels_briefly().await;
        adopted
    }

    pub(super) fn note_refused_config(&self, refusal: Option<&str>) {
        let problem = refusal.map(|refusal| {
            format!("the config was not applied, and the old one stays in force: {refusal}")
        });
        self.set_problem("config", problem);
    }

    /// Starts nothing new until [`Self::resume`], across restarts too. A drain that is under way keeps
    /// what is not given anew.
    pub async fn drain(
        self: &Arc<Self>,
        deadline: Option<Span>,
        reason: Option<String>,
    ) -> Result<()> {
        let mut drain = self.report().drain.clone().unwrap_or(Drain {
            since_ms: now_ms(),
            deadline_ms: None,
            reason: None,
        });
        let deadline_ms = deadline.map(|span| now_ms() + span.0.as_millis() as u64);
        drain.deadline_ms = deadline_ms.or(drain.deadline_ms);
        drain.reason = reason.or(drain.reason);
        self.store.put(DRAIN, &drain)?;
        self.change_report(|report| report.drain = Some(drain));
        self.store.sync().await
    }

    pub async fn resume(self: &Arc<Self>) -> Result<()> {
        self.store.try_remove(DRAIN)?;
        self.change_report(|report| report.drain = None);
        self.store.sync().await
    }
}

pub fn kernel_hostname() -> Result<String> {
    let name =
        nix::unistd::gethostname().context("cannot read the host's name; set node.hostname")?;
    Ok(name.to_string_lossy().into_owned())
}

/// As `hostname -f` finds it. A host that its resolver does not know keeps its plain name.
pub fn canonical_hostname() -> Result<String> {
    let name = kernel_hostname()?;
    let hints = dns_lookup::AddrInfoHints {
        flags: libc::AI_CANONNAME,
        ..Default::default()
    };
    let addresses = dns_lookup::getaddrinfo(Some(&name), None, Some(hints))
        .into_iter()
        .flatten();
    Ok(addresses
        .flatten()
        .find_map(|address| address.canonname)
        .unwrap_or(name))
}
