//! The few records that lists of runs, of deleted runs and of event logs need.

use super::records::{Archive, EventLog, Header, Record, Seeding};

pub fn is_in_catalog(key: &[u8]) -> bool {
    matches!(key, [Header::TABLE | Seeding::TABLE | Archive::TABLE | EventLog::TABLE, ..])
}

/// For a store that keeps runs apart.
#[cfg(feature = "etcd")]
#[derive(PartialEq)]
pub struct CatalogEntry {
    pub exists: bool,
    pub records: super::Changes,
}

#[cfg(feature = "etcd")]
impl CatalogEntry {
    /// `bytes` is the run's size. It is rounded, so that few commits change the entry.
    pub fn new(records: &dyn super::Records, run: &str, bytes: u64) -> crate::Result<Self> {
        use super::{RowKey, Transaction};

        let (mut txn, row) = (Transaction::new(records), RowKey::run(run));
        let header = txn.get::<Header>(&row)?;
        let exists = header.is_some();
        if let Some(header) = header {
            let root_seed = txn.get::<Seeding>(&row)?.and_then(|seeding| seeding.root_seed);
            let unit = (bytes / 64).max(1).next_power_of_two();
            txn.put(&row, &Header { stored_bytes: Some(bytes.next_multiple_of(unit)), ..header });
            txn.put(&row, &Seeding { root_seed, ..Seeding::default() });
        }
        for (rest, archive) in txn.scan::<Archive>(&row)? {
            txn.put(&row.join(&rest), &archive);
        }
        if let Some(log) = txn.get::<EventLog>(&row)? {
            txn.put(&row, &log);
        }
        Ok(Self { exists, records: txn.into_changes()? })
    }
}
