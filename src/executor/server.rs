//! The executor's own process, and the requests that do not become monitors.

use std::fs::File;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use nix::sys::signal::{SigSet, Signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use nix::unistd::geteuid;
use rustix::event::{PollFd, PollFlags};
use rustix::process::WaitOptions;
use serde::Serialize;

use super::app_dirs::{AppDirs, Dirs};
use super::handover;
use super::launch::{Launch, Source};
use super::logs::Stream;
use super::protocol::{Configured, Reply, Request};
use super::record::Record;
use super::resize::resize;
use super::state::{self, RECORDS, SOCKET};
use super::tree::{self, AGENT_LOCK, Role, Tree};
use super::trust::require_trusted;
use super::users::{Identity, Rules};
use super::web_secrets;
use crate::config::{Config, Scope};
use crate::container::{ContainerId, Service};
use crate::folder::Folder;
use crate::hardware::Hardware;
use crate::units::Size;
use crate::wire::Channel;

const WORKER_MEMORY: Size = Size::mib(1024);

/// What a worker does, once it is the user and has the directories.
pub type Work = fn(Channel, Dirs);

pub struct Server {
    folder: Folder,
    listener: UnixListener,
    config_file: Option<PathBuf>,
    /// The agent's account, where we are root.
    agent: Option<Identity>,
    tree: Tree,
    tree_in_use: File,
    sole_executor: File,
    work: Work,
}

impl Server {
    /// Sets up the cgroup tree and its caps, and listens for the agent.
    pub fn start(
        config_file: Option<&Path>,
        config: &Config,
        agent: Option<Identity>,
        work: Work,
    ) -> Result<Self> {
        require_trusted(config, agent.as_ref())?;
        let folder = state::executor_folder(&config.node.state_dir)?;
        let sole_executor = folder.create_file(AGENT_LOCK)?;
        state::lock_role(&sole_executor, "executor", &config.node.state_dir)?;
        match config.load_pools() {
            Ok(plan) => super::pools::store(&folder, plan.as_ref())?,
            // The agent is told of it, and goes on with the old pools.
            Err(_) if super::pools::stored(&folder).is_ok() => {}
            Err(error) => return Err(error),
        }
        let (tree_in_use, tree) = tree::claim(&folder, config, Role::Executor)?;
        Ok(Self {
            listener: folder.listen(SOCKET)?,
            config_file: config_file.map(std::path::absolute).transpose()?,
            folder,
            agent,
            tree,
            tree_in_use,
            sole_executor,
            work,
        })
    }

    /// Serves in a child process, which ends when the returned socket is closed, and closes its own
    /// end if it dies first.
    pub fn spawn(self) -> Result<UnixStream> {
        let (ours, theirs) = UnixStream::pair()?;
        crate::sys::fork(None, |_| {
            let keep = [
                self.folder.as_fd(),
                self.listener.as_fd(),
                self.tree_in_use.as_fd(),
                self.sole_executor.as_fd(),
                theirs.as_fd(),
            ];
            let served = crate::sys::close_inherited(&keep)
                .map_err(Into::into)
                .and_then(|()| {
                    // Out of the terminal's reach: Ctrl-C is for the agent, whose end is also ours.
                    rustix::process::setsid()?;
                    nix::sys::prctl::set_name(c"nodeward-exec")?;
                    self.serve(Some(&theirs))
                });
            i32::from(
                served
                    .inspect_err(|error| eprintln!("nodeward: the executor failed: {error:#}"))
                    .is_err(),
            )
        })?;
        Ok(ours)
    }

    /// Serves until TERM, INT or the end of `lifeline`. Containers go on after that.
    pub fn serve(mut self, lifeline: Option<&UnixStream>) -> Result<()> {
        std::env::set_current_dir("/")?;
        let handled: SigSet = [
            Signal::SIGCHLD,
            Signal::SIGTERM,
            Signal::SIGINT,
            Signal::SIGHUP,
        ]
        .into_iter()
        .collect();
        handled.thread_block()?;
        crate::sys::default_action(libc::SIGCHLD);
        let signals =
            SignalFd::with_flags(&handled, SfdFlags::SFD_CLOEXEC | SfdFlags::SFD_NONBLOCK)?;
        let null = File::options()
            .read(true)
            .write(true)
            .open("/dev/null")?
            .into();
        self.listener.set_nonblocking(true)?;
        'serving: loop {
            let watched = [
                Some(self.listener.as_fd()),
                Some(signals.as_fd()),
                lifeline.map(AsFd::as_fd),
            ];
            let mut fds: Vec<_> = watched
                .into_iter()
                .flatten()
                .map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN))
                .collect();
            rustix::io::retry_on_intr(|| rustix::event::poll(&mut fds, None))?;
            if fds
                .get(2)
                .is_some_and(|lifeline| !lifeline.revents().is_empty())
            {
                break;
            }
            if let Ok((socket, _)) = self.listener.accept()
                && let Err(error) = self.fork_for(socket, &null)
            {
                // The agent sees the connection close, and asks again.
                eprintln!("nodeward: the executor dropped a request: {error:#}");
            }
            while let Some(signal) = signals.read_signal()? {
                if [libc::SIGTERM, libc::SIGINT].contains(&(signal.ssi_signo as i32)) {
                    break 'serving;
                }
            }
            while let Ok(Some(_)) = rustix::process::wait(WaitOptions::NOHANG) {}
        }
        self.folder.remove(SOCKET);
        drop(self.tree_in_use);
        // The keeper of a scope does this itself. It fails where a container has lost its monitor.
        if self.tree.placement.unit.is_none() {
            let _ = tree::remove_if_idle(&self.folder);
        }
        Ok(())
    }

    fn fork_for(&mut self, socket: UnixStream, null: &OwnedFd) -> Result<()> {
        let peer = rustix::net::sockopt::socket_peercred(&socket)?.uid.as_raw();
        let agent = self
            .agent
            .as_ref()
            .map_or(geteuid().as_raw(), |agent| agent.uid);
        ensure!(peer == agent, "uid {peer} is not the agent's");
        self.tree.refresh(&self.folder);
        self.tree.placement.monitors().fork(|joined| {
            let answer = || {
                // A monitor must not keep the executor's terminal or log open for days.
                rustix::process::setsid()?;
                rustix::stdio::dup2_stdin(null)?;
                rustix::stdio::dup2_stdout(null)?;
                rustix::stdio::dup2_stderr(null)?;
                crate::sys::close_inherited(&[
                    self.folder.as_fd(),
                    self.tree_in_use.as_fd(),
                    socket.as_fd(),
                ])?;
                self.answer(Channel::new(socket), joined.is_ok())
            };
            i32::from(answer().is_err())
        })?;
        Ok(())
    }

    fn rules(&self) -> Rules<'_> {
        Rules {
            settings: &self.tree.config,
            services: &self.tree.capacity.services,
            agent: self.agent.as_ref(),
        }
    }

    fn answer(&self, mut link: Channel, sheltered: bool) -> Result<()> {
        match link.receive()? {
            Request::Launch(order) => {
                let source = Source::Agent {
                    account: self.agent.as_ref(),
                    client: link.take_descriptor(),
                };
                Launch {
                    folder: &self.folder,
                    tree: &self.tree,
                    order: *order,
                    source,
                    sheltered,
                }
                .run(link)
            }
            Request::Configure { agent_starting } => {
                reply(link, Ok(self.configure(agent_starting)))
            }
            Request::Kubeconfig => reply(link, self.kubeconfig()),
            Request::Keytab(which) => reply(
                link,
                web_secrets::keytab(&self.tree.config, which, self.agent.as_ref()),
            ),
            Request::Tls { known } => reply(
                link,
                web_secrets::tls(&self.tree.config, &known, self.agent.as_ref()),
            ),
            Request::CookieSecret => reply(
                link,
                web_secrets::cookie_secret(&self.tree.config, self.agent.as_ref()),
            ),
            Request::Discover => {
                let hardware = Hardware::discover(Default::default());
                reply(link, hardware.map(|found| crate::labels::hardware(&found)))
            }
            Request::Survey { routine } => {
                let max_age = routine.then_some(self.tree.config.gpu.check_interval.0 / 2);
                reply(
                    link,
                    super::survey::stock(&self.folder, &self.tree, true, max_age),
                )
            }
            Request::Identify { user, service } => {
                reply(link, self.rules().standing(&user, service))
            }
            Request::Forget { ids } => reply(link, ids.iter().try_for_each(|id| self.forget(id))),
            Request::Resize { id, vcores, memory } => {
                reply(link, resize(&self.folder, &self.tree, &id, vcores, memory))
            }
            Request::Shape(branches) => reply(link, self.tree.shape(&self.folder, &branches)),
            Request::ExportPools { set } => reply(
                link,
                super::pools::export(&self.folder, &self.tree.config, &set),
            ),
            Request::Rivals => reply(link, Ok(handover::rivals(&self.tree.config.yarn_roots))),
            Request::Vacate => reply(link, handover::vacate(&self.tree.config.yarn_roots)),
            Request::Work(app) => {
                let dirs = match self.become_worker(&app, &link) {
                    Ok(dirs) => dirs,
                    Err(error) => return reply::<()>(link, Err(error)),
                };
                link.send(&Reply::Ok(()))?;
                (self.work)(link, dirs);
                Ok(())
            }
        }
    }

    fn become_worker(&self, app: &AppDirs, link: &Channel) -> Result<Dirs> {
        let config = &self.tree.config;
        app.validate()?;
        let user = Identity::named(config.yarn.user_for(&app.submitter))?;
        let user = self.rules().admit(user, Service::Yarn)?;
        let dirs = app.make(&config.yarn_roots, user.uid, user.gid)?;
        crate::sys::close_inherited(&[link.stream().as_fd()])?;
        nix::sys::prctl::set_name(c"nodeward-work")?;
        // It reads users' archives outside any container, so it gets a limit and no OOM protection.
        nix::sys::resource::setrlimit(
            nix::sys::resource::Resource::RLIMIT_DATA,
            WORKER_MEMORY.0,
            WORKER_MEMORY.0,
        )?;
        let _ = std::fs::write("/proc/self/oom_score_adj", "0");
        SigSet::empty().thread_set_mask()?;
        user.assume()?;
        nix::sys::prctl::set_dumpable(false)?;
        Ok(dirs)
    }

    fn configure(&self, agent_starting: bool) -> Configured {
        let apply = || {
            let (new, old) = (
                Config::load(self.config_file.as_deref(), Scope::of_this_process())?,
                &self.tree.config,
            );
            require_trusted(&new, self.agent.as_ref())?;
            ensure!(
                new.node.state_dir == old.node.state_dir && new.cgroups == old.cgroups,
                "node.state-dir and [cgroups] change only when the executor is restarted: `systemctl restart nodeward-executor nodeward`"
            );
            ensure!(
                agent_starting
                    || (&new.node.socket, &new.node.hostname, &new.yarn.conf_dir)
                        == (&old.node.socket, &old.node.hostname, &old.yarn.conf_dir),
                "node.socket, node.hostname and yarn.conf-dir change only when the agent is restarted"
            );
            ensure!(
                agent_starting || new.yarn_kerberos == old.yarn_kerberos,
                "hadoop.security.authentication changes only when the agent is restarted"
            );
            ensure!(
                agent_starting || new.yarn.open_logs == old.yarn.open_logs,
                "yarn.open-logs changes only when the agent is restarted"
            );
            let plan = new.load_pools()?;
            let before = super::pools::stored(&self.folder).ok();
            super::pools::store(&self.folder, plan.as_ref())
                .and_then(|()| self.tree.reconfigure(&self.folder, &new))
                .inspect_err(|_| drop(super::pools::store(&self.folder, before.as_ref())))
        };
        match apply() {
            Ok(in_force) => Configured {
                in_force,
                refusal: None,
            },
            Err(error) => Configured {
                in_force: self.tree.clone(),
                refusal: Some(format!("{error:#}")),
            },
        }
    }

    fn kubeconfig(&self) -> Result<kube::config::Kubeconfig> {
        let path = self
            .tree
            .config
            .kubernetes
            .kubeconfig
            .as_deref()
            .context("kubernetes.kubeconfig is not set")?;
        super::kubeconfig::read(path, self.agent.as_ref())
    }

    fn forget(&self, id: &ContainerId) -> Result<()> {
        if let Some(record) = Record::take(&self.folder, RECORDS, id.as_str())? {
            Stream::BOTH
                .iter()
                .for_each(|stream| self.folder.remove(&stream.log_name(id)));
            record.delete(&self.folder);
        }
        Ok(())
    }
}

fn reply<T: Serialize>(mut link: Channel, outcome: Result<T>) -> Result<()> {
    let reply: Reply<T> = outcome.map_err(|error| format!("{error:#}"));
    Ok(link.send(&reply)?)
}
