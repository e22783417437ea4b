//! What this host and its administrator add to every container's environment.

use std::collections::BTreeMap;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

use crate::executor::PLAIN_PATH;
use crate::hadoop::conf::{Setting, SiteConfig};

const WHITELIST: &str = "JAVA_HOME,HADOOP_COMMON_HOME,HADOOP_HDFS_HOME,HADOOP_CONF_DIR,\
    CLASSPATH_PREPEND_DISTCACHE,HADOOP_YARN_HOME,HADOOP_HOME,PATH,LANG,TZ";
pub const ADMIN_ENV: &str = "yarn.nodemanager.admin-env";

type Variables = BTreeMap<String, String>;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct HostEnvironment {
    /// The whitelisted variables, which fill the gaps that the application leaves.
    pub inherited: Variables,
    /// `admin-env`, which is added whatever the application says.
    pub imposed: Variables,
    /// The agent's values of the variables that `imposed` refers to.
    pub referenced: Variables,
    pub forced_path: String,
    pub home: String,
}

impl HostEnvironment {
    pub fn new(site: &SiteConfig, own: impl Fn(&str) -> Option<String>) -> HostEnvironment {
        let lookup = |name: &str| Some((name.to_owned(), own(name)?));
        let imposed = Variables::from_iter(admin_env(site).map(|(name, it)| (name, it.value)));
        let whitelist = site.list_or("yarn.nodemanager.env-whitelist", WHITELIST);
        HostEnvironment {
            inherited: whitelist.iter().filter_map(|name| lookup(name)).collect(),
            referenced: imposed
                .values()
                .flat_map(|value| references(value))
                .filter_map(lookup)
                .collect(),
            imposed,
            forced_path: site.get_or("yarn.nodemanager.force.path", "").value,
            home: site
                .get_or("yarn.nodemanager.user-home-dir", "/home/")
                .value,
        }
    }

    /// As in Hadoop, an imposed value goes after the application's own, with a colon between.
    pub fn impose(&self, variables: &mut Variables) {
        for (name, template) in &self.imposed {
            let mut pieces = template.split('$');
            let mut value = pieces.next().unwrap_or_default().to_owned();
            for piece in pieces {
                let (reference, rest) = split_name(piece);
                let known = variables.get(reference).or(self.referenced.get(reference));
                value += known.map_or(if reference.is_empty() { "$" } else { "" }, String::as_str);
                value += rest;
            }
            let own = variables.entry(name.clone());
            own.and_modify(|own| *own += &format!(":{value}"))
                .or_insert(value);
        }
        if !self.forced_path.is_empty() {
            let own = variables.remove("PATH").filter(|own| !own.is_empty());
            let own = own.or_else(|| self.inherited.get("PATH").cloned());
            let path = format!("{}:{}", self.forced_path, own.as_deref().unwrap_or("$PATH"));
            variables.insert("PATH".into(), path);
        }
    }
}

/// What `admin-env` lists, and then what each `admin-env.NAME` sets, which wins.
pub fn admin_env(site: &SiteConfig) -> impl Iterator<Item = (String, Setting)> {
    let Setting { value, source } = site.get_or(ADMIN_ENV, "MALLOC_ARENA_MAX=$MALLOC_ARENA_MAX");
    let listed = assignments(&value).into_iter().map(move |(name, value)| {
        let source = source.clone();
        (name, Setting { value, source })
    });
    listed.chain(site.keys().filter_map(|key| {
        let name = key.strip_prefix(ADMIN_ENV)?.strip_prefix('.')?;
        Some((name.to_owned(), site.get(key)?))
    }))
}

/// The variables that a NodeManager would have been started with. A service has no login
/// environment, so they come from Hadoop's scripts and nodeward's config.
#[derive(Default)]
pub struct Login(Variables);

impl Login {
    pub fn read(conf_dir: &Path, configured: &Variables) -> Result<Login> {
        let own = std::env::vars_os()
            .filter_map(|(name, value)| name.into_string().ok().zip(value.into_string().ok()));
        let mut all = Variables::from([
            ("PATH".into(), PLAIN_PATH.into()),
            ("HADOOP_CONF_DIR".into(), conf_dir.to_string_lossy().into()),
            ("MALLOC_ARENA_MAX".into(), "4".into()),
        ]);
        all.extend(own.chain(configured.clone()));
        let mut scripts = ["hadoop-env.sh", "yarn-env.sh"]
            .map(|name| conf_dir.join(name))
            .to_vec();
        scripts.retain(|script| script.exists());
        if !scripts.is_empty() {
            all = source(&scripts, &all)?;
            all.extend(configured.clone());
        }

        let java = std::env::split_paths(all.get("PATH").map_or("", String::as_str))
            .find_map(|dir| dir.join("java").canonicalize().ok());
        let installation = conf_dir
            .ancestors()
            .nth(2)
            .filter(|home| home.join("share/hadoop").is_dir());
        for (name, found) in [
            (
                "JAVA_HOME",
                java.as_ref().and_then(|it| it.ancestors().nth(2)),
            ),
            ("HADOOP_HOME", installation),
        ] {
            if let Some(found) = found {
                all.entry(name.into())
                    .or_insert(found.to_string_lossy().into());
            }
        }
        if let Some(home) = all.get("HADOOP_HOME").cloned() {
            for part in ["COMMON", "HDFS", "YARN", "MAPRED"] {
                all.entry(format!("HADOOP_{part}_HOME"))
                    .or_insert(home.clone());
            }
        }
        Ok(Login(all))
    }

