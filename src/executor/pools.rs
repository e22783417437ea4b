//! The executor's part in pools: it reads the file, shapes the cgroups, and writes the exports.

use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use rustix::fs::AtFlags;
use serde::de::DeserializeOwned;

use super::tree::Tree;
use crate::capacity::Capacity;
use crate::cgroup::{Cgroup, Controller, POOL_PREFIX};
use crate::config::Config;
use crate::container::Service;
use crate::folder::Folder;
use crate::pools::{self, Branch, Format, Plan, PoolName, Services};
use crate::units::Vcores;

/// The last pools file that was good, as a [`Plan`].
const STORED: &str = "pools";
/// Its services again, so that an `exec` need not parse it all.
const SERVICES: &str = "services";

/// The last good pools. While a pools file is in force, a failure here never means that there are none.
pub fn stored(folder: &Folder) -> Result<Plan> {
    read(folder, STORED).context("`nodeward reload` stores the pools again")
}

fn stored_services(folder: &Folder) -> Option<Services> {
    let of_plan = || Some(stored(folder).ok()?.services);
    read(folder, SERVICES).ok().or_else(of_plan)
}

fn read<T: DeserializeOwned>(folder: &Folder, name: &str) -> Result<T> {
    let read = || anyhow::Ok(serde_json::from_slice(&folder.read(name)?)?);
    read().with_context(|| folder.cannot("read", name))
}

pub(super) fn store(folder: &Folder, plan: Option<&Plan>) -> Result<()> {
    let Some(plan) = plan else {
        folder.remove(SERVICES);
        return folder.remove_durably(STORED);
    };
    // The files are left alone if they can be, so that an agent can start on a full disk.
    let is_for_agent = |stat: rustix::fs::Stat| stat.st_mode & 0o004 != 0;
    if stored(folder).ok().as_ref() != Some(plan)
        || !rustix::fs::statat(folder, STORED, AtFlags::empty()).is_ok_and(is_for_agent)
    {
        folder.remove(SERVICES);
        folder.replace(STORED, &serde_json::to_vec(plan)?, true)?;
    }
    if read(folder, SERVICES).ok().as_ref() != Some(&plan.services) {
        // Without this copy the plan is read.
        let _ = folder.replace(SERVICES, &serde_json::to_vec(&plan.services)?, true);
    }
    Ok(())
}

/// The services in the pools file or, while that is bad, those of the last good one.
pub(super) fn services(folder: Option<&Folder>, config: &Config) -> Result<Services> {
    let Some(file) = &config.pools.file else {
        return Ok(Services::default());
    };
    let main = config.main_service();
    let last_good = folder.and_then(stored_services);
    let read = pools::load_services(file).and_then(|services| {
        if last_good.as_ref() != Some(&services) {
            // A change counts only if the whole file is good.
            config.load_pools()?;
        }
        services.settle(main)
    });
    read.or_else(|error| last_good.ok_or(error)?.settle(main))
}

/// Brings the files that a ResourceManager reads up to date with `set`.
pub(super) fn export(folder: &Folder, config: &Config, set: &str) -> Result<Vec<String>> {
    let plan = stored(folder)?.with_set(set)?;
    let mut warnings = Vec::new();
    for (format, path) in [
        (Format::Fair, &config.pools.export_fair),
        (Format::Capacity, &config.pools.export_capacity),
    ] {
        if let Some(path) = path {
            let (export, shown) = (plan.export(format), path.display());
            replace(path, &export.xml)
                .with_context(|| format!("cannot write the export {shown}"))?;
            warnings.extend(export.notes.iter().map(|note| format!("{shown}: {note}")));
        }
    }
    Ok(warnings)
}

/// The folder may be Hadoop's own, so nothing that is already there is opened for writing.
fn replace(path: &Path, text: &str) -> std::io::Result<()> {
    let is_same = |stat: std::fs::Metadata| stat.is_file() && stat.len() == text.len() as u64;
    if path.symlink_metadata().is_ok_and(is_same) && std::fs::read(path)? == text.as_bytes() {
        return Ok(());
    }
    let draft = path.with_added_extension("draft");
    let _ = std::fs::remove_file(&draft);
    let mut options = std::fs::File::options();
    let mut file = options
        .write(true)
        .create_new(true)
        .mode(0o644)
        .open(&draft)?;
    let written = file
        .write_all(text.as_bytes())
        .and_then(|()| file.sync_all());
    written
        .and_then(|()| std::fs::rename(&draft, path))
        .inspect_err(|_| drop(std::fs::remove_file(&draft)))
}

fn weight(of: f64) -> Vcores {
    Vcores((of.min(1e6) * 1000.0).round() as u64)
}

fn cgroup_name(pool: &PoolName) -> String {
    format!("{POOL_PREFIX}{}", pool.escaped_last_part())
}

