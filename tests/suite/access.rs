//! Whom containers run as, and who may see and do what.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use serde_json::json;

use crate::support::*;

#[test]
fn the_user_rules_decide_whom_a_job_runs_as() {
    let Some(host) = Sandbox::new("") else { return };
    let agent = host.start_agent();
    let agent_uid = agent.process().details().status().unwrap().euid;
    assert!(![0, 65534].contains(&agent_uid));
    let refusal = |user: &str| {
        let spec = json!({"command": ["true"], "user": user}).to_string();
        let (status, answer) = host.post("containers", "", &spec).unwrap();
        assert!([400, 403].contains(&status), "{answer}");
        answer
    };
    mentions(
        refusal("root"),
        &["never runs a container as root", "--user"],
    );
    mentions(refusal(BOB), &["minimum of 1000", "users.allowed-system"]);
    mentions(refusal("bin"), &["banned"]);
    mentions(refusal("no-such-user"), &["no user", "no-such-user"]);
    refusal(&agent_uid.to_string());

    host.reload(&format!("{ALLOW_BOB}banned = [\"{ALICE}\"]"));
    mentions(refusal(ALICE), &["banned"]);
    let mut sudo = host.nodeward("run -- id -un");
    sudo.env("SUDO_UID", "1").finish().prints("daemon\n");
    host.reload(ALLOW_BOB);
    let posing = host
        .nodeward_as(BOB, &format!("run --user {ALICE} true"))
        .finish();
    posing.refuses(&["only root"]);
    assert_eq!(host.get("containers?all=true").as_array().unwrap().len(), 1);
}

#[test]
fn the_rules_hold_at_the_launch_of_a_job_that_was_already_queued() {
    let Some(host) = Sandbox::new("") else { return };
    let _agent = host.start_agent();
    host.post("drain", "", "").unwrap();
    let id = host.queue(json!({}), "touch ran");
    host.reload(&format!("[users]\nbanned = [\"{ALICE}\"]"));
    host.post("resume", "", "").unwrap();
    let job = host.ended(&id);
    assert_eq!(outcome(&job), ("launch-failed", Some(125)));
    mentions(&job["message"], &["banned"]);
    assert!(!host.path("work/ran").exists());
}

#[test]
fn a_job_is_private_to_its_owner_and_the_administrators() {
    let Some(host) = Sandbox::new(ALLOW_BOB) else {
        return;
    };
    let _agent = host.start_agent();
    let mut run = host.nodeward_as(ALICE, "run --detach");
    run.env("TOKEN", "secret-variable");
    let id = run.sh("echo secret-output; echo >up; exec sleep 1000 # secret-command");
    assert_eq!(id.finish().succeeds().stdout, "1\n");
    host.written("up");

    let bob = |words: &str| host.nodeward_as(BOB, words).finish();
    let listing = bob("ps --all --json").json();
    assert_eq!(
        (&listing[0]["user"], &listing[0]["vcores"]),
        (&json!(ALICE), &json!(1))
    );
    assert!(!format!("{listing}{}", bob("show 1").succeeds().stdout).contains("secret"));
    for words in ["logs 1", "kill 1"] {
        bob(words).refuses(&["not yours"]).prints("");
    }
    for words in ["drain", "resume", "reload"] {
        bob(words).refuses(&["node.admins"]);
    }
    let search = |user, word: &str| {
        let words = format!("grep -rlsD skip {word} {}", host.path("state").display());
        host.command_as(user, &words).finish().stdout
    };
    assert_eq!(search(BOB, "secret"), "");
    assert_ne!(search("root", "secret-variable"), "");

    host.reload(&format!("{ALLOW_BOB}[node]\nadmins = [\"@daemon\"]"));
    bob("logs 1").prints("secret-output\n");
    bob("kill 1").succeeds();
    assert_eq!(outcome(&host.show("1")), ("killed", Some(143)));
    wait_until("the environment to be erased", || {
        search("root", "secret-variable").is_empty()
    });
}

#[test]
fn a_command_is_shown_to_a_terminal_and_not_obeyed_by_it() {
    let Some(host) = Sandbox::new("") else { return };
    let _agent = host.start_agent();
    let id = host.queue_spec(&json!({"command": ["\u{1b}[2J\nforged"], "user": ALICE}));
    host.ended(&id);
    let shown = host
        .shell("nodeward ps --all; nodeward show 1; nodeward wait 1")
        .finish();
    let text = shown.stdout + &shown.stderr;
    assert!(
        !text.contains('\u{1b}') && !text.contains("\nforged"),
        "{text}"
    );
    mentions(text, &["forged", "launch-failed (127)"]);
}

#[test]
fn root_trusts_no_file_that_others_can_write() {
    let Some(host) = Sandbox::new("") else { return };
    let set_mode = |name, mode| {
        fs::set_permissions(host.path(name), fs::Permissions::from_mode(mode)).unwrap()
    };
    set_mode("nodeward.toml", 0o666);
    host.nodeward("agent")
        .finish()
        .refuses(&["nodeward.toml", "chmod go-w"]);
    set_mode("nodeward.toml", 0o644);
    fs::create_dir(host.path("state")).unwrap();
    set_mode("state", 0o777);
    host.nodeward("agent")
        .finish()
        .refuses(&["state", "chmod go-w"]);
    assert!(!host.socket().exists());
}

#[test]
fn root_trusts_no_file_that_others_can_replace() {
    let Some(host) = Sandbox::new("") else { return };
    let script = "mkdir -m 755 outer outer/inner; echo '#' >outer/inner/file; echo '#' >file
        ln -s ../file outer/link; ln -s outer/link by-link
        echo '<configuration/>' >outer/inner/yarn-site.xml; chmod 644 file outer/inner/*";
    let sh = |script: &str| {
        host.shell(script)
            .current_dir(host.path(""))
            .finish()
            .succeeds()
    };
    sh(script);
    host.put(
        "including.xml",
        "<configuration><include href='outer/inner/yarn-site.xml'/></configuration>",
    );
    let outer = format!("chmod go-w {}`", host.path("outer").display());
    sh("chmod 777 outer");
    for config in [
        "pools.file = 'outer/inner/file'",
        "pools.file = 'by-link'",
        "yarn.conf-dir = 'outer/inner'",
        "gpu.nvml-library = 'outer/inner/file'",
    ] {
        host.configure(config);
        for verb in ["agent", "check", "exec true"] {
            host.nodeward(verb).finish().refuses(&[&outer]);
        }
    }
    host.configure("pools.file = 'including.xml'");
    host.nodeward("agent").finish().refuses(&[&outer]);
    host.configure("");
    sh("cp nodeward.toml outer/inner");
    let mut agent = host.nodeward("--config outer/inner/nodeward.toml agent");
    agent.current_dir(host.path(""));
    agent.finish().refuses(&[&outer]);

    // In a sticky folder, root's entries are safe, and another's may have been planted.
    sh("chmod 1777 outer");
    host.configure("pools.file = 'by-link'");
    let _agent = host.start_agent();
    sh(&format!("chown -h {ALICE} outer/link"));
    host.nodeward("reload")
        .finish()
        .refuses(&["anybody could have put", "outer/link"]);
}
