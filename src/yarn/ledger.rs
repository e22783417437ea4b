//! What this node has promised YARN, which must outlive the agent: its id, keys, applications,
//! containers and used tokens. The ledger does no I/O; it lists the records that each change touched.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::{Result, bail};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::delegation::{Held, Tokens};
use super::entry::{Again, Contexts, Entry, Phase};
use super::gate::Keys;
use super::outcome::Outcome;
use super::proto::{
    AppId, AttemptId, ContainerId, Grant, LaunchContext, LogContext, Packed, Resize, Retry,
    UploadReport,
};
use crate::hadoop::shuffle;
use crate::hadoop::token::MasterKey;

/// The start of every key of ours in the node's store.
pub const PREFIX: &str = "yarn/";
/// For this long, as in Hadoop, stopping a forgotten container still succeeds.
const REMEMBER_MS: i64 = 600_000;

/// The name and ports by which the cluster knows this node.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Whereabouts {
    pub host: String,
    pub rpc: Option<u16>,
    pub web: Option<u16>,
    pub shuffle: Option<u16>,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct App {
    pub id: AppId,
    pub submitter: String,
    pub acls: BTreeMap<i32, String>,
    pub logs: LogContext,
    /// Set while the application may have map outputs here.
    pub shuffle_secret: Option<Vec<u8>>,
    #[serde(default)]
    pub tokens: Held,
    /// By attempt, the key of the NM token that it last started a container with.
    pinned: Vec<(i32, MasterKey)>,
    pub ended_at_ms: Option<i64>,
    pub stage: Stage,
    pub uploaded: bool,
    /// Its upload has been reported as failed, so a drain does not wait for it.
    #[serde(skip)]
    pub upload_failed: bool,
    /// Shared by the application's containers; exclusive while its files are uploaded or removed.
    #[serde(skip)]
    pub in_use: Arc<tokio::sync::RwLock<()>>,
}

#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub enum Stage {
    #[default]
    HasFiles,
    HasLogs,
}

#[derive(Default)]
pub struct Ledger {
    pub node: Whereabouts,
    pub keys: Keys,
    pub apps: BTreeMap<AppId, App>,
    pub containers: BTreeMap<ContainerId, Entry>,
    /// The bytes in each submitter's cache, least recently used first.
    pub caches: Vec<(String, u64)>,
    /// For the next heartbeat.
    pub uploads: Vec<UploadReport>,
    pub increased: Vec<Resize>,
    /// How many opportunistic containers the ResourceManager lets wait here.
    pub queue_limit: Option<i32>,
    /// What the ResourceManager last sent, for applications that are yet to come here.
    pub renewed_tokens: BTreeMap<AppId, Tokens>,
    /// Forgotten containers, and until when their tokens must be refused.
    spent: BTreeMap<ContainerId, i64>,
    changes: Vec<(String, Option<Value>)>,
}

/// Launch contexts are large and seldom read again, so they stay in the store.
pub const CONTEXTS: &str = "yarn/launch/";

pub fn context_key(id: ContainerId, number: u32) -> String {
    format!("{CONTEXTS}{id}/{number}")
}

fn key(kind: &str, name: impl std::fmt::Display) -> String {
    format!("{PREFIX}{kind}/{name}")
}

fn put(
    kind: &str,
    name: impl std::fmt::Display,
    value: &impl Serialize,
) -> (String, Option<Value>) {
    (
        key(kind, name),
        Some(serde_json::to_value(value).expect("no map has a key that is not text")),
    )
}

impl Ledger {
    /// Takes back one stored record.
    pub fn restore(&mut self, key: &str, value: Value) -> Result<()> {
        match key.split('/').nth(1).unwrap_or_default() {
            "node" => self.node = serde_json::from_value(value)?,
            "caches" => self.caches = serde_json::from_value(value)?,
            "keys" => self.keys = serde_json::from_value(value)?,
            "app" => self
                .apps
                .extend([serde_json::from_value(value).map(|app: App| (app.id, app))?]),
            "container" => {
                let entry: Entry = serde_json::from_value(value)?;
                self.containers.insert(entry.grant.id, entry);
            }
            "spent" => self
                .spent
                .extend([serde_json::from_value::<(ContainerId, i64)>(value)?]),
            _ => bail!("this version does not know that kind of record"),
        }
        Ok(())
    }

