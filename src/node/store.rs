//! The agent's durable state: a key-value journal with group commit.
//!
//! The file is a header line, then a line for each change: `CRC KEY JSON`, or `CRC KEY` for a removal.
//! Every line stands alone, so damage costs only the lines that it touches. A removed value is
//! overwritten with spaces once its removal is durable. Newlines pad the file's end, so that a commit changes no metadata and a
//! full disk still has room to record how the running jobs end.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{BufRead, BufReader, BufWriter, Write};
use std::os::unix::fs::FileExt;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use anyhow::{Context, Result, ensure};
use rustix::fs::{Mode, OFlags};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::folder::Folder;

const JOURNAL: &str = "journal";
const HEADER: &str = "nodeward journal ";
const FORMAT: u32 = 1;
const CRC_WIDTH: usize = 9;
/// The padding grows by this much at a time.
const STRIDE: u64 = 256 << 10;
/// Dead lines are cleared out when they are this much, and more than the live ones.
const LEAST_WASTE: u64 = 4 << 20;

#[derive(Clone, Copy)]
struct Place {
    offset: u64,
    length: u32,
}

struct Journal {
    file: Arc<File>,
    index: BTreeMap<Box<str>, Place>,
    /// Where the padding starts, and where the file ends.
    end: u64,
    size: u64,
    live_bytes: u64,
    /// After a failed compaction, the next is put off until the journal reaches this.
    compact_from: u64,
    changes: u64,
    /// Removed values that are still on the disk. Wiped before the removal is durable, a power cut
    /// could bring back an older value of the key: a job that has run would be queued again.
    unwiped: Vec<Place>,
    /// After a failed sync the kernel takes the pages for written, and the next sync would pass
    /// without them. Only a new file is sure to be whole.
    sync_failed: bool,
}

pub struct Store {
    folder: Folder,
    journal: Mutex<Journal>,
    /// How many changes are on the disk. Held while syncing, so that waiters share the next sync.
    durable: tokio::sync::Mutex<u64>,
}

fn line(key: &str, json: Option<&[u8]>) -> Vec<u8> {
    let mut line = format!("00000000 {key}").into_bytes();
    if let Some(json) = json {
        line.push(b' ');
        line.extend(json);
    }
    let crc = format!("{:08x}", crc32fast::hash(&line[CRC_WIDTH..]));
    line[..crc.len()].copy_from_slice(crc.as_bytes());
    line.push(b'\n');
    line
}

/// A sound line's key and value.
fn parse(line: &[u8]) -> Option<(&str, Option<&str>)> {
    let (crc, rest) = str::from_utf8(line)
        .ok()?
        .strip_suffix('\n')?
        .split_at_checked(CRC_WIDTH)?;
    let sound =
        u32::from_str_radix(crc.strip_suffix(' ')?, 16) == Ok(crc32fast::hash(rest.as_bytes()));
    sound.then(|| {
        rest.split_once(' ')
            .map_or((rest, None), |(key, json)| (key, Some(json)))
    })
}

impl Store {
    /// Opens the journal in `folder`. Damaged lines are moved to a file beside it, and described in
    /// the second value.
    pub fn open(folder: Folder) -> Result<(Self, Option<String>)> {
        let mut journal = Journal {
            file: private_file(&folder, JOURNAL, OFlags::empty())?.into(),
            index: BTreeMap::new(),
            end: 0,
            size: 0,
            live_bytes: 0,
            compact_from: 0,
            changes: 0,
            unwiped: Vec::new(),
            sync_failed: false,
        };
        let damaged = journal
            .load()
            .with_context(|| folder.cannot("read", JOURNAL))?;
        let mut notice = None;
        if !damaged.is_empty() {
            let name = format!("damaged-{}", crate::units::now_ms());
            // On a full disk the lines stay where they are, and are found again at the next start.
            let set_aside = private_file(&folder, &name, OFlags::TRUNC)
                .and_then(|mut file| Ok(file.write_all(&damaged.concat())?));
            let keys = damaged.iter().filter_map(|line| {
                line.split(|&byte| byte == b' ')
                    .nth(1)
                    .filter(|key| key.len() < 120 && key.contains(&b'/') && !key.contains(&b'"'))
            });
            let keys: Vec<_> = keys.take(20).map(String::from_utf8_lossy).collect();
            notice = Some(format!(
                "{} damaged record(s) of the journal {keys:?} were set aside in {}; the rest was recovered",
                damaged.len(),
                folder
                    .path()
                    .join(
                        if set_aside.and_then(|()| journal.compact(&folder)).is_ok() {
                            &name
                        } else {
                            JOURNAL
                        }
                    )
                    .display()
            ));
        } else if journal.end == 0 {
            journal.compact(&folder)?;
        }
        let store = Self {
            folder,
            journal: journal.into(),
            durable: 0.into(),
        };
        Ok((store, notice))
    }

