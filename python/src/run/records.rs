//! The run's audit.

use std::collections::BTreeMap;
use std::time::{Duration, UNIX_EPOCH};

use prost::Message;
use pyo3::prelude::*;
use seedbank::internal::{AuditRecord, Repeated, Side, compare_repeated, pb};

use super::{Run, seconds};
use crate::derive::Path;
use crate::error::{Error, Result};
use crate::process::wait;

type Settings = BTreeMap<String, String>;
/// A history's id and its number of steps, and each attempt's settings.
type History = (u64, u64, BTreeMap<u64, Settings>);
/// The fields of `Repeated`.
type Comparison = (Option<u64>, Option<(&'static str, String)>, Option<f64>, bool);

#[pymethods]
impl Run {
    fn record(
        &self,
        py: Python<'_>,
        path: &Path,
        source: &str,
        fingerprint: &str,
        made_at_ns: u64,
        detail: &str,
    ) -> Result<()> {
        let record = AuditRecord::new(path.0.clone(), source, fingerprint)?.with_detail(detail)?;
        self.queue(py, record, made_at_ns)
    }

    fn record_scope(
        &self,
        py: Python<'_>,
        path: &Path,
        ends: Vec<(String, u64)>,
        made_at_ns: u64,
    ) -> Result<()> {
        let ends = ends.iter().map(|(library, end)| (library.as_str(), *end));
        self.queue(py, AuditRecord::of_scope(path.0.clone(), ends), made_at_ns)
    }

    fn record_step(&self, py: Python<'_>, part: &[u8]) -> Result<()> {
        self.handles(py)?.auditor.record_step(decoded(part)?);
        Ok(())
    }

    fn check(&self, py: Python<'_>) -> Result<()> {
        Ok(self.handles.get(py).map_or(Ok(()), |handles| handles.auditor.check())?)
    }

    /// Returns whether the records were sent within `patience`.
    fn flush(&self, py: Python<'_>, patience: f64) -> Result<bool> {
        let Some(handles) = self.handles.get(py) else { return Ok(true) };
        Ok(within(py, patience, handles.auditor.flush())?.is_some())
    }

    /// The current one, if the server answers within `patience`.
    fn history(&self, py: Python<'_>, patience: f64) -> Result<Option<History>> {
        let side = Side::served(self.run(py)?);
        Ok(within(py, patience, side.history())?.map(|found| {
            let attempts =
                found.attempts.into_iter().filter_map(|it| Some((it.id, it.start?.settings)));
            let history = found.history.unwrap_or_default();
            (history.id, history.steps, attempts.collect())
        }))
    }

    /// Returns whether the server answered within `patience`.
    fn open_history(
        &self,
        py: Python<'_>,
        history: u64,
        branch_at: Option<u64>,
        patience: f64,
    ) -> Result<bool> {
        Ok(within(py, patience, self.handles(py)?.auditor.open_history(history, branch_at))?
            .is_some())
    }

    /// Nothing, unless the server answers within `patience`.
    fn compare_repeated(
        &self,
        py: Python<'_>,
        step: u64,
        parts: Vec<Vec<u8>>,
        is_whole: bool,
        patience: f64,
    ) -> Result<Option<Comparison>> {
        let parts: Vec<_> = parts.iter().map(|it| decoded(it)).collect::<Result<_>>()?;
        let side = Side::served(self.run(py)?);
        let found = within(py, patience, compare_repeated(&side, step, &parts, is_whole))?;
        Ok(found.map(|Repeated { attempt, difference, loss_error, is_covered }| {
            (attempt, difference, loss_error, is_covered)
        }))
    }
}

impl Run {
    fn queue(&self, py: Python<'_>, record: AuditRecord, made_at_ns: u64) -> Result<()> {
        let made_at = UNIX_EPOCH + Duration::from_nanos(made_at_ns);
        self.handles(py)?.auditor.record(record.made_at(made_at));
        Ok(())
    }
}

fn within<T: Send>(
    py: Python<'_>,
    patience: f64,
    call: impl Future<Output = seedbank::Result<T>> + Send,
) -> Result<Option<T>> {
    let patience = seconds(patience)?;
    wait(py, async { tokio::time::timeout(patience, call).await.ok().transpose() })
}

fn decoded(part: &[u8]) -> Result<pb::StepRecord> {
    pb::StepRecord::decode(part)
        .map_err(|cause| Error::invalid(format!("that is no step's record: {cause}")))
}
