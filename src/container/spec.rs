use std::collections::BTreeMap;
use std::os::unix::ffi::OsStrExt;

use anyhow::{Result, ensure};
use rustix::process::Resource;
use serde::{Deserialize, Serialize};

use super::{ContainerId, Text};
use crate::labels::Expression;
use crate::pools::PoolName;
use crate::units::{Size, Span, Vcores};

/// The most of a job's grace that counts when it is stopped against its owner's will, unless its pool gives more.
pub const GRACE_CAP: Span = Span::secs(30);

/// What to run and under which limits. Every front end builds one of these.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(test, derive(utoipa::ToSchema))]
#[serde(default, deny_unknown_fields)]
pub struct ContainerSpec {
    #[cfg_attr(test, schema(required))]
    pub command: Vec<Text>,
    /// The whole environment. When absent, `exec` passes on its own and the agent gives a plain one.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub env: Option<BTreeMap<String, Text>>,
    /// The working directory, entered as the container's user.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub dir: Option<Text>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub umask: Option<Umask>,
    /// Soft limits, as `ulimit` sets them; `null` is unlimited. None rises above the hard limit.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub rlimits: BTreeMap<Rlimit, Option<u64>>,
    /// A name or a uid. When absent, the caller.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub user: Option<String>,
    pub limits: Limits,
    /// What the node's labels must satisfy.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub label: Option<Expression>,
    /// The roles of the dedicated nodes that the job may run on.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub tolerate: Vec<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pool: Option<PoolName>,
    /// Orders the user's own jobs in the pool: the highest goes first.
    #[serde(skip_serializing_if = "is_default")]
    pub priority: i32,
    /// The jobs that must succeed first.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub after: Vec<ContainerId>,
    /// How many more times to run the job if it fails.
    #[serde(skip_serializing_if = "is_default")]
    pub retries: u32,
    /// The very GPUs to have, each by its index or the start of its UUID.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub gpu_ids: Vec<String>,
}

/// For leaving a field out of JSON.
pub fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

/// The limits of one container.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(test, derive(utoipa::ToSchema))]
#[serde(default, deny_unknown_fields)]
pub struct Limits {
    pub vcores: Vcores,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub memory: Option<Size>,
    pub gpus: u32,
    /// Share each GPU with others, and use no more of its memory than this.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub gpu_memory: Option<Size>,
    /// The size of a private directory on one of `scratch.dirs`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub scratch: Option<Size>,
    /// Bytes a second, from each disk.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub io_read: Option<Size>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub io_write: Option<Size>,
    /// Have whole cores, as many as `vcores`, that no other container runs on.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub pin: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pids: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub time: Option<Span>,
    /// Cap the container at its share of the node's CPU cap, even when the node is idle.
    pub strict: bool,
    pub oom: OomPolicy,
    /// The time between TERM and KILL when the container is stopped.
    pub grace: Span,
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            vcores: Vcores::whole(1),
            memory: None,
            gpus: 0,
            gpu_memory: None,
            scratch: None,
            io_read: None,
            io_write: None,
            pin: false,
            pids: None,
            time: None,
            strict: false,
            oom: OomPolicy::End,
            grace: Span::secs(5),
        }
    }
}

/// What follows when the kernel kills one of the container's processes for memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, clap::ValueEnum)]
#[cfg_attr(test, derive(utoipa::ToSchema))]
#[serde(rename_all = "kebab-case")]
pub enum OomPolicy {
    /// End the whole container.
    End,
    /// Let the other processes go on.
    Continue,
}

/// Who schedules a container. Each service has its own branch of the cgroup tree.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(test, derive(utoipa::ToSchema))]
#[serde(rename_all = "kebab-case")]
pub enum Service {
    Local,
    Yarn,
}

impl Service {
    pub const ALL: [Self; 2] = [Self::Local, Self::Yarn];

    pub fn name(self) -> &'static str {
        match self {
            Self::Local => "local",
            Self::Yarn => "yarn",
        }
    }
}

/// A file mode mask, written in octal: `"022"`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Umask(pub u32);

impl TryFrom<String> for Umask {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        match u32::from_str_radix(&text, 8) {
            Ok(mask @ ..=0o777) => Ok(Self(mask)),
            _ => Err(format!(
                "{text:?} is not a umask: write it in octal, as \"022\""
            )),
        }
    }
}

impl From<Umask> for String {
    fn from(mask: Umask) -> Self {
        format!("{:03o}", mask.0)
    }
}

/// The per-process limits that a job takes from the shell that submitted it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[cfg_attr(test, derive(utoipa::ToSchema))]
#[serde(rename_all = "lowercase")]
pub enum Rlimit {
    As,
    Core,
    Cpu,
    Data,
    Fsize,
    Memlock,
    Nofile,
    Nproc,
    Stack,
}

impl Rlimit {
    /// Each limit, with its soft value in a job that names none.
    pub const ALL: [(Self, Resource, Option<u64>); 9] = [
        (Self::As, Resource::As, None),
        (Self::Core, Resource::Core, Some(0)),
        (Self::Cpu, Resource::Cpu, None),
        (Self::Data, Resource::Data, None),
        (Self::Fsize, Resource::Fsize, None),
        (Self::Memlock, Resource::Memlock, None),
        (Self::Nofile, Resource::Nofile, Some(65_536)),
        (Self::Nproc, Resource::Nproc, None),
        (Self::Stack, Resource::Stack, Some(8 << 20)),
    ];
}

