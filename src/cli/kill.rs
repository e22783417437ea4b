use std::path::Path;

use anyhow::Result;
use nix::sys::signal::Signal;

use super::output::say;
use crate::api::KillBody;
use crate::api::client::{Agent, Request};
use crate::container::{ContainerId, OWN_FAILURE};
use crate::node::{ContainerState, ContainerView};
use crate::units::Span;

/// Twice the default grace period.
const PATIENCE: Span = Span::secs(10);

#[derive(clap::Args)]
pub struct Args {
    #[arg(required = true, value_name = "ID")]
    ids: Vec<ContainerId>,
    /// Send only this signal, and do not wait: TERM to every process, any other to the command's group
    #[arg(long, short, value_parser = signal)]
    signal: Option<Signal>,
}

fn signal(text: &str) -> Result<Signal, String> {
    let by_name = || format!("SIG{}", text.to_uppercase().trim_start_matches("SIG")).parse();
    let found = text
        .parse::<i32>()
        .map_or_else(|_| by_name(), Signal::try_from);
    found.map_err(|_| "it is not a signal: write one such as TERM, USR1 or 9".into())
}

pub fn main(args: Args, config: Option<&Path>) -> Result<i32> {
    let agent = Agent::find(config)?;
    let signal = args.signal.map(|signal| signal as i32);
    let kill = |id: &ContainerId, wait| {
        agent.send(&Request::post(
            &format!("containers/{id}/kill"),
            &KillBody { signal, wait },
        )?)
    };
    // The latest first, or stopping a running job would start a queued one that is about to be cancelled.
    let mut ids = args.ids;
    ids.sort_by_key(|id| std::cmp::Reverse(id.number()));
    let (mut status, mut stopping) = (0, Vec::new());
    for id in ids {
        match kill(&id, None)?.accepted() {
            Ok(_) => stopping.push(id),
            Err(refusal) => {
                say(refusal);
                status = OWN_FAILURE;
            }
        }
    }
    for id in stopping.iter().filter(|_| signal.is_none()) {
        let job: ContainerView = kill(id, Some(PATIENCE))?.accepted()?.json()?;
        if job.state != ContainerState::Finished {
            say(format_args!(
                "{id} is still stopping, with processes {:?}; `nodeward wait {id}` waits for it",
                job.remaining_pids
            ));
        }
    }
    Ok(status)
}
