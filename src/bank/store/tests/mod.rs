mod faults;
mod staging;

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::FileExt;
use std::path::Path;

use bytes::Bytes;
use proptest::collection::{btree_map, vec};
use proptest::option;
use proptest::prelude::*;
use tempfile::TempDir;

use super::directory::{DATABASE, JOURNAL};
use super::journal::SECTOR_BYTES;
use super::{EmbeddedStore, Store};
use crate::bank::machine::Changes;
use crate::base::testing::seeded;
use crate::{ErrorKind, Result};

type State = BTreeMap<Bytes, Bytes>;

/// The journal is small, so that a few commits fill it, and with no cache reads go to the disk.
fn open(directory: &Path) -> Result<EmbeddedStore> {
    EmbeddedStore::open_sized(directory, 16, 0, 0)
}

fn state(store: &EmbeddedStore) -> State {
    store.records().scan(&[], &[u8::MAX]).collect::<Result<_>>().unwrap()
}

fn put(store: &mut EmbeddedStore, key: u8, length: usize) {
    store.write([(vec![key].into(), Some(vec![key; length].into()))].into()).unwrap();
}

/// The files of a store at one instant, which is what SIGKILL leaves.
#[derive(Clone)]
struct Files(BTreeMap<&'static str, Vec<u8>>);

impl Files {
    fn of(directory: &Path) -> Self {
        Self([JOURNAL, DATABASE].map(|name| (name, fs::read(directory.join(name)).unwrap())).into())
    }

    fn with(&self, name: &'static str, edit: impl FnOnce(&mut Vec<u8>)) -> Self {
        let mut files = self.clone();
        edit(files.0.get_mut(name).unwrap());
        files
    }

    fn laid_out(&self) -> TempDir {
        let directory = TempDir::new().unwrap();
        for (name, bytes) in &self.0 {
            fs::write(directory.path().join(name), bytes).unwrap();
        }
        directory
    }

    fn recover(&self) -> Result<State> {
        open(self.laid_out().path()).map(|store| state(&store))
    }

    #[track_caller]
    fn assert_refused(&self, naming: &str) {
        let refusal = self.recover().unwrap_err();
        assert_eq!(refusal.kind(), ErrorKind::Storage);
        assert!(refusal.to_string().contains(naming), "{refusal}");
    }
}

/// A store with commits both in the database and in the journal.
fn used_store() -> (TempDir, EmbeddedStore) {
    let directory = TempDir::new().unwrap();
    let mut store = open(directory.path()).unwrap();
    (0..40).for_each(|key| put(&mut store, key, 300));
    (directory, store)
}

fn changes() -> impl Strategy<Value = Changes> {
    // Empty, within a sector, around a sector's end, and more than the whole journal.
    let length = prop_oneof![Just(0), 1..50_usize, 470..500_usize, Just(9000)];
    let value = (any::<u8>(), length).prop_map(|(byte, length)| Bytes::from(vec![byte; length]));
    btree_map(vec(0..3_u8, 1..3).prop_map(Bytes::from), option::weighted(0.7, value), 1..6)
}

proptest! {
    #![proptest_config(seeded(16))]

    #[test]
    fn every_commit_survives_a_crash_right_after_it(commits in vec(changes(), 1..30)) {
        let mut directory = TempDir::new().unwrap();
        let mut store = open(directory.path()).unwrap();
        let mut expected = State::new();
        for (number, changes) in commits.into_iter().enumerate() {
            store.write(changes.clone()).unwrap();
            for (key, change) in changes {
                assert_eq!(store.records().get(&key).unwrap(), change);
                expected.remove(&key);
                expected.extend(change.map(|value| (key, value)));
            }
            assert_eq!(state(&store), expected);
            let files = Files::of(directory.path());
            assert_eq!(files.recover().unwrap(), expected);
            if number % 7 == 6 {
                directory = files.laid_out();
                store = open(directory.path()).unwrap();
            }
        }
    }
}

#[test]
fn a_torn_commit_is_dropped_whole_and_cannot_come_back() {
    let directory = TempDir::new().unwrap();
    let mut store = open(directory.path()).unwrap();
    put(&mut store, 1, 10);
    let (before, state_before) = (Files::of(directory.path()), state(&store));
    put(&mut store, 2, 1200);
    let after = Files::of(directory.path());
    let sector = |index: usize| index * SECTOR_BYTES..(index + 1) * SECTOR_BYTES;
    let differs = |&i: &usize| before.0[JOURNAL][sector(i)] != after.0[JOURNAL][sector(i)];
    let written: Vec<_> = (0..16).filter(differs).collect();
    assert_eq!(written.len(), 3);

    for reached_disk in 0..0b111 {
        let torn = before.with(JOURNAL, |journal| {
            for (_, &index) in
                written.iter().enumerate().filter(|(bit, _)| reached_disk >> bit & 1 == 1)
            {
                journal[sector(index)].copy_from_slice(&after.0[JOURNAL][sector(index)]);
            }
        });
        let directory = torn.laid_out();
        let mut store = open(directory.path()).unwrap();
        assert_eq!(state(&store), state_before);
        put(&mut store, 3, 10);
        assert_eq!(Files::of(directory.path()).recover().unwrap(), state(&store));
    }
}

#[test]
fn a_crash_between_a_flush_and_its_lap_loses_nothing() {
    let (directory, mut store) = used_store();
    let old_journal = Files::of(directory.path()).0[JOURNAL].clone();
    put(&mut store, 99, 9000);
    let files = Files::of(directory.path()).with(JOURNAL, |journal| *journal = old_journal);
    assert_eq!(files.recover().unwrap(), state(&store));
}

#[test]
fn a_flipped_bit_in_any_sector_of_the_journal_is_refused() {
    let (directory, _store) = used_store();
    let files = Files::of(directory.path());
    for position in (0..files.0[JOURNAL].len()).step_by(101) {
        files.with(JOURNAL, |bytes| bytes[position] ^= 1 << (position % 8)).assert_refused(JOURNAL);
    }
}

#[test]
fn a_flipped_bit_in_the_database_gives_the_exact_state_or_a_refusal() {
    let (directory, mut store) = used_store();
    let expected = state(&store);
    let unclean = Files::of(directory.path());
    store.empty_journal().unwrap();
    drop(store);

    for files in [unclean, Files::of(directory.path())] {
        let bytes = &files.0[DATABASE];
        // Byte 9 picks the current of redb's two commits, so one of its bits selects the older.
        let header = (0..8).map(|bit| (9, bit)).chain((0..320).step_by(5).map(|at| (at, at % 8)));
        let in_use = (320..bytes.len()).filter(|&at| bytes[at] != 0).step_by(211);
        let mut refusals = 0;
        for (position, bit) in header.chain(in_use.map(|at| (at, at % 8))) {
            match files.with(DATABASE, |bytes| bytes[position] ^= 1 << bit).recover() {
                Ok(recovered) => assert!(recovered == expected, "bit {bit} of byte {position}"),
                Err(refusal) => {
                    assert!(refusal.to_string().contains(DATABASE), "{refusal}");
                    refusals += 1;
                }
            }
        }
        assert!(refusals > 0);
    }
}

#[test]
fn damage_to_the_open_database_is_an_error_and_never_a_miss() {
    let (directory, mut store) = used_store();
    store.empty_journal().unwrap();
    let expected = state(&store);
    let files = Files::of(directory.path());
    let mut refusals = 0;
    // An error is final, so each case needs a store of its own.
    for position in
        (4096..files.0[DATABASE].len()).step_by(4096).flat_map(|page| [page, page + 2, page + 60])
    {
        let directory = files.laid_out();
        let store = open(directory.path()).unwrap();
        let path = directory.path().join(DATABASE);
        let Some(byte) = fs::read(&path).unwrap().get(position).copied() else { continue };
        let file = fs::File::options().write(true).open(path).unwrap();
        file.write_all_at(&[byte ^ 1], position as u64).unwrap();
        for (key, value) in &expected {
            match store.records().get(key) {
                Ok(found) => assert_eq!(found.as_ref(), Some(value), "byte {position}"),
                Err(refusal) => {
                    assert!(refusal.to_string().contains("state.redb is damaged"), "{refusal}");
                    refusals += 1;
                    break;
                }
            }
        }
    }
    assert!(refusals > 0);
}

#[test]
fn a_missing_cut_or_zeroed_file_is_refused() {
    let (directory, _store) = used_store();
    let files = Files::of(directory.path());
    for name in [JOURNAL, DATABASE] {
        files.with(name, Vec::clear).assert_refused(name);
        files.with(name, |bytes| bytes.truncate(5000)).assert_refused(name);
        files.with(name, |bytes| bytes.fill(0)).assert_refused(name);
        let mut missing = files.clone();
        missing.0.remove(name);
        missing.assert_refused(&format!("{name} is damaged: it is missing"));
    }
}

#[test]
fn a_file_from_an_earlier_time_or_another_store_is_refused() {
    let (directory, mut store) = used_store();
    let earlier = Files::of(directory.path());
    // Each goes straight into the database, so the journal cannot make up for their loss.
    (50..52).for_each(|key| put(&mut store, key, 9000));
    let files = Files::of(directory.path());
    let other = Files::of(used_store().0.path());
    for name in [JOURNAL, DATABASE] {
        files
            .with(name, |bytes| bytes.clone_from(&earlier.0[name]))
            .assert_refused("do not belong");
        files.with(name, |bytes| bytes.clone_from(&other.0[name])).assert_refused(JOURNAL);
    }
}

#[test]
fn a_journal_that_lacks_what_was_written_ahead_is_refused() {
    let directory = TempDir::new().unwrap();
    let mut store = open(directory.path()).unwrap();
    put(&mut store, 0, 1);
    let earlier = Files::of(directory.path());
    (1..8).for_each(|key| put(&mut store, key, 1));
    let files = Files::of(directory.path());
    assert_eq!(files.recover().unwrap().len(), 8);
    files
        .with(JOURNAL, |bytes| bytes.clone_from(&earlier.0[JOURNAL]))
        .assert_refused("and the journal does not");
}

#[test]
fn a_newer_format_is_refused() {
    let directory = used_store().0;
    let database = redb::Database::open(directory.path().join(DATABASE)).unwrap();
    let transaction = database.begin_write().unwrap();
    let meta = redb::TableDefinition::<&str, u64>::new("meta");
    transaction.open_table(meta).unwrap().insert("format_version", 3).unwrap();
    transaction.commit().unwrap();
    drop(database);
    Files::of(directory.path()).assert_refused("format version 3");
}

#[test]
fn an_interrupted_creation_starts_over() {
    let half_written = Files([("state.redb.new", vec![1; 100]), (JOURNAL, vec![2; 100])].into());
    assert_eq!(half_written.recover().unwrap(), State::new());
}
