//! Passes a call on to the owner of its run, byte for byte. A reservation stream may name another
//! run in each message, so it is relayed by its service instead.

use std::sync::Arc;

use bytes::{Bytes, BytesMut};
use futures_util::{StreamExt, stream};
use http_body::Frame;
use http_body_util::{BodyExt, BodyStream, StreamBody};
use prost::Message;
use tonic::Status;
use tonic::body::Body;

use super::framing::first_message;
use super::{Request, Response, Routes};
use crate::server::hosts::{Hosts, Place};
use crate::server::origin::Origin;

/// What every request about a run starts with.
#[derive(Message)]
struct Addressed {
    #[prost(string, tag = "1")]
    run: String,
}

pub async fn forward(
    hosts: Arc<dyn Hosts>,
    routes: Arc<Routes>,
    request: Request,
) -> Result<Response, Status> {
    let (head, mut body) = request.into_parts();
    let start = read_first_message(&mut body).await?;
    let addressed = first_message(&start).and_then(|message| Addressed::decode(message).ok());
    let whole = stream::iter([Ok(Frame::data(start))]).chain(BodyStream::new(body));
    let request = Request::from_parts(head, Body::new(StreamBody::new(whole)));
    let origin = Origin::of(request.extensions()).clone();
    // If it names no run, the service says what is wrong with it.
    if let Some(Addressed { run }) = addressed
        && let Place::At(owner) = hosts.locate_for(&origin, &run).await?
    {
        return Ok(owner.pass_on(request, &origin).await?);
    }
    let Ok(response) = routes.call(request).await;
    Ok(response)
}

/// Reads at least that far, unless the body ends first.
async fn read_first_message(body: &mut Body) -> Result<Bytes, Status> {
    let mut start = BytesMut::new();
    while first_message(&start).is_none()
        && let Some(frame) = body.frame().await
    {
        start.extend_from_slice(&frame?.into_data().unwrap_or_default());
    }
    Ok(start.freeze())
}
