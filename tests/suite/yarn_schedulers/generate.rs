//! Random pools files in the three formats, and random jobs. They share a few names, so that users,
//! groups and pools often meet.

use fastrand::Rng;
use serde_json::json;

use super::Job;

const NAMES: [&str; 8] = [
    "default",
    "eng",
    "ops",
    "lab",
    "ann",
    "bo",
    "j_dot_doe",
    "R&D x",
];
const USERS: [&str; 6] = ["ann", "bo", "cy", "j.doe", "lab", "root"];
const GROUPS: [&str; 7] = ["eng", "ops", "lab", "staff", "j.doe", "ann", "root"];

fn pick<'a>(random: &mut Rng, choices: &[&'a str]) -> &'a str {
    choices[random.usize(..choices.len())]
}

fn one_in(random: &mut Rng, odds: u8) -> bool {
    random.u8(..odds) == 0
}

fn some<'a>(random: &mut Rng, choices: &[&'a str], counts: std::ops::Range<usize>) -> Vec<&'a str> {
    let mut all = choices.to_vec();
    random.shuffle(&mut all);
    all.truncate(random.usize(counts));
    all
}

struct Queue {
    path: String,
    is_parent: bool,
    children: Vec<Queue>,
}

impl Queue {
    fn new(random: &mut Rng, path: String) -> Self {
        let depth = path.matches('.').count();
        let is_parent = depth == 0
            || (depth < 3 && one_in(random, if path == "root.default" { 20 } else { 3 }));
        let counts = match (is_parent, depth) {
            (false, _) => 0..1,
            (_, 0) => 1..6,
            _ => 0..4,
        };
        let names = some(random, &NAMES, counts).into_iter();
        Self {
            children: Vec::from_iter(names.map(|it| Self::new(random, format!("{path}.{it}")))),
            path,
            is_parent,
        }
    }

    fn name(&self) -> &str {
        self.path.rsplit('.').next().unwrap()
    }

    fn all(&self) -> Vec<&Self> {
        let below = self.children.iter().flat_map(Self::all);
        [self].into_iter().chain(below).collect()
    }

    /// Mostly a declared queue of that kind.
    fn any(&self, random: &mut Rng, is_parent: bool) -> String {
        let all = self.all();
        let fit = Vec::from_iter(all.iter().filter(|it| it.is_parent == is_parent));
        let other = &all[random.usize(..all.len())].path;
        match random.u8(..8) {
            0 => other.clone(),
            1 => format!("{other}.{}", pick(random, &["new", "eng", "new.er"])),
            _ => random.choice(fit).map_or(other, |it| &it.path).clone(),
        }
    }
}

/// Jobs for a file that declares `pools`.
pub fn jobs(random: &mut Rng, pools: &[String], count: usize) -> Vec<Job> {
    let job = |_| {
        let declared = random.choice(pools).map_or("root", String::as_str);
        Job {
            user: pick(random, &USERS).into(),
            groups: some(random, &GROUPS, 1..4).join(","),
            asked: match random.u8(..8) {
                0 | 1 => Some(declared.into()),
                2 => Some(format!(
                    "{declared}.{}",
                    pick(random, &["new", "new.er", "a.b.c"])
                )),
                _ => None,
            },
        }
    };
    (0..count).map(job).collect()
}

fn list(random: &mut Rng) -> Vec<String> {
    let users = some(random, &USERS, 0..3).into_iter().map(String::from);
    let groups = some(random, &GROUPS, 0..3);
    let all = one_in(random, 6).then(|| "*".into());
    (users
        .chain(groups.iter().map(|it| format!("@{it}")))
        .chain(all))
    .collect()
}

fn settings(random: &mut Rng, is_leaf: bool) -> String {
    let choices: [(&str, &[&str]); 15] = [
        ("weight", &["0", "0.000001", "0.3", "2", "7", "1000000"]),
        ("min-vcores", &["0.5", "2", "1%"]),
        ("min-memory", &["1500K", "1G"]),
        ("min-gpus", &["1"]),
        ("max-vcores", &["2.5", "1%", "60%"]),
        ("max-memory", &["0%", "0.00001%", "50%", "100%", "9G"]),
        ("max-gpus", &["1", "25%"]),
        ("max-running", &["1", "4000000000"]),
        ("max-queued", &["3"]),
        ("max-time", &["1h", "400d"]),
        ("default-time", &["1500ms", "1h"]),
        (
            "policy",
            &["drf", "fair", if is_leaf { "fifo" } else { "drf" }],
        ),
        ("label", &["gpu", "dedicated=big", "Fast && !Old"]),
        ("fair-share-timeout", &["1500ms"]),
        ("preemptible", &["true", "false"]),
    ];
    let mut text = String::new();
    for (key, values) in choices {
        if one_in(random, if key == "weight" { 2 } else { 8 }) {
            let value = pick(random, values);
            text += &match value.parse::<f64>().is_ok() || key == "preemptible" {
                true => format!("{key} = {value}\n"),
                false => format!("{key} = '{value}'\n"),
            };
        }
    }
    for (key, odds) in [("submit", 2), ("administer", 6)] {
        if one_in(random, odds) {
            text += &format!("{key} = {:?}\n", list(random));
        }
    }
    text
}

