//! An unmodified ResourceManager, and Hadoop's own clients, in a network namespace that has only loopback.
//!
//! The test's thread enters the namespace, so whatever it starts afterwards is inside too.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Write};
use std::net::TcpStream;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::{Child, ChildStdout, Command, Stdio};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use tempfile::TempDir;

use super::network::Network;
use super::realm::{NODE, REALM, Realm};
use super::{Sandbox, entries, read};

const SHELL_CLIENT: &str = "org.apache.hadoop.yarn.applications.distributedshell.Client";
const PATIENCE: Duration = Duration::from_secs(150);

const RESOURCE_MANAGER: &str = "org.apache.hadoop.yarn.server.resourcemanager.ResourceManager";
/// These start a JVM sooner, and make it slower in the long run.
pub const QUICK_JVM: &str = "-XX:TieredStopAtLevel=1 -XX:+UseSerialGC";
pub const OPENS: &str = "--add-opens=java.base/java.lang=ALL-UNNAMED";

/// Runs one of the scripts in tests/hadoop, which prints where it has put what it fetched.
pub fn install(script: &str, arguments: &[&str]) -> PathBuf {
    super::fetch(&format!("hadoop/{script}"), arguments)
}

/// Several JVMs at once would starve each other, and the tests' clocks, on a small machine.
static ONE_AT_A_TIME: Mutex<()> = Mutex::new(());

/// A Java process, killed when this is dropped. Its output goes to a file.
pub struct Java {
    child: Child,
    log: PathBuf,
}

impl Java {
    pub fn output(&self) -> String {
        String::from_utf8_lossy_owned(fs::read(&self.log).unwrap())
    }

    pub fn pid(&self) -> i32 {
        self.child.id().cast_signed()
    }

    #[track_caller]
    pub fn prints(&mut self, text: &str) {
        until(text, || {
            let ended = self.child.try_wait().unwrap().is_some();
            let printed = self.output().contains(text);
            assert!(printed || !ended, "it ended without printing {text:?}");
            printed
        });
    }

    fn listens(mut self, ports: &[u16]) -> Java {
        until("a Hadoop daemon to listen", || {
            assert!(
                self.child.try_wait().unwrap().is_none(),
                "a Hadoop daemon ended"
            );
            ports
                .iter()
                .all(|&port| TcpStream::connect(("127.0.0.1", port)).is_ok())
        });
        self
    }

    /// Sends TERM, and waits for it to end.
    pub fn stop(mut self) {
        nix::sys::signal::kill(
            nix::unistd::Pid::from_raw(self.pid()),
            nix::sys::signal::SIGTERM,
        )
        .unwrap();
        until("a Hadoop daemon to stop", || {
            self.child.try_wait().unwrap().is_some()
        });
    }

    /// Waits for it to end, and gives whether it succeeded and its output.
    pub fn ends(&mut self) -> (bool, String) {
        until("a Hadoop client to finish", || {
            self.child.try_wait().unwrap().is_some()
        });
        (self.child.wait().unwrap().success(), self.output())
    }

    /// Waits for it to succeed, and gives its output.
    pub fn succeeds(mut self) -> String {
        let (succeeded, output) = self.ends();
        assert!(succeeded, "{} failed", self.log.display());
        output
    }
}

impl Drop for Java {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
        if std::thread::panicking() {
            show_end(&self.log, 30);
        }
    }
}

fn show_end(log: &Path, count: usize) {
    let text = read(log);
    let lines: Vec<_> = text
        .lines()
        .filter(|line| !line.starts_with("\tat "))
        .collect();
    let tail = lines[lines.len().saturating_sub(count)..]
        .iter()
        .map(|line| format!("{line:.400}\n"));
    eprintln!(
        "--- the end of {}\n{}",
        log.display(),
        tail.collect::<String>()
    );
}

/// Waits for something that takes JVMs to bring about.
#[track_caller]
pub fn until(what: &str, mut holds: impl FnMut() -> bool) {
    let deadline = Instant::now() + PATIENCE;
    while !holds() {
        assert!(Instant::now() < deadline, "gave up waiting for {what}");
        std::thread::sleep(Duration::from_millis(50));
    }
}

