//! What a call passes through on the way to its service.
//!
//! The layers are plain functions. As tower services, each would box every call and its reply again.

mod authenticate;
mod bound;
mod fields;
mod forward;
mod framing;
mod observe;
mod routes;
#[cfg(test)]
mod tests;

use std::convert::Infallible;
use std::sync::Arc;

use bound::Holdings;
use bytes::Bytes;
use http_body_util::BodyExt;
use observe::Observed;
pub use routes::Routes;
use tonic::body::Body;
use tonic::{Code, Status};
use tracing::Instrument;

use super::credentials;
use super::hosts::Hosts;
use super::link::Link;
use super::methods::Method;
use super::metrics::Metrics;
use crate::base::error::{Result, error};
use crate::wire::refusal_in;

type Request = http::Request<Body>;
type Response = http::Response<Body>;
type Pending = tonic::codegen::BoxFuture<Response, Infallible>;

pub trait Frames: http_body::Body<Data = Bytes, Error = Status> + Unpin + Send + 'static {}
impl<B: http_body::Body<Data = Bytes, Error = Status> + Unpin + Send + 'static> Frames for B {}

#[derive(Clone)]
pub struct Stack {
    pub routes: Arc<Routes>,
    pub metrics: Arc<Metrics>,
    pub credentials: credentials::Current,
    pub cluster: Option<Arc<dyn Hosts>>,
}

impl Stack {
    pub fn answer<B: Frames>(
        &self,
        link: &Arc<Link>,
        request: http::Request<B>,
    ) -> impl Future<Output = http::Response<impl Frames + use<B>>> + use<B> {
        let method = Method::at(request.uri().path());
        let mut observed = Observed::start(self.metrics.clone(), method, link.peer);
        let admitted = self.admit(method, link, request);
        // Here and not in the service, so that a server that forwards the call watches as well.
        let watch = (method.is_collective && admitted.is_ok()).then(|| link.presence.watch());
        async move {
            let (holdings, response) = match admitted {
                Ok((holdings, pending)) => {
                    let Ok(response) = pending.instrument(observed.span.clone()).await;
                    (Some(holdings), blame_the_request(response))
                }
                Err(refusal) => (None, Status::from(refusal).into_http()),
            };
            drop(watch);
            observed.note(response.headers());
            response.map(|body| {
                body.map_frame(move |mut frame| {
                    if let Some(holdings) = &holdings {
                        frame = holdings.count_until_read(frame);
                    }
                    frame.trailers_ref().into_iter().for_each(|trailers| observed.note(trailers));
                    frame
                })
            })
        }
    }

    /// A stranger gets no share of any quota, and `forward` reads only what the bounds let by.
    fn admit(
        &self,
        method: &'static Method,
        link: &Arc<Link>,
        mut request: http::Request<impl Frames>,
    ) -> Result<(Arc<Holdings>, Pending)> {
        authenticate::authenticate(&self.credentials, method, link, &mut request)?;
        let holdings = Holdings::take(method, link)?;
        let request = request.map(|body| holdings.bound(body));
        let pending = match &self.cluster {
            Some(hosts) if method.is_about_one_run => {
                let outcome = forward::forward(hosts.clone(), self.routes.clone(), request);
                Box::pin(async { Ok(outcome.await.unwrap_or_else(Status::into_http)) })
            }
            _ => self.routes.call(request),
        };
        Ok((holdings, pending))
    }
}

/// tonic reports a request that it cannot decode as INTERNAL, which would invite a retry.
fn blame_the_request(response: Response) -> Response {
    if code_in(response.headers()) == Some(Code::Internal)
        && let Some(status) = Status::from_header_map(response.headers())
        && refusal_in(&status).is_none()
    {
        let cause = error!(InvalidArgument, "the request is malformed: {}", status.message());
        return Status::from(cause).into_http();
    }
    response
}

/// The code in a response's headers or trailers, if they end the call.
fn code_in(headers: &http::HeaderMap) -> Option<Code> {
    headers.get(Status::GRPC_STATUS).map(|code| Code::from_bytes(code.as_bytes()))
}
