//! A record is stored under its table's letter and its row key. The parts of a row key are
//! NUL-terminated texts and big-endian numbers, so that row keys sort as their parts do.

use bytes::{Buf, Bytes};
use itertools::{Either, Itertools};
use smallvec::SmallVec;

use super::records::Record;
use crate::base::error::{Error, Result, error};
use crate::model::{Device, GeneratorKind, ScopePath};
use crate::rng::PathElement;

const DEVICE: &str = "d";
const NAMED: &str = "n";
// What comes next in a scope's path, numbered in the order that paths sort in.
const END: u8 = 0;
const INTEGER: u8 = 1;
const TEXT: u8 = 2;

#[derive(Clone, Default, PartialEq)]
pub struct RowKey {
    bytes: Buffer,
    /// The rows of a named history lie in the table with the capital letter.
    is_in_history: bool,
}

/// A reservation makes two dozen of these, nearly always short enough for the stack.
pub type Buffer = SmallVec<[u8; INLINE_BYTES]>;
const INLINE_BYTES: usize = 96;

impl RowKey {
    pub fn run(name: &str) -> Self {
        Self::default().text(name)
    }

    /// Where a run keeps the audit of a history. That of history 0 lies right under its name.
    pub fn history(&self, id: u64) -> Self {
        if id == 0 { self.clone() } else { Self { is_in_history: true, ..self.number(id) } }
    }

    pub fn text(&self, text: &str) -> Self {
        self.with(concat([&self.bytes, text.as_bytes(), b"\0"]))
    }

    /// A last part with no terminator, so that a prefix of the text is a prefix of the row key.
    pub fn tail(&self, text: &str) -> Self {
        self.with(concat([&self.bytes, text.as_bytes()]))
    }

    pub fn number(&self, number: impl Into<u64>) -> Self {
        self.with(concat([&self.bytes, &number.into().to_be_bytes()]))
    }

    pub fn generator(&self, kind: &GeneratorKind) -> Self {
        match kind {
            GeneratorKind::Named(name) => self.text(NAMED).text(name),
            GeneratorKind::Device(device) => self
                .devices()
                .text(device.node())
                .text(device.device_type())
                .number(device.index().unsigned_abs()),
        }
    }

    /// What the row keys of all scopes of a step start with.
    pub fn step(&self, step: Option<i128>) -> Self {
        self.clone().scope_element(step.map(PathElement::Integer))
    }

    /// Its step and then its elements, each behind a tag, so that keys sort as `ScopePath`s do.
    pub fn scope(&self, scope: &ScopePath) -> Self {
        let elements = scope.elements().into_iter().map(Some).chain([None]);
        elements.fold(self.step(scope.step()), Self::scope_element)
    }

    fn scope_element(mut self, element: Option<PathElement>) -> Self {
        match element {
            None => self.bytes.push(END),
            // Nine bytes hold the range of both i64 and u64, once it starts at 0.
            Some(PathElement::Integer(value)) => {
                self.bytes.push(INTEGER);
                self.bytes.extend_from_slice(&(value - i128::from(i64::MIN)).to_be_bytes()[7..]);
            }
            Some(PathElement::Text(text)) => {
                self.bytes.extend([&[TEXT], text.as_bytes(), b"\0"].concat())
            }
        }
        self
    }

    pub fn as_bytes(&self) -> &[u8] {
        &self.bytes
    }

    /// The whole row key of what a scan under this one found.
    pub fn join(&self, rest: &Rest) -> Self {
        self.with(concat([&self.bytes, rest.as_bytes()]))
    }

    /// What the row keys of all device generators start with.
    pub fn devices(&self) -> Self {
        self.text(DEVICE)
    }

    pub fn in_table<R: Record>(&self) -> Buffer {
        let table = if self.is_in_history { R::TABLE.to_ascii_uppercase() } else { R::TABLE };
        concat([&[table], &self.bytes])
    }

    fn with(&self, bytes: Buffer) -> Self {
        Self { bytes, is_in_history: self.is_in_history }
    }
}

/// The least key that sorts after everything starting with `prefix`.
pub fn first_key_past(prefix: &[u8]) -> Vec<u8> {
    let last = prefix.iter().rposition(|&byte| byte < u8::MAX).expect("tables are ASCII letters");
    [&prefix[..last], &[prefix[last] + 1]].concat()
}

/// The start of a record's key, which it shares with its run's other records in that table.
pub fn table_and_run(key: &[u8]) -> &[u8] {
    key.split(|&byte| byte == 0).next().unwrap_or_default()
}

fn concat<const N: usize>(parts: [&[u8]; N]) -> Buffer {
    // SmallVec's own `extend_from_slice` makes two calls to copy each part.
    let (mut joined, mut length) = ([0; INLINE_BYTES], 0);
    for part in parts {
        let Some(room) = joined.get_mut(length..length + part.len()) else {
            return parts.concat().into();
        };
        room.copy_from_slice(part);
        length += part.len();
    }
    Buffer::from_buf_and_len(joined, length)
}

/// What a scan found of a row key beyond its prefix. Each method takes one part off the front.
#[derive(Clone)]
pub struct Rest(Bytes);

impl Rest {
    pub fn new(bytes: Bytes) -> Self {
        Self(bytes)
    }

    pub fn as_bytes(&self) -> &[u8] {
        &self.0
    }

    pub fn text(&mut self) -> Result<String> {
        let length = self.0.iter().position(|&byte| byte == 0).ok_or_else(malformed)?;
        let text = self.0.split_to(length);
        self.0.advance(1);
        Self(text).tail()
    }

    pub fn tail(self) -> Result<String> {
        String::from_utf8(self.0.into()).map_err(|_| malformed())
    }

    pub fn number(&mut self) -> Result<u64> {
        self.0.try_get_u64().map_err(|_| malformed())
    }

    pub fn generator(&mut self) -> Result<GeneratorKind> {
        match self.text()?.as_str() {
            NAMED => Ok(GeneratorKind::Named(self.text()?)),
            DEVICE => {
                let node = self.text()?;
                Ok(GeneratorKind::Device(self.device_on(&node)?))
            }
            _ => Err(malformed()),
        }
    }

    pub fn step(&mut self) -> Result<Option<i128>> {
        self.scope_element()?.map(|it| it.left().ok_or_else(malformed)).transpose()
    }

    pub fn scope(&mut self) -> Result<ScopePath> {
        self.step()?;
        let owned: Vec<_> =
            std::iter::from_fn(|| self.scope_element().transpose()).try_collect()?;
        let elements = owned.iter().map(|it| match it {
            Either::Left(value) => PathElement::Integer(*value),
            Either::Right(text) => PathElement::Text(text),
        });
        Ok(ScopePath::unchecked(&elements.collect_vec()))
    }

    fn scope_element(&mut self) -> Result<Option<Either<i128, String>>> {
        Ok(match self.0.try_get_u8() {
            Ok(END) => None,
            Ok(INTEGER) => {
                let high = i128::from(self.0.try_get_u8().map_err(|_| malformed())?);
                Some(Either::Left((high << 64) + i128::from(self.number()?) + i128::from(i64::MIN)))
            }
            Ok(TEXT) => Some(Either::Right(self.text()?)),
            _ => return Err(malformed()),
        })
    }

    /// A device whose node has already been taken off.
    pub fn device_on(&mut self, node: &str) -> Result<Device> {
        Device::new(&self.text()?, self.number()?.cast_signed())?.on_node(node)
    }
}

fn malformed() -> Error {
    error!(Storage, "the key of a stored record is malformed")
}
