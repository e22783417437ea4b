use proptest::prelude::*;

use super::super::file::tests::{assert_refused, plan};
use super::super::{Amount, Person, parse};
use super::*;

const FAIR: &str = include_str!("../../../tests/samples/fair-scheduler.xml");
const CAPACITY: &str = include_str!("../../../tests/samples/capacity-scheduler.xml");
const TOTAL: Amount = Amount([100_000, 100 << 30, 8000]);

fn settings(plan: &Plan, name: &str) -> String {
    let json = serde_json::to_string(&plan.pool(&name.parse().unwrap())).unwrap();
    json.replace('"', "")
}

fn lands(plan: &Plan, name: &str, groups: &str) -> Option<String> {
    let groups = &Vec::from_iter(groups.split(' ').map(String::from));
    let landing = plan.place(Person { name, groups }, None);
    landing.pool.map(|pool| pool.to_string())
}

#[test]
fn a_fair_scheduler_file_reads_whole() {
    let plan = plan(FAIR);
    assert_eq!(
        settings(&plan, "production"),
        "{weight:4.0,min-memory:10 GiB,max-memory:90 GiB,max-running:50,policy:fair,submit:[etl,@ops,@domain users],label:Fast && !Old,label-policy:PREFER_QUEUE,min-share-timeout:1m,parent:true}"
    );
    assert_eq!(
        settings(&plan, "production.night batch"),
        "{max-vcores:25%,max-memory:50%,max-running:20,policy:fifo,administer:[@ops],preemptible:false}"
    );
    assert_eq!(
        settings(&plan, "lab.anybody"),
        "{max-vcores:4,max-memory:4 GiB,max-gpus:1,max-running:20}"
    );
    assert_eq!(
        settings(&plan, "root"),
        "{max-running:20,submit:[],fair-share-timeout:5m,parent:true}"
    );
    assert_eq!(
        ["etl", "u"].map(|it| plan.user(it).max_running),
        [Some(30), Some(5)]
    );
    assert_eq!(lands(&plan, "a.b", "g lab").unwrap(), "root.lab.a_dot_b");
    assert_eq!(
        lands(&plan, "etl", "g").unwrap(),
        "root.production.night batch"
    );
    assert_eq!(lands(&plan, "u", "g"), None);
    assert!(
        plan.notes[0].contains("<maxAMShare> has no meaning"),
        "{:?}",
        plan.notes
    );
}

#[test]
fn a_capacity_scheduler_file_reads_whole() {
    let plan = plan(CAPACITY);
    assert_eq!(
        settings(&plan, "etl"),
        "{weight:70.0,max-vcores:80%,max-memory:80%,max-gpus:80%,administer:[@ops],label:Fast || Big,label-policy:OR,parent:true}"
    );
    assert_eq!(
        settings(&plan, "etl.night"),
        "{weight:100.0,max-vcores:40%,max-memory:40%,max-gpus:40%,max-running:2,max-queued:8,max-time:1h,policy:fifo}"
    );
    assert_eq!(settings(&plan, "default"), "{weight:30.0,label:gpu}");
    assert_eq!(lands(&plan, "loader", "g").unwrap(), "root.etl.night");
    assert_eq!(lands(&plan, "night", "g staff").unwrap(), "root.etl.night");
    // No pool is made on the fly in that parent, so the rule falls back.
    assert_eq!(lands(&plan, "u", "g staff").unwrap(), "root.default");
    assert_eq!(lands(&plan, "u", "g").unwrap(), "root.default");
    assert!(plan.notes[0].contains("maximum-am-resource-percent"));
}

macro_rules! sample {
    ($name:literal) => {
        plan(include_str!(concat!(
            "../../../tests/samples/schedulers/",
            $name
        )))
    };
}

fn capacity_file(properties: &[(&str, &str)]) -> String {
    let property = |(key, value): &(&str, &str)| {
        format!(
            "<property><name>yarn.scheduler.capacity.{key}</name><value>{value}</value></property>\n"
        )
    };
    let body = String::from_iter(properties.iter().map(property));
    format!("<configuration>\n{body}</configuration>")
}

