//! Shortening a log. A sweep writes every record again, a stretch with each commit, so that the
//! older commits can go without the run ever waiting for a whole copy.

use std::collections::BTreeMap;
use std::ops::Bound;

use bytes::Bytes;

use crate::bank::machine::Changes;

/// Less garbage than this is never worth a sweep.
const SLACK_BYTES: usize = 1 << 20;
/// What a sweep adds to a commit, unless the commit itself is larger.
const STRETCH_BYTES: usize = 256 << 10;
/// At least what a payload spends on a record beside its key and value, so that a log that has just
/// been swept is not due again.
const RECORD_OVERHEAD: usize = 16;

pub struct Sweeper {
    log_weight: usize,
    record_bytes: usize,
    /// The most that the records have taken since the last sweep began.
    most_record_bytes: usize,
    current: Option<Sweep>,
}

struct Sweep {
    first_sequence: u64,
    older_weight: usize,
    last_key: Option<Bytes>,
}

fn size(key: &Bytes, value: Option<&Bytes>) -> usize {
    value.map_or(0, |value| key.len() + value.len() + RECORD_OVERHEAD)
}

impl Sweeper {
    pub fn new(records: &BTreeMap<Bytes, Bytes>, log_weight: usize) -> Self {
        let record_bytes = records.iter().map(|(key, value)| size(key, Some(value))).sum();
        Self { log_weight, record_bytes, most_record_bytes: record_bytes, current: None }
    }

    pub fn note_change(&mut self, key: &Bytes, old: Option<&Bytes>, new: Option<&Bytes>) {
        self.record_bytes = self.record_bytes + size(key, new) - size(key, old);
    }

    pub fn note_commit(&mut self, weight: usize) {
        self.log_weight += weight;
        self.most_record_bytes = self.most_record_bytes.max(self.record_bytes);
    }

    /// Whoever deletes much of a run wants the room back, however short the log.
    pub fn is_due(&self) -> bool {
        self.current.is_some()
            || self.log_weight > 2 * self.record_bytes + SLACK_BYTES
            || self.most_record_bytes > self.record_bytes + self.record_bytes / 16 + SLACK_BYTES
    }

    /// Adds the next stretch to `changes`, if a sweep is due. If that was its last, returns the
    /// first commit that is needed from now on.
    pub fn advance(
        &mut self,
        records: &BTreeMap<Bytes, Bytes>,
        sequence: u64,
        changes: &mut Changes,
    ) -> Option<u64> {
        if self.current.is_none() && self.is_due() {
            self.most_record_bytes = self.record_bytes;
            let older_weight = self.log_weight;
            self.current = Some(Sweep { first_sequence: sequence, older_weight, last_key: None });
        }
        let sweep = self.current.as_mut()?;
        // As fast as the log grows, so that large commits cannot outrun it.
        let mut room = STRETCH_BYTES.max(changes.values().flatten().map(Bytes::len).sum());
        let start = sweep.last_key.clone().map_or(Bound::Unbounded, Bound::Excluded);
        for (key, value) in records.range((start, Bound::Unbounded)) {
            if room == 0 {
                return None;
            }
            room = room.saturating_sub(size(key, Some(value)));
            changes.insert(key.clone(), Some(value.clone()));
            sweep.last_key = Some(key.clone());
        }
        self.log_weight -= sweep.older_weight;
        self.current.take().map(|done| done.first_sequence)
    }
}
