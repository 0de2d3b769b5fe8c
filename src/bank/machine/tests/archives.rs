//! Deleted runs, runs from backups, and events.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use prost::Message;

use super::World;
use crate::ErrorKind::{AlreadyExists, InvalidSnapshot, NotFound, OutOfRange, RunFenced};
use crate::bank::machine::records::{ArchivePiece, Header};
use crate::bank::machine::{Actor, Cursor, PageRequest, RunTransaction};
use crate::base::limits::{DELETED_RUNS_KEPT, EVENTS_PER_RING};
use crate::model::snapshot::contents::Contents;
use crate::model::{AuditRecord, ScopePath};
use crate::wire::pb;
use crate::{Device, DeviceSet, GeneratorId, Reserve, Result, Snapshot};

struct Operator;

impl Actor for Operator {
    fn describe(&self) -> pb::Actor {
        pb::Actor { name: "operator".into(), address: String::new() }
    }
}

fn named(name: &str) -> GeneratorId {
    GeneratorId::named(name).unwrap()
}

fn device(name: &str) -> GeneratorId {
    name.parse::<Device>().unwrap().into()
}

fn as_operator<T>(world: &mut World, job: impl FnOnce(&mut RunTransaction) -> Result<T>) -> T {
    world.on_run(|run| run.on_behalf_of(Arc::new(Operator), job)).unwrap()
}

/// A run with `keys` keys, and a record in every table that a run has.
fn furnished(keys: u32) -> World {
    let mut world = World::default();
    as_operator(&mut world, |run| {
        run.manual_seed_all(&DeviceSet::new(None, None)?, 7, true)?;
        run.manual_seed_all(&DeviceSet::new(None, Some("xpu"))?, 8, false)?;
        run.declare_devices("n", &[("cuda".into(), 2)].into())?;
        run.create_named("g".into(), 9, false)?;
        run.random(&named("g"), 1)?;
        run.retire_keys(&named("g"), "old/")?;
        for key in 0..keys {
            run.reserve(&named("g"), &Reserve::new(1).key(format!("{key:0100}")))?;
        }
        for history in [0, 5] {
            run.open_history(history, None)?;
            let path = ScopePath::new(&["s".into(), 1.into()])?;
            run.record_audit(vec![AuditRecord::new(path, "scope", "f")?], false, 100)?;
            let name = pb::TensorName { name: "w".into(), ..Default::default() };
            let (names, checksums) = (vec![name], vec![1]);
            let kind = pb::TensorsKind::Gradients.into();
            let tensors = vec![pb::Tensors { kind, names, checksums, ..Default::default() }];
            let step = pb::StepRecord { attempt: 1, tensors, is_last: true, ..Default::default() };
            run.record_steps(vec![step], 1 << 20)?;
            run.create_snapshot(&format!("s{history}"), None)?;
        }
        Ok(())
    });
    world
}

fn exported(world: &mut World) -> Vec<Bytes> {
    let (mut pieces, mut next) = (Vec::new(), Some(Cursor::default()));
    while let Some(from) = next {
        let piece;
        (piece, next) = world.on_run(|run| run.export_piece(&from)).unwrap();
        pieces.push(piece);
    }
    pieces
}

fn import(world: &mut World, pieces: &[Bytes]) -> Result<()> {
    (0..).zip(pieces).try_for_each(|(number, piece)| {
        let is_last = number as usize + 1 == pieces.len();
        world
            .on_run(|run| run.command(0, |run| run.import_piece(1, number, piece.clone(), is_last)))
    })
}

fn restored(keys: u32) -> World {
    let mut world = World::default();
    import(&mut world, &exported(&mut furnished(keys))).unwrap();
    world
}

/// Without what a new incarnation changes. A counter's list of lengths may lose those of no use.
fn contents(world: &mut World) -> (BTreeMap<Bytes, Bytes>, Contents) {
    let mut records = world.records.clone();
    records.retain(|key, _| key[0] != b's');
    let stored = records.get_mut(&b"htest\0"[..]).unwrap();
    let header = Header::decode(stored.clone()).unwrap();
    *stored =
        Header { incarnation: 0, is_fenced: false, backup: 0, ..header }.encode_to_vec().into();
    let cut = world.on_run(|run| run.cut(None, Vec::new())).unwrap();
    (records, Contents { fenced: None, ..cut.into_contents() })
}

