//! Where labels come from besides `node.labels`, and what a dedicated role means to each scheduler.

use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize};

use super::health::span;
use super::{Config, Script};
use crate::hadoop::conf::SiteConfig;
use crate::labels::kubernetes::{self, Taint};
use crate::labels::{self, MAX_LABELS, Provided, Role};
use crate::units::Span;

const PARTITION_PROVIDER: &str = "yarn.nodemanager.node-labels.provider";
const ATTRIBUTE_PROVIDER: &str = "yarn.nodemanager.node-attributes.provider";
const OWN_SCRIPT_TIME_LIMIT: Span = Span::secs(60);

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "kebab-case")]
pub struct Kubernetes {
    pub kubeconfig: Option<PathBuf>,
    pub node_name: Option<String>,
    /// These two replace those of the dedicated role. Empty means none.
    pub role_label: Option<String>,
    pub role_taint: Option<String>,
}

/// Who decides on a YARN node's partition.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Partitioning {
    /// There are no partitions, or no YARN.
    #[default]
    Nobody,
    ResourceManager,
    Node,
}

/// What Hadoop's files say about labels.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct SiteLabels {
    pub partitioning: Partitioning,
    pub configured: Provided,
    scripts: Vec<Script>,
    /// A scheduler that ignores partitions.
    other_scheduler: Option<String>,
}

pub(super) fn from_site(config: &mut Config, site: &SiteConfig) -> Result<()> {
    let set = |key: &str| site.get(key).filter(|setting| !setting.value.is_empty());
    let mut unset_here = |own: &str, key| {
        let setting = set(key).filter(|_| !config.sources.contains_key(own))?;
        config.sources.insert(own.into(), setting.source);
        Some(setting.value)
    };
    let node = &mut config.settings.node;
    if let Some(file) = unset_here("node.labels-file", "node.labels.file") {
        let default = site.get_or("fs.defaultFS", "file:///").value;
        let origin = default.trim_suffix('/');
        node.labels_file = Some(if file.starts_with('/') {
            format!("{origin}{file}")
        } else {
            file
        });
    }
    if unset_here("node.labels-interval", "node.labels.monitor.interval").is_some() {
        node.labels_interval = span(site, "node.labels.monitor.interval", node.labels_interval)?;
    }

    let found = &mut config.site_labels;
    if site.flag_or("yarn.node-labels.enabled", false)? {
        found.partitioning = match &*site.get_or("yarn.node-labels.configuration-type", "").value {
            "distributed" => Partitioning::Node,
            _ => Partitioning::ResourceManager,
        };
    }
    let scheduler = set("yarn.resourcemanager.scheduler.class").map(|setting| setting.value);
    found.other_scheduler = scheduler.filter(|class| !class.ends_with("CapacityScheduler"));
    for provider in [PARTITION_PROVIDER, ATTRIBUTE_PROVIDER] {
        let Some(kind) = set(provider) else { continue };
        let own = |name: &str| format!("{provider}.{name}");
        match &*kind.value.to_lowercase() {
            "config" if provider == PARTITION_PROVIDER => {
                let name = site.get_or(&own("configured-node-partition"), "");
                found
                    .configured
                    .set_partition(&name.value)
                    .context(name.source)?;
            }
            "config" => {
                let list = site.get_or(&own("configured-node-attributes"), "");
                for fields in list
                    .value
                    .split(':')
                    .filter(|fields| !fields.trim().is_empty())
                {
                    found
                        .configured
                        .add_attribute(fields)
                        .with_context(|| list.source.clone())?;
                }
            }
            "script" => found.scripts.push(Script {
                program: set(&own("script.path"))
                    .with_context(|| format!("{}: set {} too", kind.source, own("script.path")))?
                    .value
                    .into(),
                arguments: site.list_or(&own("script.opts"), ""),
                interval: span(site, &own("fetch-interval-ms"), Span::secs(600))?,
                timeout: span(site, &own("fetch-timeout-ms"), Span::secs(1200))?,
            }),
            _ => bail!(
                "{}: {provider} is {:?}, and nodeward runs no Java; write config or script",
                kind.source,
                kind.value
            ),
        }
    }
    Ok(())
}