    fn journal(&self) -> MutexGuard<'_, Journal> {
        self.journal.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Survives a crash of the agent once this returns, and a power cut after [`Self::sync`].
    /// A key has no white space. Returns the bytes that it takes.
    pub fn put(&self, key: &str, value: &impl Serialize) -> Result<u64> {
        ensure!(
            !key.contains(char::is_whitespace),
            "the key {key:?} has white space"
        );
        let line = line(key, Some(&serde_json::to_vec(value)?));
        let mut journal = self.journal();
        let place = journal
            .append(&line)
            .with_context(|| self.folder.cannot("write", JOURNAL))?;
        journal.index(key, Some(place));
        journal.tidy(&self.folder);
        Ok(line.len() as u64)
    }

    /// Removes a key, unless that cannot be written down: for a removal that somebody is promised.
    pub fn try_remove(&self, key: &str) -> Result<()> {
        let mut journal = self.journal();
        if let Some(&place) = journal.index.get(key) {
            journal
                .append(&line(key, None))
                .with_context(|| self.folder.cannot("write", JOURNAL))?;
            journal.index(key, None);
            journal.unwiped.push(place);
        }
        Ok(())
    }

    /// Removes a key, even on a full disk, where it may be back after a restart. The next
    /// [`Self::sync`] wipes its value from the disk.
    pub fn remove(&self, key: &str) {
        let mut journal = self.journal();
        if let Some(place) = journal.index(key, None) {
            // The removal's own line is only needed to cancel older values of the key.
            let _ = journal.append(&line(key, None));
            journal.unwiped.push(place);
            journal.changes += 1;
        }
    }

    pub(super) fn folder(&self) -> &Folder {
        &self.folder
    }

    /// The bytes that `key` takes, if it is there.
    pub fn size_of(&self, key: &str) -> Option<u64> {
        self.journal()
            .index
            .get(key)
            .map(|place| place.length.into())
    }

    pub fn get<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>> {
        let journal = self.journal();
        let Some(place) = journal.index.get(key) else {
            return Ok(None);
        };
        let read = || -> Result<T> {
            let line = journal.read(*place)?;
            Ok(serde_json::from_str(
                parse(&line)
                    .and_then(|(_, json)| json)
                    .context("it is damaged")?,
            )?)
        };
        read()
            .map(Some)
            .with_context(|| format!("{} at {key}", self.folder.cannot("read", JOURNAL)))
    }

    /// The keys that start with `prefix`, in the order of their last change.
    pub fn keys(&self, prefix: &str) -> Vec<String> {
        let journal = self.journal();
        let from = journal.index.range::<str, _>((
            std::ops::Bound::Included(prefix),
            std::ops::Bound::Unbounded,
        ));
        let mut found: Vec<_> = from
            .take_while(|(key, _)| key.starts_with(prefix))
            .collect();
        found.sort_unstable_by_key(|(_, place)| place.offset);
        found.into_iter().map(|(key, _)| key.to_string()).collect()
    }

