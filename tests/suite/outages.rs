//! While the executor's service is down or the journal cannot be written, no answer is untrue.

use std::os::unix::fs::symlink;
use std::time::{Duration, Instant};

use serde_json::json;

use crate::support::pools::SLEEP;
use crate::support::*;

/// Starts one half as its unit would, with an account for the agent that only it can see.
fn start_half(host: &Sandbox, command: &str) -> Running {
    let mut unshare = host.command("unshare --mount sh -ec");
    let script = format!("mount --bind ../passwd /etc/passwd; exec {command}");
    unshare.arg(script).start()
}

fn await_open(host: &Sandbox, open: bool) {
    wait_until("the node to open or close", || {
        host.status()["closed"].is_null() == open
    });
}

#[test]
fn while_the_executor_is_down_jobs_wait_and_every_verb_answers() {
    let Some(host) = Sandbox::new("") else { return };
    let account = "nodeward:x:65521:65521::/:/bin/false";
    host.put("passwd", &format!("{account}\n{}", read("/etc/passwd")));
    // The agent's account makes the socket.
    let config = format!(
        "{ALLOW_BOB}[resources]\nvcores = 8\n[node]\nstate-dir = 'state'\nsocket = 'work/socket'\nadmins = ['{BOB}']"
    );
    host.put("nodeward.toml", &config);
    symlink("work/socket", host.socket()).unwrap();
    let executor = start_half(&host, "nodeward executor");
    wait_until("the executor", || {
        host.path("state/executor/executor.sock").exists()
    });
    let as_agent = "setpriv --reuid 65521 --regid 65521 --clear-groups nodeward agent";
    let _agent = start_half(&host, as_agent);
    host.status();
    let running = host.queue(json!({}), SLEEP);
    host.started(&running);

    // This one is admitted, but the executor cannot be reached before it is seen to be down.
    std::fs::remove_file(host.path("state/executor/executor.sock")).unwrap();
    let [stranded, stopped] =
        ["stranded", "stopped"].map(|name| host.queue(json!({}), &format!("touch {name}")));
    host.stop_job(&stopped);
    executor.process.kill();
    await_open(&host, false);
    assert_eq!(outcome(&host.ended(&stopped)), ("killed", None));
    let [waiting, cancelled] =
        ["waiting", "cancelled"].map(|name| host.queue(json!({}), &format!("touch {name}")));
    for id in [&stranded, &waiting] {
        wait_until("it to be queued", || host.show(id)["state"] == "queued");
        mentions(&host.show(id)["waiting_for"], &["nodeward-executor"]);
    }
    assert_eq!(host.status()["running"], 1);
    let killed = host
        .nodeward(&format!("kill {running} {cancelled}"))
        .finish();
    assert_eq!(killed.succeeds().stderr, "");
    assert_eq!(outcome(&host.show(&running)), ("killed", Some(143)));
    assert_eq!(outcome(&host.show(&cancelled)), ("killed", None));

    // The first waits a moment, in case it is a restart.
    let down = ["the executor is not running"];
    host.nodeward("reload").finish().refuses(&down);
    let began = Instant::now();
    host.nodeward_as(BOB, "run true").finish().refuses(&down);
    host.nodeward_as(BOB, "drain").finish().refuses(&down);
    for verb in [
        "ps", "status", "pools", "labels", "usage", "show 1", "logs 1",
    ] {
        host.nodeward_as(ALICE, verb).finish().succeeds();
    }
    assert!(guest().is_some() || began.elapsed() < Duration::from_secs(25));

    let _executor = start_half(&host, "nodeward executor");
    await_open(&host, true);
    for id in [&stranded, &waiting] {
        assert_eq!(outcome(&host.ended(id)), ("exited", Some(0)));
    }
    for name in ["work/stopped", "work/cancelled"] {
        assert!(!host.path(name).exists(), "{name}");
    }
}

/// As the agent's own user, so that it takes no capability.
fn limit_file_size(host: &Sandbox, agent: &Agent, limit: &str) {
    let status = agent.process().details().status().unwrap();
    let (uid, gid, pid) = (status.ruid, status.rgid, agent.process().pid);
    let words = format!(
        "setpriv --reuid {uid} --regid {gid} --clear-groups prlimit --pid {pid} --fsize={limit}:"
    );
    host.command(&words).finish().succeeds();
}

#[test]
fn nothing_is_acknowledged_while_the_journal_cannot_be_written() {
    let Some(host) = Sandbox::new("[resources]\nvcores = 2") else {
        return;
    };
    let agent = host.start_agent();
    let running = [(); 2].map(|()| host.queue(json!({}), SLEEP));
    let processes = running.each_ref().map(|id| host.started(id));
    let queued = host.queue(json!({}), "touch ran");
    host.nodeward("drain --reason first").finish().succeeds();
    let state = || {
        let status = host.status();
        ["drain", "labels", "queued"].map(|key| status[key].clone())
    };
    let before = state();

    limit_file_size(&host, &agent, "1");
    for verb in [
        &format!("kill {queued}"),
        &format!("kill --signal TERM {queued}"),
        &format!("run --detach --user {ALICE} true"),
        "resume",
        "drain --reason second",
        "labels add Fast",
    ] {
        host.nodeward(verb).finish().refuses(&["File too large"]);
        assert_eq!(state(), before, "{verb}");
    }
    // A running job is stopped all the same, but the caller is promised nothing.
    for (id, flags) in running.iter().zip(["", "--signal TERM"]) {
        for _ in 0..2 {
            let kill = host.nodeward(&format!("kill {flags} {id}")).finish();
            kill.refuses(&["was told to stop", "File too large"]);
        }
    }
    assert!(processes.iter().all(Process::ends));
    agent.kill();

    let agent = host.start_agent();
    assert_eq!(state(), before);
    limit_file_size(&host, &agent, "1");
    host.nodeward(&format!("kill {queued}")).finish().exits(125);
    limit_file_size(&host, &agent, "unlimited");
    host.nodeward(&format!("kill {queued}")).finish().succeeds();
    host.nodeward("resume").finish().succeeds();
    agent.kill();

    let _agent = host.start_agent();
    assert!(host.status()["drain"].is_null());
    assert_eq!(outcome(&host.ended(&queued)), ("killed", None));
    assert!(!host.path("work/ran").exists());
}

#[test]
fn a_cancellation_holds_though_the_jobs_end_was_never_written() {
    let Some(host) = Sandbox::new("") else { return };
    let agent = host.start_agent();
    host.nodeward("drain").finish().succeeds();
    let id = host.queue(json!({}), "touch ran");
    host.status();
    // Room for the job's line with the cancellation in it, but not for the one with its ending too.
    let journal = read(host.path("state/agent/journal"));
    let line = journal
        .lines()
        .rfind(|line| line.contains(" job/"))
        .unwrap();
    let room = journal.trim_end().len() + line.len() + 30;
    limit_file_size(&host, &agent, &room.to_string());
    host.post(&format!("containers/{id}/kill"), "", "").unwrap();
    assert_eq!(outcome(&host.show(&id)), ("killed", None));
    agent.kill();

    let _agent = host.start_agent();
    host.nodeward("resume").finish().succeeds();
    assert_eq!(outcome(&host.ended(&id)), ("killed", None));
    assert!(!host.path("work/ran").exists());
}
