//! What the site files say about being a node.

use std::collections::BTreeMap;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use krabka_java_regex::JavaPattern;

use super::environment::{HostEnvironment, Login};
use super::keys::{self, Key};
use super::proto::{Amount, GPU, Url};
use super::web::Web;
use super::worker::Aggregation;
use super::{SHUFFLE, advice, kerberos};
use crate::config;
use crate::hadoop::conf::{Setting, SiteConfig};
use crate::hadoop::policy::Policy;
use crate::hadoop::sasl::Protection;
use crate::hadoop::ssl;

const PROTECTION: &str = "hadoop.rpc.protection";
const OTHER_FILES: [&str; 5] = [
    "hdfs-site.xml",
    "mapred-site.xml",
    "hadoop-policy.xml",
    "resource-types.xml",
    "node-resources.xml",
];
/// The keys that an HDFS client reads. Others may hold secrets, and workers run as the users.
const HDFS_KEYS: [&str; 8] = [
    "dfs.",
    "fs.defaultFS",
    "fs.permissions.",
    "fs.viewfs.",
    "hadoop.rpc.",
    "hadoop.security.authentication",
    "hadoop.security.token.service.use_ip",
    "ipc.client.",
];

pub(super) fn hdfs(site: &SiteConfig) -> BTreeMap<String, String> {
    let left_out = match site.kerberos() {
        Ok(Some(_)) => "ipc.client.fallback-to-simple-auth-allowed",
        // There is no SASL with HDFS then, and the library would refuse to go unprotected.
        _ => PROTECTION,
    };
    let applies = |key: &&str| *key != left_out;
    let keys = site
        .keys()
        .filter(applies)
        .filter(|key| HDFS_KEYS.iter().any(|start| key.starts_with(start)));
    let pairs = keys.filter_map(|key| Some((key.to_owned(), site.get(key)?.value)));
    pairs.filter(|(_, value)| !value.is_empty()).collect()
}

#[derive(Clone, Debug, PartialEq)]
pub struct Address {
    pub host: String,
    pub port: u16,
}

pub struct Settings {
    /// Each ResourceManager's tracker address.
    pub trackers: Vec<Address>,
    pub kerberos: Option<kerberos::Settings>,
    /// What RPC may be protected with, in order of preference.
    pub protections: Vec<Protection>,
    /// Who may use the container protocol, unless everybody with a token may.
    pub policy: Option<Policy>,
    /// Where to listen. Here and below, port 0 means any, chosen once.
    pub bind: Address,
    pub web: Web,
    pub tls: ssl::Uses,
    pub shuffle: Option<Address>,
    pub shuffle_keep_alive: bool,
    /// Where a NodeManager on these files listens, and nodeward does not.
    pub localizer: Address,
    /// The name that the site files give this node, unless they give only a wildcard.
    pub hostname: Option<String>,
    /// The least memory and vcores that the ResourceManager lets a node register with.
    pub minimum: (i64, i32),
    pub offers_gpus: bool,
    /// The cluster's own resource types, which are counted and not enforced.
    pub other_resources: Vec<Amount>,
    pub limits_memory: bool,
    pub opportunistic_queue: i32,
    /// `None` for Hadoop's default, which is not worth the engine's memory.
    user_pattern: Option<JavaPattern>,
    /// Whether the ResourceManager takes running containers back after it has restarted.
    pub preserves_work: bool,
    pub grace: Duration,
    pub least_retry_pause: Duration,
    /// How long the files of an ended application stay, for debugging.
    pub keep_files: Duration,
    pub keep_logs: Duration,
    pub log_limits: Option<LogLimits>,
    pub aggregation: Option<Aggregation>,
    pub cache_bytes: u64,
    pub downloads_at_once: usize,
    pub hdfs: BTreeMap<String, String>,
    pub environment: HostEnvironment,
    /// Why no Java application could run here.
    pub lacks_java: Option<String>,
    pub keys: Vec<Key>,
    /// What will work differently from the NodeManager, one sentence each.
    pub warnings: Vec<String>,
}

pub struct LogLimits {
    pub interval: Duration,
    pub directory_bytes: u64,
    pub total_bytes: u64,
}

