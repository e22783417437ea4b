//! The HDFS delegation tokens with which an application's resources are fetched and its logs uploaded.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::ledger::Ledger;
use super::proto::{AppId, LaunchContext, SystemCredentials};
use crate::hadoop::credentials::{self, Delegation};

const KIND: &[u8] = b"HDFS_DELEGATION_TOKEN";
/// One for each NameNode, and far larger than any is.
const MOST_TOKENS: usize = 256;
const MOST_TOKEN_BYTES: usize = 8 << 10;

/// In order of preference.
pub type Tokens = Vec<Delegation>;

/// What is kept of an application's.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Held {
    /// Those that the ResourceManager has obtained, as the application's own ran out.
    renewed: Tokens,
    /// For each NameNode, the last that came with a container.
    latest: Tokens,
}

fn in_file(file: &[u8]) -> Tokens {
    let tokens = credentials::tokens(file).unwrap_or_default().into_iter();
    let usable =
        tokens.filter(|it| it.kind == KIND && prost::Message::encoded_len(it) <= MOST_TOKEN_BYTES);
    usable.take(MOST_TOKENS).collect()
}

impl Held {
    /// Takes in the tokens of a container and of the ResourceManager, and tells whether any was new.
    pub fn note(&mut self, context: &LaunchContext, renewed: Option<&Tokens>) -> bool {
        let renewed = renewed.filter(|&it| *it != self.renewed);
        let was_renewed = renewed.map(|it| self.renewed = it.clone()).is_some();
        let mut new = in_file(&context.tokens);
        if new.iter().all(|token| self.latest.contains(token)) {
            return was_renewed;
        }
        self.latest
            .retain(|old| new.iter().all(|it| it.service != old.service));
        new.append(&mut self.latest);
        new.truncate(MOST_TOKENS);
        self.latest = new;
        true
    }

    /// For a container's resources or, with no context, for the logs.
    pub fn tokens(&self, context: Option<&LaunchContext>) -> Tokens {
        let own = context.map(|it| in_file(&it.tokens)).unwrap_or_default();
        [&self.renewed[..], &own, &self.latest].concat()
    }
}

impl Ledger {
    pub fn tokens(&self, app: AppId, context: &LaunchContext) -> Tokens {
        let app = self.apps.get(&app);
        app.map(|it| it.tokens.tokens(Some(context)))
            .unwrap_or_default()
    }

    /// A heartbeat's answer has the tokens of every application in the cluster, or of none if nothing has changed.
    pub fn renew_tokens(&mut self, all: Vec<SystemCredentials>) {
        if all.is_empty() {
            return;
        }
        let all = BTreeMap::from_iter(all.iter().map(|it| (it.app, in_file(&it.tokens))));
        for (&id, tokens) in &all {
            if self
                .apps
                .get(&id)
                .is_some_and(|app| app.tokens.renewed != *tokens)
            {
                self.change_app(id, |app| app.tokens.renewed = tokens.clone());
            }
        }
        self.renewed_tokens = all;
    }

    /// The ResourceManager cancels an ended application's tokens, unless a node says that it still needs them.
    pub fn awaiting_upload(&self) -> Vec<AppId> {
        let ended = self.apps.values().filter(|app| app.ended_at_ms.is_some());
        let waiting = ended.filter(|app| !app.uploaded && app.tokens != Held::default());
        waiting.map(|app| app.id).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn context(tokens: &[(&[u8], &str, u8)]) -> LaunchContext {
        let token = |&(kind, service, number): &(&[u8], &str, u8)| Delegation {
            identifier: vec![number],
            password: vec![],
            kind: kind.into(),
            service: service.into(),
        };
        LaunchContext {
            tokens: credentials::file_of(&Vec::from_iter(tokens.iter().map(token))),
            ..Default::default()
        }
    }

    #[test]
    fn the_resource_managers_come_first_and_then_the_newest() {
        let numbers = |tokens: Tokens| Vec::from_iter(tokens.iter().map(|it| it.identifier[0]));
        let first = context(&[
            (KIND, "a", 1),
            (KIND, "b", 2),
            (b"YARN_AM_RM_TOKEN", "rm", 3),
        ]);
        let mut held = Held::default();
        assert!(
            held.note(&first, None) && !held.note(&first, None) && !held.note(&context(&[]), None)
        );
        assert!(held.note(&context(&[(KIND, "b", 4)]), None));
        assert_eq!(numbers(held.tokens(None)), [4, 1]);
        assert!(held.note(
            &context(&[]),
            Some(&in_file(&context(&[(KIND, "a", 5)]).tokens))
        ));
        assert_eq!(numbers(held.tokens(Some(&first))), [5, 1, 2, 4, 1]);
    }
}
