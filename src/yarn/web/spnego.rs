//! Signing in with a Kerberos ticket (RFC 4559).

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use axum::http::{HeaderMap, StatusCode, header};
use axum::response::{IntoResponse, Response};
use base64::prelude::*;
use tokio::sync::Mutex;
use tokio::task::spawn_blocking;

use super::settings::Spnego;
use super::sign_in::Entry;
use crate::executor::protocol::Request;
use crate::hadoop::cookie::Signer;
use crate::hadoop::keytab::Keytab;
use crate::sys::gss::{self, Credential};
use crate::yarn::kerberos::with_host;
use crate::yarn::{EXECUTOR_TIME, executor_within};
use crate::yarn::{Yarn, now_ms};

const SCHEME: &str = "Negotiate";
/// A sign-in after this long has the keytab read again, as its keys may have changed.
const KEEP_KEYS: Duration = Duration::from_secs(10);

pub struct Guard {
    yarn: Arc<Yarn>,
    settings: Arc<Spnego>,
    signer: Signer,
    default_realm: String,
    keys: Mutex<Kept>,
    /// The user that the node's own principal stands for.
    pub daemon: Option<String>,
}

#[derive(Default)]
struct Kept {
    keys: Option<Arc<Credential>>,
    read_at: Option<Instant>,
}

impl Spnego {
    /// The keys that open tickets for this port on `host`.
    pub fn keys(&self, keytab: Result<Vec<u8>>, host: &str) -> Result<Credential> {
        let principal = self.principal.as_ref().map(|it| with_host(it, host));
        let keys = keytab.and_then(|keytab| {
            Credential::acceptor(&keytab, principal.as_deref()).with_context(|| {
                format!(
                    "wrong keytab: compare `klist -k` of {} with {}",
                    Keytab::Web.keys()[0],
                    principal.as_deref().unwrap_or("HTTP/_HOST")
                )
            })
        });
        keys.context("the web port cannot check Kerberos tickets")
    }
}

impl Guard {
    pub async fn new(yarn: Arc<Yarn>, settings: Arc<Spnego>) -> Result<Guard> {
        let shared: Result<Option<Vec<u8>>> = executor_within(
            EXECUTOR_TIME,
            yarn.node.executor().ask(&Request::CookieSecret),
        )
        .await;
        let problem = (shared.as_ref().err())
            .map(|error| format!("the web port's cookies are good on this node alone: {error:#}"));
        yarn.node.set_problem("yarn cookie", problem);
        let mut own = [0; 32];
        rustix::rand::getrandom(&mut own, rustix::rand::GetRandomFlags::empty())?;

        let default_realm = spawn_blocking(gss::default_realm)
            .await?
            .unwrap_or_default();
        let daemon = yarn.settings.kerberos.as_ref().and_then(|it| {
            let principal = with_host(&it.principal, &yarn.id.host);
            settings.rules.short_name(&principal, &default_realm).ok()
        });
        let guard = Guard {
            signer: Signer::new(&shared.ok().flatten().unwrap_or(own.into())),
            keys: Mutex::default(),
            yarn,
            settings,
            default_realm,
            daemon,
        };
        // A wrong keytab shuts the port, and shows in `status` at once. The node works on.
        guard.keys().await;
        Ok(guard)
    }

    pub async fn admit(&self, cookies: &[&str], headers: &HeaderMap) -> Result<Entry, Response> {
        if let Some(user) = cookies.iter().find_map(|it| self.signer.user(it, now_ms())) {
            return Ok(Entry {
                user: user.into(),
                cookie: None,
                header: None,
            });
        }
        let offer =
            (headers.get(header::AUTHORIZATION)).and_then(|it| it.to_str().ok()?.split_once(' '));
        let Some((_, token)) = offer.filter(|(scheme, _)| scheme.eq_ignore_ascii_case(SCHEME))
        else {
            let hint = "Sign in with Kerberos: run kinit, and use `curl --negotiate -u :` or a browser that is set up for it.\n";
            return Err((
                StatusCode::UNAUTHORIZED,
                [(header::WWW_AUTHENTICATE, SCHEME)],
                hint,
            )
                .into_response());
        };
        let refusal = |error| {
            (
                StatusCode::FORBIDDEN,
                format!("cannot sign you in: {error:#}\n"),
            )
                .into_response()
        };
        self.accept(token).await.map_err(refusal)
    }

    async fn accept(&self, token: &str) -> Result<Entry> {
        let token = BASE64_STANDARD
            .decode(token.trim())
            .context("the token is not base64")?;
        let (keys, settings, realm) = (
            self.keys()
                .await
                .context("this node has no keys; `nodeward status` there says why")?,
            self.settings.clone(),
            self.default_realm.clone(),
        );
        let check = move || {
            let mut context = gss::Context::accept(keys);
            let reply = context.step(&token)?;
            ensure!(
                context.is_established(),
                "the token holds no Kerberos ticket; run kinit"
            );
            let principal = context.client()?;
            Ok((
                settings.rules.short_name(&principal, &realm)?,
                principal,
                reply,
            ))
        };
        let (user, principal, reply) = spawn_blocking(check).await??;
        let expires_ms = now_ms() + i64::from(self.settings.cookie_seconds) * 1000;
        let proof = format!("{SCHEME} {}", BASE64_STANDARD.encode(&reply));
        Ok(Entry {
            cookie: self.signer.issue(&user, &principal, expires_ms),
            header: (!reply.is_empty()).then_some((header::WWW_AUTHENTICATE, proof)),
            user,
        })
    }

    /// The last that could be read.
    async fn keys(&self) -> Option<Arc<Credential>> {
        let mut kept = self.keys.lock().await;
        if kept.read_at.is_none_or(|it| it.elapsed() > KEEP_KEYS) {
            let keytab = self.yarn.node.executor().keytab(Keytab::Web);
            let keytab = executor_within(EXECUTOR_TIME, keytab).await;
            let (settings, host) = (self.settings.clone(), self.yarn.id.host.clone());
            let read = spawn_blocking(move || settings.keys(keytab, &host))
                .await
                .ok()?;
            let failure = read.map(|new| kept.keys = Some(new.into())).err();
            (self.yarn.node).set_problem("yarn web keytab", failure.map(|it| format!("{it:#}")));
            kept.read_at = Some(Instant::now());
        }
        kept.keys.clone()
    }
}
