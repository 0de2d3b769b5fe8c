//! Random bits as a pure function of a root seed and a path. `docs/formats.md` is the
//! specification; a change here that alters any output needs a new version.

use bytemuck::cast;
use sha2::{Digest, Sha256};

use super::{Mt19937, Mt19937_64, Philox4x32};

/// The version of the function that [`Derivation`] computes.
pub const DERIVATION_VERSION: u32 = 1;

/// One step of a path. The string `"1"` and the integer `1` are different steps.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum PathElement<'a> {
    /// A string, hashed as its UTF-8 bytes.
    Text(&'a str),
    /// An integer. The Rust type it came from plays no part.
    Integer(i128),
}

impl<'a> From<&'a str> for PathElement<'a> {
    fn from(text: &'a str) -> Self {
        Self::Text(text)
    }
}

macro_rules! integer_elements {
    ($($integer:ty),+) => {$(
        impl From<$integer> for PathElement<'_> {
            fn from(value: $integer) -> Self {
                Self::Integer(value as i128)
            }
        }
    )+};
}
integer_elements!(i32, i64, u32, u64, usize);

/// The bits that belong to one root seed, purpose and path.
///
/// ```
/// use seedbank::rng::Derivation;
///
/// // The default seed of cuda:1 on node0, in a run whose root seed is 1234.
/// let path = ["node0".into(), "cuda".into(), 1.into()];
/// assert_eq!(Derivation::v1(1234, "device", &path).seed(), 4719095444010820826);
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Derivation {
    key: [u8; 32],
}

impl Derivation {
    /// Derives with version 1. `purpose` keeps apart the users of one path.
    pub fn v1(root_seed: u64, purpose: &str, path: &[PathElement<'_>]) -> Self {
        let mut hash = Sha256::new();
        hash.update(b"seedbank.derive.v1");
        hash.update(root_seed.to_le_bytes());
        for element in [PathElement::Text(purpose)].iter().chain(path) {
            match element {
                PathElement::Text(text) => {
                    hash.update(b"s");
                    hash.update((text.len() as u64).to_le_bytes());
                    hash.update(text);
                }
                PathElement::Integer(value) => {
                    hash.update(b"i");
                    hash.update(value.to_le_bytes());
                }
            }
        }
        Self { key: hash.finalize().into() }
    }

    /// Fills `out` from the start of the derived byte stream.
    pub fn fill_bytes(&self, out: &mut [u8]) {
        for (counter, chunk) in (0_u64..).zip(out.chunks_mut(32)) {
            let block = Sha256::new().chain_update(self.key).chain_update(counter.to_le_bytes());
            chunk.copy_from_slice(&block.finalize()[..chunk.len()]);
        }
    }

    /// A seed of 63 bits, so that it fits the signed integers of Paddle's pickles and of tensors.
    /// It is also the Philox key.
    pub fn seed(&self) -> u64 {
        self.head()[0] & (u64::MAX >> 1)
    }

    /// Where to start under that key: a multiple of 4, as torch needs, below 2^62.
    pub fn philox_offset(&self) -> u64 {
        self.head()[1] & ((1 << 62) - 4)
    }

    /// A whole engine. Seeding one would keep only 32 bits, and a million paths would then share
    /// a stream about a hundred times.
    pub fn mt19937(&self) -> Mt19937 {
        let mut words = self.engine_words();
        words[0] |= 1 << 31;
        Mt19937::from_parts(&words, 624).expect("that bit rules out the state of zeros")
    }

    /// A whole 64-bit engine, from the same words.
    pub fn mt19937_64(&self) -> Mt19937_64 {
        let mut words: [u64; 312] = cast(self.engine_words());
        words[0] |= 1 << 63;
        Mt19937_64::from_parts(&words, 312).expect("that bit rules out the state of zeros")
    }

    /// Philox stretches 128 bits of the hash. SHA-256 alone would take most of a scope's time.
    pub(crate) fn words(&self) -> Philox4x32 {
        let [_, _, key, subsequence] = self.head();
        Philox4x32::new(key, subsequence, 0)
    }

    fn engine_words(&self) -> [u32; 624] {
        let mut words = [0; 624];
        self.words().fill(&mut words);
        words
    }

    fn head(&self) -> [u64; 4] {
        let mut bytes = [0; 32];
        self.fill_bytes(&mut bytes);
        cast(bytes)
    }
}
