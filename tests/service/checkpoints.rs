//! Collective checkpoints and resumes, where the network or the server fails. `tests/python` has
//! the rest.

use std::time::Duration;

use seedbank::ErrorKind::*;
use seedbank::{Attachment, Checkpoint, Checkpointed, Client, LocalState, Member, Resume, Run};
use tokio::join;

use crate::harness::*;
use crate::proxy::Proxy;

fn of_two(index: u32) -> Member {
    Member::new(index, 2).unwrap()
}

fn attachment(data: &[u8]) -> Attachment {
    let mut attachment = Attachment::default();
    attachment.states.insert("own".into(), LocalState::new(data.into()));
    attachment
}

fn checkpoint(data: &[u8]) -> Checkpoint {
    Checkpoint::new("c", attachment(data))
}

async fn joined(address: &str) -> Run {
    let run = Client::connect(address).await.unwrap().run("job").unwrap();
    run.join(Some(7)).await.unwrap();
    run
}

/// A caller with another count of members is refused only once somebody is waiting.
async fn until_seated(run: &Run) {
    eventually(async || {
        let rival =
            run.checkpoint(Member::new(1, 3).unwrap(), checkpoint(b"").wait(Duration::ZERO));
        rival.await.unwrap_err().kind() == CheckpointMismatch
    })
    .await;
}

/// Member 0's call, made again if the caller in `until_seated` happened to come first.
async fn sit_down(run: &Run) -> seedbank::Result<Checkpointed> {
    loop {
        match run.checkpoint(of_two(0), checkpoint(b"zero")).await {
            Err(cause) if cause.kind() == CheckpointMismatch => {}
            outcome => return outcome,
        }
    }
}

#[tokio::test]
async fn a_checkpoint_and_a_resume_whose_replies_are_lost_count_once() {
    let mut server = Server::start();
    let proxy = Proxy::to(&server.address).await;
    let (first, second) = (joined(&proxy.address).await, joined(&server.address).await);

    let meanwhile = async { second.checkpoint(of_two(1), checkpoint(b"one")).await.unwrap() };
    proxy.losing_reply(first.checkpoint(of_two(0), checkpoint(b"zero")), meanwhile).await.unwrap();
    let snapshot = first.export_snapshot("c").await.unwrap();
    assert_eq!(snapshot.attachments(), [attachment(b"zero"), attachment(b"one")]);

    let mut other = None;
    let meanwhile = async {
        other = Some(second.resume(of_two(1), Resume::from_label("c")).await.unwrap());
        server.crash_and_resume();
    };
    let resumed = proxy
        .losing_reply(first.resume(of_two(0), Resume::from_snapshot(snapshot)), meanwhile)
        .await;
    let (resumed, other) = (resumed.unwrap(), other.unwrap());
    assert_eq!(resumed.run.incarnation(), other.run.incarnation());
    assert_eq!([resumed.attachment, other.attachment], [attachment(b"zero"), attachment(b"one")]);
    let labels = resumed.run.list_snapshots().await.unwrap().into_iter().map(|it| it.label);
    assert_eq!(labels.collect::<Vec<_>>(), ["c", "before-restore-1"]);
}

#[tokio::test]
async fn a_member_that_is_waiting_outlasts_a_crash_of_the_server() {
    let mut server = Server::start();
    let (first, second) = (joined(&server.address).await, joined(&server.address).await);
    let late = async {
        until_seated(&second).await;
        server.crash_and_resume();
        second.checkpoint(of_two(1), checkpoint(b"one")).await
    };
    let (early, late) = join!(sit_down(&first), late);
    early.and(late).unwrap();
    assert_eq!(first.list_snapshots().await.unwrap()[0].member_count, 2);
}

#[tokio::test]
async fn a_seat_is_held_by_one_process_and_only_while_it_waits() {
    let server = Server::start();
    let (first, second) = (joined(&server.address).await, joined(&server.address).await);
    let as_first = || second.checkpoint(of_two(0), checkpoint(b"").wait(Duration::ZERO));
    tokio::select! {
        _ = sit_down(&first) => panic!("nobody else has come"),
        rival = async { until_seated(&second).await; as_first().await } => {
            assert_refused(rival, AlreadyExists, "already waiting as member 0");
        }
    }
    eventually(async || as_first().await.unwrap_err().kind() == MembersMissing).await;
    assert_eq!(first.list_snapshots().await.unwrap(), []);
}

#[tokio::test]
async fn a_member_that_is_waiting_hears_of_a_restore() {
    let server = Server::start();
    let (first, operator) = (joined(&server.address).await, joined(&server.address).await);
    let restore = async {
        until_seated(&operator).await;
        operator.restore(operator.snapshot().await.unwrap()).await.unwrap();
    };
    let (waited, ()) = join!(sit_down(&first), restore);
    assert_refused(waited, StaleIncarnation, "restored");
}
