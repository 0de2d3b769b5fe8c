//! The task that keeps a block supplied, and gives the state back when the server asks.
//!
//! It follows the three rules in `lease.proto`. Its calls are retried for as long as the lease is
//! wanted, since only it knows where the holder has stopped.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use tokio::sync::{mpsc, oneshot};
use tokio::time::sleep;

use super::block::{Block, Moment};
use super::pace::Pace;
use crate::base::entropy;
use crate::base::error::{Error, ErrorKind, Result};
use crate::client::Generator;
use crate::client::background::Background;
use crate::client::caller::Caller;
use crate::model::Reservation;
use crate::wire::pb;

/// The part of a term that is used. The rest allows for a coarse clock, and for one that is slow.
const TRUSTED_PART: f64 = 0.9;

/// Dropping it tells the waiter to make an ordinary call.
pub type Answer = oneshot::Sender<Reservation>;

/// It is called once the state is back, or with the reason why it is not.
pub type Parting = Box<dyn FnOnce(Result<()>) + Send>;

pub enum Errand {
    /// The first lease, whose refusal the program is told of.
    Acquire(oneshot::Sender<Result<()>>),
    Reserve(Waiter),
    Release(Parting),
}

pub struct Waiter {
    pub count: u64,
    pub alignment: u32,
    pub answer: Answer,
}

#[derive(Default)]
pub struct Shared {
    pub block: Block,
    pub skipped: AtomicU64,
    is_declined: AtomicBool,
}

pub struct Keeper {
    caller: Arc<Caller>,
    generator: pb::GeneratorId,
    shared: Arc<Shared>,
    errands: mpsc::UnboundedReceiver<Errand>,
    first: Option<oneshot::Sender<Result<()>>>,
    waiters: VecDeque<Waiter>,
    parting: Option<Parting>,
    /// The last lease, until the server has heard of its end.
    stopped: Option<pb::LeaseEnd>,
    /// Why the server would not hear of an end, which it will then take for a death.
    refusal: Option<Error>,
    pace: Pace,
    /// The offsets that were taken from earlier leases.
    used: u64,
}

#[derive(Clone, Copy)]
struct Loan {
    id: u64,
    start: u64,
    term: Duration,
}

impl Shared {
    /// While it is, reservations need not bother the keeper.
    pub fn is_declined(&self) -> bool {
        self.is_declined.load(Relaxed)
    }
}

impl Keeper {
    pub fn start(
        generator: &Generator,
        background: Arc<Background>,
    ) -> (Arc<Shared>, mpsc::UnboundedSender<Errand>) {
        let (shared, (sender, errands)) = (Arc::<Shared>::default(), mpsc::unbounded_channel());
        let (first, waiters, parting, stopped, refusal, used) = Default::default();
        let keeper = Self {
            caller: Arc::new(generator.run.caller.over(background.connection.clone())),
            generator: generator.id().into(),
            shared: shared.clone(),
            errands,
            first,
            waiters,
            parting,
            stopped,
            refusal,
            pace: Pace::new(),
            used,
        };
        let (watched, patience) =
            (Arc::downgrade(&shared), generator.run.caller.connection.timeout);
        // Once the program has dropped the lease, a server that stays away is given up.
        let abandoned = async move {
            while watched.strong_count() > 1 {
                sleep(Duration::from_secs(10)).await;
            }
            sleep(patience).await;
        };
        background.connection.runtime.clone().spawn(async move {
            let _thread = background;
            tokio::select! {
                () = keeper.run() => {}
                () = abandoned => {}
            }
        });
        (shared, sender)
    }

    async fn run(mut self) {
        let mut is_in_use = false;
        while self.parting.is_none() {
            if is_in_use || self.first.is_some() || !self.waiters.is_empty() {
                is_in_use = match self.acquire().await {
                    Some(loan) => self.hold(loan).await,
                    None => false,
                };
            } else {
                self.give_back().await;
                self.take_errand().await;
            }
        }
        self.waiters.clear();
        self.give_back().await;
        self.caller.close().await;
        if let Some(done) = self.parting {
            done(self.refusal.map_or(Ok(()), Err));
        }
    }

    async fn take_errand(&mut self) {
        match self.errands.recv().await {
            Some(Errand::Acquire(answer)) => self.first = Some(answer),
            Some(Errand::Reserve(waiter)) => self.waiters.push_back(waiter),
            Some(Errand::Release(done)) => self.parting = Some(done),
            None => self.parting = Some(Box::new(drop)),
        }
    }

    /// Gives the last lease back and asks for the next, in one call.
    async fn acquire(&mut self) -> Option<Loan> {
        let (id, asked) = (entropy::next_u64().max(1), Moment::now());
        let request = pb::AcquireLeaseRequest {
            generator: Some(self.generator.clone()),
            lease: id,
            count: self.wanted(),
            previous: self.stopped,
            ..Default::default()
        };
        let outcome = self.caller.call(request).await.and_then(|reply| {
            self.settle(reply.skipped);
            Ok((reply.block.map(Reservation::try_from).transpose()?, reply))
        });
        let first = self.first.take();
        let tell = |outcome: Result<()>| _ = first.map(|it| it.send(outcome));
        match outcome {
            Ok((Some(block), reply)) => {
                let term = Duration::from_millis(reply.term_ms.into());
                self.shared.block.open(block.seed, block.offset);
                self.shared.block.extend(block.end(), deadline(asked, reply.term_ms));
                self.shared.block.set_low_water(block.offset + block.count / 2);
                tell(Ok(()));
                return Some(Loan { id, start: block.offset, term });
            }
            Ok((None, reply)) => {
                self.shared.is_declined.store(true, Relaxed);
                tell(Ok(()));
                self.sit_out(Duration::from_millis(reply.retry_after_ms.into())).await;
            }
            Err(cause) => {
                // After some errors, the call may have taken effect.
                self.give_back().await;
                self.stopped = Some(pb::LeaseEnd { lease: id, offset: None });
                self.give_back().await;
                tell(Err(cause));
                self.waiters.clear();
            }
        }
        None
    }

