//! Resource pools: who may run where, and whose turn it is. Only [`load`] and [`load_services`] do
//! I/O, and every decision takes the time as an argument.

mod acl;
mod amount;
mod calendar;
mod file;
mod hadoop;
mod mapping;
mod name;
mod placement;
mod plan;
mod scheduler;
mod services;
mod shares;

pub use acl::{Acl, Person};
pub use amount::{Amount, Portion};
pub use calendar::{Calendar, DEFAULT_SET};
pub use file::{load, load_services, parse};
pub use hadoop::{Export, Format};
pub use name::PoolName;
pub use placement::Landing;
pub use plan::{Plan, Policy, Pool};
pub use scheduler::{Ask, Branch, PoolState, Scheduler, Supply, Victim};
pub use services::Services;
