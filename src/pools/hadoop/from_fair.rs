//! Reads a `fair-scheduler.xml`, with MapR's `<label>` and `<labelPolicy>`.

use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use roxmltree::Node;

use super::super::placement::{Kind, Placement, Rule};
use super::super::plan::Bounds;
use super::super::{Acl, Plan, Policy, Pool, PoolName, Portion};
use super::{Notes, RESOURCES};
use crate::input::Source;
use crate::units::{Size, Span, Vcores};

/// The elements that set something for every queue (the root too), or for the root, each with the one that does so
/// for a single queue.
const FOR_ALL: [(&str, &str); 3] = [
    ("queueMaxAppsDefault", "maxRunningApps"),
    ("queueMaxResourcesDefault", "maxResources"),
    ("defaultQueueSchedulingPolicy", "schedulingPolicy"),
];
const FOR_ROOT: [(&str, &str); 4] = [
    (
        "defaultMinSharePreemptionTimeout",
        "minSharePreemptionTimeout",
    ),
    (
        "defaultFairSharePreemptionTimeout",
        "fairSharePreemptionTimeout",
    ),
    ("fairSharePreemptionTimeout", "fairSharePreemptionTimeout"),
    (
        "defaultFairSharePreemptionThreshold",
        "fairSharePreemptionThreshold",
    ),
];
/// These are about applications' masters and containers, and Hadoop's reservation system.
const FOR_CLUSTERS: [&str; 11] = [
    "maxAMShare",
    "queueMaxAMShareDefault",
    "maxContainerAllocation",
    "reservation",
    "reservation-planner",
    "reservation-agent",
    "reservation-policy",
    "aclAdministerReservations",
    "aclListReservations",
    "aclSubmitReservations",
    "defaultMaxAMShare",
];

pub fn read(top: Node, source: &Source) -> Result<Plan> {
    let mut reader = Reader {
        source,
        plan: Plan::default(),
        notes: Notes::default(),
    };
    let mut for_root = Pool::default();
    for element in elements(top) {
        match element.tag_name().name() {
            "queue" | "pool" => reader.queue(element, None)?,
            "queuePlacementPolicy" => reader.placement(element)?,
            _ => {
                let read = reader.global(element, &mut for_root);
                reader.at(element, read)?
            }
        }
    }
    let for_root = for_root.or(&reader.plan.defaults);
    let root = reader.plan.declare(&PoolName::root())?;
    *root = root.or(&for_root);
    root.parent = Some(true);
    reader.plan.notes = reader.notes.into_lines();
    Ok(reader.plan)
}

fn elements<'a, 'i>(node: Node<'a, 'i>) -> impl Iterator<Item = Node<'a, 'i>> {
    node.children().filter(Node::is_element)
}

fn text_in(element: Node) -> String {
    let pieces = element.children().filter(Node::is_text);
    pieces.filter_map(|piece| piece.text()).collect()
}

struct Reader<'a> {
    source: &'a Source<'a>,
    plan: Plan,
    notes: Notes,
}

