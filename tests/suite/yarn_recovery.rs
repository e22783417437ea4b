//! Applications go on through restarts and changes on either side.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use crate::support::hadoop::until;
use crate::support::yarn::{Worker, assert_has};

const MEMORY: &str = "yarn.nodemanager.resource.memory-mb";
const RECOVERY: [(&str, &str); 2] = [
    ("yarn.resourcemanager.recovery.enabled", "true"),
    (
        "yarn.resourcemanager.fs.state-store.uri",
        "file://${hadoop.tmp.dir}/rm-state",
    ),
];

/// Runs DistributedShell with three containers, and does `disturb` while they all wait.
fn survives(site: &[(&str, &str)], disturb: impl FnOnce(&mut Worker)) -> Option<Worker> {
    let mut worker = Worker::start(site, "")?;
    let script = worker.waiting_command("$CONTAINER_ID", "all");
    let shell = worker
        .cluster
        .distributed_shell(&script, &["-num_containers", "3"]);
    until("three containers", || {
        worker.shared_files("started-").len() == 3
    });
    disturb(&mut worker);
    worker.release("all", 0);
    let output = shell.succeeds();
    assert!(output.contains("distributedFinalState=SUCCEEDED"));
    assert_eq!(
        worker.shared_files("started-"),
        ["once\n"; 3],
        "no container was replaced or run again"
    );
    Some(worker)
}

#[test]
fn an_application_survives_a_restart_a_kill_a_new_capacity_and_a_drain() {
    let worker = survives(&[], |worker| {
        let (id, mut master) = (worker.node_id(), worker.cluster.master());
        worker.restart();
        assert_eq!(worker.node_id(), id);
        worker.crash_and_restart();
        assert_eq!(worker.node_id(), id);

        worker.cluster.configure(&[(MEMORY, "6144")]);
        worker.succeed("reload");
        master.sees(&format!(
            "{id} RUNNING <memory:6144, vCores:8> containers:4"
        ));
        worker.succeed("drain");
        master.sees(&format!(
            "{id} RUNNING <memory:4096, vCores:4> containers:4"
        ));
    });
    let Some(worker) = worker else { return };
    worker.await_link("drained, and unregistered");
    worker.succeed("resume");
    worker
        .cluster
        .master()
        .sees("RUNNING <memory:6144, vCores:8> containers:0");
}

#[test]
fn an_application_survives_a_restart_of_the_resource_manager() {
    survives(&RECOVERY, |worker| {
        worker.cluster.restart_resource_manager();
        worker
            .cluster
            .master()
            .sees("RUNNING <memory:8192, vCores:8> containers:4");
    });
}

#[test]
fn what_happens_while_the_agent_is_down_is_reported_truly() {
    let Some((mut worker, mut master)) = Worker::with_application(&[]) else {
        return;
    };
    let [ends, stays] = ["ends", "stays"].map(|name| worker.launch_waiting(&mut master, name));
    let granted_before = master.allocate(64);
    worker.crash();
    worker.release("ends", 42);
    until("the container to end", || worker.running() == 1);
    worker.start_again();

    assert_eq!(master.outcome(&ends).0, 42);
    assert_eq!(
        master.ask(&["start", &granted_before, "command=exit 3"]),
        "ok"
    );
    assert_eq!(master.outcome(&granted_before).0, 3);

    worker.succeed("drain");
    master.sees("RUNNING <memory:1024, vCores:1> containers:1");
    assert_eq!(master.ask(&["allocate", "64", "2500"]), "none");
    assert_eq!(master.ask(&["stop", &stays]), "ok");
    assert_eq!(master.outcome(&stays).0, -105);
    master.sees("SHUTDOWN");
}

#[test]
fn a_refusal_shows_in_status_until_its_cause_is_put_right() {
    let Some(mut worker) = Worker::start(&[(MEMORY, "512")], "") else {
        return;
    };
    worker.await_link("doesn't satisfy minimum allocations");
    std::thread::sleep(std::time::Duration::from_secs(2));
    let attempts = worker
        .cluster
        .resource_manager_log()
        .matches("doesn't satisfy minimum")
        .count();
    assert!((1..=5).contains(&attempts), "{attempts} attempts");

    worker.cluster.configure(&[(MEMORY, "2048")]);
    worker.succeed("reload");
    let mut master = worker.cluster.master();
    master.sees("RUNNING <memory:2048");
    worker.stop();
    master.sees("SHUTDOWN");
}

