//! SASL: how much of a connection is protected, and DIGEST-MD5, with which tokens are proved.

mod digest;
mod digest_layer;

use std::fmt;
use std::str::FromStr;

use anyhow::{Context, Result};

pub use digest::*;

/// A value of `hadoop.rpc.protection` or `dfs.data.transfer.protection`, from the weakest up.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Protection {
    Authentication,
    Integrity,
    Privacy,
}

impl Protection {
    pub const ALL: [Protection; 3] = [Self::Authentication, Self::Integrity, Self::Privacy];

    /// The levels as a site file lists them.
    pub fn list(levels: &[Protection]) -> String {
        Vec::from_iter(levels.iter().map(Protection::to_string)).join(",")
    }
}

impl fmt::Display for Protection {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(["authentication", "integrity", "privacy"][*self as usize])
    }
}

impl FromStr for Protection {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Protection> {
        let is_it = |level: &Protection| level.to_string().eq_ignore_ascii_case(text);
        (Protection::ALL.into_iter().find(is_it))
            .context("write authentication, integrity or privacy")
    }
}

/// Signs what one side sends, or encrypts it too, and checks what it receives. Order matters.
pub trait Layer: Send {
    fn wrap(&mut self, message: &[u8]) -> Result<Vec<u8>>;
    fn unwrap(&mut self, token: &[u8]) -> Result<Vec<u8>>;
}
