//! Scratch directories, I/O figures and caps, and NVMe discovery.

use std::fs;
use std::time::Instant;

use serde_json::{Value, json};

use crate::support::*;

fn with_scratch(host: &Sandbox) {
    let dir = host.path("fast");
    host.configure(&format!(
        "[resources]\nvcores = 8\n[gpu]\ncheck-interval = \"200ms\"\n[scratch]\ndirs = [{dir:?}]\n"
    ));
}

/// A sandbox whose scratch folder is a filesystem of 10 MiB.
fn small_disk() -> Option<Sandbox> {
    let mut host = Sandbox::new("")?;
    host.mount("fast", "-t tmpfs -o size=10m,mode=755 tmpfs");
    with_scratch(&host);
    Some(host)
}

fn scratch_dirs(host: &Sandbox) -> usize {
    entries(host.path("fast")).iter().flat_map(entries).count()
}

#[test]
fn scratch_is_private_counted_in_admission_and_removed_whatever_is_in_it() {
    let Some(host) = small_disk() else { return };
    let _agent = host.start_agent();
    fs::write(host.path("work/precious"), "kept\n").unwrap();
    let mess = format!(
        "cd $NODEWARD_SCRATCH; echo $TMPDIR $(stat -c '%U %a' .) >$OLDPWD/dir; ln -s $OLDPWD link; head -c 3000000 /dev/zero >data
         mkdir locked; : >locked/file; chmod 0 locked; cd $OLDPWD; {}; mkdir -p $TMPDIR/{}",
        until("go"),
        "d/".repeat(700)
    );
    let first = host.queue(json!({"scratch": "6m"}), &mess);
    mentions(
        host.written("dir"),
        &[host.path("fast").to_str().unwrap(), "nobody 700"],
    );
    wait_until("the use to show", || {
        host.show(&first)["scratch_bytes"].as_u64() > Some(2_900_000)
    });
    // What the first has written is not counted twice.
    assert_eq!(
        outcome(&host.ended(&host.queue(json!({"scratch": "3900k"}), "true"))).0,
        "exited"
    );
    let second = host.queue(json!({"scratch": "6m"}), "true");
    mentions(&host.show(&second)["waiting_for"], &["6 MiB of scratch"]);
    host.nodeward_as(ALICE, "run --scratch 11m -- true")
        .finish()
        .refuses(&["never fit", "scratch"]);
    host.touch("go");
    assert_eq!(outcome(&host.ended(&second)).0, "exited");
    assert_eq!(scratch_dirs(&host), 0);
    assert_eq!(read(host.path("work/precious")), "kept\n");
}

#[test]
fn a_job_over_its_scratch_size_is_ended_and_a_power_cut_leaves_nothing() {
    let Some(host) = small_disk() else { return };
    let fill = "head -c 2097152 /dev/zero >$TMPDIR/data; exec sleep 1000";
    host.nodeward("exec --scratch 1m")
        .sh(fill)
        .finish()
        .exits(137)
        .says(&["holds 2 MiB", "size of 1 MiB"]);
    assert_eq!(scratch_dirs(&host), 0);

    let agent = host.start_agent();
    host.started(&host.queue(json!({"scratch": "3m"}), fill));
    agent.kill();
    host.cut_power();
    fs::remove_file(host.path("state/executor/grants/1")).unwrap();
    assert_eq!(scratch_dirs(&host), 1);
    let _agent = host.start_agent();
    wait_until("the directory to go", || scratch_dirs(&host) == 0);
}

#[test]
fn a_deleted_file_that_is_open_counts_once_against_the_scratch_size() {
    let Some(host) = small_disk() else { return };
    let fill =
        "exec 3>$TMPDIR/data 4>&3; rm $TMPDIR/data; head -c 2097152 /dev/zero >&3; sleep 1000";
    host.nodeward("exec --scratch 1m")
        .sh(fill)
        .finish()
        .exits(137)
        .says(&["holds 2 MiB"]);
}

#[test]
fn without_a_scratch_folder_the_fix_is_named() {
    let Some(host) = Sandbox::new("") else { return };
    host.nodeward("exec --scratch 1g -- true")
        .finish()
        .refuses(&["`dirs` under [scratch]"]);

    // The fix works at once, although another `exec` is running.
    let _other = host.nodeward("exec").sh("echo >up; sleep 1000").start();
    host.written("up");
    host.configure("[scratch]\ndirs = ['work']");
    host.nodeward("exec --scratch 1m true").finish().succeeds();
}

#[test]
fn show_counts_the_writes_of_living_and_ended_processes() {
    let Some(host) = Sandbox::new("") else { return };
    // On a disk, which /tmp need not be.
    let disk = tempfile::tempdir_in("/var/tmp").unwrap();
    std::os::unix::fs::chown(&disk, Some(65534), None).unwrap();
    let _agent = host.start_agent();
    let write = format!("head -c 1048576 /dev/zero >>{:?}", disk.path().join("data"));
    let id = host.queue(
        json!({}),
        &format!("{write}; echo >ready; {}; {write}", until("go")),
    );
    host.written("ready");
    let mib = |job: Value| Some(job["io_write_bytes"].as_u64()? >> 20);
    assert_eq!(wait_for("the figures", || mib(host.show(&id))), 1);
    host.touch("go");
    assert_eq!(mib(host.ended(&id)), Some(2));
}

