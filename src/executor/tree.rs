//! The one cgroup tree of a state directory, shared by its agent and its `exec`s.
//!
//! Three locks order them. `tree` is held exclusively to change the tree or its caps, and shared to
//! add a container. `users.lock` is held shared by everything that uses the tree, so whoever gets it
//! exclusively knows that the tree is idle. `agent.lock` is the executor's: while it is held, an
//! `exec` leaves the caps alone.

use std::borrow::Cow;
use std::ffi::OsStr;
use std::fs::File;
use std::io::{Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use super::record::{Made, Record};
use super::state::{self, EXECS, RECORDS};
use crate::capacity::{Capacity, Host};
use crate::cgroup::{Ceiling, Controller, Placement, Site};
use crate::config::Config;
use crate::container::Service;
use crate::folder::Folder;

/// The hidden verb that runs [`keep`].
pub const KEEPER_VERB: &str = "keep-tree";
/// How long an idle systemd scope stays, so that `exec`s in a row do not each pay for a new one.
const LINGER: Duration = Duration::from_secs(2);

const TREE: &str = "tree";
const USERS_LOCK: &str = "users.lock";
pub const AGENT_LOCK: &str = "agent.lock";

/// What the `tree` file holds.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Tree {
    pub version: u32,
    pub boot_id: String,
    /// `/proc/PID/cgroup` of the process that placed the tree.
    origin: String,
    placed_by: crate::config::Cgroups,
    pub placement: Placement,
    pub capacity: Capacity,
    /// The config that the caps come from. While an agent runs, the executor's rules do too.
    pub config: Config,
    /// While any container is pinned, the CPUs that are left to the others.
    pub(super) unpinned_cpus: Option<Vec<u32>>,
    /// Whether this process placed it.
    #[serde(skip)]
    pub(super) newly_placed: bool,
    /// The file's bytes when this was read or written. While they stay, no launch parses them.
    #[serde(skip)]
    stored: Vec<u8>,
}

/// The `tree` file, locked until this is dropped.
pub(super) struct TreeLock<'a> {
    folder: &'a Folder,
    file: File,
}

impl<'a> TreeLock<'a> {
    fn take(folder: &'a Folder, lock: fn(&File) -> std::io::Result<()>) -> Result<Self> {
        let file = folder.create_file(TREE)?;
        lock(&file).with_context(|| folder.cannot("lock", TREE))?;
        Ok(Self { folder, file })
    }

    fn read(&self) -> Option<Tree> {
        self.read_unless(None).map(Cow::into_owned)
    }

    /// Gives `known` back if that is what the file holds.
    fn read_unless<'t>(&self, known: Option<&'t Tree>) -> Option<Cow<'t, Tree>> {
        let mut stored = Vec::with_capacity(4096);
        (&self.file).take(u64::MAX).read_to_end(&mut stored).ok()?;
        if let Some(known) = known.filter(|known| known.stored == stored) {
            return Some(Cow::Borrowed(known));
        }
        let tree = serde_json::from_slice(&stored).ok()?;
        Some(Cow::Owned(Tree { stored, ..tree }))
    }

    fn write(&self, tree: &mut Tree) -> Result<()> {
        // In place, so that it needs no new block on a full disk. A crash leaves a file that does not
        // parse, and the tree is then placed anew.
        tree.stored = serde_json::to_vec(tree)?;
        let written = self.file.write_all_at(&tree.stored, 0);
        written
            .and_then(|()| self.file.set_len(tree.stored.len() as u64))
            .with_context(|| self.folder.cannot("write", TREE))
    }
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Role {
    Exec,
    Executor,
}

