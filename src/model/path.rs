//! Paths such as `("dropout", 17, 3)`, which name a scope and its audit record.

use std::fmt;

use itertools::Itertools;

use super::names::check_text;
use crate::base::error::{Result, ensure};
use crate::base::limits::{NAME_BYTES, PATH_ELEMENTS};
use crate::rng::PathElement;

/// A path that the server will take. Paths sort by their first integer, which is usually the
/// step, and then element by element.
///
/// ```
/// # use seedbank::internal::ScopePath;
/// let path = ScopePath::new(&["dropout".into(), 17.into(), 3.into()])?;
/// assert_eq!((path.to_string().as_str(), path.step()), (r#"("dropout", 17, 3)"#, Some(17)));
/// # Ok::<(), seedbank::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ScopePath {
    step: Option<i128>,
    elements: Vec<Element>,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
enum Element {
    Integer(i128),
    Text(String),
}

impl ScopePath {
    /// Takes 1 to 32 elements: integers from -2^63 to 2^64 - 1, and texts of up to 256 bytes with
    /// no control characters.
    pub fn new(elements: &[PathElement<'_>]) -> Result<Self> {
        ensure!(!elements.is_empty(), InvalidArgument, "the path is empty");
        Self::check(elements)?;
        Ok(Self::unchecked(elements))
    }

    pub(crate) fn check(elements: &[PathElement<'_>]) -> Result<()> {
        let length = elements.len();
        ensure!(
            length <= PATH_ELEMENTS,
            InvalidArgument,
            "the path has {length} elements, and the limit is {PATH_ELEMENTS}"
        );
        for element in elements {
            match *element {
                PathElement::Text(text) => check_text("path element", text, NAME_BYTES)?,
                PathElement::Integer(value) => ensure!(
                    (i64::MIN.into()..=u64::MAX.into()).contains(&value),
                    InvalidArgument,
                    "the path element {value} does not fit in 64 bits"
                ),
            }
        }
        Ok(())
    }

    /// For a path that is only compared and shown.
    pub(crate) fn unchecked(elements: &[PathElement<'_>]) -> Self {
        let own = |element: &PathElement| match *element {
            PathElement::Text(text) => Element::Text(text.to_owned()),
            PathElement::Integer(value) => Element::Integer(value),
        };
        let path = Self { step: None, elements: elements.iter().map(own).collect() };
        let step = path.integers().next();
        Self { step, ..path }
    }

    /// The elements, as [`Derivation`](crate::rng::Derivation) takes them.
    pub fn elements(&self) -> Vec<PathElement<'_>> {
        let elements = self.elements.iter().map(|element| match element {
            Element::Text(text) => PathElement::Text(text),
            &Element::Integer(value) => PathElement::Integer(value),
        });
        elements.collect()
    }

    /// The first integer.
    pub fn step(&self) -> Option<i128> {
        self.step
    }

    pub(crate) fn texts(&self) -> impl Iterator<Item = &str> {
        self.elements.iter().filter_map(|element| match element {
            Element::Integer(_) => None,
            Element::Text(text) => Some(text.as_str()),
        })
    }

    pub(crate) fn integers(&self) -> impl Iterator<Item = i128> {
        self.elements.iter().filter_map(|element| match element {
            &Element::Integer(value) => Some(value),
            Element::Text(_) => None,
        })
    }
}

impl fmt::Display for ScopePath {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let elements = self.elements.iter().format_with(", ", |element, write| match element {
            Element::Text(text) => write(&format_args!("{text:?}")),
            Element::Integer(value) => write(value),
        });
        write!(f, "({elements})")
    }
}