    /// The records to write, or with `None` to remove, in order.
    pub fn take_changes(&mut self) -> Vec<(String, Option<Value>)> {
        std::mem::take(&mut self.changes)
    }

    pub fn set_node(&mut self, node: Whereabouts) {
        if self.node != node {
            self.changes.push(put("node", "id", &node));
            self.node = node;
        }
    }

    pub fn roll_keys(&mut self, container_key: Option<MasterKey>, caller_key: Option<MasterKey>) {
        let before = self.keys.clone();
        container_key
            .into_iter()
            .for_each(|key| self.keys.containers.roll(key));
        caller_key
            .into_iter()
            .for_each(|key| self.keys.callers.roll(key));
        if self.keys != before {
            self.changes.push(put("keys", "all", &self.keys));
        }
    }

    pub fn pinned_key(&self, attempt: AttemptId) -> Option<&MasterKey> {
        let mut pinned = self.apps.get(&attempt.app)?.pinned.iter();
        pinned.find_map(|(number, key)| (*number == attempt.number).then_some(key))
    }

    pub fn is_spent(&self, id: ContainerId) -> bool {
        self.spent.contains_key(&id)
    }

    /// Enters a container that `attempt` started, with an NM token under `key`.
    pub fn admit(
        &mut self,
        grant: Grant,
        context: &Packed<LaunchContext>,
        call: String,
        attempt: i32,
        key: &MasterKey,
    ) {
        let id = grant.id;
        let app = self.apps.entry(id.app()).or_insert_with(|| App {
            id: id.app(),
            submitter: grant.submitter.clone(),
            acls: context.0.acls.clone(),
            logs: grant.logs.clone(),
            ..App::default()
        });
        let new_tokens = app
            .tokens
            .note(&context.0, self.renewed_tokens.get(&app.id));
        let pin = (attempt, key.clone());
        let job_token = context.0.service_data.get(super::SHUFFLE);
        let secret = job_token
            .and_then(|token| shuffle::secret(token).ok())
            .or(app.shuffle_secret.clone());
        if app.ended_at_ms.take().is_some()
            || !app.pinned.contains(&pin)
            || app.shuffle_secret != secret
            || new_tokens
        {
            app.pinned.retain(|(number, _)| *number != attempt);
            app.pinned.push(pin);
            (app.shuffle_secret, app.stage, app.uploaded) = (secret, Stage::HasFiles, false);
            app.upload_failed = false;
            self.changes.push(put("app", app.id, app));
        }
        let entry = Entry::new(grant, call);
        self.changes.extend([
            put("launch", format!("{id}/0"), context),
            put("container", id, &entry),
        ]);
        self.containers.insert(id, entry);
    }

    /// A container that has not finished.
    pub fn live(&self, id: ContainerId) -> Option<&Entry> {
        self.containers
            .get(&id)
            .filter(|entry| entry.outcome.is_none())
    }

    /// Changes a container that has not finished, and drops the launch contexts that it is done with.
    pub fn change<T>(&mut self, id: ContainerId, act: impl FnOnce(&mut Entry) -> T) -> Option<T> {
        let entry = self
            .containers
            .get_mut(&id)
            .filter(|entry| entry.outcome.is_none())?;
        let (mut dropped, acted) = (entry.kept_contexts(), act(entry));
        dropped.retain(|number| !entry.kept_contexts().contains(number));
        self.changes.push(put("container", id, entry));
        self.changes.extend(
            dropped
                .into_iter()
                .map(|number| (context_key(id, number), None)),
        );
        Some(acted)
    }

    /// Notes that the node has the container. Tells whether a stop was asked for meanwhile.
    pub fn started(&mut self, id: ContainerId) -> bool {
        if self
            .live(id)
            .is_some_and(|entry| entry.phase != Phase::Running)
        {
            self.change(id, |entry| entry.phase = Phase::Running);
        }
        self.live(id)
            .is_some_and(|entry| entry.stop.is_some() || entry.next.is_some())
    }

    /// Asks for a stop; the first reason stands. Tells whether there are processes to stop.
    pub fn stop(&mut self, id: ContainerId, outcome: Outcome) -> bool {
        let running = self.change(id, |entry| {
            match entry.is_launched() {
                true => drop(entry.stop.get_or_insert(outcome)),
                false => entry.outcome = Some(outcome),
            }
            entry.phase == Phase::Running
        });
        running == Some(true)
    }

