//! A permutation that is computed, not stored. `docs/formats.md` is the specification; a change
//! here that alters any output needs a new version.

use std::array::from_fn;

use super::simd::Level;
use super::{Derivation, PathElement};
use crate::base::error::{Result, ensure};

/// A Feistel network shows patterns when its halves are small, so these are really shuffled.
const LONGEST_SHUFFLED: u64 = 1 << 16;
/// Keeps each half within 31 bits, so that adding to one cannot overflow.
const LONGEST: u64 = 1 << 62;
const ROUNDS: usize = 8;
/// Positions that go through the network side by side.
const LANES: usize = 64;

/// The numbers from 0 up to a length, in an order that follows from a root seed and a path.
///
/// ```
/// let order = seedbank::rng::Order::v1(1234, 10, &["data".into(), 0.into()])?;
/// let mut indices = [0; 10];
/// order.fill(0, &mut indices);
/// assert_eq!(order.get(3), Some(indices[3]));
/// indices.sort();
/// assert_eq!(indices, [0, 1, 2, 3, 4, 5, 6, 7, 8, 9]);
/// # Ok::<(), seedbank::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Order {
    length: u64,
    method: Method,
}

#[derive(Clone, Debug)]
enum Method {
    Shuffled(Vec<u16>),
    Enciphered(Network),
}

/// Permutes a grid of `rows` by `columns`, which is barely larger than the length.
#[derive(Clone, Debug)]
struct Network {
    rows: u32,
    columns: u32,
    keys: [[u32; 2]; ROUNDS / 2],
}

impl Order {
    /// Orders with version 1. The length may be up to 2^62.
    pub fn v1(root_seed: u64, length: u64, path: &[PathElement<'_>]) -> Result<Self> {
        ensure!(length <= LONGEST, InvalidArgument, "an order has up to 2^62 items, not {length}");
        let path = [&[length.into()], path].concat();
        let mut words = Derivation::v1(root_seed, "order", &path).words();
        let method = if length <= LONGEST_SHUFFLED {
            let mut draws = vec![0_u64; length as usize];
            words.fill(bytemuck::cast_slice_mut(&mut draws));
            Method::Shuffled(shuffled(&draws))
        } else {
            let mut keys = [[0; 2]; ROUNDS / 2];
            words.fill(keys.as_flattened_mut());
            // With two odd sides, every round would be an even permutation.
            let columns = ((length - 1).isqrt() + 1).next_multiple_of(2);
            let (rows, columns) = (length.div_ceil(columns) as u32, columns as u32);
            Method::Enciphered(Network { rows, columns, keys })
        };
        Ok(Self { length, method })
    }

    /// How many numbers it has.
    pub fn len(&self) -> u64 {
        self.length
    }

    /// Whether it has none.
    pub fn is_empty(&self) -> bool {
        self.length == 0
    }

    /// The number at a position, in constant time.
    pub fn get(&self, position: u64) -> Option<u64> {
        (position < self.length).then(|| match &self.method {
            Method::Shuffled(table) => table[position as usize].into(),
            Method::Enciphered(network) => network.walk(network.encipher(position), self.length),
        })
    }

    /// The numbers from position `start` on, several times as fast as one by one.
    ///
    /// # Panics
    ///
    /// If `out` reaches past the end.
    pub fn fill(&self, start: u64, out: &mut [u64]) {
        assert!(start <= self.length && out.len() as u64 <= self.length - start, "past the end");
        match &self.method {
            Method::Shuffled(table) => {
                out.iter_mut().zip(&table[start as usize..]).for_each(|(to, &it)| *to = it.into());
            }
            Method::Enciphered(network) => {
                for (first, chunk) in (start..).step_by(LANES).zip(out.chunks_mut(LANES)) {
                    let numbers = Level::Avx2.run(
                        #[inline(always)]
                        || network.encipher_from::<LANES>(first),
                    );
                    for (to, number) in chunk.iter_mut().zip(numbers) {
                        *to = network.walk(number, self.length);
                    }
                }
            }
        }
    }
}

/// Fisher and Yates's shuffle, with a draw for each place.
fn shuffled(draws: &[u64]) -> Vec<u16> {
    let mut table = Vec::with_capacity(draws.len());
    for (place, &draw) in draws.iter().enumerate() {
        table.push(place as u16);
        table.swap(place, draw.carrying_mul(place as u64 + 1, 0).1 as usize);
    }
    table
}

impl Network {
    /// Follows the cycle of a number that has fallen outside the length until it is back inside.
    fn walk(&self, mut number: u64, length: u64) -> u64 {
        while number >= length {
            number = self.encipher(number);
        }
        number
    }

    fn encipher(&self, number: u64) -> u64 {
        self.encipher_from::<1>(number)[0]
    }

    /// `N` numbers side by side, in loops that the compiler vectorizes.
    #[inline(always)]
    fn encipher_from<const N: usize>(&self, first: u64) -> [u64; N] {
        let width = u64::from(self.columns);
        let mut rows = [(first / width) as u32; N];
        let mut columns: [u32; N] = from_fn(|lane| (first % width) as u32 + lane as u32);
        for (row, column) in rows.iter_mut().zip(&mut columns) {
            // There are more columns than lanes, so this wraps at most once.
            *row += u32::from(*column >= self.columns);
            *column = wrap(*column, self.columns);
        }
        for [for_column, for_row] in self.keys {
            for (row, column) in rows.iter_mut().zip(&mut columns) {
                *column = rotate(*column, *row ^ for_column, self.columns);
                *row = rotate(*row, *column ^ for_row, self.rows);
            }
        }
        from_fn(|lane| u64::from(rows[lane]) * width + u64::from(columns[lane]))
    }
}

/// Moves `value` round a circle of `size` by an amount that is a hash of `by`. The multipliers are
/// those of MurmurHash3's finalizer.
#[inline(always)]
fn rotate(value: u32, by: u32, size: u32) -> u32 {
    let hash = (by ^ by >> 16).wrapping_mul(0x85eb_ca6b);
    let hash = (hash ^ hash >> 13).wrapping_mul(0xc2b2_ae35);
    wrap(value + ((u64::from(hash) * u64::from(size)) >> 32) as u32, size)
}

/// The remainder of a value that is less than twice `size`.
#[inline(always)]
fn wrap(value: u32, size: u32) -> u32 {
    value.min(value.wrapping_sub(size))
}
