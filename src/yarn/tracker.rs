//! Registers with the ResourceManager, sends it heartbeats, and does as they answer.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use tokio::time::sleep;

use super::announce::{Announcer, LAST_STATUS_GRACE};
use super::link::Link;
use super::meter::{self, Meter, Sample};
use super::outcome::Outcome;
use super::proto::{
    Action, Amount, AppId, AttemptId, ContainerId, ContainerStatus, GPU, Grant, Health,
    HeartbeatReply, HeartbeatRequest, NodeStatus, RegisterReply, RegisterRequest, Resource,
    UnregisterRequest, exit_status, state, sub_state,
};
use super::{HADOOP_VERSION, Yarn, capacity, draining, now_ms, room};
use crate::container::Service;
use crate::node::{self, NodeReport};

const INTERVAL: Duration = Duration::from_secs(1);
/// News goes out at once, but a burst of it shares heartbeats this far apart.
const LEAST_INTERVAL: Duration = Duration::from_millis(20);
const REMINDERS: u8 = 2;
const RETRY: (Duration, Duration) = (Duration::from_millis(100), Duration::from_secs(5));
const RETRY_REFUSED: (Duration, Duration) = (Duration::from_secs(1), Duration::from_secs(60));

/// A registration that the ResourceManager has accepted.
struct Session {
    capacity: Resource,
    response_id: i32,
    /// The last heartbeat got no answer. If it did arrive, its repeat is answered from a cache and
    /// not read, so what the repeat says must be said once more.
    repeating: bool,
    /// How many more heartbeats name every application. The statuses of an unhealthy node are not
    /// read, and neither are those that come with the news of its recovery.
    reminders: u8,
}

/// A registration that it has refused.
struct Refusal {
    capacity: Resource,
    text: String,
    pause: Duration,
    at: Instant,
}

#[derive(Clone, Copy)]
enum Drain {
    Staying,
    /// The last container's status went out then; the scheduler needs a moment to take it in.
    EmptySince(Instant),
    Left {
        vacated: bool,
    },
}

/// The containers that a ResourceManager without work-preserving recovery no longer knows. It has
/// their work done again, once a registration tells it that their ApplicationMaster has ended.
#[derive(Clone, Copy)]
enum Forgotten {
    All,
    /// Those that were not granted by this run of it.
    OlderThan(i64),
}

pub struct Tracker {
    yarn: Arc<Yarn>,
    link: Link,
    session: Option<Session>,
    refusal: Option<Refusal>,
    drain: Drain,
    /// Registering waits until these have been stopped.
    forgotten: Option<Forgotten>,
    ill_from: Option<Instant>,
    announcer: Announcer,
    minimum: (i64, i32),
    token_sequence: i64,
    meters: (Meter, Meter),
    shown: String,
}

fn doubled(pause: Duration, (least, most): (Duration, Duration)) -> Duration {
    (pause * 2).clamp(least, most)
}

/// Reads "… minimums are 1024mb and 1 vcores", which beats what this host's site file says.
fn demanded_minimum(refusal: &str) -> Option<(i64, i32)> {
    let (memory, vcores) = refusal
        .split_once("minimums are ")?
        .1
        .split_once("mb and ")?;
    Some((
        memory.parse().ok()?,
        vcores.split_once(' ')?.0.parse().ok()?,
    ))
}

fn finished(statuses: &[ContainerStatus]) -> Vec<ContainerId> {
    let complete = statuses
        .iter()
        .filter(|status| status.state == state::COMPLETE);
    complete.map(|status| status.id).collect()
}

/// The end of a container that was never granted. On hearing it the ResourceManager notes that the
/// application is on this node, unless it knew, and orders its removal if it has ended.
fn reminder(app: AppId) -> ContainerStatus {
    let attempt = AttemptId { app, number: 1 };
    ContainerStatus {
        id: ContainerId { attempt, number: 0 },
        state: state::COMPLETE,
        sub_state: sub_state::DONE,
        execution_type: 1,
        ..Default::default()
    }
}

