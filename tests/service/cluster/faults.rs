//! Three servers on three members of etcd, under load, while each is killed, paused and cut off.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use itertools::Itertools;
use rand_mt::Mt64;
use rustix::process::Signal;
use seedbank::{Generator, GeneratorId, Reserve};
use tokio::task::block_in_place;
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;
use tonic::Code;
use tonic_health::pb::health_check_response::ServingStatus;
use tonic_health::pb::{HealthCheckRequest, health_client::HealthClient};

use super::history::{Event, History};
use super::{impatient, server_on};
use crate::etcd::{Etcd, free_address};
use crate::grpc::pb::{GetRunRequest, run_service_client::RunServiceClient};
use crate::harness::*;
use crate::proxy::Proxy;

#[derive(Clone, Copy, Debug)]
enum Fault {
    KillServer,
    PauseMember,
    PauseServer,
    CutOffMember,
    CutOffServer,
    KillMember,
    StopServer,
    LoseQuorum,
}

const FAULTS: [Fault; 8] = {
    use Fault::*;
    [
        KillServer,
        PauseMember,
        PauseServer,
        CutOffMember,
        CutOffServer,
        KillMember,
        StopServer,
        LoseQuorum,
    ]
};

struct Cluster {
    servers: Vec<Server>,
    /// For each server, its ways to the members.
    server_links: Vec<Vec<Proxy>>,
    members: Vec<Etcd>,
    /// For each member, the way in for the others.
    member_links: Vec<Proxy>,
}

impl Cluster {
    async fn start() -> Self {
        let listening = [(); 3].map(|()| free_address());
        let member_links = join_all(listening.iter().map(|address| Proxy::to(address))).await;
        let all = member_links
            .iter()
            .enumerate()
            .map(|(i, it)| format!("m{i}=http://{}", it.address))
            .join(",");
        let member = |i: usize| {
            Etcd::member(
                &format!("m{i}"),
                [&listening[i], &member_links[i].address],
                &all,
                "http",
                "--pre-vote",
            )
        };
        let members = (0..3).map(member).collect_vec();
        block_in_place(|| members.iter().for_each(Etcd::wait_until_ready));
        let (mut servers, mut server_links) = (Vec::new(), Vec::new());
        for first in 0..3 {
            let links =
                join_all((0..3).map(|i| Proxy::to(&members[(first + i) % 3].address))).await;
            servers
                .push(block_in_place(|| server_on(&links.iter().map(|it| &it.address).join(","))));
            server_links.push(links);
        }
        Self { servers, server_links, members, member_links }
    }

    fn leads(&self, member: usize) -> bool {
        self.members[member].ctl("endpoint status").split(", ").nth(4) == Some("true")
    }

    /// The fault lasts until the workers have got on in spite of it.
    async fn suffer(&mut self, fault: Fault, at_random: Option<usize>, progress: impl AsyncFn()) {
        let owner = self.servers.iter().position(|it| it.metric("seedbank_owned_runs") > 0.0);
        let leader = (0..3).find(|&member| self.leads(member));
        let (server, member) =
            (at_random.or(owner).unwrap_or(0), at_random.or(leader).unwrap_or(0));
        println!("{fault:?}: server {server} or member {member}");
        match fault {
            Fault::KillServer | Fault::StopServer => {
                let signal =
                    if matches!(fault, Fault::KillServer) { Signal::KILL } else { Signal::TERM };
                block_in_place(|| self.servers[server].stop(signal));
                progress().await;
                block_in_place(|| self.servers[server].resume());
            }
            Fault::PauseServer => {
                self.servers[server].signal(Signal::STOP);
                progress().await;
                self.servers[server].signal(Signal::CONT);
            }
            Fault::CutOffServer => {
                self.server_links[server].iter().for_each(|link| link.hold(Some("")));
                progress().await;
                self.server_links[server].iter().for_each(|link| link.hold(None));
            }
            Fault::KillMember => {
                self.members[member].kill();
                progress().await;
                self.members[member].resume();
                block_in_place(|| self.members[member].wait_until_ready());
            }
            Fault::PauseMember => {
                self.members[member].signal(Signal::STOP);
                progress().await;
                self.members[member].signal(Signal::CONT);
            }
            Fault::CutOffMember => {
                self.cut_off(member);
                eventually(async || !self.leads(member)).await;
                progress().await;
                self.member_links.iter().for_each(|link| link.hold(None));
            }
            Fault::LoseQuorum => {
                self.member_links.iter().for_each(|link| link.hold(Some("")));
                join_all(self.servers.iter().map(assert_unavailable)).await;
                self.member_links.iter().for_each(|link| link.hold(None));
            }
        }
        progress().await;
    }

