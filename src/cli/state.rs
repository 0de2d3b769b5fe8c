//! `seedbank state`.

use std::io::{self, IsTerminal};
use std::path::PathBuf;

use clap::builder::{PossibleValuesParser, TypedValueParser};
use itertools::Itertools;
use serde_json::{Value, json};
use strum::VariantNames;

use super::output::{Report, to_stderr};
use super::remote::Remote;
use super::state_file::StateFile;
use super::target::TargetOrAll;
use super::{exit_code, number};
use crate::base::error::{Result, ensure};
use crate::files;
use crate::files::inspect::{InspectedState, Inspection, Warning};
use crate::formats::Format;

const FORMATS: &str = "\
Formats:
  json            seedbank's own
  torch-cuda      The 16 bytes of a CUDA generator's state, for torch 2.1 and later
  torch-cuda-2.0  The 816 bytes that torch 2.0 takes
  torch-save      The 16 bytes as a tensor for torch.load, or with --all a list of them
  paddle-text     What str(state) prints
  paddle-pickle   For Paddle 3's paddle.load or pickle.load, or with --all a list";

#[derive(clap::Subcommand)]
pub enum Command {
    /// Show the RNG states in files or checkpoint folders, and warn where ranks share one
    Inspect {
        /// Saved by torch, Paddle, NumPy, Python, a trainer or seedbank; nothing in them is run
        #[arg(required = true, value_name = "FILE")]
        paths: Vec<PathBuf>,
        /// How many ranks there should be, so that a missing last one shows
        #[arg(long, value_name = "N", value_parser = number::small, allow_negative_numbers = true)]
        world_size: Option<u32>,
        /// Exit with 1 if there is a warning
        #[arg(long)]
        strict: bool,
    },
    /// Copy out a generator's state, or with --all each device's
    #[command(after_help = FORMATS)]
    Export {
        #[command(flatten)]
        which: TargetOrAll,
        /// Where to write [default: stdout]
        #[arg(long)]
        file: Option<PathBuf>,
        /// The file's format
        #[arg(long, default_value = "json", value_parser = formats())]
        format: Format,
    },
    /// Replace a generator's state, or with --all each device's, and forget its keys
    Import {
        #[command(flatten)]
        which: TargetOrAll,
        /// A torch CUDA, Paddle or seedbank state, or a checkpoint with one in it
        #[arg(long)]
        file: PathBuf,
        /// Which of the file's states, as `state inspect` names them
        #[arg(long)]
        entry: Option<String>,
    },
}

pub async fn execute(command: Command, remote: &mut Remote) -> Result<Report> {
    match command {
        Command::Inspect { paths, world_size, strict } => {
            Ok(report(Inspection::of(&paths, world_size), strict))
        }
        Command::Export { which, file, format } => export(which, file, format, remote).await,
        Command::Import { which, file, entry } => {
            import(which, StateFile { file, entry }, remote).await
        }
    }
}

fn report(Inspection { states, warnings, errors }: Inspection, strict: bool) -> Report {
    let notes = warnings.iter().map(|it| format!("warning: {it}"));
    let notes = notes.chain(errors.iter().map(|it| format!("error: {it}"))).collect();
    let warning = |it: &Warning| json!({ "kind": it.kind.to_string(), "message": it.message });
    let otherwise = u8::from(strict && !warnings.is_empty());
    let report = match states.is_empty() {
        true => Report::default(),
        false => Report::new(json!({ "states": states.iter().map(row).collect::<Value>() }))
            .with_json_only("warnings", warnings.iter().map(warning).collect())
            .with_json_only("errors", errors.iter().map(ToString::to_string).collect()),
    };
    report
        .followed_by(notes)
        .with_exit_code(errors.first().map_or(otherwise, |it| exit_code(it.kind())))
}

fn row(InspectedState { file, rank, state }: &InspectedState) -> Value {
    json!({
        "file": file.to_string_lossy(),
        "rank": (!rank.is_empty()).then(|| rank.iter().join(".")),
        "entry": state.entry(),
        "kind": state.kind().to_string(),
        "seed": state.seed().map(|it| it.to_string()),
        "offset": state.offset().map(|it| it.to_string()),
        "position": state.position(),
        "fingerprint": state.fingerprint(),
        "detail": state.detail(),
    })
}

async fn export(
    which: TargetOrAll,
    file: Option<PathBuf>,
    format: Format,
    remote: &mut Remote,
) -> Result<Report> {
    let is_text = matches!(format, Format::Json | Format::PaddleText);
    ensure!(
        is_text || file.is_some() || !io::stdout().is_terminal(),
        InvalidArgument,
        "{format} is binary; give --file, or redirect the output"
    );
    let (bytes, states) = match which.set()? {
        Some(set) => {
            let all = remote.run().await?.get_rng_state_all(&set).await?;
            (format.export_all(&all)?, all.into_iter().map(|it| it.state).collect_vec())
        }
        None => {
            let state = which.target.generator(remote).await?.get_state().await?;
            (format.export(&state)?, vec![state])
        }
    };
    if !format.has_cpu_engine() && states.iter().any(|it| it.moved_engine().is_some()) {
        to_stderr(format_args!(
            "note: the CPU engine has been drawn from, and {format} leaves it out"
        ));
    }
    let Some(file) = file else { return Ok(Report::raw(bytes)) };
    files::Output::create(&file)?.commit_with(&bytes)?;
    let (file, format) = (file.to_string_lossy(), format.to_string());
    Ok(Report::new(json!({ "file": file, "format": format, "state_count": states.len() })))
}

async fn import(which: TargetOrAll, source: StateFile, remote: &mut Remote) -> Result<Report> {
    let file = source.file.to_string_lossy();
    Ok(Report::new(if let Some(set) = which.set()? {
        let states = source.for_devices()?;
        remote.run().await?.set_rng_state_all(&set, &states).await?;
        json!({ "file": file, "state_count": states.len() })
    } else {
        let (saved, state) = source.for_generator(&which.target.id()?)?;
        which.target.generator(remote).await?.set_state(&state).await?;
        json!({
            "file": file,
            "state_count": 1,
            "entry": saved.entry(),
            "kind": saved.kind().to_string(),
            "seed": state.seed().to_string(),
            "offset": state.offset().to_string(),
        })
    }))
}

fn formats() -> impl TypedValueParser<Value = Format> {
    PossibleValuesParser::new(Format::VARIANTS).try_map(|name| name.parse())
}
