//! Takes jobs in, and starts them when the queue says so.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use tokio::time::Instant;

use super::RefusalKind::{DiskFull, Forbidden, Invalid, OverLimit};
use super::job::{Admitted, Attach, DONE, JOB, Job, Live, SPEC, key};
use super::stock::Offers;
use super::{Node, NodeReport, State};
use crate::container::{ContainerId, ContainerSpec, Service};
use crate::executor::protocol::Request;
use crate::executor::users::Standing;
use crate::labels;
use crate::pools::{Amount, Person, Scheduler};
use crate::units::{Size, now_ms};

/// How long a launch waits for a `run` to attach, or to come back after the agent's restart.
pub(super) const ATTACH_GRACE: Duration = Duration::from_secs(5);
/// The executor checks the user again at every launch, so this only delays a friendlier refusal.
const STANDING_LIFE: Duration = Duration::from_secs(30);
const MOST_QUEUED_BYTES_PER_USER: Size = Size::mib(1024);
/// Under this, nothing is accepted or started: what is left is for recording how jobs end.
const LEAST_FREE_DISK: Size = Size::mib(4);
pub(super) const TOKENS_KEPT: usize = 1024;
const RETRY: Duration = Duration::from_millis(500);

/// Who is asking, as the kernel says.
#[derive(Clone, Copy, Debug)]
pub struct Caller {
    pub uid: u32,
    pub admin: bool,
}

impl Caller {
    pub fn may_act_on(self, job: &Job) -> bool {
        self.may_act_for(job.uid, job.service)
    }

    pub(super) fn may_act_for(self, uid: u32, service: Service) -> bool {
        // YARN's containers all run as one user, who owns none of them.
        self.admin || (uid == self.uid && service == Service::Local)
    }
}

pub struct Submission {
    pub spec: ContainerSpec,
    pub attach: Attach,
    pub token: Option<String>,
}

impl Node {
    pub async fn caller(&self, uid: u32) -> Caller {
        let named = async {
            !self.report().config.node.admins.is_empty()
                && self
                    .standing(&uid.to_string(), Service::Local)
                    .await
                    .is_ok_and(|standing| standing.admin)
        };
        let admin = uid == 0 || uid == nix::unistd::geteuid().as_raw() || named.await;
        Caller { uid, admin }
    }

    pub(super) async fn standing(&self, user: &str, service: Service) -> Result<Arc<Standing>> {
        let cache_key = format!("{}/{user}", service.name());
        if let Some((at, standing)) = self.state().standings.get(&cache_key)
            && at.elapsed() < STANDING_LIFE
        {
            return Ok(standing.clone());
        }
        let request = Request::Identify {
            user: user.into(),
            service,
        };
        let answer = match service {
            Service::Local => self.ask_promptly(&request).await?,
            // A container that fails counts against its application, so it had better wait.
            Service::Yarn => self.executor.open(&request).await?.0,
        };
        let standing: Arc<Standing> = answer.map_err(|refusal| Invalid.because(refusal))?;
        let standings = &mut self.state().standings;
        standings.retain(|_, (at, _)| at.elapsed() < STANDING_LIFE);
        standings.insert(cache_key, (Instant::now(), standing.clone()));
        Ok(standing)
    }

    /// Checks that `spec` may run as its user, and describes it as a job with no id yet.
    async fn vet(&self, spec: &mut ContainerSpec, user: &str, service: Service) -> Result<Job> {
        spec.imply_gpus();
        spec.validate().map_err(|error| Invalid.because(error))?;
        let standing = self.standing(user, service).await?;
        if let Some(refusal) = &standing.refusal {
            return Err(Forbidden.because(refusal));
        }
        spec.user = Some(standing.identity.uid.to_string());
        let (name, uid) = (standing.identity.name.clone(), standing.identity.uid);
        Ok(Job {
            command: spec.command.clone(),
            gpu_ids: spec.gpu_ids.clone(),
            label: spec.label.clone(),
            tolerate: labels::distinct(&spec.tolerate),
            priority: spec.priority,
            retries: spec.retries,
            ..Job::new(ContainerId::numbered(0), service, name, uid, spec.limits)
        })
    }

    /// Finds a local job its pool, and gives it that pool's defaults.
    async fn place(&self, job: &mut Job, spec: &mut ContainerSpec, user: &str) -> Result<()> {
        let standing = self.standing(user, Service::Local).await?;
        let plan = self.state().scheduler.plan().clone();
        let person = Person {
            name: &job.user,
            groups: &standing.groups,
        };
        let landing = plan.place(person, spec.pool.as_ref());
        let refused = || Forbidden.because(landing.refusal.unwrap_or_default());
        let pool = landing.pool.ok_or_else(refused)?;
        plan.complete(&pool, &mut spec.limits)
            .map_err(|error| Invalid.because(error))?;
        (job.pool, job.limits) = (Some(pool), spec.limits);
        Ok(())
    }

