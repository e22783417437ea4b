//! The packaged service under real systemd. These tests install into the guest that they run in.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::{Mutex, MutexGuard, PoisonError};

use rustix::process::Signal;
use serde_json::Value;
use tempfile::TempDir;

use crate::support::*;

const AGENT: &str = "nodeward.service";
const EXECUTOR: &str = "nodeward-executor.service";
const INSTALLED: &str = "/usr/bin/nodeward";
const CONFIG: &str = "/etc/nodeward/nodeward.toml";
const NOBODY: u32 = 65534;
const HALF: &str = "[resources]\nvcores = 8\npercentage-physical-cpu-limit = 50\n";

fn command(words: &str) -> Command {
    let mut words = words.split_whitespace();
    let mut command = Command::new(words.next().unwrap());
    command.args(words).stdin(Stdio::null()).current_dir("/");
    command.env_clear();
    command.env("PATH", "/usr/sbin:/usr/bin:/sbin:/bin");
    command
}

#[track_caller]
fn sh(words: &str) -> String {
    command(words).finish().succeeds().stdout.trim().into()
}

fn property(unit: &str, name: &str) -> String {
    sh(&format!("systemctl show --value -p {name} {unit}"))
}

fn main_process(unit: &str) -> Process {
    Process::at(property(unit, "MainPID").parse().unwrap())
}

fn show(id: &str) -> Value {
    let mut show = command(&format!("nodeward show --json {id}"));
    show.finish().json()
}

fn status() -> Value {
    command("nodeward status --json").finish().json()
}

/// The files that hold a job's limits and the node's, with their contents.
fn limits(job: &Process) -> Vec<(PathBuf, String)> {
    let files = match cgroup::is_v2() {
        true => ["cpu.max", "cpu.weight", "memory.max", "pids.max"],
        false => [
            "cpu.cfs_quota_us",
            "cpu.shares",
            "memory.limit_in_bytes",
            "pids.max",
        ],
    };
    let both = |file: &str| {
        let own = cgroup::of(job.pid, file.split('.').next().unwrap());
        let node = own.ancestors().find(|dir| dir.ends_with("capped")).unwrap();
        [own.join(file), node.join(file)].map(|path| (path.clone(), read(path).trim().into()))
    };
    files.into_iter().flat_map(both).collect()
}

/// The node's CPU quota in microseconds, as the kernel has it above this job.
fn node_quota(job: &Process) -> String {
    limits(job)[1].1.split(' ').next().unwrap().into()
}

/// The installed service, which one test has at a time.
struct Service {
    work: TempDir,
    _turns: (MutexGuard<'static, ()>, Turn),
}

/// A job that says "before", waits for [`Job::release`], says "after" and exits with `code`.
struct Job {
    id: String,
    code: i32,
    gate: PathBuf,
}

impl Service {
    fn turn() -> Option<Self> {
        static ONE_AT_A_TIME: Mutex<()> = Mutex::new(());
        needs(Need::Guest).then(|| {
            let guard = ONE_AT_A_TIME.lock().unwrap_or_else(PoisonError::into_inner);
            let work = TempDir::new_in("/opt").unwrap();
            fs::set_permissions(work.path(), fs::Permissions::from_mode(0o777)).unwrap();
            Self {
                work,
                _turns: (guard, Turn::shared()),
            }
        })
    }

    fn with(config: &str) -> Option<Self> {
        let service = Self::turn()?;
        if !Path::new(INSTALLED).exists() {
            command("dpkg -i")
                .arg(package("-1_", "deb"))
                .finish()
                .succeeds();
        }
        configure(config).succeeds();
        Some(service)
    }

    fn run(&self, flags: &str) -> Command {
        let mut run = command(&format!("nodeward run {flags}"));
        run.uid(NOBODY).gid(NOBODY).current_dir(self.work.path());
        run
    }

    fn gated(&self, code: i32) -> (String, PathBuf) {
        let gate = self.work.path().join(code.to_string());
        nix::unistd::mkfifo(&gate, nix::sys::stat::Mode::from_bits_truncate(0o644)).unwrap();
        (
            format!("echo before; read _ <{code}; echo after; exit {code}"),
            gate,
        )
    }

