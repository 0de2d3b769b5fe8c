//! Checkpointing and resuming together with the other members of a job.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;
use tonic::Status;

use super::caller::unary;
use super::server_channel::ServerChannel;
use super::{Restored, Run};
use crate::base::error::{Result, ensure};
use crate::base::limits::COLLECTIVE_WAIT;
use crate::base::{blocking, entropy};
use crate::model::snapshot::Snapshot;
use crate::model::{Attachment, Member, SharedState};
use crate::wire::pb::{self, checkpoint_service_client::CheckpointServiceClient, resume_request};
use crate::wire::split_upload;

const DEFAULT_WAIT: Duration = Duration::from_secs(600);

/// One member's part in a checkpoint.
#[derive(Clone, Debug)]
#[must_use]
pub struct Checkpoint {
    request: pb::CheckpointRequest,
    wait: Duration,
}

/// One member's part in a resume.
#[derive(Clone, Debug)]
#[must_use]
pub struct Resume {
    request: pb::ResumeRequest,
    file: Option<Box<Snapshot>>,
    wait: Duration,
}

/// The outcome of a checkpoint.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Checkpointed {
    /// Member 0 hears of all. Another hears of each that it has a part in, with one other holder.
    pub shared: Vec<SharedState>,
    /// Whether the label was free only because of [`Checkpoint::replace`].
    pub replaced: bool,
}

/// The outcome of a resume.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Resumed {
    /// A handle on the run's new incarnation.
    pub run: Run,
    /// The checkpoint's root seed, which is now the run's.
    pub root_seed: u64,
    /// The checkpoint's label, if it has one.
    pub label: Option<String>,
    /// How many members it was taken with.
    pub saved_members: u32,
    /// What this member attached. After a resize, what one of the old members did, without the
    /// data unless [`Resume::keep_shared`] asked for it.
    pub attachment: Attachment,
    /// The snapshot that holds what was overwritten, unless the run did not exist.
    pub undo_label: Option<String>,
    /// After a resize, for member 0: the states that some old members held alike, but not all.
    pub partly_shared: Vec<String>,
}

impl Checkpoint {
    /// The label must be free, or be that of a checkpoint from before the run's last restore.
    pub fn new(label: impl Into<String>, attachment: Attachment) -> Self {
        let (label, attachment) = (label.into(), Some(attachment.into()));
        let request = pb::CheckpointRequest { label, attachment, keep: 3, ..Default::default() };
        Self { request, wait: DEFAULT_WAIT }
    }

    /// Declares that no two members should hold the same state under this name.
    pub fn distinct(mut self, name: impl Into<String>) -> Self {
        self.request.distinct.push(name.into());
        self
    }

    /// Takes the place of any checkpoint that has the label, if every member says so.
    pub fn replace(mut self) -> Self {
        self.request.replace = true;
        self
    }

    /// How many checkpoints the server keeps, this one included: 3 by default, and all for 0.
    pub fn keep(mut self, count: u32) -> Self {
        self.request.keep = count;
        self
    }

    /// How long to wait for the other members: ten minutes by default, and at most a day.
    pub fn wait(self, wait: Duration) -> Self {
        Self { wait, ..self }
    }
}

impl Resume {
    /// From a snapshot that the run has stored or, if member 0 brings one of this label, from that.
    pub fn from_label(label: impl Into<String>) -> Self {
        Self::new(resume_request::Checkpoint::Label(label.into()))
    }

    /// From a snapshot in hand. Only member 0 sends it; the others send its checksum.
    pub fn from_snapshot(snapshot: Snapshot) -> Self {
        let named = Self::from_sha256(snapshot.sha256());
        Self { file: Some(Box::new(snapshot)), ..named }
    }

    /// For a member other than 0, which need not read the snapshot: from the one that member 0
    /// brings, if it has this [checksum](Snapshot::sha256).
    pub fn from_sha256(sha256: impl Into<String>) -> Self {
        Self::new(resume_request::Checkpoint::Sha256(sha256.into()))
    }

