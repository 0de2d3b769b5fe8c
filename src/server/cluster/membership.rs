//! This server's lease, and which other servers are alive.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::convert::Infallible;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use tokio::net::TcpStream;
use tokio::time::{sleep, timeout};

use crate::bank::store::etcd::{Registration, Registry};
use crate::base::error::{Error, Result, error};
use crate::server::committer::stopping;
use crate::server::health::Health;
use crate::server::metrics::Metrics;
use crate::server::peer::{Peer, Reach};

const HEARTBEAT: Duration = Duration::from_millis(400);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(1);

pub struct Membership {
    registry: Arc<Registry>,
    reach: Reach,
    metrics: Arc<Metrics>,
    state: Mutex<State>,
    /// Whether a connection to the advertised address has ever succeeded.
    was_reached: AtomicBool,
}

struct State {
    me: Arc<Registration>,
    /// Why calls are refused at once, if they are.
    trouble: Option<Error>,
    /// By lease, each with a revision at which it was alive.
    peers: HashMap<i64, (Arc<Peer>, i64)>,
}

impl Membership {
    pub async fn join(
        registry: Arc<Registry>,
        address: &str,
        reach: Reach,
        metrics: Arc<Metrics>,
    ) -> Result<Self> {
        // Whoever had this address has died, and its runs need not wait for its lease.
        for predecessor in registry.servers().await?.0.iter().filter(|it| it.address == address) {
            _ = registry.revoke(predecessor.lease).await;
        }
        let me = Arc::new(registry.register(address).await?);
        let state = Mutex::new(State { me, trouble: None, peers: HashMap::new() });
        Ok(Self { registry, reach, metrics, state, was_reached: false.into() })
    }

    /// This server's registration, if it can serve.
    pub fn standing(&self) -> Result<Arc<Registration>> {
        let state = self.state();
        state.trouble.clone().map_or_else(|| Ok(state.me.clone()), Err)
    }

    pub fn lease(&self) -> i64 {
        self.state().me.lease
    }

    pub fn peer(&self, server: &Registration, alive_at: i64) -> Result<Arc<Peer>> {
        Ok(match self.state().peers.entry(server.lease) {
            Entry::Occupied(known) => known.get().0.clone(),
            Entry::Vacant(place) => {
                let forwarded = self.metrics.forwarded.clone();
                let peer = Peer::new(server.lease, &server.address, &self.reach, forwarded);
                let peer = peer.map_err(|cause| {
                    error!(Unavailable, "cannot reach the run's owner: {cause}")
                })?;
                place.insert((Arc::new(peer), alive_at)).0.clone()
            }
        })
    }

    /// Refuses all further calls, and returns the lease to give up.
    pub fn retire(&self) -> i64 {
        self.state().trouble = Some(stopping());
        self.lease()
    }

    pub async fn keep_up(&self, health: &Health) -> Infallible {
        // Apart, so that a slow look at the others cannot cost the lease.
        let renew = async {
            loop {
                // If this keeps failing, the list of servers will show it.
                _ = self.registry.renew(self.lease()).await;
                sleep(HEARTBEAT).await;
            }
        };
        let look = async {
            loop {
                let trouble =
                    self.look_around().await.err().map(|cause| error!(Unavailable, "{cause}"));
                let before = std::mem::replace(&mut self.state().trouble, trouble.clone());
                match (before, &trouble) {
                    (None, Some(cause)) => tracing::error!(%cause, "not serving"),
                    (Some(_), None) => tracing::info!("serving again"),
                    _ => {}
                }
                health.report(trouble.is_none() && self.reach_self().await.is_ok()).await;
                sleep(HEARTBEAT).await;
            }
        };
        tokio::select! { never = renew => never, never = look => never }
    }

    /// Calls are served regardless, since some networks let only other hosts reach an address.
    pub async fn reach_self(&self) -> Result<()> {
        if self.was_reached.load(Relaxed) {
            return Ok(());
        }
        let address = self.state().me.address.clone();
        let uri = self.reach.target(&address)?.uri;
        let port = uri.port_u16().unwrap_or(if self.reach.tls.is_some() { 443 } else { 80 });
        let connecting = TcpStream::connect(format!("{}:{port}", uri.host().unwrap_or_default()));
        let connected = timeout(CONNECT_TIMEOUT, connecting).await;
        connected.unwrap_or_else(|late| Err(late.into())).map_err(|cause| {
            error!(Unavailable, "cannot reach this server at --advertise {address}: {cause}")
        })?;
        self.was_reached.store(true, Relaxed);
        Ok(())
    }

    async fn look_around(&self) -> Result<()> {
        let me = self.state().me.clone();
        let (servers, revision) = self.registry.servers().await?;
        let is_alive = |lease| servers.iter().any(|server| server.lease == lease);
        let is_gone =
            |&lease: &i64, (_, alive_at): &mut (_, i64)| *alive_at <= revision && !is_alive(lease);
        self.state().peers.extract_if(is_gone).for_each(|(_, (peer, _))| peer.gone.cancel());
        if !is_alive(me.lease) {
            if servers.iter().any(|server| server.address == me.address) {
                tracing::error!(address = me.address, "another server advertises the same address");
            }
            tracing::warn!("this server's lease has ended, and with it its hold on any run");
            let renewed = self.registry.register(&me.address).await?;
            self.state().me = Arc::new(renewed);
        }
        Ok(())
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().expect("no holder panics")
    }
}
