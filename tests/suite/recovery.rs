//! Containers outlive the agent, the executor and their own monitors, and the queue a power cut.

use std::fs;

use serde_json::json;

use crate::support::*;

#[test]
fn jobs_keep_their_process_limits_logs_and_order() {
    let Some(host) = Sandbox::new("[resources]\nvcores = 2") else {
        return;
    };
    let mut agent = host.start_agent();
    let script = format!("echo before; {}; echo after; exit 4", until("go"));
    let long = host.queue(json!({"memory": "64m"}), &script);
    let short = host.queue(json!({}), &format!("{}; exit 5", until("meanwhile")));
    let queued = [1, 2, 3].map(|n| host.queue(json!({"vcores": 2}), &format!("echo {n} >>order")));
    let (process, ending) = (host.started(&long), host.started(&short));
    for way in ["stop", "kill the executor", "kill"] {
        match way {
            "stop" => drop(agent.stop()),
            "kill" => {
                agent.kill();
                host.touch("meanwhile");
                assert!(ending.ends());
            }
            _ => {
                agent.executor.kill();
                agent.running.finish().refuses(&["the containers go on"]);
            }
        }
        agent = host.start_agent();
        assert_eq!(host.started(&long).pid, process.pid);
        let limit = cgroup::setting(process.pid, "memory.limit_in_bytes", "memory.max");
        assert_eq!(limit, (64 << 20).to_string());
    }
    assert_eq!(outcome(&host.ended(&short)), ("exited", Some(5)));
    assert_eq!(host.status()["allocated"]["vcores"], 1);
    host.touch("go");
    host.ended(&queued[2]);
    assert_eq!(outcome(&host.show(&long)), ("exited", Some(4)));
    host.nodeward(&format!("logs {long}"))
        .finish()
        .prints("before\nafter\n");
    assert_eq!(host.written("order"), "1\n2\n3\n");
    host.is_cleared();
}

#[test]
fn attached_clients_carry_on_across_a_restart() {
    let Some(host) = Sandbox::new("[resources]\nvcores = 1") else {
        return;
    };
    let agent = host.start_agent();
    let script = format!("echo before; {}; echo after; exit 6", until("go"));
    let run = host.nodeward_as(ALICE, "run").sh(&script).start();
    run.prints("before");
    let follow = host.nodeward("logs -f 1").start();
    let wait = host.nodeward("wait 1").start();
    let queued = host
        .shell(&format!("echo input | nodeward run --user {ALICE} cat"))
        .start();
    follow.prints("before");
    queued.prints("is queued");
    wait_until("`wait` to connect", || {
        let targets = entries(format!("/proc/{}/fd", wait.process.pid));
        targets
            .iter()
            .flat_map(fs::read_link)
            .any(|target| target.to_string_lossy().starts_with("socket"))
    });
    agent.kill();
    host.touch("go");
    run.finish().exits(6).prints("before\nafter\n");
    let _agent = host.start_agent();
    wait.finish().exits(6);
    follow.finish().succeeds().prints("before\nafter\n");
    queued.finish().succeeds().prints("input\n");
}

#[test]
fn limits_hold_while_the_agent_is_down() {
    let Some(host) = Sandbox::new("[resources]\nvcores = 2") else {
        return;
    };
    let agent = host.start_agent();
    let greedy = host.queue(
        json!({"memory": "16m"}),
        &format!("{}; tail /dev/zero; sleep 1000", until("go")),
    );
    let timed = host.queue(
        json!({"time": format!("{}s", guest().map_or(2, |_| 8))}),
        "exec sleep 1000",
    );
    let processes = [host.started(&greedy), host.started(&timed)];
    agent.kill();
    host.touch("go");
    assert!(processes.iter().all(Process::ends));
    let _agent = host.start_agent();
    assert_eq!(outcome(&host.ended(&greedy)), ("out-of-memory", Some(137)));
    assert_eq!(outcome(&host.ended(&timed)), ("time-limit", Some(143)));
}

#[test]
fn a_job_whose_monitor_dies_goes_on_and_ends_as_lost() {
    let Some(host) = Sandbox::new("") else { return };
    let _agent = host.start_agent();
    let script = format!("echo before; {}; echo after; sleep 1000 &", until("go"));
    let run = host.nodeward_as(ALICE, "run").sh(&script).start();
    run.prints("before");
    host.started("1").parent().kill();
    assert_eq!(host.show("1")["state"], "running");
    host.touch("go");
    run.finish()
        .prints("before\nafter\n")
        .refuses(&["monitor died"]);
    assert_eq!(outcome(&host.show("1")), ("lost", None));
    host.is_cleared();
}