    /// From the other members alone, so that servers can still ask it. A member names its own URL
    /// in each connection that it makes.
    fn cut_off(&self, member: usize) {
        let own = &self.member_links[member].address;
        let marker = format!("X-Peerurls: http://{own}");
        for link in &self.member_links {
            link.hold(Some(if link.address == *own { "" } else { &marker }));
        }
    }
}

async fn assert_unavailable(server: &Server) {
    let mut health = HealthClient::new(server.channel().await);
    let mut status =
        async || health.check(HealthCheckRequest::default()).await.unwrap().get_ref().status();
    eventually(async || status().await == ServingStatus::NotServing).await;
    let request = GetRunRequest { run: "job".into(), incarnation: 0 };
    let refusal = RunServiceClient::new(server.channel().await).get_run(request).await.unwrap_err();
    assert_eq!(refusal.code(), Code::Unavailable);
}

/// Returns the keys that it used, with their offsets.
async fn work(
    generator: Generator,
    worker: u64,
    history: Arc<History>,
    stop: CancellationToken,
) -> Vec<(Reserve, u64)> {
    let mut keyed = Vec::new();
    for step in (0..).take_while(|_| !stop.is_cancelled()) {
        let (count, has_key) = (1 + step % 7, step % 3 == 0);
        let request = if has_key {
            Reserve::new(count).key(format!("{worker}/{step}"))
        } else {
            count.into()
        };
        let call = async {
            let offset = generator.reserve(request.clone()).await.unwrap().offset;
            keyed.extend(has_key.then_some((request, offset)));
            Some(Event::Reserved { offset, count })
        };
        history.record(call).await;
        sleep(Duration::from_millis(10)).await;
    }
    keyed
}

/// Asks one server alone, so that a read is waiting for it when it wakes or is let back in.
async fn read(generator: Generator, history: Arc<History>, stop: CancellationToken) {
    while !stop.is_cancelled() {
        history
            .record(async {
                generator.info().await.ok().map(|it| Event::Read { offset: it.offset })
            })
            .await;
        sleep(Duration::from_millis(20)).await;
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn the_history_has_no_overlap_no_gap_and_no_lost_acknowledgement() {
    let mut cluster = Cluster::start().await;
    cluster.servers[0].json("generator create g --seed 7 --run job");
    let addresses = cluster.servers.iter().map(|it| it.address.clone()).collect_vec();
    let generator = |endpoints: &str, patience| {
        impatient(endpoints, "job", patience).generator(GeneratorId::named("g").unwrap())
    };
    let from = |first: u64| addresses.iter().cycle().skip(first as usize).take(3).join(",");
    let (history, stop) = (Arc::new(History::new()), CancellationToken::new());
    let workers = (0..9)
        .map(|i| {
            tokio::spawn(work(generator(&from(i), 2 * PATIENCE), i, history.clone(), stop.clone()))
        })
        .collect_vec();
    let readers = addresses
        .iter()
        .map(|it| {
            tokio::spawn(read(generator(it, Duration::from_secs(1)), history.clone(), stop.clone()))
        })
        .collect_vec();

    let progress = async || {
        let target = history.ranges().len() + 150;
        eventually(async || {
            sleep(Duration::from_millis(50)).await;
            history.ranges().len() >= target
        })
        .await;
    };
    let mut random = Mt64::new(rounds("SEEDBANK_FAULT_SEED", 0).into());
    for round in 0..rounds("SEEDBANK_FAULT_ROUNDS", FAULTS.len() as u32) as usize {
        // Each fault strikes the owner or the leader once. After that, any strikes anyone.
        let mut below = |bound| random.next_u64() as usize % bound;
        let (fault, target) = match FAULTS.get(round) {
            Some(&fault) => (fault, None),
            None => (FAULTS[below(FAULTS.len())], Some(below(6)).filter(|&index| index < 3)),
        };
        cluster.suffer(fault, target, &progress).await;
    }
    stop.cancel();
    join_all(readers).await.into_iter().for_each(Result::unwrap);
    let keyed = join_all(workers).await.into_iter().flat_map(Result::unwrap).collect_vec();

    // What follows can only come from etcd.
    cluster.servers.iter_mut().for_each(|server| _ = server.stop(Signal::KILL));
    block_in_place(|| cluster.servers.iter_mut().for_each(Server::resume));
    let last = generator(&from(0), PATIENCE);
    println!("{} reservations", history.ranges().len());
    assert_tiles(history.ranges(), last.info().await.unwrap().offset);
    let recalled =
        join_all(keyed.iter().map(|(request, _)| last.reserve(request.clone().existing_only())))
            .await;
    itertools::assert_equal(
        recalled.into_iter().map(|it| it.unwrap().offset),
        keyed.iter().map(|it| it.1),
    );
    assert!(history.is_linearizable());
}
