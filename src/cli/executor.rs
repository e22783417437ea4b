use std::path::Path;

use anyhow::{Result, ensure};

use crate::config::{Config, Scope};
use crate::executor::state::{AgentFolders, set_umask};
use crate::executor::users::Identity;
use crate::executor::{Server, require_trusted_if_root};

pub fn main(config_file: Option<&Path>) -> Result<()> {
    ensure!(
        nix::unistd::geteuid().is_root(),
        "the executor is the half that runs as root; without root, `nodeward agent` starts its own"
    );
    let config = Config::load(config_file, Scope::System)?;
    require_trusted_if_root(&config)?;
    set_umask();
    let agent = Identity::of_agent()?;
    AgentFolders::prepare(&config.node.state_dir, Some(&agent))?;
    let server = Server::start(config_file, &config, Some(agent), crate::yarn::work)?;
    sd_notify::notify(&[sd_notify::NotifyState::Ready])?;
    server.serve(None)
}
