//! Containers' logs: reading them for others, and aggregating them when the application has ended.

use std::io::{self, Read, Seek, SeekFrom, Write};
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use anyhow::{Context, Result, anyhow, ensure};
use krabka_java_regex::JavaPattern;
use serde::{Deserialize, Serialize};

use super::progress::Counted;
use super::remote::{LOG_ROOT_MODE, Remote};
use super::{Place, below, files};
use crate::hadoop::tfile;
use crate::yarn::delegation::Tokens;
use crate::yarn::proto::{AppId, ContainerId, LogContext, Url};

const TAIL_BYTES: u64 = 4096;

#[derive(Serialize, Deserialize)]
pub struct LogFile {
    pub name: String,
    pub bytes: u64,
    pub modified_at_ms: u64,
    #[serde(skip)]
    pub(super) path: PathBuf,
}

/// Where and how logs are aggregated.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Aggregation {
    pub root: Url,
    pub suffix: String,
    pub gz: bool,
}

#[derive(Serialize, Deserialize)]
pub struct Upload {
    pub to: Aggregation,
    pub app: AppId,
    pub acls: Vec<(String, String)>,
    pub choice: LogContext,
    pub tokens: Tokens,
}

/// The regular files in these directories, by name.
fn list(dirs: &[PathBuf]) -> Vec<LogFile> {
    let paths = dirs
        .iter()
        .flat_map(|dir| files::children(dir).unwrap_or_default());
    let describe = |path: PathBuf| {
        let metadata = path.metadata().ok().filter(|it| it.is_file())?;
        Some(LogFile {
            name: path.file_name()?.to_string_lossy().into(),
            bytes: metadata.len(),
            modified_at_ms: (metadata.mtime().clamp(0, i64::MAX / 2000) * 1000
                + metadata.mtime_nsec() / 1_000_000)
                .cast_unsigned(),
            path,
        })
    };
    let mut logs: Vec<_> = paths.filter_map(describe).collect();
    logs.sort_by(|a, b| a.name.cmp(&b.name));
    logs
}

impl Place {
    pub(super) fn logs(&self, id: ContainerId) -> Vec<LogFile> {
        list(&below(&self.dirs.logs, id.to_string()))
    }

    /// For the agent, which would hold and show every name.
    pub(super) fn listed_logs(&self, id: ContainerId) -> Result<Vec<LogFile>> {
        const MOST: usize = 2000;
        let logs = self.logs(id);
        anyhow::ensure!(
            logs.len() <= MOST,
            "{id} has {} logs, and at most {MOST} are listed: ask for one by its name",
            logs.len()
        );
        Ok(logs)
    }

    /// The bytes below each of the container's log directories.
    pub(super) fn log_sizes(&self, id: ContainerId) -> Vec<u64> {
        let size = |dir: &PathBuf| {
            let mut bytes = 0;
            let _ = files::walk(dir, |_, metadata| {
                bytes += metadata.len();
                Ok(())
            });
            bytes
        };
        below(&self.dirs.logs, id.to_string())
            .iter()
            .map(size)
            .collect()
    }

    /// The ends of `prelaunch.err` and of the newest log with `stderr` in its name, in Hadoop's words.
    pub(super) fn errors(&self, id: ContainerId) -> String {
        let logs = self.logs(id);
        let newest = |word: &str| {
            let matching = logs
                .iter()
                .filter(|log| log.name.to_lowercase().contains(word));
            matching.max_by_key(|log| log.modified_at_ms)
        };
        let mut text = String::new();
        for log in [newest("prelaunch.err"), newest("stderr")]
            .into_iter()
            .flatten()
        {
            let tail = tail(log).unwrap_or_default();
            if !tail.is_empty() {
                let tail = String::from_utf8_lossy(&tail);
                text += &format!("Last {TAIL_BYTES} bytes of {} :\n{tail}\n", log.name);
            }
        }
        text
    }

    pub(super) fn upload(&self, upload: &Upload) -> Result<()> {
        let (url, submitter) = (&upload.to.root, &self.dirs.submitter);
        let remote = self.remotes.open(url, submitter)?;
        let mut path = PathBuf::from(&url.path);
        let secure = self.remotes.is_secure();
        let root = match remote {
            // The agent has made it, if it could. Its owner chooses the group that can read all below.
            Remote::Hdfs(_) if secure => remote.status(&path).map(drop),
            // It is the daemon's to make, but not every cluster lets it.
            _ => (self.remotes.open(url, crate::yarn::DAEMON_USER)?)
                .make_dir(&path, LOG_ROOT_MODE)
                .or_else(|_| remote.make_dir(&path, LOG_ROOT_MODE)),
        };
        root.with_context(|| format!("cannot make {url}; make it with mode 1777"))?;
        let bucket = format!("{:04}", upload.app.number % 10_000);
        for part in [
            submitter,
            &format!("bucket-{}", upload.to.suffix),
            &bucket,
            &self.dirs.app,
        ] {
            path.push(part);
            let made = remote.make_dir(&path, 0o770);
            made.with_context(|| format!("cannot make {} as {submitter}", path.display()))?;
            ensure!(
                !secure || remote.is_owned(&path, submitter)?,
                "{} belongs to another user, who could read the logs; give it to {submitter}, or remove it",
                path.display()
            );
        }
        let name = self.brief.node.to_string().replace(':', "_");
        path.push(&name);
        // An application that outlasts a drain ends here twice. Hadoop names rolled uploads likewise.
        if remote.status(&path).is_ok() {
            path.set_file_name(format!("{name}_{}", crate::units::now_ms()));
        }
        let chosen = chooser(&upload.choice)?;
        let written = remote.publish(&path, 0o640, |out| self.write_tfile(out, upload, chosen));
        written.with_context(|| format!("cannot write {} as {submitter}", path.display()))
    }

