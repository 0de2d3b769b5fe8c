//! The offsets that a holder may hand out. Any thread takes them, and one, the keeper, supplies them.
//!
//! It has no lock, so a thread that is descheduled in mid-reservation cannot hold up a recall.
//!
//! 1. The cursor only advances, across leases too, and `shift` turns it into an offset.
//! 2. Stopping zeroes the mark and then advances the cursor. So a taker either finds no room, or
//!    fails to swap the cursor, or is counted in the position that the keeper gives back.
//! 3. Opening sets the mark last. So a taker that finds room has the seed and the shift of that lease.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::time::Duration;

use rustix::time::{ClockId, clock_gettime};
use tokio::sync::Notify;

use crate::model::Reservation;

/// The coarse clock lags by a few milliseconds, and is read in a fifth of the time.
const CLOCK: ClockId = cfg_select! {
    target_os = "linux" => ClockId::MonotonicCoarse,
    _ => ClockId::Monotonic,
};

/// A moment on the clock that terms are checked against.
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
pub struct Moment(u64);

/// It has a cache line to itself, since holders on other cores write to theirs all the time.
#[derive(Debug, Default)]
#[repr(align(128))]
pub struct Block {
    cursor: AtomicU64,
    shift: AtomicU64,
    seed: AtomicU64,
    mark: AtomicU64,
    deadline: AtomicU64,
    low_water: AtomicU64,
    /// Notified by the reservation that crosses the low water.
    pub running_low: Notify,
}

impl Moment {
    #[inline]
    pub fn now() -> Self {
        let now = clock_gettime(CLOCK);
        Self(now.tv_sec as u64 * 1_000_000_000 + now.tv_nsec as u64)
    }

    pub fn after(self, time: Duration) -> Self {
        Self(self.0 + time.as_nanos() as u64)
    }
}

impl Block {
    /// Gives nothing if the range would pass the mark, or the term is over.
    #[inline]
    pub fn take(&self, count: u64, alignment: u32) -> Option<Reservation> {
        if Moment::now().0 >= self.deadline.load(Relaxed) {
            return None;
        }
        let mut cursor = self.cursor.load(Acquire);
        loop {
            let mark = self.mark.load(Acquire);
            let next = cursor.wrapping_add(self.shift.load(Relaxed));
            let range = Reservation::place(self.seed.load(Relaxed), next, count, alignment)?;
            if range.end() > mark {
                return None;
            }
            let moved = cursor.wrapping_add(range.end() - next);
            match self.cursor.compare_exchange_weak(cursor, moved, AcqRel, Acquire) {
                Err(current) => cursor = current,
                Ok(_) => {
                    if (next..range.end()).contains(&self.low_water.load(Relaxed)) {
                        self.running_low.notify_one();
                    }
                    return Some(range);
                }
            }
        }
    }

    /// Begins a lease at `offset`, with no room until it is extended. The last must have stopped.
    pub fn open(&self, seed: u64, offset: u64) {
        self.seed.store(seed, Relaxed);
        self.shift.store(offset.wrapping_sub(self.cursor.load(Relaxed)), Relaxed);
    }

    /// Replies may arrive in any order, so neither the mark nor the deadline goes back.
    pub fn extend(&self, mark: u64, deadline: Moment) {
        self.deadline.fetch_max(deadline.0, Relaxed);
        self.mark.fetch_max(mark, Release);
    }

    pub fn set_low_water(&self, offset: u64) {
        self.low_water.store(offset, Relaxed);
    }

    /// Ends the lease, and returns the first offset that has not been handed out.
    pub fn stop(&self) -> u64 {
        self.mark.store(0, Relaxed);
        self.deadline.store(0, Relaxed);
        self.cursor.fetch_add(1, AcqRel).wrapping_add(self.shift.load(Relaxed))
    }

    pub fn position(&self) -> u64 {
        self.cursor.load(Relaxed).wrapping_add(self.shift.load(Relaxed))
    }

    pub fn is_low(&self) -> bool {
        self.position() > self.low_water.load(Relaxed)
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::AtomicBool;
    use std::thread;

    use super::*;

    fn later() -> Moment {
        Moment::now().after(Duration::from_secs(600))
    }

    #[test]
    fn nothing_is_handed_out_past_the_mark_or_the_term() {
        let block = Block::default();
        block.open(7, 5);
        block.extend(16, Moment::now());
        assert_eq!(block.take(1, 1), None);
        block.extend(0, later());
        assert_eq!(block.take(3, 4), Some(Reservation { seed: 7, offset: 8, count: 4 }));
        assert_eq!(block.take(5, 1), None);
        assert_eq!(block.take(u64::MAX, 1), None);
        assert_eq!(block.stop(), 12);
        assert_eq!(block.take(1, 1), None);
    }

    /// Each lease has its number as its seed and starts at 0, as after a reseed.
    #[test]
    fn what_threads_have_taken_is_what_each_stop_reports() {
        let (block, is_over) = (Block::default(), AtomicBool::new(false));
        let take = || {
            let tries = (0_u64..).take_while(|_| !is_over.load(Relaxed));
            tries.filter_map(|_| block.take(3, 1)).collect::<Vec<_>>()
        };
        let lend = |seed| {
            block.open(seed, 0);
            block.extend(3 * (seed % 50), later());
            (0..seed % 20).for_each(|_| _ = block.position());
            block.stop()
        };
        let (ends, mut taken) = thread::scope(|scope| {
            let takers = [(); 3].map(|()| scope.spawn(take));
            let mut ends: Vec<_> = (0..200_000).map(lend).collect();
            while ends.iter().all(|&it| it == 0) {
                ends.extend((ends.len() as u64..).take(50_000).map(lend));
            }
            is_over.store(true, Relaxed);
            (ends, takers.into_iter().flat_map(|it| it.join().unwrap()).collect::<Vec<_>>())
        });
        taken.sort_by_key(|it| (it.seed, it.offset));
        let ranges = |(seed, end)| {
            (0..end).step_by(3).map(move |offset| Reservation { seed, offset, count: 3 })
        };
        assert!(taken.into_iter().eq((0..).zip(ends).flat_map(ranges)));
    }
}
