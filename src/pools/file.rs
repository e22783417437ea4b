//! Reads a pools file: our own TOML, or either of Hadoop's.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, Result, anyhow, bail, ensure};
use jiff::civil::{DateTime, Time};
use serde::de::DeserializeOwned;
use toml::Spanned;
use toml::de::{DeTable, DeValue, ValueDeserializer};

use super::calendar::{DEFAULT_SET, Days, Window};
use super::placement::{Kind, Rule};
use super::plan::UserLimits;
use super::{Plan, Pool, PoolName, Services, hadoop};
use crate::input::{Source, read_rules};
use crate::units::Size;

pub(super) const LARGEST: Size = Size::mib(4);
const MOST_WINDOWS: usize = 1000;
/// In place of a pool's or a user's name: all that are not named.
const OTHERS: &str = "*";
/// What a configuration set cannot change.
const NOT_NUMBERS: [&str; 5] = ["submit", "administer", "label", "label-policy", "parent"];

type Value<'a> = Spanned<DeValue<'a>>;

fn text_of(path: &Path) -> Result<String> {
    read_rules(path, LARGEST)
        .with_context(|| format!("cannot read the pools file {}", path.display()))
}

fn is_xml(text: &str) -> bool {
    text.trim_start().starts_with('<')
}

/// An empty file is valid TOML, and never valid XML.
fn require_content(text: &str, path: &Path) -> Result<()> {
    let is_named_xml = path
        .extension()
        .is_some_and(|it| it.eq_ignore_ascii_case("xml"));
    ensure!(
        !(is_named_xml && text.trim().is_empty()),
        "{}:1: the file is empty, as after a copy that failed: put its rules back",
        path.display()
    );
    Ok(())
}

pub fn load(path: &Path) -> Result<Plan> {
    parse(&text_of(path)?, path)
}

/// `[services]` alone, which is all that an `exec` needs.
pub fn load_services(path: &Path) -> Result<Services> {
    let text = text_of(path)?;
    if is_xml(&text) || !text.contains("services") {
        return Ok(Services::default());
    }
    let reader = Reader(Source::new(path, &text));
    reader.services(&reader.document(&text)?)
}

pub fn parse(text: &str, path: &Path) -> Result<Plan> {
    require_content(text, path)?;
    let mut plan = match is_xml(text) {
        true => hadoop::import(text, path)?,
        false => Reader(Source::new(path, text)).plan(text)?,
    };
    plan.note_idle_lists();
    Ok(plan)
}

struct Reader<'a>(Source<'a>);

fn get<'a, 'i>(table: &'a Value<'i>, key: &str) -> Option<&'a Value<'i>> {
    table.get_ref().get(key)
}