/// Writes a `*-site.xml`.
pub fn write_site(path: &Path, properties: &[(&str, &str)]) {
    let property = |(name, value): &(&str, &str)| {
        format!("<property><name>{name}</name><value>{value}</value></property>\n")
    };
    let body: String = properties.iter().map(property).collect();
    fs::write(path, format!("<configuration>\n{body}</configuration>\n")).unwrap();
}

pub struct Cluster {
    resource_manager: Option<Java>,
    hdfs: Vec<Java>,
    pub jars: PathBuf,
    /// The one JDK of this release's daemons, clients and containers.
    pub java_home: PathBuf,
    dir: TempDir,
    pub realm: Option<Realm>,
    /// What `core-site.xml` holds.
    core: Vec<(String, String)>,
    _network: Network,
    _turn: MutexGuard<'static, ()>,
}

impl Cluster {
    /// Starts a ResourceManager. `site` is added to a `yarn-site.xml` that only says where things are.
    pub fn start(site: &[(&str, &str)]) -> Cluster {
        let mut cluster = Cluster::idle("3.5.0", site);
        cluster.restart_resource_manager();
        cluster
    }

    /// With HDFS as the default file system too. Every user may write at its top.
    pub fn with_hdfs(release: &str, site: &[(&str, &str)]) -> Cluster {
        Cluster::idle(release, site).and_hdfs()
    }

    /// The files, the network and a KDC, for a cluster under Kerberos and `privacy`. `core` is added
    /// to `core-site.xml`. Each client logs in as its Unix user, and root is HDFS's superuser.
    pub fn kerberized_idle(core: &[(&str, &str)]) -> Cluster {
        let mut cluster = Cluster::idle("3.5.0", &[]);
        let realm = Realm::start();
        for (principal_key, keytab_key, name) in [
            (
                "yarn.nodemanager.principal",
                "yarn.nodemanager.keytab",
                NODE,
            ),
            (
                "yarn.resourcemanager.principal",
                "yarn.resourcemanager.keytab",
                "rm/localhost",
            ),
            (
                "dfs.namenode.kerberos.principal",
                "dfs.namenode.keytab.file",
                "root/localhost",
            ),
            (
                "dfs.datanode.kerberos.principal",
                "dfs.datanode.keytab.file",
                "root/localhost",
            ),
            (
                "dfs.web.authentication.kerberos.principal",
                "dfs.web.authentication.kerberos.keytab",
                "HTTP/localhost",
            ),
        ] {
            let principal = format!("{}@{REALM}", name.replace("localhost", "_HOST"));
            let keytab = realm.keytab(name).display().to_string();
            cluster.set(&[(principal_key, &principal), (keytab_key, &keytab)]);
        }
        cluster.realm = Some(realm);
        // For tests/hadoop/Master.java.
        for user in ["root", super::ALICE, super::BOB] {
            let key = |end| format!("hadoop.proxyuser.{user}.{end}");
            cluster.set(&[(&key("hosts"), "*"), (&key("users"), user)]);
        }
        cluster.set(&[
            ("hadoop.security.authentication", "kerberos"),
            ("hadoop.security.authorization", "true"),
            ("hadoop.rpc.protection", "privacy"),
            ("dfs.block.access.token.enable", "true"),
            ("dfs.data.transfer.protection", "privacy"),
            ("dfs.datanode.hostname", "localhost"),
            // The DataNode would otherwise demand HTTPS for its web pages.
            ("ignore.secure.ports.for.testing", "true"),
        ]);
        cluster.set(core);
        cluster.include_core("mapred");
        cluster.include_core("yarn");
        cluster
    }

    /// The same, with a ResourceManager.
    pub fn kerberized(core: &[(&str, &str)]) -> Cluster {
        let mut cluster = Cluster::kerberized_idle(core);
        cluster.restart_resource_manager();
        cluster
    }

    pub fn kerberized_with_hdfs(core: &[(&str, &str)]) -> Cluster {
        Cluster::kerberized_idle(core).and_hdfs()
    }

    #[track_caller]
    pub fn realm(&self) -> &Realm {
        self.realm.as_ref().unwrap()
    }

