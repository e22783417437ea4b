//! Follows each admitted container through its monitor, and acts on it when asked.

use std::io::ErrorKind;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use tokio::sync::{Notify, watch};
use tokio::time::Instant;

use super::RefusalKind::{NotFound, TooLate};
use super::executor_link::pause;
use super::job::{Attach, Client, DONE, JOB, Job, Live, SPEC, key};
use super::{Happening, Node, State};
use crate::container::{ContainerId, Ending, Gauges, Reason, Service, ends_a_process};
use crate::executor::logs::{self, Stream};
use crate::executor::protocol::{Command, Event, Order, Request};
use crate::executor::record::{History, Record};
use crate::executor::state::RECORDS;
use crate::wire::{AsyncChannel, Channel};

/// How long `show` waits for a monitor's figures.
const MEASURING_TIME: Duration = Duration::from_millis(500);
const LOG_CHUNK: usize = 256 << 10;
const SETTLING_TIME: Duration = Duration::from_secs(1);

pub(super) fn cancelled() -> Ending {
    Ending::without_status(Reason::Killed, "cancelled before it started")
}

impl Node {
    fn with_live<T>(&self, id: &ContainerId, read: impl FnOnce(&mut Live) -> T) -> Option<T> {
        self.state().live.get_mut(id).map(|live| read(live))
    }

    fn changes(&self, id: &ContainerId) -> Option<watch::Receiver<()>> {
        self.with_live(id, |live| live.news())
    }

    /// The executor's record of a job's present attempt.
    pub(super) fn history(&self, job: &Job) -> Option<History> {
        let history = Record::peek(&self.executor.folder, RECORDS, job.id.as_str());
        history.filter(|history| history.attempt >= job.attempt)
    }

    /// Follows an admitted container to its end. Unless it is `fresh`, an earlier agent admitted it,
    /// and it may be running, finished, or not yet launched.
    pub(super) async fn follow(self: Arc<Self>, id: ContainerId, fresh: bool) {
        self.with_live(&id, |live| live.launch_began = fresh.then(Instant::now));
        let mut ending = match self.reach_end(&id, fresh).await {
            Ok(Some(ending)) => ending,
            Ok(None) => match self.requeue(&id) {
                Ok(()) => return,
                Err(error) => Ending::launch_failed(&error),
            },
            Err(error) => Ending::launch_failed(&error),
        };
        let state = &mut *self.state();
        if !self.rerun(state, &id, &mut ending) {
            self.finish(state, &id, ending);
        }
    }

    /// `None` if the container did not start, because an `exec` took part of its grant or the
    /// executor is down.
    async fn reach_end(&self, id: &ContainerId, fresh: bool) -> Result<Option<Ending>> {
        let (mail, service) = self
            .with_live(id, |live| (live.mail.clone(), live.job.service))
            .context("the job is unknown")?;
        // After a power cut a local job would otherwise be queued again. YARN's are not.
        if fresh && service == Service::Local {
            self.store.sync().await?;
        }
        for tries in 0.. {
            let link = match fresh && tries == 0 {
                true => None,
                false => self.executor.monitor(id).await.ok(),
            };
            let link = match link {
                Some(link) => Some(link),
                None => {
                    let begun = || {
                        let job = self.job(id).ok();
                        job.and_then(|job| self.history(&job))
                            .is_some_and(|history| history.begun)
                    };
                    if fresh || !begun() {
                        self.await_client(id, &mail).await;
                    }
                    self.order(id).await
                }
            };
            if let Some(link) = link
                && let Some(last) = self.listen(id, link, &mail).await
            {
                return Ok(match last {
                    Event::Ended(ending) => Some(ending),
                    _ => None,
                });
            }
            match self.stranded(id) {
                Some(job) if job.stop_asked || job.end_signalled => return Ok(Some(cancelled())),
                Some(_) if service == Service::Local => return Ok(None),
                _ => pause(tries).await,
            }
        }
        unreachable!("the tries do not end")
    }

    /// The job, if it was admitted but the executor went down before it heard of it.
    fn stranded(&self, id: &ContainerId) -> Option<Job> {
        self.report().executor_down_since?;
        let job = self.with_live(id, |live| live.started.is_none().then(|| live.job.clone()))??;
        let is_of_this_boot = job.admitted.as_ref()?.boot_id == self.boot_id;
        let has_begun = self.history(&job).is_some_and(|history| history.begun);
        (is_of_this_boot && !has_begun).then_some(job)
    }

