//! A change whose reply is lost takes effect once.

use std::time::Duration;

use rustix::process::Signal;
use seedbank::ErrorKind::*;
use seedbank::rng::Mt19937_64;
use seedbank::{Client, Generator, GeneratorId, Restore, Run};

use crate::harness::*;
use crate::proxy::Proxy;

/// One generator, reached both through the proxy and directly.
struct Rig {
    server: Server,
    proxy: Proxy,
    run: Run,
    proxied: Generator,
    direct: Generator,
}

/// Leaves the offset at 1, with the session and the stream open.
async fn rig() -> Rig {
    let server = Server::start();
    let proxy = Proxy::to(&server.address).await;
    let run = Client::connect(&proxy.address).await.unwrap().run("").unwrap();
    let proxied = run.set_random_seed_generator("g", 7).await.unwrap();
    proxied.reserve(1).await.unwrap();
    let direct = join(&server).await;
    Rig { server, proxy, run, proxied, direct }
}

async fn join(server: &Server) -> Generator {
    server.run("").await.generator(GeneratorId::named("g").unwrap())
}

async fn offset(generator: &Generator) -> u64 {
    generator.info().await.unwrap().offset
}

#[tokio::test]
async fn a_reservation_is_made_once_across_a_crash() {
    let Rig { mut server, proxy, proxied, direct, .. } = rig().await;
    let meanwhile = async {
        eventually(async || offset(&direct).await == 11).await;
        server.crash_and_resume();
        direct.reserve(100).await.unwrap();
    };
    assert_eq!(proxy.losing_reply(proxied.reserve(10), meanwhile).await.unwrap().offset, 1);
    assert_eq!(offset(&direct).await, 111);
}

#[tokio::test]
async fn a_retried_manual_seed_does_not_rewind_what_others_took() {
    let Rig { server: _server, proxy, proxied, direct, .. } = rig().await;
    let meanwhile = async {
        eventually(async || offset(&direct).await == 0).await;
        direct.reserve(100).await.unwrap();
    };
    proxy.losing_reply(proxied.manual_seed(8), meanwhile).await.unwrap();
    assert_eq!(offset(&direct).await, 100);
}

#[tokio::test]
async fn retried_draws_are_the_same_draws() {
    let Rig { server: _server, proxy, proxied, direct, .. } = rig().await;
    let mut engine = Mt19937_64::from_seed_seq(7);
    let drawn = eventually(async || direct.get_state().await.unwrap().cpu_engine().position() == 1);
    assert_eq!(proxy.losing_reply(proxied.random(), drawn).await, Ok(engine.next_u64()));
    assert_eq!(direct.random().await, Ok(engine.next_u64()));
}

#[tokio::test]
async fn a_retried_restore_counts_once_and_a_new_one_rewinds_again() {
    let Rig { server, proxy, mut run, proxied, .. } = rig().await;
    run.create_snapshot("s").await.unwrap();
    let file = run.export_snapshot("s").await.unwrap();
    for (what, undo) in
        [(Restore::from_label("s"), "before-restore-1"), (file.into(), "before-restore-2")]
    {
        run.generator(proxied.id().clone()).reserve(5).await.unwrap();
        let meanwhile = async {
            eventually(async || offset(&join(&server).await).await == 1).await;
            join(&server).await.reserve(100).await.unwrap();
        };
        let restored = proxy.losing_reply(run.restore(what), meanwhile).await.unwrap();
        assert_eq!(restored.undo_label.as_deref(), Some(undo));
        assert_eq!(offset(&join(&server).await).await, 101);
        run = restored.run;
    }
}

#[tokio::test]
async fn a_retry_that_reaches_a_replaced_server_is_refused() {
    let Rig { mut server, proxy, run, proxied, direct } = rig().await;
    let snapshot = run.snapshot().await.unwrap();
    let meanwhile = async {
        eventually(async || offset(&direct).await == 11).await;
        server.crash_and_lose_data();
        server.run("").await.restore(snapshot).await.unwrap();
    };
    let outcome = proxy.losing_reply(proxied.reserve(10), meanwhile).await;
    assert_refused(outcome, StaleIncarnation, "has been restored");
    assert_eq!(offset(&join(&server).await).await, 1);
}

#[tokio::test]
async fn a_retry_under_a_forgotten_session_is_an_error_and_the_next_call_works() {
    let mut server = Server::start();
    let proxy = Proxy::to(&server.address).await;
    let run = Client::connect(&proxy.address).await.unwrap().run("").unwrap();
    // Opens a session without creating the run, so there is no incarnation to go stale.
    assert_refused(run.delete().await, NotFound, "no run");
    let meanwhile = async {
        eventually(async || server.run("").await.info().await.is_ok()).await;
        server.crash_and_lose_data();
    };
    let outcome = proxy.losing_reply(run.set_random_seed_generator("g", 7), meanwhile).await;
    assert_refused(outcome, SessionExpired, "unknown whether");
    run.set_random_seed_generator("g", 7).await.unwrap();
}

#[tokio::test]
async fn a_call_gives_up_at_its_timeout_and_names_the_server() {
    let mut server = Server::start();
    let client =
        Client::builder().timeout(Duration::from_secs(2)).connect(&server.address).await.unwrap();
    let generator = client.run("").unwrap().set_random_seed_generator("g", 7).await.unwrap();
    server.stop(Signal::KILL);
    assert_refused(generator.reserve(1).await, Unavailable, &server.address);
    server.resume();
    assert_eq!(generator.reserve(1).await.unwrap().offset, 0);
}
