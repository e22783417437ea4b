//! Takes from Hadoop's files what `nodeward.toml` leaves unset.

use std::collections::btree_map::Entry;
use std::fmt::Display;
use std::io::ErrorKind;
use std::path::Path;
use std::str::FromStr;

use anyhow::{Context, Result, anyhow, ensure};

use super::Config;
use crate::hadoop::conf::{Setting, SiteConfig};
use crate::hadoop::keytab::Keytab;
use crate::hadoop::roots::Roots;
use crate::units::Size;

/// Hadoop's capacity when it is neither set nor detected.
const DEFAULT_VCORES: u32 = 8;
const DEFAULT_MEMORY: Size = Size::mib(8192);

/// Reads Hadoop's values and records each one that is used as the source of one of our keys.
struct Filler<'a, F> {
    sources: &'a mut std::collections::BTreeMap<String, String>,
    lookup: F,
}

impl<F: Fn(&str) -> Option<Setting>> Filler<'_, F> {
    fn read<T: FromStr<Err: Display>>(&self, theirs: &str) -> Result<Option<(T, String)>> {
        let Some(Setting { value, source }) = (self.lookup)(theirs) else {
            return Ok(None);
        };
        match value.parse().or_else(|_| value.to_lowercase().parse()) {
            Ok(parsed) => Ok(Some((parsed, source))),
            Err(error) => Err(anyhow!("{source}: {theirs} is {value:?}: {error}")),
        }
    }

    /// Sets `target` unless nodeward's own file did, or `convert` finds that the value means "unset".
    fn fill<T: FromStr<Err: Display>, U>(
        &mut self,
        (ours, theirs): (&str, &str),
        target: &mut U,
        convert: impl FnOnce(T) -> Option<U>,
    ) -> Result<()> {
        if !self.sources.contains_key(ours)
            && let Some((value, source)) = self.read(theirs)?
            && let Some(value) = convert(value)
        {
            *target = value;
            self.sources.insert(ours.into(), source);
        }
        Ok(())
    }
}

pub fn fill(config: &mut Config, conf_dir: &Path) -> Result<()> {
    let site = SiteConfig::load(conf_dir)?;
    config.files.extend_from_slice(site.files());
    config.yarn_roots = Roots::of(&site)?;
    let keytabs = Keytab::ALL.map(|which| Some((which, which.path(&site)?)));
    config.yarn_keytabs = keytabs.into_iter().flatten().collect();
    let kerberos = site.kerberos()?;
    config.yarn_kerberos = kerberos.is_some();
    // The keys under `nonsecure-mode` do not apply.
    if let Some(source) = kerberos
        && let Entry::Vacant(unset) = config.sources.entry("yarn.limit-users".into())
    {
        unset.insert(source);
        config.settings.yarn.limit_users = false;
    }
    from_site(config, |key| site.get(&format!("yarn.nodemanager.{key}")))?;
    super::labels::from_site(config, &site)?;
    config.site_checks = super::health::from_site(&site)?;

    let path = conf_dir.join("container-executor.cfg");
    match crate::input::read_rules(&path, Size::mib(1)) {
        Ok(text) => {
            from_executor_cfg(config, &text, &path)?;
            config.files.push(path);
            Ok(())
        }
        Err(_) if crate::input::is_left_out(&path) => Ok(()),
        // The file is usually root's alone, and only root launches containers as other users.
        Err(error)
            if error.kind() == ErrorKind::PermissionDenied && !nix::unistd::geteuid().is_root() =>
        {
            Ok(())
        }
        Err(error) => Err(error).with_context(|| format!("cannot read {}", path.display())),
    }
}

fn from_site(config: &mut Config, lookup: impl Fn(&str) -> Option<Setting>) -> Result<()> {
    let (resources, yarn) = (&mut config.settings.resources, &mut config.settings.yarn);
    let mut site = Filler {
        sources: &mut config.sources,
        lookup,
    };
    // Hadoop writes "unset" as -1.
    let megabytes = |count: i64| u64::try_from(count).ok().map(|mb| Some(Size::mib(mb)));
    site.fill(
        (
            "resources.percentage-physical-cpu-limit",
            "resource.percentage-physical-cpu-limit",
        ),
        &mut resources.percentage_physical_cpu_limit,
        Some,
    )?;
    site.fill(
        (
            "resources.count-logical-processors-as-cores",
            "resource.count-logical-processors-as-cores",
        ),
        &mut resources.count_logical_processors_as_cores,
        Some,
    )?;
    site.fill(
        (
            "resources.pcores-vcores-multiplier",
            "resource.pcores-vcores-multiplier",
        ),
        &mut resources.pcores_vcores_multiplier,
        Some,
    )?;
    site.fill(
        (
            "resources.strict-resource-usage",
            "linux-container-executor.cgroups.strict-resource-usage",
        ),
        &mut resources.strict_resource_usage,
        Some,
    )?;
    site.fill(
        ("resources.vcores", "resource.cpu-vcores"),
        &mut resources.vcores,
        |count: i32| u32::try_from(count).ok().map(Some),
    )?;
    site.fill(
        ("resources.memory", "resource.memory-mb"),
        &mut resources.memory,
        megabytes,
    )?;
    site.fill(
        (
            "resources.system-reserved-memory",
            "resource.system-reserved-memory-mb",
        ),
        &mut resources.system_reserved_memory,
        megabytes,
    )?;
    site.fill(
        (
            "yarn.local-user",
            "linux-container-executor.nonsecure-mode.local-user",
        ),
        &mut yarn.local_user,
        Some,
    )?;
    site.fill(
        (
            "yarn.limit-users",
            "linux-container-executor.nonsecure-mode.limit-users",
        ),
        &mut yarn.limit_users,
        Some,
    )?;

    let detect = site.read("resource.detect-hardware-capabilities")?;
    if !detect.is_some_and(|(detect, _)| detect) {
        resources.vcores.get_or_insert(DEFAULT_VCORES);
        resources.memory.get_or_insert(DEFAULT_MEMORY);
        for key in ["resources.vcores", "resources.memory"] {
            let source = config.sources.entry(key.into());
            source.or_insert_with(|| "Hadoop's default".into());
        }
    }
    Ok(())
}

