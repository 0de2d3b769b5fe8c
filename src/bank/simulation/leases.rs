//! Holders that pause and die, on a network that loses and repeats messages, beside ordinary callers
//! and a server that fails over.
//!
//! The state machine and the store are the real ones. The holders and the recalls follow the rules
//! of `lease.proto` on a simulated clock. The model is a generator that knows no leases: every range,
//! whoever hands it out, must be its next. Only an expiry moves it on, and then to the mark.

use std::collections::BTreeMap;
use std::time::{Duration, SystemTime};

use rand_mt::Mt64;

use super::over_the_seeds;
use super::requests::generator;
use crate::bank::machine::{Bank, CallId, Offer, RunTransaction};
use crate::bank::store::faulty::Disk;
use crate::bank::store::{EmbeddedStore, Store};
use crate::base::error::Result;
use crate::base::limits::LEASE_TERM;
use crate::model::{Reservation, Reserve};
use crate::wire::pb;

const HOLDERS: usize = 3;
const STEPS: usize = 6000;
const TERM_MS: u64 = LEASE_TERM.as_millis() as u64;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Ask {
    Acquire { lease: u64, id: CallId },
    Renew { lease: u64, mark: u64 },
    Release { lease: u64, offset: u64 },
}

#[derive(Clone, Copy)]
struct Message {
    holder: usize,
    incarnation: u64,
    ask: Ask,
    sent_at: u64,
}

#[derive(Clone, Copy)]
enum Reply {
    Granted(Reservation),
    Renewed {
        mark: u64,
    },
    Recalled,
    /// The holder has nothing now.
    Over,
}

#[derive(Clone, Copy)]
enum Phase {
    Idle,
    /// It sends this until it is answered.
    Asking(Message),
    Holding {
        lease: u64,
        seed: u64,
        next: u64,
        mark: u64,
        deadline: u64,
    },
}

struct Holder {
    phase: Phase,
    incarnation: u64,
    call: CallId,
    paused_until: u64,
}

#[derive(Clone, Copy, Debug)]
enum Call {
    Reserve,
    Reseed(u64),
    Snapshot(u64),
    Restore(u64),
}

/// Shows that the hard cases came up.
#[derive(Clone, Copy, Default, Debug)]
struct Tally {
    taken: u64,
    given_back: u64,
    expired: u64,
    declined: u64,
    kept_across_failovers: u64,
    restores: u64,
}

struct World {
    random: Mt64,
    now: u64,
    /// Each server's wall clock is wrong in its own way.
    skew: u64,
    disk: Disk,
    store: EmbeddedStore,
    /// When this server recalled each lease.
    recalls: BTreeMap<u64, u64>,
    waiting: Option<Call>,
    holders: Vec<Holder>,
    requests: Vec<Message>,
    replies: Vec<(Message, Reply)>,
    /// The model's seed and offset, now and in each snapshot.
    model: (u64, u64),
    snapshots: Vec<(u64, u64)>,
    /// The offsets that the model has skipped for each lease.
    gaps: BTreeMap<u64, u64>,
    tally: Tally,
}

impl World {
    fn new(seed: u64, blank: &Disk, tally: Tally) -> Self {
        let disk = blank.after_kill();
        let (now, skew, recalls, waiting, holders, requests) = Default::default();
        let (replies, model, snapshots, gaps) = Default::default();
        let (random, store) = (Mt64::new(seed), disk.open().unwrap());
        let mut world = Self {
            random,
            now,
            skew,
            disk,
            store,
            recalls,
            waiting,
            holders,
            requests,
            replies,
            model,
            snapshots,
            gaps,
            tally,
        };
        world.commit(|run| run.create_named("g".into(), 0, false)).unwrap();
        world.holders = (0..HOLDERS).map(|_| world.new_holder()).collect();
        world
    }

    fn new_holder(&mut self) -> Holder {
        let (session, incarnation) =
            self.commit(|run| (run.open_session().unwrap(), run.incarnation().unwrap()));
        let call = CallId { session, lane: 0, sequence: 0, fingerprint: 0 };
        Holder { phase: Phase::Idle, incarnation, call, paused_until: 0 }
    }

    fn below(&mut self, bound: usize) -> usize {
        self.random.next_u64() as usize % bound
    }

    fn commit<T>(&mut self, command: impl FnOnce(&mut RunTransaction) -> T) -> T {
        let mut entropy = || self.random.next_u64();
        let time = SystemTime::UNIX_EPOCH + Duration::from_millis(self.now + self.skew);
        let mut bank = Bank::new(self.store.records(), time, &mut entropy);
        let outcome = command(&mut bank.run("").unwrap());
        self.store.write(bank.into_changes().unwrap()).unwrap();
        outcome
    }