    /// The report, once it says enough of the hardware to judge this job.
    async fn report_for(&self, job: &Job) -> Arc<NodeReport> {
        let has_label = job.label_in(self.state().scheduler.plan()).is_some();
        match job.limits.needs_grant() || has_label {
            true => self.settled_report().await,
            false => self.report(),
        }
    }

    /// Queues a local job. Once this returns, the job would survive a power cut.
    pub async fn submit(
        self: &Arc<Self>,
        caller: Caller,
        submission: Submission,
    ) -> Result<ContainerId> {
        let Submission {
            mut spec,
            attach,
            token,
        } = submission;
        let user = spec.user.clone().unwrap_or(caller.uid.to_string());
        let mut job = self.vet(&mut spec, &user, Service::Local).await?;
        if caller.uid != 0 && job.uid != caller.uid {
            return Err(
                Forbidden.because("only root may run a job as another user: leave out --user")
            );
        }
        if attach == Attach::Tty && job.retries > 0 {
            return Err(
                Invalid.because("a job with a terminal cannot be run again: leave out --retries")
            );
        }
        self.place(&mut job, &mut spec, &user).await?;
        let report = self.report_for(&job).await;
        let id = self.enqueue(
            Job {
                attach,
                token,
                ..job
            },
            &spec,
            &report,
        )?;
        let synced = self.store.sync().await;
        synced.with_context(|| format!("job {id} was queued, but a power cut could lose it"))?;
        Ok(id)
    }

    fn enqueue(
        self: &Arc<Self>,
        mut job: Job,
        spec: &ContainerSpec,
        report: &NodeReport,
    ) -> Result<ContainerId> {
        let state = &mut *self.state();
        if let Some(token) = &job.token
            && let Some((_, _, id)) = state
                .tokens
                .iter()
                .find(|(known, uid, _)| known == token && *uid == job.uid)
        {
            return Ok(id.clone());
        }
        let number = state.last_number + 1;
        job.id = ContainerId::numbered(number);
        job.gpu_fraction = job
            .limits
            .gpu_memory
            .and_then(|share| report.gpu_fraction(share));
        job.after = self.still_to_end(state, &spec.after)?;
        report.welcome(&mut job, state.scheduler.plan())?;
        if let Some(misfit) = never_fits(state, &job, report) {
            return Err(Invalid.because(misfit));
        }
        let (count, bytes) = state.backlog.get(&job.uid).copied().unwrap_or_default();
        if count >= report.config.jobs.max_queued_per_user || bytes >= MOST_QUEUED_BYTES_PER_USER.0
        {
            return Err(OverLimit.because(format!(
                "{} has {count} jobs queued, holding {}; the limits are {} (jobs.max-queued-per-user) and {MOST_QUEUED_BYTES_PER_USER}: wait for some to start",
                job.user, Size(bytes), report.config.jobs.max_queued_per_user
            )));
        }
        if let Some(pool) = &job.pool {
            let overflow = state.scheduler.overflow(pool);
            let overflow = overflow.filter(|_| !self.would_start(state, &job));
            // One user's pools must not keep another from the pool that the rules give.
            let crowding = || {
                spec.pool
                    .as_ref()
                    .and_then(|_| state.scheduler.crowding(pool))
            };
            if let Some(limit) = overflow.or_else(crowding) {
                return Err(OverLimit.because(limit));
            }
        }
        let spec_bytes = self.save_new(&job, spec)?;
        state.last_number = number;
        let id = job.id.clone();
        state.add(job, spec_bytes);
        state.tell_of(super::Happening::Queued, &id);
        self.review(state, &id);
        self.admit(state);
        Ok(id)
    }

    fn save_new(&self, job: &Job, spec: &ContainerSpec) -> Result<u64> {
        if let Some(full) = self.disk_full() {
            return Err(DiskFull.because(format!("the job was not accepted: {full}")));
        }
        let spec_key = key(SPEC, &job.id);
        let saved = self
            .store
            .put(&spec_key, spec)
            .and_then(|bytes| self.store.put(&key(JOB, &job.id), job).and(Ok(bytes)));
        saved
            .inspect_err(|_| self.store.remove(&spec_key))
            .context("the job was not accepted")
    }

