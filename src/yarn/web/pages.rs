//! The pages of the node, its applications and its containers.

use std::time::Duration;

use askama::Template;
use askama::filters::HtmlSafe;
use axum::Extension;
use axum::extract::{Path, State};
use axum::http::Uri;

use super::html::{Badge, Gauge, Page, moment, shown};
use super::logs::{self, Listed};
use super::{Answer, Shared, Visitor, app_id, container_id, not_found, number, rest};
use crate::container::Service;
use crate::node::{Caller, ContainerView};
use crate::units::{Size, Span, Vcores, now_ms, rounded};
use crate::yarn::entry::Entry;
use crate::yarn::proto::exit_status::*;
use crate::yarn::proto::{AppId, ContainerId};
use crate::yarn::{Yarn, capacity};

/// Each row costs the kernel several files.
const ROWS: usize = 100;
/// Success, and the stops that are not the container's doing.
const BLAMELESS: [i32; 6] = [
    0,
    ABORTED,
    KILLED_BY_MASTER,
    KILLED_BY_RESOURCE_MANAGER,
    KILLED_AFTER_APP_ENDED,
    KILLED_BY_NODE_SCHEDULER,
];
const STRANGER: Caller = Caller {
    uid: u32::MAX,
    admin: false,
};

type Facts = Vec<(&'static str, String)>;

#[derive(Template)]
#[template(path = "node.html", config = "src/yarn/web/templates/askama.toml")]
struct NodePage<'a> {
    host: &'a str,
    health: Badge,
    closed: Option<String>,
    gauges: Vec<(&'static str, Gauge)>,
    facts: Facts,
    containers: Table,
}

#[derive(Template)]
#[template(
    path = "applications.html",
    config = "src/yarn/web/templates/askama.toml"
)]
struct AppsPage {
    apps: Vec<App>,
}

#[derive(Template)]
#[template(
    path = "application.html",
    config = "src/yarn/web/templates/askama.toml"
)]
struct AppPage {
    app: App,
    containers: Table,
}

#[derive(Template)]
#[template(
    path = "containers.html",
    config = "src/yarn/web/templates/askama.toml"
)]
struct ContainersPage {
    containers: Table,
}

#[derive(Template)]
#[template(path = "container.html", config = "src/yarn/web/templates/askama.toml")]
struct ContainerPage {
    id: ContainerId,
    /// Logs outlast the ledger's entry.
    container: Option<Container>,
    logs: Vec<Listed>,
}

#[derive(Template)]
#[template(path = "table.html", config = "src/yarn/web/templates/askama.toml")]
struct Table {
    rows: Vec<Container>,
    total: usize,
    previous: Option<usize>,
    next: Option<usize>,
}

impl HtmlSafe for Table {}

/// What has been granted to containers that have not finished.
#[derive(Default)]
struct Held {
    containers: usize,
    memory: Size,
    vcores: u64,
    gpus: u64,
}

struct App {
    id: AppId,
    state: Badge,
    user: String,
    held: Held,
}

struct Container {
    id: ContainerId,
    state: Badge,
    user: String,
    memory: Gauge,
    cores: Gauge,
    time: String,
    facts: Facts,
    diagnostics: String,
}

fn badge(text: &'static str) -> Badge {
    let tone = match text {
        "RUNNING" | "HEALTHY" => "good",
        "DONE" | "FINISHED" => "",
        "FAILED" | "UNHEALTHY" => "bad",
        _ => "warn",
    };
    Badge { text, tone }
}

impl Held {
    fn by<'a>(entries: impl Iterator<Item = &'a Entry>) -> Held {
        let mut held = Held::default();
        for entry in entries.filter(|entry| entry.outcome.is_none()) {
            let resource = &entry.grant.resource;
            held.containers += 1;
            held.memory.0 += Size::mib(resource.memory_mb.unsigned_abs()).0;
            held.vcores += u64::from(resource.vcores.unsigned_abs());
            held.gpus += resource.gpus().unsigned_abs();
        }
        held
    }
}

impl App {
    fn find(yarn: &Yarn, id: AppId) -> Option<App> {
        yarn.with(|ledger| {
            let app = ledger.apps.get(&id)?;
            Some(App {
                id,
                state: badge(rest::app_state(app)),
                user: app.submitter.clone(),
                held: Held::by(ledger.containers_of(id)),
            })
        })
    }
}

