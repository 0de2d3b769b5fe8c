//! Protobuf for gRPC, suited to messages of a few dozen bytes.

use std::marker::PhantomData;

use bytes::Buf;
use prost::Message;
use tonic::Status;
use tonic::codec::{BufferSettings, Codec, DecodeBuf, Decoder};
use tonic_prost::ProstEncoder;

/// tonic would give every call two buffers of 8 KiB. These grow for a message that needs more.
const BUFFER_BYTES: usize = 256;
/// A stream's messages that are ready together are sent together, up to this size.
const FRAME_BYTES: usize = 32 << 10;

pub struct SmallCodec<Sent, Received>(PhantomData<(Sent, Received)>);

impl<S, R> Default for SmallCodec<S, R> {
    fn default() -> Self {
        Self(PhantomData)
    }
}

impl<S: Message + 'static, R: Message + Default + 'static> Codec for SmallCodec<S, R> {
    type Encode = S;
    type Decode = R;
    type Encoder = ProstEncoder<S>;
    type Decoder = Self;

    fn encoder(&mut self) -> ProstEncoder<S> {
        ProstEncoder::new(self.buffer_settings())
    }

    fn decoder(&mut self) -> Self {
        Self::default()
    }
}

impl<S, R: Message + Default> Decoder for SmallCodec<S, R> {
    type Item = R;
    type Error = Status;

    fn decode(&mut self, buffer: &mut DecodeBuf<'_>) -> Result<Option<R>, Status> {
        // Stepping through the buffer itself, a field at a time, is far slower.
        let message = R::decode(buffer.copy_to_bytes(buffer.remaining()));
        message.map(Some).map_err(|cause| Status::internal(cause.to_string()))
    }

    fn buffer_settings(&self) -> BufferSettings {
        BufferSettings::new(BUFFER_BYTES, FRAME_BYTES)
    }
}