/// These format and unplug the guest's NVMe drives.
mod in_guest {
    use super::*;

    fn nvme(host: &Sandbox) -> Vec<Value> {
        host.nodeward("discover --json").finish().json()["nvme"]
            .as_array()
            .unwrap()
            .clone()
    }

    #[test]
    fn nvme_drives_are_found_capped_held_to_a_quota_and_missed() {
        if !needs(Need::Guest) {
            return;
        }
        let Some(mut host) = Sandbox::alone("") else {
            return;
        };
        let disks = nvme(&host);
        let listed = host.command("nvme list -o json").finish().json();
        let sorted = |rows: &[Value], keys: [&str; 4]| {
            let mut rows = Vec::from_iter(
                rows.iter()
                    .map(|row| json!(keys.map(|key| &row[key])).to_string()),
            );
            rows.sort();
            rows
        };
        assert_eq!(disks.len(), 2);
        assert_eq!(
            sorted(&disks, ["device", "serial", "model", "size_bytes"]),
            sorted(
                listed["Devices"].as_array().unwrap(),
                ["DevicePath", "SerialNumber", "ModelNumber", "PhysicalSize"]
            )
        );
        let find = |disks: &[Value], serial: &str| {
            disks
                .iter()
                .find(|disk| disk["serial"] == serial)
                .unwrap()
                .clone()
        };
        let [plain, multipath] = ["PLAIN", "MULTIPATH"]
            .map(|serial| find(&disks, serial)["device"].as_str().unwrap().to_owned());
        let health = host
            .command(&format!("nvme smart-log -o json {plain}"))
            .finish()
            .json();
        let ours = find(&disks, "PLAIN");
        assert_eq!(
            ours["temperature_celsius"],
            health["temperature"].as_i64().unwrap() - 273
        );
        assert_eq!(ours["wear_percent"], health["percent_used"]);

        // A partition, under an md array, under a device-mapper volume such as LVM makes.
        let stack = format!(
            "set -e; addpart {multipath} 1 2048 262144; mdadm --create /dev/md7 --force --level=0 -n 1 {multipath}p1
             dmsetup create fast --table '0 200000 linear /dev/md7 0'; mkfs.ext4 -q -I 256 -O quota,project /dev/mapper/fast"
        );
        host.shell(&stack).finish().succeeds();
        host.mount("fast", "-o prjquota /dev/mapper/fast");
        let mount = &find(&nvme(&host), "MULTIPATH")["mounts"][0];
        assert_eq!(mount["path"], json!(host.path("fast")));
        assert!(mount["free_bytes"].as_u64() > Some(50 << 20));

        with_scratch(&host);
        let _agent = host.start_agent();
        let mut overfill = host.nodeward_as(ALICE, "run --scratch 2m");
        overfill
            .sh("head -c 3145728 /dev/zero >$TMPDIR/data")
            .finish()
            .exits(1)
            .says(&["quota exceeded"]);

        let script = format!(
            "dd if=/dev/zero of={plain} bs=64k count=96 oflag=direct; dd of=/dev/null if={multipath} bs=64k count=192 iflag=direct"
        );
        // A stall can spoil a try, but cannot make a wrong cap look right.
        let written = wait_for("a try that nothing holds up", || {
            let mut exec = host.nodeward("exec --io-write 1m/s --io-read 2m");
            let written = exec.sh(&script).finish().succeeds();
            let took = |line: &str| {
                line.split_once("copied, ")?
                    .1
                    .split(' ')
                    .next()?
                    .parse()
                    .ok()
            };
            let seconds: Vec<f64> = written.stderr.lines().filter_map(took).collect();
            say(&format!("6 s of capped writes and reads took {seconds:?}"));
            assert!(seconds.len() == 2 && seconds.iter().all(|&took| took >= 5.4));
            seconds.iter().all(|&took| took < 6.6).then_some(written)
        });
        assert_eq!(
            written.stderr.contains("buffered writes need v2"),
            !cgroup::is_v2()
        );
        if cgroup::is_v2() {
            let (began, mut buffered) = (
                Instant::now(),
                host.nodeward("exec --scratch 8m --io-write 1m"),
            );
            buffered
                .sh("head -c 4194304 /dev/zero >$TMPDIR/data; sync $TMPDIR/data")
                .finish()
                .succeeds();
            assert!(began.elapsed().as_secs_f64() > 3.6);
        }

        let has = |label| {
            wait_until(label, || {
                host.status()["labels"]
                    .as_array()
                    .unwrap()
                    .contains(&json!(label))
            })
        };
        has("nvme-count=2");
        let name = plain.trim_start_matches("/dev/");
        fs::write(format!("/sys/block/{name}/device/device/remove"), "1").unwrap();
        has("nvme-count=1");
        fs::write("/sys/bus/pci/rescan", "1").unwrap();
        has("nvme-count=2");
    }
}
