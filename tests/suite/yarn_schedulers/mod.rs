//! The real ResourceManager judges what nodeward reads from its schedulers' files, and what it writes.

mod excuses;
mod generate;

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use fastrand::Rng;
use nodeward::pools::{self, Amount, Person, Plan};
use serde_json::Value;

use self::excuses::Difference;
use crate::support::hadoop::Cluster;
use crate::support::{Need, binary, entries, full, needs, read, say};

#[derive(Clone, Debug)]
struct Job {
    user: String,
    /// With commas between. The primary group is first.
    groups: String,
    asked: Option<String>,
}

/// A scheduler's file for Hadoop to load, and where the jobs should land under it.
struct Trial {
    /// The pools file that nodeward was given.
    source: PathBuf,
    /// The same, or an export of it.
    file: PathBuf,
    format: &'static str,
    notes: Vec<String>,
    landings: Vec<(Job, Option<String>)>,
}

fn cluster() -> Option<Cluster> {
    let site = [
        ("yarn.acl.enable", "true"),
        ("yarn.admin.acl", " "),
        ("yarn.resource-types", "yarn.io/gpu"),
    ];
    needs(Need::Hadoop).then(|| Cluster::idle("3.5.0", &site))
}

fn ask_nodeward(verb: &str, file: &Path, arguments: &[&str]) -> Value {
    let mut command = Command::new(binary());
    command.args(["pools", verb, "--json", "--file"]).arg(file);
    let output = command.args(arguments).output().unwrap();
    let said = String::from_utf8_lossy(&output.stderr);
    serde_json::from_slice(&output.stdout).unwrap_or_else(|_| panic!("{said}\n{}", read(file)))
}

fn explain(file: &Path, job: &Job) -> Option<String> {
    let mut arguments = vec!["--user", &job.user, "--groups", &job.groups];
    arguments.extend(job.asked.iter().flat_map(|pool| ["--pool", pool]));
    let answer = ask_nodeward("explain", file, &arguments);
    answer["pool"].as_str().map(String::from)
}

/// Both exports of `source`, and then `source` itself if it is one of Hadoop's files.
fn trials(source: &Path, mut jobs: Vec<Job>, random: &mut Rng, count: usize) -> Vec<Trial> {
    let plan = pools::load(source).unwrap();
    let pools = Vec::from_iter(plan.pools.keys().map(|name| name.to_string()));
    jobs.extend(generate::jobs(random, &pools, count));
    // To save time, only the first job is put to the command, which prints what this gives.
    let landings = Vec::from_iter(jobs.into_iter().map(|job| {
        let groups = &Vec::from_iter(job.groups.split(',').map(String::from));
        let (name, asked) = (&job.user, job.asked.as_ref().map(|it| it.parse().unwrap()));
        let pool = plan.place(Person { name, groups }, asked.as_ref()).pool;
        (job, pool.map(|pool| pool.to_string()))
    }));
    assert_eq!(explain(source, &landings[0].0), landings[0].1);
    let mut trials = Vec::from_iter(["fair", "capacity"].map(|format| {
        let export = ask_nodeward("export", source, &["--format", format]);
        let file = source.with_added_extension(format);
        fs::write(&file, export["xml"].as_str().unwrap()).unwrap();
        Trial {
            source: source.into(),
            file,
            format,
            notes: serde_json::from_value(export["notes"].clone()).unwrap(),
            landings: landings.clone(),
        }
    }));
    let is_fair = read(source).contains("<allocations>");
    if is_fair || read(source).contains("<configuration>") {
        // The FairScheduler takes the name root for the root pool, and so refuses that user's jobs.
        let is_root = |job: &Job| job.user == "root" || job.groups.contains("root");
        let landings = landings.into_iter();
        trials.push(Trial {
            source: source.into(),
            file: source.into(),
            format: if is_fair { "fair" } else { "capacity" },
            notes: Vec::new(),
            landings: landings
                .filter(|(job, _)| !(is_fair && is_root(job)))
                .collect(),
        });
    }
    trials
}

