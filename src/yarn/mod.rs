//! The YARN front end: this host as a node of an unmodified ResourceManager.
//!
//! `tracker` calls the ResourceManager, and `manager` answers ApplicationMasters. Both act through
//! `life`, which hands containers to the node and their files to a `worker`, and all that must
//! survive a restart is in the `ledger`. `shuffle` and `web` serve files that workers open for them.

mod advice;
mod announce;
mod apps;
mod attributes;
mod changes;
mod delegation;
mod entry;
mod environment;
mod gate;
mod kerberos;
mod keys;
mod ledger;
mod life;
mod link;
mod manager;
mod meter;
mod orders;
mod outcome;
mod ports;
mod proto;
mod room;
mod settings;
mod shuffle;
mod tls;
mod tracker;
mod web;
mod worker;
mod workers;

use std::collections::BTreeSet;
use std::sync::{Arc, LazyLock, Mutex, PoisonError};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use tokio::sync::{Notify, watch};
use tokio::task::JoinSet;

pub use apps::LOG_ROOT_VERB;
pub use kerberos::within_kdc_time;
pub use keys::{Key, Verdict};
pub use settings::Settings;
pub use web::SignIn;
pub use worker::{make_log_root, read_url, work};

use crate::executor::protocol::Request;
use crate::node::{Node, NodeReport, Store};
use entry::Entry;
use ledger::{Ledger, Whereabouts};
use proto::{ContainerId, NodeId};

/// The ResourceManager may demand a least version, and compares it as one of Hadoop's.
const HADOOP_VERSION: &str = "3.5.0";
/// Without Kerberos a caller just states its name; Hadoop's services expect the NodeManager's.
const DAEMON_USER: &str = "yarn";
const SHUFFLE: &str = "mapreduce_shuffle";

static BOOT: LazyLock<String> =
    LazyLock::new(|| procfs::sys::kernel::random::boot_id().unwrap_or_default());

const HOUSEKEEPING: Duration = Duration::from_secs(5);
const KEEP_WORKERS: Duration = Duration::from_secs(10);
const KEEP_OUTPUTS_OPEN: Duration = Duration::from_secs(60);
const UNREGISTER_TIME: Duration = Duration::from_secs(2);
const VACATE_TIME: Duration = Duration::from_secs(10);
const EXECUTOR_TIME: Duration = Duration::from_secs(60);

struct Yarn {
    node: Arc<Node>,
    settings: Settings,
    /// Under Kerberos.
    login: Option<Arc<kerberos::Login>>,
    id: NodeId,
    http_port: u16,
    shuffle_port: Option<u16>,
    started_at_ms: i64,
    ledger: Mutex<Ledger>,
    workers: workers::Workers,
    shuffle: shuffle::Shuffle,
    tls: Option<Arc<tls::Tls>>,
    /// The run of the ResourceManager whose grants are good, once it has accepted this node.
    rm_identifier: watch::Sender<Option<i64>>,
    /// A heartbeat is due.
    news: Notify,
    /// A container has finished or changed its size.
    room: watch::Sender<()>,
    /// Set once the node has made the root of the aggregated logs, or found it.
    log_root: tokio::sync::OnceCell<()>,
    /// Held while a container is resized.
    updating: tokio::sync::Mutex<()>,
}

/// The running front end.
pub struct Member {
    yarn: Arc<Yarn>,
    tasks: JoinSet<()>,
}

