//! Copies or unpacks one resource, as Hadoop's `FSDownload` does.

use std::fs::{self, File, Permissions};
use std::io;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::Path;

use anyhow::{Context, Result, ensure};

use super::files::{self, MAX_DEPTH};
use super::progress::{self, Counted};
use super::remote::{Remote, Status};
use super::untar::{untar, untar_gzipped};
use super::unzip::{begins_with_entry, unjar, unzip};
use crate::yarn::proto::{LocalResource, ResourceType, Visibility};

/// Puts the resource at `target`, which has the source's name, and gives its size on disk.
pub fn fetch(remote: &Remote, resource: &LocalResource, target: &Path) -> Result<u64> {
    let source = Path::new(&resource.url.path);
    let status = remote.status(source)?;
    ensure!(
        status.modified_at_ms == resource.modified_at_ms,
        "it changed on src filesystem (expected {}, was {}); submit the application again",
        resource.modified_at_ms,
        status.modified_at_ms
    );
    let public = resource.visibility() == Visibility::Public;
    if public {
        require_readable(source, &status)?;
        for ancestor in source.ancestors().skip(1) {
            require_mode(ancestor, &remote.status(ancestor)?, 0o001)?;
        }
    }

    let name = source.file_name().unwrap_or_default();
    let lowered = name.to_string_lossy().to_lowercase();
    let packed = |suffix| {
        !status.is_dir && resource.kind() != ResourceType::File && lowered.ends_with(suffix)
    };
    if packed(".jar") || packed(".zip") {
        // A zip file's table of contents is at its end.
        let whole = target.with_added_extension("whole");
        download(remote, source, &whole)?;
        if packed(".zip") {
            unzip(File::open(&whole)?, target)?;
        } else if resource.kind() == ResourceType::Archive {
            unjar(File::open(&whole)?, target, None)?;
        } else {
            match begins_with_entry(&whole)? {
                true => unjar(File::open(&whole)?, target, resource.pattern.as_deref())?,
                false => fs::create_dir(target)?,
            }
            files::remove(&target.join(name))?;
            fs::rename(&whole, target.join(name))?;
        }
        files::remove(&whole)?;
    } else if packed(".tar.gz") || packed(".tgz") {
        untar_gzipped(Counted(remote.read(source)?), target)?;
    } else if packed(".tar") {
        untar(Counted(remote.read(source)?), target)?;
    } else {
        copy(remote, source, &status, target, public, 0)?;
    }
    Ok(seal(target, public)?)
}

/// The kernel may do the whole copy in one call, so progress is told by the copy's length.
fn download(remote: &Remote, source: &Path, target: &Path) -> Result<()> {
    let mut file = files::create(target, 0o600)?;
    progress::watch(
        || target.metadata().map(|it| it.len()).ok(),
        || progress::OWN.add(),
        || remote.download(source, &mut file),
    )
}

fn require_mode(path: &Path, status: &Status, bits: u32) -> Result<()> {
    ensure!(
        status.mode & bits == bits,
        "it is PUBLIC, but {} is not open to every user; make the resource PRIVATE, or change that mode",
        path.display()
    );
    Ok(())
}

fn require_readable(path: &Path, status: &Status) -> Result<()> {
    require_mode(path, status, if status.is_dir { 0o005 } else { 0o004 })
}

fn copy(
    remote: &Remote,
    source: &Path,
    status: &Status,
    target: &Path,
    public: bool,
    depth: usize,
) -> Result<()> {
    let unreadable = || format!("cannot read {}", source.display());
    if public {
        require_readable(source, status)?;
    }
    if !status.is_dir {
        return download(remote, source, target).with_context(unreadable);
    }
    ensure!(
        depth < MAX_DEPTH,
        "it is more than {MAX_DEPTH} directories deep"
    );
    fs::create_dir(target)?;
    progress::OWN.add();
    for child in remote.children(source).with_context(unreadable)? {
        let name = child.file_name().context("a file in it has no name")?;
        copy(
            remote,
            &child,
            &remote.status(&child)?,
            &target.join(name),
            public,
            depth + 1,
        )?;
    }
    Ok(())
}

/// Makes every file read-only and executable, and adds up their sizes.
fn seal(target: &Path, public: bool) -> io::Result<u64> {
    let audience = if public { 0o777 } else { 0o700 };
    let mut bytes = 0;
    files::walk(target, |path, metadata| {
        bytes += metadata.blocks() * 512;
        let mode = if metadata.is_dir() { 0o755 } else { 0o555 };
        match metadata.is_symlink() {
            true => Ok(()),
            false => fs::set_permissions(path, Permissions::from_mode(mode & audience)),
        }
    })?;
    Ok(bytes)
}

#[cfg(test)]
pub(super) mod tests {
    use std::fs::Metadata;
    use std::io::Write;

    use tar::EntryType;
    use tempfile::TempDir;

    use super::*;
    use crate::yarn::proto::Url;

    pub fn describe(path: &Path, kind: ResourceType, visibility: Visibility) -> LocalResource {
        let modified = path.metadata().unwrap().modified().unwrap();
        LocalResource {
            url: Url::parse(&format!("file://{}", path.display())).unwrap(),
            modified_at_ms: modified
                .duration_since(std::time::UNIX_EPOCH)
                .unwrap()
                .as_millis() as i64,
            kind: kind.into(),
            visibility: visibility.into(),
            pattern: None,
        }
    }

