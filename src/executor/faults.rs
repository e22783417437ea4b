//! The GPUs that a hardware Xid has put out of use. A fault outlives restarts and reboots, until the
//! GPU passes a re-check or the operator clears it.

use std::collections::BTreeMap;
use std::io::ErrorKind;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use crate::folder::Folder;
use crate::hardware::gpu::Unavailable;
use crate::hardware::probe::Probed;
use crate::hardware::xid::Xid;
use crate::units::Span;

const FILE: &str = "gpu-faults";

/// This is stored: fields may be added, with a default, but never renamed.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct Faults {
    boot_id: String,
    /// The first record of this boot's kernel log that has not been seen.
    unread: u64,
    /// By PCI address, which a GPU keeps even when it no longer answers.
    open: BTreeMap<String, Fault>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Fault {
    description: String,
    at_ms: u64,
    index: Option<u32>,
    uuids: Vec<String>,
}

impl Faults {
    /// A list that cannot be read may name any GPU, so that is an error.
    pub fn load(folder: &Folder) -> Result<Self> {
        let loaded = match folder.read(FILE) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Self::default()),
            read => read.and_then(|bytes| Ok(serde_json::from_slice(&bytes)?)),
        };
        loaded.with_context(|| {
            let cause = folder.cannot("read", FILE);
            format!("{cause}, the list of faulty GPUs; check the GPUs, and remove that file")
        })
    }

    pub fn save(&self, folder: &Folder) -> Result<()> {
        folder.replace(FILE, &serde_json::to_vec(self)?, true)
    }

    /// Takes in the kernel's log. `boot_ms` is the time at which its clock was 0.
    pub fn hear(&mut self, xids: Vec<Xid>, boot_id: &str, boot_ms: u64) {
        for xid in xids {
            if self.boot_id != boot_id || xid.sequence >= self.unread {
                (self.boot_id, self.unread) = (boot_id.into(), xid.sequence + 1);
                let fault = Fault {
                    description: xid.description,
                    at_ms: boot_ms + xid.monotonic_ms,
                    index: None,
                    uuids: Vec::new(),
                };
                self.open.insert(xid.pci, fault);
            }
        }
    }

    /// Takes the faulty GPUs out of `probed`. One passes its re-check if it answers, has no memory
    /// error outstanding, and has reported nothing for `quiet`.
    pub fn apply(&mut self, probed: &mut Probed, quiet: Span, now_ms: u64) {
        let inventory = &mut probed.inventory;
        self.open.retain(|pci, fault| {
            let is_this = |gpu: &crate::hardware::gpu::Gpu| gpu.pci.as_ref() == Some(pci);
            let Some(index) = inventory.gpus.iter().find(|gpu| is_this(gpu)).map(|gpu| gpu.index) else {
                return true;
            };
            let ailing = probed.ailing.contains(pci);
            if !ailing && now_ms >= fault.at_ms + quiet.0.as_millis() as u64 {
                return false;
            }
            let until = match ailing {
                true => "it has been reset".into(),
                false => format!("it has been quiet for {quiet}"),
            };
            let faulty = inventory.gpus.extract_if(.., |gpu| is_this(gpu));
            (fault.index, fault.uuids) = (Some(index), faulty.map(|gpu| gpu.uuid).collect());
            inventory.unavailable.extend(fault.uuids.iter().map(|uuid| Unavailable {
                index,
                uuid: Some(uuid.clone()),
                reason: format!(
                    "it reported {}; it returns once {until}, or after `nodeward clear-gpu {index}`",
                    fault.description
                ),
            }));
            true
        });
    }

    /// Forgets the fault of the GPU with this index or UUID, and says what it was.
    pub fn clear(&mut self, id: &str) -> Option<String> {
        let is_it = |_: &String, fault: &mut Fault| {
            fault.index.is_some_and(|index| id.parse() == Ok(index))
                || fault.uuids.iter().any(|uuid| uuid == id)
        };
        let cleared = self.open.extract_if(.., is_it).last();
        cleared.map(|(_, fault)| fault.description)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::hardware::gpu::Gpu;

    #[test]
    fn a_damaged_list_is_not_taken_for_an_empty_one() {
        let root = tempfile::tempdir().unwrap();
        let folder = Folder::open(root.path()).unwrap();
        assert_eq!(Faults::load(&folder).unwrap(), Faults::default());
        for damaged in ["", r#"{"boot_id":"#] {
            std::fs::write(root.path().join(FILE), damaged).unwrap();
            let error = Faults::load(&folder).unwrap_err().to_string();
            assert!(error.contains("remove that file"), "{error}");
        }
    }

    fn xid(sequence: u64) -> Vec<Xid> {
        vec![Xid {
            sequence,
            monotonic_ms: 1000,
            pci: "1".into(),
            description: "Xid 48".into(),
        }]
    }

    fn offered(faults: &mut Faults, now_ms: u64, ailing: bool) -> usize {
        let mut probed = Probed::default();
        probed.inventory.gpus.extend((0..2).map(|index| Gpu {
            index,
            pci: Some(index.to_string()),
            ..Gpu::default()
        }));
        probed.ailing.extend(ailing.then(|| "1".into()));
        faults.apply(&mut probed, Span::secs(10), now_ms);
        assert_eq!(
            probed.inventory.gpus.len() + probed.inventory.unavailable.len(),
            2
        );
        probed.inventory.gpus.len()
    }

    #[test]
    fn a_fault_lasts_until_the_gpu_is_quiet_and_well() {
        let mut faults = Faults::default();
        faults.hear(xid(5), "boot", 0);
        assert_eq!(offered(&mut faults, 10_999, false), 1);
        assert_eq!(offered(&mut faults, 11_000, true), 1);
        assert_eq!(offered(&mut faults, 11_000, false), 2);
        assert_eq!(offered(&mut faults, 11_000, true), 2);
    }

    #[test]
    fn a_cleared_fault_returns_only_with_a_new_report() {
        let mut faults = Faults::default();
        faults.hear(xid(5), "boot", 0);
        assert_eq!(offered(&mut faults, 0, false), 1);
        assert_eq!(
            (faults.clear("0"), faults.clear("1")),
            (None, Some("Xid 48".into()))
        );
        faults.hear(xid(5), "boot", 0);
        assert_eq!(offered(&mut faults, 0, false), 2);
        faults.hear(xid(2), "the next boot", 0);
        assert_eq!(offered(&mut faults, 0, false), 1);
    }
}
