//! The table of requests. Each handler says who may make its request, and what that asks of the node.

mod containers;
mod node;

use std::sync::Arc;

use axum::Router;
use axum::extract::{Request, State};
use axum::handler::Handler;
use axum::http::Method;
use axum::routing::{self, MethodRouter};

use super::extract::Failure;
use crate::node::Node;
use crate::node::RefusalKind::NotFound;

type Shared = State<Arc<Node>>;

type Route = (Method, &'static str, MethodRouter<Arc<Node>>);

fn get<T: 'static>(path: &'static str, handler: impl Handler<T, Arc<Node>>) -> Route {
    (Method::GET, path, routing::get(handler))
}

fn post<T: 'static>(path: &'static str, handler: impl Handler<T, Arc<Node>>) -> Route {
    (Method::POST, path, routing::post(handler))
}

fn bulky((method, path, handler): Route) -> Route {
    let in_turn = axum::middleware::from_fn(super::serve::in_turn);
    (method, path, handler.route_layer(in_turn))
}

pub(super) fn all() -> Vec<Route> {
    vec![
        get("/v1/status", node::status),
        bulky(get("/v1/containers", containers::list)),
        post("/v1/containers", containers::submit),
        get("/v1/containers/{id}", containers::show),
        post("/v1/containers/{id}/attach", containers::reattach),
        get("/v1/containers/{id}/logs/{stream}", containers::logs),
        get("/v1/containers/{id}/wait", containers::wait),
        post("/v1/containers/{id}/kill", containers::kill),
        post("/v1/wait", containers::wait_for_all),
        bulky(get("/v1/ps", containers::ps)),
        bulky(get("/v1/top", node::top)),
        get("/v1/events", node::events),
        bulky(get("/v1/metrics", node::metrics)),
        get("/v1/labels", node::labels),
        post("/v1/labels", node::change_labels),
        post("/v1/labels/refresh", node::refresh_labels),
        get("/v1/pools", node::pools),
        get("/v1/pools/plan", node::plan),
        get("/v1/usage", node::usage),
        post("/v1/drain", node::drain),
        post("/v1/resume", node::resume),
        post("/v1/reload", node::reload),
    ]
}

#[cfg(test)]
#[derive(utoipa::OpenApi)]
#[openapi(paths(
    node::status,
    containers::list,
    containers::submit,
    containers::show,
    containers::reattach,
    containers::logs,
    containers::wait,
    containers::kill,
    containers::wait_for_all,
    containers::ps,
    node::top,
    node::events,
    node::metrics,
    node::labels,
    node::change_labels,
    node::refresh_labels,
    node::pools,
    node::plan,
    node::usage,
    node::drain,
    node::resume,
    node::reload
))]
pub(super) struct Described;

pub fn router(node: Arc<Node>) -> Router {
    let unknown = async |request: Request| {
        Failure(NotFound.because(format!(
            "there is no {} {}: see docs/api.md",
            request.method(),
            request.uri().path()
        )))
    };
    let add = |router: Router<_>, (_, path, handler)| router.route(path, handler);
    (all().into_iter().fold(Router::new(), add))
        .fallback(unknown)
        .method_not_allowed_fallback(unknown)
        .with_state(node)
}