#[derive(Debug, Default)]
struct Tally {
    files: usize,
    placed_alike: usize,
    refused_alike: usize,
    warned_of: usize,
    /// Files of Hadoop's own kind that nodeward reads, and Hadoop 3.5 does not.
    not_loaded: Vec<String>,
}

/// Has tests/hadoop/Schedulers.java try them all in one JVM. Gives what it says of each one's queues.
fn judge(cluster: &Cluster, trials: &[Trial], tally: &mut Tally) -> Vec<String> {
    let mut questions = String::new();
    for trial in trials {
        questions += &format!("load\t{}\t{}\nqueues\n", trial.format, trial.file.display());
        for (
            Job {
                user,
                groups,
                asked,
            },
            _,
        ) in &trial.landings
        {
            let asked = asked.as_deref().unwrap_or("default");
            questions += &format!("submit\t{user}\t{groups}\t{asked}\n");
        }
    }
    fs::write(cluster.path("shared/questions"), questions).unwrap();
    let mut java = cluster.java("root", "Schedulers", &["questions"]);
    for trial in trials {
        java.prints(&format!("loading {}\n", trial.file.display()));
    }
    let output = java.succeeds();
    let mut answers = output.lines().filter_map(|it| it.strip_prefix("=> "));

    let (mut queues, mut faults) = (Vec::new(), Vec::new());
    for trial in trials {
        let (loaded, plan) = (answers.next().unwrap(), pools::load(&trial.source).unwrap());
        queues.push(answers.next().unwrap().to_owned());
        let answers = Vec::from_iter(answers.by_ref().take(trial.landings.len()));
        assert_eq!(answers.len(), trial.landings.len());
        let name = trial.file.file_name().unwrap().display().to_string();
        let mut wrong = Vec::new();
        if loaded == "loaded" {
            tally.files += 1;
            wrong.extend(compare(trial, &plan, &answers, tally));
        } else if trial.file == trial.source && plan.notes.iter().any(|it| it.contains("no job")) {
            tally.not_loaded.push(name.clone());
        } else {
            wrong.push(loaded.into());
        }
        if !wrong.is_empty() {
            let (wrong, notes) = (wrong.join("\n"), trial.notes.join("\n"));
            faults.push(format!(
                "=== {name}\n{wrong}\n{notes}\n{}",
                read(&trial.source)
            ));
        }
    }
    assert!(faults.is_empty(), "{}", faults.join("\n"));
    queues
}

fn compare(trial: &Trial, plan: &Plan, answers: &[&str], tally: &mut Tally) -> Vec<String> {
    let mut wrong = Vec::new();
    for ((job, ours), &answer) in trial.landings.iter().zip(answers) {
        let difference = Difference {
            plan,
            job,
            ours: ours.as_deref(),
            theirs: Some(answer).filter(|it| !it.starts_with("refused")),
        };
        match (difference.ours == difference.theirs, ours) {
            (true, Some(_)) => tally.placed_alike += 1,
            (true, None) => tally.refused_alike += 1,
            _ if trial.notes.iter().any(|it| difference.is_warned_of(it)) => tally.warned_of += 1,
            _ => wrong.push(format!(
                "{job:?} goes to {ours:?}, and Hadoop says {answer}"
            )),
        }
    }
    wrong
}

