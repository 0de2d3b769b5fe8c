//! The gRPC services. Each turns requests into commands on a run.

pub mod audit;
mod backup;
mod checkpoint;
mod collective;
mod conversation;
mod derivation;
mod device;
mod download;
mod event;
mod gatherings;
mod generator;
mod lease;
mod reservations;
mod run;
mod sample;
mod session;
mod snapshot;

use std::sync::Arc;

use gatherings::Gatherings;
use tokio_util::sync::CancellationToken;

use super::health::Health;
use super::layers::Routes;
use super::metrics::Metrics;
use super::quota::Quota;
use crate::bank::machine::{Claim, Contribution};
use crate::base::limits::{EXPORTS, LARGE_MESSAGE_BYTES};
use crate::server::calls::Calls;
use crate::wire::pb::{
    self, audit_service_server::AuditServiceServer, backup_service_server::BackupServiceServer,
    checkpoint_service_server::CheckpointServiceServer,
    derivation_service_server::DerivationServiceServer, device_service_server::DeviceServiceServer,
    event_service_server::EventServiceServer, generator_service_server::GeneratorServiceServer,
    lease_service_server::LeaseServiceServer, run_service_server::RunServiceServer,
    sample_service_server::SampleServiceServer, session_service_server::SessionServiceServer,
    snapshot_service_server::SnapshotServiceServer,
};

/// Implements every service.
#[derive(Clone)]
struct Service {
    calls: Calls,
    snapshot_quota: Option<u64>,
    metrics: Arc<Metrics>,
    stopping: CancellationToken,
    checkpoints: Arc<Gatherings<Contribution, pb::CheckpointResponse>>,
    resumes: Arc<Gatherings<Claim, pb::ResumeResponse>>,
    exports: Arc<Quota>,
}

pub fn all(
    calls: Calls,
    snapshot_quota: Option<u64>,
    metrics: Arc<Metrics>,
    stopping: CancellationToken,
    health: &Health,
) -> Routes {
    let (checkpoints, resumes) = (Gatherings::new(), Gatherings::new());
    let exports = Quota::new("runs that are being read for backups", EXPORTS);
    let service =
        Service { calls, snapshot_quota, metrics, stopping, checkpoints, resumes, exports };
    // Each method's own limit has been applied by then.
    let most = LARGE_MESSAGE_BYTES;
    public(health)
        .with(GeneratorServiceServer::new(service.clone()).max_decoding_message_size(most))
        .with(LeaseServiceServer::new(service.clone()))
        .with(DeviceServiceServer::new(service.clone()).max_decoding_message_size(most))
        .with(SnapshotServiceServer::new(service.clone()).max_decoding_message_size(most))
        .with(CheckpointServiceServer::new(service.clone()))
        .with(AuditServiceServer::new(service.clone()).max_decoding_message_size(most))
        .with(DerivationServiceServer::new(service.clone()))
        .with(SampleServiceServer::new(service.clone()))
        .with(BackupServiceServer::new(service.clone()).max_decoding_message_size(most))
        .with(EventServiceServer::new(service.clone()))
        .with(RunServiceServer::new(service.clone()))
        .with(SessionServiceServer::new(service))
}

/// Health and reflection.
pub fn public(health: &Health) -> Routes {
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
    Routes::default()
        .with(health.service())
        .with(reflection().build_v1().expect(built_in))
        .with(reflection().build_v1alpha().expect(built_in))
}