    pub fn finish(&mut self, id: ContainerId, outcome: Outcome) {
        self.change(id, |entry| entry.outcome = Some(outcome));
    }

    pub fn go_again(
        &mut self,
        id: ContainerId,
        status: i32,
        retry: &Retry,
        now_ms: i64,
    ) -> Option<Again> {
        self.live(id)
            .filter(|entry| status > 0 || entry.next.is_some())?;
        self.change(id, |entry| entry.go_again(status, retry, now_ms))?
    }

    /// After a launch has failed. Tells whether there is an earlier context to try.
    pub fn roll_back_unstarted(&mut self, id: ContainerId) -> bool {
        self.go_again(id, 1, &Retry::default(), 0).is_some()
    }

    /// Makes `context` the container's next. Tells whether there are processes to stop first.
    pub fn upgrade(
        &mut self,
        id: ContainerId,
        context: &Packed<LaunchContext>,
        commit: bool,
    ) -> bool {
        let Some(latest) = self
            .live(id)
            .and_then(|entry| entry.kept_contexts().into_iter().max())
        else {
            return false;
        };
        self.changes
            .push(put("launch", format!("{id}/{}", latest + 1), context));
        let running = self.change(id, |entry| {
            let previous = (!commit).then_some(entry.contexts.current);
            (entry.next, entry.upgrading) = (
                Some(Contexts {
                    current: latest + 1,
                    previous,
                }),
                false,
            );
            entry.phase == Phase::Running
        });
        running == Some(true)
    }

    /// Notes that the ResourceManager has had these statuses.
    pub fn delivered(&mut self, finished: &[ContainerId], now_ms: i64) {
        for &id in finished {
            if let Some(entry) = self.containers.get_mut(&id) {
                entry.delivered = true;
            }
            if self
                .apps
                .get(&id.app())
                .is_none_or(|app| app.ended_at_ms.is_some())
            {
                self.forget(id, now_ms);
            }
        }
    }

    /// Drops a finished container, and keeps just enough to refuse its token.
    pub fn forget(&mut self, id: ContainerId, now_ms: i64) {
        if let Some(entry) = self
            .containers
            .get(&id)
            .filter(|entry| entry.outcome.is_some())
        {
            let until = entry.grant.expires_at_ms.max(now_ms + REMEMBER_MS);
            self.containers.remove(&id);
            self.spent.insert(id, until);
            self.changes
                .extend([put("spent", id, &(id, until)), (key("container", id), None)]);
        }
    }

    pub fn expire_tokens(&mut self, now_ms: i64) {
        let expired = self.spent.extract_if(.., |_, until| *until < now_ms);
        self.changes
            .extend(expired.map(|(id, _)| (key("spent", id), None)));
    }

    /// Marks an application as ended, and gives its unfinished containers. `None` if it is not active.
    pub fn end_app(&mut self, id: AppId, now_ms: i64) -> Option<Vec<ContainerId>> {
        let app = self
            .apps
            .get_mut(&id)
            .filter(|app| app.ended_at_ms.is_none())?;
        app.ended_at_ms = Some(now_ms);
        app.pinned.clear();
        app.shuffle_secret = None;
        self.changes.push(put("app", id, app));
        let own: Vec<_> = self.containers_of(id).map(|entry| entry.grant.id).collect();
        own.iter()
            .for_each(|&container| self.forget(container, now_ms));
        Some(
            own.into_iter()
                .filter(|container| self.containers.contains_key(container))
                .collect(),
        )
    }

    pub fn change_app(&mut self, id: AppId, act: impl FnOnce(&mut App)) {
        if let Some(app) = self.apps.get_mut(&id) {
            act(app);
            self.changes.push(put("app", id, app));
        }
    }

    pub fn containers_of(&self, app: AppId) -> impl Iterator<Item = &Entry> {
        let first = ContainerId {
            attempt: AttemptId {
                app,
                number: i32::MIN,
            },
            number: i64::MIN,
        };
        let from_there = self.containers.range(first..).map(|(_, entry)| entry);
        from_there.take_while(move |entry| entry.grant.id.app() == app)
    }

