//! A container's logs. Past the limit the oldest output is punched out of the file, so an offset
//! always means the same byte and a reader can follow across the cut.

use std::fs::File;
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::FileExt;

use rustix::fs::{FallocateFlags, OFlags, SeekFrom};
use serde::{Deserialize, Serialize};

use super::state::LOGS;
use crate::container::ContainerId;
use crate::folder::Folder;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(test, derive(utoipa::ToSchema))]
#[serde(rename_all = "lowercase")]
pub enum Stream {
    Stdout = 1,
    Stderr = 2,
}

impl Stream {
    pub const BOTH: [Self; 2] = [Self::Stdout, Self::Stderr];

    pub fn name(self) -> &'static str {
        match self {
            Self::Stdout => "stdout",
            Self::Stderr => "stderr",
        }
    }

    pub(super) fn log_name(self, id: &ContainerId) -> String {
        format!("{LOGS}/{id}.{}", self.name())
    }

    /// How much the container has written to this stream's log, dropped output included.
    pub fn logged(self, folder: &Folder, id: &ContainerId) -> u64 {
        self.stat(folder, id).map_or(0, |stat| stat.st_size as u64)
    }

    /// The room that what is left of its log takes.
    pub fn on_disk(self, folder: &Folder, id: &ContainerId) -> u64 {
        self.stat(folder, id)
            .map_or(0, |stat| stat.st_blocks as u64 * 512)
    }

    fn stat(self, folder: &Folder, id: &ContainerId) -> Option<rustix::fs::Stat> {
        rustix::fs::statat(folder, self.log_name(id), rustix::fs::AtFlags::empty()).ok()
    }
}

/// Holes are cut on this boundary, so that no filesystem has to zero part of a block instead.
const CUT: u64 = 64 << 10;

pub(super) struct LogWriter {
    name: String,
    /// Made on the first write: most containers leave at least one stream empty.
    file: Option<File>,
    pub length: u64,
    dropped: u64,
    limit: u64,
}

impl LogWriter {
    pub fn new(folder: &Folder, id: &ContainerId, stream: Stream, limit: u64) -> Self {
        Self {
            name: stream.log_name(id),
            file: None,
            length: stream.logged(folder, id),
            dropped: 0,
            limit,
        }
    }

    pub fn write(&mut self, folder: &Folder, bytes: &[u8]) -> io::Result<()> {
        let file = match &mut self.file {
            Some(file) => file,
            None => self
                .file
                .insert(folder.file(&self.name, OFlags::WRONLY | OFlags::CREATE | OFlags::APPEND)?),
        };
        let excess = (self.length + bytes.len() as u64).saturating_sub(self.limit);
        if excess > self.dropped {
            // A sixteenth of the limit at a time, so that most writes need no cut.
            let cut = (excess + self.limit / 16)
                .next_multiple_of(CUT)
                .min(self.length / CUT * CUT);
            if cut > self.dropped {
                let flags = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
                rustix::fs::fallocate(&*file, flags, self.dropped, cut - self.dropped)?;
                self.dropped = cut;
            }
        }
        let written = file.write_all(bytes);
        self.length = match written {
            Ok(()) => self.length + bytes.len() as u64,
            Err(_) => file.metadata()?.len(),
        };
        written
    }
}

/// Reads up to `most` bytes of a log at `offset`, or from the oldest whole line that is kept if that is later.
/// Returns where they start, and the bytes.
pub fn read(
    folder: &Folder,
    id: &ContainerId,
    stream: Stream,
    offset: u64,
    most: usize,
) -> io::Result<(u64, Vec<u8>)> {
    let file = match folder.file(stream.log_name(id), OFlags::RDONLY) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok((offset, Vec::new())),
        file => file?,
    };
    let kept_from = |offset| rustix::fs::seek(&file, SeekFrom::Data(offset)).unwrap_or(offset);
    loop {
        let start = kept_from(offset);
        let mut bytes = vec![
            0;
            file.metadata()?
                .len()
                .saturating_sub(start)
                .min(most as u64) as usize
        ];
        file.read_exact_at(&mut bytes, start)?;
        // If the monitor cut here meanwhile, what we read has turned to zeros.
        if kept_from(start) == start {
            // The cut falls on a block boundary, so what follows it is only the end of a line.
            let is_cut = start > offset;
            let line_end = || bytes.iter().position(|&byte| byte == b'\n');
            let torn = is_cut.then(line_end).flatten().map_or(0, |end| end + 1);
            bytes.drain(..torn);
            return Ok((start + torn as u64, bytes));
        }
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::MetadataExt;

    use super::*;

    #[test]
    fn past_the_limit_the_newest_output_is_kept() {
        let root = tempfile::tempdir().unwrap();
        let folder = Folder::open(root.path()).unwrap();
        folder.child(LOGS, 0o755).unwrap();
        let (id, limit) = (ContainerId::numbered(1), 1 << 20);
        let output: Vec<u8> = (0..5_000_000u32).map(|n| (n % 251) as u8 + 1).collect();
        let mut log = LogWriter::new(&folder, &id, Stream::Stdout, limit);
        for piece in output.chunks(7001) {
            log.write(&folder, piece).unwrap();
        }
        let (start, kept) = read(&folder, &id, Stream::Stdout, 0, usize::MAX).unwrap();
        assert!(kept == output[start as usize..]);
        assert_eq!(output[start as usize - 1], b'\n');
        assert!(
            (limit * 3 / 4..=limit).contains(&(kept.len() as u64)),
            "{}",
            kept.len()
        );
        let blocks = root
            .path()
            .join("logs/1.stdout")
            .metadata()
            .unwrap()
            .blocks();
        assert!(blocks * 512 <= limit + CUT);
        assert_eq!(
            read(&folder, &id, Stream::Stderr, 0, 10).unwrap(),
            (0, Vec::new())
        );
    }
}
