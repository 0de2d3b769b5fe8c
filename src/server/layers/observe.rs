//! Gives each call a span, and counts and times it.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Instant;

use tonic::Code;
use tracing::Span;

use super::code_in;
use crate::server::methods::Method;
use crate::server::metrics::Metrics;

/// Records the call when it is dropped, which is how a caller's hanging up shows.
pub struct Observed {
    metrics: Arc<Metrics>,
    method: &'static Method,
    pub span: Span,
    started: Instant,
    code: Option<Code>,
}

impl Observed {
    pub fn start(metrics: Arc<Metrics>, method: &'static Method, peer: SocketAddr) -> Self {
        let span = tracing::debug_span!("call", method = method.name, %peer);
        Self { metrics, method, span, started: Instant::now(), code: None }
    }

    pub fn note(&mut self, headers: &http::HeaderMap) {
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
