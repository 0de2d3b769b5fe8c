//! Finding jobs, and reading one again only once its records have changed.

use std::path::{Component, Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use itertools::Itertools;
use serde_json::Value;
use walkdir::WalkDir;

use super::recent::Recent;
use crate::bank::store::directory_modified;
use crate::base::error::{Result, ensure, error};
use crate::cli::diff;
use crate::client::Client;
use crate::evidence::{HOSTED, Place, Side, Timeline, compare, locate, patiently, timeline};
use crate::wire::pb;

/// As deep as `sweep/lr0.1/lightning_logs/version_0`.
const DEPTH: usize = 4;
/// Each keeps a store open.
const OPEN_JOBS: usize = 16;
/// A file's time is coarse, so one that was written this lately may change without showing it.
const SETTLING: Duration = Duration::from_secs(1);

pub struct Jobs {
    /// If there are none, the jobs are the server's runs.
    folders: Vec<PathBuf>,
    client: Client,
    chosen_run: Option<String>,
    open: Recent<String, Job>,
    comparisons: Recent<[String; 2], Compared>,
}

pub struct Job {
    pub side: Side,
    pub timeline: Timeline,
    version: Option<Version>,
}

/// It changes when a job's records do.
#[derive(Clone, PartialEq)]
enum Version {
    Files(Vec<SystemTime>),
    History(pb::GetHistoryResponse),
}

pub struct Compared {
    /// What `seedbank diff` gives.
    pub fields: Value,
    versions: [Option<Version>; 2],
}

impl Jobs {
    pub fn new(folders: Vec<PathBuf>, client: Client, chosen_run: Option<&str>) -> Self {
        let (open, comparisons) = (Recent::new(OPEN_JOBS), Recent::new(OPEN_JOBS));
        Self { folders, client, chosen_run: chosen_run.map(str::to_owned), open, comparisons }
    }

    pub fn are_in_folders(&self) -> bool {
        !self.folders.is_empty()
    }

    /// The folders that are jobs' or data directories, each with the time of its last record.
    pub fn find(&self) -> Vec<(String, Option<SystemTime>)> {
        let walks = self.folders.iter().flat_map(|it| {
            let walk = WalkDir::new(it).max_depth(DEPTH).sort_by_file_name().into_iter();
            walk.filter_entry(|it| {
                it.depth() == 0 || (it.file_type().is_dir() && it.file_name() != HOSTED)
            })
        });
        let folders = walks.flatten().map(walkdir::DirEntry::into_path).filter(|it| is_a_job(it));
        let names = folders.filter_map(|it| it.into_os_string().into_string().ok()).unique();
        names.map(|name| (name.clone(), modified(&name).into_iter().max())).collect()
    }

    /// Runs `read` on a job, and again if the job has overwritten what it was reading.
    pub async fn with<T, F>(&self, name: &str, read: impl Fn(Arc<Job>) -> F) -> Result<T>
    where
        F: Future<Output = Result<T>>,
    {
        patiently(&[name], || async { read(self.open(name).await?).await }).await
    }

    pub async fn compare(&self, names: [&str; 2]) -> Result<([Arc<Job>; 2], Arc<Compared>)> {
        let read = || async {
            let (a, b) = (self.open(names[0]).await?, self.open(names[1]).await?);
            for (name, job) in names.into_iter().zip([&a, &b]) {
                // Comparing a run that has no root seed would give it one.
                ensure!(!job.timeline.steps.is_empty(), NotFound, "{name:?} has recorded no step");
            }
            let (key, versions) =
                (names.map(str::to_owned), [a.version.clone(), b.version.clone()]);
            let is_current =
                |it: &Arc<Compared>| it.versions == versions && !versions.contains(&None);
            if let Some(known) = self.comparisons.get(&key).filter(is_current) {
                return Ok(([a, b], known));
            }
            let comparison = compare([&a.side, &b.side], .., diff::COUNTED_RECORDS).await?;
            let fields = diff::report(&comparison, false).into_fields();
            Ok(([a, b], self.comparisons.put(key, Compared { fields, versions })))
        };
        patiently(&names, read).await
    }

    fn has(&self, name: &str) -> bool {
        let is_under = |folder: &PathBuf| {
            let way = Path::new(name).strip_prefix(folder);
            way.is_ok_and(|it| it.components().all(|it| matches!(it, Component::Normal(_))))
        };
        !self.are_in_folders() || (self.folders.iter().any(is_under) && is_a_job(Path::new(name)))
    }

    async fn open(&self, name: &str) -> Result<Arc<Job>> {
        ensure!(self.has(name), NotFound, "the folders have no job {name:?}");
        let times = if self.are_in_folders() { modified(name) } else { Vec::new() };
        let served = match (self.are_in_folders(), times.is_empty()) {
            (true, false) => None,
            (true, true) => Some(Side::on_server(name, self.reachable()).await?),
            (false, _) => Some(Side::served(self.reachable().await?.run(name)?)),
        };
        let is_settled = times.iter().all(|it| !it.elapsed().is_ok_and(|it| it < SETTLING));
        let version = match &served {
            Some(side) => Some(Version::History(side.history().await?)),
            None => is_settled.then_some(Version::Files(times)),
        };
        let known = self.open.get(&name.to_owned());
        if let Some(known) = known.filter(|it| version.is_some() && it.version == version) {
            return Ok(known);
        }
        let side = match served {
            Some(side) => side,
            None => Side::in_folder(name, self.chosen_run.as_deref())?
                .ok_or_else(|| error!(NotFound, "{name} no longer has records"))?,
        };
        let timeline = timeline(&side).await?;
        Ok(self.open.put(name.to_owned(), Job { side, timeline, version }))
    }

    async fn reachable(&self) -> Result<Client> {
        self.client.check_health().await.map(|_| self.client.clone())
    }
}

fn is_a_job(folder: &Path) -> bool {
    folder.join(HOSTED).is_dir() || !directory_modified(folder).is_empty()
}

/// Empty if the job's records are on a server.
fn modified(folder: &str) -> Vec<SystemTime> {
    match locate(Path::new(folder)) {
        Ok(Some(Place::Directory(directory))) => directory_modified(&directory),
        _ => Vec::new(),
    }
}
