//! Reserving from memory, on a state that the server has lent.

mod block;
mod keeper;
mod pace;

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;
use std::{fmt, mem};

use forkguard::atfork::Guard;
use futures_util::future::BoxFuture;
use keeper::{Answer, Errand, Keeper, Shared};
use tokio::sync::{mpsc, oneshot};
use tokio::time::timeout;

use super::Generator;
use super::background::Background;
use crate::base::error::{Result, ensure, error};
use crate::model::{Reservation, Reserve};

/// A larger range is reserved with an ordinary call, so that blocks stay far from 2^64.
const LARGEST_COUNT: u64 = 1 << 40;
/// How long dropping a lease may block.
const PARTING: Duration = Duration::from_secs(1);

/// A generator's state on loan from the server, from [`Generator::lease`].
///
/// It gives just the offsets that [`Generator::reserve`] would have given, and mostly without a
/// call. When anyone else needs the state, a thread of the client's gives it back, and takes it
/// again afterwards. While several want one state, reservations are ordinary calls.
///
/// Clones share the lease. Dropping the last gives it back, and blocks for up to a second. A holder
/// that dies, or that cannot answer for three seconds while someone needs the state, skips the
/// offsets that it had been lent and had not used.
///
/// ```no_run
/// # async fn launch(generator: seedbank::Generator) -> seedbank::Result<()> {
/// let lease = generator.lease().await?;
/// let range = lease.reserve(seedbank::Reserve::new(1024).alignment(4)).await?;
/// lease.release().await
/// # }
/// ```
#[derive(Clone)]
pub struct Lease(Arc<Holder>);

struct Holder {
    generator: Generator,
    shared: Arc<Shared>,
    errands: mpsc::UnboundedSender<Errand>,
    process: Guard,
}

impl Lease {
    pub(super) async fn acquire(generator: Generator) -> Result<Self> {
        let background = Background::of(&generator.run.caller.connection).await?;
        let process =
            Guard::try_new().map_err(|cause| error!(Io, "cannot watch for forks: {cause}"))?;
        let (shared, errands) = Keeper::start(&generator, background);
        let lease = Self(Arc::new(Holder { generator, shared, errands, process }));
        lease.ask(Errand::Acquire).await?.transpose()?;
        Ok(lease)
    }

    /// Takes the next offsets. It waits only when the block has run out or the state is away.
    ///
    /// A request with a key or with `seed_bits` is an ordinary call, which recalls the lease.
    #[inline]
    pub async fn reserve(&self, request: impl Into<Reserve>) -> Result<Reservation> {
        let request = request.into();
        match self.try_reserve(&request) {
            Some(range) => Ok(range),
            None => self.out_of_line(request).await,
        }
    }

    /// Takes the next offsets if that needs no waiting. If it gives none, call
    /// [`reserve`](Self::reserve). It needs no runtime.
    #[inline]
    pub fn try_reserve(&self, request: &Reserve) -> Option<Reservation> {
        if !suits_a_block(request) || self.is_inherited() {
            return None;
        }
        self.0.shared.block.take(request.count, request.alignment)
    }

    /// Gives the state back, and waits until the server has stored its offset. Later reservations
    /// are ordinary calls.
    pub async fn release(&self) -> Result<()> {
        self.check_process()?;
        let parting = |done: oneshot::Sender<_>| Errand::Release(Box::new(|it| _ = done.send(it)));
        self.ask(parting).await?.unwrap_or(Ok(()))
    }

    /// How many offsets have been skipped because this holder answered a recall too late.
    #[inline]
    pub fn skipped(&self) -> u64 {
        self.0.shared.skipped.load(Relaxed)
    }

    /// Whether this is a forked child of the process that took the lease, and so has no share in it.
    #[inline]
    pub fn is_inherited(&self) -> bool {
        self.0.process.clone().detected_fork()
    }

    /// Keeps the rare case out of the code and the future of every reservation.
    #[cold]
    #[inline(never)]
    fn out_of_line(&self, request: Reserve) -> BoxFuture<'_, Result<Reservation>> {
        Box::pin(self.reserve_slowly(request))
    }

    async fn reserve_slowly(&self, request: Reserve) -> Result<Reservation> {
        self.check_process()?;
        if suits_a_block(&request) && !self.0.shared.is_declined() {
            let Reserve { count, alignment, .. } = request;
            let waiting =
                |answer: Answer| Errand::Reserve(keeper::Waiter { count, alignment, answer });
            if let Some(range) = self.ask(waiting).await? {
                return Ok(range);
            }
        }
        // Whatever has kept the keeper from serving it, this call finds too, and reports.
        self.0.generator.reserve(request).await
    }

    /// Returns nothing if the keeper has no answer, or has ended.
    async fn ask<T>(&self, errand: impl FnOnce(oneshot::Sender<T>) -> Errand) -> Result<Option<T>> {
        let (answer, answered) = oneshot::channel();
        _ = self.0.errands.send(errand(answer));
        let connection = &self.0.generator.run.caller.connection;
        let answered = timeout(connection.timeout, answered).await;
        answered.map(Result::ok).map_err(|_| connection.no_answer("about a lease"))
    }

    fn check_process(&self) -> Result<()> {
        ensure!(
            !self.is_inherited(),
            InvalidArgument,
            "the lease belongs to the process that this one was forked from; connect anew"
        );
        Ok(())
    }
}

#[inline]
fn suits_a_block(request: &Reserve) -> bool {
    matches!(
        request,
        Reserve { count: 1..=LARGEST_COUNT, key: None, existing_only: false, seed_bits: None, .. }
    )
}

impl Drop for Lease {
    fn drop(&mut self) {
        // The threads that it would wait for, and the locks that they held, are the parent's.
        if self.is_inherited() {
            mem::forget(self.0.clone());
        }
    }
}

impl Drop for Holder {
    fn drop(&mut self) {
        let (done, parted) = std::sync::mpsc::channel();
        _ = self.errands.send(Errand::Release(Box::new(move |it| _ = done.send(it))));
        _ = parted.recv_timeout(PARTING);
    }
}

impl fmt::Debug for Lease {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Lease").field(self.0.generator.id()).finish()
    }
}
