//! Reads the sources of labels that can be slow or fail: the labels file and scripts.
//!
//! The last good answer of each is stored, so that neither a failure nor a restart takes a label away.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use futures_util::future::{join, join_all};
use serde::{Deserialize, Serialize};
use tokio::sync::Mutex;
use tokio::time::{sleep, timeout};

use super::Node;
use crate::config::{Config, Script};
use crate::hadoop::keytab::Keytab;
use crate::labels::{Findings, MAX_LABELS, Provided};
use crate::memory_file::MemoryFile;
use crate::units::Span;

pub(super) const GATHERED: &str = "node/labels";
/// The hidden verb that reads the labels file and prints [`Findings`]. In a process of its own, a hung mount or
/// NameNode can be given up on, and a large file leaves the agent no larger.
pub const READER_VERB: &str = "read-labels-file";
const READ_TIME_LIMIT: Span = Span::secs(60);
/// How long a reload waits for the sources before it answers.
const RELOAD_GRACE: Duration = Duration::from_secs(2);

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Gathered {
    pub file: Arc<Findings>,
    /// What the file was matched against.
    pub names: Vec<String>,
    /// By command line.
    pub scripts: BTreeMap<String, Provided>,
}

/// Keeps an earlier reading of a source from overwriting a later one.
#[derive(Default)]
pub(super) struct Turns {
    file: Mutex<()>,
    scripts: Mutex<()>,
}

impl Node {
    pub(super) async fn gather_labels(self: Arc<Self>) {
        let file = self.repeat(
            |config| {
                config
                    .node
                    .labels_file
                    .as_ref()
                    .map(|_| config.node.labels_interval)
            },
            Self::read_file,
        );
        let scripts = self.repeat(
            |config| {
                config
                    .label_scripts()
                    .iter()
                    .map(|script| script.interval)
                    .min()
            },
            Self::run_scripts,
        );
        let first = async {
            let _ = self.refresh_labels().await;
            self.change_report(|report| report.labels_read = true);
        };
        tokio::join!(first, file, scripts, self.watch_role());
    }

    async fn repeat(
        self: &Arc<Self>,
        interval: fn(&Config) -> Option<Span>,
        read: impl AsyncFn(&Arc<Self>) -> Result<()>,
    ) {
        let mut reports = self.reports();
        loop {
            let pause = interval(&self.report().config);
            let changed = async {
                reports
                    .wait_for(|report| interval(&report.config) != pause)
                    .await
                    .is_ok()
            };
            tokio::select! {
                // A failure shows in `status`.
                () = sleep(pause.map_or(Duration::ZERO, |pause| pause.0)), if pause.is_some() => drop(read(self).await),
                _ = changed => {}
            }
        }
    }

    /// Reads the file and runs the scripts now.
    pub async fn refresh_labels(self: &Arc<Self>) -> Result<()> {
        let (file, scripts) = join(self.read_file(), self.run_scripts()).await;
        file.and(scripts)
    }

    pub(super) async fn refresh_labels_briefly(self: &Arc<Self>) {
        let node = self.clone();
        let _ = timeout(
            RELOAD_GRACE,
            tokio::spawn(async move { node.refresh_labels().await }),
        )
        .await;
    }

    fn note_gathered(self: &Arc<Self>, change: impl FnOnce(&mut Gathered)) {
        let mut gathered = self.report().gathered.clone();
        change(&mut gathered);
        if gathered != self.report().gathered {
            if let Err(error) = self.store.put(GATHERED, &gathered) {
                tracing::warn!("cannot store the labels: {error:#}");
            }
            self.change_report(|report| report.gathered = gathered);
        }
    }

    fn note_outcome(&self, subject: &'static str, outcome: Result<()>) -> Result<()> {
        let outcome = outcome.context("the last good labels stay in force");
        self.set_problem(
            subject,
            outcome.as_ref().err().map(|error| format!("{error:#}")),
        );
        outcome
    }

    async fn read_file(self: &Arc<Self>) -> Result<()> {
        let _turn = self.label_turns.file.lock().await;
        let report = self.report();
        let read = async {
            let (file, names) = match &report.config.node.labels_file {
                Some(location) => {
                    let names = names(self.hostname().await?)?;
                    let keytab = self.executor.keytab(Keytab::Node);
                    (
                        findings(&report.config, location, &names, keytab).await?,
                        names,
                    )
                }
                None => Default::default(),
            };
            self.note_gathered(|gathered| (gathered.file, gathered.names) = (file.into(), names));
            Ok(())
        };
        self.note_outcome("labels: file", read.await)
    }

