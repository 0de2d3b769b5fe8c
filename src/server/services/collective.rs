//! A call that every member of a job makes: each waits, and the last one's arrival applies it.

use std::sync::Arc;
use std::time::Duration;

use itertools::Itertools;
use tokio::time::{Instant, sleep_until};

use super::Service;
use super::gatherings::{GatheringId, Gatherings, Seat};
use crate::bank::machine::RunTransaction;
use crate::base::error::{Result, ensure, error};
use crate::base::limits::COLLECTIVE_WAIT;
use crate::model::Member;
use crate::model::names::run_name;
use crate::server::calls::Call;
use crate::server::committer::{Pace, stopping};
use crate::wire::{Reply, pb, required};

/// How often a member that waits looks at the run, which may have been restored meanwhile. A retry
/// that arrives just as its first attempt is being applied also finds its reply that way.
const LOOK_AGAIN: Duration = Duration::from_secs(1);
/// The members of a larger job look less often, or their looks alone would keep the server busy.
const LOOKS_AT_A_TIME: u32 = 1000;

pub trait Collective: Clone + Send + Sync + 'static {
    type Input: Clone + Send + 'static;
    type Reply: Reply;

    const METHOD: &str;

    /// Members meet only under the same name.
    fn name(&self) -> String;
    /// What the log calls it.
    fn subject(&self, _inputs: &[Self::Input]) -> String {
        self.name()
    }
    /// Refuses early what would be refused once everyone has arrived.
    fn admit(&self, run: &mut RunTransaction, incarnation: u64) -> Result<()>;
    /// Takes each member's input, and returns the reply to each.
    fn apply(&self, run: &mut RunTransaction, inputs: Vec<Self::Input>)
    -> Result<Vec<Self::Reply>>;
}

/// Who is calling.
#[derive(Clone)]
pub struct Caller {
    call: Call,
    run: String,
    incarnation: u64,
    pub member: Member,
    token: u64,
    deadline: Instant,
}

enum Standing<Reply> {
    Answered(Reply),
    Waiting { incarnation: u64 },
}

impl Caller {
    pub fn new(
        call: Call,
        run: &str,
        incarnation: u64,
        arrival: Option<pb::Arrival>,
    ) -> Result<Self> {
        let pb::Arrival { member, members, token, wait_ms } = required(arrival, "arrival")?;
        ensure!(token != 0, InvalidArgument, "the arrival's token is missing");
        let deadline = Instant::now() + COLLECTIVE_WAIT.min(Duration::from_millis(wait_ms.into()));
        let (run, member) = (run_name(run)?.to_owned(), Member::new(member, members)?);
        Ok(Self { call, run, incarnation, member, token, deadline })
    }
}

impl Service {
    pub(super) async fn gather<C: Collective>(
        &self,
        gatherings: &Arc<Gatherings<C::Input, C::Reply>>,
        call: C,
        caller: Caller,
        input: C::Input,
    ) -> Result<C::Reply> {
        let incarnation = match caller.standing(&call).await? {
            Standing::Answered(reply) => return Ok(reply),
            Standing::Waiting { incarnation } => incarnation,
        };
        let id = GatheringId { run: caller.run.clone(), incarnation, name: call.name() };
        let arrival =
            gatherings.arrive(id.clone(), caller.member, (caller.token, input), caller.deadline);
        let mut waiting =
            self.stopping.run_until_cancelled(arrival).await.ok_or_else(stopping)??;
        let pause = LOOK_AGAIN * caller.member.count().div_ceil(LOOKS_AT_A_TIME);
        loop {
            // The last to arrive finds them all, unless a seat was disputed then.
            if let Some(everyone) = waiting.take_everyone() {
                // In a task of its own, since the others depend on it even if this caller hangs up.
                tokio::spawn(caller.clone().answer(call.clone(), id.clone(), everyone));
            }
            if Instant::now() >= caller.deadline {
                break;
            }
            tokio::select! {
                reply = waiting.reply() => return reply,
                () = self.stopping.cancelled() => return Err(stopping()),
                () = sleep_until(caller.deadline.min(Instant::now() + pause)) => {}
            }
            // Looks would pile up behind the call, and then each read a reply that is on its way.
            if waiting.is_being_answered() {
                return waiting.reply().await;
            }
            if let Standing::Answered(reply) = caller.standing(&call).await? {
                return Ok(reply);
            }
        }
        waiting.call_off(caller.token);
        waiting.reply().await
    }
}

impl Caller {
    async fn standing<C: Collective>(&self, call: &C) -> Result<Standing<C::Reply>> {
        let (call, Self { member, token, incarnation, .. }) = (call.clone(), self);
        let (member, token, incarnation) = (member.index(), *token, *incarnation);
        let look = move |run: &mut RunTransaction| {
            if let Some(reply) = run.stored_reply(member, token)? {
                return Ok(Standing::Answered(reply));
            }
            call.admit(run, incarnation)?;
            Ok(Standing::Waiting { incarnation: run.incarnation()? })
        };
        self.call.on_run(Pace::Quick, &self.run, look).await
    }

    async fn answer<C: Collective>(
        self,
        call: C,
        id: GatheringId,
        seats: Vec<Seat<C::Input, C::Reply>>,
    ) {
        let (tokens, inputs, senders): (Vec<_>, Vec<_>, Vec<_>) =
            seats.into_iter().map(|it| (it.token, it.input, it.reply)).multiunzip();
        let subject = format!("{} of {} members", call.subject(&inputs), senders.len());
        let log = self.call.notable(C::METHOD, &self.run, subject);
        let apply = move |run: &mut RunTransaction| {
            run.collective_once(&tokens, id.incarnation, |run| {
                let mut replies = call.apply(run, inputs)?;
                let incarnation = run.incarnation()?;
                replies.iter_mut().for_each(|reply| reply.set_incarnation(incarnation));
                Ok(replies)
            })
        };
        match self.call.on_run(Pace::Slow, &self.run, apply).await {
            Ok(replies) => {
                log();
                senders.into_iter().zip(replies).for_each(|(to, reply)| _ = to.send(Ok(reply)));
            }
            // That was one member's token. On a retry, each is judged by its own.
            Err(cause) if cause.kind().is_about_access() => {
                let again = error!(Unavailable, "a member's token has just been changed");
                senders.into_iter().for_each(|to| _ = to.send(Err(again.clone())));
            }
            Err(cause) => senders.into_iter().for_each(|to| _ = to.send(Err(cause.clone()))),
        }
    }
}