#[test]
fn only_a_health_script_makes_the_node_unhealthy() {
    let dir = tempfile::tempdir().unwrap();
    let (script, verdict) = (dir.path().join("script"), dir.path().join("verdict"));
    fs::write(&script, format!("#!/bin/sh\ncat {}\n", verdict.display())).unwrap();
    for path in [dir.path(), &script] {
        fs::set_permissions(path, fs::Permissions::from_mode(0o755)).unwrap();
    }
    let checked = [
        (
            "yarn.nodemanager.health-checker.script.path",
            script.to_str().unwrap(),
        ),
        ("yarn.nodemanager.health-checker.interval-ms", "200"),
    ];
    let Some((mut worker, mut master)) = Worker::with_application(&checked) else {
        return;
    };
    let id = worker.launch_waiting(&mut master, "a");

    let low_disk = (
        "yarn.nodemanager.disk-health-checker.min-free-space-per-disk-mb",
        "999999999",
    );
    worker
        .cluster
        .configure(&[checked[0], checked[1], low_disk]);
    worker.succeed("reload");
    master.sees("RUNNING <memory:1024, vCores:1> containers:1");
    worker.cluster.configure(&checked);
    worker.succeed("reload");
    master.sees("RUNNING <memory:8192, vCores:8> containers:1");

    // An ending that is heard together with the illness still counts.
    let ends = worker.launch_waiting(&mut master, "ends");
    worker.crash();
    worker.release("ends", 42);
    until("the container to end", || worker.running() == 1);
    fs::write(&verdict, "ERROR the fan has stopped\n").unwrap();
    worker.start_again();
    assert_has(&master.sees("UNHEALTHY"), "the fan has stopped");
    assert_eq!(master.outcome(&ends).0, 42);
    assert_eq!(master.outcome(&id).0, -100);
    worker.await_removal(&id);
    fs::write(&verdict, "").unwrap();
    master.sees("RUNNING");
}

mod slow {
    use rustix::process::Signal;

    use super::*;
    use crate::support::{Process, entries};

    #[test]
    fn without_work_preserving_recovery_a_new_resource_manager_ends_the_old_containers() {
        let site = [
            RECOVERY[0],
            RECOVERY[1],
            ("yarn.resourcemanager.am.max-attempts", "5"),
            (
                "yarn.resourcemanager.work-preserving-recovery.enabled",
                "false",
            ),
        ];
        let Some(mut worker) = Worker::start(&site, "") else {
            return;
        };
        // The next attempt begins only once a registration reports the end of the last one's master.
        let script = worker.waiting_command("$CONTAINER_ID", "all");
        let _shell = worker.cluster.distributed_shell(&script, &[]);
        let started = |worker: &Worker, count| {
            until("the attempt's container", || {
                worker.shared_files("started-").len() == count
            });
            let mut names = entries(worker.cluster.path("shared"));
            names.sort();
            let mut ids = names
                .iter()
                .filter_map(|it| it.to_str()?.split_once("started-"));
            ids.next_back().unwrap().1.to_owned()
        };
        let first = started(&worker, 1);
        worker.cluster.restart_resource_manager();
        worker.await_removal(&first);

        let second = started(&worker, 2);
        worker.crash();
        worker.cluster.restart_resource_manager();
        worker.start_again();
        worker.await_removal(&second);
        started(&worker, 3);
    }

