//! Handing out offsets, and remembering them under keys.

use super::RunTransaction;
use super::records::{Counter, Key, RetiredPrefix};
use super::row_key::RowKey;
use crate::base::error::{Result, bail, ensure, error};
use crate::base::limits::KEYS_PER_STATE;
use crate::model::names::check_key;
use crate::model::{GeneratorId, Reservation, Reserve};

/// A counter that is read once and written once, however many reservations it serves.
pub struct Dispenser<'r, 'b, 's> {
    run: &'r mut RunTransaction<'b, 's>,
    id: &'r GeneratorId,
    row: RowKey,
    counter: Counter,
}

impl Dispenser<'_, '_, '_> {
    /// A refusal leaves the counter as it was.
    pub fn reserve(&mut self, request: &Reserve) -> Result<Reservation> {
        request.check()?;
        let Self { run, id, row, counter } = self;
        let Reserve { count, alignment, .. } = *request;

        let keyed = request.key.as_ref().map(|key| (key, row.tail(key)));
        if let Some((key, key_row)) = &keyed {
            if let Some(known) = run.txn.get(key_row)? {
                let range = recall(key, &known, request)?;
                run.txn
                    .assert(range.end() <= counter.offset, "a key's range has been handed out")?;
                return request.check_seeds(range).map(|()| range);
            }
            if let Some(prefix) = run.retired_prefix_of(key, row, counter)? {
                bail!(KeyRetired, "key {key:?} of {id} was retired with {prefix:?}");
            }
            ensure!(!request.existing_only, NotFound, "{id} has no key {key:?}");
            ensure!(
                counter.key_count < KEYS_PER_STATE,
                LimitExceeded,
                "{id} has {KEYS_PER_STATE} keys, which is the limit; retire those of past steps"
            );
        }

        let range = Reservation::place(counter.seed, counter.offset, count, alignment).ok_or_else(|| {
            error!(
                OutOfRange,
                "{id} is at offset {}; a count of {count} with alignment {alignment} would pass \
                 2^64 - 1",
                counter.offset
            )
        })?;
        request.check_seeds(range)?;
        let padding = range.offset.checked_sub(counter.offset);
        let follows_on = padding.is_some_and(|it| it < alignment.into());
        run.txn.assert(follows_on, "no offset is repeated or skipped")?;
        if let Some((_, key_row)) = &keyed {
            let record = Key { seed: range.seed, offset: range.offset, count, alignment };
            run.txn.put(key_row, &record);
            counter.key_count += 1;
        }
        counter.offset = range.end();
        Ok(range)
    }
}

impl<'b, 's> RunTransaction<'b, 's> {
    pub fn reserve(&mut self, id: &GeneratorId, request: &Reserve) -> Result<Reservation> {
        request.check()?;
        self.dispense(id, |dispenser| dispenser.reserve(request))?
    }

    /// Lets `take` make any number of reservations. If it takes no offsets, nothing changes, so
    /// refusals do not count as a device's first use.
    pub fn dispense<T>(
        &mut self,
        id: &GeneratorId,
        take: impl FnOnce(&mut Dispenser<'_, 'b, 's>) -> T,
    ) -> Result<T> {
        self.check_unfenced()?;
        let savepoint = self.txn.savepoint();
        let (row, counter) = self.atomically(|run| run.counter(id))?;
        let start = counter.offset;
        let mut dispenser = Dispenser { run: self, id, row, counter };
        let taken = take(&mut dispenser);
        let Dispenser { row, counter, .. } = dispenser;
        if counter.offset == start {
            self.txn.roll_back(savepoint);
        } else {
            self.txn.put(&row, &counter);
        }
        Ok(taken)
    }

    /// Frees the keys that start with `prefix`, bars their return, and counts them.
    pub fn retire_keys(&mut self, id: &GeneratorId, prefix: &str) -> Result<u64> {
        check_key("prefix", prefix)?;
        let (row, mut counter) = self.counter(id)?;
        if self.retired_prefix_of(prefix, &row, &counter)?.is_some() {
            return Ok(0);
        }
        let freed = self.txn.delete_under::<Key>(&row.tail(prefix))?;
        self.txn.assert(freed <= counter.key_count, "a state counts its keys")?;
        counter.key_count -= freed;
        // This prefix makes any longer one redundant.
        self.txn.delete_under::<RetiredPrefix>(&row.tail(prefix))?;
        self.bar_prefix(prefix, &row, &mut counter);
        self.txn.put(&row, &counter);
        Ok(freed)
    }

    pub(super) fn bar_prefix(&mut self, prefix: &str, row: &RowKey, counter: &mut Counter) {
        self.txn.put(&row.tail(prefix), &RetiredPrefix {});
        let length = prefix.len() as u32;
        if !counter.retired_lengths.contains(&length) {
            counter.retired_lengths.push(length);
        }
    }

    fn retired_prefix_of<'k>(
        &self,
        key: &'k str,
        row: &RowKey,
        counter: &Counter,
    ) -> Result<Option<&'k str>> {
        for prefix in
            counter.retired_lengths.iter().filter_map(|&length| key.get(..length as usize))
        {
            if self.txn.get::<RetiredPrefix>(&row.tail(prefix))?.is_some() {
                return Ok(Some(prefix));
            }
        }
        Ok(None)
    }
}

fn recall(key: &str, known: &Key, request: &Reserve) -> Result<Reservation> {
    let Key { seed, offset, count, alignment } = *known;
    ensure!(
        (count, alignment) == (request.count, request.alignment),
        AlreadyExists,
        "key {key:?} was reserved with count {count} and alignment {alignment}, \
         not count {} and alignment {}",
        request.count,
        request.alignment
    );
    Ok(Reservation::place(seed, offset, count, alignment)
        .expect("the range fitted when it was made"))
}
