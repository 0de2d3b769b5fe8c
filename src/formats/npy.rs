//! The header of NumPy's `.npy` format. The values follow it raw, or if they are objects, pickled.

use crate::sample::{Dtype, Shape};

const MAGIC: &[u8] = b"\x93NUMPY";
const VERSION: &[u8] = &[1, 0];
const ALIGNMENT: usize = 64;
/// NumPy leaves room for the first dimension to grow to this many digits.
const GROWTH_DIGITS: usize = 21;

/// The very bytes that `np.save` writes, so that equal arrays make equal files.
pub fn header(shape: &Shape, dtype: Dtype) -> Vec<u8> {
    let code = match dtype {
        Dtype::Int32 => "i4",
        Dtype::Int64 => "i8",
        Dtype::Uint32 => "u4",
        Dtype::Float32 => "f4",
        Dtype::Float64 => "f8",
    };
    let fields = format!("{{'descr': '<{code}', 'fortran_order': False, 'shape': {shape}, }}");
    let growth = shape.dimensions().first().map_or(0, |it| GROWTH_DIGITS - it.to_string().len());
    let preamble = MAGIC.len() + VERSION.len() + size_of::<u16>();
    let length = (preamble + fields.len() + growth + " \n".len()).next_multiple_of(ALIGNMENT);
    let text = format!("{fields:<0$}\n", length - preamble - 1);
    [MAGIC, VERSION, &(text.len() as u16).to_le_bytes(), text.as_bytes()].concat()
}

pub fn has_magic(head: &[u8]) -> bool {
    head.starts_with(MAGIC)
}

/// Where the pickle starts, if the file that starts with `head` is an array of objects.
pub fn start_of_objects(head: &[u8]) -> Option<u64> {
    let (length, rest) = match *head.strip_prefix(MAGIC)? {
        [1, _, a, b, ref rest @ ..] => (u32::from_le_bytes([a, b, 0, 0]), rest),
        [2 | 3, _, a, b, c, d, ref rest @ ..] => (u32::from_le_bytes([a, b, c, d]), rest),
        _ => return None,
    };
    let header_start = (head.len() - rest.len()) as u64;
    rest.starts_with(b"{'descr': '|O'").then_some(header_start + u64::from(length))
}
