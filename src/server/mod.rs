//! The gRPC server. A call goes from its service through [`Calls`] to the [`Committer`], which
//! applies it to its run, commits, and only then replies.

mod audit_service;
mod calls;
mod checkpoint_service;
mod collective;
mod committer;
mod derivation_service;
mod device_service;
mod gatherings;
mod generator_service;
mod reservations;
mod run_service;
mod sample_service;
mod session_service;
mod snapshot_service;

use std::io;
use std::net::SocketAddr;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use calls::Calls;
use committer::Committer;
use futures_util::{Stream, StreamExt};
use gatherings::Gatherings;
use tokio::net::{TcpListener, TcpStream};
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;
use tonic::server::NamedService;
use tonic::service::Routes;
use tonic::transport::server::TcpIncoming;
use tonic_health::ServingStatus;
use tonic_health::server::{HealthReporter, health_reporter};

use crate::error::{Result, error};
use crate::limits::MESSAGE_BYTES;
use crate::run::{Claim, Contribution};
use crate::store::EmbeddedStore;
use crate::wire::pb::{
    self, audit_service_server::AuditServiceServer,
    checkpoint_service_server::CheckpointServiceServer,
    derivation_service_server::DerivationServiceServer, device_service_server::DeviceServiceServer,
    generator_service_server::GeneratorServiceServer, run_service_server::RunServiceServer,
    sample_service_server::SampleServiceServer, session_service_server::SessionServiceServer,
    snapshot_service_server::SnapshotServiceServer,
};

/// How long calls in progress get to finish once the server is told to stop.
const DRAIN: Duration = Duration::from_secs(3);
const ACCEPT_PAUSE: Duration = Duration::from_millis(250);
const SESSION_SWEEP: Duration = Duration::from_secs(300);
/// How often to look for peers that vanished without closing their connections.
const KEEPALIVE: Duration = Duration::from_secs(60);

/// Implements every service.
#[derive(Clone)]
struct Service {
    calls: Calls,
    stopping: CancellationToken,
    checkpoints: Arc<Gatherings<Contribution, pb::CheckpointResponse>>,
    resumes: Arc<Gatherings<Claim, pb::ResumeResponse>>,
}

/// Serves until `stop` completes, which is a success, or until the store fails.
pub async fn serve(listen: &str, data_dir: &Path, stop: impl Future<Output = ()>) -> Result<()> {
    let store = EmbeddedStore::open(data_dir)?;
    let (listener, address) = bind(listen).await?;
    let (committer, finished) = Committer::start(store);
    let stopping = CancellationToken::new();

    let (health, health_service) = health_reporter();
    report(&health, ServingStatus::Serving).await;
    let service = Service {
        calls: Calls::new(committer.clone()),
        stopping: stopping.clone(),
        checkpoints: Gatherings::new(),
        resumes: Gatherings::new(),
    };
    let server = tonic::transport::Server::builder()
        .http2_keepalive_interval(Some(KEEPALIVE))
        .add_routes(routes(service).add_service(health_service))
        .serve_with_incoming_shutdown(connections(listener), stopping.clone().cancelled_owned());
    let server = tokio::spawn(server);
    tracing::info!(%address, data_dir = %data_dir.display(), "listening");
    if !address.ip().is_loopback() {
        tracing::warn!(
            "there is no authentication: anyone who can reach {address} can change any run"
        );
    }

    tokio::select! {
        () = stop => tracing::info!("draining"),
        () = committer.stopped() => tracing::error!("the store has failed"),
        () = expire_sessions(&committer) => {}
    }
    report(&health, ServingStatus::NotServing).await;
    stopping.cancel();
    if timeout(DRAIN, server).await.is_err() {
        tracing::warn!("dropping the connections that are still open");
    }
    committer.stop().await;
    finished.await.map_err(|_| error!(Internal, "the commit thread panicked"))??;
    tracing::info!("stopped");
    Ok(())
}

async fn bind(listen: &str) -> Result<(TcpListener, SocketAddr)> {
    let listener = TcpListener::bind(listen).await;
    listener
        .and_then(|listener| listener.local_addr().map(|address| (listener, address)))
        .map_err(|cause| error!(Io, "cannot listen on {listen}: {cause}"))
}

/// Pauses after a failure to accept, which repeats at once while descriptors are short.
fn connections(listener: TcpListener) -> impl Stream<Item = io::Result<TcpStream>> {
    TcpIncoming::from(listener).with_nodelay(Some(true)).then(async |accepted| {
        if let Err(cause) = &accepted {
            tracing::warn!(%cause, "cannot accept a connection");
            sleep(ACCEPT_PAUSE).await;
        }
        accepted
    })
}

fn routes(service: Service) -> Routes {
    let reflection = || {
        tonic_reflection::server::Builder::configure()
            .include_reflection_service(false)
            .register_encoded_file_descriptor_set(pb::DESCRIPTORS)
            .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
            .register_encoded_file_descriptor_set(tonic_reflection::pb::v1::FILE_DESCRIPTOR_SET)
            .register_encoded_file_descriptor_set(
                tonic_reflection::pb::v1alpha::FILE_DESCRIPTOR_SET,
            )
            // Lets grpcurl print error details.
            .register_encoded_file_descriptor_set(tonic_types::pb::FILE_DESCRIPTOR_SET)
    };
    let built_in = "the descriptors come from the build";
    Routes::new(reflection().build_v1().expect(built_in))
        .add_service(reflection().build_v1alpha().expect(built_in))
        .add_service(
            GeneratorServiceServer::new(service.clone()).max_decoding_message_size(MESSAGE_BYTES),
        )
        .add_service(
            DeviceServiceServer::new(service.clone()).max_decoding_message_size(MESSAGE_BYTES),
        )
        .add_service(
            SnapshotServiceServer::new(service.clone()).max_decoding_message_size(MESSAGE_BYTES),
        )
        .add_service(CheckpointServiceServer::new(service.clone()))
        .add_service(AuditServiceServer::new(service.clone()))
        .add_service(DerivationServiceServer::new(service.clone()))
        .add_service(SampleServiceServer::new(service.clone()))
        .add_service(RunServiceServer::new(service.clone()))
        .add_service(SessionServiceServer::new(service))
}

async fn report(health: &HealthReporter, status: ServingStatus) {
    let whole_server = "";
    for name in [
        whole_server,
        GeneratorServiceServer::<Service>::NAME,
        DeviceServiceServer::<Service>::NAME,
        SnapshotServiceServer::<Service>::NAME,
        CheckpointServiceServer::<Service>::NAME,
        AuditServiceServer::<Service>::NAME,
        DerivationServiceServer::<Service>::NAME,
        SampleServiceServer::<Service>::NAME,
        RunServiceServer::<Service>::NAME,
        SessionServiceServer::<Service>::NAME,
    ] {
        health.set_service_status(name, status).await;
    }
}

/// Waits before the first sweep, so that callers who sat out a long outage can still retry.
async fn expire_sessions(committer: &Committer) {
    loop {
        sleep(SESSION_SWEEP).await;
        // It can only fail with the store, which stops the server by itself.
        _ = committer.submit(|bank| bank.expire_sessions()).await.await;
    }
}