    fn submit(&self, flags: &str, code: i32) -> Job {
        let (script, gate) = self.gated(code);
        let run = self.run(&format!("--detach {flags}")).sh(&script).finish();
        let id = run.succeeds().stdout.trim().into();
        Job { id, code, gate }
    }
}

impl Drop for Service {
    fn drop(&mut self) {
        if std::thread::panicking() {
            // While a test is failing, each command shows its output.
            command("journalctl --no-pager -n 30 -u nodeward*").finish();
            let jobs = command("nodeward ps --json").finish().stdout;
            for job in serde_json::from_str::<Vec<Value>>(&jobs).unwrap_or_default() {
                command("nodeward kill").args(job["id"].as_str()).finish();
            }
        }
    }
}

fn configure(config: &str) -> Finished {
    fs::write(CONFIG, config).unwrap();
    command("systemctl reload nodeward").finish()
}

impl Job {
    fn process(&self) -> Process {
        Process::at(wait_for("the job to start", || show(&self.id)["pid"].as_i64()) as i32)
    }

    fn release(&self) {
        fs::write(&self.gate, "\n").unwrap();
    }

    #[track_caller]
    fn ends_as_it_should(&self) {
        let id = &self.id;
        command(&format!("nodeward wait {id}"))
            .finish()
            .exits(self.code);
        assert_eq!(sh(&format!("nodeward logs {id}")), "before\nafter");
    }
}

#[test]
fn the_recipe_keeps_logins_off_the_gpus_that_jobs_can_open() {
    let nvml = nvml::StandIn::new("2 3");
    let Some(service) = Service::with(&nvml.config()) else {
        return;
    };
    wait_until("the GPUs", || status()["capacity"]["gpus"] == 2);
    let work = service.work.path();
    nvml::make_nodes(work);
    fs::write(work.join("openable"), nvml::OPENABLE).unwrap();
    // For one user here, so that the other tests' sessions are left alone.
    sh("useradd --create-home --uid 1003 fenced");
    sh(
        "install -D -m 644 -t /run/systemd/system/user-1003.slice.d /usr/share/doc/nodeward/examples/no-gpus-at-login.conf",
    );
    sh("systemctl daemon-reload");
    let script = format!(
        "cd {}; sh openable | grep -c nvidia || :; script -qc true /dev/null
         nodeward run --gpu-id 1 -- sh openable",
        work.display()
    );
    let expected = format!("0\n{}", nvml::opens(&[3]));
    crate::rootless::login("fenced", &script)
        .succeeds()
        .prints(&expected);
}

#[test]
fn jobs_outlive_restarts_an_upgrade_and_crashes() {
    let Some(service) = Service::with(HALF) else {
        return;
    };
    assert_eq!(sh("systemctl is-enabled nodeward"), "enabled");
    let long = service.submit("--vcores 2 --strict --memory 64m --pids 33", 11);
    let unwatched = service.submit("", 12);
    let (script, attached_gate) = service.gated(13);
    let attached = service.run("").sh(&script).start();
    attached.prints("before");
    let queued = service.submit("--vcores 8", 14);
    let (process, unwatched_process) = (long.process(), unwatched.process());
    let before = limits(&process);
    for value in ["67108864", "33"] {
        assert!(before.iter().any(|(_, found)| found == value), "{before:?}");
    }
    let unharmed = |after: &str| {
        assert_eq!(long.process().pid, process.pid, "after {after}");
        assert_eq!(limits(&process), before, "after {after}");
    };

    for round in 0..10 {
        let units = [AGENT, EXECUTOR, "nodeward nodeward-executor"][round % 3];
        sh(&format!("systemctl restart {units}"));
    }
    unharmed("ten restarts");

    sh("systemctl daemon-reload");
    sh("systemd-run --wait -p CPUQuota=50% -p MemoryMax=50M true");
    unharmed("daemon-reload, and another unit's coming and going");

    let old = (
        [AGENT, EXECUTOR].map(main_process),
        sh(&format!("cksum {INSTALLED}")),
    );
    command("dpkg -i")
        .arg(package("-2_", "deb"))
        .finish()
        .succeeds();
    assert_ne!(sh(&format!("cksum {INSTALLED}")), old.1);
    assert!(!old.0.iter().any(Process::is_alive));
    assert_eq!(read(CONFIG), HALF);
    unharmed("the upgrade");

    for unit in [AGENT, EXECUTOR] {
        main_process(unit).kill();
    }
    unwatched.release();
    assert!(unwatched_process.ends());
    wait_until("systemd to start both again", || {
        [AGENT, EXECUTOR]
            .iter()
            .all(|unit| property(unit, "SubState") == "running")
    });
    unharmed("kill -9");

    assert_eq!(show(&queued.id)["state"], "queued");
    long.release();
    fs::write(attached_gate, "\n").unwrap();
    attached.finish().exits(13).prints("before\nafter\n");
    queued.process();
    queued.release();
    [long, unwatched, queued]
        .iter()
        .for_each(Job::ends_as_it_should);
}

#[test]
fn the_sandbox_holds_the_agent_and_spares_jobs() {
    let Some(service) = Service::with(HALF) else {
        return;
    };
    let rating = sh("systemd-analyze security --threshold=25 --no-pager nodeward");
    say(rating.lines().last().unwrap());

    let agent = main_process(AGENT);
    let confined = agent.details().status().unwrap();
    assert_eq!(
        (confined.seccomp, confined.nonewprivs, confined.capbnd),
        (Some(2), Some(1), Some(0))
    );
    assert_eq!(confined.euid.to_string(), sh("id -u nodeward"));
    assert_ne!(property(AGENT, "WatchdogTimestampMonotonic"), "0");
    assert!(sh("journalctl -o cat -p notice -u nodeward").contains("serving on /run/nodeward"));

    let job = service.submit("", 0);
    let process = job.process();
    let free = process.details().status().unwrap();
    assert_eq!(
        (free.seccomp, free.nonewprivs, free.euid),
        (Some(0), Some(0), NOBODY)
    );
    let mounts = |pid: i32| fs::read_link(format!("/proc/{pid}/ns/mnt")).unwrap();
    assert_eq!(mounts(process.pid), mounts(1));
    assert_ne!(mounts(agent.pid), mounts(1));
    let score = |process: &Process| process.details().oom_score_adj().unwrap();
    assert_eq!(
        [&agent, &main_process(EXECUTOR), &process.parent()].map(score),
        [-900; 3]
    );
    assert!(score(&process) >= 0);
    job.release();
    job.ends_as_it_should();
}

#[test]
fn reload_reaches_running_jobs_and_a_removed_tree_is_rebuilt() {
    let Some(service) = Service::with(HALF) else {
        return;
    };
    let job = service.submit("", 1);
    let process = job.process();
    assert_eq!(node_quota(&process), "100000");
    configure(&HALF.replace("50", "75")).succeeds();
    assert_ne!(configure(&HALF.replace("50", "150")).status, 0);
    assert_eq!(node_quota(&process), "150000");
    assert!(
        status()["problems"]
            .to_string()
            .contains("the old one stays in force")
    );

    let dir = cgroup::of(process.pid, "cpu");
    let scope = dir
        .iter()
        .flat_map(|part| part.to_str())
        .find(|part| part.ends_with(".scope"));
    job.release();
    job.ends_as_it_should();
    sh(&format!("systemctl stop {}", scope.unwrap()));

    let job = service.submit("", 2);
    let process = job.process();
    assert_eq!(node_quota(&process), "150000");
    sh("nodeward drain --deadline 0s --wait");
    assert!(!process.is_alive());
    sh("nodeward resume");
}

mod slow {
    use super::*;

