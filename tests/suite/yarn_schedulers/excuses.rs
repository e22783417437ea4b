//! Which jobs each of an export's warnings is about. Any other job must land where it does here.

use nodeward::pools::{Plan, PoolName};

use super::Job;

/// A job that Hadoop treats otherwise than nodeward. A refusal is `None`.
pub struct Difference<'a> {
    pub plan: &'a Plan,
    pub job: &'a Job,
    pub ours: Option<&'a str>,
    pub theirs: Option<&'a str>,
}

impl Difference<'_> {
    pub fn is_warned_of(&self, note: &str) -> bool {
        let Self {
            plan,
            job,
            ours,
            theirs,
        } = *self;
        let (remark, places) = note.split_once(" (").unwrap_or((note, ""));
        let places = Vec::from_iter(places.trim_end_matches(')').split(", "));
        let has = |words| remark.contains(words);

        let groups = Vec::from_iter(job.groups.split(',').map(|it| it.replace('.', "_dot_")));
        let is_theirs = |name: &str| {
            name == job.user.replace('.', "_dot_") || groups.iter().any(|it| it == name)
        };
        let is_declared = |name: &str| plan.pools.contains_key(name);
        let asked = job.asked.as_ref().map(|it| it.parse::<PoolName>().unwrap());
        let undeclared_levels = |name: &PoolName| {
            name.lineage()
                .take_while(|it| !is_declared(it.as_str()))
                .count()
        };
        let with_pools = || {
            let has_pool = |group: &&String| plan.pools.keys().any(|it| it.last_part() == *group);
            Vec::from_iter(groups.iter().filter(has_pool))
        };
        let made_here = [ours, theirs]
            .into_iter()
            .flatten()
            .map(|it| undeclared_levels(&it.parse().unwrap()))
            .max();

        if has("rules for some users only") {
            let is_listed = |entry: &&str| match entry.strip_prefix('@') {
                Some(group) => job.groups.split(',').any(|it| it == group),
                None => *entry == job.user,
            };
            places.iter().any(is_listed)
        } else if has("a rule gives a parent") {
            places
                .iter()
                .any(|it| is_theirs(it.rsplit('.').next().unwrap()))
        } else if has("names a pool which takes no jobs") {
            ours.is_none()
                && asked.is_some_and(|asked| {
                    let nearest = asked.lineage().find(|it| is_declared(it.as_str())).unwrap();
                    plan.is_parent(&nearest) == (nearest == asked)
                })
        } else if has("over two levels below") {
            asked.is_some_and(|it| undeclared_levels(&it) > 2)
        } else if has("primary group does not count") {
            with_pools().contains(&&groups[0])
        } else if has("be it the primary group") {
            !with_pools().is_empty()
        } else if has("only the first secondary group") {
            with_pools().iter().filter(|it| ***it != groups[0]).count() > 1
        } else if has("makes its pool all the same") {
            !is_declared(&format!("root.{}", groups[0]))
        } else if has("called root") {
            is_theirs("root")
        } else if has("added, so rules find them") {
            let added = places
                .iter()
                .flat_map(|it| it.parse::<PoolName>().unwrap().lineage());
            added.filter(|it| !is_declared(it.as_str())).any(|added| {
                let is_in_it = |name: &str| name.starts_with(added.as_str());
                is_theirs(added.last_part())
                    || [ours, theirs, job.asked.as_deref()]
                        .into_iter()
                        .flatten()
                        .any(is_in_it)
            })
        } else if has("ignores the pools in root.default") {
            [ours, theirs, job.asked.as_deref()]
                .into_iter()
                .flatten()
                .any(|it| it.starts_with("root.default"))
        } else if has("left out for pools made on the fly") {
            // Their lists are among what is left out.
            theirs.is_none() && made_here > Some(0)
        } else if has("itself made on the fly") {
            theirs.is_none() && made_here > Some(1)
        } else if has("the rules after the first") {
            theirs.is_none()
        } else {
            has("only come close")
        }
    }
}
