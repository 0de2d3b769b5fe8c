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
    /// How many tasks the group may expect, and until when they are worth waiting for.
    outlook: (usize, Instant),
    opened: Instant,
}

impl Inbox {
    pub fn new(tasks: mpsc::UnboundedReceiver<Task>) -> Self {
        let now = Instant::now();
        Self { tasks, waiting: VecDeque::new(), outlook: (0, now), opened: now }
    }

    /// Callers who have just been answered tend to be back soon. Unless the next group waits for
    /// them, they settle into two groups that take turns, and pay for twice the commits. That
    /// matters only if they are back in less time than a commit takes.
    pub fn note_commit(&mut self, answered: usize, took: Duration) {
        let callers = answered + self.waiting.len() + self.tasks.len();
        self.outlook = (callers * 9 / 10, Instant::now() + LONGEST_LINGER.min(took));
    }

    pub async fn open_group(&mut self, may_be_empty: bool) {
        if self.waiting.is_empty() && !may_be_empty {
            self.waiting.push_back(self.tasks.recv().await.unwrap_or(Task::Stop(Ok(()))));
        } else {
            // The last group's replies go out first.
            yield_now().await;
        }
        self.take_arrivals();
        self.opened = Instant::now();
    }

    /// Whether more tasks have come for a group that has `taken` so far. A lone caller waits for
    /// nobody.
    pub async fn has_more(&mut self, taken: usize) -> bool {
        let (expected, deadline) = self.outlook;
        if taken >= GROUP_LENGTH || Instant::now() >= deadline.max(self.opened + GATHERING_TIME) {
            return false;
        }
        // One yield finds the connections that have requests, and the next lets them be read.
        let mut yields = 0;
        while self.waiting.is_empty() {
            let patience = deadline.saturating_duration_since(Instant::now());
            let has_looked = yields >= 2;
            if has_looked && (taken >= expected || patience.is_zero()) {
                return false;
            } else if !has_looked || patience < SHORTEST_SLEEP {
                yield_now().await;
                yields += 1;
            } else if let Ok(task) = timeout_at(deadline.into(), self.tasks.recv()).await {
                self.waiting.extend(task);
            }
            self.take_arrivals();
        }
        true
    }

    fn take_arrivals(&mut self) {
        let room = GROUP_LENGTH.saturating_sub(self.waiting.len());
        self.waiting.extend(iter::from_fn(|| self.tasks.try_recv().ok()).take(room));
    }
}
