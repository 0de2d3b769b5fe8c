//! `seedbank run`.

use itertools::Itertools;
use serde_json::{Value, json};

use super::output::{self, Report};
use super::remote::Remote;
use super::{activity, number, stdio};
use crate::base::error::{Result, ensure};
use crate::base::text::listed;
use crate::client::Run;
use crate::model::RunInfo;
use crate::model::names::check_name;
use crate::wire::{pb, required};

#[derive(clap::Subcommand)]
pub enum Command {
    /// List the runs on the server
    List {
        /// List the deleted runs that the server still keeps
        #[arg(long)]
        deleted: bool,
    },
    /// Show a run, with its clients, its leases and the members that are waiting
    Show(Which),
    /// Delete a run with its generators and its stored snapshots, and keep a copy for a week
    Delete {
        #[command(flatten)]
        which: Which,
        /// Keep no copy
        #[arg(long)]
        purge: bool,
        /// Do not ask first. Only a terminal is ever asked
        #[arg(long, short)]
        yes: bool,
    },
    /// Bring back a deleted run
    Undelete {
        #[command(flatten)]
        which: Which,
        /// The one that had this incarnation [default: the one that was deleted last]
        #[arg(long, value_name = "INCARNATION", value_parser = number::unsigned)]
        was: Option<u64>,
    },
    /// Free the space of deleted runs now, for good
    Purge {
        /// The name of the deleted runs. A run that has it now stays
        #[arg(required_unless_present = "all", conflicts_with = "all")]
        name: Option<String>,
        /// All deleted runs that the token may reach
        #[arg(long)]
        all: bool,
        /// Do not ask first. Only a terminal is ever asked
        #[arg(long, short)]
        yes: bool,
    },
    /// Move every offset of a run from a backup on, so that it may reserve again
    Skip {
        #[command(flatten)]
        which: Which,
        /// At least as many offsets as any one generator has handed out since the backup
        #[arg(long, value_name = "N", value_parser = number::unsigned)]
        by: u64,
    },
}

#[derive(clap::Args)]
pub struct Which {
    /// The run, in place of --run
    name: Option<String>,
}

pub async fn execute(command: Command, remote: &mut Remote) -> Result<Report> {
    Ok(Report::new(match command {
        Command::List { deleted: false } => {
            let runs = remote.client().await?.measure_runs().await?;
            json!({ "runs": runs.iter().map(fields).collect::<Value>() })
        }
        Command::List { deleted: true } => {
            let mut runs = remote.client().await?.list_deleted_runs().await?;
            runs.sort_by_key(|it| {
                (it.name.clone(), it.deleted_at.map(|it| (it.seconds, it.nanos)))
            });
            json!({ "deleted_runs": runs.iter().map(deleted).collect::<Value>() })
        }
        Command::Show(which) => show(&remote.named_run(which.name).await?).await?,
        Command::Delete { which, purge, yes } => {
            let run = remote.named_run(which.name).await?;
            if !yes && stdio::can_ask() {
                confirm_deleting(&run.info().await?, purge)?;
            }
            let reply = run.call(pb::DeleteRunRequest { purge, ..Default::default() }).await?;
            json!({ "deleted": run.name(), "kept_until": output::timestamp(reply.kept_until) })
        }
        Command::Undelete { which, was } => {
            let deleted_incarnation = was.unwrap_or_default();
            let request = pb::UndeleteRunRequest { deleted_incarnation, ..Default::default() };
            let reply = remote.named_run(which.name).await?.call(request).await?;
            fields(&required(reply.info, "run")?.try_into()?)
        }
        Command::Purge { name, yes, .. } => purge(name, yes, remote).await?,
        Command::Skip { which, by } => {
            let run = remote.named_run(which.name).await?;
            run.call(pb::SkipAheadRequest { count: Some(by), ..Default::default() }).await?;
            json!({ "run": run.name(), "skipped": by.to_string() })
        }
    }))
}

async fn show(run: &Run) -> Result<Value> {
    let (info, now) = (run.info().await?, activity::of(run).await?);
    let more = json!({
        "client_count": now.client_count.to_string(),
        "lease_count": now.lease_count.to_string(),
        "clients": now.clients.iter().map(activity::client).collect::<Value>(),
        "leases": now.leases.iter().map(activity::lease).collect::<Value>(),
        "waits": now.waits.iter().map(activity::wait).collect::<Value>(),
    });
    Ok(output::joined(fields(&info), more))
}

async fn purge(name: Option<String>, yes: bool, remote: &Remote) -> Result<Value> {
    if name.is_none() {
        remote.refuse_run_flag("name the run in place of --all")?;
    }
    let client = remote.client().await?;
    let names = match name {
        Some(name) => vec![check_name("run name", &name).map(|()| name)?],
        None => client.list_deleted_runs().await?.into_iter().map(|it| it.name).dedup().collect(),
    };
    if !(yes || names.is_empty()) && stdio::can_ask() {
        let shown = names.iter().map(|it| format!("{it:?}")).collect_vec();
        let question = format!("Discard what is kept of {} for good?", listed(&shown));
        ensure!(stdio::is_confirmed(&question), InvalidArgument, "nothing was purged");
    }
    let mut purged = Vec::new();
    for name in names {
        let run = client.run(&name)?;
        let outcome = run.call(pb::PurgeRunRequest::default()).await;
        run.close().await;
        purged.push(json!({ "run": name, "bytes": outcome?.freed_bytes.to_string() }));
    }
    Ok(json!({ "purged_runs": purged }))
}

fn confirm_deleting(info: &RunInfo, purge: bool) -> Result<()> {
    let RunInfo { name, generator_count, snapshot_count, .. } = info;
    let question = format!(
        "Delete the run {name:?}{}? It has {generator_count} generators and {snapshot_count} stored \
         snapshots.",
        if purge { " for good" } else { "" }
    );
    ensure!(stdio::is_confirmed(&question), InvalidArgument, "the run {name:?} was not deleted");
    Ok(())
}

pub fn fields(info: &RunInfo) -> Value {
    json!({
        "run": info.name,
        "incarnation": info.incarnation.to_string(),
        "root_seed": info.root_seed.map(|seed| seed.to_string()),
        "generator_count": info.generator_count.to_string(),
        "snapshot_count": info.snapshot_count.to_string(),
        "created_at": output::time(info.created_at),
        "last_activity": info.active_at.map(output::time),
        "bytes": info.stored_bytes.map(|bytes| bytes.to_string()),
        "fenced": info.is_fenced.then_some(true),
    })
}

pub fn deleted(run: &pb::DeletedRun) -> Value {
    json!({
        "run": run.name,
        "incarnation": run.incarnation.to_string(),
        "generator_count": run.generator_count.to_string(),
        "snapshot_count": run.snapshot_count.to_string(),
        "bytes": run.stored_bytes.to_string(),
        "deleted_at": output::timestamp(run.deleted_at),
        "kept_until": output::timestamp(run.kept_until),
    })
}
