//! Group commit. One task owns the store. It applies every job that is waiting, makes their
//! changes durable together, and only then releases their replies, those of reads included.

mod inbox;
mod lanes;
#[cfg(test)]
mod tests;
mod worker;

use std::marker::PhantomData;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

pub use lanes::Lane;
use lanes::Sequel;
use prometheus_client::metrics::gauge::Gauge;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc, oneshot};
use tokio::time::sleep;
use worker::Worker;

use super::metrics::Metrics;
use super::recalls::Recalls;
use crate::bank::machine::Bank;
use crate::bank::store::staging::Step;
use crate::bank::store::{Store, View};
use crate::base::error::{Error, ErrorKind, Result, error};
use crate::base::limits::QUEUED_COMMANDS;

/// A group takes no more jobs once they have run this long.
const GROUP_TIME: Duration = Duration::from_millis(10);
const SWEEP_EVERY: Duration = Duration::from_secs(300);

#[derive(Clone, Copy, PartialEq)]
pub enum Pace {
    /// Takes microseconds, and so is applied on a thread that also serves connections.
    Quick,
    /// May take time in proportion to its run.
    Slow,
}

impl Pace {
    /// Of a job that makes this many reservations or draws.
    pub fn of_length(length: usize) -> Self {
        if length <= 1024 { Self::Quick } else { Self::Slow }
    }
}

/// Applies a command, and returns what releases its reply.
type Apply = Box<dyn FnOnce(&mut Bank) -> Release + Send>;
type Release = Box<dyn FnOnce(&dyn Fn() -> View) + Send>;

/// What a job gave, and a way to see the records that it left.
type Durable<'a, A> = Result<(A, &'a dyn Fn() -> View)>;

/// Calls `finish`, even if the job is dropped.
struct Promise<A, F: FnOnce(Durable<A>)> {
    finish: Option<F>,
    ending: Ending,
    of: PhantomData<A>,
}

enum Task {
    Apply(Job),
    /// From a lane that is aside.
    Step(Step, Sequel),
    Tidy,
    /// With the failure that calls for it, if any.
    Stop(Result<()>),
}

struct Job {
    lane: Lane,
    pace: Pace,
    apply: Apply,
    _place: Place,
}

/// A place in the queue, which a job keeps while it waits in a lane too.
struct Place {
    depth: Gauge,
    _permit: OwnedSemaphorePermit,
}

#[derive(Clone)]
pub struct Committer(Arc<Shared>);

struct Shared {
    queue: mpsc::UnboundedSender<Task>,
    places: Arc<Semaphore>,
    depth: Gauge,
    ending: Ending,
    recalls: Recalls,
}

/// Set before any reply is dropped, so that its caller can learn why.
type Ending = Arc<OnceLock<Result<()>>>;

impl Committer {
    pub fn start(store: impl Store, metrics: Arc<Metrics>) -> Self {
        let (depth, ending) = (metrics.queue_depth.clone(), Ending::default());
        let (worker, queue) = Worker::new(store, metrics);
        tokio::spawn(worker.run(ending.clone()));
        let places = Semaphore::new(QUEUED_COMMANDS).into();
        let recalls = Recalls::default();
        let committer = Self(Arc::new(Shared { queue, places, depth, ending, recalls }));
        tokio::spawn(committer.clone().forget_expired());
        committer
    }

