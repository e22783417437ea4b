use std::path::Path;
use std::time::Duration;

use anyhow::Result;

use super::output::say;
use crate::api::DrainBody;
use crate::api::client::{Agent, Request};
use crate::container::ContainerId;
use crate::node::{ContainerState, ContainerView, Status};
use crate::units::Span;

#[derive(clap::Args)]
pub struct Args {
    /// Stop the containers that still run after this long; 0s stops them now
    #[arg(long, value_name = "DURATION")]
    deadline: Option<Span>,
    /// Shown in `status`, and to the owners of waiting jobs
    #[arg(long)]
    reason: Option<String>,
    /// Return only when the containers that run now have ended
    #[arg(long)]
    wait: bool,
}

pub fn main(args: Args, config: Option<&Path>) -> Result<()> {
    let agent = Agent::find(config)?;
    let body = DrainBody {
        deadline: args.deadline,
        reason: args.reason,
    };
    let status: Status = agent.ask(&Request::post("drain", &body)?)?;
    say(format_args!(
        "draining, with {} running and {} queued; `nodeward resume` ends it",
        status.running, status.queued
    ));
    if args.wait {
        let agent = agent.patiently();
        for job in agent
            .ask::<Vec<ContainerView>>(&super::ps::list(false))?
            .iter()
            .filter(|job| job.state == ContainerState::Running)
        {
            while is_running(&agent, &job.id)? {
                std::thread::sleep(Duration::from_millis(100));
            }
        }
    }
    Ok(())
}

/// To wait for a job's end would not do: one that fails may be queued again, until the drain is over.
fn is_running(agent: &Agent, id: &ContainerId) -> Result<bool> {
    let answer = agent.send(&Request::get(&format!("containers/{id}")))?;
    let has_expired = answer.status == 404;
    Ok(
        !has_expired
            && answer.accepted()?.json::<ContainerView>()?.state == ContainerState::Running,
    )
}

pub fn resume(config: Option<&Path>) -> Result<()> {
    let status: Status = Agent::find(config)?.ask(&Request::post("resume", &())?)?;
    say(status.closed.map_or("taking work again".into(), |closed| {
        format!("the drain is over, but {closed}")
    }));
    Ok(())
}