#[test]
fn mapping_rules_find_short_names_make_pools_and_change_the_default() {
    let nested = sample!("capacity-short-names.xml");
    assert_eq!(lands(&nested, "u", "eng").unwrap(), "root.units.eng");
    assert_eq!(lands(&nested, "u", "staff"), None);
    let named = |pool: &str| {
        let (name, groups) = ("u", &[]);
        let landing = nested.place(Person { name, groups }, pool.parse().ok().as_ref());
        landing.pool.map(|pool| pool.to_string())
    };
    assert_eq!(named("ops").unwrap(), "root.units.ops");
    assert_eq!(named("unknown"), None);

    let made = sample!("capacity-group-in-parent.xml");
    assert_eq!(lands(&made, "u", "eng").unwrap(), "root.units.eng");
    assert_eq!(
        settings(&made, "units.eng"),
        "{weight:5.0,max-vcores:50%,max-memory:50%,max-gpus:50%,max-running:7}"
    );
    let changed = sample!("capacity-set-default.xml");
    assert_eq!(lands(&changed, "ann", "g").unwrap(), "root.batch");
    assert_eq!(lands(&changed, "bo", "g").unwrap(), "root.default");
    assert!(changed.notes[0].contains("an application's name"));
    let json = serde_json::to_string(&changed).unwrap();
    assert_eq!(serde_json::from_str::<Plan>(&json).unwrap(), changed);
}

#[test]
fn mapping_rules_in_a_file_of_their_own_are_read_or_the_whole_is_refused() {
    let folder = tempfile::tempdir().unwrap();
    let text = capacity_file(&[
        ("root.queues", "default"),
        ("mapping-rule-format", "json"),
        ("mapping-rule-json-file", "rules.json"),
    ]);
    let read = || parse(&text, &folder.path().join("capacity-scheduler.xml"));
    assert!(read().unwrap_err().to_string().contains("rules.json"));
    let rules = r#"{"rules": [{"type": "user", "matches": "*", "policy": "reject"}]}"#;
    std::fs::write(folder.path().join("rules.json"), rules).unwrap();
    assert_eq!(lands(&read().unwrap(), "u", "g"), None);
}

#[test]
fn amounts_come_first_then_percentages_then_weights() {
    let shares = sample!("capacity-mixed-modes.xml").steady_shares(TOTAL, []);
    let gib = |name: &str| shares[name].memory().0 as f64 / f64::from(1 << 30);
    assert_eq!(
        ["root.fixed", "root.half", "root.default", "root.spare"].map(gib),
        [8.0, 46.0, 34.5, 11.5]
    );
    let notes = sample!("capacity-vectors.xml").notes;
    assert!(
        notes[0].ends_with("as memory is in these queues (root.units)"),
        "{notes:?}"
    );
}

#[test]
fn a_queue_may_lift_what_it_inherits() {
    let plan = plan(&capacity_file(&[
        ("root.queues", "a,b"),
        ("root.maximum-application-lifetime", "60"),
        ("root.disable_preemption", "true"),
        ("root.b.maximum-application-lifetime", "0"),
        ("root.b.disable_preemption", "false"),
    ]));
    assert_eq!(
        ["root", "a", "b"].map(|it| settings(&plan, it)),
        [
            "{parent:true}",
            "{max-time:1m,preemptible:false}",
            "{preemptible:true}"
        ]
    );
}

#[test]
fn every_key_without_effect_is_listed_and_the_limits_stand_apart() {
    let others = Vec::from_iter((0..9).map(|n| format!("other-{n}")));
    let mut properties = vec![("root.queues", "a"), ("root.a.user-limit-factor", "0.25")];
    properties.extend(others.iter().map(|key| (key.as_str(), "1")));
    let notes = plan(&capacity_file(&properties)).notes;
    assert!(
        notes[0].starts_with("these limits") && notes[0].ends_with("(root.a.user-limit-factor)")
    );
    assert!(notes[1].ends_with(&format!("({})", others.join(", "))));
}

#[test]
fn a_fair_rule_that_no_job_reaches_is_dropped_with_a_warning() {
    let plan = sample!("fair-unreachable-rule.xml");
    assert_eq!(lands(&plan, "u", "g").unwrap(), "root.users.u");
    assert!(plan.notes[0].ends_with("dropped (p:8)"), "{:?}", plan.notes);
}