/// `NODEWARD_SEED` starts from another seed, to search further.
fn judge_generated(extension: &str, generate: fn(&mut Rng) -> String, counts: [u64; 2]) {
    let Some(cluster) = cluster() else { return };
    let first = std::env::var("NODEWARD_SEED").map_or(0, |seed| seed.parse().unwrap());
    let seeds = Vec::from_iter(first..first + counts[usize::from(full())]);
    let mut tally = Tally::default();
    for batch in seeds.chunks(25) {
        let trials = batch.iter().flat_map(|&seed| {
            let mut random = Rng::with_seed(seed);
            // Some come out with a rule that no job reaches, which only our own format refuses.
            let is_valid = |text: &String| pools::parse(text, Path::new("p")).is_ok();
            let mut texts = std::iter::repeat_with(|| generate(&mut random));
            let text = texts.find(|text| extension != "toml" || is_valid(text));
            let source = cluster.path(&format!("shared/seed-{seed}.{extension}"));
            fs::write(&source, text.unwrap()).unwrap();
            trials(&source, Vec::new(), &mut random, 24)
        });
        judge(&cluster, &Vec::from_iter(trials), &mut tally);
    }
    say(&format!("{tally:?}"));
    assert!(tally.placed_alike > tally.warned_of, "{tally:?}");
}

#[test]
fn hadoop_loads_both_exports_of_a_pools_file_and_places_jobs_as_explain_does() {
    judge_generated("toml", generate::toml, [12, 100]);
}

#[test]
fn hadoop_places_jobs_by_a_fair_scheduler_file_and_its_exports_as_explain_does() {
    judge_generated("xml", generate::fair, [5, 40]);
}

#[test]
fn hadoop_places_jobs_by_a_capacity_scheduler_file_and_its_exports_as_explain_does() {
    judge_generated("xml", generate::capacity, [6, 60]);
}

/// For each pool, as `queues` has them: its share and maximum in megabytes, and the most jobs that it runs.
fn numbers(plan: &Plan) -> BTreeMap<String, [u64; 3]> {
    let total = Amount([102_400_000, 102_400 << 20, 0]);
    let shares = plan.steady_shares(total, []).into_iter();
    BTreeMap::from_iter(shares.map(|(name, share)| {
        let most = name
            .lineage()
            .fold(total, |most, at| most.least(plan.pool(&at).max(total)));
        let running = plan.pool(&name).max_running.unwrap_or(u32::MAX);
        let running = running.min(i32::MAX.cast_unsigned()).into();
        (
            name.to_string(),
            [share.0[1] >> 20, most.0[1] >> 20, running],
        )
    }))
}

#[test]
fn hadoop_reads_the_samples_as_nodeward_does_and_loads_their_exports() {
    let Some(cluster) = cluster() else { return };
    let (mut random, mut tally, mut all) = (Rng::with_seed(0), Tally::default(), Vec::new());
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/samples/schedulers");
    for sample in entries(folder) {
        let source = cluster.path("shared").join(sample.file_name().unwrap());
        fs::copy(&sample, &source).unwrap();
        let jobs = [("ann", "eng"), ("bo", "staff,ops")].map(|(user, groups)| Job {
            user: user.into(),
            groups: groups.into(),
            asked: None,
        });
        all.extend(trials(&source, jobs.into(), &mut random, 8));
    }
    let queues = judge(&cluster, &all, &mut tally);
    say(&format!("{tally:?}"));
    assert_eq!(tally.not_loaded, ["fair-unreachable-rule.xml"]);

    for (trial, queues) in all.iter().zip(queues) {
        if trial.file != trial.source || queues == "not loaded" {
            continue;
        }
        let ours = numbers(&pools::load(&trial.source).unwrap());
        assert_eq!(ours.len(), queues.split('\t').count(), "{queues}");
        for queue in queues.split('\t') {
            let (name, theirs) = queue.split_once(',').unwrap();
            let theirs = theirs.split(',').map(|it| it.parse::<u64>().unwrap());
            // The FairScheduler's steady shares pass over the root's maximum. Both round at each level.
            let skipped = usize::from(trial.format == "fair");
            let mut pairs = theirs.zip(ours[name]).zip([2, 2, 0]).skip(skipped);
            let agree = pairs.all(|((a, b), gap)| a.abs_diff(b) <= gap);
            assert!(
                agree,
                "{:?}: {queue}, and ours are {:?}",
                trial.file, ours[name]
            );
        }
    }
}