/// Makes this process a user of the tree for as long as the returned file is open, placing the tree
/// and setting its caps as needed.
pub(super) fn claim(folder: &Folder, config: &Config, role: Role) -> Result<(File, Tree)> {
    let lock = TreeLock::take(folder, File::lock)?;
    let users = folder.create_file(USERS_LOCK)?;
    let idle = users.try_lock().is_ok();
    users.lock_shared()?;
    let boot_id = state::boot_id()?;
    let origin = std::fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
    if idle || role == Role::Executor {
        sweep_execs(folder, &boot_id, idle)?;
    }

    let outdated = |tree: &Tree| {
        let elsewhere = tree.placement.unit.is_none() && tree.origin != origin;
        elsewhere || tree.placed_by != config.cgroups || !tree.placement.gaps.is_empty()
    };
    let retire =
        |tree: &Tree| idle && outdated(tree) && tree.placement.remove(&tree.placed_by).is_ok();
    let tree = match lock
        .read()
        .filter(|tree| tree.boot_id == boot_id && !retire(tree))
    {
        Some(mut tree) => {
            tree.placement.require_allowed(&config.cgroups)?;
            tree.mend(&lock)?;
            // The pools file may have changed, which only reading it would tell.
            let differs = tree.config.settings != config.settings || config.pools.file.is_some();
            let agent_runs =
                || anyhow::Ok(folder.create_file(AGENT_LOCK)?.try_lock_shared().is_err());
            if idle || role == Role::Executor || (differs && !agent_runs()?) {
                tree.configure(&lock, config, role)?;
            }
            tree
        }
        None => {
            // A bad pools file is refused before anything is made.
            super::pools::services(Some(folder), config)?;
            let placement = place(config)?;
            let mut tree = Tree {
                version: super::protocol::VERSION,
                boot_id,
                origin,
                placed_by: config.cgroups.clone(),
                capacity: capacity(Some(folder), &placement, config, role)?,
                placement,
                config: config.clone(),
                unpinned_cpus: None,
                newly_placed: true,
                stored: Vec::new(),
            };
            tree.set_caps(folder, &tree.capacity)?;
            lock.write(&mut tree)?;
            tree
        }
    };
    tree.placement.gain_access()?;
    if role == Role::Executor {
        tree.sweep_cgroups(folder);
    }
    Ok((users, tree))
}

pub(super) fn name(state_dir: &Path) -> String {
    format!(
        "nodeward-{:08x}",
        crc32fast::hash(state_dir.as_os_str().as_bytes())
    )
}

fn place(config: &Config) -> Result<Placement> {
    Placement::found(&Site {
        settings: &config.cgroups,
        name: &name(&config.node.state_dir),
        keeper_args: &[OsStr::new(KEEPER_VERB), config.node.state_dir.as_os_str()],
    })
}

fn capacity(
    folder: Option<&Folder>,
    placement: &Placement,
    config: &Config,
    role: Role,
) -> Result<Capacity> {
    let mut ceiling = Ceiling::of(&placement.root);
    if role == Role::Executor {
        ceiling = ceiling.and(Ceiling::of_this_process()?);
    }
    Ok(Capacity {
        services: super::pools::services(folder, config)?,
        ..Capacity::of(&Host::detect(ceiling)?, config)
    })
}

/// Makes a tree as `config` would, to see what it could enforce, and removes it again.
pub fn trial(config: &Config) -> Result<(Placement, Capacity)> {
    let placement = Placement::trial(&Site {
        settings: &config.cgroups,
        name: &format!("nodeward-check-{}", std::process::id()),
        keeper_args: &[OsStr::new(KEEPER_VERB)],
    })?;
    let capacity = capacity(None, &placement, config, Role::Executor)?;
    Ok((placement, capacity))
}

impl Tree {
    /// Becomes the tree as last written, in a process that has claimed it.
    pub(super) fn refresh(&mut self, folder: &Folder) {
        let lock = TreeLock::take(folder, File::lock_shared).ok();
        if let Some(Cow::Owned(tree)) = lock.and_then(|lock| lock.read_unless(Some(self))) {
            *self = tree;
        }
    }

