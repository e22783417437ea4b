//! The node's CPU cap, vcores as weights, and strict shares.

use serde_json::json;

use crate::support::*;

fn config(percentage: u32) -> String {
    format!(
        "[resources]\nvcores = 16\ncount-logical-processors-as-cores = true\npercentage-physical-cpu-limit = {percentage}"
    )
}

fn cap(percentage: u32) -> f64 {
    cpu::count() as f64 * f64::from(percentage) / 100.0
}

#[test]
fn four_busy_containers_together_use_the_cap() {
    let Some(host) = Sandbox::alone(&config(25)) else {
        return;
    };
    let _agent = host.start_agent();
    // One is an `exec`, which shares the agent's cap.
    let script = format!("echo $$ >pid; {}", cpu::busy());
    let _exec = host.nodeward("exec").sh(&script).start();
    let mut pids = vec![host.written("pid").trim().parse().unwrap()];
    pids.extend((0..3).map(|_| host.started(&host.queue(json!({}), &cpu::busy())).pid));
    let counters: Vec<_> = pids.into_iter().map(cpu::counter).collect();
    for percentage in [25, 50, 75] {
        let status = match percentage {
            25 => host.status(),
            _ => host.reload(&config(percentage)),
        };
        assert_eq!(status["cpu_limit_cores"], cap(percentage));
        cpu::settles_at(&[cap(percentage)], 0.02, || {
            vec![cpu::cores(&counters).iter().sum()]
        });
    }
    assert!(host.status()["usage"]["throttled_seconds"].as_f64() > Some(0.0));
}

#[test]
fn vcores_divide_the_cpu_under_contention() {
    let Some(host) = Sandbox::alone(&config(100)) else {
        return;
    };
    let _agent = host.start_agent();
    let pids = [1, 2, 4].map(|vcores| {
        host.started(&host.queue(json!({"vcores": vcores}), &cpu::busy()))
            .pid
    });
    let default_weight = if cgroup::is_v2() { "100" } else { "1024" };
    assert_eq!(
        cgroup::setting(pids[0], "cpu.shares", "cpu.weight"),
        default_weight
    );
    cpu::settles_at(&[2.0, 4.0], 0.1, || {
        let cores = cpu::cores(&pids.map(cpu::counter));
        vec![cores[1] / cores[0], cores[2] / cores[0]]
    });
}

#[test]
fn a_job_bursts_to_the_cap_unless_it_is_strict() {
    let Some(host) = Sandbox::alone(&config(50)) else {
        return;
    };
    let _agent = host.start_agent();
    for (strict, cores) in [(false, cap(50)), (true, cap(50) / 4.0)] {
        let id = host.queue(json!({"vcores": 4, "strict": strict}), &cpu::busy());
        let counter = [cpu::counter(host.started(&id).pid)];
        cpu::settles_at(&[cores], 0.05, || cpu::cores(&counter));
        host.stop_job(&id);
        assert!(host.ended(&id)["throttled_seconds"].as_f64() > Some(0.0) || !strict);
    }
}

#[test]
fn strict_quotas_follow_the_cap_down_and_up() {
    let Some(host) = Sandbox::new(&config(80)) else {
        return;
    };
    let _agent = host.start_agent();
    let start = |vcores: f64| {
        host.started(&host.queue(
            json!({"vcores": vcores, "strict": true}),
            "read x; exec sleep 1000",
        ))
        .pid
    };
    let (large, tiny) = (start(12.0), start(0.001));
    let quota = |pid| cgroup::setting(pid, "cpu.cfs_quota_us", "cpu.max");
    for percentage in [80, 20, 100] {
        host.reload(&config(percentage));
        assert_eq!(quota(large), format!("{:.0}", cap(percentage) * 75_000.0));
        assert_eq!(quota(tiny), "1000");
    }
}

#[test]
fn exec_alone_sets_the_cap_and_hints_at_a_thread_count() {
    let Some(host) = Sandbox::new(&config(50)) else {
        return;
    };
    let script = "echo $$ $OMP_NUM_THREADS >pid; exec sleep 1000";
    let _exec = host.nodeward("exec --vcores 1000000").sh(script).start();
    let written = host.written("pid");
    let (pid, threads) = written.trim().split_once(' ').unwrap();
    assert_eq!(threads, "1000000");
    let own = cgroup::of(pid, "cpu");
    let capped = own.ancestors().find(|dir| dir.ends_with("capped")).unwrap();
    let file = if cgroup::is_v2() {
        "cpu.max"
    } else {
        "cpu.cfs_quota_us"
    };
    mentions(read(capped.join(file)), &[&format!("{:.0}", cap(50) * 1e5)]);

    let mut own_count = host.nodeward("exec printenv OMP_NUM_THREADS");
    own_count
        .env("OMP_NUM_THREADS", "77")
        .finish()
        .prints("77\n");
    let check = host.nodeward("check").finish().succeeds();
    mentions(
        check.stdout,
        &[&format!("x 50% = {} core", cap(50)), "nodeward.toml:4"],
    );
}
