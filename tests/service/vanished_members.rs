//! Members whose host falls silent in a collective call, without closing the connection.

use std::time::Duration;

use seedbank::ErrorKind::{AlreadyExists, CheckpointMismatch, MembersMissing};
use seedbank::{Attachment, Checkpoint, Checkpointed, Client, LocalState, Member, Resume, Run};
use tokio::join;
use tokio::task::JoinHandle;

use crate::harness::*;
use crate::proxy::Proxy;

async fn joined(address: &str, run: &str) -> Run {
    let run = Client::connect(address).await.unwrap().run(run).unwrap();
    run.join(Some(7)).await.unwrap();
    run
}

fn bringing(data: &str) -> Checkpoint {
    let mut attachment = Attachment::default();
    attachment.states.insert("own".into(), LocalState::new(data.into()));
    Checkpoint::new("c", attachment)
}

fn of_three(index: u32) -> Member {
    Member::new(index, 3).unwrap()
}

/// Returns once member 0 is waiting, which is when a caller with another count is refused.
async fn seat_first(first: Run, observer: &Run) -> JoinHandle<seedbank::Result<Checkpointed>> {
    let call = tokio::spawn(async move {
        loop {
            match first.checkpoint(of_three(0), bringing("first")).await {
                Err(cause) if cause.kind() == CheckpointMismatch => {}
                outcome => return outcome,
            }
        }
    });
    eventually(async || is_anyone_waiting(observer).await).await;
    call
}

async fn is_anyone_waiting(run: &Run) -> bool {
    let look = run.checkpoint(Member::new(0, 4).unwrap(), bringing("").wait(Duration::ZERO));
    look.await.unwrap_err().kind() == CheckpointMismatch
}

/// Seats member 0 through `address`, and then lets nothing more pass either way.
async fn seat_and_silence(address: &str, observer: &Run) -> Proxy {
    let proxy = Proxy::to(address).await;
    let call = seat_first(joined(&proxy.address, observer.name()).await, observer).await;
    proxy.hold(Some(""));
    call.abort();
    proxy
}

async fn saved_by_member_0(run: &Run) -> Attachment {
    let resume = |index| run.resume(of_three(index), Resume::from_label("c"));
    join!(resume(0), resume(1), resume(2)).0.unwrap().attachment
}

/// Member 0 and its replacement call at `address`, and the others at `others`.
pub async fn check_that_a_replacement_gets_the_seat(address: &str, others: &str) {
    let (run, replacement) = (joined(others, "job").await, joined(address, "job").await);
    let _silent = seat_and_silence(address, &run).await;
    // Member 2 comes after the replacement has been refused once, for want of patience.
    let hasty = replacement.checkpoint(of_three(0), bringing("").wait(Duration::from_secs(1)));
    let last = async {
        assert_refused(hasty.await, AlreadyExists, "already waiting as member 0");
        run.checkpoint(of_three(2), bringing("two")).await
    };
    let (zero, one, two) = join!(
        replacement.checkpoint(of_three(0), bringing("replacement")),
        run.checkpoint(of_three(1), bringing("one")),
        last
    );
    zero.and(one).and(two).unwrap();
    assert_eq!(saved_by_member_0(&run).await.states["own"].data, b"replacement");
}

#[tokio::test]
async fn a_member_loses_its_seat_if_it_has_vanished_and_only_then() {
    let server = Server::start();
    let stops_counting = async {
        let run = joined(&server.address, "alone").await;
        let _silent = seat_and_silence(&server.address, &run).await;
        eventually(async || !is_anyone_waiting(&run).await).await;
        let briefly =
            |index| run.checkpoint(of_three(index), bringing("").wait(Duration::from_secs(1)));
        assert_refused(join!(briefly(1), briefly(2)).0, MembersMissing, "did not arrive");
    };
    let stays_if_alive = async {
        let run = joined(&server.address, "twins").await;
        let first = seat_first(joined(&server.address, "twins").await, &run).await;
        let twin = run.checkpoint(of_three(0), bringing("twin")).await;
        assert_refused(twin, AlreadyExists, "already waiting as member 0");
        let other = |index| run.checkpoint(of_three(index), bringing(""));
        let (zero, one, two) = join!(first, other(1), other(2));
        zero.unwrap().and(one).and(two).unwrap();
        assert_eq!(saved_by_member_0(&run).await.states["own"].data, b"first");
    };
    // Together, since each takes the time that the server gives a silent member.
    join!(
        check_that_a_replacement_gets_the_seat(&server.address, &server.address),
        stops_counting,
        stays_if_alive
    );
}
