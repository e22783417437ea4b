//! Carries out an [`Order`] in a process forked for it: starts the container or takes over one whose
//! monitor died, watches it to its end, and reports.

use std::fs::File;
use std::io::ErrorKind;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use nix::sys::signal::SigSet;
use rustix::pipe::PipeFlags;

use super::environment::Assigned;
use super::grants::{self, Holding};
use super::logs::Stream;
use super::monitor::{Container, Main, Monitor, Peers, monotonic_ms, remove_when_empty};
use super::protocol::{Event, Order, VERSION};
use super::record::{Entry, History, Made, Record};
use super::start::{Setting, Start};
use super::state::{EXECS, LIVE, RECORDS};
use super::streams::{Client, pipe_name};
use super::tree::Tree;
use super::users::{Identity, Rules};
use crate::container::{ContainerSpec, Ending, Reason, Service};
use crate::folder::Folder;
use crate::grant::{Grant, Stock, Wish};
use crate::units::now_ms;
use crate::wire::Channel;

/// How long a launch waits for a `run` that has been suspended, before it goes on without it.
const HELLO_TIME_LIMIT: Duration = Duration::from_secs(3);

#[derive(Debug)]
struct Forestalled;

impl std::fmt::Display for Forestalled {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("an `exec` got there first")
    }
}

/// Who gave the order.
pub(super) enum Source<'a> {
    Exec {
        identity: Option<Identity>,
        ignore_hangup: bool,
        stock: &'a Stock,
        /// The static service pool to run in, if not `local`.
        service: Option<&'a str>,
    },
    Agent {
        account: Option<&'a Identity>,
        client: Option<OwnedFd>,
    },
}

pub(super) struct Launch<'a> {
    pub folder: &'a Folder,
    pub tree: &'a Tree,
    pub order: Order,
    pub source: Source<'a>,
    /// Whether this process has got into `<tree>/monitors`.
    pub sheltered: bool,
}

