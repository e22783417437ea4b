//! The file systems that resources come from and logs go to.

use std::collections::BTreeMap;
use std::fs::{self, File, Permissions};
use std::io::{self, BufWriter, Read, Write};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use bytes::{Buf, Bytes};
use futures_util::{Stream, TryStreamExt};
use hdfs_native::{Client, ClientBuilder, HdfsError, WriteOptions};
use ureq::tls::{RootCerts, TlsConfig};

use super::files;
use crate::hadoop::conf::SiteConfig;
use crate::hadoop::credentials;
use crate::hadoop::hdfs::Io;
use crate::memory_file::MemoryFile;
use crate::sys::{self, gss};
use crate::yarn::delegation::Tokens;
use crate::yarn::proto::Url;
use crate::yarn::{kerberos, settings};

pub const SCHEMES: [&str; 5] = ["file", "hdfs", "viewfs", "http", "https"];
pub const LOG_ROOT_MODE: u32 = 0o1777;
const HTTP_WAIT: Option<Duration> = Some(Duration::from_secs(60));

/// Opens file systems, and keeps their connections.
#[derive(Default)]
pub struct Remotes {
    hdfs_settings: BTreeMap<String, String>,
    clients: Mutex<BTreeMap<(String, String), Client>>,
    /// Started with the first client.
    io: Mutex<Option<Arc<Io>>>,
    /// Under Kerberos: the token file that the library reads, and what is in it.
    tokens: Option<(MemoryFile, Tokens)>,
    /// In their place, the node's own tickets and its principal.
    login: Option<(gss::Credential, String)>,
}

pub enum Remote {
    Local,
    Hdfs(Hdfs),
    /// With the scheme and authority.
    Http(String),
}

pub struct Hdfs {
    client: Client,
    io: Arc<Io>,
}

pub struct Status {
    pub is_dir: bool,
    pub mode: u32,
    pub modified_at_ms: i64,
}

impl Remotes {
    pub fn new(hdfs_settings: BTreeMap<String, String>) -> Remotes {
        Remotes {
            hdfs_settings,
            ..Remotes::default()
        }
    }

    /// Under Kerberos, has HDFS take [`use_tokens`](Self::use_tokens) as our only proof. The library
    /// learns of tokens from the environment alone, so the caller has one thread.
    pub fn rely_on_tokens(&mut self) -> Result<()> {
        let authentication = self.hdfs_settings.get("hadoop.security.authentication");
        if authentication.is_some_and(|it| it.eq_ignore_ascii_case("kerberos")) {
            let file = MemoryFile::of(credentials::EMPTY)?;
            sys::set_variable("HADOOP_TOKEN_FILE_LOCATION", &file.path());
            sys::set_variable("KRB5CCNAME", "MEMORY:empty");
            sys::set_variable("KRB5_CLIENT_KTNAME", "MEMORY:empty");
            self.tokens = Some((file, Tokens::new()));
        }
        Ok(())
    }

    pub fn is_secure(&self) -> bool {
        self.tokens.is_some()
    }

    pub fn use_tokens(&mut self, tokens: &Tokens) -> Result<()> {
        if let Some((file, held)) = self.tokens.as_mut().filter(|(_, held)| held != tokens) {
            file.replace(&credentials::file_of(tokens))?;
            (*held, self.clients) = (tokens.clone(), Mutex::default());
        }
        Ok(())
    }

    /// The library takes any host without a port for a name service. Hadoop tries its usual port.
    fn name_node(&self, url: &Url) -> String {
        let default = self.hdfs_settings.get("fs.defaultFS");
        let default = default.and_then(|it| Url::parse(it));
        let url = default
            .as_ref()
            .filter(|it| url.host.is_empty() && it.scheme == url.scheme)
            .unwrap_or(url);
        let setting = |name| self.hdfs_settings.get(&format!("dfs.{name}.{}", url.host));
        let origin = url.origin();
        if url.port > 0
            || url.host.is_empty()
            || url.scheme == "viewfs"
            || setting("ha.namenodes").is_some()
        {
            return origin;
        }
        setting("namenode.rpc-address")
            .map_or(format!("{origin}:8020"), |it| format!("hdfs://{it}"))
    }

    fn io(&self) -> Result<Arc<Io>> {
        let mut io = self.io.lock().unwrap_or_else(PoisonError::into_inner);
        Ok(match &*io {
            Some(io) => io.clone(),
            None => io.insert(Io::new(&self.hdfs_settings)?.into()).clone(),
        })
    }

