use std::collections::BTreeMap;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::Result;
use serde::Serialize;

use super::output::{Facts, Format, table};
use crate::capacity::Capacity;
use crate::cgroup::{CPU_PERIOD_US, Controller, Placement};
use crate::config::{Config, Isolation, Scope};
use crate::container::{Limits, OWN_FAILURE};
use crate::executor::state::AgentFolders;
use crate::executor::users::Identity;
use crate::executor::web_secrets;
use crate::hadoop::keytab::Keytab;
use crate::hadoop::sasl::Protection;
use crate::hardware::{Hardware, NvmeDisk, gpu, probe, xid};
use crate::units::{Size, counted, rounded};
use crate::yarn::{SignIn, Verdict};

#[derive(Serialize)]
struct Value {
    value: serde_json::Value,
    source: String,
}

#[derive(Default, Serialize)]
struct Report {
    ok: bool,
    config_files: Vec<PathBuf>,
    settings: BTreeMap<String, Value>,
    cgroup: serde_json::Value,
    capacity: serde_json::Value,
    cpu_limit_cores: f64,
    /// What holds, by resource.
    enforced: BTreeMap<&'static str, String>,
    /// The TCP ports that the agent opens.
    ports: Vec<String>,
    /// Each `yarn.nodemanager.*` key that is set, and what becomes of it.
    yarn_keys: Vec<crate::yarn::Key>,
    warnings: Vec<String>,
    /// Each of these keeps the agent from starting, or from joining its cluster.
    errors: Vec<String>,
}

pub fn main(format: Format, config: Option<&Path>) -> Result<i32> {
    let (scope, hosts) = (Scope::of_this_process(), Scope::System.config_file());
    if config.is_none() && scope == Scope::User && hosts.exists() {
        super::output::say(format_args!(
            "this checks an agent of your own; `sudo nodeward check` checks {}",
            hosts.display()
        ));
    }
    let report = examine(&Config::load(config, scope)?)?;
    format.print(&report, describe)?;
    Ok(if report.ok { 0 } else { OWN_FAILURE })
}

fn examine(config: &Config) -> Result<Report> {
    let agent = nix::unistd::geteuid().is_root().then(Identity::of_agent);
    crate::executor::require_trusted(config, agent.transpose()?.as_ref())?;
    let (placement, capacity) = crate::executor::tree::trial(config)?;
    let inventory = probe::ask(&config.gpu.nvml_library, None).inventory;
    let settings = config.values().into_iter().map(|(key, value)| {
        let source = config.source(&key).to_owned();
        (key, Value { value, source })
    });
    let mut report = Report {
        config_files: config.files.clone(),
        settings: settings.collect(),
        cgroup: serde_json::json!({"version": placement.root.version(), "layout": placement.layout}),
        capacity: serde_json::json!({"vcores": capacity.vcores, "memory_bytes": capacity.memory_bytes, "gpus": inventory.gpus.len()}),
        cpu_limit_cores: capacity.cpu_limit_cores,
        warnings: placement.warnings(),
        ..Report::default()
    };

    let swap = if placement.swap {
        "swap included"
    } else {
        "RAM only"
    };
    for (controller, promise) in [
        (
            Controller::Cpu,
            format!(
                "{}; {} vcores; period {} ms",
                capacity.cpu_limit_in_words(),
                capacity.vcores,
                CPU_PERIOD_US / 1000
            ),
        ),
        (
            Controller::Memory,
            format!(
                "{} for all containers together, {swap}",
                Size(capacity.memory_bytes)
            ),
        ),
        (
            Controller::Pids,
            format!(
                "{} for all containers together, {} for one that names no limit",
                capacity.pids,
                capacity.default_pids()
            ),
        ),
    ] {
        if placement.root.dir(controller).is_some() {
            report.enforced.insert(controller.name(), promise);
        }
    }
    let ram = crate::hardware::memory_bytes()?;
    if capacity.memory_bytes > ram {
        report.warnings.push(format!(
            "the memory capacity is more than the host's {} of RAM: lower resources.memory",
            Size(ram)
        ));
    }
    // Before root is dropped.
    let is_root = nix::unistd::geteuid().is_root();
    let agent = is_root.then(Identity::of_agent).transpose()?;
    let keytab = web_secrets::keytab(config, Keytab::Node, agent.as_ref());
    let web = WebSecrets::read(config, agent.as_ref());
    examine_gpus(&mut report, config, &placement, &inventory);
    examine_scratch(&mut report, config)?;
    examine_pools(&mut report, config, &capacity)?;
    examine_labels(&mut report, config, &inventory, agent.as_ref())?;
    report.errors.extend(
        placement
            .require_allowed(&config.cgroups)
            .err()
            .map(|error| error.to_string()),
    );
    if let Some(conf_dir) = &config.yarn.conf_dir {
        match crate::yarn::Settings::load(conf_dir, &config.yarn) {
            Ok(yarn) => {
                examine_kerberos(&mut report, config, &yarn, keytab)?;
                report.ports.extend(yarn.ports());
                web.examine(&mut report, config, &yarn)?;
                report.warnings.extend(yarn.warnings);
                report.errors.extend(yarn.lacks_java);
                report.yarn_keys = yarn.keys;
            }
            Err(error) => report.errors.push(format!("{error:#}")),
        }
    }
    let metrics = config.metrics.address.iter();
    (report.ports).extend(metrics.map(|address| format!("{address} for Prometheus's metrics")));
    report.ok = report.errors.is_empty();
    Ok(report)
}

