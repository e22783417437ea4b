//! A directory of localized resources, shared by any number of workers.
//!
//! ```text
//! <cache>/<key>/data/<name>   the resource
//! <cache>/<key>/size          its bytes on disk, written once it is whole
//! <cache>/<key>/apps/<app>    a link to each user's directory, which dangles once that has ended
//! ```
//!
//! An entry is changed only under a lock on its directory, so each resource is fetched once.
//! Whoever fetches keeps touching that directory, which shows those who wait that it is getting on.

use std::fs::{self, File, TryLockError};
use std::io::ErrorKind;
use std::os::unix::fs::{MetadataExt, symlink};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use anyhow::{Context, Result};
use prost::Message;
use sha1::{Digest, Sha1};

use super::{files, progress};
use crate::yarn::BOOT;
use crate::yarn::proto::LocalResource;

/// Goes up when archives begin to unpack differently, so that an upgrade does not reuse the old results.
const UNPACKING_VERSION: u8 = 2;

/// Puts a resource at a path, and gives its size.
pub type Fetch<'a> = &'a dyn Fn(&Path) -> Result<u64>;

pub struct Localized {
    pub path: PathBuf,
    pub bytes: u64,
    pub was_cached: bool,
}

/// Finds or fetches `resource` in one of `caches`, and keeps it there while `app_dir` exists.
/// With no `fetch`, gives `None` unless it is there already.
pub fn obtain(
    caches: &[PathBuf],
    resource: &LocalResource,
    app_dir: &Path,
    fetch: Option<Fetch>,
) -> Result<Option<Localized>> {
    // Resources are not synced to disk, so one from before a power cut may be short. Keying on the
    // boot leaves those unused until they are evicted. A submitter's account changes with Kerberos.
    let key = Sha1::new_with_prefix(&*BOOT)
        .chain_update([UNPACKING_VERSION])
        .chain_update(nix::unistd::geteuid().as_raw().to_be_bytes())
        .chain_update(resource.encode_to_vec())
        .finalize();
    let hex = String::from_iter(key.iter().map(|byte| format!("{byte:02x}")));
    let entry = caches[usize::from(key[0]) % caches.len()].join(hex);
    let name = Path::new(&resource.url.path).file_name();
    let path = entry
        .join("data")
        .join(name.context("its path has no last part")?);

    if fetch.is_none() && size(&entry).is_none() {
        return Ok(None);
    }
    let locked = lock(&entry).with_context(|| format!("cannot make {}", entry.display()))?;
    let cached = size(&entry);
    let bytes = match (cached, fetch) {
        (Some(bytes), _) => bytes,
        (None, Some(fetch)) => progress::watch(
            || progress::OWN.count(),
            || drop(locked.set_modified(SystemTime::now())),
            || fill(&entry, fetch, &path).inspect_err(|_| drop(files::remove(&entry))),
        )?,
        (None, None) => return Ok(None),
    };
    let claim = entry
        .join("apps")
        .join(app_dir.file_name().unwrap_or_default());
    match symlink(app_dir, claim) {
        Err(error) if error.kind() != ErrorKind::AlreadyExists => Err(error.into()),
        _ => Ok(Some(Localized {
            path,
            bytes,
            was_cached: cached.is_some(),
        })),
    }
}

fn lock(entry: &Path) -> std::io::Result<File> {
    loop {
        fs::create_dir_all(entry)?;
        let directory = match File::open(entry) {
            Err(error) if error.kind() == ErrorKind::NotFound => continue,
            opened => opened?,
        };
        match directory.try_lock() {
            Err(TryLockError::WouldBlock) => progress::watch(
                || directory.metadata().and_then(|it| it.modified()).ok(),
                || progress::AWAITED.add(),
                || directory.lock(),
            )?,
            tried => tried?,
        }
        // Whoever held the lock may have removed the entry.
        let held = directory.metadata()?.ino();
        if entry.metadata().is_ok_and(|named| named.ino() == held) {
            return Ok(directory);
        }
    }
}

fn size(entry: &Path) -> Option<u64> {
    fs::read_to_string(entry.join("size")).ok()?.parse().ok()
}

fn fill(entry: &Path, fetch: Fetch, path: &Path) -> Result<u64> {
    files::remove(&entry.join("data"))?;
    fs::create_dir(entry.join("data"))?;
    fs::create_dir_all(entry.join("apps"))?;
    let bytes = fetch(path)?;
    fs::write(entry.join("size"), bytes.to_string())?;
    Ok(bytes)
}