impl Container {
    fn find(yarn: &Yarn, id: ContainerId) -> Option<Container> {
        let (grant, outcome, state, run) = yarn.with(|ledger| {
            let it = ledger.containers.get(&id)?;
            Some((
                it.grant.clone(),
                it.outcome.clone(),
                rest::container_state(it),
                it.run,
            ))
        })?;
        let local = id.local(run).ok()?;
        let view = yarn.node.container(STRANGER, &local).ok();
        let memory = (yarn.node.cgroup(&local)).and_then(|it| it.unreclaimable_bytes());
        let ran_ms = view.as_ref().and_then(|it| {
            let until = it.finished_at_ms.unwrap_or_else(now_ms);
            Some(until.saturating_sub(it.started_at_ms?))
        });
        let cpu_seconds = view.as_ref().and_then(|it| it.cpu_seconds);
        let cores = (cpu_seconds.zip(ran_ms)).map(|(cpu, ms)| cpu * 1000.0 / ms.max(1) as f64);

        let mut facts = view.as_ref().map(counters).unwrap_or_default();
        facts.extend(
            grant
                .is_opportunistic()
                .then(|| ("Type", "Opportunistic".into())),
        );
        facts.extend((run > 0).then(|| ("Restarts", run.to_string())));
        facts.extend(
            outcome
                .iter()
                .map(|it| ("Exit status", it.status.to_string())),
        );
        let failed = outcome
            .as_ref()
            .is_some_and(|it| !BLAMELESS.contains(&it.status));
        let (resource, node) = (&grant.resource, &yarn.node.report().capacity);
        let share = node.cpu_limit_cores * f64::from(resource.vcores) / f64::from(node.vcores);
        let thousandths = |cores: f64| (cores * 100.0).round() as u64 * 10;
        facts.push(("Vcores", resource.vcores.to_string()));
        Some(Container {
            id,
            state: badge(if failed { "FAILED" } else { state }),
            memory: Gauge::new(memory, Size::mib(resource.memory_mb.unsigned_abs()).0, Size)
                .alarming(),
            cores: Gauge::new(cores.map(thousandths), thousandths(share), Vcores),
            time: ran_ms.map_or("–".into(), |ms| {
                Span(Duration::from_secs(ms / 1000)).to_string()
            }),
            facts,
            diagnostics: outcome
                .map(|it| shown(it.diagnostics.as_bytes()))
                .unwrap_or_default(),
            user: grant.submitter,
        })
    }
}

fn counters(view: &ContainerView) -> Facts {
    let seconds = |seconds| format!("{} s", rounded(seconds, 1));
    let size = |bytes| Size(bytes).to_string();
    let facts = [
        ("Started", view.started_at_ms.map(moment)),
        ("Runs as", Some(view.user.clone())),
        ("CPU time", view.cpu_seconds.map(seconds)),
        ("Throttled for", view.throttled_seconds.map(seconds)),
        ("Memory with page cache", view.memory_used_bytes.map(size)),
        ("Peak with page cache", view.peak_memory_bytes.map(size)),
        ("GPUs", (view.gpus > 0).then(|| view.gpu_uuids.join(", "))),
    ];
    let known = facts
        .into_iter()
        .filter_map(|(name, value)| Some((name, value?)));
    known.collect()
}

impl Table {
    /// The containers of these applications, those that have finished last.
    fn of(yarn: &Yarn, apps: &[AppId], uri: &Uri) -> Answer<Table> {
        let mut ids: Vec<_> = yarn.with(|ledger| {
            let entries = apps.iter().flat_map(|&app| ledger.containers_of(app));
            entries
                .map(|it| (it.outcome.is_some(), it.grant.id))
                .collect()
        });
        ids.sort();
        let from = number(uri, "from")?.unwrap_or(0).clamp(0, ids.len() as i64) as usize;
        let shown = ids.iter().skip(from).take(ROWS);
        Ok(Table {
            rows: shown
                .filter_map(|&(_, id)| Container::find(yarn, id))
                .collect(),
            total: ids.len(),
            previous: (from > 0).then(|| from.saturating_sub(ROWS)),
            next: Some(from + ROWS).filter(|&next| next < ids.len()),
        })
    }
}

