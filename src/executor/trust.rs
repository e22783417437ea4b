//! Root acts on what some files say, so neither the agent nor just anybody may write or replace them.

use std::fs::Metadata;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use nix::unistd::geteuid;

use super::users::Identity;
use crate::config::Config;
use crate::hadoop::conf::{SiteConfig, parse_xml};
use crate::input::{Source, read_text};
use crate::units::Size;

/// As in the kernel.
const MOST_LINKS: usize = 40;

/// A folder, link or file that is passed on the way to a path.
struct Step {
    path: PathBuf,
    stat: Metadata,
    /// Whether anybody could have made it, as in `/tmp`.
    in_shared_folder: bool,
}

/// Follows `path` from `/` as the kernel does, for as far as it exists.
fn steps(path: &Path) -> Result<Vec<Step>> {
    let parts = |path: &Path| Vec::from_iter(path.iter().rev().map(PathBuf::from));
    let (mut ahead, mut here) = (parts(&std::path::absolute(path)?), PathBuf::new());
    let (mut steps, mut links) = (Vec::<Step>::new(), 0);
    while let Some(part) = ahead.pop() {
        if part == *".." {
            here.pop();
            continue;
        }
        let path = here.join(&part);
        let stat = match path.symlink_metadata() {
            Ok(stat) => stat,
            // Whoever reads the file reports that.
            Err(error) if error.kind() == std::io::ErrorKind::NotFound => break,
            Err(error) => {
                return Err(error).with_context(|| format!("cannot read {}", path.display()));
            }
        };
        let folder = steps.iter().find(|step| Some(&*step.path) == path.parent());
        let in_shared_folder = folder.is_some_and(|folder| folder.stat.mode() & 0o002 != 0);
        if stat.is_symlink() {
            links += 1;
            ensure!(
                links <= MOST_LINKS,
                "{} is in a loop of symbolic links",
                path.display()
            );
            ahead.extend(parts(&path.read_link()?));
        } else {
            here.clone_from(&path);
        }
        steps.push(Step {
            path,
            stat,
            in_shared_folder,
        });
    }
    Ok(steps)
}

impl Step {
    /// The permission bits that let others change it. In a sticky folder nobody can replace another's
    /// entry, a link cannot be changed, and `/dev/null` keeps nothing.
    fn open_bits(&self) -> u32 {
        let is_sticky = self.stat.mode() & libc::S_ISVTX != 0;
        match self.stat.is_file() || (self.stat.is_dir() && !is_sticky) {
            true => self.stat.mode() & 0o022,
            false => 0,
        }
    }

    fn is_roots_alone(&self) -> bool {
        self.stat.uid() == 0 && self.open_bits() == 0
    }

    fn is_writable_by(&self, agent: &Identity) -> bool {
        let by_group = || agent.groups.contains(&self.stat.gid()) || self.acl_lets_write(agent);
        (self.stat.uid() == agent.uid && !self.stat.is_symlink())
            || self.open_bits() & 0o002 != 0
            || (self.open_bits() & 0o020 != 0 && by_group())
    }

    /// A POSIX ACL is a version, and then entries of a 16-bit tag, 16 bits of rights and a 32-bit id.
    fn acl_lets_write(&self, agent: &Identity) -> bool {
        const USER: u8 = 2;
        const GROUP: u8 = 8;
        let mut acl = vec![0; 64 << 10];
        let length = rustix::fs::getxattr(&self.path, "system.posix_acl_access", &mut acl[..]);
        let entries = acl.get(4..length.unwrap_or(0)).unwrap_or_default();
        entries.as_chunks().0.iter().any(|entry: &[u8; 8]| {
            let [tag, _, rights, _, id @ ..] = *entry;
            let id = u32::from_le_bytes(id);
            rights & 2 != 0
                && ((tag == USER && id == agent.uid)
                    || (tag == GROUP && agent.groups.contains(&id)))
        })
    }

    fn require_closed(&self, agent: &Identity, file: &Path) -> Result<()> {
        let (path, file) = (self.path.display(), file.display());
        ensure!(
            !self.is_writable_by(agent),
            "root relies on {file}, but the agent could {0} {path}: `chown root {path}; chmod go-w {path}`",
            match self.stat.is_dir() {
                true => "replace what is in",
                false => "write",
            }
        );
        ensure!(
            !self.in_shared_folder || self.stat.uid() == 0,
            "root relies on {file}, but anybody could have put {path} there, and it belongs to uid {}: move it, or `chown -h root {path}`",
            self.stat.uid()
        );
        Ok(())
    }
}

