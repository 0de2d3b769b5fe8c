//! Leases, beside other callers and over a network that fails. `crashes.rs` kills their server.

use std::fs;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;

use futures_util::future::join_all;
use futures_util::{StreamExt, stream};
use rand_mt::Mt64;
use rustix::process::Signal;
use seedbank::ErrorKind::*;
use seedbank::internal::differences;
use seedbank::{
    Attachment, Checkpoint, Client, DeviceSet, Generator, GeneratorId, GeneratorState, Lease,
    Member, Reserve, Restore, Run,
};
use tokio::time::{sleep, timeout};

use crate::access::{secret, with_tokens};
use crate::grpc::pb::generator_service_client::GeneratorServiceClient;
use crate::grpc::pb::{self, generator_id::Kind};
use crate::harness::*;
use crate::proxy::Proxy;

const RECALLS: &str = "seedbank_recalled_leases_total";
const EXPIRIES: &str = "seedbank_expired_leases_total";

async fn generator_at(address: &str) -> Generator {
    let run = Client::connect(address).await.unwrap().run("job").unwrap();
    run.ensure_random_seed_generator("g", 7).await.unwrap()
}

/// What another caller can do to a run, as text that shows what it saw.
async fn meddle(run: &Run, choice: u64, step: u64) -> String {
    let (gpu, all) = (run.default_generator(device("cuda:0", "")), DeviceSet::accelerators());
    let keyed = Reserve::new(3).key(format!("k{}", step % 5));
    match choice {
        0 => format!("{:?}", gpu.reserve(5).await),
        1 => format!("{:?}", gpu.reserve(keyed).await),
        2 => format!("{:?}", run.reserve_batch([(gpu.id().clone(), Reserve::new(2))]).await),
        3 => format!("{:?}", gpu.get_state().await),
        4 => format!("{:?}", gpu.info().await),
        5 => format!("{:?}", run.list_generators().await),
        6 => format!("{:?}", gpu.manual_seed(step).await),
        7 => format!("{:?}", gpu.set_state(&GeneratorState::new(step, step)).await),
        8 => format!("{:?}", gpu.register_state_index(None).await),
        9 => format!("{:?}", gpu.set_state_index(0).await),
        10 => format!("{:?}", gpu.random().await),
        11 => format!("{:?}", gpu.retire_keys("k1").await),
        12 => format!("{:?}", run.get_rng_state_all(&all).await),
        13 => format!("{:?}", run.manual_seed_all_distinct(&all, step).await),
        14 => format!(
            "{:?}",
            run.set_rng_state_all(&all, &[GeneratorState::new(1, step).into()]).await
        ),
        15 => format!("{:?}", gpu.delete().await),
        16 => format!("{:?}", run.create_snapshot(&format!("s{step}")).await.map(drop)),
        _ => {
            let checkpoint = Checkpoint::new(format!("s{step}"), Attachment::default());
            format!("{:?}", run.checkpoint(Member::new(0, 1).unwrap(), checkpoint).await.map(drop))
        }
    }
}

#[tokio::test]
async fn every_caller_sees_what_it_would_have_seen_without_a_lease() {
    let (server, mut random) = (Server::start(), Mt64::new(31));
    let (plain, leased) = (server.run("plain").await, server.run("leased").await);
    for run in [&plain, &leased] {
        run.join(Some(7)).await.unwrap();
    }
    let gpu = plain.default_generator(device("cuda:0", ""));
    let holder = server.run("leased").await.generator(gpu.id().clone());
    for step in 0..90 {
        // A new lease each time, since the server would soon stop lending to the same one.
        let lease = holder.lease().await.unwrap();
        for turn in 0..2 {
            for _ in 0..3 {
                let count = 1 + random.next_u64() % [9, 30_000][step as usize % 2];
                let request = Reserve::new(count).alignment([1, 4, 7][count as usize % 3]);
                assert_eq!(
                    lease.reserve(request.clone()).await,
                    gpu.reserve(request).await,
                    "{step}"
                );
            }
            if turn == 0 {
                assert_eq!(
                    meddle(&leased, step % 18, step).await,
                    meddle(&plain, step % 18, step).await
                );
            }
        }
        lease.release().await.unwrap();
    }
    for label in plain.list_snapshots().await.unwrap().iter().map(|it| &it.label) {
        let (a, b) = (plain.export_snapshot(label).await, leased.export_snapshot(label).await);
        assert!(differences(&a.unwrap(), &b.unwrap()).is_empty(), "{label}");
    }
    assert!(
        differences(&plain.snapshot().await.unwrap(), &leased.snapshot().await.unwrap()).is_empty()
    );
    assert!(server.metric(RECALLS) >= 70.0, "{}", server.metric(RECALLS));
    assert_eq!(server.metric(EXPIRIES), 0.0);
}

