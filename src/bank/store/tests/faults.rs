//! Every operation of a workload is made to fail in turn, and the machine to die afterwards.

use rand_mt::Mt64;

use super::{State, state};
use crate::ErrorKind;
use crate::bank::machine::Changes;
use crate::bank::store::faulty::{Disk, Fault};

/// Commits of one sector, of several, and of more than the journal holds. Some have enough records to
/// be written ahead.
fn workload() -> impl Iterator<Item = Changes> {
    let lengths = [10, 1200, 10, 9000, 2000, 2000, 2000, 2000, 10, 40_000, 700];
    (0_u8..).zip(lengths).map(|(number, length)| {
        let value = Some(vec![number; length].into());
        let many = (10..20).filter(|_| length == 10).map(|key| (key, Some(vec![number].into())));
        let records = [(number % 4, value.clone()), (9, value)].into_iter().chain(many);
        records.map(|(key, value)| (vec![key].into(), value)).collect()
    })
}

/// Returns the last state that was acknowledged, and the one that was attempted after it.
fn run_until_failure(disk: &Disk) -> [State; 2] {
    let mut acknowledged = State::new();
    let mut store = match disk.open() {
        Ok(store) => store,
        Err(_) => return [State::new(), acknowledged],
    };
    for changes in workload() {
        let mut attempted = acknowledged.clone();
        attempted.extend(changes.iter().map(|(key, value)| (key.clone(), value.clone().unwrap())));
        if let Err(cause) = store.write(changes) {
            assert_eq!(cause.kind(), ErrorKind::Storage);
            return [acknowledged, attempted];
        }
        acknowledged = attempted;
    }
    [acknowledged.clone(), acknowledged]
}

#[test]
fn whatever_fails_what_was_acknowledged_is_there_after_a_kill_or_a_power_cut() {
    let (blank, mut random) = (Disk::new(), Mt64::new(1));
    for fault in [Fault::Once, Fault::Dead, Fault::Full] {
        for operations in 0.. {
            let disk = blank.after_kill();
            disk.fail_after(operations, fault);
            let allowed = run_until_failure(&disk);
            if !disk.has_failed() {
                assert!(operations > 40, "the workload has shrunk");
                break;
            }
            let case = format!("{fault:?} after {operations} operations");
            for survivor in [
                disk.after_kill(),
                disk.after_power_cut(&mut random),
                disk.after_power_cut(&mut random),
            ] {
                let store = survivor.open().unwrap_or_else(|cause| panic!("{case}: {cause}"));
                let served = state(&store);
                assert!(allowed.contains(&served), "{case}");
                // What recovery found in the kernel's cache may now have been shown to someone.
                assert!(
                    state(&survivor.after_power_cut(&mut random).open().unwrap()) == served,
                    "{case}"
                );
            }
        }
    }
}

#[test]
fn a_power_cut_during_recovery_loses_nothing() {
    let (used, mut random) = (Disk::new(), Mt64::new(2));
    let mut store = used.open().unwrap();
    workload().for_each(|changes| store.write(changes).unwrap());
    for operations in 0.. {
        let disk = used.after_kill();
        disk.fail_after(operations, Fault::Dead);
        let recovered = disk.open();
        for _ in 0..4 {
            assert!(state(&disk.after_power_cut(&mut random).open().unwrap()) == state(&store));
        }
        if recovered.is_ok() {
            assert!(operations > 3);
            break;
        }
    }
}