pub async fn unregister(yarn: &Yarn, link: &mut Link) -> Result<()> {
    link.call(
        "unRegisterNodeManager",
        &UnregisterRequest {
            node: yarn.id.clone(),
        },
    )
    .await
}

impl Tracker {
    pub fn new(yarn: Arc<Yarn>) -> Tracker {
        Tracker {
            link: Link::new(&yarn),
            session: None,
            refusal: None,
            drain: Drain::Staying,
            forgotten: None,
            ill_from: None,
            announcer: Announcer::default(),
            minimum: yarn.settings.minimum,
            token_sequence: 0,
            meters: Default::default(),
            shown: String::new(),
            yarn,
        }
    }

    /// Never gives up: the containers run on, however long the ResourceManager is away.
    pub async fn run(mut self) {
        // A node that cannot run Java would take every application's containers, and fail them.
        if let Some(lack) = self
            .yarn
            .settings
            .lacks_java
            .clone()
            .filter(|_| !self.yarn.with(|ledger| ledger.is_in_use()))
        {
            return self.show(
                false,
                format!("not registering, as {lack}; then restart the agent"),
            );
        }
        if self.yarn.settings.offers_gpus {
            self.yarn.node.settled_report().await;
        }
        // Caches that the ledger does not count are a NodeManager's, and would never be trimmed.
        if self
            .yarn
            .with(|ledger| ledger.apps.is_empty() && ledger.caches.is_empty())
        {
            self.yarn.vacate().await;
        }
        let mut reports = self.yarn.node.reports();
        let mut retry = Duration::ZERO;
        loop {
            let report = reports.borrow_and_update().clone();
            match self.step(&report).await {
                Ok(Duration::ZERO) => {}
                Ok(pause) => {
                    retry = Duration::ZERO;
                    self.show_state();
                    let rested = tokio::time::Instant::now() + LEAST_INTERVAL;
                    tokio::select! {
                        () = sleep(pause) => continue,
                        () = self.yarn.news.notified() => {}
                        Ok(()) = reports.changed() => {}
                    }
                    tokio::time::sleep_until(rested).await;
                }
                Err(error) => {
                    self.show(false, format!("{error:#}"));
                    retry = doubled(retry, RETRY);
                    sleep(retry).await;
                }
            }
        }
    }

    /// Makes the call that is due, and says how long until the next.
    async fn step(&mut self, report: &NodeReport) -> Result<Duration> {
        let drained = self.yarn.is_emptied() && !self.yarn.with(|ledger| ledger.has_map_outputs());
        match self.drain {
            _ if !drained => self.drain = Drain::Staying,
            Drain::EmptySince(then) if then.elapsed() >= INTERVAL => {
                unregister(&self.yarn, &mut self.link).await?;
                (self.session, self.drain) = (None, Drain::Left { vacated: false });
                self.end_every_app("The node has been drained.");
                return Ok(INTERVAL);
            }
            Drain::Left { vacated } => {
                self.drain = Drain::Left {
                    vacated: vacated || (!self.yarn.is_uploading() && self.yarn.vacate().await),
                };
                return Ok(INTERVAL);
            }
            _ => {}
        }

        self.forgotten = self.forgotten.filter(|&which| self.stop_forgotten(which));
        if self.forgotten.is_some() {
            return Ok(INTERVAL);
        }

        let capacity = self.offer(report);
        let refused = |refusal: &Refusal| {
            refusal.capacity == capacity && refusal.at.elapsed() < refusal.pause
        };
        if self
            .session
            .as_ref()
            .is_some_and(|session| session.capacity == capacity)
        {
            self.refusal = None;
        } else if !self.refusal.as_ref().is_some_and(refused) {
            self.register(report, capacity).await?;
            return Ok(Duration::ZERO);
        }
        let Some(pause) = self.heartbeat(report).await? else {
            return Ok(INTERVAL);
        };
        if drained && matches!(self.drain, Drain::Staying) {
            self.drain = Drain::EmptySince(Instant::now());
        }
        Ok(pause)
    }

