//! Takes room back for pools that have been under their minimum or fair share for too long.
//!
//! Shares of several resources, in whole jobs, need not have a division that suits every pool. So a
//! victim takes no room back until its pool's share has grown, or one of that pool's jobs has ended.
//! While neither happens, a job that takes room starts, and can return to the queue only as a
//! victim: there are no more rounds than jobs.

use std::collections::HashMap;
use std::sync::Arc;

use super::super::amount::GPUS;
use super::super::shares::{self, Claim};
use super::super::{Amount, PoolName};
use super::{Entry, ROOT, Scheduler};
use crate::units::Span;

/// A job that has been preempted this often is left to finish, so no job is preempted for ever.
pub(super) const MOST_PREEMPTIONS: u32 = 3;
const USUAL_THRESHOLD: f64 = 0.5;
/// How long past its grace a victim that will not die keeps the queue waiting.
const LATENESS_MS: u64 = 10_000;
/// How many of a pool's jobs one round finds room for.
const MOST_CLAIMS: usize = 64;
const SHARE_NAMES: [&str; 2] = ["minimum", "fair share"];

#[derive(Clone, Debug, PartialEq)]
pub struct Victim {
    pub job: u64,
    /// The longest that it may take between TERM and KILL.
    pub grace: Span,
    pub why: String,
}

/// What each group will hold once some jobs have gone and others have started.
#[derive(Clone)]
struct Forecast<'a> {
    scheduler: &'a Scheduler,
    changed: HashMap<usize, (u32, Amount)>,
}

impl<'a> Forecast<'a> {
    fn new(scheduler: &'a Scheduler) -> Self {
        let changed = HashMap::new();
        Self { scheduler, changed }
    }

    fn of(&self, at: usize) -> (u32, Amount) {
        let group = &self.scheduler.groups[at];
        *self
            .changed
            .get(&at)
            .unwrap_or(&(group.running, group.used))
    }

    fn used(&self, at: usize) -> Amount {
        self.of(at).1
    }

    fn count(&mut self, job: &Entry, starting: bool) {
        for at in self.scheduler.lineage(job.lane) {
            let (running, used) = self.of(at);
            let after = match starting {
                true => (running + 1, used + job.ask.amount),
                false => (running - 1, used - job.ask.amount),
            };
            self.changed.insert(at, after);
        }
    }

    /// What `job` would lack in the group `at`.
    fn lack(&self, job: &Entry, at: usize) -> Amount {
        let lack = self.used(at) + job.ask.amount - self.scheduler.groups[at].terms.max;
        masked(lack, job.ask.amount)
    }
}

/// Those resources of `amount` that `mask` has any of.
fn masked(amount: Amount, mask: Amount) -> Amount {
    Amount(std::array::from_fn(|at| amount.0[at] * mask.0[at].min(1)))
}

impl Scheduler {
    /// What each group is entitled to now, going by what each asks for.
    pub(super) fn fair_shares(&self) -> HashMap<usize, Amount> {
        let mut families = HashMap::<usize, Vec<usize>>::new();
        let mut groups = Vec::from_iter(self.by_key.iter());
        // A parent's key sorts before its children's.
        groups.sort_unstable();
        let mut demands = HashMap::<usize, Amount>::new();
        for &(_, &at) in groups.iter().rev() {
            let group = &self.groups[at];
            let demand = demands.entry(at).or_insert(group.used + group.wanted);
            *demand = demand.least(group.terms.max);
            if let (Some(parent), demand) = (group.parent, *demand) {
                *demands.entry(parent).or_default() += demand;
                families.entry(parent).or_default().push(at);
            }
        }
        let mut shares = HashMap::from([(ROOT, self.groups[ROOT].terms.max)]);
        for (parent, children) in groups
            .iter()
            .filter_map(|(_, at)| families.remove_entry(*at))
        {
            let claims = Vec::from_iter(children.iter().map(|at| Claim {
                weight: self.groups[*at].terms.weight,
                min: self.groups[*at].terms.min,
                max: demands[at],
            }));
            let whole = shares[&parent];
            shares.extend(children.into_iter().zip(shares::divide(&claims, whole)));
        }
        shares
    }

