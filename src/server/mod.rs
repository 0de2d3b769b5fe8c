//! The gRPC server. A call goes through the [layers] to its [service](services), and from there
//! through [`Calls`] to the [committer] of its run, which applies it, commits, and only then
//! replies.

mod access;
mod attempt;
mod backups;
mod calls;
#[cfg(feature = "etcd")]
mod cluster;
mod committer;
mod credentials;
mod data_dir;
mod exporter;
mod handshakes;
mod health;
mod hosts;
mod layers;
mod link;
mod listener;
mod methods;
mod metrics;
mod origin;
mod peer;
mod presence;
mod quota;
mod recalls;
mod services;
mod settings;
mod validity;

use std::sync::Arc;

pub use access::user_behind;
use calls::Calls;
use credentials::Credentials;
use futures_util::{Stream, StreamExt};
use handshakes::Handshakes;
use health::Health;
use hosts::{Hosts, Single};
use layers::Stack;
use link::Capacity;
use listener::Grpc;
pub use listener::{Listener, Port, resolve};
use metrics::Metrics;
use sd_notify::NotifyState;
pub use services::audit;
pub use settings::Settings;
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

use crate::bank::store::EmbeddedStore;
use crate::base::error::Result;

/// Serves until `stop` completes, which is a success, or until the store fails. It reads its tokens
/// and certificates again for each of `reloads`, which must not end.
pub async fn serve(
    settings: &Settings,
    stop: impl Future<Output = ()>,
    reloads: impl Stream<Item = ()>,
) -> Result<()> {
    let mut stop = std::pin::pin!(stop);
    let address = resolve(&settings.listen).await?;
    settings.check(address)?;
    let (renewal, credentials) = watch::channel(Credentials::load(settings)?);
    let is_cluster = !settings.etcd.urls.is_empty();
    let metrics = Arc::new(Metrics::new(if is_cluster { "etcd" } else { "embedded" }));
    credentials.borrow().export_expiry(&metrics);

    let port = Port::bind(address)?;
    let (health_port, metrics_port) =
        (bind(&settings.health_listen).await?, bind(&settings.metrics_listen).await?);
    let _lock = match is_cluster {
        true => None,
        false => data_dir::claim(settings.data_dir(), settings.allow_unlocked)?,
    };
    let hosts: Arc<dyn Hosts> = if is_cluster {
        tokio::select! {
            joined = join_cluster(settings, port.address, &credentials, metrics.clone()) => joined?,
            () = &mut stop => return Ok(()),
        }
    } else {
        let store = EmbeddedStore::open(settings.data_dir(), settings.disk_reserve())?;
        Arc::new(Single::start(store, settings.data_dir().into(), metrics.clone()))
    };
    let listener = port.open()?;
    let health_listener = health_port.map(Port::open).transpose()?;
    let metrics_listener = metrics_port.map(Port::open).transpose()?;
    tracing::info!(
        address = %listener.address,
        health_address = health_listener.as_ref().map(|it| display(it.address)),
        metrics_address = metrics_listener.as_ref().map(|it| display(it.address)),
        data_dir = (!is_cluster).then(|| display(settings.data_dir().display())),
        tls = credentials.borrow().tls.is_some(),
        certificate_expires = credentials.borrow().expiry.map(display),
        tokens = credentials.borrow().tokens.is_some(),
        "listening"
    );
    settings.warn(address);

    let (health, stopping) = (Health::new(metrics.clone()).await, CancellationToken::new());
    if let Err(cause) = hosts.check_address().await {
        tracing::error!(%cause, "health says NOT_SERVING until that address can be reached");
        health.report(false).await;
    }
    let calls = Calls::new(hosts.clone(), stopping.clone(), metrics.clone());
    let quota = settings.snapshot_quota.map(|it| it.as_u64());
    let routes = services::all(calls, quota, metrics.clone(), stopping.clone(), &health);
    let cluster = is_cluster.then(|| hosts.clone());
    let stack = Stack { routes: routes.into(), metrics: metrics.clone(), credentials, cluster };
    let capacity = Capacity::new();
    let handshakes = Handshakes::new(metrics.handshake_failures.clone());
    let grpc = Grpc {
        stack,
        capacity: capacity.clone(),
        handshakes: handshakes.clone(),
        stopping: stopping.clone(),
    };
    let connections = tokio::spawn(listener.serve(grpc));
    let backups = tokio::spawn(settings.backups.clone().keep(hosts.clone(), metrics.clone()));
    // These two answer until the process ends.
    if let Some(listener) = health_listener {
        let (routes, credentials) = (services::public(&health).into(), Credentials::none());
        let stack = Stack { routes, metrics: metrics.clone(), credentials, cluster: None };
        let (capacity, stopping) = (Capacity::new(), CancellationToken::new());
        tokio::spawn(listener.serve(Grpc { stack, capacity, handshakes, stopping }));
    }
    if let Some(listener) = metrics_listener {
        tokio::spawn(exporter::export(listener, metrics.clone(), capacity));
    }
    _ = sd_notify::notify(&[NotifyState::Ready]);

    let outcome = tokio::select! {
        () = stop => Ok(()),
        () = reloads.for_each(async |()| Credentials::reload(settings, &renewal, &metrics)) => Ok(()),
        failure = hosts.watch(&health) => Err(failure),
    };
    match &outcome {
        Ok(()) => tracing::info!("draining"),
        Err(cause) => tracing::error!(%cause, "the store has failed"),
    }
    _ = sd_notify::notify(&[NotifyState::Stopping]);
    health.report(false).await;
    stopping.cancel();
    backups.abort();
    hosts.hand_over().await;
    _ = connections.await;
    outcome.and(hosts.close().await)?;
    tracing::info!("stopped");
    Ok(())
}

async fn bind(address: &Option<String>) -> Result<Option<Port>> {
    match address {
        Some(address) => Port::bind(resolve(address).await?).map(Some),
        None => Ok(None),
    }
}

#[cfg(feature = "etcd")]
use cluster::join as join_cluster;

#[cfg(not(feature = "etcd"))]
async fn join_cluster(
    _: &Settings,
    _: std::net::SocketAddr,
    _: &credentials::Current,
    _: Arc<Metrics>,
) -> Result<Arc<dyn Hosts>> {
    Err(crate::base::error::error!(
        InvalidArgument,
        "this seedbank was built without etcd support; install protoc, and in the source folder \
         run `cargo install --path . --features etcd`"
    ))
}
