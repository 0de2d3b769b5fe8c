//! `SnapshotService`. Hashing a file, and parsing one from outside, stay off the commit thread.

use bytes::Bytes;
use futures_util::stream::{self, BoxStream, StreamExt};
use tonic::{Request, Response, Status, Streaming};
use xxhash_rust::xxh3::xxh3_128;

use super::Service;
use super::calls::Answer;
use crate::blocking;
use crate::error::Result;
use crate::run::{Bank, PageRequest, Run};
use crate::snapshot::Snapshot;
use crate::wire::pb::snapshot_service_server::SnapshotService;
use crate::wire::pb::*;
use crate::wire::{join_upload, pieces};

#[tonic::async_trait]
impl SnapshotService for Service {
    async fn create_snapshot(
        &self,
        request: Request<CreateSnapshotRequest>,
    ) -> Answer<CreateSnapshotResponse> {
        let command = |run: &mut Run, request: CreateSnapshotRequest| {
            let info = run.create_snapshot(&request.label)?;
            Ok(CreateSnapshotResponse { info: Some(info.into()), ..Default::default() })
        };
        self.calls.unary(request, command).await
    }

    async fn list_snapshots(
        &self,
        request: Request<ListSnapshotsRequest>,
    ) -> Answer<ListSnapshotsResponse> {
        let command = |run: &mut Run, request: ListSnapshotsRequest| {
            let page = run.list_snapshots(&PageRequest {
                size: request.page_size,
                token: request.page_token,
            })?;
            let snapshots = page.items.into_iter().map(Into::into).collect();
            Ok(ListSnapshotsResponse {
                snapshots,
                next_page_token: page.next_token,
                ..Default::default()
            })
        };
        self.calls.unary(request, command).await
    }

    async fn delete_snapshot(
        &self,
        request: Request<DeleteSnapshotRequest>,
    ) -> Answer<DeleteSnapshotResponse> {
        let command = |run: &mut Run, request: DeleteSnapshotRequest| {
            run.delete_snapshot(&request.label)?;
            Ok(DeleteSnapshotResponse::default())
        };
        self.calls.unary(request, command).await
    }

    async fn restore_snapshot(
        &self,
        request: Request<RestoreSnapshotRequest>,
    ) -> Answer<RestoreSnapshotResponse> {
        let command = |run: &mut Run, request: RestoreSnapshotRequest| {
            let snapshot = run.load_snapshot(&request.source_run, &request.label)?;
            let undo_label = run.restore(snapshot, &request.rename_nodes)?.unwrap_or_default();
            Ok(RestoreSnapshotResponse { undo_label, ..Default::default() })
        };
        self.calls.unary(request, command).await
    }

    type ExportSnapshotStream = BoxStream<'static, Result<ExportSnapshotResponse, Status>>;

    async fn export_snapshot(
        &self,
        request: Request<ExportSnapshotRequest>,
    ) -> Answer<Self::ExportSnapshotStream> {
        let request = request.into_inner();
        let queued = self.calls.committer.submit(move |bank| find(bank, &request)).await;
        let (snapshot, incarnation) = queued.await?;
        let file = blocking::run(move || snapshot.to_json()).await?;
        let messages =
            pieces(file.into()).map(move |data| ExportSnapshotResponse { incarnation, data });
        Ok(Response::new(stream::iter(messages).map(Ok).boxed()))
    }

    async fn import_snapshot(
        &self,
        request: Request<Streaming<ImportSnapshotRequest>>,
    ) -> Answer<ImportSnapshotResponse> {
        let (mut request, file) = join_upload(request.into_inner()).await?;
        let (digest, parsed) =
            blocking::run(move || (xxh3_128(&file), Snapshot::from_json(&file))).await?;
        let snapshot = parsed?;
        // Stands for the file in the request's fingerprint, however a retry cuts it up.
        request.data = Bytes::copy_from_slice(&digest.to_le_bytes());

        let command = |run: &mut Run, request: ImportSnapshotRequest| {
            let undo_label = run.restore(snapshot, &request.rename_nodes)?.unwrap_or_default();
            Ok(ImportSnapshotResponse { undo_label, ..Default::default() })
        };
        self.calls.unary(Request::new(request), command).await
    }
}

fn find(bank: &mut Bank, request: &ExportSnapshotRequest) -> Result<(Snapshot, u64)> {
    bank.run(&request.run)?.command(request.incarnation, |run| {
        let snapshot = match request.label.as_str() {
            "" => run.cut(None, Vec::new())?,
            label => run.load_snapshot("", label)?,
        };
        Ok((snapshot, run.incarnation()?))
    })
}