    /// Notes the size of a submitter's cache, and whether it has just been `used`.
    pub fn note_cache(&mut self, submitter: &str, bytes: u64, used: bool) {
        let at = self.caches.iter().position(|(name, _)| name == submitter);
        at.map(|at| self.caches.remove(at));
        if bytes > 0 {
            let at = at.filter(|_| !used).unwrap_or(self.caches.len());
            self.caches.insert(at, (submitter.into(), bytes));
        }
        self.changes.push(put("caches", "all", &self.caches));
    }

    pub fn forget_caches(&mut self) {
        self.caches.clear();
        self.changes.push((key("caches", "all"), None));
    }

    pub fn remove_app(&mut self, id: AppId) {
        self.apps.remove(&id);
        self.changes.push((key("app", id), None));
    }

    /// Whether any application counts on finding this node where it was.
    pub fn is_in_use(&self) -> bool {
        self.unfinished().next().is_some() || self.has_map_outputs()
    }

    pub fn has_map_outputs(&self) -> bool {
        self.apps.values().any(|app| app.shuffle_secret.is_some())
    }

    pub fn active_apps(&self) -> Vec<AppId> {
        let active = self.apps.values().filter(|app| app.ended_at_ms.is_none());
        active.map(|app| app.id).collect()
    }

    pub fn unfinished(&self) -> impl Iterator<Item = &Entry> {
        self.containers
            .values()
            .filter(|entry| entry.outcome.is_none())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn admit(ledger: &mut Ledger, number: i64) -> ContainerId {
        let id = ContainerId::of(1, number);
        let grant = Grant {
            id,
            expires_at_ms: 2 * REMEMBER_MS,
            ..Default::default()
        };
        let context = LaunchContext {
            commands: vec!["true".into()],
            ..Default::default()
        };
        ledger.admit(
            grant,
            &Packed(context),
            "call".into(),
            1,
            &MasterKey {
                id: 9,
                bytes: vec![1],
            },
        );
        id
    }

    fn stored(ledger: &mut Ledger) -> BTreeMap<String, Value> {
        let latest: BTreeMap<_, _> = ledger.take_changes().into_iter().collect();
        latest
            .into_iter()
            .filter_map(|(key, value)| Some((key, value?)))
            .collect()
    }

    #[test]
    fn every_stage_of_a_container_survives_a_restart() {
        let mut ledger = Ledger::default();
        let [waiting, stopping, finished, forgotten] =
            [1, 2, 3, 4].map(|number| admit(&mut ledger, number));
        ledger.started(stopping);
        assert!(ledger.stop(stopping, Outcome::new(-105, "")));
        ledger.stop(stopping, Outcome::new(-106, ""));
        ledger.finish(finished, Outcome::new(3, ""));
        ledger.finish(forgotten, Outcome::new(0, ""));
        ledger.forget(forgotten, 0);

        let mut again = Ledger::default();
        let mut records = stored(&mut ledger);
        let contexts = records.extract_if(.., |key, _| key.starts_with(CONTEXTS));
        let contexts: Vec<_> = contexts.map(|(key, _)| key).collect();
        assert_eq!(contexts, [waiting, stopping].map(|id| context_key(id, 0)));
        for (key, value) in records {
            again.restore(&key, value).unwrap();
        }
        assert_eq!(again.containers[&stopping].phase, Phase::Running);
        assert_eq!(
            again.containers[&stopping].stop,
            Some(Outcome::new(-105, ""))
        );
        assert_eq!(again.containers[&finished].status().exit_status, 3);
        assert!(again.is_spent(forgotten));
        assert_eq!(again.pinned_key(waiting.attempt).unwrap().id, 9);
    }

    #[test]
    fn nothing_stays_stored_once_the_tokens_have_expired() {
        let mut ledger = Ledger::default();
        let [done, running] = [1, 2].map(|number| admit(&mut ledger, number));
        ledger.stop(done, Outcome::new(-105, ""));
        ledger.started(running);
        assert_eq!(ledger.end_app(done.app(), 0), Some(vec![running]));
        ledger.finish(running, Outcome::new(-107, ""));
        ledger.delivered(&[running], 0);
        ledger.remove_app(done.app());
        ledger.expire_tokens(2 * REMEMBER_MS);
        assert!(ledger.is_spent(done) && ledger.is_spent(running));
        ledger.expire_tokens(2 * REMEMBER_MS + 1);
        assert_eq!(stored(&mut ledger), BTreeMap::new());
    }
}
