//! A node of a Kerberized cluster, with MIT's KDC.

use std::collections::BTreeSet;
use std::fs;

use base64::prelude::*;

use crate::support::hadoop::{Cluster, Java, until};
use crate::support::realm::{NODE, REALM, Realm};
use crate::support::yarn::{JOBS, Worker, app_in, assert_has};
use crate::support::{ALICE, ALLOW_BOB, BOB, Launch, Need, needs, read};
use crate::yarn_jobs::flawless;

const LOGS_CLIENT: &str = "org.apache.hadoop.yarn.client.cli.LogsCLI";

fn can_run() -> Option<()> {
    (needs(Need::Hadoop) && needs(Need::Kerberos)).then_some(())
}

fn with_hdfs(core: &[(&str, &str)], yarn: &str) -> Option<Worker> {
    can_run()?;
    Worker::join(
        Cluster::kerberized_with_hdfs(&[&JOBS, core].concat()),
        &format!("{yarn}\n{ALLOW_BOB}"),
    )
}

fn wordcount(cluster: &Cluster) -> Java {
    let input = cluster.path("shared/words");
    fs::write(&input, "to be or not to be\n").unwrap();
    let arguments = [
        "wordcount",
        &format!("file://{}", input.display()),
        "/counts",
    ];
    cluster.java(
        ALICE,
        "org.apache.hadoop.examples.ExampleDriver",
        &arguments,
    )
}

/// The users that an application's containers ran as.
fn users_of(worker: &Worker, app: &str) -> Vec<String> {
    let jobs = worker.host.nodeward("ps --all --json").finish().json();
    let stem = app.replace("application", "container");
    let own = jobs
        .as_array()
        .unwrap()
        .iter()
        .filter(|job| job["id"].as_str().unwrap().starts_with(&stem));
    Vec::from_iter(BTreeSet::from_iter(
        own.map(|job| job["user"].as_str().unwrap().into()),
    ))
}

/// What `yarn logs` gives the owner, having seen it refuse the other.
fn private_logs(worker: &Worker, app: &str, [owner, other]: [&str; 2]) -> String {
    worker.await_aggregation(app);
    let [allowed, mut refused] = [owner, other].map(|user| {
        worker
            .cluster
            .java(user, LOGS_CLIENT, &["-applicationId", app])
    });
    let (succeeded, refusal) = refused.ends();
    assert!(
        !succeeded && refusal.contains("Permission denied") && !refusal.contains("LogContents"),
        "{refusal}"
    );
    allowed.succeeds()
}

