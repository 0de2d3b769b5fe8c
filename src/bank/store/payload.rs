//! A commit's changes as bytes, for the journal and for etcd.

use bytes::Bytes;
use prost::Message;
use prost::encoding::{WireType, encode_key, encode_varint};

use crate::bank::machine::Changes;

#[derive(Message)]
pub struct Payload {
    #[prost(message, repeated, tag = "1")]
    changes: Vec<Change>,
}

#[derive(Message)]
struct Change {
    #[prost(bytes = "bytes", tag = "1")]
    key: Bytes,
    #[prost(bytes = "bytes", optional, tag = "2")]
    value: Option<Bytes>,
}

impl Payload {
    pub fn new<'a>(changes: impl IntoIterator<Item = (&'a Bytes, &'a Option<Bytes>)>) -> Self {
        let change = |(key, value): (&Bytes, &Option<Bytes>)| Change {
            key: key.clone(),
            value: value.clone(),
        };
        Self { changes: changes.into_iter().map(change).collect() }
    }

    /// The length that `changes` have as a payload.
    pub fn length(changes: &Changes) -> usize {
        changes.iter().map(|(key, value)| field_length(change_length(key, value))).sum()
    }

    /// What `new(changes)` encodes to. Every reservation passes here, so this makes no copy first.
    pub fn encoded(changes: &Changes, length: usize) -> Vec<u8> {
        let mut out = Vec::with_capacity(length);
        for (key, value) in changes {
            put_header(1, change_length(key, value), &mut out);
            for (tag, bytes) in (1..).zip([key].into_iter().chain(value)) {
                put_header(tag, bytes.len(), &mut out);
                out.extend_from_slice(bytes);
            }
        }
        out
    }

    pub fn into_changes(self) -> impl Iterator<Item = (Bytes, Option<Bytes>)> {
        self.changes.into_iter().map(|it| (it.key, it.value))
    }
}

fn change_length(key: &Bytes, value: &Option<Bytes>) -> usize {
    field_length(key.len()) + value.as_ref().map_or(0, |it| field_length(it.len()))
}

fn field_length(contents: usize) -> usize {
    1 + prost::length_delimiter_len(contents) + contents
}

fn put_header(tag: u32, length: usize, out: &mut Vec<u8>) {
    encode_key(tag, WireType::LengthDelimited, out);
    encode_varint(length as u64, out);
}

#[test]
fn the_quick_encoding_is_prosts() {
    let values = [None, Some(Bytes::new()), Some(vec![7; 20_000].into())];
    let changes: Changes = (1..).map(|it| vec![1; 70 * it].into()).zip(values).collect();
    let (expected, length) = (Payload::new(&changes).encode_to_vec(), Payload::length(&changes));
    assert_eq!((length, Payload::encoded(&changes, length)), (expected.len(), expected));
}
