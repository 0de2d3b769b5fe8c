//! Where this server takes each run to be, and the runs that it owns.

use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::future::join_all;
use tokio::time::sleep;

use super::Cluster;
use crate::bank::store::etcd::{Claim, RunStore};
use crate::base::error::{Result, error};
use crate::base::limits::RUNS;
use crate::server::committer::Committer;
use crate::server::hosts::Place;
use crate::server::peer::Peer;

/// How long another server is taken to own a run before etcd is asked again.
const TRUST: Duration = Duration::from_secs(1);
/// The same once a call to it has failed, so that a crowd of retries shares one question.
const DOUBT: Duration = Duration::from_millis(25);
/// A run that nobody uses is let go of, which frees its memory and lets a new server have it. This
/// is longer than a committer waits before it first expires sessions.
const IDLE: Duration = Duration::from_secs(360);
/// The same while this server has more runs than there can be, most of them then mere names.
const IDLE_WHEN_CROWDED: Duration = Duration::from_secs(5);
const LOOK_EVERY: Duration = Duration::from_secs(1);

/// Locked while etcd is being asked, so that one question serves every call that is waiting.
pub type Entry = Arc<tokio::sync::Mutex<Option<Known>>>;

pub enum Known {
    Own { committer: Committer, lease: i64, last_used: Instant },
    Other { peer: Arc<Peer>, failures: u64, learned: Instant },
}

impl Cluster {
    pub(super) async fn place_of(&self, run: &str) -> Result<Place> {
        self.membership.standing()?;
        let entry = self.runs.entry(run.to_owned()).or_default().clone();
        let mut known = entry.lock_owned().await;
        let me = self.membership.standing()?;
        if let Some(place) = known.as_mut().and_then(|it| it.place(me.lease)) {
            return Ok(place);
        }
        let (cluster, run) = (self.clone(), run.to_owned());
        // In a task of its own, since loading a large run may outlast the caller's patience.
        let finding = tokio::spawn(async move {
            if let Some(Known::Own { committer, .. }) = known.take() {
                committer.fail(error!(Unavailable, "this server's lease has ended"));
            }
            let started = Instant::now();
            let (found, place) = match cluster.registry.claim(&run, &me).await? {
                Claim::Won(store) => {
                    tracing::info!(run, took = ?started.elapsed(), "owning");
                    let committer = cluster.serve(run, *store);
                    let (lease, last_used) = (me.lease, Instant::now());
                    let place = Place::Here(committer.clone());
                    (Known::Own { committer, lease, last_used }, place)
                }
                Claim::OwnedBy(server, alive_at) => {
                    let peer = cluster.membership.peer(&server, alive_at)?;
                    let (failures, learned) = (peer.failures(), Instant::now());
                    (Known::Other { peer: peer.clone(), failures, learned }, Place::At(peer))
                }
            };
            *known = Some(found);
            Ok(place)
        });
        finding.await.map_err(|cause| error!(Internal, "{cause}"))?
    }

    /// Without asking etcd, or giving the run an owner.
    pub(super) fn owned(&self, run: &str) -> Option<Committer> {
        let entry = self.runs.get(run)?.clone();
        match entry.try_lock().ok()?.as_mut()?.place(self.membership.lease())? {
            Place::Here(committer) => Some(committer),
            Place::At(_) => None,
        }
    }

    pub(super) async fn release_idle_runs(&self) {
        loop {
            sleep(LOOK_EVERY).await;
            let lease = self.membership.lease();
            let idle = if self.runs.len() > RUNS { IDLE_WHEN_CROWDED } else { IDLE };
            self.runs.retain(|_, entry| {
                // An entry that a call holds must stay the only one for its run.
                let Some(known) = Arc::get_mut(entry).map(|it| it.get_mut()) else { return true };
                match known {
                    Some(Known::Own { committer, lease: held, last_used }) => {
                        if *held == lease && committer.is_running() && last_used.elapsed() < idle {
                            return true;
                        }
                        let committer = committer.clone();
                        tokio::spawn(async move { committer.stop().await });
                        false
                    }
                    Some(Known::Other { learned, .. }) => learned.elapsed() < TRUST,
                    None => false,
                }
            });
        }
    }

    pub(super) async fn release_all(&self) {
        let entries: Vec<_> = self.runs.iter().map(|it| it.value().clone()).collect();
        let release = |entry: Entry| async move {
            if let Some(Known::Own { committer, .. }) = entry.lock().await.take() {
                _ = committer.stop().await;
            }
        };
        join_all(entries.into_iter().map(release)).await;
    }

    fn serve(&self, run: String, store: RunStore) -> Committer {
        let committer = Committer::start(store, self.metrics.clone());
        let (watched, owned_runs) = (committer.clone(), self.metrics.owned_runs.clone());
        self.metrics.takeovers.inc();
        owned_runs.inc();
        tokio::spawn(async move {
            match watched.stopped().await {
                Ok(()) => tracing::info!(run, "released"),
                Err(cause) => tracing::warn!(run, %cause, "no longer owning"),
            }
            owned_runs.dec();
        });
        committer
    }
}

impl Known {
    /// None if it is out of date.
    fn place(&mut self, current_lease: i64) -> Option<Place> {
        match self {
            Self::Own { committer, lease, last_used } => {
                *last_used = Instant::now();
                (*lease == current_lease && committer.is_running())
                    .then(|| Place::Here(committer.clone()))
            }
            Self::Other { peer, failures, learned } => {
                let trusted_for = if peer.failures() == *failures { TRUST } else { DOUBT };
                (learned.elapsed() < trusted_for && !peer.gone.is_cancelled())
                    .then(|| Place::At(peer.clone()))
            }
        }
    }
}