impl Reader<'_> {
    fn at<T>(&self, element: Node, outcome: Result<T>) -> Result<T> {
        let (place, tag) = (self.source.at(element.range().start), element.tag_name());
        outcome.map_err(|error| anyhow!("{place}: in <{:.40}>, {error:#}", tag.name()))
    }

    fn pass_over(&mut self, element: Node) {
        let tag = element.tag_name().name();
        let remark = match FOR_CLUSTERS.contains(&tag) {
            true => format!("<{tag}> has no meaning on one host, and is not exported"),
            false => format!("<{tag:.40}> is unknown here, and has no effect"),
        };
        self.notes
            .about(&remark, self.source.at(element.range().start));
    }

    fn placement(&mut self, policy: Node) -> Result<()> {
        // Of several policies, the last one counts.
        self.plan.placement = Placement {
            from_fair: true,
            ..Placement::default()
        };
        for element in elements(policy) {
            if !is_rule(&element) {
                self.pass_over(element);
            } else if self.plan.placement.rules.last().is_some_and(Rule::is_last) {
                let remark = "no job reaches these placement rules, so they are dropped";
                self.notes
                    .about(remark, self.source.at(element.range().start));
            } else {
                let added = read_rule(element, 0).and_then(|rule| self.plan.placement.add(rule));
                self.at(element, added)?;
            }
        }
        let first = self.plan.placement.rules.first().map(drop);
        self.at(
            policy,
            first.context("there is no rule: add one, or remove the element"),
        )
    }

    /// Says whether `element` is a setting of ours, which for one queue is called `tag`.
    fn set(&mut self, pool: &mut Pool, tag: &str, element: Node) -> Result<bool> {
        let place = self.source.at(element.range().start);
        set(pool, tag, &text_in(element), &place, &mut self.notes)
    }

    fn global(&mut self, element: Node, for_root: &mut Pool) -> Result<()> {
        let (tag, text) = (element.tag_name().name(), text_in(element));
        let (mut known, mut for_all) = (false, self.plan.defaults.clone());
        for (table, pool) in [(&FOR_ALL[..], &mut for_all), (&FOR_ROOT[..], for_root)] {
            if let Some((_, key)) = table.iter().find(|(name, _)| *name == tag) {
                known = self.set(pool, key, element)?;
                pool.validate()?;
            }
        }
        self.plan.defaults = for_all;
        match tag {
            _ if known => {}
            "userMaxAppsDefault" => self.plan.any_user.max_running = count(&text)?,
            "user" => {
                let name = element.attribute("name").context("give it a name")?;
                for limit in elements(element) {
                    if limit.has_tag_name("maxRunningApps") {
                        let most = count(&text_in(limit))?.unwrap_or(u32::MAX);
                        self.plan.users.entry(name.into()).or_default().max_running = Some(most);
                    } else {
                        self.pass_over(limit);
                    }
                }
            }
            _ => self.pass_over(element),
        }
        Ok(())
    }

    fn queue(&mut self, element: Node, parent: Option<&PoolName>) -> Result<()> {
        let named = || {
            let name = element.attribute("name").context("give it a name")?;
            ensure!(
                !name.contains('.'),
                "the name {name:?} has a dot: nest one queue in another"
            );
            match parent {
                Some(parent) => parent.join(name),
                None if name.trim().eq_ignore_ascii_case("root") => Ok(PoolName::root()),
                None => PoolName::root().join(name),
            }
        };
        let name = self.at(element, named())?;
        let mut pool = Pool {
            parent: (element.attribute("type") == Some("parent")).then_some(true),
            ..Pool::default()
        };
        for inner in elements(element) {
            match inner.tag_name().name() {
                "queue" | "pool" => self.queue(inner, Some(&name))?,
                "maxChildResources" => {
                    let mut template = Pool::default();
                    let read = self.set(&mut template, "maxResources", inner);
                    self.at(inner, read)?;
                    self.plan.templates.insert(name.clone(), template);
                }
                tag => {
                    let read = self.set(&mut pool, tag, inner);
                    if !self.at(inner, read)? {
                        self.pass_over(inner);
                    }
                }
            }
        }
        // Hadoop only warns of a minimum above the maximum, and goes by the maximum.
        pool.lower_minimums();
        let declared = self.plan.declare(&name).and_then(|known| {
            *known = pool.or(known);
            known.validate()
        });
        self.at(element, declared)
    }
}

fn set(pool: &mut Pool, tag: &str, raw: &str, place: &str, notes: &mut Notes) -> Result<bool> {
    let (text, mut unknown) = (raw.trim(), Vec::new());
    let number = || {
        text.parse::<f64>()
            .ok()
            .with_context(|| format!("{text:?} is not a number"))
    };
    // Hadoop's "never" is the largest number that it can hold.
    let timeout = || {
        let seconds = Duration::try_from_secs_f64(number()?).ok();
        anyhow::Ok(seconds.filter(|it| it.as_secs() < 1 << 31).map(Span))
    };
    match tag {
        "weight" => pool.weight = Some(number()?),
        "minResources" => pool.set_minimums(resources(text, &mut unknown)?),
        "maxResources" => pool.set_maximums(resources(text, &mut unknown)?),
        "maxRunningApps" => pool.max_running = Some(count(text)?.unwrap_or(u32::MAX)),
        "schedulingPolicy" | "schedulingMode" => pool.policy = Some(policy(text)?),
        "aclSubmitApps" => pool.submit = Some(Acl::from_hadoop(raw, place, notes)),
        "aclAdministerApps" => pool.administer = Some(Acl::from_hadoop(raw, place, notes)),
        "minSharePreemptionTimeout" => pool.min_share_timeout = timeout()?,
        "fairSharePreemptionTimeout" => pool.fair_share_timeout = timeout()?,
        "fairSharePreemptionThreshold" => {
            pool.fair_share_threshold = Some(number()?.clamp(0.0, 1.0))
        }
        "allowPreemptionFrom" => pool.preemptible = Some(flag(text)?),
        "label" | "labelPolicy" if text.is_empty() => {}
        "label" => pool.label = Some(text.parse()?),
        "labelPolicy" => pool.label_policy = Some(text.parse()?),
        _ => return Ok(false),
    }
    notes.unknown_resources(unknown);
    Ok(true)
}

/// Hadoop's "no limit" is its largest integer.
pub(super) fn count(text: &str) -> Result<Option<u32>> {
    let count = text.trim().parse::<u32>().ok();
    let count = count.with_context(|| format!("{:?} is not a count", text.trim()))?;
    Ok((count < i32::MAX.cast_unsigned()).then_some(count))
}

fn flag(text: &str) -> Result<bool> {
    let flag = text.trim().to_lowercase().parse().ok();
    flag.with_context(|| format!("{text:?} is neither true nor false"))
}

