//! Where runs live: all in this server's store, or each with one server of a cluster.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use super::committer::Committer;
use super::health::Health;
use super::metrics::Metrics;
use super::peer::Peer;
use crate::error::{Error, Result, error};
use crate::store::{Store, View, directory_size};

const MEASURE_EVERY: Duration = Duration::from_secs(1);

#[derive(Clone)]
pub enum Place {
    Here(Committer),
    #[cfg_attr(not(feature = "etcd"), expect(dead_code))]
    At(Arc<Peer>),
}

#[tonic::async_trait]
pub trait Hosts: Send + Sync {
    async fn locate(&self, run: &str) -> Result<Place>;

    /// The current records of a run that is not here.
    async fn fetch(&self, run: &str) -> Result<View>;

    /// Enough of the records of every run to list them.
    async fn catalog(&self) -> Result<View>;

    /// Keeps health and metrics up to date. It ends only if the server cannot go on.
    async fn watch(&self, health: &Health) -> Error;

    /// Before connections are drained: lets others take the runs over, if there are others.
    async fn hand_over(&self) {}

    /// After connections are drained.
    async fn close(&self) -> Result<()>;
}

/// One store that holds every run.
pub struct Single {
    committer: Committer,
    directory: PathBuf,
    metrics: Arc<Metrics>,
}

impl Single {
    pub fn start(store: impl Store, directory: PathBuf, metrics: Arc<Metrics>) -> Self {
        Self { committer: Committer::start(store, metrics.clone()), directory, metrics }
    }
}

#[tonic::async_trait]
impl Hosts for Single {
    async fn locate(&self, _: &str) -> Result<Place> {
        Ok(Place::Here(self.committer.clone()))
    }

    async fn fetch(&self, _: &str) -> Result<View> {
        self.committer.view().await
    }

    async fn catalog(&self) -> Result<View> {
        self.committer.view().await
    }

    async fn watch(&self, _: &Health) -> Error {
        loop {
            self.metrics.store_bytes.set(directory_size(&self.directory) as i64);
            if let Ok(ending) = tokio::time::timeout(MEASURE_EVERY, self.committer.stopped()).await
            {
                return ending.err().unwrap_or_else(|| error!(Internal, "the store was closed"));
            }
        }
    }

    async fn close(&self) -> Result<()> {
        self.committer.stop().await
    }
}
