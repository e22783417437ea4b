//! Writes a `capacity-scheduler.xml`. Capacities are percentages, which every release of Hadoop reads,
//! except among pools to which others are added on the fly. Hadoop does that only among weights.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Display;

use super::super::mapping::Creation;
use super::super::plan::MOST_POOLS;
use super::super::{Plan, Policy, Pool, PoolName, Portion};
use super::to_fair::count;
use super::{Notes, escaped, to_mappings};
use crate::labels::Expression;
use crate::units::rounded;

pub(super) const FLEXIBLE: &str = "auto-queue-creation-v2";
/// The most that Hadoop takes.
const HEAVIEST: f64 = 10_000.0;
pub(super) const PREFIX: &str = "yarn.scheduler.capacity.";
const NO_SUCH_SETTING: [&str; 8] = [
    "min-vcores",
    "min-memory",
    "min-gpus",
    "default-memory",
    "min-share-timeout",
    "fair-share-timeout",
    "fair-share-threshold",
    "preemption-grace",
];

pub fn write(plan: &Plan, notes: &mut Notes) -> String {
    let mut plan = plan.clone();
    let mappings = match plan.placement.mappings.take() {
        Some(mappings) => mappings,
        None => to_mappings::convert(&mut plan, notes),
    };
    let mut writer = Writer {
        plan: &plan,
        creation: &mappings.creation,
        notes,
        xml: "<configuration>\n".into(),
    };
    // By default Hadoop gives a queue its share of this many, so one with no share takes no job.
    writer.set("global-queue-max-application", Some(10_000));
    let calculator = "org.apache.hadoop.yarn.util.resource.DominantResourceCalculator";
    writer.set("resource-calculator", Some(calculator));
    let root = PoolName::root();
    for partition in writer.partitions(&root) {
        writer.set(
            &format!("root.accessible-node-labels.{partition}.capacity"),
            Some(100),
        );
    }
    writer.queue(&root, 100.0);
    for (parent, lists) in &mappings.parent_lists {
        for (key, list) in [
            ("acl_submit_applications", &lists.submit),
            ("acl_administer_queue", &lists.administer),
        ] {
            let list = list.clone().unwrap_or_default().to_hadoop(writer.notes);
            writer.set(
                &format!("{parent}.{FLEXIBLE}.parent-template.{key}"),
                Some(list),
            );
        }
    }
    writer.set(
        "user.max-parallel-apps",
        plan.any_user.max_running.map(count),
    );
    for (user, limits) in &plan.users {
        writer.set(
            &format!("user.{user}.max-parallel-apps"),
            limits.max_running.map(count),
        );
    }
    writer.set("queue-mappings-override.enable", Some(mappings.overriding));
    writer.set("mapping-rule-format", Some("json"));
    writer.set("mapping-rule-json", Some(to_mappings::json(&mappings)));
    writer.xml + "</configuration>\n"
}

/// Percentages by weight, in thousandths, which add up to exactly 100.
fn percentages(weights: &[f64]) -> Vec<f64> {
    let sum: f64 = weights.iter().sum();
    let (mut so_far, mut given) = (0.0, 0.0);
    Vec::from_iter(weights.iter().map(|weight| {
        so_far += match sum > 0.0 {
            true => weight / sum,
            false => 1.0 / weights.len() as f64,
        };
        let before = std::mem::replace(&mut given, rounded(so_far * 100.0, 3));
        rounded(given - before, 3)
    }))
}

struct Writer<'a> {
    plan: &'a Plan,
    creation: &'a BTreeMap<PoolName, Creation>,
    notes: &'a mut Notes,
    xml: String,
}