    async fn await_client(&self, id: &ContainerId, mail: &Notify) {
        let due = |live: &mut Live| {
            live.client_due
                .filter(|_| live.client.is_none() && !live.job.stop_asked)
        };
        while let Some(due) = self.with_live(id, due).flatten()
            && tokio::time::timeout_at(due, mail.notified()).await.is_ok()
        {}
    }

    /// Asks the executor for a monitor. It starts the container only if it has no record of it.
    async fn order(&self, id: &ContainerId) -> Option<AsyncChannel> {
        let (job, client, has_run) = self.with_live(id, |live| {
            (
                live.job.clone(),
                live.client.clone(),
                live.started.is_some(),
            )
        })?;
        let admitted = job.admitted?;
        let may_start = admitted.boot_id == self.boot_id && !has_run;
        let plan = self.state().scheduler.plan().clone();
        let order = Order {
            id: job.id,
            service: job.service,
            spec: may_start
                .then(|| self.store.get(&key(SPEC, id)).ok()?)
                .flatten(),
            grant: admitted.grant,
            needs_client: matches!(job.attach, Attach::Input | Attach::Tty),
            branches: self.state().scheduler.branches_of(id.number().unwrap_or(0)),
            attempt: job.attempt,
            time_limit_grace: (job.pool).and_then(|pool| plan.time_limit_grace(&pool, &job.limits)),
        };
        let descriptors: Vec<_> = client.iter().map(|client| client.socket.as_fd()).collect();
        let link = self
            .executor
            .send(&Request::Launch(order.into()), &descriptors)
            .await
            .ok()?;
        self.with_live(id, |live| live.client_due = None);
        Some(link)
    }

    /// Relays between a monitor and the job, and returns the monitor's last word, if it had one.
    async fn listen(
        &self,
        id: &ContainerId,
        mut link: AsyncChannel,
        mail: &Notify,
    ) -> Option<Event> {
        let mut greeted = false;
        loop {
            // Not before the monitor has spoken, so that no command is lost with one that only says "elsewhere".
            // Those that end it can be repeated, and must reach a command that is stuck before its start.
            let ends = |command: &Command| {
                matches!(command, Command::Stop | Command::Signal(libc::SIGKILL))
            };
            for command in self.with_live(id, |live| match greeted {
                true => std::mem::take(&mut live.outbox),
                false => live.outbox.iter().copied().filter(ends).collect(),
            })? {
                let _ = link.send(&command).await;
            }
            let event = tokio::select! {
                event = link.receive() => event,
                () = mail.notified() => continue,
            };
            let before = self.with_live(id, |live| (live.started.is_some(), live.stopping));
            self.with_live(id, |live| match &event {
                Ok(Event::Started(started)) => {
                    (live.job.pid, live.job.started_at_ms) =
                        (Some(started.pid), Some(started.started_at_ms));
                    (live.started, live.client, live.client_due) =
                        (Some(started.clone()), None, None);
                    live.outbox
                        .extend(live.job.stop_asked.then_some(Command::Stop));
                    live.outbox
                        .extend(live.job.stop_grace.map(Command::Preempt));
                    live.announce();
                    greeted = true;
                }
                Ok(Event::Output) => live.announce(),
                Ok(Event::Stopping) => live.stopping = true,
                Ok(Event::Measured(gauges)) => {
                    for measurer in live.measurers.drain(..) {
                        let _ = measurer.send(*gauges);
                    }
                }
                _ => {}
            });
            match event {
                Ok(Event::Started(_)) if matches!(before, Some((false, _))) => {
                    self.state().note_start(id)
                }
                Ok(Event::Stopping) if matches!(before, Some((_, false))) => {
                    self.state().tell_of(Happening::Stopping, id)
                }
                Ok(last @ (Event::Ended(_) | Event::Forestalled)) => return Some(last),
                Err(error) if error.kind() != ErrorKind::InvalidData => return None,
                _ => {}
            }
        }
    }

    pub(super) fn finish(self: &Arc<Self>, state: &mut State, id: &ContainerId, ending: Ending) {
        // A list and no recursion, because a chain of jobs that run after each other may be long.
        let mut ended = vec![(id.clone(), ending)];
        while let Some((id, ending)) = ended.pop() {
            let succeeded = ending.is_success();
            self.record_end(state, &id, ending);
            ended.extend(self.release_dependents(state, &id, succeeded));
        }
        self.upkeep.notify_one();
        self.admit(state);
    }

