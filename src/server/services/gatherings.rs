//! Where the members of a job wait for each other.
//!
//! Nothing here is durable. After a crash the members simply arrive again.

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, SystemTime};

use tokio::sync::oneshot;
use tokio::time::{Instant, sleep};
use tokio_util::sync::CancellationToken;

use crate::base::error::{Result, ensure, error};
use crate::base::text::members;
use crate::model::Member;
use crate::server::committer::stopping;
use crate::server::presence::NOTICED_WITHIN;
use crate::wire::pb;

const TRY_AGAIN: Duration = Duration::from_millis(100);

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
    since: SystemTime,
    count: u32,
    seats: BTreeMap<u32, Seat<Input, Reply>>,
    dispute: Dispute,
}

/// Each process that waits for another's seat has a clone. Calling the gathering off cancels it.
type Dispute = Arc<CancellationToken>;

type Open<Input, Reply> = HashMap<GatheringId, Gathering<Input, Reply>>;

pub struct Gatherings<Input, Reply>(Mutex<Open<Input, Reply>>);

/// A member's hold on its seat. Dropping it, as when the caller hangs up, gives the seat up.
pub struct Waiting<Input, Reply> {
    gatherings: Arc<Gatherings<Input, Reply>>,
    id: GatheringId,
    member: u32,
    reply: oneshot::Receiver<Result<Reply>>,
}

impl<Input, Reply> Gatherings<Input, Reply> {
    pub fn new() -> Arc<Self> {
        Arc::new(Self(Mutex::default()))
    }

    /// If another process has the seat, it may have vanished and be about to lose it. So this waits
    /// for the seat until `deadline` at most, and the gathering cannot complete meanwhile.
    pub async fn arrive(
        self: &Arc<Self>,
        id: GatheringId,
        member: Member,
        (token, input): (u64, Input),
        deadline: Instant,
    ) -> Result<Waiting<Input, Reply>> {
        let (index, (sender, reply)) = (member.index(), oneshot::channel());
        let deadline = deadline.min(Instant::now() + NOTICED_WITHIN);
        let mut seat = Some(Seat { token, input, reply: sender });
        let mut dispute = self.sit_down(&id, member, &mut seat)?;
        while let Some(standing) = &dispute {
            ensure!(
                Instant::now() < deadline
                    && standing.run_until_cancelled(sleep(TRY_AGAIN)).await.is_some(),
                AlreadyExists,
                "{}: another process is already waiting as member {index}",
                id.name
            );
            dispute = self.sit_down(&id, member, &mut seat)?;
        }
        Ok(Waiting { gatherings: self.clone(), id, member: index, reply })
    }

    pub fn waits(&self, run: &str) -> Vec<pb::Wait> {
        let shown = |(id, gathering): (&GatheringId, &Gathering<_, _>)| pb::Wait {
            name: id.name.clone(),
            since: Some(gathering.since.into()),
            members: gathering.count,
            arrived: gathering.seats.keys().copied().collect(),
        };
        self.lock().iter().filter(|(id, _)| id.run == run).map(shown).collect()
    }

    /// Takes the `seat`, or else returns a dispute over it.
    fn sit_down(
        &self,
        id: &GatheringId,
        member: Member,
        seat: &mut Option<Seat<Input, Reply>>,
    ) -> Result<Option<Dispute>> {
        let (index, count, name) = (member.index(), member.count(), &id.name);
        let mut open = self.lock();
        let new = || Gathering {
            since: SystemTime::now(),
            count,
            seats: BTreeMap::new(),
            dispute: Dispute::default(),
        };
        let gathering = open.entry(id.clone()).or_insert_with(new);
        ensure!(
            gathering.count == count,
            CheckpointMismatch,
            "{name}: member {index} says that the job has {count} members, and those before it said {}",
            gathering.count
        );
        let holder = gathering.seats.get(&index).map(|it| it.token);
        let Some(seat) = seat.take_if(|it| holder.is_none_or(|token| token == it.token)) else {
            return Ok(Some(gathering.dispute.clone()));
        };
        gathering.seats.insert(index, seat);
        Ok(None)
    }

    fn lock(&self) -> MutexGuard<'_, Open<Input, Reply>> {
        self.0.lock().expect("no holder panics")
    }
}

impl<Input, Reply> Waiting<Input, Reply> {
    pub async fn reply(&mut self) -> Result<Reply> {
        (&mut self.reply).await.unwrap_or_else(|_| Err(stopping()))
    }

    /// Once every seat is taken and none is disputed, gives them in order to the first who asks, for
    /// it to see answered.
    pub fn take_everyone(&self) -> Option<Vec<Seat<Input, Reply>>> {
        let mut open = self.gatherings.lock();
        let Gathering { count, seats, dispute, .. } = open.get(&self.id)?;
        let is_complete = seats.len() == *count as usize && Arc::strong_count(dispute) == 1;
        is_complete.then(|| open.remove(&self.id))?.map(|it| it.seats.into_values().collect())
    }

    pub fn is_being_answered(&self) -> bool {
        !self.gatherings.lock().contains_key(&self.id)
    }

    /// Fails the gathering for all who have arrived, unless it is already being answered.
    pub fn call_off(&mut self, token: u64) {
        let mut open = self.gatherings.lock();
        let seat = open.get(&self.id).and_then(|it| it.seats.get(&self.member));
        if seat.is_some_and(|seat| seat.token == token)
            && let Some(Gathering { count, seats, dispute, .. }) = open.remove(&self.id)
        {
            let missing = members((0..count).filter(|index| !seats.contains_key(index)));
            let name = &self.id.name;
            let cause = match seats.len() == count as usize {
                true => error!(
                    AlreadyExists,
                    "{name}: two processes have arrived as the same member, so nothing has changed"
                ),
                false => error!(
                    MembersMissing,
                    "{name}: {missing} of {count} did not arrive in time, so nothing has changed"
                ),
            };
            dispute.cancel();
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
