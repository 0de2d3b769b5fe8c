//! Finding a call's service. tonic's own router is one for any URL, and costs a call far more.

use std::future::ready;

use tonic::Status;
use tonic::server::NamedService;
use tower::Service;

use super::{Pending, Request};

pub(super) type Handler = Box<dyn Fn(Request) -> Pending + Send + Sync>;

#[derive(Default)]
pub struct Routes(pub(super) Vec<(&'static str, Handler)>);

impl Routes {
    /// Takes a service that tonic has generated, which is always ready for a call.
    pub fn with<S>(mut self, service: S) -> Self
    where
        S: Service<Request, Future = Pending> + NamedService + Clone + Send + Sync + 'static,
    {
        self.0.push((S::NAME, Box::new(move |request| service.clone().call(request))));
        self
    }

    pub(super) fn call(&self, request: Request) -> Pending {
        let wanted = request.uri().path().split('/').nth(1);
        match self.0.iter().find(|(name, _)| Some(*name) == wanted) {
            Some((_, handler)) => handler(request),
            None => Box::pin(ready(Ok(Status::unimplemented("").into_http()))),
        }
    }
}