pub fn toml(random: &mut Rng) -> String {
    let (root, mut text) = (Queue::new(random, "root".into()), String::new());
    if one_in(random, 4) {
        text += &format!("[defaults]\n{}", settings(random, true));
    }
    if one_in(random, 4) {
        text += "[users.'j.doe']\nmax-running = 2\n[users.'*']\nmax-running = 3\n";
    }
    for queue in root.all() {
        let (path, is_parent) = (&queue.path, queue.is_parent);
        text += &format!("[pools.'{path}']\nparent = {is_parent}\n");
        text += &settings(random, !is_parent);
        if is_parent && one_in(random, 4) {
            text += &format!("[pools.'{path}'.'*']\n{}", settings(random, true));
        }
    }
    if one_in(random, 4) {
        let [own, undeclared] = [random.bool(), random.bool()];
        return text
            + &format!(
                "[placement]\nuser-as-default-queue = {own}\nallow-undeclared-pools = {undeclared}\n"
            );
    }
    text += "[placement]\nrules = [\n";
    let rule = |random: &mut Rng, kinds: &[&str], as_parent| {
        let kind = pick(random, kinds);
        let mut rule = format!("rule = '{kind}', create = {}", random.bool());
        if kind == "default" && !one_in(random, 4) {
            rule += &format!(", pool = '{}'", root.any(random, as_parent));
        }
        rule
    };
    for at in 0..random.usize(1..6) {
        let kinds: &[&str] = match at == 0 && random.bool() {
            true => &["specified"],
            false => &[
                "specified",
                "user",
                "primary-group",
                "secondary-group",
                "nested-user",
                "nested-user",
                "default",
                "reject",
            ],
        };
        let mut own = rule(random, kinds, false);
        if own.contains("nested-user") {
            let parent = rule(
                random,
                &["primary-group", "secondary-group", "default"],
                true,
            );
            own += &format!(", parent = {{ {parent} }}");
        }
        if one_in(random, 5) {
            own += &format!(", for = {:?}", list(random));
        }
        text += &format!("  {{ {own} }},\n");
    }
    text + "]\n"
}

fn hadoop_list(random: &mut Rng) -> String {
    let [users, groups] = [&USERS[..], &GROUPS].map(|all| some(random, all, 0..4).join(","));
    match random.u8(..8) {
        0 | 1 => "*".into(),
        2 => format!("\n  {groups}\n"),
        _ => format!("{users} {groups}"),
    }
}

fn fair_queue(random: &mut Rng, queue: &Queue) -> String {
    let kind = if queue.is_parent {
        " type='parent'"
    } else {
        ""
    };
    let mut xml = format!("<queue name='{}'{kind}>\n", queue.name());
    if random.bool() {
        xml += &format!("<aclSubmitApps>{}</aclSubmitApps>\n", hadoop_list(random));
    }
    if queue.path == "root" {
        xml += "<aclAdministerApps> </aclAdministerApps>\n";
    }
    // The FairScheduler passes over the children of this one.
    for child in queue
        .children
        .iter()
        .filter(|_| queue.path != "root.default")
    {
        xml += &fair_queue(random, child);
    }
    xml + "</queue>\n"
}

pub fn fair(random: &mut Rng) -> String {
    let root = Queue::new(random, "root".into());
    let mut xml = format!(
        "<allocations>\n{}<queuePlacementPolicy>\n",
        fair_queue(random, &root)
    );
    let kinds = [
        "user",
        "primaryGroup",
        "secondaryGroupExistingQueue",
        "specified",
        "default",
    ];
    let open = |random: &mut Rng, kind: &str, as_parent| {
        let (create, queue) = (random.bool(), root.any(random, as_parent));
        let rule = format!("<rule name='{kind}' create='{create}' queue='{queue}'>");
        (rule, create && !kind.starts_with('s'))
    };
    // Hadoop wants one rule that settles every job, and wants it last.
    let mut is_settled = false;
    while !is_settled {
        if xml.contains("<rule") && one_in(random, 4) {
            xml += "<rule name='reject'/>\n";
            break;
        }
        let pair = some(random, &kinds, 2..3);
        let (rule, settles) = open(random, pair[0], false);
        let has_parent = kinds[..3].contains(&pair[0]) && random.bool();
        let parent = has_parent.then(|| open(random, pair[1], true));
        is_settled = settles && parent.as_ref().is_none_or(|(_, settles)| *settles);
        let parent = parent.map(|(parent, _)| parent + "</rule>");
        xml += &format!("{rule}{}</rule>\n", parent.unwrap_or_default());
    }
    (xml + "</queuePlacementPolicy>\n</allocations>\n").replace('&', "&amp;")
}

