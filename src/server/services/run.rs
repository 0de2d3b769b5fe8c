//! `RunService`.

use tonic::{Request, Response};

use super::Service;
use crate::bank::machine::{Page, PageRequest, RunTransaction};
use crate::server::calls::Answer;
use crate::server::committer::Pace;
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
        let (call, ListRunsRequest { page_size: size, page_token: token, measure }) =
            self.calls.accept(request);
        let must_measure = measure && call.hosts().has_whole_catalog();
        let list = call.list(move |bank, who| {
            let mut page = bank.list_runs(&PageRequest { size, token }, |it| who.may_reach(it))?;
            if must_measure {
                bank.measure(&mut page.items)?;
            } else if !measure {
                page.items.iter_mut().for_each(|run| run.stored_bytes = None);
            }
            Ok(page)
        });
        let Page { items, next_token } = list.await?;
        let runs = items.into_iter().map(Into::into).collect();
        Ok(Response::new(ListRunsResponse { runs, next_page_token: next_token }))
    }

    async fn get_run(&self, request: Request<GetRunRequest>) -> Answer<GetRunResponse> {
        let command = |run: &mut RunTransaction, _: GetRunRequest| {
            Ok(GetRunResponse { info: Some(run.info()?.into()), ..Default::default() })
        };
        self.calls.quick(request, command).await
    }

    async fn get_run_activity(
        &self,
        request: Request<GetRunActivityRequest>,
    ) -> Answer<GetRunActivityResponse> {
        let (call, request) = self.calls.accept(request);
        let name = call.origin.principal.check_run(&request.run)?;
        let waits = [self.checkpoints.waits(name), self.resumes.waits(name)].concat();
        let command =
            |run: &mut RunTransaction, _| Ok(GetRunActivityResponse { waits, ..run.activity()? });
        Ok(Response::new(call.command(Pace::Quick, request, command).await?))
    }

    async fn delete_run(&self, request: Request<DeleteRunRequest>) -> Answer<DeleteRunResponse> {
        let command = |run: &mut RunTransaction, request: DeleteRunRequest| {
            let kept_until = match request.purge {
                true => run.delete_for_good().map(|()| None)?,
                false => Some(run.delete()?.into()),
            };
            Ok(DeleteRunResponse { incarnation: 0, kept_until })
        };
        self.calls.unary(request, command).await
    }

    async fn list_deleted_runs(
        &self,
        request: Request<ListDeletedRunsRequest>,
    ) -> Answer<ListDeletedRunsResponse> {
        let (call, ListDeletedRunsRequest { page_size: size, page_token: token }) =
            self.calls.accept(request);
        let page = PageRequest { size, token };
        let list =
            call.list(move |bank, who| bank.list_deleted_runs(&page, |it| who.may_reach(it)));
        let Page { items: runs, next_token } = list.await?;
        Ok(Response::new(ListDeletedRunsResponse { runs, next_page_token: next_token }))
    }

    async fn undelete_run(
        &self,
        request: Request<UndeleteRunRequest>,
    ) -> Answer<UndeleteRunResponse> {
        let command = |run: &mut RunTransaction, request: UndeleteRunRequest| {
            run.undelete(request.deleted_incarnation)?;
            Ok(UndeleteRunResponse { incarnation: 0, info: Some(run.info()?.into()) })
        };
        self.calls.unary(request, command).await
    }

    async fn purge_run(&self, request: Request<PurgeRunRequest>) -> Answer<PurgeRunResponse> {
        let command = |run: &mut RunTransaction, _: PurgeRunRequest| {
            Ok(PurgeRunResponse { incarnation: 0, freed_bytes: run.purge()? })
        };
        self.calls.unary(request, command).await
    }

    async fn list_servers(
        &self,
        request: Request<ListServersRequest>,
    ) -> Answer<ListServersResponse> {
        let addresses = self.calls.accept(request).0.hosts().servers().await?;
        Ok(Response::new(ListServersResponse { addresses }))
    }
}
