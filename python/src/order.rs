//! The bits of an order, which `order.py` makes a sequence of, and the seeds of a reservation.

use pyo3::prelude::*;
use pyo3::types::PyByteArray;

use crate::derive::element;
use crate::error::Result;

#[pyfunction]
pub fn seeds(generator_seed: u64, bits: u32, offset: u64, count: u64) -> Result<Vec<u64>> {
    Ok(seedbank::rng::SeedOrder::v1(generator_seed, bits)?.seeds(offset, count)?)
}

#[pyclass(frozen, module = "seedbank._native")]
pub struct Order(seedbank::rng::Order);

#[pymethods]
impl Order {
    #[new]
    fn new(root_seed: u64, length: u64, path: Vec<Bound<'_, PyAny>>) -> Result<Self> {
        let path: Vec<_> = path.iter().map(element).collect::<Result<_>>()?;
        Ok(Self(seedbank::rng::Order::v1(root_seed, length, &path)?))
    }

    fn get(&self, position: u64) -> Option<u64> {
        self.0.get(position)
    }

    /// Up to `count` numbers of 64 bits, from position `start` on.
    fn read<'py>(
        &self,
        py: Python<'py>,
        start: u64,
        count: u64,
    ) -> PyResult<Bound<'py, PyByteArray>> {
        let start = start.min(self.0.len());
        let count = count.min(self.0.len() - start) as usize;
        PyByteArray::new_with(py, count.saturating_mul(8).min(isize::MAX as usize), |bytes| {
            // An empty bytearray is not aligned.
            if count > 0 {
                self.0.fill(start, bytemuck::cast_slice_mut(bytes));
            }
            Ok(())
        })
    }
}