fn is_denied(error: &anyhow::Error) -> bool {
    error.downcast_ref().map(std::io::Error::kind) == Some(std::io::ErrorKind::PermissionDenied)
}

fn examine_kerberos(
    report: &mut Report,
    config: &Config,
    yarn: &crate::yarn::Settings,
    keytab: Result<Vec<u8>>,
) -> Result<()> {
    let Some(kerberos) = &yarn.kerberos else {
        return Ok(());
    };
    if keytab.as_ref().is_err_and(is_denied) {
        report.warnings.push(
            "the Kerberos login was not tried, as this user cannot read the keytab: run as root"
                .into(),
        );
        return Ok(());
    }
    // Code that reads the network is never root.
    super::labels::drop_root()?;
    let (kerberos, node_name) = (
        kerberos.clone(),
        config.node.hostname.clone().or(yarn.hostname.clone()),
    );
    match crate::yarn::within_kdc_time(move || kerberos.log_in(&keytab?, node_name.as_deref()))
        .flatten()
    {
        Ok((_, principal)) => {
            let levels = Protection::list(&yarn.protections);
            report.enforced.insert(
                "kerberos",
                format!(
                    "logs in as {principal}; RPC with {levels}; containers run as their submitters"
                ),
            );
        }
        Err(error) => report
            .errors
            .push(format!("cannot log in to Kerberos: {error:#}")),
    }
    Ok(())
}

/// What came of the files that the executor would read for YARN's web and shuffle ports.
struct WebSecrets {
    tls: Option<anyhow::Error>,
    cookie: Option<anyhow::Error>,
    keytab: Result<Vec<u8>>,
}

impl WebSecrets {
    fn read(config: &Config, agent: Option<&Identity>) -> WebSecrets {
        WebSecrets {
            tls: web_secrets::tls(config, &[], agent).err(),
            cookie: web_secrets::cookie_secret(config, agent).err(),
            keytab: web_secrets::keytab(config, Keytab::Web, agent),
        }
    }

    fn examine(
        self,
        report: &mut Report,
        config: &Config,
        yarn: &crate::yarn::Settings,
    ) -> Result<()> {
        let note = |list: &mut Vec<String>, error: anyhow::Error| {
            let hint = if is_denied(&error) {
                "not checked; run this as root: "
            } else {
                ""
            };
            list.push(format!("{hint}{error:#}"));
        };
        match self.tls.filter(|_| yarn.tls.any()) {
            Some(error) if is_denied(&error) => note(&mut report.warnings, error),
            Some(error) => note(&mut report.errors, error),
            None => {}
        }
        if let SignIn::Kerberos(spnego) = &yarn.web.sign_in {
            let host = config.node.hostname.clone().or(yarn.hostname.clone());
            let host = host.map_or_else(crate::node::canonical_hostname, Ok)?;
            for error in [spnego.keys(self.keytab, &host).err(), self.cookie]
                .into_iter()
                .flatten()
            {
                note(&mut report.warnings, error);
            }
        }
        Ok(())
    }
}

fn examine_gpus(
    report: &mut Report,
    config: &Config,
    placement: &Placement,
    inventory: &gpu::Inventory,
) {
    report
        .warnings
        .extend(inventory.trouble().map(ToString::to_string));
    report
        .warnings
        .extend(inventory.unavailable.iter().map(ToString::to_string));
    if inventory.gpus.is_empty() {
        return;
    }
    let one_gpu = Limits {
        gpus: 1,
        ..Limits::default()
    };
    match (placement.refusal(&one_gpu, config.gpu.isolation), config.gpu.isolation) {
        (Some(refusal), _) => report.warnings.push(refusal),
        (None, Isolation::Advisory) => report.warnings.push("GPU isolation is advisory: a container that changes CUDA_VISIBLE_DEVICES can use any GPU".into()),
        (None, Isolation::Enforced) => drop(report.enforced.insert("gpus", "each container can open its own, and no other".into())),
    }
    report.warnings.extend(xid::logged().err().map(|error| {
        format!("the GPUs' hardware faults (Xids) go unseen, because /dev/kmsg cannot be read ({error}): run as root")
    }));
}

