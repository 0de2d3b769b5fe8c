//! Makes calls on one run: carries its incarnation, and gives each change an id to retry under.

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use futures_util::TryFutureExt;
use prost::Message;
use tokio::sync::Mutex;
use tokio::time::Instant;
use tonic::codegen::http::uri::PathAndQuery;
use tonic::metadata::MetadataValue;
use tonic::{Code, Status, client::Grpc};

use super::connection::Connection;
use super::server_channel::ServerChannel;
use super::session::{Lanes, Session};
use crate::base::error::{ErrorKind, Result};
use crate::base::limits::LARGE_MESSAGE_BYTES;
use crate::wire::{PURPOSE_HEADER, Reply, Request, pb};

/// The services whose changes replace the incarnation or survive its replacement.
const OUTLAST_A_RESTORE: [&str; 2] =
    [pb::run_service_server::SERVICE_NAME, pb::snapshot_service_server::SERVICE_NAME];

#[derive(Debug)]
pub struct Caller {
    pub connection: Arc<Connection>,
    pub run: String,
    /// The first one seen, for good.
    incarnation: Arc<OnceLock<u64>>,
    /// Held by a call that has no incarnation to send. The server cannot check such calls, so
    /// two at once could land on either side of a restore.
    joining: Mutex<()>,
    /// Opened by the first change.
    session: Mutex<Option<Session>>,
    lanes: Lanes,
}

impl Caller {
    pub fn new(connection: Arc<Connection>, run: &str, incarnation: u64) -> Self {
        Self {
            connection,
            run: run.to_owned(),
            incarnation: Arc::new(if incarnation == 0 {
                OnceLock::new()
            } else {
                incarnation.into()
            }),
            joining: Mutex::new(()),
            session: Mutex::new(None),
            lanes: Lanes::new(),
        }
    }

    /// A caller in the same incarnation, with a session of its own.
    pub fn over(&self, connection: Arc<Connection>) -> Self {
        let mut other = Self::new(connection, &self.run, 0);
        other.incarnation = self.incarnation.clone();
        other
    }

    pub fn incarnation(&self) -> Option<u64> {
        self.incarnation.get().copied()
    }

    pub async fn call<Q: Request>(&self, request: Q) -> Result<Q::Reply> {
        self.call_with(request, unary).await
    }

    /// Makes a call that travels by way of `send`, which is given each attempt.
    pub async fn call_with<Q: Request, F>(
        &self,
        mut request: Q,
        send: impl Fn(Arc<ServerChannel>, Q) -> F,
    ) -> Result<Q::Reply>
    where
        F: Future<Output = Result<Q::Reply, Status>>,
    {
        let deadline = self.connection.deadline();
        if !Q::IS_CHANGE {
            return self.exchange(&mut request, None, deadline, send).await;
        }
        let lane = self.lanes.acquire().await;
        let mut may_start_over = true;
        loop {
            let session = self.session(Q::METHOD, deadline).await?;
            let (call_id, attempts) = (lane.next_call(session), AtomicU32::new(0));
            // An attempt whose token was refused cannot have landed.
            let count = |failure: &Status| {
                if !matches!(failure.code(), Code::Unauthenticated | Code::PermissionDenied) {
                    attempts.fetch_add(1, Relaxed);
                }
            };
            let counted = |server, request| send(server, request).inspect_err(count);
            let outcome = self.exchange(&mut request, Some(call_id), deadline, counted).await;
            if outcome.as_ref().is_err_and(|cause| cause.kind() == ErrorKind::SessionExpired) {
                self.session.lock().await.take_if(|current| current.id == session);
                // With no earlier attempt that could have landed, a new id is safe.
                if attempts.load(Relaxed) == 1 && std::mem::take(&mut may_start_over) {
                    continue;
                }
                // If the incarnation has ended, so has whatever the call did within it. Opening
                // the next session reports that, which is the more useful thing to hear.
                // Any other failure would wrongly say that nothing has changed.
                if !OUTLAST_A_RESTORE.contains(&Q::SERVICE)
                    && let Err(cause) = self.session(Q::METHOD, deadline).await
                    && cause.kind() == ErrorKind::StaleIncarnation
                {
                    return Err(cause);
                }
            }
            return outcome;
        }
    }

