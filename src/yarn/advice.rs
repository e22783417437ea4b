//! What will behave differently from the NodeManager on these site files.

use std::collections::BTreeSet;
use std::os::unix::fs::MetadataExt;

use anyhow::Result;

use super::environment::Login;
use super::keys::Verdict;
use super::proto::{GPU, Url};
use super::settings::Settings;
use super::worker::SCHEMES;
use crate::config;
use crate::hadoop::conf::SiteConfig;
use crate::hadoop::keytab::Keytab;
use crate::hadoop::sasl::Protection;

pub fn differences(
    site: &SiteConfig,
    settings: &Settings,
    own: &config::Yarn,
    login: &Login,
) -> Result<Vec<String>> {
    let key = |name: &str| format!("yarn.nodemanager.{name}");
    let text = |name| site.get_or(&key(name), "").value;
    let mut notes = Vec::new();

    let had_executor = text("container-executor.class").ends_with("LinuxContainerExecutor");
    let had_cpu_cgroups = text("linux-container-executor.resources-handler.class")
        .ends_with("CgroupsLCEResourcesHandler")
        || site.flag_or(&key("resource.cpu.enabled"), false)?;
    if let Some(percentage) = site.get(&key("resource.percentage-physical-cpu-limit"))
        && percentage.value != "100"
        && !(had_executor && had_cpu_cgroups)
    {
        notes.push(format!(
            "{}: percentage-physical-cpu-limit is {}, which the NodeManager ignores on this config and nodeward enforces",
            percentage.source, percentage.value
        ));
    }
    if !settings.limits_memory {
        notes.push("pmem-check-enabled is false: a container over its memory is recorded and not killed; only the node's total is held".into());
    } else if !(had_executor && site.flag_or(&key("resource.memory.enabled"), false)?) {
        notes.push("the kernel holds each container to its memory, which the NodeManager does loosely or not at all on this config".into());
    }
    if !had_executor {
        let user = own.user_for("their submitter");
        notes.push(format!(
            "containers run as {user}, and not as the daemon's user"
        ));
    }

    if settings.kerberos.is_none() && settings.protections != [Protection::Authentication] {
        notes.push("without Kerberos, hadoop.rpc.protection covers only the container port: calls to the ResourceManager and to HDFS go in the clear, as in Hadoop".into());
    }
    for keytab in BTreeSet::from_iter(Keytab::ALL.iter().filter_map(|it| it.path(site))) {
        if keytab.metadata().is_ok_and(|it| it.mode() & 0o004 != 0) {
            notes.push(format!(
                "every container may be able to read the keytab: `chmod o= {}`",
                keytab.display()
            ));
        }
    }
    if site
        .get_or("yarn.http.policy", "")
        .value
        .eq_ignore_ascii_case("HTTP_AND_HTTPS")
    {
        notes.push(
            "yarn.http.policy is HTTP_AND_HTTPS, which for YARN means no TLS: write HTTPS_ONLY"
                .into(),
        );
    }
    let logs = settings.web.warning(settings.kerberos.is_some(), own);
    notes.extend(logs.map(String::from));

    for service in site.list_or(&key("aux-services"), "") {
        if own.unserved_aux_services.contains(&service) && service != super::SHUFFLE {
            notes.push(format!("the auxiliary service {service} is not served: a container that needs it is refused"));
        }
    }
    let file_system = site.get_or("fs.defaultFS", "file:///").value;
    if Url::parse(&file_system).is_some_and(|url| !SCHEMES.contains(&&*url.scheme)) {
        notes.push(format!("fs.defaultFS is {file_system}, for which nodeward has no client: a container with a resource there is refused"));
    }
    if [
        "hadoop.security.key.provider.path",
        "dfs.encryption.key.provider.uri",
    ]
    .iter()
    .any(|key| site.get(key).is_some())
    {
        notes.push("nodeward has no KMS client: resources and aggregated logs cannot be in an HDFS encryption zone".into());
    }
    if site.flag_or("yarn.timeline-service.enabled", false)?
        && ["version", "versions"]
            .iter()
            .flat_map(|name| site.list_or(&format!("yarn.timeline-service.{name}"), ""))
            .any(|version| version.starts_with('2'))
    {
        notes.push("there is no timeline service v2 collector: applications whose master runs here publish nothing to it".into());
    }
    if site.flag_or("yarn.sharedcache.enabled", false)? {
        notes.push("there is no uploader for the shared cache: resources that are localized here are not added to it".into());
    }
    let handler = text("aux-services.mapreduce_shuffle.class");
    if !["", "org.apache.hadoop.mapred.ShuffleHandler"].contains(&&*handler) {
        notes.push(format!("mapreduce_shuffle is served as Hadoop's own ShuffleHandler serves it, and not by {handler}"));
    }
    if settings.offers_gpus
        && !site
            .list_or("yarn.resource-types", "")
            .iter()
            .any(|name| name == GPU)
    {
        notes.push(format!("the ResourceManager ignores this node's GPUs unless yarn.resource-types in its resource-types.xml names {GPU}; this host's files do not"));
    }
    if site.get(&key("log-dirs")).is_none()
        && login.get("HADOOP_LOG_DIR") != std::env::var("HADOOP_LOG_DIR").ok()
    {
        notes.push("the HADOOP_LOG_DIR of Hadoop's scripts does not place containers' logs: set yarn.nodemanager.log-dirs".into());
    }
    for key in settings
        .keys
        .iter()
        .filter(|key| key.verdict == Verdict::Unsupported)
    {
        notes.push(format!(
            "{}: {} is unsupported, and has no effect",
            key.source, key.key
        ));
    }
    Ok(notes)
}
