//! Turns placement rules into the CapacityScheduler's mapping rules, and says where those differ.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use super::super::mapping::{Action, Creation, Fallback, Mapping, Mappings, Subject};
use super::super::name::MOST_LEVELS;
use super::super::placement::{Kind, Rule};
use super::super::{Acl, Plan, PoolName};
use super::Notes;
use super::to_fair_rules::{can_place, goes_on, parents_given};

/// Also adds to `plan` the pools that must be there from the start.
pub fn convert(plan: &mut Plan, notes: &mut Notes) -> Mappings {
    let mut rules = plan.placement.as_rules();
    if plan.placement.is_fair() {
        // There, a default rule whose pool takes no jobs refuses them.
        let refuses = |rule: &Rule| {
            let pool = rule.target();
            (rule.kind == Kind::Default && (rule.create || plan.is_declared(&pool)))
                && plan.unfit(&pool, false).is_some()
        };
        for rule in rules.iter_mut().filter(|rule| refuses(rule)) {
            *rule = Rule::new(Kind::Reject, true);
        }
    }
    rules.retain(|rule| can_place(plan, rule));
    add_pools(plan, &rules, notes);
    rules.retain(|rule| can_place(plan, rule));
    if let Some(last) = rules
        .iter()
        .position(|it| it.kind == Kind::Reject && it.is_last())
    {
        rules.truncate(last);
    }

    // With no rule in between, Hadoop treats a job that names a pool just as a first `specified` does.
    let overriding = rules.first() != Some(&Rule::new(Kind::Specified, true));
    let makers = BTreeSet::from_iter(rules.iter().flat_map(|rule| makes_pools_in(plan, rule)));
    note_differences(plan, &rules, overriding, &makers, notes);
    // A queue with no children is a parent only if it can make some.
    let empty = parents(plan).filter(|name| plan.children(name).is_empty());
    let flexible = Creation::Flexible { depth: MOST_LEVELS };
    let creation = makers.into_iter().chain(empty).map(|name| (name, flexible));

    rules.push(Rule::new(Kind::Reject, true));
    let rules = rules.iter().skip(usize::from(!overriding));
    Mappings {
        rules: rules.flat_map(mappings).collect(),
        overriding,
        creation: creation.collect(),
        ..Mappings::default()
    }
}

fn parents(plan: &Plan) -> impl Iterator<Item = PoolName> {
    let below = plan
        .pools
        .keys()
        .filter(|it| !it.is_root() && plan.is_parent(it));
    below.cloned().chain([PoolName::root()])
}

/// Hadoop does not start unless the pools that rules name are there. And many clients ask about
/// `default` before they submit.
fn add_pools(plan: &mut Plan, rules: &[Rule], notes: &mut Notes) {
    let mut needed = Vec::new();
    for rule in rules {
        let named = rule.parent.as_deref().unwrap_or(rule);
        if named.kind == Kind::Default {
            needed.push((named.target(), rule.parent.is_some()));
        }
    }
    let makes_pools =
        |rule: &Rule| rule.kind != Kind::Default && !makes_pools_in(plan, rule).is_empty();
    if rules.last().is_some_and(makes_pools) || (needed.is_empty() && !plan.has_children()) {
        needed.push((PoolName::fallback(), false));
    }
    for (name, as_parent) in needed {
        if plan.is_declared(&name) || plan.unfit(&name, as_parent).is_some() {
            continue;
        }
        // Each keeps the settings that it would have been made with.
        let missing = name.lineage().filter(|it| !plan.is_declared(it));
        for (at, mut settings) in Vec::from_iter(missing.map(|it| (it.clone(), plan.pool(&it)))) {
            settings.parent = (as_parent || at != name).then_some(true);
            if let Ok(pool) = plan.declare(&at) {
                *pool = settings;
            }
        }
        notes.about(
            "added, so rules find them declared, with a share of their own",
            name,
        );
    }
}

/// The declared parents in which `rule` makes pools.
fn makes_pools_in(plan: &Plan, rule: &Rule) -> Vec<PoolName> {
    let parent = rule.parent.as_deref();
    match (rule.kind, parent.map(|parent| (parent.kind, parent))) {
        _ if !rule.create => Vec::new(),
        (Kind::Default | Kind::Reject | Kind::SecondaryGroup, _) => Vec::new(),
        (Kind::Specified, _) | (_, Some((Kind::Specified, _))) => parents(plan).collect(),
        (_, None) => vec![PoolName::root()],
        (_, Some((Kind::Default, parent))) => vec![parent.target()],
        (_, Some((kind, parent))) => {
            let is_made = parent.create && kind != Kind::SecondaryGroup;
            let is_it = |name: &PoolName| name.parts().count() == 1 || (name.is_root() && is_made);
            parents(plan).filter(is_it).collect()
        }
    }
}

