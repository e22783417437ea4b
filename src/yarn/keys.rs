//! What becomes of each `yarn.nodemanager.*` key, and which settings keep nodeward from starting.

use anyhow::{Result, ensure};
use serde::Serialize;

use super::environment::{ADMIN_ENV, admin_env};
use crate::hadoop::conf::{Setting, SiteConfig};

const PREFIX: &str = "yarn.nodemanager.";
const FIX: &str = "keep the NodeManager on this cluster, or";

/// Keys that promise security or isolation: the one value that nodeward can keep, and what it lacks.
/// A leading `.` stands for [`PREFIX`].
#[rustfmt::skip]
const PROMISES: &[(&str, &str, &str)] = &[
    ("hadoop.security.sasl.mechanism", "DIGEST-MD5", "other SASL mechanisms"),
    ("hadoop.security.saslproperties.resolver.class", "org.apache.hadoop.security.SaslPropertiesResolver", "protection that depends on the client"),
    ("hadoop.security.secret-manager.key-generator.algorithm", "HmacSHA1", "other token algorithms"),
    (".amrmproxy.enabled", "false", "the AMRMProxy"),
    (".aux-services.manifest.enabled", "false", "a manifest of auxiliary services"),
    (".distributed-scheduling.enabled", "false", "distributed scheduling"),
    (".numa-awareness.enabled", "false", "NUMA binding"),
    (".pluggable-device-framework.enabled", "false", "device plug-ins"),
    (".resource-plugins", "yarn.io/gpu", "other resource plug-ins"),
    (".resource-plugins.gpu.allowed-gpu-devices", "auto", "keeping some GPUs from YARN"),
    (".resource.disk.enabled", "false", "disk limits"),
    (".resource.network.enabled", "false", "network limits"),
    (".runtime.linux.sandbox-mode", "disabled", "the Java sandbox"),
    (".runtime.linux.type", "default", "container images"),
];

/// Keys under [`PREFIX`], where `*` stands for any text.
const HONOURED: &str = "address admin-env* aux-services bind-host container-log-monitor.* \
    container-retry-minimum-interval-ms delete.debug-delay-sec disk-health-checker.enable \
    disk-health-checker.interval-ms disk-health-checker.disk-* disk-health-checker.m* env-whitelist force.path \
    health-checker.* hostname keytab principal linux-container-executor.cgroups.strict-resource-usage \
    linux-container-executor.nonsecure-mode.* local-dirs localizer.cache.target-size-mb \
    localizer.fetch.thread-count log-aggregation.compression-type log-dirs log.retain-seconds \
    node-attributes.provider* node-labels.provider* \
    opportunistic-containers-max-queue-length pmem-check-enabled remote-app-log-dir remote-app-log-dir-suffix \
    resource-type.* resource.count-logical-processors-as-cores resource.cpu-vcores \
    resource.detect-hardware-capabilities resource.memory-mb resource.memory.enabled resource.memory.enforced \
    resource.pcores-vcores-multiplier resource.percentage-physical-cpu-limit \
    resource.system-reserved-memory-mb sleep-delay-before-sigkill.ms user-home-dir webapp.address \
    webapp.https.address webapp.spnego-*";

#[rustfmt::skip]
const UNNECESSARY: &[(&str, &str)] = &[
    ("container-executor.class linux-container-executor.* resource.cpu.enabled container-executor.exit-code-file.*",
        "nodeward is the executor, and its limits need no switch"),
    ("container-monitor.* resource-monitor.* resource-calculator.class process-kill-wait.ms",
        "the kernel enforces the limits, with no polling"),
    ("runtime.linux.allowed-runtimes", "only the default runtime is here, and a container that asks for another is refused"),
    ("recovery.*", "recovery is always on, in node.state-dir"),
    ("resourcemanager.connect.*", "the node tries the ResourceManager for ever"),
    ("localizer.* container-localizer.* local-cache.*", "there is no localizer JVM, and caches are trimmed as applications end"),
    ("*thread-count *threads-count *threadpool-size-max containers-launcher.class disk-validator windows-*",
        "it tunes the NodeManager's own code"),
    ("aux-services.*", "mapreduce_shuffle is built in"),
    ("resource-plugins.gpu.path-* resource-plugins.gpu.discovery-* resource-plugins.fail-fast", "GPUs are found through NVML"),
    ("remote-app-log-dir-include-older", "only readers of logs use it"),
];

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Verdict {
    Honoured,
    Unnecessary,
    Unsupported,
}

#[derive(Debug, Serialize)]
pub struct Key {
    pub key: String,
    pub source: String,
    pub verdict: Verdict,
    /// Why it is unnecessary.
    pub reason: Option<&'static str>,
}

fn any_matches(patterns: &str, name: &str) -> bool {
    patterns
        .split_whitespace()
        .any(|pattern| match pattern.split_once('*') {
            Some((start, end)) => name.starts_with(start) && name.ends_with(end),
            None => pattern == name,
        })
}

