//! What the test modules share. A test that needs the kernel starts like this:
//!
//! ```ignore
//! let Some(host) = Sandbox::new("[resources]\nvcores = 2") else { return };
//! let _agent = host.start_agent();
//! host.nodeward_as(ALICE, "run --memory 64m").sh("exit 3").finish().exits(3);
//! ```

mod agent;
pub mod browser;
pub mod cgroup;
pub mod cpu;
pub mod hadoop;
pub mod kubernetes;
pub mod network;
pub mod nvml;
pub mod pools;
mod process;
pub mod realm;
mod sandbox;
pub mod tls;
pub mod tmux;
pub mod yarn;

use std::fs::File;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};
use std::{env, fs, thread};

pub use agent::{Agent, outcome, until};
pub use network::Network;
pub use process::{Finished, Launch, Process, Running};
pub use sandbox::Sandbox;

/// Accounts that every distribution has. `BOB` runs containers only under [`ALLOW_BOB`].
pub const ALICE: &str = "nobody";
pub const BOB: &str = "daemon";
pub const ALLOW_BOB: &str = "[users]\nallowed-system = [\"daemon\"]\n";

pub fn binary() -> PathBuf {
    env::var_os("NODEWARD_BIN").map_or(env!("CARGO_BIN_EXE_nodeward").into(), PathBuf::from)
}

/// The package whose name has `revision`: the first holds the binary under test, and the second another build.
pub fn package(revision: &str, extension: &str) -> PathBuf {
    let is_it = |path: &PathBuf| {
        let name = path.file_name().unwrap().to_string_lossy();
        name.contains(revision) && name.ends_with(extension)
    };
    let folder = env::var_os("NODEWARD_PACKAGES").unwrap();
    entries(folder)
        .into_iter()
        .find(is_it)
        .expect("no such package")
}

/// Runs one of the scripts in tests/ that fetch something, and gives the folder that it prints.
pub fn fetch(script: &str, arguments: &[&str]) -> PathBuf {
    let script = Path::new(env!("CARGO_MANIFEST_DIR"))
        .join("tests")
        .join(script);
    let mut command = std::process::Command::new(&script);
    let output = command.args(arguments).output().unwrap();
    let said = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success(), "{script:?} failed: {said}");
    String::from_utf8(output.stdout).unwrap().trim().into()
}

/// The folder with the programs of these packages from conda-forge.
pub fn from_conda(name: &str, packages: &[&str]) -> PathBuf {
    fetch("conda-install", &[&[name], packages].concat())
}

/// Whether to run the long variants.
pub fn full() -> bool {
    env::var_os("NODEWARD_FULL").is_some_and(|value| value == "1")
}

/// `v2`, `v1` or `hybrid` inside a guest.
pub fn guest() -> Option<String> {
    env::var("NODEWARD_GUEST").ok()
}

/// `count` on a real machine, and a fiftieth of it under emulation.
pub fn scaled(count: usize) -> usize {
    guest().map_or(count, |_| count.div_ceil(50))
}

#[derive(Clone, Copy, Debug)]
pub enum Need {
    Root,
    /// Root, on a host where nodeward can have its controllers.
    Cgroups,
    /// A throw-away guest, whose systemd, accounts and packages a test may change.
    Guest,
    /// Root, and Maven to fetch Hadoop with.
    Hadoop,
    /// Root, and MIT's KDC.
    Kerberos,
    /// Root, and a conda to fetch Kubernetes with.
    Kubernetes,
    /// Root, and this program on PATH.
    Program(&'static str),
    /// The .deb and .rpm files, in the folder that NODEWARD_PACKAGES names.
    Packages,
}

impl Need {
    fn lack(self) -> Option<String> {
        let root = nix::unistd::geteuid().is_root();
        let on_path =
            |name| env::split_paths(&env::var_os("PATH")?).find(|d| d.join(name).exists());
        match self {
            Self::Guest => guest().is_none().then(|| "a guest".into()),
            Self::Packages => env::var_os("NODEWARD_PACKAGES")
                .is_none()
                .then(|| "the packages".into()),
            _ if !root => Some("root".into()),
            Self::Root => None,
            Self::Cgroups => cgroup::lack(),
            Self::Program(name) => on_path(name).is_none().then(|| name.into()),
            Self::Hadoop => on_path("mvn").is_none().then(|| "Maven".into()),
            Self::Kerberos => (!Path::new("/usr/sbin/krb5kdc").exists()).then(|| "a KDC".into()),
            Self::Kubernetes => ["micromamba", "mamba", "conda"]
                .iter()
                .all(|name| on_path(name).is_none())
                .then(|| "micromamba".into()),
        }
    }
}

/// Whether the test can run here. If not, says so, or fails where nothing may be skipped.
#[must_use]
pub fn needs(need: Need) -> bool {
    let Some(lack) = need.lack() else { return true };
    let forbidden = ["CI", "NODEWARD_NO_SKIP"].map(env::var_os);
    assert!(
        forbidden.iter().all(Option::is_none),
        "this test needs {lack}, and may not be skipped here"
    );
    say(&format!(
        "skipped: it needs {lack}; tests/run provides that"
    ));
    false
}

/// Prints a line about the current test, past the harness's capture.
pub fn say(text: &str) {
    let line = format!("{}: {text}\n", thread::current().name().unwrap_or("a test"));
    std::io::stderr().write_all(line.as_bytes()).unwrap();
}

/// How long to wait for something that should be prompt. It only bounds a failure.
pub fn patience() -> Duration {
    Duration::from_secs(guest().map_or(60, |_| 180))
}

/// Waits until `probe` finds something.
#[track_caller]
pub fn wait_for<T>(what: &str, mut probe: impl FnMut() -> Option<T>) -> T {
    let start = Instant::now();
    let least = Duration::from_millis(guest().map_or(2, |_| 50));
    loop {
        if let Some(found) = probe() {
            return found;
        }
        assert!(start.elapsed() < patience(), "gave up waiting for {what}");
        thread::sleep((start.elapsed() / 8).clamp(least, least * 20));
    }
}

#[track_caller]
pub fn wait_until(what: &str, mut holds: impl FnMut() -> bool) {
    wait_for(what, || holds().then_some(()));
}

/// A turn on the machine. Every [`Sandbox`] holds one; other CPU-heavy work should too.
pub struct Turn(File);

impl Turn {
    pub fn shared() -> Self {
        let turn = Self::open();
        turn.0.lock_shared().unwrap();
        turn
    }

    /// Waits until no other test has a turn.
    pub fn alone() -> Self {
        let turn = Self::open();
        turn.0.lock().unwrap();
        turn
    }

    fn open() -> Self {
        Self(File::open(env::current_exe().unwrap()).unwrap())
    }
}

#[track_caller]
pub fn read(path: impl AsRef<Path>) -> String {
    let path = path.as_ref();
    match fs::read(path) {
        Ok(bytes) => String::from_utf8_lossy_owned(bytes),
        Err(error) => panic!("cannot read {}: {error}", path.display()),
    }
}

/// What a folder holds. One that is gone holds nothing.
pub fn entries(folder: impl AsRef<Path>) -> Vec<PathBuf> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    entries.map(|entry| entry.path()).collect()
}

/// Asserts that `text`, a string or a JSON one, has each of `words`.
#[track_caller]
pub fn mentions(text: impl ToString, words: &[&str]) {
    let text = text.to_string();
    let holds = words.iter().all(|word| text.contains(word));
    assert!(holds, "wanted {words:?} in {text}");
}
