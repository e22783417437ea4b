//! What a pools file says, whichever format it is in.

use std::collections::BTreeMap;
use std::ops::Bound;
use std::str::FromStr;

use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize};

use super::calendar::DEFAULT_SET;
use super::placement::Placement;
use super::{Acl, Amount, Calendar, PoolName, Portion, Services};
use crate::container::{GRACE_CAP, Limits};
use crate::labels::{self, Expression};
use crate::units::{Size, Span, Vcores};

/// The most pools that a file may declare, and the most that may have jobs at once.
pub(super) const MOST_POOLS: usize = 10_000;
pub(super) const MOST_WEIGHT: f64 = 1e6;

/// How a pool divides its share among its children, or among the users in it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(test, derive(utoipa::ToSchema))]
#[serde(try_from = "String", rename_all = "lowercase")]
pub enum Policy {
    /// By the largest share that each has of any resource.
    #[default]
    Drf,
    /// By memory.
    Fair,
    Fifo,
}

impl Policy {
    pub fn name(self) -> &'static str {
        match self {
            Self::Drf => "drf",
            Self::Fair => "fair",
            Self::Fifo => "fifo",
        }
    }
}

impl FromStr for Policy {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let is_it = |policy: &Self| text.trim().eq_ignore_ascii_case(policy.name());
        let found = [Self::Drf, Self::Fair, Self::Fifo].into_iter().find(is_it);
        found.with_context(|| format!("{text:?} is not a policy: write drf, fair or fifo"))
    }
}

impl TryFrom<String> for Policy {
    type Error = anyhow::Error;

    fn try_from(text: String) -> Result<Self> {
        text.parse()
    }
}

