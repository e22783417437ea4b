//! Archives that real tools write come out as they do from the NodeManager's own unpacking code.

use std::collections::BTreeSet;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::process::Command;

use crate::support::hadoop::{QUICK_JVM, install};
use crate::support::yarn::{QUICK, SMALL, Worker};
use crate::support::{ALICE, Need, entries, needs, read};

/// Each is a resource of the type `PATTERN`.
const PATTERNS: [(&str, &str); 9] = [
    ("job.jar", "(?:classes/|lib/).*"),
    ("job.jar", r"(?!META-INF/).*(?<!\.txt)"),
    ("job.jar", r"lib/(a)\1\.txt|\Qa [1]+ b"),
    ("job.jar", r"(?i)LIB/[\p{Alpha}&&[^b]]++\..{1,3}"),
    ("job.jar", ".*"),
    ("job.jar", "("),
    ("launcher.jar", "lib/.*"),
    ("plain.zip", "lib/.*"),
    ("members.tgz", "lib/.*"),
];

/// The archives that only one unpacks, on purpose. Hadoop ignores a wrong checksum, and fails where it finds no file.
const ONLY_HADOOP: &[&str] = &["bad-checksum.tgz"];
const ONLY_NODEWARD: &[&str] = &["launcher.jar", "python-empty.jar", "python-empty.zip"];

/// A line for each file at or below `path`, with all that an application could notice.
fn describe(path: &Path, name: &Path, lines: &mut BTreeSet<String>) {
    let it = path.symlink_metadata().unwrap();
    // Java cannot spell a name that is not UTF-8, so Hadoop leaves such a file's mode alone.
    let mode = name.to_str().map_or(it.mode() & !0o777, |_| it.mode());
    let mut line = format!("{name:?} {mode:o} of {}", it.uid());
    if it.is_dir() {
        for child in entries(path) {
            describe(&child, &name.join(child.file_name().unwrap()), lines);
        }
    } else if it.is_symlink() {
        line += &format!(" -> {:?}", path.read_link().unwrap());
    } else if it.is_file() {
        let sum = crc32fast::hash(&fs::read(path).unwrap());
        let is_sparse = it.blocks() * 512 < it.len() / 2;
        // A later time is that of the test itself.
        let time = Some(it.mtime()).filter(|&seconds| seconds < 1_700_000_000);
        let (bytes, links) = (it.len(), it.nlink());
        line += &format!(
            ", {bytes} bytes, sum {sum:x}, {links} links, sparse {is_sparse}, at {time:?}"
        );
    }
    lines.insert(line);
}

fn listing(path: &Path) -> BTreeSet<String> {
    let mut lines = BTreeSet::new();
    describe(path, Path::new(""), &mut lines);
    lines
}

#[test]
fn archives_unpack_as_on_the_nodemanager() {
    if !["zip", "git", "python3"]
        .into_iter()
        .all(|it| needs(Need::Program(it)))
    {
        return;
    }
    let Some((worker, mut master)) = Worker::with_application(&[SMALL, (QUICK.0, "50")]) else {
        return;
    };
    let (cluster, shared) = (&worker.cluster, worker.cluster.path("shared"));
    let writer = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/hadoop/write-archives");
    cluster.client(&mut Command::new(writer)).succeeds();
    let names = entries(shared.join("archives")).into_iter();
    let names = BTreeSet::from_iter(names.map(|it| it.file_name().unwrap().display().to_string()));
    let whole = names.iter().map(|name| (&**name, "ARCHIVE,PRIVATE".into()));
    let matched = PATTERNS.map(|(name, pattern)| (name, format!("PATTERN,PRIVATE,{pattern}")));
    let cases = Vec::from_iter(whole.chain(matched).map(|(name, rest)| {
        (
            name,
            format!("file://{}/archives/{name},{rest}", shared.display()),
        )
    }));

    let lines = String::from_iter(cases.iter().map(|(_, resource)| format!("{resource}\n")));
    fs::write(shared.join("resources"), lines).unwrap();
    let unpacked = shared.join("hadoop");
    cluster.shell("mkdir -m 777 hadoop");
    // As the containers' user, and in a locale in which Java can name files that are not ASCII.
    let mut hadoop = Command::new("setpriv");
    hadoop
        .args(["--reuid", ALICE, "--clear-groups", "--regid=65534"])
        .arg(install("jdk", &["3.5.0"]).join("bin/java"))
        .args(QUICK_JVM.split(' '))
        .args(["-cp", &format!("{0}:{0}/*", cluster.jars.display())])
        .args(["Unpack", "resources"])
        .arg(&unpacked)
        .env("LC_ALL", "C.UTF-8");
    let hadoop = cluster.client(&mut hadoop);
    let link = |number| shared.join(format!("link-{number}"));
    let ids = Vec::from_iter(cases.iter().enumerate().map(|(number, (_, resource))| {
        let command = format!("readlink it >{}", link(number).display());
        master.launch(&command, &[&format!("resource=it,{resource}")])
    }));
    let refusals = hadoop.succeeds();

    let (mut alike, mut faults) = (0, Vec::new());
    for (number, (name, resource)) in cases.iter().enumerate() {
        let (status, diagnostics) = master.outcome(&ids[number]);
        let ours = (status == 0).then(|| listing(read(link(number)).trim_end().as_ref()));
        let theirs = unpacked.join(number.to_string()).join(name);
        let theirs = theirs.exists().then(|| listing(&theirs));
        let expected =
            [ONLY_NODEWARD, ONLY_HADOOP].map(|list| list.contains(name) && number < names.len());
        match (&ours, &theirs, expected) {
            (Some(ours), Some(theirs), [false, false]) if ours == theirs => alike += 1,
            (None, None, [false, false])
            | (Some(_), None, [true, _])
            | (None, Some(_), [_, true]) => {}
            (Some(ours), Some(theirs), _) => faults.push(format!(
                "{resource}\n  only nodeward: {:?}\n  only Hadoop: {:?}",
                ours.difference(theirs).collect::<Vec<_>>(),
                theirs.difference(ours).collect::<Vec<_>>(),
            )),
            (Some(_), None, _) => faults.push(format!("{resource}: only Hadoop refuses it")),
            (None, ..) => faults.push(format!("{resource}: {diagnostics}")),
        }
    }
    assert!(faults.is_empty(), "{}\n\n{refusals}", faults.join("\n"));
    assert!(
        alike >= 60,
        "only {alike} of {} were unpacked: {refusals}",
        cases.len()
    );
}
