//! The client's side of retry bookkeeping: its session, and a pool of lanes.

use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use tokio::sync::{Semaphore, SemaphorePermit};

use crate::base::limits::LANES_PER_SESSION;
use crate::wire::pb;

#[derive(Debug)]
pub struct Session {
    pub id: u64,
    idle_timeout: Duration,
    last_used: Instant,
}

impl Session {
    pub fn new(opened: &pb::OpenSessionResponse) -> Self {
        let idle_timeout = Duration::from_secs(opened.idle_timeout_seconds.into());
        Self { id: opened.session, idle_timeout, last_used: Instant::now() }
    }

    /// The id, unless the session has lain idle so long that it might expire during a retry.
    pub fn touch(&mut self) -> Option<u64> {
        (self.last_used.elapsed() < self.idle_timeout / 2).then(|| {
            self.last_used = Instant::now();
            self.id
        })
    }
}

#[derive(Debug)]
pub struct Lanes {
    permits: Semaphore,
    /// A stack, so that few lanes get used and the server stores few receipts.
    free: Mutex<Vec<u32>>,
    last_sequence: AtomicU64,
}

/// One call's hold on a lane.
pub struct Lane<'a> {
    number: u32,
    lanes: &'a Lanes,
    _permit: SemaphorePermit<'a>,
}

impl Lanes {
    pub fn new() -> Self {
        Self {
            permits: Semaphore::new(LANES_PER_SESSION as usize),
            free: Mutex::new((0..LANES_PER_SESSION).rev().collect()),
            last_sequence: AtomicU64::new(0),
        }
    }

    pub async fn acquire(&self) -> Lane<'_> {
        let permit = self.permits.acquire().await.expect("the semaphore is never closed");
        let number = self.free.lock().expect("no holder panics").pop();
        let number = number.expect("there is a lane for each permit");
        Lane { number, lanes: self, _permit: permit }
    }
}

impl Lane<'_> {
    pub fn next_call(&self, session: u64) -> pb::CallId {
        let sequence = self.lanes.last_sequence.fetch_add(1, Relaxed) + 1;
        pb::CallId { session, lane: self.number, sequence }
    }
}

impl Drop for Lane<'_> {
    fn drop(&mut self) {
        self.lanes.free.lock().expect("no holder panics").push(self.number);
    }
}
