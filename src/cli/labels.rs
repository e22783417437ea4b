use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use nix::unistd::geteuid;

use super::output::{self, Facts, Format, say, table};
use crate::api::client::{Agent, Request};
use crate::config::{Config, Scope};
use crate::executor::users::{AGENT_ACCOUNT, Identity};
use crate::input;
use crate::labels::{self, Expression, LARGEST_FILE, LabelsFile, Policy};
use crate::node::{LabelChange, LabelsView};

#[derive(clap::Args)]
pub struct Args {
    /// Print JSON
    #[arg(long, global = true)]
    json: bool,
    #[command(subcommand)]
    action: Option<Action>,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Add labels. From then on the stored set stands, and the config's list is ignored
    Add {
        #[arg(required = true, value_name = "LABEL")]
        labels: Vec<String>,
    },
    /// Remove labels that came from the config or from `add`
    Remove {
        #[arg(required = true, value_name = "LABEL")]
        labels: Vec<String>,
    },
    /// Forget the stored set, and go back to the config's list
    Reset,
    /// Read the labels file and run the label scripts now
    Refresh,
    /// Print the hosts that match, going by the labels file alone; needs no agent
    Match(Match),
}

#[derive(clap::Args)]
struct Match {
    /// The job's expression; '' if it has none
    #[arg(value_name = "EXPR")]
    expression: String,
    /// The queue's expression
    #[arg(long, value_name = "EXPR")]
    queue_label: Option<String>,
    /// How the two combine: AND, OR, PREFER_APP or PREFER_QUEUE
    #[arg(long, default_value = "AND")]
    policy: Policy,
    /// The labels file [default: node.labels-file]
    #[arg(long, value_name = "FILE")]
    file: Option<String>,
    /// Take an expression with a label that no node has for none, as MapR does
    #[arg(long)]
    ignore_invalid: bool,
    /// Whole host names, or addresses
    #[arg(required = true, value_name = "HOST")]
    hosts: Vec<String>,
}

#[derive(clap::Args)]
pub struct Reader {
    #[arg(long)]
    conf_dir: Option<PathBuf>,
    location: String,
    names: Vec<String>,
}

pub fn main(args: Args, config: Option<&Path>) -> Result<()> {
    let format = Format { json: args.json };
    let change = |reset, add, remove| Request::post("labels", &LabelChange { reset, add, remove });
    let request = match args.action {
        None => Request::get("labels"),
        Some(Action::Add { labels }) => change(false, labels, Vec::new())?,
        Some(Action::Remove { labels }) => change(false, Vec::new(), labels)?,
        Some(Action::Reset) => change(true, Vec::new(), Vec::new())?,
        Some(Action::Refresh) => Request::post("labels/refresh", &())?,
        Some(Action::Match(query)) => {
            let hosts = matching(query, config)?;
            return format.print(&hosts, |hosts| {
                hosts
                    .iter()
                    .map(|host| output::printable(host) + "\n")
                    .collect()
            });
        }
    };
    format.print(&Agent::find(config)?.ask(&request)?, describe)
}

fn describe(view: &LabelsView) -> String {
    let mut rows = vec![["LABEL", "FROM", "WHERE"].map(String::from)];
    rows.extend(view.labels.iter().map(|it| {
        [
            it.label.clone(),
            it.source.name().into(),
            it.origin.clone().unwrap_or_default(),
        ]
    }));
    let mut facts = Facts::default();
    facts.add_each(
        "matched as",
        (!view.names.is_empty()).then(|| view.names.join(", ")),
    );
    facts.add_each("note", &view.notes);
    facts.add_each("attention", &view.problems);
    format!("{}\n{}", table(&rows, false), facts.text())
        .trim_end()
        .to_owned()
        + "\n"
}

fn matching(query: Match, config_file: Option<&Path>) -> Result<Vec<String>> {
    // An ordinary user asks about the host's cluster too.
    let mut config = Config::load(config_file, Scope::of_this_process())?;
    if config.files.is_empty() {
        config = Config::load(config_file, Scope::System)?;
    }
    let location = query.file.as_ref().or(config.node.labels_file.as_ref());
    let location = location
        .context("there is no labels file: set node.labels-file, or name one with --file")?;
    let text = text_of(location, config.yarn.conf_dir.as_deref())?;
    let file = LabelsFile::parse(&text, location)?;
    let known = file.vocabulary();
    let vet = |text: Option<&String>| {
        let Some(text) = text.filter(|text| !text.trim().is_empty()) else {
            return Ok(None);
        };
        let expression: Expression = text.parse()?;
        match labels::require_known(
            &expression,
            |label| known.contains(label),
            known.iter().copied(),
        ) {
            Err(error) if query.ignore_invalid || config.node.ignore_invalid_labels => {
                say(format_args!("{error}; going on as if there were no label"));
                Ok(None)
            }
            known => known.map(|()| Some(expression)),
        }
    };
    let wanted = query.policy.combine(
        vet(Some(&query.expression))?,
        vet(query.queue_label.as_ref())?,
    );
    let mut hosts = Vec::new();
    for host in query.hosts {
        let lines = file.lines_for(std::slice::from_ref(&host))?;
        let labels = labels::distinct(lines.iter().flat_map(|line| &line.labels));
        if wanted.as_ref().is_none_or(|wanted| wanted.matches(&labels)) {
            hosts.push(host);
        }
    }
    Ok(hosts)
}

pub fn read(
    Reader {
        conf_dir,
        location,
        names,
    }: Reader,
) -> Result<()> {
    // So that `check` meets what the agent would.
    drop_root()?;
    let text = text_of(&location, conf_dir.as_deref())?;
    output::print(&serde_json::to_string(
        &LabelsFile::parse(&text, &location)?.findings(&names)?,
    )?)
}

/// The error that the agent would find in the labels file now, if any.
pub fn verify(config: &Config) -> Result<()> {
    let Some(location) = &config.node.labels_file else {
        return Ok(());
    };
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()?;
    runtime
        .block_on(crate::node::findings(config, location, &[], async {
            config.read_keytab(crate::hadoop::keytab::Keytab::Node)
        }))
        .map(drop)
}

pub(super) fn drop_root() -> Result<()> {
    match geteuid().is_root() {
        true => Identity::of_agent()?.assume(),
        false => Ok(()),
    }
}

fn text_of(location: &str, conf_dir: Option<&Path>) -> Result<String> {
    let path = location.trim_prefix("file:");
    let read = || {
        if path.starts_with('/') || !path.contains(":/") {
            return anyhow::Ok(input::read_text(path.as_ref(), LARGEST_FILE)?);
        }
        // Code that reads the network is never root.
        drop_root()?;
        let file = crate::yarn::read_url(location, conf_dir, AGENT_ACCOUNT, std::io::stdin())?;
        Ok(input::text_of(file, LARGEST_FILE)?)
    };
    read().with_context(|| format!("cannot read the labels file {location}"))
}
