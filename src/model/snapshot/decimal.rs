//! 64-bit integers in JSON.

use std::fmt;

use serde::de::{self, Unexpected, Visitor};
use serde::{Deserialize, Deserializer, Serialize};
use serde_with::{As, DisplayFromStr};

/// A `u64` spelled as a string, since many JSON tools round numbers above 2^53.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct Decimal(#[serde(with = "As::<DisplayFromStr>")] pub u64);

impl fmt::Display for Decimal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl<'de> Deserialize<'de> for Decimal {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_str(DecimalVisitor)
    }
}

struct DecimalVisitor;

impl Visitor<'_> for DecimalVisitor {
    type Value = Decimal;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a decimal number below 2^64, in quotes")
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<Decimal, E> {
        // One spelling for each value, so that writing gives back what was read.
        let plain = text == "0" || !text.starts_with(['0', '+']);
        match text.parse() {
            Ok(value) if plain => Ok(Decimal(value)),
            _ => Err(E::invalid_value(Unexpected::Str(text), &self)),
        }
    }
}