    /// Starts a container that a cluster scheduler has granted, whatever else is running. It does not wait
    /// for the disk, so a power cut may leave no record of it. Starting the same id again does nothing.
    pub async fn start_granted(
        self: &Arc<Self>,
        id: ContainerId,
        mut spec: ContainerSpec,
    ) -> Result<()> {
        let user = spec
            .user
            .clone()
            .context("a granted container must name its user")?;
        let job = Job {
            id,
            ..self.vet(&mut spec, &user, Service::Yarn).await?
        };
        self.report_for(&job).await;
        {
            let state = &mut *self.state();
            if !state.live.contains_key(&job.id)
                && self.store.size_of(&key(DONE, &job.id)).is_none()
            {
                let taken = if job.limits.needs_grant() {
                    self.taken(state)
                } else {
                    Vec::new()
                };
                let grant = self
                    .grant(state, &job, &taken)
                    .map_err(anyhow::Error::msg)?;
                let id = job.id.clone();
                let job = Job {
                    admitted: Some(Box::new(Admitted {
                        boot_id: self.boot_id.clone(),
                        grant,
                        at_ms: now_ms(),
                    })),
                    ..job
                };
                self.save_new(&job, &spec)?;
                state.add(job, 0);
                tokio::spawn(self.clone().follow(id, true));
            }
        }
        Ok(())
    }

    /// Gives a granted container that is running the vcores and memory of `limits`.
    pub async fn resize(&self, id: &ContainerId, limits: crate::container::Limits) -> Result<()> {
        self.settle(Some(id)).await;
        let (vcores, memory) = (limits.vcores, limits.memory);
        self.executor
            .ask::<()>(&Request::Resize {
                id: id.clone(),
                vcores,
                memory,
            })
            .await?;
        let state = &mut *self.state();
        if let Some(mut job) = state.live.get(id).map(|live| live.job.clone()) {
            (job.limits.vcores, job.limits.memory) = (vcores, memory);
            self.store.put(&key(JOB, id), &job)?;
            state.replace(job);
        }
        Ok(())
    }

    pub(super) fn disk_full(&self) -> Option<String> {
        let free = Size(self.store.free_bytes());
        (free < LEAST_FREE_DISK).then(|| {
            let report = self.report();
            format!(
                "the disk of {} is full ({free} free): make room there",
                report.config.node.state_dir.display()
            )
        })
    }

    /// Starts every job that can start now, after something has changed.
    pub(super) fn admit(self: &Arc<Self>, state: &mut State) {
        self.queue_changed.notify_one();
        self.start_what_fits(state);
    }

    pub(super) fn start_what_fits(self: &Arc<Self>, state: &mut State) {
        let report = self.report();
        self.resize_queue(state, &report);
        while state.scheduler.waiting() > 0 && report.closed().is_none() {
            let (next, look_again) = state.with_scheduler(|scheduler, state| {
                let mut offers = Offers::new(self, state);
                let next = scheduler.next(now_ms(), |number| {
                    offers.supply(&state.live[&ContainerId::numbered(number)].job)
                });
                (next, offers.may_change_unannounced())
            });
            let Some((number, grant)) = next else {
                if look_again {
                    self.admit_later(state);
                }
                return;
            };
            let id = ContainerId::numbered(number);
            let mut job = state.live[&id].job.clone();
            job.admitted = Some(Box::new(Admitted {
                boot_id: self.boot_id.clone(),
                grant: grant.unwrap_or_default(),
                at_ms: now_ms(),
            }));
            if self.disk_full().is_some() || self.store.put(&key(JOB, &id), &job).is_err() {
                return self.admit_later(state);
            }
            state.replace(job);
            self.queue_changed.notify_one();
            tokio::spawn(self.clone().follow(id, true));
        }
    }

    /// Puts an admitted job that has not started back in its place in the queue.
    pub(super) fn requeue(self: &Arc<Self>, id: &ContainerId) -> Result<()> {
        let state = &mut *self.state();
        let live = state.live.get(id).context("the job is unknown")?;
        anyhow::ensure!(
            live.job.service == Service::Local && !live.job.stop_asked,
            "an `exec` took its GPUs or cores first"
        );
        let job = Job {
            admitted: None,
            ..live.job.clone()
        };
        self.store.put(&key(JOB, id), &job)?;
        state.replace(job);
        self.review(state, id);
        self.admit(state);
        Ok(())
    }

    fn admit_later(self: &Arc<Self>, state: &mut State) {
        if !std::mem::replace(&mut state.retry_pending, true) {
            let node = self.clone();
            tokio::spawn(async move {
                tokio::time::sleep(RETRY).await;
                let state = &mut *node.state();
                state.retry_pending = false;
                node.admit(state);
            });
        }
    }
}

