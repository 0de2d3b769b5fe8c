//! Keeping etcd within its quota.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use tokio::time::sleep;

use super::Cluster;

const LOOK_EVERY: Duration = Duration::from_secs(1);
/// etcd keeps every commit in its history until that is compacted. Each time this server has
/// written this much, it compacts up to where it stood the time before, so readers have a moment's
/// grace.
const COMPACT_AFTER_BYTES: usize = 32 << 20;
const COLLECT_EVERY: Duration = Duration::from_hours(1);

impl Cluster {
    pub(super) async fn look_after_etcd(&self) {
        let etcd = &self.registry.etcd;
        let mark = || (etcd.revision(), etcd.written_bytes());
        let (mut revision, mut written) = mark();
        loop {
            if let Ok((bytes, is_full)) = self.registry.usage().await {
                self.metrics.store_bytes.set(bytes);
                self.membership.etcd_is_full.store(is_full, Relaxed);
            }
            if self.compacts && etcd.written_bytes() - written >= COMPACT_AFTER_BYTES {
                if let Err(cause) = self.registry.compact(revision).await {
                    tracing::warn!(%cause, "cannot compact etcd's history");
                }
                (revision, written) = mark();
            }
            sleep(LOOK_EVERY).await;
        }
    }

    /// A deleted run's sessions outlive it, and its log may outlive a crash. Once it has an owner
    /// again, the sessions expire, and the keys go when it is released.
    pub(super) async fn collect_remains(&self) {
        loop {
            for run in self.registry.remains().await.unwrap_or_default() {
                _ = self.places.locate(&run).await;
            }
            sleep(COLLECT_EVERY).await;
        }
    }
}