fn note_differences(
    plan: &Plan,
    rules: &[Rule],
    overriding: bool,
    makers: &BTreeSet<PoolName>,
    notes: &mut Notes,
) {
    let (is_fair, root) = (plan.placement.is_fair(), PoolName::root());
    let top = plan.children(&root);
    let is_mixed = [true, false].map(|kind| top.iter().any(|it| plan.is_parent(it) == kind));
    for (at, rule) in rules.iter().enumerate().skip(usize::from(!overriding)) {
        let parent = rule.parent.as_deref();
        let has = |kind| rule.kind == kind || parent.is_some_and(|it| it.kind == kind);
        if has(Kind::Specified) && overriding {
            if goes_on(&rules[at + 1..]) {
                notes.say("placement: a job that names a pool which takes no jobs, such as a parent, is not refused, and goes by the later rules");
            }
            if rule.create {
                notes.say("placement: a job that names a pool over two levels below a declared one goes by the later rules");
            }
        }
        if is_fair && goes_on(&rules[at + 1..]) {
            for name in parents_given(plan, rule) {
                let remark = "placement: a job for which a rule gives a parent is not refused, and goes by the later rules";
                notes.about(remark, name);
            }
        }
        if has(Kind::SecondaryGroup) && is_fair {
            notes.say("placement: the primary group does not count among the secondary ones");
        } else if has(Kind::SecondaryGroup) && is_mixed == [true; 2] {
            notes.say("placement: only the first secondary group that has a pool counts, be that a leaf or a parent");
        }
        let is_strict =
            |it: &Rule| !it.create && ![Kind::Default, Kind::SecondaryGroup].contains(&it.kind);
        if rule.create && parent.is_some_and(is_strict) && makers.contains(&root) {
            notes.say("placement: a parent rule with create = false makes its pool all the same");
        }
        let looks_up = has(Kind::SecondaryGroup) || is_strict(rule);
        if looks_up && !makers.is_empty() {
            notes.say(
                "placement: while a pool that was made on the fly lasts, rules find it declared",
            );
        }
    }
}

fn path(rule: &Rule) -> String {
    let variable = match rule.kind {
        Kind::Specified => return "%specified".into(),
        Kind::Default | Kind::Reject => return rule.target().to_string(),
        Kind::User | Kind::NestedUser => "%user",
        Kind::PrimaryGroup => "%primary_group",
        Kind::SecondaryGroup => "%secondary_group",
    };
    let parent = rule.parent.as_deref().map_or("root".into(), path);
    format!("{parent}.{variable}")
}

/// One of Hadoop's rules for each user or group that `rule` is for.
fn mappings(rule: &Rule) -> Vec<Mapping> {
    let action = match rule.kind {
        Kind::Reject => Action::Reject,
        _ => Action::Place {
            path: path(rule),
            create: rule.create,
        },
    };
    let entries = rule.only.clone().unwrap_or_else(Acl::everybody).0;
    // Nobody has these names, and Hadoop refuses them.
    let entries = entries
        .iter()
        .filter(|it| !["", "@", "@*"].contains(&it.as_str()));
    Vec::from_iter(entries.map(|entry| {
        let group = entry.strip_prefix('@');
        Mapping {
            subject: group.map_or(Subject::User, |_| Subject::Group),
            matches: group.unwrap_or(entry).into(),
            action: action.clone(),
            fallback: Fallback::Skip,
        }
    }))
}

pub fn json(mappings: &Mappings) -> Value {
    let rules = mappings.rules.iter().map(|rule| {
        let mut json = match &rule.action {
            Action::Place { path, create } => json!({
                "policy": "custom",
                "customPlacement": path,
                "create": create,
                "fallbackResult": rule.fallback,
            }),
            Action::SetDefault(path) => json!({"policy": "setDefaultQueue", "value": path}),
            Action::Reject => json!({"policy": "reject"}),
        };
        (json["type"], json["matches"]) = (json!(rule.subject), json!(rule.matches));
        json
    });
    json!({"rules": Vec::from_iter(rules)})
}