    /// Starts HDFS and a ResourceManager.
    pub fn and_hdfs(self) -> Cluster {
        let mut cluster = self;
        cluster.set(&[("fs.defaultFS", "hdfs://localhost:8020")]);
        write_site(
            &cluster.path("conf/hdfs-site.xml"),
            &[("dfs.replication", "1")],
        );
        cluster.include_core("hdfs");
        // The daemons want their web pages, which are not in the jars.
        for name in ["hdfs", "datanode", "static"] {
            fs::create_dir_all(cluster.path("conf/webapps").join(name)).unwrap();
        }
        let resource_manager = cluster.java("root", RESOURCE_MANAGER, &[]);
        let daemon = |class: &str, arguments| {
            cluster.java(
                "root",
                &format!("org.apache.hadoop.hdfs.server.{class}"),
                arguments,
            )
        };
        daemon("namenode.NameNode", &["-format", "-nonInteractive"]).succeeds();
        let (name_node, mut data_node) = (
            daemon("namenode.NameNode", &[]),
            daemon("datanode.DataNode", &[]),
        );
        data_node.prints("Successfully sent block report");
        cluster.hdfs = vec![name_node, data_node];
        cluster.resource_manager = Some(resource_manager.listens(&[8031, 8032]));
        cluster.fs("root", &["-chmod", "1777", "/"]);
        cluster
    }

    /// The files and the network, with nothing running.
    pub fn idle(release: &str, site: &[(&str, &str)]) -> Cluster {
        let _turn = ONE_AT_A_TIME.lock().unwrap_or_else(PoisonError::into_inner);
        let jars = install("install", &[release]);
        let dir = TempDir::new().unwrap();
        let mut cluster = Cluster {
            resource_manager: None,
            hdfs: Vec::new(),
            jars,
            java_home: install("jdk", &[release]),
            dir,
            realm: None,
            core: Vec::new(),
            _network: Network::enter(),
            _turn,
        };

        for (name, mode) in [("", 0o755), ("conf", 0o755), ("shared", 0o1777)] {
            fs::create_dir_all(cluster.path(name)).unwrap();
            fs::set_permissions(cluster.path(name), fs::Permissions::from_mode(mode)).unwrap();
        }
        let scratch = cluster.dir.path().display().to_string();
        cluster.set(&[("hadoop.tmp.dir", &scratch), ("fs.defaultFS", "file:///")]);
        write_site(
            &cluster.path("conf/capacity-scheduler.xml"),
            &[
                ("yarn.scheduler.capacity.root.queues", "default"),
                ("yarn.scheduler.capacity.root.default.capacity", "100"),
                ("yarn.scheduler.capacity.maximum-am-resource-percent", "1"),
                (
                    "yarn.scheduler.capacity.per-node-heartbeat.maximum-offswitch-assignments",
                    "1000",
                ),
                (
                    "yarn.scheduler.capacity.per-node-heartbeat.maximum-container-assignments",
                    "1000",
                ),
            ],
        );
        let options = format!("{QUICK_JVM} {OPENS}");
        write_site(
            &cluster.path("conf/mapred-site.xml"),
            &[
                ("mapreduce.framework.name", "yarn"),
                (
                    "mapreduce.application.classpath",
                    &format!("{}/*", cluster.jars.display()),
                ),
                ("yarn.app.mapreduce.am.staging-dir", "/staging"),
                ("yarn.app.mapreduce.am.admin-command-opts", &options),
                ("mapreduce.admin.map.child.java.opts", &options),
                ("mapreduce.admin.reduce.child.java.opts", &options),
                // A failure must not hide behind a second try.
                ("mapreduce.map.maxattempts", "1"),
                ("mapreduce.reduce.maxattempts", "1"),
                ("mapreduce.map.speculative", "false"),
                ("mapreduce.reduce.speculative", "false"),
                ("mapreduce.client.completion.pollinterval", "200"),
                (
                    "yarn.app.mapreduce.am.scheduler.heartbeat.interval-ms",
                    "200",
                ),
            ],
        );
        let logging = "log4j.rootLogger=INFO,out\nlog4j.appender.out=org.apache.log4j.ConsoleAppender\n\
            log4j.appender.out.target=System.err\nlog4j.appender.out.layout=org.apache.log4j.SimpleLayout\n";
        fs::write(cluster.path("conf/log4j.properties"), logging).unwrap();
        let java_home = format!("export JAVA_HOME={:?}\n", cluster.java_home);
        fs::write(cluster.path("conf/hadoop-env.sh"), java_home).unwrap();
        cluster.configure(site);
        cluster
    }

