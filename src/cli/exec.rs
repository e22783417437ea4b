use std::fs::File;
use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use super::launch_args::LaunchArgs;
use super::output::say;
use crate::config::{Config, Scope};
use crate::container::Ending;

#[derive(clap::Args)]
pub struct Args {
    /// Write how the container ended, and what it used, to this file as JSON
    #[arg(long, value_name = "FILE")]
    result: Option<PathBuf>,
    /// Run within this service's share of the node, as the pools file gives it
    #[arg(long, value_name = "NAME")]
    service: Option<String>,
    #[command(flatten)]
    launch: LaunchArgs,
}

pub fn main(args: Args, config: Option<&Path>) -> Result<i32> {
    let spec = args.launch.into_spec()?;
    anyhow::ensure!(
        !spec.needs_queue(),
        "the spec has a label, role, pool, priority, after or retries, which only the agent's queue looks at: use `nodeward run`"
    );
    let config = Config::load(config, Scope::of_this_process())?;
    // Opened first: a path that cannot be written must not cost a whole run, and the container
    // must not get to put a link in its place.
    let cannot_write = |path: &Path| format!("cannot write the result file {}", path.display());
    let result = args
        .result
        .map(|path| {
            File::create(&path)
                .with_context(|| cannot_write(&path))
                .map(|file| (file, path))
        })
        .transpose()?;

    let ending = crate::executor::exec(&config, spec, args.service.as_deref(), say)
        .unwrap_or_else(|error| Ending::launch_failed(&error));
    ending.message.iter().for_each(say);
    if let Some((mut file, path)) = result {
        let json = serde_json::to_string_pretty(&ending)? + "\n";
        file.write_all(json.as_bytes())
            .with_context(|| cannot_write(&path))?;
    }
    Ok(super::terminal::status_after(
        ending.signal,
        ending.status(),
    ))
}
