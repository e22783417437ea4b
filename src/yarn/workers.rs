//! The agent's side of the workers. Each application keeps a few, so that a launch costs a message
//! instead of a fork.

use std::collections::HashMap;
use std::fs::File;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::sync::Semaphore;
use tokio::time::timeout;

use super::proto::AppId;
use super::worker::{Answer, Brief, Task};
use super::{EXECUTOR_TIME, executor_within};
use crate::executor::app_dirs::{AppDirs, Purpose};
use crate::executor::protocol::Request;
use crate::node::Node;
use crate::wire::AsyncChannel;

/// How many of an application's workers may prepare, read and tidy, so that none holds up the others.
const LANES: [usize; 3] = [4, 2, 2];
/// How long a task may go without progress. A server gets time to fail over, and a local disk less.
const REMOTE_STALL: Duration = Duration::from_secs(300);
const LOCAL_STALL: Duration = Duration::from_secs(60);

/// Whose files a task is about.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Owner {
    pub app: AppId,
    pub submitter: String,
}

pub struct Workers {
    node: Arc<Node>,
    brief: Brief,
    crews: Mutex<HashMap<Owner, Crew>>,
}

struct Crew {
    lanes: Arc<[Semaphore; 3]>,
    idle: Vec<Worker>,
}

struct Worker {
    channel: AsyncChannel,
    purpose: Purpose,
    idle_since: Instant,
}

impl Workers {
    pub fn new(node: Arc<Node>, brief: Brief) -> Workers {
        Workers {
            node,
            brief,
            crews: Mutex::default(),
        }
    }

    pub async fn perform<T: DeserializeOwned>(&self, owner: &Owner, task: &Task) -> Result<T> {
        Ok(self.open(owner, task).await?.0)
    }

    /// Gives the files that the worker passed, too.
    pub async fn open<T: DeserializeOwned>(
        &self,
        owner: &Owner,
        task: &Task,
    ) -> Result<(T, Vec<File>)> {
        let (lane, purpose) = match task {
            Task::Prepare(..) | Task::Localize(..) => (0, Purpose::Run),
            Task::OpenMapOutput(_)
            | Task::ListLogs(_)
            | Task::OpenLog(..)
            | Task::ReadErrors(_) => (1, Purpose::Visit),
            _ => (2, Purpose::Visit),
        };
        let lanes = self.with_crew(owner, |crew| crew.lanes.clone());
        let _turn = lanes[lane].acquire().await?;
        let idle = self.with_crew(owner, |crew| {
            let able = |worker: &Worker| purpose == Purpose::Visit || worker.purpose == purpose;
            crew.idle
                .iter()
                .rposition(able)
                .map(|at| crew.idle.remove(at))
        });
        let worker = match idle {
            Some(worker) => worker,
            None => self.hire(owner, purpose).await?,
        };
        // Any process of the same user may kill or stop a worker.
        let (answer, files) = match self.ask(owner, task, worker).await {
            Ok(answered) => answered,
            Err(_) => {
                let fresh = self.hire(owner, purpose).await?;
                self.ask(owner, task, fresh).await?
            }
        };
        Ok((answer.map_err(|message| anyhow!(message))?, files))
    }

    async fn ask<T: DeserializeOwned>(
        &self,
        owner: &Owner,
        task: &Task,
        mut worker: Worker,
    ) -> Result<(Answer<T>, Vec<File>)> {
        let report = self.node.report();
        let stall = match task {
            Task::Prepare(..) | Task::Localize(..) | Task::UploadLogs(_) => REMOTE_STALL,
            _ => LOCAL_STALL,
        };
        let request = (task, &report.health.bad_directories);
        let answer = exchange(&mut worker.channel, &request, stall).await?;
        let files = std::iter::from_fn(|| worker.channel.take_descriptor())
            .map(File::from)
            .collect();
        worker.idle_since = Instant::now();
        self.with_crew(owner, |crew| crew.idle.push(worker));
        Ok((answer, files))
    }

