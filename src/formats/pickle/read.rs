//! The pickle machine, with every call recorded instead of made.

use std::collections::HashMap;
use std::io::{self, BufRead, Read};

use super::op;
use crate::base::error::{Error, Result, ensure, error};
use crate::base::limits::STATE_TEXT_BYTES;
use crate::formats::checkpoint::{SNAPSHOT_START, TEXT_START};
use crate::formats::objects::{Call, Object, Objects, Value};

/// Longer strings are skipped, so that a model's weights beside a state take no memory.
const KEPT_BYTES: u64 = 1 << 16;
const NAME_BYTES: u64 = 1024;

/// Reads one pickle into `objects`, and leaves `input` just past it.
pub fn read(input: &mut dyn BufRead, objects: &mut Objects) -> Result<Value> {
    let mut machine =
        Machine { input, objects, stack: Vec::new(), marks: Vec::new(), memo: HashMap::new() };
    loop {
        machine.objects.charge(size_of::<Value>())?;
        match machine.array()? {
            [op::STOP] => return machine.pop(),
            [opcode] => machine.step(opcode)?,
        }
    }
}

struct Machine<'a> {
    input: &'a mut dyn BufRead,
    objects: &'a mut Objects,
    stack: Vec<Value>,
    /// The height of the stack at each open mark.
    marks: Vec<usize>,
    memo: HashMap<u64, Value>,
}

