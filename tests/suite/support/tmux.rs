//! A real terminal, which is tmux's.

use super::{Launch, Sandbox, patience, wait_for};

/// A tmux server of the sandbox's own, with a shell in it.
pub struct Tmux<'a>(&'a Sandbox);

impl<'a> Tmux<'a> {
    pub fn open(host: &'a Sandbox, width: u16, height: u16) -> Self {
        let tmux = Self(host);
        let size = format!("new-session -d -x {width} -y {height}");
        tmux.run(&size, &["env PS1='$ ' bash --norc"]);
        tmux.shows(&["$"]);
        tmux
    }

    pub fn run(&self, words: &str, more: &[&str]) -> String {
        let mut command = self
            .0
            .command(&format!("tmux -u -f /dev/null -S tmux.sock {words}"));
        command.args(more).env("LANG", "C.UTF-8");
        command.finish().succeeds().stdout
    }

    pub fn press(&self, key: &str) {
        self.run("send-keys", &[key]);
    }

    pub fn enter(&self, line: &str) {
        self.run("send-keys", &[line, "Enter"]);
    }

    #[track_caller]
    pub fn waits_for(&self, what: &str, holds: impl Fn(&str) -> bool) -> String {
        let start = std::time::Instant::now();
        wait_for(what, || {
            let screen = self.run("capture-pane -p", &[]);
            let is_it = holds(&screen);
            assert!(
                is_it || start.elapsed() < patience() / 2,
                "no {what} in\n{screen}"
            );
            is_it.then_some(screen)
        })
    }

    #[track_caller]
    pub fn shows(&self, words: &[&str]) -> String {
        let has_all = |screen: &str| words.iter().all(|word| screen.contains(word));
        self.waits_for(&format!("{words:?}"), has_all)
    }
}
