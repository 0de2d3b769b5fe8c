//! Chooses vector instructions for the CPU that turns out to be there.

use strum::{Display, VariantArray};

/// Some CPUs slow down for a while after AVX-512, which less work than this would not repay.
const LEAST_AVX512_WORDS: usize = 1024;

/// A set of instructions, from the fastest down.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Display, VariantArray)]
#[allow(missing_docs, reason = "each is named for its instructions")]
pub enum Level {
    #[strum(to_string = "AVX-512")]
    Avx512,
    #[strum(to_string = "AVX2")]
    Avx2,
    #[strum(to_string = "NEON")]
    Neon,
    #[strum(to_string = "portable code")]
    Portable,
}

impl Level {
    pub(crate) fn available() -> impl Iterator<Item = Self> {
        Self::VARIANTS.iter().copied().filter(|it| it.is_available())
    }

    /// The best for work on this many 32-bit words.
    pub fn for_words(words: usize) -> Self {
        let repays = |it: &Self| *it != Self::Avx512 || words >= LEAST_AVX512_WORDS;
        Self::available().find(repays).unwrap_or(Self::Portable)
    }

    pub(crate) fn is_available(self) -> bool {
        match self {
            #[cfg(target_arch = "x86_64")]
            Self::Avx512 => {
                is_x86_feature_detected!("avx512bw")
                    && is_x86_feature_detected!("avx512dq")
                    && is_x86_feature_detected!("avx512vl")
            }
            #[cfg(target_arch = "x86_64")]
            Self::Avx2 => is_x86_feature_detected!("avx2"),
            Self::Neon => cfg!(all(target_arch = "aarch64", target_feature = "neon")),
            _ => self == Self::Portable,
        }
    }

    /// Lets the compiler vectorize the plain loops that are inlined into `work`. It may always use
    /// NEON. Rust never fuses or reorders floating-point operations, so the bits stay the same.
    #[inline(always)]
    #[allow(unsafe_code)]
    pub fn run<T>(self, work: impl FnOnce() -> T) -> T {
        #[cfg(target_arch = "x86_64")]
        {
            #[target_feature(enable = "avx512bw,avx512dq,avx512vl")]
            fn with_avx512<T>(work: impl FnOnce() -> T) -> T {
                work()
            }
            #[target_feature(enable = "avx2")]
            fn with_avx2<T>(work: impl FnOnce() -> T) -> T {
                work()
            }
            // SAFETY: each function needs the instructions that its guard has found.
            match self {
                Self::Avx512 if self.is_available() => return unsafe { with_avx512(work) },
                Self::Avx2 if self.is_available() => return unsafe { with_avx2(work) },
                _ => {}
            }
        }
        work()
    }
}