impl Reader<'_> {
    /// Puts the line of `place` before an error.
    fn at<P, T>(&self, place: &Spanned<P>, outcome: Result<T>) -> Result<T> {
        outcome.map_err(|error| anyhow!("{}: {error:#}", self.0.at(place.span().start)))
    }

    fn document<'i>(&self, text: &'i str) -> Result<Value<'i>> {
        let table = DeTable::parse(text).map_err(|error| self.explain(&error, 0))?;
        Ok(Spanned::new(0..0, DeValue::Table(table.into_inner())))
    }

    fn explain(&self, error: &toml::de::Error, near: usize) -> anyhow::Error {
        let offset = error.span().map_or(near, |span| span.start);
        anyhow!("{}: {}", self.0.at(offset), error.message())
    }

    fn value<T: DeserializeOwned>(&self, value: &Value) -> Result<T> {
        T::deserialize(ValueDeserializer::from(value.clone()))
            .map_err(|error| self.explain(&error, value.span().start))
    }

    fn optional<T: DeserializeOwned>(&self, table: &Value, key: &str) -> Result<Option<T>> {
        get(table, key).map(|value| self.value(value)).transpose()
    }

    fn table<'v, 'i>(&self, value: &'v Value<'i>) -> Result<&'v DeTable<'i>> {
        let table = value.get_ref().as_table();
        self.at(value, table.context("this must be a table of settings"))
    }

    fn list<'v, 'i>(&self, value: Option<&'v Value<'i>>) -> Result<&'v [Value<'i>]> {
        let Some(value) = value else { return Ok(&[]) };
        let list = value.get_ref().as_array().map(|list| &list[..]);
        self.at(
            value,
            list.context("this must be a list: give each entry's heading [[two brackets]]"),
        )
    }

    fn require_known(&self, table: &Value, known: &[impl AsRef<str>]) -> Result<()> {
        let known = || known.iter().map(AsRef::as_ref);
        for key in self.table(table)?.keys() {
            if !known().any(|known| known == key.get_ref()) {
                let name = format!("{:.80}", key.get_ref());
                if ["time-zone", "reserve-after"].contains(&&*name) {
                    return self.at(
                        key,
                        Err(anyhow!("move `{name}` above the file's first heading")),
                    );
                }
                let nearest = known().min_by_key(|it| strsim::damerau_levenshtein(&name, it));
                let nearest = nearest.unwrap_or("");
                let unknown = anyhow!("unknown key `{name}`; the nearest known key is `{nearest}`");
                return self.at(key, Err(unknown));
            }
        }
        Ok(())
    }

    fn plan(&self, text: &str) -> Result<Plan> {
        let top = &self.document(text)?;
        let sections = [
            "services",
            "pools",
            "defaults",
            "users",
            "placement",
            "reserve-after",
            "time-zone",
            "sets",
            "schedule",
        ];
        self.require_known(top, &sections)?;
        let mut plan = Plan {
            services: self.services(top)?,
            reserve_after: self.optional(top, "reserve-after")?,
            ..Plan::default()
        };
        if let Some(defaults) = get(top, "defaults") {
            plan.defaults = self.settings(defaults)?;
            self.at(defaults, plan.defaults.validate())?;
        }
        if let Some(pools) = get(top, "pools") {
            self.pools(pools, &mut plan)?;
        }
        if let Some(users) = get(top, "users") {
            for (name, limits) in self.table(users)? {
                self.require_known(limits, &UserLimits::keys())?;
                match name.get_ref().as_ref() {
                    OTHERS => plan.any_user = self.value(limits)?,
                    name => drop(plan.users.insert(name.into(), self.value(limits)?)),
                }
            }
        }
        if let Some(placement) = get(top, "placement") {
            self.placement(placement, &mut plan)?;
        }
        if let Some(sets) = get(top, "sets") {
            for (name, set) in self.table(sets)? {
                let set = self.set(set, &plan)?;
                plan.sets.insert(name.get_ref().to_string(), set);
            }
        }
        self.calendar(top, &mut plan)?;
        Ok(plan)
    }

    fn services(&self, top: &Value) -> Result<Services> {
        let mut services = Services::default();
        if let Some(table) = get(top, "services") {
            for (name, share) in self.table(table)? {
                self.at(name, services.add(name.get_ref(), self.value(share)?))?;
            }
        }
        Ok(services)
    }

    fn settings(&self, table: &Value) -> Result<Pool> {
        self.require_known(table, &Pool::keys())?;
        self.value(table)
    }

    /// Finds the pools in a tree of tables, in which what is not a table is a setting. Each comes
    /// with its settings, and with whether they are the template for those made in it.
    fn walk<'i>(
        &self,
        name: PoolName,
        table: &Value<'i>,
        found: &mut Vec<(PoolName, bool, Value<'i>)>,
    ) -> Result<()> {
        let mut own = DeTable::new();
        for (key, value) in self.table(table)? {
            match (key.get_ref().as_ref(), value.get_ref()) {
                (OTHERS, _) => found.push((name.clone(), true, value.clone())),
                (path, DeValue::Table(_)) => {
                    let child = match name.is_root() {
                        true => path.parse(),
                        false => name.join(path),
                    };
                    self.walk(self.at(key, child)?, value, found)?;
                }
                _ => drop(own.insert(key.clone(), value.clone())),
            }
        }
        found.push((name, false, Spanned::new(table.span(), DeValue::Table(own))));
        Ok(())
    }

    fn pools(&self, tree: &Value, plan: &mut Plan) -> Result<()> {
        let mut found = Vec::new();
        self.walk(PoolName::root(), tree, &mut found)?;
        for (name, is_template, table) in &found {
            let settings = self.settings(table)?;
            self.at(table, settings.validate())?;
            let pool = self.at(table, plan.declare(name))?;
            if *is_template || name.is_root() {
                pool.parent = Some(true);
            }
            let kept = match is_template {
                true => plan.templates.entry(name.clone()).or_default(),
                false => pool,
            };
            if kept.or(&settings) != settings.or(kept) {
                let clash = anyhow!("this contradicts what the file says of {name} elsewhere");
                return self.at(table, Err(clash));
            }
            *kept = kept.or(&settings);
        }
        for (name, _, table) in &found {
            self.at(table, plan.pools[name].validate())?;
        }
        Ok(())
    }

    fn set(&self, tree: &Value, plan: &Plan) -> Result<BTreeMap<PoolName, Pool>> {
        let (mut found, mut set) = (Vec::new(), BTreeMap::<_, Pool>::new());
        self.walk(PoolName::root(), tree, &mut found)?;
        for (name, is_template, table) in found {
            let changes = self.settings(&table)?;
            let check = || {
                ensure!(
                    !is_template && (name.is_root() || plan.pools.contains_key(&name)),
                    "a set changes only declared pools: add this one under [pools]"
                );
                if let Some(key) = NOT_NUMBERS.iter().find(|key| get(&table, key).is_some()) {
                    bail!("a set changes only numbers and the policy: move `{key}` under [pools]");
                }
                let own = plan.pools.get(&name).unwrap_or(&changes);
                changes.or(own).validate()
            };
            self.at(&table, check())?;
            let kept = set.entry(name).or_default();
            *kept = kept.or(&changes);
        }
        Ok(set)
    }

    fn placement(&self, table: &Value, plan: &mut Plan) -> Result<()> {
        let keys = ["user-as-default-queue", "allow-undeclared-pools", "rules"];
        self.require_known(table, &keys)?;
        let placement = &mut plan.placement;
        placement.user_as_default_queue = self.optional(table, keys[0])?.unwrap_or(true);
        placement.allow_undeclared_pools = self.optional(table, keys[1])?.unwrap_or(true);
        for rule in self.list(get(table, "rules"))? {
            if let Some(switch) = get(table, keys[0]).or(get(table, keys[1])) {
                let idle = anyhow!("this switch has no effect where there are rules: remove it");
                return self.at(switch, Err(idle));
            }
            self.at(rule, placement.add(self.rule(rule)?))?;
        }
        Ok(())
    }

    fn rule(&self, value: &Value) -> Result<Rule> {
        if let Some(name) = value.get_ref().as_str() {
            return Ok(Rule::new(self.at(value, Kind::named(name))?, true));
        }
        self.require_known(value, &["rule", "create", "pool", "parent", "for"])?;
        let name = self.optional::<String>(value, "rule")?;
        let parent = get(value, "parent").map(|parent| self.rule(parent));
        Ok(Rule {
            kind: self.at(value, Kind::named(&name.unwrap_or_default()))?,
            create: self.optional(value, "create")?.unwrap_or(true),
            pool: self.optional(value, "pool")?,
            parent: parent.transpose()?.map(Box::new),
            only: self.optional(value, "for")?,
        })
    }

    fn calendar(&self, top: &Value, plan: &mut Plan) -> Result<()> {
        if let Some(zone) = get(top, "time-zone") {
            plan.calendar.zone = Some(self.value(zone)?);
            self.at(zone, plan.calendar.time_zone())?;
        }
        for rule in self.list(get(top, "schedule"))? {
            self.require_known(rule, &["set", "weekly", "monthly", "from", "to"])?;
            let set: String = self.optional(rule, "set")?.unwrap_or_default();
            let check = || {
                ensure!(
                    plan.calendar.zone.is_some(),
                    "a schedule needs a time zone: put such as time-zone = \"Europe/Paris\" at the top of the file"
                );
                ensure!(
                    set == DEFAULT_SET || plan.sets.contains_key(&set),
                    "there is no set {set:?}: give `set` the name of one under [sets]"
                );
                ensure!(
                    plan.calendar.rules.len() < MOST_WINDOWS,
                    "the schedule has over {MOST_WINDOWS} rules, which is the limit"
                );
                Ok(())
            };
            self.at(rule, check())?;
            plan.calendar.rules.push((set, self.window(rule)?));
        }
        Ok(())
    }

    /// Reads `key` by its text, however TOML has typed it.
    fn spelled<T>(
        &self,
        table: &Value,
        key: &str,
        parse: fn(&str) -> Result<T>,
    ) -> Result<Option<T>> {
        let parsed = |value| self.at(value, parse(&spelling(value)));
        get(table, key).map(parsed).transpose()
    }

    fn window(&self, rule: &Value) -> Result<Window> {
        let weekly = self.spelled(rule, "weekly", Days::of_week)?;
        let monthly = self.spelled(rule, "monthly", Days::of_month)?;
        let is_dated = get(rule, "from").is_some_and(|from| spelling(from).contains('-'));
        if usize::from(weekly.is_some()) + usize::from(monthly.is_some()) + usize::from(is_dated)
            > 1
        {
            let mixed = anyhow!("a rule is weekly, monthly or for one date: make this several");
            return self.at(rule, Err(mixed));
        }
        if is_dated && let Some(from) = self.spelled(rule, "from", date_and_time)? {
            let to = self.spelled(rule, "to", date_and_time)?;
            let window = to
                .is_none_or(|to| to > from)
                .then_some(Window::Once { from, to });
            return self.at(rule, window.context("`to` must be later than `from`"));
        }
        let from = self.spelled(rule, "from", time_of_day)?;
        let to = self.spelled(rule, "to", time_of_day)?;
        Ok(Window::Repeating {
            days: weekly.or(monthly).unwrap_or(Days::Daily),
            from: from.unwrap_or(Time::MIN),
            // With neither time, it is the whole day.
            to: to.or(from.is_none().then_some(Time::MIN)),
        })
    }
}