    /// Sends every waiter away, until it is time to ask again.
    async fn sit_out(&mut self, time: Duration) {
        let mut over = std::pin::pin!(sleep(time));
        while self.parting.is_none() {
            self.waiters.clear();
            tokio::select! {
                () = &mut over => break,
                () = self.take_errand() => {}
            }
        }
        self.shared.is_declined.store(false, Relaxed);
    }

    /// Keeps the lease until it has to end. Returns whether it has been used lately.
    async fn hold(&mut self, loan: Loan) -> bool {
        let (shared, caller) = (self.shared.clone(), self.caller.clone());
        let (block, mut renewals) = (&shared.block, FuturesUnordered::new());
        // One renewal waits for a recall, and another may be moving the mark.
        let (mut is_listening, mut is_extending) = (false, false);
        let mut positions = [loan.start; 2];
        while self.parting.is_none() {
            self.serve_waiters();
            if !std::mem::replace(&mut is_listening, true) {
                renewals.push(renew(&caller, loan.id, 0, loan.term / 3));
            }
            if !is_extending && (block.is_low() || !self.waiters.is_empty()) {
                is_extending = true;
                renewals.push(renew(&caller, loan.id, self.next_mark(loan), Duration::ZERO));
            }
            tokio::select! {
                biased;
                Some((has_waited, granted)) = renewals.next() => {
                    let Some((mark, deadline)) = granted else { break };
                    block.extend(mark, deadline);
                    if has_waited {
                        (is_listening, positions) = (false, [positions[1], block.position()]);
                    } else {
                        is_extending = false;
                    }
                }
                () = self.take_errand() => {}
                () = block.running_low.notified() => {}
            }
        }
        let offset = block.stop();
        self.used = self.used.wrapping_add(offset - loan.start);
        self.stopped = Some(pb::LeaseEnd { lease: loan.id, offset: Some(offset) });
        offset != positions[0]
    }

    fn serve_waiters(&mut self) {
        let block = &self.shared.block;
        while let Some(waiter) = self.waiters.pop_front() {
            if waiter.answer.is_closed() {
                continue;
            }
            match block.take(waiter.count, waiter.alignment) {
                Some(range) => _ = waiter.answer.send(range),
                // No mark will ever fit it, and the ordinary call says so.
                None if Reservation::place(0, block.position(), waiter.count, waiter.alignment)
                    .is_none() => {}
                None => return self.waiters.push_front(waiter),
            }
        }
    }

    fn next_mark(&mut self, loan: Loan) -> u64 {
        let position = self.shared.block.position();
        self.pace.resize(self.used.wrapping_add(position - loan.start), Instant::now());
        let mark = position.saturating_add(self.wanted());
        let low_water = if mark == u64::MAX { mark } else { mark - self.pace.block_size / 2 };
        self.shared.block.set_low_water(low_water);
        mark
    }

    /// What the waiters need, and a block more.
    fn wanted(&self) -> u64 {
        let needs = self.waiters.iter().map(|it| it.count + 2 * u64::from(it.alignment - 1));
        needs.fold(self.pace.block_size, u64::saturating_add)
    }

    async fn give_back(&mut self) {
        let Some(end) = self.stopped.take() else { return };
        match self
            .caller
            .call(pb::ReleaseLeaseRequest { end: Some(end), ..Default::default() })
            .await
        {
            Ok(reply) => self.settle(reply.skipped),
            // A restore has ended the lease, or it was never granted.
            Err(cause) if cause.kind() == ErrorKind::StaleIncarnation || end.offset.is_none() => {}
            Err(cause) => self.refusal = Some(cause.within("the lease was not given back")),
        }
    }

    fn settle(&mut self, skipped: u64) {
        self.stopped = None;
        self.shared.skipped.fetch_add(skipped, Relaxed);
    }
}

/// Returns whether it has waited, and the mark and the deadline unless the lease has to end.
async fn renew(
    caller: &Caller,
    lease: u64,
    mark: u64,
    wait: Duration,
) -> (bool, Option<(u64, Moment)>) {
    let (asked, wait_ms) = (Moment::now(), wait.as_millis() as u32);
    let reply =
        caller.call(pb::RenewLeaseRequest { lease, mark, wait_ms, ..Default::default() }).await;
    let granted = reply.ok().filter(|it| !it.recalled);
    (!wait.is_zero(), granted.map(|it| (it.mark, deadline(asked, it.term_ms))))
}

fn deadline(asked: Moment, term_ms: u32) -> Moment {
    asked.after(Duration::from_millis(term_ms.into()).mul_f64(TRUSTED_PART))
}
