//! Where the members of a job wait for each other.
//!
//! Nothing here is durable. After a crash the members simply arrive again.

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, Mutex, MutexGuard};

use tokio::sync::oneshot;

use crate::error::{Result, ensure, error};
use crate::model::Member;
use crate::server::committer::stopping;
use crate::text::members;

/// Members meet only if they agree on all of this.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Occasion {
    pub run: String,
    /// 0 if the run does not exist.
    pub incarnation: u64,
    /// For messages, as in `checkpoint "step-100"`.
    pub name: String,
}

pub struct Seat<Brought, Reply> {
    pub token: u64,
    pub brought: Brought,
    pub reply: oneshot::Sender<Result<Reply>>,
}

struct Gathering<Brought, Reply> {
    count: u32,
    seats: BTreeMap<u32, Seat<Brought, Reply>>,
}

type Open<Brought, Reply> = HashMap<Occasion, Gathering<Brought, Reply>>;

pub struct Gatherings<Brought, Reply>(Mutex<Open<Brought, Reply>>);

/// A member's hold on its seat. Dropping it, as when the caller hangs up, gives the seat up.
pub struct Waiting<Brought, Reply> {
    gatherings: Arc<Gatherings<Brought, Reply>>,
    occasion: Occasion,
    member: u32,
    reply: oneshot::Receiver<Result<Reply>>,
    /// For the last to arrive: every seat, in order, for it to see answered.
    pub everyone: Option<Vec<Seat<Brought, Reply>>>,
}

impl<Brought, Reply> Gatherings<Brought, Reply> {
    pub fn new() -> Arc<Self> {
        Arc::new(Self(Mutex::default()))
    }

    pub fn arrive(
        self: &Arc<Self>,
        occasion: Occasion,
        member: Member,
        token: u64,
        brought: Brought,
    ) -> Result<Waiting<Brought, Reply>> {
        let (index, count, name) = (member.index(), member.count(), &occasion.name);
        let mut open = self.lock();
        let new = || Gathering { count, seats: BTreeMap::new() };
        let gathering = open.entry(occasion.clone()).or_insert_with(new);
        ensure!(
            gathering.count == count,
            CheckpointMismatch,
            "{name}: member {index} says that the job has {count} members, and those before it said {}",
            gathering.count
        );
        ensure!(
            gathering.seats.get(&index).is_none_or(|seat| seat.token == token),
            AlreadyExists,
            "{name}: another process is already waiting as member {index}"
        );
        let (sender, reply) = oneshot::channel();
        gathering.seats.insert(index, Seat { token, brought, reply: sender });
        let is_last = gathering.seats.len() == count as usize;
        let complete = is_last.then(|| open.remove(&occasion)).flatten();
        let everyone = complete.map(|it| it.seats.into_values().collect());
        Ok(Waiting { gatherings: self.clone(), occasion, member: index, reply, everyone })
    }

    fn lock(&self) -> MutexGuard<'_, Open<Brought, Reply>> {
        self.0.lock().expect("no holder panics")
    }
}

impl<Brought, Reply> Waiting<Brought, Reply> {
    pub async fn reply(&mut self) -> Result<Reply> {
        (&mut self.reply).await.unwrap_or_else(|_| Err(stopping()))
    }

    /// Fails the gathering for all who have arrived, unless it is already being answered.
    pub fn call_off(&mut self, token: u64) {
        let mut open = self.gatherings.lock();
        let seat = open.get(&self.occasion).and_then(|it| it.seats.get(&self.member));
        if seat.is_some_and(|seat| seat.token == token)
            && let Some(Gathering { count, seats }) = open.remove(&self.occasion)
        {
            let missing = members((0..count).filter(|index| !seats.contains_key(index)));
            let name = &self.occasion.name;
            let cause = error!(
                MembersMissing,
                "{name}: {missing} of {count} did not arrive in time, so nothing has changed"
            );
            seats.into_values().for_each(|seat| _ = seat.reply.send(Err(cause.clone())));
        }
    }
}

impl<Brought, Reply> Drop for Waiting<Brought, Reply> {
    fn drop(&mut self) {
        self.reply.close();
        let mut open = self.gatherings.lock();
        let Some(Gathering { seats, .. }) = open.get_mut(&self.occasion) else { return };
        // A retry may have taken the seat over.
        if seats.get(&self.member).is_some_and(|seat| seat.reply.is_closed()) {
            seats.remove(&self.member);
        }
        if seats.is_empty() {
            open.remove(&self.occasion);
        }
    }
}
