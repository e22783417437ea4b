//! nodeward beside Hadoop's NodeManager, under one ResourceManager.

mod contender;
mod shuffle;
pub mod strain;

use std::fs::OpenOptions;
use std::path::Path;
use std::process::Command;
use std::time::Instant;

use anyhow::{Result, ensure};

use crate::goals::{Figure, Goals};
use crate::measure::{median_of, milliseconds, print_head, print_row};
use crate::support::Launch;
use crate::support::hadoop::{Cluster, Master, until};
use crate::support::yarn::{QUICK, SHUFFLE, Worker, get};
use contender::{Contender, Kind};

const SITE: [(&str, &str); 6] = [
    SHUFFLE,
    QUICK,
    ("yarn.scheduler.minimum-allocation-mb", "16"),
    ("yarn.nodemanager.resource.memory-mb", "16384"),
    ("yarn.nodemanager.resource.cpu-vcores", "1024"),
    ("yarn.nodemanager.log-container-debug-info.enabled", "false"),
];
const BURST: usize = 300;
const IDLE: &str = "PSS when idle, MiB";
const HTTP_PORT: u16 = 8042;

type Figures = Vec<(String, f64)>;
type Part = fn(&mut Contender) -> Figures;

/// Seconds, as tests/hadoop/Bench.java measures them.
fn timed(
    cluster: &Cluster,
    master: &mut Master,
    count: usize,
    threads: usize,
    options: &[&str],
) -> f64 {
    let fifo = cluster.path("shared/times");
    if !fifo.exists() {
        Command::new("mkfifo")
            .arg("-m666")
            .arg(&fifo)
            .finish()
            .succeeds();
    }
    // So that the reader sees no end between two containers.
    let _open = OpenOptions::new()
        .read(true)
        .write(true)
        .open(&fifo)
        .unwrap();
    let (count, threads) = (count.to_string(), threads.to_string());
    let answer = master.ask(
        &[
            &["bench", fifo.to_str().unwrap(), &count, &threads],
            options,
        ]
        .concat(),
    );
    answer.parse().unwrap_or_else(|_| panic!("{answer}"))
}

fn launch(node: &mut Contender) -> Figures {
    let start = median_of(3, || Ok(node.restart())).unwrap();
    let (cluster, idle) = (&node.worker.cluster, node.pss_mib());
    let mut master = cluster.application();
    let mut burst = || {
        let before = (node.own_cpu_seconds(), node.all_cpu_seconds());
        let seconds = timed(cluster, &mut master, BURST, 8, &[]);
        let each = |used: f64| used * 1e3 / BURST as f64;
        let (own, all) = (
            node.own_cpu_seconds() - before.0,
            node.all_cpu_seconds() - before.1,
        );
        (BURST as f64 / seconds, each(own), each(all))
    };
    // The first three warm the JVMs up.
    let [.., (rate, own, all)] = [(); 4].map(|()| burst());
    let delay = timed(cluster, &mut master, 100, 0, &[]);
    let used = node.pss_mib();
    let call: f64 = master.ask(&["idle-call"]).parse().unwrap();
    assert_eq!(master.ask(&["finish"]), "ok");
    let figures = [
        ("start to registered, ms", start * 1e3),
        ("startContainer to the command, ms", delay * 1e3),
        ("a call that starts nothing, ms", call * 1e3),
        ("containers started a second", rate),
        ("own CPU for each container, ms", own),
        ("the same with the container's, ms", all),
        (IDLE, idle),
        ("PSS after 1,300 containers, MiB", used),
    ];
    figures.map(|(what, figure)| (what.into(), figure)).into()
}

/// The HTTP port, on a node with few containers and with many.
fn pages(node: &mut Contender) -> Figures {
    let mut master = node.worker.cluster.application();
    let mut figures = Figures::new();
    for (running, more) in [(10, "10"), (1000, "990")] {
        let id = master.ask(&["hold", more]);
        until("the containers to run", || {
            crate::measure::running(Path::new("/bin/sleep"))
                .unwrap()
                .len()
                >= running
        });
        for path in [
            "/ws/v1/node/info",
            "/ws/v1/node/containers",
            "/ws/v1/node/containers/ID",
            "/node/allContainers",
            "/node/containerlogs/ID/root/prelaunch.out",
        ] {
            let ask = || {
                let (head, _) = get(HTTP_PORT, &path.replace("ID", &id), "");
                ensure!(head.contains(" 200 "), "{path}: {head}");
                Ok(())
            };
            let median = median_of(41, || milliseconds(ask)).unwrap();
            figures.push((format!("`{path}`, {running} running, ms"), median));
        }
    }
    assert_eq!(master.ask(&["finish"]), "ok");
    until("the containers to end", || {
        crate::measure::running(Path::new("/bin/sleep"))
            .unwrap()
            .is_empty()
    });
    figures
}