/// Refuses a file that the agent or just anybody could write, or swap for another anywhere on its path.
pub(super) fn require_irreplaceable(file: &Path, agent: Option<&Identity>) -> Result<()> {
    agent.map_or(Ok(()), |agent| {
        (steps(file)?.iter()).try_for_each(|step| step.require_closed(agent, file))
    })
}

/// For a secret that root reads for the agent. The agent may own the file, but must not be able to
/// make its path lead to another.
pub(super) fn require_fixed_path(file: &Path, agent: Option<&Identity>) -> Result<()> {
    agent.map_or(Ok(()), |agent| {
        let steps = steps(file)?;
        let mut on_the_way = (steps.iter()).filter(|it| !it.stat.is_file() || it.in_shared_folder);
        on_the_way.try_for_each(|step| step.require_closed(agent, file))
    })
}

/// What root takes its rules, its state and its code from.
fn relied_on(config: &Config) -> impl Iterator<Item = &PathBuf> {
    let library = Some(&config.gpu.nvml_library).filter(|it| it.is_absolute());
    (config.files.iter().chain(&config.pools.file))
        .chain(library)
        .chain([&config.node.state_dir])
}

/// The files that a pools file in Hadoop's format includes. One that is bad is refused where it is read.
fn included_by(file: &Path) -> Option<Vec<PathBuf>> {
    let text = read_text(file, Size::mib(4)).ok()?;
    let site = SiteConfig::of_document(&parse_xml(&text, file).ok()?, &Source::new(file, &text));
    Some(site.ok()?.files().to_vec())
}

/// For the executor and `check`, which know the agent's account if they are root.
pub fn require_trusted(config: &Config, agent: Option<&Identity>) -> Result<()> {
    relied_on(config).try_for_each(|file| require_irreplaceable(file, agent))?;
    let included = config.pools.file.as_deref().and_then(included_by);
    (included.iter().flatten()).try_for_each(|file| require_irreplaceable(file, agent))
}

/// The same for any other command. Looking the agent's account up costs a fork, so that is left out
/// where only root can write.
pub fn require_trusted_if_root(config: &Config) -> Result<()> {
    let is_roots = |file: &PathBuf| steps(file).is_ok_and(|it| it.iter().all(Step::is_roots_alone));
    if !geteuid().is_root() || relied_on(config).all(is_roots) {
        return Ok(());
    }
    require_trusted(config, Some(&Identity::of_agent()?))
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::os::unix::fs::{PermissionsExt, symlink};

    use super::*;

    #[test]
    fn the_steps_pass_every_link_and_end_where_the_kernel_does() {
        let root = tempfile::tempdir().unwrap();
        let at = |name: &str| root.path().canonicalize().unwrap().join(name);
        fs::create_dir_all(at("a/b")).unwrap();
        fs::create_dir(at("c")).unwrap();
        fs::write(at("a/file"), "").unwrap();
        symlink(at("c/second"), at("first")).unwrap();
        symlink("./../a/b", at("c/second")).unwrap();
        let found = steps(&at("first/../file")).unwrap();
        let found = Vec::from_iter(found.into_iter().map(|step| step.path));
        for passed in ["first", "c", "c/second", "a", "a/b"] {
            assert!(found.contains(&at(passed)), "{passed}: {found:?}");
        }
        assert_eq!(
            found.last(),
            at("first/../file").canonicalize().ok().as_ref()
        );

        symlink("loop", at("loop")).unwrap();
        let error = steps(&at("loop")).err().unwrap();
        assert!(error.to_string().contains("loop of symbolic links"));
    }

    #[test]
    fn an_acl_counts_like_the_mode() {
        let account = |uid| Identity {
            name: "agent".into(),
            uid,
            gid: uid,
            groups: Vec::new(),
            home: "/".into(),
        };
        let file = tempfile::NamedTempFile::new().unwrap();
        fs::set_permissions(&file, PermissionsExt::from_mode(0o644)).unwrap();
        // What `setfacl -m u:65520:rw` stores.
        let mut acl = vec![2, 0, 0, 0];
        for (tag, rights, id) in [
            (1, 6, !0),
            (2, 6, 65_520),
            (4, 4, !0),
            (16, 6, !0),
            (32, 4, !0),
        ] {
            acl.extend([tag, 0, rights, 0]);
            acl.extend(u32::to_le_bytes(id));
        }
        let flags = rustix::fs::XattrFlags::empty();
        rustix::fs::setxattr(file.path(), "system.posix_acl_access", &acl, flags).unwrap();
        let step = steps(file.path()).unwrap().pop().unwrap();
        assert!(step.is_writable_by(&account(65_520)));
        assert!(!step.is_writable_by(&account(65_521)));
    }
}