impl Settings {
    pub fn load(conf_dir: &Path, own: &config::Yarn) -> Result<Settings> {
        let site = SiteConfig::load_with(conf_dir, &OTHER_FILES)?;
        Settings::of(&site, own, &Login::read(conf_dir, &own.env)?)
    }

    /// Each TCP port that the agent opens, and what for.
    pub fn ports(&self) -> Vec<String> {
        let ports = [
            (Some(&self.bind), "YARN's ApplicationMasters"),
            (Some(&self.web.bind), "YARN's pages, logs and REST API"),
            (self.shuffle.as_ref(), SHUFFLE),
        ];
        let open = ports
            .into_iter()
            .filter_map(|(address, purpose)| Some(format!("{} for {purpose}", address?)));
        open.collect()
    }

    /// Whether `nonsecure-mode.user-pattern` lets this name submit.
    pub fn admits_name(&self, name: &str) -> bool {
        if let Some(pattern) = &self.user_pattern {
            return pattern.matches(name).unwrap_or(false);
        }
        let stem = name.trim_suffix('$');
        let is_plain = |c: char| c.is_ascii_alphanumeric() || "_.".contains(c);
        stem.starts_with(is_plain) && stem.chars().all(|c| is_plain(c) || "-@".contains(c))
    }

    fn of(site: &SiteConfig, own: &config::Yarn, login: &Login) -> Result<Settings> {
        keys::refuse_broken_promises(site)?;
        let kerberos = kerberos::Settings::of(site)?;
        ensure!(
            kerberos.is_none() || !own.limit_users,
            "under Kerberos containers run as their submitters, or they could read each other's tokens: \
             remove yarn.limit-users from nodeward.toml, and set hadoop.security.authentication in core-site.xml"
        );
        let key = |name: &str| format!("yarn.nodemanager.{name}");
        let text = |key: &str| site.get(key).map(|it| it.value).filter(|it| !it.is_empty());
        let number = |name, default: u64| site.parse_or(&key(name), default);
        let flag = |name, default| site.flag_or(&key(name), default);
        let seconds = |name, default: u32| {
            site.parse_or(&key(name), default)
                .map(|it| Duration::from_secs(it.into()))
        };
        let named = |name, port| address(site, &key(name), "${yarn.nodemanager.hostname}", port);
        let bound = |address: Address| Address {
            host: text(&key("bind-host")).unwrap_or(address.host),
            ..address
        };

        let rpc = named("address", 0)?;
        let shuffle = bound(Address {
            host: "0.0.0.0".into(),
            port: site.parse_or("mapreduce.shuffle.port", 13562)?,
        });
        let pattern_key = key("linux-container-executor.nonsecure-mode.user-pattern");
        let user_pattern = site.get(&pattern_key).map(|Setting { value, source }| {
            JavaPattern::compile(&value).with_context(|| {
                format!("{source}: {pattern_key} is not a Java regular expression")
            })
        });
        let log_limits = LogLimits {
            interval: Duration::from_millis(
                number("container-log-monitor.interval-ms", 60_000)?.max(100),
            ),
            directory_bytes: number("container-log-monitor.dir-size-limit-bytes", 1_000_000_000)?,
            total_bytes: number(
                "container-log-monitor.total-size-limit-bytes",
                10_000_000_000,
            )?,
        };
        let tls = ssl::Uses::of(site)?;
        let mut warnings = Vec::new();
        let mut settings = Settings {
            trackers: trackers(site)?,
            kerberos,
            protections: protections(site)?,
            policy: Policy::of(site, "security.containermanagement.protocol")?,
            hostname: Some(rpc.host.clone()).filter(|host| host != "0.0.0.0" && host != "::"),
            bind: bound(rpc),
            web: Web::of(site, tls.web, |name, port| named(name, port).map(bound))?,
            tls,
            shuffle: serves_shuffle(site, own)?.then_some(shuffle),
            shuffle_keep_alive: site
                .flag_or("mapreduce.shuffle.connection-keep-alive.enable", false)?,
            localizer: bound(named("localizer.address", 8040)?),
            minimum: (
                site.parse_or("yarn.scheduler.minimum-allocation-mb", 1024)?,
                site.parse_or("yarn.scheduler.minimum-allocation-vcores", 1)?,
            ),
            offers_gpus: text(&key("resource-plugins")).is_some(),
            other_resources: other_resources(site)?,
            limits_memory: flag("pmem-check-enabled", true)?
                || (flag("resource.memory.enabled", false)?
                    && flag("resource.memory.enforced", true)?),
            opportunistic_queue: site
                .parse_or(&key("opportunistic-containers-max-queue-length"), 0)?,
            user_pattern: user_pattern.transpose()?,
            preserves_work: site.flag_or(
                "yarn.resourcemanager.work-preserving-recovery.enabled",
                true,
            )?,
            grace: Duration::from_millis(number("sleep-delay-before-sigkill.ms", 250)?),
            least_retry_pause: Duration::from_millis(number(
                "container-retry-minimum-interval-ms",
                1000,
            )?),
            // -1 is for ever.
            keep_files: Duration::from_secs(
                site.parse_or(&key("delete.debug-delay-sec"), 0i32)?
                    .cast_unsigned()
                    .into(),
            ),
            keep_logs: seconds("log.retain-seconds", 10_800)?,
            log_limits: flag("container-log-monitor.enable", false)?.then_some(log_limits),
            aggregation: aggregation(site, &mut warnings)?,
            cache_bytes: number("localizer.cache.target-size-mb", 10_240)?.saturating_mul(1 << 20),
            downloads_at_once: number("localizer.fetch.thread-count", 4)?.clamp(1, 32) as usize,
            hdfs: hdfs(site),
            environment: HostEnvironment::new(site, |name| login.get(name)),
            lacks_java: login.lacks_java(),
            keys: keys::sort(site),
            warnings,
        };
        settings
            .warnings
            .extend(advice::differences(site, &settings, own, login)?);
        Ok(settings)
    }
}

