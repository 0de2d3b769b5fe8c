//! What server and client share: the gRPC messages, their translation to the model, and TLS.

mod call;
mod codec;
mod connector;
mod convert;
mod draws;
mod endpoint;
mod jobs;
mod pieces;
mod reserve_stream;
mod status;
pub mod steps;
pub mod tls;

pub use call::{Reply, Request};
pub use connector::Connector;
pub use convert::{generator_id, required, system_time};
pub use endpoint::{DEFAULT_ADDRESS, Target};
pub use jobs::{path_elements, step};
pub use pieces::{join_upload, pieces, split_upload};
pub use reserve_stream::ReserveStream;
pub use status::{refusal_in, root_cause};

/// On `OpenSession`, names the method that the session is for, so that a refusal can name its role.
pub const PURPOSE_HEADER: &str = "seedbank-for";

#[allow(missing_docs, clippy::all)]
pub mod pb {
    pub use super::codec::SmallCodec as Codec;

    tonic::include_proto!("seedbank.v1");

    pub const DESCRIPTORS: &[u8] = tonic::include_file_descriptor_set!("descriptors");
}
