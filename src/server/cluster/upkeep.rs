//! Keeping etcd within its quota.

use std::time::Duration;

use tokio::time::sleep;

use super::Cluster;
use super::compaction::unless_refused;

const LOOK_EVERY: Duration = Duration::from_secs(1);
/// etcd keeps every commit in its history until that is compacted. Each time this server has
/// written this much, it compacts up to where it stood the time before, so readers have a moment's
/// grace.
const COMPACT_AFTER_BYTES: usize = 32 << 20;
const COLLECT_EVERY: Duration = Duration::from_hours(1);

impl Cluster {
    /// That is no reason not to start, since etcd may be watched in other ways.
    pub(super) async fn warn_of_unknown_size(&self) {
        if unless_refused(self.registry.size().await) == Ok(None) {
            tracing::warn!(
                "this login may not ask for etcd's size, so seedbank_store_size_bytes is NaN; grant \
                 it the role root, or alert on etcd's own etcd_mvcc_db_total_size_in_bytes"
            );
        }
    }

    pub(super) async fn look_after_etcd(&self) {
        let etcd = &self.registry.etcd;
        let mark = || (etcd.revision(), etcd.written_bytes());
        let (mut revision, mut written) = mark();
        loop {
            let size = self.registry.size().await;
            self.metrics.store_bytes.set(size.map_or(f64::NAN, |bytes| bytes as f64));
            if etcd.written_bytes() - written >= COMPACT_AFTER_BYTES {
                if let Err(cause) = self.compaction.compact(&self.registry, revision).await {
                    tracing::error!(%cause, "cannot compact etcd's history, so etcd is filling up");
                }
                (revision, written) = mark();
            }
            sleep(LOOK_EVERY).await;
        }
    }

    /// Only an owner forgets what has expired, and removes the keys of a name that has nothing left.
    /// So this gives such names an owner.
    pub(super) async fn collect_remains(&self) {
        loop {
            for run in self.registry.remains().await.unwrap_or_default() {
                _ = self.place_of(&run).await;
            }
            sleep(COLLECT_EVERY).await;
        }
    }
}
