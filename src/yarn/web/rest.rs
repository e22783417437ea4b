//! The node, its applications and its containers, in the JSON of Hadoop's NodeManager.

use axum::extract::{Path, State};
use axum::http::Uri;
use axum::{Extension, Json};
use serde_json::{Value, json};

use super::{Answer, Shared, Visitor, app_id, container_id, logs, not_found, parameter};
use crate::yarn::entry::{Entry, Phase};
use crate::yarn::ledger::App;
use crate::yarn::proto::{AppId, GPU};
use crate::yarn::worker::{LogFile, Task};
use crate::yarn::{HADOOP_VERSION, SHUFFLE, Yarn, capacity, now_ms};

pub async fn info(State(yarn): Shared) -> Json<Value> {
    let report = yarn.node.report();
    let [memory_mb, vcores, _] = capacity(&report);
    Json(json!({"nodeInfo": {
        "id": yarn.id.to_string(),
        "nodeHostName": yarn.id.host,
        "nodeHealthy": report.health.unhealthy.is_none(),
        "healthReport": report.closed().unwrap_or_default(),
        "totalPmemAllocatedContainersMB": memory_mb,
        "totalVmemAllocatedContainersMB": memory_mb,
        "totalVCoresAllocatedContainers": vcores,
        "pmemCheckEnabled": yarn.settings.limits_memory,
        "vmemCheckEnabled": false,
        "lastNodeUpdateTime": now_ms(),
        "nmStartupTime": yarn.started_at_ms,
        "hadoopVersion": HADOOP_VERSION,
        "nodeManagerVersion": HADOOP_VERSION,
        "nodeManagerBuildVersion": concat!("nodeward ", env!("CARGO_PKG_VERSION")),
    }}))
}

pub fn app_state(app: &App) -> &'static str {
    match app.ended_at_ms {
        Some(_) => "FINISHED",
        None => "RUNNING",
    }
}

fn describe_app(yarn: &Yarn, id: AppId) -> Option<Value> {
    yarn.with(|ledger| {
        let app = ledger.apps.get(&id)?;
        let containers = ledger
            .containers_of(id)
            .map(|entry| entry.grant.id.to_string());
        Some(json!({
            "id": id.to_string(),
            "state": app_state(app),
            "user": app.submitter,
            "containerids": Vec::from_iter(containers),
        }))
    })
}

pub async fn apps(
    State(yarn): Shared,
    Extension(visitor): Extension<Visitor>,
    uri: Uri,
) -> Json<Value> {
    let ids = visitor.apps(&yarn).await;
    let mut apps: Vec<_> = ids
        .into_iter()
        .filter_map(|id| describe_app(&yarn, id))
        .collect();
    for filter in ["state", "user"] {
        if let Some(wanted) = parameter(&uri, filter) {
            apps.retain(|app| app[filter] == wanted);
        }
    }
    Json(json!({"apps": {"app": apps}}))
}

pub async fn app(
    State(yarn): Shared,
    Extension(visitor): Extension<Visitor>,
    Path(id): Path<String>,
) -> Answer<Json<Value>> {
    let id = app_id(&id)?;
    visitor.view(&yarn, id).await?;
    Ok(Json(json!({"app": describe_app(&yarn, id)})))
}

pub fn container_state(entry: &Entry) -> &'static str {
    match entry.phase {
        _ if entry.outcome.is_some() => "DONE",
        Phase::Preparing => "LOCALIZING",
        Phase::Queued | Phase::Starting => "SCHEDULED",
        Phase::Running if entry.stop.is_some() => "KILLING",
        Phase::Running if entry.next.is_some() || entry.upgrading => "REINITIALIZING",
        Phase::Running => "RUNNING",
    }
}

fn describe_container(yarn: &Yarn, entry: &Entry, may_read_logs: bool) -> Value {
    let (status, grant) = (entry.status(), &entry.grant);
    let scheme = if yarn.settings.tls.web {
        "https"
    } else {
        "http"
    };
    json!({
        "id": grant.id.to_string(),
        "state": container_state(entry),
        "exitCode": status.exit_status,
        "diagnostics": if may_read_logs { &*status.diagnostics } else { "" },
        "user": grant.submitter,
        "totalMemoryNeededMB": grant.resource.memory_mb,
        "totalVCoresNeeded": grant.resource.vcores,
        "executionType": if grant.is_opportunistic() { "OPPORTUNISTIC" } else { "GUARANTEED" },
        "containerLogsLink": format!("{scheme}://{}:{}{}", yarn.id.host, yarn.http_port, logs::link(grant.id, &grant.submitter)),
        "nodeId": yarn.id.to_string(),
    })
}

pub async fn containers(
    State(yarn): Shared,
    Extension(visitor): Extension<Visitor>,
) -> Json<Value> {
    let mut all = Vec::new();
    for app in visitor.apps(&yarn).await {
        let may_read_logs = visitor.view_logs(&yarn, app).await.is_ok();
        let describe = |entry: &Entry| describe_container(&yarn, entry, may_read_logs);
        yarn.with(|ledger| all.extend(ledger.containers_of(app).map(describe)));
    }
    Json(json!({"containers": {"container": all}}))
}

pub async fn container(
    State(yarn): Shared,
    Extension(visitor): Extension<Visitor>,
    Path(id): Path<String>,
) -> Answer<Json<Value>> {
    let id = container_id(&id)?;
    let owner = visitor.view(&yarn, id.app()).await?;
    let may_read_logs = visitor.view_logs(&yarn, id.app()).await.is_ok();
    let describe = |entry: &Entry| describe_container(&yarn, entry, may_read_logs);
    let found = yarn.with(|ledger| ledger.containers.get(&id).map(describe));
    let mut container = found.ok_or_else(|| not_found(id))?;
    let logs: Vec<LogFile> = yarn
        .workers
        .perform(&owner, &Task::ListLogs(id))
        .await
        .unwrap_or_default();
    container["containerLogFiles"] = logs.into_iter().map(|log| log.name).collect();
    Ok(Json(json!({"container": container})))
}

pub async fn resource(State(yarn): Shared, Path(name): Path<String>) -> Json<Value> {
    if name != GPU || !yarn.settings.offers_gpus {
        return Json(json!({}));
    }
    let report = yarn.node.report();
    let devices = report.gpus().iter().enumerate();
    let devices = devices.map(|(index, gpu)| json!({"index": index, "minorNumber": gpu.minor}));
    Json(json!({"totalGpuDevices": Vec::from_iter(devices)}))
}

pub async fn services(State(yarn): Shared) -> Json<Value> {
    let services = yarn
        .shuffle_port
        .map(|_| json!({"name": SHUFFLE, "version": "1"}));
    Json(json!({"services": {"service": Vec::from_iter(services)}}))
}
