//! Runs with folded steps, which a real server has only after a million records.

use std::time::SystemTime;

use itertools::Itertools;
use tempfile::TempDir;

use super::*;
use crate::bank::machine::Bank;
use crate::bank::store::{EmbeddedStore, Store};
use crate::base::entropy;
use crate::model::{AuditRecord, ScopePath};

/// Of 100 steps, those from 2 to 84 are folded. The fault is in the draws, and spreads to the loss.
fn job(folder: &TempDir, odd_step: i32, slots: i32) -> Side {
    let mut records = Vec::new();
    for (step, slot) in (0..100).cartesian_product(0..slots) {
        for source in ["value", "watch/loss", "scope"] {
            let path = ScopePath::new(&["train".into(), step.into(), slot.into()]).unwrap();
            let is_odd = step >= odd_step && source != "value";
            records.push(
                AuditRecord::new(path, source, if is_odd { "odd" } else { "usual" }).unwrap(),
            );
        }
    }
    let (mut store, mut entropy) =
        (EmbeddedStore::open(folder.path(), 0).unwrap(), entropy::next_u64);
    let mut bank = Bank::new(store.records(), SystemTime::now(), &mut entropy);
    let mut run = bank.run("job").unwrap();
    run.join(Some(1)).and_then(|_| run.record_audit(records, false, 51 * slots as u64)).unwrap();
    let changes = bank.into_changes().unwrap();
    store.write(changes).unwrap();
    Side::stored(folder.path(), None).unwrap()
}

async fn compared(odd_step: i32, slots: i32, budget: u64) -> Comparison {
    let folders = [(); 2].map(|()| TempDir::new().unwrap());
    let sides = [&job(&folders[0], 100, 2), &job(&folders[1], odd_step, slots)];
    compare(sides, .., budget).await.unwrap()
}

#[tokio::test]
async fn a_folded_step_still_gives_the_step_and_the_cause() {
    for (odd_step, has_slot) in [(1, true), (17, false), (90, true)] {
        let comparison = compared(odd_step, 2, u64::MAX).await;
        let (first, finding) = (comparison.first().unwrap(), Finding::of(&comparison).unwrap());
        assert_eq!(
            (first.point.path.step(), first.number()),
            (Some(odd_step.into()), has_slot.then_some(0))
        );
        assert!(finding.cause == Cause::Draws);
        assert_eq!(finding.advice().contains("Only a digest is left"), !has_slot);
    }
}

#[tokio::test]
async fn folded_steps_are_equal_only_if_they_hold_the_same_records() {
    let equal = compared(100, 2, u64::MAX).await.totals;
    assert_eq!(equal, Totals { compared: 600, ..Totals::default() });
    let wider = compared(100, 3, u64::MAX).await.totals;
    assert_eq!((wider.differences, wider.compared), (0, 17 * 6));
}

#[tokio::test]
async fn a_count_that_was_cut_short_says_so() {
    for (budget, differences, is_estimate) in [(u64::MAX, 40, false), (0, 4 + 9 * 2, true)] {
        let comparison = compared(90, 2, budget).await;
        assert_eq!(
            (comparison.totals.differences, comparison.is_estimate),
            (differences, is_estimate)
        );
    }
}
