//! The variables that nodeward sets for a container.
//!
//! A job that starts another hands on its environment. What nodeward set for the first must not reach
//! the second: its scratch directory is deleted when it ends, and its vcores are its own.

use std::ffi::OsString;
use std::path::Path;

const SCRATCH: &str = "NODEWARD_SCRATCH";
const TEMPORARY: &str = "TMPDIR";
const THREADS: &str = "OMP_NUM_THREADS";
/// Repeats `OMP_NUM_THREADS` where nodeward set that, so that it can be told from a user's value.
const OUR_THREADS: &str = "NODEWARD_OMP_NUM_THREADS";

/// What the container has been given.
pub(super) struct Assigned {
    pub id: String,
    pub gpus: String,
    pub threads: Option<u64>,
    pub scratch: Option<String>,
}

impl Assigned {
    /// The variables to set, or with `None` to remove, in the environment that `given` reads.
    pub fn changes(
        &self,
        given: impl Fn(&str) -> Option<OsString>,
    ) -> Vec<(&'static str, Option<String>)> {
        let mut changes = vec![
            ("NODEWARD_CONTAINER_ID", Some(self.id.clone())),
            ("CUDA_VISIBLE_DEVICES", Some(self.gpus.clone())),
            (SCRATCH, self.scratch.clone()),
        ];
        let earlier_scratch = given(SCRATCH).filter(|dir| !dir.is_empty());
        let is_in_scratch = |dir: OsString| {
            earlier_scratch.is_some_and(|scratch| Path::new(&dir).starts_with(scratch))
        };
        if given(TEMPORARY).is_none_or(is_in_scratch) {
            changes.push((TEMPORARY, self.scratch.clone()));
        }
        let is_ours = given(THREADS).is_none_or(|count| Some(count) == given(OUR_THREADS));
        let threads = self.threads.map(|count| count.to_string());
        if is_ours {
            changes.push((THREADS, threads.clone()));
        }
        changes.push((OUR_THREADS, threads.filter(|_| is_ours)));
        changes
    }
}
