//! Reads the mapping rules of a `capacity-scheduler.xml`, in the legacy format and in JSON.

use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;

use super::super::Plan;
use super::super::mapping::{Action, Fallback, Mapping, Mappings, Subject};
use super::super::placement::MOST_RULES;
use super::Notes;

/// From such as `u:%user:parent.%user, g:group:queue`.
pub fn legacy(list: &str) -> Result<Vec<Mapping>> {
    let mappings = list.split(',').map(str::trim).filter(|it| !it.is_empty());
    let rules = mappings.map(|mapping| {
        let parts = Vec::from_iter(mapping.split(':').map(str::trim));
        let (subject, matches, path) = match parts[..] {
            // In this format a star is a name like any other, which nobody has.
            ["u" | "g", "*", _] => return Ok(None),
            ["u", "%user", path] => (Subject::User, "*", path),
            ["u", user, path] => (Subject::User, user, path),
            ["g", group, path] => (Subject::Group, group, path),
            _ => bail!("{mapping:?} is not such as u:USER:QUEUE or g:GROUP:QUEUE"),
        };
        Ok(Some(Mapping {
            subject,
            matches: matches.into(),
            action: Action::Place {
                path: path.into(),
                create: true,
            },
            fallback: Fallback::PlaceDefault,
        }))
    });
    rules.filter_map(Result::transpose).collect()
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
struct JsonRule {
    r#type: Subject,
    matches: String,
    policy: String,
    parent_queue: Option<String>,
    custom_placement: Option<String>,
    value: Option<String>,
    fallback_result: Option<Fallback>,
    create: Option<serde_json::Value>,
}

pub fn json(text: &str) -> Result<Vec<Mapping>> {
    #[derive(Deserialize)]
    struct File {
        rules: Vec<JsonRule>,
    }
    let file: File = serde_json::from_str(text)?;
    file.rules.into_iter().map(json_rule).collect()
}

fn json_rule(rule: JsonRule) -> Result<Mapping> {
    // Hadoop takes the word in quotes too.
    let create = rule.create.filter(|it| !it.is_null());
    let create = create.is_none_or(|it| it == true || it == "true");
    let place = |path: &str| Action::Place {
        path: path.into(),
        create,
    };
    let within = |tail: &str| match &rule.parent_queue {
        Some(parent) => place(&format!("{parent}.{tail}")),
        None => place(tail),
    };
    let action = match rule.policy.as_str() {
        "specified" => place("%specified"),
        "reject" => Action::Reject,
        "defaultQueue" => default_queue(),
        "setDefaultQueue" => {
            Action::SetDefault(rule.value.context("setDefaultQueue needs a value")?)
        }
        "custom" => place(
            &rule
                .custom_placement
                .context("custom needs a customPlacement")?,
        ),
        "user" => within("%user"),
        "primaryGroup" => within("%primary_group"),
        "secondaryGroup" => within("%secondary_group"),
        "primaryGroupUser" => within("%primary_group.%user"),
        "secondaryGroupUser" => within("%secondary_group.%user"),
        "applicationName" => within("%application"),
        other => bail!("{other:?} is not one of Hadoop's policies"),
    };
    Ok(Mapping {
        subject: rule.r#type,
        matches: rule.matches,
        action,
        fallback: rule.fallback_result.unwrap_or_default(),
    })
}

fn default_queue() -> Action {
    Action::Place {
        path: "%default".into(),
        create: false,
    }
}

/// Adds the rules. One whose queue can take no job becomes its fallback, so that Hadoop takes the export.
pub fn add(
    rules: Vec<Mapping>,
    mappings: &mut Mappings,
    plan: &Plan,
    notes: &mut Notes,
) -> Result<()> {
    ensure!(
        rules.len() <= MOST_RULES,
        "there are over {MOST_RULES} mapping rules, which is the limit"
    );
    for mut rule in rules {
        ensure!(
            !rule.matches.is_empty() && (rule.subject, &*rule.matches) != (Subject::Group, "*"),
            "a rule matches {:?}: give it a name, or make it a rule for the user *",
            rule.matches
        );
        let path = match &rule.action {
            Action::Place { path, .. } => Some(path),
            _ => None,
        };
        if rule.subject == Subject::Application
            || path.is_some_and(|path| path.contains("%application"))
        {
            notes.say("mapping rules that go by an application's name place no job here");
        }
        if let Some(path) = path
            && let Err(why) = mappings.queues(plan).check(path)
        {
            let remark = "these mapping rules can place no job, so only their fallbacks count";
            notes.about(remark, format!("{path}: {why}"));
            (rule.action, rule.fallback) = match rule.fallback {
                Fallback::Skip => continue,
                Fallback::PlaceDefault => (default_queue(), Fallback::Reject),
                Fallback::Reject => (Action::Reject, Fallback::Reject),
            };
        }
        mappings.rules.push(rule);
    }
    Ok(())
}