    /// Waits until every change so far would survive a power cut.
    pub async fn sync(&self) -> Result<()> {
        let wanted = self.journal().changes;
        let mut durable = self.durable.lock().await;
        if *durable < wanted {
            let (file, changes, unwiped) = {
                let mut journal = self.journal();
                if journal.sync_failed {
                    journal.compact(&self.folder)?;
                }
                let unwiped = std::mem::take(&mut journal.unwiped);
                (journal.file.clone(), journal.changes, unwiped)
            };
            let sync = move || {
                file.sync_data()?;
                for place in unwiped {
                    let _ = file.write_all_at(&vec![b' '; place.length as usize - 1], place.offset);
                }
                std::io::Result::Ok(())
            };
            let synced = tokio::task::spawn_blocking(sync).await?;
            self.journal().sync_failed = synced.is_err();
            synced.with_context(|| self.folder.cannot("sync", JOURNAL))?;
            *durable = changes;
        }
        Ok(())
    }

    /// The space on the state directory's disk that the agent may still use.
    pub fn free_bytes(&self) -> u64 {
        rustix::fs::fstatvfs(&self.folder).map_or(u64::MAX, |disk| {
            match disk.f_files > 0 && disk.f_favail < 16 {
                true => 0,
                false => disk.f_bavail.saturating_mul(disk.f_frsize),
            }
        })
    }
}

fn private_file(folder: &Folder, name: &str, flags: OFlags) -> Result<File> {
    let file = folder.file(name, flags | OFlags::RDWR | OFlags::CREATE);
    let file = file.with_context(|| folder.cannot("write", name))?;
    rustix::fs::fchmod(&file, Mode::from(0o600))?;
    Ok(file)
}

impl Journal {
    /// Indexes the file, and returns its damaged lines.
    fn load(&mut self) -> Result<Vec<Vec<u8>>> {
        let file = self.file.clone();
        let mut reader = BufReader::with_capacity(64 << 10, &*file);
        let (mut damaged, mut whole) = (Vec::new(), Vec::new());
        loop {
            whole.clear();
            let start = self.size;
            self.size += reader.read_until(b'\n', &mut whole)? as u64;
            if whole.is_empty() {
                return Ok(damaged);
            }
            // A power cut leaves runs of zeros, which may have swallowed the newline before a sound line.
            let (zeroed, line) = whole.split_at(
                whole
                    .iter()
                    .rposition(|&byte| byte == 0)
                    .map_or(0, |at| at + 1),
            );
            if !zeroed.is_empty() {
                damaged.push([zeroed, b"\n"].concat());
            }
            if line.trim_ascii().is_empty() {
                continue;
            }
            self.end = self.size;
            let format = line.strip_prefix(HEADER.as_bytes()).and_then(|rest| {
                str::from_utf8(rest)
                    .ok()?
                    .strip_suffix('\n')?
                    .parse::<u32>()
                    .ok()
            });
            match (format, parse(line)) {
                (Some(format), _) => ensure!(
                    format <= FORMAT,
                    "it has format {format}, from a newer nodeward; install that version again"
                ),
                (_, Some((key, value))) => {
                    let place = Place {
                        offset: start + zeroed.len() as u64,
                        length: line.len() as u32,
                    };
                    let old = self.index(key, value.map(|_| place));
                    if let (Some(old), None) = (old, value) {
                        self.unwiped.push(old);
                        self.changes += 1;
                    }
                }
                _ => damaged.push(line.to_vec()),
            }
        }
    }

    /// Sets or removes a key's place, and returns the old one.
    fn index(&mut self, key: &str, place: Option<Place>) -> Option<Place> {
        let old = match place {
            Some(place) => self.index.insert(key.into(), place),
            None => self.index.remove(key),
        };
        let length = |place: Option<Place>| place.map_or(0, |place| u64::from(place.length));
        self.live_bytes = self.live_bytes + length(place) - length(old);
        old
    }

    fn read(&self, place: Place) -> std::io::Result<Vec<u8>> {
        let mut line = vec![0; place.length as usize];
        self.file
            .read_exact_at(&mut line, place.offset)
            .map(|()| line)
    }

