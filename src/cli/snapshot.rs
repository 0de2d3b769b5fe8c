//! `seedbank snapshot`.

use std::path::{Path, PathBuf};

use clap::builder::NonEmptyStringValueParser;
use serde_json::{Value, json};

use super::output::{self, Report, about};
use super::remote::Remote;
use super::stdio;
use crate::ErrorKind;
use crate::base::error::{Result, ensure};
use crate::client::{Restore, Run};
use crate::files;
use crate::model::SnapshotInfo;
use crate::model::snapshot::{Difference, Snapshot, differences};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Store a cut of the run on the server
    Create {
        /// A label that the run has not used
        label: String,
    },
    /// List the run's stored snapshots, oldest first
    List,
    /// Delete a stored snapshot
    Delete {
        /// The snapshot's label
        label: String,
    },
    /// Write a cut of the run to a file
    Save {
        /// Replaced in one step if it exists, or - for the standard output
        file: PathBuf,
        /// Write this stored snapshot instead of a new cut
        #[arg(long)]
        label: Option<String>,
    },
    /// Replace a run with a snapshot, after storing what that overwrites
    Restore(RestoreArgs),
    /// Verify a snapshot file and show what it holds; needs no server
    Inspect {
        /// A file from `snapshot save`
        file: PathBuf,
    },
    /// Name each field in which two files differ, and exit with 1 if any does; needs no server
    Diff {
        /// The first snapshot file
        a: PathBuf,
        /// The second snapshot file
        b: PathBuf,
    },
}

#[derive(clap::Args)]
pub struct RestoreArgs {
    /// A file from `snapshot save`, or - for the standard input. It goes into --run, or else into the run that it names
    #[arg(required_unless_present = "label", conflicts_with_all = ["label", "from_run"])]
    file: Option<PathBuf>,
    /// A stored snapshot
    #[arg(long)]
    label: Option<String>,
    /// The run that stores --label, to fork it into --run
    #[arg(long, value_name = "RUN", requires = "label", value_parser = NonEmptyStringValueParser::new())]
    from_run: Option<String>,
    /// Give a node a new label; may be repeated
    #[arg(long, value_name = "OLD=NEW", value_parser = renaming)]
    rename_node: Vec<(String, String)>,
    /// Do not ask before one run's file replaces another run that SEEDBANK_RUN names
    #[arg(long, short)]
    yes: bool,
}

pub async fn execute(command: Command, remote: &mut Remote) -> Result<Report> {
    Ok(Report::new(match command {
        Command::Create { label } => stored(&remote.run().await?.create_snapshot(&label).await?),
        Command::List => {
            let run = remote.run().await?;
            let snapshots = run.list_snapshots().await?;
            output::note_if_absent(&run);
            json!({ "snapshots": snapshots.iter().map(stored).collect::<Value>() })
        }
        Command::Delete { label } => {
            remote.run().await?.delete_snapshot(&label).await?;
            json!({ "deleted": label })
        }
        Command::Save { file, label } => return save(&file, label, remote).await,
        Command::Restore(args) => restore(args, remote).await?,
        Command::Inspect { file } => inspect(&load(&file)?),
        Command::Diff { a, b } => return Ok(diff(&load(&a)?, &load(&b)?)),
    }))
}

fn load(file: &Path) -> Result<Snapshot> {
    Snapshot::load(stdio::input(file))
}

async fn save(file: &Path, label: Option<String>, remote: &mut Remote) -> Result<Report> {
    let run = remote.run().await?;
    let snapshot = match label {
        Some(label) => run.export_snapshot(&label).await?,
        None => run.snapshot().await?,
    };
    stdio::private_output(file)?.commit_with(&snapshot.to_json())?;
    let fields = json!({
        "file": file.to_string_lossy(),
        "run": snapshot.run(),
        "generator_count": snapshot.generator_count().to_string(),
        "key_count": snapshot.key_count().to_string(),
    });
    Ok(stdio::report_beside(file, Report::new(fields)))
}

