//! What every call on a run goes through: the incarnation check, retry bookkeeping and the log.

use tonic::{Response, Status};
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use super::committer::Committer;
use crate::error::Result;
use crate::run::{Bank, CallId, Run};
use crate::text::abridge;
use crate::wire::{Reply, Request};

/// Calls that rewind or discard state. They are logged at `info`, and the rest at `debug`.
const NOTABLE: [&str; 11] = [
    "ManualSeed",
    "Seed",
    "SetState",
    "ManualSeedAll",
    "SeedAll",
    "SetRngStateAll",
    "DeleteGenerator",
    "DeleteRun",
    "DeleteSnapshot",
    "RestoreSnapshot",
    "ImportSnapshot",
];

pub type Answer<A> = Result<Response<A>, Status>;

/// The part of a call that is its own. The reply's incarnation is filled in afterwards.
pub trait Command<Q: Request>: FnOnce(&mut Run, Q) -> Result<Q::Reply> + Send + 'static {}
impl<Q: Request, F: FnOnce(&mut Run, Q) -> Result<Q::Reply> + Send + 'static> Command<Q> for F {}

#[derive(Clone)]
pub struct Calls {
    pub committer: Committer,
}

impl Calls {
    pub fn new(committer: Committer) -> Self {
        Self { committer }
    }

    pub async fn unary<Q: Request>(
        &self,
        request: tonic::Request<Q>,
        command: impl Command<Q>,
    ) -> Answer<Q::Reply> {
        Ok(Response::new(self.submit(request.into_inner(), command).await.await?))
    }

    /// Queues the call behind all earlier ones, and returns its future reply.
    pub async fn submit<Q: Request, F: Command<Q>>(
        &self,
        request: Q,
        command: F,
    ) -> impl Future<Output = Result<Q::Reply>> + use<Q, F> {
        let call_id = request.call_id().map(|id| CallId {
            session: id.session,
            lane: id.lane,
            sequence: id.sequence,
            fingerprint: xxh3_64_with_seed(&request.encode_to_vec(), xxh3_64(Q::METHOD.as_bytes())),
        });
        let run = abridge(request.run()).into_owned();
        let reply = self.committer.submit(move |bank| apply(bank, request, call_id, command)).await;
        async move {
            let outcome = reply.await;
            log(Q::METHOD, &run, &outcome);
            outcome
        }
    }
}

fn apply<Q: Request>(
    bank: &mut Bank,
    request: Q,
    call_id: Option<CallId>,
    command: impl Command<Q>,
) -> Result<Q::Reply> {
    let mut run = bank.run(request.run())?;
    let incarnation = request.incarnation();
    let command = |run: &mut Run| {
        let mut reply = command(run, request)?;
        reply.set_incarnation(run.incarnation()?);
        Ok(reply)
    };
    match call_id {
        Some(id) => run.command_once(id, incarnation, command),
        None => run.command(incarnation, command),
    }
}

fn log<A>(method: &str, run: &str, outcome: &Result<A>) {
    match outcome {
        Ok(_) if NOTABLE.contains(&method) => tracing::info!(method, run, "done"),
        Ok(_) => tracing::debug!(method, run, "done"),
        Err(cause) => {
            tracing::debug!(method, run, reason = cause.kind().reason(), %cause, "refused")
        }
    }
}
