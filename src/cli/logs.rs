use std::io::Read;
use std::os::fd::BorrowedFd;
use std::path::Path;
use std::sync::mpsc;

use anyhow::{Context, Result};

use super::output::{say, write_all};
use crate::api::client::{Agent, Request};
use crate::api::{FINISHED_HEADER, LENGTH_HEADER, OFFSET_HEADER};
use crate::container::{ContainerId, Reason};
use crate::executor::logs::Stream;
use crate::units::Size;

#[derive(clap::Args)]
pub struct Args {
    id: ContainerId,
    /// Go on printing until the container ends
    #[arg(long, short)]
    follow: bool,
}

pub fn main(args: Args, config: Option<&Path>) -> Result<()> {
    let agent = Agent::find(config)?;
    copy(&agent, &args.id, [0; 2], args.follow)?;
    // The log has nothing of a failed launch or a kill. The record may have expired by now.
    if let Ok(job) = super::show::fetch(&agent, &args.id)
        && (job.message.is_some() || job.reason.is_some_and(|it| it != Reason::Exited))
    {
        say(super::wait::describe_end(&job));
    }
    Ok(())
}

pub fn sink(stream: Stream) -> BorrowedFd<'static> {
    match stream {
        Stream::Stdout => rustix::stdio::stdout(),
        Stream::Stderr => rustix::stdio::stderr(),
    }
}

/// Copies the container's two logs, from these offsets on, to our own two streams.
pub fn copy(agent: &Agent, id: &ContainerId, offsets: [u64; 2], follow: bool) -> Result<()> {
    let mut streams = Stream::BOTH.into_iter().zip(offsets);
    if !follow {
        return streams
            .try_for_each(|(stream, offset)| copy_one(agent.clone(), id, stream, offset, false));
    }
    let (report, outcomes) = mpsc::channel();
    for (stream, offset) in streams {
        let (agent, id, report) = (agent.clone(), id.clone(), report.clone());
        std::thread::spawn(move || report.send(copy_one(agent, &id, stream, offset, true)));
    }
    drop(report);
    outcomes.into_iter().collect()
}

/// A response ends early when the agent restarts or the log's cap cuts ahead of us, so this asks
/// again until it has all there is.
fn copy_one(
    mut agent: Agent,
    id: &ContainerId,
    stream: Stream,
    mut offset: u64,
    follow: bool,
) -> Result<()> {
    let mut buffer = vec![0; 64 << 10];
    let mut wanted = None;
    loop {
        let path = format!(
            "containers/{id}/logs/{}?offset={offset}&follow={follow}",
            stream.name()
        );
        let mut response = agent.send(&Request::get(&path))?.accepted()?;
        let numbers = response
            .header::<u64>(OFFSET_HEADER)
            .zip(response.header::<u64>(LENGTH_HEADER));
        let (start, length) =
            numbers.context("the agent's answer does not say where the log starts")?;
        if start > offset {
            say(format_args!(
                "{} of {} was dropped here, to keep within jobs.log-limit",
                Size(start - offset),
                stream.name()
            ));
        }
        offset = start;
        while let Ok(count @ 1..) = response.body.read(&mut buffer) {
            write_all(sink(stream), &buffer[..count])?;
            offset += count as u64;
        }
        if !follow || response.header(FINISHED_HEADER) == Some(true) {
            wanted.get_or_insert(length);
        }
        if wanted.is_some_and(|wanted| offset >= wanted) {
            return Ok(());
        }
        agent = agent.patiently();
    }
}