#[tokio::test]
async fn a_holder_answers_while_its_own_runtime_never_yields() {
    let server = Server::start();
    let lease = generator_at(&server.address).await.lease().await.unwrap();
    assert_eq!(lease.try_reserve(&Reserve::new(9)).unwrap().offset, 0);
    // This blocks the test's only thread.
    assert_eq!(server.json("reserve g --count 1 --run job")["offset"], "9");
    assert_eq!(lease.reserve(1).await.unwrap().offset, 10);
    drop(lease);
    assert_eq!(server.json("generator show g --run job")["offset"], "11");
    assert_eq!(server.metric(EXPIRIES), 0.0);
}

#[tokio::test(flavor = "multi_thread")]
async fn rivals_for_one_state_leave_no_gap_and_are_sent_back_to_ordinary_calls() {
    let server = Server::start();
    let rival = async |number: u64| {
        let generator = generator_at(&server.address).await;
        let (lease, mut ranges) = (generator.lease().await.unwrap(), Vec::new());
        for step in 0..300 {
            let range = if number == 0 {
                generator.reserve(2).await
            } else {
                lease.reserve(1 + step % 3).await
            };
            ranges.push(range.map(|it| (it.offset, it.count)).unwrap());
            sleep(Duration::from_micros(100)).await;
        }
        lease.release().await.unwrap();
        ranges
    };
    let ranges = join_all((0..6).map(rival)).await.concat();
    assert_tiles(ranges, generator_at(&server.address).await.info().await.unwrap().offset);
    assert!(server.metric("seedbank_reservations_total") > 600.0);
    assert_eq!(server.metric(EXPIRIES), 0.0);
}

