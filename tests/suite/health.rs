//! Health scripts and disk checks.

use std::fs::{self, File, Permissions};
use std::os::unix::fs::PermissionsExt;

use rustix::fs::FallocateFlags;

use crate::support::*;

fn closed(host: &Sandbox) -> Option<String> {
    host.status()["closed"].as_str().map(String::from)
}

#[test]
fn a_health_script_closes_the_node_and_opens_it_again() {
    let config = "[health]\nscript = \"work/check\"\nscript-interval = \"100ms\"";
    let Some(host) = Sandbox::new(config) else {
        return;
    };
    let (script, verdict) = (host.path("work/check"), host.path("work/verdict"));
    fs::write(&verdict, "fine\n").unwrap();
    fs::write(&script, format!("#!/bin/sh\ncat {}\n", verdict.display())).unwrap();
    let _agent = host.start_agent();
    wait_until("a complaint about the script's mode", || {
        host.status()["problems"]
            .to_string()
            .contains("make it executable")
    });
    mentions(closed(&host).unwrap(), &["make it executable"]);
    assert!(host.status()["health"]["unhealthy"].is_null());
    fs::set_permissions(&script, Permissions::from_mode(0o755)).unwrap();

    let running = host.started(&host.submit("--vcores 0.1", "exec sleep 600"));
    fs::write(&verdict, "ERROR: a fan has stopped\n").unwrap();
    assert!(wait_for("the node to close", || closed(&host)).ends_with("ERROR: a fan has stopped"));
    assert!(host.status()["health"]["unhealthy"].is_string());
    let waiting = host.submit("--vcores 0.1", "exit 4");
    assert_eq!(host.show(&waiting)["state"], "queued");

    fs::write(&verdict, "fine\n").unwrap();
    assert_eq!(host.ended(&waiting)["exit_code"], 4);
    assert!(running.is_alive());
}

#[test]
fn low_disk_space_pauses_admission_and_kills_nothing() {
    let Some(host) = Sandbox::new("[health]\ndisk-interval = \"100ms\"\nmin-free-space = \"16M\"")
    else {
        return;
    };
    fs::create_dir(host.path("state")).unwrap();
    let mut agent = host.command("unshare --mount sh -ec");
    let agent = host.start_agent_with(
        agent.arg("mount -t tmpfs -o size=64m,mode=755 small ../state; exec nodeward agent"),
    );
    let running = host.started(&host.submit("--vcores 0.1", "exec sleep 600"));
    let state = format!(
        "/proc/{}/root{}",
        agent.process().pid,
        host.path("state").display()
    );
    let ballast = File::create(format!("{state}/ballast")).unwrap();

    rustix::fs::fallocate(&ballast, FallocateFlags::empty(), 0, 50 << 20).unwrap();
    let reason = wait_for("the node to close", || closed(&host));
    assert!(
        reason.contains("low disk space") && reason.contains("needs 20 MiB free"),
        "{reason}"
    );
    assert!(host.status()["health"]["unhealthy"].is_null());

    // Above the line that paused it, but not by enough.
    ballast.set_len(46 << 20).unwrap();
    let waiting = host.submit("--vcores 0.1", "exit 4");
    std::thread::sleep(std::time::Duration::from_millis(400));
    assert_eq!(host.show(&waiting)["waiting_for"], reason);

    ballast.set_len(0).unwrap();
    assert_eq!(host.ended(&waiting)["exit_code"], 4);
    assert!(running.is_alive());
    // The sandbox cannot see the state directory, so it would not find the job's cgroup.
    host.nodeward("drain --deadline 0s --wait")
        .finish()
        .succeeds();
    agent.stop();
}

#[test]
fn a_finished_jobs_log_does_not_keep_the_node_closed() {
    let Some(mut host) = Sandbox::new("[health]\ndisk-interval = \"100ms\"") else {
        return;
    };
    host.mount("state", "-t tmpfs -o size=24m,mode=755 small");
    let _agent = host.start_agent();
    let small = host.submit("", "echo kept");
    host.ended(&small);
    let large = host.submit("", "head -c 22M /dev/zero");
    wait_until("its log to go", || {
        host.show(&large)["message"]
            .to_string()
            .contains("log was removed")
    });
    assert_eq!(outcome(&host.show(&large)), ("exited", Some(0)));
    assert_eq!(host.ended(&host.submit("", "exit 4"))["exit_code"], 4);
    host.nodeward(&format!("logs {small}"))
        .finish()
        .prints("kept\n");
}
