//! Getting lent states back for a call that needs them.
//!
//! 1. A holder counts its term from before it asked for it, and is granted none once its lease is
//!    recalled. So one term after the recall it has stopped, whatever became of the messages.
//! 2. A recall, its wait and the expiry all belong to one committer, which proves at each commit that
//!    it still owns the run. So a restart or a failover gives the holder a whole term to come back.

use std::collections::HashMap;
use std::hash::Hash;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use futures_util::future::join_all;
use itertools::Itertools;
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;

use super::committer::{Committer, Lane, Pace, stopping};
use super::metrics::Metrics;
use crate::bank::machine::{Bank, Expired};
use crate::base::error::{Result, error};
use crate::base::limits::LEASE_TERM;

/// How long holders that have answered wait for one that has not. It doubles each time that this
/// has made a call recall them again, so every call gets its turn.
const FIRST_PATIENCE: Duration = Duration::from_millis(25);
const MOST_DOUBLINGS: u32 = 8;
/// The term is waited out in this many parts, so that a pause of the server uses up only one.
const TERM_PARTS: u32 = 30;

/// What the calls at one committer tell each other about leases.
#[derive(Default)]
pub struct Recalls {
    news: InUse<(Lane, u64), News>,
    gates: InUse<Lane, Gate>,
}

/// What has happened to one lease since someone began to listen.
#[derive(Default)]
pub struct News {
    pub recalled: CancellationToken,
    /// Cancelled once the end is durable.
    pub ended: CancellationToken,
}

/// Keeps a run's states from being lent again until the calls that hold it have had them.
#[derive(Default)]
pub struct Gate {
    opened: CancellationToken,
    doublings: AtomicU32,
}

/// Gets one call the states that it needs, in as many rounds as it takes.
pub struct Recaller {
    errand: Errand,
    gate: Option<Arc<Gate>>,
    rounds: u32,
}

#[derive(Clone)]
struct Errand {
    committer: Committer,
    run: String,
    stopping: CancellationToken,
    metrics: Arc<Metrics>,
}

/// Values that last for as long as someone holds them.
struct InUse<K, V>(Mutex<HashMap<K, Weak<V>>>);

impl Recalls {
    /// Take it before asking the committer about the lease, or a recall could be missed.
    pub fn news(&self, run: &str, lease: u64) -> Arc<News> {
        self.news.get_or_make((Lane::of(run), lease))
    }

    /// Lets the calls that have recalled leases of the run go first.
    pub async fn give_way(&self, run: &str) {
        let gate = self.gates.get(&Lane::of(run));
        let terms = gate.map(|it| (it.opened.clone(), it.doublings.load(Relaxed)));
        if let Some((opened, doublings)) = terms {
            _ = timeout(FIRST_PATIENCE * (1 << doublings), opened.cancelled()).await;
        }
    }
}

impl Drop for Gate {
    fn drop(&mut self) {
        self.opened.cancel();
    }
}

impl Recaller {
    pub fn new(
        committer: Committer,
        run: String,
        stopping: CancellationToken,
        metrics: Arc<Metrics>,
    ) -> Self {
        Self { errand: Errand { committer, run, stopping, metrics }, gate: None, rounds: 0 }
    }

    /// Completes once all of `leases` have ended. New ones are put off until this is dropped.
    pub async fn recall(&mut self, leases: Vec<u64>) -> Result<()> {
        if leases.is_empty() {
            return Ok(());
        }
        let Errand { committer, run, .. } = &self.errand;
        let gates = &committer.recalls().gates;
        let gate = self.gate.get_or_insert_with(|| gates.get_or_make(Lane::of(run)));
        gate.doublings.fetch_max(self.rounds.min(MOST_DOUBLINGS), Relaxed);
        self.rounds += 1;
        // In a task of its own, so that a dead holder's lease ends even if every caller hangs up.
        let ending = tokio::spawn(self.errand.clone().end(leases));
        ending.await.map_err(|cause| error!(Internal, "{cause}"))?
    }
}

impl Errand {
    async fn end(self, leases: Vec<u64>) -> Result<()> {
        let recalls = self.committer.recalls();
        let news = leases.iter().map(|&lease| recalls.news(&self.run, lease)).collect_vec();
        let untold = news.iter().filter(|it| !it.recalled.is_cancelled());
        self.metrics.recalls.inc_by(untold.map(|it| it.recalled.cancel()).count() as u64);

        // One may have ended before anyone was listening.
        let are_leased =
            self.with_each(leases.clone(), |bank, run, it| bank.run(run)?.is_leased(it));
        let live = news.iter().zip(are_leased.await?).filter(|(_, is_leased)| *is_leased);
        tokio::select! {
            biased;
            _ = join_all(live.map(|(it, _)| it.ended.cancelled())) => return Ok(()),
            // Holders cannot reach a server that is stopping, and will answer the next one.
            () = self.stopping.cancelled() => return Err(stopping()),
            () = wait_out_the_term() => {}
        }
        let expired = self.with_each(leases, |bank, run, it| bank.run(run)?.expire(it)).await?;
        for Expired { generator, mark } in expired.into_iter().flatten() {
            self.metrics.expired_leases.inc();
            tracing::warn!(
                run = self.run,
                %generator,
                mark,
                "a lease's holder has not answered, so the state goes on from the mark"
            );
        }
        news.iter().for_each(|it| it.ended.cancel());
        Ok(())
    }

    async fn with_each<T: Send + 'static>(
        &self,
        leases: Vec<u64>,
        step: fn(&mut Bank, &str, u64) -> Result<T>,
    ) -> Result<Vec<T>> {
        let run = self.run.clone();
        let job = move |bank: &mut Bank| leases.iter().map(|&it| step(bank, &run, it)).collect();
        self.committer.run(Lane::of(&self.run), Pace::Quick, job).await
    }
}

async fn wait_out_the_term() {
    for _ in 0..TERM_PARTS {
        sleep(LEASE_TERM / TERM_PARTS).await;
    }
}

impl<K, V> Default for InUse<K, V> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<K: Eq + Hash, V: Default> InUse<K, V> {
    fn get(&self, key: &K) -> Option<Arc<V>> {
        self.0.lock().expect("no holder panics").get(key)?.upgrade()
    }

    fn get_or_make(&self, key: K) -> Arc<V> {
        let mut all = self.0.lock().expect("no holder panics");
        if all.len() == all.capacity() {
            all.retain(|_, it| it.strong_count() > 0);
            let kept = all.len();
            all.reserve(kept);
        }
        let entry = all.entry(key).or_default();
        entry.upgrade().unwrap_or_else(|| {
            let made = Arc::default();
            *entry = Arc::downgrade(&made);
            made
        })
    }
}
