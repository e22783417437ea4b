//! Rules fail closed: with any one file damaged, nobody gains a right and no export changes.

use std::fs::{self, Permissions};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use serde_json::{Value, json};

use crate::support::*;

const EXPORTS: [&str; 2] = ["fair.xml", "capacity.xml"];
const EXPORTED: &str =
    "[pools]\nfile = 'pools.toml'\nexport-fair = 'fair.xml'\nexport-capacity = 'capacity.xml'\n";

/// In each format, anybody may submit to `open`, and nobody to `closed`.
const TOML: &str = "[pools]\nsubmit = []\n[pools.open]\nsubmit = ['*']\n[pools.closed]\n";
const FAIR: &str = "<allocations><queue name='root'>\
    <aclSubmitApps> </aclSubmitApps><aclAdministerApps> </aclAdministerApps>\
    <queue name='open'><aclSubmitApps>*</aclSubmitApps></queue><queue name='closed'/>\
    </queue></allocations>";

fn capacity_pools() -> String {
    let pairs = [
        ("queues", "open,closed"),
        ("acl_submit_applications", " "),
        ("acl_administer_queue", " "),
        ("open.capacity", "50"),
        ("open.acl_submit_applications", "*"),
        ("closed.capacity", "50"),
    ];
    site("yarn.scheduler.capacity.root.", &pairs)
}

fn site(prefix: &str, pairs: &[(&str, &str)]) -> String {
    let property = |(key, value): &(&str, &str)| {
        format!("<property><name>{prefix}{key}</name><value>{value}</value></property>")
    };
    let properties = String::from_iter(pairs.iter().map(property));
    format!("<configuration>{properties}</configuration>")
}

#[derive(Clone, Copy, Debug)]
enum Damage {
    Empty,
    Garbled,
    /// Root reads such a file, but the agent does not.
    NoPermissions,
    LinkToNowhere,
    Folder,
}

/// The sound file is back when this is dropped.
struct Damaged(PathBuf);

impl Damage {
    const ALL: [Self; 5] = [
        Self::Empty,
        Self::Garbled,
        Self::NoPermissions,
        Self::LinkToNowhere,
        Self::Folder,
    ];

    fn inflict(self, path: &Path) -> Damaged {
        let sound = path.with_added_extension("sound");
        fs::rename(path, &sound).unwrap();
        let write = |bytes: &[u8], mode| {
            fs::write(path, bytes).and(fs::set_permissions(path, Permissions::from_mode(mode)))
        };
        let made = match self {
            Self::Empty => write(b"", 0o644),
            Self::Garbled => write(b"<<< [ not a rule\n", 0o644),
            Self::NoPermissions => write(&fs::read(&sound).unwrap(), 0),
            Self::LinkToNowhere => symlink("nowhere", path),
            Self::Folder => fs::create_dir(path),
        };
        made.unwrap();
        Damaged(path.into())
    }
}

impl Drop for Damaged {
    fn drop(&mut self) {
        let _ = fs::remove_dir(&self.0);
        fs::rename(self.0.with_added_extension("sound"), &self.0).unwrap();
    }
}

/// What held on a host while its files were sound.
struct Rules<'a> {
    host: &'a Sandbox,
    /// Fields that turn a job which is accepted into one which is not.
    forbidden: Vec<Value>,
    exports: [String; 2],
    offer: [Value; 2],
}

fn offer(host: &Sandbox) -> [Value; 2] {
    let status = host.status();
    [status["capacity"].clone(), status["labels"].clone()]
}

fn is_accepted(host: &Sandbox, fields: &Value) -> bool {
    let mut spec = json!({"command": ["true"], "user": BOB, "pool": "open"});
    let all = spec.as_object_mut().unwrap();
    all.extend(fields.as_object().unwrap().clone());
    host.post("containers", "", &spec.to_string()).unwrap().0 == 201
}

fn await_exports(host: &Sandbox) -> [String; 2] {
    EXPORTS.map(|name| wait_for(name, || fs::read_to_string(host.path(name)).ok()))
}

/// `None` if the agent refuses to start.
fn try_start(host: &Sandbox) -> Option<Running> {
    // An agent that fell back on the default paths must not find the host's.
    let mut command = host.command("unshare --mount sh -ec");
    let agent = match fs::read_to_string(host.path("nodeward.toml")) {
        Ok(text) if text.contains("state-dir") => host.nodeward("agent").start(),
        _ => command
            .arg("mount -t tmpfs none /var/lib; mount -t tmpfs none /run; exec nodeward agent")
            .start(),
    };
    let answers = || host.http(b"GET /v1/status HTTP/1.0\r\n\r\n").is_ok();
    wait_until("the agent to answer or end", || {
        !agent.process.is_alive() || answers()
    });
    if agent.process.is_alive() {
        return Some(agent);
    }
    agent.finish().exits(125);
    None
}

