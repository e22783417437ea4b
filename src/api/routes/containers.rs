//! The requests about containers.

use std::collections::BTreeSet;
use std::sync::Arc;

use axum::body::Body;
use axum::extract::State;
use axum::http::{HeaderMap, StatusCode, header};
use axum::response::{IntoResponse, Response};
use axum::{Extension, Json};
use futures_util::stream::FuturesUnordered;
use hyper::upgrade::OnUpgrade;
use hyper_util::rt::TokioIo;
use serde::Deserialize;

use super::Shared;
use crate::api::extract::{Answer, Failure, JsonBody, Params, invalid};
use crate::api::serve::Peer;
use crate::api::{
    ATTACH_INPUT, ATTACH_PIPES, ATTACH_TTY, FINISHED_HEADER, ID_HEADER, KillBody, LENGTH_HEADER,
    OFFSET_HEADER, TOKEN_HEADER, WaitBody,
};
use crate::container::{ContainerId, ContainerSpec};
use crate::executor::logs::Stream;
use crate::node::RefusalKind::{Forbidden, Gone};
use crate::node::{Attach, Caller, Client, ContainerView, EXECUTOR_DOWN, Job, Node, Submission};

/// Past this many bytes, a list goes on without its commands.
const LISTED_WITH_COMMANDS: usize = 256 << 20;

fn own_job(node: &Node, caller: Caller, id: &ContainerId) -> Answer<Job> {
    let job = node.job(id)?;
    match caller.may_act_on(&job) {
        true => Ok(job),
        false if node.report().executor_is_down() => Err(Failure(anyhow::anyhow!(
            "container {id} is not yours, and other rights to it cannot be looked up: {EXECUTOR_DOWN}"
        ))),
        false => Err(Forbidden
            .because(format!(
                "container {id} is not yours: ask {} or an administrator",
                job.user
            ))
            .into()),
    }
}

#[derive(Default, Deserialize)]
#[cfg_attr(test, derive(utoipa::IntoParams), into_params(parameter_in = Query))]
#[serde(default, deny_unknown_fields)]
pub(super) struct ListQuery {
    /// Include the finished ones.
    all: bool,
}

/// The containers, without the running ones' counters.
#[cfg_attr(test, utoipa::path(
    get, path = "/v1/containers", params(ListQuery),
    responses((status = 200, description = "Oldest first", body = Vec<ContainerView>)),
))]
pub(super) async fn list(
    State(node): Shared,
    caller: Caller,
    Params((), query): Params<(), ListQuery>,
) -> Response {
    node.settle(None).await;
    let mut json = vec![b'['];
    node.list_views(caller, query.all, |mut view| {
        view.command.take_if(|_| json.len() > LISTED_WITH_COMMANDS);
        json.extend((json.len() > 1).then_some(b','));
        json.push(b'\n');
        let _ = serde_json::to_writer(&mut json, &view);
    })
    .await;
    json.extend(b"\n]\n");
    ([(header::CONTENT_TYPE, "application/json")], json).into_response()
}

#[derive(Default, Deserialize)]
#[cfg_attr(test, derive(utoipa::IntoParams), into_params(parameter_in = Query))]
#[serde(default, deny_unknown_fields)]
pub(super) struct TableQuery {
    /// Include the finished ones.
    all: bool,
    /// Cut the rows to this many columns.
    width: Option<u16>,
}

/// The table that `ps` prints.
#[cfg_attr(test, utoipa::path(
    get, path = "/v1/ps", params(TableQuery),
    responses((status = 200, description = "Empty if it has no rows", body = String)),
))]
pub(super) async fn ps(
    State(node): Shared,
    caller: Caller,
    Params((), query): Params<(), TableQuery>,
) -> String {
    crate::api::listing::table(&node, caller, query.all, query.width.map(usize::from)).await
}

/// One container, with its counters.
#[cfg_attr(test, utoipa::path(
    get, path = "/v1/containers/{id}", params(("id" = ContainerId, Path)),
    responses((status = 200, description = "The container", body = ContainerView)),
))]
pub(super) async fn show(
    State(node): Shared,
    caller: Caller,
    Params(id, _): Params<ContainerId>,
) -> Answer<Json<ContainerView>> {
    node.settle(Some(&id)).await;
    let measured = node.measure(&id).await;
    let mut view = node.container(caller, &id)?;
    view.gauges = measured
        .filter(|_| view.reason.is_none())
        .unwrap_or(view.gauges);
    Ok(Json(view))
}

/// What it takes to hand a connection over to a job's monitor.
type Handover = (Extension<Arc<Peer>>, Option<Extension<OnUpgrade>>);

