//! One fault at a time.

use std::time::Duration;

use rustix::process::Signal;
use seedbank::{ErrorKind, GeneratorId};
use tonic::Code;
use tonic_health::pb::health_check_response::ServingStatus;
use tonic_health::pb::{HealthCheckRequest, health_client::HealthClient};

use super::{impatient, owner, server_on, sort_by_ownership};
use crate::etcd::Etcd;
use crate::grpc::pb::generator_service_client::GeneratorServiceClient;
use crate::grpc::pb::session_service_client::SessionServiceClient;
use crate::grpc::pb::{self, generator_id::Kind};
use crate::harness::*;
use crate::proxy::Proxy;

fn reservation(call_id: Option<pb::CallId>) -> pb::ReserveOffsetsRequest {
    let generator = Some(pb::GeneratorId { kind: Some(Kind::Name("g".into())), state_index: None });
    pb::ReserveOffsetsRequest {
        run: "job".into(),
        generator,
        count: 5,
        call_id,
        ..Default::default()
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_client_moves_on_and_the_next_owner_continues_at_the_exact_offset() {
    let etcd = Etcd::start();
    let mut servers = [(); 3].map(|()| server_on(&etcd.url()));
    sort_by_ownership(&mut servers, &etcd, "job", "");
    let endpoints = servers.each_ref().map(|server| server.address.as_str()).join(",");
    let generator =
        impatient(&endpoints, "job", PATIENCE).generator(GeneratorId::named("g").unwrap());
    assert_eq!(generator.reserve(5).await.unwrap().offset, 0);
    for (signal, offset) in [(Signal::TERM, 5), (Signal::KILL, 10)] {
        let address = owner(&etcd, "job");
        servers.iter_mut().find(|server| server.address == address).unwrap().stop(signal);
        // Only a server that was killed leaves its lease to run out.
        assert_eq!(owner(&etcd, "job").is_empty(), signal == Signal::TERM);
        assert_eq!(generator.reserve(5).await.unwrap().offset, offset);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_holder_comes_back_to_the_next_owner_with_its_position() {
    let etcd = Etcd::start();
    let mut servers = [(); 3].map(|()| server_on(&etcd.url()));
    sort_by_ownership(&mut servers, &etcd, "job", "");
    let endpoints = servers.each_ref().map(|server| server.address.as_str()).join(",");
    let [holder, other] = [&endpoints, &servers[2].address]
        .map(|it| impatient(it, "job", PATIENCE).generator(GeneratorId::named("g").unwrap()));
    let (lease, mut next) = (holder.lease().await.unwrap(), 0);
    for (owner, signal) in [Signal::KILL, Signal::TERM].into_iter().enumerate() {
        assert_eq!(lease.reserve(5).await.unwrap().offset, next);
        servers[owner].stop(signal);
        assert_eq!(other.reserve(5).await.unwrap().offset, next + 5);
        next += 10;
    }
    assert_eq!((lease.reserve(5).await.unwrap().offset, lease.skipped()), (next, 0));
}

/// The heartbeat would soon tell a paused owner what has happened. Taking only the owner's key away
/// leaves nothing but the check in each transaction to stop it.
#[tokio::test(flavor = "multi_thread")]
async fn an_owner_that_does_not_know_it_was_replaced_neither_writes_nor_answers() {
    let etcd = Etcd::start();
    let mut servers = [(); 2].map(|()| server_on(&etcd.url()));
    sort_by_ownership(&mut servers, &etcd, "job", "");
    let mut old = GeneratorServiceClient::new(servers[0].channel().await);
    let request = pb::OpenSessionRequest { run: "job".into(), incarnation: 0 };
    let session =
        SessionServiceClient::new(servers[0].channel().await).open_session(request).await.unwrap();
    let call_id = Some(pb::CallId { session: session.get_ref().session, lane: 0, sequence: 1 });
    old.reserve_offsets(reservation(call_id)).await.unwrap();

    for kind in ["read", "remembered reply", "write"] {
        etcd.ctl("del /seedbank/owners/job");
        let read = pb::GetRandomSeedGeneratorRequest {
            run: "job".into(),
            name: "g".into(),
            incarnation: 0,
        };
        let refusal = match kind {
            "read" => old.get_random_seed_generator(read).await.unwrap_err(),
            "remembered reply" => old.reserve_offsets(reservation(call_id)).await.unwrap_err(),
            _ => old.reserve_offsets(reservation(None)).await.unwrap_err(),
        };
        assert!(
            refusal.code() == Code::Unavailable && refusal.message().contains("no longer owns"),
            "{kind}: {refusal}"
        );
        assert_eq!(servers[0].json("generator show g --run job")["offset"], "5");
        assert_eq!(owner(&etcd, "job"), servers[0].address);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_commit_whose_reply_from_etcd_is_lost_counts_once_and_succeeds() {
    let etcd = Etcd::start();
    let proxy = Proxy::to(&etcd.address).await;
    let server = server_on(&proxy.address);
    server.json("generator create g --seed 7 --run job");
    let mut client = GeneratorServiceClient::new(server.channel().await);
    let commits = || etcd.keys("/seedbank/log/").len();
    let before = commits();
    // With no call id, so that only the server can have settled it.
    let call = client.reserve_offsets(reservation(None));
    let reply = proxy.losing_reply(call, eventually(async || commits() > before)).await;
    assert_eq!(reply.unwrap().into_inner().reservation.unwrap().offset, Some(0));
    assert_eq!(commits(), before + 1);
    assert_eq!(server.json("generator show g --run job")["offset"], "5");
}

#[tokio::test(flavor = "multi_thread")]
async fn without_etcd_health_says_so_and_calls_fail_until_it_is_back() {
    let mut etcd = Etcd::start();
    let server = server_on(&etcd.url());
    let generator = server.run("job").await.set_random_seed_generator("g", 7).await.unwrap();
    generator.reserve(5).await.unwrap();
    let mut health = HealthClient::new(server.channel().await);
    let mut statuses = health.watch(HealthCheckRequest::default()).await.unwrap().into_inner();
    let mut next_status = async || statuses.message().await.unwrap().unwrap().status();
    assert_eq!(next_status().await, ServingStatus::Serving);

    etcd.kill();
    assert_eq!(next_status().await, ServingStatus::NotServing);
    let run = impatient(&server.address, "job", Duration::from_secs(1));
    assert_refused(run.info().await, ErrorKind::Unavailable, "no quorum");
    server.cli("health").assert_fails(7, "NOT_SERVING");
    let alive = health.check(HealthCheckRequest { service: "liveness".into() }).await.unwrap();
    assert_eq!(alive.get_ref().status(), ServingStatus::Serving);

    etcd.resume();
    assert_eq!(next_status().await, ServingStatus::Serving);
    assert_eq!(generator.reserve(1).await.unwrap().offset, 5);
}

#[tokio::test]
async fn a_url_of_another_etcd_is_never_used() {
    let (mut ours, other) = (Etcd::start(), Etcd::start());
    let server = server_on(&format!("{},{}", ours.url(), other.url()));
    server.json("generator create g --seed 7");
    ours.kill();
    eventually(async || server.metric("seedbank_serving") == 0.0).await;
    assert_eq!(other.keys("/"), [""; 0]);
    assert!(server.log().iter().any(|event| event["url"] == other.url().as_str()));
}
