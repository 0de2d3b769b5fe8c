//! Snapshots, alone and together with the other members.

use std::collections::BTreeMap;
use std::path::PathBuf;

use pyo3::prelude::*;
use seedbank::{Attachment, Checkpoint, LocalState, Member, Restore, Resume, Snapshot};

use super::{Run, seconds};
use crate::error::Result;
use crate::process::wait;

type Environment = BTreeMap<String, String>;

#[derive(FromPyObject)]
#[pyo3(from_item_all)]
struct Contribution {
    states: BTreeMap<String, Vec<u8>>,
    registered: Vec<String>,
    distinct: Vec<String>,
    environment: Environment,
    keep: u32,
}

#[derive(IntoPyObject)]
struct Resumed {
    root_seed: u64,
    label: Option<String>,
    saved_members: u32,
    states: BTreeMap<String, Vec<u8>>,
    environment: Environment,
    undo_label: Option<String>,
}

#[pymethods]
impl Run {
    fn create_snapshot(&self, py: Python<'_>, label: &str) -> Result<()> {
        wait(py, self.run(py)?.create_snapshot(label)).map(drop)
    }

    fn list_snapshots(&self, py: Python<'_>) -> Result<Vec<String>> {
        Ok(wait(py, self.run(py)?.list_snapshots())?.into_iter().map(|it| it.label).collect())
    }

    fn delete_snapshot(&self, py: Python<'_>, label: &str) -> Result<()> {
        wait(py, self.run(py)?.delete_snapshot(label))
    }

    fn save_snapshot(&self, py: Python<'_>, path: PathBuf, label: Option<&str>) -> Result<()> {
        let snapshot = self.snapshot(py, label)?;
        Ok(py.detach(|| snapshot.save(path))?)
    }

    fn export_snapshot(&self, py: Python<'_>, label: &str) -> Result<Vec<u8>> {
        let snapshot = self.snapshot(py, Some(label))?;
        Ok(py.detach(|| snapshot.to_json()))
    }

    /// Returns the root seed and the undo label.
    fn restore_snapshot(
        &self,
        py: Python<'_>,
        path: Option<PathBuf>,
        label: &str,
    ) -> Result<(u64, Option<String>)> {
        let what = match path {
            Some(path) => py.detach(|| Snapshot::load(path))?.into(),
            None => Restore::from_label(label),
        };
        let restored = wait(py, self.run(py)?.restore(what))?;
        self.adopt(py, restored.run.clone());
        Ok((wait(py, restored.run.join(None))?, restored.undo_label))
    }

    /// Returns the states that members share.
    fn checkpoint(
        &self,
        py: Python<'_>,
        member: (u32, u32),
        label: &str,
        contribution: Contribution,
        timeout: f64,
    ) -> Result<Vec<(String, Vec<u32>)>> {
        let Contribution { states, registered, distinct, environment, keep } = contribution;
        let mut attachment = Attachment::default();
        attachment.environment = environment;
        for (name, data) in states {
            let state =
                if registered.contains(&name) { LocalState::registered } else { LocalState::new };
            attachment.states.insert(name, state(data));
        }
        let checkpoint = Checkpoint::new(label, attachment).keep(keep).wait(seconds(timeout)?);
        let checkpoint = distinct.into_iter().fold(checkpoint, Checkpoint::distinct);
        let done =
            wait(py, self.run(py)?.checkpoint(Member::new(member.0, member.1)?, checkpoint))?;
        Ok(done.shared.into_iter().map(|it| (it.name, it.members)).collect())
    }

    fn resume(
        &self,
        py: Python<'_>,
        member: (u32, u32),
        checkpoint: (String, Option<Vec<u8>>),
        registered: Vec<String>,
        allow_resize: bool,
        timeout: f64,
    ) -> Result<Resumed> {
        let resume = match checkpoint {
            (_, Some(file)) => Resume::from_snapshot(py.detach(|| Snapshot::from_json(&file))?),
            (label, None) => Resume::from_label(label),
        };
        let resume =
            registered.into_iter().fold(resume, Resume::registered).wait(seconds(timeout)?);
        let resume = if allow_resize { resume.allow_resize() } else { resume };
        let done = wait(py, self.run(py)?.resume(Member::new(member.0, member.1)?, resume))?;
        self.adopt(py, done.run);
        Ok(Resumed {
            root_seed: done.root_seed,
            label: done.label,
            saved_members: done.saved_members,
            states: done.attachment.states.into_iter().map(|(name, it)| (name, it.data)).collect(),
            environment: done.attachment.environment,
            undo_label: done.undo_label,
        })
    }
}

impl Run {
    fn snapshot(&self, py: Python<'_>, label: Option<&str>) -> Result<Snapshot> {
        let run = self.run(py)?;
        match label {
            Some(label) => wait(py, run.export_snapshot(label)),
            None => wait(py, run.snapshot()),
        }
    }
}
