//! What happens once the last member has arrived at a checkpoint or a resume. Waiting for it is
//! the server's business, and leaves no trace here.

use std::collections::{BTreeMap, BTreeSet};

use itertools::Itertools;
use prost::Message;

use super::events::Action;
use super::records::{Label, MemberReply};
use super::snapshots::{UNDO_PREFIX, check_label};
use super::{RunTransaction, system_time};
use crate::base::error::{Result, bail, ensure, error};
use crate::base::text::members;
use crate::model::snapshot::Snapshot;
use crate::model::snapshot::contents::Contents;
use crate::model::{Attachment, SharedState};

/// What one member brings to a checkpoint.
#[derive(Clone)]
pub struct Contribution {
    pub attachment: Attachment,
    pub distinct: Vec<String>,
    pub keep: u32,
    pub replace: bool,
}

/// What one member brings to a resume.
#[derive(Clone)]
pub struct Claim {
    pub checkpoint: CheckpointName,
    /// Member 0's, if it names a checksum.
    pub file: Option<Snapshot>,
    pub registered: BTreeSet<String>,
    pub allow_resize: bool,
    pub keep_shared: bool,
}

#[derive(Clone, PartialEq, Eq, Hash)]
pub enum CheckpointName {
    Label(String),
    Sha256(String),
    Fresh { root_seed: Option<u64> },
}

#[derive(Default)]
pub struct Resumption {
    pub root_seed: u64,
    pub label: Option<String>,
    pub saved_members: u32,
    /// One for each member that resumes.
    pub attachments: Vec<Attachment>,
    pub undo_label: Option<String>,
    pub partly_shared: Vec<String>,
}

impl RunTransaction<'_, '_> {
    /// `contributions` has one for each member, in order. Returns the states that they share, and
    /// whether a checkpoint of this incarnation was replaced.
    pub fn checkpoint(
        &mut self,
        label: &str,
        contributions: Vec<Contribution>,
    ) -> Result<(Vec<SharedState>, bool)> {
        let replace = contributions.iter().all(|it| it.replace);
        let replaced = self.check_checkpoint_label(label, replace)?;
        let (shared, keep) = (shared_states(&contributions), contributions[0].keep);
        self.discard_snapshot(&self.row.text(label))?;
        self.check_room_for_snapshot()?;
        self.store_cut(label, contributions.into_iter().map(|it| it.attachment).collect())?;
        if keep > 0 {
            let stored = self.txn.scan::<Label>(&self.row)?.into_iter();
            let checkpoints = stored.filter(|(label, it)| {
                it.member_count > 0 && !label.as_bytes().starts_with(UNDO_PREFIX.as_bytes())
            });
            let worthiest_last = checkpoints.sorted_by_key(|(_, it)| (!it.is_abandoned, it.number));
            for (rest, _) in worthiest_last.rev().skip(keep as usize) {
                self.discard_snapshot(&self.row.join(&rest))?;
            }
        }
        Ok((shared, replaced))
    }

    /// A checkpoint from before a restore belongs to a history that is being replayed, so its label
    /// is free. That of any other snapshot never is. Returns whether `replace` was needed.
    pub fn check_checkpoint_label(&self, label: &str, replace: bool) -> Result<bool> {
        check_label(label)?;
        let incarnation = self.header()?.incarnation;
        let existing = self.txn.get::<Label>(&self.row.text(label))?;
        ensure!(
            existing.as_ref().is_none_or(|it| it.member_count > 0),
            AlreadyExists,
            "run {:?} already has a snapshot {label:?}, which is not a checkpoint",
            self.name
        );
        let is_taken = existing.is_some_and(|it| it.incarnation == incarnation);
        ensure!(
            replace || !is_taken,
            AlreadyExists,
            "run {:?} already has a snapshot {label:?}, and has not been restored since; resume from it, \
             use another label, or to start again join with fresh=True",
            self.name
        );
        Ok(is_taken)
    }

