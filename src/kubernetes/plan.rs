//! Decides on the changes to a Node. Nothing here does I/O.
//!
//! Two annotations list the labels and taints that nodeward put there. They change in the same patch as what they list,
//! and every patch names the `resourceVersion` that it was made for, so what others set is never overwritten.

use std::collections::{BTreeMap, BTreeSet};

use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::wanted::Wanted;
use crate::labels::kubernetes::{PREFIX, Taint};

const OUR_LABELS: &str = "nodeward/labels";
const OUR_TAINTS: &str = "nodeward/taints";

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Metadata {
    pub name: String,
    pub namespace: String,
    pub resource_version: String,
    pub labels: BTreeMap<String, String>,
    pub annotations: BTreeMap<String, String>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct NodeObject {
    metadata: Metadata,
    spec: Spec,
    status: Status,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
struct Spec {
    /// Whole, since the list is replaced whole and others' taints must keep every field.
    taints: Vec<Value>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
struct Status {
    capacity: BTreeMap<String, String>,
    allocatable: BTreeMap<String, String>,
}

#[derive(Debug, PartialEq)]
pub enum Change {
    /// Makes this the only taint of ours.
    Taint(Option<Taint>),
    Label(String, Option<String>),
}

impl Change {
    pub fn subject(&self) -> String {
        match self {
            Self::Taint(_) => "the taint".into(),
            Self::Label(key, _) => format!("the label {key}"),
        }
    }
}

/// What tells one taint of a Node from another.
fn identity(taint: &Taint) -> String {
    format!("{}:{}", taint.key, taint.effect)
}

fn read_taint(value: &Value) -> Taint {
    Taint::deserialize(value).unwrap_or_default()
}

impl NodeObject {
    fn listed(&self, annotation: &str) -> BTreeSet<&str> {
        let list = self.metadata.annotations.get(annotation).into_iter();
        list.flat_map(|list| list.split(',')).collect()
    }
}

/// The changes to make, and the conflicts with what others have set.
pub fn changes(object: &NodeObject, wanted: &Wanted) -> (Vec<Change>, Vec<String>) {
    let (mut changes, mut conflicts) = (Vec::new(), Vec::new());
    let Metadata { name, labels, .. } = &object.metadata;

    let listed = object.listed(OUR_TAINTS);
    let all = object.spec.taints.iter().map(read_taint);
    let (ours, theirs): (Vec<_>, Vec<_>) =
        all.partition(|taint| listed.contains(&*identity(taint)));
    let mut taint = wanted.taint.clone();
    if let Some(other) = theirs
        .iter()
        .find(|other| Some(identity(other)) == taint.as_ref().map(identity))
        && taint.take().as_ref() != Some(other)
    {
        let taint = identity(other);
        conflicts.push(format!("somebody else has set the taint {taint} to {:?}; `kubectl taint node {name} {taint}-` makes way", other.value));
    }
    if ours != taint.as_slice() || listed.len() != ours.len() {
        changes.push(Change::Taint(taint));
    }

    let mut ours = object.listed(OUR_LABELS);
    ours.extend(
        labels
            .keys()
            .map(String::as_str)
            .filter(|key| key.starts_with(PREFIX)),
    );
    for (key, value) in &wanted.labels {
        match labels.get(key) {
            Some(now) if now == value => {}
            Some(now) if !ours.contains(&**key) => {
                conflicts.push(format!("somebody else has set the label {key} to {now:?}; `kubectl label node {name} {key}-` makes way"))
            }
            _ => changes.push(Change::Label(key.clone(), Some(value.clone()))),
        }
    }
    let unwanted = ours
        .into_iter()
        .filter(|key| !wanted.labels.contains_key(*key));
    changes.extend(unwanted.map(|key| Change::Label(key.into(), None)));
    (changes, conflicts)
}

/// A JSON merge patch.
pub fn patch(object: &NodeObject, changes: &[Change]) -> Value {
    let mut patch = json!({"metadata": {"resourceVersion": object.metadata.resource_version}});
    let mut our_labels = object.listed(OUR_LABELS);
    for change in changes {
        match change {
            Change::Taint(taint) => {
                let listed = object.listed(OUR_TAINTS);
                let mut taints = object.spec.taints.clone();
                taints.retain(|other| !listed.contains(&*identity(&read_taint(other))));
                taints.extend(taint.iter().map(|taint| json!(taint)));
                patch["spec"]["taints"] = taints.into();
                patch["metadata"]["annotations"][OUR_TAINTS] = taint.as_ref().map(identity).into();
            }
            Change::Label(key, value) => {
                patch["metadata"]["labels"][key] = value.clone().into();
                match value {
                    Some(_) => our_labels.insert(key),
                    None => our_labels.remove(&**key),
                };
            }
        }
    }
    let list = Vec::from_iter(our_labels).join(",");
    patch["metadata"]["annotations"][OUR_LABELS] = (!list.is_empty()).then_some(list).into();
    patch
}

/// The patch to the Node's status, if it needs one. The resources under our prefix are ours.
pub fn resources_patch(object: &NodeObject, wanted: &Wanted) -> Option<Value> {
    let mut patch = Map::new();
    // A kubelet would copy one to the other, but only at its next report.
    for (field, now) in [
        ("capacity", &object.status.capacity),
        ("allocatable", &object.status.allocatable),
    ] {
        let names = now
            .keys()
            .filter(|name| name.starts_with(PREFIX))
            .chain(wanted.resources.keys());
        let amounts = names.map(|name| (name, wanted.resources.get(name).map(u64::to_string)));
        let differing: BTreeMap<_, _> = amounts
            .filter(|(name, amount)| now.get(*name) != amount.as_ref())
            .collect();
        patch.extend((!differing.is_empty()).then(|| (field.into(), json!(differing))));
    }
    (!patch.is_empty()).then(|| json!({"status": patch}))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn wanted() -> Wanted {
        Wanted {
            labels: [("same", "1"), ("taken", "1"), ("new", "1")]
                .map(|(key, value)| (key.into(), value.into()))
                .into(),
            taint: "role=new".parse().ok(),
            resources: [("nodeward/nvme".into(), 2)].into(),
            problem: None,
        }
    }

    #[test]
    fn only_what_is_ours_is_changed() {
        let theirs =
            json!({"key": "theirs", "effect": "NoExecute", "timeAdded": "2020-01-01T00:00:00Z"});
        let object = NodeObject::deserialize(json!({
            "metadata": {
                "name": "n", "resourceVersion": "7",
                "labels": {"same": "1", "taken": "2", "old": "1", "theirs": "1", "nodeward/gpu": "true"},
                "annotations": {OUR_LABELS: "old", OUR_TAINTS: "role:NoSchedule"},
            },
            "spec": {"taints": [theirs, {"key": "role", "value": "old", "effect": "NoSchedule"}]},
            "status": {"capacity": {"cpu": "1", "nodeward/nvme": "2", "nodeward/old": "1"}},
        }))
        .unwrap();
        let (changes, conflicts) = changes(&object, &wanted());
        std::assert_matches!(&conflicts[..], [only] if only.contains("kubectl label node n taken-"));
        let expected = json!({
            "metadata": {
                "resourceVersion": "7",
                "labels": {"new": "1", "old": null, "nodeward/gpu": null},
                "annotations": {OUR_LABELS: "new", OUR_TAINTS: "role:NoSchedule"},
            },
            "spec": {"taints": [theirs, {"key": "role", "value": "new", "effect": "NoSchedule"}]},
        });
        assert_eq!(patch(&object, &changes), expected);
        let expected = json!({"status": {"capacity": {"nodeward/old": null}, "allocatable": {"nodeward/nvme": "2"}}});
        assert_eq!(resources_patch(&object, &wanted()), Some(expected));
    }

    #[test]
    fn a_taint_that_another_has_set_is_not_taken_over() {
        for (value, conflicts) in [("new", 0), ("other", 1)] {
            let object = json!({"spec": {"taints": [{"key": "role", "value": value, "effect": "NoSchedule"}]}});
            let found = changes(&NodeObject::deserialize(object).unwrap(), &wanted());
            assert!(
                found
                    .0
                    .iter()
                    .all(|change| matches!(change, Change::Label(..)))
            );
            assert_eq!(found.1.len(), conflicts);
        }
    }
}
