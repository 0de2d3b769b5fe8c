//! Numbers on the command line.

use std::num::IntErrorKind;
use std::time::Duration;

use clap::builder::{PossibleValuesParser, TypedValueParser};

use crate::sample::Dtype;

/// A seed. As in torch, a negative one counts back from 2^64, down to -2^63.
pub fn seed(text: &str) -> Result<u64, String> {
    let Some(magnitude) = text.trim().strip_prefix('-') else {
        return unsigned(text);
    };
    let negated = 0_i64.checked_sub_unsigned(unsigned(magnitude)?);
    negated.map(i64::cast_unsigned).ok_or_else(|| "the least seed is -2^63".to_owned())
}

/// Decimal, or hexadecimal after `0x`.
pub fn unsigned(text: &str) -> Result<u64, String> {
    let text = text.trim();
    let hexadecimal = text.strip_prefix("0x").or_else(|| text.strip_prefix("0X"));
    let (digits, radix) = hexadecimal.map_or((text, 10), |digits| (digits, 16));
    u64::from_str_radix(digits, radix).map_err(|cause| match cause.kind() {
        IntErrorKind::PosOverflow => "it does not fit in 64 bits; the most is 2^64 - 1".to_owned(),
        _ if text.starts_with('-') => "it cannot be negative".to_owned(),
        _ => "expected a whole number, in decimal or as 0x and hexadecimal".to_owned(),
    })
}

/// Like `unsigned`, with a sign.
pub fn signed(text: &str) -> Result<i128, String> {
    match text.trim().strip_prefix('-') {
        Some(magnitude) => Ok(-i128::from(unsigned(magnitude)?)),
        None => unsigned(text).map(Into::into),
    }
}

/// Like `unsigned`, for 32 bits.
pub fn small(text: &str) -> Result<u32, String> {
    unsigned(text)?.try_into().map_err(|_| "the most is 2^32 - 1".to_owned())
}

/// A history's id.
pub fn history(text: &str) -> Result<u64, String> {
    u64::from_str_radix(text.trim(), 16)
        .map_err(|_| "expected the 16 digits that `seedbank steps` shows".to_owned())
}

pub fn dtype(names: &'static [&'static str]) -> impl TypedValueParser<Value = Dtype> {
    PossibleValuesParser::new(names).try_map(|name| name.parse())
}

pub fn seconds(text: &str) -> Result<Duration, String> {
    let duration = text.parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    duration
        .filter(|it| !it.is_zero())
        .ok_or_else(|| "expected a number of seconds above 0".to_owned())
}
