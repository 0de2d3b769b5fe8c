//! What every call on a run goes through: the check of its caller and its incarnation, retry
//! bookkeeping, the recall of leases and the log. Services reach runs in no other way.

use std::sync::Arc;
use std::time::SystemTime;

use tokio::sync::Semaphore;
use tokio_util::sync::CancellationToken;
use tonic::{Response, Status};
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use super::access::Principal;
use super::attempt::{Attempt, Job, Outcome};
use super::committer::{Committer, Lane, Pace};
use super::hosts::{Hosts, Place};
use super::metrics::Metrics;
use super::origin::Origin;
use super::recalls::Recaller;
use crate::bank::machine::{Bank, CallId, RunTransaction};
use crate::bank::store::View;
use crate::base::error::{Result, error};
use crate::base::{blocking, entropy};
use crate::wire::{Reply, Request};

/// Each holds a copy of a run in memory. Others wait their turn.
const INSPECTIONS_AT_ONCE: usize = 2;

pub type Answer<A> = Result<Response<A>, Status>;

/// The part of a call that is its own. The reply's incarnation is filled in afterwards.
pub trait Command<Q: Request>:
    FnOnce(&mut RunTransaction, Q) -> Result<Q::Reply> + Clone + Send + 'static
{
}
impl<Q: Request, F: FnOnce(&mut RunTransaction, Q) -> Result<Q::Reply> + Clone + Send + 'static>
    Command<Q> for F
{
}

/// A reply, and whether the command has run. A retry that is answered from its receipt has not.
pub type Replied<Q> = (<Q as Request>::Reply, bool);

#[derive(Clone)]
pub struct Calls(Arc<Shared>);

struct Shared {
    hosts: Arc<dyn Hosts>,
    inspections: Arc<Semaphore>,
    stopping: CancellationToken,
    metrics: Arc<Metrics>,
}

/// What an inspection looks at.
pub enum Part {
    Generators,
    /// Stored snapshots and the audit, which no lease touches.
    Rest,
}

/// One caller's way to the runs.
#[derive(Clone)]
pub struct Call {
    calls: Calls,
    pub origin: Arc<Origin>,
}

impl Calls {
    pub fn new(hosts: Arc<dyn Hosts>, stopping: CancellationToken, metrics: Arc<Metrics>) -> Self {
        let inspections = Semaphore::new(INSPECTIONS_AT_ONCE).into();
        Self(Arc::new(Shared { hosts, inspections, stopping, metrics }))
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

    /// For a command whose time does not grow with its run. It spares two changes of thread.
    pub async fn quick<Q: Request>(
        &self,
        request: tonic::Request<Q>,
        command: impl Command<Q>,
    ) -> Answer<Q::Reply> {
        let (call, request) = self.accept(request);
        Ok(Response::new(call.command(Pace::Quick, request, command).await?))
    }
}

impl Call {
    pub async fn locate(&self, run: &str) -> Result<Place> {
        self.calls.0.hosts.locate_for(&self.origin, run).await
    }

    pub async fn command<Q: Request>(
        &self,
        pace: Pace,
        request: Q,
        command: impl Command<Q>,
    ) -> Result<Q::Reply> {
        self.command_at(&self.committer(request.run()).await?, pace, request, command).await
    }

    pub async fn command_at<Q: Request>(
        &self,
        committer: &Committer,
        pace: Pace,
        request: Q,
        command: impl Command<Q>,
    ) -> Result<Q::Reply> {
        let log = request.subject().map(|subject| self.notable(Q::METHOD, request.run(), subject));
        let outcome = self.attempt(pace, request, command).make_at(committer).await;
        let (reply, has_run) = self.see_through(committer, outcome).await?;
        log.into_iter().filter(|_| has_run).for_each(|log| log());
        Ok(reply)
    }

    /// Wraps a command in the checks and the bookkeeping that its request asks for.
    pub fn attempt<Q: Request, C: Command<Q>>(
        &self,
        pace: Pace,
        request: Q,
        command: C,
    ) -> Attempt<impl Job<Replied<Q>> + use<Q, C>> {
        let call_id = request.call_id().map(|id| CallId {
            session: id.session,
            lane: id.lane,
            sequence: id.sequence,
            fingerprint: xxh3_64_with_seed(&request.encode_to_vec(), xxh3_64(Q::METHOD.as_bytes())),
        });
        let run = request.run().to_owned();
        let job = move |run: &mut RunTransaction| {
            let (incarnation, mut has_run) = (request.incarnation(), false);
            let command = |run: &mut RunTransaction| {
                let mut reply = command(run, request)?;
                reply.set_incarnation(run.incarnation()?);
                has_run = true;
                Ok(reply)
            };
            let reply = match call_id {
                Some(id) => run.command_once(id, incarnation, command),
                None => run.command(incarnation, command),
            };
            Ok((reply?, has_run))
        };
        Attempt { run, origin: self.origin.clone(), pace, job }
    }

