use std::sync::mpsc as sync_mpsc;

use bytes::Bytes;
use futures_util::FutureExt;
use futures_util::future::{BoxFuture, join_all};

use super::*;
use crate::run::{Changes, Records, Scan};
use crate::{ErrorKind, GeneratorId};

/// An empty store whose every commit waits for the test's verdict.
struct GatedStore {
    started: mpsc::UnboundedSender<()>,
    verdicts: sync_mpsc::Receiver<Result<()>>,
    unreadable: bool,
}

impl Records for GatedStore {
    fn get(&self, _: &[u8]) -> Result<Option<Bytes>> {
        if self.unreadable { Err(error!(Storage, "bad sector")) } else { Ok(None) }
    }

    fn scan(&self, _: &[u8], _: &[u8]) -> Scan<'_> {
        Box::new(std::iter::empty())
    }
}

impl Store for GatedStore {
    fn commit(&mut self, _: Changes) -> Result<()> {
        self.started.send(()).unwrap();
        self.verdicts.recv().unwrap()
    }

    fn close(&mut self) -> Result<()> {
        Ok(())
    }
}

struct Rig {
    committer: Committer,
    finished: oneshot::Receiver<Result<()>>,
    commit_started: mpsc::UnboundedReceiver<()>,
    verdict: sync_mpsc::Sender<Result<()>>,
}

impl Rig {
    fn new(unreadable: bool) -> Self {
        let (started, commit_started) = mpsc::unbounded_channel();
        let (verdict, verdicts) = sync_mpsc::channel();
        let (committer, finished) = Committer::start(GatedStore { started, verdicts, unreadable });
        Self { committer, finished, commit_started, verdict }
    }

    async fn create(&self, name: &'static str) -> BoxFuture<'static, Result<()>> {
        let job = move |bank: &mut Bank| bank.run("")?.create_named(name.into(), 1, false);
        self.committer.submit(job).await.boxed()
    }

    /// Holds the thread in one commit while it queues two writes and a read of one of them.
    /// Returns their replies once the thread is in the commit after.
    async fn second_group(&mut self) -> Vec<BoxFuture<'static, Result<()>>> {
        let first = self.create("first").await;
        self.commit_started.recv().await;
        let read = |bank: &mut Bank| bank.run("")?.describe(&GeneratorId::named("a")?).map(drop);
        let group = vec![
            self.create("a").await,
            self.create("b").await,
            self.committer.submit(read).await.boxed(),
        ];
        self.verdict.send(Ok(())).unwrap();
        first.await.unwrap();
        self.commit_started.recv().await;
        group
    }
}

#[tokio::test]
async fn waiting_calls_share_one_commit_and_none_is_answered_before_it() {
    let mut rig = Rig::new(false);
    let mut group = rig.second_group().await;
    assert!(group.iter_mut().all(|reply| reply.now_or_never().is_none()));
    rig.verdict.send(Ok(())).unwrap();
    assert_eq!(join_all(group).await, [Ok(()), Ok(()), Ok(())]);
    assert!(rig.commit_started.is_empty());
}

#[tokio::test]
async fn a_failed_commit_acknowledges_nothing_and_ends_the_service() {
    let mut rig = Rig::new(false);
    let mut replies = rig.second_group().await;
    rig.verdict.send(Err(error!(Storage, "disk full"))).unwrap();
    rig.committer.stopped().await;
    replies.push(rig.create("later").await);
    for reply in replies {
        assert_eq!(reply.await.unwrap_err().kind(), ErrorKind::Unavailable);
    }
    assert_eq!(rig.finished.await.unwrap(), Err(error!(Storage, "disk full")));
}

#[tokio::test]
async fn a_failed_read_ends_the_service_even_if_the_call_swallows_it() {
    let rig = Rig::new(true);
    let careless = |bank: &mut Bank| Ok(bank.run("")?.incarnation().unwrap_or(0));
    let reply = rig.committer.submit(careless).await.await;
    assert_eq!(reply.unwrap_err().kind(), ErrorKind::Unavailable);
    assert_eq!(rig.finished.await.unwrap(), Err(error!(Storage, "bad sector")));
}
