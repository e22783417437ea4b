//! What the site files say about the web port.

use std::sync::Arc;

use anyhow::{Result, bail};

use crate::config;
use crate::hadoop::acl;
use crate::hadoop::auth_to_local::Rules;
use crate::hadoop::conf::{Setting, SiteConfig};
use crate::yarn::settings::Address;

pub const NO_LOGS: &str = "the web port serves no logs, since the cluster has Kerberos and the port has no sign-in: \
    set hadoop.http.authentication.type to kerberos or, to let anybody read any user's logs, \
    set open-logs = true under [yarn] in nodeward.toml";

pub struct Web {
    pub bind: Address,
    /// The key under `yarn.nodemanager.` that gives `bind`.
    pub address_key: &'static str,
    /// Whether access lists are on.
    pub has_acls: bool,
    pub admins: String,
    pub sign_in: SignIn,
    /// The page and the web service that have logs once they are aggregated.
    pub log_server: Option<String>,
    pub log_service: Option<String>,
}

pub enum SignIn {
    /// A request says whom it is from. One that does not is from `anonymous`, or is refused.
    Simple {
        anonymous: Option<String>,
    },
    Kerberos(Arc<Spnego>),
}

/// Who may read an application's logs.
#[derive(Clone, Copy)]
pub enum LogReaders {
    Nobody,
    /// Its submitter, its viewers, and the administrators unless those are everybody.
    Listed,
    /// Whoever may see the application, as in Hadoop.
    Visitors,
}

pub struct Spnego {
    /// Whose tickets are taken. `None` is every principal in the keytab.
    pub principal: Option<String>,
    pub rules: Rules,
    pub cookie_seconds: u32,
    pub cookie_domain: Option<String>,
}

impl Web {
    pub fn of(
        site: &SiteConfig,
        is_https: bool,
        address: impl Fn(&'static str, u16) -> Result<Address>,
    ) -> Result<Web> {
        let (address_key, port) = match is_https {
            true => ("webapp.https.address", 8044),
            false => ("webapp.address", 8042),
        };
        let text = |key: &str| site.get(key).map(|it| it.value).filter(|it| !it.is_empty());
        let key = |name| format!("hadoop.http.authentication.{name}");
        let Setting { value, source } = site.get_or(&key("type"), "");
        let sign_in = match &*value.to_ascii_lowercase() {
            "" | "simple" => SignIn::Simple {
                anonymous: site
                    .flag_or(&key("simple.anonymous.allowed"), true)?
                    .then(|| site.get_or("hadoop.http.staticuser.user", "dr.who").value),
            },
            "kerberos" => SignIn::Kerberos(Arc::new(Spnego {
                principal: text(&key("kerberos.principal"))
                    .or_else(|| text("yarn.nodemanager.webapp.spnego-principal"))
                    .filter(|it| it != "*"),
                rules: Rules::of(site)?,
                // A client signs in again unasked, so a cookie need not outlast any pause.
                cookie_seconds: site.parse_or(&key("token.validity"), 36_000)?.min(
                    match site.parse_or(&key("token.max-inactive-interval"), -1i32)? {
                        seconds @ 1.. => seconds.cast_unsigned(),
                        _ => u32::MAX,
                    },
                ),
                cookie_domain: text(&key("cookie.domain")),
            })),
            _ => bail!(
                "{source}: {} is {value:?}, and nodeward has no such way to sign in; set it to kerberos or simple",
                key("type")
            ),
        };
        Ok(Web {
            bind: address(address_key, port)?,
            address_key,
            has_acls: site.flag_or("yarn.acl.enable", false)?,
            admins: site.acl_or("yarn.admin.acl", "*"),
            sign_in,
            log_server: text("yarn.log.server.url"),
            log_service: text("yarn.log.server.web-service.url"),
        })
    }

    pub fn log_readers(&self, has_kerberos: bool, own: &config::Yarn) -> LogReaders {
        match self.sign_in {
            _ if own.open_logs || !has_kerberos => LogReaders::Visitors,
            SignIn::Simple { .. } => LogReaders::Nobody,
            SignIn::Kerberos(_) => LogReaders::Listed,
        }
    }

    /// Says so if logs are closed to all, or open to all on a cluster that is meant to be secure.
    pub fn warning(&self, has_kerberos: bool, own: &config::Yarn) -> Option<&'static str> {
        let admits_all = !self.has_acls || acl::is_open(&self.admins);
        match (self.log_readers(has_kerberos, own), &self.sign_in) {
            (LogReaders::Nobody, _) => Some(NO_LOGS),
            (LogReaders::Visitors, SignIn::Simple { .. }) if has_kerberos => Some(
                "the web port shows all logs to anybody under any name: \
                 remove yarn.open-logs from nodeward.toml, and set hadoop.http.authentication.type to kerberos",
            ),
            (LogReaders::Visitors, SignIn::Kerberos(_)) if admits_all => Some(
                "the web port shows all logs to anybody who signs in: \
                 set yarn.acl.enable, and yarn.admin.acl to less than `*`",
            ),
            _ => None,
        }
    }
}
