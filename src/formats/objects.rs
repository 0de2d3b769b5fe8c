//! Python values as inert data, whether they came from a pickle or from JSON.
//!
//! Objects live in one table and refer to each other by index. So sharing costs nothing, cycles
//! are harmless, and no depth of nesting can overflow the stack when the table is dropped.

use crate::base::error::{Result, ensure, error};
use crate::base::limits::{STATE_FILE_DEPTH, STATE_FILE_MEMORY, STATE_FILE_STATES};

#[derive(Clone, Copy, Debug)]
pub enum Value {
    None,
    Int(i64),
    Float(f64),
    Object(usize),
}

#[derive(Debug)]
pub enum Object {
    /// An integer from 2^63 up to 2^128 - 1.
    Wide(Box<u128>),
    Text(String),
    Bytes(Vec<u8>),
    /// A list, a tuple or a set.
    Sequence(Vec<Value>),
    /// Keys and values in turn.
    Dict(Vec<Value>),
    /// The dotted name of a class or a function.
    Global(String),
    Call(Box<Call>),
    /// A reference to something stored outside the pickle.
    Persistent(Value),
    /// Too large, or of a kind that no random state has.
    Skipped,
}

/// A call that unpickling would have made, and what it would then have done with the result.
#[derive(Debug)]
pub struct Call {
    pub callee: Value,
    pub arguments: Value,
    pub state: Value,
    pub items: Vec<Value>,
    pub entries: Vec<Value>,
}

#[derive(Debug, Default)]
pub struct Objects {
    table: Vec<Object>,
    charged_bytes: usize,
}

impl Objects {
    /// Counts memory toward the limit for one file.
    pub fn charge(&mut self, bytes: usize) -> Result<()> {
        self.charged_bytes += bytes;
        (self.charged_bytes <= STATE_FILE_MEMORY).then_some(()).ok_or_else(|| {
            error!(InvalidArgument, "its objects pass the limit of {STATE_FILE_MEMORY} bytes")
        })
    }

    /// The values in a container are not charged for here, but as they are read.
    pub fn add(&mut self, object: Object) -> Result<Value> {
        let owned = match &object {
            Object::Text(text) | Object::Global(text) => text.len(),
            Object::Bytes(bytes) => bytes.len(),
            Object::Call(_) => size_of::<Call>(),
            _ => 0,
        };
        self.charge(2 * size_of::<Object>() + owned)?;
        self.table.push(object);
        Ok(Value::Object(self.table.len() - 1))
    }

    pub fn add_unsigned(&mut self, value: u128) -> Result<Value> {
        value.try_into().map(Value::Int).or_else(|_| self.add(Object::Wide(value.into())))
    }

    pub fn get_mut(&mut self, value: Value) -> Option<&mut Object> {
        let Value::Object(index) = value else { return None };
        Some(&mut self.table[index])
    }

    pub fn node(&self, value: Value) -> Node<'_> {
        Node { objects: self, value }
    }

    pub fn nodes(&self) -> impl Iterator<Item = Node<'_>> {
        (0..self.table.len()).map(|index| self.node(Value::Object(index)))
    }
}

/// A value, ready to be looked into. What is not there reads as Python's `None`.
#[derive(Clone, Copy)]
pub struct Node<'a> {
    objects: &'a Objects,
    pub value: Value,
}

