//! Finds out what there is to grant. The agent, `exec`s and the containers' watchers share one reading
//! of the GPUs, and at most one NVML query is ever outstanding.

use std::fs::File;
use std::os::unix::fs::MetadataExt;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use serde::{Deserialize, Serialize};

use super::faults::Faults;
use super::monitor::monotonic_ms;
use super::tree::Tree;
use super::{grants, scratch};
use crate::cgroup::{Cgroup, Controller};
use crate::folder::Folder;
use crate::grant::{Scratch, Stock};
use crate::hardware::gpu::GpuUser;
use crate::hardware::gpu::{Problem, ProblemKind};
use crate::hardware::probe::{self, Probed};
use crate::hardware::{self, xid};
use crate::units::{Size, now_ms};

const LOCK: &str = "gpus.lock";
const READING: &str = "gpu-reading";
/// Where NVML is slow, routine checks are spaced so as to take a twentieth of the time, within reason.
const SPACING: u64 = 20;
const LONGEST_SPACING_MS: u64 = 120_000;
/// These can be listed among the compute processes, and hold no GPU against us. The kernel cuts names at 15 bytes.
const DISPLAY_SERVERS: [&str; 6] = [
    "Xorg",
    "Xwayland",
    "gnome-shell",
    "gnome-remote-de",
    "kwin_wayland",
    "kwin_x11",
];

#[derive(Serialize, Deserialize)]
pub(super) struct Reading {
    /// The boot and the library.
    source: String,
    /// On the monotonic clock.
    pub began_ms: u64,
    took_ms: u64,
    pub probed: Probed,
}

/// With `max_age`, an earlier reading of the GPUs will do.
pub(super) fn stock(
    folder: &Folder,
    tree: &Tree,
    gpus: bool,
    max_age: Option<Duration>,
) -> Result<Stock> {
    grants::sweep(folder, tree);
    let probed = match gpus {
        true => {
            read_gpus(folder, tree, max_age).map_or_else(Probed::from, |reading| reading.probed)
        }
        false => Probed::default(),
    };
    let is_outsider = |user: &GpuUser| {
        let name = user.name.as_deref().unwrap_or_default();
        user.computes && user.container.is_none() && !DISPLAY_SERVERS.contains(&name)
    };
    let held = grants::held(folder, &tree.boot_id);
    let offer = |dir: &std::path::PathBuf| {
        let here = held
            .iter()
            .filter(|h| h.grant.scratch.as_ref().is_some_and(|s| s.dir == *dir));
        let ours: u64 = here.map(|holding| holding.scratch_used).sum();
        Some(Scratch {
            dir: dir.clone(),
            size: Size(scratch::room(dir).ok()? + ours),
        })
    };
    // Two folders on one filesystem would offer its room twice.
    let mut filesystems = std::collections::HashSet::new();
    let dirs = tree.config.scratch.dirs.iter();
    let dirs = dirs.filter(|dir| {
        dir.metadata()
            .is_ok_and(|stat| filesystems.insert(stat.dev()))
    });
    Ok(Stock {
        gpu: probed.inventory,
        outsiders: probed.users.into_iter().filter(is_outsider).collect(),
        cores: hardware::cores()?,
        threads_are_vcores: tree.config.resources.count_logical_processors_as_cores,
        scratch: dirs.filter_map(offer).collect(),
    })
}

