//! `SessionService`.

use tonic::Request;

use super::Service;
use crate::bank::machine::RunTransaction;
use crate::base::limits::SESSION_IDLE;
use crate::server::calls::Answer;
use crate::wire::pb::session_service_server::SessionService;
use crate::wire::pb::*;

#[tonic::async_trait]
impl SessionService for Service {
    async fn open_session(
        &self,
        request: Request<OpenSessionRequest>,
    ) -> Answer<OpenSessionResponse> {
        let command = |run: &mut RunTransaction, _: OpenSessionRequest| {
            let session = run.open_session()?;
            let idle_timeout_seconds = SESSION_IDLE.as_secs() as u32;
            Ok(OpenSessionResponse { session, idle_timeout_seconds, ..Default::default() })
        };
        self.calls.unary(request, command).await
    }

    async fn close_session(
        &self,
        request: Request<CloseSessionRequest>,
    ) -> Answer<CloseSessionResponse> {
        let command = |run: &mut RunTransaction, request: CloseSessionRequest| {
            run.close_session(request.session)?;
            Ok(CloseSessionResponse::default())
        };
        self.calls.quick(request, command).await
    }
}
