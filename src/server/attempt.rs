//! One try at a caller's job, which comes back untouched if it needs states that are lent.

use std::sync::Arc;

use super::access::Role;
use super::committer::{Committer, Lane, Pace, awaited};
use super::origin::Origin;
use crate::bank::machine::{Bank, RunTransaction};
use crate::base::error::Result;

/// It is copied only for a run that has leases, where it may have to be tried again.
pub trait Job<T>: FnOnce(&mut RunTransaction) -> Result<T> + Clone + Send + 'static {}
impl<T, F: FnOnce(&mut RunTransaction) -> Result<T> + Clone + Send + 'static> Job<T> for F {}

/// A job, with all that a committer must know of it.
pub struct Attempt<J> {
    pub run: String,
    pub origin: Arc<Origin>,
    pub pace: Pace,
    pub job: J,
}

pub enum Outcome<T, J> {
    Done(Result<T>),
    /// Nothing has changed. The job can be tried again once these leases have ended.
    Blocked(Vec<u64>, Attempt<J>),
}

impl<J> Attempt<J> {
    pub fn lane(&self) -> Lane {
        Lane::of(&self.run)
    }

    /// Completes once the outcome is durable.
    pub async fn make_at<T: Send + 'static>(self, committer: &Committer) -> Outcome<T, J>
    where
        J: Job<T>,
    {
        let (lane, pace, (deliver, outcome)) = (self.lane(), self.pace, awaited());
        committer.submit(lane, pace, |bank| self.make(bank), |it| deliver(it.map(|(it, _)| it)));
        outcome.await.unwrap_or_else(|cause| Outcome::Done(Err(cause)))
    }

    pub fn make<T>(self, bank: &mut Bank) -> Outcome<T, J>
    where
        J: Job<T>,
    {
        let apply =
            |run: &mut RunTransaction, origin: Arc<Origin>, job: J| match origin.principal.role {
                Role::Reader => run.read_only(job),
                _ => run.on_behalf_of(origin, job),
            };
        match bank.run(&self.run).and_then(|run| Ok((run.has_leases()?, run))) {
            Err(cause) => Outcome::Done(Err(cause)),
            Ok((false, mut run)) => Outcome::Done(apply(&mut run, self.origin, self.job)),
            Ok((true, mut run)) => {
                match run.unless_lent(|run| apply(run, self.origin.clone(), self.job.clone())) {
                    Ok(outcome) => Outcome::Done(outcome),
                    Err(leases) => Outcome::Blocked(leases, self),
                }
            }
        }
    }
}
