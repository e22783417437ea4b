//! What every part of nodeward means by a container: its name, what was asked, and how it ended.

mod ending;
mod id;
mod spec;
mod text;

pub use ending::{Ending, Gauges, OomKill, OomLimit, Reason, Usage, ends_a_process, status};
pub use id::ContainerId;
pub use spec::{ContainerSpec, GRACE_CAP, Limits, OomPolicy, Rlimit, Service, Umask, is_default};
pub use text::{Text, command_line, write_command};

/// The exit status of nodeward's own failures, as against the command's.
pub const OWN_FAILURE: i32 = 125;
