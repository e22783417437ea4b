//! Who holds which GPUs, cores and scratch space: one file for each container with a [`Grant`], shared
//! by the agent and every `exec`. An entry counts for as long as its container has a monitor or a
//! process, so no crash can leave anything held, or free what is still in use.
//!
//! A file is the scratch bytes in use, as 20 digits that are rewritten in place, and then JSON.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::Write;
use std::os::unix::fs::FileExt;

use anyhow::{Context, Result};
use rustix::fs::OFlags;
use serde::{Deserialize, Serialize};

use super::record::Record;
use super::scratch;
use super::state::{EXECS, GRANTS, RECORDS};
use super::tree::Tree;
use crate::folder::Folder;
use crate::grant::Grant;

const LOCK: &str = "grants.lock";
const DIGITS: usize = 20;

/// Monitors outlive upgrades: fields may be added, with a default, but never renamed.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Holding {
    pub id: String,
    pub for_exec: bool,
    pub grant: Grant,
    /// The quota project of its scratch directory.
    pub project: u32,
    #[serde(skip)]
    pub scratch_used: u64,
}

fn name(id: &str) -> String {
    format!("{GRANTS}/{id}")
}

impl Holding {
    fn read(folder: &Folder, id: &str) -> Option<Self> {
        let bytes = folder.read(&name(id)).ok()?;
        let (used, json) = bytes.split_at_checked(DIGITS)?;
        Some(Self {
            scratch_used: str::from_utf8(used).ok()?.parse().ok()?,
            ..serde_json::from_slice(json).ok()?
        })
    }

    fn records(&self) -> &'static str {
        if self.for_exec { EXECS } else { RECORDS }
    }

    /// The container's processes.
    pub(super) fn pids(&self, folder: &Folder, boot_id: &str) -> BTreeSet<i32> {
        let made = Record::peek(folder, self.records(), &self.id).and_then(|history| history.made);
        let made = made.filter(|made| made.boot_id == boot_id);
        made.map(|made| made.cgroup.pids()).unwrap_or_default()
    }

    fn counts(&self, folder: &Folder, boot_id: &str) -> bool {
        Record::is_held(folder, self.records(), &self.id) || !self.pids(folder, boot_id).is_empty()
    }
}

fn entries(folder: &Folder) -> impl Iterator<Item = Holding> {
    let ids = folder.names(GRANTS).unwrap_or_default().into_iter();
    ids.filter_map(|id| Holding::read(folder, &id))
}

pub fn held(folder: &Folder, boot_id: &str) -> Vec<Holding> {
    Vec::from_iter(entries(folder).filter(|holding| holding.counts(folder, boot_id)))
}

/// The processes of a container that has a grant.
pub(super) fn pids(folder: &Folder, boot_id: &str, id: &str) -> BTreeSet<i32> {
    let holding = Holding::read(folder, id);
    holding
        .map(|it| it.pids(folder, boot_id))
        .unwrap_or_default()
}

/// What the `exec`s hold. The agent knows the rest.
pub fn held_by_execs(folder: &Folder, boot_id: &str) -> impl Iterator<Item = Holding> {
    entries(folder).filter(move |holding| holding.for_exec && holding.counts(folder, boot_id))
}

fn lock(folder: &Folder) -> Result<File> {
    let file = folder.create_file(LOCK)?;
    file.lock().with_context(|| folder.cannot("lock", LOCK))?;
    Ok(file)
}

/// Records the grant that `choose` makes in view of the others. The caller holds the
/// container's record.
pub(super) fn take(
    folder: &Folder,
    tree: &Tree,
    (id, for_exec): (&str, bool),
    choose: impl FnOnce(&[Grant]) -> Result<Grant>,
) -> Result<Holding> {
    let _lock = lock(folder)?;
    let others = held(folder, &tree.boot_id).into_iter();
    let others = others.filter(|other| other.id != id);
    let grant = choose(&Vec::from_iter(others.map(|other| other.grant)))?;
    let holding = Holding {
        id: id.into(),
        for_exec,
        grant,
        project: scratch::new_project()?,
        scratch_used: 0,
    };
    let text = format!("{:0DIGITS$}{}", 0, serde_json::to_string(&holding)?);
    let file = folder.file(name(id), OFlags::WRONLY | OFlags::CREATE | OFlags::TRUNC);
    file.and_then(|mut file| file.write_all(text.as_bytes()))
        .inspect_err(|_| folder.remove(&name(id)))
        .with_context(|| folder.cannot("write", name(id)))?;
    Ok(holding)
}

pub(super) fn note_scratch_used(folder: &Folder, id: &str, bytes: u64) {
    if let Ok(file) = folder.file(name(id), OFlags::WRONLY) {
        let _ = file.write_all_at(format!("{bytes:0DIGITS$}").as_bytes(), 0);
    }
}

/// Gives back whatever a container that has no process left was granted.
pub(super) fn release(folder: &Folder, tree: &Tree, id: &str) -> Result<()> {
    let Some(Holding { grant, project, .. }) = Holding::read(folder, id) else {
        return Ok(());
    };
    let removed = grant.scratch.map_or(Ok(()), |scratch| {
        scratch::remove(&tree.config, &scratch.dir, id, Some(project))
    });
    folder.remove(&name(id));
    if !grant.cpus.is_empty() {
        tree.share_out_cpus(folder)?;
    }
    removed
}

/// Releases what was left by containers that died together with their monitors.
pub(super) fn sweep(folder: &Folder, tree: &Tree) {
    for holding in entries(folder).filter(|holding| !holding.counts(folder, &tree.boot_id)) {
        // With its record in hand, so that the container cannot be starting again.
        if let Ok(Some(record)) = Record::take(folder, holding.records(), &holding.id) {
            let _ = release(folder, tree, &holding.id);
            if !record.history().begun {
                record.delete(folder);
            }
        }
    }
    // A power cut can lose an entry and keep its directory. The entry is always written first.
    for dir in &tree.config.scratch.dirs {
        for id in scratch::ids(&tree.config, dir) {
            if Holding::read(folder, &id).is_none() {
                let _ = scratch::remove(&tree.config, dir, &id, None);
            }
        }
    }
}
