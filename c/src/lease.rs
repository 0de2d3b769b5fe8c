//! Reserving from memory.

use std::mem::MaybeUninit;

use seedbank::Reserve;

use crate::arguments::required;
use crate::generator::{Generator, Reservation};
use crate::status::{Result, Status, guarded};
use crate::threads::Threads;

/// A generator's state on loan from the server.
pub struct Lease {
    lease: seedbank::Lease,
    threads: Threads,
}

/// Borrows the generator's state. A thread gives it back whenever anyone else needs it, and takes it
/// again afterwards.
#[unsafe(no_mangle)]
pub extern "C" fn seedbank_lease_acquire(
    generator: Option<&Generator>,
    lease: Option<&mut MaybeUninit<Box<Lease>>>,
) -> Status {
    guarded(|| {
        let Generator { generator, threads } = required(generator, "generator")?;
        let result = required(lease, "place for the lease")?;
        let lease = threads.wait(generator.lease())?;
        result.write(Box::new(Lease { lease, threads: threads.clone() }));
        Ok(())
    })
}

/// Takes the offsets that seedbank_reserve would have given, and mostly without a call.
#[unsafe(no_mangle)]
pub extern "C" fn seedbank_lease_reserve(
    lease: Option<&Lease>,
    count: u64,
    alignment: u32,
    reservation: Option<&mut MaybeUninit<Reservation>>,
) -> Status {
    guarded(|| {
        let lease = required(lease, "lease")?;
        let result = required(reservation, "place for the reservation")?;
        let range = lease.lease.try_reserve(&Reserve::new(count).alignment(alignment));
        result.write(range.map_or_else(|| lease.wait_for(count, alignment), Ok)?.into());
        Ok(())
    })
}

/// Returns how many offsets have been skipped because this process was paused or cut off for three
/// seconds while another needed the state.
#[unsafe(no_mangle)]
pub extern "C" fn seedbank_lease_skipped(lease: Option<&Lease>) -> u64 {
    lease.map_or(0, |it| it.lease.skipped())
}

/// Gives the state back, and frees the lease even on a failure. It does nothing for NULL. A process
/// that ends without this skips the offsets that it had been lent and had not used.
#[unsafe(no_mangle)]
pub extern "C" fn seedbank_lease_release(lease: Option<Box<Lease>>) -> Status {
    guarded(|| {
        let Some(Lease { lease, threads }) = lease.map(|it| *it) else { return Ok(()) };
        let outcome = if lease.is_inherited() { Ok(()) } else { threads.wait(lease.release()) };
        threads.free(lease);
        outcome
    })
}

impl Lease {
    #[cold]
    fn wait_for(&self, count: u64, alignment: u32) -> Result<seedbank::Reservation> {
        self.threads.wait(self.lease.reserve(Reserve::new(count).alignment(alignment)))
    }
}
