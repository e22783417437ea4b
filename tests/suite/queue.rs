//! A job's turn: backfill, priority, `--after`, retries and preemption.

use std::fs::File;
use std::process::Stdio;

use rustix::process::Signal;
use serde_json::json;

use crate::support::pools::*;
use crate::support::*;

const PREEMPTING: &str =
    "[pools.urgent]\nmin-vcores = 1\nmin-share-timeout = '0s'\n[pools.low]\nweight = 0";

#[test]
fn a_short_job_runs_while_a_large_one_waits_and_a_long_one_does_not() {
    let Some((host, _agent)) = pooled("vcores = 2", "") else {
        return;
    };
    let first = host.submit("--time 1h", SLEEP);
    let large = host.submit("--vcores 2", "echo large >>order");
    let long = host.submit("--time 2h", "echo long >>order");
    host.ended(&host.submit("--time 30m", "echo short >>order"));
    mentions(
        &host.show(&long)["waiting_for"],
        &[&format!("kept for job {large}")],
    );
    host.stop_job(&first);
    host.ended(&long);
    assert_eq!(host.written("order"), "short\nlarge\nlong\n");
}

#[test]
fn priority_and_after_order_jobs_across_a_restart() {
    let Some((host, agent)) = pooled("vcores = 1", "") else {
        return;
    };
    let submit =
        |flags: &str, name| host.submit(flags, &format!("echo {name} >>order; [ {name} != bad ]"));
    let first = host.submit("", &until("go"));
    let low = submit("--priority -1", "low");
    let bad = submit("", "bad");
    let last = submit(&format!("--priority 9 --after {first},{low}"), "last");
    let never = submit(&format!("--after {bad}"), "never");
    let nor_this = submit(&format!("--after {never}"), "never");
    submit("--priority 1", "high");
    agent.kill();
    host.touch("go");
    let _agent = host.start_agent();
    host.ended(&last);
    assert_eq!(host.written("order"), "high\nbad\nlow\nlast\n");
    assert_eq!(outcome(&host.ended(&nor_this)), ("dependency-failed", None));
    for (id, cause) in [(bad.as_str(), "did not succeed"), ("99", "no container 99")] {
        let mut run = host.nodeward_as(ALICE, &format!("run --after {id} true"));
        run.finish().refuses(&[cause]);
    }
    let mut run = host.nodeward_as(ALICE, &format!("run --after {last} true"));
    run.finish().succeeds();
}

#[test]
fn a_failed_job_runs_again_as_often_as_it_may() {
    let Some((host, agent)) = pooled("vcores = 1", "") else {
        return;
    };
    host.put("input", "line\n");
    let mut run = host.nodeward_as(ALICE, "run --retries 2");
    run.stdin(File::open(host.path("input")).unwrap());
    run.sh("cat; exit 3")
        .finish()
        .exits(3)
        .prints("line\nline\nline\n");

    // The second attempt ends while no agent is there.
    let script = format!(
        "echo x >>tries; n=$(wc -l <tries); echo $n; [ $n != 2 ] || {{ echo >second; {}; }}; [ $n = 3 ]",
        until("go")
    );
    let id = host.submit("--retries 5", &script);
    host.written("second");
    let process = host.started(&id);
    agent.kill();
    host.touch("go");
    assert!(process.ends());
    let _agent = host.start_agent();
    let job = host.ended(&id);
    assert_eq!(
        (outcome(&job), &job["attempt"]),
        (("exited", Some(0)), &json!(2))
    );
    host.nodeward(&format!("logs {id}"))
        .finish()
        .prints("1\n2\n3\n");

    // Neither Ctrl-C nor `kill` is a failure to try again after.
    let run = host
        .nodeward_as(ALICE, "run --retries 5")
        .sh("echo up; exec sleep 1000")
        .start();
    run.prints("up").process.signal(Signal::INT);
    run.finish().exits(130);
    let id = host.submit("--retries 5", SLEEP);
    host.started(&id);
    host.stop_job(&id);
    assert_eq!(host.ended(&id)["attempt"], 0);
    host.is_cleared();
}

#[test]
fn run_ends_with_a_job_that_is_refused_its_retry() {
    let Some((host, _agent)) = pooled("vcores = 1", "") else {
        return;
    };
    let mut run = host.nodeward_as(ALICE, "run --retries 5");
    let run = run.sh("echo up; exec sleep 1000").start();
    run.prints("up");
    host.nodeward("kill --signal TERM 1").finish().succeeds();
    run.finish().exits(143);
    // Earlier versions of `run` take any status under 400 for an upgrade.
    let (status, _) = host.post("containers/1/attach?attempt=1", "", "").unwrap();
    assert_eq!(status, 410);
}

#[test]
fn a_job_is_not_retried_on_what_is_left_of_its_input() {
    let Some((host, _agent)) = pooled("vcores = 1", "") else {
        return;
    };
    let run = format!(
        "nodeward run --user {ALICE} --retries 1 -- sh -c 'wc -l; [ -e $0 ] || ! echo >$0'"
    );
    let piped = host.shell(&format!("seq 3 | {run} a")).finish();
    piped.exits(1).prints("3\n").says(&["cannot be read twice"]);
    let from_file = host.shell(&format!("seq 3 >in; {run} b <in")).finish();
    from_file.succeeds().prints("3\n3\n");
    let closed = host.shell(&format!("{{ cat; {run} c; }} < <(:)")).finish();
    closed.succeeds().prints("0\n0\n");
}

