//! A model of one generator that shares no code with the state machine.
//!
//! A commit that failed may or may not have taken effect, so the auditor keeps every history that
//! is still possible. A reply strikes out those that would have given another, and one must remain.

use std::collections::BTreeMap;

use crate::ErrorKind;
use crate::base::error::Result;

#[derive(Clone, Debug)]
pub enum Op {
    Reserve {
        count: u64,
        key: Option<String>,
    },
    Reseed(u64),
    Snapshot(String),
    Restore(String),
    /// With a byte for the state of each member.
    Checkpoint {
        label: String,
        states: Vec<u8>,
    },
    Resume {
        label: String,
        members: usize,
    },
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Outcome {
    pub incarnation: u64,
    /// The seed and the offset.
    pub range: Option<(u64, u64)>,
    /// What the members got back.
    pub states: Vec<u8>,
}

/// The client and its sequence number, the incarnation it sent, what it asked, and the answer.
pub type Call<'a> = ((usize, u64), u64, &'a Op, &'a Result<Outcome>);
type Answer = Result<Outcome, ErrorKind>;

#[derive(Clone, Debug, Default, PartialEq)]
struct Generator {
    seed: u64,
    offset: u64,
    /// The offset and the count.
    keys: BTreeMap<String, (u64, u64)>,
}

#[derive(Clone, Debug, PartialEq)]
struct Snapshot {
    generator: Generator,
    incarnation: u64,
    states: Vec<u8>,
}

#[derive(Clone, Debug, Default, PartialEq)]
struct History {
    incarnation: u64,
    generator: Generator,
    snapshots: BTreeMap<String, Snapshot>,
    last_calls: BTreeMap<usize, (u64, Answer)>,
    repeats: u64,
}

pub struct Auditor {
    possible: Vec<History>,
}

impl Auditor {
    pub fn new(incarnation: u64) -> Self {
        Self { possible: vec![History { incarnation, ..History::default() }] }
    }

    pub fn incarnation(&self) -> u64 {
        self.possible[0].incarnation
    }

    /// Returns how many of the calls were repeats.
    pub fn commit<'a>(
        &mut self,
        calls: impl Iterator<Item = Call<'a>> + Clone,
        is_acknowledged: bool,
    ) -> u64 {
        let mut repeats = 0;
        let explains = |history: &mut History| {
            let agrees = calls
                .clone()
                .all(|call| history.answer(call) == call.3.clone().map_err(|it| it.kind()));
            repeats = std::mem::take(&mut history.repeats);
            agrees
        };
        let mut after = self.possible.clone();
        after.retain_mut(explains);
        assert!(
            !after.is_empty(),
            "{:#?}\ndo not follow from {:#?}",
            calls.collect::<Vec<_>>(),
            self.possible
        );
        if is_acknowledged {
            self.possible.clear();
        }
        // Histories come together again, and copies would double with each failed commit.
        for history in after {
            if !self.possible.contains(&history) {
                self.possible.push(history);
            }
        }
        repeats
    }

    pub fn recovered(&mut self, incarnation: u64, seed: u64, offset: u64, key_count: u64) {
        let before = self.possible.clone();
        self.possible.retain(|History { generator: it, incarnation: own, .. }| {
            (*own, it.seed, it.offset, it.keys.len() as u64)
                == (incarnation, seed, offset, key_count)
        });
        assert!(
            !self.possible.is_empty(),
            "seed {seed} and offset {offset} are none of {before:#?}"
        );
    }
}

impl History {
    fn answer(&mut self, call @ ((client, sequence), _, op, _): Call) -> Answer {
        match self.last_calls.get(&client) {
            Some(&(last, _)) if sequence < last => Err(ErrorKind::SessionExpired),
            Some((last, answer)) if sequence == *last => {
                self.repeats += 1;
                answer.clone()
            }
            _ => {
                let answer = self.apply(call);
                // A refusal of a collective call is not remembered.
                if answer.is_ok() || !matches!(op, Op::Checkpoint { .. } | Op::Resume { .. }) {
                    self.last_calls.insert(client, (sequence, answer.clone()));
                }
                answer
            }
        }
    }

    fn apply(&mut self, (_, incarnation, op, actual): Call) -> Answer {
        if incarnation != self.incarnation {
            return Err(ErrorKind::StaleIncarnation);
        }
        let (generator, mut range, mut states) = (&mut self.generator, None, Vec::new());
        match op {
            Op::Reserve { count, key } => {
                match key.as_ref().and_then(|key| generator.keys.get(key)) {
                    Some((_, known)) if known != count => return Err(ErrorKind::AlreadyExists),
                    Some(&(offset, _)) => range = Some((generator.seed, offset)),
                    None => {
                        range = Some((generator.seed, generator.offset));
                        generator
                            .keys
                            .extend(key.clone().map(|key| (key, (generator.offset, *count))));
                        generator.offset += count;
                    }
                }
            }
            Op::Reseed(seed) => *generator = Generator { seed: *seed, ..Generator::default() },
            Op::Snapshot(label) if self.snapshots.contains_key(label) => {
                return Err(ErrorKind::AlreadyExists);
            }
            Op::Snapshot(label) => self.store(label, &[]),
            Op::Checkpoint { label, states } => {
                let is_taken =
                    |it: &Snapshot| it.states.is_empty() || it.incarnation == incarnation;
                if self.snapshots.get(label).is_some_and(is_taken) {
                    return Err(ErrorKind::AlreadyExists);
                }
                self.store(label, states);
            }
            Op::Restore(label) | Op::Resume { label, .. } => {
                let snapshot = self.snapshots.get(label).ok_or(ErrorKind::NotFound)?;
                if let Op::Resume { members, .. } = op {
                    if snapshot.states.len() != *members {
                        return Err(ErrorKind::CheckpointMismatch);
                    }
                    states.clone_from(&snapshot.states);
                }
                generator.clone_from(&snapshot.generator);
                // Random, so all that can be asked of it is to be new.
                let drawn = actual.as_ref().map_or(0, |outcome| outcome.incarnation);
                self.incarnation = if drawn == self.incarnation { 0 } else { drawn };
            }
        }
        Ok(Outcome { incarnation: self.incarnation, range, states })
    }

    fn store(&mut self, label: &str, states: &[u8]) {
        let (generator, incarnation) = (self.generator.clone(), self.incarnation);
        self.snapshots
            .insert(label.into(), Snapshot { generator, incarnation, states: states.into() });
    }
}
