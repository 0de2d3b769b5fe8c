//! Gives each call a span, and counts and times it.

use std::sync::Arc;
use std::time::Instant;

use http_body_util::BodyExt;
use tonic::body::Body;
use tonic::{Code, Status};
use tracing::{Instrument, Span};

use super::{Next, Request, Response, code_in};
use crate::server::link::Link;
use crate::server::methods::Method;
use crate::server::metrics::Metrics;

/// Records the call when it is dropped, which is how a caller's hanging up shows.
struct Observed {
    metrics: Arc<Metrics>,
    method: &'static Method,
    span: Span,
    started: Instant,
    code: Option<Code>,
}

pub async fn observe(
    metrics: Arc<Metrics>,
    request: Request,
    next: Next,
) -> Result<Response, Status> {
    let (method, peer) = (Method::at(request.uri().path()), Link::of(&request).peer);
    let span = tracing::debug_span!("call", method = method.name, %peer);
    let mut call =
        Observed { metrics, method, span: span.clone(), started: Instant::now(), code: None };
    let response = next.run(request).instrument(span).await;
    call.note(response.headers());
    Ok(response.map(|body| {
        Body::new(body.map_frame(move |frame| {
            frame.trailers_ref().into_iter().for_each(|trailers| call.note(trailers));
            frame
        }))
    }))
}

impl Observed {
    fn note(&mut self, headers: &http::HeaderMap) {
        self.code = code_in(headers);
    }
}

impl Drop for Observed {
    fn drop(&mut self) {
        let (code, took) = (self.code.unwrap_or(Code::Cancelled), self.started.elapsed());
        tracing::debug!(parent: &self.span, ?code, ?took, "answered");
        // A conversation's messages are timed one by one, and its own length is no latency.
        self.metrics.record(self.method, code, (!self.method.is_conversation).then_some(took));
    }
}
