//! `SnapshotService`. Cutting, hashing and parsing are done beside the committer, not by it.

use bytes::Bytes;
use futures_util::stream;
use tonic::{Request, Response, Streaming};
use xxhash_rust::xxh3::xxh3_128;

use super::Service;
use super::download::{Download, download};
use crate::bank::machine::{Page, PageRequest, RunTransaction};
use crate::base::blocking;
use crate::base::error::{Result, ensure};
use crate::model::snapshot::Snapshot;
use crate::server::calls::{Answer, Call, Part};
use crate::server::committer::Pace;
use crate::wire::pb::snapshot_service_server::SnapshotService;
use crate::wire::pb::*;
use crate::wire::{join_upload, pieces};

#[tonic::async_trait]
impl SnapshotService for Service {
    async fn create_snapshot(
        &self,
        request: Request<CreateSnapshotRequest>,
    ) -> Answer<CreateSnapshotResponse> {
        let (call, request) = self.calls.accept(request);
        let label = request.label.clone();
        // If this fails, the command will too, unless it is a retry whose outcome is remembered.
        let prepare = move |run: &mut RunTransaction| run.prepare_snapshot(&label);
        let prepared = call.inspect(&request.run, Part::Generators, prepare).await.ok();
        let quota = self.snapshot_quota;
        let command = move |run: &mut RunTransaction, request: CreateSnapshotRequest| {
            let info = run.create_snapshot(&request.label, prepared)?;
            run.check_snapshot_quota(quota)?;
            Ok(CreateSnapshotResponse { info: Some(info.into()), ..Default::default() })
        };
        Ok(Response::new(call.command(Pace::Slow, request, command).await?))
    }

    async fn list_snapshots(
        &self,
        request: Request<ListSnapshotsRequest>,
    ) -> Answer<ListSnapshotsResponse> {
        let command = |run: &mut RunTransaction, request: ListSnapshotsRequest| {
            let (size, token) = (request.page_size, request.page_token);
            let Page { items, next_token } = run.list_snapshots(&PageRequest { size, token })?;
            let snapshots = items.into_iter().map(Into::into).collect();
            Ok(ListSnapshotsResponse { snapshots, next_page_token: next_token, incarnation: 0 })
        };
        self.calls.unary(request, command).await
    }

    async fn delete_snapshot(
        &self,
        request: Request<DeleteSnapshotRequest>,
    ) -> Answer<DeleteSnapshotResponse> {
        let command = |run: &mut RunTransaction, request: DeleteSnapshotRequest| {
            run.delete_snapshot(&request.label)?;
            Ok(DeleteSnapshotResponse::default())
        };
        self.calls.unary(request, command).await
    }

    async fn restore_snapshot(
        &self,
        request: Request<RestoreSnapshotRequest>,
    ) -> Answer<RestoreSnapshotResponse> {
        let (call, request) = self.calls.accept(request);
        let source = if request.source_run.is_empty() { &request.run } else { &request.source_run };
        let label = request.label.clone();
        // A refusal waits for the command, since a retry is owed the first attempt's outcome.
        let snapshot =
            match call.inspect(source, Part::Rest, move |run| run.load_snapshot(&label)).await {
                Err(cause) if cause.kind().is_passing() => return Err(cause.into()),
                outcome => outcome,
            };
        let command = |run: &mut RunTransaction, request: RestoreSnapshotRequest| {
            let undo_label = run.restore(snapshot?, &request.rename_nodes)?.unwrap_or_default();
            Ok(RestoreSnapshotResponse { undo_label, ..Default::default() })
        };
        Ok(Response::new(call.command(Pace::Slow, request, command).await?))
    }

    type ExportSnapshotStream = Download<ExportSnapshotResponse>;

    async fn export_snapshot(
        &self,
        request: Request<ExportSnapshotRequest>,
    ) -> Answer<Self::ExportSnapshotStream> {
        let (call, request) = self.calls.accept(request);
        let (file, incarnation) = export(&call, request).await?;
        let share = call.origin.link.held_bytes.take(file.len())?;
        // Copied, so that a piece that is never read does not keep the whole file.
        let message =
            move |piece: Bytes| ExportSnapshotResponse { incarnation, data: piece.to_vec().into() };
        Ok(Response::new(download(stream::iter(pieces(file.into()).map(message).map(Ok)), share)))
    }

    async fn import_snapshot(
        &self,
        request: Request<Streaming<ImportSnapshotRequest>>,
    ) -> Answer<ImportSnapshotResponse> {
        let (call, messages) = self.calls.accept(request);
        let (mut request, file) =
            join_upload(messages, |run| call.origin.principal.check_run(run).map(drop)).await?;
        let (digest, parsed) =
            blocking::run(move || (xxh3_128(&file), Snapshot::from_json(&file))).await?;
        let snapshot = parsed?;
        // Stands for the file in the request's fingerprint, however a retry cuts it up.
        request.data = Bytes::copy_from_slice(&digest.to_le_bytes());

        let command = |run: &mut RunTransaction, request: ImportSnapshotRequest| {
            let undo_label = run.restore(snapshot, &request.rename_nodes)?.unwrap_or_default();
            Ok(ImportSnapshotResponse { undo_label, ..Default::default() })
        };
        Ok(Response::new(call.command(Pace::Slow, request, command).await?))
    }
}

/// The file, and the incarnation that it was taken from.
async fn export(call: &Call, request: ExportSnapshotRequest) -> Result<(Vec<u8>, u64)> {
    let ExportSnapshotRequest { run, incarnation, label } = request;
    if label.is_empty() {
        let settle = move |run: &mut RunTransaction| {
            run.command(incarnation, RunTransaction::settle_root_seed)
        };
        call.on_run(Pace::Quick, &run, settle).await?;
    }
    let looks_at = if label.is_empty() { Part::Generators } else { Part::Rest };
    let find = move |run: &mut RunTransaction| {
        let snapshot = match label.as_str() {
            "" => {
                // A root seed that was drawn here would be in the file, and not in the run.
                let has_root_seed = run.info()?.root_seed.is_some();
                ensure!(has_root_seed, Unavailable, "the run has just been recreated");
                run.cut(None, Vec::new())?
            }
            label => run.load_snapshot(label)?,
        };
        Ok((snapshot.to_file()?, run.incarnation()?))
    };
    call.inspect(&run, looks_at, move |run| run.command(incarnation, find)).await
}
