//! Deciding when a group has all the tasks that it is going to get.

use std::collections::VecDeque;
use std::iter;
use std::time::{Duration, Instant};

use tokio::sync::mpsc;
use tokio::task::yield_now;
use tokio::time::timeout_at;

use super::Task;

const GROUP_LENGTH: usize = 1024;
/// The longest that a group stays open for tasks that keep coming.
const GATHERING_TIME: Duration = Duration::from_millis(2);
/// The longest that it waits for tasks that have not been sent yet.
const LONGEST_LINGER: Duration = Duration::from_millis(3);
/// Timers count in milliseconds, so a wait that is shorter than this is spent yielding.
const SHORTEST_SLEEP: Duration = Duration::from_micros(500);

pub struct Inbox {
    tasks: mpsc::UnboundedReceiver<Task>,
    pub waiting: VecDeque<Task>,
    /// How many tasks the group may expect.
    expected: usize,
    /// How much longer they are worth waiting for.
    patience: Duration,
    closes: Instant,
}

impl Inbox {
    pub fn new(tasks: mpsc::UnboundedReceiver<Task>) -> Self {
        let (waiting, expected, patience) = Default::default();
        Self { tasks, waiting, expected, patience, closes: Instant::now() }
    }

    /// Callers who have just been answered tend to be back soon. Unless the next group waits for
    /// them, busy callers settle into two groups that take turns, and pay for twice the commits.
    pub fn note_commit(&mut self, answered: usize, took: Duration) {
        self.expected = (answered + self.waiting.len() + self.tasks.len()) * 9 / 10;
        self.patience = LONGEST_LINGER.min(took * 3 / 4);
    }

    pub async fn open_group(&mut self, may_be_empty: bool) {
        if self.waiting.is_empty() && !may_be_empty {
            self.waiting.push_back(self.tasks.recv().await.unwrap_or(Task::Stop(Ok(()))));
        } else {
            // The last group's replies go out first.
            yield_now().await;
        }
        self.take_arrivals();
        self.closes = Instant::now() + GATHERING_TIME + self.patience;
    }

    /// Whether more tasks have come for a group that has `taken` so far. A lone caller waits for
    /// nobody.
    pub async fn has_more(&mut self, taken: usize) -> bool {
        if taken >= GROUP_LENGTH || Instant::now() >= self.closes {
            return false;
        }
        // One yield finds the connections that have requests, and the next lets them be read.
        for _ in 0..2 {
            yield_now().await;
            if self.take_arrivals() > 0 {
                return true;
            }
        }
        let (mut now, before) = (Instant::now(), self.waiting.len());
        let deadline = now + self.patience;
        while self.waiting.len() == before && taken < self.expected && now < deadline {
            if self.patience < SHORTEST_SLEEP {
                yield_now().await;
            } else if let Ok(task) = timeout_at(deadline.into(), self.tasks.recv()).await {
                self.waiting.extend(task);
            }
            self.take_arrivals();
            now = Instant::now();
        }
        self.patience = deadline - now;
        self.waiting.len() > before
    }

    fn take_arrivals(&mut self) -> usize {
        let before = self.waiting.len();
        let arrivals = iter::from_fn(|| self.tasks.try_recv().ok());
        self.waiting.extend(arrivals.take(GROUP_LENGTH.saturating_sub(before)));
        self.waiting.len() - before
    }
}
