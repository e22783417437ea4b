//! Turns placement rules and mapping rules into the FairScheduler's, and says where those differ.

use super::super::mapping::{Action, Fallback, Mappings, Queues, VARIABLES};
use super::super::placement::{Kind, Rule};
use super::super::{Plan, PoolName};
use super::Notes;

pub fn rules(plan: &Plan, notes: &mut Notes) -> Vec<Rule> {
    let mut rules = match &plan.placement.mappings {
        Some(mappings) => from_mappings(mappings, plan, notes),
        None => plan.placement.as_rules(),
    };
    for only in rules.iter().filter_map(|rule| rule.only.as_ref()) {
        for entry in only.0.iter().filter(|_| !only.is_open()) {
            notes.about("placement: left out: rules for some users only", entry);
        }
    }
    rules.retain_mut(|rule| rule.only.take().is_none_or(|only| only.is_open()));
    let is_fair = plan.placement.is_fair();
    rules.retain(|rule| is_fair || can_place(plan, rule));

    // Hadoop refuses a list that a job could get to the end of, and one with a rule that none reaches.
    rules.push(Rule::new(Kind::Reject, true));
    let last = rules.iter().position(Rule::is_last).unwrap_or(0);
    for (at, rule) in rules.iter().enumerate().take(last + 1) {
        note_differences(plan, rule, goes_on(&rules[at + 1..]), notes);
    }
    if plan.placement.mappings.is_none() && goes_on(&rules[last + 1..]) {
        notes.say("placement: left out: the rules after the first that makes a pool for everybody");
    }
    rules.truncate(last + 1);
    if !plan.children(&PoolName::fallback()).is_empty() {
        notes.say("placement: the FairScheduler ignores the pools in root.default");
    }
    // With no parent rule, Hadoop takes a user or group called root for the root itself.
    for rule in &mut rules {
        if [Kind::User, Kind::PrimaryGroup].contains(&rule.kind) && rule.parent.is_none() {
            rule.parent = Some(fixed(PoolName::root(), true).into());
        }
    }
    rules
}

fn note_differences(plan: &Plan, rule: &Rule, goes_on: bool, notes: &mut Notes) {
    let parent = rule.parent.as_ref().map(|parent| parent.kind);
    let is_secondary = rule.kind == Kind::SecondaryGroup || parent == Some(Kind::SecondaryGroup);
    if is_secondary || matches!(parent, Some(Kind::User | Kind::PrimaryGroup)) {
        notes.say("placement: a rule may take a user or group called root for the root pool");
    }
    if plan.placement.is_fair() {
        return;
    }
    if is_secondary {
        notes.say("placement: a secondary-group rule takes the first group that has a pool, be it the primary group, and be the pool a leaf or a parent");
    }
    if goes_on {
        let remark = "placement: a job for which a rule gives a parent is refused, and does not go by the later rules";
        for name in parents_given(plan, rule) {
            notes.about(remark, name);
        }
    }
}

/// Whether any of the `later` rules can place a job.
pub fn goes_on(later: &[Rule]) -> bool {
    later.iter().any(|rule| rule.kind != Kind::Reject)
}

/// Whether the pool that `rule` names, for the job or as its parent, can be that.
pub fn can_place(plan: &Plan, rule: &Rule) -> bool {
    let named = rule.parent.as_deref().unwrap_or(rule);
    let pool = named.target();
    named.kind != Kind::Default
        || ((plan.is_declared(&pool) || (named.create && rule.create))
            && plan.unfit(&pool, rule.parent.is_some()).is_none())
}

/// The declared parents that `rule` gives to a user who has their name, or a group that has.
pub fn parents_given<'a>(plan: &'a Plan, rule: &Rule) -> impl Iterator<Item = &'a PoolName> {
    let is_by_name = ![Kind::Specified, Kind::Default, Kind::Reject].contains(&rule.kind);
    let parents = plan
        .pools
        .keys()
        .filter(move |it| is_by_name && plan.is_parent(it));
    parents.filter(|name| match rule.parent.as_deref() {
        None => name.parts().count() == 1,
        Some(parent) if parent.kind == Kind::Default => name.parent() == Some(parent.target()),
        Some(parent) => name.parts().count() == 2 || parent.kind == Kind::Specified,
    })
}

