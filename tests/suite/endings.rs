//! How a job ends: what its command leaves running, the grace, and what its owner is told.

use std::time::{Duration, Instant};

use rustix::process::Signal;
use serde_json::json;

use crate::support::*;

const ROOMY: &str = "[resources]\nvcores = 8\n";

/// Takes a second to save when it gets TERM, and says how many it got.
const SAVER: &str = r#"$| = 1; $SIG{TERM} = sub { $terms++ }; open UP, ">$ARGV[0].up"; print UP "\n"; close UP;
    sleep 1 until $terms; select undef, undef, undef, 0.1 for 1..10; open F, ">$ARGV[0]"; print F "$terms\n""#;

/// Runs a bash script through `verb`, and waits for its end.
fn bash(host: &Sandbox, verb: &str, script: &str) -> Finished {
    let mut command = host.nodeward(&format!("{verb} --user {ALICE} -- bash -c"));
    let ran = command.arg(script).finish().succeeds();
    match verb {
        "run --detach" => host.nodeward(&format!("wait {}", ran.stdout)).finish(),
        _ => ran,
    }
}

#[test]
fn the_process_behind_a_substitution_finishes() {
    let Some(host) = Sandbox::new(ROOMY) else {
        return;
    };
    let _agent = host.start_agent();
    let rounds = scaled(if full() { 30 } else { 3 });
    for verb in ["exec", "run", "run --detach"].repeat(rounds) {
        let script =
            "exec > >(sleep 0.05; tee log) 2>&1; seq 300000 > >(gzip -9 >out.gz); echo LAST";
        assert_eq!(bash(&host, verb, script).succeeds().stderr, "");
        let check = "seq 300000 | cmp - <(zcat out.gz) && cat log && rm log out.gz";
        host.shell(check).finish().succeeds().prints("LAST\n");
    }
}