fn spelling(value: &Value) -> String {
    match value.get_ref() {
        DeValue::String(text) => text.trim().into(),
        DeValue::Integer(number) => number.to_string(),
        DeValue::Datetime(time) => time.to_string(),
        DeValue::Array(items) => Vec::from_iter(items.iter().map(spelling)).join(","),
        other => other.type_str().into(),
    }
}

fn time_of_day(text: &str) -> Result<Time> {
    let parsed = ["%H:%M:%S", "%H:%M"]
        .iter()
        .find_map(|format| Time::strptime(format, text).ok());
    parsed
        .or(["24:00", "24:00:00"].contains(&text).then_some(Time::MIN))
        .with_context(|| format!("{text:?} is not a time of day: write one such as \"18:30\""))
}

fn date_and_time(text: &str) -> Result<DateTime> {
    let has_offset = text.parse::<jiff::Timestamp>().is_ok();
    text.parse().ok().filter(|_| !has_offset).with_context(|| {
        format!("{text:?} is not a date and time: write one such as \"2027-03-01 09:00\", with no offset")
    })
}

#[cfg(test)]
pub(super) mod tests {
    use proptest::prelude::*;

    use super::*;

    const EXAMPLE: &str = include_str!("../../config/pools.toml");

    #[track_caller]
    pub fn plan(text: &str) -> Plan {
        parse(text, Path::new("p")).unwrap()
    }

