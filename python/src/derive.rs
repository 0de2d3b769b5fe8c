//! Paths, and the states that they give.

use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::{PyBool, PyByteArray, PyBytes, PyInt, PyString};
use seedbank::internal::ScopePath;
use seedbank::rng::{Derivation, PathElement};

use crate::error::{Error, Result};

#[pyclass(frozen, module = "seedbank._native")]
pub struct Path(pub ScopePath);

#[pymethods]
impl Path {
    #[new]
    fn new(elements: Vec<Bound<'_, PyAny>>) -> Result<Self> {
        let elements: Vec<_> = elements.iter().map(element).collect::<Result<_>>()?;
        Ok(Self(ScopePath::new(&elements)?))
    }

    fn derive(&self, root_seed: u64, purpose: &str) -> Derived {
        Derived(Derivation::v1(root_seed, purpose, &self.0.elements()))
    }

    fn __str__(&self) -> String {
        self.0.to_string()
    }
}

/// A NumPy integer or a scalar tensor is the integer that it holds. `True` is not 1, or
/// `("train", True)` and `("train", 1)` would quietly share a stream.
pub fn element<'a>(value: &'a Bound<'_, PyAny>) -> Result<PathElement<'a>> {
    if let Ok(text) = value.cast::<PyString>() {
        return Ok(text.to_str()?.into());
    }
    if value.is_exact_instance_of::<PyInt>()
        && let Ok(integer) = value.extract::<i64>()
    {
        return Ok(integer.into());
    }
    if value.is_instance_of::<PyBool>() || !value.hasattr("__index__")? {
        let message = format!("a path holds strings and integers, not {}", value.repr()?);
        return Err(PyTypeError::new_err(message).into());
    }
    let integer = value.call_method0("__index__")?;
    let too_wide = |_| Error::invalid("an integer of the path does not fit in 64 bits");
    integer
        .extract::<i64>()
        .map(Into::into)
        .or_else(|_| integer.extract::<u64>().map(Into::into))
        .map_err(too_wide)
}

/// The random bits that belong to one root seed, purpose and path.
#[pyclass(frozen, module = "seedbank")]
pub struct Derived(Derivation);

#[pymethods]
impl Derived {
    /// A seed of 63 bits, which is also the Philox key.
    #[getter]
    fn seed(&self) -> u64 {
        self.0.seed()
    }

    /// Where to start under that key: a multiple of 4 below 2^62.
    #[getter]
    fn philox_offset(&self) -> u64 {
        self.0.philox_offset()
    }

    /// The 624 little-endian words of an MT19937 whose next draw twists first.
    fn mt19937<'py>(&self, py: Python<'py>) -> Bound<'py, PyBytes> {
        PyBytes::new(py, bytemuck::cast_slice(self.0.mt19937().words()))
    }

    /// libstdc++'s text for a std::mt19937_64.
    fn mt19937_64(&self) -> String {
        self.0.mt19937_64().to_string()
    }
}

/// The 5056 bytes of a torch CPU generator with this engine, and no cached normals.
#[pyfunction]
pub fn torch_cpu_state<'py>(py: Python<'py>, derived: &Derived) -> Bound<'py, PyByteArray> {
    let mut fields = [0_u64; 5056 / 8];
    // The seed; one word left, so that the next draw twists, and seeded; the next index.
    fields[..3].copy_from_slice(&[derived.0.seed(), 1 | 1 << 32, 0]);
    let engine = derived.0.mt19937();
    fields[3..].iter_mut().zip(engine.words()).for_each(|(field, &word)| *field = word.into());
    PyByteArray::new(py, bytemuck::cast_slice(&fields))
}

/// A seed, and how many draws lead from it to this state of OpenCV's multiply-with-carry engine.
#[pyfunction]
pub fn opencv_origin(mut engine: u64, most_draws: u32) -> Option<(u64, u32)> {
    const MULTIPLIER: u64 = 4_164_903_690;
    /// What the seed 0 stands for.
    const UNSEEDED: u64 = u32::MAX as u64;
    for draws in 0..=most_draws {
        match engine {
            UNSEEDED => return Some((0, draws)),
            1..0x8000_0000 => return Some((engine, draws)),
            _ => engine = (engine % MULTIPLIER) << 32 | (engine / MULTIPLIER),
        }
    }
    None
}
