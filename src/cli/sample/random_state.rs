//! `seedbank sample normal`, and the other methods of NumPy's `RandomState`.

use std::io::Write;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use serde_json::json;

use super::{Array, numpy_seed};
use crate::base::error::{Result, ensure, error};
use crate::cli::output::Report;
use crate::cli::state_file::StateFile;
use crate::files::Output;
use crate::formats::SavedState;
use crate::sample::{Function, RandomState};

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("source").required(true).args(["seed", "state"]))]
pub struct Args {
    /// The centre, or for uniform the low end
    #[arg(long, value_name = "M", allow_hyphen_values = true)]
    miu: Option<f64>,
    /// The scale, or for uniform the high end
    #[arg(long, value_name = "S", allow_hyphen_values = true)]
    sigma: Option<f64>,
    /// Start as RandomState(N) does; 0 to 2^32 - 1
    #[arg(long, value_name = "N", value_parser = numpy_seed, allow_hyphen_values = true)]
    seed: Option<u32>,
    /// Continue from the RandomState in this file: a pickle, JSON or a trainer's checkpoint
    #[arg(long, value_name = "FILE")]
    state: Option<PathBuf>,
    /// Which of the file's states, as `state inspect` names them
    #[arg(long, conflicts_with = "seed")]
    entry: Option<String>,
    /// Write the state after the draw here, as JSON that RandomState.set_state takes
    #[arg(long, value_name = "FILE")]
    save_state: Option<PathBuf>,
    #[command(flatten)]
    array: Array,
}

pub async fn execute(function: Function, args: Args) -> Result<Report> {
    let parameter = |value: Option<f64>, name| {
        let unused = (function == Function::Tomaxint).then_some(0.0);
        value.or(unused).ok_or_else(|| error!(InvalidArgument, "{function} needs --{name}"))
    };
    let (miu, sigma) = (parameter(args.miu, "miu")?, parameter(args.sigma, "sigma")?);
    let state = Arc::new(Mutex::new(match args.state {
        Some(file) => StateFile { file, entry: args.entry }.one(SavedState::to_random_state)?.1,
        None => RandomState::from_seed(args.seed.expect("clap requires a source")),
    }));
    let sample = RandomState::shared_sample(state.clone(), function, miu, sigma, args.array.shape)?;

    let absolute = |path| std::path::absolute(path).ok();
    let is_out = |path| absolute(path) == absolute(args.array.output.path());
    let is_apart = !args.save_state.as_deref().is_some_and(is_out);
    ensure!(is_apart, InvalidArgument, "--save-state and --out must be two files");
    let state_output = args.save_state.as_deref().map(Output::create).transpose()?;
    let fields = json!({ "seed": args.seed.map(|seed| seed.to_string()) });
    let report = args.array.output.write(sample, fields).await?;
    if let Some(output) = state_output.filter(|_| report.is_success()) {
        let json = state.lock().expect("no holder panics").to_json();
        output.file().write_all(json.as_bytes()).map_err(output.failed())?;
        output.commit()?;
    }
    Ok(report)
}