    /// Adds to `core-site.xml`, where later values win.
    pub fn set(&mut self, core: &[(&str, &str)]) {
        let owned = core.iter().map(|&(key, value)| (key.into(), value.into()));
        self.core.extend(owned);
        let all = Vec::from_iter(self.core.iter().map(|(key, value)| (&**key, &**value)));
        write_site(&self.path("conf/core-site.xml"), &all);
    }

    /// Writes `yarn-site.xml` anew.
    pub fn configure(&self, site: &[(&str, &str)]) {
        let class_path = self.class_path().replace(':', ",");
        let places = [
            ("yarn.resourcemanager.hostname", "localhost"),
            ("yarn.nodemanager.hostname", "localhost"),
            ("yarn.nodemanager.log-dirs", "${hadoop.tmp.dir}/userlogs"),
            (
                "yarn.node-attribute.fs-store.root-dir",
                "file://${hadoop.tmp.dir}/attributes",
            ),
            ("yarn.application.classpath", &class_path),
            // However full this machine's disk is.
            (
                "yarn.nodemanager.disk-health-checker.max-disk-utilization-per-disk-percentage",
                "100",
            ),
            // Clients would otherwise sit out each restart for 10 and 30 seconds.
            ("yarn.client.nodemanager-connect.retry-interval-ms", "200"),
            ("yarn.resourcemanager.connect.retry-interval.ms", "200"),
        ];
        write_site(&self.path("conf/yarn-site.xml"), &[&places, site].concat());
        self.include_core("yarn");
    }

    /// A Kerberized cluster has all its settings in `core-site.xml`, which the other defaults would beat.
    fn include_core(&self, site: &str) {
        if self.realm.is_some() {
            let path = self.path(&format!("conf/{site}-site.xml"));
            let include =
                r#"><include xmlns="http://www.w3.org/2001/XInclude" href="core-site.xml"/>"#;
            fs::write(&path, read(&path).replacen('>', include, 1)).unwrap();
        }
    }

    /// Kills the ResourceManager, if it is running, and starts it.
    pub fn restart_resource_manager(&mut self) {
        self.resource_manager = None;
        self.resource_manager = Some(self.resource_manager(&[], &[8031, 8032]));
    }

    /// Starts one, and waits until it listens on `ports`.
    pub fn resource_manager(&self, arguments: &[&str], ports: &[u16]) -> Java {
        self.java("root", RESOURCE_MANAGER, arguments)
            .listens(ports)
    }

    pub fn stop_resource_manager(&mut self) {
        self.resource_manager = None;
    }

    /// Starts Hadoop's own NodeManager in `host`'s cgroups. Its default executor writes to none.
    pub fn node_manager(
        &self,
        host: &Sandbox,
        user: &str,
        jvm_options: &str,
        site: &[(&str, &str)],
    ) -> Java {
        let class = "org.apache.hadoop.yarn.server.nodemanager.NodeManager";
        let (mut command, log) = self.command_in(host.command("setpriv"), user, jvm_options, class);
        command.env("HADOOP_CONF_DIR", self.path("conf"));
        command.env("MALLOC_ARENA_MAX", "4");
        command.args(site.iter().map(|(key, value)| format!("-D{key}={value}")));
        Java {
            child: command.spawn().unwrap(),
            log,
        }
    }

    /// Runs a program of Hadoop's examples jar as `ann`, who has no account on this host.
    pub fn example(&self, arguments: &[&str]) -> Java {
        let (mut command, log) = self.command("root", "org.apache.hadoop.examples.ExampleDriver");
        Java {
            child: command
                .env("HADOOP_USER_NAME", "ann")
                .args(arguments)
                .spawn()
                .unwrap(),
            log,
        }
    }

