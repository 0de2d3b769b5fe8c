//! Any server accepts any call.

use futures_util::{TryStreamExt, stream};
use itertools::Itertools;
use seedbank::{Attachment, Checkpoint, Member, Restore, Resume};

use super::{owner, server_on, sort_by_ownership};
use crate::etcd::{Etcd, free_address};
use crate::grpc::pb::generator_service_client::GeneratorServiceClient;
use crate::grpc::pb::{self, generator_id::Kind, reservation_result};
use crate::harness::{Server, eventually};
use crate::vanished_members::check_that_a_replacement_gets_the_seat;

#[tokio::test]
async fn every_shape_of_call_reaches_the_owner_through_another_server() {
    let etcd = Etcd::start();
    let mut servers = [(); 3].map(|()| server_on(&etcd.url()));
    sort_by_ownership(&mut servers, &etcd, "job", "");
    let [owner, second, third] = &servers;

    assert_eq!(second.json("reserve g --count 5 --run job")["offset"], "0");
    second.cli("generator show absent --run job").assert_fails(3, "has no generator");
    third.json("snapshot save s.json --run job");
    third.json("reserve g --count 5 --run job");
    third.json("snapshot restore s.json");
    assert_eq!(owner.json("generator show g --run job")["offset"], "5");
    let event = owner.log().into_iter().rfind(|event| event["method"] == "ImportSnapshot").unwrap();
    assert!(event["forwarded_for"].is_string() && event["forwarded_for"] != event["peer"]);

    let runs = [second.run("job").await, third.run("job").await];
    let member = |index| Member::new(index, 2).unwrap();
    let checkpoint = || Checkpoint::new("c", Attachment::default());
    tokio::try_join!(
        runs[0].checkpoint(member(0), checkpoint()),
        runs[1].checkpoint(member(1), checkpoint())
    )
    .unwrap();
    let resume = || Resume::from_label("c");
    let resumed =
        tokio::try_join!(runs[0].resume(member(0), resume()), runs[1].resume(member(1), resume()))
            .unwrap();
    assert_eq!(resumed.0.run.incarnation(), resumed.1.run.incarnation());
    assert_eq!(servers.each_ref().map(|it| it.metric("seedbank_owned_runs")), [1.0, 0.0, 0.0]);
}

#[tokio::test]
async fn runs_spread_over_the_servers_and_one_stream_or_fork_spans_them() {
    let etcd = Etcd::start();
    let servers = [(); 2].map(|()| server_on(&etcd.url()));
    let client = servers[0].client().await;
    let source = client.run("source").unwrap();
    source.set_random_seed_generator("g", 7).await.unwrap().reserve(5).await.unwrap();
    source.create_snapshot("s").await.unwrap();
    let names = (0..30).map(|number| format!("fork{number:02}")).collect_vec();
    for name in &names {
        client.run(name).unwrap().restore(Restore::from_run("source", "s")).await.unwrap();
    }
    assert_eq!(names.iter().map(|name| owner(&etcd, name)).unique().count(), 2);
    let listed = servers[1].client().await.list_runs().await.unwrap();
    assert_eq!(listed.len(), 31);
    assert_eq!(listed[30], source.info().await.unwrap());

    let generator = Some(pb::GeneratorId { kind: Some(Kind::Name("g".into())), state_index: None });
    let message = move |(count, run): (u64, String)| pb::ReserveStreamRequest {
        run,
        requests: vec![pb::ReservationRequest {
            generator: generator.clone(),
            count,
            ..Default::default()
        }],
        ..Default::default()
    };
    let messages = (1..).zip([names.clone(), names].concat()).map(message);
    let replies = GeneratorServiceClient::new(servers[0].channel().await)
        .reserve_stream(stream::iter(messages))
        .await;
    let replies: Vec<_> = replies.unwrap().into_inner().try_collect().await.unwrap();
    assert_eq!(replies.len(), 60);
    for (count, reply) in (1..).zip(replies) {
        let offset = Some(if count <= 30 { 5 } else { 5 + count - 30 });
        let expected = reservation_result::Result::Reservation(pb::Reservation {
            seed: Some(7),
            offset,
            count,
        });
        assert_eq!(reply.results[0].result, Some(expected));
    }
}

#[test]
fn a_wrong_advertised_address_never_lets_another_server_answer() {
    let (etcd, stranger) = (Etcd::start(), Server::embedded());
    let confused = server_on(&format!("{} --advertise {}", etcd.url(), stranger.address));
    confused.json("generator create g --seed 7 --run job");
    let other = server_on(&etcd.url());
    for line in ["generator create g --seed 7", "reserve --device cpu --count 1"] {
        other.cli(&format!("{line} --run job --timeout 1")).assert_fails(7, "not that owner");
    }
    assert_eq!(stranger.json("run list")["runs"], serde_json::json!([]));
    assert!(other.log().iter().any(|event| event["message"] == "cannot forward"));
}

#[tokio::test]
async fn a_server_is_not_serving_until_its_advertised_address_can_be_reached() {
    let (etcd, address) = (Etcd::start(), free_address());
    let server = server_on(&format!("{} --advertise {address}", etcd.url()));
    server.cli("health").assert_fails(7, "NOT_SERVING");
    assert!(server.has_logged(&format!("cannot reach this server at --advertise {address}")));
    let _listener = std::net::TcpListener::bind(&address).unwrap();
    eventually(async || server.cli("health").code == 0).await;
}

#[tokio::test]
async fn a_member_that_vanishes_behind_another_server_loses_its_seat() {
    let etcd = Etcd::start();
    let mut servers = [(); 2].map(|()| server_on(&etcd.url()));
    servers[0].run("job").await.join(Some(7)).await.unwrap();
    sort_by_ownership(&mut servers, &etcd, "job", "");
    let [owner, other] = &servers;
    check_that_a_replacement_gets_the_seat(&other.address, &owner.address).await;
}
