//! Reservations and states.

use std::mem::MaybeUninit;

use seedbank::rng::Mt19937_64;
use seedbank::{GeneratorState, Reserve};

use crate::arguments::{Text, required};
use crate::status::{Status, guarded};
use crate::threads::Threads;

/// The number of words in the CPU engine, which is std::mt19937_64.
pub const CPU_WORDS: usize = 312;

/// A generator on the server.
pub struct Generator {
    pub generator: seedbank::Generator,
    pub threads: Threads,
}

/// The offsets from `offset` up to `offset + count`, in every subsequence of `seed`. A kernel passes
/// the first two to curand_init.
#[repr(C)]
pub struct Reservation {
    pub seed: u64,
    pub offset: u64,
    pub count: u64,
}

/// Everything that decides a generator's future output.
#[repr(C)]
pub struct State {
    pub seed: u64,
    pub offset: u64,
    /// If this is false, the CPU engine is seeded from `seed`, and the next two are not read.
    pub has_cpu_engine: bool,
    /// The index of the next word, which libstdc++ prints after the words.
    pub cpu_position: u32,
    pub cpu_words: [u64; CPU_WORDS],
}

/// Takes the next `count` offsets, with a call to the server.
///
/// The start and the length are rounded up to a multiple of `alignment`, where 0 counts as 1. With
/// a `key` other than NULL, asking again gives the same range.
#[unsafe(no_mangle)]
pub extern "C" fn seedbank_reserve(
    generator: Option<&Generator>,
    count: u64,
    alignment: u32,
    key: Text,
    reservation: Option<&mut MaybeUninit<Reservation>>,
) -> Status {
    guarded(|| {
        let Generator { generator, threads } = required(generator, "generator")?;
        let result = required(reservation, "place for the reservation")?;
        let request = Reserve::new(count).alignment(alignment);
        let request = key.optional("key")?.into_iter().fold(request, Reserve::key);
        result.write(threads.wait(generator.reserve(request))?.into());
        Ok(())
    })
}

/// Sets the seed, zeroes the offset, reseeds the CPU engine and forgets the keys.
#[unsafe(no_mangle)]
pub extern "C" fn seedbank_manual_seed(generator: Option<&Generator>, seed: u64) -> Status {
    guarded(|| {
        let Generator { generator, threads } = required(generator, "generator")?;
        threads.wait(generator.manual_seed(seed))
    })
}

/// Copies out the state, always with its CPU engine.
#[unsafe(no_mangle)]
pub extern "C" fn seedbank_get_state(
    generator: Option<&Generator>,
    state: Option<&mut MaybeUninit<State>>,
) -> Status {
    guarded(|| {
        let Generator { generator, threads } = required(generator, "generator")?;
        let result = required(state, "place for the state")?;
        let state = threads.wait(generator.get_state())?;
        let engine = state.cpu_engine();
        result.write(State {
            seed: state.seed(),
            offset: state.offset(),
            has_cpu_engine: true,
            cpu_position: engine.position() as u32,
            cpu_words: engine.words().try_into().expect("the engine has as many words"),
        });
        Ok(())
    })
}

/// Replaces the state, and forgets the keys.
#[unsafe(no_mangle)]
pub extern "C" fn seedbank_set_state(
    generator: Option<&Generator>,
    state: Option<&State>,
) -> Status {
    guarded(|| {
        let Generator { generator, threads } = required(generator, "generator")?;
        let given = required(state, "state")?;
        let mut state = GeneratorState::new(given.seed, given.offset);
        if given.has_cpu_engine {
            let engine = Mt19937_64::from_parts(&given.cpu_words, given.cpu_position as usize)?;
            state = state.with_cpu_engine(engine);
        }
        threads.wait(generator.set_state(&state))
    })
}

/// Frees the handle, or does nothing for NULL. The generator stays on the server.
#[unsafe(no_mangle)]
pub extern "C" fn seedbank_generator_free(generator: Option<Box<Generator>>) {
    if let Some(Generator { generator, threads }) = generator.map(|it| *it) {
        threads.free(generator);
    }
}

impl From<seedbank::Reservation> for Reservation {
    #[inline]
    fn from(range: seedbank::Reservation) -> Self {
        Self { seed: range.seed, offset: range.offset, count: range.count }
    }
}
