//! Unpacks a tar archive. As on the NodeManager, the host's `tar` does it, so every format and
//! extension that it knows comes out the same. It writes nothing outside its directory.

use std::fs;
use std::io::{self, BufRead, BufReader, ErrorKind, Read};
use std::path::Path;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use flate2::bufread::GzDecoder;

use super::files::BUFFER_BYTES;
use crate::executor::PLAIN_PATH;

const GZIP_MAGIC: [u8; 2] = [0x1f, 0x8b];
const MAX_COMPLAINT_BYTES: u64 = 2000;

pub fn untar(stream: impl Read, target: &Path) -> Result<()> {
    run_tar(stream, &[], target)
}

pub fn untar_gzipped(stream: impl Read, target: &Path) -> Result<()> {
    let mut stream = BufReader::with_capacity(BUFFER_BYTES, stream);
    if stream.fill_buf()?.starts_with(&GZIP_MAGIC) {
        // Our own inflating is faster than gzip's.
        run_tar(Members(Some(GzDecoder::new(stream))), &[], target)
    } else {
        // gzip also reads what `compress` and `zip` write.
        run_tar(stream, &["--gzip"], target)
    }
}

fn run_tar(stream: impl Read, options: &[&str], target: &Path) -> Result<()> {
    fs::create_dir(target)?;
    let ((input, mut to_tar), (mut from_tar, errors)) = (io::pipe()?, io::pipe()?);
    let _ = rustix::pipe::fcntl_setpipe_size(&to_tar, 1 << 20);
    let mut tar = Command::new("tar")
        .args([
            "--extract",
            "--no-same-owner",
            "--no-same-permissions",
            "--file=-",
        ])
        .args(options)
        .current_dir(target)
        .env_clear()
        .env("PATH", PLAIN_PATH)
        .stdin(input)
        .stdout(Stdio::null())
        .stderr(errors)
        .spawn()
        .context("cannot run tar; install it on this node")?;
    let mut stream = BufReader::with_capacity(BUFFER_BYTES, stream);
    let (copied, complaint) = std::thread::scope(|scope| {
        let complaint = scope.spawn(|| {
            let mut bytes = Vec::new();
            let _ = (from_tar.by_ref().take(MAX_COMPLAINT_BYTES)).read_to_end(&mut bytes);
            let _ = io::copy(&mut from_tar, &mut io::sink());
            String::from_utf8_lossy_owned(bytes)
        });
        let copied = io::copy(&mut stream, &mut to_tar);
        drop(to_tar);
        (copied, complaint.join().unwrap_or_default())
    });
    let status = tar.wait()?;
    if let Err(error) = copied
        && error.kind() != ErrorKind::BrokenPipe
    {
        return Err(error.into());
    }
    ensure!(
        status.success(),
        "tar failed ({status}): {}",
        complaint.trim()
    );
    // tar stops reading after the last entry, and gzip's checksum comes later.
    io::copy(&mut stream, &mut io::sink())?;
    Ok(())
}

/// Inflates one gzip member after another. Like gzip, it ignores anything else that follows them,
/// such as the zeros with which BSD's tar pads its output.
struct Members<R>(Option<GzDecoder<R>>);

impl<R: BufRead> Read for Members<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while let Some(member) = &mut self.0 {
            let count = member.read(buffer)?;
            if count > 0 || buffer.is_empty() {
                return Ok(count);
            }
            let is_last = member.get_mut().fill_buf()?.first() != GZIP_MAGIC.first();
            let rest = self.0.take().filter(|_| !is_last);
            self.0 = rest.map(|it| GzDecoder::new(it.into_inner()));
        }
        Ok(0)
    }
}