/// Evicts what no application uses, least recently claimed first, until `caches` fit in `target`.
/// Gives what is left in each group of caches.
pub fn trim<const N: usize>(caches: [&[PathBuf]; N], target: u64) -> Result<[u64; N]> {
    let (mut entries, mut totals) = (Vec::new(), [0; N]);
    for (group, caches) in caches.into_iter().enumerate() {
        for entry in caches
            .iter()
            .flat_map(|cache| files::children(cache))
            .flatten()
        {
            // Only a directory that `obtain` made has `apps`.
            if let Ok(claimed) = entry
                .join("apps")
                .metadata()
                .and_then(|apps| apps.modified())
            {
                let bytes = size(&entry).unwrap_or(0);
                totals[group] += bytes;
                entries.push((claimed, bytes, entry, group));
            }
        }
    }
    entries.sort();
    for (claimed, bytes, entry, group) in entries {
        let Ok(directory) = File::open(&entry) else {
            continue;
        };
        if directory.try_lock().is_ok()
            && !is_claimed(&entry, claimed)
            && (totals.iter().sum::<u64>() > target || bytes == 0)
        {
            files::remove(&entry.join("size"))?;
            files::remove(&entry)?;
            totals[group] -= bytes;
        }
    }
    Ok(totals)
}

/// Also clears the claims of ended applications, without making the entry look recently used.
fn is_claimed(entry: &Path, claimed: SystemTime) -> bool {
    let apps = entry.join("apps");
    let claims = files::children(&apps).unwrap_or_default();
    // Another submitter's directory may be closed to this user, which still means that it is there.
    let ended = |claim: &&PathBuf| matches!(claim.try_exists(), Ok(false));
    let cleared = claims
        .iter()
        .filter(ended)
        .filter(|claim| fs::remove_file(claim).is_ok())
        .count();
    if cleared > 0 {
        let _ = File::open(apps).and_then(|apps| apps.set_modified(claimed));
    }
    cleared < claims.len()
}

#[cfg(test)]
mod tests {
    use super::super::fetch::{fetch, tests::describe};
    use super::*;
    use crate::yarn::proto::{ResourceType, Visibility};

    fn obtain(caches: &[PathBuf], resource: &LocalResource, app: &Path) -> Result<Localized> {
        let fetch = |to: &Path| fetch(&super::super::remote::Remote::Local, resource, to);
        super::obtain(caches, resource, app, Some(&fetch)).map(Option::unwrap)
    }

    fn resource(path: PathBuf) -> LocalResource {
        fs::write(&path, vec![1; 1 << 20]).unwrap();
        describe(&path, ResourceType::File, Visibility::Private)
    }

    #[test]
    fn workers_that_race_fetch_once() {
        let dir = tempfile::tempdir().unwrap();
        let (caches, resource) = ([dir.path().join("cache")], resource(dir.path().join("a")));
        let fetched = std::thread::scope(|scope| {
            let race = || obtain(&caches, &resource, dir.path()).unwrap();
            let racers = [(); 8].map(|()| scope.spawn(race));
            racers.map(|racer| racer.join().unwrap())
        });
        assert_eq!(fetched.iter().filter(|it| !it.was_cached).count(), 1);
        assert_eq!(fs::read(&fetched[7].path).unwrap().len(), 1 << 20);
    }

    #[test]
    fn waiting_for_a_download_that_gets_on_is_progress() {
        let dir = tempfile::tempdir().unwrap();
        let (caches, resource) = ([dir.path().join("cache")], resource(dir.path().join("a")));
        // More than the first writes to the entry would account for.
        let enough = progress::AWAITED.count() + 3;
        std::thread::scope(|scope| {
            let slow = |_: &Path| {
                scope.spawn(|| assert!(obtain(&caches, &resource, dir.path()).unwrap().was_cached));
                for _ in 0..600 {
                    if progress::AWAITED.count() >= enough {
                        return Ok(1);
                    }
                    progress::OWN.add();
                    std::thread::sleep(std::time::Duration::from_millis(50));
                }
                anyhow::bail!("the other worker saw no progress")
            };
            super::obtain(&caches, &resource, dir.path(), Some(&slow)).unwrap();
        });
    }

    #[test]
    fn eviction_takes_the_oldest_that_nothing_uses() {
        let dir = tempfile::tempdir().unwrap();
        let caches = [dir.path().join("cache")];
        let mut age = 0;
        let [used, old, recent] =
            [("used", ""), ("old", "ended"), ("recent", "ended")].map(|(name, app)| {
                let path = obtain(
                    &caches,
                    &resource(dir.path().join(name)),
                    &dir.path().join(app),
                )
                .unwrap()
                .path;
                age += 1;
                let apps = File::open(path.ancestors().nth(2).unwrap().join("apps")).unwrap();
                apps.set_modified(SystemTime::UNIX_EPOCH + std::time::Duration::from_secs(age))
                    .unwrap();
                path
            });
        assert_eq!(trim([&caches], 5 << 19).unwrap(), [2 << 20]);
        assert_eq!(
            [used.exists(), old.exists(), recent.exists()],
            [true, false, true]
        );
    }
}
