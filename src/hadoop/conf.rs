//! The `*-site.xml` files, read as Hadoop's `Configuration` reads them.

use std::collections::{BTreeMap, HashSet};
use std::fmt::Display;
use std::path::{Path, PathBuf};
use std::str::FromStr;

use anyhow::{Context, Result, anyhow, bail, ensure};
use roxmltree::{Document, Node, ParsingOptions};

use crate::input::{Source, is_left_out, read_text};
use crate::units::Size;

const MAX_FILE_SIZE: Size = Size::mib(4);
const MALFORMED: &str = ": not well-formed XML: ";
const MAX_FILES: usize = 64;
const MAX_NESTING: usize = 32;
/// Counted roughly, so with room for the tags that people leave open in comments.
const MAX_PARSED_NESTING: usize = 8 * MAX_NESTING;
const MAX_VALUE_BYTES: usize = 1 << 20;
/// Hadoop's own limit for one value.
const MAX_SUBSTITUTIONS: usize = 20;

/// What `${name}` means where no file sets it. Hadoop takes these from the `*-default.xml` in its
/// jars and from the system properties of the NodeManager's JVM.
const BUILT_IN_VARIABLES: &[(&str, &str)] = &[
    ("hadoop.tmp.dir", "/tmp/hadoop-${user.name}"),
    ("user.name", "yarn"),
    (
        "yarn.log.dir",
        "${env.HADOOP_LOG_DIR:-/var/log/hadoop-yarn}",
    ),
    ("hadoop.log.dir", "${yarn.log.dir}"),
    ("yarn.nodemanager.hostname", "0.0.0.0"),
    ("yarn.resourcemanager.hostname", "0.0.0.0"),
];

/// The deprecated names of keys that a node reads.
const RENAMED: &[(&str, &str)] = &[
    ("fs.default.name", "fs.defaultFS"),
    ("dfs.block.size", "dfs.blocksize"),
    ("dfs.federation.nameservices", "dfs.nameservices"),
    ("dfs.umaskmode", "fs.permissions.umask-mode"),
];

/// One value, and where it was set.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Setting {
    /// Expanded and trimmed.
    pub value: String,
    /// `path:line`, or `default`.
    pub source: String,
}

/// The properties of a configuration directory. Later files win, except over `final` values.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct SiteConfig {
    raw: BTreeMap<String, Setting>,
    files: Vec<PathBuf>,
}

impl SiteConfig {
    /// Reads `core-site.xml`, if there is one, and then `yarn-site.xml`.
    pub fn load(conf_dir: &Path) -> Result<SiteConfig> {
        Self::load_with(conf_dir, &[])
    }

    /// The same, with those of `others` that exist read in between.
    pub fn load_with(conf_dir: &Path, others: &[&str]) -> Result<SiteConfig> {
        let mut loader = Loader::default();
        for name in ["core-site.xml"].iter().chain(others) {
            if !is_left_out(&conf_dir.join(name)) {
                loader.file(&conf_dir.join(name))?;
            }
        }
        let yarn = conf_dir.join("yarn-site.xml");
        ensure!(
            yarn.try_exists().unwrap_or(true),
            "{} does not exist; name the directory that holds yarn-site.xml",
            yarn.display()
        );
        loader.file(&yarn)?;
        Ok(loader.config)
    }

    /// One file that holds passwords. The parser's complaints are left out, since they quote the text.
    pub fn load_secret(path: &Path) -> Result<SiteConfig> {
        let mut loader = Loader::default();
        loader
            .file(path)
            .map_err(|error| match error.to_string().split_once(MALFORMED) {
                Some((place, _)) => {
                    anyhow!("{place}{MALFORMED}in a password, write & as &amp; and < as &lt;")
                }
                None => error,
            })?;
        Ok(loader.config)
    }

    /// The properties of one file, and of those that it includes.
    pub fn of_document(document: &Document, source: &Source) -> Result<SiteConfig> {
        let mut loader = Loader::default();
        loader.element(document.root_element(), source, 0)?;
        Ok(loader.config)
    }

    /// A value with its leading space, which in an ACL means that there are no users.
    pub fn untrimmed(&self, key: &str) -> Option<String> {
        let raw = &self.raw.get(key)?.value;
        let indent = &raw[..raw.len() - raw.trim_start().len()];
        Some(format!("{indent}{}", self.expand(raw)))
    }