impl Config {
    pub fn role(&self) -> Option<Role<'_>> {
        Some(Role(&self.node.dedicated)).filter(|role| role.0 != "none")
    }

    pub fn label_scripts(&self) -> Vec<Script> {
        let own = self.node.labels_script.clone().map(|program| Script {
            program,
            arguments: Vec::new(),
            interval: self.node.labels_interval,
            timeout: OWN_SCRIPT_TIME_LIMIT,
        });
        self.site_labels
            .scripts
            .iter()
            .cloned()
            .chain(own)
            .collect()
    }

    /// The label and the taint that mark the dedicated role on Kubernetes.
    pub fn role_marks(&self) -> Result<(Option<String>, Option<Taint>)> {
        let Some(role) = self.role() else {
            return Ok((None, None));
        };
        let Kubernetes {
            role_label,
            role_taint,
            ..
        } = &self.kubernetes;
        let place = |key| format!("{}: {key}", self.source(key));
        let label = role_label
            .clone()
            .or(role.kubernetes_label())
            .filter(|label| !label.is_empty());
        label
            .as_deref()
            .map(kubernetes::exact)
            .transpose()
            .with_context(|| place("kubernetes.role-label"))?;
        let usual = || label.clone().or(role.kubernetes_label());
        let taint = role_taint
            .clone()
            .or(role.own_taint().map(String::from))
            .or_else(usual);
        let taint = taint
            .filter(|taint| !taint.is_empty())
            .map(|taint| taint.parse());
        Ok((
            label,
            taint
                .transpose()
                .with_context(|| place("kubernetes.role-taint"))?,
        ))
    }

    pub fn require_role(&self, name: &str) -> Result<()> {
        let roles: Vec<&str> = Role::built_in()
            .chain(self.node.custom_roles.iter().map(String::as_str))
            .collect();
        ensure!(
            roles.contains(&name),
            "{name:?} is not a role: write one of {}, or add it to node.custom-roles",
            roles.join(", ")
        );
        Ok(())
    }

    /// Gives the labels their one spelling, and refuses what a scheduler could not honour.
    pub(super) fn settle_labels(&mut self) -> Result<()> {
        let place = |key| format!("{}: {key}", self.source(key));
        ensure!(
            self.node.labels.len() <= MAX_LABELS,
            "{} may hold at most {MAX_LABELS} labels",
            place("node.labels")
        );
        let tidied: Result<Vec<_>> = self
            .node
            .labels
            .iter()
            .map(|label| labels::tidy(label))
            .collect();
        let tidied = tidied.with_context(|| place("node.labels"))?;
        if let Some(file) = &self.node.labels_file {
            ensure!(
                file.starts_with('/') || file.contains(":/"),
                "{} is {file:?}; write an absolute path or a URL",
                place("node.labels-file")
            );
        }
        for name in &self.node.custom_roles {
            ensure!(
                kubernetes::exact(&format!("{name}=")).is_ok() && !name.contains(['.', '/']),
                "{} holds {name:?}; write letters and digits, with - or _ between them",
                place("node.custom-roles")
            );
        }
        if let Some(name) = &self.kubernetes.node_name {
            kubernetes::node_name(name).with_context(|| place("kubernetes.node-name"))?;
        }
        if let Some(role) = self.role() {
            self.require_role(role.0)
                .and_then(|()| self.require_partitions())
                .with_context(|| place("node.dedicated"))?;
        }
        self.role_marks()?;
        self.settings.node.labels = tidied;
        Ok(())
    }

    fn require_partitions(&self) -> Result<()> {
        if let Some(class) = &self.site_labels.other_scheduler {
            bail!(
                "{class} ignores partitions, so YARN would put any work here; set yarn.resourcemanager.scheduler.class to the CapacityScheduler"
            );
        }
        ensure!(
            self.yarn.conf_dir.is_none() || self.site_labels.partitioning == Partitioning::Node,
            "YARN would put any work here, since nodes cannot name their partition; in yarn-site.xml, here and on the \
             ResourceManager, set yarn.node-labels.enabled to true and yarn.node-labels.configuration-type to distributed"
        );
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn load(toml: &str, site: &[(&str, &str)]) -> Result<Config> {
        let mut config = super::super::keys::parse(toml, "n.toml".as_ref())?;
        from_site(&mut config, &SiteConfig::of(site))?;
        config.settle_labels()?;
        Ok(config)
    }

    #[test]
    fn hadoops_keys_name_the_file_and_the_providers() {
        let site = [
            ("fs.defaultFS", "hdfs://nn:8020/"),
            ("node.labels.file", "/etc/node.labels"),
            ("node.labels.monitor.interval", "500"),
            (ATTRIBUTE_PROVIDER, "config"),
            (
                "yarn.nodemanager.node-attributes.provider.configured-node-attributes",
                "a,STRING,1:b,STRING,2",
            ),
            (PARTITION_PROVIDER, "script"),
            (
                "yarn.nodemanager.node-labels.provider.script.path",
                "/labels",
            ),
        ];
        let config = load("", &site).unwrap();
        assert_eq!(
            config.node.labels_file.as_deref(),
            Some("hdfs://nn:8020/etc/node.labels")
        );
        assert_eq!(config.node.labels_interval.0.as_millis(), 500);
        assert_eq!(config.site_labels.configured.attributes, ["a=1", "b=2"]);
        assert_eq!(config.label_scripts()[0].program, PathBuf::from("/labels"));
        let file = |toml, site| load(toml, site).unwrap().settings.node.labels_file.unwrap();
        assert_eq!(file("node.labels-file = '/own'", &site), "/own");
        assert_eq!(file("", &site[1..]), "file:///etc/node.labels");
    }

    #[test]
    fn the_config_overrides_a_roles_marks() {
        let marks = |role: &str, keys: &str| {
            let toml = format!(
                "[node]\ncustom-roles = ['etl']\ndedicated = '{role}'\n[kubernetes]\n{keys}"
            );
            let (label, taint) = load(&toml, &[]).unwrap().role_marks().unwrap();
            let taint =
                taint.map(|taint| format!("{}={}:{}", taint.key, taint.value, taint.effect));
            format!(
                "{} {}",
                label.unwrap_or_default(),
                taint.unwrap_or_default()
            )
        };
        assert_eq!(
            marks("etl", ""),
            "nodeward/dedicated=etl nodeward/dedicated=etl:NoSchedule"
        );
        assert_eq!(marks("cde", "role-label = 'a=b'"), "a=b a=b:NoSchedule");
        assert_eq!(
            marks("gpu", "role-label = 'a=b'"),
            "a=b nvidia.com/gpu=true:NoSchedule"
        );
        assert_eq!(
            marks("etl", "role-label = ''\nrole-taint = 'k:NoExecute'"),
            " k=:NoExecute"
        );
        assert_eq!(marks("none", "role-label = 'a=b'"), " ");
    }

    #[test]
    fn a_role_that_would_not_hold_is_refused_with_the_fix() {
        let on_yarn = "node.dedicated = 'cde'\nyarn.conf-dir = '/c'";
        let enabled = ("yarn.node-labels.enabled", "true");
        let distributed = [
            enabled,
            ("yarn.node-labels.configuration-type", "distributed"),
        ];
        load(on_yarn, &distributed).unwrap();
        for (toml, site, words) in [
            ("node.dedicated = 'gpus'", &[][..], "node.custom-roles"),
            (
                "node.dedicated = 'cde'\nkubernetes.role-taint = 'a=b:Never'",
                &[],
                "NoSchedule",
            ),
            (on_yarn, &[enabled], "configuration-type to distributed"),
            (
                on_yarn,
                &[("yarn.resourcemanager.scheduler.class", "a.FairScheduler")],
                "CapacityScheduler",
            ),
        ] {
            let error = format!("{:#}", load(toml, site).unwrap_err());
            assert!(
                error.starts_with("n.toml:") && error.contains(words),
                "{error}"
            );
        }
    }
}