    /// A draining node offers just what is in use, so that nothing more fits. It cannot offer less
    /// than the scheduler's minimum.
    fn offer(&self, report: &NodeReport) -> Resource {
        let (settings, mut offered) = (&self.yarn.settings, capacity(report));
        if draining(report).is_some() || self.announcer.bars_work().is_some() {
            let used = self.yarn.with(|ledger| {
                room::sum(
                    ledger
                        .unfinished()
                        .filter(|it| !it.grant.is_opportunistic()),
                )
            });
            let least = [self.minimum.0, self.minimum.1.into(), 0];
            offered = [0, 1, 2].map(|kind| offered[kind].min(used[kind].max(least[kind])));
        }
        let [memory_mb, vcores, value] = offered;
        let gpus = settings.offers_gpus.then(|| Amount {
            name: GPU.into(),
            value,
            units: None,
        });
        Resource {
            memory_mb,
            vcores: vcores.try_into().unwrap_or(i32::MAX),
            amounts: settings
                .other_resources
                .iter()
                .cloned()
                .chain(gpus)
                .collect(),
        }
    }

    /// Ill health is held back for a moment, or a container that has just ended would count as lost.
    fn illness(&mut self, report: &NodeReport, now: Instant) -> Option<String> {
        let Some(illness) = &report.health.unhealthy else {
            self.ill_from = None;
            return None;
        };
        let from = self.ill_from.get_or_insert_with(|| {
            match self.yarn.with(|ledger| ledger.containers.is_empty()) {
                true => now,
                false => now + LAST_STATUS_GRACE,
            }
        });
        (*from <= now).then(|| illness.clone())
    }

    fn status(
        &mut self,
        report: &NodeReport,
        response_id: i32,
        containers: Vec<ContainerStatus>,
    ) -> NodeStatus {
        let now = Instant::now();
        let shut = self
            .yarn
            .with(|ledger| self.announcer.shuts_node(ledger, now));
        let barred = self.announcer.bars_work().map(String::from);
        let unhealthy = self
            .illness(report, now)
            .or(barred.clone().filter(|_| shut));
        NodeStatus {
            node: self.yarn.id.clone(),
            response_id,
            containers,
            health: Health {
                healthy: unhealthy.is_none(),
                report: unhealthy
                    .or(draining(report))
                    .or(barred)
                    .unwrap_or_default(),
                reported_at_ms: now_ms(),
            },
            containers_use: self.meters.0.read(now, || {
                let all = report.placement.service(Service::Yarn);
                Sample {
                    memory_bytes: all.unreclaimable_bytes(),
                    cpu_seconds: all.cpu_seconds(),
                }
            }),
            node_use: self.meters.1.read(now, meter::host),
            keep_alive: match self.yarn.settings.aggregation {
                Some(_) => self.yarn.with(|ledger| ledger.awaiting_upload()),
                None => Vec::new(),
            },
            increased: self.yarn.with(|ledger| ledger.increased.clone()),
            opportunistic: self
                .yarn
                .with(|ledger| ledger.opportunistic_status(self.yarn.settings.opportunistic_queue)),
        }
    }

