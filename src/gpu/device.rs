//! Running the fill kernels.

use std::sync::Arc;

use cudarc::driver::{
    CudaContext, CudaFunction, CudaSlice, CudaStream, DevicePtr, LaunchConfig, PushKernelArg,
};

use super::{GpuInfo, compile, discovery, failed_to};
use crate::base::error::{Result, ensure};
use crate::model::Device;
use crate::sample::{Distribution, Fill, Layout, Part, Sample};

const BLOCK_THREADS: u32 = 256;
/// How many times over a launch fills the GPU with threads, each of which loops.
const WAVES: u64 = 4;
/// About how much of a sample is on the GPU at a time.
const PIECE_WORDS: u64 = 1 << 22;

/// A GPU with the kernels loaded.
#[derive(Clone, Debug)]
pub struct Gpu {
    info: GpuInfo,
    pub(super) stream: Arc<CudaStream>,
    fill_stream: CudaFunction,
    fill_launch: CudaFunction,
    pub(super) fill_portable: CudaFunction,
    pub(super) add_block_sums: CudaFunction,
}

/// Memory on a GPU, freed when this is dropped.
#[derive(Debug)]
pub struct Buffer {
    words: CudaSlice<u32>,
}

impl Gpu {
    /// Compiles the kernels for a device of this machine. As `cudaSetDevice` does, it makes the
    /// device this thread's current one.
    pub fn open(device: &Device) -> Result<Self> {
        let ordinal = discovery::ordinal(device)?;
        let info = discovery::describe(ordinal)?;
        let kernels = compile::kernels(info.compute_capability, discovery::driver_version()?)?;
        let context = CudaContext::new(ordinal as usize).map_err(failed_to("open the GPU"))?;
        let failed = failed_to("load the fill kernel");
        let module = context.load_module(kernels).map_err(&failed)?;
        Ok(Self {
            info,
            stream: context.default_stream(),
            fill_stream: module.load_function("fill_stream").map_err(&failed)?,
            fill_launch: module.load_function("fill_launch").map_err(&failed)?,
            fill_portable: module.load_function("fill_portable").map_err(&failed)?,
            add_block_sums: module.load_function("add_block_sums").map_err(&failed)?,
        })
    }

    /// Which GPU this is.
    pub fn info(&self) -> &GpuInfo {
        &self.info
    }

    /// Allocates room for the array of `fill`, or of any that is no larger.
    pub fn allocate(&self, fill: &Fill) -> Result<Buffer> {
        self.allocate_words(fill.words())
    }

    /// Computes the array at the start of `buffer`, and waits until it is there.
    pub fn fill(&self, fill: &Fill, buffer: &mut Buffer) -> Result<()> {
        self.fill_words(fill, 0, fill.words(), buffer)
    }

    /// Computes the array a piece at a time, as it is read to the host.
    pub fn sample(&self, fill: &Fill) -> Result<Sample> {
        let piece_words = PIECE_WORDS.next_multiple_of(match fill.layout {
            Layout::Stream { .. } => 4,
            Layout::Launch { threads } => 4 * threads,
        });
        let mut buffer = self.allocate_words(piece_words.min(fill.words()))?;
        let (gpu, piece_fill, mut done) = (self.clone(), fill.clone(), 0);
        let source = move |mut out: &mut [u32]| {
            while !out.is_empty() {
                let within = done % piece_words;
                if within == 0 {
                    let words = piece_words.min(piece_fill.words() - done);
                    gpu.fill_words(&piece_fill, done, words, &mut buffer)?;
                }
                let (now, later) = out.split_at_mut(out.len().min((piece_words - within) as usize));
                gpu.copy_to_host(&buffer, within as usize, now)?;
                done += now.len() as u64;
                out = later;
            }
            Ok(())
        };
        Ok(Sample::new(fill.shape().clone(), fill.dtype(), [Part::fallible(fill.words(), source)]))
    }

    fn allocate_words(&self, words: u64) -> Result<Buffer> {
        // The driver refuses to allocate nothing.
        let words = self.stream.alloc_zeros(words.max(1) as usize);
        Ok(Buffer { words: words.map_err(failed_to("allocate GPU memory"))? })
    }

    fn fill_words(&self, fill: &Fill, start: u64, words: u64, buffer: &mut Buffer) -> Result<()> {
        ensure!(
            words <= buffer.words.len() as u64,
            InvalidArgument,
            "the array takes {} bytes, and the buffer has {}",
            4 * words,
            buffer.words.num_bytes()
        );
        ensure!(
            buffer.words.context() == self.stream.context(),
            InvalidArgument,
            "the buffer belongs to another Gpu"
        );
        let (kernel, layout_argument, useful_threads) = match fill.layout {
            Layout::Stream { subsequence } => (&self.fill_stream, subsequence, words.div_ceil(4)),
            Layout::Launch { threads } => (&self.fill_launch, threads, threads),
        };
        let distribution: u32 = match fill.distribution {
            Distribution::U32 => 0,
            Distribution::Uniform => 1,
            Distribution::UniformF64 => 2,
            Distribution::Normal => 3,
        };
        let mut launch = self.stream.launch_builder(kernel);
        launch.arg(&mut buffer.words).arg(&start).arg(&words).arg(&distribution);
        launch.arg(&fill.seed).arg(&fill.offset).arg(&layout_argument);
        // SAFETY: the arguments have the types that both kernels of fill.cu declare, and they
        // write only the first `words` words of the buffer, which has that many.
        unsafe { launch.launch(self.grid(useful_threads)) }
            .and_then(|_| self.stream.synchronize())
            .map_err(failed_to("run the fill kernel"))
    }

    pub(super) fn grid(&self, useful_threads: u64) -> LaunchConfig {
        let threads = useful_threads.clamp(1, WAVES * self.info.model.resident_threads());
        LaunchConfig {
            grid_dim: ((threads as u32).div_ceil(BLOCK_THREADS), 1, 1),
            block_dim: (BLOCK_THREADS, 1, 1),
            shared_mem_bytes: 0,
        }
    }

    fn copy_to_host(&self, buffer: &Buffer, start: usize, out: &mut [u32]) -> Result<()> {
        (self.stream.memcpy_dtoh(&buffer.words.slice(start..start + out.len()), out))
            .and_then(|()| self.stream.synchronize())
            .map_err(failed_to("copy from the GPU"))
    }
}

impl Buffer {
    /// The `CUdeviceptr`, in the device's primary context, which torch and Paddle use too.
    pub fn device_pointer(&self) -> u64 {
        self.words.device_ptr(self.words.stream()).0
    }
}
