//! Disk checks: reading a directory's filesystem, and judging the readings.

use std::fs;
use std::io::{self, ErrorKind};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use procfs::process::{MountInfo, Process};
use rustix::fs::{major, minor, statvfs};
use tokio::task::{JoinHandle, spawn_blocking};
use tokio::time::timeout;

use crate::config::{DiskGroup, Reserve};
use crate::node::Health;
use crate::units::{Size, Span};

/// Far longer than a busy disk takes, since a failed one may cost the node its containers.
const TIME_LIMIT: Span = Span::secs(120);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Space {
    total: u64,
    /// What unprivileged users can still write.
    free: u64,
}

/// Looks at the filesystem that holds `directory`, or will hold it once it is made. An error means a failed disk.
///
/// Nothing is written: the directories belong to other users, and the agent's sandbox mounts them read-only.
/// Blocks for as long as the disk does.
fn read(directory: &Path) -> io::Result<Space> {
    let out_of_reach = |error: &io::Error| {
        matches!(
            error.kind(),
            ErrorKind::NotFound | ErrorKind::PermissionDenied
        )
    };
    match (read_existing(directory), directory.parent()) {
        (Err(error), Some(parent)) if out_of_reach(&error) => read(parent),
        (reading, _) => reading,
    }
}

fn read_existing(directory: &Path) -> io::Result<Space> {
    let device = fs::metadata(directory)?.dev();
    match fs::read_dir(directory).and_then(|mut entries| entries.next().transpose()) {
        Err(error) if error.kind() != ErrorKind::PermissionDenied => return Err(error),
        _ => {}
    }
    let device = format!("{}:{}", major(device), minor(device));
    let mounts = Process::myself().and_then(|process| process.mountinfo());
    if mounts.is_ok_and(|mounts| {
        mounts
            .iter()
            .any(|mount| mount.majmin == device && takes_no_writes(mount))
    }) {
        return Err(ErrorKind::ReadOnlyFilesystem.into());
    }
    let stats = statvfs(directory)?;
    let bytes = |blocks: u64| blocks.saturating_mul(stats.f_frsize);
    // A filesystem without a fixed number of inodes reports none at all.
    let out_of_inodes = stats.f_files > 0 && stats.f_favail == 0;
    Ok(Space {
        total: bytes(stats.f_blocks),
        free: if out_of_inodes {
            0
        } else {
            bytes(stats.f_bavail)
        },
    })
}

/// A sandbox's read-only view shows in the options of the mount; a disk error shows in those of the superblock.
fn takes_no_writes(mount: &MountInfo) -> bool {
    ["ro", "emergency_ro", "shutdown"]
        .iter()
        .any(|option| mount.super_options.contains_key(*option))
}