    async fn register(&mut self, report: &NodeReport, capacity: Resource) -> Result<()> {
        let containers = self.yarn.with(|ledger| {
            Vec::from_iter(ledger.containers.values().map(|entry| entry.registration()))
        });
        // Given no application, the ResourceManager removes the node and adds it again, which drops
        // the grants that have not reached us yet. Given one that it has listed for this node, it
        // lists it twice and strikes it once, and a graceful decommission then waits for its timeout.
        // One that it does not know is harmless; `reminder` names the real ones.
        let apps = vec![AppId::default()];
        let news = Announcer::everything(report);
        let request = RegisterRequest {
            node: self.yarn.id.clone(),
            http_port: self.yarn.http_port.into(),
            capacity: capacity.clone(),
            version: HADOOP_VERSION.into(),
            containers,
            apps,
            attributes: news.attributes(),
            partitions: news.partitions(),
            status: self.status(report, 0, Vec::new()),
        };
        // A registration resets the count of heartbeats, and a heartbeat with the wrong count gets
        // the node's containers killed. So if no answer comes, the old session is no longer safe.
        let before = self.session.take();
        let reply: RegisterReply = self.link.call("registerNodeManager", &request).await?;
        if reply.action() != Action::Normal {
            self.session = before;
            self.minimum = demanded_minimum(&reply.diagnostics).unwrap_or(self.minimum);
            if reply.diagnostics.starts_with("Disallowed NodeManager from") {
                self.shut_out(&reply.diagnostics);
            }
            self.note_refusal(capacity, reply.diagnostics);
            return Ok(());
        }
        // If it restarted while the agent was away, no heartbeat was answered with a resync.
        let older = Forgotten::OlderThan(reply.rm_identifier);
        if !self.yarn.settings.preserves_work && self.stop_forgotten(older) {
            self.forgotten = Some(older);
            return Ok(());
        }
        self.yarn
            .with(|ledger| ledger.roll_keys(reply.container_key, reply.caller_key));
        self.yarn
            .rm_identifier
            .send_replace(Some(reply.rm_identifier));
        self.yarn.node.set_problem("yarn capacity", None);
        self.refusal = None;
        // Each run of the ResourceManager counts from 1.
        self.token_sequence = 0;
        self.session = Some(Session {
            capacity,
            response_id: 0,
            repeating: false,
            reminders: REMINDERS,
        });
        let accepted = (reply.attributes_accepted, reply.partition_accepted);
        self.announcer
            .answered(news, accepted, &reply.diagnostics, Instant::now());
        Ok(())
    }

    /// Gives the time until the next heartbeat, or `None` if this one told the scheduler nothing.
    async fn heartbeat(&mut self, report: &NodeReport) -> Result<Option<Duration>> {
        let Some(response_id) = self.session.as_ref().map(|session| session.response_id) else {
            return Ok(None);
        };
        let (statuses, keys) = self.yarn.with(|ledger| {
            let unheard = ledger.containers.values().filter(|entry| !entry.delivered);
            (
                unheard.map(|entry| entry.status()).collect::<Vec<_>>(),
                ledger.keys.clone(),
            )
        });
        let finished = finished(&statuses);
        let mut status = self.status(report, response_id, statuses);
        let Some(session) = &mut self.session else {
            return Ok(None);
        };
        if !status.health.healthy {
            session.reminders = REMINDERS + 1;
        } else if session.reminders > 0 {
            let apps = self.yarn.with(|ledger| ledger.active_apps());
            status.containers.extend(apps.into_iter().map(reminder));
        }
        let news = self.announcer.due(report, Instant::now());
        let request = HeartbeatRequest {
            status,
            uploads: self.yarn.with(|ledger| ledger.uploads.clone()),
            container_key: keys.containers.current().cloned(),
            caller_key: keys.callers.current().cloned(),
            attributes: news.attributes(),
            partitions: news.partitions(),
            token_sequence: self.token_sequence,
        };
        let was_repeat = std::mem::replace(&mut session.repeating, true);
        let reply: HeartbeatReply = self.link.call("nodeHeartbeat", &request).await?;
        match reply.action() {
            Action::Normal => {}
            Action::Resync => {
                tracing::info!(
                    "the ResourceManager asks for a new registration: {:?}",
                    reply.diagnostics
                );
                self.session = None;
                self.forgotten = (!self.yarn.settings.preserves_work).then_some(Forgotten::All);
                self.yarn.rm_identifier.send_replace(None);
                self.yarn.with(|ledger| {
                    ledger
                        .containers
                        .values_mut()
                        .for_each(|entry| entry.delivered = false)
                });
                self.yarn.news.notify_one();
                return Ok(None);
            }
            Action::Shutdown => {
                let capacity = session.capacity.clone();
                self.shut_out(&reply.diagnostics);
                self.note_refusal(capacity, reply.diagnostics);
                return Ok(None);
            }
        }
        (session.response_id, session.repeating) = (reply.response_id, false);
        if !was_repeat {
            session.reminders = session.reminders.saturating_sub(1);
            let accepted = (reply.attributes_accepted, reply.partition_accepted);
            self.announcer
                .answered(news, accepted, &reply.diagnostics, Instant::now());
            self.yarn.with(|ledger| {
                ledger.delivered(&finished, now_ms());
                ledger.uploads.drain(..request.uploads.len());
                ledger.increased.drain(..request.status.increased.len());
            });
        }
        let interval = u64::try_from(reply.interval_ms).ok().filter(|&ms| ms > 0);
        self.token_sequence = reply.token_sequence;
        self.yarn.obey(reply);
        Ok((!was_repeat).then(|| interval.map_or(INTERVAL, Duration::from_millis)))
    }