    #[track_caller]
    pub fn assert_refused(text: &str, line: usize, cause: &str) {
        let refusal = format!("{:#}", parse(text, Path::new("p")).unwrap_err());
        assert!(
            refusal.starts_with(&format!("p:{line}: ")) && refusal.contains(cause),
            "{text}: {refusal}"
        );
    }

    #[test]
    fn the_example_has_its_three_ratios() {
        let plan = plan(EXAMPLE);
        let ratio = |time| {
            let (set, _) = plan
                .calendar
                .at(plan.calendar.moment(time).unwrap())
                .unwrap();
            let pools = plan.with_set(set).unwrap().pools;
            pools["root.production"].weight() / pools["root.development"].weight()
        };
        let times = ["2027-01-08 23:59:59", "2027-01-09", "2027-01-11"];
        assert_eq!(times.map(ratio), [4.0, 1.0, 4.0]);
        assert_eq!(plan.pools["root.production"].weight(), 2.0);
        assert_eq!(plan.notes, [""; 0]);
    }

    #[test]
    fn what_the_example_has_commented_out_is_valid_and_survives_json() {
        let whole = plan(&EXAMPLE.replace("\n#: ", "\n"));
        assert!(whole.services.has("impala") && !whole.placement.rules.is_empty());
        let json = serde_json::to_string(&whole).unwrap();
        assert_eq!(serde_json::from_str::<Plan>(&json).unwrap(), whole);
    }

