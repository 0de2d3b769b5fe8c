//! What every call on a run goes through: the check of its caller and its incarnation, retry
//! bookkeeping and the log. Services reach runs in no other way.

use std::sync::Arc;
use std::time::SystemTime;

use tokio::sync::Semaphore;
use tonic::{Response, Status};
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use super::access::Role;
use super::committer::{Committer, Lane, Pace, awaited};
use super::hosts::{Hosts, Place};
use super::origin::Origin;
use crate::bank::machine::{Bank, CallId, Page, PageRequest, RunTransaction};
use crate::bank::store::View;
use crate::base::error::{Result, error};
use crate::base::{blocking, entropy};
use crate::model::RunInfo;
use crate::wire::{Reply, Request};

/// Each holds a copy of a run in memory. Others wait their turn.
const INSPECTIONS_AT_ONCE: usize = 2;

pub type Answer<A> = Result<Response<A>, Status>;

/// The part of a call that is its own. The reply's incarnation is filled in afterwards.
pub trait Command<Q: Request>:
    FnOnce(&mut RunTransaction, Q) -> Result<Q::Reply> + Send + 'static
{
}
impl<Q: Request, F: FnOnce(&mut RunTransaction, Q) -> Result<Q::Reply> + Send + 'static> Command<Q>
    for F
{
}

pub trait Job<T>: FnOnce(&mut RunTransaction) -> Result<T> + Send + 'static {}
impl<T, F: FnOnce(&mut RunTransaction) -> Result<T> + Send + 'static> Job<T> for F {}

#[derive(Clone)]
pub struct Calls {
    hosts: Arc<dyn Hosts>,
    inspections: Arc<Semaphore>,
}

/// One caller's way to the runs.
#[derive(Clone)]
pub struct Call {
    calls: Calls,
    pub origin: Arc<Origin>,
}

impl Calls {
    pub fn new(hosts: Arc<dyn Hosts>) -> Self {
        Self { hosts, inspections: Semaphore::new(INSPECTIONS_AT_ONCE).into() }
    }

    pub fn accept<T>(&self, request: tonic::Request<T>) -> (Call, T) {
        let origin = Origin::of(request.extensions()).clone();
        (Call { calls: self.clone(), origin }, request.into_inner())
    }

    pub async fn unary<Q: Request>(
        &self,
        request: tonic::Request<Q>,
        command: impl Command<Q>,
    ) -> Answer<Q::Reply> {
        let (call, request) = self.accept(request);
        Ok(Response::new(call.command(Pace::Slow, request, command).await?))
    }
}

impl Call {
    pub async fn locate(&self, run: &str) -> Result<Place> {
        self.calls.hosts.locate_for(&self.origin, run).await
    }

    pub async fn command<Q: Request>(
        &self,
        pace: Pace,
        request: Q,
        command: impl Command<Q>,
    ) -> Result<Q::Reply> {
        let (committer, (deliver, reply)) = (self.committer(request.run()).await?, awaited());
        self.submit(&committer, pace, request, command, deliver);
        reply.await
    }

    /// Queues the call behind all earlier ones at the place that [`locate`](Self::locate) gave.
    pub fn submit<Q: Request>(
        &self,
        committer: &Committer,
        pace: Pace,
        request: Q,
        command: impl Command<Q>,
        deliver: impl FnOnce(Result<Q::Reply>) + Send + 'static,
    ) {
        let call_id = request.call_id().map(|id| CallId {
            session: id.session,
            lane: id.lane,
            sequence: id.sequence,
            fingerprint: xxh3_64_with_seed(&request.encode_to_vec(), xxh3_64(Q::METHOD.as_bytes())),
        });
        let role = self.origin.principal.role;
        let mut notable =
            request.subject().map(|subject| self.notable(Q::METHOD, request.run(), subject));
        let lane = Lane::of(request.run());
        let job = move |bank: &mut Bank| {
            let (incarnation, mut done) = (request.incarnation(), None);
            let outcome = bank.run(request.run()).and_then(|mut run| {
                // A retry that is answered from its receipt does not get here, and is not logged.
                let command = |run: &mut RunTransaction| {
                    let mut reply = command(run, request)?;
                    reply.set_incarnation(run.incarnation()?);
                    done = notable.take();
                    Ok(reply)
                };
                as_role(&mut run, role, |run| match call_id {
                    Some(id) => run.command_once(id, incarnation, command),
                    None => run.command(incarnation, command),
                })
            });
            (outcome, done)
        };
        committer.submit(lane, pace, job, |durable| {
            deliver(durable.and_then(|((outcome, done), _)| {
                done.into_iter().for_each(|log| log());
                outcome
            }));
        });
    }

