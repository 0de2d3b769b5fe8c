//! `seedbank backup`.

use std::io::{self, IsTerminal};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use futures_util::{StreamExt, TryStreamExt, stream};
use itertools::Itertools;
use serde_json::{Value, json};

use super::output::{self, Report};
use super::remote::Remote;
use super::{number, stdio};
use crate::base::error::{ErrorKind, Result, ensure};
use crate::base::text::listed;
use crate::client::{Client, Run};
use crate::files::backup::{Backup, BackupWriter, Piece};
use crate::model::RunInfo;
use crate::wire::pb;

/// How often the download of one run may start over.
const ATTEMPTS: u32 = 4;
/// Small runs share commits this way. The server holds each in memory as it unpacks it.
const RUNS_AT_ONCE: usize = 16;
const SMALL_RUN_PIECES: usize = 16;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Write every run that the token may reach, with its stored snapshots and its records
    Save {
        /// Replaced in one step if it exists, or - for the standard output
        file: PathBuf,
    },
    /// Check a backup, and put its runs on a server that does not have them
    Restore(RestoreArgs),
    /// Check a backup and list its runs; needs no server
    Inspect {
        /// A file from `backup save`, or - for the standard input
        file: PathBuf,
    },
}

#[derive(clap::Args)]
pub struct RestoreArgs {
    /// A file from `backup save`, or - for the standard input
    file: PathBuf,
    /// Move every offset on by N, so that the runs may reserve without resuming from a checkpoint
    #[arg(long, value_name = "N", value_parser = number::unsigned)]
    skip: Option<u64>,
    /// Restore only this run; may be repeated
    #[arg(long, value_name = "RUN")]
    only: Vec<String>,
}

pub async fn execute(command: Command, remote: &Remote) -> Result<Report> {
    match command {
        Command::Save { file } => save(&file, remote).await,
        Command::Restore(args) => restore(args, remote).await,
        Command::Inspect { file } => {
            let backup = Backup::open(stdio::input(&file))?;
            let run = |(name, pieces): (&String, &Vec<Piece>)| {
                let bytes: usize = pieces.iter().map(|it| it.length).sum();
                json!({ "run": name, "bytes": bytes.to_string() })
            };
            Ok(Report::new(about(&backup, backup.runs.iter().map(run).collect())))
        }
    }
}

async fn save(file: &Path, remote: &Remote) -> Result<Report> {
    remote.refuse_run_flag("`backup restore --only RUN` picks one later")?;
    ensure!(
        !(stdio::is_dash(file) && io::stdout().is_terminal()),
        InvalidArgument,
        "a backup is not text; name a file, or pipe it into another program"
    );
    let (client, now) = (remote.client().await?, SystemTime::now());
    let runs = client.list_runs().await?;
    ensure!(
        !(runs.is_empty() && file.is_file()),
        NotFound,
        "the server shows no run, so {} was left as it is",
        file.display()
    );
    let mut writer = BackupWriter::new(stdio::private_output(file)?, now)?;
    for RunInfo { name, .. } in runs {
        for attempt in 1.. {
            match download(&client.run(&name)?, &mut writer).await {
                // It has been deleted since it was listed.
                Err(cause) if cause.kind() == ErrorKind::NotFound => break,
                Err(cause) if cause.kind().is_passing() && attempt < ATTEMPTS => {}
                Err(cause) => return Err(cause.within(format!("run {name:?}"))),
                Ok(()) => break,
            }
        }
    }
    let (runs, bytes) = writer.finish()?;
    let fields = json!({
        "file": file.to_string_lossy(),
        "run_count": runs.to_string(),
        "bytes": bytes.to_string(),
    });
    Ok(stdio::report_beside(file, Report::new(fields)))
}

async fn download(run: &Run, writer: &mut BackupWriter) -> Result<()> {
    let mut pieces = run.export_pieces().await?;
    writer.begin_run(run.name())?;
    while let Some(piece) = pieces.next().await? {
        writer.add_piece(&piece)?;
    }
    writer.end_run()
}

