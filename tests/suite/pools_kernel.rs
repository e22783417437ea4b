//! What the kernel holds pools and services to.

use serde_json::json;

use crate::support::pools::*;
use crate::support::*;

#[test]
fn weights_divide_the_cpu_whatever_the_number_of_jobs() {
    let Some(host) = Sandbox::alone(&config("vcores = 16")) else {
        return;
    };
    let pools = |a, b| format!("pools.a.weight = {a}\npools.a.x = {{}}\npools.b.weight = {b}");
    host.put("pools.toml", &pools(4, 1));
    let _agent = host.start_agent();
    let start = |pool| host.started(&host.queue_with(json!({"pool": pool}), &cpu::busy()));
    let counters = ["a.x", "b", "b", "b", "b"].map(|pool| cpu::counter(start(pool).pid));
    let split = || {
        let cores = cpu::cores(&counters);
        (cores[0], cores[1..].iter().sum::<f64>())
    };
    cpu::settles_at(&[4.0], 0.1, || Vec::from([split()].map(|(a, b)| a / b)));
    // The jobs that are already running follow a change.
    host.reload_pools(&pools(200, 800));
    cpu::settles_at(&[4.0], 0.1, || Vec::from([split()].map(|(a, b)| b / a)));
}

#[test]
fn services_divide_what_the_cap_leaves() {
    let resources =
        "vcores = 8\ncount-logical-processors-as-cores = true\npercentage-physical-cpu-limit = 80";
    let Some(host) = Sandbox::alone(&config(resources)) else {
        return;
    };
    host.put("pools.toml", "services.impala = 75");
    let _agent = host.start_agent();
    let script = format!("echo $$ >pid; {}", cpu::busy());
    let _exec = host.nodeward("exec --service impala").sh(&script).start();
    let pid = host.written("pid").trim().parse().unwrap();
    let jobs = [(); 2].map(|()| host.started(&host.queue(json!({}), &cpu::busy())).pid);
    let counters = [pid, jobs[0], jobs[1]].map(cpu::counter);
    cpu::settles_at(&[0.6, 0.2], 0.1, || {
        let cores = cpu::cores(&counters);
        Vec::from([cores[0], cores[1] + cores[2]].map(|cores| cores / cpu::count() as f64))
    });
    mentions(
        &host.show(&host.submit("", "true"))["waiting_for"],
        &["0 free"],
    );
    let mut run = host.nodeward_as(ALICE, "run --vcores 3 true");
    run.finish().refuses(&["this node has 2", "[services]"]);
    mentions(
        host.nodeward("pools").finish().stdout,
        &["impala has 75%: 6 vcores"],
    );
}

#[test]
fn memory_is_capped_for_a_pool_and_for_a_service_and_the_kill_says_so() {
    let Some(host) = Sandbox::new(&config("memory = '400M'")) else {
        return;
    };
    host.put(
        "pools.toml",
        "services.small = 10\npools.a.max-memory = '32M'\npools.a.b = {}",
    );
    let hog = "tail /dev/zero";
    let exec = |flags: &str| {
        host.nodeward(&format!("exec --service {flags} {hog}"))
            .finish()
    };
    exec("small")
        .exits(137)
        .says(&["pool or service", "40 MiB"]);
    exec("small --memory 16M")
        .exits(137)
        .says(&["its own memory limit"]);
    exec("small --memory 41M").refuses(&["40 MiB of memory in all"]);
    exec("other").refuses(&["no share", "[services]"]);

    let _agent = host.start_agent();
    let ended = host.ended(&host.queue_with(json!({"pool": "a.b"}), hog));
    assert_eq!(ended["oom"]["limit"], "pool");
    assert_eq!(ended["oom"]["limit_bytes"], 32 << 20);
    // With no rules, all of the node is the queue's again.
    host.reload_pools("# No rules.");
    let ended = host.ended(&host.queue_with(json!({"pool": "a.b"}), hog));
    assert_eq!(ended["oom"]["limit"], "node");
}

#[test]
fn a_service_has_its_io_weight_in_guest() {
    if !needs(Need::Guest) {
        return;
    }
    let Some(host) = Sandbox::new(&config("")) else {
        return;
    };
    host.command("modprobe bfq").finish().succeeds();
    host.put("pools.toml", "services.impala = 75");
    for (name, flags) in [("plain", ""), ("capped", "--io-read 10M")] {
        let mut exec = host.nodeward(&format!("exec --service impala {flags}"));
        let _exec = exec.sh(&format!("echo $$ >{name}; {SLEEP}")).start();
        let own = cgroup::of(host.written(name).trim(), "blkio");
        let is_service = |dir: &&std::path::Path| dir.to_string_lossy().ends_with("impala");
        let file = if cgroup::is_v2() {
            "io.bfq.weight"
        } else {
            "blkio.bfq.weight"
        };
        mentions(
            read(own.ancestors().find(is_service).unwrap().join(file)),
            &["750"],
        );
    }
}
