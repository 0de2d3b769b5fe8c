//! Taking snapshots and restoring them.

use std::collections::BTreeMap;
use std::sync::Arc;

use bytes::Bytes;
use tonic::Status;

use super::server_channel::ServerChannel;
use super::{Run, all_pages};
use crate::base::blocking;
use crate::base::error::{Result, ensure};
use crate::model::SnapshotInfo;
use crate::model::names::{check_name, run_name};
use crate::model::snapshot::Snapshot;
use crate::wire::pb::{self, snapshot_service_client::SnapshotServiceClient};
use crate::wire::{required, split_upload};

/// What to restore. A [`Snapshot`] converts into one.
///
/// ```
/// let fork = seedbank::Restore::from_run("exp42", "step-100").rename_node("node0", "spare");
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Restore {
    source: Source,
    renames: Vec<(String, String)>,
}

#[derive(Clone, Debug)]
enum Source {
    Given(Box<Snapshot>),
    File(Bytes),
    Stored { other_run: Option<String>, label: String },
}

/// The outcome of a restore.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Restored {
    /// A handle on the run's new incarnation.
    pub run: Run,
    /// The snapshot that holds what was overwritten, unless the run did not exist.
    pub undo_label: Option<String>,
}

impl Restore {
    /// A snapshot that the run itself has stored.
    pub fn from_label(label: impl Into<String>) -> Self {
        Self::new(Source::Stored { other_run: None, label: label.into() })
    }

    /// A snapshot that another run has stored, which makes a fork of that run.
    pub fn from_run(run: impl Into<String>, label: impl Into<String>) -> Self {
        Self::new(Source::Stored { other_run: Some(run.into()), label: label.into() })
    }

    /// Gives one of the snapshot's nodes a new label. It draws what it would have drawn under
    /// the old one, on devices first used later too.
    pub fn rename_node(mut self, old: impl Into<String>, new: impl Into<String>) -> Self {
        self.renames.push((old.into(), new.into()));
        self
    }

    /// A file that only the server will check, which spares reading a large one twice.
    pub(crate) fn from_file(contents: Vec<u8>) -> Self {
        Self::new(Source::File(contents.into()))
    }

    fn new(source: Source) -> Self {
        Self { source, renames: Vec::new() }
    }
}

impl From<Snapshot> for Restore {
    fn from(snapshot: Snapshot) -> Self {
        Self::new(Source::Given(Box::new(snapshot)))
    }
}

impl Run {
    /// Stores a consistent cut of the run on the server, under a label that is not taken.
    pub async fn create_snapshot(&self, label: &str) -> Result<SnapshotInfo> {
        let request = pb::CreateSnapshotRequest { label: label.to_owned(), ..Default::default() };
        required(self.caller.call(request).await?.info, "snapshot")?.try_into()
    }

    /// The run's stored snapshots, oldest first.
    pub async fn list_snapshots(&self) -> Result<Vec<SnapshotInfo>> {
        let mut snapshots: Vec<SnapshotInfo> = all_pages(|page_token| async {
            let request = pb::ListSnapshotsRequest { page_token, ..Default::default() };
            let page = self.caller.call(request).await?;
            Ok((page.snapshots, page.next_page_token))
        })
        .await?;
        snapshots.sort_by_key(|snapshot| snapshot.created_at);
        Ok(snapshots)
    }

    /// Removes a stored snapshot.
    pub async fn delete_snapshot(&self, label: &str) -> Result<()> {
        let request = pb::DeleteSnapshotRequest { label: label.to_owned(), ..Default::default() };
        self.caller.call(request).await.map(drop)
    }

    /// Takes a consistent cut of the run now, without storing it on the server.
    pub async fn snapshot(&self) -> Result<Snapshot> {
        self.export(String::new()).await
    }

    /// Fetches a stored snapshot.
    pub async fn export_snapshot(&self, label: &str) -> Result<Snapshot> {
        check_name("snapshot label", label)?;
        self.export(label.to_owned()).await
    }

    /// Replaces the run with a snapshot, all or nothing, after storing what it overwrites.
    ///
    /// Every handle on the overwritten run becomes stale, this one too, so that no task carries
    /// on unawares with rewound offsets. Go on with [`Restored::run`].
    pub async fn restore(&self, what: impl Into<Restore>) -> Result<Restored> {
        let Restore { source, renames } = what.into();
        let mut rename_nodes = BTreeMap::new();
        for (old, new) in renames {
            let repeated = rename_nodes.insert(old.clone(), new).is_some();
            ensure!(!repeated, InvalidArgument, "node {old:?} is renamed twice");
        }
        let data = match source {
            Source::Given(snapshot) => blocking::run(move || snapshot.to_json()).await?.into(),
            Source::File(data) => data,
            Source::Stored { other_run, label } => {
                let source_run = run_name(other_run.as_deref().unwrap_or(self.name()))?.to_owned();
                let request = pb::RestoreSnapshotRequest {
                    label,
                    source_run,
                    rename_nodes,
                    ..Default::default()
                };
                let reply = self.caller.call(request).await?;
                return Ok(self.restored(reply.incarnation, reply.undo_label));
            }
        };
        let request = pb::ImportSnapshotRequest { data, rename_nodes, ..Default::default() };
        let reply = self.caller.call_with(request, upload).await?;
        Ok(self.restored(reply.incarnation, reply.undo_label))
    }

    pub(super) fn restored(&self, incarnation: u64, undo_label: String) -> Restored {
        let run = Self::new(self.caller.connection.clone(), self.name(), incarnation);
        Restored { run, undo_label: Some(undo_label).filter(|label| !label.is_empty()) }
    }

    async fn export(&self, label: String) -> Result<Snapshot> {
        let request = pb::ExportSnapshotRequest { label, ..Default::default() };
        let file = self.caller.call_with(request, download).await?.data;
        blocking::run(move || Snapshot::from_json(&file)).await?
    }
}

/// Joins the pieces into one reply.
async fn download(
    server: Arc<ServerChannel>,
    request: pb::ExportSnapshotRequest,
) -> Result<pb::ExportSnapshotResponse, Status> {
    let mut client = SnapshotServiceClient::new(server.channel());
    let mut messages = client.export_snapshot(server.request(request)).await?.into_inner();
    let (mut incarnation, mut file) = (0, Vec::new());
    while let Some(message) = messages.message().await? {
        incarnation = message.incarnation;
        file.extend_from_slice(&message.data);
    }
    Ok(pb::ExportSnapshotResponse { incarnation, data: file.into() })
}

async fn upload(
    server: Arc<ServerChannel>,
    request: pb::ImportSnapshotRequest,
) -> Result<pb::ImportSnapshotResponse, Status> {
    let mut client = SnapshotServiceClient::new(server.channel());
    Ok(client.import_snapshot(server.request(split_upload(request))).await?.into_inner())
}
