use std::path::Path;

use anyhow::Result;
use serde::Serialize;

use super::output::{Facts, Format, listed};
use crate::cgroup::Ceiling;
use crate::config::{Config, Scope};
use crate::hardware::gpu::{Gpu, GpuUser};
use crate::hardware::{Hardware, NvmeDisk, probe};
use crate::units::{Size, counted, rounded};

#[derive(Serialize)]
struct Found {
    #[serde(flatten)]
    hardware: Hardware,
    gpu_processes: Vec<GpuUser>,
    /// The tightest limits among the cgroups that we are in.
    limits: Ceiling,
    labels: Vec<String>,
}

pub fn main(format: Format, config: Option<&Path>) -> Result<()> {
    let config = Config::load_own(config, Scope::of_this_process())?;
    crate::executor::require_trusted_if_root(&config)?;
    let probed = probe::ask(&config.gpu.nvml_library, None);
    let mut hardware = Hardware::discover(probed.inventory)?;
    hardware.nvme.iter_mut().for_each(NvmeDisk::inspect);
    let found = Found {
        labels: crate::labels::hardware(&hardware),
        hardware,
        gpu_processes: probed.users,
        limits: Ceiling::of_this_process()?,
    };
    format.print(&found, describe)
}

fn describe(
    Found {
        hardware,
        gpu_processes,
        limits,
        labels,
    }: &Found,
) -> String {
    let (mut facts, os, cpus) = (Facts::default(), &hardware.os, hardware.cpus);
    facts.add_each(
        "os",
        listed([
            Some(format!(
                "{} {}",
                os.distribution,
                os.version.as_deref().unwrap_or_default()
            )),
            os.kernel.as_ref().map(|kernel| format!("Linux {kernel}")),
            Some(os.architecture.clone()),
        ]),
    );
    facts.add_each(
        "cpu",
        listed([
            hardware.cpu_model.name.clone(),
            Some(counted(cpus.physical_cores, "core")),
            Some(counted(cpus.threads, "thread")),
        ]),
    );
    facts.add("memory", Size(hardware.memory_bytes));
    facts.add_each(
        "limited to",
        listed([
            limits
                .cpu_cores
                .map(|cores| counted(rounded(cores, 3), "core")),
            limits
                .memory_bytes
                .map(|bytes| format!("{} of memory", Size(bytes))),
            limits.pids.map(|pids| counted(pids, "pid")),
        ]),
    );
    for gpu in &hardware.gpu.gpus {
        facts.add_each(&format!("gpu {}", gpu.index), describe_gpu(gpu));
        let users = gpu_processes.iter().filter(|user| user.gpu == gpu.uuid);
        facts.add_each("", users.map(|user| format!("used by {user}")));
    }
    facts.add_each("gpu", &hardware.gpu.unavailable);
    facts.add_each("gpus", &hardware.gpu.problem);
    for disk in &hardware.nvme {
        facts.add_each("nvme", describe_disk(disk));
        facts.add_each(
            "",
            disk.mounts.iter().flat_map(|mount| {
                listed([
                    Some(format!("mounted at {}", mount.path)),
                    Some(mount.filesystem.clone()),
                    mount.free_bytes.map(|free| format!("{} free", Size(free))),
                ])
            }),
        );
    }
    facts.add_each("nvme", hardware.nvme.is_empty().then_some("none"));
    facts.add("labels", labels.join(", "));
    facts.text()
}

fn describe_gpu(gpu: &Gpu) -> Option<String> {
    listed([
        Some(gpu.uuid.clone()),
        gpu.name.clone(),
        gpu.memory_bytes.map(|bytes| Size(bytes).to_string()),
        gpu.minor.map(|minor| format!("/dev/nvidia{minor}")),
        gpu.numa_node.map(|node| format!("NUMA node {node}")),
    ])
}

fn describe_disk(disk: &NvmeDisk) -> Option<String> {
    listed([
        Some(disk.device.display().to_string()),
        disk.model.clone(),
        Some(Size(disk.size_bytes).to_string()),
        Some(if disk.local { "local" } else { "remote" }.into()),
        disk.numa_node.map(|node| format!("NUMA node {node}")),
        disk.temperature_celsius
            .map(|degrees| format!("{degrees} °C")),
        disk.wear_percent.map(|wear| format!("{wear}% worn")),
    ])
}
