//! Label expressions: `Fast && !("High Memory" || rack=a1)`.

use std::fmt::{self, Display};
use std::str::FromStr;

use anyhow::{Error, Result, bail, ensure};
use serde::{Deserialize, Serialize};

/// How many parentheses and `!` may enclose a label.
pub const MAX_DEPTH: usize = 32;
pub const MAX_BYTES: usize = 4096;
const SIGNS: [char; 7] = ['&', '|', '!', '(', ')', '"', '\''];

/// `!` binds tightest, then `&&`, then `||`. Labels are compared exactly, case included.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub enum Expression {
    Label(String),
    Not(Box<Self>),
    All(Vec<Self>),
    Any(Vec<Self>),
}

/// How a job's expression and its queue's are put together.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", rename_all = "SCREAMING_SNAKE_CASE")]
pub enum Policy {
    #[default]
    And,
    Or,
    PreferApp,
    PreferQueue,
}

impl Policy {
    /// Where only one of the two has an expression, that one applies.
    pub fn combine(self, job: Option<Expression>, queue: Option<Expression>) -> Option<Expression> {
        match (job, queue) {
            (Some(job), Some(queue)) => Some(match self {
                Self::And => Expression::All(vec![job, queue]),
                Self::Or => Expression::Any(vec![job, queue]),
                Self::PreferApp => job,
                Self::PreferQueue => queue,
            }),
            (job, queue) => job.or(queue),
        }
    }
}

impl Display for Policy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

impl FromStr for Policy {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        Ok(match &*text.trim().to_uppercase().replace('-', "_") {
            "AND" => Self::And,
            "OR" => Self::Or,
            "PREFER_APP" => Self::PreferApp,
            "PREFER_QUEUE" => Self::PreferQueue,
            _ => bail!("{text:?} is not a label policy: write AND, OR, PREFER_APP or PREFER_QUEUE"),
        })
    }
}

impl TryFrom<String> for Policy {
    type Error = Error;

    fn try_from(text: String) -> Result<Self> {
        text.parse()
    }
}

impl Expression {
    pub fn matches(&self, labels: &[String]) -> bool {
        match self {
            Self::Label(label) => labels.contains(label),
            Self::Not(inner) => !inner.matches(labels),
            Self::All(parts) => parts.iter().all(|part| part.matches(labels)),
            Self::Any(parts) => parts.iter().any(|part| part.matches(labels)),
        }
    }

    /// Without a `!`, one more label cannot turn a match into a mismatch.
    pub fn has_negation(&self) -> bool {
        match self {
            Self::Label(_) => false,
            Self::Not(_) => true,
            Self::All(parts) | Self::Any(parts) => parts.iter().any(Self::has_negation),
        }
    }

    /// Every label that it names, in order.
    pub fn labels(&self) -> Vec<&str> {
        match self {
            Self::Label(label) => vec![label],
            Self::Not(inner) => inner.labels(),
            Self::All(parts) | Self::Any(parts) => parts.iter().flat_map(Self::labels).collect(),
        }
    }

    /// Why a node with `labels` does not match, such as "it lacks Fast and has RackA".
    pub fn mismatch(&self, labels: &[String]) -> Option<String> {
        let mut facts = Vec::new();
        self.blame(labels, true, &mut facts);
        (!facts.is_empty()).then(|| format!("it {}", facts.join(" and ")))
    }

    /// Collects the facts that keep this from being `wanted`.
    fn blame(&self, labels: &[String], wanted: bool, facts: &mut Vec<String>) {
        match self {
            _ if self.matches(labels) == wanted => {}
            Self::Label(_) => {
                let fact = format!("{} {self}", if wanted { "lacks" } else { "has" });
                if !facts.contains(&fact) {
                    facts.push(fact);
                }
            }
            Self::Not(inner) => inner.blame(labels, !wanted, facts),
            Self::All(parts) | Self::Any(parts) => parts
                .iter()
                .for_each(|part| part.blame(labels, wanted, facts)),
        }
    }

    fn tightness(&self) -> u8 {
        match self {
            Self::Any(_) => 0,
            Self::All(_) => 1,
            Self::Not(_) | Self::Label(_) => 2,
        }
    }

    fn write(&self, f: &mut fmt::Formatter<'_>, around: u8) -> fmt::Result {
        let mut join = |parts: &[Self], operator| {
            let (open, close) = if self.tightness() < around {
                ("(", ")")
            } else {
                ("", "")
            };
            for (index, part) in parts.iter().enumerate() {
                f.write_str(if index == 0 { open } else { operator })?;
                part.write(f, self.tightness() + 1)?;
            }
            f.write_str(close)
        };
        match self {
            Self::All(parts) => join(parts, " && "),
            Self::Any(parts) => join(parts, " || "),
            Self::Not(inner) => f.write_str("!").and_then(|()| inner.write(f, 2)),
            Self::Label(label) if label.contains('"') => write!(f, "'{label}'"),
            Self::Label(label) if label.contains(SIGNS) || label.contains(' ') => {
                write!(f, "\"{label}\"")
            }
            Self::Label(label) => f.write_str(label),
        }
    }
}

impl Display for Expression {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.write(f, 0)
    }
}

impl From<Expression> for String {
    fn from(expression: Expression) -> Self {
        expression.to_string()
    }
}

impl TryFrom<String> for Expression {
    type Error = Error;

    fn try_from(text: String) -> Result<Self> {
        text.parse()
    }
}

