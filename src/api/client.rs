//! The command line's side of the API. It blocks and starts no runtime, because most calls take less
//! time than starting one would.

use std::io::{self, Cursor, ErrorKind, Read, Write};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::ErrorBody;
use crate::config::{Config, Scope};
use crate::folder::Folder;
use crate::wire::Channel;

/// How long a first request waits for an agent whose socket is there, in case it is restarting.
const RESTART_TIME: Duration = Duration::from_secs(2);

#[derive(Clone)]
pub struct Agent {
    socket: PathBuf,
    /// Whether to wait for the agent however long it is away.
    patient: bool,
}

/// Every request that the command line makes is safe to repeat.
pub struct Request {
    bytes: Vec<u8>,
}

impl Request {
    pub fn get(path: &str) -> Self {
        // With HTTP/1.0 a body of unknown length simply runs to the end of the connection.
        Self {
            bytes: format!("GET /v1/{path} HTTP/1.0\r\n\r\n").into(),
        }
    }

    pub fn post(path: &str, body: &impl Serialize) -> Result<Self> {
        Self::post_with(path, body, &[])
    }

    pub fn post_with(path: &str, body: &impl Serialize, headers: &[(&str, &str)]) -> Result<Self> {
        let body = serde_json::to_vec(body)?;
        let upgrading = headers.iter().any(|(name, _)| *name == "upgrade");
        // As in `get`. Only HTTP/1.1 has upgrades.
        let (version, connection) = match upgrading {
            true => ("1.1", "upgrade"),
            false => ("1.0", "close"),
        };
        let mut bytes = format!(
            "POST /v1/{path} HTTP/{version}\r\nhost: nodeward\r\nconnection: {connection}\r\n"
        )
        .into_bytes();
        for (name, value) in headers {
            write!(bytes, "{name}: {value}\r\n")?;
        }
        write!(bytes, "content-length: {}\r\n\r\n", body.len())?;
        bytes.extend(body);
        Ok(Self { bytes })
    }
}

pub struct Response {
    pub status: u16,
    headers: Vec<(String, String)>,
    /// What came after the head, then the socket. A body of known length has been read whole.
    pub body: io::Chain<Cursor<Vec<u8>>, UnixStream>,
}

impl Response {
    fn read(mut socket: UnixStream) -> io::Result<Self> {
        let mut bytes = Vec::new();
        let (status, headers, head_length) = loop {
            let mut piece = [0; 4096];
            match socket.read(&mut piece)? {
                0 => return Err(ErrorKind::UnexpectedEof.into()),
                count => bytes.extend(&piece[..count]),
            }
            let mut headers = [httparse::EMPTY_HEADER; 16];
            let mut head = httparse::Response::new(&mut headers);
            if let httparse::Status::Complete(length) =
                head.parse(&bytes).map_err(io::Error::other)?
            {
                let headers = head.headers.iter().map(|header| {
                    (
                        header.name.to_owned(),
                        String::from_utf8_lossy(header.value).into_owned(),
                    )
                });
                break (head.code.unwrap_or(0), headers.collect(), length);
            }
        };
        let mut response = Self {
            status,
            headers,
            body: Cursor::new(bytes.split_off(head_length)).chain(socket),
        };
        if let Some(length) = response.header("content-length") {
            let (held, socket) = response.body.get_mut();
            let have = held.get_ref().len().min(length);
            held.get_mut().resize(length, 0);
            socket.read_exact(&mut held.get_mut()[have..])?;
        }
        Ok(response)
    }

    pub fn header<T: std::str::FromStr>(&self, name: &str) -> Option<T> {
        let found = self.headers.iter().find(|(known, _)| known == name);
        found?.1.parse().ok()
    }

    /// The agent's own words, if it refused.
    pub fn accepted(self) -> Result<Self> {
        match self.status {
            ..400 => Ok(self),
            status => bail!(self.json().map_or_else(
                |_| format!("the agent answered {status}"),
                |body: ErrorBody| body.error
            )),
        }
    }

    pub fn json<T: DeserializeOwned>(&self) -> Result<T> {
        serde_json::from_slice(self.body.get_ref().0.get_ref())
            .context("cannot read the agent's answer; is it another version of nodeward?")
    }