    /// Recalls leases and tries again, for as long as the job is blocked.
    pub async fn see_through<T: Send + 'static>(
        &self,
        committer: &Committer,
        mut outcome: Outcome<T, impl Job<T>>,
    ) -> Result<T> {
        let mut recaller = None;
        loop {
            let (leases, again) = match outcome {
                Outcome::Done(outcome) => return outcome,
                Outcome::Blocked(leases, again) => (leases, again),
            };
            let recaller =
                recaller.get_or_insert_with(|| Box::new(self.recaller(committer, &again.run)));
            // Boxed, or every call's future would carry room for this rare one.
            Box::pin(recaller.recall(leases)).await?;
            outcome = again.make_at(committer).await;
        }
    }

    /// For a step of a call that has no receipt of its own.
    pub async fn on_run<T: Send + 'static>(
        &self,
        pace: Pace,
        run: &str,
        job: impl Job<T>,
    ) -> Result<T> {
        let committer = self.committer(run).await?;
        let attempt = Attempt { run: run.to_owned(), origin: self.origin.clone(), pace, job };
        self.see_through(&committer, attempt.make_at(&committer).await).await
    }

    /// Runs `job` on the run as it is now, while other calls go on. What it writes is discarded. A
    /// job that looks at generators must say so, and then finds none of them lent.
    pub async fn inspect<T: Send + 'static>(
        &self,
        run: &str,
        looks_at: Part,
        job: impl Job<T>,
    ) -> Result<T> {
        let Shared { hosts, inspections, .. } = &*self.calls.0;
        let name = hosts.admit(&self.origin, run)?.to_owned();
        let turn = inspections.clone().acquire_owned().await;
        let view = match looks_at {
            Part::Generators => self.view_without_leases(&name).await?,
            Part::Rest => hosts.view(&name).await?,
        };
        let outcome = read(view, move |bank| {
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

    /// The run's records as they are now, with any lent state at its mark.
    pub async fn view(&self, run: &str) -> Result<View> {
        let hosts = &self.calls.0.hosts;
        hosts.view(hosts.admit(&self.origin, run)?).await
    }

    /// Holders wait only until the view is taken, and not while it is read.
    async fn view_without_leases(&self, run: &str) -> Result<View> {
        let committer = self.committer(run).await?;
        let mut recaller = self.recaller(&committer, run);
        loop {
            let view = committer.view(Lane::of(run)).await?;
            let leases = Bank::new(&*view, SystemTime::now(), &mut || 0).run(run)?.leases()?;
            if leases.is_empty() {
                return Ok(view);
            }
            drop(view);
            recaller.recall(leases).await?;
        }
    }

    fn recaller(&self, committer: &Committer, run: &str) -> Recaller {
        let Shared { stopping, metrics, .. } = &*self.calls.0;
        Recaller::new(committer.clone(), run.to_owned(), stopping.clone(), metrics.clone())
    }

    /// Runs `job` on the catalog. It must list only the runs that the principal may reach.
    pub async fn list<T: Send + 'static>(
        &self,
        job: impl FnOnce(&mut Bank, &Principal) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let (catalog, principal) = (self.hosts().catalog().await?, self.origin.principal.clone());
        read(catalog, move |bank| job(bank, &principal)).await??
    }

    pub fn hosts(&self) -> &dyn Hosts {
        &*self.calls.0.hosts
    }

    /// Returns what logs a call that has rewound or discarded state.
    pub fn notable(
        &self,
        method: &'static str,
        run: &str,
        subject: String,
    ) -> impl FnOnce() + Send + use<> {
        let origin = self.origin.clone();
        let client = origin.route.forwarded_for();
        let run = origin.principal.check_run(run).unwrap_or_default().to_owned();
        move || {
            let (who, peer) = (&origin.principal.name, origin.link.peer);
            let forwarded_for = client.map(tracing::field::display);
            tracing::info!(method, run, subject, who, %peer, forwarded_for, "done");
        }
    }

    pub async fn committer(&self, run: &str) -> Result<Committer> {
        match self.locate(run).await? {
            Place::Here(committer) => Ok(committer),
            Place::At(_) => Err(error!(Unavailable, "the run has moved to another server")),
        }
    }
}

/// Gives the job's outcome, unless a record was unreadable.
pub async fn read<T: Send + 'static>(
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
