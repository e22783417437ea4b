//! SPNEGO on the web port, Hadoop's cookie, and `auth_to_local`.

use std::fs;

use nodeward::hadoop::auth_to_local::Rules;

use crate::support::hadoop::{Cluster, until};
use crate::support::realm::REALM;
use crate::support::yarn::{QUICK, SMALL, Worker, app_of, assert_has};
use crate::support::{ALICE, BOB, Launch, Need, needs};

/// What tests/hadoop/Oracle.java says to each question.
fn ask_hadoop(cluster: &Cluster, questions: &[String]) -> Vec<String> {
    fs::write(cluster.path("shared/questions"), questions.join("\n")).unwrap();
    let output = cluster.java("root", "Oracle", &["questions"]).succeeds();
    let answers = output.lines().filter_map(|it| it.strip_prefix("=> "));
    let answers = Vec::from_iter(answers.map(String::from));
    assert_eq!(answers.len(), questions.len());
    answers
}

/// With nothing running but the KDC.
fn with_spnego(core: &[(&str, &str)]) -> Option<Cluster> {
    (needs(Need::Hadoop) && needs(Need::Kerberos)).then_some(())?;
    let mut cluster = Cluster::kerberized_idle(core);
    let keytab = cluster.realm().keytab("HTTP/localhost");
    cluster.shell("umask 077; printf 'hush-\\377\\342\\202-\\303\\251\\n' >secret");
    let secret = cluster.path("shared/secret");
    cluster.set(&[
        ("hadoop.http.authentication.type", "kerberos"),
        (
            "hadoop.http.authentication.kerberos.principal",
            &format!("HTTP/_HOST@{REALM}"),
        ),
        (
            "hadoop.http.authentication.kerberos.keytab",
            keytab.to_str().unwrap(),
        ),
        (
            "hadoop.http.authentication.signature.secret.file",
            secret.to_str().unwrap(),
        ),
    ]);
    Some(cluster)
}

#[test]
fn rules_give_the_names_that_hadoop_gives() {
    let Some(cluster) = with_spnego(&[]) else {
        return;
    };
    let rules = [
        "DEFAULT",
        "DEFAULT/L",
        "RULE:[1:$1] RULE:[2:$1]",
        r"RULE:[1:$1@$0](.*@\QCORP.COM\E$)s/@\QCORP.COM\E$// DEFAULT",
        "RULE:[2:$1/$2@$0]([nr]m/.*@CORP.COM)s/.*/yarn/ RULE:[2:$1@$0](hdfs@.*)s/.*/hdfs/DEFAULT",
        "RULE:[1:$1@$0](.*@CORP.COM)s/@.*///L",
        "RULE:[1:$1@$0](.*@CORP.COM)s/@.*//L",
        "RULE:[1:$1]/L RULE:[2:$2;$1](^.*;nm$)s/;nm$//",
        r"RULE:[1:$1]s/\./_/g RULE:[2:$1%$2]s/(.*)%([^.]*).*/$2-$1/",
        "RULE:[1:$1]s/(.*)/$1x/g",
        r"RULE:[1:$1@$0](\p{Upper}.*)",
        "RULE:[1:$1](ann)s/ann/$3/",
        "RULE:[1:$1@$0]((?i)ann@.*)s/@.*//",
        "rule:[1:$1]",
    ];
    let names = [
        "ann",
        "Ann.B.Lee",
        "nm/a.corp.com",
        "hdfs/b",
        "a/b/c",
        "ann/",
        "a@b",
    ];
    let (mut questions, mut ours) = (Vec::new(), Vec::new());
    for (mechanism, rules) in ["hadoop", "mit"]
        .into_iter()
        .flat_map(|it| rules.map(|rules| (it, rules)))
    {
        let parsed = Rules::parse(rules, mechanism == "mit").ok();
        for principal in [REALM, "CORP.COM", "CORPxCOM"]
            .iter()
            .flat_map(|realm| names.map(|it| format!("{it}@{realm}")))
        {
            let name = parsed
                .as_ref()
                .and_then(|it| it.short_name(&principal, REALM).ok());
            ours.push(name.unwrap_or("refused".into()));
            questions.push(format!("name\t{mechanism}\t{rules}\t{principal}"));
        }
    }
    let theirs = ask_hadoop(&cluster, &questions);
    assert!(theirs.iter().any(|it| it == "Ann_B_Lee"));
    for ((question, ours), theirs) in questions.iter().zip(ours).zip(theirs) {
        assert_eq!(ours, theirs, "{question}");
    }
}