/// Only for a process of its own in the tree: this can block for long, and leaves its devices cgroup.
pub(super) fn read_gpus(
    folder: &Folder,
    tree: &Tree,
    max_age: Option<Duration>,
) -> Result<Reading> {
    let settings = &tree.config.gpu;
    let source = format!("{} {:?}", tree.boot_id, settings.nvml_library);
    let asked_ms = monotonic_ms();
    let stored = || {
        let reading: Reading = serde_json::from_slice(&folder.read(READING).ok()?).ok()?;
        (reading.source == source).then_some(reading)
    };
    let will_do = |reading: &Reading| {
        let spacing = match reading.probed.inventory.trouble() {
            Some(_) => 0,
            None => (reading.took_ms * SPACING).min(LONGEST_SPACING_MS),
        };
        let max_age = max_age.map_or(0, |age| spacing.max(age.as_millis() as u64));
        reading.began_ms + max_age > asked_ms
    };
    let failing = || {
        stored().is_some_and(|reading| {
            reading.probed.inventory.trouble().is_some()
                && reading.took_ms >= probe::TIME_LIMIT.as_millis() as u64
        })
    };
    let lock = lock(folder, failing)?;
    if let Some(reading) = stored().filter(will_do) {
        return Ok(reading);
    }

    // A login session may be kept off the GPUs, and on v1 an `exec` is still in the session's cgroup.
    let _ = Cgroup::of(tree.placement.optional.dir(Controller::Devices)).join();
    let members = || {
        let held = grants::held(folder, &tree.boot_id).into_iter();
        let with_gpus = held.filter(|holding| !holding.grant.gpus.is_empty());
        Vec::from_iter(with_gpus.map(|holding| (holding.pids(folder, &tree.boot_id), holding)))
    };
    // Before and after, for the processes that end or start meanwhile.
    let (began_ms, before) = (monotonic_ms(), members());
    let mut probed = probe::ask(&settings.nvml_library, Some(&lock));
    let members = [before, members()].concat();
    for user in &mut probed.users {
        let owner = members
            .iter()
            .find(|(pids, h)| pids.contains(&user.pid) && h.grant.has_gpu(&user.gpu));
        user.container = owner.map(|(_, holding)| holding.id.clone());
    }

    if !probed.inventory.gpus.is_empty()
        && let Err(error) = withhold_faulty(folder, tree, &mut probed)
    {
        probed = Probed::from(Problem {
            kind: ProblemKind::Failed,
            message: format!("{error:#}"),
        });
    }
    let reading = Reading {
        source,
        began_ms,
        took_ms: monotonic_ms() - began_ms,
        probed,
    };
    let _ = folder.replace(READING, &serde_json::to_vec(&reading)?, false);
    Ok(reading)
}

/// Takes the GPUs that have reported a fault out of `probed`.
fn withhold_faulty(folder: &Folder, tree: &Tree, probed: &mut Probed) -> Result<()> {
    let known = Faults::load(folder)?;
    let mut faults = known.clone();
    let xids = xid::logged().unwrap_or_default();
    faults.hear(xids, &tree.boot_id, now_ms().saturating_sub(monotonic_ms()));
    faults.apply(probed, tree.config.gpu.recheck_after, now_ms());
    if faults != known {
        // On a full disk the next reading finds the same reports again.
        let _ = faults.save(folder);
    }
    Ok(())
}

/// The processes on the GPUs as of the last reading, if that was good and is not long overdue.
pub fn last_users(folder: &Folder) -> Option<Vec<GpuUser>> {
    let reading: Reading = serde_json::from_slice(&folder.read(READING).ok()?).ok()?;
    let is_recent = monotonic_ms().checked_sub(reading.began_ms)? < 2 * LONGEST_SPACING_MS;
    (is_recent && reading.probed.inventory.problem.is_none()).then_some(reading.probed.users)
}

/// Waits for a query that is under way, unless it is known to be `stuck`.
fn lock(folder: &Folder, stuck: impl Fn() -> bool) -> Result<File> {
    let file = folder.create_file(LOCK)?;
    let deadline = Instant::now() + probe::TIME_LIMIT;
    while file.try_lock().is_err() {
        if stuck() || Instant::now() > deadline {
            bail!("an earlier NVML query is still stuck");
        }
        std::thread::sleep(Duration::from_millis(20));
    }
    Ok(file)
}

/// Puts a GPU that reported a fault back in use, and says what the fault was.
pub fn clear_fault(folder: &Folder, id: &str) -> Result<String> {
    let _lock = lock(folder, || false)?;
    let mut faults = Faults::load(folder)?;
    let cleared = faults.clear(id).with_context(|| {
        format!("no fault is on record for the GPU {id:?}: give an index or UUID that `nodeward status` lists as not offered. A lost GPU returns by itself once it answers")
    })?;
    faults.save(folder)?;
    folder.remove(READING);
    Ok(cleared)
}