/// Every `yarn.nodemanager.*` key that is set.
pub fn sort(site: &SiteConfig) -> Vec<Key> {
    let sorted = site.keys().filter_map(|key| {
        let name = key.strip_prefix(PREFIX)?;
        let promised = PROMISES
            .iter()
            .any(|(it, ..)| it.strip_prefix('.') == Some(name));
        let (verdict, reason) = match UNNECESSARY.iter().find(|(it, _)| any_matches(it, name)) {
            _ if promised || any_matches(HONOURED, name) => (Verdict::Honoured, None),
            Some((_, reason)) => (Verdict::Unnecessary, Some(*reason)),
            None => (Verdict::Unsupported, None),
        };
        Some(Key {
            key: key.into(),
            source: site.get(key)?.source,
            verdict,
            reason,
        })
    });
    sorted.collect()
}

pub fn refuse_broken_promises(site: &SiteConfig) -> Result<()> {
    for (key, kept, lacking) in PROMISES {
        let key = key
            .strip_prefix('.')
            .map_or(key.to_string(), |name| format!("{PREFIX}{name}"));
        let Setting { value, source } = site.get_or(&key, kept);
        ensure!(
            value.is_empty() || value.eq_ignore_ascii_case(kept),
            "{source}: {key} is {value:?}, and nodeward does not support {lacking}; {FIX} set it to {kept}"
        );
    }
    refuse_other_runtimes(site)
}

/// Besides `runtime.linux.type`, these settings put containers that ask for nothing into a runtime
/// other than the default. Here they would run bare on the host.
fn refuse_other_runtimes(site: &SiteConfig) -> Result<()> {
    const VARIABLE: &str = "YARN_CONTAINER_RUNTIME_TYPE";
    let imposed = admin_env(site).filter(|(name, _)| name == VARIABLE).last();
    if let Some((_, Setting { value, source })) = imposed {
        ensure!(
            ["", "default"].contains(&&*value),
            "{source}: {ADMIN_ENV} sets {VARIABLE} to {value:?}, and nodeward does not support container images; \
             {FIX} take that variable out"
        );
    }

    let key = format!("{PREFIX}runtime.linux.allowed-runtimes");
    let (allowed, source) = (site.list_or(&key, "default"), site.get_or(&key, "").source);
    ensure!(
        allowed.iter().any(|it| it.eq_ignore_ascii_case("default")),
        "{source}: {key} forbids the default runtime, and nodeward has no other; {FIX} add default"
    );
    for runtime in allowed {
        // A plug-in takes whichever containers it likes.
        ensure!(
            ["default", "docker", "runc", "javasandbox"].contains(&&*runtime.to_lowercase()),
            "{source}: {key} names {runtime}, and nodeward does not support runtime plug-ins; {FIX} take it out"
        );
    }

    let key = format!("{PREFIX}container-executor.class");
    let Setting { value, source } = site.get_or(&key, "");
    let class = value.trim_start_matches("org.apache.hadoop.yarn.server.nodemanager.");
    ensure!(
        ["", "DefaultContainerExecutor", "LinuxContainerExecutor"].contains(&class),
        "{source}: {key} is {value:?}, and nodeward cannot isolate containers as that class may; {FIX} remove the key"
    );
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_setting_that_picks_another_runtime_is_passed_over() {
        let (variable, allowed, executor) = (
            "admin-env.YARN_CONTAINER_RUNTIME_TYPE",
            "runtime.linux.allowed-runtimes",
            "container-executor.class",
        );
        let class =
            |name| format!("org.apache.hadoop.yarn.server.nodemanager.{name}ContainerExecutor");
        for (name, value, starts) in [
            ("admin-env", "YARN_CONTAINER_RUNTIME_TYPE=docker", false),
            (
                "admin-env",
                "A=it's,YARN_CONTAINER_RUNTIME_TYPE=runc",
                false,
            ),
            ("admin-env", "YARN_CONTAINER_RUNTIME_TYPE=$CHOICE", false),
            ("admin-env", "YARN_CONTAINER_RUNTIME_TYPE=default", true),
            ("admin-env", "YARN_CONTAINER_RUNTIME_DOCKER_IMAGE=a", true),
            (variable, "docker", false),
            (allowed, "docker", false),
            (allowed, "default,singularity", false),
            (allowed, "DEFAULT, docker,runc,javasandbox", true),
            (executor, &class("Docker"), false),
            (executor, &class("Linux"), true),
            (executor, &class("Default"), true),
        ] {
            let site = SiteConfig::of(&[(&format!("{PREFIX}{name}"), value)]);
            let refusal = refuse_broken_promises(&site).err();
            assert_eq!(refusal.is_none(), starts, "{name} = {value}");
            assert!(refusal.is_none_or(|it| it.to_string().starts_with("yarn-site.xml:1: yarn.")));
        }
    }

    #[test]
    fn each_key_of_the_nodemanagers_gets_a_verdict() {
        let site = SiteConfig::of(&[
            ("yarn.nodemanager.delete.thread-count", "9"),
            ("yarn.nodemanager.localizer.fetch.thread-count", "9"),
            ("yarn.nodemanager.vmem-pmem-ratio", "3"),
            ("yarn.resourcemanager.hostname", "rm"),
        ]);
        let verdicts: Vec<_> = sort(&site).iter().map(|key| key.verdict).collect();
        assert_eq!(
            verdicts,
            [
                Verdict::Unnecessary,
                Verdict::Honoured,
                Verdict::Unsupported
            ]
        );
    }
}
