//! Reading every run through, to see that its records make sense together.

use super::records::{Header, Label};
use super::row_key::RowKey;
use super::{Bank, RunTransaction};
use crate::base::error::Result;
use crate::model::RunInfo;
use crate::model::snapshot::Snapshot;

pub struct Verified {
    pub info: RunInfo,
    pub key_count: u64,
}

impl Bank<'_> {
    /// Its changes are not meant to be kept.
    pub fn verify(&mut self) -> Result<Vec<Verified>> {
        let headers = self.txn.scan::<Header>(&RowKey::default())?.into_iter();
        let names: Vec<_> = headers.map(|(mut rest, _)| rest.text()).collect::<Result<_>>()?;
        let verify = |name: String| {
            let mut run = self.run(&name)?;
            let info = run.info()?;
            let cut = run.verified_cut().map_err(|cause| cause.within(format!("run {name:?}")))?;
            Ok(Verified { info, key_count: cut.key_count() })
        };
        names.into_iter().map(verify).collect()
    }
}

impl RunTransaction<'_, '_> {
    /// For a copy of the records, since it ends the leases.
    pub(super) fn verified_cut(&mut self) -> Result<Snapshot> {
        self.expire_all()?;
        let (info, cut) = (self.info()?, self.cut(None, Vec::new())?);
        cut.validate()?;
        let labels = self.txn.scan::<Label>(&self.row)?;
        self.txn
            .assert(labels.len() as u64 == info.snapshot_count, "a run counts its snapshots")?;
        for (mut rest, _) in labels {
            let label = rest.text()?;
            let checked = self.load_snapshot(&label).and_then(|stored| stored.validate());
            checked.map_err(|cause| cause.within(format!("snapshot {label:?}")))?;
        }
        Ok(cut)
    }
}