pub fn capacity(random: &mut Rng) -> String {
    let (root, mut xml) = (Queue::new(random, "root".into()), String::new());
    let mut set = |key: &str, value: &str| {
        xml += &format!(
            "<property><name>yarn.scheduler.capacity.{key}</name><value>{value}</value></property>\n"
        );
    };
    set("root.acl_administer_queue", " ");
    for Queue {
        path,
        is_parent,
        children,
    } in root.all()
    {
        if random.bool() {
            set(
                &format!("{path}.acl_submit_applications"),
                &hadoop_list(random),
            );
        }
        if path != "root" {
            set(
                &format!("{path}.capacity"),
                &format!("{}w", random.u8(1..5)),
            );
        }
        if !children.is_empty() {
            let names = Vec::from_iter(children.iter().map(Queue::name));
            set(&format!("{path}.queues"), &names.join(","));
        }
        let template = if *is_parent && children.is_empty() && random.bool() {
            set(&format!("{path}.auto-create-child-queue.enabled"), "true");
            set(&format!("{path}.leaf-queue-template.capacity"), "10");
            "leaf-queue-template"
        } else if *is_parent && (children.is_empty() || random.bool()) {
            set(&format!("{path}.auto-queue-creation-v2.enabled"), "true");
            pick(
                random,
                &[
                    "auto-queue-creation-v2.template",
                    "auto-queue-creation-v2.leaf-template",
                ],
            )
        } else {
            continue;
        };
        if random.bool() {
            set(
                &format!("{path}.{template}.acl_submit_applications"),
                &hadoop_list(random),
            );
        }
    }
    set("queue-mappings-override.enable", &random.bool().to_string());

    // In full, from a short name, or by the last part alone.
    let spelled = |random: &mut Rng, is_parent| {
        let path = root.any(random, is_parent);
        let parts = Vec::from_iter(path.split('.'));
        let from = random.usize(..parts.len()) * usize::from(random.bool());
        parts[from..].join(".")
    };
    let variables = [
        "%user",
        "%primary_group",
        "%secondary_group",
        "%primary_group.%user",
        "%secondary_group.%user",
    ];
    let target = |random: &mut Rng| match random.u8(..7) {
        0 | 1 => spelled(random, false),
        2 | 3 => pick(random, &variables).into(),
        4 => pick(random, &["%specified", "%default"]).into(),
        _ => format!("{}.{}", spelled(random, true), pick(random, &variables)),
    };
    let (mut legacy, mut rules) = (Vec::new(), Vec::new());
    for _ in 0..random.usize(..5) {
        let (kind, matches) = match random.u8(..4) {
            0 => ("user", pick(random, &USERS)),
            1 => ("group", pick(random, &GROUPS)),
            _ => ("user", "*"),
        };
        legacy.push(format!(
            "{}:{}:{}",
            &kind[..1],
            matches.replace('*', "%user"),
            target(random)
        ));
        let policies = [
            "custom",
            "custom",
            "specified",
            "reject",
            "defaultQueue",
            "setDefaultQueue",
            "setDefaultQueue",
            "user",
            "primaryGroup",
            "secondaryGroup",
            "primaryGroupUser",
            "secondaryGroupUser",
            "applicationName",
        ];
        let mut rule = json!({
            "type": kind,
            "matches": matches,
            "policy": pick(random, &policies),
            "customPlacement": target(random),
            "value": spelled(random, false),
            "create": !one_in(random, 3),
            "fallbackResult": pick(random, &["skip", "skip", "skip", "placeDefault", "reject"]),
        });
        if random.bool() {
            rule["parentQueue"] = spelled(random, true).into();
        }
        rules.push(rule);
    }
    set(
        "mapping-rule-format",
        pick(random, &["legacy", "json", "json"]),
    );
    set("queue-mappings", &legacy.join(","));
    set("mapping-rule-json", &json!({"rules": rules}).to_string());
    format!(
        "<configuration>\n{}</configuration>\n",
        xml.replace('&', "&amp;")
    )
}