/// By its short name, or that of its class.
fn policy(text: &str) -> Result<Policy> {
    match text.rsplit('.').next() {
        Some("DominantResourceFairnessPolicy") => Ok(Policy::Drf),
        Some("FairSharePolicy") => Ok(Policy::Fair),
        Some("FifoPolicy") => Ok(Policy::Fifo),
        _ => text.parse(),
    }
}

/// From `1024 mb, 2 vcores`, `50% cpu, 25% memory`, `50%` or `vcores=2, memory-mb=1024`. The names of
/// other resources go to `unknown`.
pub(super) fn resources(text: &str, unknown: &mut Vec<String>) -> Result<Bounds> {
    let (text, mut bounds) = (text.to_lowercase(), [None; 3]);
    let form =
        r"([a-z][a-z0-9_./-]*)\s*=\s*([0-9.]+\s*(?:%|[kmgt]i?b?\b)?)|([0-9.]+\s*%?)\s*([a-z]*)";
    let form = regex_lite::Regex::new(form)?;
    let refusal = || anyhow!("{text:?} is not such as \"1024 mb, 2 vcores\" or \"50%\"");
    let rest = form.replace_all(&text, "");
    ensure!(
        rest != text && rest.split(',').all(|gap| gap.trim().is_empty()),
        refusal()
    );
    for found in form.captures_iter(&text) {
        let either = |a, b| {
            found
                .get(a)
                .or(found.get(b))
                .map_or("", |it| it.as_str().trim())
        };
        let (name, value) = (either(1, 4), either(2, 3));
        let resources = match name {
            "vcores" | "vcore" | "cpu" => 0..1,
            "mb" | "memory" | "memory-mb" => 1..2,
            "yarn.io/gpu" => 2..3,
            "" if value.ends_with('%') => 0..3,
            // MapR counts disks, and a cluster may declare resources of its own.
            _ if name == "disks" || found.get(1).is_some() => {
                unknown.push(name.into());
                continue;
            }
            _ => bail!(refusal()),
        };
        for at in resources {
            let portion = match (value.parse::<Portion<f64>>(), at) {
                (Ok(portion), _) => portion.map(|count| (count * RESOURCES[at].1 as f64) as u64),
                (Err(_), 1) => Portion::Fixed(value.parse::<Size>().map_err(|_| refusal())?.0),
                _ => bail!(refusal()),
            };
            bounds[at] = Some(portion);
        }
    }
    Ok(bounds)
}

type Typed = (
    Option<Portion<Vcores>>,
    Option<Portion<Size>>,
    Option<Portion<u32>>,
);

/// What is over `most` is some way of writing "no limit".
fn typed([vcores, memory, gpus]: Bounds) -> Typed {
    let within = |bound: Option<Portion<u64>>, most: u64| {
        bound.filter(|bound| !matches!(bound, Portion::Fixed(count) if *count > most))
    };
    (
        within(vcores, 1_000_000_000).map(|it| it.map(Vcores)),
        within(memory, 1 << 50).map(|it| it.map(Size)),
        within(gpus, 1_000_000_000).map(|it| it.map(|count| (count / 1000) as u32)),
    )
}

impl Pool {
    pub(super) fn set_minimums(&mut self, bounds: Bounds) {
        let bounds = bounds.map(|bound| bound.filter(|bound| *bound != Portion::Fixed(0)));
        (self.min_vcores, self.min_memory, self.min_gpus) = typed(bounds);
    }

    pub(super) fn set_maximums(&mut self, mut bounds: Bounds) {
        // Hadoop's own example has "90000 mb, 0 vcores", where only memory is scheduled.
        if bounds[0] == Some(Portion::Fixed(0)) && bounds[1] != Some(Portion::Fixed(0)) {
            bounds[0] = None;
        }
        (self.max_vcores, self.max_memory, self.max_gpus) = typed(bounds);
    }

    pub(super) fn lower_minimums(&mut self) {
        let (min, max) = (self.minimums(), self.maximums());
        self.set_minimums(std::array::from_fn(|at| match (min[at], max[at]) {
            (Some(Portion::Fixed(min)), Some(Portion::Fixed(max))) => {
                Some(Portion::Fixed(min.min(max)))
            }
            (min, _) => min,
        }));
    }
}

fn is_rule(element: &Node) -> bool {
    element.tag_name().name().eq_ignore_ascii_case("rule")
}

fn read_rule(element: Node, depth: usize) -> Result<Rule> {
    let kind = Kind::named(element.attribute("name").unwrap_or("").trim())?;
    let create = element.attribute("create").map_or(Ok(true), flag)?;
    let inner = elements(element)
        .filter(is_rule)
        .last()
        .filter(|_| depth == 0);
    let parent = inner.map(|inner| read_rule(inner, 1)).transpose()?;
    let kind = match (kind, &parent) {
        (Kind::User, Some(_)) => Kind::NestedUser,
        _ => kind,
    };
    let pool = element.attribute("queue");
    let pool = pool.filter(|name| kind == Kind::Default && !name.is_empty());
    Ok(Rule {
        pool: pool.map(str::parse).transpose()?,
        parent: parent.map(Box::new),
        ..Rule::new(kind, create)
    })
}