fn protections(site: &SiteConfig) -> Result<Vec<Protection>> {
    let source = site.get_or(PROTECTION, "").source;
    let parse = |it: &String| {
        it.parse()
            .map_err(|fix| anyhow!("{source}: {PROTECTION} holds {it:?}; {fix}"))
    };
    match &site.list_or(PROTECTION, "")[..] {
        [] => Ok(vec![Protection::Authentication]),
        levels => levels.iter().map(parse).collect(),
    }
}

fn serves_shuffle(site: &SiteConfig, own: &config::Yarn) -> Result<bool> {
    let key = "yarn.nodemanager.aux-services";
    let services = site.list_or(key, "");
    for service in services.iter().filter(|&name| name != SHUFFLE) {
        ensure!(
            own.unserved_aux_services.contains(service),
            "{}: {key} names {service}, which nodeward does not have, so every container that needs it would fail here; \
             stop applications from using it (for Spark, set spark.shuffle.service.enabled=false), and then remove it \
             or set unserved-aux-services = [{service:?}] under [yarn] in nodeward.toml",
            site.get_or(key, "").source
        );
    }
    Ok(services.iter().any(|name| name == SHUFFLE))
}

fn other_resources(site: &SiteConfig) -> Result<Vec<Amount>> {
    let mut amounts = Vec::new();
    for key in site.keys() {
        let Some(name) = key.strip_prefix("yarn.nodemanager.resource-type.") else {
            continue;
        };
        let Setting { value, source } = site.get_or(key, "");
        ensure!(
            !["memory-mb", "memory", "vcores", GPU].contains(&name),
            "{source}: {key} is not counted that way here; remove it, and use the keys under yarn.nodemanager.resource or the GPU plug-in"
        );
        let number = value.trim_end_matches(char::is_alphabetic);
        amounts.push(Amount {
            name: name.into(),
            value: (number.trim().parse()).with_context(|| {
                format!("{source}: {key} is {value:?}; write a whole number, and perhaps a unit")
            })?,
            units: Some(value[number.len()..].into()),
        });
    }
    Ok(amounts)
}