    /// The value that a file gives `key`. As in Hadoop, a reference that cannot be resolved stays
    /// in the text, where the reader of the value reports it.
    pub fn get(&self, key: &str) -> Option<Setting> {
        self.raw.get(key).map(|raw| Setting {
            value: self.expand(&raw.value),
            source: raw.source.clone(),
        })
    }

    /// Like [`get`](Self::get), with a default that may hold references.
    pub fn get_or(&self, key: &str, default: &str) -> Setting {
        self.get(key).unwrap_or_else(|| Setting {
            value: self.expand(default),
            source: "default".into(),
        })
    }

    /// An access list, whose leading space has a meaning.
    pub fn acl_or(&self, key: &str, default: &str) -> String {
        let indented = self
            .raw
            .get(key)
            .is_some_and(|raw| raw.value.starts_with(' '));
        format!(
            "{}{}",
            if indented { " " } else { "" },
            self.get_or(key, default).value
        )
    }

    /// A number, or anything else that parses from text.
    pub fn parse_or<T: FromStr<Err: Display>>(&self, key: &str, default: T) -> Result<T> {
        let Some(Setting { value, source }) = self.get(key) else {
            return Ok(default);
        };
        value
            .parse()
            .map_err(|error| anyhow!("{source}: {key} is {value:?}: {error}"))
    }

    /// `true` or `false` in any case. Hadoop takes a misspelling for the default; this refuses it.
    pub fn flag_or(&self, key: &str, default: bool) -> Result<bool> {
        let Some(Setting { value, source }) = self.get(key) else {
            return Ok(default);
        };
        match value.to_ascii_lowercase().as_str() {
            "true" => Ok(true),
            "false" => Ok(false),
            "" => Ok(default),
            _ => bail!("{source}: {key} is {value:?}; write true or false"),
        }
    }

    /// The items of a list separated by commas or line ends.
    pub fn list_or(&self, key: &str, default: &str) -> Vec<String> {
        let Setting { value, .. } = self.get_or(key, default);
        let items = value.split([',', '\n']).map(str::trim);
        items
            .filter(|item| !item.is_empty())
            .map(Into::into)
            .collect()
    }

    /// The place that turns Kerberos on, if one does.
    pub fn kerberos(&self) -> Result<Option<String>> {
        let key = "hadoop.security.authentication";
        let Setting { value, source } = self.get_or(key, "");
        match value.to_ascii_lowercase().as_str() {
            "kerberos" => Ok(Some(source)),
            "simple" | "" => Ok(None),
            _ => bail!("{source}: {key} is {value:?}; write simple or kerberos"),
        }
    }

    /// The files that were read, included ones too.
    pub fn files(&self) -> &[PathBuf] {
        &self.files
    }

    /// Every key that a file sets, in order.
    pub fn keys(&self) -> impl Iterator<Item = &str> {
        self.raw.keys().map(String::as_str)
    }

    fn expand(&self, raw: &str) -> String {
        let mut text = raw.to_owned();
        for _ in 0..MAX_SUBSTITUTIONS {
            let Some((start, name)) = first_reference(&text) else {
                return text.trim().into();
            };
            let Some(value) = self.variable(name) else {
                return text.trim().into();
            };
            text.replace_range(start..start + name.len() + "${}".len(), &value);
            if text.len() > MAX_VALUE_BYTES {
                break;
            }
        }
        raw.trim().into()
    }

    fn variable(&self, name: &str) -> Option<String> {
        if let Some(reference) = name.strip_prefix("env.") {
            return environment_variable(reference);
        }
        let built_in = || BUILT_IN_VARIABLES.iter().find(|(key, _)| *key == name);
        let set = self.raw.get(name).map(|setting| setting.value.clone());
        set.or_else(|| built_in().map(|(_, value)| value.to_string()))
    }
}

/// The offset and name of the first innermost `${name}`.
fn first_reference(text: &str) -> Option<(usize, &str)> {
    text.match_indices("${").find_map(|(start, _)| {
        let rest = &text[start + 2..];
        let end = rest.find(['}', '$', ' '])?;
        (end > 0 && rest[end..].starts_with('}')).then(|| (start, &rest[..end]))
    })
}

/// `NAME`, `NAME-default` (when unset) or `NAME:-default` (when unset or empty), as in a shell.
fn environment_variable(reference: &str) -> Option<String> {
    let Some((name, default)) = reference.split_once('-') else {
        return std::env::var(reference).ok();
    };
    let value = match name.strip_suffix(':') {
        Some(name) => std::env::var(name).ok().filter(|value| !value.is_empty()),
        None => std::env::var(name).ok(),
    };
    Some(value.unwrap_or_else(|| default.into()))
}