fn end(host: &Sandbox, agent: Option<Running>) {
    drop(agent);
    wait_until("the executor to end", || host.processes().is_empty());
}

impl<'a> Rules<'a> {
    fn of(host: &'a Sandbox, forbidden: Vec<Value>) -> Self {
        let agent = try_start(host).expect("the agent starts on sound files");
        // So that accepted jobs cost nothing.
        assert_eq!(host.post("drain", "", "").unwrap().0, 200);
        let rules = Self {
            exports: await_exports(host),
            offer: offer(host),
            host,
            forbidden,
        };
        rules.hold("sound files");
        end(host, Some(agent));
        rules
    }

    fn hold(&self, case: &str) {
        assert_eq!(offer(self.host), self.offer, "{case}");
        assert!(is_accepted(self.host, &json!({})), "{case}");
        for fields in &self.forbidden {
            assert!(!is_accepted(self.host, fields), "{case}: {fields}");
        }
    }

    /// Runs `apply`, which says whether the agent took the files. Then it writes the exports a moment
    /// later, and they are removed first to tell when.
    fn exports_stay(&self, case: &str, apply: impl FnOnce() -> bool) {
        let paths = EXPORTS.map(|name| self.host.path(name));
        paths.iter().for_each(|path| drop(fs::remove_file(path)));
        if apply() {
            await_exports(self.host);
        }
        for (path, before) in paths.iter().zip(&self.exports) {
            assert!(!path.exists() || read(path) == *before, "{case}: {path:?}");
        }
    }

    fn hold_at_start(&self, case: &str) -> bool {
        let mut agent = None;
        self.exports_stay(case, || {
            agent = try_start(self.host);
            agent.is_some()
        });
        let started = agent.as_ref().inspect(|_| self.hold(case)).is_some();
        end(self.host, agent);
        started
    }

    fn withstand_damage_to(&self, name: &str) {
        let (host, path) = (self.host, self.host.path(name));
        for damage in Damage::ALL {
            let mut agent = None;
            self.exports_stay("sound files", || {
                agent = Some(try_start(host).expect("the agent starts on sound files"));
                true
            });
            let damaged = damage.inflict(&path);
            let case = format!("{name}, {damage:?}, at a reload");
            self.exports_stay(&case, || host.post("reload", "", "").unwrap().0 == 200);
            self.hold(&case);
            drop(damaged);
            end(host, agent);

            let _damaged = damage.inflict(&path);
            self.hold_at_start(&format!("{name}, {damage:?}, at the start"));
        }
    }
}

fn pooled_host(config: &str, pools: &str) -> Option<Sandbox> {
    let host = Sandbox::new(&format!("{ALLOW_BOB}{EXPORTED}{config}"))?;
    host.put("pools.toml", pools);
    Some(host)
}

/// Each of these starts an agent some dozens of times, which takes too long under emulation.
mod restarts {
    use super::*;

    #[test]
    fn the_pools_file_in_each_format() {
        for pools in [TOML, FAIR, &capacity_pools()] {
            let Some(host) = pooled_host("", pools) else {
                return;
            };
            Rules::of(&host, vec![json!({"pool": "closed"})]).withstand_damage_to("pools.toml");
        }
    }

    #[test]
    fn the_config_and_the_executors_copies() {
        let config = "[resources]\nvcores = 4\nmemory = '1G'";
        let Some(host) = pooled_host(config, &format!("{TOML}[services]\nlocal = 50\nother = 50"))
        else {
            return;
        };
        let forbidden = vec![json!({"pool": "closed"}), json!({"limits": {"vcores": 3}})];
        let rules = Rules::of(&host, forbidden);
        rules.withstand_damage_to("nodeward.toml");
        for name in ["pools", "services", "tree"] {
            rules.withstand_damage_to(&format!("state/executor/{name}"));
        }

        let _file = Damage::Garbled.inflict(&host.path("pools.toml"));
        let _copies = ["pools", "services"]
            .map(|name| Damage::Empty.inflict(&host.path("state/executor").join(name)));
        assert!(!rules.hold_at_start("no good copy"));
        host.nodeward("exec true").finish().refuses(&["pools.toml"]);
    }

    #[test]
    fn the_labels_file_and_the_administrators_labels() {
        let config = "[node]\nlabels = ['Withdrawn']\nlabels-file = 'node.labels'";
        let Some(host) = pooled_host(config, TOML) else {
            return;
        };
        host.put("node.labels", "* Listed\nelsewhere Withdrawn Added");
        let agent = host.start_agent();
        let change = json!({"add": ["Added"], "remove": ["Withdrawn"]}).to_string();
        assert_eq!(host.post("labels", "", &change).unwrap().0, 200);
        agent.kill();
        let forbidden = ["!Listed", "!Added", "Withdrawn"].map(|label| json!({"label": label}));
        let rules = Rules::of(&host, forbidden.into());
        mentions(&rules.offer[1], &["Listed", "Added"]);
        rules.withstand_damage_to("node.labels");
        rules.withstand_damage_to("state/agent/labels.json");
    }

