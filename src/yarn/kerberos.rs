//! The node's Kerberos identity: logging in, and proving it to a ResourceManager that proves its own.

use std::net::IpAddr;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail, ensure};
use regex_lite::Regex;
use tokio::sync::Semaphore;
use tokio::task::spawn_blocking;

use super::link;
use super::settings::Address;
use super::worker::whole_match;
use crate::hadoop::conf::{Setting, SiteConfig};
use crate::hadoop::gssapi;
use crate::hadoop::ipc::{Client, Exception, Handshake};
use crate::hadoop::keytab::Keytab;
use crate::hadoop::sasl::Protection;
use crate::node::{Node, canonical_hostname};
use crate::sys::gss::{self, Credential};

const HOST: &str = "_HOST";
const RM_PRINCIPAL: &str = "yarn.resourcemanager.principal";
/// Kerberos's own tolerance. Container tokens last twice as long, by the ResourceManager's clock.
const MOST_SKEW_SECONDS: u32 = 300;
/// The library gives up on a silent KDC sooner, unless that has accepted the connection.
const KDC_TIME: Duration = Duration::from_secs(90);
const MOST_WAITING: usize = 16;
/// Some KDCs lock a principal out after a few wrong keys.
const WRONG_KEY_PAUSE: Duration = Duration::from_secs(60);

#[derive(Clone)]
pub struct Settings {
    /// The node's own. This and the next may hold `_HOST`.
    pub principal: String,
    rm_principal: String,
    /// Takes the place of `rm_principal`, but for its realm.
    rm_pattern: Option<Regex>,
}

/// A principal whose second part, if that is `_HOST`, has become `host`.
pub fn with_host(principal: &str, host: &str) -> String {
    let (name, realm) = split_realm(principal);
    match name.split_once('/') {
        Some((service, HOST)) => format!("{service}/{}{realm}", host.to_lowercase()),
        _ => principal.into(),
    }
}

/// The realm keeps its `@`, or is empty.
fn split_realm(principal: &str) -> (&str, &str) {
    principal.split_at(principal.find('@').unwrap_or(principal.len()))
}

/// Hadoop's globs have `*`, `?`, `[a-z]` and `{one,other}`.
fn glob(pattern: &str) -> Result<Regex> {
    let parts = pattern.chars().map(|character| match character {
        '*' => ".*".into(),
        '?' => ".".into(),
        '{' => "(?:".into(),
        ',' => "|".into(),
        '}' => ")".into(),
        '[' | ']' | '-' => character.into(),
        _ => regex_lite::escape(&character.to_string()),
    });
    whole_match(&String::from_iter(parts).replace("[!", "[^"))
}

impl Settings {
    /// `None` on a cluster without Kerberos.
    pub fn of(site: &SiteConfig) -> Result<Option<Settings>> {
        let Some(source) = site.kerberos()? else {
            return Ok(None);
        };
        let set = |key: &str| site.get(key).filter(|it| !it.value.is_empty());
        let principal = |key| {
            let Setting { value, source } = set(key).with_context(|| {
                format!("{source}: hadoop.security.authentication is kerberos, so set {key} in yarn-site.xml")
            })?;
            ensure!(
                !value.contains("${") && !value.contains(char::is_whitespace),
                "{source}: {key} comes to {value:?}; write it as service/_HOST@REALM, with every ${{variable}} set"
            );
            Ok(value)
        };
        let pattern = set(&format!("{RM_PRINCIPAL}.pattern"));
        Ok(Some(Settings {
            principal: principal("yarn.nodemanager.principal")?,
            rm_principal: principal(RM_PRINCIPAL)?,
            rm_pattern: pattern
                .map(|it| glob(&it.value).context(it.source))
                .transpose()?,
        }))
    }

    /// Waits for the KDC. `_HOST` is the host's own name, as in Hadoop, or else `node_name` if the
    /// keytab is for that. Gives the principal too.
    pub fn log_in(&self, keytab: &[u8], node_name: Option<&str>) -> Result<(Credential, String)> {
        let own_name = canonical_hostname()?;
        let names = [&*own_name].into_iter().chain(node_name);
        let mut principals = Vec::from_iter(names.map(|name| with_host(&self.principal, name)));
        principals.dedup();
        for principal in &principals {
            let credential = match Credential::initiator(keytab, principal) {
                Err(error) if Fault::of(&error) == Fault::NoKey => continue,
                tried => tried.map_err(|error| explain(error, principal))?,
            };
            let offset = credential.clock_offset();
            ensure!(
                offset.unsigned_abs() <= MOST_SKEW_SECONDS,
                "clock skew: this host is {} s {} the KDC; {SET_CLOCKS}",
                offset.unsigned_abs(),
                if offset > 0 { "behind" } else { "ahead of" }
            );
            return Ok((credential, principal.clone()));
        }
        bail!(
            "wrong keytab: it has no key for {}; compare `klist -k` of yarn.nodemanager.keytab with yarn.nodemanager.principal",
            principals.join(" or ")
        )
    }