#[derive(Default)]
struct Loader {
    config: SiteConfig,
    finals: HashSet<String>,
}

pub fn parse_xml<'a>(text: &'a str, path: &Path) -> Result<Document<'a>> {
    // The parser recurses, so depth is refused before it starts.
    let mut depth = 0usize;
    for (offset, _) in text.match_indices(['<', '>']) {
        let (before, after) = text.split_at(offset);
        if after.starts_with("</") || (after.starts_with('>') && before.ends_with('/')) {
            depth = depth.saturating_sub(1);
        } else if after.starts_with('<') && !after[1..].starts_with(['!', '?']) {
            depth += 1;
        }
        ensure!(
            depth <= MAX_PARSED_NESTING,
            "{}: elements are nested more than {MAX_NESTING} deep",
            Source::new(path, text).at(offset)
        );
    }
    let options = ParsingOptions {
        allow_dtd: true,
        ..ParsingOptions::default()
    };
    Document::parse_with_options(text, options).map_err(|error| {
        let (shown, row) = (path.display(), error.pos().row);
        anyhow!("{shown}:{row}{MALFORMED}{error}")
    })
}

impl Loader {
    fn file(&mut self, path: &Path) -> Result<()> {
        let shown = path.display();
        self.config.files.push(path.to_owned());
        ensure!(
            self.config.files.len() <= MAX_FILES,
            "{shown}: more than {MAX_FILES} files are included; does one include itself?"
        );
        let text =
            read_text(path, MAX_FILE_SIZE).with_context(|| format!("cannot read {shown}"))?;
        let (source, document) = (Source::new(path, &text), parse_xml(&text, path)?);
        self.element(document.root_element(), &source, 0)
    }

    fn element(&mut self, node: Node, source: &Source, depth: usize) -> Result<()> {
        let at = || source.at(node.range().start);
        ensure!(
            depth < MAX_NESTING,
            "{}: elements are nested more than {MAX_NESTING} deep",
            at()
        );
        match node.tag_name().name() {
            "property" => self.property(node, at()),
            "include" => {
                let href = node
                    .attribute("href")
                    .with_context(|| format!("{}: this include needs an href", at()))?;
                let local = href.trim_prefix("file:");
                ensure!(
                    local.starts_with('/') || !local.contains("://"),
                    "{}: cannot include {href:?}; only local files can be included",
                    at()
                );
                let path = source.path.with_file_name("").join(local);
                match child(node, "fallback") {
                    Some(fallback) if is_left_out(&path) => {
                        self.element(fallback, source, depth + 1)
                    }
                    _ => self.file(&path).with_context(at),
                }
            }
            _ => node
                .children()
                .filter(Node::is_element)
                .try_for_each(|inner| self.element(inner, source, depth + 1)),
        }
    }

    fn property(&mut self, node: Node, source: String) -> Result<()> {
        let value = field(node, "value");
        let Some(name) = field(node, "name").map(|name| name.trim().to_owned()) else {
            ensure!(
                value.is_none(),
                "{source}: this property has a value but no <name>"
            );
            return Ok(());
        };
        let renamed = RENAMED.iter().find(|(old, _)| *old == name);
        let name = renamed.map_or(name, |(_, new)| new.to_string());
        if self.finals.contains(&name) {
            return Ok(());
        }
        if field(node, "final").is_some_and(|flag| flag.trim() == "true") {
            self.finals.insert(name.clone());
        }
        if let Some(value) = value {
            self.config.raw.insert(name, Setting { value, source });
        }
        Ok(())
    }
}

fn child<'a, 'input>(node: Node<'a, 'input>, name: &str) -> Option<Node<'a, 'input>> {
    node.children()
        .rfind(|inner| inner.tag_name().name() == name)
}

/// A property's element or, in the short form, its attribute. An empty element counts as absent.
fn field(property: Node, name: &str) -> Option<String> {
    let element = child(property, name).map(|element| {
        let pieces = element.children().filter(Node::is_text);
        pieces.filter_map(|piece| piece.text()).collect::<String>()
    });
    element
        .filter(|text| !text.is_empty())
        .or_else(|| property.attribute(name).map(Into::into))
}

