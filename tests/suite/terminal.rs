//! What the keys of a real terminal do to `run` and `exec`.

use crate::support::tmux::Tmux;
use crate::support::*;

fn at_a_terminal(check: impl Fn(&Sandbox, &Tmux)) {
    let host = needs(Need::Program("tmux")).then(|| Sandbox::new("[resources]\nvcores = 2"));
    let Some(host) = host.flatten() else { return };
    let _agent = host.start_agent();
    let tmux = Tmux::open(&host, 200, 100);
    tmux.enter(&format!(
        "alias run='nodeward run --user {ALICE}' as='nodeward exec --user {ALICE}' own='nodeward exec'"
    ));
    check(&host, &tmux);
}

#[test]
fn ctrl_c_ends_a_loop() {
    at_a_terminal(|host, tmux| {
        for launch in ["run", "as", "own"] {
            tmux.enter(&format!(
                "for i in 1 2; do {launch} -- sh -c 'echo >{launch}-'$i'; exec sleep 1000'; done"
            ));
            host.written(&format!("{launch}-1"));
            tmux.press("C-c");
            tmux.enter(&format!("echo {launch}=$?"));
            tmux.shows(&[&format!("{launch}=130")]);
            assert!(!host.path(&format!("work/{launch}-2")).exists());
        }

        host.queue(serde_json::json!({"vcores": 2}), "exec sleep 1000");
        tmux.enter("for i in 1 2; do run -- true; done");
        tmux.shows(&["is queued"]);
        tmux.press("C-c");
        assert_eq!(host.ended("3")["reason"], "killed");
        tmux.enter("echo queued=$?");
        tmux.shows(&["queued=130"]);
    });
}

#[test]
fn what_is_typed_ahead_is_left_for_the_shell() {
    at_a_terminal(|host, tmux| {
        // Each waits in another way for something that is not its input.
        let waiters = [
            "sleep 1",
            "sleep 1 | cat",
            r#"perl -e "pipe R, W; vec(\$r, fileno R, 1) = 1; select \$r, undef, undef, 1""#,
        ];
        for (number, waiter) in waiters.iter().enumerate() {
            tmux.enter(&format!("run -- sh -c 'echo >up{number}; {waiter}'"));
            host.written(&format!("up{number}"));
            tmux.enter(&format!("echo ahead=$(({number} + 40))"));
            tmux.shows(&[&format!("ahead=4{number}")]);
        }
    });
}

#[test]
fn a_job_that_reads_gets_what_is_typed_and_no_more() {
    at_a_terminal(|host, tmux| {
        // In read, select, poll and epoll.
        let readers = [
            "read line; echo $line",
            "bash -c 'read -t 1000 line; echo $line'",
            "perl -MIO::Poll -e '$p = IO::Poll->new; $p->mask(STDIN, POLLIN); $p->poll; print scalar <STDIN>'",
            "python3 -c 'import select; e = select.epoll(); e.register(0, 1); e.poll(); print(input())'",
        ];
        for (number, reader) in readers.iter().enumerate() {
            let script = format!("echo >up{number}; sleep 0.3; ({reader}) >got{number}; sleep 0.3");
            host.put(&format!("work/job{number}"), &script);
            tmux.enter(&format!("run -- sh job{number}"));
            host.written(&format!("up{number}"));
            tmux.enter("for the job");
            tmux.enter(&format!("echo ahead=$(({number} + 40))"));
            assert_eq!(host.written(&format!("got{number}")), "for the job\n");
            tmux.shows(&[&format!("ahead=4{number}")]);
        }

        tmux.enter("run -- sh -c 'echo >up; wc -l >count'");
        host.written("up");
        (0..20).for_each(|_| tmux.enter("line"));
        tmux.press("C-d");
        assert_eq!(host.written("count"), "20\n");
    });
}

#[test]
fn ctrl_z_stops_the_job_until_fg() {
    at_a_terminal(|host, tmux| {
        let state = |process: &Process| process.details().stat().unwrap().state;
        let suspend = |launch: &str, name: &str| {
            tmux.enter(&format!(
                "clear; {launch} -- sh -c 'sleep 1000 & echo $! >{name}; wait'"
            ));
            let child = Process::at(host.written(name).trim().parse().unwrap());
            tmux.press("C-z");
            tmux.shows(&["Stopped"]);
            wait_until("the job to stop", || state(&child) == 'T');
            child
        };
        for launch in ["run", "as", "own"] {
            let child = suspend(launch, launch);
            tmux.enter("fg");
            wait_until("the job to go on", || state(&child) == 'S');
            tmux.press("C-c");
            assert!(child.ends());
            tmux.enter(&format!("clear; echo {launch}=$((1 + 1))"));
            tmux.shows(&[&format!("{launch}=2")]);
        }

        let child = suspend("run", "orphan");
        tmux.enter("kill -KILL %%");
        wait_until("the job to go on without `run`", || state(&child) == 'S');
    });
}
