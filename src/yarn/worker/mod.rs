//! The worker: a process that runs as one application's user, and does all its file work.
//!
//! The executor forks it. The agent sends it a [`Brief`], then one [`Task`] at a time with the
//! disks to keep off, and hangs up to end it. The worker sends `None` while a task makes progress,
//! and then its [`Answer`].

mod cache;
mod fetch;
mod files;
mod logs;
mod prepare;
pub(super) mod progress;
mod remote;
mod script;
mod untar;
mod unzip;

use std::collections::BTreeMap;
use std::fs::File;
use std::io::Read;
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError};

use anyhow::{Context, Result};
use regex_lite::Regex;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

pub use logs::{Aggregation, LogFile, Upload};
pub use prepare::SCRIPT;
pub use remote::{SCHEMES, make_log_root, read_url};

use super::delegation::Tokens;
use super::environment::HostEnvironment;
use super::proto::{ContainerId, LaunchContext, NodeId, Packed};
use crate::executor::app_dirs::Dirs;
use crate::hadoop::shuffle::verify_index;
use crate::wire::Channel;

/// The index of a job with 2.7 million reducers.
const MAX_INDEX_BYTES: u64 = 64 << 20;

/// What is the same for every task on this node.
#[derive(Clone, Serialize, Deserialize)]
pub struct Brief {
    pub node: NodeId,
    pub http_port: u16,
    pub shuffle_port: Option<u16>,
    pub host: HostEnvironment,
    pub hdfs_settings: BTreeMap<String, String>,
    pub downloads_at_once: usize,
}

/// Each can be done twice.
#[derive(Serialize, Deserialize)]
pub enum Task {
    /// Localizes, and writes the launch script. Answers with the working directory.
    Prepare(ContainerId, Packed<LaunchContext>, Tokens),
    /// Fetches the context's resources into the caches, and links them if a container is named.
    Localize(Option<ContainerId>, Packed<LaunchContext>, Tokens),
    /// Passes a map attempt's index, which it has checked, and its output.
    OpenMapOutput(String),
    /// Answers with [`LogFile`]s.
    ListLogs(ContainerId),
    /// Passes the log of this name, and answers with its [`LogFile`], or with nothing.
    OpenLog(ContainerId, String),
    /// Answers with the bytes in each log directory.
    MeasureLogs(ContainerId),
    /// Answers with the ends of the container's error logs.
    ReadErrors(ContainerId),
    /// Answers with why a log was left out, if one was.
    UploadLogs(Upload),
    RemoveContainer(ContainerId),
    RemoveApp,
    /// Evicts from the submitter's and the public cache until they hold no more than this together.
    /// Answers with the bytes that each is left with.
    Trim(u64),
    EmptyLogs,
}

/// What a task gives, or why it failed.
pub type Answer<T> = Result<T, String>;

/// Serves the agent until it hangs up.
pub fn work(mut channel: Channel, dirs: Dirs) {
    rustix::process::umask(0o022.into());
    let Ok(mut brief) = channel.receive::<Brief>() else {
        return;
    };
    let mut remotes = remote::Remotes::new(std::mem::take(&mut brief.hdfs_settings));
    // While there is one thread.
    if remotes.rely_on_tokens().is_err() {
        return;
    }
    let Ok(sender) = report_progress(&channel) else {
        return;
    };
    let mut place = Place {
        dirs,
        brief,
        remotes,
        bad_roots: Vec::new(),
    };
    while let Ok((task, bad_roots)) = channel.receive() {
        place.bad_roots = bad_roots;
        let mut passed = Vec::new();
        let answer = place.perform(task, &mut passed);
        let answer: Answer<Value> = answer.map_err(remote::explain);
        let passed: Vec<_> = passed.iter().map(AsFd::as_fd).collect();
        let mut sender = sender.lock().unwrap_or_else(PoisonError::into_inner);
        if sender.send_with(&Some(answer), &passed).is_err() {
            return;
        }
    }
}

/// Starts the thread that reports progress, and gives the channel that it shares with the answers.
/// That thread also ends the process when the agent hangs up, even in the middle of a stalled task.
fn report_progress(channel: &Channel) -> std::io::Result<Arc<Mutex<Channel>>> {
    let socket = channel.stream().try_clone()?;
    let sender = Arc::new(Mutex::new(Channel::new(socket.try_clone()?)));
    let shared = sender.clone();
    std::thread::Builder::new().spawn(move || {
        progress::report(&socket, || {
            let _ = shared.lock().map(|mut it| it.send(&None::<()>));
        });
        std::process::exit(0)
    })?;
    Ok(sender)
}