    #[test]
    fn a_pool_may_be_written_in_several_ways() {
        let nested = plan("[pools.a.'b c']\nweight = 2");
        for text in [
            "[pools.root.a.'b c']\r\nweight = 2.0\r\n",
            "[pools.'root.a.b c']\nweight = 2",
            "pools.a.'b c'.weight = 2",
        ] {
            assert_eq!(plan(text), nested, "{text}");
        }
    }

    #[test]
    fn a_bad_file_gives_its_line_and_cause() {
        for (text, line, cause) in [
            (
                "[pools.a]\n\nwieght = 2",
                3,
                "nearest known key is `weight`",
            ),
            ("\n[pool.a]", 2, "`pools`"),
            (
                "[pools.a]\ntime-zone = 'UTC'",
                2,
                "above the file's first heading",
            ),
            ("[pools.a]\nweight = ", 2, ""),
            ("\n[pools.a]\nweight = -1", 2, "weight is -1"),
            ("\n[pools.a]\nweight = nan", 2, "weight is NaN"),
            ("[pools.a]\nmax-memory = 4096", 2, "has no unit"),
            ("[pools.a]\nmax-vcores = '120%'", 2, "0% to 100%"),
            (
                "\n[pools.a]\nmin-gpus = 2\nmax-gpus = 1",
                2,
                "min-gpus is above",
            ),
            (
                "\n[pools.a]\npolicy = 'FIFO'\n[pools.a.b]",
                2,
                "holds pools",
            ),
            ("[pools.a]\nlabel = 'a &&'", 2, "label expression"),
            ("\n[pools.'a/b']", 2, "cannot name a pool"),
            (
                "[pools.a]\nweight = 1\n[pools.root.a]\nweight = 2",
                3,
                "contradicts",
            ),
            ("[services]\nlocal = 60\nyarn = 50", 3, "110%"),
            ("[services]\n'../x' = 5", 2, "cannot name a service"),
            (
                "[placement]\nrules = [\n'user',\n'reject']",
                4,
                "no job reaches",
            ),
            ("[placement]\nrules = ['nested-user']", 2, "parent rule"),
            (
                "[placement]\nallow-undeclared-pools = false\nrules = ['user']",
                2,
                "no effect",
            ),
            ("\n[sets.s.a]\nweight = 1", 2, "only declared pools"),
            (
                "[pools.a]\nmin-vcores = 4\n[sets.s.a]\nmax-vcores = 2",
                3,
                "above",
            ),
            ("\ntime-zone = 'Mars/Olympus'", 2, "no time zone"),
            ("\n[[schedule]]\nset = 'default'", 2, "needs a time zone"),
            (
                "time-zone = 'UTC'\n[[schedule]]\nset = 'x'",
                2,
                "no set \"x\"",
            ),
            (
                "time-zone = 'UTC'\n[[schedule]]\nset = 'default'\nto = '6pm'",
                4,
                "time of day",
            ),
        ] {
            assert_refused(text, line, cause);
        }
    }

    #[test]
    fn an_empty_file_and_a_list_that_keeps_nobody_out_are_noted() {
        let notes = plan("[pools.a]\nsubmit = ['u']").notes;
        assert!(notes[0].contains("root is open to all"));
    }

    #[test]
    fn there_is_a_limit_to_the_pools_and_to_their_depth() {
        let many = String::from_iter((0..10_001).map(|n| format!("[pools.p{n}]\n")));
        let refusal = parse(&many, Path::new("p")).unwrap_err().to_string();
        assert!(refusal.contains("over 10000 pools"), "{refusal}");
        assert_refused(&format!("[pools{}]", ".a".repeat(20)), 1, "8 levels");
        assert_refused(&format!("[pools{}]", ".root".repeat(50_000)), 1, "");
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn a_damaged_file_is_read_or_refused_with_a_line(at in any::<prop::sample::Index>(), cut in 0..12usize, put in "[ -~\n]{0,4}") {
            let mut text = EXAMPLE.replace("\n#: ", "\n");
            let at = at.index(text.len() - cut);
            text.replace_range(at..at + cut, &put);
            if let Err(error) = parse(&text, Path::new("p")) {
                prop_assert!(error.to_string().starts_with("p:"), "{error}");
            }
        }
    }
}