/// The user rules of `container-executor.cfg`: `key=value` lines before any `[section]`.
fn from_executor_cfg(config: &mut Config, text: &str, path: &Path) -> Result<()> {
    let lines = || {
        let lines = text.lines().flat_map(|line| line.split('\r'));
        (1..).zip(lines.map(|line| line.split('#').next().unwrap_or("").trim()))
    };
    let is_section = |line: &str| line.starts_with('[') && line.ends_with(']');
    for (number, line) in lines() {
        // The line is not quoted: the file is usually root's alone.
        ensure!(
            line.is_empty() || is_section(line) || (line.contains('=') && !line.starts_with('[')),
            "{}:{number}: write key=value, [section] or a # comment",
            path.display()
        );
    }
    let lookup = |wanted: &str| {
        lines()
            .take_while(|(_, line)| !is_section(line))
            .find_map(|(number, line)| {
                let (key, value) = line.split_once('=')?;
                let value = value.replace(['"', '\''], "");
                (key.trim().eq_ignore_ascii_case(wanted) && !value.trim().is_empty()).then(|| {
                    Setting {
                        value: value.trim().into(),
                        source: format!("{}:{number}", path.display()),
                    }
                })
            })
    };
    let names = |list: String| {
        let names = list
            .split(',')
            .map(str::trim)
            .filter(|name| !name.is_empty());
        Some(names.map(String::from).collect())
    };
    let users = &mut config.settings.users;
    let mut cfg = Filler {
        sources: &mut config.sources,
        lookup,
    };
    cfg.fill(("users.min-uid", "min.user.id"), &mut users.min_uid, Some)?;
    cfg.fill(("users.banned", "banned.users"), &mut users.banned, names)?;
    cfg.fill(
        ("users.allowed-system", "allowed.system.users"),
        &mut users.allowed_system,
        names,
    )
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::units::Percentage;

    fn with_site(own: &str, site: &[(&str, &str)]) -> Result<Config> {
        let mut config = super::super::keys::parse(own, Path::new("n.toml"))?;
        from_site(&mut config, |key| {
            let (_, value) = site.iter().find(|(name, _)| *name == key)?;
            Some(Setting {
                value: value.to_string(),
                source: "yarn-site.xml:7".into(),
            })
        })?;
        Ok(config)
    }

    const PERCENTAGE: &str = "resource.percentage-physical-cpu-limit";

    #[test]
    fn our_file_beats_hadoops() {
        let site = [(PERCENTAGE, "25"), ("resource.cpu-vcores", "4")];
        let config = with_site("resources.vcores = 16", &site).unwrap();
        assert_eq!(
            config.resources.percentage_physical_cpu_limit,
            Percentage(25.0)
        );
        assert_eq!(config.resources.vcores, Some(16));
        assert_eq!(config.source("resources.vcores"), "n.toml:1");
        assert_eq!(
            config.source("resources.percentage-physical-cpu-limit"),
            "yarn-site.xml:7"
        );
    }

    #[test]
    fn unset_capacity_is_hadoops_default_unless_detection_is_on() {
        let config = with_site("", &[("resource.memory-mb", "-1")]).unwrap();
        assert_eq!(config.resources.vcores, Some(8));
        assert_eq!(config.resources.memory, Some(Size::mib(8192)));
        let config = with_site("", &[("resource.detect-hardware-capabilities", "TRUE")]).unwrap();
        assert_eq!(
            (config.resources.vcores, config.resources.memory),
            (None, None)
        );
    }

    #[test]
    fn a_bad_percentage_names_its_place() {
        let error = with_site("", &[(PERCENTAGE, "0")]).unwrap_err().to_string();
        assert!(error.starts_with("yarn-site.xml:7") && error.contains("from 1 to 100"));
    }

    #[test]
    fn the_executors_rules_replace_the_defaults() {
        let text = "banned.users=#a comment, as in Hadoop's sample\r\n min.user.id = 500 # why\r\n\
                    allowed.system.users=nobody, impala\r\n[docker]\r\n  banned.users=x\r\n";
        let mut config = Config::default();
        from_executor_cfg(&mut config, text, Path::new("c.cfg")).unwrap();
        assert_eq!(config.users.min_uid, 500);
        assert_eq!(config.users.allowed_system, ["nobody", "impala"]);
        assert_eq!(config.users.banned, ["yarn", "mapred", "hdfs", "bin"]);
        assert_eq!(config.source("users.min-uid"), "c.cfg:2");

        let mut config = Config::default();
        let typed = "# old line ends\rBanned.Users=\"hdfs, alice\"\r";
        from_executor_cfg(&mut config, typed, Path::new("c.cfg")).unwrap();
        assert_eq!(config.users.banned, ["hdfs", "alice"]);
    }
}
