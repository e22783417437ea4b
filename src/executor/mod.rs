//! The privileged half: it checks the user, makes the cgroup, and forks a monitor for each container.
//!
//! The executor only accepts connections and forks. Each child reads one [`protocol::Request`] and
//! either answers it or becomes the monitor of the container that it names.

pub mod app_dirs;
mod child;
mod environment;
mod equip;
mod exec;
mod faults;
pub mod grants;
pub mod handover;
mod io;
pub mod kubeconfig;
mod launch;
pub mod logs;
mod monitor;
pub mod pools;
pub mod protocol;
pub mod record;
mod resize;
pub mod scratch;
mod server;
mod start;
pub mod state;
mod streams;
pub mod survey;
pub mod tree;
mod trust;
pub mod users;
mod watcher;
pub mod web_secrets;

pub use exec::exec;
pub use server::Server;
pub use start::PLAIN_PATH;
pub use trust::{require_trusted, require_trusted_if_root};
