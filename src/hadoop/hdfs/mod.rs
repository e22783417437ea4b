//! Runs the HDFS library, and holds its connections to DataNodes to the configured protection.
//!
//! The library takes whatever protection a DataNode offers, and does not check the sequence numbers
//! of signed messages. It has no setting or hook for either, so its sockets are tapped.
//!
//! A NameNode's connection needs no such help. There the library keeps to `hadoop.rpc.protection`,
//! and each signed message is one whole reply with the id of its call, which is answered only once.

mod connection;

use std::collections::{BTreeMap, HashMap};
use std::net::SocketAddr;
use std::os::fd::{AsRawFd, BorrowedFd, RawFd};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use anyhow::{Context, Result, ensure};
use hdfs_native::HdfsError;
use rustix::net::{SocketType, sockopt};
use tokio::runtime::{Handle, Runtime};

use crate::sys::tap::{self, Tap};
use connection::{Connection, Required};

/// The library's threads. They receive and checksum while the caller's unpacks.
pub struct Io {
    runtime: Runtime,
    guard: Arc<Guard>,
}

struct Guard {
    required: Required,
    seen: Mutex<Seen>,
}

#[derive(Default)]
struct Seen {
    /// Each with its inode, since a closed socket's descriptor is used again.
    sockets: HashMap<RawFd, (u64, Connection)>,
    has_sent: bool,
    has_received: bool,
    /// The latest. The library goes on to the next DataNode, and forgets why.
    refusal: Option<String>,
}

impl Io {
    /// `settings` are those that the library is given.
    pub fn new(settings: &BTreeMap<String, String>) -> Result<Io> {
        let guard = Arc::new(Guard {
            required: Required::of(settings)?,
            seen: Mutex::default(),
        });
        let for_threads = guard.clone();
        let runtime = tokio::runtime::Builder::new_multi_thread()
            .worker_threads(2)
            .on_thread_start(move || drop(tap::replace(Some(for_threads.clone()))))
            .on_thread_stop(|| drop(tap::replace(None)))
            .enable_all()
            .build();
        let runtime = runtime.context("cannot start the threads for HDFS")?;
        Ok(Io { runtime, guard })
    }

    pub fn handle(&self) -> Handle {
        self.runtime.handle().clone()
    }

    /// Waits for a call of the library, which uses its sockets on the caller's thread too.
    pub fn run<T>(&self, call: impl Future<Output = hdfs_native::Result<T>>) -> Result<T> {
        let earlier = tap::replace(Some(self.guard.clone()));
        let outcome = self.runtime.block_on(call);
        tap::replace(earlier);
        let seen = self.guard.seen();
        match (outcome, &seen.refusal) {
            (Err(HdfsError::DataTransferError(_) | HdfsError::IOError(_)), Some(refusal)) => {
                Err(anyhow::Error::msg(refusal.clone()))
            }
            (outcome, _) => Ok(outcome?),
        }
    }

    /// To be called once a NameNode has answered, and before any DataNode is asked. It fails if the
    /// library's traffic goes past the tap, as it might with another version of Rust.
    pub fn require_guarded(&self) -> Result<()> {
        let seen = self.guard.seen();
        ensure!(
            seen.has_sent && seen.has_received,
            "this build of nodeward cannot check its connections to DataNodes; please report that"
        );
        Ok(())
    }
}

impl Guard {
    fn seen(&self) -> MutexGuard<'_, Seen> {
        self.seen.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Seen {
    fn allows(
        &mut self,
        socket: BorrowedFd,
        check: impl FnOnce(&mut Connection) -> Result<()>,
    ) -> bool {
        let Ok(inode) = rustix::fs::fstat(socket).map(|it| it.st_ino) else {
            return false;
        };
        let (known, connection) = self.sockets.entry(socket.as_raw_fd()).or_default();
        if *known != inode {
            // A look-up of a name may come this way too, and begins with a random number.
            let is_datagram = sockopt::socket_type(socket) == Ok(SocketType::DGRAM);
            *connection = if is_datagram {
                Connection::Passed
            } else {
                Connection::New
            };
            *known = inode;
        }
        if matches!(connection, Connection::Refused) {
            return false;
        }
        let Err(why) = check(connection) else {
            return true;
        };
        *connection = Connection::Refused;
        let at = peer(socket).map(|it| format!(" at {it}"));
        self.refusal = Some(format!(
            "refused the DataNode{}: {why:#}",
            at.unwrap_or_default()
        ));
        false
    }
}

fn peer(socket: BorrowedFd) -> Option<SocketAddr> {
    rustix::net::getpeername(socket).ok()??.try_into().ok()
}

impl Tap for Guard {
    fn may_send(&self, socket: BorrowedFd, bytes: &[u8]) -> bool {
        let mut seen = self.seen();
        seen.has_sent = true;
        let port = || peer(socket).map(|it| it.port());
        seen.allows(socket, |it| it.send(bytes, &self.required, port))
    }

    fn may_receive(&self, socket: BorrowedFd, bytes: &mut [u8]) -> bool {
        let mut seen = self.seen();
        seen.has_received = true;
        seen.allows(socket, |it| it.receive(bytes, &self.required))
    }
}
