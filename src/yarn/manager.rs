//! `ContainerManagementProtocol`: what ApplicationMasters and the ResourceManager ask of this node.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use base64::prelude::*;
use prost::Message;

use super::entry::Contexts;
use super::gate::{self, refusal, yarn_exception};
use super::outcome::Outcome;
use super::proto::{
    Caller, ContainerId, ContainerIds, ContainerStatus, Failure, Grant, LaunchContext,
    LocalizationReply, LocalizeRequest, Packed, ReinitializeRequest, SerializedException,
    SignalRequest, StartReply, StartRequests, StatusReply, Tokens, Verdicts, exit_status,
};
use super::{SHUFFLE, Yarn, now_ms};
use crate::hadoop::ipc::{Call, Exception, Service};
use crate::hadoop::sasl::Protection;
use crate::hadoop::token::MasterKey;

/// A client that is told to come back waits ten seconds, so a start waits this long for registration.
const REGISTRATION_WAIT: Duration = Duration::from_secs(5);
const MAX_BATCH: usize = 10_000;

impl Service for Yarn {
    const PROTOCOL: &'static str = "org.apache.hadoop.yarn.api.ContainerManagementProtocolPB";
    type Caller = (Caller, MasterKey);

    fn identify(&self, identifier: &[u8]) -> Result<(Self::Caller, Vec<u8>), Exception> {
        let caller = Caller::decode(identifier).map_err(|error| {
            Exception::invalid_token(format!("the NM token is malformed: {error}"))
        })?;
        let key = self.with(|ledger| {
            ledger
                .keys
                .of_caller(&caller, ledger.pinned_key(caller.attempt), &self.id)
                .cloned()
        })?;
        let password = key.password(identifier);
        Ok(((caller, key), password))
    }

    fn protections(&self) -> &[Protection] {
        &self.settings.protections
    }

    async fn authorize(
        &self,
        (caller, _): &Self::Caller,
        address: IpAddr,
    ) -> Result<(), Exception> {
        let Some(policy) = self.settings.policy.clone() else {
            return Ok(());
        };
        let user = caller.submitter.clone();
        let verdict = tokio::task::spawn_blocking(move || policy.admit(&user, address)).await;
        verdict.map_err(refusal)?.map_err(|why| {
            tracing::warn!("refused {}: {:?}", caller.attempt.app, why.to_string());
            Exception::new(
                "org.apache.hadoop.security.authorize.AuthorizationException",
                why,
            )
        })
    }

    async fn call(
        self: Arc<Self>,
        (caller, key): &Self::Caller,
        call: Call,
    ) -> Result<Vec<u8>, Exception> {
        Ok(match call.method.as_str() {
            "startContainers" => self
                .start_containers(caller, key, &call)
                .await?
                .encode_to_vec(),
            "stopContainers" => {
                let (succeeded, failed) = each(batch(&call)?, |id| self.stop_container(caller, id));
                Verdicts { succeeded, failed }.encode_to_vec()
            }
            "getContainerStatuses" => {
                let (statuses, failed) =
                    each(batch(&call)?, |id| self.container_status(caller, id));
                StatusReply { statuses, failed }.encode_to_vec()
            }
            "getLocalizationStatuses" => {
                let (containers, failed) = each(batch(&call)?, |id| {
                    require_owner(caller, id)?;
                    self.localizations(id).map_err(refusal)
                });
                LocalizationReply { containers, failed }.encode_to_vec()
            }
            "updateContainer" | "increaseContainersResource" => self
                .update_containers(caller, batch(&call)?)
                .await?
                .encode_to_vec(),
            _ => {
                self.change_container(caller, &call)?;
                self.node.store().sync().await.map_err(refusal)?;
                Vec::new()
            }
        })
    }
}

/// Decodes a request for several containers. They are counted first, as each takes far more memory than bytes.
fn batch<M: Message + Default>(call: &Call) -> Result<M, Exception> {
    #[derive(Message)]
    struct Tally {
        #[prost(message, repeated, tag = "1")]
        entries: Vec<()>,
    }
    match call.request::<Tally>()?.entries.len() {
        0..=MAX_BATCH => call.request(),
        count => Err(refusal(format!(
            "the call names {count} containers, over the limit of {MAX_BATCH}; send several calls"
        ))),
    }
}

