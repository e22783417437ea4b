//! Containers' private directories: `<dir>/<the tree's name>/<id>` in one of `scratch.dirs`.
//!
//! What is in one is its user's, who may swap any entry for a link at any moment. So it is walked by
//! descriptor, no link is followed, and no file is opened.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::CStr;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use rustix::fs::{AtFlags, Dir, FileType, Mode, OFlags, Statx, StatxAttributes, StatxFlags};

use super::users::Identity;
use crate::config::Config;
use crate::folder::Folder;
use crate::grant::Scratch;

/// Each level holds a descriptor open.
pub const MOST_LEVELS: u32 = 256;

fn parent(config: &Config, dir: &Path) -> Result<Folder> {
    let open = || {
        let parent = Folder::open(dir)?.child(super::tree::name(&config.node.state_dir), 0o711)?;
        parent.require_ours().and(Ok(parent))
    };
    open().context("each of scratch.dirs must be a folder that nodeward can write")
}

/// The bytes that can still be written in one of `scratch.dirs`.
pub fn room(dir: &Path) -> Result<u64> {
    let fs = rustix::fs::statvfs(dir).with_context(|| {
        format!(
            "cannot use {} for scratch space: make it, or take it out of scratch.dirs",
            dir.display()
        )
    })?;
    Ok(fs.f_bavail * fs.f_frsize)
}

/// A quota project far above those that administrators hand out. It is never used again, because a
/// file that is moved out of the directory goes on counting against it.
pub(super) fn new_project() -> Result<u32> {
    let mut random = [0; 4];
    rustix::rand::getrandom(&mut random, rustix::rand::GetRandomFlags::empty())?;
    Ok(u32::from_ne_bytes(random) >> 2 | 1 << 30)
}

pub(super) fn create(
    config: &Config,
    scratch: &Scratch,
    (id, project): (&str, u32),
    owner: Option<&Identity>,
) -> Result<PathBuf> {
    ensure!(
        config.scratch.dirs.contains(&scratch.dir),
        "{} is not in scratch.dirs",
        scratch.dir.display()
    );
    // An earlier state directory at the same path may have left one of this name.
    remove(config, &scratch.dir, id, None)?;
    let own = parent(config, &scratch.dir)?.child(id, 0o700)?;
    // Without project quotas the watch alone holds the container to its size.
    if crate::sys::set_project_quota(own.as_fd(), project, scratch.size.0).is_ok() {
        crate::sys::set_project(own.as_fd(), project)
            .with_context(|| own.cannot("set a project quota on", ""))?;
    }
    if let Some(owner) = owner {
        std::os::unix::fs::fchown(&own, Some(owner.uid), Some(owner.gid))?;
    }
    Ok(own.path().to_owned())
}

pub(super) fn ids(config: &Config, dir: &Path) -> Vec<String> {
    let names = parent(config, dir).and_then(|parent| parent.names("."));
    names.unwrap_or_default()
}

/// The bytes of the files that were deleted from `dir`, or made there with no name, and that `pids`
/// hold open. Most languages' temporary files are such.
fn deleted_but_open(dir: BorrowedFd, pids: &BTreeSet<i32>) -> Result<u64> {
    let dir = std::fs::read_link(format!("/proc/self/fd/{}", dir.as_raw_fd()))?;
    let lists = (pids.iter()).flat_map(|pid| std::fs::read_dir(format!("/proc/{pid}/fd")));
    let sizes: BTreeMap<u64, u64> = (lists.flatten().flatten())
        .map(|entry| entry.path())
        .filter(|link| link.read_link().is_ok_and(|file| file.starts_with(&dir)))
        .filter_map(|link| {
            let (flags, wanted) = (AtFlags::STATX_DONT_SYNC, StatxFlags::BASIC_STATS);
            rustix::fs::statx(rustix::fs::CWD, link, flags, wanted).ok()
        })
        .filter(|stat| stat.stx_nlink == 0)
        .map(|stat| (stat.stx_ino, stat.stx_blocks * 512))
        .collect();
    Ok(sizes.values().sum())
}