    /// Recalls the leases that the command needs, if any.
    fn commit_or_recall<T>(&mut self, command: impl FnOnce(&mut RunTransaction) -> T) -> Option<T> {
        let outcome = self.commit(|run| run.unless_lent(command));
        for &lease in outcome.as_ref().err().into_iter().flatten() {
            self.recalls.entry(lease).or_insert(self.now);
        }
        outcome.ok()
    }

    fn step(&mut self, tempo: usize) {
        self.now += self.below(tempo) as u64;
        let holder = self.below(HOLDERS);
        match self.below(1000) {
            0..400 if self.holders[holder].paused_until <= self.now => self.act(holder),
            0..650 => self.serve(),
            650..900 => self.deliver(),
            900..940 => self.call(),
            940..975 => self.expire(),
            975..983 => self.replies.clear(),
            983..991 => self.requests.clear(),
            991..996 => self.holders[holder].paused_until = self.now + self.below(6000) as u64,
            996 => self.holders[holder] = self.new_holder(),
            _ => self.fail_over(),
        }
    }

    fn act(&mut self, index: usize) {
        let (choice, id, now) = (self.below(100), self.random.next_u64(), self.now);
        let holder = &mut self.holders[index];
        let message =
            |ask| Message { holder: index, incarnation: holder.incarnation, ask, sent_at: now };
        match &mut holder.phase {
            Phase::Idle if choice < 10 => {
                holder.call.sequence += 1;
                holder.phase = Phase::Asking(message(Ask::Acquire { lease: id, id: holder.call }));
            }
            Phase::Idle => {}
            Phase::Asking(message) => self.requests.push(*message),
            &mut Phase::Holding { lease, next, .. } if choice < 2 => {
                holder.phase = Phase::Asking(message(Ask::Release { lease, offset: next }));
            }
            &mut Phase::Holding { lease, next, .. } if choice < 30 => {
                self.requests.push(message(Ask::Renew { lease, mark: next + 20 }));
            }
            Phase::Holding { seed, next, mark, deadline, .. } => {
                if now < *deadline && *next + 3 <= *mark {
                    assert_eq!((*seed, *next), self.model, "a holder's range");
                    (*next, self.model.1) = (*next + 3, *next + 3);
                    self.tally.taken += 1;
                }
            }
        }
    }

    fn serve(&mut self) {
        if self.requests.is_empty() {
            return;
        }
        let index = self.below(self.requests.len());
        let message = self.requests.swap_remove(index);
        let reply = match message.ask {
            Ask::Acquire { lease, id } => {
                let outcome =
                    self.commit_or_recall(|run| acquire(run, lease, id, message.incarnation));
                let Some(outcome) = outcome else { return };
                self.tally.declined += u64::from(outcome == Ok(None));
                outcome.ok().flatten().map_or(Reply::Over, Reply::Granted)
            }
            Ask::Renew { lease, mark } => {
                match self.commit(|run| run.move_mark(lease, mark)).unwrap() {
                    Some(mark) if !self.recalls.contains_key(&lease) => Reply::Renewed { mark },
                    _ => Reply::Recalled,
                }
            }
            Ask::Release { lease, offset } => {
                let was_recalled = self.recalls.remove(&lease).is_some();
                self.commit(|run| run.release(lease, Some(offset), was_recalled)).unwrap();
                let skipped = self.commit(|run| run.skipped(lease, Some(offset))).unwrap();
                assert_eq!(skipped, self.gaps.get(&lease).copied().unwrap_or(0));
                self.tally.given_back += u64::from(was_recalled);
                Reply::Over
            }
        };
        self.replies.push((message, reply));
    }

    fn deliver(&mut self) {
        if self.replies.is_empty() {
            return;
        }
        let index = self.below(self.replies.len());
        let (message, reply) = self.replies[index];
        if self.holders[message.holder].paused_until > self.now {
            return;
        }
        self.replies.swap_remove(index);
        let incarnation = self.commit(|run| run.incarnation()).unwrap();
        let (holder, term_end) = (&mut self.holders[message.holder], message.sent_at + TERM_MS);
        match (&mut holder.phase, message.ask, reply) {
            (Phase::Asking(it), ask, Reply::Over) if it.ask == ask => {
                (holder.phase, holder.incarnation) = (Phase::Idle, incarnation);
            }
            (Phase::Asking(it), ask @ Ask::Acquire { lease, .. }, Reply::Granted(block))
                if it.ask == ask =>
            {
                let (seed, next, mark) = (block.seed, block.offset, block.end());
                holder.phase = Phase::Holding { lease, seed, next, mark, deadline: term_end };
            }
            (
                Phase::Holding { lease, mark, deadline, .. },
                Ask::Renew { lease: id, .. },
                Reply::Renewed { mark: new },
            ) if *lease == id => {
                (*mark, *deadline) = (new.max(*mark), term_end.max(*deadline));
            }
            (
                &mut Phase::Holding { lease, next, .. },
                Ask::Renew { lease: id, .. },
                Reply::Recalled,
            ) if lease == id => {
                let ask = Ask::Release { lease, offset: next };
                holder.phase = Phase::Asking(Message { ask, ..message });
            }
            _ => {}
        }
    }