    fn append(&mut self, line: &[u8]) -> std::io::Result<Place> {
        let end = self.end + line.len() as u64;
        if end + STRIDE > self.size {
            let size = (end + 2 * STRIDE).next_multiple_of(STRIDE);
            match self
                .file
                .write_all_at(&vec![b'\n'; (size - self.size) as usize], self.size)
            {
                Ok(()) => self.size = size,
                Err(error) if end > self.size => return Err(error),
                Err(_) => {}
            }
        }
        self.file.write_all_at(line, self.end)?;
        let place = Place {
            offset: self.end,
            length: line.len() as u32,
        };
        (self.end, self.changes) = (end, self.changes + 1);
        Ok(place)
    }

    fn tidy(&mut self, folder: &Folder) {
        let waste = self.end - self.live_bytes;
        if waste > self.live_bytes.max(LEAST_WASTE)
            && self.end >= self.compact_from
            && let Err(error) = self.compact(folder)
        {
            tracing::warn!("{error:#}");
            self.compact_from = self.end + LEAST_WASTE;
        }
    }

    /// Writes the live lines, in their order, to a new file that then takes the journal's place.
    fn compact(&mut self, folder: &Folder) -> Result<()> {
        const NEW: &str = "journal.new";
        let file = private_file(folder, NEW, OFlags::TRUNC)?;
        let header = format!("{HEADER}{FORMAT}\n");
        let mut places: Vec<Place> = self.index.values().copied().collect();
        places.sort_unstable_by_key(|place| place.offset);
        let copy = || -> std::io::Result<()> {
            let mut writer = BufWriter::with_capacity(64 << 10, &file);
            writer.write_all(header.as_bytes())?;
            places
                .iter()
                .try_for_each(|place| writer.write_all(&self.read(*place)?))?;
            writer.flush()?;
            file.sync_data()?;
            Ok(rustix::fs::renameat(folder, NEW, folder, JOURNAL)?)
        };
        copy()
            .inspect_err(|_| folder.remove(NEW))
            .with_context(|| folder.cannot("write", NEW))?;

        let mut places: Vec<&mut Place> = self.index.values_mut().collect();
        places.sort_unstable_by_key(|place| place.offset);
        self.end = header.len() as u64;
        for place in places {
            place.offset = self.end;
            self.end += u64::from(place.length);
        }
        self.unwiped.clear();
        (self.file, self.size, self.compact_from) = (file.into(), self.end, 0);
        folder
            .dir()
            .sync_all()
            .with_context(|| folder.cannot("sync", ""))
    }
}

#[cfg(test)]
mod tests {
    use std::path::Path;

    use proptest::prelude::*;

    use super::*;

    fn open(path: &Path) -> (Store, Option<String>) {
        Store::open(Folder::open(path).unwrap()).unwrap()
    }

    fn contents(store: &Store) -> Vec<(String, String)> {
        let entry = |key: String| (key.clone(), store.get(&key).unwrap().unwrap());
        store.keys("").into_iter().map(entry).collect()
    }

    #[test]
    fn format_1_opens_whole() {
        let root = tempfile::tempdir().unwrap();
        let text = "nodeward journal 1\n736b3150 a/1 \"x\"\n      \n6c9f11e8 a/2\n\n\n";
        std::fs::write(root.path().join(JOURNAL), text).unwrap();
        let (store, notice) = open(root.path());
        assert_eq!(
            (contents(&store), notice),
            (vec![("a/1".into(), "x".into())], None)
        );
    }

    #[test]
    fn a_newer_format_is_refused_untouched() {
        let root = tempfile::tempdir().unwrap();
        std::fs::write(root.path().join(JOURNAL), "nodeward journal 2\n?\n").unwrap();
        let error = Store::open(Folder::open(root.path()).unwrap())
            .err()
            .unwrap();
        assert!(format!("{error:#}").contains("newer nodeward"));
        assert_eq!(
            std::fs::read(root.path().join(JOURNAL)).unwrap(),
            b"nodeward journal 2\n?\n"
        );
    }

    #[tokio::test]
    async fn a_removed_value_is_wiped_only_once_its_removal_is_durable() {
        let root = tempfile::tempdir().unwrap();
        let text = || std::fs::read_to_string(root.path().join(JOURNAL)).unwrap();
        let (store, _) = open(root.path());
        store.put("job/1", &"queued").unwrap();
        store.put("job/1", &"admitted").unwrap();
        store.remove("job/1");
        assert!(text().contains("admitted"));
        open(root.path()).0.sync().await.unwrap();
        assert!(!text().contains("admitted"));
    }

