//! A snapshot file travels in pieces, since gRPC bounds the size of a message.

use std::{iter, mem};

use bytes::Bytes;
use futures_util::{Stream, stream};
use tonic::{Status, Streaming};

use super::{Request, pb};
use crate::base::error::{Result, error};
use crate::base::limits::SNAPSHOT_FILE_BYTES;

const PIECE_BYTES: usize = 1 << 20;

/// A request that brings a file. Its other fields are read from the first message.
pub trait Upload: Default {
    fn data(&mut self) -> &mut Bytes;
}

impl Upload for pb::ImportSnapshotRequest {
    fn data(&mut self) -> &mut Bytes {
        &mut self.data
    }
}

impl Upload for pb::ResumeRequest {
    fn data(&mut self) -> &mut Bytes {
        &mut self.data
    }
}

/// Cuts a file into pieces without copying it.
pub fn pieces(file: Bytes) -> impl Iterator<Item = Bytes> {
    let length = file.len();
    (0..length).step_by(PIECE_BYTES).map(move |at| file.slice(at..length.min(at + PIECE_BYTES)))
}

/// The messages for a request that holds its whole file.
pub fn split_upload<U: Upload>(mut request: U) -> impl Stream<Item = U> {
    let rest = pieces(mem::take(request.data())).map(|piece| {
        let mut message = U::default();
        *message.data() = piece;
        message
    });
    stream::iter(iter::once(request).chain(rest).collect::<Vec<_>>())
}

/// The request without its data, and the file. `admit` may refuse the run before the file is read.
pub async fn join_upload<U: Upload + Request>(
    mut messages: Streaming<U>,
    admit: impl FnOnce(&str) -> Result<()>,
) -> Result<(U, Vec<u8>), Status> {
    let mut request = messages.message().await?.unwrap_or_default();
    admit(request.run())?;
    let mut file = Vec::from(mem::take(request.data()));
    while let Some(mut message) = messages.message().await? {
        if file.len() + message.data().len() > SNAPSHOT_FILE_BYTES {
            let limit = SNAPSHOT_FILE_BYTES;
            let cause =
                error!(LimitExceeded, "the snapshot file is over the limit of {limit} bytes");
            return Err(cause.into());
        }
        file.extend_from_slice(message.data());
    }
    Ok((request, file))
}