    /// An ordinary caller, which tries again until the state is back.
    fn call(&mut self) {
        let (stored, value) = (self.snapshots.len() as u64, self.random.next_u64());
        let new = match self.below(8) {
            0 => Call::Reseed(value),
            1 => Call::Snapshot(stored),
            2 if stored > 0 => Call::Restore(value % stored),
            _ => Call::Reserve,
        };
        let call = *self.waiting.get_or_insert(new);
        let Some(outcome) = self.commit_or_recall(|run| execute(run, call)) else { return };
        self.waiting = None;
        match (call, outcome.unwrap()) {
            (Call::Reserve, range) => {
                assert_eq!(
                    range.map(|it| (it.seed, it.offset)),
                    Some(self.model),
                    "a caller's range"
                );
                self.model.1 += 5;
            }
            (Call::Reseed(seed), _) => self.model = (seed, 0),
            (Call::Snapshot(_), _) => self.snapshots.push(self.model),
            (Call::Restore(number), _) => {
                self.model = self.snapshots[number as usize];
                self.gaps.clear();
                self.tally.restores += 1;
            }
        }
    }

    fn expire(&mut self) {
        let now = self.now;
        let overdue: Vec<_> = self.recalls.extract_if(.., |_, at| now >= *at + TERM_MS).collect();
        for (lease, _) in overdue {
            if let Some(expired) = self.commit(|run| run.expire(lease)).unwrap() {
                assert!(expired.mark >= self.model.1, "an expiry has rewound the state");
                self.gaps.insert(lease, expired.mark - self.model.1);
                self.model.1 = expired.mark;
                self.tally.expired += 1;
            }
        }
    }

    /// The next server has the records and nothing else. The last one's replies are still under way.
    fn fail_over(&mut self) {
        self.disk = self.disk.after_power_cut(&mut self.random);
        self.store = self.disk.open().unwrap();
        self.skew = self.below(100_000) as u64;
        self.recalls.clear();
        let leases = self.commit(|run| run.leases()).unwrap();
        self.tally.kept_across_failovers += leases.len() as u64;
    }
}

fn acquire(
    run: &mut RunTransaction,
    lease: u64,
    id: CallId,
    incarnation: u64,
) -> Result<Option<Reservation>> {
    let reply = run.command_once(id, incarnation, |run| {
        let block = match run.lend(&generator(), lease, 20, None)? {
            Offer::Granted(block) => Some(block.into()),
            Offer::Declined { .. } => None,
        };
        Ok(pb::AcquireLeaseResponse { block, ..Default::default() })
    });
    reply?.block.map(TryInto::try_into).transpose()
}

fn execute(run: &mut RunTransaction, call: Call) -> Result<Option<Reservation>> {
    match call {
        Call::Reserve => return run.reserve(&generator(), &Reserve::new(5)).map(Some),
        Call::Reseed(seed) => run.manual_seed(&generator(), seed)?,
        Call::Snapshot(number) => _ = run.create_snapshot(&number.to_string(), None)?,
        Call::Restore(number) => {
            run.restore(run.load_snapshot(&number.to_string())?, &Default::default())?;
        }
    }
    Ok(None)
}

#[test]
fn holders_and_callers_get_the_offsets_of_a_generator_without_leases() {
    let (tally, least) = over_the_seeds(|seed, blank, tally| {
        let mut world = World::new(seed, blank, tally);
        // Leases are contested while time is slow, and expire while it is fast.
        (0..STEPS).for_each(|step| world.step(if step / 1000 % 2 == 0 { 40 } else { 1 }));
        world.tally
    });
    let Tally { taken, given_back, expired, declined, kept_across_failovers, restores } = tally;
    let counts = [taken, given_back, expired, declined, kept_across_failovers, restores];
    assert!(counts.iter().all(|&it| it >= least), "{tally:?}");
}
