//! Portable fills, straight into a tensor's memory. `torch/_portable/mode.py` says which and where.

use half::{bf16, f16};
use numpy::PyReadwriteArray1;
use pyo3::prelude::*;
use seedbank::Device;
use seedbank::sample::{PortableDistribution, Window};

use crate::derive::Path;
use crate::error::{Error, Result};
use crate::gpu::on_gpu;
use crate::process::compute;

/// Up to this many values, the library uses no other thread, and handing over to one costs more.
const FEW: u64 = 1 << 16;

macro_rules! with_element {
    ($dtype:expr, $element:ident => $work:expr) => {
        with_element!($dtype, $element => $work, "float32" f32, "bfloat16" bf16, "float16" f16)
    };
    ($dtype:expr, $element:ident => $work:expr, $($name:literal $type:ty),+) => {
        match $dtype {
            $($name => {
                type $element = $type;
                Ok($work?)
            })+
            other => Err(Error::invalid(format!("there are no portable values in {other}"))),
        }
    };
}

/// The whole shape, and the start and the size of a box within it.
type Bounds = [Vec<u64>; 3];

#[pyclass(frozen, module = "seedbank._native")]
pub struct PortableFill(seedbank::sample::PortableFill);

#[pymethods]
impl PortableFill {
    #[new]
    fn new(root_seed: u64, path: &Path, place: u64, values: (String, f32, f32)) -> Result<Self> {
        let distribution = match (values.0.as_str(), values.1, values.2) {
            ("uniform", low, high) => PortableDistribution::Uniform { low, high },
            ("normal", mean, std) => PortableDistribution::Normal { mean, std },
            (_, probability, _) => PortableDistribution::Bernoulli { probability },
        };
        let path = path.0.elements();
        Ok(Self(seedbank::sample::PortableFill::v1(root_seed, &path, place, distribution)?))
    }

    fn on_cpu(
        &self,
        py: Python<'_>,
        bounds: Bounds,
        dtype: &str,
        mut out: PyReadwriteArray1<'_, u8>,
    ) -> Result<()> {
        let window = Window::new(&bounds[0], &bounds[1], &bounds[2])?;
        let bytes = out.as_slice_mut().map_err(PyErr::from)?;
        let mut fill = || -> Result<()> {
            let unaligned = |_| Error::invalid("the tensor's memory is not aligned for its type");
            with_element!(dtype, T => {
                self.0.fill::<T>(&window, bytemuck::try_cast_slice_mut(bytes).map_err(unaligned)?)
            })
        };
        if window.count() <= FEW { fill() } else { compute(py, |_| fill()) }
    }

    #[allow(unsafe_code)]
    fn on_gpu(
        &self,
        py: Python<'_>,
        bounds: Bounds,
        dtype: &str,
        memory: (i64, u64, usize),
    ) -> Result<()> {
        let window = Window::new(&bounds[0], &bounds[1], &bounds[2])?;
        let (index, pointer, stream) = memory;
        on_gpu(py, Device::new("cuda", index)?, |gpu, _| {
            // SAFETY: the one caller gives the memory of a contiguous tensor of this size and type,
            // and torch's current stream on its device, on which torch also frees it.
            with_element!(dtype, T => unsafe { gpu.fill_portable::<T>(&self.0, &window, pointer, stream) })
        })
    }
}
