//! A directory held open, whose files stay within reach after root is dropped, whatever lies above it.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use rustix::fs::{AtFlags, Mode, OFlags};

#[derive(Debug)]
pub struct Folder {
    dir: File,
    path: PathBuf,
}

impl Folder {
    pub fn open(path: &Path) -> Result<Self> {
        let flags = OFlags::DIRECTORY | OFlags::CLOEXEC;
        let dir = rustix::fs::open(path, flags, Mode::empty())
            .map_err(io::Error::from)
            .with_context(|| format!("cannot open {}", path.display()))?;
        Ok(Self {
            dir: dir.into(),
            path: path.to_owned(),
        })
    }

    /// Opens `path`, first making it and its parents, for all to enter whatever the umask.
    pub fn create(path: &Path) -> Result<Self> {
        if let (false, Some(parent), Some(name)) = (path.is_dir(), path.parent(), path.file_name())
        {
            return Self::create(parent)?.child(name, 0o755);
        }
        Self::open(path)
    }

    /// The folder `name` in this one, made with exactly `mode` if it is missing.
    pub fn child(&self, name: impl AsRef<Path>, mode: u32) -> Result<Self> {
        let (name, mode) = (name.as_ref(), Mode::from(mode));
        let open = || self.file(name, OFlags::DIRECTORY);
        let dir = open().or_else(|_| match rustix::fs::mkdirat(self, name, mode) {
            Ok(()) => {
                let dir = open()?;
                rustix::fs::fchmod(&dir, mode)?;
                Ok(dir)
            }
            Err(rustix::io::Errno::EXIST) => open(),
            Err(error) => Err(error.into()),
        });
        Ok(Self {
            dir: dir.with_context(|| self.cannot("make or open", name))?,
            path: self.path.join(name),
        })
    }

    /// Opens a file here, never through a symbolic link. A new file is guarded by this folder's mode.
    pub fn file(&self, name: impl AsRef<Path>, flags: OFlags) -> io::Result<File> {
        let flags = flags | OFlags::CLOEXEC | OFlags::NOFOLLOW;
        Ok(rustix::fs::openat(self, name.as_ref(), flags, Mode::from(0o644))?.into())
    }

    /// Opens a file for reading and writing, making it if need be.
    pub fn create_file(&self, name: &str) -> Result<File> {
        self.file(name, OFlags::RDWR | OFlags::CREATE)
            .with_context(|| self.cannot("write", name))
    }

    pub fn read(&self, name: &str) -> io::Result<Vec<u8>> {
        let mut bytes = Vec::new();
        self.file(name, OFlags::RDONLY)?.read_to_end(&mut bytes)?;
        Ok(bytes)
    }

    /// Replaces a file whole. If `durable`, a power cut too leaves the old one or the new. One process
    /// at a time may do so.
    pub fn replace(&self, name: &str, bytes: &[u8], durable: bool) -> Result<()> {
        let draft = format!("{name}.new");
        let write = || {
            // One that a crash left behind would keep its mode.
            self.remove(&draft);
            let mut file = self.file(&draft, OFlags::WRONLY | OFlags::CREATE | OFlags::TRUNC)?;
            file.write_all(bytes)?;
            if durable {
                file.sync_data()?;
            }
            rustix::fs::renameat(self, &draft, self, name)?;
            if durable {
                self.dir.sync_all()?;
            }
            io::Result::Ok(())
        };
        write().with_context(|| self.cannot("write", name))
    }

    /// Removes a file, if it is there.
    pub fn remove(&self, name: &str) {
        let _ = rustix::fs::unlinkat(self, name, AtFlags::empty());
    }

    /// Removes a file, if it is there, so that a power cut does not bring it back.
    pub fn remove_durably(&self, name: &str) -> Result<()> {
        match rustix::fs::unlinkat(self, name, AtFlags::empty()) {
            Err(rustix::io::Errno::NOENT) => Ok(()),
            removed => (removed.map_err(io::Error::from))
                .and_then(|()| self.dir.sync_all())
                .with_context(|| self.cannot("remove", name)),
        }
    }

    pub fn names(&self, subfolder: &str) -> Result<Vec<String>> {
        let entries = self.file(subfolder, OFlags::DIRECTORY);
        let entries = entries.and_then(|dir| Ok(rustix::fs::Dir::new(dir)?));
        Ok(entries
            .with_context(|| self.cannot("list", subfolder))?
            .filter_map(|entry| Some(entry.ok()?.file_name().to_str().ok()?.to_owned()))
            .filter(|name| name != "." && name != "..")
            .collect())
    }

    /// Listens on a socket that anyone who can enter this folder may use. It takes the place of any
    /// old one in a single step, because a client gives up on a socket that is missing or closed to it.
    pub fn listen(&self, name: &str) -> Result<UnixListener> {
        let draft = format!("{name}.new");
        self.remove(&draft);
        let bind = || -> io::Result<_> {
            let listener = UnixListener::bind(self.short_path(&draft))?;
            rustix::fs::chmodat(self, &draft, Mode::from(0o666), AtFlags::empty())?;
            rustix::fs::renameat(self, &draft, self, name)?;
            Ok(listener)
        };
        bind().with_context(|| self.cannot("listen on", name))
    }

    pub fn connect(&self, name: &str) -> io::Result<UnixStream> {
        UnixStream::connect(self.short_path(name))
    }

    /// A path to `name` that fits the 108 bytes of a socket address, however deep this folder is.
    pub fn short_path(&self, name: &str) -> PathBuf {
        format!("/proc/self/fd/{}/{name}", self.dir.as_raw_fd()).into()
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The directory itself, to lock, sync or inspect.
    pub fn dir(&self) -> &File {
        &self.dir
    }

    /// The start of an error message about a file here.
    pub fn cannot(&self, verb: &str, name: impl AsRef<Path>) -> String {
        format!("cannot {verb} {}", self.path.join(name).display())
    }

    /// Refuses a folder whose entries somebody else could replace.
    pub fn require_ours(&self) -> Result<()> {
        let stat = self.dir.metadata()?;
        let (path, uid) = (self.path.display(), nix::unistd::geteuid());
        anyhow::ensure!(
            stat.uid() == uid.as_raw() || stat.uid() == 0,
            "{path} belongs to uid {}, who could change what nodeward runs: `chown {uid} {path}`, or set node.state-dir to another folder",
            stat.uid()
        );
        let shared = stat.mode() & 0o002 != 0
            || (uid.is_root() && stat.gid() != 0 && stat.mode() & 0o020 != 0);
        anyhow::ensure!(
            !shared || stat.mode() & libc::S_ISVTX != 0,
            "others can write to {path}, and so could change what nodeward runs: `chmod go-w {path}`"
        );
        Ok(())
    }
}

impl AsFd for Folder {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.dir.as_fd()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_socket_is_never_missing_while_it_is_replaced() {
        let dir = tempfile::tempdir().unwrap();
        let folder = Folder::open(dir.path()).unwrap();
        folder.listen("socket").unwrap();
        std::thread::scope(|scope| {
            let replacing = scope.spawn(|| (0..2000).all(|_| folder.listen("socket").is_ok()));
            while !replacing.is_finished() {
                let stat = dir.path().join("socket").metadata().unwrap();
                assert_eq!(stat.mode() & 0o777, 0o666);
            }
            assert!(replacing.join().unwrap());
        });
    }
}
