//! Who may see which application, and read its logs.

use axum::http::StatusCode;

use super::settings::{LogReaders, NO_LOGS};
use super::{Answer, not_found};
use crate::hadoop::acl;
use crate::yarn::Yarn;
use crate::yarn::proto::{AppId, VIEW_APP};
use crate::yarn::workers::Owner;

/// The user whom a request is from.
#[derive(Clone)]
pub struct Visitor {
    pub name: String,
    /// The user that the cluster's daemons run as, whom Hadoop counts among the administrators.
    pub is_daemon: bool,
    pub log_readers: LogReaders,
}

impl Visitor {
    /// The application, if it is here and its access list lets this visitor see it.
    pub async fn view(&self, yarn: &Yarn, id: AppId) -> Answer<Owner> {
        let (web, owner) = (
            &yarn.settings.web,
            yarn.owner(id).ok_or_else(|| not_found(id))?,
        );
        if web.has_acls && !self.is_listed(yarn, &owner, Some(&web.admins)).await {
            return Err(self.refusal(id, ""));
        }
        Ok(owner)
    }

    /// The same, if this visitor may also read its logs. A failed container's diagnostics quote them.
    pub async fn view_logs(&self, yarn: &Yarn, id: AppId) -> Answer<Owner> {
        match self.log_readers {
            LogReaders::Nobody => Err((StatusCode::FORBIDDEN, format!("{NO_LOGS}\n"))),
            LogReaders::Visitors => self.view(yarn, id).await,
            LogReaders::Listed => {
                let owner = yarn.owner(id).ok_or_else(|| not_found(id))?;
                let admins = Some(&yarn.settings.web.admins).filter(|it| !acl::is_open(it));
                let why = ": they are for its submitter, its viewers, and those whom yarn.admin.acl names";
                let allowed = self.is_listed(yarn, &owner, admins).await;
                allowed
                    .then_some(owner)
                    .ok_or_else(|| self.refusal(id, why))
            }
        }
    }

    async fn is_listed(&self, yarn: &Yarn, owner: &Owner, admins: Option<&String>) -> bool {
        let viewers = yarn.with(|ledger| ledger.apps.get(&owner.app)?.acls.get(&VIEW_APP).cloned());
        let (user, lists) = (self.name.clone(), [viewers, admins.cloned()]);
        // A directory service can be slow, and a look-up that fails lets nobody in.
        let listed = move || {
            let mut lists = lists.iter().flatten();
            lists.any(|list| acl::includes_account(list, &user).unwrap_or(false))
        };
        self.is_daemon
            || self.name == owner.submitter
            || tokio::task::spawn_blocking(listed).await.unwrap_or(false)
    }

    fn refusal(&self, id: AppId, why: &str) -> (StatusCode, String) {
        let name = &self.name;
        let text =
            format!("User [{name}] is not authorized to view the logs for application {id}{why}\n");
        (StatusCode::FORBIDDEN, text)
    }

    /// All that this visitor may see.
    pub async fn apps(&self, yarn: &Yarn) -> Vec<AppId> {
        let mut visible = Vec::new();
        for id in yarn.with(|ledger| Vec::from_iter(ledger.apps.keys().copied())) {
            visible.extend(self.view(yarn, id).await.map(|owner| owner.app));
        }
        visible
    }
}
