//! Whether the server can serve, as `grpc.health.v1` and the metrics tell it.

use std::sync::Arc;

use tonic_health::ServingStatus;
use tonic_health::pb::health_server::{Health as HealthApi, HealthServer};
use tonic_health::server::{HealthReporter, HealthService};

use super::methods::our_services;
use super::metrics::Metrics;

const WHOLE_SERVER: &str = "";
/// Serves for as long as the process does. A probe that restarts the server asks for this, since a
/// restart cannot bring back etcd's quorum.
const LIVENESS: &str = "liveness";

pub struct Health {
    reporter: HealthReporter,
    metrics: Arc<Metrics>,
}

impl Health {
    pub async fn new(metrics: Arc<Metrics>) -> Self {
        let health = Self { reporter: HealthReporter::new(), metrics };
        health.reporter.set_service_status(LIVENESS, ServingStatus::Serving).await;
        health.report(true).await;
        health
    }

    pub fn service(&self) -> HealthServer<impl HealthApi> {
        HealthServer::new(HealthService::from_health_reporter(self.reporter.clone()))
    }

    pub async fn report(&self, is_serving: bool) {
        if self.metrics.serving.set(is_serving.into()) == i64::from(is_serving) {
            return;
        }
        let status = if is_serving { ServingStatus::Serving } else { ServingStatus::NotServing };
        for name in our_services().into_iter().chain([WHOLE_SERVER]) {
            self.reporter.set_service_status(name, status).await;
        }
    }
}