    /// Runs a shell script in `shared`.
    pub fn shell(&self, script: &str) {
        self.client(Command::new("sh").args(["-ec", script]))
            .succeeds();
    }

    /// Runs `hadoop fs`.
    pub fn fs(&self, user: &str, arguments: &[&str]) -> String {
        self.java(user, "org.apache.hadoop.fs.FsShell", arguments)
            .succeeds()
    }

    /// Starts a program that runs a JVM of its own.
    pub fn client(&self, command: &mut Command) -> Java {
        let log = self.log_to_file(command, "client");
        Java {
            child: command
                .env("HADOOP_CONF_DIR", self.path("conf"))
                .spawn()
                .unwrap(),
            log,
        }
    }

    pub fn resource_manager_log(&self) -> String {
        self.resource_manager.as_ref().unwrap().output()
    }

    pub fn resource_manager_log_file(&self) -> PathBuf {
        self.resource_manager.as_ref().unwrap().log.clone()
    }

    /// `conf` holds the site files, `shared` is open to all, and `nm-local-dir` and `userlogs` are the node's.
    pub fn path(&self, name: &str) -> PathBuf {
        self.dir.path().join(name)
    }

    /// Runs one of the classes behind the `yarn` command, such as `NodeCLI`.
    pub fn yarn(&self, class: &str, arguments: &[&str]) -> String {
        self.java(
            "root",
            &format!("org.apache.hadoop.yarn.client.cli.{class}"),
            arguments,
        )
        .succeeds()
    }

    /// Submits DistributedShell, as the user that containers run as so that they can read its files.
    pub fn distributed_shell(&self, script: &str, arguments: &[&str]) -> Java {
        let jar = self
            .jars
            .join("hadoop-yarn-applications-distributedshell-3.4.2.jar");
        let file = self.path("shared/script.sh");
        fs::write(&file, script).unwrap();
        // Not `-shell_script`, whose launch threads race to rename the file.
        let command = format!("/bin/sh {}", file.display());
        let fixed = [
            "-jar",
            jar.to_str().unwrap(),
            "-shell_command",
            &command,
            "-master_memory",
            "512",
        ];
        self.java("nobody", SHELL_CLIENT, &[&fixed, arguments].concat())
    }

    /// Starts tests/hadoop/Master.java.
    pub fn master(&self) -> Master {
        self.master_as("root")
    }

    pub fn master_as(&self, user: &str) -> Master {
        let (mut command, log) = self.command(user, "Master");
        let mut child = command
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        Master {
            answers: BufReader::new(child.stdout.take().unwrap()),
            java: Java { child, log },
        }
    }

    /// The same, with an application that it is the master of.
    pub fn application(&self) -> Master {
        self.application_of("root")
    }

    pub fn application_of(&self, user: &str) -> Master {
        let mut master = self.master_as(user);
        master.sees("RUNNING");
        let id = master.ask(&["submit"]);
        assert!(id.starts_with("application_"), "{id}");
        master
    }

    fn class_path(&self) -> String {
        format!(
            "{}:{jars}:{jars}/*",
            self.path("conf").display(),
            jars = self.jars.display()
        )
    }

    /// Runs `yarn logs` as a person would, after `kinit`. Hadoop's HTTP client takes no keytab.
    pub fn yarn_logs_after_kinit(&self, user: &str, arguments: &[&str]) -> Java {
        let (keytab, cache) = (self.realm().keytab(user), format!("tickets-{user}"));
        self.shell(&format!(
            "kinit -c {cache} -kt {} {user}; chown {user} {cache}",
            keytab.display()
        ));
        let (mut command, log) = self.command(user, "org.apache.hadoop.yarn.client.cli.LogsCLI");
        command.env("KRB5CCNAME", self.path("shared").join(cache));
        Java {
            child: command.args(arguments).spawn().unwrap(),
            log,
        }
    }

    /// Runs a class as `user`.
    pub fn java(&self, user: &str, class: &str, arguments: &[&str]) -> Java {
        let (mut command, log) = self.command(user, class);
        Java {
            child: command.args(arguments).spawn().unwrap(),
            log,
        }
    }