    /// The jobs to stop now, and when to ask again if nothing changes before then. `would_start`
    /// says whether a job would get its grant once some others had gone.
    pub fn preempt(
        &mut self,
        now_ms: u64,
        mut would_start: impl FnMut(u64, &[u64]) -> bool,
    ) -> (Vec<Victim>, Option<u64>) {
        for (stuck, _) in self.leaving.extract_if(|_, due_ms| *due_ms <= now_ms) {
            // Waiting for it once more would only hold the queue up again.
            self.jobs
                .entry(stuck)
                .and_modify(|job| job.ask.preemptions = MOST_PREEMPTIONS);
        }
        if self.leaving.is_empty() {
            self.claims.clear();
        }
        let mut wakes = Vec::from_iter(self.leaving.values().copied());
        wakes.extend(self.next_senior_ms(now_ms));
        let mut victims = Vec::new();
        if self.may_preempt {
            let shares = self.fair_shares();
            let share_of =
                |pool: &PoolName, by_key: &HashMap<Arc<str>, usize>| shares[&by_key[pool.as_str()]];
            self.ousted.retain(|job, (pool, then)| {
                self.jobs.contains_key(job) && share_of(pool, &self.by_key).fits(*then)
            });
            let overdue = self.overdue(&shares, now_ms, &mut wakes);
            let pressing = match overdue.is_empty() {
                true => Vec::new(),
                false => self.pressing(now_ms, &mut would_start),
            };
            for (pool, kind, target) in overdue {
                let (claims, gone) =
                    self.reclaim(pool, target, &shares, &pressing, &mut would_start);
                self.claims.extend(claims);
                for job in gone {
                    let theirs = &self.jobs[&job].ask.pool;
                    let grace = self.plan.inherited(theirs, |pool| pool.preemption_grace);
                    let grace = grace.unwrap_or(crate::container::GRACE_CAP);
                    let due_ms = now_ms + grace.0.as_millis() as u64 + LATENESS_MS;
                    let why = format!(
                        "preempted, because {} was under its {} and {theirs} was over its fair share",
                        self.groups[pool].pool, SHARE_NAMES[kind]
                    );
                    let share = share_of(theirs, &self.by_key);
                    self.ousted.insert(job, (theirs.clone(), share));
                    self.leaving.insert(job, due_ms);
                    wakes.push(due_ms);
                    victims.push(Victim { job, grace, why });
                }
            }
        }
        (victims, wakes.into_iter().filter(|&at| at > now_ms).min())
    }

    /// The pools whose patience is at an end, each with the kind of share that it lacks, and that share.
    fn overdue(
        &mut self,
        shares: &HashMap<usize, Amount>,
        now_ms: u64,
        wakes: &mut Vec<u64>,
    ) -> Vec<(usize, usize, Amount)> {
        let mut overdue = Vec::new();
        for (&at, &share) in shares {
            let (plan, group) = (&self.plan, &mut self.groups[at]);
            if group.user.is_some() || group.rank.is_none() {
                group.starved = [None; 2];
                continue;
            }
            let threshold = plan.inherited(&group.pool, |pool| pool.fair_share_threshold);
            let kinds = [
                (
                    group.minimum().least(share),
                    1.0,
                    plan.inherited(&group.pool, |pool| pool.min_share_timeout),
                ),
                (
                    share,
                    threshold.unwrap_or(USUAL_THRESHOLD),
                    plan.inherited(&group.pool, |pool| pool.fair_share_timeout),
                ),
            ];
            for (kind, (target, enough, timeout)) in kinds.into_iter().enumerate() {
                let is_under =
                    target != Amount::default() && group.used.dominant_share(target) < enough;
                group.starved[kind] = is_under.then(|| group.starved[kind].unwrap_or(now_ms));
                if let (Some(since_ms), Some(timeout)) = (group.starved[kind], timeout) {
                    let due_ms = since_ms + timeout.0.as_millis() as u64;
                    wakes.push(due_ms);
                    overdue.extend((due_ms <= now_ms).then_some((at, kind, target)));
                }
            }
        }
        overdue.sort_by_key(|&(at, kind, _)| (kind, self.groups[at].rank));
        overdue
    }

    /// The seniors that only jobs which started since they became so keep waiting. Preemption goes
    /// before the other seniors, who have to wait anyway, but would starve these.
    fn pressing(&self, now_ms: u64, would_start: &mut impl FnMut(u64, &[u64]) -> bool) -> Vec<u64> {
        let is_pressing = |&(number, since_ms): &(u64, u64)| {
            let (job, mut forecast) = (&self.jobs[&number], Forecast::new(self));
            let newer = Vec::from_iter(self.running.range((since_ms, 0)..).map(|(_, job)| *job));
            (newer.iter()).for_each(|other| forecast.count(&self.jobs[other], false));
            (self.lineage(job.lane)).all(|at| forecast.lack(job, at) == Amount::default())
                && (!job.ask.needs_grant || would_start(number, &newer))
        };
        let seniors = self.seniors(now_ms).filter(is_pressing);
        seniors.map(|(number, _)| number).collect()
    }

    /// Whether a job needs no room that is kept for one of the `pressing` seniors before it.
    fn may_claim(&self, number: u64, pressing: &[u64]) -> bool {
        let is_in_the_way = |senior: &u64| {
            let mut limits = self.limits(&self.jobs[&number]);
            limits.any(|limit| self.has_reached(&self.jobs[senior], &limit))
        };
        let mut ahead = pressing.iter().take_while(|senior| **senior != number);
        !ahead.any(is_in_the_way)
    }

    /// The first jobs in a group's order, less the victims that may not take room back.
    fn upcoming(&self, at: usize, jobs: &mut Vec<u64>) {
        let group = &self.groups[at];
        let own = group.in_order().map(|(_, job)| job.number());
        let own = own.filter(|job| !self.ousted.contains_key(job));
        jobs.extend(own.take(MOST_CLAIMS - jobs.len()));
        for rank in &group.children {
            if jobs.len() < MOST_CLAIMS {
                self.upcoming(rank.group, jobs);
            }
        }
    }

