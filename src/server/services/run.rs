//! `RunService`.

use tonic::{Request, Response};

use super::Service;
use crate::bank::machine::{PageRequest, RunTransaction};
use crate::server::calls::Answer;
use crate::wire::pb::run_service_server::RunService;
use crate::wire::pb::*;

#[tonic::async_trait]
impl RunService for Service {
    async fn join_run(&self, request: Request<JoinRunRequest>) -> Answer<JoinRunResponse> {
        let command = |run: &mut RunTransaction, request: JoinRunRequest| {
            let root_seed = Some(run.join(request.root_seed)?);
            Ok(JoinRunResponse { root_seed, ..Default::default() })
        };
        self.calls.unary(request, command).await
    }

    async fn list_runs(&self, request: Request<ListRunsRequest>) -> Answer<ListRunsResponse> {
        let (call, ListRunsRequest { page_size: size, page_token: token }) =
            self.calls.accept(request);
        let page = call.list_runs(PageRequest { size, token }).await?;
        let runs = page.items.into_iter().map(Into::into).collect();
        Ok(Response::new(ListRunsResponse { runs, next_page_token: page.next_token }))
    }

    async fn get_run(&self, request: Request<GetRunRequest>) -> Answer<GetRunResponse> {
        let command = |run: &mut RunTransaction, _: GetRunRequest| {
            Ok(GetRunResponse { info: Some(run.info()?.into()), ..Default::default() })
        };
        self.calls.unary(request, command).await
    }

    async fn delete_run(&self, request: Request<DeleteRunRequest>) -> Answer<DeleteRunResponse> {
        let command = |run: &mut RunTransaction, _: DeleteRunRequest| {
            run.delete()?;
            Ok(DeleteRunResponse::default())
        };
        self.calls.unary(request, command).await
    }
}
