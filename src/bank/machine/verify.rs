//! Reading every run through, to see that its records make sense together.

use super::records::{Header, Label};
use super::row_key::RowKey;
use super::{Bank, RunTransaction};
use crate::base::error::Result;
use crate::model::RunInfo;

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
            self.run(&name)?.verify().map_err(|cause| cause.within(format!("run {name:?}")))
        };
        names.into_iter().map(verify).collect()
    }
}

impl RunTransaction<'_, '_> {
    fn verify(&mut self) -> Result<Verified> {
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
        Ok(Verified { info, key_count: cut.key_count() })
    }
}
