//! The requests about the node as a whole: its state, labels and pools.

use std::sync::Arc;

use axum::Json;
use axum::body::Body;
use axum::extract::State;
use axum::http::header;
use axum::response::{IntoResponse, Response};
use serde::Deserialize;

use super::Shared;
use crate::api::DrainBody;
use crate::api::extract::{Answer, Failure, JsonBody, Params, invalid};
use crate::node::RefusalKind::Forbidden;
use crate::node::{Caller, EXECUTOR_DOWN, LabelChange, LabelsView, Node, PoolsView, Status, Used};
use crate::pools::Plan;
use crate::units::Span;

fn require_admin(node: &Node, caller: Caller) -> Answer<()> {
    let report = node.report();
    match caller.admin {
        true => Ok(()),
        false if report.executor_is_down() && !report.config.node.admins.is_empty() => {
            Err(Failure(anyhow::anyhow!(
                "only root may do this now, because node.admins cannot be looked up: {EXECUTOR_DOWN}"
            )))
        }
        false => Err(Forbidden
            .because("only root, the agent's owner and node.admins may do this")
            .into()),
    }
}

/// What the node offers, enforces and has free.
#[cfg_attr(test, utoipa::path(
    get, path = "/v1/status",
    responses((status = 200, description = "The node", body = Status)),
))]
pub(super) async fn status(State(node): Shared) -> Answer<Json<Status>> {
    Ok(Json(node.status().await?))
}

/// A reading of the node, its pools, its GPUs and the running containers.
#[cfg_attr(test, utoipa::path(
    get, path = "/v1/top",
    responses((status = 200, description = "The reading", body = crate::node::Sample)),
))]
pub(super) async fn top(State(node): Shared, caller: Caller) -> Answer<Response> {
    let answer = node.sample(move |sample| Json(sample.seen_by(caller)).into_response());
    Ok(answer.await?)
}

/// What happens from now on.
#[cfg_attr(test, utoipa::path(
    get, path = "/v1/events",
    responses((status = 200, description = "One on each line, without end", body = crate::node::Event, content_type = "application/x-ndjson")),
))]
pub(super) async fn events(State(node): Shared, caller: Caller) -> Answer<Response> {
    let lines = futures_util::stream::unfold(node.events(caller)?, |mut listener| async move {
        Some((anyhow::Ok(listener.next().await?), listener))
    });
    let kind = [(header::CONTENT_TYPE, "application/x-ndjson")];
    Ok((kind, Body::from_stream(lines)).into_response())
}

/// The metrics, local jobs included.
#[cfg_attr(test, utoipa::path(
    get, path = "/v1/metrics",
    responses((status = 200, description = "Prometheus's text format", body = String)),
))]
pub(super) async fn metrics(State(node): Shared) -> Answer<Response> {
    Ok(crate::api::metrics::scrape(&node, true).await?)
}

/// The labels, and where each came from.
#[cfg_attr(test, utoipa::path(
    get, path = "/v1/labels",
    responses((status = 200, description = "The labels", body = LabelsView)),
))]
pub(super) async fn labels(State(node): Shared) -> Json<LabelsView> {
    Json(node.labels_view().await)
}

/// Changes the labels. For administrators.
#[cfg_attr(test, utoipa::path(
    post, path = "/v1/labels", request_body = LabelChange,
    responses((status = 200, description = "The labels", body = LabelsView)),
))]
pub(super) async fn change_labels(
    State(node): Shared,
    caller: Caller,
    JsonBody(change): JsonBody<LabelChange>,
) -> Answer<Json<LabelsView>> {
    require_admin(&node, caller)?;
    node.change_labels(&change)?;
    Ok(labels(State(node)).await)
}

/// Reads the labels file and scripts now. For administrators.
#[cfg_attr(test, utoipa::path(
    post, path = "/v1/labels/refresh",
    responses((status = 200, description = "The labels", body = LabelsView)),
))]
pub(super) async fn refresh_labels(
    State(node): Shared,
    caller: Caller,
) -> Answer<Json<LabelsView>> {
    require_admin(&node, caller)?;
    node.refresh_labels().await.map_err(invalid)?;
    Ok(labels(State(node)).await)
}

/// The pools, with their shares and use.
#[cfg_attr(test, utoipa::path(
    get, path = "/v1/pools",
    responses((status = 200, description = "The pools", body = PoolsView)),
))]
pub(super) async fn pools(State(node): Shared) -> Json<PoolsView> {
    Json(node.pools_view().await)
}

/// The pools file in force.
#[cfg_attr(test, utoipa::path(
    get, path = "/v1/pools/plan",
    responses((status = 200, description = "Its form may change between versions", body = Object)),
))]
pub(super) async fn plan(State(node): Shared) -> Json<Arc<Plan>> {
    Json(node.plan())
}

#[derive(Deserialize)]
#[cfg_attr(test, derive(utoipa::IntoParams), into_params(parameter_in = Query))]
#[serde(deny_unknown_fields)]
pub(super) struct UsageQuery {
    /// How far back to go; 30 days if absent.
    since: Option<Span>,
}

/// What each user has used in each pool.
#[cfg_attr(test, utoipa::path(
    get, path = "/v1/usage", params(UsageQuery),
    responses((status = 200, description = "The sums", body = Vec<Used>)),
))]
pub(super) async fn usage(
    State(node): Shared,
    Params((), query): Params<(), UsageQuery>,
) -> Answer<Json<Vec<Used>>> {
    let period = query.since.unwrap_or(Span::secs(30 * 86_400));
    Ok(Json(node.usage(period).await?))
}

/// Starts nothing new until a resume. For administrators.
#[cfg_attr(test, utoipa::path(
    post, path = "/v1/drain", request_body = Option<DrainBody>,
    responses((status = 200, description = "The node", body = Status)),
))]
pub(super) async fn drain(
    State(node): Shared,
    caller: Caller,
    JsonBody(body): JsonBody<DrainBody>,
) -> Answer<Json<Status>> {
    require_admin(&node, caller)?;
    if body
        .reason
        .as_ref()
        .is_some_and(|reason| reason.len() > 1000)
    {
        return Err(invalid(
            "the reason is over the limit of 1000 bytes: shorten it",
        ));
    }
    node.drain(body.deadline, body.reason).await?;
    status(State(node)).await
}

/// Ends a drain. For administrators.
#[cfg_attr(test, utoipa::path(
    post, path = "/v1/resume",
    responses((status = 200, description = "The node", body = Status)),
))]
pub(super) async fn resume(State(node): Shared, caller: Caller) -> Answer<Json<Status>> {
    require_admin(&node, caller)?;
    node.resume().await?;
    status(State(node)).await
}

/// Applies the config again. For administrators.
#[cfg_attr(test, utoipa::path(
    post, path = "/v1/reload",
    responses((status = 200, description = "The node", body = Status)),
))]
pub(super) async fn reload(State(node): Shared, caller: Caller) -> Answer<Json<Status>> {
    require_admin(&node, caller)?;
    node.reload().await?;
    status(State(node)).await
}
