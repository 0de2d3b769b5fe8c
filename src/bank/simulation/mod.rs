//! Clients, a network that loses, delays and repeats messages, and a server on a faulty disk, all
//! driven by one seed. Every reply that a client gets is audited against a model of the run.
//!
//! `SEEDBANK_SIMULATION_SEEDS=FIRST..END cargo test --lib simulation` runs other seeds.

mod audit;
mod leases;
mod requests;

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::SystemTime;

use audit::{Auditor, Op, Outcome};
use rand_mt::Mt64;
use requests::{Request, execute, generator};

use crate::ErrorKind;
use crate::bank::machine::{Bank, CallId, Changes};
use crate::bank::store::faulty::{Disk, Fault};
use crate::bank::store::{EmbeddedStore, Store, staging};
use crate::base::error::{Result, error};

const CLIENTS: usize = 5;
/// This client stands for all the members of a job, and makes only collective calls.
const JOB: usize = 0;
const STEPS: usize = 1500;

struct Client {
    session: u64,
    sequence: u64,
    incarnation: u64,
    waiting_on: Option<Request>,
}

/// Shows that the hard cases came up.
#[derive(Clone, Copy, Default, Debug)]
struct Tally {
    restarts: u64,
    stagings_cut_short: u64,
    restores: u64,
    resumes: u64,
    stale: u64,
    repeats: u64,
}

struct World {
    random: Mt64,
    disk: Disk,
    store: EmbeddedStore,
    clients: Vec<Client>,
    requests: Vec<Request>,
    replies: Vec<(Request, Result<Outcome>)>,
    auditor: Auditor,
    tally: Tally,
}

impl World {
    fn new(seed: u64, blank: &Disk) -> Self {
        let (mut random, disk) = (Mt64::new(seed), blank.after_kill());
        let (mut store, mut entropy) = (disk.open().unwrap(), || random.next_u64());
        let mut bank = Bank::new(store.records(), SystemTime::UNIX_EPOCH, &mut entropy);
        let mut run = bank.run("").unwrap();
        run.create_named("g".into(), 0, false).unwrap();
        let incarnation = run.incarnation().unwrap();
        let client = |_| Client {
            session: run.open_session().unwrap(),
            sequence: 0,
            incarnation,
            waiting_on: None,
        };
        let clients = (0..CLIENTS).map(client).collect();
        store.write(bank.into_changes().unwrap()).unwrap();
        let (requests, replies, tally) = Default::default();
        Self {
            random,
            disk,
            store,
            clients,
            requests,
            replies,
            auditor: Auditor::new(incarnation),
            tally,
        }
    }

    fn below(&mut self, bound: usize) -> usize {
        self.random.next_u64() as usize % bound
    }

    fn step(&mut self) {
        match self.below(100) {
            0..35 => {
                let client = self.below(CLIENTS);
                self.send(client);
            }
            35..60 => self.serve(),
            60..92 => self.deliver(),
            92..95 => self.replies.clear(),
            95 => self.requests.clear(),
            96 => self.restart(),
            _ => {
                let fault = [Fault::Once, Fault::Dead, Fault::Full][self.below(3)];
                let operations = self.below(12) as u64;
                self.disk.fail_after(operations, fault);
            }
        }
    }

    /// A new call, or the one that the client is waiting on once more.
    fn send(&mut self, index: usize) {
        let (name, count) = (format!("{}", self.below(6)), 1 + self.below(2) as u64);
        let (label, members) = (format!("{}", 4 + self.below(4)), 2 + self.below(2));
        let op = match self.below(20) {
            0..10 if index == JOB => Op::Resume { label, members },
            _ if index == JOB => Op::Checkpoint {
                label,
                states: (0..members).map(|_| self.below(256) as u8).collect(),
            },
            0 => Op::Reseed(self.random.next_u64()),
            1 => Op::Snapshot(name),
            2 => Op::Restore(name),
            choice => Op::Reserve { count, key: (choice < 8).then_some(name) },
        };
        let client = &mut self.clients[index];
        let request = client.waiting_on.get_or_insert_with(|| {
            client.sequence += 1;
            let id = CallId {
                session: client.session,
                lane: 0,
                sequence: client.sequence,
                fingerprint: 0,
            };
            Request { client: index, id, incarnation: client.incarnation, op }
        });
        self.requests.push(request.clone());
    }

