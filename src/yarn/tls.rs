//! The TLS servers of the web and shuffle ports, kept up to date with the keystore.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};

use super::{EXECUTOR_TIME, executor_within};
use crate::executor::protocol::Request;
use crate::hadoop::ssl::{Material, Servers};
use crate::node::Node;

/// The longest that a connection waits for a keystore which is being read again.
const PATIENCE: Duration = Duration::from_secs(2);

pub struct Tls {
    node: Arc<Node>,
    loaded: Mutex<Loaded>,
}

struct Loaded {
    servers: Arc<Servers>,
    fingerprint: Vec<u8>,
    interval: Option<Duration>,
    /// `None` while the files are being read.
    checked_at: Option<Instant>,
}

impl Loaded {
    /// The executor opens the keystore, which need not be the agent's to read.
    async fn unless(node: &Node, known: Vec<u8>) -> Result<Option<Loaded>> {
        let request = Request::Tls { known };
        let material: Option<Material> =
            executor_within(EXECUTOR_TIME, node.executor().ask(&request)).await?;
        let load = |material: Material| {
            Ok(Loaded {
                servers: material.servers()?.into(),
                fingerprint: material.fingerprint,
                interval: material.reload_interval,
                checked_at: Some(Instant::now()),
            })
        };
        material.map(load).transpose()
    }
}

impl Tls {
    pub async fn load(node: Arc<Node>) -> Result<Tls> {
        let loaded = Loaded::unless(&node, Vec::new()).await?;
        let loaded = Mutex::new(loaded.context("the executor gave no keystore")?);
        Ok(Tls { node, loaded })
    }

    /// For a new connection. The first after each reload interval has the files read again, so an
    /// idle node reads nothing.
    pub async fn servers(self: &Arc<Self>) -> Arc<Servers> {
        let due = {
            let loaded = &mut *self.loaded();
            let interval = loaded.interval.unwrap_or(Duration::MAX);
            loaded.checked_at.take_if(|at| at.elapsed() >= interval)
        };
        if due.is_some() {
            let _ = tokio::time::timeout(PATIENCE, tokio::spawn(self.clone().reload())).await;
        }
        self.loaded().servers.clone()
    }

    async fn reload(self: Arc<Self>) {
        let known = self.loaded().fingerprint.clone();
        let outcome = Loaded::unless(&self.node, known).await;
        let problem = (outcome.as_ref().err())
            .map(|error| format!("TLS keeps its old certificate: {error:#}"));
        self.node.set_problem("yarn tls", problem);
        match outcome {
            Ok(Some(new)) => {
                *self.loaded() = new;
                tracing::info!("YARN: TLS has taken up the changed keystore");
            }
            _ => self.loaded().checked_at = Some(Instant::now()),
        }
    }

    fn loaded(&self) -> MutexGuard<'_, Loaded> {
        self.loaded.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
