//! Writing a backup whenever the last is old enough.

use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::pin::pin;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use futures_util::TryStreamExt;
use jiff::{Span, SpanRelativeTo};
use tokio::time::sleep;

use super::folder::Folder;
use super::pieces;
use crate::bank::machine::PageRequest;
use crate::base::blocking;
use crate::base::error::{ErrorKind, Result, ensure};
use crate::files::Output;
use crate::files::backup::BackupWriter;
use crate::server::calls::read;
use crate::server::hosts::Hosts;
use crate::server::metrics::Metrics;

const USUAL_INTERVAL: Duration = Duration::from_hours(1);
const USUALLY_KEPT: usize = 6;
const RETRY_AFTER: Duration = Duration::from_secs(60);

#[derive(Clone, Default, clap::Args)]
#[command(next_help_heading = "Backups")]
pub struct Schedule {
    /// Write backups of all runs to this folder, which should be on another disk
    #[arg(long, value_name = "DIR", env = "SEEDBANK_BACKUP_DIR")]
    backup_dir: Option<PathBuf>,
    /// The time between backups, such as 30m, 6h or 1d [default: 1h]
    #[arg(long, value_name = "TIME", env = "SEEDBANK_BACKUP_EVERY", value_parser = interval)]
    backup_every: Option<Duration>,
    /// How many backups to keep [default: 6]
    #[arg(long, value_name = "N", env = "SEEDBANK_BACKUP_KEEP")]
    backup_keep: Option<NonZeroUsize>,
}

impl Schedule {
    /// Refuses a folder that cannot be written, and settings that would silently do nothing.
    pub fn check(&self) -> Result<()> {
        ensure!(
            self.backup_dir.is_some()
                || (self.backup_every.is_none() && self.backup_keep.is_none()),
            InvalidArgument,
            "--backup-every and --backup-keep need --backup-dir"
        );
        self.backup_dir.as_deref().map_or(Ok(()), Folder::prepare)
    }

    pub async fn keep(self, hosts: Arc<dyn Hosts>, metrics: Arc<Metrics>) {
        let Some(folder) = &self.backup_dir else { return };
        let interval = self.backup_every.unwrap_or(USUAL_INTERVAL);
        metrics.backup_interval.set(interval.as_secs() as i64);
        loop {
            let outcome = self.back_up_if_due(folder, interval, &*hosts, &metrics).await;
            let pause = outcome.unwrap_or_else(|cause| {
                tracing::error!(%cause, "the scheduled backup has failed");
                interval.min(RETRY_AFTER)
            });
            sleep(pause).await;
        }
    }

    /// Returns the time until the next is due. It goes by the folder, so that neither restarts nor
    /// the other servers of a cluster add backups.
    async fn back_up_if_due(
        &self,
        path: &Path,
        interval: Duration,
        hosts: &dyn Hosts,
        metrics: &Metrics,
    ) -> Result<Duration> {
        let report = |time: SystemTime| {
            let seconds = time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_secs();
            metrics.last_backup.set(seconds as i64);
        };
        let folder = Folder::new(path, hosts.store_id().await?);
        let last = blocking::in_place(|| folder.last_time())?.inspect(|&it| report(it));
        if let Some(left) = last.and_then(|it| interval.checked_sub(it.elapsed().ok()?)) {
            return Ok(left);
        }
        let now = SystemTime::now();
        let names = names(hosts).await?;
        if names.is_empty() {
            // Nothing is unsaved, and runs that are about to be restored must not wait a whole interval.
            report(now);
            return Ok(interval.min(RETRY_AFTER));
        }
        let file = folder.file_for(now);
        let (runs, bytes) = save(hosts, names, &file, now).await?;
        report(now);
        tracing::info!(file = %file.display(), runs, bytes, "backed up");
        let keep = self.backup_keep.map_or(USUALLY_KEPT, NonZeroUsize::get);
        blocking::in_place(|| folder.rotate(&file, keep)).map(|()| interval)
    }
}

/// Returns the number of runs, and of bytes.
async fn save(
    hosts: &dyn Hosts,
    names: Vec<String>,
    file: &Path,
    now: SystemTime,
) -> Result<(usize, u64)> {
    let mut writer = blocking::in_place(|| BackupWriter::new(Output::create_private(file)?, now))?;
    for run in names {
        let pieces = match pieces(hosts.view(&run).await?, &run, 0) {
            // It has been deleted since it was listed.
            Err(cause) if cause.kind() == ErrorKind::NotFound => continue,
            found => found?.1,
        };
        let mut pieces = pin!(pieces);
        blocking::in_place(|| writer.begin_run(&run))?;
        while let Some(piece) = pieces.try_next().await? {
            blocking::in_place(|| writer.add_piece(&piece))?;
        }
        blocking::in_place(|| writer.end_run())?;
    }
    blocking::in_place(|| writer.finish())
}

async fn names(hosts: &dyn Hosts) -> Result<Vec<String>> {
    let list = read(hosts.catalog().await?, |bank| {
        let (mut names, mut request) = (Vec::new(), PageRequest::default());
        loop {
            let page = bank.list_runs(&request, |_| true)?;
            names.extend(page.items.into_iter().map(|it| it.name));
            request.token = page.next_token;
            if request.token.is_empty() {
                return Ok(names);
            }
        }
    });
    list.await??
}

fn interval(text: &str) -> Result<Duration, &'static str> {
    let span = text.trim().to_lowercase().parse::<Span>().ok();
    let duration = span.and_then(|it| it.to_duration(SpanRelativeTo::days_are_24_hours()).ok());
    let duration = duration.and_then(|it| Duration::try_from(it).ok());
    duration
        .filter(|it| it.as_secs() > 0)
        .ok_or("expected a time of 1s or more, such as 30m, 6h or 1d")
}