    /// The tree, whole, with a lock that keeps its caps from changing. `self` is the fallback if
    /// the file is gone.
    pub(super) fn pin<'a>(&self, folder: &'a Folder) -> Result<(TreeLock<'a>, Cow<'_, Self>)> {
        let lock = TreeLock::take(folder, File::lock_shared)?;
        if let Some(tree) = lock
            .read_unless(Some(self))
            .filter(|tree| tree.is_standing())
        {
            return Ok((lock, tree));
        }
        drop(lock);
        let (lock, tree) = self.lock_mended(folder)?;
        Ok((lock, Cow::Owned(tree)))
    }

    pub(super) fn lock_mended<'a>(&self, folder: &'a Folder) -> Result<(TreeLock<'a>, Self)> {
        let lock = TreeLock::take(folder, File::lock)?;
        let mut tree = lock.read().unwrap_or_else(|| self.clone());
        tree.mend(&lock)?;
        lock.write(&mut tree)?;
        Ok((lock, tree))
    }

    /// Puts `config` in force for the agent, on running containers too.
    pub(super) fn reconfigure(&self, folder: &Folder, config: &Config) -> Result<Self> {
        let (lock, mut tree) = self.lock_mended(folder)?;
        tree.configure(&lock, config, Role::Executor)?;
        Ok(tree)
    }

    /// Keeps every container that is not pinned off the CPUs of those that are.
    pub(super) fn share_out_cpus(&self, folder: &Folder) -> Result<()> {
        let (lock, mut tree) = self.lock_mended(folder)?;
        let mut pinned = super::grants::held(folder, &tree.boot_id);
        pinned.retain(|holding| !holding.grant.cpus.is_empty());
        let cpus = Vec::from_iter(pinned.iter().flat_map(|holding| holding.grant.cpus.clone()));
        let containers = tree.containers(Controller::Cpu);
        let others = containers.filter(|(id, _)| pinned.iter().all(|holding| holding.id != *id));
        let left = tree
            .placement
            .keep_off(&cpus, others.map(|(_, cgroup)| cgroup).collect())?;
        tree.unpinned_cpus = (!cpus.is_empty()).then_some(left);
        lock.write(&mut tree)
    }

    fn is_standing(&self) -> bool {
        let placement = &self.placement;
        [
            placement.monitors(),
            placement.no_gpu(),
            placement.service(Service::Local),
            placement.service(Service::Yarn),
        ]
        .into_iter()
        .chain(
            self.capacity
                .services
                .iter()
                .map(|(name, _)| placement.capped().child(name)),
        )
        .all(|cgroup| cgroup.exists())
    }

    /// Rebuilds what somebody removed, caps included.
    fn mend(&mut self, lock: &TreeLock) -> Result<()> {
        if self.is_standing() {
            return Ok(());
        }
        match self.placement.root.exists() {
            true => self.placement.rebuild()?,
            false => self.placement = place(&self.config)?,
        }
        self.set_caps(lock.folder, &self.capacity)?;
        lock.write(self)
    }

    fn configure(&mut self, lock: &TreeLock, config: &Config, role: Role) -> Result<()> {
        let capacity = capacity(Some(lock.folder), &self.placement, config, role)?;
        if capacity == self.capacity && *config == self.config && role == Role::Exec {
            return Ok(());
        }
        if let Err(error) = self.set_caps(lock.folder, &capacity) {
            let _ = self.set_caps(lock.folder, &self.capacity);
            return Err(error);
        }
        (self.capacity, self.config) = (capacity, config.clone());
        lock.write(self)
    }

    fn set_caps(&self, folder: &Folder, capacity: &Capacity) -> Result<()> {
        let capped = self.placement.capped();
        capped.change_memory_limit(Some(capacity.memory_bytes), self.placement.swap)?;
        capped.set_pids_limit(capacity.pids)?;
        self.set_services(capacity)?;

        let is_strict = |made: &Made| made.limits.strict || capacity.strict || self.capacity.strict;
        let containers = self.containers(Controller::Cpu);
        let records = containers.filter_map(|(id, _)| {
            Record::peek(folder, RECORDS, &id)
                .or_else(|| Record::peek(folder, EXECS, &id))?
                .made
        });
        let strict: Vec<Made> = records.filter(is_strict).collect();
        // A container may end at any moment, taking its cgroup along.
        let set_share = |made: &Made, cores| {
            made.cgroup.set_cpu_cap(cores).or_else(|error| {
                if made.cgroup.exists() {
                    Err(error)
                } else {
                    Ok(())
                }
            })
        };

        // v1 refuses a quota under a child's, so the children let go of theirs first. A child that
        // was just removed still counts for a moment.
        strict.iter().try_for_each(|made| set_share(made, None))?;
        let mut tries = 0..100;
        while capped.set_cpu_cap(capacity.cpu_cap()).is_err() && tries.next().is_some() {
            std::thread::sleep(Duration::from_millis(10));
        }
        capped.set_cpu_cap(capacity.cpu_cap())?;
        strict
            .iter()
            .try_for_each(|made| set_share(made, capacity.cpu_share(&made.limits)))
    }

    /// Removes the empty cgroups that no monitor looks after.
    fn sweep_cgroups(&self, folder: &Folder) {
        let mut seen = std::collections::HashSet::new();
        for dir in &self.placement.capped().dirs {
            for (id, cgroup) in self.containers(dir.controllers[0]) {
                if seen.insert(id.clone())
                    && ![RECORDS, EXECS]
                        .iter()
                        .any(|kind| Record::is_held(folder, kind, &id))
                {
                    let _ = cgroup.remove();
                }
            }
        }
    }
}