    /// One key of AES-128 for `service/guest@R`.
    fn keytab(service: &str) -> Vec<u8> {
        let counted = |text: &str| [&(text.len() as u16).to_be_bytes(), text.as_bytes()].concat();
        let name = ["R", service, "guest"].map(counted).concat();
        let key = counted("sixteen bytes...");
        let entry = [
            &[0, 2],
            &name[..],
            &[0, 0, 0, 1, 0, 0, 0, 0, 1, 0, 17],
            &key,
        ]
        .concat();
        [&[5, 2], &(entry.len() as u32).to_be_bytes()[..], &entry].concat()
    }

    /// The guest has no KDC, so a login that has found its key gets as far as missing that.
    #[test]
    fn the_keytab_comes_from_a_credential_or_else_from_the_executor() {
        let Some(service) = Service::with(HALF) else {
            return;
        };
        let work = service.work.path();
        // Root takes no rules from a folder that everybody can write.
        fs::set_permissions(work, fs::Permissions::from_mode(0o755)).unwrap();
        let put = |path: &Path, bytes: &[u8], mode| {
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, bytes).unwrap();
            fs::set_permissions(path, fs::Permissions::from_mode(mode)).unwrap();
        };
        put(&work.join("bin/java"), b"", 0o755);
        put(&work.join("named"), &keytab("other"), 0o400);
        put(&work.join("handed"), &keytab("yarn"), 0o400);
        put(
            "/etc/krb5.conf".as_ref(),
            b"[libdefaults]\ndefault_realm = R\n[realms]\nR = {\nkdc = 127.0.0.1\n}\n",
            0o644,
        );
        hadoop::write_site(
            &work.join("yarn-site.xml"),
            &[
                ("hadoop.security.authentication", "kerberos"),
                ("yarn.nodemanager.bind-host", "127.0.0.1"),
                ("yarn.nodemanager.hostname", "guest"),
                (
                    "yarn.nodemanager.keytab",
                    work.join("named").to_str().unwrap(),
                ),
                ("yarn.nodemanager.principal", "yarn/_HOST@R"),
                ("yarn.resourcemanager.hostname", "localhost"),
                ("yarn.resourcemanager.principal", "rm/_HOST@R"),
            ],
        );
        let restart_to_hear = |words: &str| {
            sh("systemctl daemon-reload");
            sh("systemctl restart nodeward");
            let said = |it: &Value| it["yarn"]["detail"].to_string().contains("Kerberos");
            let link = wait_for("a login", || {
                Some(status()["schedulers"].take()).filter(said)
            });
            mentions(link, &[words]);
        };
        fs::write(
            CONFIG,
            format!("[yarn]\nconf-dir = {work:?}\nenv.JAVA_HOME = {work:?}\n"),
        )
        .unwrap();
        restart_to_hear("wrong keytab: it has no key for yarn/");