impl Tree {
    /// Divides the node's cap among `capacity`'s services, in place of those in force.
    pub(super) fn set_services(&self, capacity: &Capacity) -> Result<()> {
        let (services, capped) = (&capacity.services, self.placement.capped());
        if services.is_empty() && self.capacity.services.is_empty() {
            return Ok(());
        }
        let mut names = capped.all_children();
        names.extend(services.iter().map(|(name, _)| name.to_owned()));
        for name in &names {
            let share = services.iter().find(|(other, _)| other == name);
            let (percent, bytes) = match share {
                Some((_, percent)) => (percent, Some(capacity.memory_of(name))),
                None if services.is_empty() => (1.0, None),
                None => (services.left().max(1.0), None),
            };
            let (own, io_weight) = (capped.child(name), (percent * 10.0) as u64);
            let limit = || {
                own.grow()?;
                own.set_cpu_weight(weight(percent))?;
                own.change_memory_limit(bytes, self.placement.swap)
            };
            limit().with_context(|| format!("cannot give the service {name} its share"))?;
            // Not every kernel has an I/O weight, and `check` says whether this one does.
            let _ = self.placement.set_io_weight(name, io_weight);
            if share.is_none()
                && ![Service::Local, Service::Yarn]
                    .map(Service::name)
                    .contains(&&**name)
            {
                own.prune();
                self.placement.io_service(name).prune();
            }
        }
        Ok(())
    }

    /// The cgroup that a container goes in, with its pools' made if need be.
    pub(super) fn nest(&self, service: &str, branches: &[Branch]) -> Result<Cgroup> {
        let mut cgroup = self.placement.capped().child(service);
        for branch in branches {
            cgroup = cgroup.child(&cgroup_name(&branch.pool));
            if cgroup.grow()? {
                cgroup.set_cpu_weight(weight(branch.weight))?;
                if let Some(bytes) = branch.memory_bytes {
                    cgroup.set_memory_limit(bytes, self.placement.swap)?;
                }
            } else if cgroup.memory_limit() != branch.memory_bytes {
                // The job was admitted under a limit that the agent has yet to have set. If that
                // is under what the pool holds, the agent hears so then.
                let _ = cgroup.change_memory_limit(branch.memory_bytes, self.placement.swap);
            }
        }
        Ok(cgroup)
    }

    /// Refuses an `exec` in a service that has no share, or too little memory for it.
    pub(super) fn require_service(&self, name: &str, memory: Option<u64>) -> Result<()> {
        let services = &self.capacity.services;
        ensure!(
            services.has(name),
            "the service {name:?} has no share of this node: give it one under [services] in the pools file, and run `nodeward reload`"
        );
        let most = self.capacity.memory_of(name);
        ensure!(
            memory.is_none_or(|bytes| bytes <= most),
            "the service {name} has {} of memory in all: ask for less, or raise its share",
            crate::units::Size(most)
        );
        Ok(())
    }

    /// Gives the pools in `branches` their numbers, and removes the others' cgroups if they are empty.
    pub(super) fn shape(&self, folder: &Folder, branches: &[Branch]) -> Result<()> {
        // No launch is between making its pool's cgroup and its own while this is held.
        let (_lock, tree) = self.lock_mended(folder)?;
        let local = tree.placement.service(Service::Local);
        let (mut outcome, mut wanted) = (Ok(()), std::collections::HashSet::new());
        for branch in branches {
            let names = Vec::from_iter(branch.pool.lineage().filter(|at| !at.is_root()));
            let path = Vec::from_iter(names.iter().rev().map(cgroup_name)).join("/");
            let (cgroup, bytes) = (local.child(&path), branch.memory_bytes);
            if !branch.pool.is_root() && cgroup.exists() {
                let set = cgroup.set_cpu_weight(weight(branch.weight));
                let set = set.and_then(|()| cgroup.change_memory_limit(bytes, tree.placement.swap));
                outcome = outcome.and(set.with_context(|| format!("in the pool {}", branch.pool)));
            }
            wanted.insert(path);
        }
        let mut found = vec![String::new()];
        for next in 0.. {
            let Some(path) = found.get(next).cloned() else {
                break;
            };
            let names = local.child(&path).all_children().into_iter();
            let pools = names.filter(|name| name.starts_with(POOL_PREFIX));
            found.extend(pools.map(|name| Path::new(&path).join(name).display().to_string()));
        }
        let unwanted = found[1..]
            .iter()
            .rev()
            .filter(|path| !wanted.contains(*path));
        unwanted.for_each(|path| local.child(path).prune());
        outcome
    }

    /// Each container's id and cgroup, as one controller's hierarchy shows them.
    pub(super) fn containers(
        &self,
        controller: Controller,
    ) -> impl Iterator<Item = (String, Cgroup)> {
        let capped = self.placement.capped();
        let services = capped.children(controller).into_iter();
        let mut parents = Vec::from_iter(services.map(|name| capped.child(&name)));
        let mut containers = Vec::new();
        while let Some(parent) = parents.pop() {
            for name in parent.children(controller) {
                let cgroup = parent.child(&name);
                match name.starts_with(POOL_PREFIX) {
                    true => parents.push(cgroup),
                    false => containers.push((name, cgroup)),
                }
            }
        }
        containers.into_iter()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_services_are_read_without_the_plan_and_from_it_if_they_are_missing() {
        let root = tempfile::tempdir().unwrap();
        let folder = Folder::open(root.path()).unwrap();
        let plan = |text| pools::parse(text, Path::new("p")).unwrap();
        let [old, new] = ["services.impala = 10", "services.impala = 20"].map(plan);
        store(&folder, Some(&old)).unwrap();
        folder.remove(SERVICES);
        assert_eq!(stored_services(&folder), Some(old.services));

        store(&folder, Some(&new)).unwrap();
        folder.remove(STORED);
        assert_eq!(stored_services(&folder), Some(new.services));
        store(&folder, None).unwrap();
        assert_eq!(stored_services(&folder), None);
    }
}
