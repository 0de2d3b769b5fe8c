//! One side of a diff: a run on the server, or the data directory in a job's output folder.

use std::path::{Path, PathBuf};
use std::time::SystemTime;

use itertools::Itertools;
use walkdir::WalkDir;

use crate::bank::machine::{Bank, PageRequest, RunTransaction};
use crate::bank::store::{EmbeddedStore, Store, directory_modified};
use crate::base::entropy;
use crate::base::error::{ErrorKind, Result, bail, ensure, error};
use crate::cli::output::to_stderr;
use crate::cli::remote::Remote;
use crate::client::Run;
use crate::model::names::check_name;
use crate::model::snapshot::Snapshot;
use crate::server::{list_audit, list_audit_steps};
use crate::wire::pb;

/// Where a job that hosts its own server keeps that server's data.
const HOSTED: &str = "_seedbank";

pub enum Side {
    Served(Run),
    Stored(Box<Stored>),
}

pub struct Stored {
    directory: PathBuf,
    store: EmbeddedStore,
    run: String,
}

/// The data directory that `folder` is or holds. Lightning makes one for each start of a job.
pub fn find_directory(folder: &Path) -> Option<PathBuf> {
    let has_store = |path: &PathBuf| !directory_modified(path).is_empty();
    [folder.join(HOSTED), folder.to_owned()].into_iter().find(has_store).or_else(|| {
        let nearby = WalkDir::new(folder).min_depth(1).max_depth(2).into_iter().flatten();
        let versions =
            nearby.filter(|it| it.file_name().as_encoded_bytes().starts_with(b"version_"));
        let found = versions.map(|it| it.path().join(HOSTED)).filter(has_store).collect_vec();
        let newest = found.iter().max_by_key(|it| directory_modified(it).into_iter().max())?;
        if found.len() > 1 {
            let (newest, count) = (newest.display(), found.len());
            to_stderr(format_args!("note: reading {newest}, the newest of {count}"));
        }
        Some(newest.clone())
    })
}

impl Side {
    pub async fn of(name: &str, stored: Option<Stored>, remote: &Remote) -> Result<Self> {
        if let Some(stored) = stored {
            return Ok(Self::Stored(stored.into()));
        }
        let served = async {
            check_name("run name", name)?;
            let run = remote.client().await?.run(name)?;
            run.info().await.map(|_| Self::Served(run))
        };
        served.await.map_err(|cause| match (Path::new(name).is_dir(), cause.kind()) {
            (true, _) => error!(
                NotFound,
                "the folder {name} has no records, which a job keeps in {HOSTED}; if it used a shared \
                 server, give its run's name ({cause})"
            ),
            (false, ErrorKind::NotFound | ErrorKind::Unavailable) => {
                cause.within(format!("there is no folder {name}, so it was taken for a run's name"))
            }
            _ => cause,
        })
    }

    pub async fn steps(
        &self,
        request: pb::ListAuditStepsRequest,
    ) -> Result<pb::ListAuditStepsResponse> {
        match self {
            Self::Served(run) => run.list_audit_steps(request).await,
            Self::Stored(it) => it.on_run(|run| list_audit_steps(run, request)),
        }
    }

    pub async fn records(&self, request: pb::ListAuditRequest) -> Result<pb::ListAuditResponse> {
        match self {
            Self::Served(run) => run.list_audit(request).await,
            Self::Stored(it) => it.on_run(|run| list_audit(run, request)),
        }
    }

    pub async fn snapshot(&self) -> Result<Snapshot> {
        match self {
            Self::Served(run) => run.snapshot().await,
            Self::Stored(it) => it.on_run(|run| run.cut(None, Vec::new())),
        }
    }
}

impl Stored {
    pub fn open(directory: &Path, chosen: Option<&str>) -> Result<Self> {
        let store = EmbeddedStore::glance(directory)?;
        let mut stored = Self { directory: directory.to_owned(), store, run: String::new() };
        let runs = stored.read(|bank| bank.list_runs(&PageRequest::default(), |_| true))?.items;
        let folder = directory.display();
        stored.run = match (&runs[..], chosen) {
            ([only], _) => only.name.clone(),
            (_, Some(chosen)) => chosen.to_owned(),
            ([], _) => bail!(NotFound, "{folder} has no records"),
            _ => {
                let names = runs.iter().take(8).map(|it| &it.name).collect_vec();
                bail!(InvalidArgument, "{folder} has the runs {names:?}; pick one with --run");
            }
        };
        let one = pb::ListAuditRequest { page_size: 1, ..Default::default() };
        let has_audit = !stored.on_run(|run| list_audit(run, one))?.records.is_empty();
        let has_any = has_audit || stored.on_run(|run| run.cut(None, Vec::new()))?.key_count() > 0;
        ensure!(has_any, NotFound, "{folder} has no records");
        Ok(stored)
    }

    fn on_run<T>(&self, command: impl FnOnce(&mut RunTransaction) -> Result<T>) -> Result<T> {
        self.read(|bank| command(&mut bank.run(&self.run)?))
    }

    fn read<T>(&self, command: impl FnOnce(&mut Bank) -> Result<T>) -> Result<T> {
        let mut entropy = entropy::next_u64;
        let outcome =
            command(&mut Bank::new(self.store.records(), SystemTime::now(), &mut entropy));
        outcome.map_err(|cause| cause.within(self.directory.display()))
    }
}
