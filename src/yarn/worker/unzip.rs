//! Unpacks a zip file or a jar. Hadoop reads the two with different libraries, whose habits
//! applications have come to rely on.
//!
//! Both make only files and the directories that hold them. An entry that is marked as a link
//! becomes a file with the link's text, and of two entries with one name the later wins.

use std::fs::{self, File};
use std::io::{self, BufReader, BufWriter, Read, Seek};
use std::path::{Component, Path, PathBuf};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use anyhow::{Context, Result};
use jiff::civil::DateTime;
use jiff::tz::TimeZone;
use krabka_java_regex::JavaPattern;
use zip::read::ZipFile;
use zip::{ExtraField, ZipArchive};

use super::files::{self, BUFFER_BYTES};
use super::progress::Counted;

const ENTRY_MAGIC: &[u8] = b"PK\x03\x04";
/// From 1601, where NTFS begins to count, to 1970.
const NTFS_EPOCH_SECONDS: u64 = 11_644_473_600;

/// As Commons Compress does, which takes a name with no slash for one of Windows's.
pub fn unzip(file: File, target: &Path) -> Result<()> {
    extract(file, target, |_, name| {
        Ok(Some(match name.contains('/') {
            true => name,
            false => name.replace('\\', "/"),
        }))
    })
}

/// As Java's `JarInputStream` does, which keeps a leading manifest to itself. With a `pattern`,
/// only the entries whose whole name matches it.
pub fn unjar(file: File, target: &Path, pattern: Option<&str>) -> Result<()> {
    let compile = |text| {
        JavaPattern::compile(text).with_context(|| format!("cannot use the pattern {text:?}"))
    };
    let (pattern, mut manifest_at) = (pattern.map(compile).transpose()?, 0);
    extract(file, target, |index, name| {
        if index == 0 && name.eq_ignore_ascii_case("META-INF/") {
            manifest_at = 1;
        }
        let is_manifest = index == manifest_at && name.eq_ignore_ascii_case("META-INF/MANIFEST.MF");
        let matched = pattern.as_ref().map_or(Ok(true), |it| it.matches(&name));
        let matched = matched.context("its pattern takes too long; simplify it")?;
        Ok((matched && !is_manifest).then_some(name))
    })
}

/// Java finds no entry in a file that begins with anything else, such as a launch script.
pub fn begins_with_entry(path: &Path) -> io::Result<bool> {
    let mut start = Vec::new();
    File::open(path)?.take(4).read_to_end(&mut start)?;
    Ok(start == ENTRY_MAGIC)
}

/// `choose` is given each entry's number and name, and says under which name to write it, if at all.
fn extract(
    file: File,
    target: &Path,
    mut choose: impl FnMut(usize, String) -> Result<Option<String>>,
) -> Result<()> {
    let mut archive = ZipArchive::new(BufReader::new(file))?;
    let zone = TimeZone::system();
    fs::create_dir(target)?;
    for index in 0..archive.len() {
        let name = decode(archive.by_index_data(index)?.name_raw());
        if let Some(name) = choose(index, name)?.filter(|name| !name.ends_with('/')) {
            let mut write = || write_entry(archive.by_index(index)?, target, &name, &zone);
            write().with_context(|| format!("cannot unpack its entry {name:?}"))?;
        }
    }
    Ok(())
}

fn write_entry(
    entry: ZipFile<impl Read + Seek>,
    target: &Path,
    name: &str,
    zone: &TimeZone,
) -> Result<()> {
    let inner = files::inner_path(&resolve(name))?;
    files::make_below(target, inner.parent().context("it has no name")?)?;
    let modified = modified_at(&entry, zone);
    let mut file = BufWriter::with_capacity(BUFFER_BYTES, File::create(target.join(inner))?);
    io::copy(&mut Counted(entry), &mut file)?;
    let file = file.into_inner()?;
    Ok(modified.map_or(Ok(()), |time| file.set_modified(time))?)
}

/// Hadoop reads every name as UTF-8, with a question mark for what is not.
fn decode(name: &[u8]) -> String {
    let pieces = name.utf8_chunks().flat_map(|chunk| {
        let mark = if chunk.invalid().is_empty() { "" } else { "?" };
        [chunk.valid(), mark]
    });
    pieces.collect()
}

/// Drops a leading slash, and each `..` that stays inside the archive.
fn resolve(name: &str) -> PathBuf {
    let mut path = PathBuf::new();
    for component in Path::new(name.trim_start_matches('/')).components() {
        match component {
            Component::ParentDir if path.file_name().is_some() => drop(path.pop()),
            _ => path.push(component),
        }
    }
    path
}

/// An extra field has the time in UTC. Without one there is only the local time of the header.
fn modified_at(entry: &ZipFile<impl Read + Seek>, zone: &TimeZone) -> Option<SystemTime> {
    let of_field = entry.extra_data_fields().find_map(|field| match field {
        ExtraField::ExtendedTimestamp(times) => times.mod_time().map(u64::from),
        ExtraField::Ntfs(times) => (times.mtime() / 10_000_000).checked_sub(NTFS_EPOCH_SECONDS),
        _ => None,
    });
    let of_header = || {
        let it = entry.last_modified()?;
        let [month, day, hour, minute, second] =
            [it.month(), it.day(), it.hour(), it.minute(), it.second()].map(u8::cast_signed);
        let local = DateTime::new(it.year().cast_signed(), month, day, hour, minute, second, 0);
        let moment = zone.to_timestamp(local.ok()?).ok()?;
        moment.as_second().try_into().ok()
    };
    Some(UNIX_EPOCH + Duration::from_secs(of_field.or_else(of_header)?))
}