    /// The jobs that would bring `pool` up to `target`, and those that must go for that.
    fn reclaim(
        &self,
        pool: usize,
        target: Amount,
        shares: &HashMap<usize, Amount>,
        pressing: &[u64],
        would_start: &mut impl FnMut(u64, &[u64]) -> bool,
    ) -> (Vec<u64>, Vec<u64>) {
        let mut forecast = Forecast::new(self);
        let mut gone = Vec::from_iter(self.leaving.keys().copied());
        let mut claims = self.claims.clone();
        gone.iter()
            .for_each(|job| forecast.count(&self.jobs[job], false));
        claims
            .iter()
            .for_each(|job| forecast.count(&self.jobs[job], true));
        let mut upcoming = Vec::new();
        self.upcoming(pool, &mut upcoming);
        for number in upcoming {
            let job = &self.jobs[&number];
            if forecast.used(pool).dominant_share(target) >= 1.0 {
                break;
            }
            if claims.contains(&number)
                || !self.may_claim(number, pressing)
                || !self.within_counts(job, &claims, &forecast)
            {
                continue;
            }
            let mut after = forecast.clone();
            let Some(victims) = self.victims(job, pool, shares, &gone, &mut after) else {
                continue;
            };
            let all = [&gone[..], &victims].concat();
            if !job.ask.needs_grant || would_start(number, &all) {
                after.count(job, true);
                (forecast, gone) = (after, all);
                claims.push(number);
            }
        }
        (
            claims.split_off(self.claims.len()),
            gone.split_off(self.leaving.len()),
        )
    }

    /// Whether the limits that no preemption would lift let `job` start after `claims`.
    fn within_counts(&self, job: &Entry, claims: &[u64], forecast: &Forecast) -> bool {
        let account = &self.accounts[&job.ask.user];
        let asks = claims.iter().map(|claim| &self.jobs[claim].ask);
        let own = asks
            .filter(|ask| ask.user == job.ask.user)
            .chain([&job.ask]);
        let (running, gpus) = own.fold((account.running, account.gpus), |(running, gpus), ask| {
            (running + 1, gpus + ask.amount.0[GPUS])
        });
        account
            .limits
            .max_running
            .is_none_or(|most| running <= most)
            && (job.ask.amount.0[GPUS] == 0 || gpus <= account.most_gpus())
            && (self.lineage(job.lane))
                .all(|at| forecast.of(at).0 < self.groups[at].terms.max_running)
    }

    /// The newest jobs outside `pool` that make room for `job`, none of which could stay. They are
    /// taken out of `forecast`.
    fn victims(
        &self,
        job: &Entry,
        pool: usize,
        shares: &HashMap<usize, Amount>,
        gone: &[u64],
        forecast: &mut Forecast,
    ) -> Option<Vec<u64>> {
        let (ours, mut victims) = (Vec::from_iter(self.lineage(job.lane)), Vec::new());
        let none = Amount::default();
        for &short in &ours {
            for &(_, number) in self.running.iter().rev() {
                let lack = forecast.lack(job, short);
                if lack == none {
                    break;
                }
                let other = &self.jobs[&number];
                let is_near = |group| self.lineage(other.lane).any(|at| at == group);
                if gone.contains(&number)
                    || victims.contains(&number)
                    || is_near(pool)
                    || !is_near(short)
                    || !self.is_preemptible(other)
                {
                    continue;
                }
                // Only the resources that are short, and that this job would free, count.
                let freed = masked(other.ask.amount, lack);
                let exceeds = |used: Amount, at: usize| !masked(used, freed).fits(shares[&at]);
                let theirs = || (self.lineage(other.lane).skip(1)).filter(|at| !ours.contains(at));
                let mut mine = self.lineage(pool).filter(|&at| !is_near(at));
                // A job that takes its pool past its share of anything could be the next victim.
                let is_due = mine.all(|at| {
                    masked(forecast.used(at) + job.ask.amount, job.ask.amount).fits(shares[&at])
                });
                let gives_way = |at: usize| {
                    let left = forecast.used(at) - other.ask.amount;
                    exceeds(forecast.used(at), at)
                        && (is_due || masked(shares[&at], freed).fits(left))
                };
                if theirs().next().is_some() && theirs().all(gives_way) {
                    forecast.count(other, false);
                    victims.push(number);
                }
            }
            if forecast.lack(job, short) != none {
                return None;
            }
        }
        // An older, larger victim may have made a newer one needless.
        for at in (0..victims.len()).rev() {
            let other = &self.jobs[&victims[at]];
            forecast.count(other, true);
            match ours.iter().all(|&short| forecast.lack(job, short) == none) {
                true => drop(victims.remove(at)),
                false => forecast.count(other, false),
            }
        }
        Some(victims)
    }

    fn is_preemptible(&self, job: &Entry) -> bool {
        job.ask.preemptions < MOST_PREEMPTIONS
            && (self.lineage(job.lane)).all(|at| self.groups[at].terms.preemptible)
    }
}
