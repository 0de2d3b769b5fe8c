//! One history of records: of a run on a server, or in a data directory.

use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use itertools::Itertools;

use super::folder::{HOSTED, Place, locate};
use crate::bank::machine::{Bank, PageRequest, RunTransaction};
use crate::bank::store::{EmbeddedStore, Store, directory_modified};
use crate::base::entropy;
use crate::base::error::{ErrorKind, Result, bail, ensure, error};
use crate::client::{Client, Run};
use crate::model::names::check_name;
use crate::model::snapshot::Snapshot;
use crate::server::audit;
use crate::wire::{Request, pb};

/// How often a directory is read, while its server keeps overwriting what is being read.
const ATTEMPTS: u32 = 20;
/// A store that looks damaged and stays untouched for this long is damaged.
const STILLNESS: Duration = Duration::from_secs(1);

pub struct Side {
    source: Source,
    /// Unless it is the current one.
    history: Option<u64>,
}

enum Source {
    Served(Run),
    Stored(Box<Stored>),
}

struct Stored {
    directory: PathBuf,
    store: EmbeddedStore,
    run: String,
}

/// Tries `read` again while it fails in a way that a server's writing to `names` explains.
pub async fn patiently<T, F: Future<Output = Result<T>>>(
    names: &[&str],
    read: impl Fn() -> F,
) -> Result<T> {
    let directories = names.iter().filter_map(|it| match locate(Path::new(it)) {
        Ok(Some(Place::Directory(directory))) => Some(directory),
        _ => None,
    });
    let directories = directories.collect_vec();
    let modified = || directories.iter().map(|it| directory_modified(it)).collect_vec();
    for _ in 0..ATTEMPTS {
        let before = modified();
        let cause = match read().await {
            Err(cause) if cause.kind() == ErrorKind::Storage => cause,
            outcome => return outcome,
        };
        if modified() == before {
            // A file's time is set before its write is over, and only to the tick.
            tokio::time::sleep(STILLNESS).await;
            if modified() == before {
                return read().await.map_err(|_| cause);
            }
        }
    }
    bail!(
        Unavailable,
        "the job writes faster than its folder can be read; try again, or give its run's name"
    )
}

impl Side {
    /// The store that a folder leads to, if it leads to one. Most of the time goes into checking
    /// that for damage.
    pub fn in_folder(name: &str, chosen_run: Option<&str>) -> Result<Option<Self>> {
        match locate(Path::new(name))? {
            Some(Place::Directory(directory)) => Self::stored(&directory, chosen_run).map(Some),
            _ => Ok(None),
        }
    }

    /// For a name that leads to no store: a run's, or that of a folder whose job used a server.
    pub async fn on_server(
        name: &str,
        client: impl Future<Output = Result<Client>>,
    ) -> Result<Self> {
        let used = match locate(Path::new(name))? {
            Some(Place::Run(run)) => Some(run),
            _ => None,
        };
        let served = async {
            let name = used.as_deref().unwrap_or(name);
            check_name("run name", name)?;
            let run = client.await?.run(name)?;
            run.info().await.map(|_| Self::served(run))
        };
        served.await.map_err(|cause| match (&used, Path::new(name).is_dir(), cause.kind()) {
            (Some(run), ..) => cause.within(format!(
                "the last job in {name} kept its records on a shared server, as run {run:?}, so \
                 name that server in SEEDBANK_ENDPOINT"
            )),
            (None, true, _) => error!(
                NotFound,
                "the folder {name} has no records, which a job keeps in {HOSTED}; if it used a shared \
                 server, give its run's name ({cause})"
            ),
            (None, false, ErrorKind::NotFound | ErrorKind::Unavailable) => {
                cause.within(format!("there is no folder {name}, so it was taken for a run's name"))
            }
            _ => cause,
        })
    }

    pub fn served(run: Run) -> Self {
        Self { source: Source::Served(run), history: None }
    }

    pub fn stored(directory: &Path, chosen_run: Option<&str>) -> Result<Self> {
        Ok(Self {
            source: Source::Stored(Stored::open(directory, chosen_run)?.into()),
            history: None,
        })
    }

    #[must_use]
    pub fn at_history(self, history: Option<u64>) -> Self {
        Self { history, ..self }
    }

    /// Whether the job's own server was down when it was last heard of.
    pub(super) fn is_cut_short(&self) -> bool {
        matches!(&self.source, Source::Stored(it) if it.directory.join("cut-short").exists())
    }

    pub async fn history(&self) -> Result<pb::GetHistoryResponse> {
        let request = pb::GetHistoryRequest { history: self.history, ..Default::default() };
        self.ask(request, audit::get_history).await
    }

    pub(super) async fn digests(
        &self,
        request: pb::ListAuditStepsRequest,
    ) -> Result<pb::ListAuditStepsResponse> {
        self.ask(
            pb::ListAuditStepsRequest { history: self.history, ..request },
            audit::list_audit_steps,
        )
        .await
    }

    pub(super) async fn records(
        &self,
        request: pb::ListAuditRequest,
    ) -> Result<pb::ListAuditResponse> {
        self.ask(pb::ListAuditRequest { history: self.history, ..request }, audit::list_audit).await
    }

    pub(super) async fn pieces(
        &self,
        request: pb::ListStepsRequest,
    ) -> Result<pb::ListStepsResponse> {
        self.ask(pb::ListStepsRequest { history: self.history, ..request }, audit::list_steps).await
    }

    pub(super) async fn names(&self, list: u64) -> Result<Vec<pb::TensorName>> {
        let request =
            pb::GetTensorNamesRequest { history: self.history, list, ..Default::default() };
        Ok(self.ask(request, audit::get_tensor_names).await?.names)
    }

    pub(super) async fn snapshot(&self) -> Result<Snapshot> {
        match &self.source {
            Source::Served(run) => run.snapshot().await,
            Source::Stored(it) => it.on_run(cut),
        }
    }

    /// `answer` is what a server would do with the request.
    async fn ask<Q: Request>(
        &self,
        request: Q,
        answer: fn(&mut RunTransaction, Q) -> Result<Q::Reply>,
    ) -> Result<Q::Reply> {
        match &self.source {
            Source::Served(run) => run.call(request).await,
            Source::Stored(it) => it.on_run(|run| answer(run, request)),
        }
    }
}

impl Stored {
    fn open(directory: &Path, chosen: Option<&str>) -> Result<Self> {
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
        ensure!(stored.on_run(has_records)?, NotFound, "{folder} has no records");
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

/// Its keys are exact. The offset of a state that is lent is the mark.
fn cut(run: &mut RunTransaction) -> Result<Snapshot> {
    run.expire_all()?;
    run.cut(None, Vec::new())
}

fn has_records(run: &mut RunTransaction) -> Result<bool> {
    let (history, one) = (run.get_history(None)?, PageRequest { size: 1, token: String::new() });
    Ok(!(history.attempts.is_empty() && history.others.is_empty())
        || history.history.is_some_and(|it| it.steps > 0)
        || !run.list_audit(None, None, one)?.0.items.is_empty()
        || cut(run)?.key_count() > 0)
}
