//! A handle on a run: its lifecycle and its generators.

use std::sync::Arc;

use itertools::Itertools;

use super::caller::Caller;
use super::connection::Connection;
use super::merger::Merger;
use super::{Generator, all_pages};
use crate::base::error::Result;
use crate::model::{Device, GeneratorId, GeneratorInfo, Reservation, Reserve, RunInfo};
use crate::wire::{Request, pb, required};

/// A handle on one run, from [`Client::run`](crate::Client::run).
///
/// Every call is retried until the client's timeout, and a retried change takes effect once.
/// A handle stays with the first incarnation that it sees: once the run is restored or deleted,
/// even through this handle, every call on it and on its generators fails as
/// [`StaleIncarnation`](crate::ErrorKind::StaleIncarnation).
///
/// Clones share the incarnation and one reservation stream, so clone a handle rather than take
/// a new one for each task.
#[derive(Clone, Debug)]
pub struct Run {
    pub(super) caller: Arc<Caller>,
    pub(super) merger: Merger,
}

impl Run {
    pub(super) fn new(connection: Arc<Connection>, name: &str, incarnation: u64) -> Self {
        let caller = Arc::new(Caller::new(connection, name, incarnation));
        Self { merger: Merger::start(caller.clone()), caller }
    }

    /// The run's name.
    pub fn name(&self) -> &str {
        &self.caller.run
    }

    /// The incarnation that this handle is bound to, once it has seen one.
    pub fn incarnation(&self) -> Option<u64> {
        self.caller.incarnation()
    }

    /// Makes sure that the run exists and has a root seed, and returns that. Every worker of a job
    /// can call this. It is an error if `root_seed` is given and the run has another.
    pub async fn join(&self, root_seed: Option<u64>) -> Result<u64> {
        let reply =
            self.caller.call(pb::JoinRunRequest { root_seed, ..Default::default() }).await?;
        required(reply.root_seed, "root seed")
    }

    /// Summarizes the run.
    pub async fn info(&self) -> Result<RunInfo> {
        required(self.caller.call(pb::GetRunRequest::default()).await?.info, "run")?.try_into()
    }

    /// Removes the run with its generators, stored snapshots and audit. This handle becomes stale.
    /// The server keeps a copy for a week, and refuses if it has no room for one.
    pub async fn delete(&self) -> Result<()> {
        self.caller.call(pb::DeleteRunRequest::default()).await.map(drop)
    }

    /// As [`delete`](Self::delete), but the server keeps no copy.
    pub async fn delete_for_good(&self) -> Result<()> {
        self.caller.call(pb::DeleteRunRequest { purge: true, ..Default::default() }).await.map(drop)
    }

    /// Frees the server's retry bookkeeping now. Dropping the last clone does that in the
    /// background, which a program that is about to exit would not wait for.
    pub async fn close(self) {
        self.caller.close().await;
    }

    /// Creates a named generator. It is an error if the run has one of that name.
    pub async fn set_random_seed_generator(&self, name: &str, seed: u64) -> Result<Generator> {
        self.create(name, seed, false).await
    }

    /// Creates a named generator, or accepts one that was created with this same seed and
    /// leaves it where it is. Every worker of a job can call this.
    pub async fn ensure_random_seed_generator(&self, name: &str, seed: u64) -> Result<Generator> {
        self.create(name, seed, true).await
    }

    /// Looks up a named generator.
    pub async fn get_random_seed_generator(&self, name: &str) -> Result<Generator> {
        let generator = self.generator(GeneratorId::named(name)?);
        let request =
            pb::GetRandomSeedGeneratorRequest { name: name.to_owned(), ..Default::default() };
        self.caller.call(request).await?;
        Ok(generator)
    }

    /// A device's default generator, which the server makes on its first use.
    pub fn default_generator(&self, device: Device) -> Generator {
        self.generator(device.into())
    }

    /// A handle on any generator, without asking the server whether it exists.
    pub fn generator(&self, id: GeneratorId) -> Generator {
        Generator::new(self.clone(), id)
    }

    /// Every generator of the run: devices first, then names.
    pub async fn list_generators(&self) -> Result<Vec<GeneratorInfo>> {
        all_pages(|page_token| async {
            let request = pb::ListGeneratorsRequest { page_token, ..Default::default() };
            let page = self.caller.call(request).await?;
            Ok((page.generators, page.next_page_token))
        })
        .await
    }

    /// Makes several reservations in order, across generators: all of them or none.
    pub async fn reserve_batch(
        &self,
        requests: impl IntoIterator<Item = (GeneratorId, Reserve)>,
    ) -> Result<Vec<Reservation>> {
        let entry = |(id, request): (_, Reserve)| {
            request.check().map(|()| pb::ReservationRequest::new(&id, request))
        };
        let requests = requests.into_iter().map(entry).try_collect()?;
        let reply =
            self.caller.call(pb::ReserveBatchRequest { requests, ..Default::default() }).await?;
        reply.reservations.into_iter().map(TryInto::try_into).collect()
    }

    /// Does now what the first change would have to do.
    pub(crate) async fn warm_up(&self) -> Result<()> {
        self.caller
            .session(pb::ReserveStreamRequest::METHOD, self.caller.connection.deadline())
            .await
            .map(drop)
    }

    /// For the calls that have no method of their own.
    pub(crate) async fn call<Q: Request>(&self, request: Q) -> Result<Q::Reply> {
        self.caller.call(request).await
    }

    pub(crate) async fn create(&self, name: &str, seed: u64, exist_ok: bool) -> Result<Generator> {
        let generator = self.generator(GeneratorId::named(name)?);
        let (name, seed) = (name.to_owned(), Some(seed));
        let request =
            pb::SetRandomSeedGeneratorRequest { name, seed, exist_ok, ..Default::default() };
        self.caller.call(request).await?;
        Ok(generator)
    }
}