#[test]
fn a_ticket_or_hadoops_cookie_signs_in_and_nothing_else_does() {
    let rules = format!("RULE:[1:$1]({ALICE})s/.*/alice/ RULE:[2:$1]");
    let Some(cluster) = with_spnego(&[("hadoop.security.auth_to_local", &rules)]) else {
        return;
    };
    let worker = Worker::join(cluster, "").unwrap();
    let cluster = &worker.cluster;
    let check = || worker.host.nodeward("check").finish().stdout;
    assert!(!check().contains("wrong keytab"));
    let visit = |user, options: &[&str]| {
        cluster.curl(
            user,
            &[options, &["http://localhost:8042/node?user.name=yarn"]].concat(),
        )
    };
    let challenge = "www-authenticate: Negotiate\r\n";
    assert_has(&visit(None, &[]), challenge);
    assert_has(
        &cluster.curl(None, &["http://localhost:8042/ws/v1/node/info"]),
        challenge,
    );
    assert_has(
        &visit(Some(BOB), &[]),
        &format!("no rule of hadoop.security.auth_to_local fits \"{BOB}@"),
    );
    for token in ["?", "AAAA", "TlRMTVNTUAABAAAA"] {
        assert_has(
            &visit(None, &["-H", &format!("Authorization: Negotiate {token}")]),
            "403 Forbidden",
        );
    }

    let signed_in = visit(Some(ALICE), &["--verbose"]);
    assert_has(&signed_in, ">alice<");
    let after = |start, end| {
        signed_in
            .split(start)
            .nth(1)
            .unwrap()
            .split(end)
            .next()
            .unwrap()
    };
    let (cookie, ticket) = (
        after("hadoop.auth=\"", '"'),
        after("> Authorization: ", '\r'),
    );
    assert_has(
        &visit(None, &["-H", &format!("Authorization: {ticket}")]),
        "403 Forbidden",
    );
    let questions = [
        format!("verify\tsecret\t{cookie}"),
        "sign\tsecret\tcarol\t99999999999999".into(),
        "sign\tsecret\tcarol\t1000".into(),
    ];
    let answers = ask_hadoop(cluster, &questions);
    assert_eq!(answers[0], "alice");
    for (cookie, text) in [
        (cookie, ">alice<"),
        (&answers[1], ">carol<"),
        (&answers[2], challenge),
        (&cookie.replace("u=alice", "u=yarn"), challenge),
        ("u=yarn&t=simple", challenge),
    ] {
        assert_has(
            &visit(
                None,
                &["-H", &format!("Cookie: a=b; hadoop.auth=\"{cookie}\"")],
            ),
            text,
        );
    }

    let keytab = |principal| cluster.realm().keytab(principal);
    fs::copy(keytab(BOB), keytab("HTTP/localhost")).unwrap();
    let wrong = check();
    assert_has(
        &wrong,
        "the web port cannot check Kerberos tickets: wrong keytab",
    );
    cluster.realm().change_key("HTTP/localhost");
    until("the new key to be taken up", || {
        visit(Some(ALICE), &[]).contains(">alice<")
    });
    let said = worker.agent().log() + &worker.status().to_string() + &wrong;
    for secret in ["hush", ticket, cookie] {
        assert!(!said.contains(secret), "{said}");
    }
}

