//! File operations on a user's own trees.

use std::fs::{self, File, Metadata, OpenOptions, Permissions};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::{Component, Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use rustix::fs::{PROC_SUPER_MAGIC, fstatfs};

use super::progress;

pub const BUFFER_BYTES: usize = 256 << 10;
/// Also the most links that a copy follows, so it ends a loop.
pub const MAX_DEPTH: usize = 128;

/// `name` as a path that stays below the directory that it is joined to.
pub fn inner_path(name: &Path) -> Result<PathBuf> {
    let mut path = PathBuf::new();
    for component in name.components() {
        match component {
            Component::Normal(part) => path.push(part),
            Component::CurDir => {}
            _ => bail!("{name:?} leads out of its directory; use a relative name without `..`"),
        }
    }
    ensure!(
        path.iter().count() <= MAX_DEPTH,
        "{name:?} is more than {MAX_DEPTH} directories deep"
    );
    Ok(path)
}

/// Makes the directories `inner` below `root`, never through a link.
pub fn make_below(root: &Path, inner: &Path) -> Result<()> {
    let mut path = root.to_owned();
    for part in inner {
        path.push(part);
        if !path.symlink_metadata().is_ok_and(|it| it.is_dir()) {
            fs::create_dir(&path)
                .with_context(|| format!("cannot make the directory {}", path.display()))?;
        }
    }
    Ok(())
}

/// Creates a file where nothing is, not even a link.
pub fn create(path: &Path, mode: u32) -> Result<File> {
    progress::OWN.add();
    let file = OpenOptions::new()
        .write(true)
        .create_new(true)
        .mode(mode)
        .open(path);
    file.with_context(|| format!("cannot create {}", path.display()))
}

/// Opens a regular file. A FIFO in its place would block an ordinary open for ever.
pub fn open(path: &Path) -> io::Result<File> {
    progress::OWN.add();
    let file = OpenOptions::new()
        .read(true)
        .custom_flags(libc::O_NONBLOCK)
        .open(path)?;
    let metadata = file.metadata()?;
    // Through /proc/self, a link would reach this process's memory and tokens, which its user cannot.
    let is_ours = metadata.nlink() == 0 || fstatfs(&file)?.f_type == PROC_SUPER_MAGIC;
    match metadata.is_file() && !is_ours {
        true => Ok(file),
        false => Err(io::Error::other("it is not a regular file")),
    }
}

/// Calls `visit` on `root` and all below it, parents first. Links are not followed.
pub fn walk(
    root: &Path,
    mut visit: impl FnMut(&Path, &Metadata) -> io::Result<()>,
) -> io::Result<()> {
    let mut pending = vec![root.to_owned()];
    while let Some(path) = pending.pop() {
        progress::OWN.add();
        let metadata = path.symlink_metadata()?;
        visit(&path, &metadata)?;
        if metadata.is_dir() {
            pending.extend(children(&path)?);
        }
    }
    Ok(())
}

pub fn children(directory: &Path) -> io::Result<Vec<PathBuf>> {
    fs::read_dir(directory)?
        .inspect(|_| progress::OWN.add())
        .map(|entry| Ok(entry?.path()))
        .collect()
}

/// Removes whatever is at `path`, even directories that their owner made read-only.
pub fn remove(path: &Path) -> Result<()> {
    // File by file, so that a large tree shows progress. `remove_dir_all` takes what is left.
    let emptied = walk(path, |path, metadata| match metadata.is_dir() {
        true if metadata.mode() & 0o700 == 0o700 => Ok(()),
        true => fs::set_permissions(path, Permissions::from_mode(0o700)),
        false => fs::remove_file(path),
    });
    let removed = fs::remove_dir_all(path).or_else(|error| match error.kind() {
        ErrorKind::NotFound => Ok(()),
        _ => emptied.and(Err(error)),
    });
    removed.with_context(|| format!("cannot remove {}", path.display()))
}
