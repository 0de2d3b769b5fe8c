//! A record of calls on one generator, and whether one counter could have answered them all.

use std::sync::Mutex;
use std::time::Instant;

use porcupine_rs::{Model, Operation, check_operations};

#[derive(Clone, Copy, Debug)]
pub enum Event {
    Reserved { offset: u64, count: u64 },
    Read { offset: u64 },
}

#[derive(Clone, Debug)]
struct Counter;

impl Model for Counter {
    type State = u64;
    type Op = Event;
    type Metadata = ();

    fn init() -> u64 {
        0
    }

    fn step(&next: &u64, event: &Event) -> (bool, u64) {
        match *event {
            Event::Reserved { offset, count } => (offset == next, next + count),
            Event::Read { offset } => (offset == next, next),
        }
    }
}

pub struct History {
    started: Instant,
    operations: Mutex<Vec<Operation<Counter>>>,
}

impl History {
    pub fn new() -> Self {
        Self { started: Instant::now(), operations: Mutex::default() }
    }

    /// A call that gives no event must have been a read.
    pub async fn record(&self, call: impl Future<Output = Option<Event>>) {
        let now = || self.started.elapsed().as_nanos() as i64;
        let (call_time, event, return_time) = (now(), call.await, now());
        let operation =
            |op| Operation { client_id: None, call_time, return_time, op, metadata: None };
        self.operations.lock().unwrap().extend(event.map(operation));
    }

    pub fn ranges(&self) -> Vec<(u64, u64)> {
        let range = |it: &Operation<Counter>| match it.op {
            Event::Reserved { offset, count } => Some((offset, count)),
            Event::Read { .. } => None,
        };
        self.operations.lock().unwrap().iter().filter_map(range).collect()
    }

    pub fn is_linearizable(&self) -> bool {
        check_operations(&self.operations.lock().unwrap())
    }
}

#[tokio::test]
async fn the_checker_notices_a_stale_read_an_overlap_and_a_range_out_of_order() {
    let range = |offset| Event::Reserved { offset, count: 5 };
    for (events, is_linearizable) in [
        ([range(0), Event::Read { offset: 5 }], true),
        ([range(0), Event::Read { offset: 0 }], false),
        ([range(0), range(0)], false),
        ([range(5), range(0)], false),
    ] {
        let history = History::new();
        for event in events {
            history.record(async { Some(event) }).await;
            tokio::time::sleep(std::time::Duration::from_millis(1)).await;
        }
        assert_eq!(history.is_linearizable(), is_linearizable, "{events:?}");
    }
}