async fn restore(args: RestoreArgs, remote: &mut Remote) -> Result<Value> {
    let (run, mut what) = if let Some(file) = &args.file {
        let contents = files::read_snapshot(stdio::input(file))?;
        let named = Snapshot::run_in(&contents).map_err(|cause| cause.within(file.display()))?;
        let run = remote.run_or(&named).await?;
        if remote.is_run_inherited() && run.name() != named && !args.yes {
            confirm_replacing(&run, &named).await?;
        }
        (run, Restore::from_file(contents))
    } else {
        let run = remote.run().await?;
        let source = args.from_run.unwrap_or_else(|| run.name().to_owned());
        (run, Restore::from_run(source, args.label.unwrap_or_default()))
    };
    for (old, new) in args.rename_node {
        what = what.rename_node(old, new);
    }
    let restored = run.restore(what).await.map_err(|cause| match &args.file {
        Some(file) if cause.kind() == ErrorKind::InvalidSnapshot => cause.within(file.display()),
        _ => cause,
    })?;
    Ok(json!({
        "run": run.name(),
        "incarnation": restored.run.incarnation().map(|token| token.to_string()),
        "undo_label": restored.undo_label,
    }))
}

/// A variable that was set for another purpose must not pick the run that gets overwritten.
async fn confirm_replacing(run: &Run, named: &str) -> Result<()> {
    match run.info().await {
        Err(cause) if cause.kind() == ErrorKind::NotFound => return Ok(()),
        outcome => _ = outcome?,
    }
    let name = run.name();
    let question = format!(
        "The file is of the run {named:?}, and SEEDBANK_RUN names {name:?}. Replace {name:?}?"
    );
    ensure!(
        stdio::can_ask() && stdio::is_confirmed(&question),
        InvalidArgument,
        "the file is of the run {named:?}, and SEEDBANK_RUN names {name:?}, so nothing was restored; \
         choose the run with --run, or give --yes"
    );
    Ok(())
}

fn inspect(snapshot: &Snapshot) -> Value {
    let contents = snapshot.contents();
    let declared = contents.nodes.iter().flat_map(|(label, node)| {
        let counts = node.device_counts.iter();
        counts.map(move |(name, count)| json!({ "node": label, "type": name, "count": count }))
    });
    let renamed = contents.nodes.iter().filter_map(|(label, node)| {
        node.derives_as.as_ref().map(|old| json!({ "node": label, "derives_as": old }))
    });
    json!({
        "run": snapshot.run(),
        "label": snapshot.label(),
        "created_at": output::time(snapshot.created_at()),
        "format_version": snapshot.format_version(),
        "sha256": snapshot.sha256(),
        "root_seed": snapshot.root_seed().to_string(),
        "fenced": contents.fenced,
        "first_offset": contents.first_offset,
        "member_count": contents.members.as_ref().map_or(0, Vec::len),
        "seed_overrides": contents.seed_overrides,
        "declared_devices": declared.collect::<Value>(),
        "renamed_nodes": renamed.collect::<Value>(),
        "generators": snapshot.generators().iter().map(output::generator).collect::<Value>(),
    })
}

fn diff(a: &Snapshot, b: &Snapshot) -> Report {
    let row = |Difference { generator, field, left, right }| {
        about(generator.as_ref(), json!({ "field": field, "a": left, "b": right }))
    };
    let rows: Vec<_> = differences(a, b).into_iter().map(row).collect();
    let exit_code = u8::from(!rows.is_empty());
    Report::new(json!({ "differences": rows })).with_exit_code(exit_code)
}

pub fn stored(info: &SnapshotInfo) -> Value {
    json!({
        "label": info.label,
        "created_at": output::time(info.created_at),
        "generator_count": info.generator_count.to_string(),
        "key_count": info.key_count.to_string(),
        "member_count": info.member_count,
        "bytes": info.stored_bytes.to_string(),
    })
}

fn renaming(text: &str) -> Result<(String, String), &'static str> {
    let (old, new) = text.split_once('=').ok_or("expected OLD=NEW")?;
    Ok((old.to_owned(), new.to_owned()))
}