/// Takes back the last agent's containers, opens the ports, and begins to register.
pub async fn start(node: Arc<Node>, mut settings: Settings) -> Result<Member> {
    let ledger = restore(node.store());
    settings
        .warnings
        .iter()
        .for_each(|warning| tracing::warn!("YARN: {warning}"));
    ensure!(
        !ports::is_taken(&settings.localizer),
        "a NodeManager is running here, or something else listens on its {}: stop it first",
        settings.localizer
    );
    let rivals: Vec<String> =
        executor_within(EXECUTOR_TIME, node.executor().ask(&Request::Rivals)).await?;
    ensure!(
        rivals.is_empty(),
        "{} of the NodeManager's containers still run, such as {}: let them finish, or kill them",
        rivals.len(),
        rivals[0]
    );

    let (last, in_use) = (&ledger.node, ledger.is_in_use());
    let mut host = match node
        .report()
        .config
        .node
        .hostname
        .clone()
        .or(settings.hostname.clone())
    {
        Some(configured) => configured,
        None => node.hostname().await?,
    };
    if in_use && host != last.host && !last.host.is_empty() {
        tracing::warn!(
            "YARN: this node stays {} until the agent is restarted with no applications",
            last.host
        );
        host = last.host.clone();
    }
    let tls = match settings.tls.any() {
        true => Some(tls::Tls::load(node.clone()).await?.into()),
        false => None,
    };
    let (rpc_port, rpc) =
        ports::listen("yarn.nodemanager.address", &settings.bind, last.rpc, in_use)?;
    let (http_port, web) = ports::listen(
        &format!("yarn.nodemanager.{}", settings.web.address_key),
        &settings.web.bind,
        last.web,
        in_use,
    )?;
    let shuffle = settings
        .shuffle
        .as_ref()
        .map(|it| ports::listen("mapreduce.shuffle.port", it, last.shuffle, in_use))
        .transpose()?;
    let shuffle_port = shuffle.as_ref().map(|(port, _)| *port);

    let id = NodeId {
        host: host.clone(),
        port: rpc_port.into(),
    };
    let brief = worker::Brief {
        node: id.clone(),
        http_port,
        shuffle_port,
        host: std::mem::take(&mut settings.environment),
        hdfs_settings: std::mem::take(&mut settings.hdfs),
        downloads_at_once: settings.downloads_at_once,
    };
    let yarn = Arc::new(Yarn {
        workers: workers::Workers::new(node.clone(), brief),
        login: kerberos::Login::new(node.clone(), &settings, &host).map(Arc::new),
        shuffle: shuffle::Shuffle::new(),
        tls,
        node,
        settings,
        id,
        http_port,
        shuffle_port,
        started_at_ms: now_ms(),
        ledger: Mutex::new(ledger),
        rm_identifier: watch::Sender::new(None),
        news: Notify::new(),
        room: watch::Sender::new(()),
        log_root: Default::default(),
        updating: Default::default(),
    });
    let door = web::Door::new(&yarn).await?;
    let here = Whereabouts {
        host,
        rpc: Some(rpc_port),
        web: Some(http_port),
        shuffle: shuffle_port,
    };
    yarn.try_with(|ledger| ledger.set_node(here)).1?;
    yarn.node.store().sync().await?;
    yarn.resume();
    yarn.resume_retirements();

    let mut tasks = JoinSet::new();
    tasks.spawn(crate::hadoop::ipc::serve(rpc, yarn.clone()));
    tasks.spawn(tracker::Tracker::new(yarn.clone()).run());
    tasks.spawn(web::serve(web, yarn.clone(), door));
    if let Some((port, listener)) = shuffle {
        tasks.spawn(shuffle::serve(listener, port, yarn.clone()));
    }
    tasks.spawn(yarn.clone().watch_logs());
    tasks.spawn(yarn.clone().keep_house());
    Ok(Member { yarn, tasks })
}

fn restore(store: &Store) -> Ledger {
    let mut ledger = Ledger::default();
    let (contexts, others) = store
        .keys(ledger::PREFIX)
        .into_iter()
        .partition::<Vec<_>, _>(|key| key.starts_with(ledger::CONTEXTS));
    for key in others {
        if let Err(error) = store
            .get(&key)
            .and_then(|value| ledger.restore(&key, value.unwrap_or_default()))
        {
            tracing::warn!("ignoring the stored record {key}: {error:#}");
        }
    }
    let keys = |it: &Entry| {
        Vec::from_iter(
            it.kept_contexts()
                .into_iter()
                .map(|number| ledger::context_key(it.grant.id, number)),
        )
    };
    let needed = BTreeSet::from_iter(ledger.unfinished().flat_map(keys));
    contexts
        .iter()
        .filter(|&key| !needed.contains(key))
        .for_each(|key| store.remove(key));
    ledger
}

