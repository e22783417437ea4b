//! The state directory: the executor's folder, which the agent can read but not write, and the agent's.
//!
//! ```text
//! executor/tree                   where the cgroup tree is, and the caps and config in force
//! executor/records/<id>           what was launched for the agent, and how it ended
//! executor/execs/<id>             the same for a running `exec`
//! executor/logs/<id>.<stream>
//! executor/live/<id>[.<stream>]   a running container's socket and pipes
//! executor/grants/<id>            a running container's GPUs, cores and scratch space
//! executor/gpu-faults             the GPUs that are out of use
//! executor/pools                  the last pools file that was good
//! executor/services               its `[services]`
//! agent/journal
//! ```

use std::fs::{File, TryLockError};
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use nix::unistd::{Gid, Uid, fchown, fchownat};
use rustix::fs::{AtFlags, FileType, Mode};

use super::users::Identity;
use crate::folder::Folder;

pub const SOCKET: &str = "executor.sock";
pub const RECORDS: &str = "records";
pub const EXECS: &str = "execs";
pub const LOGS: &str = "logs";
pub const LIVE: &str = "live";
pub const GRANTS: &str = "grants";
const EXECUTOR: &str = "executor";
const AGENT: &str = "agent";

/// Sets the umask under which the agent can read the files and cgroups that we make, and nobody else
/// can write them. Returns the caller's.
pub fn set_umask() -> Mode {
    rustix::process::umask(Mode::from(0o022))
}

fn state_root(state_dir: &Path) -> Result<Folder> {
    let root = Folder::create(state_dir)
        .context("set node.state-dir to a folder that this user can write")?;
    root.require_ours()?;
    Ok(root)
}

/// Opens the executor's folder, making it if need be.
pub fn executor_folder(state_dir: &Path) -> Result<Folder> {
    let folder = state_root(state_dir)?.child(EXECUTOR, 0o700)?;
    folder.require_ours()?;
    let subfolders = [RECORDS, EXECS, LOGS, LIVE, GRANTS];
    if rustix::fs::statat(&folder, GRANTS, AtFlags::empty()).is_err() {
        for name in subfolders {
            folder.child(name, 0o755)?;
        }
    }
    Ok(folder)
}

/// The two folders as the agent holds them.
pub struct AgentFolders {
    pub own: Folder,
    pub executor: Folder,
}

impl AgentFolders {
    /// Makes the folders. With `agent`, we are root and hand them to that account.
    pub fn prepare(state_dir: &Path, agent: Option<&Identity>) -> Result<Self> {
        let executor = executor_folder(state_dir)?;
        let own = state_root(state_dir)?.child(AGENT, 0o700)?;
        if let Some(agent) = agent {
            let (uid, gid) = (Uid::from_raw(agent.uid), Gid::from_raw(agent.gid));
            fchown(&executor, None, Some(gid))?;
            rustix::fs::fchmod(&executor, Mode::from(0o750))?;
            // An earlier version made these under its caller's umask.
            for name in executor.names(".")? {
                let stat = rustix::fs::statat(&executor, &name, AtFlags::SYMLINK_NOFOLLOW);
                if stat.is_ok_and(|stat| FileType::from_raw_mode(stat.st_mode).is_file()) {
                    let _ = rustix::fs::chmodat(&executor, &name, 0o644.into(), AtFlags::empty());
                }
            }
            hand_over(&own, uid, gid).with_context(|| own.cannot("give the agent", ""))?;
        }
        rustix::fs::fchmod(&own, Mode::from(0o700))?;
        Ok(Self { own, executor })
    }

    /// Opens the folders that a separate executor service made.
    pub fn open(state_dir: &Path) -> Result<Self> {
        let open = |name| {
            Folder::open(&state_dir.join(name)).context("is nodeward-executor.service running?")
        };
        Ok(Self {
            own: open(AGENT)?,
            executor: open(EXECUTOR)?,
        })
    }
}

/// Gives the agent's folder to its account, which may have changed since the last start.
fn hand_over(folder: &Folder, uid: Uid, gid: Gid) -> Result<()> {
    let earlier = folder.dir().metadata()?.uid();
    if earlier == uid.as_raw() {
        return Ok(());
    }
    // While the folder is root's, the earlier owner cannot swap an entry for a link.
    fchown(folder, Some(Uid::from_raw(0)), None)?;
    rustix::fs::fchmod(folder, Mode::from(0o700))?;
    for name in folder.names(".")? {
        if rustix::fs::statat(folder, &name, AtFlags::SYMLINK_NOFOLLOW)?.st_uid == earlier {
            fchownat(
                folder,
                name.as_str(),
                Some(uid),
                Some(gid),
                nix::fcntl::AtFlags::AT_SYMLINK_NOFOLLOW,
            )?;
        }
    }
    Ok(fchown(folder, Some(uid), Some(gid))?)
}

/// Takes the lock that makes this process the only `role` of a state directory. One that was just
/// killed may hold it a moment longer.
pub fn lock_role(file: &File, role: &str, state_dir: &Path) -> Result<()> {
    let deadline = Instant::now() + Duration::from_secs(2);
    loop {
        match file.try_lock() {
            Ok(()) => return Ok(()),
            Err(TryLockError::WouldBlock) if Instant::now() < deadline => {
                std::thread::sleep(Duration::from_millis(2))
            }
            Err(TryLockError::WouldBlock) => bail!(
                "another {role} is already running on {}: stop it, or give this one its own node.state-dir and node.socket",
                state_dir.display()
            ),
            Err(TryLockError::Error(error)) => {
                return Err(error).with_context(|| format!("cannot lock {}", state_dir.display()));
            }
        }
    }
}

/// Changes with every boot. PIDs and cgroups from another boot mean nothing.
pub fn boot_id() -> Result<String> {
    procfs::sys::kernel::random::boot_id().context("cannot read the boot id; is /proc mounted?")
}
