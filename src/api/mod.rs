//! The agent's API: HTTP and JSON on a Unix socket, where the kernel says who is asking.
//! docs/api.md describes it.

pub mod client;
mod extract;
mod listing;
pub mod metrics;
#[cfg(test)]
mod openapi;
mod routes;
mod serve;

use serde::{Deserialize, Serialize};

pub use serve::{bind, serve};

use crate::container::ContainerId;
use crate::units::{Size, Span};

/// Twice what Linux usually allows a command and its environment.
pub const LARGEST_BODY: Size = Size::mib(4);

/// Asking to upgrade to one of these attaches the connection to the job.
pub const ATTACH_PIPES: &str = "nodeward-pipes";
pub const ATTACH_INPUT: &str = "nodeward-input";
pub const ATTACH_TTY: &str = "nodeward-tty";

pub const TOKEN_HEADER: &str = "idempotency-key";
pub const ID_HEADER: &str = "nodeward-id";
/// Where a log response starts, how long the log was then, and whether it could still grow.
pub const OFFSET_HEADER: &str = "nodeward-offset";
pub const LENGTH_HEADER: &str = "nodeward-length";
pub const FINISHED_HEADER: &str = "nodeward-finished";

#[derive(Serialize, Deserialize)]
#[cfg_attr(test, derive(utoipa::ToSchema))]
pub struct ErrorBody {
    pub error: String,
}

#[derive(Default, Serialize, Deserialize)]
#[cfg_attr(test, derive(utoipa::ToSchema))]
#[serde(default, deny_unknown_fields)]
pub struct KillBody {
    /// Send only this signal, in place of the stop sequence.
    pub signal: Option<i32>,
    /// Answer when the container has ended, or after this long.
    pub wait: Option<Span>,
}

#[derive(Default, Serialize, Deserialize)]
#[cfg_attr(test, derive(utoipa::ToSchema))]
#[serde(default, deny_unknown_fields)]
pub struct WaitBody {
    pub ids: Vec<ContainerId>,
}

#[derive(Default, Serialize, Deserialize)]
#[cfg_attr(test, derive(utoipa::ToSchema))]
#[serde(default, deny_unknown_fields)]
pub struct DrainBody {
    pub deadline: Option<Span>,
    pub reason: Option<String>,
}
