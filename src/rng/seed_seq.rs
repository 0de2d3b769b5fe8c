//! `std::seed_seq::generate`, from [rand.util.seedseq] of the C++ standard.

const LENGTH: usize = 624;
// The standard's `t`, `p` and `q` for an output of this length.
const LAG: usize = 11;
const P: usize = (LENGTH - LAG) / 2;
const Q: usize = P + LAG;

/// The 624 words that a `seed_seq` holding one word generates.
pub fn generate(seed: u32) -> [u32; LENGTH] {
    let mix = |x: u32| x ^ (x >> 27);
    let at = |k: usize| k % LENGTH;
    let mut out = [0x8b8b_8b8b_u32; LENGTH];

    for k in 0..LENGTH {
        let r1 = mix(out[k] ^ out[at(k + P)] ^ out[at(k + LENGTH - 1)]).wrapping_mul(1_664_525);
        let r2 = r1.wrapping_add(match k {
            0 => 1, // the number of seed words
            1 => seed.wrapping_add(1),
            _ => k as u32,
        });
        out[at(k + P)] = out[at(k + P)].wrapping_add(r1);
        out[at(k + Q)] = out[at(k + Q)].wrapping_add(r2);
        out[k] = r2;
    }
    for k in 0..LENGTH {
        let sum = out[k].wrapping_add(out[at(k + P)]).wrapping_add(out[at(k + LENGTH - 1)]);
        let r3 = mix(sum).wrapping_mul(1_566_083_941);
        let r4 = r3.wrapping_sub(k as u32);
        out[at(k + P)] ^= r3;
        out[at(k + Q)] ^= r4;
        out[k] = r4;
    }
    out
}