fn aggregation(site: &SiteConfig, warnings: &mut Vec<String>) -> Result<Option<Aggregation>> {
    if !site.flag_or("yarn.log-aggregation-enable", false)? {
        return Ok(None);
    }
    let mut give_up = |why: String| {
        warnings.push(format!(
            "logs are not aggregated, and stay here for yarn.nodemanager.log.retain-seconds: {why}"
        ));
        Ok(None)
    };
    let formats = site.list_or("yarn.log-aggregation.file-formats", "TFile");
    let is_tfile = |name: &&String| {
        let class = site.get(&format!(
            "yarn.log-aggregation.file-controller.{name}.class"
        ));
        class.map_or(*name == "TFile", |class| {
            class.value.ends_with(".LogAggregationTFileController")
        })
    };
    let Some(format) = formats.iter().find(is_tfile) else {
        return give_up(
            "nodeward writes only TFile; add that to yarn.log-aggregation.file-formats".into(),
        );
    };
    let setting = |name: &str, default: &str, tail: &str| {
        let own = site.get(&format!("yarn.log-aggregation.{format}.{name}"));
        own.map_or_else(
            || {
                site.get_or(&format!("yarn.nodemanager.{name}"), default)
                    .value
                    + tail
            },
            |it| it.value,
        )
    };
    let directory = setting("remote-app-log-dir", "/tmp/logs", "");
    let on_default = || {
        let default = Url::parse(&site.get_or("fs.defaultFS", "file:///").value)?;
        Some(Url {
            path: directory.clone(),
            ..default
        })
    };
    let root = Url::parse(&directory).or_else(on_default);
    let Some(root) = root.filter(|url| {
        ["file", "hdfs", "viewfs"].contains(&&*url.scheme) && url.path.starts_with('/')
    }) else {
        return give_up(format!(
            "{directory} is not an absolute path on hdfs://, viewfs:// or file://"
        ));
    };
    if *format != formats[0] {
        warnings.push(format!(
            "logs are aggregated as {format}, since nodeward does not write {}",
            formats[0]
        ));
    }
    let compression = site
        .get_or("yarn.nodemanager.log-aggregation.compression-type", "none")
        .value;
    if !["none", "gz"].contains(&&*compression) {
        warnings.push(format!(
            "aggregated logs are compressed with gz, since nodeward lacks {compression}"
        ));
    }
    Ok(Some(Aggregation {
        root,
        suffix: setting(
            "remote-app-log-dir-suffix",
            "logs",
            &format!("-{}", format.to_lowercase()),
        ),
        gz: compression != "none",
    }))
}

impl std::fmt::Display for Address {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        match self.host.contains(':') {
            true => write!(f, "[{}]:{}", self.host, self.port),
            false => write!(f, "{}:{}", self.host, self.port),
        }
    }
}

fn address(site: &SiteConfig, key: &str, default_host: &str, default_port: u16) -> Result<Address> {
    let Setting { value, source } = site.get_or(key, default_host);
    let (host, port) = match value.rsplit_once(':') {
        Some((host, port)) if !value.ends_with(']') => (host, port.parse().ok()),
        _ => (&*value, Some(default_port)),
    };
    let host = host.trim_matches(['[', ']']);
    let is_name = !host.is_empty()
        && host
            .chars()
            .all(|c| c.is_ascii_alphanumeric() || ".-_:".contains(c));
    match port {
        Some(port) if is_name => Ok(Address {
            host: host.into(),
            port,
        }),
        _ => bail!(
            "{source}: {key} comes to {value:?}; write it as host:port, with every ${{variable}} set"
        ),
    }
}

