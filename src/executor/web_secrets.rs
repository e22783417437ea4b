//! Reads YARN's keytabs, and the secrets of its web and shuffle ports, for the agent, whose files they are not.

use std::path::Path;

use anyhow::{Context, Result, ensure};

use super::trust::{require_fixed_path, require_irreplaceable};
use super::users::Identity;
use crate::config::Config;
use crate::hadoop::conf::SiteConfig;
use crate::hadoop::keytab::Keytab;
use crate::hadoop::ssl::{Files, Material};
use crate::input::read_bytes;
use crate::units::Size;

const PREFIX: &str = "hadoop.http.authentication.";

fn conf_dir(config: &Config) -> Result<&Path> {
    (config.yarn.conf_dir.as_deref()).context("yarn.conf-dir is not set")
}

pub fn keytab(config: &Config, which: Keytab, agent: Option<&Identity>) -> Result<Vec<u8>> {
    require_fixed_path(config.keytab_path(which)?, agent)?;
    config.read_keytab(which)
}

/// The keystore's key and certificates. Its password stays here.
pub fn tls(config: &Config, known: &[u8], agent: Option<&Identity>) -> Result<Option<Material>> {
    let files = Files::load(conf_dir(config)?)?;
    files
        .paths()
        .try_for_each(|path| require_irreplaceable(path, agent))?;
    files.material(known)
}

/// What the cluster's web ports sign their cookies with, if they share that in a file.
pub fn cookie_secret(config: &Config, agent: Option<&Identity>) -> Result<Option<Vec<u8>>> {
    let site = SiteConfig::load(conf_dir(config)?)?;
    let text = |name| site.get_or(&format!("{PREFIX}{name}"), "").value;
    let file = text("signature.secret.file");
    if file.is_empty() || !text("type").eq_ignore_ascii_case("kerberos") {
        return Ok(None);
    }
    site.files()
        .iter()
        .try_for_each(|path| require_irreplaceable(path, agent))?;
    let secret = require_irreplaceable(Path::new(&file), agent)
        .and_then(|()| Ok(read_bytes(Path::new(&file), Size::mib(1))?));
    let secret = secret.with_context(|| {
        format!("cannot read {file}, which {PREFIX}signature.secret.file names")
    })?;
    ensure!(
        !secret.is_empty(),
        "{file} is empty; put a random secret in it"
    );
    // Hadoop reads it as UTF-8, though it is often random bytes.
    Ok(Some(String::from_utf8_lossy_owned(secret).into()))
}
