//! The agent's core: what the node offers, its queue, and each container's life from submission to
//! expiry. Front ends share one [`Node`].

mod admit;
mod events;
mod executor_link;
mod gather;
mod health;
mod job;
mod labels;
mod life;
mod list;
mod outage;
mod pools;
mod queue;
mod recover;
mod report;
mod sample;
mod script;
mod stock;
mod store;
mod upkeep;
mod usage;
mod view;

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::fmt;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use tokio::sync::{Notify, OnceCell, watch};
use tokio::time::Instant;

pub use admit::{Caller, Submission};
pub use events::{Event, Happening, Tally};
pub use executor_link::ExecutorLink;
pub use gather::{READER_VERB, findings, visit};
pub use job::{Attach, Client, Job};
pub use labels::{LabelChange, LabelsView, administered, label_notes};
pub use outage::{EXECUTOR_DOWN, await_executor};
pub use pools::PoolsView;
pub use report::{Drain, Health, Link, NodeReport, canonical_hostname, kernel_hostname};
pub use sample::{ContainerSample, GpuUse, Sample};
pub use stock::GpuStatus;
pub use store::Store;
pub use usage::Used;
pub use view::{ContainerState, ContainerView, Status};

use crate::container::ContainerId;
use crate::executor::users::Standing;
use crate::grant::{Grant, Stock};
use crate::pools::{Amount, Scheduler};
use job::Live;

pub struct Node {
    state: Mutex<State>,
    store: Store,
    executor: ExecutorLink,
    reports: watch::Sender<Arc<NodeReport>>,
    boot_id: Arc<str>,
    started_at: Instant,
    fqdn: OnceCell<String>,
    label_turns: gather::Turns,
    latest_sample: sample::Latest,
    /// Wakes the task that syncs and expires finished jobs.
    upkeep: Notify,
    /// Asks for a new reading of the GPUs.
    survey_wanted: Notify,
    /// Wakes the task that preempts and shapes the pools' cgroups.
    queue_changed: Notify,
    /// Wakes the task that follows the calendar.
    pools_adopted: Notify,
}

#[derive(Default)]
struct State {
    /// Boxed, because most of a large table is empty.
    live: HashMap<ContainerId, Box<Live>>,
    scheduler: Scheduler,
    pools: pools::InForce,
    /// For each job, those that run after it.
    dependents: HashMap<ContainerId, Vec<ContainerId>>,
    /// The day that use was last added to.
    usage_day: u64,
    /// What the admitted containers hold.
    allocated: Amount,
    /// The grants of those that have one.
    granted: BTreeMap<ContainerId, Grant>,
    /// What there is to grant, and as of when.
    stock: Option<(Instant, Stock)>,
    /// Since when a job has been waiting for a newer reading.
    survey_asked: std::cell::Cell<Option<Instant>>,
    /// Each user's queued jobs, and the bytes of their specs.
    backlog: HashMap<u32, (usize, u64)>,
    /// Oldest first.
    finished: VecDeque<ContainerId>,
    /// Finished jobs that a full disk kept out of the journal.
    unsaved: HashMap<ContainerId, Job>,
    last_number: u64,
    /// The latest submissions' tokens, oldest first.
    tokens: VecDeque<(String, u32, ContainerId)>,
    standings: HashMap<String, (Instant, Arc<Standing>)>,
    /// Whether a task is waiting to try admission again, for something that sends no event.
    retry_pending: bool,
    events: events::Events,
    links: BTreeMap<&'static str, Link>,
    problems: BTreeMap<&'static str, String>,
}

/// Why a request was turned down. Anything else that goes wrong is our own failure.
#[derive(Debug)]
pub struct Refusal {
    pub kind: RefusalKind,
    pub message: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RefusalKind {
    Invalid,
    Forbidden,
    NotFound,
    /// The container is past the point where this could be done.
    TooLate,
    /// The job has ended without the attempt that was asked for.
    Gone,
    OverLimit,
    DiskFull,
}

impl RefusalKind {
    pub fn because(self, message: impl fmt::Display) -> anyhow::Error {
        Refusal {
            kind: self,
            message: format!("{message:#}"),
        }
        .into()
    }
}

impl fmt::Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for Refusal {}

impl Node {
    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Durable storage. A front end keeps its keys under a prefix of its own.
    pub fn store(&self) -> &Store {
        &self.store
    }

    pub fn executor(&self) -> &ExecutorLink {
        &self.executor
    }
}
