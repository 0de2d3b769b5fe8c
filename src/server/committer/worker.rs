//! The task that owns the store.

use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use tokio::sync::mpsc;

use super::inbox::Inbox;
use super::lanes::{Applied, Lanes, Sequel};
use super::{Ending, GROUP_TIME, Pace, Release, Task};
use crate::bank::machine::{Bank, Changes};
use crate::bank::store::Store;
use crate::base::error::Result;
use crate::base::{blocking, entropy};
use crate::server::metrics::Metrics;

pub struct Worker<S> {
    /// Declared before the queue, whose closing says that the store has been let go of.
    store: S,
    inbox: Inbox,
    lanes: Lanes,
    releases: Vec<Release>,
    sequels: Vec<Sequel>,
    /// A request to stop is waiting for the lanes that are aside.
    is_stopping: bool,
    metrics: Arc<Metrics>,
}

impl<S: Store> Worker<S> {
    pub fn new(store: S, metrics: Arc<Metrics>) -> (Self, mpsc::UnboundedSender<Task>) {
        let (queue, tasks) = mpsc::unbounded_channel();
        let (inbox, lanes) = (Inbox::new(tasks), Lanes::new(queue.clone()));
        let (releases, sequels, is_stopping) = Default::default();
        (Self { store, inbox, lanes, releases, sequels, is_stopping, metrics }, queue)
    }

    /// On a failure, every reply not yet released is dropped, and so never claims anything.
    pub async fn run(mut self, ending: Ending) {
        let outcome = self.commit_groups().await;
        if outcome.is_err() {
            self.metrics.commit_failures.inc();
        }
        _ = ending.set(outcome);
    }

    async fn commit_groups(&mut self) -> Result<()> {
        loop {
            self.inbox.open_group(self.store.has_upkeep()).await;
            match self.inbox.waiting.pop_front_if(|task| !task.joins_a_group()) {
                Some(Task::Stop(Err(cause))) => return Err(cause),
                Some(Task::Stop(Ok(()))) if self.lanes.is_empty() => {
                    return self.store.close().await;
                }
                Some(Task::Stop(Ok(()))) => self.is_stopping = true,
                Some(Task::Tidy) => {
                    self.store.tidy()?;
                    self.metrics.disk_full.set((self.store.room() == 0).into());
                }
                _ => self.commit_group().await?,
            }
        }
    }

    /// Jobs are applied as they come, while their group is still waiting for the rest.
    async fn commit_group(&mut self) -> Result<()> {
        let is_slow = |task: &Task| matches!(task, Task::Apply(job) if job.pace == Pace::Slow);
        let mut changes = Changes::new();
        loop {
            changes = match !S::IS_SHARED && self.inbox.waiting.iter().any(is_slow) {
                true => blocking::in_place(|| self.apply(changes))?,
                false => self.apply(changes)?,
            };
            if !self.inbox.waiting.is_empty() || !self.inbox.has_more(self.releases.len()).await {
                break;
            }
        }
        let (writes, started) = (!changes.is_empty(), Instant::now());
        self.store.commit(changes).await?;
        let took = started.elapsed();

        // Steps get half of the store's time while others want it too.
        let pause = if self.releases.is_empty() { Duration::ZERO } else { took };
        while let Some(sequel) = self.sequels.pop() {
            self.follow(sequel, pause);
        }
        self.inbox.note_commit(self.releases.len(), took);
        if writes {
            self.metrics.sync_seconds.observe(took.as_secs_f64());
            self.metrics.batch_size.observe(self.releases.len() as f64);
        }
        self.releases.drain(..).for_each(|release| release(&|| self.store.view()));
        self.lanes.start(&self.store);
        Ok(())
    }

    fn apply(&mut self, earlier: Changes) -> Result<Changes> {
        let (mut entropy, started) = (entropy::next_u64, Instant::now());
        let (records, mut of_steps) = (self.store.records(), Vec::new());
        let mut bank = Bank::new(records, SystemTime::now(), &mut entropy)
            .with_room(self.store.room())
            .after(earlier);
        while let Some(task) = self.inbox.waiting.pop_front_if(|task| task.joins_a_group()) {
            match task {
                Task::Apply(job) => {
                    let job = if S::IS_SHARED { self.lanes.admit(job) } else { Some(job) };
                    self.releases.extend(job.map(|job| (job.apply)(&mut bank)));
                }
                Task::Step(step, sequel) => {
                    self.sequels.push(sequel);
                    of_steps.push(step.changes(records)?);
                }
                Task::Tidy | Task::Stop(_) => unreachable!("it joins no group"),
            }
            if started.elapsed() > GROUP_TIME {
                break;
            }
        }
        // A step is for a lane that is aside, so no job of the group has touched its records.
        let mut changes = bank.into_changes()?;
        of_steps.iter_mut().for_each(|more| changes.append(more));
        Ok(changes)
    }

    fn follow(&mut self, sequel: Sequel, pause: Duration) {
        match sequel {
            Sequel::Continue(next) => _ = next.send(pause),
            Sequel::Return(lane, Applied { releases, left_over }) => {
                self.releases.extend(releases);
                let jobs = left_over.into_iter().chain(self.lanes.free(lane)).map(Task::Apply);
                let stop = std::mem::take(&mut self.is_stopping).then_some(Task::Stop(Ok(())));
                // Ahead of the lane's jobs that came later still.
                jobs.chain(stop).rev().for_each(|task| self.inbox.waiting.push_front(task));
            }
        }
    }
}