#[test]
fn no_signal_goes_to_a_stranger_who_has_a_saved_pid() {
    let Some(host) = Sandbox::new("") else { return };
    let agent = host.start_agent();
    let id = host.queue(json!({"grace": "0s"}), "sleep 1000 & echo >forked; wait");
    host.written("forked");
    let process = host.started(&id);
    agent.kill();
    process.parent().kill();
    process.kill();
    let bystander = host.command_as(ALICE, "sleep 1000").start();
    let record = host.path(&format!("state/executor/records/{id}"));
    let saved = |pid| format!("\"pid\":{pid}");
    mentions(read(&record), &[&saved(process.pid)]);
    fs::write(
        &record,
        read(&record).replace(&saved(process.pid), &saved(bystander.process.pid)),
    )
    .unwrap();

    let _agent = host.start_agent();
    assert_eq!(outcome(&host.ended(&id)), ("lost", None));
    assert!(bystander.process.is_alive());
    drop(bystander);
    host.is_cleared();
}

#[test]
fn after_a_reboot_what_ran_is_lost_and_the_queue_goes_on() {
    let Some(host) = Sandbox::new("[resources]\nvcores = 2") else {
        return;
    };
    let agent = host.start_agent();
    let running =
        ["a", "b"].map(|name| host.queue(json!({}), &format!("echo >>{name}; exec sleep 1000")));
    let queued = host.queue(json!({}), "exit 3");
    host.written("a");
    host.written("b");
    agent.kill();
    host.cut_power();
    // The executor's records are not synced, so one may be gone.
    fs::remove_file(host.path("state/executor/records/2")).unwrap();

    let boot_id = host.path("boot_id");
    fs::write(&boot_id, "00000000-0000-4000-8000-000000000000\n").unwrap();
    let mut reboot = host.command("unshare --mount --propagation private sh -c");
    reboot.arg("mount --bind ../boot_id /proc/sys/kernel/random/boot_id && exec nodeward agent");
    let _agent = host.start_agent_with(&mut reboot);
    for id in running {
        let job = host.ended(&id);
        assert_eq!(outcome(&job), ("lost", None));
        mentions(&job["message"], &["restarted"]);
    }
    assert_eq!(outcome(&host.ended(&queued)), ("exited", Some(3)));
    assert_eq!(host.written("a") + &host.written("b"), "\n\n");
}

#[test]
fn damaged_state_is_set_aside_and_the_rest_recovered() {
    let Some(host) = Sandbox::new("[resources]\nvcores = 1") else {
        return;
    };
    let agent = host.start_agent();
    let running = host.queue(json!({}), &format!("echo >>once; {}; exit 2", until("go")));
    let [damaged, sound] = [3, 4].map(|code| host.queue(json!({}), &format!("exit {code}")));
    host.written("once");
    agent.kill();
    let journal = host.path("state/agent/journal");
    let mut bytes = fs::read(&journal).unwrap();
    // The running job's admission, and a queued job's spec.
    for key in [format!(" job/{running} {{"), format!(" spec/{damaged} {{")] {
        let at = read(&journal).rfind(&key).unwrap() + key.len();
        bytes[at..at + 20].fill(0);
    }
    fs::write(&journal, bytes).unwrap();

    let agent = host.start_agent();
    mentions(&host.status()["problems"], &["job/1", "spec/2", "damaged-"]);
    host.touch("go");
    assert_eq!(outcome(&host.ended(&running)), ("exited", Some(2)));
    assert_eq!(outcome(&host.ended(&damaged)), ("lost", None));
    assert_eq!(outcome(&host.ended(&sound)), ("exited", Some(4)));
    assert_eq!(host.written("once"), "\n");

    // With every file empty, as a power cut can leave them, it still starts.
    agent.kill();
    host.shell("find ../state -type f -exec truncate -s 0 {} +")
        .finish()
        .succeeds();
    let _agent = host.start_agent();
    let next = host.queue(json!({}), "exit 5");
    assert_eq!(
        (&*next, outcome(&host.ended(&next))),
        ("4", ("exited", Some(5)))
    );
}

#[test]
fn a_job_whose_input_went_with_its_run_does_not_start() {
    let Some(host) = Sandbox::new("[resources]\nvcores = 1") else {
        return;
    };
    let agent = host.start_agent();
    host.queue(json!({}), &until("go"));
    let script = format!("echo line >input; exec nodeward run --user {ALICE} tee output <input");
    let run = host.shell(&script).start();
    run.prints("is queued").process.kill();
    agent.kill();
    let _agent = host.start_agent();
    host.touch("go");
    let job = host.ended("2");
    assert_eq!(outcome(&job), ("launch-failed", Some(125)));
    mentions(&job["message"], &["input", "submit it again"]);
    assert!(!host.path("work/output").exists());
}

#[test]
fn a_drain_does_not_wait_for_a_job_that_is_queued_again() {
    let Some(host) = Sandbox::new("") else { return };
    let _agent = host.start_agent();
    let id = host.submit("--retries 1", &format!("{}; exit 1", until("go")));
    host.started(&id);
    let drain = host.nodeward("drain --wait").start();
    drain.prints("draining");
    std::thread::sleep(std::time::Duration::from_millis(200));
    assert!(drain.process.is_alive());
    host.touch("go");
    drain.finish().succeeds();
    assert_eq!(host.show(&id)["state"], "queued");
}