#[test]
fn an_empty_xml_file_is_refused() {
    for text in ["", " \r\n\t"] {
        let refusal = parse(text, Path::new("fair-scheduler.xml")).unwrap_err();
        assert!(refusal.to_string().contains("is empty"), "{refusal}");
    }
}

#[test]
fn a_bad_file_gives_its_line_and_cause() {
    let in_queue =
        |inner: &str| format!("<allocations>\n<queue name='a'>\n{inner}</queue></allocations>");
    for (text, line, cause) in [
        (in_queue("<weight>heavy</weight>"), 3, "not a number"),
        (
            in_queue("<maxResources>10 gigs</maxResources>"),
            3,
            "1024 mb",
        ),
        (in_queue("<maxResources>-5 mb</maxResources>"), 3, "1024 mb"),
        (in_queue("<queue name='b.c'/>"), 3, "has a dot"),
        (in_queue("<weight>"), 3, "not well-formed"),
        (
            in_queue(&"<queue name='a'>".repeat(100_000)),
            3,
            "nested more than",
        ),
        ("\n<html/>".into(), 2, "<allocations>"),
        ("<configuration/>".into(), 1, "root.queues"),
        (CAPACITY.replace(">70<", ">lots<"), 5, "root.etl.capacity"),
    ] {
        assert_refused(&text, line, cause);
    }
}

#[test]
fn an_export_closes_administering_and_says_what_it_cannot_carry() {
    let plan = plan(
        "[pools.a]\nlabel = 'x && y'\nmax-queued = 3\nmin-vcores = '10%'\n[pools.g]\nlabel = 'gpu'",
    );
    let Export { xml, notes } = plan.export(Format::Fair);
    assert!(xml.contains("<aclAdministerApps> </aclAdministerApps>"));
    for part in [
        "knows no labels",
        "max-queued (root.a)",
        "percentages in a minimum",
    ] {
        assert!(notes.join("\n").contains(part), "{notes:?}");
    }
    let Export { xml, notes } = plan.export(Format::Capacity);
    assert!(xml.contains("root.acl_administer_queue</name>\n    <value> <"));
    assert!(xml.contains("root.g.default-node-label-expression</name>\n    <value>gpu<"));
    for part in [
        "one partition for a queue's default",
        "min-vcores (root.a)",
        "(root.default)",
    ] {
        assert!(notes.join("\n").contains(part), "{notes:?}");
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 64, ..crate::seeded() })]

    #[test]
    fn an_export_reads_back_with_its_names_shares_and_rights(
        pools in prop::collection::btree_map(prop::collection::vec("[ab<>&\"'é]( ?[a\\]>]){0,2}", 1..4), (1..10u32, 0..9u32, "[a-z<&]{1,3}"), 1..8),
    ) {
        let mut text = "[placement]\nrules = ['specified', 'reject']\n".to_owned();
        for (path, (weight, min, user)) in &pools {
            text += &format!("[pools.{:?}]\nweight = {weight}\nmin-gpus = {min}\nadminister = ['{user}', '@{user} g']\nlabel = 'a && !b'\n", path.join("."));
        }
        let ours = plan(&text);
        for format in [Format::Fair, Format::Capacity] {
            let back = plan(&ours.export(format).xml);
            prop_assert!(back.pools.keys().eq(ours.pools.keys()));
            let shares = [&ours, &back].map(|plan| plan.steady_shares(TOTAL, []));
            for name in ours.pools.keys().filter(|name| !name.is_root()) {
                let ([a, b], [ours, back]) = (shares.each_ref().map(|it| it[name]), [&ours, &back].map(|it| it.pool(name)));
                prop_assert!(a == b || (format == Format::Capacity && a.0[0].abs_diff(b.0[0]) <= 3));
                prop_assert_eq!((ours.administer, ours.label), (back.administer, back.label));
            }
        }
    }

    #[test]
    fn a_damaged_file_is_read_or_refused_with_a_line(sample in prop::sample::select(&[FAIR, CAPACITY][..]), at in any::<prop::sample::Index>(), put in "[ -~]{0,3}") {
        let mut text = sample.to_owned();
        let at = at.index(text.len() - 2);
        text.replace_range(at..at + 2, &put);
        if let Err(error) = parse(&text, Path::new("p")) {
            prop_assert!(error.to_string().starts_with("p:"), "{error}");
        }
    }
}