impl Launch<'_> {
    pub fn run(mut self, mut link: Channel) -> Result<()> {
        // Only KILL ends a monitor: `pkill nodeward` must not cost anybody their job.
        SigSet::all().thread_set_mask()?;
        let _ = nix::sys::prctl::set_name(c"nodeward-mon");
        let (folder, id) = (self.folder, self.order.id.clone());
        let for_exec = matches!(self.source, Source::Exec { .. });
        let record = match Record::take(folder, if for_exec { EXECS } else { RECORDS }, id.as_str())
        {
            Ok(Some(record)) => record,
            Ok(None) => return Ok(link.send(&Event::Elsewhere)?),
            Err(error) if !for_exec && is_disk_full(&error) => return Ok(()),
            Err(error) => return Ok(link.send(&Event::Ended(Ending::launch_failed(&error)))?),
        };
        let mut history = record.history();
        if history.attempt < self.order.attempt {
            // If this fails, the agent sees the link close, and asks again.
            record.reserve()?;
            record.restart(self.order.attempt)?;
            history = record.history();
        }
        // A job that was accepted waits for room: the agent sees the link close, and asks again.
        if !for_exec
            && !history.begun
            && self.order.spec.is_some()
            && record.reserve().is_err_and(|error| is_disk_full(&error))
        {
            return Ok(());
        }
        let spec = self.order.spec.take().filter(|_| !history.begun);
        let holding = spec.as_ref().map_or(Ok(None), |spec| self.take_grant(spec));
        if holding
            .as_ref()
            .is_err_and(|error| error.is::<Forestalled>())
        {
            record.delete(folder);
            return Ok(link.send(&Event::Forestalled)?);
        }
        let mut peers = Peers::new(link, for_exec)?;
        let socket = format!("{LIVE}/{id}");

        let mut ending = history.ending.take().unwrap_or_else(|| {
            let listener = (!for_exec).then(|| folder.listen(&socket)).transpose();
            let container = match spec {
                Some(spec) => listener
                    .and_then(|listener| {
                        peers.listener = listener;
                        self.start(&spec, holding?, &record, &mut peers)
                    })
                    .map_err(|error| Ending::launch_failed(&error)),
                None => {
                    peers.listener = listener.ok().flatten();
                    self.adopt(history, &mut peers)
                        .map_err(|why| Ending::without_status(Reason::Lost, why))
                }
            };
            let ending = match container {
                Ok(container) => Monitor::new(folder, self.tree, container, &mut peers).run(),
                Err(ending) => ending,
            };
            if !for_exec {
                // If this fails, the agent still hears the ending, unless it is down as well.
                let _ = record.append(&Entry::Ended(ending.clone()));
            }
            ending
        });
        if let Err(error) = grants::release(folder, self.tree, id.as_str()) {
            ending.add_note(format!("{error:#}"));
        }
        if for_exec {
            record.delete(folder);
        } else {
            for name in Stream::BOTH
                .map(|stream| pipe_name(&id, stream))
                .iter()
                .chain([&socket])
            {
                folder.remove(name);
            }
            drop(record);
        }
        peers.part(ending);
        Ok(())
    }

    fn start(
        &mut self,
        spec: &ContainerSpec,
        holding: Option<Holding>,
        record: &Record,
        peers: &mut Peers,
    ) -> Result<Container> {
        spec.validate()?;
        let (folder, id) = (self.folder, self.order.id.clone());
        let own_uid = nix::unistd::geteuid().as_raw();
        let (identity, setting) = match &mut self.source {
            Source::Exec {
                identity,
                ignore_hangup,
                ..
            } => {
                // Another user must not share the caller's terminal session, into which they could type.
                let (own_session, ignore_hangup) = (identity.is_some(), *ignore_hangup);
                (
                    identity.take(),
                    Setting::Inherited {
                        own_session,
                        ignore_hangup,
                    },
                )
            }
            Source::Agent { account, client } => {
                let (client, input) = client.take().and_then(greet).unzip();
                let tty = client.as_ref().is_some_and(|client| client.hello.tty);
                peers.streams.client = client;
                if self.order.needs_client && input.is_none() {
                    bail!(
                        "the `run` that had the job's input or terminal was gone or suspended when its turn came: submit it again"
                    );
                }
                let rules = Rules {
                    settings: &self.tree.config,
                    services: &self.tree.capacity.services,
                    agent: *account,
                };
                let user = spec.user.as_deref().context("the order names no user")?;
                let identity = rules.admit(Identity::recall(folder, user)?, self.order.service)?;
                let input = input.map_or_else(|| File::open("/dev/null").map(OwnedFd::from), Ok)?;
                let [output, error] = match tty {
                    true => [input.try_clone()?, input.try_clone()?],
                    false => peers.streams.create(
                        folder,
                        &id,
                        identity.uid,
                        self.tree.config.jobs.log_limit.0,
                    )?,
                };
                (
                    Some(identity),
                    Setting::Clean {
                        stdio: [input, output, error],
                        tty,
                    },
                )
            }
        };
        let (grant, project) = holding
            .map(|held| (held.grant, held.project))
            .unwrap_or_default();
        let make_scratch = |room| {
            let dir = super::scratch::create(
                &self.tree.config,
                room,
                (id.as_str(), project),
                identity.as_ref(),
            )?;
            anyhow::Ok(dir.to_string_lossy().into_owned())
        };
        let scratch = grant.scratch.as_ref().map(make_scratch).transpose()?;

        let (pin, tree) = self.tree.pin(folder)?;
        if !self.sheltered {
            tree.placement.gain_access()?;
            tree.placement.monitors().join()?;
        }
        if let (Source::Exec { .. }, Some(misfit)) =
            (&self.source, tree.capacity.misfit(&spec.limits))
        {
            bail!(misfit);
        }
        let service = match self.source {
            Source::Exec {
                service: Some(name),
                ..
            } => {
                tree.require_service(name, spec.limits.memory.map(|size| size.0))?;
                name
            }
            _ => self.order.service.name(),
        };
        let parent = tree.nest(service, &self.order.branches)?;
        let made = Made {
            version: VERSION,
            boot_id: tree.boot_id.clone(),
            service: self.order.service,
            uid: identity.as_ref().map_or(own_uid, |identity| identity.uid),
            cgroup: tree.outline(parent.child(id.as_str()), service, &spec.limits, &grant)?,
            limits: spec.limits,
            grant,
            started_at_ms: now_ms(),
            started_monotonic_ms: monotonic_ms(),
            time_limit_grace: self.order.time_limit_grace,
        };
        record.append(&Entry::Made(made.clone()))?;

        let start = Start {
            spec,
            identity: identity.as_ref(),
            setting,
            assigned: Assigned {
                id: id.to_string(),
                gpus: made.grant.gpu_uuids().join(","),
                // The NodeManager sets no number of threads, and many applications ask for no vcores.
                threads: (made.service == Service::Local)
                    .then(|| spec.limits.vcores.as_f64().ceil() as u64),
                scratch,
            },
        };
        let spawn = || {
            let cgroups = tree.equip(&made, service)?;
            let oom = tree.watch_memory(&made.cgroup)?;
            rustix::process::set_child_subreaper(Some(rustix::process::getpid()))?;
            let (report, childs_end) = rustix::pipe::pipe_with(PipeFlags::CLOEXEC)?;
            let pid = cgroups.fork(|joined| {
                // Held until now, so that whoever pins a container next finds this process.
                drop(pin);
                start.run(joined, childs_end.into())
            })?;
            anyhow::Ok((pid.as_raw(), File::from(report), oom))
        };
        let (pid, report, oom) = spawn().inspect_err(|_| drop(remove_when_empty(&made.cgroup)))?;
        let _ = record.append(&Entry::Pid(pid));
        if let Source::Exec { .. } = self.source {
            // The command stays in the caller's process group. We leave, to outlive a KILL sent to it.
            let _ = rustix::process::setpgid(None, None);
        }
        let main = Main::Child {
            report: Some(report),
            own_session: start.has_own_session(),
        };
        Ok(Container {
            made,
            pid,
            main,
            oom,
            id,
        })
    }

    /// An `exec` chooses its own grant. The agent's stands, unless an `exec` has just taken part of it.
    fn take_grant(&self, spec: &ContainerSpec) -> Result<Option<Holding>> {
        if !spec.limits.needs_grant() {
            return Ok(None);
        }
        let wish = Wish {
            limits: &spec.limits,
            gpu_ids: &spec.gpu_ids,
            slices_will_do: false,
        };
        let ordered = &self.order.grant;
        let choose = |taken: &[Grant]| match &self.source {
            Source::Exec { stock, .. } => stock.grant(wish, taken).map_err(|lack| {
                let busy =
                    || format!("the container cannot start now: {lack}. `nodeward run` would wait");
                anyhow::Error::msg(stock.misfit(wish).unwrap_or_else(busy))
            }),
            _ if taken.iter().any(|other| other.clashes_with(ordered)) => bail!(Forestalled),
            _ => {
                // Root removes what a grant names, so the agent's word is not enough.
                let dirs = &self.tree.config.scratch.dirs;
                match ordered
                    .scratch
                    .as_ref()
                    .filter(|room| !dirs.contains(&room.dir))
                {
                    Some(room) => bail!("{} is no longer in scratch.dirs", room.dir.display()),
                    None => Ok(ordered.clone()),
                }
            }
        };
        let for_exec = matches!(self.source, Source::Exec { .. });
        let holding = grants::take(
            self.folder,
            self.tree,
            (self.order.id.as_str(), for_exec),
            choose,
        )?;
        if !holding.grant.cpus.is_empty() {
            self.tree.share_out_cpus(self.folder)?;
        }
        Ok(Some(holding))
    }

    /// Takes over from a monitor that died. The exit status went with it.
    fn adopt(&self, history: History, peers: &mut Peers) -> Result<Container, &'static str> {
        let made = history.made.ok_or(
            "the host restarted, or the container's record was damaged, while it was running",
        )?;
        if made.boot_id != self.tree.boot_id {
            return Err("the host restarted while the container was running");
        }
        for stream in Stream::BOTH {
            // An `exec` or a job with a terminal has no pipes.
            let _ = peers.streams.open(
                self.folder,
                &self.order.id,
                stream,
                self.tree.config.jobs.log_limit.0,
            );
        }
        // The number alone proves nothing: it may have been given to a stranger since.
        let pid = history
            .pid
            .or_else(|| made.cgroup.pids().first().copied())
            .unwrap_or(0);
        let main = Main::Adopted {
            pidfd: made.cgroup.member(pid),
        };
        let oom = self.tree.watch_memory(&made.cgroup).unwrap_or_default();
        Ok(Container {
            made,
            pid,
            main,
            oom,
            id: self.order.id.clone(),
        })
    }
}

fn is_disk_full(error: &anyhow::Error) -> bool {
    let kind = error.downcast_ref().map(std::io::Error::kind);
    matches!(
        kind,
        Some(ErrorKind::StorageFull | ErrorKind::QuotaExceeded)
    )
}

/// Hears an attached `run` out, and returns it with the job's standard input.
fn greet(socket: OwnedFd) -> Option<(Client, OwnedFd)> {
    let socket = UnixStream::from(socket);
    socket.set_nonblocking(false).ok()?;
    socket.set_read_timeout(Some(HELLO_TIME_LIMIT)).ok()?;
    let mut channel = Channel::new(socket).limited_to(1024);
    let hello = channel.receive().ok()?;
    channel.stream().set_nonblocking(true).ok()?;
    let input = channel.take_descriptor()?;
    Some((Client { channel, hello }, input))
}
