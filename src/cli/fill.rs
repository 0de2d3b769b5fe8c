//! `seedbank fill`.

use serde_json::json;

use super::array_output::ArrayOutput;
use super::number;
use super::output::Report;
use crate::base::error::{Result, bail, ensure};
use crate::base::limits::SAMPLE_VALUES;
use crate::gpu::{self, Gpu};
use crate::model::Device;
use crate::sample::{Distribution, Dtype, Fill, GpuModel, Shape};

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("size").required(true).args(["count", "shape"]))]
pub struct Args {
    /// What to make of the Philox words
    values: Values,
    /// The Philox key: a reservation's seed
    #[arg(long, value_name = "N", value_parser = number::seed, allow_hyphen_values = true)]
    seed: u64,
    /// Where to start, in 32-bit words: a reservation's offset
    #[arg(long, value_name = "N", value_parser = number::unsigned, allow_negative_numbers = true)]
    offset: u64,
    /// The subsequence, which a kernel takes from its thread's index
    #[arg(long, value_name = "N", default_value = "0", value_parser = number::unsigned, allow_negative_numbers = true)]
    subsequence: u64,
    /// The number of values
    #[arg(long, value_name = "N", value_parser = number::unsigned, allow_negative_numbers = true)]
    count: Option<u64>,
    /// Or the dimensions, such as 2,3
    #[arg(long, allow_hyphen_values = true)]
    shape: Option<Shape>,
    /// For uniform, which can make float64 from two words [default: float32]
    #[arg(long, value_parser = number::dtype(&["uint32", "float32", "float64"]))]
    dtype: Option<Dtype>,
    /// Where to compute: cpu, cuda:N, or cuda for the current GPU
    #[arg(long, value_name = "DEVICE", default_value = "cpu")]
    on: String,
    /// Lay the values out as torch does on the GPU of --on, or on the one that the next two describe
    #[arg(long, conflicts_with = "subsequence")]
    torch: bool,
    /// That GPU's multiprocessors, such as 108 for an A100; implies --torch
    #[arg(long, value_name = "N", value_parser = number::small, requires = "max_threads_per_sm", conflicts_with = "subsequence")]
    sm_count: Option<u32>,
    /// The threads that each of them holds, such as 2048 for an A100
    #[arg(long, value_name = "N", value_parser = number::small, requires = "sm_count")]
    max_threads_per_sm: Option<u32>,
    #[command(flatten)]
    output: ArrayOutput,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Values {
    /// The words themselves, as curand gives them
    U32,
    /// In (0, 1] as curand_uniform, or in [0, 1) with --torch
    Uniform,
    /// Standard normal, as curand_normal
    Normal,
}

pub async fn execute(args: Args) -> Result<Report> {
    let distribution = distribution(args.values, args.dtype)?;
    let shape = args.shape.map_or_else(|| flat(args.count.unwrap_or_default()), Ok)?;
    let gpu = open(&args.on)?;
    let model = match (args.sm_count.zip(args.max_threads_per_sm), &gpu) {
        (Some((sm_count, threads)), _) => Some(GpuModel::new(sm_count, threads)?),
        (None, _) if !args.torch => None,
        (None, Some(gpu)) => Some(gpu.info().model),
        (None, None) => bail!(
            InvalidArgument,
            "on the CPU, --torch needs --sm-count and --max-threads-per-sm; `seedbank devices` \
             shows them on the machine with the GPU"
        ),
    };
    let fill = match model {
        Some(model) => Fill::launch(distribution, args.seed, args.offset, model, shape)?,
        None => Fill::stream(distribution, args.seed, args.subsequence, args.offset, shape),
    };
    let fields = json!({
        "on": gpu.as_ref().map_or("cpu".to_owned(), |gpu| gpu.info().device.to_string()),
        "seed": args.seed.to_string(),
        "offset": args.offset.to_string(),
        "increment": fill.increment().to_string(),
    });
    let sample = gpu.map_or_else(|| Ok(fill.sample()), |gpu| gpu.sample(&fill))?;
    args.output.write(sample, fields).await
}

fn distribution(values: Values, dtype: Option<Dtype>) -> Result<Distribution> {
    let distribution = match (values, dtype) {
        (Values::U32, _) => Distribution::U32,
        (Values::Uniform, Some(Dtype::Float64)) => Distribution::UniformF64,
        (Values::Uniform, _) => Distribution::Uniform,
        (Values::Normal, _) => Distribution::Normal,
    };
    ensure!(
        dtype.is_none_or(|dtype| dtype == distribution.dtype()),
        InvalidArgument,
        "u32 makes uint32, uniform makes float32 or float64, and normal makes float32"
    );
    Ok(distribution)
}

fn flat(count: u64) -> Result<Shape> {
    ensure!(
        count <= SAMPLE_VALUES,
        LimitExceeded,
        "the count is {count}, and the limit for one array is {SAMPLE_VALUES}"
    );
    Shape::new([count as i64])
}

/// `None` for the CPU.
fn open(name: &str) -> Result<Option<Gpu>> {
    let device: Device = match name.to_ascii_lowercase().as_str() {
        "cuda" | "gpu" => gpu::current_device()?,
        _ => name.parse()?,
    };
    (!device.is_cpu()).then(|| Gpu::open(&device)).transpose()
}
