//! The node's labels from every source, the administrator's changes to them, and whom they let in.

use std::io::ErrorKind;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use rustix::fs::OFlags;
use serde::{Deserialize, Serialize};

use super::RefusalKind::Invalid;
use super::gather::command_line;
use super::{Job, Node, NodeReport, Store};
use crate::config::{Config, Partitioning};
use crate::folder::Folder;
use crate::labels::{self, Expression, MAX_LABELS, Source, Sourced};
use crate::pools::Plan;
use crate::units::Size;

/// The administrator's set has a file of its own in the agent's folder, which `check` can read with no agent.
const ADMINISTERED: &str = "labels.json";
/// The journal's copy of it, for when that file cannot be read.
pub(super) const ADMINISTERED_COPY: &str = "node/administered-labels";

#[derive(Default, Serialize, Deserialize)]
#[cfg_attr(test, derive(utoipa::ToSchema))]
#[serde(default, deny_unknown_fields)]
pub struct LabelChange {
    /// Goes back to the config's list, before the other two apply.
    pub reset: bool,
    pub add: Vec<String>,
    pub remove: Vec<String>,
}

#[derive(Serialize, Deserialize)]
#[cfg_attr(test, derive(utoipa::ToSchema))]
pub struct LabelsView {
    pub labels: Vec<Sourced>,
    pub dedicated: Option<String>,
    /// Whether the administrator's set stands in for the config's list.
    pub administered: bool,
    /// The names that the labels file is matched against.
    pub names: Vec<String>,
    pub notes: Vec<String>,
    pub problems: Vec<String>,
}

/// The set that an administrator has stored in the agent's `folder`, if any.
pub fn administered(folder: &Folder) -> Result<Option<Vec<String>>> {
    let read = || match folder.file(ADMINISTERED, OFlags::RDONLY | OFlags::NONBLOCK) {
        Err(error) if error.kind() == ErrorKind::NotFound => anyhow::Ok(None),
        file => Ok(Some(serde_json::from_str(&crate::input::text_of(
            file?,
            Size::mib(1),
        )?)?)),
    };
    read().with_context(|| folder.cannot("read", ADMINISTERED))
}

fn store_administered(folder: &Folder, set: Option<&[String]>) -> Result<()> {
    match set {
        Some(set) => folder.replace(ADMINISTERED, &serde_json::to_vec(set)?, true),
        None => folder.remove_durably(ADMINISTERED),
    }
}

pub(super) fn copy_administered(store: &Store, set: Option<&[String]>) {
    // No copy is better than an outdated one.
    if set.is_none_or(|set| store.put(ADMINISTERED_COPY, &set).is_err()) {
        store.remove(ADMINISTERED_COPY);
    }
}

/// What overrides the labels that `config` gives.
pub fn label_notes(config: &Config, administered: Option<&[String]>) -> Vec<String> {
    let stored = administered.map(|set| {
        format!(
            "an administrator has set the labels to {set:?}, so node.labels in the config ({:?}) is ignored until `nodeward labels reset`",
            config.node.labels
        )
    });
    let central = (config.site_labels.partitioning == Partitioning::ResourceManager).then(|| {
        "the ResourceManager's node labels are centralised, so its set decides this node's partition \
         (`yarn rmadmin -replaceLabelsOnNode`); these labels reach it as attributes only".into()
    });
    stored.into_iter().chain(central).collect()
}

impl Job {
    /// The job's expression and its pool's, put together.
    pub(super) fn label_in(&self, plan: &Plan) -> Option<Expression> {
        plan.label_for(self.pool.as_ref()?, self.label.clone())
    }
}