fn examine_scratch(report: &mut Report, config: &Config) -> Result<()> {
    if config.scratch.dirs.is_empty() {
        return Ok(());
    }
    let mut disks = Hardware::discover(Default::default())?.nvme;
    disks.retain(|disk| disk.local);
    disks.iter_mut().for_each(NvmeDisk::inspect);
    let filesystem = |path: &Path| path.metadata().map(|stat| stat.dev()).ok();
    let mounts = disks.iter().flat_map(|disk| &disk.mounts);
    let on_nvme = Vec::from_iter(mounts.map(|mount| filesystem(mount.path.as_ref())));
    let (mut seen, mut offers) = (Vec::new(), Vec::new());
    for dir in &config.scratch.dirs {
        let (shown, on) = (dir.display(), filesystem(dir));
        match crate::executor::scratch::room(dir) {
            Err(error) => report.warnings.push(format!("{error:#}")),
            Ok(_) if seen.contains(&on) => report.warnings.push(format!("{shown} is not used, because an earlier folder in scratch.dirs is on the same filesystem")),
            Ok(room) => {
                offers.push(format!("{} in {shown}", Size(room)));
                report.warnings.extend((!on_nvme.contains(&on)).then(|| format!("{shown} is not on a local NVMe disk; `nodeward discover` shows the mounts that are")));
            }
        }
        seen.push(on);
    }
    report.enforced.insert("scratch", offers.join(", "));
    Ok(())
}

fn examine_pools(report: &mut Report, config: &Config, capacity: &Capacity) -> Result<()> {
    report
        .warnings
        .extend(config.load_pools()?.into_iter().flat_map(|plan| plan.notes));
    if capacity.services.is_empty() {
        return Ok(());
    }
    let shares = capacity.services.iter().map(|(name, percent)| {
        let cores = counted(
            rounded(capacity.cpu_limit_cores * percent / 100.0, 3),
            "core",
        );
        format!(
            "{name} is sure of {cores}, and held to {}",
            Size(capacity.memory_of(name))
        )
    });
    report
        .enforced
        .insert("services", Vec::from_iter(shares).join("; "));
    let has_weights = |disk: std::fs::DirEntry| {
        let scheduler = std::fs::read_to_string(disk.path().join("queue/scheduler"));
        scheduler.is_ok_and(|names| names.contains("[bfq]") || names.contains("[cfq]"))
    };
    if !std::fs::read_dir("/sys/block")
        .into_iter()
        .flatten()
        .flatten()
        .any(has_weights)
    {
        report.warnings.push("no disk uses the BFQ scheduler, so the services' I/O weights hold only where io.cost is set up: write bfq to /sys/block/DISK/queue/scheduler".into());
    }
    Ok(())
}

fn examine_labels(
    report: &mut Report,
    config: &Config,
    inventory: &gpu::Inventory,
    agent: Option<&Identity>,
) -> Result<()> {
    if let Some(role) = config.role() {
        let hardware = crate::labels::hardware(&Hardware::discover(inventory.clone())?);
        report.errors.extend(role.misfit(&hardware));
    }
    let administered = match AgentFolders::open(&config.node.state_dir) {
        Ok(folders) => crate::node::administered(&folders.own),
        // No agent has run here yet.
        Err(_) => Ok(None),
    };
    let set = administered.as_ref().ok().and_then(Option::as_deref);
    report
        .warnings
        .extend(crate::node::label_notes(config, set));
    let kubeconfig = config
        .kubernetes
        .kubeconfig
        .as_deref()
        .map(|path| crate::executor::kubeconfig::read(path, agent));
    let failures = [
        administered.err(),
        super::labels::verify(config).err(),
        kubeconfig.and_then(Result::err),
    ];
    report.warnings.extend(
        failures
            .into_iter()
            .flatten()
            .map(|error| format!("{error:#}")),
    );
    Ok(())
}

fn describe(report: &Report) -> String {
    let row = |(key, Value { value, source }): (&String, &Value)| {
        [
            key.clone(),
            if value.is_null() {
                "-".into()
            } else {
                value.to_string()
            },
            source.clone(),
        ]
    };
    let mut rows = vec![["SETTING", "VALUE", "FROM"].map(String::from)];
    rows.extend(report.settings.iter().map(row));

    let mut facts = Facts::default();
    facts.add("cgroups", report.cgroup["layout"].as_str().unwrap_or(""));
    report
        .enforced
        .iter()
        .for_each(|(resource, promise)| facts.add(resource, promise));
    facts.add_each("port", &report.ports);
    facts.add_each(
        "ports",
        report
            .ports
            .is_empty()
            .then_some("none: no TCP port is opened"),
    );
    for key in report
        .yarn_keys
        .iter()
        .filter(|key| key.verdict != Verdict::Unsupported)
    {
        match key.reason {
            Some(reason) => facts.add("unnecessary", format!("{}: {reason}", key.key)),
            None => facts.add("honoured", &key.key),
        }
    }
    facts.add_each("warning", &report.warnings);
    facts.add_each("ERROR", &report.errors);
    facts.add(
        "result",
        if report.ok {
            "ok"
        } else {
            "nodeward will refuse to start, or not join its cluster"
        },
    );
    format!("{}\n{}", table(&rows, false), facts.text())
}
