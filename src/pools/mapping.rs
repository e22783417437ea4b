//! Which pool a job lands in under a `capacity-scheduler.xml`. Its mapping rules know queues by short
//! names, and have fallbacks, so they are kept as they are and applied as the CapacityScheduler does.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::placement::{Decision, rejection};
use super::{Person, Plan, Pool, PoolName};

/// What may stand for a whole part of a queue's path.
pub const VARIABLES: [&str; 6] = [
    "%user",
    "%primary_group",
    "%secondary_group",
    "%specified",
    "%default",
    "%application",
];

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Mappings {
    pub rules: Vec<Mapping>,
    /// Whether the rules also apply to a job that names a pool.
    pub overriding: bool,
    /// The parents in which pools are made on the fly.
    pub creation: BTreeMap<PoolName, Creation>,
    /// For such a parent, the lists of the parents that are made in it. Its template's are for leaves.
    pub parent_lists: BTreeMap<PoolName, Pool>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Creation {
    /// `auto-create-child-queue`: leaves directly in the parent, and only by a rule.
    Legacy,
    /// `auto-queue-creation-v2`: up to `depth` levels.
    Flexible { depth: usize },
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Mapping {
    pub subject: Subject,
    /// The subject's name. For a user, `*` is everybody.
    pub matches: String,
    pub action: Action,
    pub fallback: Fallback,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Subject {
    User,
    Group,
    Application,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Action {
    Place {
        path: String,
        create: bool,
    },
    /// Changes what `%default` stands for in the later rules.
    SetDefault(String),
    Reject,
}

/// What happens where a rule's queue cannot take the job.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Fallback {
    #[default]
    Skip,
    PlaceDefault,
    Reject,
}

impl Mapping {
    pub fn is_for_all(&self) -> bool {
        self.subject == Subject::User && self.matches == "*"
    }
}

/// What the variables stand for, while one job is placed.
struct Job<'a> {
    person: Person<'a>,
    asked: Option<PoolName>,
    default: String,
}

fn without_dots(account: &str) -> String {
    account.replace('.', "_dot_")
}

impl Job<'_> {
    /// `%secondary_group` depends on where in a path it stands, so it is not among these.
    fn value(&self, variable: &str) -> Option<String> {
        Some(match variable {
            "%user" => without_dots(self.person.name),
            "%primary_group" => without_dots(self.person.groups.first()?),
            "%specified" => self.asked.as_ref().map_or("", PoolName::as_str).into(),
            "%default" => self.default.clone(),
            "%application" => String::new(),
            _ => return None,
        })
    }

    fn substitute(&self, text: &str) -> String {
        VARIABLES.iter().fold(text.into(), |text, variable| {
            let value = self.value(variable);
            text.replace(variable, value.as_deref().unwrap_or(variable))
        })
    }

    fn matches(&self, rule: &Mapping) -> bool {
        let name = self.substitute(&rule.matches);
        match rule.subject {
            Subject::User => rule.is_for_all() || name == self.person.name,
            Subject::Group => self.person.groups.contains(&name),
            Subject::Application => name.is_empty(),
        }
    }
}

/// The declared pools, as the CapacityScheduler looks them up and adds to them.
#[derive(Clone, Copy)]
pub struct Queues<'a> {
    pub plan: &'a Plan,
    pub creation: &'a BTreeMap<PoolName, Creation>,
}