    fn record_end(&self, state: &mut State, id: &ContainerId, ending: Ending) {
        let Some(Live { mut job, .. }) = state.take(id) else {
            return;
        };
        if job.pid.is_none()
            && job.admitted.is_some()
            && let Some(history) = self.history(&job)
        {
            // It ran while no agent was listening.
            (job.pid, job.started_at_ms) =
                (history.pid, history.made.map(|made| made.started_at_ms));
        }
        match ending.reason {
            Reason::Exited | Reason::Signalled | Reason::Killed | Reason::DependencyFailed => {
                tracing::debug!("container {id} ended with {}", ending.status())
            }
            reason => tracing::info!("container {id} of {} ended: {}", job.user, reason.name()),
        }
        self.account(state, &job, &ending);
        (state.events).tell_of(Happening::Finished, &job, Some(&ending));
        job.ending = Some(ending.into());
        state.finished.push_back(id.clone());
        self.save_finished(state, job);
        self.store.remove(&key(SPEC, id));
    }

    pub(super) fn save_finished(&self, state: &mut State, job: Job) {
        match self.store.put(&key(DONE, &job.id), &job) {
            Ok(_) => self.store.remove(&key(JOB, &job.id)),
            // The executor's record has the ending too, should we stop before there is room.
            Err(_) => drop(state.unsaved.insert(job.id.clone(), job)),
        }
    }

    pub fn job(&self, id: &ContainerId) -> Result<Job> {
        self.job_in(&self.state(), id)
    }

    pub(super) fn job_in(&self, state: &State, id: &ContainerId) -> Result<Job> {
        if let Some(job) = state
            .live
            .get(id)
            .map(|live| &live.job)
            .or(state.unsaved.get(id))
        {
            return Ok(job.clone());
        }
        let unknown = || {
            NotFound.because(format!("there is no container {id}, or its record has expired; `nodeward ps --all` lists them"))
        };
        self.store.get(&key(DONE, id))?.ok_or_else(unknown)
    }

    /// The ids of a service's containers that have not ended.
    pub fn unfinished(&self, service: Service) -> Vec<ContainerId> {
        let state = self.state();
        let jobs = state.live.values().map(|live| &live.job);
        jobs.filter(|job| job.service == service)
            .map(|job| job.id.clone())
            .collect()
    }

    /// Gives a container, or all of them, a moment to get from admitted to started, so that one that
    /// is shown as running has its PID.
    pub async fn settle(&self, id: Option<&ContainerId>) {
        let starting = |live: &Live| {
            (live.job.admitted.is_some() && live.started.is_none()).then(|| live.news())
        };
        let starting: Vec<_> = match id {
            Some(id) => self
                .state()
                .live
                .get(id)
                .and_then(|live| starting(live))
                .into_iter()
                .collect(),
            None => self
                .state()
                .live
                .values()
                .filter_map(|live| starting(live))
                .collect(),
        };
        let all_started = async {
            for mut news in starting {
                let _ = news.changed().await;
            }
        };
        let _ = tokio::time::timeout(SETTLING_TIME, all_started).await;
    }

    /// Asks a running container's monitor for its I/O, GPU and scratch figures.
    pub async fn measure(&self, id: &ContainerId) -> Option<Gauges> {
        let (measurer, answer) = tokio::sync::oneshot::channel();
        self.with_live(id, |live| {
            live.started.as_ref()?;
            live.measurers.retain(|other| !other.is_closed());
            if live.measurers.is_empty() {
                live.send(Command::Measure);
            }
            live.measurers.push(measurer);
            Some(())
        })??;
        tokio::time::timeout(MEASURING_TIME, answer)
            .await
            .ok()?
            .ok()
    }

    /// Waits until nothing is left of the container.
    pub async fn wait(&self, id: &ContainerId) -> Result<Ending> {
        if let Some(mut changes) = self.changes(id) {
            while changes.changed().await.is_ok() {}
        }
        Ok(*self.job(id)?.ending.context("the job has no ending")?)
    }

    /// Cancels a queued job, or starts the stop sequence of a running one.
    pub fn stop(self: &Arc<Self>, id: &ContainerId) {
        let state = &mut *self.state();
        let Some(live) = state.live.get_mut(id) else {
            return;
        };
        if live.job.admitted.is_none() {
            self.finish(state, id, cancelled());
        } else if !std::mem::replace(&mut live.job.stop_asked, true) {
            let _ = self.store.put(&key(JOB, id), &live.job);
            live.send(Command::Stop);
        }
    }

