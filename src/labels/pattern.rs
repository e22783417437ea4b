//! The identifier that begins a line of the labels file.

use std::cell::OnceCell;

use anyhow::{Context, Result, ensure};
use krabka_java_regex::JavaPattern;
use serde::{Deserialize, Serialize};

use super::everyday::required_text;

const MAX_BYTES: usize = 4096;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Reading {
    Glob,
    Regex,
}

impl Reading {
    pub fn of(identifier: &str) -> Self {
        // As a regular expression, `10.1.*` would match 10.100.0.1.
        let is_address = identifier.starts_with(|c: char| c.is_ascii_digit())
            && (identifier.chars()).all(|c| c.is_ascii_digit() || ".*?".contains(c));
        let only_regex = (identifier.contains(".*") && !is_address)
            || identifier.contains(['[', '(', '\\', '+', '|']);
        match only_regex || between_slashes(identifier).is_some() {
            true => Self::Regex,
            false => Self::Glob,
        }
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Glob => "glob",
            Self::Regex => "regular expression",
        }
    }
}

fn between_slashes(identifier: &str) -> Option<&str> {
    identifier.strip_circumfix('/', '/')
}

/// Matches a whole name, in either case, as DNS does.
pub enum Pattern<'a> {
    Glob(&'a str),
    /// Compiled only for a name that holds all of the `required` text.
    Everyday {
        source: &'a str,
        required: Vec<String>,
        engine: OnceCell<Engine>,
    },
    Compiled(Engine),
}

pub enum Engine {
    /// Compiles far faster, and lacks look-ahead and `\p`.
    Lite(regex_lite::Regex),
    Java(JavaPattern),
}

impl Engine {
    fn java(source: &str) -> Result<Self> {
        let compiled = JavaPattern::compile(&format!("(?i){source}"));
        Ok(Self::Java(compiled.with_context(|| {
            format!("{source:?} is taken for a Java regular expression, and is not a valid one")
        })?))
    }

    fn everyday(source: &str) -> Result<Self> {
        let lite = regex_lite::Regex::new(&format!("^(?i:{source})$"));
        lite.map(Self::Lite).or_else(|_| Self::java(source))
    }

    fn matches(&self, name: &str) -> Result<bool> {
        match self {
            Self::Lite(regex) => Ok(regex.is_match(name)),
            Self::Java(regex) => regex
                .matches(name)
                .context("the regular expression takes too long: simplify it"),
        }
    }
}

impl<'a> Pattern<'a> {
    pub fn new(identifier: &'a str) -> Result<Self> {
        ensure!(
            identifier.len() <= MAX_BYTES,
            "the identifier is over the limit of {MAX_BYTES} bytes: use several lines"
        );
        if Reading::of(identifier) == Reading::Glob {
            ensure!(
                identifier
                    .chars()
                    .all(|c| c.is_ascii_alphanumeric() || ".-_:*?".contains(c))
                    && !identifier.is_empty(),
                "{identifier:?} is not a host name, an address or a glob; write a regular expression as /.../"
            );
            return Ok(Self::Glob(identifier.trim_end_matches('.')));
        }
        let source = between_slashes(identifier).unwrap_or(identifier);
        Ok(match required_text(source) {
            Some(required) => Self::Everyday {
                source,
                required,
                engine: OnceCell::new(),
            },
            None => Self::Compiled(Engine::java(source)?),
        })
    }

    pub fn matches(&self, name: &str) -> Result<bool> {
        let name = name.trim_end_matches('.');
        let holds = |text: &String| {
            let mut windows = name.as_bytes().windows(text.len());
            windows.any(|window| window.eq_ignore_ascii_case(text.as_bytes()))
        };
        match self {
            Self::Glob(glob) => Ok(glob_matches(glob.as_bytes(), name.as_bytes())),
            Self::Everyday { required, .. } if !required.iter().all(holds) => Ok(false),
            Self::Everyday { source, engine, .. } => match engine.get() {
                Some(engine) => engine.matches(name),
                None => {
                    let compiled = Engine::everyday(source)?;
                    engine.get_or_init(|| compiled).matches(name)
                }
            },
            Self::Compiled(engine) => engine.matches(name),
        }
    }
}

fn glob_matches(glob: &[u8], name: &[u8]) -> bool {
    let (mut at, mut done, mut last_star) = (0, 0, None);
    while done < name.len() {
        match (glob.get(at), last_star) {
            (Some(b'*'), _) => (at, last_star) = (at + 1, Some((at + 1, done))),
            (Some(c), _) if *c == b'?' || c.eq_ignore_ascii_case(&name[done]) => {
                (at, done) = (at + 1, done + 1)
            }
            // The last star takes one more character.
            (_, Some((after, taken))) => {
                (at, done, last_star) = (after, taken + 1, Some((after, taken + 1)))
            }
            (_, None) => return false,
        }
    }
    glob[at..].iter().all(|&c| c == b'*')
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn java(source: &str, name: &str) -> Option<bool> {
        JavaPattern::compile(&format!("(?i){source}"))
            .ok()?
            .matches(name)
            .ok()
    }

    #[test]
    fn each_reading_matches_whole_names() {
        for (identifier, reading, yes, no) in [
            (
                "N1*.Example.com",
                Reading::Glob,
                "n12.example.COM.",
                "n12xexample.com",
            ),
            ("10.0.0.?", Reading::Glob, "10.0.0.7", "10.0.0.77"),
            ("n1.*", Reading::Regex, "N12.example.com", "an1"),
            ("10.1.*", Reading::Glob, "10.1.0.1", "10.100.0.1"),
            ("a|b", Reading::Regex, "b", "ab"),
            ("/n1?/", Reading::Regex, "n", "n12"),
            (r"(?!gpu)\p{Alpha}+\Q.a\E", Reading::Regex, "cpu.a", "gpu.a"),
            ("n[0-9&&[^3]]", Reading::Regex, "n2", "n3"),
        ] {
            let pattern = Pattern::new(identifier).unwrap();
            assert_eq!(Reading::of(identifier), reading, "{identifier}");
            assert!(
                pattern.matches(yes).unwrap() && !pattern.matches(no).unwrap(),
                "{identifier}"
            );
        }
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn a_glob_agrees_with_its_regular_expression(glob in "[aB*?]{0,7}", name in "[Ab]{0,6}") {
            let source = glob.replace('?', ".").replace('*', ".*");
            prop_assert_eq!(Some(glob_matches(glob.as_bytes(), name.as_bytes())), java(&source, &name));
        }

        #[test]
        fn the_short_cuts_agree_with_the_java_engine(source in r"([aB1.*+?|()^$-]|[aB]|\((\?[:!=])?[aB](\|a)?\)|\[\^?[ab-]{1,3}\]|\\[d.-]|\\p\{Upper\}|\{[012],?[12]?\}){1,5}", name in "[Ab1-]{0,3}") {
            // Java can repeat an empty group, and that engine cannot.
            prop_assume!(!["()", "|)"].iter().any(|empty| source.contains(empty)));
            let identifier = format!("/{source}/");
            let found = Pattern::new(&identifier).ok().map(|pattern| pattern.matches(&name).unwrap());
            prop_assert_eq!(found, java(&source, &name));
        }
    }
}