    pub fn get(&self, name: &str) -> Option<String> {
        self.0.get(name).cloned()
    }

    pub fn lacks_java(&self) -> Option<String> {
        let fault = match self.0.get("JAVA_HOME") {
            Some(home) if Path::new(home).join("bin/java").exists() => return None,
            Some(home) => format!("JAVA_HOME is {home:?}, which has no bin/java"),
            None => "there is no Java".into(),
        };
        Some(format!(
            "{fault}: install it, and set JAVA_HOME in hadoop-env.sh, or as env.JAVA_HOME under [yarn]"
        ))
    }
}

/// The environment after bash has read `scripts`. Hadoop's accounts can often write those, so root
/// does not run them.
fn source(scripts: &[PathBuf], before: &Variables) -> Result<Variables> {
    let mut bash = Command::new("/usr/bin/timeout");
    let program = r#"set -a; for script; do [[ -r $script ]] || exit 1; . "$script" >&2; done; /usr/bin/env -0"#;
    bash.args(["-sKILL", "10", "/bin/bash", "-c", program, "bash"])
        .args(scripts);
    bash.env_clear()
        .envs(before)
        .current_dir("/")
        .stdin(Stdio::null())
        .stderr(Stdio::null());
    if nix::unistd::geteuid().is_root() {
        let agent = crate::executor::users::Identity::of_agent()?;
        bash.uid(agent.uid).gid(agent.gid);
    }
    let output = bash
        .output()
        .context("cannot run bash to read Hadoop's scripts")?;
    ensure!(
        output.status.success() && !output.stdout.is_empty(),
        "one of {scripts:?} is closed to the agent's user, exits, or takes over 10 s; put that right"
    );
    let text = String::from_utf8_lossy(&output.stdout);
    let pairs = text.split('\0').filter_map(|entry| entry.split_once('='));
    // A script that was saved on Windows ends each value with a carriage return.
    Ok(pairs
        .map(|(name, value)| (name.into(), value.trim_end_matches('\r').into()))
        .collect())
}

/// The names in each `$NAME`, `${NAME…}` and `${#NAME}`.
pub fn references(value: &str) -> impl Iterator<Item = &str> {
    let names = value
        .split('$')
        .skip(1)
        .map(|piece| split_name(piece.trim_start_matches(['{', '#'])).0);
    names.filter(|name| !name.is_empty())
}

fn split_name(text: &str) -> (&str, &str) {
    let end = text.find(|c: char| !c.is_ascii_alphanumeric() && c != '_');
    text.split_at(end.unwrap_or(text.len()))
}

/// `A=1,B=2`. As in Hadoop, a comma ends a value even between quotes.
fn assignments(list: &str) -> Variables {
    let pairs = list.split(',').filter_map(|item| item.split_once('='));
    pairs
        .map(|(name, value)| (name.trim().into(), value.trim().into()))
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_config_beats_the_scripts_which_build_on_each_other() {
        let dir = tempfile::tempdir().unwrap();
        std::fs::set_permissions(&dir, std::os::unix::fs::PermissionsExt::from_mode(0o755))
            .unwrap();
        let hadoop = "echo noise\nhadoop_add_profile x\nHADOOP_HOME=/opt/h\r\nexport A=script JAVA_HOME=/none\n";
        std::fs::write(dir.path().join("hadoop-env.sh"), hadoop).unwrap();
        std::fs::write(dir.path().join("yarn-env.sh"), "export B=\"$JAVA_HOME b\"").unwrap();
        let login = Login::read(dir.path(), &assignments("A=config")).unwrap();
        let values = ["A", "B", "HADOOP_HOME"].map(|name| login.get(name).unwrap());
        assert_eq!(values, ["config", "/none b", "/opt/h"]);
        assert!(
            login
                .lacks_java()
                .unwrap()
                .contains("\"/none\", which has no bin/java")
        );
    }

    #[test]
    fn the_administrator_adds_to_the_applications_variables() {
        let site = SiteConfig::of(&[
            (ADMIN_ENV, "LIB=/native:$EXTRA$NONE, NOTE=it's,LAST=1"),
            ("yarn.nodemanager.admin-env.MODE", "$OWN-${KEPT}"),
            ("yarn.nodemanager.force.path", "/first"),
        ]);
        let own = |name: &str| {
            ["EXTRA", "PATH", "SECRET"]
                .contains(&name)
                .then(|| format!("/{name}"))
        };
        let host = HostEnvironment::new(&site, own);
        assert_eq!(host.inherited.keys().collect::<Vec<_>>(), ["PATH"]);

        let mut variables = assignments("LIB=/app,OWN=x");
        host.impose(&mut variables);
        let expected =
            "LIB=/app:/native:/EXTRA,NOTE=it's,LAST=1,MODE=x-${KEPT},OWN=x,PATH=/first:/PATH";
        assert_eq!(variables, assignments(expected));
    }
}
