//! What `status`, `ps` and `top` put on a real terminal, which is tmux's.

use rustix::process::Signal;
use serde_json::json;

use crate::support::nvml::{gpu_host, often};
use crate::support::pools::SLEEP;
use crate::support::tmux::Tmux;
use crate::support::*;

impl Tmux<'_> {
    /// Runs a command on a blank screen. Returns what it left there, with its colours, and with each
    /// line that the terminal had to break joined again.
    #[track_caller]
    fn output_of(&self, line: &str) -> String {
        self.enter("clear");
        self.waits_for("a blank screen", |screen| screen.trim() == "$");
        self.enter(&format!("clear; {line}; printf 'exit=%s' $?"));
        self.shows(&["exit=0$"]);
        let screen = self.run("capture-pane -p -e -J", &[]);
        screen[..screen.find("exit=0").unwrap()].into()
    }

    /// Checks that the terminal is as the shell had it, and how `top` ended.
    #[track_caller]
    fn is_restored(&self, status: i32) {
        self.shows(&[&format!("status={status} same")]);
        let modes = self.run("display -p", &["#{alternate_on} #{cursor_flag}"]);
        assert_eq!(modes, "0 1\n");
    }

    fn start_top(&self) {
        let top = "sh -c 'echo $$ >pid; exec nodeward top --interval 200ms'";
        self.enter(&format!(
            "clear; was=$(stty -g); {top}; echo status=$? $([ $was = $(stty -g) ] && echo same)"
        ));
        self.shows(&["q quit"]);
    }
}

fn widest(text: &str) -> usize {
    text.lines()
        .map(|line| line.trim_end().chars().count())
        .max()
        .unwrap()
}

#[test]
fn status_and_tables_fit_the_terminal_and_follow_no_color() {
    if !needs(Need::Program("tmux")) {
        return;
    }
    let Some((host, nvml)) = gpu_host("0 1 2 3 4:lost 5:lost 6:lost 7:lost", "") else {
        return;
    };
    let node = "[node]\nhostname = 'n'\n[resources]\nvcores = 16\n";
    host.configure(&(nvml.config() + node));
    let _agent = host.start_agent();
    let long = format!("{SLEEP} # {}", "x".repeat(300));
    for _ in 0..4 {
        host.started(&host.queue(json!({"gpus": 1}), &long));
    }
    let labels = Vec::from_iter((0..100).map(|number| format!("label-{number}")));
    host.post("labels", "", &json!({"add": labels}).to_string())
        .unwrap();
    let tmux = Tmux::open(&host, 60, 30);

    let status = tmux.output_of("NO_COLOR=1 nodeward status");
    assert!(
        status.starts_with("node") && widest(&status) <= 60,
        "{status}"
    );
    mentions(
        &status,
        &["problems", "0 of 4 free", "enforced", "attention"],
    );
    assert!(!status.contains('\u{1b}'), "{status}");
    mentions(tmux.output_of("nodeward status"), &["\u{1b}[33m"]);
    let piped = host.nodeward("status").finish().succeeds().stdout;
    mentions(&piped, &["label-59", "gpu 3", "GPU 7"]);
    assert!(!piped.contains('\u{1b}'));

    for verb in [
        "ps", "show 1", "pools", "labels", "usage", "check", "discover",
    ] {
        let shown = tmux.output_of(&format!("NO_COLOR=1 nodeward {verb}"));
        assert!(widest(&shown) <= 60 && !shown.contains('\u{1b}'), "{shown}");
    }
    mentions(
        tmux.output_of("nodeward ps"),
        &["\u{1b}[1m", "running", "…"],
    );
    mentions(host.nodeward("ps").finish().stdout, &[&long]);
}

#[test]
fn a_closed_pipe_is_no_error() {
    let Some(host) = Sandbox::new("") else { return };
    let _agent = host.start_agent();
    host.ended(&host.queue(json!({}), "echo hi"));
    let verbs =
        "status,ps,ps -a,ps --json,top --json,show 1,logs 1,pools,labels,usage,check,--help";
    for verb in verbs.split(',') {
        let (_, closed) = std::io::pipe().unwrap();
        let output = host.nodeward(verb).stdout(closed).output().unwrap();
        assert!(
            output.status.success() && output.stderr.is_empty(),
            "{verb}: {output:?}"
        );
    }
}

#[test]
fn top_shows_the_node_at_any_size_and_outlives_the_agent() {
    if !needs(Need::Program("tmux")) {
        return;
    }
    let Some((host, nvml)) = gpu_host("0 1", often()) else {
        return;
    };
    let agent = host.start_agent();
    let spin = json!({"limits": {"vcores": 0.2, "strict": true}, "pool": "batch"});
    host.started(&host.queue_with(spin, "while :; do :; done"));
    let train = json!({"limits": {"gpus": 1, "memory": "64M"}, "pool": "ml"});
    let id = host.queue_with(train, &format!("{SLEEP} # \u{1b}[2J secret"));
    nvml.behave(&format!("0 1 compute=0,{},500", host.started(&id).pid));

    let seen_by = |user| host.nodeward_as(user, "top --json").finish().json();
    let sample = wait_for("throttling", || {
        let sample = seen_by(BOB);
        let throttled = sample["containers"][0]["counters"]["throttled_seconds"].as_f64()?;
        (throttled > 0.0 && sample["containers"][1].is_object()).then_some(sample)
    });
    assert!(!sample.to_string().contains("secret"));
    mentions(seen_by(ALICE), &["secret"]);
    host.nodeward("top").finish().refuses(&["--json"]);

    let tmux = Tmux::open(&host, 160, 40);
    tmux.start_top();
    tmux.shows(&[
        "batch",
        "container 2",
        "500M",
        "/64M",
        "\\u{1b}[2J secret",
        "▁",
    ]);
    for (width, height) in [(3, 2), (1, 1), (40, 12), (80, 24)] {
        tmux.run(&format!("resize-window -x {width} -y {height}"), &[]);
        tmux.waits_for("a frame", |screen| !screen.trim().is_empty());
    }
    tmux.press("m");
    tmux.shows(&["2 running", "io pressure", "(by memory)", "1-2 of 2"]);
    agent.kill();
    tmux.shows(&["the agent is away", "batch"]);
    let _agent = host.start_agent();
    host.stop_job(&id);
    tmux.shows(&["1 running", "taking work"]);
    tmux.press("q");
    tmux.is_restored(0);
}

#[test]
fn top_gives_the_terminal_back_however_it_ends() {
    if !needs(Need::Program("tmux")) {
        return;
    }
    let Some(host) = Sandbox::new("") else { return };
    let _agent = host.start_agent();
    let tmux = Tmux::open(&host, 80, 24);
    let top = || Process::at(host.written("pid").trim().parse().unwrap());
    tmux.start_top();
    tmux.press("C-c");
    tmux.is_restored(0);
    tmux.start_top();
    top().signal(Signal::TERM);
    tmux.is_restored(143);

    tmux.start_top();
    tmux.press("C-z");
    tmux.is_restored(147);
    tmux.enter("fg");
    tmux.shows(&["q quit", "COMMAND"]);
    let process = top();
    tmux.run("kill-server", &[]);
    assert!(process.ends(), "top outlives its terminal");
}