#[test]
fn run_needs_no_agent_after_its_last_retry() {
    let Some((host, agent)) = pooled("vcores = 1", "") else {
        return;
    };
    let script = format!(
        "[ -e tried ] || {{ echo >tried; exit 2; }}; echo up; {}; exit 3",
        until("go")
    );
    let mut run = host.nodeward_as(ALICE, "run --retries 1");
    let run = run.sh(&script).start();
    run.prints("up");
    agent.kill();
    host.touch("go");
    run.finish().exits(3);
    let _agent = host.start_agent();
    host.ended("1");
}

#[test]
fn the_newest_job_is_preempted_with_term_and_queued_again() {
    let Some((host, agent)) = pooled("vcores = 2", PREEMPTING) else {
        return;
    };
    let older = host.started(&host.submit("--pool low", SLEEP));
    let script = format!(
        "trap 'echo term; exit 0' TERM; echo start; echo >up; {}",
        until("done")
    );
    let victim = host.submit("--pool low", &script);
    host.written("up");
    let urgent = host.submit("--pool urgent", SLEEP);
    host.started(&urgent);
    agent.kill();
    let _agent = host.start_agent();
    let waiting = host.show(&victim);
    assert_eq!(
        (&waiting["state"], &waiting["preemptions"]),
        (&json!("queued"), &json!(1))
    );
    mentions(
        &waiting["waiting_for"],
        &["preempted", "root.urgent was under its minimum"],
    );
    host.touch("done");
    host.stop_job(&urgent);
    assert_eq!(outcome(&host.ended(&victim)), ("exited", Some(0)));
    host.nodeward(&format!("logs {victim}"))
        .finish()
        .prints("start\nterm\nstart\n");
    assert!(older.is_alive());
}

#[test]
fn an_attached_victim_goes_on_unless_its_input_is_gone() {
    let pools = format!("{PREEMPTING}\npreemption-grace = '100ms'");
    let Some((host, _agent)) = pooled("vcores = 1", &pools) else {
        return;
    };
    let preempted = |input: Stdio, gate: &str| {
        let mut run = host.nodeward_as(ALICE, "run --pool low --grace 1h");
        let script = format!("trap '' TERM; echo start; {}", until(gate));
        let run = run.stdin(input).sh(&script).start();
        run.prints("start");
        host.ended(&host.submit("--pool urgent", &format!("touch {gate}")));
        run.finish()
    };
    preempted(Stdio::null(), "one")
        .prints("start\nstart\n")
        .succeeds();
    preempted(Stdio::piped(), "two")
        .exits(137)
        .says(&["preempted", "cannot be read twice"]);
    host.is_cleared();
}

#[test]
fn a_gpu_is_taken_back_and_a_users_gpus_are_limited() {
    let Some((host, _nvml)) = nvml::gpu_host("0 1", POOLS_FILE) else {
        return;
    };
    host.put("pools.toml", "pools.fair-share-timeout = '0s'");
    let _agent = host.start_agent();
    let [_, newer] = [(); 2].map(|()| {
        let id = host.submit("--pool a --gpus 1", SLEEP);
        host.started(&id);
        id
    });
    let its_gpu = host.show(&newer)["gpu_uuids"].clone();
    let claimant = host.submit("--pool b --gpus 1", SLEEP);
    host.started(&claimant);
    assert_eq!(host.show(&claimant)["gpu_uuids"], its_gpu);

    host.reload_pools("users.'*'.max-gpus = 1");
    host.stop_job(&claimant);
    host.ended(&claimant);
    mentions(
        &host.show(&newer)["waiting_for"],
        &["holds 1 GPU, and may have 1"],
    );
}

#[test]
fn a_gpu_job_keeps_its_turn_while_the_gpus_are_checked() {
    let Some((host, nvml)) = nvml::gpu_host("0", "") else {
        return;
    };
    host.configure(&format!("{}\n[resources]\nvcores = 1", nvml.config()));
    let _agent = host.start_agent();
    host.submit("", "sleep 2.5");
    host.submit("--gpus 1", "echo gpu >>order");
    host.ended(&host.submit("", "echo later >>order"));
    assert_eq!(host.written("order"), "gpu\nlater\n");
}

#[test]
fn a_job_that_waits_for_one_gpu_keeps_only_that_one_from_others() {
    let Some((host, nvml)) = nvml::gpu_host("0 1 2", "") else {
        return;
    };
    let outsider = host.command("sleep 1000").start();
    nvml.behave(&format!("0 1 2 compute=2,{},900", outsider.process.pid));
    let _agent = host.start_agent();
    let stuck = host.submit("--gpu-id 2", "true");
    let first = host.submit("--gpu-id 0", SLEEP);
    host.started(&first);
    let next = host.submit("--gpu-id 0", SLEEP);
    host.ended(&host.submit("--gpus 1", "true"));
    host.stop_job(&first);
    host.started(&next);
    mentions(&host.show(&stuck)["waiting_for"], &["GPU 2 is held by"]);
}

#[test]
fn a_killed_job_is_not_run_again_even_after_a_restart() {
    let Some((host, agent)) = pooled("vcores = 2", "") else {
        return;
    };
    let signalled = host.submit("--retries 2", SLEEP);
    host.started(&signalled);
    let kill = format!("kill --signal KILL {signalled}");
    host.nodeward(&kill).finish().succeeds();
    assert_eq!(outcome(&host.ended(&signalled)), ("signalled", Some(137)));

    // It is already being stopped for its time, which would be worth a retry.
    let time = guest().map_or(1, |_| 5);
    let script = format!("trap 'echo >late' TERM; echo ran >>runs; {}", until("go"));
    let late = host.submit(&format!("--retries 2 --time {time}s --grace 1h"), &script);
    host.written("late");
    host.stop_job(&late);
    agent.kill();
    host.touch("go");
    let _agent = host.start_agent();
    assert_eq!(outcome(&host.ended(&late)).0, "time-limit");
    assert_eq!(host.written("runs"), "ran\n");
}