async fn restore(RestoreArgs { file, skip, only }: RestoreArgs, remote: &Remote) -> Result<Report> {
    remote.refuse_run_flag("pick runs with --only")?;
    let client = remote.client().await?;
    let mut backup = Backup::open(stdio::input(&file))?;
    for name in &only {
        ensure!(backup.runs.contains_key(name), NotFound, "the backup has no run {name:?}");
    }
    backup.runs.retain(|name, _| only.is_empty() || only.contains(name));
    let found = stream::iter(backup.runs.keys()).map(|name| find(&client, name));
    let found: Vec<_> = found.buffered(RUNS_AT_ONCE).try_collect().await?;
    let others = found.iter().flatten().filter(|it| it.backup != Some(backup.id));
    let others = others.map(|it| format!("{:?}", it.name)).collect_vec();
    ensure!(
        others.is_empty(),
        AlreadyExists,
        "the server already has {}, so nothing was restored; delete such runs first, or pick the \
         others with --only",
        listed(&others)
    );

    let restoring = Restoring { client: &client, backup: &backup, skip };
    let all = backup.runs.iter().zip(found);
    let (small, large): (Vec<_>, Vec<_>) =
        all.partition(|((_, it), _)| it.len() <= SMALL_RUN_PIECES);
    let mut outcomes = Vec::new();
    for (runs, at_once) in [(small, RUNS_AT_ONCE), (large, 1)] {
        let each =
            stream::iter(runs).map(|((name, pieces), info)| restoring.run(name, pieces, info));
        outcomes.extend(each.buffered(at_once).try_collect::<Vec<_>>().await?);
    }
    outcomes.sort();
    let advice = outcomes.iter().any(|(_, it)| *it == Outcome::Fenced).then(|| {
        "A fenced run hands out nothing until its job resumes from a checkpoint, or until \
         `seedbank run skip RUN --by N`."
            .to_owned()
    });
    let row =
        |(run, outcome): &(&str, Outcome)| json!({ "run": run, "outcome": outcome.to_string() });
    Ok(Report::new(about(&backup, outcomes.iter().map(row).collect())).concluding("advice", advice))
}

struct Restoring<'a> {
    client: &'a Client,
    backup: &'a Backup,
    skip: Option<u64>,
}

#[derive(PartialEq, Eq, PartialOrd, Ord, strum::Display)]
#[strum(serialize_all = "lowercase")]
enum Outcome {
    Fenced,
    Skipped,
    /// It has come from this backup before, and has gone on since.
    Untouched,
}

impl Restoring<'_> {
    async fn run<'n>(
        &self,
        name: &'n str,
        pieces: &[Piece],
        found: Option<RunInfo>,
    ) -> Result<(&'n str, Outcome)> {
        if found.as_ref().is_some_and(|it| !it.is_fenced) {
            return Ok((name, Outcome::Untouched));
        }
        let run = self.client.run(name)?;
        let outcome = self.upload(&run, if found.is_some() { &[] } else { pieces }).await;
        run.close().await;
        let stopped = format!("stopped at run {name:?}, and the same command goes on from there");
        outcome.map(|it| (name, it)).map_err(|cause| cause.within(stopped))
    }

    async fn upload(&self, run: &Run, pieces: &[Piece]) -> Result<Outcome> {
        for (number, &piece) in (0..).zip(pieces) {
            let (piece, last) = (self.backup.read(piece)?, number as usize + 1 == pieces.len());
            let backup = self.backup.id;
            run.call(pb::ImportRunRequest { backup, number, piece, last, ..Default::default() })
                .await?;
        }
        let Some(count) = self.skip else { return Ok(Outcome::Fenced) };
        run.call(pb::SkipAheadRequest { count: Some(count), ..Default::default() }).await?;
        Ok(Outcome::Skipped)
    }
}

async fn find(client: &Client, name: &str) -> Result<Option<RunInfo>> {
    match client.run(name)?.info().await {
        Err(cause) if cause.kind() == ErrorKind::NotFound => Ok(None),
        info => info.map(Some),
    }
}

fn about(backup: &Backup, runs: Value) -> Value {
    json!({
        "backup": format!("{:016x}", backup.id),
        "created_at": output::time(backup.created_at),
        "runs": runs,
    })
}
