//! Containers' logs, for `yarn logs` and for a browser.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use askama::Template;
use axum::body::Body;
use axum::extract::{OriginalUri, Path, State};
use axum::http::{HeaderMap, StatusCode, Uri, header};
use axum::response::{IntoResponse, Redirect, Response};
use axum::{Extension, Json};
use futures_util::{StreamExt, stream};
use serde::Deserialize;
use serde_json::json;

use super::html::{Page, moment, shown};
use super::{Answer, Shared, Visitor, container_id, escaped, not_found, number, pages, parameter};
use crate::units::Size;
use crate::yarn::Yarn;
use crate::yarn::proto::ContainerId;
use crate::yarn::worker::{LogFile, Task};
use crate::yarn::workers::Owner;

const CHUNK_BYTES: u64 = 128 << 10;
/// A page shows this much of a log unless it is told where to begin, and never more than the second.
const STEP_BYTES: u64 = 64 << 10;
const MAX_PAGE_BYTES: u64 = 512 << 10;
/// The most bytes that follow a character's first in UTF-8.
const MAX_CONTINUATION: u64 = 3;

/// A log as pages show it.
pub struct Listed {
    pub name: String,
    pub link: String,
    pub size: Size,
    pub modified: String,
}

#[derive(Template)]
#[template(path = "log.html", config = "src/yarn/web/templates/askama.toml")]
struct LogPage {
    id: ContainerId,
    log: Listed,
    part: Range<u64>,
    text: String,
}

#[derive(Deserialize)]
pub struct PagePath {
    id: String,
    #[serde(default)]
    user: String,
    name: Option<String>,
}

impl Listed {
    pub fn of(owner: &Owner, id: ContainerId, log: &LogFile) -> Listed {
        Listed {
            name: shown(log.name.as_bytes()),
            link: format!("{}/{}", link(id, &owner.submitter), escaped(&log.name)),
            size: Size(log.bytes),
            modified: moment(log.modified_at_ms),
        }
    }
}

/// Where the ResourceManager too links to.
pub fn link(id: ContainerId, submitter: &str) -> String {
    format!("/node/containerlogs/{id}/{}", escaped(submitter))
}

fn failed(error: anyhow::Error) -> (StatusCode, String) {
    (StatusCode::INTERNAL_SERVER_ERROR, format!("{error:#}\n"))
}

/// Sends a client on to the log server, once the application's logs have gone there.
fn elsewhere(yarn: &Yarn, id: ContainerId, uri: &Uri) -> Option<Response> {
    let service = yarn
        .settings
        .web
        .log_service
        .as_ref()
        .filter(|_| yarn.owner(id.app()).is_none())?;
    let path = uri.path().strip_prefix("/ws/v1/node")?;
    let query = uri
        .query()
        .map(|query| format!("{query}&"))
        .unwrap_or_default();
    let target = format!(
        "{}{path}?{query}redirected_from_node=true",
        service.trim_end_matches('/')
    );
    Some(Redirect::temporary(&target).into_response())
}

pub async fn files(yarn: &Yarn, owner: &Owner, id: ContainerId) -> Answer<Vec<LogFile>> {
    yarn.workers
        .perform(owner, &Task::ListLogs(id))
        .await
        .map_err(failed)
}

async fn open(yarn: &Yarn, owner: &Owner, id: ContainerId, name: &str) -> Answer<(LogFile, File)> {
    let task = Task::OpenLog(id, name.into());
    let (log, mut files) = yarn
        .workers
        .open::<Option<LogFile>>(owner, &task)
        .await
        .map_err(failed)?;
    log.zip(files.pop()).ok_or_else(|| not_found("that log"))
}

/// Streams part of a log as plain text, so that a browser never takes it for a page.
fn plain(before: String, file: File, part: Range<u64>, after: String) -> Response {
    let (file, end) = (Arc::new(file), part.end);
    let chunks = stream::iter(part.step_by(CHUNK_BYTES as usize)).then(move |offset| {
        let (file, mut chunk) = (
            file.clone(),
            vec![0; CHUNK_BYTES.min(end - offset) as usize],
        );
        let read = move || file.read_exact_at(&mut chunk, offset).map(|()| chunk);
        async { tokio::task::spawn_blocking(read).await? }
    });
    let text = |text: String| stream::iter([Ok(text.into_bytes())]);
    let body = Body::from_stream(text(before).chain(chunks).chain(text(after)));
    ([(header::CONTENT_TYPE, "text/plain; charset=utf-8")], body).into_response()
}

pub async fn list(
    State(yarn): Shared,
    Extension(visitor): Extension<Visitor>,
    Path(id): Path<String>,
    OriginalUri(uri): OriginalUri,
) -> Answer<Response> {
    let id = container_id(&id)?;
    if let Some(redirect) = elsewhere(&yarn, id, &uri) {
        return Ok(redirect);
    }
    let logs = files(&yarn, &visitor.view_logs(&yarn, id.app()).await?, id).await?;
    let describe = |log: &LogFile| json!({"lastModifiedTime": moment(log.modified_at_ms), "fileName": log.name, "fileSize": log.bytes.to_string()});
    let info = json!({"containerLogsInfo": {
        "containerId": id.to_string(),
        "nodeId": yarn.id.to_string(),
        "logAggregationType": "LOCAL",
        "containerLogInfo": Vec::from_iter(logs.iter().map(describe)),
    }});
    Ok(Json(info).into_response())
}

