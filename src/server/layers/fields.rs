//! Counting a protobuf message's fields as its bytes go by. An empty entry is two bytes on the wire
//! and a hundred once decoded, so a limit on bytes alone would not bound memory.

#[derive(Default)]
pub struct FieldCounter {
    pub count: usize,
    expected: Expected,
    varint: u64,
    varint_bits: u32,
    to_skip: u64,
}

#[derive(Clone, Copy, Default)]
enum Expected {
    #[default]
    Tag,
    Number,
    Length,
}

impl FieldCounter {
    /// What is malformed is counted somehow, and left for the decoder to refuse.
    pub fn advance(&mut self, mut bytes: &[u8]) {
        loop {
            let skipped = self.to_skip.min(bytes.len() as u64);
            self.to_skip -= skipped;
            let Some((&byte, rest)) = bytes[skipped as usize..].split_first() else { return };
            bytes = rest;
            self.varint |= u64::from(byte & 0x7f).unbounded_shl(self.varint_bits);
            self.varint_bits = self.varint_bits.saturating_add(7);
            if byte < 0x80 {
                self.varint_bits = 0;
                let value = std::mem::take(&mut self.varint);
                self.count += usize::from(matches!(self.expected, Expected::Tag));
                (self.expected, self.to_skip) = match (self.expected, value & 7) {
                    (Expected::Tag, 0) => (Expected::Number, 0),
                    (Expected::Tag, 1) => (Expected::Tag, 8),
                    (Expected::Tag, 2) => (Expected::Length, 0),
                    (Expected::Tag, 5) => (Expected::Tag, 4),
                    (Expected::Length, _) => (Expected::Tag, value),
                    _ => (Expected::Tag, 0),
                };
            }
        }
    }
}