    /// Takes a place in the queue, which fixes the job's order within its lane. The job may change
    /// only that lane's run. `finish` is called once: when the job is durable, or with the reason
    /// why it never will be.
    pub fn submit<A: Send + 'static>(
        &self,
        lane: Lane,
        pace: Pace,
        job: impl FnOnce(&mut Bank) -> A + Send + 'static,
        finish: impl FnOnce(Durable<A>) + Send + 'static,
    ) {
        let Shared { queue, places, depth, ending, .. } = &*self.0;
        let Some(_place) = Place::take(places, depth) else {
            return finish(Err(error!(
                Overloaded,
                "the limit of {QUEUED_COMMANDS} calls that wait for the store has been reached"
            )));
        };
        let promise = Promise { finish: Some(finish), ending: ending.clone(), of: PhantomData };
        let apply: Apply = Box::new(|bank| {
            let applied = job(bank);
            Box::new(|view| promise.keep(Ok((applied, view))))
        });
        _ = queue.send(Task::Apply(Job { lane, pace, apply, _place }));
    }

    pub fn run<T, J>(
        &self,
        lane: Lane,
        pace: Pace,
        job: J,
    ) -> impl Future<Output = Result<T>> + use<T, J>
    where
        T: Send + 'static,
        J: FnOnce(&mut Bank) -> Result<T> + Send + 'static,
    {
        let (deliver, reply) = awaited();
        self.submit(lane, pace, job, |durable| deliver(durable.and_then(|(outcome, _)| outcome)));
        reply
    }

    /// The run's records after every job that has been submitted for it so far. Of other runs, only
    /// what a list shows is sure to be whole.
    pub async fn view(&self, lane: Lane) -> Result<View> {
        let (deliver, reply) = awaited();
        self.submit(lane, Pace::Quick, |_| (), |durable| deliver(durable.map(|((), view)| view())));
        reply.await
    }

    pub fn recalls(&self) -> &Recalls {
        &self.0.recalls
    }

    /// Lets the store [look after its disk](Store::tidy).
    pub fn tidy(&self) {
        _ = self.0.queue.send(Task::Tidy);
    }

    /// Finishes the jobs before this request, and closes the store.
    pub async fn stop(&self) -> Result<()> {
        _ = self.0.queue.send(Task::Stop(Ok(())));
        self.stopped().await
    }

    /// Stops without closing the store, as for damage that was found through a view.
    pub fn fail(&self, cause: Error) {
        _ = self.0.queue.send(Task::Stop(Err(cause)));
    }

    /// How it ended, once it has let go of the store.
    pub async fn stopped(&self) -> Result<()> {
        self.0.queue.closed().await;
        self.0.ending.get().cloned().unwrap_or_else(|| Err(error!(Internal, "a command panicked")))
    }

    #[cfg(feature = "etcd")]
    pub fn is_running(&self) -> bool {
        self.0.ending.get().is_none() && !self.0.queue.is_closed()
    }

    /// Waits before the first sweep, so that callers who sat out a long outage can still retry.
    async fn forget_expired(self) {
        loop {
            tokio::select! {
                _ = self.stopped() => return,
                () = sleep(SWEEP_EVERY) => {}
            }
            // Whatever fails here is found again by the next sweep.
            let runs = self.run(Lane::NO_RUN, Pace::Slow, |bank| bank.names_with_expired()).await;
            for run in runs.unwrap_or_default() {
                let lane = Lane::of(&run);
                _ = self.run(lane, Pace::Slow, move |bank| bank.run(&run)?.forget_expired()).await;
            }
        }
    }
}

pub fn stopping() -> Error {
    error!(Unavailable, "the server is stopping")
}

/// Turns an outcome that is delivered into one that is awaited.
pub fn awaited<T>() -> (impl FnOnce(Result<T>), impl Future<Output = Result<T>>) {
    let (send, outcome) = oneshot::channel();
    (|it| _ = send.send(it), async { outcome.await.unwrap_or_else(|_| Err(stopping())) })
}

impl<A, F: FnOnce(Durable<A>)> Promise<A, F> {
    fn keep(mut self, durable: Durable<A>) {
        self.finish.take().expect("it is kept once")(durable);
    }
}

impl<A, F: FnOnce(Durable<A>)> Drop for Promise<A, F> {
    fn drop(&mut self) {
        let Some(finish) = self.finish.take() else { return };
        finish(Err(match self.ending.get() {
            Some(Err(cause)) if cause.kind() == ErrorKind::Unavailable => cause.clone(),
            Some(Err(_)) => error!(Unavailable, "the server's store has failed"),
            _ => stopping(),
        }));
    }
}

impl Task {
    fn joins_a_group(&self) -> bool {
        matches!(self, Self::Apply(_) | Self::Step(..))
    }
}

impl Place {
    fn take(places: &Arc<Semaphore>, depth: &Gauge) -> Option<Self> {
        let _permit = places.clone().try_acquire_owned().ok()?;
        depth.inc();
        Some(Self { depth: depth.clone(), _permit })
    }
}

impl Drop for Place {
    fn drop(&mut self) {
        self.depth.dec();
    }
}
