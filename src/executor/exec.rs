//! `nodeward exec`: one container with no agent. The caller's process forks a monitor and passes
//! signals on, so the container is cleared away even if that process is killed.

use std::io::ErrorKind;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;

use anyhow::{Result, bail, ensure};
use nix::sys::signal::{SigSet, Signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use nix::unistd::geteuid;
use rustix::event::{PollFd, PollFlags};

use super::child::Errand;
use super::launch::{Launch, Source};
use super::protocol::{Command, Event, Order};
use super::state;
use super::tree::{self, Role};
use super::users::Identity;
use crate::config::Config;
use crate::container::{ContainerId, ContainerSpec, Ending, Service, Umask};
use crate::grant::Stock;
use crate::hardware::probe;
use crate::wire::Channel;

/// The signals that a terminal sends to its whole foreground process group.
const FROM_TERMINAL: [Signal; 4] = [
    Signal::SIGINT,
    Signal::SIGQUIT,
    Signal::SIGTSTP,
    Signal::SIGWINCH,
];
const OTHERS: [Signal; 4] = [
    Signal::SIGHUP,
    Signal::SIGTERM,
    Signal::SIGUSR1,
    Signal::SIGUSR2,
];

/// `warn` hears what will not be enforced.
pub fn exec(
    config: &Config,
    mut spec: ContainerSpec,
    service: Option<&str>,
    warn: fn(String),
) -> Result<Ending> {
    spec.validate()?;
    spec.umask.get_or_insert(Umask(state::set_umask().bits()));
    super::require_trusted_if_root(config)?;
    let identity = spec.user.as_deref().map(Identity::look_up).transpose()?;
    let identity = identity.filter(|identity| identity.uid != geteuid().as_raw());
    ensure!(
        identity.is_none() || geteuid().is_root(),
        "only root may run a container as another user: leave out --user"
    );
    let folder = state::executor_folder(&config.node.state_dir)?;
    let (tree_in_use, tree) = tree::claim(&folder, config, Role::Exec)?;
    if tree.newly_placed {
        tree.placement.warnings().into_iter().for_each(warn);
    }
    spec.limits
        .caveat(tree.placement.root.version())
        .into_iter()
        .for_each(warn);
    let survey = Errand {
        what: "looking at the hardware",
        time_limit: probe::TIME_LIMIT * 3,
        advice: "see what `dmesg` says",
        cgroup: tree.placement.monitors(),
    };
    let stock = match spec.limits.needs_grant() {
        true => survey.run(|| super::survey::stock(&folder, &tree, spec.limits.gpus > 0, None))?,
        false => Stock::default(),
    };
    let ignore_hangup = crate::sys::is_ignored(Signal::SIGHUP);
    let passed: SigSet = FROM_TERMINAL.into_iter().chain(OTHERS).collect();
    passed.thread_block()?;
    let signals = SignalFd::with_flags(&passed, SfdFlags::SFD_CLOEXEC | SfdFlags::SFD_NONBLOCK)?;

    // The PID alone could repeat, from another PID namespace.
    let id = format!(
        "exec-{}-{:x}",
        std::process::id(),
        crate::units::now_ms() & 0xffff_ffff
    );
    let id: ContainerId = id.parse().map_err(anyhow::Error::msg)?;
    let mut spec = Some(spec);
    // If the monitor dies, another takes over; if that keeps happening, something else is wrong.
    for _ in 0..10 {
        let (ours, theirs) = UnixStream::pair()?;
        let launch = Launch {
            folder: &folder,
            tree: &tree,
            order: Order {
                id: id.clone(),
                service: Service::Local,
                spec: spec.take(),
                grant: Default::default(),
                needs_client: false,
                branches: Vec::new(),
                attempt: 0,
                time_limit_grace: None,
            },
            source: Source::Exec {
                identity: identity.clone(),
                ignore_hangup,
                stock: &stock,
                service,
            },
            sheltered: false,
        };
        let keep = [folder.as_fd(), tree_in_use.as_fd()];
        let monitor = tree.placement.monitors().fork(move |joined| {
            let closed = crate::sys::close_inherited(&[keep[0], keep[1], theirs.as_fd()]);
            let launch = Launch {
                sheltered: joined.is_ok(),
                ..launch
            };
            i32::from(closed.is_err() || launch.run(Channel::new(theirs)).is_err())
        })?;
        let ending = attend(Channel::new(ours), &signals, identity.is_none())?;
        let _ = nix::sys::wait::waitpid(monitor, None);
        if let Some(ending) = ending {
            return Ok(ending);
        }
    }
    bail!("the container's monitor keeps dying: see `dmesg`")
}

/// Passes signals on until the container ends, or its monitor does.
fn attend(mut monitor: Channel, signals: &SignalFd, shares_group: bool) -> Result<Option<Ending>> {
    monitor.stream().set_nonblocking(true)?;
    let mut started = false;
    loop {
        let mut fds = [
            PollFd::new(&monitor, PollFlags::IN),
            PollFd::new(signals, PollFlags::IN),
        ];
        rustix::io::retry_on_intr(|| rustix::event::poll(&mut fds, None))?;
        loop {
            match monitor.receive() {
                Ok(Event::Ended(ending)) => return Ok(Some(ending)),
                Ok(event) => started |= matches!(event, Event::Started(_)),
                Err(error) if error.kind() == ErrorKind::WouldBlock => break,
                Err(_) => return Ok(None),
            }
        }
        while let Some(signal) = signals.read_signal()? {
            let number = signal.ssi_signo as i32;
            let typed = signal.ssi_code == libc::SI_KERNEL
                && FROM_TERMINAL.iter().any(|s| *s as i32 == number);
            let has_it = typed && started && shares_group;
            let mut send = |command| drop(monitor.send(&command));
            match (number, has_it) {
                (libc::SIGTSTP, true) => crate::sys::raise(Signal::SIGTSTP),
                (libc::SIGTSTP, false) => {
                    send(Command::Suspend);
                    crate::sys::raise(Signal::SIGTSTP);
                    send(Command::Resume);
                }
                (_, true) => send(Command::Typed(number)),
                (_, false) => send(Command::Signal(number)),
            }
        }
    }
}
