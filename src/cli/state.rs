//! `seedbank state`.

use std::path::PathBuf;

use serde_json::json;

use super::output::Report;
use super::remote::Remote;
use super::state_file;
use super::target::TargetOrAll;
use crate::error::Result;
use crate::files;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Copy out a generator's state, or with --all each device's
    Export {
        #[command(flatten)]
        which: TargetOrAll,
        /// Where to write [default: stdout]
        #[arg(long)]
        file: Option<PathBuf>,
        /// The file's format
        #[arg(long, default_value = "json")]
        format: Format,
    },
    /// Replace a generator's state, or with --all each device's, and forget its keys
    Import {
        #[command(flatten)]
        which: TargetOrAll,
        /// A file from `state export`
        #[arg(long)]
        file: PathBuf,
    },
}

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Format {
    Json,
}

pub async fn execute(command: Command, remote: &mut Remote) -> Result<Report> {
    let (file, state_count) = match command {
        Command::Export { which, file, format: Format::Json } => {
            let states = match which.set()? {
                Some(set) => remote.run().await?.get_rng_state_all(&set).await?,
                None => vec![which.target.generator(remote).await?.get_state().await?.into()],
            };
            let json = state_file::to_json(&states);
            let Some(file) = file else { return Ok(Report::raw(json)) };
            files::write(&file, &json)?;
            (file, states.len())
        }
        Command::Import { which, file } => {
            if let Some(set) = which.set()? {
                let states = state_file::read(&file)?;
                remote.run().await?.set_rng_state_all(&set, &states).await?;
                (file, states.len())
            } else {
                let state = state_file::read_one(&file)?;
                which.target.generator(remote).await?.set_state(&state).await?;
                (file, 1)
            }
        }
    };
    Ok(Report::new(json!({ "file": file.to_string_lossy(), "state_count": state_count })))
}
