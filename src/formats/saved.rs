//! One state that was found in a file.

use sha2::{Digest, Sha256};
use strum::Display;

use crate::base::error::{Result, bail, error};
use crate::model::{DeviceState, GeneratorState};
use crate::rng::Mt19937;
use crate::sample::RandomState;

/// Whose state it is. It prints as `torch-cuda`, `numpy-pcg64` and so on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Display)]
#[strum(serialize_all = "kebab-case")]
#[non_exhaustive]
pub enum Kind {
    /// torch's CPU generator.
    TorchCpu,
    /// A torch CUDA generator.
    TorchCuda,
    /// Python's `random`.
    Python,
    /// NumPy's MT19937, as in `RandomState` and `np.random.get_state`.
    NumpyLegacy,
    /// NumPy's `PCG64`, which is that of `default_rng`.
    NumpyPcg64,
    /// NumPy's `PCG64DXSM`.
    NumpyPcg64Dxsm,
    /// NumPy's `Philox`, which is 4x64 and not cuRAND's 4x32.
    NumpyPhilox,
    /// NumPy's `SFC64`.
    NumpySfc64,
    /// A Paddle generator, for the CPU or a GPU.
    Paddle,
    /// A hosted generator, from seedbank's own JSON.
    Seedbank,
}

/// A generator's state, and where in its file it was.
#[derive(Clone, Debug, PartialEq)]
pub struct SavedState {
    pub(super) entry: String,
    /// For a file that lists the states of several ranks, the index and the length of that list.
    pub(crate) listed_rank: Option<(usize, usize)>,
    pub(super) contents: Contents,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Contents {
    TorchCpu { seed: u64, twister: Twister, cached_float_normal: Option<f32> },
    TorchCuda(GeneratorState),
    Python(Twister),
    NumpyLegacy(Twister),
    NumpyGenerator(BitGenerator),
    Paddle { state: GeneratorState, has_cpu_position: bool },
    Seedbank(DeviceState),
}

#[derive(Clone, Debug, PartialEq)]
pub struct Twister {
    pub engine: Mt19937,
    pub cached_normal: Option<f64>,
}

/// One of NumPy's newer engines, which we name and compare but never draw from.
#[derive(Clone, Debug, PartialEq)]
pub struct BitGenerator {
    pub kind: Kind,
    pub position: Option<usize>,
    /// With the position, everything that decides its output. The fingerprint is a hash of it.
    pub description: String,
}

/// States with equal streams draw the same numbers, now or once one catches up with the other.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Stream {
    Philox {
        seed: u64,
    },
    /// The CPU engines keep only 32 bits of their seed.
    Cpu {
        kind: Kind,
        seed: u32,
    },
    Unseeded(String),
}

impl SavedState {
    /// Its path within the file, such as `cuda[0]`, or nothing if it is the whole file.
    pub fn entry(&self) -> &str {
        &self.entry
    }

    /// Whose state it is.
    pub fn kind(&self) -> Kind {
        match &self.contents {
            Contents::TorchCpu { .. } => Kind::TorchCpu,
            Contents::TorchCuda(_) => Kind::TorchCuda,
            Contents::Python(_) => Kind::Python,
            Contents::NumpyLegacy(_) => Kind::NumpyLegacy,
            Contents::NumpyGenerator(it) => it.kind,
            Contents::Paddle { .. } => Kind::Paddle,
            Contents::Seedbank(_) => Kind::Seedbank,
        }
    }

    /// The seed. Python and NumPy keep none, but that of a `RandomState` shows until it draws.
    pub fn seed(&self) -> Option<u64> {
        match &self.contents {
            Contents::TorchCpu { seed, .. } => Some(*seed),
            Contents::NumpyLegacy(Twister { engine, .. }) => {
                let seed = engine.words()[0];
                (*engine == Mt19937::from_seed(seed)).then_some(seed.into())
            }
            _ => self.generator_state().map(GeneratorState::seed),
        }
    }

    /// The Philox4x32 offset, in 32-bit words.
    pub fn offset(&self) -> Option<u64> {
        self.generator_state().map(GeneratorState::offset)
    }

    /// The index of the CPU engine's next word, among those that it holds.
    pub fn position(&self) -> Option<usize> {
        match &self.contents {
            Contents::TorchCuda(_) | Contents::Paddle { has_cpu_position: false, .. } => None,
            Contents::NumpyGenerator(it) => it.position,
            _ => (self.twister().map(|it| it.engine.position()))
                .or_else(|| Some(self.generator_state()?.cpu_engine().position())),
        }
    }

