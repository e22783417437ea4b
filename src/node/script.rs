//! Runs the operator's scripts. Health scripts follow the rules of Hadoop's NodeHealthScriptRunner.

use std::pin::pin;
use std::process::{ExitStatus, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use nix::sys::signal::{Signal, killpg};
use nix::unistd::{AccessFlags, Pid, access};
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, BufReader};
use tokio::process::{Child, Command};
use tokio::time::timeout;

use crate::config::Script;
use crate::executor::PLAIN_PATH;

/// The report travels in every heartbeat.
const MAX_ERRORS: usize = 8;
const MAX_LINE_BYTES: u64 = 1024;

/// A script in a process group of its own, which is killed if the script is abandoned.
struct Running(Child);

impl Drop for Running {
    fn drop(&mut self) {
        // `None` once the script is reaped, after which the number may be someone else's.
        if let Some(pid) = self.0.id() {
            let _ = killpg(Pid::from_raw(pid.cast_signed()), Signal::SIGKILL);
        }
    }
}

impl Script {
    pub(super) fn is_executable(&self) -> bool {
        self.program.is_file() && access(&self.program, AccessFlags::X_OK).is_ok()
    }

    /// Runs the script once, and gives the reason why the node is unhealthy, if it is.
    pub(super) async fn complaint(&self) -> Option<String> {
        let program = self.program.display();
        let complaint = match self.lines("ERROR", MAX_ERRORS).await {
            // Hadoop's rule, so that a typing error in a script does not take every node out of the cluster.
            Ok((status, _)) if !status.success() => {
                tracing::warn!(
                    "health script {program} failed ({status}), which counts as healthy whatever it printed"
                );
                return None;
            }
            Ok((_, errors)) if errors.is_empty() => return None,
            Ok((_, errors)) => errors.join("; "),
            Err(error) => format!("{error:#}"),
        };
        Some(format!("health script {program}: {complaint}"))
    }

    /// Runs the script once, and gives the first `most` lines of its output that start with `prefix`.
    pub(super) async fn lines(
        &self,
        prefix: &str,
        most: usize,
    ) -> Result<(ExitStatus, Vec<String>)> {
        let outcome = timeout(self.timeout.0, self.run(prefix, most)).await;
        outcome.map_err(|_| anyhow!("timed out after {}", self.timeout))?
    }

    async fn run(&self, prefix: &str, most: usize) -> Result<(ExitStatus, Vec<String>)> {
        let child = Command::new(&self.program)
            .args(&self.arguments)
            .env_clear()
            .env("PATH", PLAIN_PATH)
            .current_dir("/")
            .process_group(0)
            .stdin(Stdio::null())
            .stdout(Stdio::piped())
            .spawn();
        let mut running = Running(child.context("cannot be started")?);
        let stdout = running.0.stdout.take().context("has no output pipe")?;

        let mut lines = Vec::new();
        let status = {
            let mut reading = pin!(read_lines(stdout, prefix, most, &mut lines));
            tokio::select! {
                () = &mut reading => running.0.wait().await,
                status = running.0.wait() => {
                    // What the script wrote is in the pipe by now, but a daemon that it started may hold that open.
                    let _ = timeout(Duration::from_secs(1), reading).await;
                    status
                }
            }
        }?;
        Ok((status, lines))
    }
}

/// Takes bounded memory, however much is printed.
async fn read_lines(
    output: impl AsyncRead + Unpin,
    prefix: &str,
    most: usize,
    lines: &mut Vec<String>,
) {
    let mut output = BufReader::new(output);
    let (mut piece, mut starts_line) = (Vec::new(), true);
    while let Ok(1..) = (&mut output)
        .take(MAX_LINE_BYTES)
        .read_until(b'\n', &mut piece)
        .await
    {
        if starts_line && piece.starts_with(prefix.as_bytes()) && lines.len() < most {
            lines.push(crate::hardware::printable(&String::from_utf8_lossy(&piece)));
        }
        starts_line = piece.ends_with(b"\n");
        piece.clear();
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::units::Span;

    fn shell(text: &str) -> Script {
        Script {
            program: "/bin/sh".into(),
            arguments: vec!["-c".into(), text.into()],
            interval: Span::secs(1),
            timeout: Span::secs(60),
        }
    }

    #[tokio::test]
    async fn only_a_line_that_starts_with_error_is_unhealthy() {
        for (text, expected) in [
            (
                "echo fine; echo ' ERROR indented'; echo 'no ERROR'; echo ERROR >&2",
                None,
            ),
            ("echo 'ERROR but the script failed'; exit 1", None),
            ("printf '%01024dERROR inside a long line\\n' 0", None),
            (
                "printf 'ok\\r\\nERROR: \\033fan\\r\\nERROR: psu'",
                Some("ERROR:  fan; ERROR: psu"),
            ),
            ("seq 200000; echo ERROR late", Some("ERROR late")),
            (
                "sleep 3 2>&- & echo ERROR with a daemon",
                Some("ERROR with a daemon"),
            ),
        ] {
            let expected = expected.map(|errors| format!("health script /bin/sh: {errors}"));
            assert_eq!(shell(text).complaint().await, expected, "{text}");
        }
    }

    #[tokio::test]
    async fn a_flood_of_errors_gives_a_short_report() {
        let complaint = shell("yes ERROR | head -n 100000")
            .complaint()
            .await
            .unwrap();
        assert_eq!(complaint.matches("ERROR").count(), MAX_ERRORS);
    }

    #[tokio::test]
    async fn a_script_that_cannot_start_is_unhealthy() {
        let script = Script {
            program: "/absent".into(),
            ..shell("")
        };
        assert!(
            script
                .complaint()
                .await
                .unwrap()
                .starts_with("health script /absent: cannot be started: No such file")
        );
    }

    #[tokio::test]
    async fn a_timeout_is_unhealthy_and_ends_the_scripts_children() {
        let directory = tempfile::tempdir().unwrap();
        let file = directory.path().join("pid");
        let text = format!("sleep 600 & echo $! >{}; wait", file.display());
        let script = Script {
            timeout: Span::secs(2),
            ..shell(&text)
        };
        assert_eq!(
            script.complaint().await.unwrap(),
            "health script /bin/sh: timed out after 2s"
        );

        let pid = std::fs::read_to_string(file)
            .unwrap()
            .trim()
            .parse()
            .unwrap();
        let sleeps = || {
            procfs::process::Process::new(pid)
                .and_then(|child| child.stat())
                .is_ok_and(|stat| stat.state != 'Z')
        };
        let gone = async {
            while sleeps() {
                tokio::time::sleep(Duration::from_millis(10)).await;
            }
        };
        timeout(Duration::from_secs(30), gone)
            .await
            .expect("the script's child outlived it");
    }
}
