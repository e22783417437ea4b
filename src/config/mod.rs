//! The settings: `nodeward.toml`, then Hadoop's files for what that leaves open, then defaults.

mod hadoop;
mod health;
mod keys;
mod labels;
mod paths;

use std::collections::BTreeMap;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

pub use health::{Checks, DiskGroup, Health, Reserve, Script};
pub use labels::{Kubernetes, Partitioning, SiteLabels};
pub use paths::{Scope, runtime_dir};

use crate::container::Service;
use crate::hadoop::keytab::{self, Keytab};
use crate::input;
use crate::pools::Plan;
use crate::units::{Percentage, Size, Span};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Settings {
    pub node: Node,
    pub resources: Resources,
    pub cgroups: Cgroups,
    pub users: Users,
    pub jobs: Jobs,
    pub health: Health,
    pub gpu: Gpu,
    pub scratch: Scratch,
    pub pools: Pools,
    pub yarn: Yarn,
    pub kubernetes: Kubernetes,
    pub metrics: Metrics,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "kebab-case")]
pub struct Node {
    pub state_dir: PathBuf,
    pub socket: PathBuf,
    pub hostname: Option<String>,
    pub labels: Vec<String>,
    /// A path, or a URL.
    pub labels_file: Option<String>,
    pub labels_script: Option<PathBuf>,
    pub labels_interval: Span,
    /// Whether an expression with a label that no node has counts as none, as in MapR.
    pub ignore_invalid_labels: bool,
    pub dedicated: String,
    pub custom_roles: Vec<String>,
    /// Users, and groups written `@name`, who may see and stop every container.
    pub admins: Vec<String>,
}

impl Default for Node {
    fn default() -> Self {
        Self {
            state_dir: PathBuf::new(),
            socket: PathBuf::new(),
            hostname: None,
            labels: Vec::new(),
            labels_file: None,
            labels_script: None,
            labels_interval: Span::secs(120),
            ignore_invalid_labels: false,
            dedicated: "none".into(),
            custom_roles: Vec::new(),
            admins: Vec::new(),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "kebab-case")]
pub struct Resources {
    pub percentage_physical_cpu_limit: Percentage,
    pub count_logical_processors_as_cores: bool,
    pub pcores_vcores_multiplier: f64,
    pub strict_resource_usage: bool,
    pub vcores: Option<u32>,
    pub memory: Option<Size>,
    pub system_reserved_memory: Option<Size>,
}

impl Default for Resources {
    fn default() -> Self {
        Self {
            percentage_physical_cpu_limit: Percentage(100.0),
            count_logical_processors_as_cores: false,
            pcores_vcores_multiplier: 1.0,
            strict_resource_usage: false,
            vcores: None,
            memory: None,
            system_reserved_memory: None,
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "kebab-case")]
pub struct Cgroups {
    /// The tree's cgroup: absolute, or relative to the cgroup that we were started in.
    pub root: Option<PathBuf>,
    /// Controllers that may be missing, in which case their limits are not enforced.
    pub unenforced: Vec<crate::cgroup::Controller>,
}

/// Whom the agent may run containers as. The defaults are those of YARN's container-executor.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "kebab-case")]
pub struct Users {
    pub min_uid: u32,
    pub banned: Vec<String>,
    /// Exceptions to `min_uid`.
    pub allowed_system: Vec<String>,
}

impl Default for Users {
    fn default() -> Self {
        Self {
            min_uid: 1000,
            banned: ["yarn", "mapred", "hdfs", "bin"].map(String::from).into(),
            allowed_system: Vec::new(),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "kebab-case")]
pub struct Jobs {
    /// How much of each stream is kept; the oldest output goes first.
    pub log_limit: Size,
    pub keep_finished: usize,
    pub keep_finished_for: Span,
    pub max_queued_per_user: usize,
}

impl Default for Jobs {
    fn default() -> Self {
        Self {
            log_limit: Size::mib(256),
            keep_finished: 10_000,
            keep_finished_for: Span::secs(7 * 86_400),
            max_queued_per_user: 100_000,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "kebab-case")]
pub struct Gpu {
    pub nvml_library: PathBuf,
    pub isolation: Isolation,
    /// The time between routine looks at the GPUs and the scratch disks.
    pub check_interval: Span,
    /// How long a GPU must be quiet after a hardware fault before it is offered again.
    pub recheck_after: Span,
}

/// What keeps a container off the GPUs that it was not given.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Isolation {
    /// The kernel.
    Enforced,
    /// `CUDA_VISIBLE_DEVICES` alone.
    Advisory,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "kebab-case")]
pub struct Scratch {
    /// Where containers get their scratch directories: one folder on each disk.
    pub dirs: Vec<PathBuf>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "kebab-case")]
pub struct Pools {
    pub file: Option<PathBuf>,
    /// Where to keep the active set written out for a ResourceManager, in each format.
    pub export_fair: Option<PathBuf>,
    pub export_capacity: Option<PathBuf>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "kebab-case")]
