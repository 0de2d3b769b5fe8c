//! Retry bookkeeping, with the clock in hand.

use std::time::Duration;

use super::World;
use crate::ErrorKind::{self, *};
use crate::bank::machine::CallId;
use crate::base::limits::{LANES_PER_SESSION, SESSION_IDLE};
use crate::{GeneratorId, Reserve};

fn world_with_session() -> (World, u64) {
    let mut world = World::default();
    world.on_run(|run| run.create_named("g".into(), 1, false)).unwrap();
    let session = world.on_run(|run| run.open_session()).unwrap();
    (world, session)
}

fn call(session: u64, lane: u32, sequence: u64) -> CallId {
    CallId { session, lane, sequence, fingerprint: 0 }
}

/// Reserves 10 from the generator `name`, and returns the offset.
fn reserve(world: &mut World, name: &str, id: CallId) -> Result<u64, ErrorKind> {
    let generator = GeneratorId::named(name).unwrap();
    let outcome = world.on_run(|run| {
        run.command_once(id, 0, |run| Ok(run.reserve(&generator, &Reserve::new(10))?.offset))
    });
    outcome.map_err(|refusal| refusal.kind())
}

#[test]
fn each_lane_remembers_its_last_call_and_refuses_older_ones() {
    let (mut world, session) = world_with_session();
    assert_eq!(reserve(&mut world, "g", call(session, 0, 2)), Ok(0));
    assert_eq!(reserve(&mut world, "g", call(session, 1, 1)), Ok(10));
    assert_eq!(reserve(&mut world, "g", call(session, 0, 2)), Ok(0));
    assert_eq!(reserve(&mut world, "g", call(session, 0, 9)), Ok(20));
    assert_eq!(reserve(&mut world, "g", call(session, 0, 2)), Err(SessionExpired));
    assert_eq!(reserve(&mut world, "g", call(session, 1, 1)), Ok(10));
    assert_eq!(reserve(&mut world, "g", call(session, 1, 2)), Ok(30));
}

#[test]
fn malformed_and_reused_ids_are_refused() {
    let (mut world, session) = world_with_session();
    assert_eq!(reserve(&mut world, "g", call(session, 0, 0)), Err(InvalidArgument));
    assert_eq!(reserve(&mut world, "g", call(session, LANES_PER_SESSION, 1)), Err(InvalidArgument));
    assert_eq!(reserve(&mut world, "g", call(session + 1, 0, 1)), Err(SessionExpired));
    assert_eq!(reserve(&mut world, "g", call(session, 0, 1)), Ok(0));
    let other_request = CallId { fingerprint: 1, ..call(session, 0, 1) };
    assert_eq!(reserve(&mut world, "g", other_request), Err(InvalidArgument));
}

#[test]
fn a_late_copy_of_a_refused_call_is_refused_too() {
    let (mut world, session) = world_with_session();
    assert_eq!(reserve(&mut world, "later", call(session, 0, 1)), Err(NotFound));
    world.on_run(|run| run.create_named("later".into(), 1, false)).unwrap();
    assert_eq!(reserve(&mut world, "later", call(session, 0, 1)), Err(NotFound));
    assert_eq!(reserve(&mut world, "later", call(session, 0, 2)), Ok(0));
}

#[test]
fn a_retried_delete_spares_a_newer_run_of_the_same_name() {
    let (mut world, session) = world_with_session();
    let delete = |world: &mut World| {
        world.on_run(|run| run.command_once(call(session, 0, 1), 0, |run| run.delete_for_good()))
    };
    delete(&mut world).unwrap();
    world.on_run(|run| run.create_named("g".into(), 2, false)).unwrap();
    delete(&mut world).unwrap();
    assert_eq!(world.on_run(|run| run.info()).unwrap().generator_count, 1);
}

fn sweep(world: &mut World) {
    for run in world.commit(|bank| bank.names_with_expired()).unwrap() {
        world.commit(|bank| bank.run(&run)?.forget_expired()).unwrap();
    }
}

#[test]
fn only_idle_sessions_expire_and_a_retry_under_one_is_an_error() {
    let (mut world, busy) = world_with_session();
    let idle = world.on_run(|run| run.open_session()).unwrap();
    assert_eq!(reserve(&mut world, "g", call(idle, 0, 1)), Ok(0));

    world.elapsed += SESSION_IDLE;
    sweep(&mut world);
    assert_eq!(reserve(&mut world, "g", call(idle, 0, 1)), Ok(0));
    assert_eq!(reserve(&mut world, "g", call(busy, 0, 1)), Ok(10));

    world.elapsed += Duration::from_mins(2);
    sweep(&mut world);
    assert_eq!(reserve(&mut world, "g", call(idle, 0, 1)), Err(SessionExpired));
    assert_eq!(reserve(&mut world, "g", call(busy, 0, 2)), Ok(20));
}

#[test]
fn bookkeeping_does_not_grow_with_calls_and_goes_with_the_session() {
    let (mut world, session) = world_with_session();
    reserve(&mut world, "g", call(session, 0, 1)).unwrap();
    let after_one_call = world.records.len();
    for sequence in 2..100 {
        reserve(&mut world, "g", call(session, 0, sequence)).unwrap();
    }
    assert_eq!(world.records.len(), after_one_call);

    world.on_run(|run| run.delete_for_good().and_then(|()| run.close_session(session))).unwrap();
    assert_eq!(world.records.len(), 0);
}

#[test]
fn a_reservation_rewrites_its_counter_and_not_the_engine() {
    let (mut world, id) = (World::default(), GeneratorId::named("g").unwrap());
    world
        .on_run(|run| run.create_named("g".into(), 1, false).and_then(|()| run.random(&id, 1)))
        .unwrap();
    let mut entropy = || 1;
    let mut bank =
        crate::bank::machine::Bank::new(&world.records, std::time::UNIX_EPOCH, &mut entropy);
    bank.run("test").unwrap().reserve(&id, &4.into()).unwrap();
    let written: usize = bank.into_changes().unwrap().values().flatten().map(|it| it.len()).sum();
    assert!((1..32).contains(&written), "{written}");
}