impl FromStr for Expression {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let too_long = || {
            Error::msg(format!(
                "the label expression is over the limit of {MAX_BYTES} bytes: shorten it"
            ))
        };
        ensure!(text.len() <= MAX_BYTES, too_long());
        let mut parser = Parser { rest: text };
        let parsed = parser.any(0).and_then(|expression| {
            ensure!(parser.rest.is_empty(), "expected && or ||");
            Ok(expression)
        });
        let expression = parsed.map_err(|error| {
            let place = match parser.rest {
                "" => "at its end".into(),
                rest => format!("at `{rest:.20}`"),
            };
            Error::msg(format!(
                "the label expression `{text:.80}` is wrong {place}: {error}"
            ))
        })?;
        // It is stored and sent as it is displayed, and must read back.
        ensure!(expression.to_string().len() <= MAX_BYTES, too_long());
        Ok(expression)
    }
}

struct Parser<'a> {
    rest: &'a str,
}

impl Parser<'_> {
    fn eat(&mut self, token: &str) -> bool {
        self.rest = self.rest.trim_start();
        let after = self.rest.strip_prefix(token);
        after.inspect(|after| self.rest = after).is_some()
    }

    fn list(
        &mut self,
        operator: &str,
        whole: fn(Vec<Expression>) -> Expression,
        part: impl Fn(&mut Self) -> Result<Expression>,
    ) -> Result<Expression> {
        let mut parts = vec![part(self)?];
        while self.eat(operator) {
            parts.push(part(self)?);
        }
        Ok(if parts.len() == 1 {
            parts.remove(0)
        } else {
            whole(parts)
        })
    }

    fn any(&mut self, depth: usize) -> Result<Expression> {
        self.list("||", Expression::Any, |parser| {
            parser.list("&&", Expression::All, |parser| parser.operand(depth))
        })
    }

    fn operand(&mut self, depth: usize) -> Result<Expression> {
        ensure!(
            depth <= MAX_DEPTH,
            "it is nested more than {MAX_DEPTH} deep"
        );
        if self.eat("!") {
            return Ok(Expression::Not(self.operand(depth + 1)?.into()));
        }
        if self.eat("(") {
            let inner = self.any(depth + 1)?;
            ensure!(self.eat(")"), "expected &&, || or a closing parenthesis");
            return Ok(inner);
        }
        let (label, rest) = match super::quoted(self.rest)? {
            Some(found) => found,
            None => self
                .rest
                .split_at(self.rest.find(SIGNS).unwrap_or(self.rest.len())),
        };
        ensure!(!label.trim().is_empty(), "expected a label");
        let label = super::tidy(label)?;
        self.rest = rest;
        Ok(Expression::Label(label))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn parse(text: &str) -> Expression {
        text.parse().unwrap()
    }

    #[test]
    fn it_reads_as_people_type_it() {
        for (text, meaning) in [
            ("a||b&&!c", "a || b && !c"),
            (" ( a || b ) && c\r\n", "(a || b) && c"),
            (
                "High \t Memory && 'High Memory'",
                r#""High Memory" && "High Memory""#,
            ),
            ("!rack = a1", "!rack=a1"),
            ("'a&&b' || \"it's\"", r#""a&&b" || "it's""#),
        ] {
            assert_eq!(parse(text).to_string(), meaning);
        }
    }

    #[test]
    fn a_mistake_gets_its_place_and_cause() {
        let deep = |depth| format!("{}a{}", "(".repeat(depth), ")".repeat(depth));
        assert_eq!(parse(&deep(MAX_DEPTH)), parse("a"));
        for (text, words) in [
            ("", "at its end: expected a label"),
            ("a & b", "at `& b`: expected && or ||"),
            ("a && || b", "at `|| b`: expected a label"),
            ("(a", "closing parenthesis"),
            ("a)", "at `)`"),
            ("'a", "never closed"),
            (&deep(MAX_DEPTH + 1), "more than 32 deep"),
            (&"!".repeat(4000), "more than 32 deep"),
            (&"a||".repeat(100_000), "4096 bytes"),
        ] {
            let error = text.parse::<Expression>().unwrap_err().to_string();
            assert!(error.contains(words), "{error}");
        }
    }

    #[test]
    fn a_mismatch_names_only_what_matters() {
        let mismatch = |text| parse(text).mismatch(&["a".into(), "b".into()]);
        assert_eq!(mismatch("a && (c || !b)").unwrap(), "it lacks c and has b");
        assert_eq!(mismatch("!(a || c)").unwrap(), "it has a");
        assert_eq!(mismatch("c || a"), None);
    }

    fn expressions() -> impl Strategy<Value = Expression> {
        let label = "[abc]|a [b&(']|\"é".prop_map(Expression::Label);
        label.prop_recursive(5, 32, 3, |inner| {
            let several = proptest::collection::vec(inner.clone(), 2..4);
            prop_oneof![
                inner.prop_map(|inner| Expression::Not(inner.into())),
                several.clone().prop_map(Expression::All),
                several.prop_map(Expression::Any),
            ]
        })
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn what_is_displayed_reads_back(expression in expressions(), labels in proptest::collection::vec("[abc]", 0..3)) {
            prop_assert_eq!(&parse(&expression.to_string()), &expression);
            prop_assert_eq!(expression.mismatch(&labels).is_none(), expression.matches(&labels));
        }

        #[test]
        fn any_text_is_refused_or_reads_back(text in r#"(&&|\|\||[ab =!()'"é&\t]){0,12}"#) {
            if let Ok(expression) = text.parse::<Expression>() {
                prop_assert_eq!(parse(&expression.to_string()), expression);
            }
        }
    }
}