pub struct Metrics {
    /// `HOST:PORT`.
    pub address: Option<String>,
    /// Whether that port names local jobs, their users, and the pools that were made on the fly.
    pub local_jobs: bool,
}

impl Default for Gpu {
    fn default() -> Self {
        Self {
            nvml_library: "libnvidia-ml.so.1".into(),
            isolation: Isolation::Enforced,
            check_interval: Span::secs(10),
            recheck_after: Span::secs(600),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "kebab-case")]
pub struct Yarn {
    pub conf_dir: Option<PathBuf>,
    /// The user that YARN's containers run as while `limit_users` is on.
    pub local_user: String,
    pub limit_users: bool,
    /// Variables that beat those of `hadoop-env.sh`, `yarn-env.sh` and the agent's environment.
    pub env: BTreeMap<String, String>,
    /// Auxiliary services that the site files name, and that this node may go without.
    pub unserved_aux_services: Vec<String>,
    /// Under Kerberos, whether the web port shows logs to all whom the NodeManager would show them to.
    pub open_logs: bool,
}

impl Yarn {
    /// The user that an application's containers run as.
    pub fn user_for<'a>(&'a self, submitter: &'a str) -> &'a str {
        if self.limit_users {
            &self.local_user
        } else {
            submitter
        }
    }
}

impl Default for Yarn {
    fn default() -> Self {
        Self {
            conf_dir: None,
            local_user: "nobody".into(),
            limit_users: true,
            env: BTreeMap::new(),
            unserved_aux_services: Vec::new(),
            open_logs: false,
        }
    }
}

/// The settings in force, and where each came from.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Config {
    pub settings: Settings,
    /// The files that were read, nodeward's own first.
    pub files: Vec<PathBuf>,
    /// From `section.key` to `path:line`. A key that is absent has its default.
    pub sources: BTreeMap<String, String>,
    /// Empty unless this is a YARN worker.
    #[serde(default)]
    pub yarn_roots: crate::hadoop::roots::Roots,
    #[serde(default)]
    yarn_keytabs: BTreeMap<Keytab, PathBuf>,
    #[serde(default)]
    pub yarn_kerberos: bool,
    /// The health checks that Hadoop's files ask for.
    #[serde(default)]
    site_checks: Checks,
    #[serde(default)]
    pub site_labels: SiteLabels,
}

impl std::ops::Deref for Config {
    type Target = Settings;

    fn deref(&self) -> &Settings {
        &self.settings
    }
}

impl Config {
    pub fn keytab_path(&self, which: Keytab) -> Result<&PathBuf> {
        let path = self.yarn_keytabs.get(&which);
        path.with_context(|| format!("{} is not set", which.keys()[0]))
    }

    pub fn read_keytab(&self, which: Keytab) -> Result<Vec<u8>> {
        keytab::read(self.keytab_path(which)?)
    }

    /// Reads `file`, or the scope's usual file if there is one, and then Hadoop's files.
    pub fn load(file: Option<&Path>, scope: Scope) -> Result<Self> {
        let mut config = Self::load_own(file, scope)?;
        if let Some(conf_dir) = config.yarn.conf_dir.clone() {
            hadoop::fill(&mut config, &conf_dir)?;
        }
        config.validate()?;
        config.settle_labels()?;
        Ok(config)
    }

    /// Reads nodeward's own file alone.
    pub fn load_own(file: Option<&Path>, scope: Scope) -> Result<Self> {
        Self::read(file, scope, input::read_rules, keys::parse)
    }

    /// Where the agent listens. A mistake elsewhere in the file must not cut its users off from it.
    pub fn socket(file: Option<&Path>, scope: Scope) -> Result<PathBuf> {
        Ok(
            Self::read(file, scope, input::read_text, keys::parse_location)?
                .settings
                .node
                .socket,
        )
    }

    fn read(
        file: Option<&Path>,
        scope: Scope,
        text_of: fn(&Path, Size) -> std::io::Result<String>,
        parse: fn(&str, &Path) -> Result<Self>,
    ) -> Result<Self> {
        let path = file.map_or_else(|| scope.config_file(), Path::to_owned);
        let mut config = match text_of(&path, Size::mib(1)) {
            Ok(text) => parse(&text, &std::path::absolute(&path)?)?,
            Err(_) if file.is_none() && is_absent(&path, scope) => Self::default(),
            Err(error) => {
                return Err(error)
                    .with_context(|| format!("cannot read the config file {}", path.display()));
            }
        };
        config.settle_paths(scope);
        Ok(config)
    }