impl Writer<'_> {
    fn set(&mut self, key: &str, value: Option<impl Display>) {
        if let Some(value) = value {
            self.xml += &format!(
                "  <property>\n    <name>{PREFIX}{}</name>\n    <value>{}</value>\n  </property>\n",
                escaped(key),
                escaped(&value.to_string())
            );
        }
    }

    /// The partition that a pool's label is, if it is one. A dedicated node's is its role.
    fn partition(&self, name: &PoolName) -> Option<String> {
        let Expression::Label(label) = self.plan.label_for(name, None)? else {
            return None;
        };
        let role = label.trim_prefix("dedicated=");
        let plain = |c: char| c.is_ascii_alphanumeric() || "_-".contains(c);
        role.chars().all(plain).then(|| role.into())
    }

    /// A pool that stands for all that are made on the fly in `parent`.
    fn stand_in(&self, parent: &PoolName) -> Option<PoolName> {
        self.creation.get(parent)?;
        let mut names = (0..).map_while(|number| parent.join(&number.to_string()).ok());
        names.find(|name| !self.plan.is_declared(name))
    }

    /// Those of the leaves in a pool.
    fn partitions(&self, name: &PoolName) -> BTreeSet<String> {
        if !self.plan.is_parent(name) {
            return self.partition(name).into_iter().collect();
        }
        let made = self.stand_in(name);
        let children = self.plan.children(name).into_iter().chain(&made);
        children.flat_map(|it| self.partitions(it)).collect()
    }

    /// `ceiling` is the parent's maximum, as a percentage of the cluster.
    fn queue(&mut self, name: &PoolName, ceiling: f64) {
        let (plan, prefix) = (self.plan, name.as_str());
        let ceiling = self.settings(name, prefix, prefix, ceiling);
        if !plan.is_parent(name) {
            return self.leaf(name, prefix, [prefix; 2]);
        }
        self.notes
            .leave_out(&["max-queued"], &plan.pool(name), name);
        let children = plan.children(name);
        let names = Vec::from_iter(children.iter().map(|child| child.last_part()));
        let names = Some(names.join(",")).filter(|names| !names.is_empty());
        self.set(&format!("{name}.queues"), names);

        let mut family = Vec::from_iter(children.iter().map(|it| ((*it).clone(), it.to_string())));
        if let Some(&creation) = self.creation.get(name) {
            family.extend(self.template(name, creation, ceiling));
        }
        let access = Vec::from_iter(family.iter().map(|(child, _)| self.partitions(child)));
        self.divide(name, &Vec::from_iter(&family), "capacity");
        for partition in BTreeSet::from_iter(access.iter().flatten()) {
            let users = family.iter().zip(&access);
            let users = users.filter_map(|(child, own)| own.contains(partition).then_some(child));
            let key = format!("accessible-node-labels.{partition}.capacity");
            self.divide(name, &Vec::from_iter(users), &key);
        }
        for ((_, prefix), partitions) in family.iter().zip(access) {
            // A single space is Hadoop's way to say none, which keeps the pool off dedicated nodes.
            let list = Vec::from_iter(partitions).join(",");
            let key = format!("{prefix}.accessible-node-labels");
            self.set(&key, Some(format!("{list:1}")));
        }
        for child in children {
            self.queue(child, ceiling);
        }
    }

    /// Has Hadoop make pools in `parent`. Gives their stand-in, and the prefix of its keys.
    fn template(
        &mut self,
        parent: &PoolName,
        creation: Creation,
        ceiling: f64,
    ) -> Option<(PoolName, String)> {
        let [for_all, for_leaves] = match creation {
            Creation::Legacy => {
                self.set(
                    &format!("{parent}.auto-create-child-queue.enabled"),
                    Some(true),
                );
                ["leaf-queue-template"; 2].map(|it| format!("{parent}.{it}"))
            }
            Creation::Flexible { depth } => {
                let remark = "it takes Hadoop 3.4 or later to make pools on the fly in these";
                self.notes.about(remark, parent);
                self.set(&format!("{parent}.{FLEXIBLE}.enabled"), Some(true));
                self.set(
                    &format!("{parent}.{FLEXIBLE}.maximum-queue-depth"),
                    Some(depth),
                );
                self.set(&format!("{parent}.{FLEXIBLE}.max-queues"), Some(MOST_POOLS));
                if depth > 1 && self.plan.defaults != Pool::default() {
                    let remark =
                        "left out for pools in a parent that is itself made on the fly: [defaults]";
                    self.notes.say(remark);
                }
                ["template", "leaf-template"].map(|it| format!("{parent}.{FLEXIBLE}.{it}"))
            }
        };
        let (made, place) = (self.stand_in(parent)?, format!("{parent}.*"));
        self.settings(&made, &place, &for_all, ceiling);
        self.leaf(&made, &place, [&for_all, &for_leaves]);
        Some((made, for_all))
    }

    /// What parents and leaves both have. Gives the maximum, as a percentage of the cluster.
    fn settings(&mut self, name: &PoolName, place: &str, prefix: &str, ceiling: f64) -> f64 {
        let (pool, key) = (self.plan.pool(name), |key: &str| format!("{prefix}.{key}"));
        self.notes.leave_out(&NO_SUCH_SETTING, &pool, place);
        let most = self
            .maximum(name, place, &pool)
            .map(|most| most.min(ceiling));
        let of_parent = most.map(|most| rounded(100.0 * most / ceiling.max(1e-9), 3));
        self.set(&key("maximum-capacity"), of_parent);
        self.set(&key("max-parallel-apps"), pool.max_running.map(count));
        let [submit, administer] = self.plan.hadoop_lists(name, self.notes);
        self.set(&key("acl_submit_applications"), submit);
        self.set(&key("acl_administer_queue"), administer);
        // In Hadoop a `false` would lift the protection that a pool above gives.
        let is_protected = pool.preemptible.filter(|may| !may).map(|_| true);
        self.set(&key("disable_preemption"), is_protected);
        self.set(&key("label"), pool.label.as_ref());
        self.set(&key("label-policy"), pool.label_policy);
        most.unwrap_or(ceiling)
    }

    /// Sets `key` for children of `parent`, each of which comes with the prefix of its keys.
    fn divide(&mut self, parent: &PoolName, pools: &[&(PoolName, String)], key: &str) {
        let weights = Vec::from_iter(pools.iter().map(|(name, _)| self.plan.pool(name).weight()));
        let heaviest = weights.iter().copied().fold(0.0, f64::max);
        let scaled = |most: f64, weight: f64| match heaviest > 0.0 {
            true => (weight * (most / heaviest).min(1.0)).min(most),
            false => 1.0,
        };
        let (shares, unit) = match self.creation.get(parent) {
            None => (percentages(&weights), ""),
            Some(Creation::Legacy) if pools.len() > 1 => (percentages(&weights), ""),
            Some(Creation::Legacy) => (vec![scaled(100.0, heaviest)], ""),
            Some(_) => (
                weights.iter().map(|it| scaled(HEAVIEST, *it)).collect(),
                "w",
            ),
        };
        for ((name, prefix), share) in pools.iter().zip(shares) {
            self.set(&format!("{prefix}.{key}"), Some(format!("{share}{unit}")));
            // Without this, Hadoop refuses a parent that has nothing and children that have all of it.
            if share == 0.0 && self.plan.is_parent(name) {
                self.set(&format!("{prefix}.allow-zero-capacity-sum"), Some(true));
            }
        }
    }

    /// One percentage for all resources is all that goes with capacities in percent.
    fn maximum(&mut self, name: &PoolName, place: &str, pool: &Pool) -> Option<f64> {
        let bounds = pool.maximums();
        let percentages = bounds.map(|bound| match bound? {
            Portion::Percent(percent) if !name.is_root() => Some(percent),
            _ => None,
        });
        if (0..3).any(|at| bounds[at].is_some() && percentages[at].is_none()) {
            (self.notes).about(
                "left out: maximums that are not percentages, or are the root's",
                place,
            );
        }
        let least = percentages.into_iter().flatten().reduce(f64::min);
        if percentages[..2].iter().any(|percent| *percent != least) {
            (self.notes).about("the lowest maximum binds every resource", place);
        }
        least
    }

    /// The first prefix is for the keys that Hadoop hands down, and the second for the others.
    fn leaf(&mut self, name: &PoolName, place: &str, prefixes: [&str; 2]) {
        let (plan, pool) = (self.plan, &self.plan.pool(name));
        let [inherited, key] = prefixes.map(|prefix| move |key: &str| format!("{prefix}.{key}"));
        let ordering = match plan.policy(name) {
            Policy::Fifo => "fifo",
            Policy::Drf | Policy::Fair => "fair",
        };
        // Hadoop keeps a template's keys when the leaf has gone. If it then makes a parent of that
        // name, a leaf's ordering policy stops the scheduler.
        let creation = name.parent().and_then(|it| self.creation.get(&it));
        if plan.is_declared(name) || !matches!(creation, Some(Creation::Flexible { depth: 2.. })) {
            self.set(&key("ordering-policy"), Some(ordering));
        } else if ordering != "fifo" {
            self.notes.about(
                "within a pool that is made on the fly, jobs go by fifo",
                place,
            );
        }
        // By default Hadoop lends no idle share to a single user.
        self.set(&key("user-limit-factor"), Some(100_000));
        let both = pool.max_queued.zip(pool.max_running);
        if both.is_none() {
            self.notes.leave_out(&["max-queued"], pool, place);
        }
        let both = both.map(|(queued, running)| count(queued.saturating_add(running)));
        self.set(&key("maximum-applications"), both);
        let mut limits = crate::container::Limits::default();
        let default_time = plan.complete(name, &mut limits).ok().and(limits.time);
        for (which, time) in [
            ("maximum", plan.max_time(name).map(|(most, _)| most)),
            ("default", default_time),
        ] {
            let seconds = time.map(|time| time.0.as_secs_f64().ceil());
            self.set(
                &inherited(&format!("{which}-application-lifetime")),
                seconds,
            );
        }
        match (self.partition(name), plan.label_for(name, None)) {
            (Some(partition), _) => {
                let remark = "the ResourceManager must know these partitions (`yarn rmadmin -addToClusterNodeLabels`)";
                self.notes.about(remark, &partition);
                self.set(&inherited("default-node-label-expression"), Some(partition));
            }
            (None, Some(_)) => {
                let remark = "stock Hadoop's CapacityScheduler takes one partition for a queue's default, so it ignores these labels; MapR's reads them";
                self.notes.about(remark, place);
            }
            (None, None) => {}
        }
        if pool.label_policy.is_some() {
            (self.notes).about(
                "stock Hadoop knows no label policy: a job's own label wins",
                place,
            );
        }
    }
}