#[tokio::test(flavor = "multi_thread")]
async fn snapshots_of_busy_holders_have_the_offsets_that_they_had_reached() {
    let (server, is_over) = (Server::start(), AtomicBool::new(false));
    let run = server.run("job").await;
    run.join(Some(7)).await.unwrap();
    let hold = async |index: u32| {
        let generator =
            server.run("job").await.default_generator(device(&format!("cuda:{index}"), ""));
        let (lease, mut next) = (generator.lease().await.unwrap(), 0);
        while !is_over.load(SeqCst) {
            assert_eq!(lease.reserve(1001).await.unwrap().offset, next);
            next += 1001;
            tokio::task::yield_now().await;
        }
    };
    let look = async {
        eventually(async || run.list_generators().await.unwrap().len() == 3).await;
        for _ in 0..10 {
            sleep(Duration::from_millis(60)).await;
            let copy = server.run("copy").await;
            let copy = copy.restore(run.snapshot().await.unwrap()).await.unwrap().run;
            assert!(copy.list_generators().await.unwrap().iter().all(|it| it.offset % 1001 == 0));
        }
        is_over.store(true, SeqCst);
    };
    tokio::join!(join_all((0..3).map(hold)), look);
    assert!(server.metric(RECALLS) >= 10.0);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_holder_that_is_cut_off_stops_before_its_lease_expires_and_learns_of_the_gap() {
    let server = Server::start();
    let proxy = Proxy::to(&server.address).await;
    let lease = generator_at(&proxy.address).await.lease().await.unwrap();
    assert_eq!(lease.reserve(10).await.unwrap().offset, 0);
    proxy.hold(Some(""));
    let mark = generator_at(&server.address).await.reserve(1).await.unwrap().offset;
    assert!(mark > 10);
    assert_eq!(lease.try_reserve(&Reserve::new(1)), None);
    assert!(server.has_logged("has not answered") && server.metric(EXPIRIES) == 1.0);
    proxy.hold(None);
    assert_eq!(lease.reserve(1).await.unwrap().offset, mark + 1);
    assert_eq!(lease.skipped(), mark - 10);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_server_that_is_away_for_longer_than_the_term_costs_no_offset() {
    let mut server = Server::start();
    let client =
        Client::builder().timeout(Duration::from_millis(500)).connect(&server.address).await;
    let generator = client.unwrap().run("job").unwrap().generator(GeneratorId::named("g").unwrap());
    generator_at(&server.address).await;
    let mut lease = generator.lease().await;
    while lease.as_ref().is_err_and(|it| it.kind() == Unavailable) {
        lease = generator.lease().await;
    }
    let (lease, mut next) = (lease.unwrap(), 0);
    server.stop(Signal::KILL);
    let refusal = loop {
        match lease.reserve(1).await {
            Ok(range) => next = range.offset + 1,
            refusal => break refusal,
        }
        sleep(Duration::from_millis(10)).await;
    };
    assert_refused(refusal, Unavailable, "about a lease");
    server.resume();
    assert_eq!(generator_at(&server.address).await.reserve(1).await.unwrap().offset, next);
    assert_eq!((lease.skipped(), server.metric(EXPIRIES)), (0, 0.0));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_holder_leaves_a_silent_way_to_the_server_within_its_term() {
    let server = Server::start();
    let proxy = Proxy::to(&server.address).await;
    let holder = generator_at(&format!("{},{}", proxy.address, server.address)).await;
    let lease = holder.lease().await.unwrap();
    lease.reserve(10).await.unwrap();
    proxy.hold(Some(""));
    assert_eq!(generator_at(&server.address).await.reserve(1).await.unwrap().offset, 10);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_release_that_is_refused_says_so() {
    let server = Server::with(with_tokens(), "--tokens tokens.toml");
    let client = Client::builder().token(secret("job")).connect(&server.address).await.unwrap();
    let generator = client.run("exp").unwrap().default_generator(device("cpu", ""));
    let lease = generator.lease().await.unwrap();
    let tokens = fs::read_to_string(server.path("tokens.toml")).unwrap();
    fs::write(server.path("tokens.toml"), tokens.replace("job-", "new-")).unwrap();
    server.signal(Signal::HUP);
    eventually(async || client.list_runs().await.is_err()).await;
    assert_refused(lease.release().await, Unauthenticated, "not given back");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_streams_messages_keep_their_order_while_one_waits_for_a_lease() {
    let server = Server::start();
    let lease = generator_at(&server.address).await.lease().await.unwrap();
    lease.reserve(10).await.unwrap();
    let generator = Some(pb::GeneratorId { kind: Some(Kind::Name("g".into())), state_index: None });
    let requests = vec![pb::ReservationRequest { generator, count: 1, ..Default::default() }];
    let message = pb::ReserveStreamRequest { run: "job".into(), requests, ..Default::default() };
    let mut client = GeneratorServiceClient::new(server.channel().await);
    let replies = client.reserve_stream(stream::repeat(message).take(100)).await.unwrap();
    let offset = |mut reply: pb::ReserveStreamResponse| match reply.results.remove(0).result {
        Some(pb::reservation_result::Result::Reservation(range)) => range.offset(),
        other => panic!("{other:?}"),
    };
    let offsets: Vec<_> = replies.into_inner().map(|it| offset(it.unwrap())).collect().await;
    assert!(offsets.into_iter().eq(10..110));
}

#[tokio::test]
async fn a_store_with_a_lease_that_is_still_open_can_be_read_without_its_server() {
    let mut server = Server::embedded();
    let generator = generator_at(&server.address).await;
    generator.reserve(Reserve::new(1).key("step0/slot0")).await.unwrap();
    let lease = generator.lease().await.unwrap();
    lease.reserve(10).await.unwrap();
    server.stop(Signal::KILL);
    server.cli("verify data").success();
    assert_eq!(server.json("diff ./data ./data")["result"], "equal");
}

#[tokio::test(flavor = "multi_thread")]
async fn lost_replies_cost_no_offset() {
    let server = Server::start();
    let proxy = Proxy::to(&server.address).await;
    let (holder, other) = (generator_at(&proxy.address).await, generator_at(&server.address).await);
    holder.lease().await.unwrap().release().await.unwrap();
    let a_moment = || sleep(Duration::from_millis(200));
    let lease: Lease = proxy.losing_reply(holder.lease(), a_moment()).await.unwrap();
    assert_eq!(proxy.losing_reply(lease.reserve(1 << 20), a_moment()).await.unwrap().offset, 0);
    assert_eq!(proxy.losing_reply(other.reserve(1), a_moment()).await.unwrap().offset, 1 << 20);
    lease.reserve(1).await.unwrap();
    proxy.losing_reply(lease.release(), a_moment()).await.unwrap();
    assert_eq!(other.info().await.unwrap().offset, (1 << 20) + 2);
}

#[tokio::test]
async fn a_lease_is_refused_what_an_ordinary_call_is() {
    let server = Server::start();
    let (run, generator) = (server.run("job").await, generator_at(&server.address).await);
    let absent = run.generator(GeneratorId::named("absent").unwrap());
    assert_refused(absent.lease().await, NotFound, "absent");

    let lease = generator.lease().await.unwrap();
    assert_refused(lease.reserve(0).await, InvalidArgument, "the count is 0");
    assert_eq!(lease.reserve(u64::MAX - 10).await.unwrap().offset, 0);
    assert_eq!(lease.reserve(4).await.unwrap().offset, u64::MAX - 10);
    assert_refused(timeout(PATIENCE, lease.reserve(7)).await.unwrap(), OutOfRange, "2^64");
    assert_eq!(lease.reserve(6).await.unwrap().offset, u64::MAX - 6);

    generator.manual_seed(1).await.unwrap();
    run.create_snapshot("s").await.unwrap();
    lease.reserve(1).await.unwrap();
    run.restore(Restore::from_label("s")).await.unwrap();
    assert_refused(lease.reserve(1).await, StaleIncarnation, "restored");
}

#[test]
fn the_benchmark_holds_a_lease_for_each_client() {
    let server = Server::start();
    let report = server
        .json("bench --generator g --mode lease --clients 3 --reservations 20000 --seconds 60");
    assert_eq!(
        (number(&report["reservations"]), number(&report["final_offset"])),
        (20_000, 80_000)
    );
    server.cli("bench --generator g --mode lease --keyed").assert_fails(2, "no keys");
}
