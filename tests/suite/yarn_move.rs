//! From Hadoop's NodeManager to nodeward, and back.

use std::fs;

use crate::support::hadoop::Cluster;
use crate::support::yarn::{Worker, assert_has};
use crate::support::{Launch, Need, needs};

#[test]
fn check_sorts_the_keys_and_says_what_will_change() {
    if !needs(Need::Hadoop) {
        return;
    }
    let site = [
        (
            "yarn.nodemanager.resource.percentage-physical-cpu-limit",
            "50",
        ),
        ("yarn.nodemanager.recovery.enabled", "true"),
        ("yarn.nodemanager.vmem-pmem-ratio", "4"),
        (
            "yarn.nodemanager.aux-services",
            "mapreduce_shuffle,spark_shuffle",
        ),
        ("yarn.log-aggregation-enable", "true"),
        ("yarn.log-aggregation.file-formats", "IFile"),
        ("fs.default.name", "s3a://bucket"),
    ];
    let acknowledged = "unserved-aux-services = ['spark_shuffle']";
    let Some(mut worker) = Worker::beside(Cluster::idle("3.5.0", &site), acknowledged) else {
        return;
    };
    let report = worker.host.nodeward("check --json").finish().json();
    let verdict = |name: &str| {
        let mut keys = report["yarn_keys"].as_array().unwrap().iter();
        keys.find(|it| it["key"] == name).unwrap()["verdict"].clone()
    };
    assert_eq!(
        [0, 1, 2].map(|at| verdict(site[at].0)),
        ["honoured", "unnecessary", "unsupported"]
    );
    for text in [
        "which the NodeManager ignores on this config",
        "the kernel holds each container to its memory",
        "spark_shuffle is not served",
        "writes only TFile",
        "s3a://bucket, for which nodeward has no client",
    ] {
        assert_has(&report["warnings"].to_string(), text);
    }
    assert_has(
        &report["ports"].to_string(),
        "0.0.0.0:13562 for mapreduce_shuffle",
    );

    fs::write(
        worker.cluster.path("conf/hadoop-env.sh"),
        "export JAVA_HOME=/gone",
    )
    .unwrap();
    assert_has(
        &worker.host.nodeward("check").finish().exits(125).stdout,
        "which has no bin/java",
    );
    worker.start_again();
    worker.await_link("not registering, as JAVA_HOME");
    worker.stop();

    for (setting, fix) in [
        (
            ("yarn.nodemanager.aux-services", "timeline_collector"),
            "unserved-aux-services",
        ),
        (
            (
                "yarn.nodemanager.admin-env",
                "YARN_CONTAINER_RUNTIME_TYPE=docker",
            ),
            "does not support container images",
        ),
        (
            ("hadoop.security.authentication", "kerberos"),
            "set yarn.nodemanager.principal",
        ),
    ] {
        worker.cluster.configure(&[setting]);
        worker
            .host
            .nodeward("agent")
            .finish()
            .exits(125)
            .says(&[fix]);
    }
}

#[test]
fn a_nodemanagers_caches_go_at_the_first_start() {
    if !needs(Need::Hadoop) {
        return;
    }
    let Some(mut worker) = Worker::beside(Cluster::idle("3.5.0", &[]), "") else {
        return;
    };
    let local = worker.cluster.path("nm-local-dir");
    for cached in ["filecache/10/a.jar", "usercache/ann/filecache/11/b.jar"] {
        fs::create_dir_all(local.join(cached)).unwrap();
    }
    worker.start_again();
    worker.await_link("cannot reach the ResourceManager");
    let left = crate::support::entries(local);
    assert!(
        !left
            .iter()
            .any(|it| it.file_name().unwrap().to_string_lossy().contains("cache")),
        "{left:?}"
    );
}

mod slow {
    use std::collections::BTreeSet;
    use std::os::unix::fs::chown;

    use regex_lite::Regex;

    use super::*;
    use crate::support::hadoop::{Master, QUICK_JVM, until};
    use crate::support::yarn::{JOBS, SHUFFLE, SMALL};
    use crate::support::{BOB, read};
    use crate::yarn_jobs::flawless;

    /// `BOB` stands for `yarn`, an account that a test may not add to this machine.
    fn give_directories_to_bob(cluster: &Cluster) {
        let bob = nix::unistd::User::from_name(BOB).unwrap().unwrap();
        for dir in ["nm-local-dir", "userlogs"].map(|name| cluster.path(name)) {
            fs::create_dir(&dir).unwrap();
            chown(dir, Some(bob.uid.as_raw()), Some(bob.gid.as_raw())).unwrap();
        }
    }

    #[test]
    fn each_takes_over_the_others_directories() {
        if !needs(Need::Hadoop) {
            return;
        }
        let Some(mut worker) = Worker::beside(Cluster::with_hdfs("3.5.0", &JOBS), "") else {
            return;
        };
        give_directories_to_bob(&worker.cluster);
        let pi = |worker: &Worker| drop(flawless(worker.cluster.example(&["pi", "1", "10"])));
        let node_manager = |worker: &Worker| {
            worker
                .cluster
                .node_manager(&worker.host, BOB, QUICK_JVM, &[])
        };

        let java = node_manager(&worker);
        pi(&worker);
        let mut master = worker.cluster.application();
        worker.launch_waiting(&mut master, "orphan");
        worker
            .host
            .nodeward("agent")
            .finish()
            .exits(125)
            .says(&["a NodeManager is running"]);
        drop(java);
        worker
            .host
            .nodeward("agent")
            .finish()
            .exits(125)
            .says(&["the NodeManager's containers still run"]);
        worker.release("orphan", 0);
        until("the orphan to end", || worker.host.processes().is_empty());
        // It would go on placing containers on the node that was killed.
        drop(master);
        worker.cluster.restart_resource_manager();

        worker.start_again();
        pi(&worker);
        worker.succeed("drain");
        worker.await_link("drained, and unregistered");
        worker.stop();

        let _java = node_manager(&worker);
        pi(&worker);
    }

