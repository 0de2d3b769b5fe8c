//! The order and the retention of audit records.

use std::collections::BTreeMap;
use std::time::Duration;

use proptest::prelude::*;

use super::World;
use crate::bank::machine::{AuditStep, PageRequest, RunTransaction};
use crate::model::{AuditRecord, ScopePath};
use crate::rng::PathElement;

fn record(path: &[PathElement], fingerprint: &str) -> AuditRecord {
    AuditRecord::new(ScopePath::new(path).unwrap(), "scope", fingerprint).unwrap()
}

fn listed(run: &RunTransaction) -> (Vec<AuditRecord>, bool) {
    let (page, incomplete) = run.list_audit(None, None, PageRequest::default()).unwrap();
    let untimed = |record| AuditRecord { made_at_ns: 0, ..record };
    (page.items.into_iter().map(untimed).collect(), incomplete)
}

/// Each step, with the sum of its records and whether it is folded.
fn digests(run: &RunTransaction) -> Vec<(Option<i128>, u64, bool)> {
    let (page, incomplete) = run.list_audit_steps(None, &PageRequest::default()).unwrap();
    assert!(!incomplete);
    let summed = |(step, digest): (_, AuditStep)| {
        let sum = digest.streams.iter().map(|it| it.sum).fold(0, u64::wrapping_add);
        (step, sum, digest.folded_received_at_ms.is_some())
    };
    page.items.into_iter().map(summed).collect()
}

/// The records are sent a millisecond after whatever came before.
fn send(world: &mut World, records: Vec<AuditRecord>, limit: u64) {
    world.elapsed += Duration::from_millis(1);
    world
        .on_run(|run| run.join(None).and_then(|_| run.record_audit(records, false, limit)))
        .unwrap();
}

fn two_slots(steps: std::ops::Range<i32>, fingerprint: &str) -> Vec<AuditRecord> {
    let slot = |step: i32, slot: i32| record(&["s".into(), step.into(), slot.into()], fingerprint);
    steps.flat_map(|step| [slot(step, 0), slot(step, 1)]).collect()
}

fn element() -> impl Strategy<Value = PathElement<'static>> {
    let integers = [i64::MIN.into(), -1, 0, 1, 255, 256, i64::MAX.into(), 1 << 63, u64::MAX.into()];
    prop_oneof![
        prop::sample::select(integers.to_vec()).prop_map(PathElement::Integer),
        prop::sample::select(vec!["", "a", "a b", "ab", "é"]).prop_map(PathElement::Text),
    ]
}

proptest! {
    #![proptest_config(crate::base::testing::seeded(200))]

    /// A diff merges two listings by comparing paths, so the store must order them the same way.
    #[test]
    fn records_are_listed_in_the_order_of_their_paths(
        paths in prop::collection::vec(prop::collection::vec(element(), 1..4), 0..30),
    ) {
        let mut records: Vec<_> = paths.iter().map(|path| record(path, "x")).collect();
        let found = World::default().on_run(|run| {
            run.join(None).unwrap();
            run.record_audit(records.clone(), false, 100).unwrap();
            listed(run)
        });
        records.sort_by(|a, b| a.path.cmp(&b.path));
        records.dedup();
        prop_assert_eq!(found, (records, false));
    }

    /// Some steps have more streams than a digest tells apart.
    #[test]
    fn digests_depend_neither_on_the_order_nor_on_repeats_nor_on_folding(
        places in prop::collection::btree_set((0..45, 0..3), 0..120).prop_map(Vec::from_iter).prop_shuffle(),
        limit in 0..60_u64,
    ) {
        let at = |&(name, step): &(i32, i32)| record(&[format!("{name}").as_str().into(), step.into()], "x");
        let (mut plain, mut folded) = (World::default(), World::default());
        send(&mut plain, places.iter().rev().chain(&places).map(at).collect(), 999);
        send(&mut folded, Vec::new(), limit);
        places.chunks(7).for_each(|some| send(&mut folded, some.iter().map(at).collect(), limit));
        let sums = |world: &mut World| {
            Vec::from_iter(world.on_run(|run| digests(run)).into_iter().map(|it| (it.0, it.1)))
        };
        prop_assert_eq!(sums(&mut plain), sums(&mut folded));
        prop_assert!(folded.on_run(|run| listed(run)).0.len() as u64 <= limit);
    }
}

#[test]
fn a_fingerprint_that_has_to_be_dropped_marks_the_audit() {
    let mut world = World::default();
    let add = |fingerprint| {
        world.on_run(|run| {
            run.join(None).unwrap();
            run.record_audit(vec![record(&["loss".into()], fingerprint)], false, 9).unwrap();
            listed(run).1
        })
    };
    assert_eq!(
        ["1", "2", "2", "3", "4", "nan"].map(add),
        [false, false, false, false, false, true]
    );
}

#[test]
fn past_the_limit_the_steps_between_the_first_and_the_latest_are_folded() {
    let mut world = World::default();
    send(&mut world, two_slots(0..100, "x"), 40);
    let kept = [two_slots(0..3, "x"), two_slots(83..100, "x")].concat();
    assert_eq!(world.on_run(|run| listed(run)), (kept, true));
    let folded = world.on_run(|run| digests(run)).into_iter().filter(|it| it.2).map(|it| it.0);
    assert!(folded.eq((3..83).map(Some)));
    world.on_run(|run| run.delete_for_good()).unwrap();
    assert!(world.records.is_empty());
}

#[test]
fn a_restore_removes_what_came_after_its_snapshot_whether_folded_or_not() {
    for limit in [20, 999] {
        let (mut restored, mut unbroken) = (World::default(), World::default());
        send(&mut restored, two_slots(0..30, "x"), limit);
        let snapshot = restored.on_run(|run| run.cut(None, Vec::new())).unwrap();
        send(&mut restored, vec![record(&["late".into(), 0.into()], "y")], limit);
        send(&mut restored, two_slots(30..60, "abandoned"), limit);
        restored.on_run(|run| run.restore(snapshot, &BTreeMap::new())).unwrap();
        send(&mut restored, two_slots(30..40, "x"), limit);
        send(&mut unbroken, two_slots(0..40, "x"), limit);
        assert_eq!(restored.on_run(|run| digests(run)), unbroken.on_run(|run| digests(run)));
    }
}
