//! The steps between the fork and the command's first instruction.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, ErrorKind, Write};
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::CommandExt;
use std::path::Path;

use anyhow::{Context, Result};
use nix::sys::signal::SigSet;
use rustix::process::{Rlimit as Bounds, getrlimit, setrlimit};

use super::environment::Assigned;
use super::users::Identity;
use crate::container::{ContainerSpec, OWN_FAILURE, Rlimit, Text};

pub const PLAIN_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

/// Where the command's surroundings come from.
pub(super) enum Setting {
    /// From the caller of `exec`, as in a shell. Under `nohup`, hang-ups stay ignored.
    Inherited {
        own_session: bool,
        ignore_hangup: bool,
    },
    /// From the spec alone, with these standard streams.
    Clean { stdio: [OwnedFd; 3], tty: bool },
}

pub(super) struct Start<'a> {
    pub spec: &'a ContainerSpec,
    pub identity: Option<&'a Identity>,
    pub setting: Setting,
    pub assigned: Assigned,
}

impl Start<'_> {
    pub fn has_own_session(&self) -> bool {
        !matches!(
            self.setting,
            Setting::Inherited {
                own_session: false,
                ..
            }
        )
    }

    /// Becomes the command, if the process got into its cgroup. Otherwise writes the cause to
    /// `report`, which closes on exec, and returns the exit status.
    pub fn run(&self, joined: Result<()>, mut report: File) -> i32 {
        let (status, cause) = match joined.and_then(|()| self.prepare()) {
            Ok(()) => self.exec(),
            Err(error) => (OWN_FAILURE, format!("{error:#}")),
        };
        let _ = report.write_all(&cause.as_bytes()[..cause.floor_char_boundary(1024)]);
        status
    }

    fn prepare(&self) -> Result<()> {
        let spec = self.spec;
        if self.has_own_session() {
            rustix::process::setsid()?;
        }
        // When the node runs short, the kernel is to choose first among those who declared nothing.
        // Going below what we inherited takes a privilege that we may lack.
        let badness = if spec.limits.memory.is_some() {
            "0"
        } else {
            "1000"
        };
        let _ = std::fs::write("/proc/self/oom_score_adj", badness);

        let clean = matches!(self.setting, Setting::Clean { .. });
        if let Setting::Clean {
            stdio: [input, output, error],
            ..
        } = &self.setting
        {
            rustix::stdio::dup2_stdin(input)?;
            rustix::stdio::dup2_stdout(output)?;
            rustix::stdio::dup2_stderr(error)?;
            let _ = rustix::process::setpriority_process(None, 0);
        }
        if let Some(identity) = self.identity {
            identity.assume()?;
        }
        if let Setting::Clean { tty: true, .. } = self.setting {
            rustix::process::ioctl_tiocsctty(io::stdin()).context("cannot take the terminal")?;
        }
        for (name, resource, plain) in Rlimit::ALL {
            if let Some(wanted) = spec.rlimits.get(&name).copied().or(clean.then_some(plain)) {
                let maximum = getrlimit(resource).maximum;
                let current = wanted.into_iter().chain(maximum).min();
                setrlimit(resource, Bounds { current, maximum })?;
            }
        }
        if let Some(mask) = spec.umask.map(|mask| mask.0).or(clean.then_some(0o022)) {
            rustix::process::umask(mask.into());
        }
        if let Some(dir) = spec
            .dir
            .as_deref()
            .map(Path::new)
            .or(clean.then_some(Path::new("/")))
        {
            std::env::set_current_dir(dir).with_context(|| {
                let user = self.identity.map_or("the user", |identity| &identity.name);
                format!("{user} cannot enter the working directory {dir:?}; start from another, or name one with --dir")
            })?;
        }

        let keep_hangup = matches!(
            self.setting,
            Setting::Inherited {
                ignore_hangup: true,
                ..
            }
        );
        (1..=64)
            .filter(|&signal| !(keep_hangup && signal == libc::SIGHUP))
            .for_each(crate::sys::default_action);
        Ok(SigSet::empty().thread_set_mask()?)
    }

    fn exec(&self) -> (i32, String) {
        let program = &self.spec.command[0];
        let mut command = std::process::Command::new(&**program);
        command.args(self.spec.command[1..].iter().map(|word| &**word));

        let plain: BTreeMap<String, Text>;
        let given = match (&self.spec.env, &self.setting) {
            (Some(env), _) => Some(env),
            (None, Setting::Inherited { .. }) => None,
            (None, Setting::Clean { .. }) => {
                plain = [("PATH".into(), PLAIN_PATH.into())].into();
                Some(&plain)
            }
        };
        if let Some(env) = given {
            command
                .env_clear()
                .envs(env.iter().map(|(name, value)| (name, &**value)));
        }
        if let (None, Some(identity)) = (&self.spec.env, self.identity) {
            command.envs(identity.variables().map(|(name, value)| (name, value.0)));
        }
        let value = |name: &str| match given {
            Some(env) => env.get(name).map(|value| value.0.clone()),
            None => std::env::var_os(name),
        };
        for (name, new) in self.assigned.changes(value) {
            match new {
                Some(new) => command.env(name, new),
                None => command.env_remove(name),
            };
        }

        let error = command.exec();
        // execvp also says "permission denied" when it was only a folder on PATH that could not be searched.
        let on_path = || {
            std::env::split_paths(&value("PATH").unwrap_or_default())
                .any(|dir| dir.join(&**program).exists())
        };
        let missing = match error.kind() {
            ErrorKind::NotFound | ErrorKind::NotADirectory => true,
            ErrorKind::PermissionDenied => !program.as_bytes().contains(&b'/') && !on_path(),
            _ => false,
        };
        let is_there = || match program.as_bytes().contains(&b'/') {
            true => Path::new(&**program).is_file(),
            false => on_path(),
        };
        match missing {
            true if is_there() => (
                127,
                format!(
                    "cannot run {:?}: its interpreter was not found; check its #! line, and that its line ends are not CRLF",
                    program.0
                ),
            ),
            true => (127, format!("{:?}: command not found", program.0)),
            false => (126, format!("cannot run {:?}: {error}", program.0)),
        }
    }
}