fn hand_over(
    node: Arc<Node>,
    id: ContainerId,
    attach: Attach,
    (Extension(peer), upgrade): Handover,
) -> Response {
    let protocol = match attach {
        Attach::Tty => ATTACH_TTY,
        Attach::Input => ATTACH_INPUT,
        _ => ATTACH_PIPES,
    };
    let headers = [
        ("connection", "upgrade"),
        ("upgrade", protocol),
        (ID_HEADER, id.as_str()),
    ];
    let response = (StatusCode::SWITCHING_PROTOCOLS, headers).into_response();
    tokio::spawn(async move {
        let connection = upgrade?
            .0
            .await
            .ok()?
            .downcast::<TokioIo<tokio::net::UnixStream>>()
            .ok()?;
        let socket = connection.io.into_inner().into_std().ok()?;
        node.attach(
            &id,
            Client {
                socket,
                _permit: peer,
            },
        );
        Some(())
    });
    response
}

/// Queues a job.
#[cfg_attr(test, utoipa::path(
    post, path = "/v1/containers",
    params(("idempotency-key" = Option<String>, Header, description = "Makes it safe to repeat")),
    request_body = ContainerSpec,
    responses((status = 201, description = "It would survive a power cut", body = ContainerView), (status = 101, description = "Attached, in a private protocol")),
))]
pub(super) async fn submit(
    State(node): Shared,
    caller: Caller,
    headers: HeaderMap,
    handover: Handover,
    JsonBody(spec): JsonBody<ContainerSpec>,
) -> Answer<Response> {
    let attach = match headers.get(header::UPGRADE) {
        Some(protocol) if protocol == ATTACH_PIPES => Attach::Pipes,
        Some(protocol) if protocol == ATTACH_INPUT => Attach::Input,
        Some(protocol) if protocol == ATTACH_TTY => Attach::Tty,
        _ => Attach::No,
    };
    let token = headers
        .get(TOKEN_HEADER)
        .map(|token| token.to_str().ok().filter(|token| token.len() <= 128));
    let token = token
        .map(|token| {
            token.ok_or_else(|| invalid("the idempotency key must be at most 128 ASCII characters"))
        })
        .transpose()?;
    let id = node
        .submit(
            caller,
            Submission {
                spec,
                attach,
                token: token.map(String::from),
            },
        )
        .await?;
    Ok(match attach {
        Attach::No => (StatusCode::CREATED, Json(node.container(caller, &id)?)).into_response(),
        _ => hand_over(node, id, attach, handover),
    })
}

#[derive(Default, Deserialize)]
#[cfg_attr(test, derive(utoipa::IntoParams), into_params(parameter_in = Query))]
#[serde(default, deny_unknown_fields)]
pub(super) struct AttachQuery {
    /// Wait until this many attempts have ended. The answer is 410 if the job gets no other.
    attempt: u32,
}

/// Connects `run` to its job again.
#[cfg_attr(test, utoipa::path(
    post, path = "/v1/containers/{id}/attach", params(("id" = ContainerId, Path), AttachQuery),
    responses(
        (status = 101, description = "Attached, in a private protocol"),
    ),
))]
pub(super) async fn reattach(
    State(node): Shared,
    caller: Caller,
    Params(id, query): Params<ContainerId, AttachQuery>,
    handover: Handover,
) -> Answer<Response> {
    let job = node.job(&id)?;
    // To be a job's standard input is to act as its user, which administrators may not.
    if caller.uid != 0 && caller.uid != job.uid {
        return Err(Forbidden
            .because(format!("only {} may attach to job {id}", job.user))
            .into());
    }
    if !node.await_attempts(&id, query.attempt).await? {
        return Err(Gone
            .because(format!("job {id} has ended, and gets no other attempt"))
            .into());
    }
    node.require_attachable(&id)?;
    Ok(hand_over(node, id, job.attach, handover))
}

#[derive(Default, Deserialize)]
#[cfg_attr(test, derive(utoipa::IntoParams), into_params(parameter_in = Query))]
#[serde(default, deny_unknown_fields)]
pub(super) struct LogQuery {
    offset: u64,
    /// Go on until the container has ended.
    follow: bool,
}