pub fn assert_comes_back_whole(world: &mut World) {
    let before = contents(world);
    world.on_run(|run| run.delete()).unwrap();
    assert_eq!(world.on_run(|run| run.info()).unwrap_err().kind(), NotFound);
    world.on_run(|run| run.undelete(0)).unwrap();
    assert!(contents(world) == before);
}

#[test]
fn every_table_comes_back_from_a_delete_and_from_a_backup() {
    let mut world = furnished(5000);
    let tables: BTreeMap<_, _> = world.records.keys().map(|key| (key[0] as char, ())).collect();
    assert_eq!(tables.into_keys().collect::<String>(), "3ABFJTUVabcdefghijklnpstuvw");
    assert!(exported(&mut world).len() > 5);
    assert!(contents(&mut restored(5000)) == contents(&mut world));
    assert_comes_back_whole(&mut world);
}

#[test]
fn a_run_without_a_root_seed_comes_back_without_one() {
    let mut world = World::default();
    world.on_run(|run| run.create_named("g".into(), 9, false)).unwrap();
    world.on_run(|run| run.delete().and_then(|_| run.undelete(0))).unwrap();
    assert_eq!(world.on_run(|run| run.join(Some(3))), Ok(3));
}

#[test]
fn each_deleted_run_of_a_name_is_kept_for_a_week_and_then_nothing_is() {
    let (mut world, day) = (World::default(), Duration::from_hours(24));
    let first = as_operator(&mut world, |run| run.join(Some(1)).and_then(|_| run.incarnation()));
    as_operator(&mut world, |run| run.delete());
    world.elapsed += day;
    as_operator(&mut world, |run| run.join(Some(2)));
    assert_eq!(world.on_run(|run| run.undelete(0)).unwrap_err().kind(), AlreadyExists);
    as_operator(&mut world, |run| run.delete());
    for (was, root_seed) in [(0, 2), (first, 1)] {
        let mut copy = World { records: world.records.clone(), ..World::default() };
        assert_eq!(
            copy.on_run(|run| run.undelete(was).and_then(|()| run.join(None))),
            Ok(root_seed)
        );
    }

    let mut kept_after = |elapsed| {
        world.elapsed = elapsed;
        for name in world.commit(|bank| bank.names_with_expired()).unwrap() {
            world.commit(|bank| bank.run(&name)?.forget_expired()).unwrap();
        }
        let page = world.commit(|bank| bank.list_deleted_runs(&PageRequest::default(), |_| true));
        page.unwrap().items.len()
    };
    assert_eq!([0, 1, 2].map(|days| kept_after(DELETED_RUNS_KEPT + days * day)), [2, 1, 0]);
    assert_eq!(world.records, BTreeMap::new());
}

#[test]
fn a_fenced_run_hands_out_nothing_until_it_is_restored() {
    let mut world = restored(3);
    let refusals = world.on_run(|run| {
        [
            run.reserve(&named("g"), &1.into()).map(drop),
            run.reserve(&device("cuda:0"), &1.into()).map(drop),
            run.lend(&named("g"), 1, 1, None).map(drop),
            run.random(&named("g"), 1).map(drop),
        ]
    });
    assert_eq!(refusals.map(|it| it.unwrap_err().kind()), [RunFenced; 4]);
    assert_comes_back_whole(&mut world);
    assert!(world.on_run(|run| run.info()).unwrap().is_fenced);
    world.on_run(|run| run.restore(run.load_snapshot("s5")?, &BTreeMap::new())).unwrap();
    assert_eq!(world.on_run(|run| run.reserve(&named("g"), &1.into())).unwrap().offset, 3);

    // What the restore has overwritten was fenced, and is so wherever it goes.
    let file = world.on_run(|run| run.load_snapshot("before-restore-1")).unwrap().to_json();
    for world in [&mut world, &mut World::default()] {
        world.on_run(|run| run.restore(Snapshot::from_json(&file)?, &BTreeMap::new())).unwrap();
        assert_eq!(
            world.on_run(|run| run.reserve(&named("g"), &1.into())).unwrap_err().kind(),
            RunFenced
        );
    }
}