impl<'a> Node<'a> {
    pub fn object(self) -> Option<&'a Object> {
        let Value::Object(index) = self.value else { return None };
        Some(&self.objects.table[index])
    }

    pub fn is_none(self) -> bool {
        matches!(self.value, Value::None)
    }

    /// An integer that fits in `T`. `False` and `True` are 0 and 1.
    pub fn integer<T: TryFrom<i64> + TryFrom<u128>>(self) -> Option<T> {
        match (self.value, self.object()) {
            (Value::Int(small), _) => small.try_into().ok(),
            (_, Some(Object::Wide(wide))) => (**wide).try_into().ok(),
            _ => None,
        }
    }

    pub fn float(self) -> Option<f64> {
        match self.value {
            Value::Float(float) => Some(float),
            Value::Int(whole) => Some(whole as f64),
            _ => None,
        }
    }

    pub fn text(self) -> Option<&'a str> {
        let Object::Text(text) = self.object()? else { return None };
        Some(text)
    }

    pub fn global(self) -> Option<&'a str> {
        let Object::Global(name) = self.object()? else { return None };
        Some(name)
    }

    /// Protocol 2 has no bytes, and spells them as a call that encodes text.
    pub fn bytes(self) -> Option<Vec<u8>> {
        if let Object::Bytes(bytes) = self.object()? {
            return Some(bytes.clone());
        }
        let latin1 = self.arguments().at(0).text().filter(|_| self.calls("_codecs.encode"))?;
        latin1.chars().map(|letter| letter.try_into().ok()).collect()
    }

    pub fn is_sequence(self) -> bool {
        matches!(self.object(), Some(Object::Sequence(_)))
    }

    pub fn items(self) -> impl ExactSizeIterator<Item = Self> {
        self.item_values().iter().map(move |&value| self.objects.node(value))
    }

    pub fn at(self, index: usize) -> Self {
        self.objects.node(self.item_values().get(index).copied().unwrap_or(Value::None))
    }

    /// The items of a sequence, if they are all integers that fit in `T`.
    pub fn integers<T: TryFrom<i64> + TryFrom<u128>>(self) -> Option<Vec<T>> {
        self.is_sequence().then(|| self.items().map(Self::integer).collect())?
    }

    pub fn entries(self) -> impl DoubleEndedIterator<Item = (Self, Self)> {
        let values: &[Value] = match self.object() {
            Some(Object::Dict(entries)) => entries,
            Some(Object::Call(call)) => &call.entries,
            _ => &[],
        };
        let node = move |value| self.objects.node(value);
        values.as_chunks().0.iter().map(move |&[key, value]| (node(key), node(value)))
    }

    /// As in Python, the last of equal keys wins.
    pub fn get(self, key: &str) -> Self {
        let found = self.entries().rfind(|(own, _)| own.text() == Some(key));
        found.map_or(self.objects.node(Value::None), |(_, value)| value)
    }

    /// The name of what a call calls.
    pub fn callee(self) -> Option<&'a str> {
        self.of_call(|call| call.callee).global()
    }

    pub fn calls(self, name: &str) -> bool {
        self.callee() == Some(name)
    }

    pub fn arguments(self) -> Self {
        self.of_call(|call| call.arguments)
    }

    /// What `__setstate__` would have been given.
    pub fn state(self) -> Self {
        self.of_call(|call| call.state)
    }

    pub fn persistent_id(self) -> Option<Self> {
        let &Object::Persistent(id) = self.object()? else { return None };
        Some(self.objects.node(id))
    }

    fn item_values(self) -> &'a [Value] {
        match self.object() {
            Some(Object::Sequence(items)) => items,
            Some(Object::Call(call)) => &call.items,
            _ => &[],
        }
    }

    fn of_call(self, field: impl Fn(&Call) -> Value) -> Self {
        self.objects.node(match self.object() {
            Some(Object::Call(call)) => field(call),
            _ => Value::None,
        })
    }
}

pub fn check_depth(depth: usize) -> Result<()> {
    let limit = STATE_FILE_DEPTH;
    ensure!(depth <= limit, InvalidArgument, "its objects are nested past the limit of {limit}");
    Ok(())
}

pub fn check_state_count(count: usize) -> Result<()> {
    let limit = STATE_FILE_STATES;
    ensure!(count <= limit, InvalidArgument, "it holds more than the limit of {limit} states");
    Ok(())
}

/// A part of a state that has to be there, with the right type.
pub fn field<T>(found: Option<T>, name: &str) -> Result<T> {
    found.ok_or_else(|| error!(InvalidArgument, "its {name} is missing, malformed or out of range"))
}
