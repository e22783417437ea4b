//! Writes a `fair-scheduler.xml`.

use std::fmt::Display;

use super::super::placement::{Kind, Rule};
use super::super::plan::Bounds;
use super::super::{Plan, Policy, Pool, PoolName, Portion};
use super::{Notes, RESOURCES, escaped, to_fair_rules};
use crate::units::Span;

const NO_SUCH_SETTING: [&str; 5] = [
    "max-queued",
    "default-time",
    "max-time",
    "default-memory",
    "preemption-grace",
];

const NO_DRF_BELOW_FAIR: &str =
    "drf is written as fair, because Hadoop allows no drf below a fair parent";

pub fn write(plan: &Plan, notes: &mut Notes) -> String {
    let mut writer = Writer {
        plan,
        notes,
        xml: String::new(),
        depth: 0,
    };
    writer.within("allocations", "", Writer::allocations);
    writer.xml
}

struct Writer<'a> {
    plan: &'a Plan,
    notes: &'a mut Notes,
    xml: String,
    depth: usize,
}

/// Within Hadoop's integers.
pub(super) fn count(most: u32) -> u32 {
    most.min(i32::MAX.cast_unsigned())
}

impl Writer<'_> {
    fn line(&mut self, text: &str) {
        self.xml += &format!("{:1$}{text}\n", "", 2 * self.depth);
    }

    fn element(&mut self, tag: &str, value: Option<impl Display>) {
        if let Some(value) = value {
            self.line(&format!("<{tag}>{}</{tag}>", escaped(&value.to_string())));
        }
    }

    fn within(&mut self, tag: &str, attributes: &str, content: impl FnOnce(&mut Self)) {
        self.line(&format!("<{tag}{attributes}>"));
        self.depth += 1;
        content(self);
        self.depth -= 1;
        self.line(&format!("</{tag}>"));
    }

    fn allocations(&mut self) {
        let (plan, defaults) = (self.plan, &self.plan.defaults);
        self.queue(&PoolName::root());
        let policy = defaults.policy.filter(|policy| *policy != Policy::Fifo);
        // Hadoop would make no drf queue in a fair parent, and refuse the job instead.
        let mut parents = plan.pools.keys().filter(|name| plan.is_parent(name));
        let mut for_new = policy.unwrap_or_default();
        if for_new == Policy::Drf && parents.any(|name| plan.policy(name) == Policy::Fair) {
            self.notes.about(NO_DRF_BELOW_FAIR, "pools made on the fly");
            for_new = Policy::Fair;
        }
        self.element("defaultQueueSchedulingPolicy", Some(for_new.name()));
        self.element("queueMaxAppsDefault", defaults.max_running.map(count));
        self.resources(
            "queueMaxResourcesDefault",
            defaults.maximums(),
            "[defaults]",
        );
        let rest = Pool {
            max_running: None,
            policy: defaults.policy.filter(|_| policy.is_none()),
            ..defaults.clone()
        };
        self.leave_out_of_new_queues(rest, "[defaults]");

        self.element("userMaxAppsDefault", plan.any_user.max_running.map(count));
        for (name, limits) in plan.users.iter().filter(|(_, it)| it.max_running.is_some()) {
            self.within("user", &format!(" name=\"{}\"", escaped(name)), |writer| {
                writer.element("maxRunningApps", limits.max_running.map(count))
            });
        }
        self.within("queuePlacementPolicy", "", |writer| {
            let rules = to_fair_rules::rules(plan, writer.notes);
            rules.iter().for_each(|rule| writer.rule(rule));
        });
    }

    /// Of a queue that Hadoop makes on the fly, little but the maximum can be set.
    fn leave_out_of_new_queues(&mut self, mut rest: Pool, place: impl Display) {
        rest.set_maximums([None; 3]);
        if rest != Pool::default() {
            let remark = "left out for pools made on the fly: settings other than their maximums";
            self.notes.about(remark, place);
        }
    }

    fn rule(&mut self, rule: &Rule) {
        let mut attributes = format!(" name=\"{}\"", Kind::ALL[rule.kind as usize].2);
        if rule.kind != Kind::Reject {
            attributes += &format!(" create=\"{}\"", rule.create);
        }
        if let Some(pool) = &rule.pool {
            attributes += &format!(" queue=\"{}\"", escaped(pool.as_str()));
        }
        match &rule.parent {
            Some(parent) => self.within("rule", &attributes, |writer| writer.rule(parent)),
            None => self.line(&format!("<rule{attributes}/>")),
        }
    }

    fn queue(&mut self, name: &PoolName) {
        let kind = match self.plan.is_parent(name) {
            true => " type=\"parent\"",
            false => "",
        };
        let attributes = format!(" name=\"{}\"{kind}", escaped(name.last_part()));
        self.within("queue", &attributes, |writer| {
            writer.settings(name);
            for child in writer.plan.children(name) {
                writer.queue(child);
            }
        });
    }

    fn settings(&mut self, name: &PoolName) {
        let (plan, pool) = (self.plan, self.plan.pool(name));
        self.notes.leave_out(&NO_SUCH_SETTING, &pool, name);
        self.element("weight", Some(pool.weight()));
        self.resources("minResources", pool.minimums(), name);
        self.resources("maxResources", pool.maximums(), name);
        // Hadoop would apply the defaults to the root too.
        if name.is_root() && pool.maximums() == [None; 3] && plan.defaults.maximums() != [None; 3] {
            self.element("maxResources", Some("100%"));
        }
        if let Some(template) = plan.templates.get(name) {
            let maximums = template.or(&plan.defaults).maximums();
            self.resources("maxChildResources", maximums, name);
            self.leave_out_of_new_queues(template.clone(), name);
        }
        let unbound = plan.defaults.max_running.map(|_| u32::MAX);
        self.element("maxRunningApps", pool.max_running.or(unbound).map(count));

        let is_fair = |above: PoolName| plan.policy(&above) == Policy::Fair;
        let policy = match plan.policy(name) {
            Policy::Drf if name.lineage().any(is_fair) => {
                self.notes.about(NO_DRF_BELOW_FAIR, name);
                Policy::Fair
            }
            policy => policy,
        };
        self.element("schedulingPolicy", Some(policy.name()));
        let [submit, administer] = plan.hadoop_lists(name, self.notes);
        self.element("aclSubmitApps", submit);
        self.element("aclAdministerApps", administer);

        let seconds = |span: Option<Span>| span.map(|span| span.0.as_secs_f64().ceil());
        self.element("minSharePreemptionTimeout", seconds(pool.min_share_timeout));
        self.element(
            "fairSharePreemptionTimeout",
            seconds(pool.fair_share_timeout),
        );
        self.element("fairSharePreemptionThreshold", pool.fair_share_threshold);
        self.element("allowPreemptionFrom", pool.preemptible);
        if pool.label.is_some() {
            let remark = "stock Hadoop's FairScheduler knows no labels, and ignores <label>; MapR's reads it";
            self.notes.about(remark, name);
        }
        self.element("label", pool.label);
        self.element("labelPolicy", pool.label_policy);
    }

    fn resources(&mut self, tag: &str, bounds: Bounds, place: impl Display) {
        let is_minimum = tag == "minResources";
        let has_fixed = bounds
            .iter()
            .any(|it| matches!(it, Some(Portion::Fixed(_))));
        let mut parts = Vec::new();
        for (bound, (resource, unit)) in bounds.into_iter().zip(RESOURCES) {
            let value = match bound {
                None => continue,
                Some(Portion::Fixed(quantity)) => {
                    if quantity % unit != 0 {
                        (self.notes).about("rounded up to whole vcores and megabytes", &place);
                    }
                    quantity.div_ceil(unit).to_string()
                }
                Some(Portion::Percent(_)) if is_minimum || has_fixed => {
                    let remark = "left out: percentages in a minimum, or beside fixed amounts";
                    self.notes.about(remark, &place);
                    continue;
                }
                Some(percent) => percent.to_string(),
            };
            parts.push((resource, value));
        }
        let text = match &parts[..] {
            [] => return,
            // This form needs no resource type to be declared.
            [(_, a), (_, b), (_, c)] if !has_fixed && a == b && b == c => a.clone(),
            _ => {
                // Hadoop would take a maximum with no vcores in it for one of -1.
                let unbound = if has_fixed { "2147483647" } else { "100%" };
                for (resource, _) in RESOURCES.into_iter().take(2).filter(|_| !is_minimum) {
                    if parts.iter().all(|(given, _)| *given != resource) {
                        parts.push((resource, unbound.into()));
                    }
                }
                if parts
                    .iter()
                    .any(|(resource, _)| *resource == RESOURCES[2].0)
                {
                    (self.notes)
                        .say("GPUs need yarn.io/gpu in the ResourceManager's yarn.resource-types");
                }
                Vec::from_iter(parts.iter().map(|(name, value)| format!("{name}={value}")))
                    .join(", ")
            }
        };
        self.element(tag, Some(text));
    }
}
