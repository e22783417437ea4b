//! Recognises the regular expressions that people write for host names, without compiling them.
//!
//! Compiling takes a hundred times as long, and most lines of a cluster's file are about other hosts.

const NAMED_CLASSES: [&str; 7] = [
    r"\d",
    r"\w",
    r"\p{Alnum}",
    r"\p{Alpha}",
    r"\p{Digit}",
    r"\p{Lower}",
    r"\p{Upper}",
];

/// What came last, as far as a quantifier cares.
#[derive(PartialEq)]
enum Last {
    Unrepeatable,
    Atom,
    /// A character of the last run.
    Required,
}

/// Runs of text that every match holds. `None` unless `source` is certainly valid, and means the same in every
/// dialect that accepts it.
pub fn required_text(source: &str) -> Option<Vec<String>> {
    let (mut runs, mut run) = (Vec::new(), String::new());
    // For each open group, whether it is a look-ahead.
    let mut groups = Vec::new();
    let (mut rest, mut last, mut has_alternatives) = (source, Last::Unrepeatable, false);
    while !rest.is_empty() {
        last = if let Some(c) = literal(&mut rest) {
            if groups.is_empty() {
                run.push(c);
                last = Last::Required;
                continue;
            }
            Last::Atom
        } else if eat(&mut rest, &["*", "+", "?"]) || count(&mut rest).is_some() {
            match last {
                Last::Unrepeatable => return None,
                Last::Required => drop(run.pop()),
                Last::Atom => {}
            }
            eat(&mut rest, &["?"]);
            Last::Unrepeatable
        } else if eat(&mut rest, &["."])
            || eat(&mut rest, &NAMED_CLASSES)
            || class(&mut rest).is_some()
        {
            Last::Atom
        } else if eat(&mut rest, &["(?=", "(?!"]) {
            groups.push(true);
            Last::Unrepeatable
        } else if eat(&mut rest, &["(?:", "("]) {
            groups.push(false);
            Last::Unrepeatable
        } else if eat(&mut rest, &[")"]) {
            if groups.pop()? {
                Last::Unrepeatable
            } else {
                Last::Atom
            }
        } else if eat(&mut rest, &["|"]) {
            has_alternatives |= groups.is_empty();
            Last::Unrepeatable
        } else {
            eat(&mut rest, &["^", "$"]).then_some(Last::Unrepeatable)?
        };
        runs.extend((!run.is_empty()).then(|| std::mem::take(&mut run)));
    }
    runs.push(run);
    runs.retain(|run| !run.is_empty() && !has_alternatives);
    groups.is_empty().then_some(runs)
}

fn eat(rest: &mut &str, tokens: &[&str]) -> bool {
    let after = tokens.iter().find_map(|token| rest.strip_prefix(token));
    after.inspect(|after| *rest = after).is_some()
}

fn literal(rest: &mut &str) -> Option<char> {
    let (c, length) = match rest.as_bytes() {
        [b'\\', c @ (b'.' | b'-'), ..] => (c, 2),
        [c, ..] if c.is_ascii_alphanumeric() || b"-_:".contains(c) => (c, 1),
        _ => return None,
    };
    let c = char::from(*c);
    *rest = &rest[length..];
    Some(c)
}

/// Takes `{2}`, `{2,}` or `{2,3}`.
fn count(rest: &mut &str) -> Option<()> {
    let (inside, after) = rest
        .strip_prefix('{')?
        .split_once('}')
        .filter(|(inside, _)| !inside.contains('+'))?;
    let (least, most) = match inside.split_once(',') {
        None => (inside, inside),
        Some((least, "")) => (least, least),
        Some(both) => both,
    };
    (least.parse::<u8>().ok()? <= most.parse().ok()?).then(|| *rest = after)
}

/// Takes a class such as `[^a-f0-]`.
fn class(rest: &mut &str) -> Option<()> {
    let (inside, after) = rest.strip_prefix('[')?.split_once(']')?;
    let inside = inside.trim_prefix('^');
    let mut items = Some(inside.trim_suffix('-').as_bytes()).filter(|items| !items.is_empty())?;
    while !items.is_empty() {
        items = match items {
            [low, b'-', high, more @ ..]
                if low.is_ascii_alphanumeric() && high.is_ascii_alphanumeric() && low <= high =>
            {
                more
            }
            [b'\\', b'd' | b'w' | b'.', more @ ..] => more,
            [c, more @ ..] if c.is_ascii_alphanumeric() || b"._".contains(c) => more,
            _ => return None,
        };
    }
    *rest = after;
    Some(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_text_that_no_match_can_lack_is_required() {
        let required = |source| required_text(source).map(|runs| runs.join(" "));
        assert_eq!(
            required(r"^nodes?1-[a-f]\d{1,2}\.(com|net)x+$").unwrap(),
            "node 1- ."
        );
        assert_eq!(required("a1|b1").unwrap(), "");
        for source in ["a{2,1}", "[b-a]", "a)|(b", "(?i)a", "a*+", r"\Qa\E"] {
            assert_eq!(required(source), None, "{source}");
        }
    }
}
