//! Which pool a job lands in.

use anyhow::{Result, bail, ensure};
use serde::{Deserialize, Serialize};

use super::mapping::Mappings;
use super::{Acl, Person, Plan, PoolName};

pub(super) const MOST_RULES: usize = 1000;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "kebab-case")]
pub struct Placement {
    pub user_as_default_queue: bool,
    pub allow_undeclared_pools: bool,
    /// Where there are any, the switches do not apply.
    pub rules: Vec<Rule>,
    /// The rules are those of a `fair-scheduler.xml`. See [`Placement::is_fair`].
    pub from_fair: bool,
    /// The rules of a `capacity-scheduler.xml`, which stand in for all of the above.
    pub mappings: Option<Mappings>,
}

impl Default for Placement {
    fn default() -> Self {
        Self {
            user_as_default_queue: true,
            allow_undeclared_pools: true,
            rules: Vec::new(),
            from_fair: false,
            mappings: None,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Kind {
    Specified,
    User,
    PrimaryGroup,
    SecondaryGroup,
    NestedUser,
    Default,
    Reject,
}

impl Kind {
    /// Each with our name for it, and the FairScheduler's.
    pub const ALL: [(Self, &str, &str); 7] = [
        (Self::Specified, "specified", "specified"),
        (Self::User, "user", "user"),
        (Self::PrimaryGroup, "primary-group", "primaryGroup"),
        (
            Self::SecondaryGroup,
            "secondary-group",
            "secondaryGroupExistingQueue",
        ),
        (Self::NestedUser, "nested-user", "nestedUserQueue"),
        (Self::Default, "default", "default"),
        (Self::Reject, "reject", "reject"),
    ];

    pub fn name(self) -> &'static str {
        Self::ALL[self as usize].1
    }

    /// Either name will do.
    pub fn named(text: &str) -> Result<Self> {
        let mut all = Self::ALL.into_iter();
        match all.find(|(_, ours, hadoops)| [ours, hadoops].contains(&&text)) {
            Some((kind, ..)) => Ok(kind),
            None => bail!(
                "{text:?} is not a placement rule: write one of {}",
                Self::ALL.map(|(_, name, _)| name).join(", ")
            ),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Rule {
    pub kind: Kind,
    /// Whether the pool may be one that is not declared.
    pub create: bool,
    /// The pool of a `default` rule.
    pub pool: Option<PoolName>,
    /// The rule that finds the parent in which this one's pool is, if that is not the root.
    pub parent: Option<Box<Rule>>,
    /// Whose jobs the rule is for, if not everybody's.
    pub only: Option<Acl>,
}

impl Rule {
    pub fn new(kind: Kind, create: bool) -> Self {
        Self {
            kind,
            create,
            pool: None,
            parent: None,
            only: None,
        }
    }

    /// The pool that it gives, if it is a `default` rule.
    pub fn target(&self) -> PoolName {
        self.pool.clone().unwrap_or_else(PoolName::fallback)
    }

    /// Whether it is meant to settle every job, by Hadoop's reckoning.
    pub fn is_last(&self) -> bool {
        self.only.is_none()
            && match self.kind {
                Kind::Specified | Kind::SecondaryGroup => false,
                Kind::Reject => true,
                _ => self.create && self.parent.as_ref().is_none_or(|parent| parent.is_last()),
            }
    }
}

impl Placement {
    pub fn add(&mut self, rule: Rule) -> Result<()> {
        ensure!(
            self.rules.len() < MOST_RULES,
            "there are over {MOST_RULES} placement rules, which is the limit"
        );
        if let Some(last) = self.rules.last().filter(|last| last.is_last()) {
            bail!(
                "no job reaches this rule, because the {} rule before it settles them all: remove one, or give that one create = false",
                last.kind.name()
            );
        }
        let parent = rule.parent.as_ref().map(|parent| parent.kind);
        if self.from_fair {
            let fits = match (rule.kind, parent) {
                (Kind::NestedUser, None | Some(Kind::User)) => false,
                (_, Some(Kind::Reject | Kind::NestedUser)) => false,
                (Kind::Specified | Kind::Default | Kind::Reject, Some(_)) => false,
                (kind, parent) => Some(kind) != parent,
            };
            ensure!(
                fits,
                "nestedUserQueue needs a parent rule, and only it and the user and group rules may have one, which is of another kind and is not reject"
            );
        } else {
            let parents = [Kind::PrimaryGroup, Kind::SecondaryGroup, Kind::Default];
            ensure!(
                parent.is_some() == (rule.kind == Kind::NestedUser)
                    && parent.is_none_or(|kind| parents.contains(&kind)),
                "a nested-user rule, and no other, has a parent rule, which is primary-group, secondary-group or default"
            );
        }
        ensure!(
            [Some(&rule), rule.parent.as_deref()]
                .into_iter()
                .flatten()
                .all(|rule| rule.pool.is_none() || rule.kind == Kind::Default),
            "only a default rule names a pool"
        );
        self.rules.push(rule);
        Ok(())
    }

    /// Whether the rules work as the FairScheduler's do. Those refuse a job for which a rule gives a
    /// parent, where ours go on. And they count the primary group among the secondary ones.
    pub fn is_fair(&self) -> bool {
        self.from_fair || self.rules.is_empty()
    }

    /// The rules, or those that the switches come to.
    pub fn as_rules(&self) -> Vec<Rule> {
        if !self.rules.is_empty() {
            return self.rules.clone();
        }
        let create = self.allow_undeclared_pools;
        let mut rules = vec![Rule::new(Kind::Specified, create)];
        rules.extend(
            self.user_as_default_queue
                .then(|| Rule::new(Kind::User, create)),
        );
        if !(self.user_as_default_queue && create) {
            rules.push(Rule::new(Kind::Default, true));
        }
        rules
    }
}

/// Where a job goes, and how that came about.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Landing {
    /// Absent if the job is refused.
    pub pool: Option<PoolName>,
    /// The rule or switch that decided.
    pub rule: String,
    pub refusal: Option<String>,
    /// Why each rule before it did not apply.
    pub passed: Vec<String>,
}

impl Plan {
    /// Places a job of `person`'s that names the pool `asked`.
    pub fn place(&self, person: Person, asked: Option<&PoolName>) -> Landing {
        let mut passed = Vec::new();
        let (rule, found) = match &self.placement.mappings {
            Some(mappings) => mappings.place(self, person, asked, &mut passed),
            None if self.placement.rules.is_empty() => self.by_switches(person, asked, &mut passed),
            None => self.by_rules(person, asked, &mut passed),
        };
        let allowed = found.and_then(|pool| {
            if let Some(unfit) = self.unfit(&pool, false) {
                return Err(unfit);
            }
            match self.may_submit(person, &pool) {
                true => Ok(pool),
                false => Err(format!(
                    "{} may not submit to {pool}: name another pool, or ask to be put on its submit list",
                    person.name
                )),
            }
        });
        Landing {
            rule,
            refusal: allowed.clone().err(),
            pool: allowed.ok(),
            passed,
        }
    }

    fn by_switches(
        &self,
        person: Person,
        asked: Option<&PoolName>,
        passed: &mut Vec<String>,
    ) -> Decision {
        let named = asked.map(|pool| ("the job names it", Ok(pool.clone())));
        let own = self.placement.user_as_default_queue.then(|| {
            let pool = PoolName::root().named_after(person.name);
            ("user-as-default-queue is on", pool)
        });
        let mut last = "user-as-default-queue is off".to_owned();
        for (rule, wanted) in named.into_iter().chain(own) {
            match wanted {
                Ok(pool) if !self.placement.allow_undeclared_pools && !self.is_declared(&pool) => {
                    passed.push(format!("{rule}: {pool} is not declared"));
                    last = "allow-undeclared-pools is off".into();
                }
                wanted => return (rule.into(), wanted.map_err(|error| error.to_string())),
            }
        }
        (last, Ok(PoolName::fallback()))
    }

    fn by_rules(
        &self,
        person: Person,
        asked: Option<&PoolName>,
        passed: &mut Vec<String>,
    ) -> Decision {
        let mut decider = "no rule".into();
        for (number, rule) in (1..).zip(&self.placement.rules) {
            let title = format!("rule {number} ({})", rule.kind.name());
            if rule.only.as_ref().is_some_and(|only| !only.admits(person)) {
                passed.push(format!("{title}: it is for other users"));
                continue;
            }
            match self.apply(rule, person, asked, false) {
                Ok(pool) => return (title, Ok(pool)),
                Err(_) if rule.kind == Kind::Reject => {
                    decider = title;
                    break;
                }
                Err(why) => passed.push(format!("{title}: {why}")),
            }
        }
        (decider, Err(rejection(person)))
    }

    /// The pool that `rule` gives, or why it gives none. With `as_parent` that is to hold a user's pool.
    fn apply(
        &self,
        rule: &Rule,
        person: Person,
        asked: Option<&PoolName>,
        as_parent: bool,
    ) -> Result<PoolName, String> {
        let named = |parent: &PoolName, account: &str| {
            parent.named_after(account).map_err(|e| e.to_string())
        };
        let within = match &rule.parent {
            Some(parent) => self.apply(parent, person, asked, true)?,
            None => PoolName::root(),
        };
        let is_fair = self.placement.is_fair();
        let pool = match rule.kind {
            Kind::Specified => asked.cloned().ok_or("the job names no pool")?,
            Kind::User | Kind::NestedUser => named(&within, person.name)?,
            Kind::PrimaryGroup => {
                named(&within, person.groups.first().ok_or("there is no group")?)?
            }
            Kind::SecondaryGroup => {
                let groups = person.groups.iter().skip(usize::from(!is_fair));
                let pools = groups.flat_map(|group| named(&within, group));
                let mut declared = pools.filter(|pool| self.is_declared(pool));
                declared
                    .find(|pool| is_fair || self.is_parent(pool) == as_parent)
                    .ok_or("no secondary group has a pool")?
            }
            Kind::Default => rule.target(),
            Kind::Reject => return Err(String::new()),
        };
        if !rule.create && !self.is_declared(&pool) {
            return Err(format!("{pool} is not declared"));
        }
        let passes = match is_fair {
            true => as_parent && self.is_declared(&pool),
            // A job that names a parent is told so, and not sent somewhere else.
            false => rule.kind != Kind::Specified,
        };
        let unfit = self.unfit(&pool, as_parent);
        unfit.filter(|_| passes).map_or(Ok(pool), Err)
    }

    pub(super) fn is_declared(&self, pool: &PoolName) -> bool {
        pool.is_root() || self.pools.contains_key(pool)
    }

    /// Why `pool` cannot take jobs, or with `as_parent` pools.
    pub(super) fn unfit(&self, pool: &PoolName, as_parent: bool) -> Option<String> {
        let nearest = pool.lineage().find(|at| self.is_declared(at))?;
        match (self.is_parent(&nearest), nearest == *pool && !as_parent) {
            (true, true) => Some(format!(
                "{pool} is a parent, and only leaves take jobs: name a pool in it"
            )),
            (false, false) => Some(format!("{nearest} is a leaf, so no pool can be made in it")),
            _ => None,
        }
    }
}

/// The rule that decided, and the pool or the refusal.
pub(super) type Decision = (String, Result<PoolName, String>);

pub(super) fn rejection(person: Person) -> String {
    format!(
        "the placement rules reject this job of {}'s; `nodeward pools explain` says why",
        person.name
    )
}

#[cfg(test)]
mod tests {
    use super::super::file::tests::plan;
    use super::*;

    fn land(plan: &Plan, user: &str, groups: &str, asked: &str) -> String {
        let groups = Vec::from_iter(groups.split(' ').map(String::from));
        let person = Person {
            name: user,
            groups: &groups,
        };
        let landing = plan.place(person, asked.parse().ok().as_ref());
        let outcome = landing.pool.map(|pool| pool.to_string());
        outcome.or(landing.refusal).unwrap()
    }

    #[test]
    fn each_switch_when_off_passes_the_job_on() {
        let outcomes = |switches: &str| {
            let plan = plan(&format!("[pools.known]\n[placement]\n{switches}"));
            [
                ("a.b", ""),
                ("known", ""),
                ("known", "new one"),
                ("u", "known"),
            ]
            .map(|(user, asked)| land(&plan, user, "g", asked)[5..].to_owned())
        };
        assert_eq!(outcomes(""), ["a_dot_b", "known", "new one", "known"]);
        assert_eq!(
            outcomes("user-as-default-queue = false"),
            ["default", "default", "new one", "known"]
        );
        assert_eq!(
            outcomes("allow-undeclared-pools = false"),
            ["default", "known", "known", "known"]
        );
    }

    #[test]
    fn the_first_rule_that_gives_a_pool_wins() {
        let plan = plan(
            r#"
            [pools.own]
            [pools.staff]
            [pools.lab]
            parent = true
            [placement]
            rules = [
                { rule = "specified", create = false },
                { rule = "default", pool = "vip", for = ["@board"] },
                { rule = "user", create = false },
                { rule = "primary-group", create = false },
                { rule = "nested-user", parent = "secondary-group" },
                "secondary-group",
                "reject",
            ]"#,
        );
        for (user, groups, asked, outcome) in [
            ("own", "g", "staff", "root.staff"),
            ("own", "g board", "", "root.vip"),
            ("own", "staff", "unknown", "root.own"),
            ("u", "staff lab", "", "root.staff"),
            ("u.v", "g staff lab", "", "root.lab.u_dot_v"),
            ("u", "lab staff", "", "root.staff"),
            ("u", "g", "", "rules reject"),
            ("u", "staff", "lab", "only leaves take jobs"),
        ] {
            let landed = land(&plan, user, groups, asked);
            assert!(landed.contains(outcome), "{user} {groups}: {landed}");
        }
    }

    #[test]
    fn no_pool_is_made_in_a_leaf() {
        let refusal = land(&plan("[pools.a]"), "u", "g", "a.b");
        assert!(refusal.contains("root.a is a leaf"), "{refusal}");
    }
}