/// A container's output.
#[cfg_attr(test, utoipa::path(
    get, path = "/v1/containers/{id}/logs/{stream}",
    params(("id" = ContainerId, Path), ("stream" = Stream, Path), LogQuery),
    responses((
        status = 200, description = "The bytes", content_type = "application/octet-stream",
        headers(("nodeward-offset" = u64), ("nodeward-length" = u64), ("nodeward-finished" = bool)),
    )),
))]
pub(super) async fn logs(
    State(node): Shared,
    caller: Caller,
    Params((id, stream), query): Params<(ContainerId, Stream), LogQuery>,
) -> Answer<Response> {
    let finished = own_job(&node, caller, &id)?.ending.is_some();
    let length = node.log_length(&id, stream);
    let (start, first) = node.read_log(&id, stream, query.offset, false).await?;
    let headers = [
        (
            header::CONTENT_TYPE.as_str(),
            "application/octet-stream".into(),
        ),
        (OFFSET_HEADER, start.to_string()),
        (LENGTH_HEADER, length.to_string()),
        (FINISHED_HEADER, finished.to_string()),
    ];
    let pieces = futures_util::stream::try_unfold((start, first), move |(offset, piece)| {
        let (node, id) = (node.clone(), id.clone());
        async move {
            let (start, piece) = match piece.is_empty() && (query.follow || offset < length) {
                true => node.read_log(&id, stream, offset, query.follow).await?,
                false => (offset, piece),
            };
            // A response has no gaps: where the cap has cut ahead of the reader, it ends.
            let next = (offset + piece.len() as u64, Vec::new());
            anyhow::Ok((start == offset && !piece.is_empty()).then_some((piece, next)))
        }
    });
    Ok((headers, Body::from_stream(pieces)).into_response())
}

/// Waits for a container to end.
#[cfg_attr(test, utoipa::path(
    get, path = "/v1/containers/{id}/wait", params(("id" = ContainerId, Path)),
    responses((status = 200, description = "It has ended", body = ContainerView)),
))]
pub(super) async fn wait(
    State(node): Shared,
    caller: Caller,
    Params(id, _): Params<ContainerId>,
) -> Answer<Json<ContainerView>> {
    node.wait(&id).await?;
    Ok(Json(node.container(caller, &id)?))
}

/// Waits for several containers to end.
#[cfg_attr(test, utoipa::path(
    post, path = "/v1/wait", request_body = WaitBody,
    responses((status = 200, description = "One on each line, as each ends", body = ContainerView, content_type = "application/x-ndjson")),
))]
pub(super) async fn wait_for_all(
    State(node): Shared,
    caller: Caller,
    JsonBody(body): JsonBody<WaitBody>,
) -> Answer<Response> {
    let ids = BTreeSet::from_iter(body.ids);
    ids.iter().try_for_each(|id| node.job(id).map(drop))?;
    let line = |id| {
        let node = node.clone();
        async move {
            node.wait(&id).await?;
            anyhow::Ok(serde_json::to_string(&node.container(caller, &id)?)? + "\n")
        }
    };
    let lines = FuturesUnordered::from_iter(ids.into_iter().map(line));
    let kind = [(header::CONTENT_TYPE, "application/x-ndjson")];
    Ok((kind, Body::from_stream(lines)).into_response())
}

/// Cancels, stops or signals a container.
#[cfg_attr(test, utoipa::path(
    post, path = "/v1/containers/{id}/kill", params(("id" = ContainerId, Path)), request_body = Option<KillBody>,
    responses((status = 200, description = "The container", body = ContainerView)),
))]
pub(super) async fn kill(
    State(node): Shared,
    caller: Caller,
    Params(id, _): Params<ContainerId>,
    JsonBody(body): JsonBody<KillBody>,
) -> Answer<Json<ContainerView>> {
    let job = node.job(&id)?;
    let job = match node.may_stop(caller, &job).await {
        // It may have started or ended meanwhile.
        true => node.job(&id)?,
        false => own_job(&node, caller, &id)?,
    };

    match body.signal {
        Some(signal) if nix::sys::signal::Signal::try_from(signal).is_err() => {
            return Err(invalid(format!(
                "{signal} is not a signal: `kill -l` lists them"
            )));
        }
        Some(signal)
            if !crate::container::ends_a_process(signal)
                || (job.admitted.is_some() && job.ending.is_none()) =>
        {
            node.signal(&id, signal)?
        }
        _ if job.admitted.is_none() => node.cancel(&id)?,
        _ => node.stop(&id),
    }
    if body.signal.is_none_or(crate::container::ends_a_process) {
        if caller.uid != job.uid {
            node.cap_grace(&id);
        }
        node.confirm_stop(&id).await?;
    }
    if let Some(patience) = body.wait {
        let _ = tokio::time::timeout(patience.0, node.wait(&id)).await;
    }
    Ok(Json(node.container(caller, &id)?))
}
