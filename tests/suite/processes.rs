//! Every process of a container is in its cgroup, and nothing outlives it.

use std::fs;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::time::{Duration, Instant};

use serde_json::json;

use crate::support::*;

/// Leaves behind a process that has forked twice, has a session of its own and ignores TERM.
fn daemon(name: &str) -> String {
    format!("(setsid sh -c 'trap \"\" TERM; echo $$ >{name}; exec sleep 1000' &)")
}

fn written_process(host: &Sandbox, name: &str) -> Process {
    Process::at(host.written(name).trim().parse().unwrap())
}

#[test]
fn a_daemon_goes_with_its_job_before_and_after_a_restart() {
    let Some(host) = Sandbox::new("[resources]\nvcores = 4") else {
        return;
    };
    let mut agent = host.start_agent();
    for round in ["before", "after"] {
        let start = |name: &str| {
            let script = format!("{}; {}", daemon(name), until(round));
            (
                host.queue(json!({"grace": "100ms"}), &script),
                written_process(&host, name),
            )
        };
        let (cancelled, exiting) = (start(&format!("{round}1")), start(&format!("{round}2")));
        if round == "after" {
            agent.kill();
            agent = host.start_agent();
        }
        host.stop_job(&cancelled.0);
        assert_eq!(outcome(&host.ended(&cancelled.0)), ("killed", Some(143)));
        host.touch(round);
        assert_eq!(outcome(&host.ended(&exiting.0)), ("exited", Some(0)));
        assert!(cancelled.1.ends() && exiting.1.ends());
        host.is_cleared();
    }
}

#[test]
fn stopping_is_term_then_the_grace_period_then_kill() {
    let Some(host) = Sandbox::new("") else { return };
    let _agent = host.start_agent();
    let id = host.queue(
        json!({"grace": "1000s"}),
        "trap 'exit 3' TERM; sh -c 'echo >polite; exec sleep 1000' & wait",
    );
    host.written("polite");
    host.nodeward_as(ALICE, &format!("kill {id}"))
        .finish()
        .succeeds();
    assert_eq!(outcome(&host.ended(&id)), ("killed", Some(3)));

    let id = host.queue(
        json!({"grace": "300ms"}),
        "trap '' TERM; echo >deaf; sleep 1000",
    );
    host.written("deaf");
    let start = Instant::now();
    host.stop_job(&id);
    assert_eq!(outcome(&host.ended(&id)), ("killed", Some(137)));
    assert!(start.elapsed() >= Duration::from_millis(300));
}

#[test]
fn a_fork_bomb_is_held_to_its_pids_and_killed() {
    let Some(host) = Sandbox::new("") else { return };
    let _agent = host.start_agent();
    let bomb =
        "exec bash -c 'trap \"\" TERM; b() { b & b & wait; }; b & exec sleep 1000' 2>/dev/null";
    let id = host.queue(json!({"pids": 20, "grace": "0s"}), bomb);
    let dir = cgroup::of(host.started(&id).pid, "pids");
    wait_until("a fork to be refused", || {
        !read(dir.join("pids.events")).starts_with("max 0")
    });
    assert_eq!(read(dir.join("pids.max")), "20\n");
    host.stop_job(&id);
    assert_eq!(outcome(&host.ended(&id)), ("killed", Some(137)));
    host.is_cleared();
}

#[test]
fn a_killed_exec_takes_its_container_along() {
    let Some(host) = Sandbox::new("") else { return };
    let start = |name| {
        let script = format!(
            "{}; echo $PPID >{name}-monitor; exec sleep 1000",
            daemon(name)
        );
        // An orphaned process group with a stopped member is hung up, so it must not be the suite's.
        (
            host.nodeward("exec").process_group(0).sh(&script).start(),
            written_process(&host, name),
        )
    };
    let (exec, left) = start("first");
    exec.process.kill();
    assert!(left.ends());

    // With its monitor gone too, that falls to the next `exec`.
    let (exec, left) = start("second");
    exec.process.signal(rustix::process::Signal::STOP);
    written_process(&host, "second-monitor").kill();
    exec.process.kill();
    host.nodeward("exec true").finish().succeeds();
    assert!(left.ends());
    host.is_cleared();
}

