//! `CheckpointService`.

use tonic::{Request, Response, Streaming};

use super::Service;
use super::collective::{Caller, Collective};
use crate::bank::machine::{CheckpointName, Claim, Contribution, RunTransaction};
use crate::base::blocking;
use crate::base::error::{Result, ensure};
use crate::model::SharedState;
use crate::model::names::check_name;
use crate::model::snapshot::Snapshot;
use crate::server::calls::Answer;
use crate::wire::pb::checkpoint_service_server::CheckpointService;
use crate::wire::pb::{self, resume_request};
use crate::wire::{join_upload, required};

#[tonic::async_trait]
impl CheckpointService for Service {
    async fn checkpoint(
        &self,
        request: Request<pb::CheckpointRequest>,
    ) -> Answer<pb::CheckpointResponse> {
        let (call, request) = self.calls.accept(request);
        let caller = Caller::new(call, &request.run, request.incarnation, request.arrival)?;
        let pb::CheckpointRequest { label, attachment, distinct, keep, replace, .. } = request;
        let attachment = attachment.unwrap_or_default().try_into()?;
        let contribution = Contribution { attachment, distinct, keep, replace };
        let checkpoint = Checkpoint { label, replace, quota: self.snapshot_quota };
        Ok(Response::new(self.gather(&self.checkpoints, checkpoint, caller, contribution).await?))
    }

    async fn resume(
        &self,
        request: Request<Streaming<pb::ResumeRequest>>,
    ) -> Answer<pb::ResumeResponse> {
        let (call, messages) = self.calls.accept(request);
        let (request, file) =
            join_upload(messages, |run| call.origin.principal.check_run(run).map(drop)).await?;
        let caller = Caller::new(call, &request.run, request.incarnation, request.arrival)?;
        let is_first = caller.member.index() == 0;
        let claim = blocking::run(move || claim(request, is_first.then_some(&file))).await??;
        Ok(Response::new(self.gather(&self.resumes, Resume, caller, claim).await?))
    }
}

fn claim(request: pb::ResumeRequest, file: Option<&Vec<u8>>) -> Result<Claim> {
    request.registered.iter().try_for_each(|name| check_name("state's name", name))?;
    let (checkpoint, file) = match required(request.checkpoint, "checkpoint's label or sha256")? {
        resume_request::Checkpoint::Label(label) => {
            check_name("snapshot label", &label)?;
            (CheckpointName::Label(label), None)
        }
        resume_request::Checkpoint::Sha256(sha256) => {
            check_name("sha256", &sha256)?;
            let file = file.map(|bytes| Snapshot::from_json(bytes)).transpose()?;
            let is_as_named = file.as_ref().is_none_or(|file| file.sha256() == sha256);
            ensure!(is_as_named, InvalidArgument, "the file's sha256 is not {sha256}");
            (CheckpointName::Sha256(sha256), file)
        }
        resume_request::Checkpoint::Fresh(pb::FreshStart { root_seed }) => {
            (CheckpointName::Fresh { root_seed }, None)
        }
    };
    let pb::ResumeRequest { allow_resize, keep_shared, .. } = request;
    let registered = request.registered.into_iter().collect();
    Ok(Claim { checkpoint, file, registered, allow_resize, keep_shared })
}

#[derive(Clone)]
struct Checkpoint {
    label: String,
    replace: bool,
    quota: Option<u64>,
}

impl Collective for Checkpoint {
    type Input = Contribution;
    type Reply = pb::CheckpointResponse;

    const METHOD: &str = "Checkpoint";

    fn name(&self) -> String {
        format!("checkpoint {:?}", self.label)
    }

    fn admit(&self, run: &mut RunTransaction, incarnation: u64) -> Result<()> {
        run.command(incarnation, |run| {
            run.check_checkpoint_label(&self.label, self.replace).map(drop)
        })
    }

    fn apply(
        &self,
        run: &mut RunTransaction,
        inputs: Vec<Contribution>,
    ) -> Result<Vec<Self::Reply>> {
        let count = inputs.len();
        let (shared, replaced) = run.checkpoint(&self.label, inputs)?;
        run.check_snapshot_quota(self.quota)?;
        let mut replies = vec![pb::CheckpointResponse { replaced, ..Default::default() }; count];
        for SharedState { name, members } in shared {
            // Telling each of a thousand members about all the others would take megabytes.
            for &member in members.iter().filter(|&&member| member != 0) {
                let other = if member == members[0] { members[1] } else { members[0] };
                let pair = vec![member.min(other), member.max(other)];
                let shared = pb::SharedState { name: name.clone(), members: pair };
                replies[member as usize].shared.push(shared);
            }
            replies[0].shared.push(pb::SharedState { name, members });
        }
        Ok(replies)
    }
}

#[derive(Clone)]
struct Resume;

impl Collective for Resume {
    type Input = Claim;
    type Reply = pb::ResumeResponse;

    const METHOD: &str = "Resume";

    fn name(&self) -> String {
        "restore".to_owned()
    }

    fn subject(&self, inputs: &[Claim]) -> String {
        match inputs[0].checkpoint {
            CheckpointName::Fresh { .. } => "fresh start".to_owned(),
            _ => self.name(),
        }
    }

    /// Where there is no run, there is no history that a stale member could rewind.
    fn admit(&self, run: &mut RunTransaction, incarnation: u64) -> Result<()> {
        if run.incarnation()? == 0 { Ok(()) } else { run.command(incarnation, |_| Ok(())) }
    }

    fn apply(&self, run: &mut RunTransaction, inputs: Vec<Claim>) -> Result<Vec<Self::Reply>> {
        let resumed = run.resume(inputs)?;
        let reply = |attachment: crate::Attachment| pb::ResumeResponse {
            incarnation: 0,
            root_seed: resumed.root_seed,
            label: resumed.label.clone().unwrap_or_default(),
            saved_members: resumed.saved_members,
            attachment: Some(attachment.into()),
            undo_label: resumed.undo_label.clone().unwrap_or_default(),
            partly_shared: Vec::new(),
        };
        let mut replies: Vec<_> = resumed.attachments.into_iter().map(reply).collect();
        replies[0].partly_shared = resumed.partly_shared;
        Ok(replies)
    }
}