/// Clears away what is left of each `exec` that was killed together with its monitor.
fn sweep_execs(folder: &Folder, boot_id: &str, idle: bool) -> Result<()> {
    for id in folder.names(EXECS)? {
        let Some(record) = Record::take(folder, EXECS, &id)? else {
            continue;
        };
        match record.history().made {
            Some(made) if made.boot_id == boot_id => {
                made.cgroup.kill();
                if super::monitor::remove_when_empty(&made.cgroup).is_err() {
                    continue;
                }
            }
            // An `exec` that is starting makes its record a moment before it locks it.
            None if !idle => continue,
            _ => {}
        }
        record.delete(folder);
    }
    Ok(())
}

/// Removes the tree if nothing uses it, and says whether it did.
pub(super) fn remove_if_idle(folder: &Folder) -> Result<bool> {
    let lock = TreeLock::take(folder, File::lock)?;
    if folder.create_file(USERS_LOCK)?.try_lock().is_err() {
        return Ok(false);
    }
    if let Some(tree) = lock.read() {
        sweep_execs(folder, &tree.boot_id, true)?;
        tree.placement.remove(&tree.placed_by)?;
    }
    lock.file.set_len(0)?;
    Ok(true)
}

/// The keeper of a systemd scope: it stays in the scope until the tree has been idle for a while.
/// With no state directory, it stays until its standard input ends.
pub fn keep(state_dir: Option<&Path>) -> Result<()> {
    crate::sys::close_inherited(&[])?;
    let folder = state_dir.map(state::executor_folder).transpose()?;
    std::io::stdout().write_all(b"\n")?;
    std::io::stdin().read_to_end(&mut Vec::new())?;
    let Some(folder) = folder else { return Ok(()) };
    let users = folder.create_file(USERS_LOCK)?;
    loop {
        users.lock()?;
        users.unlock()?;
        std::thread::sleep(LINGER);
        let state_is_gone = || !folder.path().exists();
        if remove_if_idle(&folder).unwrap_or_else(|_| state_is_gone()) {
            return Ok(());
        }
    }
}
