use serde::{Deserialize, Serialize};

use super::OWN_FAILURE;
use crate::units::{Size, now_ms};

/// How a container ended. This is stored, and old monitors send it to new agents: fields may be
/// added, with a default, but never renamed.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Ending {
    pub reason: Reason,
    /// As a shell would give it. Absent when the container was lost, or cancelled in the queue.
    pub exit_code: Option<i32>,
    /// The signal that ended the command, if one did.
    pub signal: Option<i32>,
    /// The cause in words, when there is more to say than the exit code.
    pub message: Option<String>,
    /// Present when the kernel killed any process for memory, even if the container went on.
    pub oom: Option<OomKill>,
    #[serde(flatten)]
    pub usage: Usage,
    #[serde(flatten)]
    pub gauges: Gauges,
    pub finished_at_ms: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(test, derive(utoipa::ToSchema))]
#[serde(rename_all = "kebab-case")]
pub enum Reason {
    Exited,
    /// A signal that nodeward did not decide on: a crash, Ctrl-C, or somebody's `kill`.
    Signalled,
    OutOfMemory,
    TimeLimit,
    GpuMemoryLimit,
    ScratchLimit,
    /// Stopped on request.
    Killed,
    /// Stopped to make room for a pool that was under its share.
    Preempted,
    /// A job that it was to run after did not succeed.
    DependencyFailed,
    /// The command never ran.
    LaunchFailed,
    /// The exit status is unknown, because the host restarted or the monitor died.
    Lost,
}

impl Reason {
    pub const ALL: [Self; 11] = [
        Self::Exited,
        Self::Signalled,
        Self::OutOfMemory,
        Self::TimeLimit,
        Self::GpuMemoryLimit,
        Self::ScratchLimit,
        Self::Killed,
        Self::Preempted,
        Self::DependencyFailed,
        Self::LaunchFailed,
        Self::Lost,
    ];

    pub fn name(self) -> &'static str {
        match self {
            Self::Exited => "exited",
            Self::Signalled => "signalled",
            Self::OutOfMemory => "out-of-memory",
            Self::TimeLimit => "time-limit",
            Self::GpuMemoryLimit => "gpu-memory-limit",
            Self::ScratchLimit => "scratch-limit",
            Self::Killed => "killed",
            Self::Preempted => "preempted",
            Self::DependencyFailed => "dependency-failed",
            Self::LaunchFailed => "launch-failed",
            Self::Lost => "lost",
        }
    }
}

/// The kernel's OOM kills in one container.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(test, derive(utoipa::ToSchema))]
pub struct OomKill {
    pub kills: u64,
    pub limit: OomLimit,
    pub limit_bytes: Option<u64>,
}

/// Whose memory ran out.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(test, derive(utoipa::ToSchema))]
#[serde(rename_all = "kebab-case")]
pub enum OomLimit {
    Container,
    /// The limit on the containers of one pool or service together.
    Pool,
    /// The limit on all containers together.
    Node,
    /// The machine's RAM, or a cgroup above ours.
    Host,
}

/// A cgroup's counters. One that the kernel does not keep is absent, never zero.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(test, derive(utoipa::ToSchema))]
pub struct Usage {
    pub cpu_seconds: Option<f64>,
    /// Time spent waiting at this cgroup's own CPU cap, summed over CPUs.
    pub throttled_seconds: Option<f64>,
    pub peak_memory_bytes: Option<u64>,
}

/// What the monitor measures outside the cgroup. What it has not seen is absent.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(test, derive(utoipa::ToSchema))]
pub struct Gauges {
    pub io_read_bytes: Option<u64>,
    pub io_write_bytes: Option<u64>,
    /// How busy the container keeps its GPUs, on average.
    pub gpu_percent: Option<u32>,
    pub gpu_memory_bytes: Option<u64>,
    pub peak_gpu_memory_bytes: Option<u64>,
    pub scratch_bytes: Option<u64>,
}

impl Ending {
    pub fn add_note(&mut self, note: impl Into<String>) {
        let notes = self.message.take().into_iter().chain([note.into()]);
        self.message = Some(Vec::from_iter(notes).join("; "));
    }

    /// An ending that has no exit status of the command's behind it.
    pub fn without_status(reason: Reason, message: impl Into<String>) -> Self {
        Self {
            reason,
            exit_code: (reason == Reason::LaunchFailed).then_some(OWN_FAILURE),
            signal: None,
            message: Some(message.into()),
            oom: None,
            usage: Usage::default(),
            gauges: Gauges::default(),
            finished_at_ms: now_ms(),
        }
    }

    pub fn launch_failed(error: &anyhow::Error) -> Self {
        Self::without_status(Reason::LaunchFailed, format!("{error:#}"))
    }

    pub fn is_success(&self) -> bool {
        self.reason == Reason::Exited && self.exit_code == Some(0)
    }

    /// Whether this is a failure that another attempt might not have.
    pub fn deserves_retry(&self) -> bool {
        let is_final = [Reason::Killed, Reason::LaunchFailed, Reason::Preempted];
        !self.is_success() && !is_final.contains(&self.reason)
    }

    pub fn status(&self) -> i32 {
        status(self.reason, self.exit_code)
    }
}

/// The exit status of a `nodeward` command that waited for a container.
pub fn status(reason: Reason, exit_code: Option<i32>) -> i32 {
    exit_code.unwrap_or(match reason {
        Reason::Killed => 128 + libc::SIGTERM,
        _ => OWN_FAILURE,
    })
}

/// Whether whoever sends `signal` to a job means to end it.
pub fn ends_a_process(signal: i32) -> bool {
    use libc::{SIGHUP, SIGINT, SIGKILL, SIGQUIT, SIGTERM};
    [SIGHUP, SIGINT, SIGQUIT, SIGKILL, SIGTERM].contains(&signal)
}

impl OomKill {
    pub fn describe(&self, peak_bytes: Option<u64>) -> String {
        let limit = self.limit_bytes.map(|bytes| format!(" of {}", Size(bytes)));
        let limit = limit.unwrap_or_default();
        let cause = match self.limit {
            OomLimit::Container => format!("the container hit its own memory limit{limit}"),
            OomLimit::Pool => format!(
                "the containers of its pool or service together hit their memory limit{limit}"
            ),
            OomLimit::Node => format!("all containers together hit the node's memory limit{limit}"),
            OomLimit::Host => "the host, or a cgroup above nodeward's, ran out of memory".into(),
        };
        match peak_bytes {
            Some(peak) => format!("out of memory: {cause} (its peak was {})", Size(peak)),
            None => format!("out of memory: {cause}"),
        }
    }
}
