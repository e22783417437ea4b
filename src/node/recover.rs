//! Starts the node from what is on the disk. A first start is a recovery with nothing to recover.

use std::sync::Arc;

use anyhow::Result;
use tokio::sync::watch;
use tokio::time::Instant;

use super::admit::TOKENS_KEPT;
use super::gather::GATHERED;
use super::job::{Admitted, DONE, JOB, Job, SPEC, key};
use super::labels::{ADMINISTERED_COPY, administered, copy_administered};
use super::life::cancelled;
use super::report::DRAIN;
use super::upkeep::LAST_NUMBER;
use super::{ExecutorLink, Health, Node, NodeReport, State, Store};
use crate::container::{ContainerId, Ending, Reason};
use crate::executor::protocol::{Configured, Request};
use crate::executor::record::Record;
use crate::executor::state::{AgentFolders, RECORDS};

impl Node {
    pub async fn start(folders: AgentFolders) -> Result<Arc<Self>> {
        let executor = ExecutorLink {
            folder: folders.executor,
        };
        let (store, damage) = Store::open(folders.own)?;
        let Configured {
            in_force: tree,
            refusal,
        } = executor
            .ask(&Request::Configure {
                agent_starting: true,
            })
            .await?;
        let (administered, administered_lost, unreadable) = match administered(store.folder()) {
            Ok(set) => {
                copy_administered(&store, set.as_deref());
                (set, false, None)
            }
            Err(error) => {
                // Not the config's list, from which the administrator may have removed some.
                let copy: Option<Vec<String>> = store.get(ADMINISTERED_COPY)?;
                let (is_lost, instead) = match copy {
                    Some(_) => (false, "the last good labels stay in force"),
                    None => (true, "the administrator's labels are missing"),
                };
                let problem = format!(
                    "{error:#}; {instead} until `nodeward labels add` or `reset` stores them anew"
                );
                (Some(copy.unwrap_or_default()), is_lost, Some(problem))
            }
        };
        let report = NodeReport {
            health: Health::at_start(&tree.config),
            config: tree.config,
            capacity: tree.capacity,
            placement: tree.placement,
            gpu: None,
            hardware_labels: Vec::new(),
            administered,
            administered_lost,
            gathered: store.get(GATHERED)?.unwrap_or_default(),
            labels_read: false,
            drain: store.get(DRAIN)?,
            executor_down_since: None,
        };
        let node = Arc::new(Self {
            state: Default::default(),
            store,
            executor,
            reports: watch::Sender::new(report.into()),
            boot_id: tree.boot_id.into(),
            started_at: Instant::now(),
            fqdn: Default::default(),
            label_turns: Default::default(),
            latest_sample: Default::default(),
            upkeep: Default::default(),
            survey_wanted: Default::default(),
            queue_changed: Default::default(),
            pools_adopted: Default::default(),
        });
        node.note_refused_config(refusal.as_deref());
        node.set_problem("journal", damage);
        node.set_problem("labels: stored", unreadable);
        node.recover(&mut node.state())?;
        tokio::spawn(node.clone().check_health());
        tokio::spawn(node.clone().gather_labels());
        tokio::spawn(node.clone().keep_stock());
        tokio::spawn(node.clone().keep_up());
        tokio::spawn(node.clone().keep_calendar());
        tokio::spawn(node.clone().keep_pools());
        Ok(node)
    }

    fn stored_ids(&self, prefix: &str) -> impl Iterator<Item = ContainerId> {
        let keys = self.store.keys(prefix).into_iter();
        keys.filter_map(move |key| key[prefix.len()..].parse().ok())
    }

