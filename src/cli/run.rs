//! `seedbank run`.

use std::io::{self, IsTerminal};

use serde_json::{Value, json};

use super::output::{self, Report};
use super::remote::Remote;
use crate::base::error::{Result, ensure};
use crate::model::RunInfo;

#[derive(clap::Subcommand)]
pub enum Command {
    /// List the runs on the server
    List,
    /// Show a run
    Show(Which),
    /// Delete a run with its generators and its stored snapshots
    Delete {
        #[command(flatten)]
        which: Which,
        /// Do not ask first. Only a terminal is ever asked
        #[arg(long, short)]
        yes: bool,
    },
}

#[derive(clap::Args)]
pub struct Which {
    /// The run, in place of --run
    name: Option<String>,
}

pub async fn execute(command: Command, remote: &mut Remote) -> Result<Report> {
    Ok(Report::new(match command {
        Command::List => {
            let runs = remote.client().await?.list_runs().await?;
            json!({ "runs": runs.iter().map(fields).collect::<Value>() })
        }
        Command::Show(which) => fields(&remote.named_run(which.name).await?.info().await?),
        Command::Delete { which, yes } => {
            let run = remote.named_run(which.name).await?;
            if !yes && io::stdin().is_terminal() && io::stderr().is_terminal() {
                confirm_deleting(&run.info().await?)?;
            }
            run.delete().await?;
            json!({ "deleted": run.name() })
        }
    }))
}

fn confirm_deleting(RunInfo { name, generator_count, snapshot_count, .. }: &RunInfo) -> Result<()> {
    output::to_stderr(format_args!(
        "Delete the run {name:?} for good? It has {generator_count} generators and \
         {snapshot_count} stored snapshots. [y/N]"
    ));
    let line = io::stdin().lines().next().and_then(io::Result::ok).unwrap_or_default();
    let answer = line.trim().to_lowercase();
    ensure!(["y", "yes"].contains(&&*answer), InvalidArgument, "the run {name:?} was not deleted");
    Ok(())
}

fn fields(info: &RunInfo) -> Value {
    json!({
        "run": info.name,
        "incarnation": info.incarnation.to_string(),
        "root_seed": info.root_seed.map(|seed| seed.to_string()),
        "generator_count": info.generator_count.to_string(),
        "snapshot_count": info.snapshot_count.to_string(),
        "created_at": output::time(info.created_at),
    })
}
