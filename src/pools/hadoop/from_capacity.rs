//! Reads a `capacity-scheduler.xml`, with MapR's `label` and `label-policy`.

use std::collections::{BTreeSet, HashSet};
use std::path::Path;

use anyhow::{Context, Result, anyhow, bail, ensure};

use super::super::file::LARGEST;
use super::super::mapping::{Creation, Mappings};
use super::super::plan::Bounds;
use super::super::{Acl, Plan, Policy, Pool, PoolName};
use super::capacity::{Capacity, Siblings};
use super::from_fair::count;
use super::to_capacity::{FLEXIBLE, PREFIX};
use super::{Notes, from_mappings};
use crate::hadoop::conf::SiteConfig;
use crate::input::{read_bytes, text_of};
use crate::labels::Expression;
use crate::units::Span;

/// Parts of the keys that hold users back on a cluster. Whoever relies on one must not overlook it.
const LIMITS: [&str; 7] = [
    "user-limit",
    "user-settings",
    "maximum-applications",
    "max-application",
    "maximum-allocation",
    "max-queues",
    "acl_",
];

pub fn read(site: &SiteConfig, path: &Path) -> Result<Plan> {
    let mut reader = Reader {
        keys: Keys {
            site,
            read: HashSet::new(),
        },
        plan: Plan::default(),
        mappings: Mappings::default(),
        notes: Notes::default(),
    };
    reader.plan.defaults.max_running = reader.keys.get("max-parallel-apps", count)?.flatten();
    reader.queue(&PoolName::root(), &Inherited::default())?;
    ensure!(
        reader.plan.has_children() || !reader.mappings.creation.is_empty(),
        "{}:1: {PREFIX}root.queues is not set; is this a capacity-scheduler.xml?",
        path.display()
    );
    reader.users()?;
    reader.placement(path)?;

    let (mut plan, mut notes) = (reader.plan, reader.notes);
    let keys = site
        .keys()
        .map(|key| key.strip_prefix(PREFIX).unwrap_or(key));
    for key in BTreeSet::from_iter(keys.filter(|key| !reader.keys.read.contains(*key))) {
        let remark = match LIMITS.iter().any(|part| key.contains(part)) {
            true => "these limits have no effect here, and are not exported",
            false => "these settings have no effect here, and are not exported",
        };
        notes.about(remark, key);
    }
    plan.placement.mappings = Some(reader.mappings);
    plan.notes = notes.into_lines();
    Ok(plan)
}

struct Reader<'a> {
    keys: Keys<'a>,
    plan: Plan,
    mappings: Mappings,
    notes: Notes,
}

/// What a queue has from its parent. In Hadoop a child may lift a lifetime, a partition or a
/// protection that it inherits, and a pool may not, so these are set on the leaves alone.
#[derive(Clone, Default)]
struct Inherited {
    maximums: Bounds,
    max_time: Option<Span>,
    default_time: Option<Span>,
    preemptible: Option<bool>,
    partition: Option<Expression>,
}

fn number(text: &str) -> Result<f64> {
    let number = text.parse().ok().filter(|number: &f64| number.is_finite());
    number.context("it is not a number")
}

/// The file's properties, and which of them have been read.
struct Keys<'a> {
    site: &'a SiteConfig,
    read: HashSet<String>,
}

impl Keys<'_> {
    fn get<T>(&mut self, key: &str, parse: impl FnOnce(&str) -> Result<T>) -> Result<Option<T>> {
        self.read.insert(key.into());
        let setting = self.site.get(&format!("{PREFIX}{key}"));
        let Some(setting) = setting.filter(|setting| !setting.value.is_empty()) else {
            return Ok(None);
        };
        let (source, value) = (&setting.source, &setting.value);
        let parsed = parse(value).map(Some);
        parsed
            .map_err(|error| anyhow!("{source}: {key} is {:?}: {error:#}", format!("{value:.80}")))
    }

    /// To Hadoop an empty value is none, and one of white space is set.
    fn text(&self, key: &str) -> Option<String> {
        let text = self.site.untrimmed(&format!("{PREFIX}{key}"));
        text.filter(|text| !text.is_empty())
    }

    /// `key` under the first of `prefixes` that sets it.
    fn key(&self, prefixes: &[String], key: &str) -> String {
        let mut keys = prefixes.iter().map(|prefix| format!("{prefix}.{key}"));
        let found = keys.find(|key| self.text(key).is_some());
        found.unwrap_or_else(|| format!("{}.{key}", prefixes[0]))
    }

    fn is_on(&mut self, key: &str) -> Result<Option<bool>> {
        self.get(key, |text| Ok(text.to_lowercase().parse()?))
    }
}

