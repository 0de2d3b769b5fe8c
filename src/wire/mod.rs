//! The gRPC messages, and their translation to and from the model for both server and client.

mod call;
mod convert;
mod draws;
mod jobs;
mod status;

pub use call::{Reply, Request};
pub use convert::{generator_id, required};
pub use jobs::path_elements;
pub use status::refusal_in;

#[allow(missing_docs, clippy::all)]
pub mod pb {
    tonic::include_proto!("seedbank.v1");

    pub const DESCRIPTORS: &[u8] = tonic::include_file_descriptor_set!("descriptors");
}

/// The size of the pieces that a snapshot file travels in.
const PIECE_BYTES: usize = 1 << 20;

/// Cuts a file into pieces without copying it.
pub fn pieces(file: bytes::Bytes) -> impl Iterator<Item = bytes::Bytes> {
    let length = file.len();
    (0..length).step_by(PIECE_BYTES).map(move |at| file.slice(at..length.min(at + PIECE_BYTES)))
}