        let drop_in = Path::new("/run/systemd/system/nodeward.service.d/keytab.conf");
        let unit = format!(
            "[Service]\nLoadCredential=keytab:{}/handed\n",
            work.display()
        );
        put(drop_in, unit.as_bytes(), 0o644);
        restart_to_hear("the KDC cannot be reached");
        let mut cat = command("cat /run/credentials/nodeward.service/keytab");
        cat.uid(NOBODY)
            .gid(NOBODY)
            .finish()
            .exits(1)
            .says(&["Permission denied"]);

        fs::remove_file(drop_in).unwrap();
        fs::write(CONFIG, HALF).unwrap();
        sh("systemctl daemon-reload");
        sh("systemctl restart nodeward");
    }

    #[test]
    fn the_watchdog_replaces_an_agent_that_hangs() {
        let Some(service) = Service::with(HALF) else {
            return;
        };
        let job = service.submit("", 3);
        let (process, agent) = (job.process(), main_process(AGENT));
        agent.signal(Signal::STOP);
        assert!(agent.ends());
        wait_until("a new agent", || property(AGENT, "SubState") == "running");
        assert_eq!(job.process().pid, process.pid);
        job.release();
        job.ends_as_it_should();
    }

    #[test]
    fn a_job_outlives_a_change_from_the_deb_to_the_rpm() {
        let Some(service) = Service::with(HALF) else {
            return;
        };
        let job = service.submit("", 4);
        let process = job.process();
        sh("dpkg --purge nodeward");
        assert!(!Path::new(INSTALLED).exists() && !Path::new(CONFIG).exists());
        assert_eq!(property(EXECUTOR, "ActiveState"), "inactive");

        // Debian's rpm database does not know the guest's packages.
        command("rpm --install --nodeps")
            .arg(package("-1.", "rpm"))
            .finish()
            .succeeds();
        fs::write(CONFIG, HALF).unwrap();
        sh("systemctl enable --now nodeward");
        let old = [AGENT, EXECUTOR].map(main_process);
        command("rpm --upgrade --nodeps")
            .arg(package("-2.", "rpm"))
            .finish()
            .succeeds();
        assert!(!old.iter().any(Process::is_alive));
        assert_eq!(read(CONFIG), HALF);
        assert_eq!(job.process().pid, process.pid);
        job.release();
        job.ends_as_it_should();

        let agent = main_process(AGENT);
        sh("rpm --erase nodeward");
        assert!(!agent.is_alive() && !Path::new(INSTALLED).exists());
    }
}
