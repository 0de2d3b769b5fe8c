//! The types of an array's values.

use strum::{Display, EnumString};

/// The type of an array's values. It prints and parses as NumPy's name for it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Display, EnumString)]
#[strum(serialize_all = "lowercase")]
#[non_exhaustive]
pub enum Dtype {
    /// `i32`
    Int32,
    /// `i64`
    Int64,
    /// `u32`
    Uint32,
    /// `f32`
    Float32,
    /// `f64`
    Float64,
}

impl Dtype {
    /// The size of one value in bytes.
    pub fn size(self) -> usize {
        match self {
            Self::Int32 | Self::Uint32 | Self::Float32 => 4,
            Self::Int64 | Self::Float64 => 8,
        }
    }
}

/// The Rust type of a [`Dtype`]. This trait is sealed.
pub trait Element: sealed::Plain {
    /// Which one it is.
    const DTYPE: Dtype;
}

mod sealed {
    pub trait Plain: bytemuck::Pod + Send + Sync {}
}

macro_rules! elements {
    ($($element:ty: $dtype:ident),+) => {$(
        impl sealed::Plain for $element {}
        impl Element for $element {
            const DTYPE: Dtype = Dtype::$dtype;
        }
    )+};
}
elements!(i32: Int32, i64: Int64, u32: Uint32, f32: Float32, f64: Float64);