    /// Writes `bytes` as `name` in a fresh directory, and unpacks that to `out` beside it.
    fn unpack(name: &str, bytes: &[u8], pattern: Option<&str>) -> (TempDir, Result<u64>) {
        let dir = tempfile::tempdir().unwrap();
        fs::write(dir.path().join(name), bytes).unwrap();
        let kind = pattern.map_or(ResourceType::Archive, |_| ResourceType::Pattern);
        let mut resource = describe(&dir.path().join(name), kind, Visibility::Private);
        resource.pattern = pattern.map(Into::into);
        let fetched = fetch(&Remote::Local, &resource, &dir.path().join("out"));
        (dir, fetched)
    }

    fn listing(root: &Path) -> Vec<String> {
        let mut names = Vec::new();
        let mut note = |path: &Path, metadata: &Metadata| {
            let name = path.strip_prefix(root).unwrap().display();
            names.push(format!("{name} {:o}", metadata.mode() & 0o7777));
        };
        files::walk(root, |path, metadata| {
            note(path, metadata);
            Ok(())
        })
        .unwrap();
        names.sort();
        names.split_off(1)
    }

    fn tar(entries: &[(&str, EntryType, &str)]) -> Vec<u8> {
        let mut builder = tar::Builder::new(Vec::new());
        for (name, kind, link) in entries {
            let mut header = tar::Header::new_gnu();
            header.as_old_mut().name[..name.len()].copy_from_slice(name.as_bytes());
            header.set_entry_type(*kind);
            header.set_link_name_literal(link).unwrap();
            header.set_mode(0o4444);
            header.set_size(0);
            header.set_cksum();
            builder.append(&header, io::empty()).unwrap();
        }
        builder.into_inner().unwrap()
    }

    fn zip(names: &[&str]) -> Vec<u8> {
        let mut writer = zip::ZipWriter::new(io::Cursor::new(Vec::new()));
        for name in names {
            writer
                .start_file(*name, zip::write::SimpleFileOptions::default())
                .unwrap();
            writer.write_all(b"text").unwrap();
        }
        writer.finish().unwrap().into_inner()
    }

    #[test]
    fn a_tar_keeps_its_links_and_loses_its_modes() {
        let bytes = tar(&[
            ("./", EntryType::Directory, ""),
            ("./bin/", EntryType::Directory, ""),
            ("./bin/tool", EntryType::Regular, ""),
            ("./bin/python", EntryType::Symlink, "/usr/bin/python3"),
        ]);
        let (dir, fetched) = unpack("env.TAR", &bytes, None);
        fetched.unwrap();
        assert_eq!(
            listing(&dir.path().join("out")),
            ["bin 700", "bin/python 777", "bin/tool 500"]
        );
    }

    #[test]
    fn a_gzip_that_is_cut_short_or_damaged_is_refused() {
        let mut gzip = flate2::write::GzEncoder::new(Vec::new(), Default::default());
        gzip.write_all(&tar(&[("a", EntryType::Regular, "")]))
            .unwrap();
        let mut bytes = gzip.finish().unwrap();
        assert!(unpack("a.tgz", &bytes, None).1.is_ok());
        let checksum = bytes.len() - 8;
        assert!(unpack("a.tgz", &bytes[..checksum], None).1.is_err());
        bytes[checksum] ^= 1;
        assert!(unpack("a.tgz", &bytes, None).1.is_err());
    }

    #[test]
    fn a_pattern_takes_whole_matches_and_keeps_the_jar() {
        let bytes = zip(&["lib/a.jar", "sub/lib/b.jar", "Main.class"]);
        let (dir, fetched) = unpack("job.jar", &bytes, Some("(?:classes/|lib/).*"));
        fetched.unwrap();
        assert_eq!(
            listing(&dir.path().join("out")),
            ["job.jar 500", "lib 700", "lib/a.jar 500"]
        );
    }

    #[test]
    fn no_entry_leaves_its_directory() {
        let up = ("up", EntryType::Symlink, "..");
        let archives = [
            ("a.zip", zip(&["../escaped"])),
            ("a.zip", zip(&["..\\escaped"])),
            ("a.jar", zip(&["x/../../escaped"])),
            ("a.tar", tar(&[("x/../../escaped", EntryType::Regular, "")])),
            ("a.tar", tar(&[up, ("up/escaped", EntryType::Regular, "")])),
            (
                "a.tar",
                tar(&[up, ("up/escaped/file", EntryType::Regular, "")]),
            ),
            (
                "a.tar",
                tar(&[up, ("up/escaped", EntryType::Directory, "")]),
            ),
            ("a.tar", tar(&[("hard", EntryType::Link, "../a.tar")])),
        ];
        for (index, (name, bytes)) in archives.into_iter().enumerate() {
            let (dir, fetched) = unpack(name, &bytes, None);
            assert!(fetched.is_err(), "archive {index}");
            assert!(!dir.path().join("escaped").exists(), "archive {index}");
        }
    }

    #[test]
    fn a_changed_hidden_or_special_source_is_refused() {
        let dir = tempfile::tempdir().unwrap();
        fs::set_permissions(dir.path(), Permissions::from_mode(0o700)).unwrap();
        let (file, fifo) = (dir.path().join("file"), dir.path().join("fifo"));
        fs::write(&file, "text").unwrap();
        nix::unistd::mkfifo(&fifo, nix::sys::stat::Mode::S_IRWXU).unwrap();
        let refusal = |resource| {
            format!(
                "{:#}",
                fetch(&Remote::Local, &resource, &dir.path().join("out")).unwrap_err()
            )
        };
        let private = |path| describe(path, ResourceType::File, Visibility::Private);
        assert!(
            refusal(LocalResource {
                modified_at_ms: 1,
                ..private(&file)
            })
            .contains("changed on src")
        );
        assert!(
            refusal(describe(&file, ResourceType::File, Visibility::Public))
                .contains("not open to every")
        );
        assert!(refusal(private(&fifo)).contains("not a regular file"));
    }
}
