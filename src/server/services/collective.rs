//! A call that every member of a job makes: each waits, and the last one's arrival applies it.

use std::sync::Arc;
use std::time::Duration;

use itertools::Itertools;
use tokio::time::{Instant, sleep_until};

use super::Service;
use super::gatherings::{Gatherings, Occasion, Seat};
use crate::error::{Result, ensure};
use crate::limits::COLLECTIVE_WAIT;
use crate::model::Member;
use crate::model::names::run_name;
use crate::run::Run;
use crate::server::calls::Call;
use crate::server::committer::{Pace, stopping};
use crate::wire::{Reply, pb, required};

/// How often a member that waits looks at the run, which may have been restored meanwhile. A retry
/// that arrives just as its first attempt is being applied also finds its reply that way.
const LOOK_AGAIN: Duration = Duration::from_secs(1);

pub trait Collective: Clone + Send + Sync + 'static {
    type Brought: Send + 'static;
    type Reply: Reply;

    const METHOD: &str;

    /// Members meet only under the same name.
    fn name(&self) -> String;
    /// Refuses early what would be refused once everyone has arrived.
    fn admit(&self, run: &mut Run, incarnation: u64) -> Result<()>;
    /// Takes what each member brought, and returns the reply to each.
    fn apply(&self, run: &mut Run, brought: Vec<Self::Brought>) -> Result<Vec<Self::Reply>>;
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
        gatherings: &Arc<Gatherings<C::Brought, C::Reply>>,
        call: C,
        caller: Caller,
        brought: C::Brought,
    ) -> Result<C::Reply> {
        let incarnation = match caller.standing(&call).await? {
            Standing::Answered(reply) => return Ok(reply),
            Standing::Waiting { incarnation } => incarnation,
        };
        let occasion = Occasion { run: caller.run.clone(), incarnation, name: call.name() };
        let mut waiting =
            gatherings.arrive(occasion.clone(), caller.member, caller.token, brought)?;
        if let Some(everyone) = waiting.everyone.take() {
            // In a task of its own, since the others depend on it even if this caller hangs up.
            tokio::spawn(caller.clone().answer(call.clone(), occasion, everyone));
        }
        while Instant::now() < caller.deadline {
            tokio::select! {
                reply = waiting.reply() => return reply,
                () = self.stopping.cancelled() => return Err(stopping()),
                () = sleep_until(caller.deadline.min(Instant::now() + LOOK_AGAIN)) => {}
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
        let look = move |run: &mut Run| {
            if let Some(reply) = run.handout(member, token)? {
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
        occasion: Occasion,
        seats: Vec<Seat<C::Brought, C::Reply>>,
    ) {
        let (tokens, brought, senders): (Vec<_>, Vec<_>, Vec<_>) =
            seats.into_iter().map(|it| (it.token, it.brought, it.reply)).multiunzip();
        let subject = format!("{} of {} members", occasion.name, senders.len());
        let log = self.call.notable(C::METHOD, &self.run, subject);
        let apply = move |run: &mut Run| {
            // Every member has retried while their first attempts were being applied.
            let earlier = (0..).zip(&tokens).map(|(member, &token)| run.handout(member, token));
            if let Some(replies) = earlier.collect::<Result<_>>()? {
                return Ok(replies);
            }
            ensure!(
                run.incarnation()? == occasion.incarnation,
                StaleIncarnation,
                "run {:?} was restored, deleted or created while its members were waiting; join it again",
                occasion.run
            );
            run.atomically(|run| {
                let mut replies = call.apply(run, brought)?;
                let incarnation = run.incarnation()?;
                replies.iter_mut().for_each(|reply| reply.set_incarnation(incarnation));
                run.store_handouts(&tokens, &replies).map(|()| replies)
            })
        };
        match self.call.on_run(Pace::Slow, &self.run, apply).await {
            Ok(replies) => {
                log();
                senders.into_iter().zip(replies).for_each(|(to, reply)| _ = to.send(Ok(reply)));
            }
            Err(cause) => senders.into_iter().for_each(|to| _ = to.send(Err(cause.clone()))),
        }
    }
}
