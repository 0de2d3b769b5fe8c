//! `seedbank sample randint`.

use serde_json::json;

use super::Array;
use crate::base::error::{Result, ensure};
use crate::cli::number;
use crate::cli::output::{Report, about};
use crate::cli::remote::Remote;
use crate::cli::target::Target;
use crate::model::Device;
use crate::rng::MinstdRand;
use crate::sample::{Dtype, Randint};

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("source").required(true).args(["generator", "device", "seed"]))]
pub struct Args {
    /// The least value
    #[arg(long, value_name = "L", default_value = "0", value_parser = number::signed, allow_hyphen_values = true)]
    low: i128,
    /// One past the greatest value
    #[arg(long, value_name = "H", value_parser = number::signed, allow_hyphen_values = true)]
    high: i128,
    /// The type of the values
    #[arg(long, default_value = "int64", value_parser = number::dtype(&["int32", "int64"]))]
    dtype: Dtype,
    /// Draw from this named generator, which moves on
    #[arg(long, value_name = "NAME")]
    generator: Option<String>,
    /// Draw from the CPU engine of this device's default generator, which moves on
    #[arg(long)]
    device: Option<Device>,
    /// The label of the device's node
    #[arg(long, value_name = "LABEL", conflicts_with_all = ["generator", "seed"])]
    node: Option<String>,
    /// Draw from the state with this index, without switching to it
    #[arg(long, value_name = "N", conflicts_with = "seed", value_parser = number::small, allow_negative_numbers = true)]
    state_index: Option<u32>,
    /// Draw from an operator's seed other than 0, with no server
    #[arg(long, value_name = "N", value_parser = number::seed, allow_hyphen_values = true)]
    seed: Option<u64>,
    /// The engine that --seed starts
    #[arg(long, default_value = "mt19937_64")]
    engine: Engine,
    #[command(flatten)]
    array: Array,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Engine {
    #[value(name = "mt19937_64")]
    Mt19937_64,
    Minstd,
}

pub async fn execute(args: Args, remote: &mut Remote) -> Result<Report> {
    let Args { generator: name, device, node, state_index, dtype, engine, .. } = args;
    let Array { shape, output } = args.array;
    let randint = Randint::new(args.low, args.high, dtype)?;
    if let Some(seed) = args.seed {
        ensure!(
            seed != 0,
            InvalidArgument,
            "to Paddle an operator seed of 0 is no seed: it means the default CPU generator for \
             mt19937_64, and OS entropy for minstd. Give --device cpu or --generator NAME to draw \
             from a hosted generator, or a seed other than 0, such as a random one"
        );
        let sample = match engine {
            Engine::Mt19937_64 => randint.sample_seeded(seed, shape),
            Engine::Minstd => randint.sample(MinstdRand::from_seed(seed), shape),
        };
        return output.write(sample, json!({ "seed": seed.to_string() })).await;
    }
    ensure!(
        engine == Engine::Mt19937_64,
        InvalidArgument,
        "a hosted generator is an mt19937_64; --engine minstd needs --seed"
    );
    Randint::check_hosted(shape.count())?;
    let generator = Target { name, device, node, state_index }.generator(remote).await?;
    let fields = about(Some(generator.id()), json!({}));
    output.draw_and_write(&shape, dtype, generator.randint(randint, shape.clone()), fields).await
}