fn failure(id: ContainerId, Exception { class, message }: Exception) -> Failure {
    Failure {
        id,
        exception: SerializedException { message, class },
    }
}

fn each<T>(
    request: ContainerIds,
    act: impl Fn(ContainerId) -> Result<T, Exception>,
) -> (Vec<T>, Vec<Failure>) {
    let (mut succeeded, mut failed) = (Vec::new(), Vec::new());
    for id in request.ids {
        match act(id) {
            Ok(done) => succeeded.push(done),
            Err(exception) => failed.push(failure(id, exception)),
        }
    }
    (succeeded, failed)
}

fn require_owner(caller: &Caller, id: ContainerId) -> Result<(), Exception> {
    match caller.attempt.app {
        app if app == id.app() => Ok(()),
        app => Err(refusal(format!(
            "Unauthorized request: the NM token of {app} does not cover {id}"
        ))),
    }
}

impl Yarn {
    async fn start_containers(
        self: &Arc<Self>,
        caller: &Caller,
        key: &MasterKey,
        call: &Call,
    ) -> Result<StartReply, Exception> {
        let StartRequests { requests } = batch(call)?;
        let rm_identifier = self.registered().await?;
        // As in Hadoop, one forgery fails the whole call.
        let grants: Result<Vec<_>, _> = self.with(|ledger| {
            requests
                .iter()
                .map(|request| ledger.keys.verify(&request.token, &self.id))
                .collect()
        });
        let call = BASE64_STANDARD.encode(&call.id[..call.id.len().min(20)]);

        let mut reply = StartReply::default();
        let shuffle = self
            .shuffle_port
            .map(|port| (SHUFFLE.into(), u32::from(port).to_be_bytes().into()));
        reply.services.extend(shuffle);
        for (grant, request) in grants?.into_iter().zip(requests) {
            let id = grant.id;
            let admitted = require_owner(caller, id).and_then(|()| {
                if self.is_repeat(id, &call)? {
                    return Ok(());
                }
                gate::require_current(&grant, rm_identifier, now_ms())?;
                self.require_runnable(&grant, &request.context)?;
                self.admit(grant, request.context, call.clone(), caller, key);
                Ok(())
            });
            match admitted {
                Ok(()) => reply.succeeded.push(id),
                Err(exception) => {
                    tracing::warn!("refused {id}: {:?}", exception.message);
                    reply.failed.push(failure(id, exception));
                }
            }
        }
        // The launches are already under way; only the answer waits for the disk.
        if let Err(error) = self.node.store().sync().await {
            let message = format!("the node cannot record the container: {error:#}");
            for id in std::mem::take(&mut reply.succeeded) {
                self.stop(id, Outcome::new(exit_status::ABORTED, &message));
                reply.failed.push(failure(id, refusal(&message)));
            }
        }
        Ok(reply)
    }

    async fn update_containers(
        &self,
        caller: &Caller,
        Tokens { tokens }: Tokens,
    ) -> Result<Verdicts, Exception> {
        let (rm_identifier, mut reply) = (self.registered().await?, Verdicts::default());
        for token in tokens {
            let grant = self.with(|ledger| ledger.keys.verify(&token, &self.id))?;
            let id = grant.id;
            let updated = async {
                require_owner(caller, id)?;
                gate::require_current(&grant, rm_identifier, now_ms())?;
                self.update(grant).await.map_err(refusal)
            };
            match updated.await {
                Ok(()) => reply.succeeded.push(id),
                Err(exception) => reply.failed.push(failure(id, exception)),
            }
        }
        Ok(reply)
    }