    pub fn text(&self) -> Result<&str> {
        str::from_utf8(self.body.get_ref().0.get_ref()).context("the agent's answer is not text")
    }

    /// The connection of an accepted upgrade.
    pub fn into_channel(self) -> Channel {
        let (unread, socket) = self.body.into_inner();
        Channel::with_unread(socket, unread.into_inner())
    }
}

impl Agent {
    /// The agent that `config_file` names, or else the user's own, or else the host's.
    pub fn find(config_file: Option<&Path>) -> Result<Self> {
        let mut socket = Config::socket(config_file, Scope::of_this_process())?;
        // Ids mean other jobs there, so an own agent that has crashed is no reason to turn to the host's.
        if Scope::of_this_process() == Scope::User && !socket.exists() {
            let hosts = Config::socket(config_file, Scope::System).ok();
            socket = hosts.filter(|hosts| hosts.exists()).unwrap_or(socket);
        }
        Ok(Self {
            socket,
            patient: false,
        })
    }

    /// The same agent, waited for however long it is away: for those who wait for a job.
    pub fn patiently(&self) -> Self {
        Self {
            patient: true,
            ..self.clone()
        }
    }

    pub fn is_listening(&self) -> bool {
        self.connect().is_ok()
    }

    fn connect(&self) -> io::Result<UnixStream> {
        match (
            UnixStream::connect(&self.socket),
            self.socket.parent(),
            self.socket.file_name(),
        ) {
            // The path is longer than a socket address.
            (Err(error), Some(folder), Some(name)) if error.kind() == ErrorKind::InvalidInput => {
                Folder::open(folder)
                    .map_err(|_| ErrorKind::NotFound)?
                    .connect(&name.to_string_lossy())
            }
            (connected, ..) => connected,
        }
    }

    /// Sends `request`, and sends it again if the agent restarts before it answers.
    pub fn send(&self, request: &Request) -> Result<Response> {
        let (mut patient, mut away_since, mut said) = (self.patient, None, false);
        loop {
            let error = match self.connect() {
                Ok(mut socket) => {
                    // A refusal may come, and the connection close, before the request is all written.
                    let _ = socket.write_all(&request.bytes);
                    match Response::read(socket) {
                        Ok(response) => return Ok(response),
                        Err(error) if error.kind() == ErrorKind::Other => {
                            bail!("{} is not a nodeward agent: {error}", self.socket.display())
                        }
                        // The request may have taken effect, so its answer is worth waiting for.
                        Err(error) => {
                            (patient, away_since) = (true, None);
                            error
                        }
                    }
                }
                Err(error) => error,
            };
            let away = away_since.get_or_insert_with(Instant::now).elapsed();
            let socket = self.socket.display();
            match error.kind() {
                ErrorKind::PermissionDenied => {
                    bail!("cannot reach {socket}: {error}; every folder above it must let you in")
                }
                kind if !patient && (kind == ErrorKind::NotFound || away > RESTART_TIME) => {
                    bail!(
                        "no agent answers at {socket}: start one with `systemctl start nodeward` or `nodeward agent`, or name its config with --config"
                    )
                }
                _ if away > RESTART_TIME && !std::mem::replace(&mut said, true) => {
                    let words = b"nodeward: the agent is away; waiting for it to come back\n";
                    let _ = io::stderr().write_all(words);
                }
                _ => {}
            }
            std::thread::sleep(
                (away / 4).clamp(Duration::from_millis(5), Duration::from_millis(250)),
            );
        }
    }

    /// Asks once, and says nothing: for those who ask again anyway.
    pub fn ask_once<T: DeserializeOwned>(&self, request: &Request) -> Result<T> {
        let mut socket = self.connect().context("the agent is away")?;
        let _ = socket.write_all(&request.bytes);
        let response = Response::read(socket).context("the agent is away")?;
        response.accepted()?.json()
    }

    pub fn ask<T: DeserializeOwned>(&self, request: &Request) -> Result<T> {
        self.send(request)?.accepted()?.json()
    }
}