impl NodeReport {
    /// Where two labels meet in one scheduler's spelling, the earlier wins.
    pub fn sourced_labels(&self) -> Vec<Sourced> {
        let (config, gathered) = (&self.config, &self.gathered);
        let mut all = Vec::new();
        let mut add = |source, origin: Option<&str>, labels: &mut dyn Iterator<Item = &String>| {
            all.extend(labels.map(|label| Sourced {
                label: label.clone(),
                source,
                origin: origin.map(String::from),
            }));
        };
        let role = config.role().map(|role| role.label());
        add(
            Source::Role,
            Some(config.source("node.dedicated")),
            &mut role.iter(),
        );
        match &self.administered {
            Some(set) => add(Source::Administrator, None, &mut set.iter()),
            None => add(
                Source::Config,
                Some(config.source("node.labels")),
                &mut config.node.labels.iter(),
            ),
        }
        add(
            Source::Config,
            Some("yarn-site.xml"),
            &mut config.site_labels.configured.labels(),
        );
        for (script, provided) in &gathered.scripts {
            add(Source::Script, Some(script), &mut provided.labels());
        }
        for line in &gathered.file.lines {
            let origin = format!(
                "{}:{}, {} {}",
                gathered.file.location,
                line.number,
                line.reading.name(),
                line.identifier
            );
            add(Source::File, Some(&origin), &mut line.labels.iter());
        }
        add(Source::Hardware, None, &mut self.hardware_labels.iter());
        all
    }

    pub fn labels(&self) -> Vec<String> {
        labels::distinct(self.sourced_labels().iter().map(|sourced| &sourced.label))
    }

