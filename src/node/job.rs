//! A container as the agent stores it, and as it holds one that has not ended.

use std::borrow::Cow;
use std::cell::OnceCell;
use std::os::unix::net::UnixStream;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use tokio::sync::{Notify, oneshot, watch};
use tokio::time::Instant;

use crate::container::{ContainerId, Ending, Gauges, Limits, Service, Text, is_default};
use crate::executor::protocol::{Command, Started};
use crate::grant::Grant;
use crate::labels::Expression;
use crate::pools::PoolName;
use crate::units::Span;

/// The journal's keys: a [`Job`] that has not ended, its whole spec, and a [`Job`] that has.
pub(super) const JOB: &str = "job/";
pub(super) const SPEC: &str = "spec/";
pub(super) const DONE: &str = "done/";

pub(super) fn key(prefix: &str, id: &ContainerId) -> String {
    format!("{prefix}{id}")
}

/// This is stored: fields may be added, with a default, but never renamed. What a queued job lacks
/// is boxed, so that a long queue stays small.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Job {
    pub id: ContainerId,
    pub service: Service,
    pub user: String,
    pub uid: u32,
    pub command: Vec<Text>,
    pub limits: Limits,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub gpu_ids: Vec<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub label: Option<Expression>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub tolerate: Vec<String>,
    /// Absent for a cluster scheduler's container.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub pool: Option<PoolName>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub priority: i32,
    /// How much of a GPU each that it shares counts as.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub gpu_fraction: Option<f64>,
    /// The jobs that it still waits for.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub after: Vec<ContainerId>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub retries: u32,
    /// How many times it has been queued again, how many of them by preemption, and why last.
    #[serde(default, skip_serializing_if = "is_default")]
    pub attempt: u32,
    #[serde(default, skip_serializing_if = "is_default")]
    pub preemptions: u32,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub last_attempt: Option<String>,
    /// Whether it is to be stopped, and whether it was sent a signal that ends a process. Either
    /// way it is not run again.
    #[serde(default, skip_serializing_if = "is_default")]
    pub stop_asked: bool,
    #[serde(default, skip_serializing_if = "is_default")]
    pub end_signalled: bool,
    /// The shorter grace of a stop that its owner did not ask for.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub stop_grace: Option<Span>,
    pub submitted_at_ms: u64,
    pub attach: Attach,
    /// Lets a submission be repeated safely, when its answer was lost.
    pub token: Option<String>,
    /// Set, and made durable, before the executor hears of the job.
    pub admitted: Option<Box<Admitted>>,
    pub pid: Option<i32>,
    pub started_at_ms: Option<u64>,
    pub ending: Option<Box<Ending>>,
}

impl Job {
    /// The command, or if it is long its first kilobyte and an ellipsis.
    pub fn start_of_command(&self) -> Vec<Text> {
        self.command_within(1024).into_owned()
    }

