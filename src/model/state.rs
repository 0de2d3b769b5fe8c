//! One of a generator's states.

use super::Device;
use crate::rng::Mt19937_64;

/// Everything that decides a generator's future output.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct GeneratorState {
    device: i64,
    seed: u64,
    offset: u64,
    /// `None` exactly when the engine is as the seed makes it. Most generators never draw on
    /// the CPU, and this saves them 2.5 KB in the store, on the wire and in snapshots.
    moved_engine: Option<Mt19937_64>,
}

impl GeneratorState {
    /// A state whose CPU engine is seeded afresh from `seed`.
    pub fn new(seed: u64, offset: u64) -> Self {
        Self { device: -1, seed, offset, moved_engine: None }
    }

    /// The same state with another CPU engine.
    #[must_use]
    pub fn with_cpu_engine(self, engine: Mt19937_64) -> Self {
        let moved = engine != Mt19937_64::from_seed_seq(self.seed);
        Self { moved_engine: moved.then_some(engine), ..self }
    }

    pub(crate) fn from_parts(
        device: i64,
        seed: u64,
        offset: u64,
        engine: Option<Mt19937_64>,
    ) -> Self {
        let fresh = Self { device, ..Self::new(seed, offset) };
        match engine {
            Some(engine) => fresh.with_cpu_engine(engine),
            None => fresh,
        }
    }

    /// The device index, or -1 for the CPU and for named generators. Setting a state ignores it.
    pub fn device(&self) -> i64 {
        self.device
    }

    /// The seed, which is also the Philox key.
    pub fn seed(&self) -> u64 {
        self.seed
    }

    /// The next unreserved Philox4x32-10 offset, in 32-bit words, as cuRAND counts it.
    pub fn offset(&self) -> u64 {
        self.offset
    }

    /// A copy of the CPU engine.
    pub fn cpu_engine(&self) -> Mt19937_64 {
        self.moved_engine.clone().unwrap_or_else(|| Mt19937_64::from_seed_seq(self.seed))
    }

    pub(crate) fn moved_engine(&self) -> Option<&Mt19937_64> {
        self.moved_engine.as_ref()
    }
}

/// One entry of [`Run::get_rng_state_all`](crate::Run::get_rng_state_all).
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct DeviceState {
    /// Where the state came from. If set, it may only be put back on that same device.
    pub device: Option<Device>,
    /// The state itself.
    pub state: GeneratorState,
}

/// A state for whichever device has its position in the list.
impl From<GeneratorState> for DeviceState {
    fn from(state: GeneratorState) -> Self {
        Self { device: None, state }
    }
}
