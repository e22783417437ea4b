use std::io::Read;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, bail};
use nix::unistd::geteuid;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use sd_notify::NotifyState;
use tokio::signal::unix::{SignalKind, signal};
use tracing::level_filters::LevelFilter;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::layer::SubscriberExt;
use tracing_subscriber::util::SubscriberInitExt;

use crate::config::{Config, Scope};
use crate::executor::state::{AgentFolders, lock_role, set_umask};
use crate::executor::users::{AGENT_ACCOUNT, Identity};
use crate::executor::{Server, require_trusted_if_root};
use crate::node::Node;
use crate::units::Size;
use crate::yarn;

pub fn main(config_file: Option<&Path>) -> Result<()> {
    // Under its own account the agent is the packaged service, whose executor is another service.
    let is_service = !geteuid().is_root()
        && Identity::look_up(&geteuid().to_string()).is_ok_and(|user| user.name == AGENT_ACCOUNT);
    let config = match is_service {
        true => Config::load_own(config_file, Scope::System)?,
        false => Config::load(config_file, Scope::of_this_process())?,
    };
    require_trusted_if_root(&config)?;
    let state_dir = &config.node.state_dir;
    if !is_service {
        set_umask();
    }
    let account = geteuid().is_root().then(Identity::of_agent).transpose()?;
    let folders = match is_service {
        true => AgentFolders::open(state_dir)?,
        false => AgentFolders::prepare(state_dir, account.as_ref())?,
    };
    lock_role(folders.own.dir(), "agent", state_dir)?;
    if is_service {
        crate::node::await_executor(&folders.executor)?;
    }
    let listener = crate::api::bind(&config.node.socket)?;
    let executor = (!is_service)
        .then(|| Server::start(config_file, &config, account.clone(), yarn::work)?.spawn())
        .transpose();
    let executor = executor.inspect_err(|_| drop(std::fs::remove_file(&config.node.socket)))?;

    // After the fork, so that none of this reaches the containers.
    let descriptors = getrlimit(Resource::Nofile);
    setrlimit(
        Resource::Nofile,
        Rlimit {
            current: descriptors.maximum,
            ..descriptors
        },
    )?;
    account.as_ref().map(Identity::assume).transpose()?;
    nix::sys::prctl::set_no_new_privs()?;
    start_logging();

    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()?;
    let served = runtime.block_on(serve(folders, listener, executor.as_ref()));
    runtime.shutdown_background();
    if account.is_none() && !is_service {
        // The user's commands go to the host's agent once this is gone.
        let _ = std::fs::remove_file(&config.node.socket);
    }
    if let Some(mut executor) = executor {
        // It removes the cgroup tree if nothing runs there, and then closes its end.
        executor.shutdown(std::net::Shutdown::Write)?;
        executor.set_nonblocking(false)?;
        executor.set_read_timeout(Some(Duration::from_secs(10)))?;
        let _ = executor.read(&mut [0]);
    }
    served
}

fn start_logging() {
    let journal = std::env::var_os("JOURNAL_STREAM").filter(|stream| {
        let stat = rustix::fs::fstat(std::io::stderr());
        stat.is_ok_and(|stat| **stream == *format!("{}:{}", stat.st_dev, stat.st_ino))
    });
    let journal = journal.and_then(|_| tracing_journald::layer().ok());
    let plain = journal.is_none().then(|| {
        tracing_subscriber::fmt::layer()
            .with_writer(std::io::stderr)
            .with_target(false)
            .log_internal_errors(false)
    });
    tracing_subscriber::registry()
        // The Kubernetes client would log each retry; the publisher logs each change of state.
        .with(
            Targets::new()
                .with_default(LevelFilter::INFO)
                .with_target("kube_client", LevelFilter::OFF),
        )
        .with(journal)
        .with(plain)
        .init();
}

fn notify(states: &[NotifyState]) {
    if let Err(error) = sd_notify::notify(states) {
        tracing::warn!("cannot notify systemd: {error}");
    }
}

async fn serve(
    folders: AgentFolders,
    listener: UnixListener,
    executor: Option<&UnixStream>,
) -> Result<()> {
    let (mut terminate, mut interrupt) = (
        signal(SignalKind::terminate())?,
        signal(SignalKind::interrupt())?,
    );
    let hangup = signal(SignalKind::hangup())?;
    // A write past a limit on file size is then an error like any other, and does not end the agent.
    let _too_large = signal(SignalKind::from_raw(libc::SIGXFSZ))?;
    let mut member = None;
    let work = async {
        let node = Node::start(folders).await?;
        if executor.is_none() {
            tokio::spawn(node.clone().watch_executor());
        }
        let report = node.report();
        report
            .placement
            .warnings()
            .iter()
            .for_each(|warning| tracing::warn!("{warning}"));
        tracing::info!(
            "serving on {}: {} vcores, {} of memory, {}",
            report.config.node.socket.display(),
            report.capacity.vcores,
            Size(report.capacity.memory_bytes),
            report.capacity.cpu_limit_in_words()
        );
        if let Some(conf_dir) = &report.config.yarn.conf_dir {
            let settings = yarn::Settings::load(conf_dir, &report.config.yarn)?;
            member = Some(yarn::start(node.clone(), settings).await?);
        }
        tokio::spawn(reload_on(hangup, node.clone()));
        tokio::spawn(crate::kubernetes::publish(node.clone()));
        tokio::spawn(crate::api::metrics::serve(node.clone()));
        tokio::spawn(feed_watchdog());
        notify(&[NotifyState::Ready]);
        crate::api::serve(node, listener).await
    };
    tokio::select! {
        outcome = work => return outcome,
        outcome = outlive(executor) => return outcome,
        _ = terminate.recv() => {}
        _ = interrupt.recv() => {}
    }
    notify(&[NotifyState::Stopping]);
    if let Some(member) = member {
        member.stop().await;
    }
    tracing::info!("stopping; the containers go on, and the next agent takes them over");
    Ok(())
}

/// Fails when the executor that we forked has died. Only root could start another.
async fn outlive(executor: Option<&UnixStream>) -> Result<()> {
    let Some(executor) = executor else {
        return std::future::pending().await;
    };
    executor.set_nonblocking(true)?;
    let mut executor = tokio::net::UnixStream::from_std(executor.try_clone()?)?;
    let _ = tokio::io::AsyncReadExt::read(&mut executor, &mut [0]).await;
    bail!("the executor has ended; the containers go on: start the agent again to take them over")
}

async fn reload_on(mut hangup: tokio::signal::unix::Signal, node: Arc<Node>) {
    while hangup.recv().await.is_some() {
        if let Ok(now) = NotifyState::monotonic_usec_now() {
            notify(&[NotifyState::Reloading, now]);
        }
        // A refusal is logged, and stays in `status`.
        let _ = node.reload().await;
        notify(&[NotifyState::Ready]);
    }
}

async fn feed_watchdog() {
    while let Some(limit) = sd_notify::watchdog_enabled() {
        notify(&[NotifyState::Watchdog]);
        tokio::time::sleep(limit / 3).await;
    }
}