    /// `claims` has one for each member, in order.
    pub fn resume(&mut self, mut claims: Vec<Claim>) -> Result<Resumption> {
        let snapshot = match (claims[0].file.take(), &claims[0].checkpoint) {
            (Some(file), _) => file,
            (None, CheckpointName::Label(label)) if claims.iter().all(|it| it.may_mean(label)) => {
                self.load_snapshot(label)?
            }
            (None, fresh @ &CheckpointName::Fresh { root_seed })
                if claims.iter().all(|it| it.checkpoint == *fresh) =>
            {
                return self.start_afresh(root_seed, claims.len());
            }
            _ => return Err(disagreement(&claims)),
        };
        if !claims.iter().all(|claim| claim.means(&snapshot)) {
            return Err(disagreement(&claims));
        }
        let saved = snapshot.attachments();
        let (saved_members, label) = (saved.len() as u32, snapshot.label().map(str::to_owned));
        let (attachments, partly_shared) = if saved.len() == claims.len() {
            check_registered(&saved, &claims)?;
            (saved, Vec::new())
        } else {
            ensure!(
                claims.iter().all(|claim| claim.allow_resize),
                CheckpointMismatch,
                "the checkpoint holds the states of {saved_members} members, and the job has {}; to \
                 reseed the states inside its processes, every member must allow a resize \
                 (on_resize=\"derive\")",
                claims.len()
            );
            check_registered_across_resize(&saved, &claims)?;
            (outlines(&saved, &claims), partly_shared(&saved))
        };
        let root_seed = snapshot.root_seed();
        let undo_label = self.restore_as(Action::Resume, snapshot, &BTreeMap::new())?;
        Ok(Resumption { root_seed, label, saved_members, attachments, undo_label, partly_shared })
    }

    fn start_afresh(&mut self, root_seed: Option<u64>, members: usize) -> Result<Resumption> {
        let root_seed = root_seed.unwrap_or_else(|| self.random_seed());
        let empty =
            Snapshot::new(&self.name, None, system_time(self.now_ms), Contents::empty(root_seed));
        let history = self.random_token();
        let start = |run: &mut Self| run.restore_into(history, empty, &BTreeMap::new());
        let undo_label = self.noting(Action::StartAfresh, "", start)?;
        if let Some(undo_label) = &undo_label {
            self.set_snapshots_aside(undo_label)?;
        }
        let attachments = vec![Attachment::default(); members];
        Ok(Resumption { root_seed, attachments, undo_label, ..Resumption::default() })
    }

    /// Applies a call for which the members met in `incarnation`, unless their tokens show that it
    /// has been. Only the last call's replies are kept, since no member can be retrying an earlier
    /// one once all have reached this one.
    pub fn collective_once<T: Message + Default>(
        &mut self,
        tokens: &[u64],
        incarnation: u64,
        apply: impl FnOnce(&mut Self) -> Result<Vec<T>>,
    ) -> Result<Vec<T>> {
        let earlier = (0..).zip(tokens).map(|(member, &token)| self.stored_reply(member, token));
        if let Some(replies) = earlier.collect::<Result<_>>()? {
            return Ok(replies);
        }
        ensure!(
            self.incarnation()? == incarnation,
            StaleIncarnation,
            "run {:?} was restored, deleted or created while its members were waiting; join it again",
            self.name
        );
        self.atomically(|run| {
            let replies = apply(run)?;
            run.txn.assert(replies.len() == tokens.len(), "each member gets one reply")?;
            run.txn.delete_under::<MemberReply>(&run.row)?;
            for (member, (&token, reply)) in (0_u32..).zip(tokens.iter().zip(&replies)) {
                let reply = reply.encode_to_vec().into();
                run.txn.put(&run.row.number(member), &MemberReply { token, reply });
            }
            Ok(replies)
        })
    }

    /// The reply to a collective call that has already taken effect.
    pub fn stored_reply<T: Message + Default>(&self, member: u32, token: u64) -> Result<Option<T>> {
        let stored =
            self.txn.get::<MemberReply>(&self.row.number(member))?.filter(|it| it.token == token);
        let reused = |_| error!(InvalidArgument, "the token was already used for another call");
        stored.map(|it| T::decode(it.reply).map_err(reused)).transpose()
    }
}

impl Claim {
    fn may_mean(&self, label: &str) -> bool {
        !matches!(&self.checkpoint, CheckpointName::Label(own) if own != label)
    }

    fn means(&self, snapshot: &Snapshot) -> bool {
        match &self.checkpoint {
            CheckpointName::Label(label) => snapshot.label() == Some(label),
            CheckpointName::Sha256(sha256) => snapshot.sha256() == sha256,
            CheckpointName::Fresh { .. } => false,
        }
    }
}

