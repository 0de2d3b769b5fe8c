//! Park and Miller's "minimal standard" generator.

const MULTIPLIER: u64 = 48_271;
const MODULUS: u64 = (1 << 31) - 1;

/// A `std::minstd_rand`. Its period is only 2^31 - 2; it is here to replay old Paddle operators.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct MinstdRand {
    state: u64,
}

impl MinstdRand {
    /// The least value that it draws.
    pub const MIN: u32 = 1;
    /// The greatest value that it draws.
    pub const MAX: u32 = MODULUS as u32 - 1;

    /// Seeds as `std::minstd_rand(seed)` does: modulo 2^31 - 1, with 0 taken as 1.
    pub fn from_seed(seed: u64) -> Self {
        Self { state: (seed % MODULUS).max(1) }
    }

    /// Draws one value.
    pub fn next_u32(&mut self) -> u32 {
        self.state = self.state * MULTIPLIER % MODULUS;
        self.state as u32
    }
}
