//! The agent's side of the executor's socket.

use std::os::fd::BorrowedFd;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use serde::de::DeserializeOwned;
use tokio::time::Instant;

use crate::container::ContainerId;
use crate::executor::protocol::{Reply, Request};
use crate::executor::state::{LIVE, SOCKET};
use crate::folder::Folder;
use crate::hadoop::keytab::{self, Keytab};
use crate::wire::AsyncChannel;

/// How long a question waits for an executor that is restarting.
pub(super) const PATIENCE: Duration = Duration::from_secs(30);

/// Waits before try number `tries + 1`: 2 ms at first, a second at most.
pub(super) async fn pause(tries: u32) {
    tokio::time::sleep(Duration::from_millis(2 << tries.min(9))).await;
}

pub struct ExecutorLink {
    /// The executor's folder, which the agent can read.
    pub folder: Folder,
}

impl ExecutorLink {
    async fn connect(&self, name: &str) -> std::io::Result<AsyncChannel> {
        let socket = tokio::net::UnixStream::connect(self.folder.short_path(name)).await?;
        AsyncChannel::new(socket.into_std()?)
    }

    pub(super) async fn monitor(&self, id: &ContainerId) -> std::io::Result<AsyncChannel> {
        self.connect(&format!("{LIVE}/{id}")).await
    }

    /// Sends a request, once, and returns the connection to the child that got it.
    pub async fn send(
        &self,
        request: &Request,
        descriptors: &[BorrowedFd<'_>],
    ) -> std::io::Result<AsyncChannel> {
        let mut channel = self.connect(SOCKET).await?;
        channel.send_with(request, descriptors).await?;
        Ok(channel)
    }

    /// Sends a request that does no harm if repeated, and returns the reply with its connection.
    pub async fn open<T: DeserializeOwned>(
        &self,
        request: &Request,
    ) -> Result<(Reply<T>, AsyncChannel)> {
        let (deadline, mut tries) = (Instant::now() + PATIENCE, 0);
        loop {
            let ask = async {
                let mut channel = self.send(request, &[]).await?;
                std::io::Result::Ok((channel.receive().await?, channel))
            };
            match ask.await {
                Err(_) if Instant::now() < deadline => pause(tries).await,
                answer => {
                    return answer.context(
                        "the executor does not answer; see `systemctl status nodeward-executor`",
                    );
                }
            }
            tries += 1;
        }
    }

    /// systemd's copy, if the unit asks for one. Otherwise root reads the file as it is now.
    pub async fn keytab(&self, which: Keytab) -> Result<Vec<u8>> {
        match which.credential() {
            Some(copy) => keytab::read(&copy),
            None => self.ask(&Request::Keytab(which)).await,
        }
    }

    pub async fn ask<T: DeserializeOwned>(&self, request: &Request) -> Result<T> {
        self.open(request)
            .await?
            .0
            .map_err(|refusal| anyhow!(refusal))
    }
}
