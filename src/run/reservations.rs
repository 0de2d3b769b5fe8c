//! Handing out offsets, and remembering them under keys.

use super::Run;
use super::path::Path;
use super::records::{Key, RetiredPrefix, Slot};
use crate::error::{Result, ensure, error};
use crate::limits::KEYS_PER_STATE;
use crate::model::names::check_key;
use crate::model::{GeneratorId, Reservation, Reserve};

/// A slot that is read once and written once, however many reservations it serves.
pub struct Dispenser<'r, 'b, 's> {
    run: &'r mut Run<'b, 's>,
    id: &'r GeneratorId,
    path: Path,
    slot: Slot,
}

impl Dispenser<'_, '_, '_> {
    /// A refusal leaves the slot as it was.
    pub fn reserve(&mut self, request: &Reserve) -> Result<Reservation> {
        request.check()?;
        let Self { run, id, path, slot } = self;
        let Reserve { count, alignment, .. } = *request;

        if let Some(key) = &request.key {
            if let Some(known) = run.txn.get(&path.tail(key))? {
                return recall(key, &known, request);
            }
            if let Some(prefix) = run.retired_prefix_of(key, path, slot)? {
                return Err(error!(KeyRetired, "key {key:?} of {id} was retired with {prefix:?}"));
            }
            ensure!(!request.existing_only, NotFound, "{id} has no key {key:?}");
            ensure!(
                slot.key_count < KEYS_PER_STATE,
                LimitExceeded,
                "{id} has {KEYS_PER_STATE} keys, which is the limit; retire those of past steps"
            );
        }

        let range = Reservation::place(slot.seed, slot.offset, count, alignment).ok_or_else(|| {
            error!(
                OutOfRange,
                "{id} is at offset {}; a count of {count} with alignment {alignment} would pass \
                 2^64 - 1",
                slot.offset
            )
        })?;
        if let Some(key) = &request.key {
            let record = Key { seed: range.seed, offset: range.offset, count, alignment };
            run.txn.put(&path.tail(key), &record);
            slot.key_count += 1;
        }
        slot.offset = range.end();
        Ok(range)
    }
}

impl<'b, 's> Run<'b, 's> {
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
        let savepoint = self.txn.savepoint();
        let (path, slot) = self.atomically(|run| run.slot(id))?;
        let start = slot.offset;
        let mut dispenser = Dispenser { run: self, id, path, slot };
        let taken = take(&mut dispenser);
        let Dispenser { path, slot, .. } = dispenser;
        if slot.offset == start {
            self.txn.roll_back(savepoint);
        } else {
            self.txn.put(&path, &slot);
        }
        Ok(taken)
    }

    /// Frees the keys that start with `prefix`, bars their return, and counts them.
    pub fn retire_keys(&mut self, id: &GeneratorId, prefix: &str) -> Result<u64> {
        check_key("prefix", prefix)?;
        let (path, mut slot) = self.slot(id)?;
        if self.retired_prefix_of(prefix, &path, &slot)?.is_some() {
            return Ok(0);
        }
        let freed = self.txn.delete_under::<Key>(&path.tail(prefix))?;
        slot.key_count -= freed;
        // This prefix makes any longer one redundant.
        self.txn.delete_under::<RetiredPrefix>(&path.tail(prefix))?;
        self.bar_prefix(prefix, &path, &mut slot);
        self.txn.put(&path, &slot);
        Ok(freed)
    }

    pub(super) fn bar_prefix(&mut self, prefix: &str, path: &Path, slot: &mut Slot) {
        self.txn.put(&path.tail(prefix), &RetiredPrefix {});
        let length = prefix.len() as u32;
        if !slot.retired_lengths.contains(&length) {
            slot.retired_lengths.push(length);
        }
    }

    fn retired_prefix_of<'k>(
        &self,
        key: &'k str,
        path: &Path,
        slot: &Slot,
    ) -> Result<Option<&'k str>> {
        for prefix in slot.retired_lengths.iter().filter_map(|&length| key.get(..length as usize)) {
            if self.txn.get::<RetiredPrefix>(&path.tail(prefix))?.is_some() {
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
