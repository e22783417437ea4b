use std::path::Path;

use anyhow::Result;

use super::output::say;
use crate::config::{Config, Scope};
use crate::executor::{state, survey};

#[derive(clap::Args)]
pub struct Args {
    /// The GPU's index or UUID
    id: String,
}

pub fn main(args: Args, config: Option<&Path>) -> Result<()> {
    let config = Config::load_own(config, Scope::of_this_process())?;
    crate::executor::require_trusted_if_root(&config)?;
    state::set_umask();
    let folder = state::executor_folder(&config.node.state_dir)?;
    let fault = survey::clear_fault(&folder, &args.id)?;
    say(format_args!(
        "cleared {fault}; an agent offers the GPU again within {}",
        config.gpu.check_interval
    ));
    Ok(())
}