    async fn run_scripts(self: &Arc<Self>) -> Result<()> {
        let _turn = self.label_turns.scripts.lock().await;
        let scripts = self.report().config.label_scripts();
        let answers = join_all(scripts.iter().map(provided_by)).await;
        let mut outcome = Ok(());
        self.note_gathered(|gathered| {
            let mut before = std::mem::take(&mut gathered.scripts);
            for (script, answer) in scripts.iter().zip(answers) {
                let name = command_line(script);
                let provided = answer
                    .map_err(|error| outcome = Err(error.context(format!("label script {name}"))));
                if let Some(provided) = provided.ok().or(before.remove(&name)) {
                    gathered.scripts.insert(name, provided);
                }
            }
        });
        self.note_outcome("labels: script", outcome)
    }

    async fn watch_role(&self) {
        let mut reports = self.reports();
        loop {
            let report = reports.borrow_and_update().clone();
            let role = report.config.role().filter(|_| report.gpu.is_some());
            self.set_problem(
                "labels: role",
                role.and_then(|role| role.misfit(&report.hardware_labels)),
            );
            drop(report);
            let _ = reports.changed().await;
        }
    }
}

pub(super) fn command_line(script: &Script) -> String {
    [&[script.program.display().to_string()], &*script.arguments]
        .concat()
        .join(" ")
}

/// The host's name, and its addresses but for those that mean another host to everyone else.
fn names(hostname: String) -> Result<Vec<String>> {
    let addresses = nix::ifaddrs::getifaddrs().context("cannot list this host's addresses")?;
    let addresses = addresses.filter_map(|interface| {
        let address = interface.address?;
        let v4 = address
            .as_sockaddr_in()
            .map(|it| it.ip())
            .filter(|ip| !ip.is_loopback());
        let v6 = address
            .as_sockaddr_in6()
            .map(|it| it.ip())
            .filter(|ip| !ip.is_loopback() && !ip.is_unicast_link_local());
        v4.map(|ip| ip.to_string()).or(v6.map(|ip| ip.to_string()))
    });
    Ok([hostname].into_iter().chain(addresses).collect())
}

/// Has a child process read the labels file.
pub async fn findings(
    config: &Config,
    location: &str,
    names: &[String],
    keytab: impl Future<Output = Result<Vec<u8>>>,
) -> Result<Findings> {
    let is_hadoops = ["hdfs:", "viewfs:"]
        .iter()
        .any(|it| location.starts_with(it));
    // The reader knows whether it needs one, and says so if it has none.
    let keytab = if is_hadoops {
        keytab.await.unwrap_or_default()
    } else {
        Vec::new()
    };
    let mut reader = tokio::process::Command::new("/proc/self/exe");
    reader.arg0("nodeward").arg(READER_VERB);
    if let Some(conf_dir) = &config.yarn.conf_dir {
        reader.arg("--conf-dir").arg(conf_dir);
    }
    reader.arg("--").arg(location).args(names);
    Ok(serde_json::from_slice(
        &visit(reader, location, &keytab).await?,
    )?)
}

/// Runs a verb that opens `location`, and gives what it prints. It finds `keytab` on its standard input.
pub async fn visit(
    mut reader: tokio::process::Command,
    location: &str,
    keytab: &[u8],
) -> Result<Vec<u8>> {
    reader
        .stdin(MemoryFile::of(keytab)?.into_file())
        .kill_on_drop(true);
    let output = timeout(READ_TIME_LIMIT.0, reader.output()).await;
    let output =
        output.with_context(|| format!("{location} gave no answer within {READ_TIME_LIMIT}"))??;
    let complaint = String::from_utf8_lossy(&output.stderr);
    match complaint.trim().trim_start_matches("nodeward: ") {
        _ if output.status.success() => {}
        "" => bail!(
            "the process that read {location} failed ({})",
            output.status
        ),
        complaint => bail!("{complaint}"),
    }
    Ok(output.stdout)
}

async fn provided_by(script: &Script) -> Result<Provided> {
    let (status, lines) = script.lines(Provided::PREFIX, MAX_LABELS + 1).await?;
    ensure!(status.success(), "it failed ({status})");
    Provided::from_lines(&lines)
}
