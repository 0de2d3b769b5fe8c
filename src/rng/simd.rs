//! Lets the compiler vectorize plain loops for the CPU that turns out to be there.

pub fn has_avx2() -> bool {
    cfg_select! {
        target_arch = "x86_64" => is_x86_feature_detected!("avx2"),
        _ => false,
    }
}

/// Runs `work` compiled for AVX2 if this CPU has it. Only what is inlined into `work` gains.
///
/// Rust never fuses or reorders floating-point operations, so the bits are the same either way.
#[inline(always)]
pub fn vectorized<T>(work: impl FnOnce() -> T) -> T {
    #[cfg(target_arch = "x86_64")]
    if has_avx2() {
        #[target_feature(enable = "avx2")]
        fn with_avx2<T>(work: impl FnOnce() -> T) -> T {
            work()
        }
        // SAFETY: the function needs AVX2, which this CPU has.
        #[allow(unsafe_code)]
        return unsafe { with_avx2(work) };
    }
    work()
}
