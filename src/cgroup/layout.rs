//! Which hierarchy holds each controller, and where a process is in it.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use procfs::process::MountInfo;
use procfs::{FromBufRead, ProcessCGroups};

use super::{Cgroup, Controller, Dir};
use crate::input::unescape_mount;

#[derive(Clone, Debug, PartialEq)]
pub struct Hierarchy {
    pub mount_point: PathBuf,
    /// The cgroup that is mounted there: `/`, unless a container runtime bound a part of the tree.
    mount_root: PathBuf,
    /// The process's own cgroup.
    pub own: Dir,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Layout {
    pub hierarchies: Vec<Hierarchy>,
}

impl Layout {
    pub fn detect() -> Result<Self> {
        Self::of_process("self")
    }

    pub(super) fn of_process(pid: &str) -> Result<Self> {
        let read = |path: &str| {
            let bytes =
                fs::read(path).with_context(|| format!("cannot read {path}; is /proc mounted?"))?;
            anyhow::Ok(String::from_utf8_lossy_owned(bytes))
        };
        Self::parse(
            &read("/proc/self/mountinfo")?,
            &read(&format!("/proc/{pid}/cgroup"))?,
            |mount| fs::read_to_string(mount.join("cgroup.controllers")).unwrap_or_default(),
        )
    }

    /// `offered` gives the `cgroup.controllers` of a v2 mount.
    fn parse(mountinfo: &str, membership: &str, offered: impl Fn(&Path) -> String) -> Result<Self> {
        let mounts: Vec<MountInfo> = mountinfo
            .lines()
            .filter(|line| line.contains(" - cgroup"))
            .map(MountInfo::from_line)
            .collect::<Result<_, _>>()
            .context("cannot read the cgroup mounts")?;
        let memberships = ProcessCGroups::from_buf_read(membership.as_bytes())
            .context("cannot read the process's cgroups")?;

        let mut hierarchies = Vec::new();
        for member in &memberships.0 {
            let v2 = member.hierarchy == 0;
            let named = |name: &str| member.controllers.iter().any(|listed| listed == name);
            let controllers: Vec<_> = Controller::ALL
                .into_iter()
                .filter(|c| named(c.v1_name()))
                .collect();
            if !v2 && !named("name=systemd") && controllers.is_empty() {
                continue;
            }
            let is_this = |mount: &&MountInfo| match v2 {
                true => mount.fs_type == "cgroup2",
                false => member.controllers.iter().all(|name| {
                    let (key, value) = name.split_once('=').unzip();
                    let option = mount.super_options.get(key.unwrap_or(name));
                    mount.fs_type == "cgroup" && option.map(Option::as_deref) == Some(value)
                }),
            };
            let candidates = mounts.iter().filter(is_this).filter_map(|mount| {
                let mount_root = unescape_mount(&mount.root);
                let mount_point = unescape_mount(&mount.mount_point.to_string_lossy());
                let path = below(
                    &mount_point,
                    Path::new(&member.pathname).strip_prefix(&mount_root).ok()?,
                );
                let own = Dir {
                    path,
                    v2,
                    controllers: controllers.clone(),
                };
                let hierarchy = Hierarchy {
                    mount_point,
                    mount_root,
                    own,
                };
                Some((!mount.mount_options.contains_key("rw"), hierarchy))
            });
            // A hierarchy may be mounted many times: take a writable mount that shows the most.
            let best = candidates
                .min_by_key(|(read_only, h)| (*read_only, h.mount_root.as_os_str().len()));
            hierarchies.extend(best.map(|(_, hierarchy)| hierarchy));
        }

        let on_v1: Vec<_> = hierarchies
            .iter()
            .flat_map(|h| h.own.controllers.clone())
            .collect();
        if let Some(unified) = hierarchies.iter_mut().find(|h| h.own.v2) {
            let offered = offered(&unified.mount_point);
            let controllers = &mut unified.own.controllers;
            controllers.extend(listed(&offered));
            if !controllers.is_empty() || on_v1.is_empty() {
                // Every v2 cgroup can freeze, and counts its CPU time.
                let built_in = [Controller::Cpuacct, Controller::Freezer];
                controllers.extend(built_in.into_iter().filter(|c| !on_v1.contains(c)));
            }
        }
        Ok(Self { hierarchies })
    }

    /// The cgroup that the process is in.
    pub fn own(&self) -> Cgroup {
        Cgroup {
            dirs: self.hierarchies.iter().map(|h| h.own.clone()).collect(),
        }
    }

    /// `v1`, `v2`, `hybrid` or `none`.
    pub fn name(&self) -> &'static str {
        let has = |v2| self.hierarchies.iter().any(|h| h.own.v2 == v2);
        match (has(false), has(true)) {
            (true, true) => "hybrid",
            (true, false) => "v1",
            (false, true) => "v2",
            (false, false) => "none",
        }
    }

    /// The directory that `cgroups.root` names in `hierarchy`. The setting may be a cgroup's path
    /// as `/proc/PID/cgroup` gives it, its directory in any hierarchy, or relative to our own.
    pub(super) fn resolve(&self, root: &Path, hierarchy: &Hierarchy) -> PathBuf {
        if root.is_relative() {
            return below(&hierarchy.own.path, root);
        }
        let mounts = self.hierarchies.iter().map(|h| h.mount_point.as_path());
        let prefixes = mounts.chain([
            Path::new("/sys/fs/cgroup"),
            &hierarchy.mount_root,
            Path::new("/"),
        ]);
        let mut rests = prefixes.filter_map(|prefix| root.strip_prefix(prefix).ok());
        below(&hierarchy.mount_point, rests.next().unwrap_or(root))
    }
}