/// Declares a table of optional settings, with their keys and a way to lay one table over another.
macro_rules! settings {
    ($(#[$doc:meta])* $name:ident { $($(#[$field_doc:meta])* $field:ident: $kind:ty,)+ }) => {
        $(#[$doc])*
        #[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
        #[serde(default, rename_all = "kebab-case")]
        pub struct $name {
            $($(#[$field_doc])* #[serde(skip_serializing_if = "Option::is_none")] pub $field: Option<$kind>,)+
        }

        impl $name {
            pub(super) fn keys() -> Vec<String> {
                vec![$(stringify!($field).replace('_', "-")),+]
            }

            /// These settings, and `other`'s where they have none.
            pub(super) fn or(&self, other: &Self) -> Self {
                Self { $($field: self.$field.as_ref().or(other.$field.as_ref()).cloned(),)+ }
            }
        }
    };
}

settings! {
    /// One pool's own settings. docs/pools.md gives their meanings.
    Pool {
        weight: f64,
        min_vcores: Portion<Vcores>,
        min_memory: Portion<Size>,
        min_gpus: Portion<u32>,
        max_vcores: Portion<Vcores>,
        max_memory: Portion<Size>,
        max_gpus: Portion<u32>,
        max_running: u32,
        max_queued: u32,
        default_time: Span,
        max_time: Span,
        default_memory: Size,
        policy: Policy,
        submit: Acl,
        administer: Acl,
        label: Expression,
        label_policy: labels::Policy,
        min_share_timeout: Span,
        fair_share_timeout: Span,
        fair_share_threshold: f64,
        preemptible: bool,
        preemption_grace: Span,
        /// It holds pools, and no jobs.
        parent: bool,
    }
}

settings! {
    /// The limits on one user, over all pools together.
    UserLimits {
        max_running: u32,
        max_gpus: u32,
    }
}

/// A bound on each resource, in the units of an [`Amount`].
pub(super) type Bounds = [Option<Portion<u64>>; 3];

fn bounds(
    vcores: Option<Portion<Vcores>>,
    memory: Option<Portion<Size>>,
    gpus: Option<Portion<u32>>,
) -> Bounds {
    [
        vcores.map(|portion| portion.map(|vcores| vcores.0)),
        memory.map(|portion| portion.map(|size| size.0)),
        gpus.map(|portion| portion.map(|count| u64::from(count) * 1000)),
    ]
}

fn resolve(bounds: Bounds, total: Amount, unset: u64) -> Amount {
    Amount(std::array::from_fn(|at| {
        bounds[at].map_or(unset, |bound| bound.of(total.0[at]))
    }))
}

impl Pool {
    pub fn weight(&self) -> f64 {
        self.weight.unwrap_or(1.0)
    }

    pub(super) fn minimums(&self) -> Bounds {
        bounds(self.min_vcores, self.min_memory, self.min_gpus)
    }

    pub(super) fn maximums(&self) -> Bounds {
        bounds(self.max_vcores, self.max_memory, self.max_gpus)
    }

    pub fn min(&self, total: Amount) -> Amount {
        resolve(self.minimums(), total, 0).least(self.max(total))
    }

    pub fn max(&self, total: Amount) -> Amount {
        resolve(self.maximums(), total, u64::MAX)
    }

    pub(super) fn validate(&self) -> Result<()> {
        ensure!(
            self.weight() == 0.0 || (1.0 / MOST_WEIGHT..=MOST_WEIGHT).contains(&self.weight()),
            "the weight is {}: write 0, or a number from 0.000001 to {MOST_WEIGHT}",
            self.weight()
        );
        ensure!(
            self.fair_share_threshold
                .is_none_or(|threshold| (0.0..=1.0).contains(&threshold)),
            "the fair share threshold must lie from 0 to 1"
        );
        let pairs = self.minimums().into_iter().zip(self.maximums());
        for (pair, resource) in pairs.zip(["vcores", "memory", "gpus"]) {
            let inverted = match pair {
                (Some(Portion::Fixed(min)), Some(Portion::Fixed(max))) => min > max,
                (Some(Portion::Percent(min)), Some(Portion::Percent(max))) => min > max,
                _ => false,
            };
            ensure!(
                !inverted,
                "min-{resource} is above max-{resource}: change one"
            );
        }
        ensure!(
            ![self.default_time, self.max_time].contains(&Some(Span::secs(0))),
            "a run time of 0 lets no job run: leave it out to have no limit"
        );
        ensure!(
            self.max_time.is_none() || self.default_time <= self.max_time,
            "default-time is above max-time: change one"
        );
        ensure!(
            self.default_memory.is_none_or(|size| size >= Size::mib(1)),
            "no program can start in the default memory: give at least 1M"
        );
        ensure!(
            self.parent != Some(true) || self.policy != Some(Policy::Fifo),
            "fifo orders jobs, and this pool holds pools: write drf or fair"
        );
        Ok(())
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Plan {
    pub services: Services,
    /// The declared pools, with every pool above them.
    pub pools: BTreeMap<PoolName, Pool>,
    /// For a parent, the settings of the pools that are made on the fly in it.
    pub(super) templates: BTreeMap<PoolName, Pool>,
    /// For every pool but the root, what it does not set itself.
    pub(super) defaults: Pool,
    pub(super) users: BTreeMap<String, UserLimits>,
    pub(super) any_user: UserLimits,
    pub(super) placement: Placement,
    pub(super) reserve_after: Option<Span>,
    pub(super) sets: BTreeMap<String, BTreeMap<PoolName, Pool>>,
    pub calendar: Calendar,
    /// What the file says that has no effect here.
    pub notes: Vec<String>,
}

impl Plan {
    /// Adds a pool, and those above it, and returns its settings to be filled in.
    pub(super) fn declare(&mut self, name: &PoolName) -> Result<&mut Pool> {
        ensure!(
            self.pools.len() <= MOST_POOLS || self.pools.contains_key(name),
            "there are over {MOST_POOLS} pools, which is the limit"
        );
        for above in name.lineage().skip(1) {
            self.pools.entry(above).or_default().parent = Some(true);
        }
        Ok(self.pools.entry(name.clone()).or_default())
    }

    /// The settings of any pool, declared or not, less what it inherits.
    pub fn pool(&self, name: &PoolName) -> Pool {
        let own = self.pools.get(name);
        match own.or_else(|| self.templates.get(&name.parent()?)) {
            own if name.is_root() => own.cloned().unwrap_or_default(),
            Some(own) => own.or(&self.defaults),
            None => self.defaults.clone(),
        }
    }

    pub fn is_parent(&self, name: &PoolName) -> bool {
        let declared = self.pools.get(name);
        name.is_root() || declared.is_some_and(|pool| pool.parent == Some(true))
    }

    pub fn policy(&self, name: &PoolName) -> Policy {
        match self.pool(name).policy.unwrap_or_default() {
            Policy::Fifo if self.is_parent(name) => Policy::Drf,
            policy => policy,
        }
    }

    /// The declared pools directly in `parent`.
    pub(super) fn children(&self, parent: &PoolName) -> Vec<&PoolName> {
        let prefix = format!("{parent}.");
        let from = (Bound::Included(prefix.as_str()), Bound::Unbounded);
        let below = self.pools.range::<str, _>(from).map(|(name, _)| name);
        below
            .take_while(|name| name.as_str().starts_with(&prefix))
            .filter(|name| !name.as_str()[prefix.len()..].contains('.'))
            .collect()
    }

    /// A setting of the pool, or else of the nearest one above that has it.
    pub(super) fn inherited<T>(
        &self,
        name: &PoolName,
        setting: impl Fn(Pool) -> Option<T>,
    ) -> Option<T> {
        name.lineage().find_map(|at| setting(self.pool(&at)))
    }

    pub(super) fn user(&self, name: &str) -> UserLimits {
        let own = self.users.get(name);
        own.unwrap_or(&self.any_user).or(&self.any_user)
    }

    /// What the node's labels must satisfy for a job in `pool` whose own expression is `own`.
    pub fn label_for(&self, pool: &PoolName, own: Option<Expression>) -> Option<Expression> {
        let policy = self.inherited(pool, |pool| pool.label_policy);
        let label = self.inherited(pool, |pool| pool.label);
        policy.unwrap_or_default().combine(own, label)
    }

    /// The shortest `max-time` that binds `pool`, and whose it is.
    pub(super) fn max_time(&self, pool: &PoolName) -> Option<(Span, PoolName)> {
        let lineage = pool.lineage();
        lineage
            .filter_map(|at| Some((self.pool(&at).max_time?, at)))
            .min()
    }

    /// The most of a job's grace that counts against `max-time`, an administrator and a drain's deadline.
    pub fn grace_cap(&self, pool: &PoolName) -> Span {
        let given = self.inherited(pool, |pool| pool.preemption_grace);
        given.unwrap_or(GRACE_CAP).max(GRACE_CAP)
    }

    /// The grace at a job's time limit, which may not take it more than the cap past `max-time`.
    pub fn time_limit_grace(&self, pool: &PoolName, limits: &Limits) -> Option<Span> {
        let unused = self.max_time(pool)?.0.0.saturating_sub(limits.time?.0);
        Some(limits.grace.min(Span(unused + self.grace_cap(pool).0)))
    }

    /// Gives a new job its pool's default memory and time, and refuses more time than it allows.
    pub fn complete(&self, pool: &PoolName, limits: &mut Limits) -> Result<()> {
        let longest = self.max_time(pool);
        if let (Some(asked), Some((most, whose))) = (limits.time, &longest)
            && asked > *most
        {
            bail!(
                "jobs in {whose} may run for at most {most} (max-time): ask for less than {asked}, or name another pool"
            );
        }
        let default_time = self.inherited(pool, |pool| pool.default_time);
        let allowed = default_time
            .into_iter()
            .chain(longest.map(|(most, _)| most));
        limits.time = limits.time.or(allowed.min());
        limits.memory = limits
            .memory
            .or_else(|| self.inherited(pool, |pool| pool.default_memory));
        Ok(())
    }

    /// This plan with a configuration set's numbers in place of the pools' own.
    pub fn with_set(&self, set: &str) -> Result<Self> {
        let names = || Vec::from_iter(self.sets.keys().map(String::as_str)).join(", ");
        ensure!(
            set == DEFAULT_SET || self.sets.contains_key(set),
            "there is no set {set:?}: the file has {DEFAULT_SET} and [{}]",
            names()
        );
        let mut plan = self.clone();
        for (name, changes) in self.sets.get(set).into_iter().flatten() {
            let pool = plan.declare(name)?;
            *pool = changes.or(pool);
        }
        Ok(plan)
    }

    /// Whether any pool has a timeout after which it takes room back.
    pub(super) fn may_preempt(&self) -> bool {
        let all = self.pools.values().chain(self.templates.values());
        all.chain([&self.defaults])
            .any(|pool| pool.min_share_timeout.or(pool.fair_share_timeout).is_some())
    }

    /// Notes the submit lists that a more open one above makes pointless.
    pub(super) fn note_idle_lists(&mut self) {
        let is_open = |at: &PoolName| self.submitters(at).is_some_and(|acl| acl.is_open());
        let idle = self.pools.iter().find_map(|(name, pool)| {
            pool.submit.as_ref().filter(|acl| !acl.is_open())?;
            Some((name, name.lineage().find(is_open)?))
        });
        let note = idle.map(|(name, open)| {
            format!("the submit list of {name} keeps nobody out, because rights are inherited and {open} is open to all: give that an empty list")
        });
        self.notes.extend(note);
    }
}

#[cfg(test)]
mod tests {
    use super::super::file::tests::plan;
    use super::*;

    #[test]
    fn a_job_gets_the_nearest_defaults_within_the_tightest_maximum() {
        let plan = plan(
            "[pools]\ndefault-memory = '1G'\ndefault-time = '3h'\n[pools.a]\nmax-time = '2h'\n[pools.a.b]\nmax-time = '9h'\ndefault-memory = '2G'",
        );
        let complete = |pool: &str, hours: Option<u64>| {
            let mut limits = Limits {
                time: hours.map(|hours| Span::secs(hours * 3600)),
                ..Limits::default()
            };
            match plan.complete(&pool.parse().unwrap(), &mut limits) {
                Ok(()) => format!("{} {}", limits.time.unwrap(), limits.memory.unwrap()),
                Err(error) => error.to_string(),
            }
        };
        assert_eq!(complete("x", None), "3h 1 GiB");
        assert_eq!(complete("a.b", None), "2h 2 GiB");
        assert_eq!(complete("a.b", Some(1)), "1h 2 GiB");
        assert!(complete("a.b", Some(3)).contains("root.a may run for at most 2h"));
    }

    #[test]
    fn label_and_label_policy_are_inherited_each_by_itself() {
        let plan = plan(
            "[pools.a]\nlabel = 'Fast'\nlabel-policy = 'or'\n[pools.a.b]\nlabel = 'Big'\n[pools.a.c]\nlabel-policy = 'PREFER_QUEUE'",
        );
        let label = |pool: &str| {
            let label = plan.label_for(&pool.parse().unwrap(), "own".parse().ok());
            label.unwrap().to_string()
        };
        assert_eq!(
            ["a.b", "a.c", "a.new", "z"].map(label),
            ["own || Big", "Fast", "own || Fast", "own"]
        );
    }

    #[test]
    fn a_pool_made_on_the_fly_takes_its_parents_template_and_then_the_defaults() {
        let plan = plan("[defaults]\nweight = 3\nmax-running = 1\n[pools.a.'*']\nweight = 2");
        let numbers = |name: &str| {
            let pool = plan.pool(&name.parse().unwrap());
            (pool.weight(), pool.max_running)
        };
        assert_eq!(
            ["a.new", "new", "root"].map(numbers),
            [(2.0, Some(1)), (3.0, Some(1)), (1.0, None)]
        );
    }
}