    /// Tells whether any of them has yet to end.
    fn stop_forgotten(&self, which: Forgotten) -> bool {
        let is_forgotten = |grant: &Grant| match which {
            Forgotten::All => true,
            Forgotten::OlderThan(run) => grant.rm_identifier != run,
        };
        let left = self.yarn.with(|ledger| {
            let left = ledger.unfinished().filter(|it| is_forgotten(&it.grant));
            Vec::from_iter(left.map(|it| (it.grant.id, it.stop.is_some())))
        });
        let why = "Container killed on a resync, as the ResourceManager does not preserve work.";
        for &(id, _) in left.iter().filter(|(_, is_stopping)| !is_stopping) {
            self.yarn.stop(
                id,
                Outcome::new(exit_status::KILLED_BY_RESOURCE_MANAGER, why),
            );
        }
        !left.is_empty()
    }

    /// The node is excluded or decommissioned, and its containers have been given up for lost.
    fn shut_out(&mut self, why: &str) {
        self.session = None;
        self.yarn.rm_identifier.send_replace(None);
        self.end_every_app(why);
    }

    fn end_every_app(&self, why: &str) {
        for app in self.yarn.with(|ledger| ledger.active_apps()) {
            self.yarn.end_app(
                app,
                &Outcome::new(exit_status::KILLED_BY_RESOURCE_MANAGER, why),
            );
        }
    }

    fn note_refusal(&mut self, capacity: Resource, text: String) {
        let last = self.refusal.take().map(|refusal| refusal.pause);
        let pause = doubled(last.unwrap_or_default(), RETRY_REFUSED);
        self.refusal = Some(Refusal {
            capacity,
            text,
            pause,
            at: Instant::now(),
        });
    }

    fn show_state(&mut self) {
        let (node, address) = (&self.yarn.id, self.link.address());
        let (good, text) = match (&self.refusal, &self.session, self.drain) {
            (_, _, Drain::Left { vacated }) => {
                let text = match (vacated, &self.yarn.node.report().drain) {
                    (false, _) => "unregistered, and finishing applications' logs and files",
                    (true, Some(_)) => "drained, and unregistered until `nodeward resume`",
                    (true, None) => "drained, and unregistered until the disks have room",
                };
                (true, text.into())
            }
            (Some(refusal), ..) => (
                false,
                format!(
                    "refused by the ResourceManager at {address}: {}",
                    refusal.text
                ),
            ),
            (None, Some(_), _) => (
                true,
                format!("registered as {node} with the ResourceManager at {address}"),
            ),
            (None, None, _) => (
                false,
                format!("registering with the ResourceManager at {address}"),
            ),
        };
        self.show(good, text);
        self.yarn
            .node
            .set_problem("labels: YARN", self.announcer.problem());
    }

    fn show(&mut self, good: bool, text: String) {
        let text = text.replace(char::is_control, " ");
        if text != self.shown {
            match good {
                true => tracing::info!("YARN: {text}"),
                false => tracing::warn!("YARN: {text}"),
            }
            self.yarn.node.set_link(
                "yarn",
                node::Link {
                    connected: good,
                    detail: text.clone(),
                },
            );
            self.shown = text;
        }
    }
}