impl Queues<'_> {
    /// The declared pool with this full name, or the only one with this last part.
    pub fn find(self, name: &str) -> Result<PoolName, String> {
        if name == "root" {
            return Ok(PoolName::root());
        }
        let is_it = |pool: &&PoolName| pool.as_str() == name || pool.last_part() == name;
        match Vec::from_iter(self.plan.pools.keys().filter(is_it).take(2))[..] {
            [only] => Ok(only.clone()),
            [] => Err(format!("there is no pool {name:?}")),
            _ => Err(format!("several pools are called {name:?}")),
        }
    }

    /// The full name of a path whose first part may be a short name.
    pub fn resolve(self, path: &str) -> Result<PoolName, String> {
        match path.split_once('.') {
            Some((first, rest)) => self.find(first)?.join(rest).map_err(|e| e.to_string()),
            None => self.find(path),
        }
    }

    /// Whether a rule may make `pool`. It looks two levels up at most.
    pub fn can_make(self, pool: &PoolName) -> bool {
        let mut above = pool.lineage().enumerate().skip(1).take(2);
        let nearest = above.find(|(_, at)| self.plan.is_declared(at));
        nearest.is_some_and(|(levels, at)| match self.creation.get(&at) {
            Some(Creation::Flexible { .. }) => true,
            Some(Creation::Legacy) => levels == 1,
            None => false,
        })
    }

    /// The leaf that a rule gives with `path`, in which no variable is left.
    fn target(self, path: &str, create: bool) -> Result<PoolName, String> {
        let pool = self.resolve(path)?;
        if self.plan.is_parent(&pool) {
            return Err(format!("{pool} is a parent"));
        }
        match self.plan.is_declared(&pool) || (create && self.can_make(&pool)) {
            true => Ok(pool),
            false => Err(format!("{pool} is not declared")),
        }
    }

    /// Why Hadoop would not start with a rule for `path`, which no job can be placed by.
    pub fn check(self, path: &str) -> Result<(), String> {
        let fixed = Vec::from_iter(path.split('.').take_while(|it| !VARIABLES.contains(it)));
        match fixed.join(".") {
            all if all == path => self.target(path, true).map(drop),
            _ if fixed.is_empty() => Ok(()),
            start => {
                let pool = self.resolve(&start)?;
                let is_made = || {
                    pool.parent()
                        .is_some_and(|it| self.creation.contains_key(&it))
                };
                match self.plan.is_parent(&pool) || (!self.plan.is_declared(&pool) && is_made()) {
                    true => Ok(()),
                    false => Err(format!("{pool} is not a parent")),
                }
            }
        }
    }

    /// `pool`, unless it would have to be made where the file does not allow that.
    fn admit(self, pool: PoolName, by_rule: bool) -> Result<PoolName, String> {
        let mut above = pool.lineage().enumerate();
        let nearest = above.find(|(_, at)| self.plan.is_declared(at));
        let allowed = nearest.is_some_and(|(levels, at)| match self.creation.get(&at) {
            _ if levels == 0 => true,
            Some(Creation::Flexible { depth }) => levels <= *depth,
            Some(Creation::Legacy) => by_rule,
            None => false,
        });
        match allowed {
            true => Ok(pool),
            false => Err(format!(
                "{pool} is not declared, and is not made on the fly: name another pool"
            )),
        }
    }

    fn expand(self, path: &str, job: &Job) -> String {
        let mut parts = Vec::<String>::new();
        for part in path.split('.') {
            let value = match (part, &job.asked) {
                ("%secondary_group", _) => {
                    let within = String::from_iter(parts.iter().map(|part| format!("{part}.")));
                    let mut groups = job.person.groups.iter().skip(1).map(|it| without_dots(it));
                    let found = groups.find(|it| self.find(&format!("{within}{it}")).is_ok());
                    found.unwrap_or_default()
                }
                ("%specified", Some(asked)) if !parts.is_empty() => asked.short().into(),
                _ => job.value(part).unwrap_or(part.into()),
            };
            parts.push(value);
        }
        parts.join(".")
    }

    /// A name that does not start at the root may start with a nested pool's short name.
    fn meant_by(self, asked: &PoolName) -> PoolName {
        let top = asked.lineage().filter(|it| !it.is_root()).last();
        let nested = top.filter(|top| !self.plan.is_declared(top));
        let nested = nested.and_then(|_| self.resolve(asked.short()).ok());
        nested.unwrap_or(asked.clone())
    }
}

impl Mappings {
    pub fn queues<'a>(&'a self, plan: &'a Plan) -> Queues<'a> {
        Queues {
            plan,
            creation: &self.creation,
        }
    }

    pub(super) fn place(
        &self,
        plan: &Plan,
        person: Person,
        asked: Option<&PoolName>,
        passed: &mut Vec<String>,
    ) -> Decision {
        let queues = self.queues(plan);
        let mut job = Job {
            person,
            asked: asked.map(|asked| queues.meant_by(asked)),
            default: PoolName::fallback().to_string(),
        };
        let applies = asked.is_none() || self.overriding;
        for (number, rule) in (1..).zip(&self.rules).filter(|_| applies) {
            let title = format!("mapping rule {number}");
            let (why, fallback) = match &rule.action {
                _ if !job.matches(rule) => ("it is for other jobs".into(), Fallback::Skip),
                Action::Reject => return (title, Err(rejection(person))),
                Action::SetDefault(path) => {
                    job.default = job.substitute(path);
                    (
                        format!("the default is now {}", job.default),
                        Fallback::Skip,
                    )
                }
                Action::Place { path, create } => {
                    match queues.target(&queues.expand(path, &job), *create) {
                        Ok(pool) => return (title, queues.admit(pool, true)),
                        Err(why) => (format!("{path} gives no pool: {why}"), rule.fallback),
                    }
                }
            };
            passed.push(format!("{title}: {why}"));
            let found = match fallback {
                Fallback::Skip => continue,
                Fallback::PlaceDefault => queues.target(&job.default, false).ok(),
                Fallback::Reject => None,
            };
            let found = found.ok_or_else(|| rejection(person));
            return (format!("the fallback of {title}"), found);
        }
        match job.asked {
            Some(pool) => ("the job names it".into(), queues.admit(pool, false)),
            None => (
                "no mapping rule gives a pool".into(),
                (queues.find("default")).map_err(|why| format!("{why}: name a pool")),
            ),
        }
    }
}