    /// The principal to demand of a ResourceManager that calls itself `claimed`, if it may. Its host
    /// has the `names` that are tried in turn.
    fn rm_principal(&self, claimed: &str, names: impl Iterator<Item = String>) -> Result<String> {
        let (name, realm) = match split_realm(&self.rm_principal) {
            (name, "") => (name, format!("@{}", gss::default_realm()?)),
            (name, realm) => (name, realm.into()),
        };
        let principal = format!("{claimed}{realm}");
        let mut expected = Vec::new();
        let matches = match &self.rm_pattern {
            Some(pattern) => pattern.is_match(&principal),
            None => names
                .map(|host| with_host(name, &host) + &realm)
                .inspect(|it| expected.push(it.clone()))
                .any(|it| it == principal),
        };
        expected.dedup();
        let allowed = match expected.is_empty() {
            true => ".pattern does not match that".into(),
            false => format!(" is {}", expected.join(" or ")),
        };
        ensure!(
            matches,
            "it says that it is {claimed:?}, and {RM_PRINCIPAL}{allowed}"
        );
        Ok(principal)
    }
}

const SET_CLOCKS: &str = "set both clocks, with NTP";

/// What operators most often have to mend.
#[derive(Clone, Copy, PartialEq)]
enum Fault {
    NoKey,
    WrongKey,
    UnknownPrincipal,
    Skew,
    NoKdc,
    Other,
}

impl Fault {
    fn caused(self, error: &anyhow::Error) -> bool {
        error.downcast_ref().map(Fault::of) == Some(self)
    }

    fn of(error: &gss::Error) -> Fault {
        // The numbers of RFC 4120, 7.5.9, and from 128 up the library's own.
        const FIRST: i32 = -1_765_328_384;
        match error.code.wrapping_sub(FIRST) {
            141 | 181 | 195 => Fault::NoKey,
            24 | 31 | 210 => Fault::WrongKey,
            6 | 7 => Fault::UnknownPrincipal,
            33 | 37 | 148 => Fault::Skew,
            154 | 156 | 220 => Fault::NoKdc,
            _ => Fault::Other,
        }
    }
}

fn explain(error: gss::Error, principal: &str) -> anyhow::Error {
    let plain = match Fault::of(&error) {
        Fault::WrongKey => format!(
            "wrong keytab: the KDC has another key for {principal}; put a current one in yarn.nodemanager.keytab, and restart nodeward if its unit loads that as a credential"
        ),
        Fault::UnknownPrincipal => {
            format!("the KDC does not know {principal}; add it there, or correct yarn-site.xml")
        }
        Fault::Skew => format!("clock skew: this host and the KDC are too far apart; {SET_CLOCKS}"),
        Fault::NoKdc => {
            "the KDC cannot be reached; see that it runs, and that /etc/krb5.conf names it".into()
        }
        Fault::NoKey | Fault::Other => format!("Kerberos gives no ticket for {principal}"),
    };
    anyhow::Error::new(error).context(plain)
}

/// Tickets are needed only to open a connection, so that is when they are obtained and renewed.
pub struct Login {
    node: Arc<Node>,
    settings: Settings,
    node_name: String,
    protections: Vec<Protection>,
    last: Mutex<Option<Attempt>>,
}

struct Attempt {
    keytab: Vec<u8>,
    at: Instant,
    /// Or why the KDC refused the key.
    outcome: Result<Arc<Credential>, String>,
}

impl Login {
    pub fn new(node: Arc<Node>, settings: &super::Settings, node_name: &str) -> Option<Login> {
        Some(Login {
            node,
            settings: settings.kerberos.clone()?,
            node_name: node_name.into(),
            protections: settings.protections.clone(),
            last: Mutex::default(),
        })
    }