    /// Without Kerberos, HDFS takes a client's word for who it is. With it, the token says.
    pub fn open(&self, url: &Url, user: &str) -> Result<Remote> {
        match &*url.scheme.to_ascii_lowercase() {
            "file" => Ok(Remote::Local),
            "http" | "https" => Ok(Remote::Http(url.origin())),
            "hdfs" | "viewfs" => {
                let mut clients = self.clients.lock().unwrap_or_else(PoisonError::into_inner);
                let (io, key) = (self.io()?, (url.origin(), user.to_owned()));
                if !clients.contains_key(&key) {
                    // The library would read the site files without `${name}`, XInclude or `final`.
                    let builder = ClientBuilder::new().with_config_dir("/dev/null");
                    let client = builder
                        .with_config(self.hdfs_settings.clone())
                        .with_url(self.name_node(url))
                        .with_io_runtime(io.handle());
                    let client = match &self.login {
                        Some((tickets, principal)) => client
                            .with_kerberos_principal(principal)
                            .with_kerberos_cache(tickets.cache_name()),
                        None => client.with_user(user),
                    };
                    let client = client
                        .build()
                        .with_context(|| format!("cannot open {url}"))?;
                    clients.insert(key.clone(), client);
                }
                let client = clients[&key].clone();
                Ok(Remote::Hdfs(Hdfs { client, io }))
            }
            scheme => bail!("nodeward has no client for {scheme}://"),
        }
    }
}

/// The text of an error, with what to do where the library's words do not say.
pub fn explain(error: anyhow::Error) -> String {
    let advice = match error.downcast_ref() {
        Some(HdfsError::NoSASLMechanism) => {
            "; the application has no live delegation token for that NameNode: \
            submit it with one (mapreduce.job.hdfs-servers, spark.kerberos.access.hadoopFileSystems)"
        }
        _ => "",
    };
    format!("{error:#}{advice}")
}

/// Opens one file as `user`, with the HDFS settings of `conf_dir` if there is one. Under Kerberos
/// it is opened as the node, with `keytab`.
pub fn read_url(
    url: &str,
    conf_dir: Option<&Path>,
    user: &str,
    keytab: impl Read,
) -> Result<Box<dyn Read + Send>> {
    with_url(url, conf_dir, user, keytab, Remote::read)
}

pub fn make_log_root(url: &str, conf_dir: &Path, keytab: impl Read) -> Result<()> {
    with_url(
        url,
        Some(conf_dir),
        crate::yarn::DAEMON_USER,
        keytab,
        |remote, path| remote.make_dir(path, LOG_ROOT_MODE),
    )
}

fn with_url<T>(
    url: &str,
    conf_dir: Option<&Path>,
    user: &str,
    mut keytab: impl Read,
    act: impl FnOnce(&Remote, &Path) -> Result<T>,
) -> Result<T> {
    let url = Url::parse(url).context("it is not a URL")?;
    let site = conf_dir.map(|dir| SiteConfig::load_with(dir, &["hdfs-site.xml"]));
    let site = site.transpose()?.unwrap_or_default();
    let mut remotes = Remotes::new(settings::hdfs(&site));
    if let ("hdfs" | "viewfs", Some(kerberos)) = (&*url.scheme, kerberos::Settings::of(&site)?) {
        let mut keys = Vec::new();
        ensure!(
            keytab.read_to_end(&mut keys)? > 0,
            "the node's keytab cannot be read"
        );
        let node_name = site.get("yarn.nodemanager.hostname").map(|it| it.value);
        remotes.login = Some(kerberos.log_in(&keys, node_name.as_deref())?);
    }
    act(&remotes.open(&url, user)?, url.path.as_ref())
}

fn text(path: &Path) -> &str {
    path.to_str().unwrap_or_default()
}

impl Remote {
    pub fn status(&self, path: &Path) -> Result<Status> {
        Ok(match self {
            Remote::Local => {
                let it = path
                    .metadata()
                    .context("the container's user cannot read it")?;
                Status {
                    is_dir: it.is_dir(),
                    mode: it.mode(),
                    modified_at_ms: it.mtime() * 1000 + it.mtime_nsec() / 1_000_000,
                }
            }
            Remote::Hdfs(Hdfs { client, io }) => {
                let it = io.run(client.get_file_info(text(path)))?;
                Status {
                    is_dir: it.isdir,
                    mode: it.permission.into(),
                    modified_at_ms: it.modification_time.cast_signed(),
                }
            }
            // Hadoop's HTTP file system asks the server nothing, and calls every time 0.
            Remote::Http(_) => Status {
                is_dir: false,
                mode: 0o555,
                modified_at_ms: 0,
            },
        })
    }

    /// Whether `user`, whom this process runs as, owns it.
    pub fn is_owned(&self, path: &Path, user: &str) -> Result<bool> {
        Ok(match self {
            Remote::Hdfs(Hdfs { client, io }) => {
                io.run(client.get_file_info(text(path)))?.owner == user
            }
            _ => path.symlink_metadata()?.uid() == nix::unistd::geteuid().as_raw(),
        })
    }

