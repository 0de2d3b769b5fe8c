//! Engines, seed derivation and orders. Their output is the same in every release.
//!
//! The engines but [`MinstdRand`], whose values do not fill 32 bits, are each a [`rand_core::Rng`].

mod derive;
mod minstd_rand;
mod mt19937;
mod mt19937_64;
mod order;
pub(crate) mod philox;
mod rand_traits;
mod seed_order;
mod seed_seq;
pub(crate) mod simd;

pub(crate) use derive::DERIVATION_VERSION;
pub use derive::{Derivation, PathElement};
pub use minstd_rand::MinstdRand;
pub use mt19937::Mt19937;
pub use mt19937_64::Mt19937_64;
pub use order::Order;
pub use philox::Philox4x32;
pub(crate) use rand_traits::Confined;
pub use seed_order::SeedOrder;
