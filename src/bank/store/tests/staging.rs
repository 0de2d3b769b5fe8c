//! Large changes, made in steps between the commits of another run.

use std::fs;
use std::path::Path;
use std::time::SystemTime;

use bytes::Bytes;
use rand_mt::Mt64;
use redb::{ReadableDatabase, ReadableTable, TableDefinition};

use super::{DATABASE, Files, JOURNAL, State, open, state};
use crate::Result;
use crate::bank::machine::{Bank, Changes};
use crate::bank::store::faulty::{Disk, Fault};
use crate::bank::store::staging::{MARKS, Step, plan};
use crate::bank::store::{EmbeddedStore, Store};

/// Three or four records.
const PIECE_WEIGHT: usize = 1100;

fn records(table_and_run: &str, numbers: &[u8], value: Option<&'static str>) -> Changes {
    let key = |number: &u8| Bytes::from([table_and_run.as_bytes(), &[0, *number]].concat());
    numbers.iter().map(|number| (key(number), value.map(Bytes::from))).collect()
}

fn old() -> Changes {
    let tables = ["gjob", "hjob", "kjob", "sjob"].into_iter();
    tables.flat_map(|it| records(it, &[1, 2, 3, 4, 5, 6], Some("old"))).collect()
}

/// Deletes two tables whole, and in another deletes around a record that stays.
fn large_change() -> Changes {
    let all = [1, 2, 3, 4, 5, 6];
    let parts = [
        records("gjob", &all, None),
        records("hjob", &[1], Some("new")),
        records("kjob", &all, None),
        records("sjob", &[1, 3, 4, 5], None),
        records("sjob", &[6, 7, 8], Some("new")),
    ];
    parts.into_iter().flatten().collect()
}

fn apply(state: &mut State, changes: Changes) {
    for (key, change) in changes {
        state.remove(&key);
        state.extend(change.map(|value| (key, value)));
    }
}

/// Leaves in `allowed` the states that a recovery may show.
fn work(disk: &Disk, allowed: &mut Vec<State>) -> Result<()> {
    let mut store = disk.open()?;
    let mut commit = |store: &mut EmbeddedStore, written: Changes, meaning: Changes| {
        let mut attempted = allowed[0].clone();
        apply(&mut attempted, meaning);
        allowed.push(attempted);
        store.write(written).map(|()| drop(allowed.remove(0)))
    };
    let steps = plan(7, large_change(), store.records(), PIECE_WEIGHT)?;
    assert!(steps.len() > 10);
    for (number, step) in (0..).zip(steps) {
        let changes = step.changes(store.records())?;
        let marks = changes.iter().any(|(key, value)| key.starts_with(MARKS) && value.is_some());
        commit(&mut store, changes, if marks { large_change() } else { Changes::new() })?;
        // It sorts between the two tables that are deleted.
        let other = records("gother", &[number], Some("other"));
        commit(&mut store, other.clone(), other)?;
    }
    store.shrink()?;
    assert_eq!(state(&store), allowed[0]);
    Ok(())
}

#[test]
fn whatever_fails_a_staged_change_is_whole_from_its_mark_on_and_absent_before() {
    let (used, mut random) = (Disk::new(), Mt64::new(3));
    let mut store = used.open().unwrap();
    store.write(old()).unwrap();
    for operations in 0.. {
        let (disk, mut allowed) = (used.after_kill(), vec![state(&store)]);
        let fault = [Fault::Once, Fault::Dead, Fault::Full][operations as usize % 3];
        disk.fail_after(operations, fault);
        _ = work(&disk, &mut allowed);
        if !disk.has_failed() {
            assert!(operations > 100, "the workload has shrunk");
            break;
        }
        for survivor in [disk.after_kill(), disk.after_power_cut(&mut random)] {
            // The first recovery is interrupted too.
            survivor.fail_after(random.next_u64() % 40, Fault::Dead);
            drop(survivor.open());
            let recovered = survivor.after_power_cut(&mut random).open().unwrap();
            assert!(allowed.contains(&state(&recovered)), "{fault:?} after {operations}");
        }
    }
}

fn take(store: &mut EmbeddedStore, step: Step) {
    store.write(step.changes(store.records()).unwrap()).unwrap();
}

#[test]
fn the_format_is_closed_to_version_1_exactly_while_a_change_is_half_applied() {
    let directory = tempfile::TempDir::new().unwrap();
    let mut store = open(directory.path()).unwrap();
    store.write(old()).unwrap();
    let mut versions = String::new();
    for step in plan(7, large_change(), store.records(), PIECE_WEIGHT).unwrap() {
        take(&mut store, step);
        let copy = Files::of(directory.path()).laid_out();
        let database = redb::Database::open(copy.path().join(DATABASE)).unwrap();
        let meta = TableDefinition::<&str, u64>::new("meta");
        let meta = database.begin_read().unwrap().open_table(meta).unwrap();
        versions += &meta.get("format_version").unwrap().unwrap().value().to_string();
    }
    // Six pieces are stored, marked and applied, and then the mark goes.
    assert_eq!(versions, "11111122222221");
}

#[test]
fn deleting_takes_next_to_no_room() {
    let numbers: Vec<_> = (0..=255).collect();
    let mut stored = State::new();
    apply(&mut stored, records("kjob", &numbers, Some("value")));
    let steps = plan(7, records("kjob", &numbers, None), &stored, 40_000).unwrap();
    let written = steps.iter().map(|step| match step {
        Step::Write(changes) => changes.values().flatten().map(Bytes::len).sum(),
        Step::Apply(_) => 0,
    });
    assert!((1..50).contains(&written.sum::<usize>()));
}

/// Made `tests/data/v2` from `v1`. The run "fixture" is half deleted, its snapshot "stored" is half
/// restored as "copy", and the same is stored in pieces for "unmarked".
#[test]
#[ignore = "it writes a fixture"]
fn write_the_fixture_of_version_2() {
    let data = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/data");
    let directory = Files::of(&data.join("v1/data")).laid_out();
    let mut store = open(directory.path()).unwrap();
    let view = store.view();
    for (id, name, quarters) in [(1, "copy", 3), (2, "unmarked", 1), (3, "fixture", 3)] {
        let mut entropy = || id;
        let mut bank = Bank::new(&*view, SystemTime::now(), &mut entropy);
        let snapshot = bank.run("fixture").unwrap().load_snapshot("stored").unwrap();
        let mut run = bank.run(name).unwrap();
        match name {
            "fixture" => run.delete_for_good().unwrap(),
            _ => drop(run.restore(snapshot, &Default::default()).unwrap()),
        }
        let mut steps = plan(id, bank.into_changes().unwrap(), &*view, PIECE_WEIGHT).unwrap();
        steps.truncate(steps.len() * quarters / 4);
        steps.into_iter().for_each(|step| take(&mut store, step));
    }
    fs::create_dir_all(data.join("v2/data")).unwrap();
    for name in [DATABASE, JOURNAL] {
        fs::copy(directory.path().join(name), data.join("v2/data").join(name)).unwrap();
    }
}