#[test]
fn a_thousand_containers_leave_nothing_behind() {
    let Some(host) = Sandbox::new("[resources]\nvcores = 8\n[jobs]\nkeep-finished = 1") else {
        return;
    };
    let agent = host.start_agent();
    let descriptors = || {
        [agent.process(), &agent.executor]
            .map(|process| entries(format!("/proc/{}/fd", process.pid)).len())
    };
    let in_use = descriptors();

    // Each forks as its first act, and the child says where it is.
    let launch = |number: usize| {
        let rest = [
            "exit 3",
            "setsid sleep 1000 &",
            "exec sleep 1000",
            "echo out; echo err >&2",
        ][number % 4];
        let script = format!("cat /proc/self/cgroup >$NODEWARD_CONTAINER_ID & wait; {rest}");
        // Little CPU, because what the second kind leaves running holds it for five seconds.
        let limits = json!({"memory": "32m", "pids": 16, "vcores": 0.05});
        let id = host.queue(limits, &script);
        let membership = host.written(&id);
        for controller in ["cpu", "cpuacct", "memory", "pids", "freezer"] {
            assert!(
                cgroup::find(&membership, controller)
                    .unwrap()
                    .ends_with(&id),
                "{membership}"
            );
        }
        if number % 4 == 2 {
            host.stop_job(&id);
        }
    };
    std::thread::scope(|scope| {
        for first in 0..5 {
            scope.spawn(move || (first..scaled(1000)).step_by(5).for_each(launch));
        }
    });
    host.is_cleared();
    wait_until("records, logs and descriptors to go", || {
        let count = |name| entries(host.path("state/executor").join(name)).len();
        let now = descriptors();
        count("records") == 1 && count("logs") <= 2 && now[0] <= in_use[0] && now[1] <= in_use[1]
    });
    let status = host.status();
    assert_eq!(status["free"], status["capacity"]);
    assert!(status["cgroup"]["dying"].is_u64(), "{status:#}");

    // An idle agent is not even woken.
    let wakings = || {
        agent
            .process()
            .details()
            .status()
            .unwrap()
            .voluntary_ctxt_switches
    };
    wait_until("the agent to lie still", || {
        let before = wakings();
        std::thread::sleep(Duration::from_millis(500));
        wakings() == before
    });
    agent.stop();
    wait_until("the containers' tree to go", || {
        !host
            .made_cgroups()
            .iter()
            .any(|dir| dir.ends_with("capped"))
    });
}

#[test]
fn a_command_that_cannot_join_its_cgroup_never_runs() {
    let Some(mut host) = Sandbox::new("[resources]\nvcores = 2") else {
        return;
    };
    // A namespace of the test's own, for the agent to share.
    host.mount("spare", "-t tmpfs tmpfs");
    let _agent = host.start_agent();
    let first = host.started(&host.queue(json!({}), "exec sleep 1000"));
    let next = cgroup::of(first.pid, "pids").with_file_name("2");
    fs::create_dir(&next).unwrap();
    if cgroup::is_v2() {
        // A cgroup that has handed a controller down takes no process.
        fs::write(next.join("cgroup.subtree_control"), "+memory").unwrap();
    } else {
        let mut mount = Command::new("mount");
        mount
            .args(["--bind", "/dev/full"])
            .arg(next.join("tasks"))
            .finish()
            .succeeds();
    }
    let job = host.ended(&host.queue(json!({}), "touch ran"));
    assert_eq!(outcome(&job), ("launch-failed", Some(125)));
    mentions(&job["message"], &[next.to_str().unwrap()]);
    assert!(!host.path("work/ran").exists());
}

/// Thaws the filesystem, so that a failed test leaves no process stuck.
struct Frozen(std::path::PathBuf);

impl Drop for Frozen {
    fn drop(&mut self) {
        Command::new("fsfreeze").arg("-u").arg(&self.0).finish();
    }
}

#[test]
fn a_job_that_is_slow_to_die_holds_only_its_own_resources() {
    let Some(mut host) = Sandbox::new("[resources]\nvcores = 2") else {
        return;
    };
    host.command("mkfs.ext4 -q image 8M").finish().succeeds();
    host.mount(
        "work/disk",
        &format!("-o loop {}", host.path("work/image").display()),
    );
    let _agent = host.start_agent();
    // A write to a frozen filesystem sleeps through KILL.
    let frozen = Frozen(host.path("work/disk"));
    host.shell("chmod 777 disk && fsfreeze -f disk")
        .finish()
        .succeeds();
    let stuck = host.queue(json!({"grace": "0s"}), "exec mkdir disk/new");
    let process = host.started(&stuck);
    wait_until("it to stick", || {
        read(format!("/proc/{}/wchan", process.pid)).contains("rwsem")
    });
    host.stop_job(&stuck);
    wait_until("its process to be shown", || {
        host.show(&stuck)["remaining_pids"] == json!([process.pid])
    });
    assert_eq!(
        outcome(&host.ended(&host.queue(json!({}), "true"))),
        ("exited", Some(0))
    );
    let large = host.queue(json!({"vcores": 2}), "true");
    assert_eq!(host.show(&large)["state"], "queued");
    drop(frozen);
    assert_eq!(outcome(&host.ended(&large)), ("exited", Some(0)));
    assert_eq!(outcome(&host.show(&stuck)), ("killed", Some(137)));
}

#[test]
fn a_job_that_is_stuck_before_its_first_instruction_can_be_stopped() {
    let Some(host) = Sandbox::new("") else { return };
    let _agent = host.start_agent();
    // Another's write lease (fcntl 1024, 1) blocks an exec, as a hung file server would.
    let lease = r#"cp /bin/true leased; exec perl -e '$SIG{IO} = sub { open M, ">blocked" };
        open F, "<leased"; fcntl F, 1024, 1 or die; $| = 1; print "held"; sleep while 1'"#;
    let holder = host.shell(lease).start();
    holder.prints("held");
    let spec = json!({"command": [host.path("work/leased")], "user": ALICE});
    let id = host.queue_spec(&spec);
    wait_until("the exec to block", || host.path("work/blocked").exists());
    host.stop_job(&id);
    assert_eq!(outcome(&host.ended(&id)), ("killed", Some(143)));
}