    /// One group commit, of some of the requests in flight, in any order.
    fn serve(&mut self) {
        // Members hang up once they have a reply, which gives their seats up.
        let awaited = self.clients[JOB].waiting_on.as_ref().map(|it| it.id.sequence);
        self.requests.retain(|it| it.client != JOB || Some(it.id.sequence) == awaited);
        let mut group = Vec::new();
        while !self.requests.is_empty() && self.below(4) > 0 {
            let index = self.below(self.requests.len());
            group.push(self.requests.swap_remove(index));
        }
        let mut entropy = || self.random.next_u64();
        let mut bank = Bank::new(self.store.records(), SystemTime::UNIX_EPOCH, &mut entropy);
        let answer = |request: Request| {
            let outcome = execute(&mut bank.run("").unwrap(), &request);
            (request, outcome)
        };
        let answered: Vec<_> = group.into_iter().map(answer).collect();
        let Ok(changes) = bank.into_changes() else {
            // Reads fail once the flusher has, and then nothing is stored or answered.
            assert!(self.disk.has_failed());
            return self.restart();
        };
        let is_acknowledged = self.store_in_any_way(changes).is_ok();
        let calls = answered
            .iter()
            .map(|(it, outcome)| ((it.client, it.id.sequence), it.incarnation, &it.op, outcome));
        self.tally.repeats += self.auditor.commit(calls, is_acknowledged);
        if is_acknowledged { self.replies.extend(answered) } else { self.restart() }
    }

    /// Now and then in stages, with pieces of a few records.
    fn store_in_any_way(&mut self, changes: Changes) -> Result<()> {
        if self.below(8) > 0 {
            return self.store.write(changes);
        }
        let steps = staging::plan(1, changes, self.store.records(), 600)?;
        let last = self.below(2 * steps.len());
        for (number, step) in steps.into_iter().enumerate() {
            if number > last {
                self.tally.stagings_cut_short += 1;
                return Err(error!(Storage, "killed"));
            }
            self.store.write(step.changes(self.store.records())?)?;
        }
        Ok(())
    }

    fn deliver(&mut self) {
        if self.replies.is_empty() {
            return;
        }
        let index = self.below(self.replies.len());
        let (request, outcome) = self.replies.swap_remove(index);
        let client = &mut self.clients[request.client];
        if client.waiting_on.take_if(|it| it.id.sequence == request.id.sequence).is_none() {
            return;
        }
        match outcome {
            Ok(outcome) => {
                self.tally.restores += u64::from(client.incarnation != outcome.incarnation);
                self.tally.resumes += u64::from(!outcome.states.is_empty());
                client.incarnation = outcome.incarnation;
            }
            Err(cause) if cause.kind() == ErrorKind::StaleIncarnation => {
                self.tally.stale += 1;
                client.incarnation = self.auditor.incarnation();
            }
            Err(_) => {}
        }
    }

    fn restart(&mut self) {
        self.tally.restarts += 1;
        self.disk = match self.below(2) {
            0 => self.disk.after_kill(),
            _ => self.disk.after_power_cut(&mut self.random),
        };
        self.store = self.disk.open().unwrap();
        let mut entropy = || unreachable!("reading needs none");
        let mut bank = Bank::new(self.store.records(), SystemTime::UNIX_EPOCH, &mut entropy);
        let mut run = bank.run("").unwrap();
        let (info, incarnation) = (run.describe(&generator()).unwrap(), run.incarnation().unwrap());
        self.auditor.recovered(incarnation, info.seed, info.offset, info.key_count);
    }
}

/// Gives `simulate` each seed, with the tally so far. Returns the tally, and the number of seeds.
fn over_the_seeds<T: Copy + Default>(simulate: impl Fn(u64, &Disk, T) -> T) -> (T, u64) {
    let seeds = std::env::var("SEEDBANK_SIMULATION_SEEDS").unwrap_or("0..12".into());
    let (first, end) = seeds.split_once("..").expect("seeds are given as FIRST..END");
    let (blank, mut tally) = (Disk::new(), T::default());
    let seeds = first.parse::<u64>().unwrap()..end.parse().unwrap();
    for seed in seeds.clone() {
        let again = format!("SEEDBANK_SIMULATION_SEEDS={seed}..{}", seed + 1);
        tally = catch_unwind(AssertUnwindSafe(|| simulate(seed, &blank, tally)))
            .unwrap_or_else(|_| panic!("to see it again, set {again}"));
    }
    (tally, seeds.count() as u64)
}

#[test]
fn every_reply_agrees_with_the_model() {
    let (tally, least) = over_the_seeds(|seed, blank, tally| {
        let mut world = World { tally, ..World::new(seed, blank) };
        (0..STEPS).for_each(|_| world.step());
        world.restart();
        world.tally
    });
    let Tally { restarts, stagings_cut_short, restores, resumes, stale, repeats } = tally;
    assert!(
        [restarts, stagings_cut_short, restores, resumes, stale, repeats]
            .iter()
            .all(|&it| it >= least),
        "{tally:?}"
    );
}
