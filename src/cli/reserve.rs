//! `seedbank reserve`.

use serde_json::json;

use super::number;
use super::output::Report;
use super::remote::Remote;
use super::target::Target;
use crate::base::error::Result;
use crate::model::Reserve;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    target: Target,
    /// The 32-bit words that each GPU thread will use
    #[arg(long, value_name = "N", value_parser = number::unsigned, allow_negative_numbers = true)]
    count: u64,
    /// Round the start and the length up to a multiple of this; PyTorch needs 4
    #[arg(long, value_name = "N", default_value = "1", value_parser = number::small, allow_negative_numbers = true)]
    align: u32,
    /// Name the reservation, so that asking again returns the same range
    #[arg(long)]
    key: Option<String>,
    /// Refuse a key that has not been reserved before
    #[arg(long, requires = "key")]
    existing_only: bool,
    /// Also give each offset's seed of this many bits, which no other offset of the generator has
    #[arg(long, value_name = "B", value_parser = number::small, allow_negative_numbers = true)]
    seed_bits: Option<u32>,
}

pub async fn execute(args: Args, remote: &mut Remote) -> Result<Report> {
    let Args { target, count, align, key, existing_only, seed_bits } = args;
    let request = Reserve { key, existing_only, seed_bits, ..Reserve::new(count).alignment(align) };
    let range = target.generator(remote).await?.reserve(request).await?;
    let mut fields = json!({
        "seed": range.seed.to_string(),
        "offset": range.offset.to_string(),
        "count": range.count.to_string(),
    });
    if let Some(bits) = seed_bits {
        fields["seeds"] = range.seeds(bits)?.iter().map(u64::to_string).collect();
    }
    Ok(Report::new(fields))
}