/// The bytes that the directory of a container with these processes takes up. `None` if it is nested
/// too deeply to tell.
pub(super) fn used(
    config: &Config,
    dir: &Path,
    id: &str,
    pids: &BTreeSet<i32>,
) -> Result<Option<u64>> {
    let own = parent(config, dir)?.file(id, OFlags::DIRECTORY)?;
    // Before the walk, so that a file which is deleted meanwhile does not count twice.
    let mut total = Some(deleted_but_open(own.as_fd(), pids)?);
    walk(own.into(), 0, false, &mut |_, _, stat, too_deep| {
        let names = if is_dir(stat) {
            1
        } else {
            stat.stx_nlink.max(1)
        };
        let bytes = stat.stx_blocks * 512 / u64::from(names);
        total = total.filter(|_| !too_deep).map(|total| total + bytes);
    });
    Ok(total)
}

pub(super) fn remove(config: &Config, dir: &Path, id: &str, project: Option<u32>) -> Result<()> {
    let parent = parent(config, dir)?;
    let unlock = !nix::unistd::geteuid().is_root();
    if unlock {
        let _ = rustix::fs::chmodat(&parent, id, Mode::RWXU, AtFlags::empty());
    }
    let Ok(top) = parent.file(id, OFlags::DIRECTORY) else {
        return Ok(());
    };
    let mut again = true;
    while std::mem::take(&mut again) {
        let reopened = rustix::fs::openat(&top, ".", OFlags::CLOEXEC, Mode::empty())?;
        walk(reopened, 0, unlock, &mut |dir, name, stat, too_deep| {
            let _ = match (too_deep, is_dir(stat)) {
                // The next pass reaches it at the top.
                (true, _) => {
                    rustix::fs::renameat(dir, name, &top, format!("deep.{}", stat.stx_ino))
                        .inspect(|()| again = true)
                }
                (false, true) => rustix::fs::unlinkat(dir, name, AtFlags::REMOVEDIR),
                (false, false) => rustix::fs::unlinkat(dir, name, AtFlags::empty()),
            };
        });
    }
    if let Some(project) = project {
        let _ = crate::sys::set_project_quota(top.as_fd(), project, 0);
    }
    match rustix::fs::unlinkat(&parent, id, AtFlags::REMOVEDIR) {
        Err(rustix::io::Errno::NOENT) => Ok(()),
        removed => removed.with_context(|| parent.cannot("remove", id)),
    }
}

fn is_dir(stat: &Statx) -> bool {
    FileType::from_raw_mode(stat.stx_mode.into()).is_dir()
}

/// Visits each entry below `dir`, a directory after its contents, and says whether it lay too deep to
/// enter. What is mounted there is left alone. With `unlock`, directories are first made accessible.
fn walk(
    dir: OwnedFd,
    level: u32,
    unlock: bool,
    visit: &mut dyn FnMut(BorrowedFd, &CStr, &Statx, bool),
) {
    let Ok(mut listing) = Dir::new(dir) else {
        return;
    };
    while let Some(Ok(entry)) = listing.read()
        && let Ok(dir) = listing.fd()
    {
        let name = entry.file_name();
        let flags = AtFlags::SYMLINK_NOFOLLOW | AtFlags::NO_AUTOMOUNT | AtFlags::STATX_DONT_SYNC;
        let stat = match rustix::fs::statx(dir, name, flags, StatxFlags::BASIC_STATS) {
            Ok(stat) if name != c"." && name != c".." => stat,
            _ => continue,
        };
        let enter = is_dir(&stat);
        // Before Linux 5.8 only the device number tells a mount point.
        let mounted = match stat
            .stx_attributes_mask
            .contains(StatxAttributes::MOUNT_ROOT)
        {
            true => stat.stx_attributes.contains(StatxAttributes::MOUNT_ROOT),
            false => rustix::fs::fstat(dir).is_ok_and(|dir| {
                dir.st_dev != rustix::fs::makedev(stat.stx_dev_major, stat.stx_dev_minor)
            }),
        };
        if mounted {
            continue;
        }
        if enter && unlock {
            let _ = rustix::fs::chmodat(dir, name, Mode::RWXU, AtFlags::empty());
        }
        let flags = OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        if enter
            && level < MOST_LEVELS
            && let Ok(below) = rustix::fs::openat(dir, name, flags, Mode::empty())
        {
            walk(below, level + 1, unlock, visit);
        }
        visit(dir, name, &stat, enter && level == MOST_LEVELS);
    }
}
