//! The cluster's labels file, in MapR's format: on each line an identifier, then labels.

use std::collections::BTreeSet;

use anyhow::{Context, Result, anyhow, ensure};
use serde::{Deserialize, Serialize};

use super::MAX_LABELS;
use super::pattern::{Pattern, Reading};
use crate::units::Size;

pub const LARGEST_FILE: Size = Size::mib(16);

/// A line that matches a host.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Line {
    pub number: usize,
    pub identifier: String,
    pub reading: Reading,
    pub labels: Vec<String>,
}

/// What the file says of one host. `Eq` lets two `Arc`s of it be compared by address.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Findings {
    pub location: String,
    pub lines: Vec<Line>,
    /// The labels of every line, whomever it matches.
    pub vocabulary: BTreeSet<String>,
}

pub struct LabelsFile<'a> {
    location: &'a str,
    lines: Vec<(Pattern<'a>, Line)>,
}

impl<'a> LabelsFile<'a> {
    pub fn parse(text: &'a str, location: &'a str) -> Result<Self> {
        crate::input::require_content(text).map_err(|error| anyhow!("{location}: {error}"))?;
        let mut lines = Vec::new();
        for (line, number) in text.lines().flat_map(|line| line.split('\r')).zip(1..) {
            // Files that were joined keep their byte-order marks.
            let line = line.trim_start_matches('\u{feff}').trim();
            if !line.is_empty() && !line.starts_with('#') {
                lines.push(
                    parse_line(line, number).with_context(|| format!("{location}:{number}"))?,
                );
            }
        }
        Ok(Self { location, lines })
    }

    pub fn vocabulary(&self) -> BTreeSet<&str> {
        let labels = self.lines.iter().flat_map(|(_, line)| &line.labels);
        labels.map(String::as_str).collect()
    }

    /// The lines that match any of a host's `names`.
    pub fn lines_for(&self, names: &[String]) -> Result<Vec<&Line>> {
        let mut found = Vec::new();
        for (pattern, line) in &self.lines {
            for name in names {
                if pattern
                    .matches(name)
                    .with_context(|| format!("{}:{}", self.location, line.number))?
                {
                    found.push(line);
                    break;
                }
            }
        }
        Ok(found)
    }

    pub fn findings(&self, names: &[String]) -> Result<Findings> {
        let lines: Vec<Line> = self.lines_for(names)?.into_iter().cloned().collect();
        let count: usize = lines.iter().map(|line| line.labels.len()).sum();
        ensure!(
            count <= MAX_LABELS,
            "{} gives this host {count} labels, and the limit is {MAX_LABELS}",
            self.location
        );
        Ok(Findings {
            location: self.location.into(),
            lines,
            vocabulary: self.vocabulary().into_iter().map(String::from).collect(),
        })
    }
}

fn is_separator(c: char) -> bool {
    c == ',' || c.is_whitespace()
}

fn first_word(text: &str, ends: fn(char) -> bool) -> (&str, &str) {
    text.split_at(text.find(ends).unwrap_or(text.len()))
}

fn parse_line(text: &str, number: usize) -> Result<(Pattern<'_>, Line)> {
    // A comma ends the identifier too, except in a regular expression's `{1,3}` or `[,]`.
    let mut depth = 0;
    let end = text.find(|c: char| {
        depth += i32::from("{[".contains(c)) - i32::from("}]".contains(c));
        c.is_whitespace() || (c == ',' && depth == 0)
    });
    let (identifier, mut rest) = text.split_at(end.unwrap_or(text.len()));
    let pattern = Pattern::new(identifier)?;
    let mut labels = Vec::new();
    loop {
        rest = rest.trim_start_matches(is_separator);
        if rest.is_empty() || rest.starts_with('#') {
            break;
        }
        let quoted = super::quoted(rest)?;
        let (label, after) = quoted.unwrap_or_else(|| first_word(rest, is_separator));
        let label = super::tidy(label)?;
        ensure!(
            quoted.is_some()
                || label
                    .chars()
                    .all(|c| c.is_alphanumeric() || "-_.=/:+@".contains(c)),
            "{label:?} is not one label: put commas or spaces between labels, and quotes around one with other signs"
        );
        ensure!(
            after.is_empty() || after.starts_with(is_separator),
            "put a comma or a space after {label:?}"
        );
        ensure!(
            !label.starts_with(|c: char| c.is_ascii_digit()),
            "the label {label:?} starts with a digit: begin it with a letter"
        );
        labels.push(label);
        rest = after;
    }
    let line = Line {
        number,
        identifier: identifier.into(),
        reading: Reading::of(identifier),
        labels,
    };
    Ok((pattern, line))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn labels(text: &str, host: &str) -> Result<Vec<String>> {
        let findings = LabelsFile::parse(text, "f")?.findings(&[host.into(), "10.1.2.3".into()])?;
        Ok(findings
            .lines
            .into_iter()
            .flat_map(|line| line.labels)
            .collect())
    }

    #[test]
    fn matching_lines_add_up() {
        let text = "n?.a A,B # old\r\rn2.a C\n/n\\d{1,2}\\.a/,'D #1' \"it's\"\n10.1.2.? rack=a1\nn1.a\nn1 E";
        assert_eq!(
            labels(text, "n1.a").unwrap(),
            ["A", "B", "D #1", "it's", "rack=a1"]
        );
    }

    #[test]
    fn a_bad_line_gets_its_number_and_the_fix() {
        for (line, words) in [
            ("n1 4GB", "starts with a digit"),
            ("n1 'High Memory", "never closed"),
            ("n1 “High Memory”", "typographic"),
            ("n1 A;B", "not one label"),
            ("n1 'A'B", "a comma or a space"),
            ("n1 rack = a1", "no name"),
            ("n[1 A", "Java regular expression"),
            ("*.*.com A", "Java regular expression"),
            ("^n1$ A", "/.../"),
            ("10.0.0.0/8 A", "not a host name"),
        ] {
            let error = format!(
                "{:#}",
                labels(&format!("# hosts\r\n\r\n{line}"), "other").unwrap_err()
            );
            assert!(
                error.starts_with("f:3: ") && error.contains(words),
                "{error}"
            );
        }
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn labels_read_back_however_they_are_set_apart(
            pieces in proptest::collection::vec(("[ ,\t]{1,3}", "[a-zé][a-z0-9_-]{0,4}( [a-z,#]{1,3})?", "['\"]"), 0..6),
            end in "( +#[ -~]*)?\r?\n?",
        ) {
            let written = pieces.iter().map(|(gap, label, quote)| match label.contains(' ') {
                true => format!("{gap}{quote}{label}{quote}"),
                false => format!("{gap}{label}"),
            });
            let text = format!("H{}{end}", written.collect::<String>());
            prop_assert_eq!(labels(&text, "h").unwrap(), pieces.into_iter().map(|piece| piece.1).collect::<Vec<_>>());
        }

        #[test]
        fn every_refusal_names_a_line(text in r#"[ah1é.*/\[\]({ ,'"\\#\r\n]{0,20}"#) {
            if let Err(error) = labels(&text, "h") {
                prop_assert!(error.to_string().starts_with("f:"));
            }
        }
    }
}
