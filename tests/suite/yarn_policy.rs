//! `hadoop-policy.xml` that cannot be read or checked lets nobody in.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::Path;

use crate::support::Launch;
use crate::support::hadoop::write_site;
use crate::support::yarn::{QUICK, SMALL, Worker, assert_has};

/// Each makes the file where there is none.
const DAMAGE: [fn(&Path); 4] = [
    |path| fs::write(path, "").unwrap(),
    |path| fs::write(path, "<configuration><property>").unwrap(),
    |path| symlink("not-mounted/hadoop-policy.xml", path).unwrap(),
    |path| fs::create_dir(path).unwrap(),
];

#[test]
fn a_damaged_policy_or_a_failed_look_up_gives_nobody_a_right() {
    let Some((mut worker, mut master)) = Worker::with_application(&[SMALL, QUICK]) else {
        return;
    };
    let path = worker.cluster.path("conf/hadoop-policy.xml");
    let remove = || {
        fs::remove_file(&path)
            .or_else(|_| fs::remove_dir(&path))
            .unwrap()
    };
    let block = |list| {
        let key = "security.containermanagement.protocol.acl.blocked";
        write_site(
            &path,
            &[("hadoop.security.authorization", "true"), (key, list)],
        );
    };
    let id = master.allocate(64);
    let mut start = || master.ask(&["start", &id, "command=true"]);

    block("root");
    worker.restart();
    for damage in DAMAGE {
        remove();
        damage(&path);
        worker.host.nodeward("reload").finish();
        assert_has(&start(), "User root is not authorized");
    }

    worker.stop();
    for damage in DAMAGE {
        remove();
        damage(&path);
        worker
            .host
            .nodeward("agent")
            .finish()
            .refuses(&["hadoop-policy.xml"]);
    }

    remove();
    block(" no-such-group");
    worker.start_again();
    assert_has(&start(), "cannot look up the group no-such-group");
    block("nobody nogroup");
    worker.restart();
    assert_eq!(start(), "ok");
}
