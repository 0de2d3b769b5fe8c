//! Engines and seed derivation. Their output is the same in every release.

mod derive;
mod mt19937_64;
mod seed_seq;

pub use derive::{DERIVATION_VERSION, Derivation, PathElement};
pub use mt19937_64::Mt19937_64;