    /// For a step of a call that has no receipt of its own.
    pub async fn on_run<T: Send + 'static>(
        &self,
        pace: Pace,
        run: &str,
        job: impl Job<T>,
    ) -> Result<T> {
        let (committer, name, role) =
            (self.committer(run).await?, run.to_owned(), self.origin.principal.role);
        committer
            .run(Lane::of(run), pace, move |bank| as_role(&mut bank.run(&name)?, role, job))
            .await
    }

    /// Runs `job` on the run as it is now, while other calls go on. What it writes is discarded.
    pub async fn inspect<T: Send + 'static>(&self, run: &str, job: impl Job<T>) -> Result<T> {
        let Calls { hosts, inspections } = &self.calls;
        let name = hosts.admit(&self.origin, run)?.to_owned();
        let turn = inspections.clone().acquire_owned().await;
        let outcome = read(hosts.view(&name).await?, move |bank| {
            let _turn = turn;
            job(&mut bank.run(&name)?)
        });
        match outcome.await? {
            Ok(outcome) => outcome,
            Err(damage) => {
                hosts.report_damage(damage.clone()).await;
                Err(damage)
            }
        }
    }

    /// Lists only the caller's own runs.
    pub async fn list_runs(&self, request: PageRequest) -> Result<Page<RunInfo>> {
        let catalog = self.calls.hosts.catalog().await?;
        let principal = self.origin.principal.clone();
        read(catalog, move |bank| bank.list_runs(&request, |run| principal.may_reach(run)))
            .await??
    }

    /// Returns what logs a call that has rewound or discarded state.
    pub fn notable(
        &self,
        method: &'static str,
        run: &str,
        subject: String,
    ) -> impl FnOnce() + Send + use<> {
        let origin = self.origin.clone();
        // A call that named another lease than ours has been refused.
        let client = origin.route.lease.and(origin.route.client);
        let run = origin.principal.check_run(run).unwrap_or_default().to_owned();
        move || {
            let (who, peer) = (&origin.principal.name, origin.link.peer);
            let forwarded_for = client.map(tracing::field::display);
            tracing::info!(method, run, subject, who, %peer, forwarded_for, "done");
        }
    }

    async fn committer(&self, run: &str) -> Result<Committer> {
        match self.locate(run).await? {
            Place::Here(committer) => Ok(committer),
            Place::At(_) => Err(error!(Unavailable, "the run has moved to another server")),
        }
    }
}

fn as_role<T>(
    run: &mut RunTransaction,
    role: Role,
    step: impl FnOnce(&mut RunTransaction) -> Result<T>,
) -> Result<T> {
    if role == Role::Reader { run.read_only(step) } else { step(run) }
}

/// Gives the job's outcome, unless a record was unreadable.
async fn read<T: Send + 'static>(
    view: View,
    job: impl FnOnce(&mut Bank) -> T + Send + 'static,
) -> Result<Result<T>> {
    blocking::run(move || {
        let mut entropy = entropy::next_u64;
        let mut bank = Bank::new(&*view, SystemTime::now(), &mut entropy);
        let outcome = job(&mut bank);
        bank.into_changes().map(|_| outcome)
    })
    .await
}