impl Machine<'_> {
    fn step(&mut self, opcode: u8) -> Result<()> {
        match opcode {
            op::PROTO => {
                let version = self.unsigned(1)?;
                ensure!(version <= 5, InvalidArgument, "pickle protocol {version} is unknown");
            }
            op::FRAME => _ = self.unsigned(8)?,
            op::MARK => self.marks.push(self.stack.len()),
            op::POP => _ = self.pop()?,
            op::POP_MARK => _ = self.pop_to_mark()?,
            op::BINPUT => self.unsigned(1).and_then(|index| self.remember(index))?,
            op::LONG_BINPUT => self.unsigned(4).and_then(|index| self.remember(index))?,
            op::MEMOIZE => self.remember(self.memo.len() as u64)?,
            op::APPEND => self.pop_last(1).and_then(|items| self.append(items))?,
            op::APPENDS | op::ADDITEMS => self.pop_to_mark().and_then(|it| self.append(it))?,
            op::SETITEM => self.pop_last(2).and_then(|entries| self.insert(entries))?,
            op::SETITEMS => self.pop_to_mark().and_then(|entries| self.insert(entries))?,
            op::BUILD => match (self.pop()?, self.top_mut()?) {
                (state, Some(Object::Call(call))) => call.state = state,
                _ => return Err(malformed("it sets the state of something that has none")),
            },
            _ => {
                let value = self.value(opcode)?;
                self.stack.push(value);
            }
        }
        Ok(())
    }

    /// For the opcodes that push a value.
    fn value(&mut self, opcode: u8) -> Result<Value> {
        let object = match opcode {
            op::NONE => return Ok(Value::None),
            op::NEWFALSE => return Ok(Value::Int(0)),
            op::NEWTRUE => return Ok(Value::Int(1)),
            op::BININT1 => return Ok(Value::Int(self.unsigned(1)? as i64)),
            op::BININT2 => return Ok(Value::Int(self.unsigned(2)? as i64)),
            op::BININT => return Ok(Value::Int(i32::from_le_bytes(self.array()?).into())),
            op::BINFLOAT => return Ok(Value::Float(f64::from_be_bytes(self.array()?))),
            op::LONG1 => return self.long(1),
            op::LONG4 => return self.long(4),
            op::BINGET => return self.recall(1),
            op::LONG_BINGET => return self.recall(4),

            op::SHORT_BINUNICODE | op::SHORT_BINSTRING => self.string(1, text)?,
            op::BINUNICODE | op::BINSTRING => self.string(4, text)?,
            op::BINUNICODE8 => self.string(8, text)?,
            op::SHORT_BINBYTES => self.string(1, Object::Bytes)?,
            op::BINBYTES => self.string(4, Object::Bytes)?,
            op::BINBYTES8 | op::BYTEARRAY8 => self.string(8, Object::Bytes)?,

            op::EMPTY_TUPLE | op::EMPTY_LIST | op::EMPTY_SET => Object::Sequence(Vec::new()),
            op::TUPLE1..=op::TUPLE3 => Object::Sequence(self.pop_last(1 + opcode - op::TUPLE1)?),
            op::TUPLE | op::FROZENSET => Object::Sequence(self.pop_to_mark()?),
            op::EMPTY_DICT => Object::Dict(Vec::new()),

            op::GLOBAL => Object::Global(format!("{}.{}", self.line()?, self.line()?)),
            op::STACK_GLOBAL => {
                let parts = self.pop_last(2)?;
                let [module, name] = [0, 1].map(|i| self.objects.node(parts[i]).text());
                let (module, name) =
                    module.zip(name).ok_or_else(|| malformed("a name is no text"))?;
                Object::Global(format!("{module}.{name}"))
            }
            op::REDUCE | op::NEWOBJ => call(&self.pop_last(2)?),
            op::NEWOBJ_EX => call(&self.pop_last(3)?),
            op::BINPERSID => Object::Persistent(self.pop()?),
            _ => return Err(malformed(&format!("the opcode {opcode:#04x} is not supported"))),
        };
        self.objects.add(object)
    }

    fn append(&mut self, more: Vec<Value>) -> Result<()> {
        match self.top_mut()? {
            Some(Object::Sequence(items)) => items.extend(more),
            Some(Object::Call(call)) => call.items.extend(more),
            _ => return Err(malformed("it appends to something that is no list")),
        }
        Ok(())
    }

    fn insert(&mut self, more: Vec<Value>) -> Result<()> {
        match self.top_mut()? {
            _ if more.len() % 2 == 1 => return Err(malformed("a key has no value")),
            Some(Object::Dict(entries)) => entries.extend(more),
            Some(Object::Call(call)) => call.entries.extend(more),
            _ => return Err(malformed("it sets an item of something that is no dict")),
        }
        Ok(())
    }

    fn remember(&mut self, index: u64) -> Result<()> {
        self.objects.charge(size_of::<(u64, Value)>())?;
        self.memo.insert(index, self.top()?);
        Ok(())
    }

    fn recall(&mut self, width: usize) -> Result<Value> {
        let index = self.unsigned(width)?;
        self.memo.get(&index).copied().ok_or_else(|| malformed("it recalls what it never stored"))
    }

    /// What lies under an open mark is out of reach.
    fn start_of_last(&self, count: u8) -> Result<usize> {
        let start = self.stack.len().checked_sub(count.into());
        (start.filter(|start| start >= self.marks.last().unwrap_or(&0)))
            .ok_or_else(|| malformed("its stack runs out"))
    }

    fn top(&self) -> Result<Value> {
        Ok(self.stack[self.start_of_last(1)?])
    }

    fn top_mut(&mut self) -> Result<Option<&mut Object>> {
        Ok(self.objects.get_mut(self.top()?))
    }

    fn pop(&mut self) -> Result<Value> {
        Ok(self.stack.remove(self.start_of_last(1)?))
    }

    fn pop_last(&mut self, count: u8) -> Result<Vec<Value>> {
        Ok(self.stack.split_off(self.start_of_last(count)?))
    }

    fn pop_to_mark(&mut self) -> Result<Vec<Value>> {
        let start = self.marks.pop().ok_or_else(|| malformed("a mark is missing"))?;
        Ok(self.stack.split_off(start))
    }

    fn array<const N: usize>(&mut self) -> Result<[u8; N]> {
        let mut bytes = [0; N];
        self.input.read_exact(&mut bytes).map_err(unreadable)?;
        Ok(bytes)
    }

    fn unsigned(&mut self, width: usize) -> Result<u64> {
        let mut bytes = [0; 8];
        self.input.read_exact(&mut bytes[..width]).map_err(unreadable)?;
        Ok(u64::from_le_bytes(bytes))
    }

    /// What `make` makes of bytes that follow their length, unless they are skipped.
    fn string(&mut self, width: usize, make: fn(Vec<u8>) -> Object) -> Result<Object> {
        let length = self.unsigned(width)?;
        let mut bytes = vec![0; length.min(KEPT_BYTES) as usize];
        self.input.read_exact(&mut bytes).map_err(unreadable)?;
        // If the input ends first, so does the search for the next opcode.
        let mut rest = self.input.take(length - bytes.len() as u64);
        let is_ours =
            [SNAPSHOT_START, TEXT_START].iter().any(|it| bytes.starts_with(it.as_bytes()));
        if length > if is_ours { STATE_TEXT_BYTES } else { KEPT_BYTES } {
            io::copy(&mut rest, &mut io::sink()).map_err(unreadable)?;
            return Ok(Object::Skipped);
        }
        rest.read_to_end(&mut bytes).map_err(unreadable)?;
        Ok(make(bytes))
    }

    /// Little-endian two's complement.
    fn long(&mut self, width: usize) -> Result<Value> {
        let Object::Bytes(digits) = self.string(width, Object::Bytes)? else {
            return self.objects.add(Object::Skipped);
        };
        let extension = if digits.last().is_some_and(|&top| top >= 0x80) { 0xff } else { 0 };
        let bits = std::array::from_fn(|i| digits.get(i).copied().unwrap_or(extension));
        let fits = digits.iter().skip(bits.len()).all(|&digit| digit == extension);
        match (fits, extension, i64::try_from(i128::from_le_bytes(bits))) {
            (true, 0, _) => self.objects.add_unsigned(u128::from_le_bytes(bits)),
            (true, _, Ok(negative @ ..0)) => Ok(Value::Int(negative)),
            _ => self.objects.add(Object::Skipped),
        }
    }

    fn line(&mut self) -> Result<String> {
        let mut line = Vec::new();
        self.input.take(NAME_BYTES).read_until(b'\n', &mut line).map_err(unreadable)?;
        let name = line.strip_suffix(b"\n").ok_or_else(|| malformed("a name is cut short"))?;
        Ok(String::from_utf8_lossy(name).into_owned())
    }
}

/// Python allows lone surrogates in a string, and Python 2 any bytes.
fn text(bytes: Vec<u8>) -> Object {
    String::from_utf8(bytes).map_or_else(|it| Object::Bytes(it.into_bytes()), Object::Text)
}

fn call(parts: &[Value]) -> Object {
    let (callee, arguments, state) = (parts[0], parts[1], Value::None);
    let (items, entries) = Default::default();
    Object::Call(Box::new(Call { callee, arguments, state, items, entries }))
}

fn malformed(cause: &str) -> Error {
    error!(InvalidArgument, "the pickle is malformed: {cause}")
}

fn unreadable(cause: io::Error) -> Error {
    match cause.kind() {
        io::ErrorKind::UnexpectedEof => error!(InvalidArgument, "the pickle is truncated"),
        _ => error!(InvalidArgument, "the pickle cannot be read: {cause}"),
    }
}
