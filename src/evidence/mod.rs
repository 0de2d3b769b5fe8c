//! What a job's records prove: where two jobs part, whether a repeated step came out the same, and
//! which samples a step trained on.

mod compare;
mod finding;
mod folder;
mod reading;
mod repeated;
mod side;
#[cfg(test)]
mod tests;
mod timeline;

pub use compare::{Cause, Comparison, DiffPoint, Ending, Stream, Totals, compare};
pub use finding::{Finding, other_settings};
pub use folder::{Elsewhere, HOSTED, Place, locate};
pub use repeated::{Repeated, compare_repeated};
pub use side::{Side, patiently};
pub use timeline::{Slots, Timeline, slots, timeline};