/// `size` is how much to send from the start or, if negative, from the end.
pub async fn text(
    State(yarn): Shared,
    Extension(visitor): Extension<Visitor>,
    Path((id, name)): Path<(String, String)>,
    OriginalUri(uri): OriginalUri,
) -> Answer<Response> {
    let id = container_id(&id)?;
    if let Some(redirect) = elsewhere(&yarn, id, &uri) {
        return Ok(redirect);
    }
    let (log, file) = open(&yarn, &visitor.view_logs(&yarn, id.app()).await?, id, &name).await?;
    let part = match number(&uri, "size")?.unwrap_or(i64::MAX) {
        size @ 0.. => 0..log.bytes.min(size.cast_unsigned()),
        size => log.bytes.saturating_add_signed(size)..log.bytes,
    };
    let (title, end) = (
        format!("Container: {id} on {}", yarn.id),
        format!("End of LogType:{name}"),
    );
    let before = format!(
        "{title}\nLogAggregationType: LOCAL\n{}\nLogType:{name}\nLogLastModifiedTime:{}\nLogLength:{}\nLogContents:\n",
        "=".repeat(title.len()),
        moment(log.modified_at_ms),
        log.bytes
    );
    let caveat = yarn.live(id, |_| {
        format!("This log file belongs to a running container ({id}) and so may not be complete.")
    });
    let after = format!(
        "{end}.{}\n{}\n\n",
        caveat.unwrap_or_default(),
        "*".repeat(end.len() + 50)
    );
    Ok(plain(before, file, part, after))
}

/// A container's logs, or one of them: for a browser a part, and otherwise all, as text. `start` and
/// `end` may count from the end.
pub async fn page(
    State(yarn): Shared,
    Extension(visitor): Extension<Visitor>,
    Path(PagePath { id, user, name }): Path<PagePath>,
    uri: Uri,
    headers: HeaderMap,
) -> Answer<Response> {
    let (path, id) = (Path(id.clone()), container_id(&id)?);
    let is_remote = yarn.owner(id.app()).is_none()
        || parameter(&uri, "log.aggregation.type").is_some_and(|it| it == "remote");
    if let Some(server) = &yarn.settings.web.log_server
        && yarn.settings.aggregation.is_some()
        && is_remote
    {
        let mut target = format!("{server}/{}/{id}/{id}/{}", yarn.id, escaped(&user));
        target.extend(name.map(|name| format!("/{}", escaped(&name))));
        target.extend(uri.query().map(|query| format!("?{query}")));
        return Ok(Redirect::temporary(&target).into_response());
    }
    if yarn.owner(id.app()).is_none() {
        let (status, cause) = not_found(id.app());
        return Err((
            status,
            format!(
                "{cause}If its logs were aggregated, `yarn logs -containerId {id}` has them.\n"
            ),
        ));
    }
    let owner = visitor.view_logs(&yarn, id.app()).await?;
    let Some(name) = name else {
        return Ok(pages::container(State(yarn), Extension(visitor), path)
            .await?
            .into_response());
    };
    let (log, file) = open(&yarn, &owner, id, &name).await?;
    let [start, end] = [number(&uri, "start")?, number(&uri, "end")?].map(|offset| match offset? {
        offset @ 0.. => Some(log.bytes.min(offset.cast_unsigned())),
        offset => Some(log.bytes.saturating_add_signed(offset)),
    });
    let end = end.unwrap_or(log.bytes);
    let accepted = headers.get(header::ACCEPT).and_then(|it| it.to_str().ok());
    if !accepted.is_some_and(|it| it.contains("text/html")) || parameter(&uri, "format").is_some() {
        return Ok(plain(
            String::new(),
            file,
            start.unwrap_or(0)..end,
            String::new(),
        ));
    }
    let start = start.unwrap_or(end.saturating_sub(STEP_BYTES));
    let part = start..end.clamp(start, start + MAX_PAGE_BYTES);
    let log = Listed::of(&owner, id, &log);
    let render = move || {
        let text = excerpt(file, &part)?;
        anyhow::Ok(Page::new(
            log.name.clone(),
            &LogPage {
                id,
                log,
                part,
                text,
            },
        ))
    };
    let page = async { tokio::task::spawn_blocking(render).await? };
    Ok(page.await.map_err(failed)?.into_response())
}

/// The characters that begin in `part`, so that parts which meet lose none and repeat none.
fn excerpt(mut log: impl Read + Seek, part: &Range<u64>) -> io::Result<String> {
    let (length, mut bytes) = (part.end - part.start, Vec::new());
    log.seek(SeekFrom::Start(part.start))?;
    log.take(length + MAX_CONTINUATION)
        .read_to_end(&mut bytes)?;
    let boundary = |at: u64| {
        let at = bytes.len().min(at as usize);
        let tail = bytes[at..].iter().take(MAX_CONTINUATION as usize);
        at + tail.take_while(|&byte| byte & 0xc0 == 0x80).count()
    };
    let first = if part.start == 0 { 0 } else { boundary(0) };
    Ok(shown(&bytes[first..boundary(length)]))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded())]
        #[test]
        fn parts_that_meet_make_the_whole(text in "[aé€😀\n]{1,12}", a in 1..60u64, b in 1..60u64) {
            let parts = [0..a.min(b), a.min(b)..a.max(b), a.max(b)..60];
            let parts = parts.map(|part| excerpt(io::Cursor::new(&text), &part).unwrap());
            prop_assert_eq!(parts.concat(), text);
        }
    }
}
