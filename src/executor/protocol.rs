//! The messages between the agent, the executor, monitors and an attached `run`.
//!
//! Monitors outlive upgrades, so [`Command`] and [`Event`] only ever grow, and both sides skip a
//! message that they do not know. A change that cannot be made that way raises [`VERSION`].

use serde::{Deserialize, Serialize};

use crate::cgroup::Cgroup;
use crate::container::{ContainerId, ContainerSpec, Ending, Gauges, Service};
use crate::grant::Grant;
use crate::pools::Branch;

pub const VERSION: u32 = 1;

/// The first message on a connection to the executor. Most get one [`Reply`].
#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Request {
    /// Read the config again and apply it. Replies with a [`Configured`].
    Configure { agent_starting: bool },
    /// Replies with the hardware's labels, all but the GPUs'.
    Discover,
    /// Answered with what `kubernetes.kubeconfig` holds.
    Kubeconfig,
    /// Replies with the bytes of a keytab that the site files name, so that it can stay `yarn`'s alone.
    Keytab(crate::hadoop::keytab::Keytab),
    /// Replies with a [`crate::hadoop::ssl::Material`], unless its fingerprint would be `known`.
    Tls { known: Vec<u8> },
    /// Replies with the secret of the web port's cookies, if the cluster has one.
    CookieSecret,
    /// Replies with a [`crate::grant::Stock`]. For a routine survey, a recent reading of the GPUs will do.
    Survey { routine: bool },
    /// Replies with a [`super::users::Standing`].
    Identify { user: String, service: Service },
    /// Start or take over a container. [`Event`]s follow. The socket of an attached `run` may come
    /// with this message.
    Launch(Box<Order>),
    /// Delete the records and logs of containers that have ended.
    Forget { ids: Vec<ContainerId> },
    /// Make a YARN application's directories. After the reply, the peer is a worker that runs as
    /// the application's user.
    Work(super::app_dirs::AppDirs),
    /// Change a running container's limits.
    Resize {
        id: ContainerId,
        vcores: crate::units::Vcores,
        memory: Option<crate::units::Size>,
    },
    /// Replies with the ids of a NodeManager's containers that are alive in YARN's directories.
    Rivals,
    /// Give these pools' cgroups their numbers, and remove the others' if they are empty.
    Shape(Vec<Branch>),
    /// Write the pools, with this set, where the config says. Replies with the exports' warnings.
    ExportPools { set: String },
    /// Empty YARN's local directories.
    Vacate,
}

pub type Reply<T> = Result<T, String>;

#[derive(Debug, Serialize, Deserialize)]
pub struct Configured {
    pub in_force: super::tree::Tree,
    /// Why the files were not applied, in which case the earlier config is still in force.
    pub refusal: Option<String>,
}

/// An order is carried out once, however often it is given: a later one finds the first one's record.
#[derive(Debug, Serialize, Deserialize)]
pub struct Order {
    pub id: ContainerId,
    pub service: Service,
    /// Absent when the container must not be started now, because it may have run before.
    pub spec: Option<ContainerSpec>,
    pub grant: Grant,
    /// The job is of no use without its `run`, which has its terminal or its input.
    pub needs_client: bool,
    /// The pools that it lies in, from the top down.
    #[serde(default)]
    pub branches: Vec<Branch>,
    /// How many times the job has run before. Each attempt is an order of its own.
    #[serde(default)]
    pub attempt: u32,
    /// The grace at the time limit, where a pool's `max-time` leaves less than the job asked for.
    #[serde(default)]
    pub time_limit_grace: Option<crate::units::Span>,
}

/// What an attached `run` says first, with the job's standard input as a descriptor.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Hello {
    /// The descriptor is a terminal, for all three streams.
    pub tty: bool,
    /// Standard output and error go to the same place, so one pipe keeps their order.
    pub merged: bool,
}

/// To a monitor.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Command {
    /// TERM, the grace period, then KILL.
    Stop,
    /// The same with this grace period, to make room for another job. After a `Stop`, it only shortens the grace.
    Preempt(crate::units::Span),
    /// Send TERM to every process, or another signal to the command's process group.
    Signal(i32),
    /// Give the job at most this grace from now on. Follows a `Signal` that is not from its owner.
    LimitGrace(crate::units::Span),
    /// The terminal has sent the command this signal itself.
    Typed(i32),
    /// Stop every process, until `Resume` or until the sender is gone.
    Suspend,
    Resume,
    /// Answer `run` with an [`Event::Reader`] for the pipe that has this inode number.
    FindReader {
        pipe: u64,
    },
    /// Send [`Event::Output`] once the two logs together are longer than this.
    WatchOutput(u64),
    /// Nobody reads this stream any more: let the command have its SIGPIPE.
    Close(super::logs::Stream),
    /// Send [`Event::Measured`].
    Measure,
}

/// From a monitor, or from the agent to a `run` whose job is still queued.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Event {
    /// Why the job has not started yet.
    Waiting(String),
    /// To `run`, this brings the reading ends of the job's pipes. By holding them it keeps the job
    /// from a SIGPIPE if the monitor dies.
    Started(Started),
    Output,
    Measured(Gauges),
    /// Whether a process of the job waits to read the pipe.
    Reader(bool),
    /// The container is being stopped, or cleared of what its command left behind.
    Stopping,
    Ended(Ending),
    /// Another monitor has this container: connect to its socket.
    Elsewhere,
    /// An `exec` got part of the grant first. Nothing was started.
    Forestalled,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Started {
    pub version: u32,
    pub pid: i32,
    pub cgroup: Cgroup,
    pub started_at_ms: u64,
    /// Whether the monitor knows [`Command::FindReader`].
    #[serde(default)]
    pub finds_readers: bool,
}