    /// What the same launch contexts come to, a line for each fact, with ids and times made alike.
    fn observe(worker: &Worker, mut master: Master) -> BTreeSet<String> {
        let shared = worker.cluster.path("shared");
        let resource =
            |link: &str, rest: &str| format!("resource={link},file://{}/{rest}", shared.display());
        let options = [
            "env=A={{B}}<CPS>$C<CPS><LOG_DIR>".into(),
            "env=B=b $HOME".into(),
            "env=C=`echo c`".into(),
            "env=USER=other".into(),
            "env=MALLOC_ARENA_MAX=1".into(),
            "env=OPENS=<ADD_OPENS>".into(),
            "service=mapreduce_shuffle".into(),
            resource("sub/plain", "tree/lib/a,FILE,PUBLIC"),
            resource("tar", "t.tgz,ARCHIVE,PRIVATE"),
            resource("zip", "job.jar,ARCHIVE,APPLICATION"),
            resource("job", "job.jar,PATTERN,APPLICATION,lib/.*"),
            resource("folder", "tree,FILE,PRIVATE"),
        ];
        let id = master.launch(
            &format!(". {}/look", shared.display()),
            &options.each_ref().map(String::as_str),
        );
        assert_eq!(master.outcome(&id).0, 0);
        let mut facts = read(shared.join("facts"));
        fs::remove_file(shared.join("facts")).unwrap();
        for command in [
            "exit 3",
            "no-such-command",
            r"kill -9 \$\$",
            r"kill -15 \$\$",
            "sleep 999 & exit 0",
            "echo 'open",
        ] {
            let id = master.launch(command, &[]);
            facts += &format!("status {} of {command}\n", master.outcome(&id).0);
        }
        let unreadable = master.launch("true", &[&resource("x", "closed,FILE,PRIVATE")]);
        facts += &format!(
            "status {} of an unreadable resource\n",
            master.outcome(&unreadable).0
        );
        let stopped = master.launch("sleep 999", &[]);
        assert_eq!(master.ask(&["stop", &stopped]), "ok");
        facts += &format!("status {} of a stop\n", master.outcome(&stopped).0);
        assert_eq!(master.ask(&["finish"]), "ok");

        facts = facts.replace(worker.cluster.path("").to_str().unwrap(), "");
        facts = facts.replace(&format!("{}:", worker.host.path("bin").display()), "");
        for (pattern, name) in [
            ("(application|container)_[0-9_]+", "$1"),
            ("(JVM_PID|NM_PORT|LOCALIZATION_COUNTERS)=[0-9,]+", "$1"),
            ("filecache/[0-9]{2}/", "filecache/NUMBER/"),
            ("[0-9a-f]{40}", "KEY"),
        ] {
            facts = Regex::new(pattern)
                .unwrap()
                .replace_all(&facts, name)
                .into();
        }
        facts.lines().map(String::from).collect()
    }

    #[test]
    fn the_same_launches_differ_only_as_documented() {
        if !needs(Need::Hadoop) {
            return;
        }
        let Some(mut worker) = Worker::beside(Cluster::start(&[SMALL, SHUFFLE]), "") else {
            return;
        };
        give_directories_to_bob(&worker.cluster);
        let shared = worker.cluster.path("shared");
        let pack = "mkdir -p tree/lib tree/doc; echo a >tree/lib/a; echo b >tree/doc/b
            tar -czf t.tgz -C tree .; jar -cMf job.jar -C tree .; chmod -R a+rX .; install -m 600 /dev/null closed";
        worker.cluster.shell(pack);
        let look = format!(
            "{{ env; echo user $(id -un); echo umask $(umask); find -L . -printf '%p %y %m\\n'
            find . -type l -printf '%p -> %l\\n'; find $LOG_DIRS -printf '%p %y %m\\n'
            stat -c '%n %a' $LOCAL_DIRS $LOCAL_USER_DIRS $(dirname $LOG_DIRS); }} >{}/facts",
            shared.display()
        );
        fs::write(shared.join("look"), look).unwrap();

        let java = worker
            .cluster
            .node_manager(&worker.host, BOB, QUICK_JVM, &[]);
        let theirs = observe(&worker, worker.cluster.application());
        java.stop();
        worker.start_again();
        let ours = observe(&worker, worker.cluster.application());
        assert!(theirs.intersection(&ours).count() > 50);
        let signed = |sign, a: &BTreeSet<String>, b| {
            String::from_iter(a.difference(b).map(|line| format!("{sign} {line}\n")))
        };
        let differences = signed('-', &theirs, &ours) + &signed('+', &ours, &theirs);
        let documented = read(concat!(
            env!("CARGO_MANIFEST_DIR"),
            "/docs/yarn-compatibility.md"
        ));
        assert!(
            documented.contains(&format!("```diff\n{differences}```")),
            "\n{differences}"
        );
    }
}
