//! Keeps the pools in force: the calendar's set, preemption, the cgroups' weights and the exports.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::{Caller, Job, Node, State};
use crate::config::Config;
use crate::container::{ContainerId, Service};
use crate::executor::protocol::{Command, Request};
use crate::pools::{Amount, Person, Plan, PoolState};
use crate::units::{Size, Vcores, now_ms};

/// Changes gather for this long, so that a busy node spends one round on many.
const GATHER: Duration = Duration::from_millis(200);
/// A sleep does not notice the clock being set, or the host being suspended.
const LONGEST_SLEEP_MS: u64 = 10_000;
const RETRY_MS: u64 = 5000;

/// The pools file in force, and which of its sets is.
#[derive(Default)]
pub(super) struct InForce {
    plan: Arc<Plan>,
    /// Absent until the scheduler has been given one.
    set: Option<String>,
    next_switch_ms: Option<u64>,
    export_due: bool,
}

#[derive(Serialize, Deserialize)]
#[cfg_attr(test, derive(utoipa::ToSchema))]
pub struct PoolsView {
    #[cfg_attr(test, schema(value_type = Option<String>))]
    pub file: Option<PathBuf>,
    pub set: String,
    /// When a window of the schedule next opens or closes.
    pub next_switch_ms: Option<u64>,
    pub services: Vec<ServiceView>,
    pub pools: Vec<PoolState>,
    pub notes: Vec<String>,
}

#[derive(Serialize, Deserialize)]
#[cfg_attr(test, derive(utoipa::ToSchema))]
pub struct ServiceView {
    pub name: String,
    pub percent: f64,
    /// The CPU that it is sure of, in cores.
    pub cpu_cores: f64,
    pub share: Amount,
}

async fn sleep_until(due_ms: Option<u64>) {
    let Some(due_ms) = due_ms else {
        return std::future::pending().await;
    };
    let left_ms = due_ms.saturating_sub(now_ms()).min(LONGEST_SLEEP_MS);
    tokio::time::sleep(Duration::from_millis(left_ms)).await
}

impl Node {
    /// The pools that the executor accepted along with `config`.
    pub(super) fn accepted_pools(&self, config: &Config) -> Result<Plan> {
        match config.pools.file {
            Some(_) => crate::executor::pools::stored(&self.executor.folder),
            None => Ok(Plan::default()),
        }
    }

    pub(super) fn adopt_pools(&self, state: &mut State, plan: Plan) {
        plan.notes.iter().for_each(|note| tracing::warn!("{note}"));
        state.pools = InForce {
            plan: plan.into(),
            ..InForce::default()
        };
        self.follow_calendar(state);
        self.review_all(state);
        self.pools_adopted.notify_one();
    }

    fn follow_calendar(&self, state: &mut State) {
        let (pools, problems) = (&mut state.pools, &mut state.problems);
        let (set, next_ms) = match pools.plan.calendar.at(now_ms()) {
            Ok(found) => (problems.remove("calendar"), found).1,
            Err(error) => {
                problems.insert(
                    "calendar",
                    format!("the schedule is not followed: {error:#}"),
                );
                (crate::pools::DEFAULT_SET, Some(now_ms() + RETRY_MS))
            }
        };
        pools.next_switch_ms = next_ms;
        if pools.set.as_deref() != Some(set)
            && let Ok(plan) = pools.plan.with_set(set)
        {
            if pools.set.replace(set.into()).is_some() {
                tracing::info!("the pools now have the set {set}");
            }
            pools.export_due = true;
            let total = state.scheduler.total();
            state.scheduler.configure(plan.into(), total);
            self.queue_changed.notify_one();
        }
    }

    pub(super) async fn keep_calendar(self: Arc<Self>) {
        loop {
            let due_ms = self.state().pools.next_switch_ms;
            tokio::select! {
                () = sleep_until(due_ms) => {}
                () = self.pools_adopted.notified() => continue,
            }
            let state = &mut *self.state();
            self.follow_calendar(state);
            self.start_what_fits(state);
        }
    }

    pub(super) async fn keep_pools(self: Arc<Self>) {
        loop {
            let mut due_ms = self.preempt(&mut self.state());
            for (subject, outcome) in [
                ("pools' cgroups", self.shape().await),
                ("pools' export", self.export().await),
            ] {
                if outcome.is_err() {
                    due_ms = due_ms.into_iter().chain([now_ms() + RETRY_MS]).min();
                }
                self.set_problem(subject, outcome.err().map(|error| format!("{error:#}")));
            }
            tokio::select! {
                () = sleep_until(due_ms) => {}
                () = self.queue_changed.notified() => tokio::time::sleep(GATHER).await,
            }
        }
    }

