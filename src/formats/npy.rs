//! The header of NumPy's `.npy` format, version 1.0. The values follow it, raw.

use crate::sample::{Dtype, Shape};

const MAGIC: &[u8] = b"\x93NUMPY\x01\x00";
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
    let preamble = MAGIC.len() + size_of::<u16>();
    let length = (preamble + fields.len() + growth + " \n".len()).next_multiple_of(ALIGNMENT);
    let text = format!("{fields:<0$}\n", length - preamble - 1);
    [MAGIC, &(text.len() as u16).to_le_bytes(), text.as_bytes()].concat()
}