    fn recover(self: &Arc<Self>, state: &mut State) -> Result<()> {
        let is_stored = |prefix, id: &ContainerId| self.store.size_of(&key(prefix, id)).is_some();
        self.adopt_pools(state, self.accepted_pools(&self.report().config)?);
        self.resize_queue(state, &self.report());
        self.recall_usage(state)?;
        state.finished = self.stored_ids(DONE).collect();
        for id in state
            .finished
            .iter()
            .rev()
            .take(TOKENS_KEPT)
            .rev()
            .cloned()
            .collect::<Vec<_>>()
        {
            self.store
                .get(&key(DONE, &id))?
                .inspect(|job| state.remember_token(job));
        }

        let mut jobs: Vec<Job> = Vec::new();
        for id in self.stored_ids(JOB) {
            match is_stored(DONE, &id) {
                true => self.store.remove(&key(JOB, &id)),
                false => jobs.extend(self.store.get(&key(JOB, &id))?),
            }
        }
        for id in self.stored_ids(SPEC).filter(|id| !is_stored(JOB, id)) {
            self.store.remove(&key(SPEC, &id));
        }
        // Damage to the journal can hide that a job was admitted, or hide the job altogether. The
        // executor's records still tell, so that nothing runs unwatched or twice.
        let records = self.executor.folder.names(RECORDS)?;
        let records: std::collections::HashSet<ContainerId> =
            records.iter().flat_map(|name| name.parse()).collect();
        for job in jobs
            .iter_mut()
            .filter(|job| job.admitted.is_none() && records.contains(&job.id))
        {
            let known = self.job_from_record(&job.id);
            if let Some(known) = known.filter(|known| known.attempt >= job.attempt) {
                (job.admitted, job.attempt) = (known.admitted, known.attempt);
            }
        }
        let unknown = records
            .iter()
            .filter(|id| !is_stored(DONE, id) && !is_stored(JOB, id));
        jobs.extend(unknown.filter_map(|id| self.job_from_record(id)));

        let ids = records
            .iter()
            .chain(&state.finished)
            .chain(jobs.iter().map(|job| &job.id));
        state.last_number = ids
            .filter_map(ContainerId::number)
            .chain(self.store.get(LAST_NUMBER)?)
            .max()
            .unwrap_or(0);

        jobs.sort_by_key(|job| job.id.number());
        let mut endings = Vec::new();
        for job in jobs {
            let spec_bytes = self.store.size_of(&key(SPEC, &job.id));
            match (&job.admitted, spec_bytes) {
                (Some(_), _) => drop(tokio::spawn(self.clone().follow(job.id.clone(), false))),
                (None, _) if job.stop_asked => endings.push((job.id.clone(), cancelled())),
                (None, Some(_)) => {}
                (None, None) => {
                    let why = "its record in the journal was damaged; submit it again";
                    endings.push((job.id.clone(), Ending::without_status(Reason::Lost, why)))
                }
            }
            state.add(job, spec_bytes.unwrap_or(0));
        }
        self.review_all(state);
        // Out of the queue first: each ending lets the queue move.
        for number in endings.iter().flat_map(|(id, _)| id.number()) {
            state.scheduler.set_ready(number, false);
        }
        // The last agent may have stopped between a job's end and what follows from it.
        let awaited = state
            .dependents
            .keys()
            .filter(|id| !state.live.contains_key(id));
        for id in Vec::from_iter(awaited.cloned()) {
            let ending = self.job_in(state, &id).ok().and_then(|job| job.ending);
            let succeeded = ending.is_some_and(|ending| ending.is_success());
            for (other, ending) in self.release_dependents(state, &id, succeeded) {
                self.finish(state, &other, ending);
            }
        }
        for (id, ending) in endings {
            self.finish(state, &id, ending);
        }
        self.admit(state);
        Ok(())
    }

    fn job_from_record(&self, id: &ContainerId) -> Option<Job> {
        let history = Record::peek(&self.executor.folder, RECORDS, id.as_str())?;
        let made = history.made?;
        Some(Job {
            submitted_at_ms: made.started_at_ms,
            attempt: history.attempt,
            admitted: Some(Box::new(Admitted {
                boot_id: made.boot_id.into(),
                grant: made.grant,
                at_ms: made.started_at_ms,
            })),
            ..Job::new(
                id.clone(),
                made.service,
                made.uid.to_string(),
                made.uid,
                made.limits,
            )
        })
    }
}
