//! An unmodified ResourceManager, and Hadoop's own clients, in a network namespace that has only loopback.
//!
//! The test's thread enters the namespace, so whatever it starts afterwards is inside too.

mod clients;
mod java;
mod master;

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard, PoisonError};

use tempfile::TempDir;

use java::show_end;
pub use java::{Java, until};
pub use master::Master;

use super::network::Network;
use super::realm::{NODE, REALM, Realm};
use super::{Sandbox, entries, read};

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

    fn class_path(&self) -> String {
        format!(
            "{}:{jars}:{jars}/*",
            self.path("conf").display(),
            jars = self.jars.display()
        )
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
