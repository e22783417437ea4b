//! Taking YARN's directories over from a NodeManager, and giving them back.

use std::io::Read;

use anyhow::{Context, Result};
use rustix::fs::OFlags;

use super::app_dirs::open_root;
use crate::folder::Folder;
use crate::hadoop::roots::Roots;

/// The containers that a NodeManager started in these directories, and that still run.
pub fn rivals(roots: &Roots) -> Vec<String> {
    let mut alive = Vec::new();
    for root in roots.local.iter().flat_map(|root| Folder::open(root)) {
        let names = |path: &str| root.names(path).unwrap_or_default();
        for app in names("nmPrivate") {
            let mut ids = names(&format!("nmPrivate/{app}"));
            ids.retain(|id| is_alive(&root, &app, id).unwrap_or(false));
            alive.extend(ids);
        }
    }
    alive
}

/// The number in the pid file may be another process's by now, which would lack the variable.
fn is_alive(root: &Folder, app: &str, id: &str) -> Result<bool> {
    let file = root.file(format!("nmPrivate/{app}/{id}/{id}.pid"), OFlags::NONBLOCK)?;
    let pid = std::io::read_to_string(file.take(32))?.trim().parse()?;
    let variables = procfs::process::Process::new(pid)?.environ()?;
    Ok(variables
        .iter()
        .any(|(name, value)| name == "CONTAINER_ID" && value == id))
}

/// Removes the caches, whose owners and modes a NodeManager could not work with. Each first gets the
/// name that a NodeManager gives what it is deleting, so that either of us finishes an interrupted job.
pub fn vacate(roots: &Roots) -> Result<()> {
    // All are renamed before any is removed, since new containers may come while the removal goes on.
    let existing = roots.local.iter().filter(|root| root.is_dir());
    let renamed = Vec::from_iter(existing.map(|root| open_root(root).inspect(rename_caches)));
    let mut outcome = Ok(());
    for root in renamed {
        outcome = root.and_then(|root| remove_renamed(&root)).and(outcome);
    }
    outcome
}

/// Each cache, and the start of its name while it is being removed.
const CACHES: [(&str, &str); 2] = [
    ("usercache", "usercache_DEL_"),
    ("filecache", "filecache_DEL_"),
];

fn rename_caches(root: &Folder) {
    for (cache, prefix) in CACHES {
        let doomed = format!("{prefix}{}", crate::units::now_ms());
        let _ = rustix::fs::renameat(root, cache, root, doomed);
    }
}

fn remove_renamed(root: &Folder) -> Result<()> {
    for name in root.names(".")? {
        if CACHES.iter().any(|(_, prefix)| name.starts_with(prefix)) {
            // This follows no link, and works from descriptors.
            let removed = std::fs::remove_dir_all(root.short_path(&name));
            removed.with_context(|| root.cannot("remove", &name))?;
        }
    }
    Ok(())
}