fn disagreement(claims: &[Claim]) -> crate::Error {
    let by_checkpoint = (0..).zip(claims).into_group_map_by(|(_, claim)| &claim.checkpoint);
    let groups = by_checkpoint.into_iter().sorted_by_key(|(_, group)| group[0].0);
    let mut brought = groups.take(4).map(|(checkpoint, group)| {
        let who = members(group.into_iter().map(|(member, _)| member));
        match checkpoint {
            CheckpointName::Label(label) => format!("{who} brought the label {label:?}"),
            CheckpointName::Sha256(sha256) => {
                format!("{who} brought the one with sha256 {sha256:.12}")
            }
            CheckpointName::Fresh { root_seed: None } => format!("{who} started afresh"),
            CheckpointName::Fresh { root_seed: Some(seed) } => {
                format!("{who} started afresh with the seed {seed}")
            }
        }
    });
    error!(CheckpointMismatch, "the members brought different checkpoints: {}", brought.join("; "))
}

fn check_registered(saved: &[Attachment], claims: &[Claim]) -> Result<()> {
    for (member, (Attachment { states, .. }, claim)) in saved.iter().zip(claims).enumerate() {
        if let Some(name) = claim.registered.iter().find(|&name| !states.contains_key(name)) {
            bail!(
                CheckpointMismatch,
                "member {member} has registered {name:?}, which is missing from the checkpoint"
            );
        }
        let is_overlooked = |&(name, _): &(&String, _)| !claim.registered.contains(name);
        if let Some((name, _)) = states.iter().filter(is_overlooked).find(|(_, it)| it.registered) {
            bail!(
                CheckpointMismatch,
                "the checkpoint has {name:?} for member {member}, which has not registered it"
            );
        }
    }
    Ok(())
}

/// A generator may move to another member, or belong to one that comes or goes. So this refuses
/// only one that no old member had, and one that all had and none has now.
fn check_registered_across_resize(saved: &[Attachment], claims: &[Claim]) -> Result<()> {
    let known: BTreeSet<_> = saved.iter().flat_map(|it| it.states.keys()).collect();
    let mut asked = claims.iter().take(saved.len()).flat_map(|it| &it.registered);
    if let Some(name) = asked.find(|name| !known.contains(name)) {
        bail!(CheckpointMismatch, "{name:?} is registered, and missing from the checkpoint");
    }
    let had_it = |old: &Attachment, name| old.states.get(name).is_some_and(|it| it.registered);
    let mut common = known.into_iter().filter(|&name| saved.iter().all(|old| had_it(old, name)));
    if let Some(name) = common.find(|&name| claims.iter().all(|it| !it.registered.contains(name))) {
        bail!(CheckpointMismatch, "the checkpoint has {name:?}, which no member has registered");
    }
    Ok(())
}

/// An attachment for each claim, with names and environments. A state's data belongs to nobody now,
/// unless all held it alike.
fn outlines(saved: &[Attachment], claims: &[Claim]) -> Vec<Attachment> {
    let is_shared = |name: &String| saved.iter().map(|it| it.states.get(name)).all_equal();
    let shared: BTreeSet<_> =
        saved.iter().take(1).flat_map(|it| it.states.keys()).filter(|it| is_shared(it)).collect();
    let outline = |(claim, mut old): (&Claim, Attachment)| {
        for (name, state) in &mut old.states {
            if !(claim.keep_shared && shared.contains(name)) {
                state.data = Vec::new();
            }
        }
        old
    };
    let old = saved.iter().cloned().cycle().pad_using(claims.len(), |_| Attachment::default());
    claims.iter().zip(old).map(outline).collect()
}

fn partly_shared(saved: &[Attachment]) -> Vec<String> {
    let holders =
        saved.iter().flat_map(|it| &it.states).map(|(name, it)| (name, &it.data)).counts();
    let by_some = holders.into_iter().filter(|&(_, count)| 1 < count && count < saved.len());
    by_some.map(|((name, _), _)| name.clone()).sorted().dedup().collect()
}

fn shared_states(contributions: &[Contribution]) -> Vec<SharedState> {
    let distinct: BTreeSet<_> = contributions.iter().flat_map(|it| &it.distinct).collect();
    let held = (0..).zip(contributions).flat_map(|(member, it)| {
        let states = it.attachment.states.iter().filter(|(name, _)| distinct.contains(name));
        states.map(move |(name, state)| ((name, &state.data), member))
    });
    let shared = held.into_group_map().into_iter().filter(|(_, members)| members.len() > 1);
    let shared = shared.map(|((name, _), members)| SharedState { name: name.clone(), members });
    shared.sorted_by(|a, b| (&a.name, &a.members).cmp(&(&b.name, &b.members))).collect()
}
