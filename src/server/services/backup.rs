//! `BackupService`.

use futures_util::TryStreamExt;
use tonic::{Request, Response};

use super::Service;
use super::download::{Download, download};
use crate::bank::machine::RunTransaction;
use crate::server::backups::pieces;
use crate::server::calls::Answer;
use crate::server::committer::Pace;
use crate::wire::pb::backup_service_server::BackupService;
use crate::wire::pb::*;
use crate::wire::required;

#[tonic::async_trait]
impl BackupService for Service {
    type ExportRunStream = Download<ExportRunResponse>;

    async fn export_run(
        &self,
        request: Request<ExportRunRequest>,
    ) -> Answer<Self::ExportRunStream> {
        let (call, ExportRunRequest { run, incarnation }) = self.calls.accept(request);
        let share = self.exports.take(1)?;
        let (incarnation, pieces) = pieces(call.view(&run).await?, &run, incarnation)?;
        let messages = pieces.map_ok(move |piece| ExportRunResponse { incarnation, piece });
        Ok(Response::new(download(messages, share)))
    }

    async fn import_run(&self, request: Request<ImportRunRequest>) -> Answer<ImportRunResponse> {
        let (call, request) = self.calls.accept(request);
        let log = request.last.then(|| call.notable("ImportRun", &request.run, "backup".into()));
        let command = |run: &mut RunTransaction, request: ImportRunRequest| {
            run.import_piece(request.backup, request.number, request.piece, request.last)?;
            Ok(ImportRunResponse::default())
        };
        let reply = call.command(Pace::Slow, request, command).await?;
        log.into_iter().for_each(|log| log());
        Ok(Response::new(reply))
    }

    async fn skip_ahead(&self, request: Request<SkipAheadRequest>) -> Answer<SkipAheadResponse> {
        let command = |run: &mut RunTransaction, request: SkipAheadRequest| {
            run.skip_ahead(required(request.count, "count")?)?;
            Ok(SkipAheadResponse::default())
        };
        self.calls.unary(request, command).await
    }
}