pub(super) fn never_fits(state: &State, job: &Job, report: &NodeReport) -> Option<String> {
    let limits = &job.limits;
    let stock = state.stock.as_ref().filter(|_| limits.needs_grant());
    // GPUs that cannot be counted just now may be back soon.
    let gpus = match &report.gpu {
        Some(inventory) if !report.gpus_unknown() => {
            inventory.gpus.len() + inventory.unavailable.len()
        }
        _ => limits.gpus as usize,
    };
    let total = report.offer(Service::Local, gpus);
    let too_large_for_pool = || {
        let misfit = state.scheduler.misfit(&job.ask()?.1, total)?;
        Some(format!(
            "the job can never fit: {misfit}; ask for less, or name another pool"
        ))
    };
    let too_large = || {
        let whole_gpus = Amount::new(limits.vcores, job.amount().memory(), limits.gpus.into());
        let (needed, there) = whole_gpus.shortage(total)?;
        let hint = if limits.gpus as usize > gpus {
            "`nodeward discover` shows the GPUs"
        } else if !report.capacity.services.is_empty() {
            "that is the share of `local` under [services]"
        } else {
            "or raise resources.vcores"
        };
        Some(format!(
            "{needed} can never fit: this node has {there}; ask for less ({hint})"
        ))
    };
    report
        .capacity
        .misfit(limits)
        .or_else(too_large)
        .or_else(too_large_for_pool)
        .or_else(|| stock?.1.misfit(job.wish()))
        .or_else(|| {
            report
                .placement
                .refusal(limits, report.config.gpu.isolation)
        })
}

impl State {
    /// Takes on a job, queued or admitted.
    pub(super) fn add(&mut self, job: Job, spec_bytes: u64) {
        self.remember_token(&job);
        self.count(&job, spec_bytes, true);
        self.schedule(&job);
        for before in &job.after {
            self.dependents
                .entry(before.clone())
                .or_default()
                .push(job.id.clone());
        }
        let client_due = (job.attach != Attach::No).then(|| Instant::now() + ATTACH_GRACE);
        let live = Live::new(job, spec_bytes, client_due);
        self.live.insert(live.job.id.clone(), live);
    }

    pub(super) fn remember_token(&mut self, job: &Job) {
        self.tokens.extend(
            job.token
                .clone()
                .map(|token| (token, job.uid, job.id.clone())),
        );
        if self.tokens.len() > TOKENS_KEPT {
            self.tokens.pop_front();
        }
    }

    /// Lends the scheduler to `work`, beside the rest of the state.
    pub(super) fn with_scheduler<T>(&mut self, work: impl FnOnce(&mut Scheduler, &Self) -> T) -> T {
        let mut scheduler = std::mem::take(&mut self.scheduler);
        let outcome = work(&mut scheduler, self);
        self.scheduler = scheduler;
        outcome
    }

    fn schedule(&mut self, job: &Job) {
        if let Some((number, ask)) = job.ask() {
            self.scheduler.add(number, ask);
            if let Some(admitted) = &job.admitted {
                self.scheduler.start(number, admitted.at_ms);
            }
        }
    }

    /// Puts a job that has been admitted, or queued again, in place of what it was.
    pub(super) fn replace(&mut self, job: Job) {
        let Some(mut live) = self.live.remove(&job.id) else {
            return;
        };
        self.count(&live.job, live.spec_bytes, false);
        self.count(&job, live.spec_bytes, true);
        let number = job.id.number().unwrap_or(0);
        match &job.admitted {
            Some(admitted) => self.scheduler.start(number, admitted.at_ms),
            None => {
                self.scheduler.remove(number, now_ms());
                self.schedule(&job);
            }
        }
        live.job = job;
        self.live.insert(live.job.id.clone(), live);
    }

    fn count(&mut self, job: &Job, spec_bytes: u64, entering: bool) {
        let (count, bytes) = self.backlog.entry(job.uid).or_default();
        match (&job.admitted, entering) {
            (Some(admitted), true) => {
                self.allocated += job.amount();
                if !admitted.grant.is_empty() {
                    self.granted.insert(job.id.clone(), admitted.grant.clone());
                }
            }
            (Some(_), false) => {
                self.allocated -= job.amount();
                self.granted.remove(&job.id);
            }
            (None, true) => (*count, *bytes) = (*count + 1, *bytes + spec_bytes),
            (None, false) => (*count, *bytes) = (*count - 1, *bytes - spec_bytes),
        }
    }

    /// Lets go of a job, and of all that it held.
    pub(super) fn take(&mut self, id: &ContainerId) -> Option<Live> {
        let live = self.live.remove(id)?;
        self.count(&live.job, live.spec_bytes, false);
        if let Some(number) = id.number() {
            self.scheduler.remove(number, now_ms());
        }
        Some(*live)
    }
}