    /// Gives unset paths their defaults, and takes relative ones from the config file's folder.
    fn settle_paths(&mut self, scope: Scope) {
        let base = self.files.first().and_then(|file| file.parent());
        let base = base.unwrap_or(Path::new("/"));
        let Settings {
            node,
            yarn,
            gpu,
            health,
            kubernetes,
            pools,
            scratch,
            ..
        } = &mut self.settings;
        for (path, default) in [
            (&mut node.state_dir, scope.state_dir()),
            (&mut node.socket, scope.socket()),
        ] {
            *path = match path.is_empty() {
                true => default,
                false => base.join(&*path),
            };
        }
        yarn.conf_dir = yarn.conf_dir.as_ref().map(|dir| base.join(dir));
        for path in [
            &mut health.script,
            &mut pools.file,
            &mut pools.export_fair,
            &mut pools.export_capacity,
            &mut node.labels_script,
            &mut kubernetes.kubeconfig,
        ]
        .into_iter()
        .flatten()
        {
            *path = base.join(&*path);
        }
        if let Some(file) = node
            .labels_file
            .as_mut()
            .filter(|file| !file.contains(":/"))
        {
            *file = base.join(&*file).to_string_lossy().into();
        }
        scratch
            .dirs
            .iter_mut()
            .for_each(|dir| *dir = base.join(&*dir));
        // A bare name is for the dynamic loader to find.
        if gpu.nvml_library.components().count() > 1 {
            gpu.nvml_library = base.join(&gpu.nvml_library);
        }
    }

    fn validate(&self) -> Result<()> {
        let require = |holds: bool, key: &str, fix: &str| {
            ensure!(holds, "{}: {key} {fix}", self.source(key));
            Ok(())
        };
        let resources = &self.resources;
        require(
            resources.vcores != Some(0),
            "resources.vcores",
            "must be at least 1; leave it out to have it detected",
        )?;
        require(
            resources.memory.is_none_or(|size| size >= Size::mib(1)),
            "resources.memory",
            "must be at least 1M; leave it out to have it detected",
        )?;
        require(
            (0.01..=1000.0).contains(&resources.pcores_vcores_multiplier),
            "resources.pcores-vcores-multiplier",
            "must lie from 0.01 to 1000",
        )?;
        for (key, span) in [
            ("health.script-interval", self.health.script_interval),
            ("health.script-timeout", self.health.script_timeout),
            ("health.disk-interval", self.health.disk_interval),
            ("node.labels-interval", self.node.labels_interval),
            ("gpu.check-interval", self.gpu.check_interval),
        ] {
            require(span.0.as_millis() >= 100, key, "must be at least 100ms")?;
        }
        require(
            self.metrics.address.as_ref().is_none_or(|address| {
                let (host, port) = address.rsplit_once(':').unwrap_or_default();
                !host.is_empty() && !host.contains('/') && matches!(port.parse(), Ok(1..=u16::MAX))
            }),
            "metrics.address",
            "must be HOST:PORT, such as \"127.0.0.1:9464\", or \"0.0.0.0:9464\" for every interface",
        )?;

        let pools = &self.pools;
        for (key, export) in [
            ("pools.export-fair", &pools.export_fair),
            ("pools.export-capacity", &pools.export_capacity),
        ] {
            let real = |path: &Option<PathBuf>| {
                path.as_ref()
                    .map(|it| it.canonicalize().unwrap_or(it.clone()))
            };
            require(
                export.is_none() || (pools.file.is_some() && real(export) != real(&pools.file)),
                key,
                "is written from pools.file: set that, to another file",
            )?;
        }
        require(
            self.jobs.log_limit >= Size(64 << 10),
            "jobs.log-limit",
            "must be at least 64K",
        )?;
        require(
            self.jobs.keep_finished > 0 && self.jobs.keep_finished_for >= Span::secs(1),
            "jobs.keep-finished",
            "and jobs.keep-finished-for must be at least 1 and 1s, or `wait` could not report",
        )
    }

    /// Whose the node is, but for the shares that the pools file gives to others.
    pub fn main_service(&self) -> Service {
        match self.yarn.conf_dir {
            Some(_) => Service::Yarn,
            None => Service::Local,
        }
    }

    /// What the pools file says, if there is one.
    pub fn load_pools(&self) -> Result<Option<Plan>> {
        let Some(file) = &self.pools.file else {
            return Ok(None);
        };
        let mut plan = crate::pools::load(file)?;
        let settled = plan.services.clone().settle(self.main_service());
        settled.with_context(|| file.display().to_string())?;
        plan.add_administrators(&self.node.admins);
        Ok(Some(plan))
    }

    /// Where the value of `section.key` came from.
    pub fn source(&self, key: &str) -> &str {
        self.sources.get(key).map_or("default", String::as_str)
    }

    /// Every key as `section.key`, with its value.
    pub fn values(&self) -> Vec<(String, serde_json::Value)> {
        keys::values(&self.settings)
    }
}

/// A user whose home cannot be entered, as after `su` without `-`, has no config of their own.
fn is_absent(path: &Path, scope: Scope) -> bool {
    let is_denied = |error: std::io::Error| error.kind() == ErrorKind::PermissionDenied;
    input::is_left_out(path)
        || (scope == Scope::User && path.symlink_metadata().is_err_and(is_denied))
}
