//! Lending a state to a holder that reserves from memory.
//!
//! 1. While a state is lent, its stored offset is the mark, and the holder stays below that. So
//!    whatever becomes of the holder, no offset is handed out twice.
//! 2. A command that looks at a lent state has no effect, and [`RunTransaction::unless_lent`] names
//!    the leases that must end first. So no caller sees a mark, unless a lease has expired.
//!
//! Asking a holder and waiting for its term are the server's business, and leave no trace here.

use std::time::Duration;

use super::RunTransaction;
use super::records::{Counter, ExpiredLeases, Expiry, Lease, LeaseCount};
use super::row_key::{Rest, RowKey};
use crate::base::error::{Result, ensure};
use crate::model::{GeneratorId, GeneratorKind, Reservation};
use crate::wire::pb;

/// A lease that someone else ends sooner than this has cost more than it has saved.
const BRIEF_MS: u64 = 50;
/// After this many brief leases in a row, a state is not lent for a while.
const CONTESTS: u32 = 3;
const DECLINE_MS: u64 = 1000;
const EXPIRIES_REMEMBERED: usize = 1024;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Offer {
    /// It has the offsets up to the mark.
    Granted(Reservation),
    Declined {
        retry_after: Duration,
    },
}

/// A lease whose holder never said where it had stopped.
pub struct Expired {
    pub generator: GeneratorKind,
    pub mark: u64,
}

impl RunTransaction<'_, '_> {
    /// Runs `step`. If it has needed states that are lent, this takes back all that it wrote, and
    /// returns their leases instead.
    pub fn unless_lent<T>(&mut self, step: impl FnOnce(&mut Self) -> T) -> Result<T, Vec<u64>> {
        let savepoint = self.txn.savepoint();
        let outcome = step(self);
        let leases = self.txn.needed_leases.take();
        if leases.is_empty() {
            return Ok(outcome);
        }
        self.txn.roll_back(savepoint);
        Err(leases.into_iter().collect())
    }

    pub fn has_leases(&self) -> Result<bool> {
        Ok(self.lease_count()? > 0)
    }

    pub fn leases(&self) -> Result<Vec<u64>> {
        self.txn.scan::<Lease>(&self.row)?.into_iter().map(|(mut id, _)| id.number()).collect()
    }

    pub fn is_leased(&self, lease: u64) -> Result<bool> {
        Ok(self.txn.get::<Lease>(&self.row.number(lease))?.is_some())
    }

    /// `left_at` is where the same holder gave the state back, if it has had it before.
    pub fn lend(
        &mut self,
        id: &GeneratorId,
        lease: u64,
        count: u64,
        left_at: Option<u64>,
    ) -> Result<Offer> {
        ensure!(lease != 0, InvalidArgument, "the lease's id is missing; pick a random one");
        ensure!(count > 0, InvalidArgument, "the count is 0; lease one offset or more");
        ensure!(!self.is_leased(lease)?, AlreadyExists, "there is already a lease {lease}");
        self.check_unfenced()?;
        let (row, counter) = self.counter(id)?;
        let since_ms = self.now_ms.abs_diff(counter.lent_at_ms);
        let is_contested = counter.contests >= CONTESTS && since_ms < DECLINE_MS;
        // A full disk still takes ordinary reservations, which add no record.
        if is_contested || self.txn.room == 0 {
            let left_ms = DECLINE_MS - if is_contested { since_ms } else { 0 };
            return Ok(Offer::Declined { retry_after: Duration::from_millis(left_ms) });
        }
        let Counter { seed, offset: start, .. } = counter;
        let has_rival = since_ms < BRIEF_MS && left_at != Some(start);
        let contests = if has_rival { counter.contests + 1 } else { 0 };
        let (mark, lent_at_ms) = (start.saturating_add(count), self.now_ms);
        self.txn.put(&row, &Counter { offset: mark, lease, lent_at_ms, contests, ..counter });
        let state = row.as_bytes()[self.row.as_bytes().len()..].to_vec().into();
        self.txn.put(&self.row.number(lease), &Lease { state, start, holder: self.actor() });
        self.txn.put(&self.row, &LeaseCount { open: self.lease_count()? + 1 });
        Ok(Offer::Granted(Reservation { seed, offset: start, count: mark - start }))
    }

    /// Returns the mark, which never goes back, or nothing if the lease has ended.
    pub fn move_mark(&mut self, lease: u64, mark: u64) -> Result<Option<u64>> {
        let Some((row, counter, _)) = self.lent_state(lease)? else { return Ok(None) };
        let mark = mark.max(counter.offset);
        if mark > counter.offset {
            self.txn.put(&row, &Counter { offset: mark, ..counter });
        }
        Ok(Some(mark))
    }

