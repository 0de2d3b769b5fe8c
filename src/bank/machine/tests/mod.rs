mod archives;
mod audit;
mod invariants;
mod limits;
mod model;
mod prepared_cuts;
mod properties;
mod sessions;
mod steps;

use std::collections::BTreeMap;
use std::time::{Duration, SystemTime};

use bytes::Bytes;

use super::{Bank, RunTransaction};

/// A store in memory, with a clock and an entropy source that the test controls.
#[derive(Default)]
struct World {
    records: BTreeMap<Bytes, Bytes>,
    elapsed: Duration,
    entropy: rand_mt::Mt64,
}

impl World {
    /// One group commit.
    fn commit<T>(&mut self, group: impl FnOnce(&mut Bank) -> T) -> T {
        let mut entropy = || self.entropy.next_u64();
        let mut bank =
            Bank::new(&self.records, SystemTime::UNIX_EPOCH + self.elapsed, &mut entropy);
        let outcome = group(&mut bank);
        for (key, change) in bank.into_changes().unwrap() {
            match change {
                Some(value) => self.records.insert(key, value),
                None => self.records.remove(&key),
            };
        }
        outcome
    }

    fn on_run<T>(&mut self, command: impl FnOnce(&mut RunTransaction) -> T) -> T {
        self.commit(|bank| command(&mut bank.run("test").unwrap()))
    }
}
