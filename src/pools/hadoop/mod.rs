//! Hadoop's scheduler files, read and written.

mod capacity;
mod from_capacity;
mod from_fair;
mod from_mappings;
#[cfg(test)]
mod tests;
mod to_capacity;
mod to_fair;
mod to_fair_rules;
mod to_mappings;

use std::collections::{BTreeMap, HashSet};
use std::path::Path;

use anyhow::{Result, bail};
use serde::Serialize;

use super::{Acl, Plan, Pool, PoolName};
use crate::hadoop::acl;
use crate::hadoop::conf::{SiteConfig, parse_xml};
use crate::input::Source;

/// Hadoop's names for vcores, memory and GPUs, and how many of an `Amount`'s units make one of its.
const RESOURCES: [(&str, u64); 3] = [
    ("vcores", 1000),
    ("memory-mb", 1 << 20),
    ("yarn.io/gpu", 1000),
];

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Format {
    /// fair-scheduler.xml
    #[value(alias = "fair-scheduler")]
    Fair,
    /// capacity-scheduler.xml
    #[value(alias = "capacity-scheduler")]
    Capacity,
}

#[derive(Debug, Serialize)]
pub struct Export {
    pub xml: String,
    /// What the format cannot carry, and what the ResourceManager needs besides.
    pub notes: Vec<String>,
}

pub(super) fn import(text: &str, path: &Path) -> Result<Plan> {
    let (source, document) = (Source::new(path, text), parse_xml(text, path)?);
    let top = document.root_element();
    match top.tag_name().name() {
        "allocations" => from_fair::read(top, &source),
        "configuration" => from_capacity::read(&SiteConfig::of_document(&document, &source)?, path),
        other => bail!(
            "{}: the top element is <{other:.40}>; a fair-scheduler.xml has <allocations>, and a capacity-scheduler.xml <configuration>",
            source.at(top.range().start)
        ),
    }
}

impl Plan {
    pub fn export(&self, format: Format) -> Export {
        let mut notes = Notes::default();
        let body = match format {
            Format::Fair => to_fair::write(self, &mut notes),
            Format::Capacity => to_capacity::write(self, &mut notes),
        };
        if self.may_preempt() {
            notes.say(match format {
                Format::Fair => "preemption also needs yarn.scheduler.fair.preemption = true in yarn-site.xml",
                Format::Capacity => "preemption also needs yarn.resourcemanager.scheduler.monitor.enable = true in yarn-site.xml",
            });
        }
        let mut users = self.users.values().chain([&self.any_user]);
        if users.any(|user| user.max_gpus.is_some()) {
            notes.say("left out: max-gpus for users");
        }
        Export {
            xml: format!(
                "<?xml version=\"1.0\" encoding=\"UTF-8\"?>\n<!-- Written by nodeward from its pools file. -->\n{body}"
            ),
            notes: notes.into_lines(),
        }
    }
}

/// Remarks, each made once, with all of the places that it is about.
#[derive(Default)]
struct Notes(BTreeMap<String, Vec<String>>);

impl Notes {
    fn say(&mut self, remark: &str) {
        self.0.entry(remark.into()).or_default();
    }

    fn about(&mut self, remark: &str, place: impl ToString) {
        let places = self.0.entry(remark.into()).or_default();
        places.push(place.to_string());
    }

    fn unknown_resources(&mut self, names: Vec<String>) {
        for name in names {
            let remark = "amounts of these resources have no effect here, and are not exported";
            self.about(remark, name);
        }
    }

    /// Notes each of `keys` that `pool` sets.
    fn leave_out(&mut self, keys: &[&str], pool: &Pool, place: impl ToString) {
        let settings = serde_json::to_value(pool).unwrap_or_default();
        for key in keys.iter().filter(|key| settings.get(key).is_some()) {
            self.about(&format!("left out: {key}"), place.to_string());
        }
    }

    fn into_lines(self) -> Vec<String> {
        let line = |(remark, mut places): (String, Vec<String>)| {
            let mut seen = HashSet::new();
            places.retain(|place| seen.insert(place.clone()));
            match places.is_empty() {
                true => remark,
                false => format!("{remark} ({})", places.join(", ")),
            }
        };
        self.0.into_iter().map(line).collect()
    }
}

/// `text` as an element's content or an attribute's value.
fn escaped(text: &str) -> String {
    let mut safe = String::new();
    for c in text.chars() {
        match c {
            '&' => safe += "&amp;",
            '<' => safe += "&lt;",
            '>' => safe += "&gt;",
            '"' => safe += "&quot;",
            // XML has no way to write these.
            _ if c.is_control() || c == '\u{fffe}' || c == '\u{ffff}' => safe.push('\u{fffd}'),
            _ => safe.push(c),
        }
    }
    safe
}

impl Acl {
    /// From `user,user group,group`. A list of groups alone starts with the space.
    fn from_hadoop(text: &str, place: &str, notes: &mut Notes) -> Self {
        if acl::is_open(text) {
            return Self::everybody();
        }
        let [users, groups] = acl::halves(text);
        let users = users.filter(|name| *name != "*" && !name.starts_with('@'));
        let groups = groups.map(|name| format!("@{name}"));
        let list = Self(users.map(String::from).chain(groups).collect());
        if text.trim_start_matches('\r').starts_with("\n ") && !list.0.is_empty() {
            let remark =
                "as in Hadoop, a list that is indented on a line of its own names only groups";
            notes.about(remark, place);
        }
        list
    }

    fn to_hadoop(&self, notes: &mut Notes) -> String {
        if self.is_open() {
            return "*".into();
        }
        let (mut users, mut groups) = (Vec::new(), Vec::new());
        for entry in &self.0 {
            match entry.strip_prefix('@') {
                Some(group) if !group.contains([',', '{', '*']) => groups.push(group),
                None if !entry.contains([',', '{', ' ']) => users.push(entry.as_str()),
                _ => notes.about("left out: names that Hadoop's lists cannot hold", entry),
            }
        }
        format!("{} {}", users.join(","), groups.join(","))
    }
}

impl Plan {
    /// A pool's submit and administer lists as Hadoop writes them. The root's are always written,
    /// because there Hadoop's default lets everybody administer.
    fn hadoop_lists(&self, name: &PoolName, notes: &mut Notes) -> [Option<String>; 2] {
        let administer = self.pool(name).administer;
        let administer = administer.or(name.is_root().then(Acl::default));
        [self.submitters(name), administer].map(|acl| Some(acl?.to_hadoop(notes)))
    }

    fn has_children(&self) -> bool {
        self.pools.keys().any(|name| !name.is_root())
    }
}