/// Packs real files, as a job's environment is: the JDK, and Hadoop's jars twice.
fn put_archive(cluster: &Cluster) {
    let archive = cluster.path("shared/env.tgz");
    let staged = cluster.path("shared/env");
    std::fs::create_dir(&staged).unwrap();
    for (name, source) in [
        ("jdk", &cluster.java_home),
        ("a", &cluster.jars),
        ("b", &cluster.jars),
    ] {
        Command::new("cp")
            .arg("-r")
            .args([source, &staged.join(name)])
            .finish()
            .succeeds();
    }
    let mut tar = Command::new("tar");
    tar.args(["-I", "gzip -1", "-cf"])
        .arg(&archive)
        .arg("-C")
        .arg(&staged)
        .arg(".");
    assert!(tar.status().unwrap().success());
    println!(
        "The archive has {} MB.",
        archive.metadata().unwrap().len() / 1_000_000
    );
    cluster.fs("root", &["-put", archive.to_str().unwrap(), "/env.tgz"]);
}

fn localize(node: &mut Contender) -> Figures {
    let cluster = &node.worker.cluster;
    if !cluster.path("shared/env.tgz").exists() {
        put_archive(cluster);
    }
    let mut master = cluster.application();
    let mut cold = || {
        // With a new time, it is a resource that no cache has.
        assert_eq!(master.ask(&["fs", "-touch", "/env.tgz"]), "status 0");
        let resource = "resource=env,hdfs://localhost:8020/env.tgz,ARCHIVE,PUBLIC";
        timed(cluster, &mut master, 1, 0, &[resource])
    };
    cold();
    let seconds = median_of(3, || Ok(cold())).unwrap();
    assert_eq!(master.ask(&["finish"]), "ok");
    vec![("localizing the archive, s".into(), seconds)]
}

fn terasort(node: &mut Contender) -> Figures {
    let cluster = &node.worker.cluster;
    let [rows, sorted] = ["rows", "sorted"].map(|name| format!("/{name}-{:?}", node.kind));
    cluster.example(&["teragen", "5000000", &rows]).succeeds();
    let began = Instant::now();
    let sort = cluster.example(&["terasort", "-Dmapreduce.job.reduces=2", &rows, &sorted]);
    assert!(sort.succeeds().contains("Reduce output records=5000000"));
    vec![(
        "terasort of 500 MB, s".into(),
        began.elapsed().as_secs_f64(),
    )]
}

/// Gives each figure's name, the NodeManager's value and ours.
fn compare(cluster: Cluster, parts: &[Part]) -> Vec<(String, [f64; 2])> {
    let library = std::env::var_os("LIBHADOOP");
    let library = library.as_ref().map(Path::new);
    let mut worker = Worker::beside(cluster, "").expect("root and cgroups");
    let [theirs, ours] = [Kind::NodeManager, Kind::Nodeward].map(|kind| {
        let mut node = Contender::start(&mut worker, kind, library);
        Vec::from_iter(parts.iter().flat_map(|part| part(&mut node)))
    });
    match library {
        Some(library) => println!("The NodeManager had {}.\n", library.display()),
        None => println!(
            "The NodeManager had NO libhadoop.so, and is far slower than a distribution's.\n"
        ),
    }
    let pairs = theirs.into_iter().zip(ours);
    let rows = Vec::from_iter(pairs.map(|((what, theirs), (_, ours))| (what, [theirs, ours])));
    print_head(&["", "NodeManager", "nodeward", "Ratio"]);
    for &(ref what, [theirs, ours]) in &rows {
        print_row(what, [theirs, ours, ours / theirs]);
    }
    rows
}

pub fn launches(goals: &mut Goals) -> Result<()> {
    for (what, [theirs, ours]) in compare(Cluster::start(&SITE), &[launch, pages]) {
        if what == IDLE {
            goals.note(Figure::NodeManagerIdle, theirs);
            goals.note(Figure::Idle, ours);
        }
    }
    Ok(())
}

pub fn data(_: &mut Goals) -> Result<()> {
    let cluster = Cluster::with_hdfs("3.5.0", &SITE);
    compare(cluster, &[shuffle::measure, localize, terasort]);
    Ok(())
}