/// Our controllers among those in the text of a v2 `cgroup.controllers` or `cgroup.subtree_control`.
pub(super) fn listed(text: &str) -> Vec<Controller> {
    let is_listed = |c: &Controller| text.split_whitespace().any(|name| name == c.name());
    Controller::REQUIRED.into_iter().filter(is_listed).collect()
}

/// Like `join`, with no trailing slash when `rest` is empty.
fn below(base: &Path, rest: &Path) -> PathBuf {
    base.components().chain(rest.components()).collect()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::Controller::*;
    use super::*;

    fn v1(folder: &str, options: &str) -> String {
        format!(
            "30 25 0:26 / /sys/fs/cgroup/{folder} rw,nosuid shared:9 - cgroup cgroup rw,{options}\n"
        )
    }

    fn v2(point: &str) -> String {
        format!("31 25 0:27 / {point} rw,nosuid - cgroup2 cgroup2 rw,nsdelegate\n")
    }

    fn layout(mounts: &[String], membership: &str, offered: &str) -> Layout {
        Layout::parse(&mounts.concat(), membership, |_| offered.into()).unwrap()
    }

    fn place(layout: &Layout, controller: Controller) -> Option<(String, bool)> {
        let own = layout.own();
        let dir = own.dir(controller)?;
        Some((dir.path.to_str()?.into(), dir.v2))
    }

    #[test]
    fn split_v1_has_a_directory_for_each_controller() {
        let mounts = ["cpuset", "cpu", "cpuacct", "memory"].map(|name| v1(name, name));
        let found = layout(
            &mounts,
            "4:memory:/a:b\n3:cpuset:/\n2:cpuacct:/\n1:cpu:/\n0::/\n",
            "",
        );
        assert_eq!(found.name(), "v1");
        assert_eq!(found.hierarchies.len(), 4);
        assert_eq!(
            place(&found, Cpu),
            Some(("/sys/fs/cgroup/cpu".into(), false))
        );
        assert_eq!(
            place(&found, Memory),
            Some(("/sys/fs/cgroup/memory/a:b".into(), false))
        );
        assert_eq!(place(&found, Pids), None);
    }

    #[test]
    fn co_mounted_controllers_share_one_directory_in_either_order() {
        for names in ["cpu,cpuacct,cpuset", "cpuacct,cpuset,cpu"] {
            let found = layout(
                &[v1("cpu,cpuacct", "cpuset,cpu,cpuacct")],
                &format!("2:{names}:/x\n"),
                "",
            );
            let [only] = &found.own().dirs[..] else {
                panic!("{found:?}")
            };
            assert_eq!(only.path, Path::new("/sys/fs/cgroup/cpu,cpuacct/x"));
            assert_eq!(only.controllers, [Cpu, Cpuacct, Cpuset]);
        }
    }

    #[test]
    fn hybrid_uses_v2_only_for_what_v1_lacks() {
        let mounts = [
            v1("cpu", "cpu"),
            v1("freezer", "freezer"),
            v1("systemd", "xattr,name=systemd"),
            v2("/sys/fs/cgroup/unified"),
        ];
        let membership = "3:freezer:/\n2:cpu:/s\n1:name=systemd:/s\n0::/s\n";
        let plain = layout(&mounts, membership, "");
        assert_eq!(plain.name(), "hybrid");
        assert_eq!(
            (plain.own().dirs.len(), plain.own().controlled().dirs.len()),
            (4, 2)
        );
        let mixed = layout(&mounts, membership, "memory io\n");
        assert_eq!(
            place(&mixed, Memory),
            Some(("/sys/fs/cgroup/unified/s".into(), true))
        );
        assert_eq!(
            place(&mixed, Freezer),
            Some(("/sys/fs/cgroup/freezer".into(), false))
        );
    }

    #[test]
    fn v2_is_found_wherever_it_is_mounted() {
        let found = layout(
            &[v2("/my\\040cgroups")],
            "0::/user.slice\n",
            "cpuset cpu pids\n",
        );
        assert_eq!(found.name(), "v2");
        assert_eq!(
            place(&found, Cpu),
            Some(("/my cgroups/user.slice".into(), true))
        );
        assert_eq!(place(&found, Memory), None);
    }

    #[test]
    fn a_bound_subtree_is_not_named_twice() {
        let mount = v1("cpu", "cpu").replace(" / ", " /docker/abc ");
        let found = layout(&[mount], "1:cpu:/docker/abc/job\n", "");
        assert_eq!(
            place(&found, Cpu),
            Some(("/sys/fs/cgroup/cpu/job".into(), false))
        );
    }

    #[test]
    fn the_root_setting_reads_in_three_ways() {
        let found = layout(
            &[v1("cpu", "cpu"), v1("pids", "pids")],
            "2:pids:/me\n1:cpu:/\n",
            "",
        );
        for (root, expected) in [
            ("/t", "t"),
            ("/sys/fs/cgroup/t", "t"),
            ("/sys/fs/cgroup/cpu/t", "t"),
            ("t", "me/t"),
        ] {
            let path = found.resolve(Path::new(root), &found.hierarchies[0]);
            assert_eq!(path, Path::new("/sys/fs/cgroup/pids").join(expected));
        }
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn mount_points_are_unescaped(name in "[a-z0-7é \\\\\t]{1,12}") {
            let escaped = name.replace('\\', "\\134").replace(' ', "\\040").replace('\t', "\\011");
            let found = layout(&[v2(&format!("/{escaped}"))], "0::/\n", "cpu");
            prop_assert_eq!(place(&found, Cpu), Some((format!("/{name}"), true)));
        }
    }
}