    /// The same for `room` bytes.
    pub fn command_within(&self, mut room: usize) -> Cow<'_, [Text]> {
        let mut words = self.command.iter();
        if (words.try_fold(room, |left, word| left.checked_sub(word.len() + 1))).is_some() {
            return self.command[..].into();
        }
        let mut start = Vec::new();
        for word in &self.command {
            let Some(left) = room.checked_sub(word.len() + 1) else {
                let part = String::from_utf8_lossy(&word.as_encoded_bytes()[..room]);
                start.push(format!("{}…", part.trim_end_matches('\u{fffd}')).into());
                break;
            };
            start.push(word.clone());
            room = left;
        }
        start.into()
    }

    /// A job that has only just been submitted, and asks for nothing but its limits.
    pub(super) fn new(
        id: ContainerId,
        service: Service,
        user: String,
        uid: u32,
        limits: Limits,
    ) -> Self {
        Self {
            id,
            service,
            user,
            uid,
            command: Vec::new(),
            limits,
            gpu_ids: Vec::new(),
            label: None,
            tolerate: Vec::new(),
            pool: (service == Service::Local).then(PoolName::fallback),
            priority: 0,
            gpu_fraction: None,
            after: Vec::new(),
            retries: 0,
            attempt: 0,
            preemptions: 0,
            last_attempt: None,
            stop_asked: false,
            end_signalled: false,
            stop_grace: None,
            submitted_at_ms: crate::units::now_ms(),
            attach: Attach::No,
            token: None,
            admitted: None,
            pid: None,
            started_at_ms: None,
            ending: None,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Admitted {
    /// After another boot the executor's record proves nothing, so the job is not launched again.
    pub boot_id: Arc<str>,
    pub grant: Grant,
    #[serde(default)]
    pub at_ms: u64,
}

/// Whether a `run` carries the job's streams.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Attach {
    #[default]
    No,
    Pipes,
    /// As `Pipes`, with input waiting to be read, without which the job must not start.
    Input,
    Tty,
}

/// The socket of an attached `run`, until a monitor has it.
pub struct Client {
    pub socket: UnixStream,
    /// Counts the socket against its user's connections for as long as we hold it.
    pub _permit: Arc<dyn Send + Sync>,
}

pub(super) struct Live {
    pub job: Job,
    /// The size of the stored spec, counted against the user while the job is queued.
    pub spec_bytes: u64,
    /// Until the command runs, if this agent admitted it.
    pub launch_began: Option<Instant>,
    pub started: Option<Started>,
    pub client: Option<Arc<Client>>,
    /// Until when the launch waits for a `run` to attach. Cleared once it is too late.
    pub client_due: Option<Instant>,
    pub stopping: bool,
    /// Why it is being preempted.
    pub preempted: Option<String>,
    /// Commands that the monitor has not been sent yet.
    pub outbox: Vec<Command>,
    /// Those who wait for the answer to a [`Command::Measure`].
    pub measurers: Vec<oneshot::Sender<Gauges>>,
    /// Wakes the task that follows the container.
    pub mail: Arc<Notify>,
    /// Made when the first listener comes.
    news: OnceCell<watch::Sender<()>>,
}

impl Live {
    pub fn new(job: Job, spec_bytes: u64, client_due: Option<Instant>) -> Box<Self> {
        Box::new(Self {
            job,
            spec_bytes,
            launch_began: None,
            started: None,
            client: None,
            client_due,
            stopping: false,
            preempted: None,
            outbox: Vec::new(),
            measurers: Vec::new(),
            mail: Arc::default(),
            news: OnceCell::new(),
        })
    }

    /// Fires at the start and at output that was watched for, and closes at the end.
    pub fn news(&self) -> watch::Receiver<()> {
        self.news.get_or_init(Default::default).subscribe()
    }

    pub fn announce(&self) {
        self.news.get().inspect(|news| news.send_replace(()));
    }

    pub fn send(&mut self, command: Command) {
        self.outbox.push(command);
        self.mail.notify_one();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_format_1_job_reads_whole() {
        let stored = r#"{"id":"7","service":"local","user":"member","uid":1000,"command":["true",[255]],"limits":{"vcores":1,"gpus":1,"strict":false,"oom":"end","grace":"5s"},"submitted_at_ms":1,"attach":"pipes","token":"t","admitted":{"boot_id":"b","grant":{"gpus":[{"uuid":"GPU-0","minor":2}]}},"pid":9,"started_at_ms":2,"ending":{"reason":"exited","exit_code":3,"signal":null,"message":null,"oom":null,"cpu_seconds":null,"throttled_seconds":null,"peak_memory_bytes":null,"finished_at_ms":4}}"#;
        let job: Job = serde_json::from_str(stored).unwrap();
        assert_eq!(
            (job.id.number(), job.attach, job.command.len()),
            (Some(7), Attach::Pipes, 2)
        );
        assert_eq!(job.admitted.unwrap().grant.gpus[0].minor, Some(2));
        assert_eq!(job.ending.unwrap().exit_code, Some(3));
    }
}