    fn last(&self) -> MutexGuard<'_, Option<Attempt>> {
        self.last.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Does what may wait for the KDC on another thread.
    async fn aside<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Settings) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let settings = self.settings.clone();
        let done = spawn_blocking(move || within_kdc_time(move || work(&settings))).await?;
        // A thread that was given up on may hold the credential's lock.
        done.inspect_err(|_| *self.last() = None)?
    }

    /// The last login, unless the keytab has changed since.
    pub async fn credential(&self) -> Result<Arc<Credential>> {
        let keytab = self.node.executor().keytab(Keytab::Node);
        let keytab = super::executor_within(super::EXECUTOR_TIME, keytab).await;
        self.reuse_or_log_in(keytab)
            .await
            .context("cannot log in to Kerberos")
    }

    async fn reuse_or_log_in(&self, keytab: Result<Vec<u8>>) -> Result<Arc<Credential>> {
        let same = |it: &&Attempt| keytab.as_ref().ok().is_none_or(|now| *now == it.keytab);
        match self
            .last()
            .as_ref()
            .filter(same)
            .map(|it| (&it.outcome, it.at))
        {
            Some((Ok(credential), _)) => return Ok(credential.clone()),
            Some((Err(why), at)) if at.elapsed() < WRONG_KEY_PAUSE => bail!("{why}"),
            _ => {}
        }
        let (keytab, node_name) = (keytab?, self.node_name.clone());
        let keys = keytab.clone();
        let outcome = match self
            .aside(move |settings| settings.log_in(&keys, Some(&node_name)))
            .await
        {
            Ok((credential, _)) => Ok(Arc::new(credential)),
            Err(error) if Fault::WrongKey.caused(&error) => Err(format!("{error:#}")),
            Err(error) => return Err(error),
        };
        *self.last() = Some(Attempt {
            keytab,
            at: Instant::now(),
            outcome: outcome.clone(),
        });
        outcome.map_err(anyhow::Error::msg)
    }

    pub async fn connect(&self, credential: Arc<Credential>, address: &Address) -> Result<Client> {
        // Tickets that were refused, or could not be renewed, are given up. Others outlast any outage.
        self.authenticate(credential, address)
            .await
            .inspect_err(|error| {
                if error.is::<Exception>()
                    || (error.is::<gss::Error>() && !Fault::NoKdc.caused(error))
                {
                    *self.last() = None;
                }
            })
    }

    async fn authenticate(&self, credential: Arc<Credential>, address: &Address) -> Result<Client> {
        let (handshake, peer) = link::promptly(async {
            let stream = link::dial(address).await?;
            let peer = stream.peer_addr()?.ip();
            Ok((
                Handshake::open(stream, link::PROTOCOL, gssapi::METHOD).await?,
                peer,
            ))
        })
        .await?;
        let (claimed, host) = (handshake.server.clone(), address.host.clone());
        let (context, ticket) = self
            .aside(move |settings| {
                let principal = settings.rm_principal(&claimed, names_of(host, peer))?;
                let mut context = gss::Context::initiate(credential, &principal)?;
                let ticket = context
                    .step(&[])
                    .map_err(|error| explain(error, &principal))?;
                Ok((context, ticket))
            })
            .await?;
        link::promptly(gssapi::authenticate(
            handshake,
            context,
            ticket,
            &self.protections,
        ))
        .await
    }
}

/// Leaves `work` to its thread if it takes too long. The library cannot be interrupted.
pub fn within_kdc_time<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> Result<T> {
    static WAITING: Semaphore = Semaphore::const_new(MOST_WAITING);
    let silent = || {
        anyhow!(
            "the KDC cannot be reached: it takes connections, and has not answered in {KDC_TIME:?}"
        )
    };
    let turn = WAITING.try_acquire().map_err(|_| silent())?;
    let (sender, done) = std::sync::mpsc::channel();
    std::thread::Builder::new().spawn(move || {
        let _ = sender.send(work());
        drop(turn);
    })?;
    done.recv_timeout(KDC_TIME).map_err(|_| silent())
}

/// The name that a host was called by and, only if that is asked for too, the name of its address.
fn names_of(host: String, address: IpAddr) -> impl Iterator<Item = String> {
    let reverse = std::iter::once_with(move || dns_lookup::lookup_addr(&address).ok());
    [host].into_iter().chain(reverse.flatten())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn demanded(claimed: &str, pattern: &str) -> Result<String> {
        let site = SiteConfig::of(&[
            ("hadoop.security.authentication", "KERBEROS"),
            ("yarn.nodemanager.principal", "nm/_HOST@R"),
            (RM_PRINCIPAL, "rm/_HOST@R"),
            ("yarn.resourcemanager.principal.pattern", pattern),
        ]);
        let names = ["Alias", "master.example"].map(String::from).into_iter();
        Settings::of(&site)?.unwrap().rm_principal(claimed, names)
    }

    #[test]
    fn only_a_whole_second_part_is_the_host() {
        assert_eq!(with_host("nm/_HOST@R", "N1.Example"), "nm/n1.example@R");
        assert_eq!(with_host("nm/_HOST", "n1"), "nm/n1");
        for fixed in ["_HOST@R", "nm/_HOSTS@R", "nm@_HOST"] {
            assert_eq!(with_host(fixed, "n1"), fixed);
        }
    }

    #[test]
    fn a_resource_manager_is_only_who_the_site_file_says() {
        assert_eq!(demanded("rm/alias", "").unwrap(), "rm/alias@R");
        assert_eq!(
            demanded("rm/master.example", "").unwrap(),
            "rm/master.example@R"
        );
        for impostor in ["nm/alias", "rm/other", "rm/alias@OTHER"] {
            let error = demanded(impostor, "").unwrap_err().to_string();
            assert!(
                error.ends_with("is rm/alias@R or rm/master.example@R"),
                "{error}"
            );
        }
        let pattern = "{rm,yarn}/m[0-9].*@R";
        assert!(demanded("yarn/m1.example", pattern).is_ok());
        assert!(
            demanded("yarn/m1-example", pattern).is_err() && demanded("rm/alias", pattern).is_err()
        );
    }
}