    /// The methods that act on one container and answer nothing.
    fn change_container(self: &Arc<Self>, caller: &Caller, call: &Call) -> Result<(), Exception> {
        let own = |id| self.container_status(caller, id).map(|_| id);
        let changed = match call.method.as_str() {
            "signalToContainer" => {
                let request: SignalRequest = call.request()?;
                own(request.id)?;
                self.signal(request)
            }
            "localize" => {
                let LocalizeRequest { id, resources } = call.request()?;
                let context = LaunchContext {
                    resources,
                    ..Default::default()
                };
                gate::require_supported(&context, false)?;
                self.localize(own(id)?, context)
            }
            "reInitializeContainer" => {
                let ReinitializeRequest {
                    id,
                    context,
                    commit,
                } = call.request()?;
                gate::require_supported(&context, self.shuffle_port.is_some())?;
                self.reinitialize(own(id)?, context, commit)
            }
            "restartContainer" => self.relaunch(own(call.request()?)?, Ok),
            "rollbackLastReInitialization" => self.relaunch(own(call.request()?)?, |now| {
                let current = now.previous.context("Nothing to rollback to !!")?;
                Ok(Contexts {
                    current,
                    previous: None,
                })
            }),
            "commitLastReInitialization" => self.commit(own(call.request()?)?),
            method => {
                return Err(Exception::no_such_method(format!(
                    "there is no method {method:.80}"
                )));
            }
        };
        changed.map_err(refusal)
    }

    async fn registered(&self) -> Result<i64, Exception> {
        let mut identifier = self.rm_identifier.subscribe();
        let _ = tokio::time::timeout(REGISTRATION_WAIT, identifier.wait_for(Option::is_some)).await;
        let known = *identifier.borrow();
        known.ok_or_else(|| {
            yarn_exception(
                "NMNotYetReadyException",
                "this node is not registered with the ResourceManager",
            )
        })
    }

    /// Whether this very call has started the container already. Any other use of its token is a replay.
    fn is_repeat(&self, id: ContainerId, call: &str) -> Result<bool, Exception> {
        self.with(|ledger| match ledger.containers.get(&id) {
            Some(entry) if entry.call == call => Ok(true),
            None if !ledger.is_spent(id) => Ok(false),
            _ => Err(refusal(format!(
                "Unauthorized request to start container. Attempt to relaunch the same container with id {id}."
            ))),
        })
    }

    fn require_runnable(&self, grant: &Grant, context: &LaunchContext) -> Result<(), Exception> {
        if self.login.is_none() && !self.settings.admits_name(&grant.submitter) {
            return Err(refusal(format!(
                "the user name {:?} does not match yarn.nodemanager.linux-container-executor.nonsecure-mode.user-pattern",
                grant.submitter
            )));
        }
        gate::require_supported(context, self.shuffle_port.is_some())
    }

    fn admit(
        self: &Arc<Self>,
        grant: Grant,
        context: LaunchContext,
        call: String,
        caller: &Caller,
        key: &MasterKey,
    ) {
        let (id, context) = (grant.id, Packed(context));
        // The ResourceManager lets no node offer nothing, so an emptied one still gets a grant or
        // two before it has left. Running them would never let the drain finish, unless their
        // application's map outputs hold the node anyway.
        let leaving = self.is_emptied()
            && self.with(|ledger| {
                ledger
                    .apps
                    .get(&id.app())
                    .is_none_or(|app| app.shuffle_secret.is_none())
            });
        match self
            .try_with(|ledger| ledger.admit(grant, &context, call, caller.attempt.number, key))
            .1
        {
            Err(error) => self.finish(id, Outcome::new(exit_status::ABORTED, format!("{error:#}"))),
            Ok(()) if leaving => self.finish(
                id,
                Outcome::new(exit_status::ABORTED, "The node is draining."),
            ),
            Ok(()) => self.follow(id, Some(context.0)),
        }
    }

    fn stop_container(&self, caller: &Caller, id: ContainerId) -> Result<ContainerId, Exception> {
        require_owner(caller, id)?;
        if !self.with(|ledger| ledger.is_spent(id)) {
            self.container_status(caller, id)?;
            self.stop(
                id,
                Outcome::new(
                    exit_status::KILLED_BY_MASTER,
                    "Container killed by the ApplicationMaster.",
                ),
            );
        }
        Ok(id)
    }

    fn container_status(
        &self,
        caller: &Caller,
        id: ContainerId,
    ) -> Result<ContainerStatus, Exception> {
        require_owner(caller, id)?;
        self.with(|ledger| match ledger.containers.get(&id) {
            Some(entry) => Ok(entry.status()),
            None if ledger.is_spent(id) => Err(refusal(format!(
                "Container {id} was recently stopped on node manager."
            ))),
            None => Err(refusal(format!(
                "Container {id} is not handled by this NodeManager"
            ))),
        })
    }
}