/// A pattern that takes the whole text or nothing.
pub fn whole_match(pattern: &str) -> Result<Regex> {
    Regex::new(&format!("^(?:{pattern})$"))
        .with_context(|| format!("cannot use the pattern {pattern:?}"))
}

/// Where a worker works. Each list in `dirs` has one path for every disk.
struct Place {
    dirs: Dirs,
    brief: Brief,
    remotes: remote::Remotes,
    /// The disks that are full or have failed.
    bad_roots: Vec<PathBuf>,
}

fn below(parents: &[PathBuf], name: impl AsRef<Path>) -> Vec<PathBuf> {
    parents.iter().map(|parent| parent.join(&name)).collect()
}

impl Place {
    fn app(&self) -> Vec<PathBuf> {
        below(&self.dirs.user, Path::new("appcache").join(&self.dirs.app))
    }

    /// Those of `dirs` that new files should go to.
    fn usable(&self, dirs: Vec<PathBuf>) -> Vec<PathBuf> {
        let is_good = |dir: &&PathBuf| !self.bad_roots.iter().any(|root| dir.starts_with(root));
        let good: Vec<_> = dirs.iter().filter(is_good).cloned().collect();
        if good.is_empty() { dirs } else { good }
    }

    fn private_cache(&self) -> Vec<PathBuf> {
        below(&self.dirs.user, "filecache")
    }

    fn perform(&mut self, task: Task, passed: &mut Vec<File>) -> Result<Value> {
        if let Task::Prepare(.., tokens)
        | Task::Localize(.., tokens)
        | Task::UploadLogs(Upload { tokens, .. }) = &task
        {
            self.remotes.use_tokens(tokens)?;
        }
        match task {
            Task::Prepare(id, context, _) => return Ok(json!(self.prepare(id, &context.0)?)),
            Task::Localize(id, context, _) => self.add_resources(id, &context.0)?,
            Task::OpenMapOutput(attempt) => passed.extend(self.map_output(&attempt)?),
            Task::ListLogs(id) => return Ok(json!(self.listed_logs(id)?)),
            Task::OpenLog(id, name) => {
                if let Some(log) = self.logs(id).into_iter().find(|log| log.name == name) {
                    passed.push(files::open(&log.path)?);
                    return Ok(json!(log));
                }
            }
            Task::MeasureLogs(id) => return Ok(json!(self.log_sizes(id))),
            Task::ReadErrors(id) => return Ok(json!(self.errors(id))),
            Task::UploadLogs(upload) => {
                self.upload(&upload)?;
                return Ok(json!(
                    self.read_every_log()
                        .err()
                        .map(|error| format!("{error:#}"))
                ));
            }
            Task::RemoveContainer(id) => remove_all(below(&self.app(), id.to_string()))?,
            Task::RemoveApp => remove_all(self.app())?,
            Task::Trim(target) => {
                let caches = [&self.private_cache()[..], &self.dirs.public_cache];
                return Ok(json!(cache::trim(caches, target)?));
            }
            Task::EmptyLogs => {
                let logs = self.dirs.logs.iter().flat_map(|dir| files::children(dir));
                remove_all(logs.flatten().collect())?;
            }
        }
        Ok(Value::Null)
    }

    /// A map puts each of its two files on any disk.
    fn map_output(&self, attempt: &str) -> Result<[File; 2]> {
        let dirs = below(&self.app(), Path::new("output").join(attempt));
        let find = |name: &str| {
            let found = dirs
                .iter()
                .find_map(|dir| files::open(&dir.join(name)).ok());
            found.with_context(|| format!("{attempt} has no {name} on this node"))
        };
        let (index, mut bytes) = (find("file.out.index")?, Vec::new());
        (&index).take(MAX_INDEX_BYTES).read_to_end(&mut bytes)?;
        verify_index(&bytes).with_context(|| format!("the index of {attempt} is damaged"))?;
        Ok([index, find("file.out")?])
    }
}

/// Goes on past a failure, and reports the last.
fn remove_all(paths: Vec<PathBuf>) -> Result<()> {
    let mut outcome = Ok(());
    for path in paths {
        outcome = files::remove(&path).and(outcome);
    }
    outcome
}