#[test]
fn a_skip_reaches_later_generators_and_snapshots_but_not_what_is_seeded_anew() {
    let mut world = restored(3);
    let too_far = world.on_run(|run| run.command(0, |run| run.skip_ahead(u64::MAX)));
    assert_eq!(too_far.unwrap_err().kind(), OutOfRange);
    world.on_run(|run| run.skip_ahead(100)).unwrap();
    let file = world.on_run(|run| run.cut(None, Vec::new())).unwrap().to_json();
    let mut fork = World::default();
    fork.on_run(|run| run.restore(Snapshot::from_json(&file)?, &BTreeMap::new())).unwrap();

    for world in [&mut world, &mut fork] {
        let mut start = |prepare: &dyn Fn(&mut RunTransaction) -> Result<()>, id: GeneratorId| {
            world.on_run(|run| prepare(run).and_then(|()| run.describe(&id))).unwrap()
        };
        assert_eq!(start(&|_| Ok(()), named("g")).offset, 103);
        for name in ["cuda:0", "xpu:0"] {
            assert_eq!(start(&|_| Ok(()), device(name)).offset, 100);
        }
        let reseed = |run: &mut RunTransaction| {
            run.manual_seed_all(&DeviceSet::new(None, None)?, 11, true).map(drop)
        };
        assert_eq!(start(&reseed, device("cuda:0")).offset, 0);
        for name in ["cuda:1", "cpu"] {
            let unskipped = World::default()
                .on_run(|run| reseed(run).and_then(|()| run.describe(&device(name))));
            assert_eq!(start(&|_| Ok(()), device(name)), unskipped.unwrap());
        }
        assert_eq!(
            start(&|run| run.create_named("late".into(), 1, false), named("late")).offset,
            100
        );
    }
}

/// `World::commit` fails on any fault, which on a server would stop every run.
#[test]
fn an_altered_run_is_refused_or_works() {
    let whole = exported(&mut furnished(2)).pop().unwrap();
    let (count, mut refused) = (ArchivePiece::decode(whole.clone()).unwrap().records.len(), 0);
    for (index, how) in itertools::iproduct!(0..count, 0..6) {
        let mut piece = ArchivePiece::decode(whole.clone()).unwrap();
        let record = &mut piece.records[index];
        match how {
            0 => _ = piece.records.remove(index),
            1 => record.value.clear(),
            2 => record.value = Bytes::from_static(b"\xff"),
            3 => record.rest.truncate(record.rest.len() / 2),
            4 => record.rest = [&record.rest[..], b"\xff"].concat().into(),
            _ => record.table ^= 1,
        }
        let mut world = World::default();
        if let Err(refusal) = import(&mut world, &[piece.encode_to_vec().into()]) {
            assert_eq!((refusal.kind(), world.records.len()), (InvalidSnapshot, 0), "{refusal}");
            refused += 1;
            continue;
        }
        world.commit(|bank| bank.verify()).unwrap();
        as_operator(&mut world, |run| {
            let path = ScopePath::new(&["s".into(), 1.into()])?;
            run.record_audit(vec![AuditRecord::new(path, "scope", "g")?], false, 0)?;
            run.get_history(None)?;
            run.create_snapshot("new", None)?;
            run.restore(run.load_snapshot("new")?, &BTreeMap::new())?;
            run.delete_for_good()
        });
        let left = world.records.keys().find(|key| !b"w3".contains(&key[0]));
        assert_eq!(left, None, "record {index}, altered in way {how}");
    }
    assert!(refused > count);
}

#[test]
fn events_are_bounded_and_reseeds_push_out_only_each_other() {
    let mut world = furnished(0);
    as_operator(&mut world, |run| run.delete_snapshot("s0"));
    for seed in 0..2 * EVENTS_PER_RING {
        as_operator(&mut world, |run| run.manual_seed(&named("g"), seed));
    }
    let events = world.on_run(|run| run.list_events(0)).unwrap();
    assert_eq!(events.len() as u64, EVENTS_PER_RING + 1);
    assert_eq!(events[0].action, "delete snapshot");
    let (first, last) = (&events[1], events.last().unwrap());
    assert_eq!([&first.new, &last.new], ["seed 500 at offset 0", "seed 999 at offset 0"]);
    assert_eq!(
        world.on_run(|run| run.list_events(last.number - 1)).unwrap(),
        std::slice::from_ref(last)
    );
}