    /// From nothing, with this root seed or a random one. Stored snapshots are set aside as
    /// `before-restore-N/LABEL`, and the audit's history is set aside.
    pub fn fresh(root_seed: Option<u64>) -> Self {
        Self::new(resume_request::Checkpoint::Fresh(pb::FreshStart { root_seed }))
    }

    fn new(checkpoint: resume_request::Checkpoint) -> Self {
        let request = pb::ResumeRequest { checkpoint: Some(checkpoint), ..Default::default() };
        Self { request, file: None, wait: DEFAULT_WAIT }
    }

    /// Asks for a state. The resume is refused if the checkpoint lacks it, and also if it has a
    /// [registered](crate::LocalState::registered) one that was not asked for.
    pub fn registered(mut self, name: impl Into<String>) -> Self {
        self.request.registered.push(name.into());
        self
    }

    /// Accepts a checkpoint of another number of members, from which nobody gets a state back.
    pub fn allow_resize(mut self) -> Self {
        self.request.allow_resize = true;
        self
    }

    /// After a resize, gets back each state that all the old members held alike.
    pub fn keep_shared(mut self) -> Self {
        self.request.keep_shared = true;
        self
    }

    /// How long to wait for the other members: ten minutes by default, and at most a day.
    pub fn wait(self, wait: Duration) -> Self {
        Self { wait, ..self }
    }
}

impl Run {
    /// Stores a snapshot with every member's attachment, once the last of them has called this.
    ///
    /// [`export_snapshot`](Self::export_snapshot) then fetches it. If a member's wait runs out,
    /// all get [`MembersMissing`](crate::ErrorKind::MembersMissing) and nothing is stored.
    pub async fn checkpoint(&self, member: Member, checkpoint: Checkpoint) -> Result<Checkpointed> {
        let arrival = arrival(member, checkpoint.wait)?;
        let send = |server, request| {
            unary(server, pb::CheckpointRequest { arrival: arrival(), ..request })
        };
        let reply = self.caller.call_waiting(checkpoint.request, checkpoint.wait, send).await?;
        let shared =
            reply.shared.into_iter().map(|it| SharedState { name: it.name, members: it.members });
        Ok(Checkpointed { shared: shared.collect(), replaced: reply.replaced })
    }

    /// Restores a checkpoint once, when the last member has called this with the same one.
    ///
    /// As after [`restore`](Self::restore), go on with the new handle. A handle that is stale only
    /// because the server has lost the run may still resume.
    pub async fn resume(&self, member: Member, resume: Resume) -> Result<Resumed> {
        let Resume { mut request, file, wait } = resume;
        if let Some(snapshot) = file.filter(|_| member.index() == 0) {
            request.data = blocking::run(move || snapshot.to_json()).await?.into();
        }
        let arrival = arrival(member, wait)?;
        let send =
            |server, request| upload(server, pb::ResumeRequest { arrival: arrival(), ..request });
        let reply = self.caller.call_waiting(request, wait, send).await?;
        let Restored { run, undo_label } = self.restored(reply.incarnation, reply.undo_label);
        Ok(Resumed {
            run,
            root_seed: reply.root_seed,
            label: Some(reply.label).filter(|label| !label.is_empty()),
            saved_members: reply.saved_members,
            attachment: reply.attachment.unwrap_or_default().try_into()?,
            undo_label,
            partly_shared: reply.partly_shared,
        })
    }
}

/// Every attempt has the same token, and what is left of the wait.
fn arrival(member: Member, wait: Duration) -> Result<impl Fn() -> Option<pb::Arrival>> {
    ensure!(
        wait <= COLLECTIVE_WAIT,
        InvalidArgument,
        "the wait for other members may be a day at most"
    );
    let (token, deadline) = (entropy::next_u64().max(1), Instant::now() + wait);
    Ok(move || {
        let wait_ms = deadline.saturating_duration_since(Instant::now()).as_millis() as u32;
        Some(pb::Arrival { member: member.index(), members: member.count(), token, wait_ms })
    })
}

async fn upload(
    server: Arc<ServerChannel>,
    request: pb::ResumeRequest,
) -> Result<pb::ResumeResponse, Status> {
    let mut client = CheckpointServiceClient::new(server.channel());
    Ok(client.resume(server.request(split_upload(request))).await?.into_inner())
}
