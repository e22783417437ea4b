//! Finds out whom a request is from: by its word, or by SPNEGO, and then by Hadoop's cookie.

use std::sync::Arc;

use anyhow::Result;
use axum::extract::{Request, State};
use axum::http::{HeaderMap, HeaderName, Method, StatusCode, header};
use axum::middleware::Next;
use axum::response::{AppendHeaders, IntoResponse, Response};
use percent_encoding::percent_decode_str;

use super::settings::LogReaders;
use super::spnego::Guard;
use super::{SignIn, Visitor, escaped, parameter};
use crate::yarn::{DAEMON_USER, Yarn};

const COOKIE: &str = "hadoop.auth=";

pub struct Door {
    way: Way,
    /// What follows a cookie's value.
    attributes: String,
    log_readers: LogReaders,
}

enum Way {
    Simple { anonymous: Option<String> },
    Kerberos(Box<Guard>),
}

/// A request that may go on.
pub struct Entry {
    pub user: String,
    /// The value of a new cookie.
    pub cookie: Option<String>,
    pub header: Option<(HeaderName, String)>,
}

impl Door {
    pub async fn new(yarn: &Arc<Yarn>) -> Result<Door> {
        let (web, has_kerberos) = (&yarn.settings.web, yarn.settings.kerberos.is_some());
        let report = yarn.node.report();
        let warning = web.warning(has_kerberos, &report.config.yarn);
        yarn.node.set_problem("yarn web", warning.map(String::from));
        let mut attributes = String::from("; Path=/; HttpOnly");
        attributes.extend(yarn.settings.tls.web.then_some("; Secure"));
        let way = match &web.sign_in {
            SignIn::Simple { anonymous } => Way::Simple {
                anonymous: anonymous.clone(),
            },
            SignIn::Kerberos(spnego) => {
                attributes.extend(
                    spnego
                        .cookie_domain
                        .iter()
                        .map(|it| format!("; Domain={it}")),
                );
                Way::Kerberos(Guard::new(yarn.clone(), spnego.clone()).await?.into())
            }
        };
        Ok(Door {
            way,
            attributes,
            log_readers: web.log_readers(has_kerberos, &report.config.yarn),
        })
    }
}

/// The values of Hadoop's cookie. A browser may have one for the host, and one for its domain.
fn cookies(headers: &HeaderMap) -> Vec<&str> {
    let lines = headers.get_all(header::COOKIE).into_iter();
    let pairs = lines
        .flat_map(|it| str::from_utf8(it.as_bytes()))
        .flat_map(|it| it.split(';'));
    let values = pairs.filter_map(|it| it.trim().strip_prefix(COOKIE));
    values.map(|it| it.trim_matches('"')).collect()
}

/// Without Kerberos, Hadoop too takes a request's word.
fn believe(named: Option<String>, cookies: &[&str], anonymous: &Option<String>) -> Option<Entry> {
    let remembered = cookies.iter().find_map(|cookie| {
        let name = cookie.split('&').next()?.strip_prefix("u=")?;
        Some(percent_decode_str(name).decode_utf8_lossy().into_owned())
    });
    Some(Entry {
        cookie: named
            .as_ref()
            .map(|name| format!("u={}&t=simple", escaped(name))),
        user: named.or(remembered).or(anonymous.clone())?,
        header: None,
    })
}

/// Hadoop's clients sign in with `OPTIONS`, and then send the cookie that they were given.
pub async fn identify(State(door): State<Arc<Door>>, request: Request, next: Next) -> Response {
    // `yarn logs` first asks, as nobody, whether the port answers at all.
    if request.method() == Method::HEAD {
        return StatusCode::OK.into_response();
    }
    let (mut head, body) = request.into_parts();
    let cookies = cookies(&head.headers);
    let (entry, daemon) = match &door.way {
        Way::Simple { anonymous } => {
            let entry = believe(parameter(&head.uri, "user.name"), &cookies, anonymous);
            let refusal =
                || (StatusCode::UNAUTHORIZED, "name a user with ?user.name=\n").into_response();
            (entry.ok_or_else(refusal), Some(DAEMON_USER))
        }
        Way::Kerberos(guard) => (
            guard.admit(&cookies, &head.headers).await,
            guard.daemon.as_deref(),
        ),
    };
    let Entry {
        user,
        cookie,
        header,
    } = match entry {
        Ok(entry) => entry,
        Err(refusal) => return refusal,
    };
    head.extensions.insert(Visitor {
        is_daemon: daemon == Some(&user),
        name: user,
        log_readers: door.log_readers,
    });
    let response = match head.method {
        Method::OPTIONS => StatusCode::OK.into_response(),
        _ => next.run(Request::from_parts(head, body)).await,
    };
    let cookie = cookie.map(|it| {
        (
            header::SET_COOKIE,
            format!("{COOKIE}\"{it}\"{}", door.attributes),
        )
    });
    (AppendHeaders(cookie.into_iter().chain(header)), response).into_response()
}
