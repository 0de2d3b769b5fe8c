//! Following gRPC's framing: each message is a flag byte, a big-endian length and that many bytes.

pub const HEADER_BYTES: usize = 5;

#[derive(Default)]
pub struct Framing {
    header: [u8; HEADER_BYTES],
    header_filled: usize,
    payload_left: usize,
}

impl Framing {
    /// Takes the next bytes of the stream, and returns the greatest length that they announce.
    pub fn advance(&mut self, mut bytes: &[u8]) -> usize {
        let mut longest = 0;
        loop {
            let skipped = self.payload_left.min(bytes.len());
            self.payload_left -= skipped;
            let Some((&byte, rest)) = bytes[skipped..].split_first() else { return longest };
            bytes = rest;
            self.header[self.header_filled] = byte;
            self.header_filled = (self.header_filled + 1) % HEADER_BYTES;
            if self.header_filled == 0 {
                self.payload_left = length_in(self.header);
                longest = longest.max(self.payload_left);
            }
        }
    }

    /// How much of an unfinished message has come, if there is one.
    pub fn partial_bytes(&self) -> Option<usize> {
        match (self.header_filled, self.payload_left) {
            (0, 0) => None,
            (0, left) => Some(length_in(self.header) - left),
            _ => Some(0),
        }
    }
}

/// The first message of a stream that starts with `bytes`, if it is all there.
pub fn first_message(bytes: &[u8]) -> Option<&[u8]> {
    let (header, rest) = bytes.split_first_chunk()?;
    rest.get(..length_in(*header))
}

fn length_in([_compressed, length @ ..]: [u8; HEADER_BYTES]) -> usize {
    u32::from_be_bytes(length) as usize
}
