//! Every verb and endpoint of an agent, as its node fills.

use std::io::Read;
use std::process::Stdio;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use anyhow::{Result, ensure};
use nodeward::api::client::Request;
use serde_json::Value;

use crate::agent::{Agent, METRICS_PORT, Node, id, processes, together};
use crate::goals::{Figure, Goals};
use crate::measure::{command, median_of, milliseconds, print_head, print_row, pss_mib, time};
use crate::support::network::Network;
use crate::support::read;
use crate::support::yarn::get;

const LOADS: [(usize, usize); 3] = [(10, 0), (1000, 0), (1000, 10_000)];
const SAMPLES: usize = 21;
const ASLEEP: Duration = Duration::from_secs(20);

/// Container 1 has ended and has a log, and 2 is running. Verbs that undo each other go together.
const VERBS: [&[&str]; 21] = [
    &["status"],
    &["status --json"],
    &["ps"],
    &["ps --json"],
    &["ps --all"],
    &["top --json"],
    &["show 2"],
    &["logs 1"],
    &["wait 1"],
    &["kill --signal CONT 2"],
    &["pools"],
    &["pools export --format fair"],
    &["pools explain --user nobody"],
    &["usage"],
    &["labels"],
    &["labels add Fast", "labels remove Fast"],
    &["labels refresh"],
    &["drain", "resume"],
    &["reload"],
    &["discover"],
    &["check"],
];
const ENDPOINTS: [&str; 11] = [
    "status",
    "containers",
    "ps",
    "top",
    "containers/2",
    "containers/1/wait",
    "containers/1/logs/stdout",
    "labels",
    "pools",
    "pools/plan",
    "usage",
];

type Column = Vec<(String, f64)>;

fn started(agent: &Agent) -> Result<Vec<Value>> {
    let mut jobs = agent.jobs()?;
    jobs.retain(|job| job["pid"].is_number());
    Ok(jobs)
}

/// The share of a core that the whole benchmark uses while nothing happens, in percent.
fn cpu_asleep() -> Result<f64> {
    let top = "/sys/fs/cgroup/cpuacct/cpuacct.usage";
    let nanoseconds = || read(top).trim().parse::<f64>();
    let before = nanoseconds()?;
    std::thread::sleep(ASLEEP);
    Ok((nanoseconds()? - before) / ASLEEP.as_nanos() as f64 * 100.0)
}

/// Submits a job that has to wait, and cancels it.
fn submit_and_cancel(node: &Node) -> Result<[f64; 2]> {
    let mut ids = Vec::new();
    let submit = median_of(SAMPLES, || {
        let mut run = node.nodeward("run --detach --user nobody --vcores 1000 -- true");
        milliseconds(|| {
            let output = run.stdout(Stdio::piped()).output()?;
            ids.push(String::from_utf8(output.stdout)?);
            Ok(())
        })
    })?;
    let mut kills = ids.iter().map(|id| node.nodeward(&format!("kill {id}")));
    let cancel = median_of(SAMPLES, || time(&mut [kills.next().unwrap()]))?;
    Ok([submit, cancel])
}

fn time_all(node: &Node, agent: &Agent) -> Result<Column> {
    let spawn = median_of(SAMPLES, || time(&mut [command("/bin/true", "")]))?;
    let mut column = vec![("A bare spawn of /bin/true".into(), spawn)];
    for verbs in VERBS {
        let mut commands = Vec::from_iter(verbs.iter().map(|verb| node.nodeward(verb)));
        for command in &mut commands {
            command.stderr(Stdio::null());
        }
        let median = median_of(SAMPLES, || time(&mut commands))?;
        column.push((format!("`{}`", verbs.join("`, then `")), median));
    }
    let names = ["`run --detach`", "`kill` of a queued job"].map(String::from);
    column.extend(names.into_iter().zip(submit_and_cancel(node)?));
    for path in ENDPOINTS {
        let ask = || {
            let mut answer = agent.api.send(&Request::get(path))?.accepted()?;
            Ok(answer.body.read_to_end(&mut Vec::new()).map(drop)?)
        };
        let median = median_of(SAMPLES, || milliseconds(ask))?;
        column.push((format!("`GET /v1/{path}`"), median));
    }
    let scrape = || {
        ensure!(get(METRICS_PORT, "/metrics", "").0.contains(" 200 "));
        Ok(())
    };
    let median = median_of(SAMPLES, || milliseconds(scrape))?;
    column.push(("`GET /metrics`".into(), median));
    // Readings of the cgroups are shared by calls that come close together.
    let median = median_of(5, || {
        std::thread::sleep(Duration::from_secs(1));
        milliseconds(scrape)
    })?;
    column.push(("`GET /metrics`, a second apart".into(), median));
    Ok(column)
}

pub fn measure(goals: &mut Goals) -> Result<()> {
    let _network = Network::enter();
    let metrics = format!("[metrics]\naddress = '127.0.0.1:{METRICS_PORT}'\nlocal-jobs = true");
    let node = Node::with(1000, &metrics)?;
    let mut agent = Agent::start(&node)?;
    agent.submit(&["/usr/bin/seq", "100000"])?;
    agent.get("containers/1/wait")?;
    std::thread::sleep(Duration::from_secs(1));
    let idle = pss_mib(processes()?);
    println!("Idle, the agent and its executor hold {idle:.1} MiB PSS.\n");

    let (submitted, mut columns) = (AtomicUsize::new(0), Vec::new());
    for (running, queued) in LOADS {
        let one_more = |count| (count < running + queued).then_some(count + 1);
        together(|| {
            while (submitted.try_update(Ordering::Relaxed, Ordering::Relaxed, one_more)).is_ok() {
                agent.submit(&["/bin/sleep", "3600"])?;
            }
            Ok(())
        })?;
        while started(&agent)?.len() < running {}
        let (memory, cpu) = (pss_mib(processes()?), cpu_asleep()?);
        let mut column = time_all(&node, &agent)?;
        if running == 1000 {
            goals.note(Figure::EachContainer, (memory - idle) / 1000.0);
            goals.note(Figure::SleepingCpu, cpu);
            for (figure, row) in [(Figure::Spawn, 0), (Figure::Status, 1), (Figure::Ps, 3)] {
                goals.note(figure, column[row].1);
            }
        }

        // From kill -9 until a new agent has heard from the last container's monitor, and shows it.
        let last = format!("containers/{}", id(&started(&agent)?[running - 1]));
        let restart = median_of(5, || {
            milliseconds(|| {
                agent.restart(&node)?;
                ensure!(agent.get(&last)?["pid"].is_number());
                Ok(())
            })
        })?;
        ensure!(started(&agent)?.len() == running);
        column.extend([
            ("A restart".into(), restart),
            ("PSS with the monitors, MiB".into(), memory),
            ("CPU while all sleep, % of a core".into(), cpu),
        ]);
        columns.push(column);
    }
    print_head(&["ms", "10 running", "1,000 running", "And 10,000 queued"]);
    for (row, (name, _)) in columns[0].iter().enumerate() {
        print_row(name, columns.iter().map(|column| column[row].1));
    }
    // What follows is to have the machine to itself.
    let mut drain = node.nodeward("drain --deadline 0s --wait");
    drain.stderr(Stdio::null());
    time(&mut [drain]).map(drop)
}
