//! Where runs live: all in this server's store, or each with one server of a cluster.

use std::io::ErrorKind::{NotADirectory, NotFound, StaleNetworkFileHandle};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use super::committer::{Committer, Lane};
use super::health::Health;
use super::metrics::Metrics;
use super::origin::Origin;
use super::peer::Peer;
use crate::bank::store::{EmbeddedStore, View, directory_identity, directory_size};
use crate::base::error::{Error, Result, ensure, error};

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

    /// This server's, if it is one of a cluster.
    fn lease(&self) -> Option<i64> {
        None
    }

    /// The current records of a run, wherever it is.
    async fn view(&self, run: &str) -> Result<View>;

    /// Hears that a view could not be read.
    async fn report_damage(&self, damage: Error);

    /// Enough of the records of every run to list them.
    async fn catalog(&self) -> Result<View>;

    /// Whether the catalog holds all records, and so leaves the runs' sizes to be measured.
    fn has_whole_catalog(&self) -> bool {
        false
    }

    /// The addresses of a cluster's live servers.
    async fn servers(&self) -> Result<Vec<String>> {
        Ok(Vec::new())
    }

    /// Tells this store from one that takes its place after a loss.
    async fn store_id(&self) -> Result<u64>;

    /// Once the server listens: fails if the other servers could not reach it.
    async fn check_address(&self) -> Result<()> {
        Ok(())
    }

    /// Keeps health and metrics up to date. It ends only if the server cannot go on.
    async fn watch(&self, health: &Health) -> Error;

    /// Before connections are drained: lets others take the runs over, if there are others.
    async fn hand_over(&self) {}

    /// After connections are drained.
    async fn close(&self) -> Result<()>;
}

impl dyn Hosts {
    /// Where a caller's run is, if it may reach it.
    pub async fn locate_for(&self, origin: &Origin, run: &str) -> Result<Place> {
        self.locate(self.admit(origin, run)?).await
    }

    /// Returns the run's name.
    pub fn admit<'a>(&self, origin: &Origin, run: &'a str) -> Result<&'a str> {
        ensure!(
            origin.route.lease.is_none_or(|meant| Some(meant) == self.lease()),
            Unavailable,
            "the call was forwarded to the address that the run's owner advertises, and reached a \
             server that is not that owner"
        );
        origin.check_access(run)
    }
}

/// One store that holds every run.
pub struct Single {
    committer: Committer,
    directory: PathBuf,
    store_id: u64,
    identity: Option<[(u64, u64); 2]>,
    metrics: Arc<Metrics>,
}

impl Single {
    pub fn start(store: EmbeddedStore, directory: PathBuf, metrics: Arc<Metrics>) -> Self {
        let (store_id, identity) = (store.id(), directory_identity(&directory).ok());
        let committer = Committer::start(store, metrics.clone());
        Self { committer, directory, store_id, identity, metrics }
    }

    /// Writes to a file without a name still succeed, and are lost when the server ends.
    fn has_lost_its_files(&self) -> bool {
        match directory_identity(&self.directory) {
            Ok(now) => self.identity.is_some_and(|then| then != now),
            Err(cause) => matches!(cause.kind(), NotFound | NotADirectory | StaleNetworkFileHandle),
        }
    }
}

#[tonic::async_trait]
impl Hosts for Single {
    async fn locate(&self, _: &str) -> Result<Place> {
        Ok(Place::Here(self.committer.clone()))
    }

    async fn view(&self, run: &str) -> Result<View> {
        self.committer.view(Lane::of(run)).await
    }

    async fn report_damage(&self, damage: Error) {
        self.committer.fail(damage);
    }

    async fn catalog(&self) -> Result<View> {
        self.committer.view(Lane::NO_RUN).await
    }

    fn has_whole_catalog(&self) -> bool {
        true
    }

    async fn store_id(&self) -> Result<u64> {
        Ok(self.store_id)
    }

    async fn watch(&self, _: &Health) -> Error {
        loop {
            if self.has_lost_its_files() {
                let directory = self.directory.display();
                let loss =
                    error!(Storage, "the files in {directory} were removed, moved or replaced");
                self.committer.fail(loss);
            }
            self.committer.tidy();
            self.metrics.store_bytes.set(directory_size(&self.directory) as f64);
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