    #[test]
    fn a_stopped_worker_is_replaced() {
        let Some((worker, mut master)) = Worker::with_application(&[]) else {
            return;
        };
        let id = worker.launch_waiting(&mut master, "a");
        let processes = worker
            .host
            .processes()
            .into_iter()
            .filter_map(Process::find);
        let is_worker = |it: &Process| {
            it.details()
                .stat()
                .is_ok_and(|it| it.comm == "nodeward-work")
        };
        let stopped = Vec::from_iter(processes.filter(is_worker));
        assert_eq!(stopped.len(), 1);
        stopped[0].signal(Signal::STOP);
        worker.release("a", 0);
        worker.await_removal(&id);
        stopped[0].signal(Signal::CONT);
        assert!(stopped[0].ends());
    }

    #[test]
    fn a_graceful_decommission_waits_for_the_containers_even_over_a_restart() {
        let list = tempfile::NamedTempFile::new().unwrap();
        let exclude = (
            "yarn.resourcemanager.nodes.exclude-path",
            list.path().to_str().unwrap(),
        );
        let Some((mut worker, mut master)) = Worker::with_application(&[exclude]) else {
            return;
        };
        let id = worker.launch_waiting(&mut master, "a");
        worker.await_running();
        fs::write(&list, "localhost\n").unwrap();
        worker
            .cluster
            .yarn("RMAdminCLI", &["-refreshNodes", "-g", "600", "-server"]);
        master.sees("DECOMMISSIONING");
        worker.crash_and_restart();
        worker.await_link("registered as");
        worker.release("a", 0);
        assert_eq!(master.outcome(&id).0, 0);
        assert_eq!(master.ask(&["finish"]), "ok");
        master.sees("DECOMMISSIONED");
        worker.await_link("refused");
    }

    #[test]
    fn an_application_that_ended_unheard_is_cleared_away() {
        let Some((mut worker, mut master)) = Worker::with_application(&[]) else {
            return;
        };
        let id = master.launch("true", &[]);
        assert_eq!(master.outcome(&id).0, 0);
        // By now the node has been told to forget the container, and holds only the application.
        until("the container to be forgotten", || {
            assert_eq!(master.ask(&["poll"]), "ok");
            master.ask(&["status", &id]).contains("recently stopped")
        });
        let apps = worker.cluster.path("nm-local-dir/usercache/root/appcache");
        assert_eq!(entries(&apps).len(), 1);
        worker.crash();
        worker.cluster.restart_resource_manager();
        worker.start_again();
        until("its directory to go", || entries(&apps).is_empty());
    }

    #[test]
    fn an_excluded_node_stops_its_containers_and_can_come_back() {
        let list = tempfile::NamedTempFile::new().unwrap();
        let exclude = (
            "yarn.resourcemanager.nodes.exclude-path",
            list.path().to_str().unwrap(),
        );
        let Some((worker, mut master)) = Worker::with_application(&[exclude]) else {
            return;
        };
        let id = worker.launch_waiting(&mut master, "a");
        fs::write(&list, "localhost\n").unwrap();
        worker.cluster.yarn("RMAdminCLI", &["-refreshNodes"]);
        worker.await_link("Disallowed NodeManager");
        worker.await_removal(&id);

        fs::write(&list, "").unwrap();
        worker.cluster.yarn("RMAdminCLI", &["-refreshNodes"]);
        let id = master.launch("true", &[]);
        assert_eq!(master.outcome(&id).0, 0);
    }

    #[test]
    fn an_old_nm_token_outlives_key_rolls_and_a_crash() {
        let site = [
            ("yarn.nm.liveness-monitor.expiry-interval-ms", "4000"),
            (
                "yarn.resourcemanager.nm-tokens.master-key-rolling-interval-secs",
                "13",
            ),
            (
                "yarn.resourcemanager.container-tokens.master-key-rolling-interval-secs",
                "13",
            ),
        ];
        let Some((mut worker, mut master)) = Worker::with_application(&site) else {
            return;
        };
        let first = worker.launch_waiting(&mut master, "a");
        until("three rolls", || {
            worker
                .cluster
                .resource_manager_log()
                .matches("Rolling master-key for nm-tokens")
                .count()
                > 3
        });
        worker.crash_and_restart();
        assert_eq!(master.ask(&["status", &first]), "RUNNING");
        let second = master.launch("true", &[]);
        assert_eq!(master.outcome(&second).0, 0);
    }
}