#[test]
fn a_leftover_may_work_on_and_an_idle_one_is_stopped_and_named() {
    let Some(host) = Sandbox::new(ROOMY) else {
        return;
    };
    let _agent = host.start_agent();
    let worker = "perl -e 'do { 1 for 1..200000; select undef, undef, undef, 0.01 } until time > $^T + 7; print 1' >done &";
    let working = host.queue(json!({}), worker);
    let limited = host.queue(json!({"time": "2s"}), "sleep 1000 &");
    let deaf = host.queue(json!({"grace": "100ms"}), "trap '' TERM; sleep 1000 &");
    let mut forgetful = host.nodeward("exec");
    let forgetful = forgetful.sh("sleep 1000 & exit 3").finish().exits(3);
    forgetful.says(&[r#"1 process ("sleep") that the command left running, idle for 5s"#]);

    assert_eq!(outcome(&host.ended(&limited)), ("time-limit", Some(143)));
    let deaf = host.ended(&deaf);
    assert_eq!(outcome(&deaf), ("exited", Some(0)));
    mentions(&deaf["message"], &["left running", "the grace ran out"]);
    let working = host.ended(&working);
    assert_eq!(outcome(&working), ("exited", Some(0)));
    assert_eq!(working["message"], json!(null));
    assert_eq!(read(host.path("work/done")), "1");
}

#[test]
fn a_leftover_that_waits_for_a_slow_reader_is_not_idle() {
    let Some(host) = Sandbox::new(ROOMY) else {
        return;
    };
    let _agent = host.start_agent();
    let slow = ["exec", "run"].map(|verb| {
        let job = format!("nodeward {verb} --user {ALICE} -- sh -c 'head -c 3000000 /dev/zero &'");
        host.shell(&format!("{job} | {{ sleep 11; wc -c; }}"))
            .start()
    });
    for reader in slow {
        assert_eq!(reader.finish().prints("3000000\n").stderr, "");
    }
}

#[test]
fn however_a_job_is_stopped_each_process_gets_one_term_and_the_grace() {
    let Some(host) = Sandbox::new(ROOMY) else {
        return;
    };
    let _agent = host.start_agent();
    host.put("work/saver", SAVER);
    let start = |verb: &str, name: &str| {
        let script = format!("perl saver {name}.1 & setsid perl saver {name}.2 & wait");
        let mut launch = host.nodeward(&format!("{verb} --user {ALICE} --grace 1000s"));
        let running = launch.sh(&script).start();
        for number in [1, 2] {
            host.written(&format!("{name}.{number}.up"));
        }
        running
    };
    let saves = |running: Running, name: &str, status| {
        running.finish().exits(status);
        for number in [1, 2] {
            assert_eq!(read(host.path(&format!("work/{name}.{number}"))), "1\n");
        }
    };
    for (id, kill) in [(1, "kill"), (2, "kill --signal TERM")] {
        let running = start("run", &format!("job{id}"));
        host.nodeward(&format!("{kill} {id}")).finish().succeeds();
        saves(running, &format!("job{id}"), 143);
    }
    for verb in ["run", "exec"] {
        let running = start(verb, verb);
        running.process.signal(Signal::TERM);
        saves(running, verb, 143);
    }
}

#[test]
fn after_term_the_grace_applies_even_if_the_command_exits_0() {
    let Some(host) = Sandbox::new(ROOMY) else {
        return;
    };
    let script = "trap 'exit 0' TERM; (trap '' TERM; echo >up; exec sleep 1000) & wait";
    let running = host.nodeward("exec --grace 200ms").sh(script).start();
    host.written("up");
    running.process.signal(Signal::TERM);
    let ended = running.finish().succeeds().says(&["the grace ran out"]);
    assert!(!ended.stderr.contains("idle"), "{}", ended.stderr);
}

#[test]
fn a_killed_job_that_exits_0_has_failed_for_wait_and_after_alike() {
    let Some(host) = Sandbox::new(ROOMY) else {
        return;
    };
    let _agent = host.start_agent();
    let id = host.submit("", "trap 'exit 0' TERM; echo >up; sleep 1000 & wait");
    let next = host.submit(&format!("--after {id}"), "true");
    host.written("up");
    host.stop_job(&id);
    host.nodeward(&format!("wait {id}")).finish().exits(143);
    assert_eq!(host.ended(&next)["reason"], "dependency-failed");
}

#[test]
fn logs_says_why_a_job_was_cut_short() {
    let Some(host) = Sandbox::new(ROOMY) else {
        return;
    };
    let _agent = host.start_agent();
    let logs = |id: String| host.nodeward(&format!("logs -f {id}")).finish().succeeds();
    let missing = host.queue_spec(&json!({"command": ["no-such-program"], "user": ALICE}));
    logs(missing).prints("").says(&["command not found"]);
    let greedy = host.submit("--memory 16m", "exec tail /dev/zero");
    logs(greedy).says(&["out of memory"]);
    logs(host.submit("", "kill -SEGV $$")).says(&["SIGSEGV"]);
    assert_eq!(logs(host.submit("", "exit 3")).stderr, "");
}

#[test]
fn a_log_that_was_cut_starts_with_a_whole_line() {
    let Some(host) = Sandbox::new("[jobs]\nlog-limit = '1M'") else {
        return;
    };
    let _agent = host.start_agent();
    host.ended(&host.queue(json!({}), "seq -f 'line %07.0f' 200000"));
    let log = host.nodeward("logs 1").finish().says(&["dropped"]).stdout;
    let first: u32 = log.lines().next().unwrap()["line ".len()..]
        .parse()
        .unwrap();
    let wanted = String::from_iter((first..=200_000).map(|it| format!("line {it:07}\n")));
    assert!(first > 1 && log == wanted);
}

#[test]
fn wait_names_the_jobs_that_failed_and_misses_none_that_expire() {
    let Some(host) = Sandbox::new(&format!("{ROOMY}[jobs]\nkeep-finished = 2")) else {
        return;
    };
    let _agent = host.start_agent();
    host.queue(json!({}), &until("last"));
    host.queue(json!({}), "true");
    for status in [4, 0, 5, 0, 0] {
        host.queue(json!({}), &format!("{}; exit {status}", until("go")));
    }
    let sentinel = host.queue(json!({}), &format!("{}; exit 9", until("first")));
    let waiting = host.nodeward("wait 1 3 4 5 6 7 3 8").start();
    host.touch("first");
    waiting.prints(&format!("{sentinel}: exited with 9"));
    host.touch("go");
    wait_until("records to expire", || {
        host.get("containers?all=true").as_array().unwrap().len() == 3
    });
    host.touch("last");
    let waited = waiting.finish().exits(4);
    let waited = waited.says(&["3: exited with 4", "5: exited with 5"]);
    assert_eq!(waited.stderr.lines().count(), 3);
    let mistyped = host.nodeward("wait 1 99").finish();
    mistyped.refuses(&["no container 99"]);
}

#[test]
fn what_nodeward_set_for_one_job_does_not_reach_the_next() {
    let Some(host) = Sandbox::new(ROOMY) else {
        return;
    };
    std::fs::create_dir(host.path("scratch")).unwrap();
    let scratch = host.path("scratch");
    host.configure(&format!("{ROOMY}[scratch]\ndirs = [{scratch:?}]"));
    let _agent = host.start_agent();
    let report = "echo $OMP_NUM_THREADS ${TMPDIR-none} ${NODEWARD_SCRATCH-none}; mktemp -u >&2";
    let chain = |set: &str, flags: &str| {
        let next =
            format!("nodeward run -d {flags} --after $NODEWARD_CONTAINER_ID -- sh -c '{report}'");
        let mut first = host.nodeward_as(ALICE, "run --scratch 10M --vcores 0.5 --strict");
        let id = first
            .sh(&format!("{set} {next}"))
            .finish()
            .succeeds()
            .stdout;
        let log = host.nodeward(&format!("logs -f {id}")).finish().stdout;
        let own = format!("{}", scratch.display());
        let plain = |word: &str| match word.starts_with(&own) {
            true if word.ends_with(id.trim()) => "own".to_owned(),
            _ => word.to_owned(),
        };
        Vec::from_iter(log.split_whitespace().map(plain)).join(" ")
    };
    assert_eq!(chain("", "--vcores 2 --scratch 10M"), "2 own own");
    assert_eq!(chain("TMPDIR=$TMPDIR/below", "--vcores 2.5"), "3 none none");
    let users = "OMP_NUM_THREADS=5 TMPDIR=/var/tmp";
    assert_eq!(chain(users, "--scratch 10M"), "5 /var/tmp own");
}

#[test]
fn a_long_grace_counts_for_30_s_against_max_time_an_administrator_and_a_drain() {
    let Some(host) = Sandbox::new(ROOMY) else {
        return;
    };
    let pools =
        "[pools.brief]\nmax-time = '2s'\n[pools.lenient]\npreemption-grace = '1h'\n[pools.plain]";
    host.put("pools.toml", pools);
    let file = host.path("pools.toml");
    host.configure(&format!("{ROOMY}[pools]\nfile = {file:?}"));
    let agent = host.start_agent();
    let deaf = |pool: &str, name: &str| {
        let script = format!("trap '' TERM; echo >{name}; exec sleep 1000");
        let id = host.submit(&format!("--grace 30d --pool {pool}"), &script);
        host.written(name);
        id
    };
    let [killed, drained, lenient] =
        [("plain", "a"), ("plain", "b"), ("lenient", "c")].map(|(pool, name)| deaf(pool, name));
    let began = Instant::now();
    let timed = deaf("brief", "d");
    // Its owner's own `kill` leaves a job all of its grace, but does not shield it from a drain.
    let _own = host.nodeward_as(ALICE, &format!("kill {drained}")).start();
    host.stop_job(&killed);
    host.stop_job(&lenient);
    let script = "(trap '' TERM; echo >e; exec sleep 1000) & wait";
    let signalled = host.submit("--grace 30d --pool plain", script);
    host.written("e");
    let mut signal = host.nodeward(&format!("kill --signal TERM {signalled}"));
    signal.finish().succeeds();
    wait_until("it to be stopping", || {
        host.show(&signalled)["remaining_pids"]
            .as_array()
            .is_some_and(|pids| !pids.is_empty())
    });
    agent.kill();
    let _agent = host.start_agent();
    // Late enough that the others' ends cannot be the drain's doing.
    host.post("drain", "", r#"{"deadline": "12s"}"#).unwrap();

    assert_eq!(outcome(&host.ended(&killed)), ("killed", Some(137)));
    assert!(began.elapsed() >= Duration::from_secs(30));
    assert_eq!(outcome(&host.ended(&timed)), ("time-limit", Some(137)));
    let at = |id: &str| host.ended(id)["finished_at_ms"].as_u64().unwrap();
    assert_eq!(outcome(&host.ended(&drained)), ("killed", Some(137)));
    assert!(at(&drained) > at(&killed).max(at(&timed)).max(at(&signalled)) + 5000);
    assert_eq!(host.show(&lenient)["state"], "running");
}
