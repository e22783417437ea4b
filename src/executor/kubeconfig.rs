//! Reads the kubeconfig for the agent, so that the file and the keys that it names can be root's alone.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use kube::config::Kubeconfig;

use super::trust::{require_fixed_path, require_irreplaceable};
use super::users::Identity;
use crate::input::read_text;
use crate::units::Size;

/// The current context alone, with the contents of the files that it names.
pub fn read(path: &Path, agent: Option<&Identity>) -> Result<Kubeconfig> {
    gather(path, agent).with_context(|| format!("cannot read the kubeconfig {}", path.display()))
}

fn gather(path: &Path, agent: Option<&Identity>) -> Result<Kubeconfig> {
    require_irreplaceable(path, agent)?;
    let mut config = Kubeconfig::from_yaml(&read_text(path, Size::mib(4))?)?;
    config
        .contexts
        .retain(|named| Some(&named.name) == config.current_context.as_ref());
    let context = config
        .contexts
        .first()
        .and_then(|named| named.context.as_ref());
    let context = context
        .context("it has no current context; choose one with `kubectl config use-context`")?;
    config
        .clusters
        .retain(|named| named.name == context.cluster);
    config
        .auth_infos
        .retain(|named| Some(&named.name) == context.user.as_ref());
    ensure!(
        !config.clusters.is_empty(),
        "it does not describe the cluster {:?}",
        context.cluster
    );

    let text = |name: &mut Option<String>| {
        let file = name.take().map(|name| path.with_file_name("").join(name));
        let read = |file: std::path::PathBuf| {
            require_fixed_path(&file, agent)?;
            read_text(&file, Size::mib(1)).with_context(|| file.display().to_string())
        };
        file.map(read).transpose()
    };
    let data = |name: &mut Option<String>| {
        text(name).map(|text| text.map(|text| BASE64_STANDARD.encode(text)))
    };
    for cluster in config
        .clusters
        .iter_mut()
        .flat_map(|named| &mut named.cluster)
    {
        cluster.certificate_authority_data = cluster
            .certificate_authority_data
            .take()
            .or(data(&mut cluster.certificate_authority)?);
    }
    for user in config
        .auth_infos
        .iter_mut()
        .flat_map(|named| &mut named.auth_info)
    {
        user.client_certificate_data = user
            .client_certificate_data
            .take()
            .or(data(&mut user.client_certificate)?);
        user.client_key_data = user
            .client_key_data
            .take()
            .or(data(&mut user.client_key)?.map(Into::into));
        user.token = text(&mut user.token_file)?
            .map(|token| token.trim().into())
            .or(user.token.take());
    }
    Ok(config)
}