pub async fn node(
    State(yarn): Shared,
    Extension(visitor): Extension<Visitor>,
    uri: Uri,
) -> Answer<Page> {
    let containers = Table::of(&yarn, &visitor.apps(&yarn).await, &uri)?;
    let report = yarn.node.report();
    let [memory_mb, vcores, gpus] = capacity(&report).map(i64::unsigned_abs);
    let (memory, held) = (
        Size::mib(memory_mb).0,
        yarn.with(|ledger| Held::by(ledger.unfinished())),
    );
    let used = report
        .placement
        .service(Service::Yarn)
        .unreclaimable_bytes();
    let mut gauges = vec![
        (
            "Memory in use",
            Gauge::new(used.or(Some(0)), memory, Size).alarming(),
        ),
        (
            "Memory allocated",
            Gauge::new(Some(held.memory.0), memory, Size),
        ),
        (
            "Vcores allocated",
            Gauge::new(Some(held.vcores), vcores, u64::from),
        ),
    ];
    if yarn.settings.offers_gpus {
        gauges.push((
            "GPUs allocated",
            Gauge::new(Some(held.gpus), gpus, u64::from),
        ));
    }
    let link = yarn.node.link("yarn").map(|link| link.detail);
    let mut facts = vec![
        ("ResourceManager", link.unwrap_or_default()),
        ("Containers", held.containers.to_string()),
        ("CPU", report.capacity.cpu_limit_in_words()),
        ("Labels", report.labels().join(", ")),
        ("Agent started", moment(yarn.started_at_ms.unsigned_abs())),
        ("Version", env!("CARGO_PKG_VERSION").into()),
    ];
    facts.retain(|(_, value)| !value.is_empty());
    let closed = report.closed();
    let health = match (&report.health.unhealthy, &closed) {
        (Some(_), _) => "UNHEALTHY",
        (None, Some(_)) => "DRAINING",
        (None, None) => "HEALTHY",
    };
    let page = NodePage {
        host: &yarn.id.host,
        health: badge(health),
        closed,
        gauges,
        facts,
        containers,
    };
    Ok(Page::new("Node", &page))
}

pub async fn apps(State(yarn): Shared, Extension(visitor): Extension<Visitor>) -> Page {
    let ids = visitor.apps(&yarn).await.into_iter().rev();
    let apps = ids.filter_map(|id| App::find(&yarn, id)).collect();
    Page::new("Applications", &AppsPage { apps })
}

pub async fn app(
    State(yarn): Shared,
    Extension(visitor): Extension<Visitor>,
    Path(id): Path<String>,
    uri: Uri,
) -> Answer<Page> {
    let id = visitor.view(&yarn, app_id(&id)?).await?.app;
    let page = AppPage {
        app: App::find(&yarn, id).ok_or_else(|| not_found(id))?,
        containers: Table::of(&yarn, &[id], &uri)?,
    };
    Ok(Page::new(id, &page))
}

pub async fn containers(
    State(yarn): Shared,
    Extension(visitor): Extension<Visitor>,
    uri: Uri,
) -> Answer<Page> {
    let containers = Table::of(&yarn, &visitor.apps(&yarn).await, &uri)?;
    Ok(Page::new("Containers", &ContainersPage { containers }))
}

pub async fn container(
    State(yarn): Shared,
    Extension(visitor): Extension<Visitor>,
    Path(id): Path<String>,
) -> Answer<Page> {
    let id = container_id(&id)?;
    let owner = visitor.view(&yarn, id.app()).await?;
    let files = logs::files(&yarn, &owner, id).await?;
    let mut container = Container::find(&yarn, id);
    if let Some(container) = &mut container
        && visitor.view_logs(&yarn, id.app()).await.is_err()
    {
        container.diagnostics.clear();
    }
    let page = ContainerPage {
        id,
        container,
        logs: files
            .iter()
            .map(|log| Listed::of(&owner, id, log))
            .collect(),
    };
    match page.container.is_none() && page.logs.is_empty() {
        true => Err(not_found(id)),
        false => Ok(Page::new(id, &page)),
    }
}