impl Reserve {
    fn bytes(self, total: u64) -> u64 {
        let share = |percentage: f64| (total as f64 * percentage / 100.0) as u64;
        match self {
            Self::Greater(size, percentage) => size.0.max(share(percentage)),
            Self::Lesser(size, percentage) => size.0.min(share(percentage)),
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(super) enum State {
    #[default]
    Good,
    /// With the free space at which it is good again.
    Low(Size),
    Failed(String),
}

/// What is remembered of a directory from one check to the next.
#[derive(Default)]
pub(super) struct Watched {
    state: State,
    /// A reading that a hung disk still holds. It is awaited again, so that threads do not pile up.
    reading: Option<JoinHandle<io::Result<Space>>>,
}

impl Watched {
    pub(super) async fn check(&mut self, group: &DiskGroup, directory: &Path) -> State {
        let directory = directory.to_owned();
        let reading = self
            .reading
            .get_or_insert_with(|| spawn_blocking(move || read(&directory)));
        let reading = match timeout(TIME_LIMIT.0, reading).await {
            Ok(reading) => {
                self.reading = None;
                reading.unwrap_or_else(|error| Err(error.into()))
            }
            Err(_) => Err(io::Error::other(format!("no answer within {TIME_LIMIT}"))),
        };
        self.state = group.next_state(&self.state, reading);
        self.state.clone()
    }
}

impl DiskGroup {
    fn next_state(&self, previous: &State, reading: io::Result<Space>) -> State {
        match reading {
            Err(error) => State::Failed(error.to_string()),
            Ok(Space { total, free }) => {
                let pause_below = self.pause_below.bytes(total);
                let resume_at = self.resume_at.bytes(total).max(pause_below);
                let line = if matches!(previous, State::Low(_)) {
                    resume_at
                } else {
                    pause_below
                };
                if free < line {
                    State::Low(Size(resume_at))
                } else {
                    State::Good
                }
            }
        }
    }

    /// Unhealthy if too few directories work at all, and paused if enough work but too few of them have room.
    pub(super) fn judge(&self, states: &[State]) -> Health {
        let Self { name, setting, .. } = self;
        let failed = self.shortfall(states, |state| matches!(state, State::Failed(_)));
        let unusable = self
            .shortfall(states, |state| *state != State::Good)
            .filter(|_| failed.is_none());
        let bad = self
            .directories
            .iter()
            .zip(states)
            .filter(|(_, state)| **state != State::Good);
        Health {
            unhealthy: failed.map(|failed| format!("{name}: {failed}")),
            paused: unusable.map(|unusable| {
                format!(
                    "low disk space for {name}: {unusable}; free some space, or change {setting}"
                )
            }),
            bad_directories: bad.map(|(directory, _)| directory.clone()).collect(),
        }
    }

    fn shortfall(&self, states: &[State], is_bad: impl Fn(&State) -> bool) -> Option<String> {
        let all = self.directories.iter().zip(states);
        let bad: Vec<_> = all
            .filter(|(_, state)| is_bad(state))
            .map(|(path, state)| state.describe(path))
            .collect();
        let good = states.len() - bad.len();
        let too_few = good == 0 || (good as f64) < self.needed * states.len() as f64;
        (too_few && !bad.is_empty()).then(|| bad.join(", "))
    }
}

impl State {
    fn describe(&self, directory: &Path) -> String {
        let directory = directory.display();
        match self {
            Self::Good => format!("{directory} is good"),
            Self::Low(resume_at) => format!("{directory} needs {resume_at} free"),
            Self::Failed(cause) => format!("{directory} has failed ({cause})"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn group(directories: usize) -> DiskGroup {
        DiskGroup {
            name: "the disks".into(),
            interval: Span::secs(1),
            directories: (0..directories).map(|n| format!("/d{n}").into()).collect(),
            needed: 0.25,
            pause_below: Reserve::Greater(Size(0), 10.0),
            resume_at: Reserve::Greater(Size(0), 12.0),
            setting: "the limit".into(),
        }
    }

    #[test]
    fn a_disk_near_the_line_does_not_flap() {
        let mut state = State::Good;
        let low = [110, 100, 99, 101, 99, 119, 120, 101].map(|free| {
            state = group(1).next_state(&state, Ok(Space { total: 1000, free }));
            state == State::Low(Size(120))
        });
        assert_eq!(low, [false, false, true, true, true, true, false, false]);
    }

    #[test]
    fn full_disks_pause_and_only_failed_ones_are_unhealthy() {
        let verdict = |letters: &str| {
            let state = |letter| match letter {
                'L' => State::Low(Size::mib(1)),
                'F' => State::Failed("I/O error".into()),
                _ => State::Good,
            };
            let states: Vec<_> = letters.chars().map(state).collect();
            let health = group(states.len()).judge(&states);
            assert_eq!(
                health.bad_directories.len(),
                letters.matches(['L', 'F']).count()
            );
            (health.unhealthy, health.paused)
        };
        assert_eq!(verdict("GFFL"), (None, None));
        assert_eq!(
            verdict("F"),
            (Some("the disks: /d0 has failed (I/O error)".into()), None)
        );
        let reason = "low disk space for the disks: /d0 needs 1 MiB free; free some space, or change the limit";
        assert_eq!(verdict("L"), (None, Some(reason.into())));
        std::assert_matches!(verdict("LFFF"), (None, Some(_)));
        std::assert_matches!(verdict("GLLLL"), (None, Some(_)));
        std::assert_matches!(verdict("GFFFF"), (Some(_), None));
    }

    #[test]
    fn a_missing_directory_is_judged_by_its_parent_and_a_file_has_failed() {
        let parent = tempfile::tempdir().unwrap();
        let total = read(parent.path()).unwrap().total;
        assert!(total > 0);
        assert_eq!(read(&parent.path().join("not/yet")).unwrap().total, total);
        fs::write(parent.path().join("file"), "").unwrap();
        assert_eq!(
            read(&parent.path().join("file")).unwrap_err().kind(),
            ErrorKind::NotADirectory
        );
    }

    #[test]
    fn a_read_only_view_is_no_failure() {
        let mount =
            |options: &str| MountInfo::from_line(&format!("1 0 8:1 / /data {options}")).unwrap();
        assert!(!takes_no_writes(&mount(
            "ro,relatime - ext4 /dev/sda1 rw,errors=remount-ro"
        )));
        assert!(takes_no_writes(&mount(
            "rw,relatime - ext4 /dev/sda1 ro,errors=remount-ro"
        )));
    }
}