    /// A source of labels that has never been read, so that the node may have more than it knows.
    pub(super) fn unread_labels(&self) -> Option<&'static str> {
        let (config, gathered) = (&self.config, &self.gathered);
        let is_unread = |script| !gathered.scripts.contains_key(&command_line(script));
        if self.administered_lost {
            Some("the administrator's set")
        } else if config.node.labels_file.is_some() && gathered.file.location.is_empty() {
            Some("the labels file")
        } else {
            (config.label_scripts().iter().any(is_unread)).then_some("a label script")
        }
    }

    /// The YARN partition that this node asks for.
    pub fn partition(&self) -> Option<&str> {
        let providers = self
            .gathered
            .scripts
            .values()
            .chain([&self.config.site_labels.configured]);
        let provided = providers
            .into_iter()
            .find_map(|provided| provided.partition.as_deref());
        self.config.role().map(|role| role.0).or(provided)
    }

    /// Why a local job may not start on the node as it is now, if so.
    pub(super) fn unwelcome(&self, job: &Job, plan: &Plan) -> Option<String> {
        self.unwelcome_given(job, plan, || self.labels())
    }

    /// The same, where `labels` gives the node's.
    pub(super) fn unwelcome_given<L: AsRef<[String]>>(
        &self,
        job: &Job,
        plan: &Plan,
        labels: impl FnOnce() -> L,
    ) -> Option<String> {
        if let Some(role) = self.config.role().map(|role| role.0) {
            let (has_claim, flag) = match role {
                "gpu" => (job.limits.gpus > 0, "--gpus or "),
                "nvme" => (job.limits.scratch.is_some(), "--scratch or "),
                _ => (false, ""),
            };
            if !has_claim && !job.tolerate.iter().any(|tolerated| tolerated == role) {
                return Some(format!(
                    "this node is dedicated to {role}: a job needs {flag}--tolerate {role}"
                ));
            }
        }
        let expression = job.label_in(plan)?;
        if self.hardware_labels.is_empty() {
            return Some("the node's labels are not known yet".into());
        }
        if expression.has_negation()
            && let Some(source) = self.unread_labels()
        {
            return Some(format!(
                "{source} has not been read, so this node may not match `{expression}`: see `nodeward labels`"
            ));
        }
        let mismatch = expression.mismatch(labels().as_ref())?;
        let whose = job
            .pool
            .as_ref()
            .filter(|_| job.label.as_ref() != Some(&expression));
        let whose = whose
            .map(|pool| format!(" (with the label of {pool})"))
            .unwrap_or_default();
        Some(format!(
            "this node does not match `{expression}`{whose}: {mismatch}"
        ))
    }

    /// Refuses a new local job that does not belong on this node.
    pub(super) fn welcome(&self, job: &mut Job, plan: &Plan) -> Result<()> {
        job.tolerate
            .iter()
            .try_for_each(|role| self.config.require_role(role))
            .map_err(|error| Invalid.because(error))?;
        if let Some(expression) = job.label.take() {
            job.label = self.vet_expression(expression, &self.labels())?;
        }
        self.unwelcome(job, plan)
            .map_or(Ok(()), |why| Err(Invalid.because(why)))
    }

    /// `expression`, unless it names a label that no node has. That is refused, or else the whole is dropped.
    fn vet_expression(&self, expression: Expression, own: &[String]) -> Result<Option<Expression>> {
        let vocabulary = &self.gathered.file.vocabulary;
        let is_known = |label: &str| match label.strip_prefix("dedicated=") {
            _ if vocabulary.contains(label) || own.iter().any(|it| it == label) => true,
            // Other nodes have other hardware and roles, and `!gpu` is no typing error.
            Some(role) => self.config.require_role(role).is_ok(),
            None => labels::is_of_hardware(label),
        };
        let candidates = own.iter().chain(vocabulary).map(String::as_str);
        match labels::require_known(&expression, is_known, candidates) {
            Ok(()) => Ok(Some(expression)),
            Err(error)
                if self.config.node.ignore_invalid_labels && self.unread_labels().is_none() =>
            {
                tracing::warn!("{error}; the job runs as if it had no label");
                Ok(None)
            }
            Err(error) => Err(Invalid.because(error)),
        }
    }

    /// The administrator's set after `change`. The first change starts from the config's list.
    fn changed(&self, change: &LabelChange) -> Result<Option<Vec<String>>> {
        let stored = self.administered.as_ref().filter(|_| !change.reset);
        if change.add.is_empty() && change.remove.is_empty() {
            return Ok(stored.cloned());
        }
        let too_many =
            || anyhow::anyhow!("a node may have at most {MAX_LABELS} labels from an administrator");
        ensure!(
            change.add.len() + change.remove.len() <= MAX_LABELS,
            too_many()
        );
        let mut set = stored.unwrap_or(&self.config.node.labels).clone();
        for label in &change.remove {
            let label = labels::tidy(label)?;
            ensure!(
                set.contains(&label),
                match self
                    .sourced_labels()
                    .iter()
                    .find(|sourced| sourced.label == label)
                {
                    Some(sourced) => format!(
                        "{label:?} comes from the {}, and can be removed only there",
                        sourced.source.name()
                    ),
                    None =>
                        format!("this node has no label {label:?}: `nodeward labels` lists them"),
                }
            );
            set.retain(|other| *other != label);
        }
        for label in &change.add {
            let label = labels::tidy(label)?;
            // A key has one value, so a new one takes the old one's place.
            if let Some(key) = label.find('=').map(|at| &label[..=at]) {
                set.retain(|other| !other.starts_with(key));
            }
            set.push(label);
        }
        let set = labels::distinct(&set);
        ensure!(set.len() <= MAX_LABELS, too_many());
        Ok(Some(set))
    }
}

impl Node {
    pub fn change_labels(self: &Arc<Self>, change: &LabelChange) -> Result<()> {
        let set = self
            .report()
            .changed(change)
            .map_err(|error| Invalid.because(error))?;
        store_administered(self.store.folder(), set.as_deref())
            .context("cannot store the labels")?;
        self.set_problem("labels: stored", None);
        copy_administered(&self.store, set.as_deref());
        self.change_report(|report| (report.administered, report.administered_lost) = (set, false));
        Ok(())
    }

    pub async fn labels_view(&self) -> LabelsView {
        let report = self.settled_report().await;
        let state = self.state();
        let problems = state
            .problems
            .iter()
            .filter(|(subject, _)| subject.starts_with("labels"));
        LabelsView {
            labels: report.sourced_labels(),
            dedicated: report.config.role().map(|role| role.0.into()),
            administered: report.administered.is_some(),
            names: report.gathered.names.clone(),
            notes: label_notes(&report.config, report.administered.as_deref()),
            problems: problems.map(|(_, problem)| problem.clone()).collect(),
        }
    }
}