    /// Holds a local job that is being stopped against its owner's will to its pool's cap on the grace.
    pub fn cap_grace(&self, id: &ContainerId) {
        let plan = self.state().scheduler.plan().clone();
        self.with_live(id, |live| {
            let job = &mut live.job;
            let cap = plan.grace_cap(job.pool.as_ref()?);
            if job.limits.grace <= cap || job.stop_grace.is_some() {
                return None;
            }
            if job.stop_asked {
                job.stop_grace = Some(cap);
                // If this fails, the monitor keeps the time all the same.
                let _ = self.store.put(&key(JOB, id), job);
                // A monitor from before an upgrade knows no other way to shorten a stop.
                live.send(Command::Preempt(cap));
            } else if job.end_signalled {
                live.send(Command::LimitGrace(cap));
            }
            Some(())
        });
    }

    /// Cancels a queued job, unless the journal cannot take that: it would run after a restart.
    pub fn cancel(self: &Arc<Self>, id: &ContainerId) -> Result<()> {
        if let Some(mut job) = self.with_live(id, |live| live.job.clone()) {
            job.stop_asked = true;
            (self.store.put(&key(JOB, id), &job))
                .with_context(|| format!("job {id} was not cancelled"))?;
        }
        self.stop(id);
        Ok(())
    }

    /// Waits until a stop, or a signal that ends a process, would survive a power cut. A running job
    /// gets either even if this fails, because it may be what is filling the disk.
    pub async fn confirm_stop(&self, id: &ContainerId) -> Result<()> {
        let confirm = async {
            let live = self.with_live(id, |live| self.store.put(&key(JOB, id), &live.job));
            live.transpose()?;
            if let Some(job) = self.state().unsaved.get(id) {
                self.store.put(&key(DONE, id), job)?;
            }
            self.store.sync().await
        };
        confirm.await.with_context(|| {
            format!("{id} was told to stop, but may go on or run again if the agent restarts; see to the disk, and repeat this")
        })
    }

    /// Signals a running container.
    pub fn signal(&self, id: &ContainerId, signal: i32) -> Result<()> {
        let sent = self.with_live(id, |live| {
            live.job.admitted.as_ref()?;
            if ends_a_process(signal) && !std::mem::replace(&mut live.job.end_signalled, true) {
                let _ = self.store.put(&key(JOB, id), &live.job);
            }
            live.send(Command::Signal(signal));
            Some(())
        });
        sent.flatten().ok_or_else(|| {
            TooLate.because(format!(
                "container {id} is not running, so it takes no signal"
            ))
        })
    }

    /// Refuses if [`Self::attach`] would come too late.
    pub fn require_attachable(&self, id: &ContainerId) -> Result<()> {
        let waiting = self.with_live(id, |live| live.client_due).flatten();
        waiting.map(drop).ok_or_else(|| {
            TooLate.because(format!(
                "job {id} is not waiting for a `run`; read its logs"
            ))
        })
    }

    /// Keeps a `run`'s socket for the job's monitor. If that is too late the socket closes, and `run`
    /// falls back on the logs.
    pub fn attach(&self, id: &ContainerId, client: Client) {
        let state = &mut *self.state();
        if let Some(reason) = state
            .live
            .get(id)
            .and_then(|live| self.wait_reason(state, &live.job, &mut None))
            // That takes a moment, and is no news.
            .filter(|reason| reason != super::view::CHECKING_GPUS)
        {
            let _ = Channel::new(&client.socket).send(&Event::Waiting(reason));
        }
        if let Some(live) = state
            .live
            .get_mut(id)
            .filter(|live| live.client_due.is_some())
        {
            live.client = Some(client.into());
            live.mail.notify_one();
        }
    }

    pub fn log_length(&self, id: &ContainerId, stream: Stream) -> u64 {
        stream.logged(&self.executor.folder, id)
    }

    /// The next piece of a log and where it starts, which is past `offset` if output was dropped.
    /// With `follow`, waits for more, and returns nothing only when the container has ended.
    pub async fn read_log(
        self: &Arc<Self>,
        id: &ContainerId,
        stream: Stream,
        offset: u64,
        follow: bool,
    ) -> Result<(u64, Vec<u8>)> {
        loop {
            let changes = self.changes(id).filter(|_| follow);
            let logged = Stream::BOTH
                .map(|stream| self.log_length(id, stream))
                .iter()
                .sum();
            let (node, name) = (self.clone(), id.clone());
            let read = move || logs::read(&node.executor.folder, &name, stream, offset, LOG_CHUNK);
            let piece = tokio::task::spawn_blocking(read)
                .await?
                .with_context(|| format!("cannot read the log of {id}"))?;
            let Some(mut changes) = changes.filter(|_| piece.1.is_empty()) else {
                return Ok(piece);
            };
            self.with_live(id, |live| {
                live.started
                    .is_some()
                    .then(|| live.send(Command::WatchOutput(logged)))
            });
            let _ = changes.changed().await;
        }
    }
}