    pub fn children(&self, path: &Path) -> Result<Vec<PathBuf>> {
        let Remote::Hdfs(Hdfs { client, io }) = self else {
            return Ok(files::children(path)?);
        };
        let listing = io.run(client.list_status(text(path), false))?;
        Ok(listing.into_iter().map(|it| it.path.into()).collect())
    }

    pub fn read(&self, path: &Path) -> Result<Box<dyn Read + Send>> {
        Ok(match self {
            Remote::Local => Box::new(files::open(path)?),
            Remote::Hdfs(Hdfs { client, io }) => {
                let file = io.run(client.read(text(path)))?;
                io.require_guarded()?;
                let packets = file.read_range_stream(0, file.file_length());
                Box::new(HdfsReader {
                    packets: Box::pin(packets),
                    rest: Bytes::new(),
                    io: io.clone(),
                })
            }
            Remote::Http(origin) => Box::new(http_get(origin, text(path))?),
        })
    }

    /// Copies a file to the local disk.
    pub fn download(&self, path: &Path, to: &mut File) -> Result<()> {
        match self {
            // Between two files, the kernel does the copying.
            Remote::Local => io::copy(&mut files::open(path)?, to)?,
            _ => io::copy(
                &mut io::BufReader::with_capacity(256 << 10, self.read(path)?),
                to,
            )?,
        };
        Ok(())
    }

    /// Makes a directory with exactly `mode`, unless it is there.
    pub fn make_dir(&self, path: &Path, mode: u32) -> Result<()> {
        if self.status(path).is_ok() {
            return Ok(());
        }
        match self {
            Remote::Hdfs(Hdfs { client, io }) => io.run(async {
                client.mkdirs(text(path), 0o755, true).await?;
                client.set_permission(text(path), mode).await
            }),
            _ => {
                fs::create_dir_all(path)?;
                Ok(fs::set_permissions(path, Permissions::from_mode(mode))?)
            }
        }
    }

    /// Writes `path` with `.tmp` after it, which Hadoop's readers pass over, and then renames it.
    pub fn publish(
        &self,
        path: &Path,
        mode: u32,
        write: impl FnOnce(&mut dyn Write) -> io::Result<()>,
    ) -> Result<()> {
        let draft = format!("{}.tmp", text(path));
        let Remote::Hdfs(Hdfs { client, io }) = self else {
            files::remove(draft.as_ref())?;
            let mut file = BufWriter::new(files::create(draft.as_ref(), mode)?);
            write(&mut file)?;
            file.into_inner()?.sync_all()?;
            return Ok(fs::rename(draft, path)?);
        };
        let options = WriteOptions::default().permission(mode).overwrite(true);
        let mut file = HdfsWriter(io.run(client.create(&draft, options))?, io);
        io.require_guarded()?;
        write(&mut file)?;
        io.run(async {
            file.0.close().await?;
            client.set_permission(&draft, mode).await?;
            client.rename(&draft, text(path), true).await
        })
    }
}

#[allow(
    deprecated,
    reason = "ring has no post-quantum key exchange, but the provider that has needs a large C library"
)]
fn http_get(origin: &str, path: &str) -> Result<impl Read + Send + use<>> {
    use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
    const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC
        .remove(b'/')
        .remove(b'.')
        .remove(b'-')
        .remove(b'_')
        .remove(b'~');
    let tls = TlsConfig::builder()
        .root_certs(RootCerts::PlatformVerifier)
        .unversioned_rustls_crypto_provider(Arc::new(rustls::crypto::ring::default_provider()));
    let request = ureq::get(format!("{origin}{}", utf8_percent_encode(path, ESCAPED)))
        .config()
        .tls_config(tls.build())
        .timeout_connect(HTTP_WAIT)
        .timeout_recv_response(HTTP_WAIT);
    Ok(request.build().call()?.into_body().into_reader())
}

struct HdfsReader<S> {
    packets: S,
    /// What is left of the last packet.
    rest: Bytes,
    io: Arc<Io>,
}

impl<S: Stream<Item = hdfs_native::Result<Bytes>> + Unpin> Read for HdfsReader<S> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.rest.is_empty() {
            match self
                .io
                .run(self.packets.try_next())
                .map_err(io::Error::other)?
            {
                Some(packet) => self.rest = packet,
                None => return Ok(0),
            }
        }
        (&mut self.rest).reader().read(buffer)
    }
}

struct HdfsWriter<'a>(hdfs_native::file::FileWriter, &'a Io);

impl Write for HdfsWriter<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let written = self
            .1
            .run(self.0.write_bytes(Bytes::copy_from_slice(bytes)));
        written.map_err(io::Error::other)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