    async fn hire(&self, owner: &Owner, purpose: Purpose) -> Result<Worker> {
        let dirs = AppDirs {
            app: owner.app.to_string(),
            submitter: owner.submitter.clone(),
            purpose,
        };
        let hired = async {
            let request = Request::Work(dirs);
            let (reply, mut channel) = self.node.executor().open::<()>(&request).await?;
            reply.map_err(|refusal| anyhow!(refusal))?;
            channel.send(&self.brief).await?;
            Ok(channel)
        };
        let channel = executor_within(EXECUTOR_TIME, hired).await?;
        Ok(Worker {
            channel,
            purpose,
            idle_since: Instant::now(),
        })
    }

    /// The application's own log directories are in one of root's, so only the executor can remove them.
    pub async fn remove_logs(&self, owner: &Owner) -> Result<()> {
        self.perform::<()>(owner, &Task::EmptyLogs).await?;
        self.dismiss(owner);
        self.hire(owner, Purpose::RemoveLogs).await.map(drop)
    }

    /// Ends an application's idle workers.
    pub fn dismiss(&self, owner: &Owner) {
        self.crews().remove(owner);
    }

    /// Ends the workers that have been idle for `long`.
    pub fn dismiss_idle(&self, long: Duration) {
        self.crews().retain(|_, crew| {
            crew.idle
                .retain(|worker| worker.idle_since.elapsed() < long);
            !crew.idle.is_empty() || Arc::strong_count(&crew.lanes) > 1
        });
    }

    fn with_crew<T>(&self, owner: &Owner, act: impl FnOnce(&mut Crew) -> T) -> T {
        let new = || Crew {
            lanes: LANES.map(Semaphore::new).into(),
            idle: Vec::new(),
        };
        act(self.crews().entry(owner.clone()).or_insert_with(new))
    }

    fn crews(&self) -> MutexGuard<'_, HashMap<Owner, Crew>> {
        self.crews.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Sends a worker a request and waits for the answer, for as long as it reports progress every `stall`.
async fn exchange<T: DeserializeOwned>(
    channel: &mut AsyncChannel,
    request: &impl Serialize,
    stall: Duration,
) -> Result<T> {
    const ENDED: &str = "the application's worker was killed, or ran out of memory";
    let stalled = || {
        format!(
            "the application's worker made no progress for {stall:?}; \
             look for a server or a disk that does not answer"
        )
    };
    let sent = timeout(stall, channel.send(request)).await;
    sent.ok().with_context(stalled)?.context(ENDED)?;
    loop {
        let heard = timeout(stall, channel.receive()).await;
        if let Some(answer) = heard.ok().with_context(stalled)?.context(ENDED)? {
            return Ok(answer);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::net::UnixStream;

    use super::*;
    use crate::wire::Channel;
    use crate::yarn::worker::progress;

    #[tokio::test]
    async fn a_silent_worker_is_given_up_even_if_it_reads_nothing() {
        for request in [String::new(), "x".repeat(4 << 20)] {
            let (near, _far) = UnixStream::pair().unwrap();
            let mut channel = AsyncChannel::new(near).unwrap();
            let asked = exchange::<u8>(&mut channel, &request, Duration::from_millis(50)).await;
            assert!(asked.unwrap_err().to_string().contains("no progress"));
        }
    }

    #[tokio::test]
    async fn a_task_that_makes_progress_outlasts_the_limit() {
        let stall = Duration::from_secs(3);
        let (near, far) = UnixStream::pair().unwrap();
        let sender = Arc::new(Mutex::new(Channel::new(far.try_clone().unwrap())));
        let shared = sender.clone();
        let reporter = std::thread::spawn(move || {
            progress::report(&far, || drop(shared.lock().unwrap().send(&None::<()>)))
        });
        std::thread::spawn(move || {
            for _ in 0..8 {
                progress::OWN.add();
                std::thread::sleep(stall / 6);
            }
            sender.lock().unwrap().send(&Some(7)).unwrap();
        });
        let mut channel = AsyncChannel::new(near).unwrap();
        assert_eq!(exchange::<u8>(&mut channel, &(), stall).await.unwrap(), 7);
        drop(channel);
        reporter.join().unwrap();
    }
}