impl ContainerSpec {
    /// Gives a count of GPUs to a spec that only names some, or only asks for a share.
    pub fn imply_gpus(&mut self) {
        if self.limits.gpus == 0 {
            let shared = usize::from(self.limits.gpu_memory.is_some());
            self.limits.gpus = self.gpu_ids.len().max(shared) as u32;
        }
    }

    /// Whether it has anything that only the agent's queue looks at.
    pub fn needs_queue(&self) -> bool {
        self.label.is_some()
            || self.pool.is_some()
            || !(self.tolerate.is_empty() && self.after.is_empty())
            || (self.priority, self.retries) != (0, 0)
    }

    /// Refuses what no host could run.
    pub fn validate(&self) -> Result<()> {
        ensure!(
            self.command.first().is_some_and(|name| !name.is_empty()),
            "there is no command: put it after `--`, or in the spec as \"command\": [\"program\", \"argument\"]"
        );
        for (name, _) in self.env.iter().flatten() {
            ensure!(
                !name.is_empty() && !name.contains(['=', '\0']),
                "{name:?} cannot name an environment variable: leave out `=` and NUL"
            );
        }
        let values = self.env.iter().flat_map(BTreeMap::values);
        let mut texts = self.command.iter().chain(values).chain(&self.dir);
        ensure!(
            !texts.any(|text| text.as_bytes().contains(&0)),
            "the command, environment or directory holds a NUL byte, which no program can be given: remove it"
        );
        let (named, asked) = (self.gpu_ids.len(), self.limits.gpus as usize);
        ensure!(
            named == 0 || named == asked,
            "{asked} GPUs are asked for and {named} named: leave out the count"
        );
        ensure!(
            named <= 256 && self.gpu_ids.iter().all(|id| (1..=96).contains(&id.len())),
            "name at most 256 GPUs, each by its index or UUID"
        );
        ensure!(
            self.retries <= 100 && self.after.len() <= 1000,
            "a job may have at most 100 retries, and run after at most 1000 jobs"
        );
        self.limits.validate()
    }
}

impl Limits {
    /// Below this the kernel cannot finish an `execve`.
    const LEAST_MEMORY: Size = Size::mib(1);

    /// Whether the container needs particular GPUs, cores or disks: a [`crate::grant::Grant`].
    pub fn needs_grant(&self) -> bool {
        self.gpus > 0 || self.pin || self.scratch.is_some()
    }

    /// The part of these limits that a cgroup version cannot enforce.
    pub fn caveat(&self, cgroup_version: Option<u8>) -> Option<String> {
        (self.io_write.is_some() && cgroup_version == Some(1)).then(|| {
            "on cgroup v1 the write cap holds for direct and synchronous writes only; buffered writes need v2".into()
        })
    }

    pub fn caps_io(&self) -> bool {
        self.io_read.is_some() || self.io_write.is_some()
    }

    fn validate(&self) -> Result<()> {
        for (what, size, least) in [
            ("share of GPU memory", self.gpu_memory, Size::mib(1)),
            ("scratch size", self.scratch, Size(64 << 10)),
            ("read rate", self.io_read, Size(4 << 10)),
            ("write rate", self.io_write, Size(4 << 10)),
        ] {
            ensure!(
                size.is_none_or(|size| size >= least),
                "the {what} is too small to use: ask for at least {least}, or leave it out"
            );
        }
        ensure!(self.vcores.0 > 0, "vcores is 0: ask for at least 0.001");
        if let Some(memory) = self.memory {
            ensure!(
                memory >= Self::LEAST_MEMORY,
                "no program can start in {memory} of memory: ask for at least {}",
                Self::LEAST_MEMORY
            );
        }
        ensure!(
            self.pids != Some(0),
            "the pids limit is 0: the command itself needs 1"
        );
        ensure!(
            self.time != Some(Span::secs(0)),
            "the time limit is 0: leave it out to have none"
        );
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn refusal(json: &str) -> String {
        match serde_json::from_str::<ContainerSpec>(json) {
            Ok(spec) => spec.validate().unwrap_err().to_string(),
            Err(error) => error.to_string(),
        }
    }

    #[test]
    fn a_spec_needs_only_a_command() {
        let spec: ContainerSpec = serde_json::from_str(r#"{"command": ["true"]}"#).unwrap();
        spec.validate().unwrap();
        assert_eq!(spec.limits.vcores, Vcores::whole(1));
        assert_eq!(spec.limits.oom, OomPolicy::End);
    }

    #[test]
    fn bad_specs_name_their_fault() {
        for (json, cause) in [
            ("{}", "no command"),
            (r#"{"command": ["a\u0000"]}"#, "NUL"),
            (r#"{"command": ["a"], "env": {"A=B": "c"}}"#, "A=B"),
            (r#"{"command": ["a"], "umask": "999"}"#, "octal"),
            (r#"{"command": ["a"], "memory": "1G"}"#, "unknown field"),
            (
                r#"{"command": ["a"], "limits": {"memory": "64K"}}"#,
                "1 MiB",
            ),
            (r#"{"command": ["a"], "limits": {"vcores": 0}}"#, "0.001"),
            (r#"{"command": ["a"], "limits": {"pids": 0}}"#, "pids"),
        ] {
            assert!(refusal(json).contains(cause), "{json}: {}", refusal(json));
        }
    }
}
