//! Serving as one of several servers on a shared etcd.
//!
//! Nothing here decides whether a reply is safe. The [store](crate::bank::store::etcd) proves ownership
//! in every commit, so what this module believes can be out of date and cost only time.

mod compaction;
mod membership;
mod places;
mod upkeep;

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use compaction::Compaction;
use dashmap::DashMap;
use itertools::Itertools;
use membership::Membership;
use tokio::time::{sleep, timeout};

use super::committer::Lane;
use super::credentials;
use super::health::Health;
use super::hosts::{Hosts, Place};
use super::metrics::Metrics;
use super::peer::Reach;
use super::settings::{EtcdSettings, Settings};
use crate::bank::store::View;
use crate::bank::store::etcd::{Etcd, Login, Registry};
use crate::base::error::{Error, ErrorKind, Result, bail, ensure};
use crate::files;
use crate::wire::{Connector, Target};

/// How long a stopping server waits for its last commits before it frees its runs regardless.
const LAST_COMMITS: Duration = Duration::from_millis(300);
const JOIN_PAUSE: Duration = Duration::from_secs(1);

#[derive(Clone)]
struct Cluster {
    registry: Arc<Registry>,
    membership: Arc<Membership>,
    runs: Arc<DashMap<String, places::Entry>>,
    metrics: Arc<Metrics>,
    compaction: Compaction,
}

/// Waits for as long as etcd is away, since servers and etcd are often started together.
pub async fn join(
    settings: &Settings,
    bound: SocketAddr,
    credentials: &credentials::Current,
    metrics: Arc<Metrics>,
) -> Result<Arc<dyn Hosts>> {
    let address = advertised(&settings.etcd, bound)?;
    let keeps_tokens_on_loopback = settings.keeps_tokens_on_loopback();
    let reach = Reach { tls: peer_connector(credentials), keeps_tokens_on_loopback };
    reach.target(&address).map_err(|cause| cause.within("--advertise"))?;
    loop {
        let attempt = async {
            let registry = Arc::new(
                Registry::connect(
                    etcd(&settings.etcd, credentials.clone())?,
                    &settings.etcd.prefix,
                )
                .await?,
            );
            let compaction = Compaction::choose(&settings.etcd, &registry).await?;
            registry.settle_format().await?;
            let membership =
                Membership::join(registry.clone(), &address, reach.clone(), metrics.clone());
            let (membership, runs) = (Arc::new(membership.await?), Arc::default());
            Ok::<_, Error>(Cluster {
                registry,
                membership,
                runs,
                metrics: metrics.clone(),
                compaction,
            })
        };
        match attempt.await {
            Ok(cluster) => {
                cluster.warn_of_unknown_size().await;
                return Ok(Arc::new(cluster));
            }
            Err(cause) if cause.kind() == ErrorKind::Unavailable => {
                tracing::warn!(%cause, "waiting for etcd");
                sleep(JOIN_PAUSE).await;
            }
            Err(cause) => return Err(cause),
        }
    }
}

fn advertised(settings: &EtcdSettings, bound: SocketAddr) -> Result<String> {
    let is_everywhere = |address: SocketAddr| address.ip().is_unspecified();
    let address = settings.advertise.clone().unwrap_or_else(|| bound.to_string());
    ensure!(
        !address.parse().is_ok_and(is_everywhere),
        InvalidArgument,
        "the other servers cannot reach this one at {address}; give --advertise HOST:PORT"
    );
    Ok(address)
}

fn peer_connector(credentials: &credentials::Current) -> Option<Connector> {
    let (first, credentials) = (credentials.borrow().peer_tls.clone()?, credentials.clone());
    Some(Connector::new(move || credentials.borrow().peer_tls.as_ref().unwrap_or(&first).clone()))
}

fn etcd(settings: &EtcdSettings, credentials: credentials::Current) -> Result<Etcd> {
    let EtcdSettings { urls, user, password_file, .. } = settings;
    let urls: Vec<_> = urls.iter().map(|url| url.trim().to_owned()).collect();
    for url in &urls {
        ensure!(
            !url.contains('@'),
            InvalidArgument,
            "--etcd takes no login in a URL; give --etcd-user"
        );
        Target::uri(url, settings.uses_tls()).map_err(|cause| cause.within("--etcd"))?;
    }
    let login = match (user.clone(), password_file) {
        (Some(user), Some(file)) => {
            let text = files::read_text(file, "the etcd password file")?;
            Some(Login { user, password: text.trim_end_matches(['\r', '\n']).to_owned() })
        }
        (None, None) => None,
        _ => bail!(InvalidArgument, "--etcd-user and --etcd-password-file go together"),
    };
    Ok(Etcd::new(urls, move || credentials.borrow().etcd_tls.clone(), login))
}

#[tonic::async_trait]
impl Hosts for Cluster {
    async fn locate(&self, run: &str) -> Result<Place> {
        self.place_of(run).await
    }

    fn lease(&self) -> Option<i64> {
        Some(self.membership.lease())
    }

    async fn view(&self, run: &str) -> Result<View> {
        self.membership.standing()?;
        match self.owned(run) {
            Some(committer) => committer.view(Lane::of(run)).await,
            None => self.registry.fetch(run).await,
        }
    }

    async fn report_damage(&self, damage: Error) {
        tracing::error!(%damage, "a run's records are unreadable");
    }

    async fn catalog(&self) -> Result<View> {
        self.membership.standing()?;
        self.registry.catalog().await
    }

    async fn servers(&self) -> Result<Vec<String>> {
        self.membership.standing()?;
        Ok(self.registry.servers().await?.0.into_iter().map(|it| it.address).sorted().collect())
    }

    async fn store_id(&self) -> Result<u64> {
        self.registry.store_id().await
    }

    async fn check_address(&self) -> Result<()> {
        self.membership.reach_self().await
    }

    async fn watch(&self, health: &Health) -> Error {
        let (never, ..) = tokio::join!(
            self.membership.keep_up(health),
            self.release_idle_runs(),
            self.look_after_etcd(),
            self.collect_remains(),
        );
        match never {}
    }

    async fn hand_over(&self) {
        let lease = self.membership.retire();
        _ = timeout(LAST_COMMITS, self.release_all()).await;
        if let Err(cause) = self.registry.revoke(lease).await {
            tracing::warn!(%cause, "this server's runs stay with it until its lease ends");
        }
    }

    async fn close(&self) -> Result<()> {
        Ok(())
    }
}
