//! Keeping etcd within its quota.

use std::time::Duration;

use tokio::time::sleep;

use crate::server::metrics::Metrics;
use crate::store::etcd::Registry;

const LOOK_EVERY: Duration = Duration::from_secs(1);
/// etcd keeps every commit in its history until that is compacted. Each time this server has written
/// this much, it compacts up to where it stood the time before, so readers have a moment's grace.
const COMPACT_AFTER_BYTES: usize = 32 << 20;

pub async fn look_after_etcd(registry: &Registry, metrics: &Metrics, compacts: bool) {
    let mark = || (registry.etcd.revision(), registry.etcd.written_bytes());
    let (mut revision, mut written) = mark();
    loop {
        if let Ok(bytes) = registry.database_bytes().await {
            metrics.store_bytes.set(bytes);
        }
        if compacts && registry.etcd.written_bytes() - written >= COMPACT_AFTER_BYTES {
            if let Err(cause) = registry.compact(revision).await {
                tracing::warn!(%cause, "cannot compact etcd's history");
            }
            (revision, written) = mark();
        }
        sleep(LOOK_EVERY).await;
    }
}
