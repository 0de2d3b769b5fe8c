//! Group commit. One thread owns the store. It applies every job that is waiting, makes their
//! changes durable together, and only then releases their replies, those of reads included.

use std::thread;
use std::time::SystemTime;

use tokio::sync::{mpsc, oneshot};

use crate::entropy;
use crate::error::{Error, Result, error};
use crate::run::Bank;
use crate::store::Store;

/// Past this many waiting jobs, callers wait to enqueue.
const QUEUE_LENGTH: usize = 4096;
const GROUP_LENGTH: usize = 1024;

/// Applies a command, and returns what releases its reply.
type Job = Box<dyn FnOnce(&mut Bank) -> Release + Send>;
type Release = Box<dyn FnOnce()>;

enum Task {
    Apply(Job),
    Stop,
}

#[derive(Clone)]
pub struct Committer {
    queue: mpsc::Sender<Task>,
}

impl Committer {
    /// The receiver hears how the thread ended, once it has let go of the store.
    pub fn start(store: impl Store + 'static) -> (Self, oneshot::Receiver<Result<()>>) {
        let (queue, tasks) = mpsc::channel(QUEUE_LENGTH);
        let (finish, finished) = oneshot::channel();
        thread::spawn(move || finish.send(commit_groups(store, tasks)));
        (Self { queue }, finished)
    }

    /// Takes a place in the queue, which fixes the job's order, and returns its future reply.
    pub async fn submit<T, F>(&self, job: F) -> impl Future<Output = Result<T>> + use<T, F>
    where
        T: Send + 'static,
        F: FnOnce(&mut Bank) -> Result<T> + Send + 'static,
    {
        let (send_reply, reply) = oneshot::channel();
        let job: Job = Box::new(|bank| {
            let outcome = job(bank);
            Box::new(|| _ = send_reply.send(outcome))
        });
        // If the thread is gone, the job is dropped and `reply` reports it.
        _ = self.queue.send(Task::Apply(job)).await;
        async { reply.await.unwrap_or_else(|_| Err(stopping())) }
    }

    /// Asks the thread to finish the jobs before this request and close the store.
    pub async fn stop(&self) {
        _ = self.queue.send(Task::Stop).await;
    }

    pub async fn stopped(&self) {
        self.queue.closed().await;
    }
}

pub fn stopping() -> Error {
    error!(Unavailable, "the server is stopping")
}

/// On a failure, every reply not yet released is dropped, and so never claims anything.
fn commit_groups(mut store: impl Store, mut tasks: mpsc::Receiver<Task>) -> Result<()> {
    let mut entropy = entropy::next_u64;
    let mut group = Vec::new();
    let mut stop = false;
    while !stop && tasks.blocking_recv_many(&mut group, GROUP_LENGTH) > 0 {
        let mut bank = Bank::new(&store, SystemTime::now(), &mut entropy);
        let mut releases = Vec::with_capacity(group.len());
        for task in group.drain(..) {
            match task {
                Task::Apply(job) => releases.push(job(&mut bank)),
                Task::Stop => stop = true,
            }
        }
        let changes = bank.into_changes()?;
        if !changes.is_empty() {
            store.commit(changes)?;
        }
        releases.into_iter().for_each(|release| release());
    }
    store.close()
}

#[cfg(test)]
mod tests;