    fn command(&self, user: &str, class: &str) -> (Command, PathBuf) {
        self.command_in(Command::new("setpriv"), user, QUICK_JVM, class)
    }

    fn command_in(
        &self,
        mut setpriv: Command,
        user: &str,
        options: &str,
        class: &str,
    ) -> (Command, PathBuf) {
        let account = nix::unistd::User::from_name(user).unwrap().unwrap();
        setpriv
            .args([
                format!("--reuid={}", account.uid),
                format!("--regid={}", account.gid),
            ])
            .args(["--clear-groups", "--pdeathsig=KILL"])
            .arg(self.java_home.join("bin/java"))
            .args([OPENS, "-XX:-UsePerfData"])
            .args(options.split_whitespace())
            .args(["-cp", &self.class_path()])
            .arg(format!(
                "-Djava.io.tmpdir={}",
                self.path("shared").display()
            ))
            .arg(format!("-Duser.home={}", self.path("shared").display()))
            .arg(class);
        if let Some(realm) = &self.realm {
            realm.log_in(&mut setpriv, user);
        }
        let log = self.log_to_file(&mut setpriv, class.rsplit('.').next().unwrap());
        (setpriv, log)
    }

    fn log_to_file(&self, command: &mut Command, name: &str) -> PathBuf {
        let log = tempfile::Builder::new()
            .prefix(name)
            .suffix(".log")
            .tempfile_in(self.dir.path());
        let (file, log) = log.unwrap().keep().unwrap();
        command
            .current_dir(self.path("shared"))
            .env("JAVA_HOME", &self.java_home)
            .stdin(Stdio::null());
        command.stdout(file.try_clone().unwrap()).stderr(file);
        log
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let logs = entries(self.path("userlogs"))
                .into_iter()
                .flat_map(entries)
                .flat_map(entries);
            let written = logs.filter(|log| {
                log.metadata()
                    .is_ok_and(|it| it.is_file() && (1..1 << 30).contains(&it.len()))
            });
            written.take(12).for_each(|log| show_end(&log, 12));
        }
    }
}

/// An ApplicationMaster that does as it is told.
pub struct Master {
    java: Java,
    answers: BufReader<ChildStdout>,
}

impl Master {
    pub fn ask(&mut self, words: &[&str]) -> String {
        writeln!(
            self.java.child.stdin.as_ref().unwrap(),
            "{}",
            words.join("\t")
        )
        .unwrap();
        let mut answer = String::new();
        assert_ne!(
            self.answers.read_line(&mut answer).unwrap(),
            0,
            "the ApplicationMaster ended"
        );
        answer.trim_end().into()
    }

    /// Waits until the ResourceManager's list of nodes holds `text`, and gives the list.
    #[track_caller]
    pub fn sees(&mut self, text: &str) -> String {
        let deadline = Instant::now() + Duration::from_secs(60);
        loop {
            let nodes = self.ask(&["nodes"]);
            if nodes.contains(text) {
                return nodes;
            }
            assert!(
                Instant::now() < deadline,
                "{text:?} never showed in {nodes:?}"
            );
            std::thread::sleep(Duration::from_millis(100));
        }
    }

    #[track_caller]
    pub fn allocate(&mut self, megabytes: u32) -> String {
        let id = self.ask(&["allocate", &megabytes.to_string(), "60000"]);
        assert!(id.starts_with("container_"), "{id}");
        id
    }

    /// Asks for a container of 64 MB, or the scheduler's minimum, and starts it.
    #[track_caller]
    pub fn launch(&mut self, command: &str, options: &[&str]) -> String {
        let id = self.allocate(64);
        assert_eq!(
            self.ask(&[&["start", &id, &format!("command={command}")], options].concat()),
            "ok"
        );
        id
    }

    /// The exit status and diagnostics that the ResourceManager passes on.
    #[track_caller]
    pub fn outcome(&mut self, id: &str) -> (i32, String) {
        let answer = self.ask(&["await", id]);
        let (status, diagnostics) = answer.split_once(' ').unwrap_or((&answer, ""));
        (
            status.parse().unwrap_or_else(|_| panic!("{id}: {answer}")),
            diagnostics.into(),
        )
    }
}