    #[tokio::test]
    async fn after_a_failed_sync_the_next_writes_everything_again() {
        use std::os::unix::fs::MetadataExt;
        let root = tempfile::tempdir().unwrap();
        let inode = || root.path().join(JOURNAL).metadata().unwrap().ino();
        let (store, _) = open(root.path());
        store.put("job/1", &"queued").unwrap();
        let (before, unsyncable) = (inode(), File::open("/dev/null").unwrap().into());
        let file = std::mem::replace(&mut store.journal().file, unsyncable);
        assert!(store.sync().await.is_err());
        store.journal().file = file;
        store.sync().await.unwrap();
        assert_ne!(inode(), before);
        assert_eq!(open(root.path()).0.keys(""), ["job/1"]);
    }

    #[tokio::test]
    async fn a_removed_value_is_wiped_and_the_file_stays_small() {
        let root = tempfile::tempdir().unwrap();
        let (store, _) = open(root.path());
        store.put("kept/1", &"plain").unwrap();
        for n in 0..3000 {
            store
                .put(&format!("spec/{n}"), &"secret".repeat(1000))
                .unwrap();
            store.remove(&format!("spec/{n}"));
        }
        store.sync().await.unwrap();
        let text = std::fs::read_to_string(root.path().join(JOURNAL)).unwrap();
        assert!(!text.contains("secret") && text.len() < 6 << 20);
        assert_eq!(
            contents(&open(root.path()).0),
            [("kept/1".into(), "plain".into())]
        );
    }

    #[test]
    fn damage_at_any_offset_costs_only_the_lines_it_touches() {
        let root = tempfile::tempdir().unwrap();
        let lines: Vec<_> = (0..4)
            .map(|n| line(&format!("job/{n}"), Some(b"\"value\"")))
            .collect();
        let (header, width) = (format!("{HEADER}{FORMAT}\n"), lines[0].len());
        let sound = [header.as_bytes(), &lines.concat()].concat();
        for offset in 0..sound.len() {
            let mut zeroed = sound.clone();
            let to = (offset + 5).min(sound.len());
            zeroed[offset..to].fill(0);
            for (bytes, gone) in [
                (&zeroed[..], offset..to),
                (&sound[..offset], offset..sound.len()),
            ] {
                std::fs::write(root.path().join(JOURNAL), bytes).unwrap();
                let (store, notice) = open(root.path());
                let spared = |n: &usize| {
                    header.len() + (n + 1) * width <= gone.start
                        || header.len() + n * width >= gone.end
                };
                let expected: Vec<_> = (0..4).filter(spared).map(|n| format!("job/{n}")).collect();
                assert_eq!(store.keys(""), expected, "{gone:?}");
                assert_eq!(
                    notice.is_some(),
                    bytes.contains(&0) || bytes.last().is_some_and(|&byte| byte != b'\n')
                );
                store.put("job/9", &"later").unwrap();
                let (store, notice) = open(root.path());
                assert_eq!((store.keys("").len(), notice), (expected.len() + 1, None));
            }
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 48, ..crate::seeded() })]

        #[test]
        fn it_behaves_as_an_ordered_map_across_restarts(
            steps in prop::collection::vec((0..5u8, prop::option::of("\\PC{0,9}\n?"), 0..8u8), 0..30),
        ) {
            let root = tempfile::tempdir().unwrap();
            let (mut store, mut model) = (open(root.path()).0, Vec::<(String, String)>::new());
            for (key, value, then) in steps {
                let key = format!("k/{key}");
                model.retain(|(other, _)| *other != key);
                match value {
                    Some(value) => {
                        store.put(&key, &value).unwrap();
                        model.push((key, value));
                    }
                    None => store.remove(&key),
                }
                match then {
                    0 => store = open(root.path()).0,
                    1 => store.journal().compact(&store.folder).unwrap(),
                    _ => {}
                }
                prop_assert_eq!(&contents(&store), &model);
            }
        }
    }
}
