//! Watches what the kernel does not limit: a container's GPU memory and scratch space. It is a child of
//! the monitor, because NVML can hang and a directory can be vast, and it ends when the monitor lets go.

use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use anyhow::Result;
use rustix::event::{PollFd, PollFlags, Timespec};
use serde::{Deserialize, Serialize};

use super::tree::Tree;
use super::{grants, scratch, survey};
use crate::container::{Gauges, Reason};
use crate::folder::Folder;
use crate::grant::Grant;
use crate::hardware::gpu::GpuUser;
use crate::units::Size;
use crate::wire::Channel;

const PERIOD: Duration = Duration::from_secs(2);
/// A job is ended when this many readings in a row find it over its share. Allocators overshoot briefly.
const STRIKES: u32 = 3;
/// Walking the scratch directory takes at most one part in this many of the time.
const SPACING: u32 = 10;

#[derive(Default, Serialize, Deserialize)]
pub(super) struct Sighting {
    pub gauges: Gauges,
    /// Why the container must end.
    pub breach: Option<(Reason, String)>,
}

/// The channel that brings [`Sighting`]s, if the grant has anything to watch.
pub(super) fn start(
    folder: &Folder,
    tree: &Tree,
    id: &str,
    grant: &Grant,
) -> Result<Option<Channel>> {
    if grant.gpus.is_empty() && grant.scratch.is_none() {
        return Ok(None);
    }
    let (ours, theirs) = UnixStream::pair()?;
    crate::sys::fork(None, |_| {
        let _ = nix::sys::prctl::set_name(c"nodeward-watch");
        let mut watcher = Watcher {
            folder,
            tree,
            id,
            grant,
            seen: Sighting::default(),
            reading_ms: 0,
            strikes: 0,
        };
        let closed = crate::sys::close_inherited(&[folder.as_fd(), theirs.as_fd()]);
        i32::from(
            closed
                .and_then(|()| watcher.run(Channel::new(theirs)))
                .is_err(),
        )
    })?;
    ours.set_nonblocking(true)?;
    Ok(Some(Channel::new(ours)))
}

struct Watcher<'a> {
    folder: &'a Folder,
    tree: &'a Tree,
    id: &'a str,
    grant: &'a Grant,
    seen: Sighting,
    /// When the last reading of the GPUs was taken.
    reading_ms: u64,
    strikes: u32,
}

impl Watcher<'_> {
    fn run(&mut self, mut monitor: Channel) -> std::io::Result<()> {
        let period = PERIOD.min(self.tree.config.gpu.check_interval.0);
        let mut next_walk = Instant::now();
        let pause = Timespec::try_from(period).ok();
        while rustix::event::poll(&mut [PollFd::new(&monitor, PollFlags::IN)], pause.as_ref())? == 0
        {
            let now = Instant::now();
            if now >= next_walk {
                self.look_at_scratch();
                next_walk = now + now.elapsed() * SPACING;
                monitor.send(&self.seen)?;
            }
            if !self.grant.gpus.is_empty() {
                self.look_at_gpus(period);
                monitor.send(&self.seen)?;
            }
        }
        Ok(())
    }

    fn look_at_scratch(&mut self) {
        let Some(granted) = &self.grant.scratch else {
            return;
        };
        let pids = grants::pids(self.folder, &self.tree.boot_id, self.id);
        let Ok(used) = scratch::used(&self.tree.config, &granted.dir, self.id, &pids) else {
            return;
        };
        self.seen.gauges.scratch_bytes = used;
        let breach = match used {
            Some(used) => {
                grants::note_scratch_used(self.folder, self.id, used);
                (used > granted.size.0)
                    .then(|| format!("holds {}, over its size of {}", Size(used), granted.size))
            }
            None => Some(format!(
                "is nested deeper than the limit of {} levels",
                scratch::MOST_LEVELS
            )),
        };
        if let Some(breach) = breach {
            self.seen.breach = Some((
                Reason::ScratchLimit,
                format!("the container's scratch directory {breach}"),
            ));
        }
    }

    fn look_at_gpus(&mut self, max_age: Duration) {
        let reading = match survey::read_gpus(self.folder, self.tree, Some(max_age)) {
            Ok(new)
                if new.began_ms != self.reading_ms && new.probed.inventory.problem.is_none() =>
            {
                new
            }
            _ => return,
        };
        self.reading_ms = reading.began_ms;
        let own = reading.probed.users.iter();
        let own: Vec<&GpuUser> = own
            .filter(|user| user.container.as_deref() == Some(self.id))
            .collect();
        let on = |uuid: &str| -> u64 {
            let there = own.iter().filter(|user| user.gpu == uuid);
            there.flat_map(|user| user.memory_bytes).sum()
        };
        let gauges = &mut self.seen.gauges;
        let percent: Option<u32> = own.iter().map(|user| user.percent).sum();
        gauges.gpu_percent = percent.map(|sum| sum / self.grant.gpus.len() as u32);
        gauges.gpu_memory_bytes = own.iter().map(|user| user.memory_bytes).sum();
        gauges.peak_gpu_memory_bytes = gauges.peak_gpu_memory_bytes.max(gauges.gpu_memory_bytes);

        let most = Size(
            self.grant
                .gpus
                .iter()
                .map(|gpu| on(&gpu.uuid))
                .max()
                .unwrap_or(0),
        );
        let Some(share) = self.grant.gpu_memory.filter(|&share| most > share) else {
            self.strikes = 0;
            return;
        };
        self.strikes += 1;
        if self.strikes >= STRIKES {
            let why = format!(
                "the container stayed at {most} of GPU memory, over its share of {share}: raise --gpu-memory"
            );
            self.seen.breach = Some((Reason::GpuMemoryLimit, why));
        }
    }
}
