//! The few records that listing a run needs, for a store that keeps runs apart.

use super::path::Path;
use super::records::{Header, Seeding};
use super::transaction::Transaction;
use super::{Changes, Records};
use crate::error::Result;

/// Empty if the run does not exist.
pub fn catalog_entry(records: &dyn Records, run: &str) -> Result<Changes> {
    let (mut txn, path) = (Transaction::new(records), Path::run(run));
    if let Some(header) = txn.get::<Header>(&path)? {
        let root_seed = txn.get::<Seeding>(&path)?.and_then(|seeding| seeding.root_seed);
        txn.put(&path, &header);
        txn.put(&path, &Seeding { root_seed, overrides: Vec::new() });
    }
    txn.into_changes()
}
