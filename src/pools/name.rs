//! Pools' names, which are Hadoop's: `root`, then a part for each level, with dots between.

use std::borrow::Borrow;
use std::fmt;
use std::str::FromStr;
use std::sync::Arc;

use anyhow::{Error, Result, ensure};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde::{Deserialize, Serialize};

const ROOT: &str = "root";
/// These keep a container's cgroup paths within its record's one disk block.
pub(super) const MOST_LEVELS: usize = 8;
const LONGEST_PART: usize = 80;
const LONGEST: usize = 160;

#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct PoolName(Arc<str>);

impl PoolName {
    pub fn root() -> Self {
        Self(ROOT.into())
    }

    /// `root.default`.
    pub fn fallback() -> Self {
        Self("root.default".into())
    }

    pub fn is_root(&self) -> bool {
        &*self.0 == ROOT
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// Without `root.` in front.
    pub fn short(&self) -> &str {
        self.0.get(ROOT.len() + 1..).unwrap_or(ROOT)
    }

    /// The levels below the root.
    pub fn parts(&self) -> impl Iterator<Item = &str> {
        self.0.split('.').skip(1)
    }

    pub fn last_part(&self) -> &str {
        self.parts().last().unwrap_or(ROOT)
    }

    pub fn parent(&self) -> Option<Self> {
        Some(Self(self.0.rsplit_once('.')?.0.into()))
    }

    /// This pool, and then each one above it.
    pub fn lineage(&self) -> impl Iterator<Item = Self> + use<> {
        std::iter::successors(Some(self.clone()), Self::parent)
    }

    /// The pool at `path`, one or more levels below this one.
    pub fn join(&self, path: &str) -> Result<Self> {
        let mut name = self.0.to_string();
        for part in path.split('.').map(str::trim) {
            // Commas and braces mean something in Hadoop's files.
            let is_barred = |c: char| c.is_control() || ",{}*/".contains(c);
            ensure!(
                !part.is_empty() && !part.contains(is_barred),
                "{:?} cannot name a pool: put a name between any two dots, and leave out control characters and , {{ }} * /",
                format!("{path:.80}")
            );
            name = name + "." + part;
            ensure!(
                part.len() <= LONGEST_PART
                    && name.len() <= LONGEST
                    && name.matches('.').count() <= MOST_LEVELS,
                "the pool {name:.40}… is over the limits of {MOST_LEVELS} levels, {LONGEST_PART} bytes for each and {LONGEST} in all: shorten it"
            );
        }
        Ok(Self(name.into()))
    }

    /// The pool below this one that is named after a user or group, spelled as Hadoop does.
    pub fn named_after(&self, account: &str) -> Result<Self> {
        self.join(&account.replace('.', "_dot_"))
    }

    /// One word, safe in a path: the last part, with `%XX` for all but letters, digits, `_` and `-`.
    pub fn escaped_last_part(&self) -> String {
        const UNSAFE: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_');
        utf8_percent_encode(self.last_part(), UNSAFE).to_string()
    }
}

impl FromStr for PoolName {
    type Err = Error;

    /// The `root.` may be left out.
    fn from_str(text: &str) -> Result<Self> {
        match text.trim() {
            ROOT => Ok(Self::root()),
            path => Self::root().join(path.trim_prefix("root.")),
        }
    }
}

impl TryFrom<String> for PoolName {
    type Error = Error;

    fn try_from(text: String) -> Result<Self> {
        text.parse()
    }
}

impl Borrow<str> for PoolName {
    fn borrow(&self) -> &str {
        &self.0
    }
}

impl fmt::Display for PoolName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_has_one_spelling() {
        for text in ["data science.etl", " root.data science . etl "] {
            let name: PoolName = text.parse().unwrap();
            assert_eq!(name.as_str(), "root.data science.etl");
            assert_eq!(name.parent().unwrap().escaped_last_part(), "data%20science");
        }
        let own = PoolName::root().named_after("first.last").unwrap();
        assert_eq!(own.as_str(), "root.first_dot_last");
    }

    #[test]
    fn a_name_cannot_be_a_path_or_grow_without_bound() {
        let (long, deep) = ("x".repeat(81), ["a"; 9].join("."));
        for text in ["", "..", "a..b", ".a", "a/b", "a\nb", "${x}", &long, &deep] {
            assert!(text.parse::<PoolName>().is_err(), "{text:?}");
        }
    }
}