fn fixed(pool: PoolName, create: bool) -> Rule {
    Rule {
        pool: Some(pool),
        ..Rule::new(Kind::Default, create)
    }
}

fn from_mappings(mappings: &Mappings, plan: &Plan, notes: &mut Notes) -> Vec<Rule> {
    notes.say("placement: the rules only come close to the mapping rules, because the FairScheduler has no short names, and passes on a job that names an unknown queue");
    let (queues, mut rules) = (mappings.queues(plan), Vec::new());
    let specified = Rule::new(Kind::Specified, false);
    rules.extend((!mappings.overriding).then(|| specified.clone()));
    let mut default = PoolName::fallback().to_string();
    for mapping in &mappings.rules {
        if !mapping.is_for_all() {
            let remark = "placement: left out: rules for some users only";
            notes.about(remark, &mapping.matches);
            continue;
        }
        let fallback = match &mapping.action {
            Action::SetDefault(path) => {
                default.clone_from(path);
                Fallback::Skip
            }
            Action::Place { path, create } => {
                rules.extend(for_path(
                    queues,
                    &path.replace("%default", &default),
                    *create,
                ));
                mapping.fallback
            }
            Action::Reject => Fallback::Reject,
        };
        if fallback == Fallback::PlaceDefault {
            rules.extend(for_path(queues, &default, false));
        }
        rules.extend((fallback != Fallback::Skip).then(|| Rule::new(Kind::Reject, true)));
    }
    rules.extend(mappings.overriding.then_some(specified));
    rules.extend(for_path(queues, "default", false));
    rules
}

/// The rules that give the queue at `path`. There are none where the FairScheduler has no such rule.
fn for_path(queues: Queues, path: &str, create: bool) -> Vec<Rule> {
    let parts = Vec::from_iter(path.split('.'));
    let start = parts
        .iter()
        .take_while(|it| !VARIABLES.contains(it))
        .count();
    let within = queues.resolve(&parts[..start].join(".")).ok();
    let kinds = parts[start..].iter().map(|variable| match *variable {
        "%user" => Some(Kind::User),
        "%primary_group" => Some(Kind::PrimaryGroup),
        "%secondary_group" => Some(Kind::SecondaryGroup),
        "%specified" => Some(Kind::Specified),
        _ => None,
    });
    let nested = |kind, create, parent: Rule| Rule {
        parent: Some(parent.into()),
        ..Rule::new(kind, create)
    };
    let makes = |parent: &PoolName| create && queues.creation.contains_key(parent);
    let Some(kinds) = kinds.collect::<Option<Vec<_>>>() else {
        return Vec::new();
    };
    match (within, &kinds[..]) {
        (Some(pool), []) => {
            let create = create && queues.can_make(&pool);
            vec![fixed(pool, create)]
        }
        (None, [Kind::Specified]) => vec![Rule::new(Kind::Specified, false)],
        (_, [Kind::Specified]) => Vec::new(),
        (Some(parent), &[kind]) => vec![nested(kind, makes(&parent), fixed(parent, true))],
        // A short name, which may be that of a leaf in any parent.
        (None, &[kind]) if start == 0 => {
            let parents = queues
                .plan
                .pools
                .keys()
                .filter(|it| queues.plan.is_parent(it));
            Vec::from_iter(parents.map(|it| nested(kind, false, fixed(it.clone(), true))))
        }
        (
            within,
            &[
                group @ (Kind::PrimaryGroup | Kind::SecondaryGroup),
                Kind::User,
            ],
        ) if within.as_ref().is_none_or(PoolName::is_root) => {
            let parent = Rule::new(group, within.is_some_and(|root| makes(&root)));
            vec![nested(
                Kind::User,
                create && !queues.creation.is_empty(),
                parent,
            )]
        }
        _ => Vec::new(),
    }
}