#[cfg(test)]
impl SiteConfig {
    /// A configuration that holds just these properties.
    pub fn of(pairs: &[(&str, &str)]) -> SiteConfig {
        let setting = |value: &str| Setting {
            value: value.into(),
            source: "yarn-site.xml:1".into(),
        };
        let raw = pairs
            .iter()
            .map(|(key, value)| (key.to_string(), setting(value)));
        SiteConfig {
            raw: raw.collect(),
            files: Vec::new(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn load(files: &[(&str, &str)]) -> Result<SiteConfig> {
        let dir = tempfile::tempdir().unwrap();
        for (name, body) in files {
            std::fs::write(dir.path().join(name), body).unwrap();
        }
        SiteConfig::load(dir.path())
    }

    fn site(body: &str) -> String {
        format!(
            "<configuration xmlns:xi='http://www.w3.org/2001/XInclude'>\n{body}\n</configuration>"
        )
    }

    fn refusal(yarn_site: &str) -> String {
        format!("{:#}", load(&[("yarn-site.xml", yarn_site)]).unwrap_err())
    }

    #[test]
    fn later_files_win_except_over_final() {
        let core =
            site("<property name='a' value='1' final='true'/><property name='b' value='1'/>");
        let yarn = site("<property name='a' value='2'/>\n<property name='b' value='2'/>");
        let config = load(&[("core-site.xml", &core), ("yarn-site.xml", &yarn)]).unwrap();
        assert_eq!(config.get("a").unwrap().value, "1");
        let b = config.get("b").unwrap();
        assert_eq!(b.value, "2");
        assert!(b.source.ends_with("/yarn-site.xml:3"), "{}", b.source);
    }

    #[test]
    fn reads_a_file_as_people_save_it() {
        let text = "\u{feff}<?xml version=\"1.0\"?>\r\n<!DOCTYPE configuration>\r\n<configuration>\r\n\
            <property><name>\r\n a </name><value>\r\n 2<!-- was 4 --><![CDATA[5]]>\r\n</value></property>\r\n\
            <property><name>empty</name><value/></property></configuration>\r\n";
        let config = load(&[("yarn-site.xml", text)]).unwrap();
        assert_eq!(config.parse_or("a", 0).unwrap(), 25);
        assert_eq!(config.get("empty"), None);
    }

    #[test]
    fn expands_references() {
        let config = SiteConfig::of(&[
            ("id", "rm1"),
            ("host.rm1", "alpha"),
            ("nested", "${host.${id}}:${env.NODEWARD_UNSET:-8031}"),
            ("unbound", "${id}/${nothing}"),
            ("loop", "x${loop}${loop}"),
            ("env", "${env.PATH-other}"),
        ]);
        let value = |key| config.get(key).unwrap().value;
        assert_eq!(value("nested"), "alpha:8031");
        assert_eq!(value("unbound"), "rm1/${nothing}");
        assert_eq!(value("loop"), "x${loop}${loop}");
        assert_eq!(value("env"), std::env::var("PATH").unwrap());
        assert_eq!(
            config.get_or("x", "${hadoop.tmp.dir}").value,
            "/tmp/hadoop-yarn"
        );
    }

    #[test]
    fn includes_files_and_falls_back() {
        let yarn = site(
            "<xi:include href='more.xml'><xi:fallback><property name='a' value='no'/></xi:fallback></xi:include>\
             <xi:include href='gone.xml'><xi:fallback><property name='b' value='yes'/></xi:fallback></xi:include>",
        );
        let more = site("<property name='a' value='yes'/>");
        let config = load(&[("yarn-site.xml", &yarn), ("more.xml", &more)]).unwrap();
        assert_eq!(config.get("a").unwrap().value, "yes");
        assert_eq!(config.get("b").unwrap().value, "yes");
    }

    #[test]
    fn bad_files_are_refused_with_their_line() {
        assert!(refusal(&site("<property></value>")).contains("yarn-site.xml:2: not well-formed"));
        assert!(
            refusal(&site("<xi:include href='gone.xml'/>"))
                .contains("yarn-site.xml:2: cannot read")
        );
        assert!(refusal(&site("<xi:include href='yarn-site.xml'/>")).contains("include itself"));
        assert!(refusal(&site("<property value='1'/>")).contains("no <name>"));
        assert!(refusal(&" ".repeat(5 << 20)).contains("4 MiB"));
        let deep = "<a>".repeat(300_000) + &"</a>".repeat(300_000);
        assert!(refusal(&deep).contains("yarn-site.xml:1"));
    }
}
