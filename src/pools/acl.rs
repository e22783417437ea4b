//! Who may submit to a pool, and who may stop other users' jobs in it.

use serde::{Deserialize, Serialize};

use super::{Plan, Pool, PoolName};

/// A user, with their groups' names. The primary group is first.
#[derive(Clone, Copy, Debug)]
pub struct Person<'a> {
    pub name: &'a str,
    pub groups: &'a [String],
}

/// Users, groups written `@name`, and `*` for everybody.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Acl(pub Vec<String>);

impl Acl {
    pub fn everybody() -> Self {
        Self(vec!["*".into()])
    }

    pub fn is_open(&self) -> bool {
        self.0.iter().any(|entry| entry == "*")
    }

    pub fn admits(&self, person: Person) -> bool {
        self.0.iter().any(|entry| match entry.strip_prefix('@') {
            Some(group) => person.groups.iter().any(|own| own == group),
            None => entry == "*" || entry == person.name,
        })
    }
}

impl Plan {
    /// A right that is given on a pool holds for all below it.
    pub fn may_administer(&self, person: Person, pool: &PoolName) -> bool {
        let mut lists = self.with_lists(pool).filter_map(|it| it.administer);
        lists.any(|acl| acl.admits(person))
    }

    pub fn may_submit(&self, person: Person, pool: &PoolName) -> bool {
        let lists = self.with_lists(pool).filter_map(|it| it.submit);
        let mut lists = lists.chain(self.submitters(&PoolName::root()));
        lists.any(|acl| acl.admits(person)) || self.may_administer(person, pool)
    }

    /// The settings that hold the lists of `pool`, and of each pool above it.
    fn with_lists(&self, pool: &PoolName) -> impl Iterator<Item = Pool> {
        pool.lineage().map(move |at| {
            let is_made_parent = at != *pool && !self.is_declared(&at);
            let mappings = self.placement.mappings.as_ref().filter(|_| is_made_parent);
            let own = mappings.and_then(|it| it.parent_lists.get(&at.parent()?));
            own.cloned().unwrap_or_else(|| self.pool(&at))
        })
    }

    /// Gives the node's administrators the right to administer every pool.
    pub fn add_administrators(&mut self, admins: &[String]) {
        if !admins.is_empty() {
            let root = self.pools.entry(PoolName::root()).or_default();
            root.administer
                .get_or_insert_default()
                .0
                .extend_from_slice(admins);
        }
    }

    /// A pool's own list. The root's is open unless it says otherwise.
    pub(super) fn submitters(&self, pool: &PoolName) -> Option<Acl> {
        let own = self.pool(pool).submit;
        own.or_else(|| pool.is_root().then(Acl::everybody))
    }
}

#[cfg(test)]
mod tests {
    use super::super::file::tests::plan;
    use super::*;

    #[test]
    fn rights_add_up_from_the_root_down() {
        let plan = plan(
            "[pools]\nsubmit = []\n[pools.a]\nsubmit = ['u1']\nadminister = ['@ops']\n[pools.a.b]\nsubmit = ['u2']",
        );
        let rights = |name, group: &str, pool: &str| {
            let (groups, pool) = (&[group.to_owned()], &pool.parse().unwrap());
            let person = Person { name, groups };
            (
                plan.may_submit(person, pool),
                plan.may_administer(person, pool),
            )
        };
        assert_eq!(rights("u1", "g", "a.b"), (true, false));
        assert_eq!(rights("u2", "g", "a.b"), (true, false));
        assert_eq!(rights("u2", "g", "a.c"), (false, false));
        assert_eq!(rights("u3", "ops", "a.b"), (true, true));
        assert_eq!(rights("ops", "g", "a.b"), (false, false));
        assert_eq!(rights("u3", "ops", "other"), (false, false));
    }

    #[test]
    fn by_default_all_submit_and_nobody_administers() {
        let (name, groups, pool) = ("u", &[], &PoolName::fallback());
        assert!(Plan::default().may_submit(Person { name, groups }, pool));
        assert!(!Plan::default().may_administer(Person { name, groups }, pool));
    }
}