/// The values of this field in the agent's journal.
fn stored(worker: &Worker, field: &str) -> BTreeSet<Vec<u8>> {
    let journal = read(worker.host.path("state/agent/journal"));
    let pattern = regex_lite::Regex::new(&format!(r#""{field}":(\[[0-9,]+\])"#)).unwrap();
    let values = pattern.captures_iter(&journal);
    values
        .map(|it| serde_json::from_str(&it[1]).unwrap())
        .collect()
}

/// Looks for the node's key, the master keys and the job's secrets wherever others might see them.
fn assert_no_secret_shows(worker: &Worker, command_lines: &str) {
    let keytab = fs::read(worker.cluster.realm().keytab(NODE)).unwrap();
    // A keytab ends with a key, and four bytes of its version.
    let mut secrets = vec![keytab[keytab.len() - 20..][..16].to_vec()];
    for field in ["bytes", "password", "shuffle_secret"] {
        let values = stored(worker, field);
        assert!(!values.is_empty(), "the journal has no {field}");
        secrets.extend(values);
    }
    let output = |words: &str| worker.host.nodeward(words).finish().succeeds().stdout;
    let (status, metrics) = worker
        .host
        .http(b"GET /v1/metrics HTTP/1.0\r\n\r\n")
        .unwrap();
    assert_eq!(status, 200, "{metrics}");
    let mut shown = worker.agent().log() + &metrics;
    shown.extend(["status --json", "ps --all --json", "check --json"].map(output));
    shown += command_lines;
    let shown = shown.replace(char::is_whitespace, "");
    for secret in secrets {
        for form in [
            String::from_utf8_lossy(&secret).replace(char::is_whitespace, ""),
            String::from_iter(secret.iter().map(|byte| format!("{byte:02x}"))),
            BASE64_STANDARD_NO_PAD.encode(&secret),
            serde_json::to_string(&secret).unwrap(),
        ] {
            assert!(
                form.matches('\u{fffd}').count() > secret.len() - 4 || !shown.contains(&form),
                "{form}"
            );
        }
    }
}

#[test]
fn wordcount_runs_as_its_submitter_under_privacy_and_shows_no_secret() {
    let Some(worker) = with_hdfs(&[], "") else {
        return;
    };
    let (job, mut command_lines) = (wordcount(&worker.cluster), BTreeSet::new());
    until("the map to finish", || {
        let processes = worker.host.processes().into_iter();
        command_lines
            .extend(processes.flat_map(|pid| fs::read_to_string(format!("/proc/{pid}/cmdline"))));
        job.output().contains("map 100%")
    });
    let command_lines = String::from_iter(command_lines);
    assert_has(&command_lines, "MRAppMaster");
    assert_no_secret_shows(&worker, &command_lines);
    let output = flawless(job);
    assert_has(&output, "Reduce output records=4");
    let app = app_in(&output);
    assert_eq!(users_of(&worker, &app), [ALICE]);
    assert_has(
        &private_logs(&worker, &app, [ALICE, BOB]),
        "_r_000000_0' done",
    );
}

/// How to break the login, what must then be said, and how to mend it.
type Fault = (fn(&mut Realm), &'static str, fn(&mut Realm));

const FAULTS: [Fault; 4] = [
    (
        |realm| realm.admin(&format!("cpw -randkey {NODE}")),
        "wrong keytab: the KDC has another key for yarn/localhost",
        |realm| realm.change_key(NODE),
    ),
    (
        |realm| drop(fs::copy(realm.keytab("rm/localhost"), realm.keytab(NODE))),
        "wrong keytab: it has no key for yarn/",
        |realm| realm.change_key(NODE),
    ),
    (
        |realm| {
            realm.start_kdc(&[
                "env",
                "LD_PRELOAD=/usr/$LIB/faketime/libfaketime.so.1",
                "FAKETIME=+1h",
            ])
        },
        "clock skew: this host ",
        |realm| realm.start_kdc(&[]),
    ),
    (Realm::stop_kdc, "the KDC cannot be reached", |realm| {
        realm.start_kdc(&[])
    }),
];

#[test]
fn each_fault_of_the_login_has_its_own_message() {
    let Some(mut worker) = can_run().and_then(|()| Worker::join(Cluster::kerberized_idle(&[]), ""))
    else {
        return;
    };
    let check =
        |worker: &Worker, status| worker.host.nodeward("check").finish().exits(status).stdout;
    // With that off, the KDC notices the skew and not we.
    for defaults in ["", "kdc_timesync = 0"] {
        worker.cluster.realm().configure(defaults);
        for (cause, words, mend) in FAULTS {
            cause(worker.cluster.realm.as_mut().unwrap());
            assert_has(&check(&worker, 125), words);
            worker.restart();
            worker.await_link(words);
            mend(worker.cluster.realm.as_mut().unwrap());
        }
    }
    worker.await_link("cannot reach the ResourceManager");
    assert_has(
        &check(&worker, 0),
        &format!("logs in as {NODE}@{REALM}; RPC with privacy"),
    );
}

mod slow {
    use std::os::unix::fs::{PermissionsExt, chown, symlink};
    use std::path::{Path, PathBuf};

    use super::*;
    use crate::support::entries;
    use crate::support::hadoop::{Master, install};
    use crate::support::yarn::{SMALL, app_of, get, shuffle_headers, write_map_output};
    use crate::yarn_jobs::{SPARK_SUMS, spark};

    /// The ResourceManager then obtains HDFS tokens for applications that have none, or old ones.
    const SYSTEM_TOKENS: [(&str, &str); 4] = [
        ("yarn.resourcemanager.proxy-user-privileges.enabled", "true"),
        ("hadoop.proxyuser.rm.hosts", "*"),
        ("hadoop.proxyuser.rm.users", "*"),
        SMALL,
    ];

    /// Puts a file that only the master's user can read on HDFS, and gives the option that localizes it.
    fn private_resource(worker: &Worker, master: &mut Master, name: &str) -> String {
        let (local, remote) = (worker.cluster.path("shared").join(name), format!("/{name}"));
        fs::write(&local, "exit 7\n").unwrap();
        assert_eq!(
            master.ask(&["fs", "-put", local.to_str().unwrap(), &remote]),
            "status 0"
        );
        assert_eq!(master.ask(&["fs", "-chmod", "600", &remote]), "status 0");
        format!("resource=script,hdfs://localhost:8020{remote},FILE,PRIVATE")
    }

    fn app_dir(worker: &Worker, user: &str, container: &str) -> PathBuf {
        let app = app_of(container);
        worker
            .cluster
            .path(&format!("nm-local-dir/usercache/{user}/appcache/{app}"))
    }

    #[test]
    fn two_users_run_jobs_and_reach_nothing_of_each_others() {
        let Some(home) = can_run().map(|()| install("install-spark", &[])) else {
            return;
        };
        let worker = with_hdfs(&SYSTEM_TOKENS, "open-logs = true").unwrap();
        let cluster = &worker.cluster;
        let options = [
            "--deploy-mode=cluster",
            &format!("--principal={BOB}@{REALM}"),
            &format!("--keytab={}", cluster.realm().keytab(BOB).display()),
            // Spark's 400 MB of jars would take minutes to go through 3DES.
            &format!("--conf=spark.yarn.jars=local:{}/jars/*", home.display()),
        ];
        let mut submit = spark(cluster, &home, &options, BOB);
        let (spark, count) = (cluster.client(&mut submit), wordcount(cluster));
        for (output, users, words) in [
            (flawless(count), [ALICE, BOB], "_r_000000_0' done"),
            (spark.succeeds(), [BOB, ALICE], SPARK_SUMS),
        ] {
            let app = app_in(&output);
            assert_eq!(users_of(&worker, &app), users[..1]);
            assert_has(&private_logs(&worker, &app, users), words);
        }

        let [mut alice, mut bob] = [ALICE, BOB].map(|user| cluster.application_of(user));
        let resource = private_resource(&worker, &mut bob, "bobs");
        let command = format!(
            "echo classified ><LOG_DIR>/stdout; {}",
            worker.waiting_command("bob", "bob")
        );
        let his = bob.launch(&command, &[&resource]);
        worker.await_file("started-bob");
        let his_dir = app_dir(&worker, BOB, &his);
        write_map_output(&his_dir, "attempt_1_0001_m_000000_0", &[10]);
        let his_logs = cluster.path("userlogs").join(app_of(&his)).join(&his);
        let closed = [
            cluster.realm().keytab(NODE),
            worker.host.path("state/agent/journal"),
            format!("/proc/{}/environ", worker.agent().process().pid).into(),
            his_dir.join(&his).join("container_tokens"),
            his_dir.join(&his).join("script").canonicalize().unwrap(),
            his_dir.join("output/attempt_1_0001_m_000000_0/file.out"),
            his_logs.join("stdout"),
        ];
        for path in &closed {
            assert!(fs::read(path).is_ok(), "{}", path.display());
            let id = alice.launch(
                &format!("cat container_tokens && ! cat {}", path.display()),
                &[],
            );
            assert_eq!(alice.outcome(&id).0, 0, "{}", path.display());
        }
        let id = alice.launch("true", &[&resource]);
        assert_has(&alice.outcome(&id).1, "Permission denied");

        links_lead_nowhere(&worker, &mut alice, &his_dir, &his_logs);
        for path in &closed {
            assert!(fs::read(path).is_ok(), "{} is gone", path.display());
        }
        worker.release("bob", 3);
        assert_eq!(bob.outcome(&his).0, 3);

        let root = cluster.fs("root", &["-ls", "-d", "/tmp/logs"]);
        assert!(
            root.contains("drwxrwxrwt") && root.contains(" yarn "),
            "{root}"
        );
        cluster.fs("root", &["-mv", "/tmp/logs/nobody", "/earlier"]);
        assert_eq!(bob.ask(&["fs", "-mkdir", "/tmp/logs/nobody"]), "status 0");
        assert_eq!(
            bob.ask(&["fs", "-chmod", "777", "/tmp/logs/nobody"]),
            "status 0"
        );
        let mut victim = cluster.application_of(ALICE);
        let id = victim.launch("true", &[]);
        assert_eq!(
            (victim.outcome(&id).0, &*victim.ask(&["finish"])),
            (0, "ok")
        );
        until("the refusal", || {
            worker
                .agent()
                .log()
                .contains("/tmp/logs/nobody belongs to another user")
        });

        fs::write(cluster.path("shared/labels"), "/.*/ Secure\n").unwrap();
        assert_eq!(bob.ask(&["fs", "-put", "labels", "/labels"]), "status 0");
        let conf_dir = cluster.path("conf");
        worker.host.reload(&format!(
            "[yarn]\nconf-dir = {conf_dir:?}\nopen-logs = true\n[node]\nlabels-file = \"hdfs:///labels\"\n"
        ));
        until("the label from HDFS", || {
            worker.status()["labels"].to_string().contains("Secure")
        });
    }

    /// One of Alice's containers has its log, output and working directories lead to Bob's.
    fn links_lead_nowhere(worker: &Worker, alice: &mut Master, his_dir: &Path, his_logs: &Path) {
        let shared = worker.cluster.path("shared");
        // Open to look at, so that only its modes keep her from changing it.
        let vault = shared.join("vault");
        fs::create_dir(&vault).unwrap();
        for name in ["stderr", "container_tokens", "launch_container.sh"] {
            fs::write(vault.join(name), "classified").unwrap();
            fs::set_permissions(vault.join(name), fs::Permissions::from_mode(0o600)).unwrap();
        }
        let agent = worker.agent().process().details().uid().unwrap();
        chown(vault.join("stderr"), Some(agent), None).unwrap();
        symlink(his_logs.join("stdout"), vault.join("stdout")).unwrap();
        let before = BTreeSet::from_iter(entries(&vault));

        let swap = shared.join("swap");
        let script = format!(
            "cd ..; ln -s {output} output\n\
            for dir in $LOG_DIRS $CONTAINER_ID; do rm -r $dir; ln -s {vault} $dir; done\n{wait}",
            output = his_dir.join("output").display(),
            vault = vault.display(),
            wait = worker.waiting_command("swap", "swap"),
        );
        fs::write(&swap, script).unwrap();
        let id = alice.launch(
            &format!("sh {}", swap.display()),
            &["service=mapreduce_shuffle", "retries=1"],
        );
        worker.await_file("started-swap");
        let (app, her_dir) = (app_of(&id), app_dir(worker, ALICE, &id));
        assert!(her_dir.join(&id).is_symlink() && her_dir.join("output").is_symlink());

        for name in ["stderr", "stdout"] {
            let (head, body) = get(
                8042,
                &format!("/ws/v1/node/containers/{id}/logs/{name}?user.name={ALICE}"),
                "",
            );
            assert!(
                ![" 200 ", " 401 ", " 403 "]
                    .iter()
                    .any(|it| head.contains(it)),
                "{head}"
            );
            assert!(!String::from_utf8_lossy(&body).contains("classified"));
        }
        let job = app.replace("application", "job");
        let target = format!("/mapOutput?job={job}&reduce=0&map=attempt_1_0001_m_000000_0");
        let (head, body) = get(13562, &target, &shuffle_headers(13562, &target, "secret"));
        assert_has(&String::from_utf8_lossy(&body), "has no file.out.index");
        assert_has(&head, " 500 ");
        let own_memory = alice.launch(
            "true",
            &["resource=maps,file:///proc/self/maps,FILE,PRIVATE"],
        );
        assert_eq!(alice.outcome(&own_memory).0, -1000);

        // Its failure has its error logs read, and its retry has its working directory filled again.
        worker.release("swap", 1);
        let (status, diagnostics) = alice.outcome(&id);
        assert!(
            status == -1000 && !diagnostics.contains("classified"),
            "{status} {diagnostics}"
        );
        assert_eq!(alice.ask(&["finish"]), "ok");
        until("her files to be removed", || !her_dir.exists());
        until("the upload", || {
            ["SUCCEEDED", "FAILED"].contains(&&*alice.ask(&["aggregation", &app]))
        });
        let logs = worker
            .cluster
            .java(ALICE, LOGS_CLIENT, &["-applicationId", &app])
            .succeeds();
        assert!(
            logs.contains("prelaunch.out") && !logs.contains("classified"),
            "{logs}"
        );
        assert_eq!(BTreeSet::from_iter(entries(&vault)), before);
        assert!(
            before
                .iter()
                .all(|file| read(file).starts_with("classified"))
        );
    }

    /// A ticket is needed only to connect, so this breaks each connection to the ResourceManager.
    #[track_caller]
    fn reconnect_until(worker: &Worker, what: &str, holds: impl Fn(&str) -> bool) {
        use rustix::process::{Pid, PidfdFlags, PidfdGetfdFlags, pidfd_getfd, pidfd_open};
        let agent = worker.agent().process();
        let pidfd = pidfd_open(Pid::from_raw(agent.pid).unwrap(), PidfdFlags::empty()).unwrap();
        until(what, || {
            let link = worker.status()["schedulers"]["yarn"]["detail"].to_string();
            let open = agent.details().fd().unwrap().flatten();
            let copies = open.flat_map(|it| pidfd_getfd(&pidfd, it.fd, PidfdGetfdFlags::empty()));
            for socket in copies.map(std::net::TcpStream::from) {
                if link.contains("registered as")
                    && socket.peer_addr().is_ok_and(|it| it.port() == 8031)
                {
                    let _ = socket.shutdown(std::net::Shutdown::Both);
                }
            }
            holds(&link)
        });
    }

    #[test]
    fn a_job_outlives_its_tokens_the_nodes_tickets_and_each_fault() {
        let Some(()) = can_run() else { return };
        let short_tokens = [
            ("dfs.namenode.delegation.token.max-lifetime", "600000"),
            ("dfs.namenode.delegation.token.renew-interval", "20000"),
        ];
        let cluster =
            Cluster::kerberized_idle(&[&[JOBS[2]], &SYSTEM_TOKENS[..], &short_tokens].concat());
        cluster
            .realm()
            .admin(&format!("modprinc -maxlife 6sec {NODE}"));
        let mut worker = Worker::join(cluster.and_hdfs(), "").unwrap();
        let mut master = worker.cluster.application_of(ALICE);
        let [early, late] =
            ["early", "late"].map(|name| private_resource(&worker, &mut master, name));
        let first = master.launch(&worker.waiting_command("long", "long"), &[&early]);
        worker.await_file("started-long");
        let await_token = |worker: &Worker| {
            let known = stored(worker, "password").len();
            until("a new token", || stored(worker, "password").len() > known);
        };
        await_token(&worker);

        let logins = || worker.cluster.realm().logins(NODE);
        let before = logins();
        reconnect_until(&worker, "two more tickets", |_| logins() >= before + 2);
        for (cause, words, mend) in FAULTS {
            cause(worker.cluster.realm.as_mut().unwrap());
            reconnect_until(&worker, words, |link| link.contains(words));
            mend(worker.cluster.realm.as_mut().unwrap());
            worker.node_id();
        }
        let log = worker.cluster.resource_manager_log();
        assert_eq!(log.matches("registered with capability").count(), 1);
        master.sees("RUNNING");

        // Each token is left to expire once the next has been obtained.
        await_token(&worker);
        let second = master.launch("sh script", &[&late]);
        assert_eq!(master.outcome(&second).0, 7);
        worker.release("long", 3);
        assert_eq!(master.outcome(&first).0, 3);
        assert_eq!(worker.shared_files("started-long"), ["once\n"]);
        assert_eq!(master.ask(&["finish"]), "ok");
        until("the upload", || {
            master.ask(&["aggregation", &app_of(&first)]) == "SUCCEEDED"
        });
    }

    #[test]
    fn each_level_of_protection_works_and_nothing_less_is_accepted() {
        const PROTECTION: &str = "hadoop.rpc.protection";
        let Some(()) = can_run() else { return };
        let cluster =
            Cluster::kerberized(&[(PROTECTION, "authentication,integrity,privacy"), SMALL]);
        let mut worker = Worker::join(cluster, "").unwrap();
        let mut master = worker.cluster.application_of(ALICE);
        let restart_with = |worker: &mut Worker, site: &[(&str, &str)]| {
            worker.cluster.configure(site);
            worker.restart();
        };
        // It keeps the node in the cluster, and makes a call that is cut into pieces.
        master.launch(
            &worker.waiting_command("long", "long"),
            &[&format!("env=LONG={}", "x".repeat(100_000))],
        );
        for level in ["integrity", "privacy", "authentication"] {
            restart_with(&mut worker, &[(PROTECTION, level)]);
            let id = master.launch("exit 5", &[]);
            assert_eq!(master.ask(&["statuses", &id, "2000"]), "ok", "{level}");
            assert_eq!(master.outcome(&id).0, 5, "{level}");
        }

        let id = master.allocate(64);
        for (key, value, answer) in [
            ("acl", BOB, "User nobody is not authorized"),
            ("acl.blocked", " nogroup", "User nobody is not authorized"),
            ("hosts", "10.0.0.0/8", "Host 127.0.0.1 is not authorized"),
            ("acl", ALICE, "ok"),
        ] {
            let key = format!("security.containermanagement.protocol.{key}");
            crate::support::hadoop::write_site(
                &worker.cluster.path("conf/hadoop-policy.xml"),
                &[(&key, value)],
            );
            worker.restart();
            assert_has(&master.ask(&["start", &id, "command=true"]), answer);
        }
        drop(master);

        restart_with(
            &mut worker,
            &[("yarn.resourcemanager.principal", "root/_HOST")],
        );
        worker.await_link("yarn.resourcemanager.principal is root/localhost");
        for (weaker, words) in [
            (
                (PROTECTION, "integrity"),
                "is integrity, and this node's is privacy",
            ),
            (
                ("hadoop.security.authentication", "simple"),
                "does not offer KERBEROS",
            ),
        ] {
            restart_with(&mut worker, &[(PROTECTION, "privacy")]);
            worker.cluster.configure(&[weaker]);
            worker.cluster.restart_resource_manager();
            worker.await_link(words);
        }
    }
}