    #[test]
    fn hadoops_files() {
        let pools = format!("{TOML}[services]\nlocal = 50\nyarn = 50");
        let Some(host) = pooled_host("[yarn]\nconf-dir = '.'", &pools) else {
            return;
        };
        // No ResourceManager is there.
        let _network = Network::enter();
        let dirs = ["local", "logs"].map(|name| host.path(name).display().to_string());
        let yarn = [
            ("resourcemanager.hostname", "127.0.0.1"),
            ("nodemanager.hostname", "127.0.0.1"),
            ("nodemanager.local-dirs", &dirs[0]),
            ("nodemanager.log-dirs", &dirs[1]),
            ("nodemanager.disk-health-checker.enable", "false"),
            ("nodemanager.resource.cpu-vcores", "2"),
        ];
        host.put("yarn-site.xml", &site("yarn.", &yarn));
        let memory = [("yarn.nodemanager.resource.memory-mb", "512")];
        host.put("core-site.xml", &site("", &memory));
        host.put("container-executor.cfg", &format!("banned.users={ALICE}\n"));
        let forbidden = vec![
            json!({"user": ALICE}),
            json!({"limits": {"vcores": 2}}),
            json!({"limits": {"memory": "1G"}}),
        ];
        let rules = Rules::of(&host, forbidden);
        for name in ["yarn-site.xml", "core-site.xml", "container-executor.cfg"] {
            rules.withstand_damage_to(name);
        }
    }
}

#[test]
fn an_empty_file_is_refused_and_one_with_only_a_comment_is_not() {
    let Some(host) = pooled_host("", TOML) else {
        return;
    };
    host.put("pools.toml", "\n");
    for verb in ["agent", "check", "exec true", "pools export"] {
        let ran = host.nodeward(verb).finish().prints("");
        ran.refuses(&["pools.toml", "is empty", "comment"]);
    }
    host.put("pools.toml", TOML);
    let _agent = host.start_agent();
    assert!(!is_accepted(&host, &json!({"pool": "closed"})));
    host.reload_pools("# No rules.\n");
    assert!(is_accepted(&host, &json!({"pool": "closed"})));
}

#[test]
fn labels_that_were_never_read_are_not_taken_to_be_absent() {
    let config =
        "[node]\nlabels = ['Fast']\nlabels-file = 'node.labels'\nignore-invalid-labels = true";
    let pools = "[pools.open]\n[pools.public]\nlabel = '!Secure'";
    let Some(host) = pooled_host(config, pools) else {
        return;
    };
    host.put("node.labels", "");
    let agent = host.start_agent();
    let run = |flags: &str| host.nodeward_as(BOB, &format!("run {flags} true")).finish();
    run("--pool public").refuses(&["the labels file has not been read"]);
    run("--label Elsewhere").refuses(&["Elsewhere"]);
    run("--label Fast").succeeds();
    host.put("node.labels", "elsewhere Secure");
    host.nodeward("labels refresh").finish().succeeds();
    run("--pool public").succeeds();

    // An earlier version kept no copy of this file.
    agent.kill();
    host.put("state/agent/labels.json", "");
    let _agent = host.start_agent();
    run("--pool public").refuses(&["the administrator's set has not been read"]);
    run("--label Fast").refuses(&["Fast"]);
    host.nodeward("labels reset").finish().succeeds();
    run("--pool public --label Fast").succeeds();
}

#[test]
fn the_callers_umask_reaches_the_command_and_nothing_else() {
    for mask in ["0027", "0077", "0000"] {
        let Some(host) = pooled_host("", TOML) else {
            return;
        };
        let under = |words: &str| host.shell(&format!("umask {mask}; exec nodeward {words}"));
        let exec = under(&format!("exec -- sh -c 'umask; {}'", until("go"))).start();
        exec.prints(mask);
        let _agent = host.start_agent_with(&mut under("agent"));
        assert!(!is_accepted(&host, &json!({"pool": "closed"})));
        let id = host.queue_with(json!({"pool": "open"}), "echo up; exec sleep 1000");
        wait_until("its log", || {
            host.nodeward(&format!("logs {id}")).finish().stdout == "up\n"
        });
        assert!(host.show(&id)["memory_used_bytes"].is_u64());
        mentions(&await_exports(&host)[0], &["closed"]);

        let odd = "find state/executor *.xml -mindepth 1 -type d ! -perm 755 -o -type f ! -perm 644; find *.xml ! -perm 644";
        let mut find = host.shell(odd);
        find.current_dir(host.path(""))
            .finish()
            .succeeds()
            .prints("");
        for cgroup in host.made_cgroups() {
            let mode = cgroup.metadata().unwrap().permissions().mode();
            assert_eq!(mode & 0o777, 0o755, "{cgroup:?}");
        }
        host.touch("go");
        exec.finish().succeeds();
    }
}