    /// An upload passes over what it cannot open, and that must not then be deleted.
    pub(super) fn read_every_log(&self) -> Result<()> {
        let mut pending = Vec::from_iter(self.dirs.logs.iter().map(|dir| (dir.clone(), 0)));
        while let Some((path, depth)) = pending.pop() {
            let tried = path.metadata().and_then(|it| {
                if it.is_dir() && depth < 2 {
                    let inside = files::children(&path)?.into_iter();
                    pending.extend(inside.map(|child| (child, depth + 1)));
                } else if it.is_file() {
                    files::open(&path)?;
                }
                Ok(())
            });
            if tried
                .as_ref()
                .is_err_and(|it| it.kind() != io::ErrorKind::NotFound)
            {
                return tried.with_context(|| format!("{} was left out", path.display()));
            }
        }
        Ok(())
    }

    fn write_tfile(
        &self,
        out: &mut dyn Write,
        upload: &Upload,
        chosen: impl Fn(&str) -> bool,
    ) -> io::Result<()> {
        let mut file = tfile::Writer::new(out, upload.to.gz)?;
        let acls = upload
            .acls
            .iter()
            .flat_map(|(kind, acl)| [utf(kind), utf(acl)]);
        for (key, value) in [
            ("VERSION", 1i32.to_be_bytes().into()),
            ("APPLICATION_ACL", acls.flatten().collect()),
            ("APPLICATION_OWNER", utf(&self.dirs.submitter)),
        ] {
            file.append(&utf(key), |out| out.write_all(&value))?;
        }
        let dirs = self
            .dirs
            .logs
            .iter()
            .flat_map(|dir| files::children(dir).unwrap_or_default());
        let ids = dirs.filter_map(|dir| dir.file_name()?.to_str()?.parse::<ContainerId>().ok());
        for id in std::collections::BTreeSet::from_iter(ids) {
            let mut logs = self.logs(id);
            logs.retain(|log| chosen(&log.name));
            if !logs.is_empty() {
                let write = |out: &mut dyn Write| logs.iter().try_for_each(|log| put_log(out, log));
                file.append(&utf(&id.to_string()), write)?;
            }
        }
        file.finish().map(drop)
    }
}

/// An empty pattern is no pattern. Each is searched for in the file's name.
fn chooser(choice: &LogContext) -> Result<impl Fn(&str) -> bool> {
    let compile = |pattern: &str| {
        let compiled = (!pattern.is_empty())
            .then(|| JavaPattern::compile(pattern))
            .transpose();
        compiled.map_err(|error| anyhow!("cannot use the log pattern {pattern:?}: {error}"))
    };
    let (include, exclude) = (compile(&choice.include)?, compile(&choice.exclude)?);
    // The engine has no `find`. A file's name has no slash, so one shows that something was replaced.
    let finds = |pattern: &JavaPattern, name: &str| {
        pattern.replace(name, "/", false).map(|it| it.contains('/'))
    };
    Ok(move |name: &str| {
        include
            .as_ref()
            .is_none_or(|it| finds(it, name).unwrap_or(true))
            && !exclude
                .as_ref()
                .is_some_and(|it| finds(it, name).unwrap_or(false))
    })
}

fn put_log(out: &mut dyn Write, log: &LogFile) -> io::Result<()> {
    // `read_every_log` reports this.
    let Ok(file) = files::open(&log.path) else {
        return Ok(());
    };
    out.write_all(&[utf(&log.name), utf(&log.bytes.to_string())].concat())?;
    // Exactly the length that was announced, or all that follows would be misread.
    let text = file.chain(io::repeat(b'\n')).take(log.bytes);
    io::copy(&mut Counted(text), out).map(drop)
}

/// Java's `writeUTF`: a length, then UTF-16 units that are each encoded as UTF-8 encodes a character.
fn utf(text: &str) -> Vec<u8> {
    let mut bytes = Vec::new();
    for unit in text.encode_utf16().take(usize::from(u16::MAX) / 3) {
        let low = |shift: u16| 0x80 | (unit >> shift & 0x3f) as u8;
        match unit {
            1..0x80 => bytes.push(unit as u8),
            0 | 0x80..0x800 => bytes.extend([0xc0 | (unit >> 6) as u8, low(0)]),
            _ => bytes.extend([0xe0 | (unit >> 12) as u8, low(6), low(0)]),
        }
    }
    [&(bytes.len() as u16).to_be_bytes()[..], &bytes].concat()
}

fn tail(log: &LogFile) -> io::Result<Vec<u8>> {
    let mut file = files::open(&log.path)?;
    file.seek(SeekFrom::Start(log.bytes.saturating_sub(TAIL_BYTES)))?;
    let mut tail = Vec::new();
    file.take(TAIL_BYTES).read_to_end(&mut tail)?;
    Ok(tail)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn patterns_are_javas_and_match_anywhere() {
        let choice = LogContext {
            include: "^(?!gc).*".into(),
            exclude: r"\Qerr.".into(),
        };
        let chosen = ["stdout", "gc.log", "stderr.1"].map(chooser(&choice).unwrap());
        assert_eq!(chosen, [true, false, false]);
    }
}