    /// Returns when to look again.
    fn preempt(self: &Arc<Self>, state: &mut State) -> Option<u64> {
        if self.report().closed().is_some() {
            return None;
        }
        let (victims, due_ms) = state.with_scheduler(|scheduler, state| {
            let all_taken = std::cell::LazyCell::new(|| self.taken(state));
            scheduler.preempt(now_ms(), |number, gone| {
                let mut taken = all_taken.clone();
                let freed = gone.iter().map(|number| ContainerId::numbered(*number));
                for grant in freed.filter_map(|id| state.granted.get(&id)) {
                    let found = taken.iter().position(|other| other == grant);
                    found.inspect(|&at| drop(taken.swap_remove(at)));
                }
                let job = &state.live[&ContainerId::numbered(number)].job;
                self.grant(state, job, &taken).is_ok()
            })
        });
        for victim in victims {
            if let Some(live) = state.live.get_mut(&ContainerId::numbered(victim.job)) {
                tracing::info!("job {} of {} is {}", victim.job, live.job.user, victim.why);
                let grace = victim.grace.min(live.job.limits.grace);
                live.preempted = Some(victim.why);
                live.send(Command::Preempt(grace));
            }
        }
        self.start_what_fits(state);
        due_ms
    }

    async fn shape(&self) -> Result<()> {
        let Some(branches) = self.state().scheduler.changed_branches() else {
            return Ok(());
        };
        // A launch that is under way may yet make a pool's cgroup, with the numbers of its time.
        self.settle(None).await;
        let shaped = self.executor.ask(&Request::Shape(branches)).await;
        shaped.inspect_err(|_| self.state().scheduler.reshape())
    }

    async fn export(&self) -> Result<()> {
        let config = self.report().config.pools.clone();
        let set = {
            let pools = &mut self.state().pools;
            let is_due = std::mem::take(&mut pools.export_due);
            pools.set.clone().filter(|_| is_due)
        };
        match (set, config.export_fair.or(config.export_capacity)) {
            (Some(set), Some(_)) => {
                let exported = self.executor.ask(&Request::ExportPools { set }).await;
                let warnings: Vec<String> =
                    exported.inspect_err(|_| self.state().pools.export_due = true)?;
                warnings.iter().for_each(|it| tracing::warn!("{it}"));
                Ok(())
            }
            _ => Ok(()),
        }
    }

    /// The pools file in force, with all of its sets.
    pub fn plan(&self) -> Arc<Plan> {
        self.state().pools.plan.clone()
    }

    /// Whether `caller` may stop or signal `job`.
    pub async fn may_stop(&self, caller: Caller, job: &Job) -> bool {
        let by_list = async {
            let (pool, uid) = (job.pool.as_ref()?, caller.uid.to_string());
            let standing = self.standing(&uid, Service::Local).await.ok()?;
            let person = Person {
                name: &standing.identity.name,
                groups: &standing.groups,
            };
            Some(self.plan().may_administer(person, pool))
        };
        caller.may_act_on(job) || by_list.await == Some(true)
    }

    pub async fn pools_view(&self) -> PoolsView {
        let report = self.settled_report().await;
        let (state, capacity) = (self.state(), &report.capacity);
        let service = |(name, percent): (&str, f64)| {
            let queue = [Service::Local, Service::Yarn]
                .into_iter()
                .find(|it| it.name() == name);
            let vcores = capacity
                .services
                .part_of(name, Vcores::whole(capacity.vcores).0);
            let other = Amount::new(Vcores(vcores), Size(capacity.memory_of(name)), 0.0);
            ServiceView {
                name: name.into(),
                percent,
                cpu_cores: capacity.cpu_limit_cores * percent / 100.0,
                share: queue.map_or(other, |queue| report.offer(queue, report.gpus().len())),
            }
        };
        let problems = state.problems.iter();
        let problems = problems.filter(|(subject, _)| {
            subject.starts_with("pools") || ["config", "calendar"].contains(subject)
        });
        let notes = state
            .pools
            .plan
            .notes
            .iter()
            .chain(problems.map(|(_, it)| it));
        PoolsView {
            file: report.config.pools.file.clone(),
            set: state.pools.set.clone().unwrap_or_default(),
            next_switch_ms: state.pools.next_switch_ms,
            services: capacity.services.iter().map(service).collect(),
            pools: state.scheduler.pools(),
            notes: notes.cloned().collect(),
        }
    }
}
