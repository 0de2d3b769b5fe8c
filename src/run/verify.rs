//! Reading every run through, to see that its records make sense together.

use super::path::Path;
use super::records::{Header, Label};
use super::{Bank, Run};
use crate::error::{Result, ensure};
use crate::model::RunInfo;

pub struct Verified {
    pub info: RunInfo,
    pub key_count: u64,
}

impl Bank<'_> {
    /// Its changes are not meant to be kept.
    pub fn verify(&mut self) -> Result<Vec<Verified>> {
        let headers = self.txn.scan::<Header>(&Path::default())?.into_iter();
        let names: Vec<_> = headers.map(|(mut rest, _)| rest.text()).collect::<Result<_>>()?;
        let verify = |name: String| {
            self.run(&name)?.verify().map_err(|cause| cause.within(format!("run {name:?}")))
        };
        names.into_iter().map(verify).collect()
    }
}

impl Run<'_, '_> {
    fn verify(&mut self) -> Result<Verified> {
        let (info, cut) = (self.info()?, self.cut(None, Vec::new())?);
        cut.validate()?;
        let labels = self.txn.scan::<Label>(&self.path)?;
        ensure!(
            (cut.generator_count(), labels.len() as u64)
                == (info.generator_count, info.snapshot_count),
            Storage,
            "its generators or snapshots are not as many as its header says"
        );
        for (mut rest, _) in labels {
            let label = rest.text()?;
            let checked = self.load_snapshot(&label).and_then(|stored| stored.validate());
            checked.map_err(|cause| cause.within(format!("snapshot {label:?}")))?;
        }
        Ok(Verified { info, key_count: cut.key_count() })
    }
}
