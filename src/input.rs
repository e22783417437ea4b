//! Reads the text files that people write, and the paths in the kernel's.

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, Read};
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};

use crate::units::Size;

pub fn read_text(path: &Path, limit: Size) -> io::Result<String> {
    text_of(File::open(path)?, limit)
}

/// Reads a file of rules.
pub fn read_rules(path: &Path, limit: Size) -> io::Result<String> {
    let text = read_text(path, limit)?;
    // Whoever names this means it.
    if path != "/dev/null" {
        require_content(&text)?;
    }
    Ok(text)
}

/// A failed copy, a full disk or a power cut leaves a file blank, so that never means "no rules".
pub fn require_content(text: &str) -> io::Result<()> {
    match text.chars().all(|c| c.is_whitespace() || c == '\0') {
        true => Err(io::Error::other(
            "it is empty, as after a failed copy; restore it or, if it is meant to say nothing, put a comment in it",
        )),
        false => Ok(()),
    }
}

/// Whether an optional file was left out. One that is out of reach, or a link to nowhere, was not.
pub fn is_left_out(path: &Path) -> bool {
    let is_missing = |found: io::Result<std::fs::Metadata>| {
        found.is_err_and(|error| error.kind() == io::ErrorKind::NotFound)
    };
    let nearest = (path.ancestors()).find(|above| !is_missing(above.symlink_metadata()));
    nearest.is_none_or(|nearest| nearest != path && nearest.is_dir())
}

/// Reads a plain file. Root opens no device or pipe that somebody's settings name.
pub fn read_bytes(path: &Path, limit: Size) -> io::Result<Vec<u8>> {
    if !path.metadata()?.is_file() {
        return Err(io::Error::other("it is not a plain file"));
    }
    bytes_of(File::open(path)?, limit)
}

fn bytes_of(source: impl Read, limit: Size) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    source.take(limit.0 + 1).read_to_end(&mut bytes)?;
    if bytes.len() as u64 > limit.0 {
        return Err(io::Error::other(format!("it is over the limit of {limit}")));
    }
    Ok(bytes)
}

/// All of `source` as UTF-8, less any byte-order mark. More than `limit` is refused.
pub fn text_of(source: impl Read, limit: Size) -> io::Result<String> {
    let bytes = bytes_of(source, limit)?;
    let bytes = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes);
    str::from_utf8(bytes)
        .map(str::to_owned)
        .map_err(|error| io::Error::other(format!("{error}; save it as UTF-8")))
}

/// A file being read, with the offset at which each of its lines ends.
pub struct Source<'a> {
    pub path: &'a Path,
    line_ends: Vec<usize>,
}

impl<'a> Source<'a> {
    pub fn new(path: &'a Path, text: &str) -> Self {
        let line_ends = text.match_indices('\n').map(|(end, _)| end).collect();
        Self { path, line_ends }
    }

    /// `path:line`.
    pub fn at(&self, offset: usize) -> String {
        let line = self.line_ends.partition_point(|&end| end < offset) + 1;
        format!("{}:{line}", self.path.display())
    }
}

/// mountinfo writes space, tab, newline and backslash as three octal digits.
pub fn unescape_mount(field: &str) -> PathBuf {
    let mut pieces = field.split('\\');
    let mut bytes = pieces.next().unwrap_or("").as_bytes().to_vec();
    for piece in pieces {
        let (code, rest) = piece.split_at_checked(3).unwrap_or(("", piece));
        bytes.extend(u8::from_str_radix(code, 8));
        bytes.extend(rest.as_bytes());
    }
    OsString::from_vec(bytes).into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_behind_a_link_to_nowhere_was_not_left_out() {
        let root = tempfile::tempdir().unwrap();
        std::os::unix::fs::symlink("nowhere", root.path().join("broken")).unwrap();
        std::os::unix::fs::symlink(".", root.path().join("sound")).unwrap();
        for (name, expected) in [
            ("file", true),
            ("folder/file", true),
            ("sound/file", true),
            ("broken", false),
            ("broken/file", false),
        ] {
            assert_eq!(is_left_out(&root.path().join(name)), expected, "{name}");
        }
    }
}