    /// Makes a call that is safe to repeat, and that the server may hold for up to `wait`.
    pub async fn call_waiting<Q: Request, F>(
        &self,
        mut request: Q,
        wait: Duration,
        send: impl Fn(Arc<ServerChannel>, Q) -> F,
    ) -> Result<Q::Reply>
    where
        F: Future<Output = Result<Q::Reply, Status>>,
    {
        self.exchange(&mut request, None, self.connection.deadline() + wait, send).await
    }

    pub async fn close(&self) {
        let session = self.session.lock().await.take();
        if let Some(session) = session {
            self.close_session(&session).await;
        }
    }

    async fn exchange<Q: Request, F>(
        &self,
        request: &mut Q,
        call_id: Option<pb::CallId>,
        deadline: Instant,
        mut send: impl FnMut(Arc<ServerChannel>, Q) -> F,
    ) -> Result<Q::Reply>
    where
        F: Future<Output = Result<Q::Reply, Status>>,
    {
        let _turn = match self.incarnation() {
            Some(_) => None,
            None => Some(self.joining.lock().await).filter(|_| self.incarnation().is_none()),
        };
        request.address(&self.run, self.incarnation().unwrap_or(0), call_id);
        let reply = self.connection.retry(deadline, |server| send(server, request.clone())).await?;
        if reply.incarnation() != 0 {
            self.incarnation.get_or_init(|| reply.incarnation());
        }
        Ok(reply)
    }

    /// `purpose` is the method that needs the session.
    pub async fn session(&self, purpose: &'static str, deadline: Instant) -> Result<u64> {
        let mut current = self.session.lock().await;
        if let Some(id) = current.as_mut().and_then(Session::touch) {
            return Ok(id);
        }
        let mut request = pb::OpenSessionRequest::default();
        let send = |server: Arc<ServerChannel>, request| {
            let mut request = server.request(request);
            request.metadata_mut().insert(PURPOSE_HEADER, MetadataValue::from_static(purpose));
            async move { send_unary(&server, request).await }
        };
        // Boxed, or every call's future would carry room for this rare one.
        let opened = Box::pin(self.exchange(&mut request, None, deadline, send)).await?;
        Ok(current.insert(Session::new(&opened)).id)
    }

    /// One attempt is enough, since a session that is left open expires.
    fn close_session(&self, session: &Session) -> impl Future<Output = ()> + use<> {
        let request =
            pb::CloseSessionRequest { run: self.run.clone(), incarnation: 0, session: session.id };
        let connection = self.connection.clone();
        async move { connection.try_once(|server| unary(server, request)).await }
    }
}

impl Drop for Caller {
    fn drop(&mut self) {
        if let Some(session) = self.session.get_mut().take() {
            self.connection.runtime.spawn(self.close_session(&session));
        }
    }
}

pub async fn unary<Q: Request>(server: Arc<ServerChannel>, request: Q) -> Result<Q::Reply, Status> {
    send_unary(&server, server.request(request)).await
}

async fn send_unary<Q: Request>(
    server: &ServerChannel,
    request: tonic::Request<Q>,
) -> Result<Q::Reply, Status> {
    let path = format!("/{}/{}", Q::SERVICE, Q::METHOD).try_into().expect("names are ASCII");
    unary_at(server, path, request).await
}

pub async fn unary_at<A: Message + Default + 'static>(
    server: &ServerChannel,
    path: PathAndQuery,
    request: tonic::Request<impl Message + 'static>,
) -> Result<A, Status> {
    let mut grpc = Grpc::new(server.channel()).max_decoding_message_size(LARGE_MESSAGE_BYTES);
    grpc.ready().await.map_err(|cause| Status::from_error(cause.into()))?;
    Ok(grpc.unary(request, path, pb::Codec::default()).await?.into_inner())
}