impl Member {
    /// For a clean stop. The node leaves the cluster only if it holds nothing of any application's.
    pub async fn stop(mut self) {
        self.tasks.shutdown().await;
        let yarn = &self.yarn;
        yarn.workers.dismiss_idle(Duration::ZERO);
        let empty =
            yarn.with(|ledger| ledger.containers.is_empty() && ledger.active_apps().is_empty());
        if empty && yarn.rm_identifier.borrow().is_some() {
            let mut link = link::Link::new(yarn);
            let unregister = async {
                for _ in &yarn.settings.trackers {
                    if tracker::unregister(yarn, &mut link).await.is_ok() {
                        break;
                    }
                }
            };
            let _ = tokio::time::timeout(UNREGISTER_TIME, unregister).await;
        }
        if empty {
            let _ = tokio::time::timeout(VACATE_TIME, yarn.vacate()).await;
        }
    }
}

impl Yarn {
    /// Uses the ledger. A change that cannot be stored still holds until the agent stops.
    fn with<T>(&self, act: impl FnOnce(&mut Ledger) -> T) -> T {
        let (result, stored) = self.try_with(act);
        if let Err(error) = stored {
            tracing::warn!("YARN: {error:#}");
        }
        result
    }

    /// Uses the ledger, and says whether what that changed reached the store.
    fn try_with<T>(&self, act: impl FnOnce(&mut Ledger) -> T) -> (T, Result<()>) {
        let mut ledger = self.ledger.lock().unwrap_or_else(PoisonError::into_inner);
        let (result, mut stored) = (act(&mut ledger), Ok(()));
        for (key, value) in ledger.take_changes() {
            match value {
                Some(value) => stored = self.node.store().put(&key, &value).and(stored),
                None => self.node.store().remove(&key),
            }
        }
        (result, stored)
    }

    /// Reads a container that has not finished.
    fn live<T>(&self, id: ContainerId, read: impl FnOnce(&Entry) -> T) -> Option<T> {
        self.with(|ledger| ledger.live(id).map(read))
    }

    /// Tells the tracker, and the containers that wait for room, that something has changed.
    fn announce(&self) {
        self.news.notify_one();
        self.room.send_replace(());
    }

    /// Whether the node is draining and has none of YARN's containers left.
    fn is_emptied(&self) -> bool {
        draining(&self.node.report()).is_some()
            && self.with(|ledger| ledger.unfinished().next().is_none())
    }

    async fn keep_house(self: Arc<Self>) {
        loop {
            tokio::time::sleep(HOUSEKEEPING).await;
            self.workers.dismiss_idle(KEEP_WORKERS);
            self.shuffle.close_idle(KEEP_OUTPUTS_OPEN);
            self.with(|ledger| ledger.expire_tokens(now_ms()));
        }
    }
}

/// Bounds a call to the executor, which may hang on a disk or on the look-up of a user.
async fn executor_within<T>(limit: Duration, call: impl Future<Output = Result<T>>) -> Result<T> {
    let answer = tokio::time::timeout(limit, call).await.ok();
    answer.with_context(|| {
        format!(
            "the executor gave no answer in {limit:?}; see `systemctl status nodeward-executor`"
        )
    })?
}

fn capacity(report: &NodeReport) -> room::Amounts {
    let offer = report.offer(crate::container::Service::Yarn, report.gpus().len());
    [
        (offer.memory().0 >> 20).cast_signed(),
        // Hadoop counts whole vcores, and can use no node that has none.
        offer.vcores().as_f64().max(1.0) as i64,
        offer.gpus() as i64,
    ]
}

/// Why the node should get no more containers, while it keeps those it has. Ill health is not
/// that: it is reported as such.
fn draining(report: &NodeReport) -> Option<String> {
    report
        .closed()
        .filter(|_| report.health.unhealthy.is_none())
}

/// Hadoop's times are signed.
fn now_ms() -> i64 {
    crate::units::now_ms().cast_signed()
}
