use std::collections::{BTreeMap, BTreeSet};
use std::io::BufReader;
use std::path::Path;

use anyhow::{Context, Result};
use nix::sys::signal::Signal;

use super::output::{Format, say};
use crate::api::WaitBody;
use crate::api::client::{Agent, Request};
use crate::container::{ContainerId, Reason};
use crate::node::ContainerView;

#[derive(clap::Args)]
pub struct Args {
    #[arg(required = true, value_name = "ID")]
    ids: Vec<ContainerId>,
    #[command(flatten)]
    format: Format,
}

pub fn for_end(agent: &Agent, id: &ContainerId) -> Result<ContainerView> {
    agent.ask(&Request::get(&format!("containers/{id}/wait")))
}

/// How a job ended, in a line that starts with its id.
pub fn describe_end(job: &ContainerView) -> String {
    let signal = job.signal.and_then(|number| Signal::try_from(number).ok());
    let how = match (job.reason, signal) {
        (Some(Reason::Exited), _) => Some(format!("exited with {}", job.status())),
        (Some(Reason::Signalled), Some(signal)) => Some(format!("ended by {signal}")),
        (reason, _) if job.message.is_none() => reason.map(|reason| reason.name().into()),
        _ => None,
    };
    let parts = Vec::from_iter(how.into_iter().chain(job.message.clone()));
    format!("{}: {}", job.id, parts.join("; "))
}

pub fn main(args: Args, config: Option<&Path>) -> Result<i32> {
    let mut agent = Agent::find(config)?;
    let mut pending = BTreeSet::from_iter(&args.ids);
    let is_many = pending.len() > 1;
    let mut ended = BTreeMap::new();
    // One request for all, so that no job's record expires while we wait for another job. The answer
    // ends early if the agent restarts.
    while !pending.is_empty() {
        let ids = pending.iter().map(|&id| id.clone()).collect();
        let answer = (agent.send(&Request::post("wait", &WaitBody { ids })?)?).accepted()?;
        let jobs = serde_json::Deserializer::from_reader(BufReader::new(answer.body));
        for job in jobs.into_iter::<ContainerView>() {
            let job = match job {
                Err(error) if error.is_io() || error.is_eof() => break,
                job => job.context("cannot read the agent's answer")?,
            };
            if !args.format.json && (job.message.is_some() || (is_many && job.status() != 0)) {
                say(describe_end(&job));
            }
            pending.remove(&job.id);
            ended.insert(job.id.clone(), job);
        }
        agent = agent.patiently();
    }
    let jobs = Vec::from_iter(args.ids.iter().map(|id| &ended[id]));
    args.format.print(&jobs, |_| String::new())?;
    let mut statuses = jobs.iter().map(|job| job.status());
    Ok(statuses.find(|&status| status != 0).unwrap_or(0))
}
