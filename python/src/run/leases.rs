//! A lease, and its reservations without a detour through Python.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyType};
use seedbank::{ErrorKind, Reservation, Reserve};
use tokio::time::timeout;

use super::{Run, seconds};
use crate::error::{Error, Result};
use crate::process::wait;
use crate::state::Id;

#[pyclass(frozen, module = "seedbank._native")]
pub struct Lease {
    lease: seedbank::Lease,
    /// The skipped offsets that the program has been told of.
    reported: AtomicU64,
    /// `seedbank.Reservation`, and `object.__new__`.
    class: Py<PyType>,
    allocate: Py<PyAny>,
}

#[pymethods]
impl Run {
    fn lease(&self, py: Python<'_>, id: Id, result: Bound<'_, PyType>) -> Result<Lease> {
        let allocate = result.getattr("__new__")?.unbind();
        let lease = wait(py, self.generator(py, id)?.lease())?;
        Ok(Lease { lease, reported: 0.into(), class: result.unbind(), allocate })
    }
}

#[pymethods]
impl Lease {
    /// Gives `None` if it would have to wait, and if there is a gap or a bad number to explain.
    fn try_reserve<'py>(
        &self,
        count: &Bound<'py, PyAny>,
        alignment: &Bound<'py, PyAny>,
    ) -> PyResult<Option<Bound<'py, PyAny>>> {
        let (Ok(wanted), Ok(alignment)) = (count.extract(), alignment.extract()) else {
            return Ok(None);
        };
        if self.lease.skipped() > self.reported.load(Relaxed) {
            return Ok(None);
        }
        let range = self.lease.try_reserve(&Reserve::new(wanted).alignment(alignment));
        range.map(|it| self.instance(count.py(), it)).transpose()
    }

    fn reserve<'py>(
        &self,
        py: Python<'py>,
        count: u64,
        alignment: u32,
    ) -> Result<Bound<'py, PyAny>> {
        let range = wait(py, self.lease.reserve(Reserve::new(count).alignment(alignment)))?;
        Ok(self.instance(py, range)?)
    }

    /// Without `patience`, it waits for as long as any call does.
    fn release(&self, py: Python<'_>, patience: Option<f64>) -> Result<()> {
        let patience = patience.map_or(Ok(Duration::MAX), seconds)?;
        let outcome = wait(py, async { Ok(timeout(patience, self.lease.release()).await) })?;
        let silence =
            |_| Error::Seedbank(ErrorKind::Unavailable, "the server did not answer".into());
        Ok(outcome.map_err(silence)??)
    }

    /// The offsets that have been skipped since this was last asked.
    fn newly_skipped(&self) -> u64 {
        let skipped = self.lease.skipped();
        skipped.saturating_sub(self.reported.fetch_max(skipped, Relaxed))
    }

    #[getter]
    fn is_inherited(&self) -> bool {
        self.lease.is_inherited()
    }
}

impl Lease {
    /// Fills the fields in as `pickle` does, since a frozen dataclass's `__init__` takes a microsecond.
    fn instance<'py>(&self, py: Python<'py>, range: Reservation) -> PyResult<Bound<'py, PyAny>> {
        let instance = self.allocate.bind(py).call1((&self.class,))?;
        let fields = instance.getattr(intern!(py, "__dict__"))?.cast_into::<PyDict>()?;
        fields.set_item(intern!(py, "seed"), range.seed)?;
        fields.set_item(intern!(py, "offset"), range.offset)?;
        fields.set_item(intern!(py, "count"), range.count)?;
        Ok(instance)
    }
}