#[test]
fn under_kerberos_a_users_logs_are_closed_to_others_unless_opened() {
    let Some(mut cluster) = with_spnego(&[SMALL, QUICK]) else {
        return;
    };
    cluster.restart_resource_manager();
    let mut worker = Worker::join(cluster, "").unwrap();
    let mut master = worker.cluster.application_of(ALICE);
    let id = master.launch("echo private words ><LOG_DIR>/stderr; exit 1", &[]);
    assert_has(&master.outcome(&id).1, "private words");
    let logs = [
        format!("ws/v1/node/containers/{id}/logs/stderr"),
        format!("ws/v1/node/containerlogs/{id}/stderr"),
        format!("node/containerlogs/{id}/{ALICE}/stderr"),
    ];
    // These show its diagnostics, which quote the log.
    let quotes = [
        "ws/v1/node/containers".into(),
        format!("ws/v1/node/containers/{id}"),
        format!("node/container/{id}"),
    ];
    let expect = |worker: &Worker, user, refusal: Option<&str>| {
        for path in logs.iter().chain(&quotes) {
            let url = format!("http://localhost:8042/{path}?user.name={ALICE}");
            let answer = worker.cluster.curl(user, &[&url]);
            assert_eq!(
                answer.contains("private words"),
                refusal.is_none(),
                "{user:?} {path}: {answer}"
            );
            assert_has(
                &answer,
                refusal.filter(|_| logs.contains(path)).unwrap_or("200 OK"),
            );
        }
    };
    let assert_warns = |worker: &Worker, words| {
        assert_has(&worker.status()["problems"].to_string(), words);
        assert_has(&worker.host.nodeward("check --json").finish().stdout, words);
    };
    expect(&worker, Some(ALICE), None);
    expect(&worker, Some(BOB), Some("is not authorized"));

    worker
        .cluster
        .configure(&[("hadoop.http.authentication.type", "simple")]);
    worker.restart();
    for way_out in [
        "hadoop.http.authentication.type to kerberos",
        "open-logs = true",
    ] {
        expect(&worker, None, Some(way_out));
        assert_warns(&worker, way_out);
    }

    let conf_dir = worker.cluster.path("conf");
    worker.host.configure(&format!(
        "[yarn]\nconf-dir = {conf_dir:?}\nopen-logs = true\n"
    ));
    let reload = worker.host.nodeward("reload").finish();
    reload.refuses(&["open-logs", "restarted"]);
    worker.restart();
    expect(&worker, None, None);
    assert_warns(&worker, "anybody under any name");

    worker.cluster.configure(&[]);
    worker.restart();
    expect(&worker, Some(BOB), None);
    assert_warns(&worker, "anybody who signs in");
}

mod slow {
    use super::*;

    #[test]
    fn yarn_logs_over_https_works_for_the_owner_and_is_refused_to_another() {
        let core = [
            SMALL,
            ("yarn.http.policy", "HTTPS_ONLY"),
            ("yarn.acl.enable", "true"),
            ("yarn.admin.acl", "root,rm"),
        ];
        let Some(mut cluster) = with_spnego(&core) else {
            return;
        };
        cluster.secure_with_tls();
        cluster.restart_resource_manager();
        let worker = Worker::join(cluster, "").unwrap();
        let (cluster, mut master) = (&worker.cluster, worker.cluster.application_of(ALICE));
        let command = format!(
            "echo private words ><LOG_DIR>/stdout; {}",
            worker.waiting_command("a", "a")
        );
        let id = master.launch(&command, &[]);
        worker.await_file("started-a");

        // Hadoop 3.5's check of the connection ignores ssl-client.xml.
        let arguments = ["-applicationId", &app_of(&id), "-client_max_retries", "0"];
        let logs = |user| cluster.yarn_logs_after_kinit(user, &arguments);
        assert_has(&logs(ALICE).succeeds(), "private words");
        let (succeeded, refusal) = logs(BOB).ends();
        assert!(
            !succeeded && !refusal.contains("private words"),
            "{refusal}"
        );
        // It has asked this node, and does not pass on the 403.
        assert_has(&refusal, &format!("for the container: {id}"));

        for path in [
            format!("ws/v1/node/containers/{id}/logs/stdout"),
            format!("node/containerlogs/{id}/{ALICE}/stdout"),
        ] {
            let url = format!("https://localhost:8044/{path}?user.name={ALICE}");
            let read = |user| cluster.curl(Some(user), &["--cacert", "node.jks.pem", &url]);
            for user in [ALICE, "root", crate::support::realm::NODE] {
                assert_has(&read(user), "private words");
            }
            assert_has(&read(BOB), &format!("User [{BOB}] is not authorized"));
        }
    }
}