fn trackers(site: &SiteConfig) -> Result<Vec<Address>> {
    let mut suffixes = vec![String::new()];
    if site.flag_or("yarn.resourcemanager.ha.enabled", false)? {
        let ids = site.list_or("yarn.resourcemanager.ha.rm-ids", "");
        ensure!(
            !ids.is_empty(),
            "yarn.resourcemanager.ha.enabled is on; list the ids in yarn.resourcemanager.ha.rm-ids"
        );
        suffixes = ids.iter().map(|id| format!(".{id}")).collect();
    }
    let tracker = |suffix| {
        let key = format!("yarn.resourcemanager.resource-tracker.address{suffix}");
        address(
            site,
            &key,
            &format!("${{yarn.resourcemanager.hostname{suffix}}}"),
            8031,
        )
    };
    suffixes.iter().map(tracker).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn settings(pairs: &[(&str, &str)]) -> Result<Settings> {
        Settings::of(
            &SiteConfig::of(pairs),
            &Default::default(),
            &Login::default(),
        )
    }

    #[test]
    fn an_empty_file_gives_hadoops_defaults() {
        let settings = settings(&[]).unwrap();
        assert_eq!(settings.trackers[0].to_string(), "0.0.0.0:8031");
        let names = ["ann.b@corp", "host$", "-a", "a b", "$"];
        assert_eq!(
            names.map(|it| settings.admits_name(it)),
            [true, true, false, false, false]
        );
        assert_eq!(
            (settings.bind.to_string(), settings.hostname),
            ("0.0.0.0:0".into(), None)
        );
    }

    #[test]
    fn the_user_pattern_is_javas() {
        let key = "yarn.nodemanager.linux-container-executor.nonsecure-mode.user-pattern";
        let settings = settings(&[(key, r"(?!root$)\p{Lower}+")]).unwrap();
        assert_eq!(
            ["ann", "root", "ann1"].map(|it| settings.admits_name(it)),
            [true, false, false]
        );
    }

    #[test]
    fn each_resource_manager_is_found_by_its_id() {
        let settings = settings(&[
            ("yarn.resourcemanager.ha.enabled", "true"),
            ("yarn.resourcemanager.ha.rm-ids", "a, b"),
            ("yarn.resourcemanager.hostname.a", "first"),
            ("yarn.resourcemanager.resource-tracker.address.b", "[::1]:9"),
        ]);
        let trackers: Vec<_> = settings
            .unwrap()
            .trackers
            .iter()
            .map(Address::to_string)
            .collect();
        assert_eq!(trackers, ["first:8031", "[::1]:9"]);
    }

    #[test]
    fn what_cannot_be_kept_stops_the_start() {
        for (key, value, cause) in [
            (
                "hadoop.security.authentication",
                "Kerberos",
                "set yarn.nodemanager.principal",
            ),
            (
                "hadoop.rpc.protection",
                "privacy,secrecy",
                "write authentication, integrity or privacy",
            ),
            (
                "yarn.nodemanager.runtime.linux.type",
                "docker",
                "container images",
            ),
            (
                "yarn.nodemanager.aux-services",
                "mapreduce_shuffle,spark_shuffle",
                "unserved-aux-services",
            ),
            (
                "yarn.nodemanager.resource-plugins",
                "yarn.io/fpga",
                "other resource plug-ins",
            ),
            ("yarn.nodemanager.address", "host:99999", "host:port"),
            ("yarn.nodemanager.log.retain-seconds", "3h", "invalid digit"),
        ] {
            let error = settings(&[(key, value)]).err().unwrap().to_string();
            assert!(
                error.starts_with("yarn-site.xml:1")
                    && error.contains(key)
                    && error.contains(cause),
                "{error}"
            );
        }
    }

    #[test]
    fn protection_is_as_listed_and_kerberos_shares_no_account() {
        let listed = settings(&[(PROTECTION, "Privacy, integrity")]).unwrap();
        assert_eq!(Protection::list(&listed.protections), "privacy,integrity");
        assert!(
            listed
                .warnings
                .iter()
                .any(|it| it.contains("without Kerberos"))
        );
        let shared = settings(&[
            ("hadoop.security.authentication", "kerberos"),
            ("yarn.nodemanager.principal", "nm/_HOST"),
            ("yarn.resourcemanager.principal", "rm/_HOST"),
        ]);
        assert!(shared.err().unwrap().to_string().contains("limit-users"));
    }

    #[test]
    fn logs_go_where_hadoop_looks_for_them() {
        let place = |pairs: &[(&str, &str)]| {
            let base = [
                ("yarn.log-aggregation-enable", "true"),
                ("fs.defaultFS", "hdfs://ns1"),
            ];
            let to = settings(&[&base, pairs].concat()).unwrap().aggregation?;
            Some(format!("{} {}", to.root, to.suffix))
        };
        let formats = "yarn.log-aggregation.file-formats";
        assert_eq!(place(&[]).unwrap(), "hdfs://ns1/tmp/logs logs-tfile");
        let own = [
            (formats, "IFile,TFile"),
            (
                "yarn.log-aggregation.TFile.remote-app-log-dir",
                "hdfs://nn:9/a",
            ),
        ];
        assert_eq!(place(&own).unwrap(), "hdfs://nn:9/a logs-tfile");
        assert_eq!(place(&[(formats, "IFile")]), None);
        assert_eq!(place(&[("fs.defaultFS", "s3a://bucket")]), None);
    }
}