impl Reader<'_> {
    fn list(&mut self, key: &str) -> Option<Acl> {
        self.keys.read.insert(key.into());
        Some(Acl::from_hadoop(
            &self.keys.text(key)?,
            key,
            &mut self.notes,
        ))
    }

    /// Under 0 it is the parent's, and 0 is none.
    fn lifetime(&mut self, key: &str, inherited: Option<Span>) -> Result<Option<Span>> {
        Ok(
            match self
                .keys
                .get(key, number)?
                .filter(|seconds| *seconds >= 0.0)
            {
                Some(seconds) => (1.0..1e9)
                    .contains(&seconds)
                    .then(|| Span::secs(seconds as u64)),
                None => inherited,
            },
        )
    }

    fn capacity<T>(
        &mut self,
        key: &str,
        convert: impl FnOnce(Capacity) -> Result<T>,
    ) -> Result<Option<T>> {
        let mut unknown = Vec::new();
        let capacity = self.keys.get(key, |text| match number(text) {
            Ok(-1.0) => Ok(None),
            _ => convert(Capacity::parse(text, &mut unknown)?).map(Some),
        })?;
        self.notes.unknown_resources(unknown);
        Ok(capacity.flatten())
    }

    /// The settings of a queue or of a template, but for its capacity, and what it hands down.
    fn settings(
        &mut self,
        prefixes: &[String],
        above: &Inherited,
        is_leaf: bool,
    ) -> Result<(Pool, Inherited)> {
        let key = |key| self.keys.key(prefixes, key);
        let (submit, administer) = (key("acl_submit_applications"), key("acl_administer_queue"));
        let (running, all) = (key("max-parallel-apps"), key("maximum-applications"));
        let max_time = key("maximum-application-lifetime");
        let default_time = key("default-application-lifetime");
        let (label, label_policy) = (key("label"), key("label-policy"));
        let (partition, protected) = (
            key("default-node-label-expression"),
            key("disable_preemption"),
        );
        let (maximum, ordering, state) = (
            key("maximum-capacity"),
            key("ordering-policy"),
            key("state"),
        );

        let running = self.keys.get(&running, count)?;
        let mut pool = Pool {
            submit: self.list(&submit),
            administer: self.list(&administer),
            max_running: running.map(|most| most.unwrap_or(u32::MAX)),
            label: self.keys.get(&label, str::parse)?,
            label_policy: self.keys.get(&label_policy, str::parse)?,
            ..Pool::default()
        };
        let maximums = self.capacity(&maximum, |it| it.as_maximums(above.maximums))?;
        pool.set_maximums(maximums.unwrap_or_default());
        let inherited_partition = above
            .partition
            .clone()
            .filter(|_| self.keys.text(&partition).is_none());
        let own = Inherited {
            maximums: std::array::from_fn(|at| pool.maximums()[at].or(above.maximums[at])),
            max_time: self.lifetime(&max_time, above.max_time)?,
            default_time: self.lifetime(&default_time, above.default_time)?,
            preemptible: self
                .keys
                .is_on(&protected)?
                .map(|off| !off)
                .or(above.preemptible),
            partition: self
                .keys
                .get(&partition, str::parse)?
                .or(inherited_partition),
        };
        if is_leaf {
            (pool.max_time, pool.preemptible) = (own.max_time, own.preemptible);
            pool.default_time = (own.default_time).map(|it| it.min(own.max_time.unwrap_or(it)));
            pool.label = pool.label.or(own.partition.clone());
            let running = running.unwrap_or(self.plan.defaults.max_running);
            let unless_unset = |text: &str| if text == "-1" { Ok(None) } else { count(text) };
            if let Some(all) = self.keys.get(&all, unless_unset)?.flatten() {
                pool.max_running = running.map(|most| most.min(all)).or(pool.max_running);
                pool.max_queued = Some(all.saturating_sub(running.unwrap_or(0)));
            }
            // Ours is DRF where the file is silent, and Hadoop's `fair` compares dominant shares too.
            let is_fifo = self.keys.get(&ordering, |text| {
                Ok(text.to_lowercase().starts_with("fifo"))
            })?;
            pool.policy = is_fifo.map(|fifo| if fifo { Policy::Fifo } else { Policy::Drf });
        }
        if self
            .keys
            .get(&state, |text| Ok(text.eq_ignore_ascii_case("stopped")))?
            == Some(true)
        {
            (pool.max_running, pool.max_queued) = (Some(0), Some(0));
        }
        Ok((pool, own))
    }

    fn creation(&mut self, name: &PoolName) -> Result<Option<Creation>> {
        if self
            .keys
            .is_on(&format!("{name}.auto-create-child-queue.enabled"))?
            == Some(true)
        {
            return Ok(Some(Creation::Legacy));
        }
        if self.keys.is_on(&format!("{name}.{FLEXIBLE}.enabled"))? != Some(true) {
            return Ok(None);
        }
        let prefixes = [format!("{name}.{FLEXIBLE}"), FLEXIBLE.into()];
        let key = self.keys.key(&prefixes, "maximum-queue-depth");
        let depth = self.keys.get(&key, |text| Ok(text.parse()?))?.unwrap_or(2);
        Ok(Some(Creation::Flexible { depth }))
    }

    fn queue(&mut self, name: &PoolName, above: &Inherited) -> Result<()> {
        let children = self.keys.get(&format!("{name}.queues"), |list| {
            let names = list.split(',').filter(|it| !it.trim().is_empty());
            let declare = |child: &str| {
                ensure!(!child.contains('.'), "a queue's name has no dot");
                let child = name.join(child)?;
                self.plan.declare(&child).map(drop).and(Ok(child))
            };
            names.map(declare).collect::<Result<BTreeSet<_>>>()
        })?;
        let (children, creation) = (children.unwrap_or_default(), self.creation(name)?);
        let is_leaf = children.is_empty() && creation.is_none();
        let (mut pool, own) = self.settings(&[name.to_string()], above, is_leaf)?;
        pool.parent = (!is_leaf).then_some(true);
        if name.is_root() {
            // The root always has everything, and Hadoop's default for each queue binds it too.
            self.keys.read.insert("root.capacity".into());
            pool.max_running = pool.max_running.or(self.plan.defaults.max_running);
        }
        *self.plan.declare(name)? = pool;

        let mut capacities = Vec::new();
        for child in &children {
            self.queue(child, &own)?;
            let capacity = self.capacity(&format!("{child}.capacity"), Ok)?;
            capacities.push(capacity.unwrap_or_default());
        }
        let siblings = Siblings(&capacities);
        if !siblings.agree() {
            let remark =
                "a pool has one weight, so vcores are divided as memory is in these queues";
            self.notes.about(remark, name);
        }
        let give = siblings.giver();
        for (child, capacity) in children.iter().zip(&capacities) {
            give(*capacity, self.plan.declare(child)?);
        }
        if let Some(creation) = creation {
            let prefixes = template_prefixes(name, creation, "leaf-template");
            let (mut template, _) = self.settings(&prefixes, &own, true)?;
            let capacity = self.capacity(&self.keys.key(&prefixes, "capacity"), Ok)?;
            give(capacity.unwrap_or(Capacity::ONE_WEIGHT), &mut template);
            self.plan.templates.insert(name.clone(), template);
            self.mappings.creation.insert(name.clone(), creation);

            let prefixes = template_prefixes(name, creation, "parent-template");
            let [submit, administer] = ["acl_submit_applications", "acl_administer_queue"]
                .map(|key| self.list(&self.keys.key(&prefixes, key)));
            let lists = Pool {
                submit,
                administer,
                ..Pool::default()
            };
            self.mappings.parent_lists.insert(name.clone(), lists);
        }
        Ok(())
    }

    fn users(&mut self) -> Result<()> {
        self.plan.any_user.max_running = self.keys.get("user.max-parallel-apps", count)?.flatten();
        for key in self
            .keys
            .site
            .keys()
            .filter_map(|key| key.strip_prefix(PREFIX))
        {
            let user = key.strip_prefix("user.");
            if let Some(user) = user.and_then(|it| it.strip_suffix(".max-parallel-apps")) {
                let most = self
                    .keys
                    .get(key, count)?
                    .map(|most| most.unwrap_or(u32::MAX));
                self.plan.users.entry(user.into()).or_default().max_running = most;
            }
        }
        Ok(())
    }

    fn placement(&mut self, path: &Path) -> Result<()> {
        let is_json = self.keys.get("mapping-rule-format", |text| match text {
            "json" | "legacy" => Ok(text == "json"),
            _ => bail!("write json or legacy"),
        })?;
        let in_file = |name: &str| {
            let bytes = read_bytes(&path.with_file_name("").join(name), LARGEST)?;
            from_mappings::json(&text_of(&bytes[..], LARGEST)?)
        };
        let (key, parse): (_, &dyn Fn(&str) -> _) = match is_json {
            None | Some(false) => ("queue-mappings", &from_mappings::legacy),
            _ if self.keys.text("mapping-rule-json").is_some() => {
                ("mapping-rule-json", &from_mappings::json)
            }
            _ => ("mapping-rule-json-file", &in_file),
        };
        self.mappings.overriding = self.keys.is_on("queue-mappings-override.enable")? == Some(true);
        self.keys.get(key, |text| {
            from_mappings::add(
                parse(text)?,
                &mut self.mappings,
                &self.plan,
                &mut self.notes,
            )
        })?;
        Ok(())
    }
}

/// Where the settings of one kind of queue that is made in `parent` may be, with the one that wins first.
fn template_prefixes(parent: &PoolName, creation: Creation, kind: &str) -> Vec<String> {
    let Creation::Flexible { depth } = creation else {
        return vec![format!("{parent}.leaf-queue-template")];
    };
    // A star stands for any one name, from the end of the path.
    let paths = parent.lineage().enumerate().take(depth.saturating_add(1));
    let paths =
        Vec::from_iter(paths.map(|(stars, above)| format!("{above}{}", ".*".repeat(stars))));
    let each = |kind| {
        paths
            .iter()
            .map(move |path| format!("{path}.{FLEXIBLE}.{kind}"))
    };
    each(kind).chain(each("template")).collect()
}