    /// Ends a lease at `offset`, or where it began. One that was not recalled has had no rival.
    pub fn release(&mut self, lease: u64, offset: Option<u64>, was_recalled: bool) -> Result<()> {
        if let Some((row, counter, Lease { start, .. })) = self.lent_state(lease)? {
            let (offset, mark) = (offset.unwrap_or(start), counter.offset);
            ensure!(
                (start..=mark).contains(&offset),
                InvalidArgument,
                "lease {lease} has the offsets from {start} to {mark}, and cannot end at {offset}"
            );
            let lent_at_ms = if was_recalled { counter.lent_at_ms } else { 0 };
            self.txn.put(&row, &Counter { offset, lease: 0, lent_at_ms, ..counter });
        }
        self.forget_lease(lease)
    }

    /// Ends a lease at its mark, unless it has ended. The holder's term must be over.
    pub fn expire(&mut self, lease: u64) -> Result<Option<Expired>> {
        let lent = self.lent_state(lease)?;
        self.forget_lease(lease)?;
        let Some((row, counter, Lease { state, start, .. })) = lent else { return Ok(None) };
        let (mark, mut all) = (counter.offset, self.expiries()?);
        self.txn.put(&row, &Counter { lease: 0, ..counter });
        all.push(Expiry { lease, start, mark });
        all.drain(..all.len().saturating_sub(EXPIRIES_REMEMBERED));
        self.txn.put(&self.row, &ExpiredLeases { all });
        Ok(Some(Expired { generator: Rest::new(state).generator()?, mark }))
    }

    /// For a copy of the records, which no holder will answer.
    pub fn expire_all(&mut self) -> Result<()> {
        self.leases()?.into_iter().try_for_each(|lease| self.expire(lease).map(drop))
    }

    /// How many offsets the lease's expiry has skipped, given where its holder had stopped.
    pub fn skipped(&self, lease: u64, offset: Option<u64>) -> Result<u64> {
        let expiry = self.expiries()?.into_iter().find(|it| it.lease == lease);
        Ok(expiry.map_or(0, |it| it.mark.saturating_sub(offset.unwrap_or(it.start))))
    }

    pub(super) fn active_leases(&self, most: usize) -> Result<Vec<pb::ActiveLease>> {
        let mut active = Vec::new();
        for found in self.txn.scan_from::<Lease>(&self.row, &[]).take(most) {
            if let Some((_, counter, lease)) = self.lent_state(found?.0.number()?)? {
                let id = GeneratorId::current(Rest::new(lease.state).generator()?);
                let (holder, start, mark) = (lease.holder, lease.start, counter.offset);
                active.push(pb::ActiveLease { generator: Some((&id).into()), holder, start, mark });
            }
        }
        Ok(active)
    }

    /// Reads a counter whose offset matters. If it is lent, the command goes on with the mark, so
    /// that one attempt finds all the leases that it needs.
    pub(super) fn needed_counter(&self, row: &RowKey) -> Result<Counter> {
        let counter: Counter = self.txn.expect(row)?;
        if counter.lease != 0 {
            self.txn.needed_leases.borrow_mut().insert(counter.lease);
        }
        Ok(counter)
    }

    /// Cuts the command short if any state of the generators that it affects is lent.
    pub(super) fn need_generators(&self, affects: impl Fn(&GeneratorKind) -> bool) -> Result<()> {
        if !self.has_leases()? {
            return Ok(());
        }
        let mut needed = self.txn.needed_leases.borrow_mut();
        for (mut id, Lease { state, .. }) in self.txn.scan(&self.row)? {
            if affects(&Rest::new(state).generator()?) {
                needed.insert(id.number()?);
            }
        }
        ensure!(needed.is_empty(), Unavailable, "run {:?} has states that are lent", self.name);
        Ok(())
    }

    /// A server that knows no leases drops the counter's `lease` when it reserves. The state is then
    /// past the mark, and must not be rewound.
    fn lent_state(&self, lease: u64) -> Result<Option<(RowKey, Counter, Lease)>> {
        let Some(record) = self.txn.get::<Lease>(&self.row.number(lease))? else { return Ok(None) };
        let row = self.row.join(&Rest::new(record.state.clone()));
        let counter = self.txn.get::<Counter>(&row)?.filter(|it| it.lease == lease);
        Ok(counter.map(|counter| (row, counter, record)))
    }

    fn forget_lease(&mut self, lease: u64) -> Result<()> {
        if self.is_leased(lease)? {
            self.txn.delete::<Lease>(&self.row.number(lease));
            let open = self.lease_count()?;
            self.txn.assert(open > 0, "a run counts its leases")?;
            match open - 1 {
                0 => self.txn.delete::<LeaseCount>(&self.row),
                open => self.txn.put(&self.row, &LeaseCount { open }),
            }
        }
        Ok(())
    }

    fn expiries(&self) -> Result<Vec<Expiry>> {
        Ok(self.txn.get::<ExpiredLeases>(&self.row)?.unwrap_or_default().all)
    }

    pub(super) fn lease_count(&self) -> Result<u64> {
        Ok(self.txn.get::<LeaseCount>(&self.row)?.map_or(0, |count| count.open))
    }
}
