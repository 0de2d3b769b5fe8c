//! Handing out offsets, and remembering them under keys.

use super::Run;
use super::path::Path;
use super::records::{Key, RetiredPrefix, Slot};
use crate::error::{Result, ensure, error};
use crate::model::names::check_key;
use crate::model::{GeneratorId, Reservation, Reserve};

impl Run<'_, '_> {
    pub fn reserve(&mut self, id: &GeneratorId, request: &Reserve) -> Result<Reservation> {
        request.check()?;
        let Reserve { count, alignment, .. } = *request;
        let (path, mut slot) = self.slot(id)?;

        if let Some(key) = &request.key {
            if let Some(known) = self.txn.get(&path.tail(key))? {
                return recall(key, &known, request);
            }
            if let Some(prefix) = self.retired_prefix_of(key, &path, &slot)? {
                return Err(error!(KeyRetired, "key {key:?} of {id} was retired with {prefix:?}"));
            }
            ensure!(!request.existing_only, NotFound, "{id} has no key {key:?}");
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
            self.txn.put(&path.tail(key), &record);
            slot.key_count += 1;
        }
        slot.offset = range.end();
        self.txn.put(&path, &slot);
        Ok(range)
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
