//! Writing the few pickles that we export, in protocol 2.

use super::op;

/// Each method pushes one value. Those that take a closure build it from what the closure pushes.
pub struct Writer {
    bytes: Vec<u8>,
}

impl Writer {
    pub fn pickle(value: impl FnOnce(&mut Self) -> &mut Self) -> Vec<u8> {
        let mut writer = Self { bytes: vec![op::PROTO, 2] };
        value(&mut writer).put(&[op::STOP]);
        writer.bytes
    }

    pub fn integer(&mut self, value: impl Into<i128>) -> &mut Self {
        let value = value.into();
        match (u8::try_from(value), i32::try_from(value)) {
            (Ok(byte), _) => self.put(&[op::BININT1, byte]),
            (_, Ok(int)) => self.put(&[op::BININT]).put(&int.to_le_bytes()),
            _ => self.put(&[op::LONG1, 16]).put(&value.to_le_bytes()),
        }
    }

    pub fn boolean(&mut self, value: bool) -> &mut Self {
        self.put(&[if value { op::NEWTRUE } else { op::NEWFALSE }])
    }

    pub fn text(&mut self, text: &str) -> &mut Self {
        self.put(&[op::BINUNICODE]).put(&(text.len() as u32).to_le_bytes()).put(text.as_bytes())
    }

    pub fn global(&mut self, dotted_name: &str) -> &mut Self {
        let (module, name) = dotted_name.rsplit_once('.').expect("a name has its module");
        self.put(&[op::GLOBAL]).put(format!("{module}\n{name}\n").as_bytes())
    }

    pub fn tuple(&mut self, items: impl FnOnce(&mut Self) -> &mut Self) -> &mut Self {
        items(self.put(&[op::MARK])).put(&[op::TUPLE])
    }

    pub fn list<T>(
        &mut self,
        items: impl IntoIterator<Item = T>,
        item: impl Fn(&mut Self, T) -> &mut Self,
    ) -> &mut Self {
        items.into_iter().fold(self.put(&[op::EMPTY_LIST, op::MARK]), item).put(&[op::APPENDS])
    }

    pub fn call(
        &mut self,
        callee: &str,
        arguments: impl FnOnce(&mut Self) -> &mut Self,
    ) -> &mut Self {
        self.global(callee).tuple(arguments).put(&[op::REDUCE])
    }

    /// A new instance, whose `__setstate__` is given a tuple of these fields.
    pub fn instance(
        &mut self,
        class: &str,
        fields: impl FnOnce(&mut Self) -> &mut Self,
    ) -> &mut Self {
        self.global(class).put(&[op::EMPTY_TUPLE, op::NEWOBJ]).tuple(fields).put(&[op::BUILD])
    }

    pub fn persistent_id(&mut self, fields: impl FnOnce(&mut Self) -> &mut Self) -> &mut Self {
        self.tuple(fields).put(&[op::BINPERSID])
    }

    fn put(&mut self, bytes: &[u8]) -> &mut Self {
        self.bytes.extend_from_slice(bytes);
        self
    }
}