    /// Whether this is a Paddle 2 pickle, which loses the CPU engine and reseeds it on loading.
    pub fn lacks_cpu_position(&self) -> bool {
        matches!(self.contents, Contents::Paddle { has_cpu_position: false, .. })
    }

    /// Sixteen hexadecimal digits. States that will draw the same have the same, in any format.
    pub fn fingerprint(&self) -> String {
        let mut hash = Sha256::new();
        if let Some(Twister { engine, cached_normal }) = self.twister() {
            // What it will draw, since that is the same just before a twist and just after.
            let mut draws = [0; 624];
            engine.clone().fill(&mut draws);
            hash.update(bytemuck::cast_slice(&draws));
            cached_normal.inspect(|it| hash.update(it.to_le_bytes()));
        }
        if let Some(state) = self.generator_state() {
            hash.update(bytemuck::cast_slice(&[state.seed(), state.offset()]));
            if let Some(mut engine) = state.moved_engine().cloned() {
                (0..312).for_each(|_| hash.update(engine.next_u64().to_le_bytes()));
            }
        }
        match &self.contents {
            Contents::TorchCpu { cached_float_normal: Some(it), .. } => {
                hash.update(it.to_le_bytes())
            }
            Contents::NumpyGenerator(BitGenerator { kind, position, description }) => {
                hash.update(format!("{kind}; {}; {description}", position.unwrap_or(0)));
            }
            _ => {}
        }
        hex::encode(&hash.finalize()[..8])
    }

    /// For a hosted generator, which takes a torch CUDA, Paddle or seedbank state. Only the last
    /// of those names its device.
    pub fn to_device_state(&self) -> Result<DeviceState> {
        if let Contents::Seedbank(state) = &self.contents {
            return Ok(state.clone());
        }
        self.generator_state().cloned().map(Into::into).ok_or_else(|| {
            let kind = self.kind();
            error!(
                InvalidArgument,
                "a hosted generator takes a torch-cuda, paddle or seedbank state, not {kind}"
            )
        })
    }

    /// To go on drawing from a NumPy `RandomState`.
    pub fn to_random_state(&self) -> Result<RandomState> {
        let Contents::NumpyLegacy(it) = &self.contents else {
            let kind = self.kind();
            bail!(InvalidArgument, "a RandomState takes a numpy-legacy state, not {kind}");
        };
        Ok(RandomState::from_parts(it.engine.clone(), it.cached_normal))
    }

    /// The engine of a torch CPU, Python or NumPy legacy state.
    pub fn mt19937(&self) -> Option<&Mt19937> {
        self.twister().map(|it| &it.engine)
    }

    /// For `cuda[1]`, that is `cuda` and 1.
    pub(crate) fn list_and_index(&self) -> Option<(&str, usize)> {
        let (list, index) = self.entry.strip_suffix(']')?.rsplit_once('[')?;
        Some((list, index.parse().ok()?))
    }

    /// What else there is to say, for people.
    pub(crate) fn detail(&self) -> Option<String> {
        match &self.contents {
            Contents::NumpyGenerator(it) => Some(it.description.clone()),
            Contents::Seedbank(it) => it.device.as_ref().map(|device| format!("device {device}")),
            Contents::Paddle { state, has_cpu_position } => {
                let flag = if *has_cpu_position { "" } else { "; no CPU position" };
                Some(format!("device {}{flag}", state.device()))
            }
            Contents::TorchCpu { cached_float_normal: Some(it), .. } => {
                Some(format!("cached normal {it}"))
            }
            _ => self.twister()?.cached_normal.map(|it| format!("cached normal {it}")),
        }
    }

    pub(crate) fn stream(&self) -> Stream {
        let kind = self.kind();
        match &self.contents {
            Contents::TorchCpu { seed, .. } => Stream::Cpu { kind, seed: *seed as u32 },
            Contents::Paddle { state, .. } if state.device() < 0 => {
                Stream::Cpu { kind, seed: state.seed() as u32 }
            }
            _ => match self.generator_state() {
                Some(state) => Stream::Philox { seed: state.seed() },
                None => Stream::Unseeded(self.fingerprint()),
            },
        }
    }

    fn twister(&self) -> Option<&Twister> {
        match &self.contents {
            Contents::TorchCpu { twister, .. }
            | Contents::Python(twister)
            | Contents::NumpyLegacy(twister) => Some(twister),
            _ => None,
        }
    }

    fn generator_state(&self) -> Option<&GeneratorState> {
        match &self.contents {
            Contents::TorchCuda(state)
            | Contents::Paddle { state, .. }
            | Contents::Seedbank(DeviceState { state, .. }) => Some(state),
            _ => None,
        }
    }
}
