//! Where the members of a job wait for each other.
//!
//! Nothing here is durable. After a crash the members simply arrive again.

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, Mutex, MutexGuard};

use tokio::sync::oneshot;

use crate::base::error::{Result, ensure, error};
use crate::base::text::members;
use crate::model::Member;
use crate::server::committer::stopping;

/// Members meet only if they agree on all of this.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct GatheringId {
    pub run: String,
    /// 0 if the run does not exist.
    pub incarnation: u64,
    /// For messages, as in `checkpoint "step-100"`.
    pub name: String,
}

pub struct Seat<Input, Reply> {
    pub token: u64,
    pub input: Input,
    pub reply: oneshot::Sender<Result<Reply>>,
}

struct Gathering<Input, Reply> {
    count: u32,
    seats: BTreeMap<u32, Seat<Input, Reply>>,
}

type Open<Input, Reply> = HashMap<GatheringId, Gathering<Input, Reply>>;

pub struct Gatherings<Input, Reply>(Mutex<Open<Input, Reply>>);

/// A member's hold on its seat. Dropping it, as when the caller hangs up, gives the seat up.
pub struct Waiting<Input, Reply> {
    gatherings: Arc<Gatherings<Input, Reply>>,
    id: GatheringId,
    member: u32,
    reply: oneshot::Receiver<Result<Reply>>,
    /// For the last to arrive: every seat, in order, for it to see answered.
    pub everyone: Option<Vec<Seat<Input, Reply>>>,
}

impl<Input, Reply> Gatherings<Input, Reply> {
    pub fn new() -> Arc<Self> {
        Arc::new(Self(Mutex::default()))
    }

    pub fn arrive(
        self: &Arc<Self>,
        id: GatheringId,
        member: Member,
        token: u64,
        input: Input,
    ) -> Result<Waiting<Input, Reply>> {
        let (index, count, name) = (member.index(), member.count(), &id.name);
        let mut open = self.lock();
        let new = || Gathering { count, seats: BTreeMap::new() };
        let gathering = open.entry(id.clone()).or_insert_with(new);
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
        gathering.seats.insert(index, Seat { token, input, reply: sender });
        let is_last = gathering.seats.len() == count as usize;
        let complete = is_last.then(|| open.remove(&id)).flatten();
        let everyone = complete.map(|it| it.seats.into_values().collect());
        Ok(Waiting { gatherings: self.clone(), id, member: index, reply, everyone })
    }

    fn lock(&self) -> MutexGuard<'_, Open<Input, Reply>> {
        self.0.lock().expect("no holder panics")
    }
}

impl<Input, Reply> Waiting<Input, Reply> {
    pub async fn reply(&mut self) -> Result<Reply> {
        (&mut self.reply).await.unwrap_or_else(|_| Err(stopping()))
    }

    pub fn is_being_answered(&self) -> bool {
        !self.gatherings.lock().contains_key(&self.id)
    }

    /// Fails the gathering for all who have arrived, unless it is already being answered.
    pub fn call_off(&mut self, token: u64) {
        let mut open = self.gatherings.lock();
        let seat = open.get(&self.id).and_then(|it| it.seats.get(&self.member));
        if seat.is_some_and(|seat| seat.token == token)
            && let Some(Gathering { count, seats }) = open.remove(&self.id)
        {
            let missing = members((0..count).filter(|index| !seats.contains_key(index)));
            let name = &self.id.name;
            let cause = error!(
                MembersMissing,
                "{name}: {missing} of {count} did not arrive in time, so nothing has changed"
            );
            seats.into_values().for_each(|seat| _ = seat.reply.send(Err(cause.clone())));
        }
    }
}

impl<Input, Reply> Drop for Waiting<Input, Reply> {
    fn drop(&mut self) {
        self.reply.close();
        let mut open = self.gatherings.lock();
        let Some(Gathering { seats, .. }) = open.get_mut(&self.id) else { return };
        // A retry may have taken the seat over.
        if seats.get(&self.member).is_some_and(|seat| seat.reply.is_closed()) {
            seats.remove(&self.member);
        }
        if seats.is_empty() {
            open.remove(&self.id);
        }
    }
}
