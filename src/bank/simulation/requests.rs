//! Putting a simulated request to the state machine, as the services would.

use itertools::Itertools;

use super::audit::{Op, Outcome};
use crate::bank::machine::{CallId, CheckpointName, Claim, Contribution, RunTransaction};
use crate::base::error::Result;
use crate::model::{Attachment, GeneratorId, LocalState, Reserve};
use crate::wire::pb;

#[derive(Clone, Debug)]
pub struct Request {
    pub client: usize,
    pub id: CallId,
    pub incarnation: u64,
    pub op: Op,
}

pub fn generator() -> GeneratorId {
    GeneratorId::named("g").unwrap()
}

pub fn execute(run: &mut RunTransaction, request: &Request) -> Result<Outcome> {
    match &request.op {
        Op::Reserve { count, key } => single(run, request, |run| {
            let request = Reserve { key: key.clone(), ..Reserve::new(*count) };
            Ok(Some(run.reserve(&generator(), &request)?.into()))
        }),
        Op::Reseed(seed) => {
            single(run, request, |run| run.manual_seed(&generator(), *seed).map(|()| None))
        }
        Op::Snapshot(label) => {
            single(run, request, |run| run.create_snapshot(label, None).map(|_| None))
        }
        Op::Restore(label) => single(run, request, |run| {
            run.restore(run.load_snapshot(label)?, &Default::default()).map(|_| None)
        }),
        Op::Checkpoint { label, states } => collective(run, request, states.len(), |run| {
            run.checkpoint(label, states.iter().map(contribution).collect())?;
            Ok(vec![Attachment::default(); states.len()])
        }),
        Op::Resume { label, members } => collective(run, request, *members, |run| {
            Ok(run.resume((0..*members).map(|_| claim(label)).collect())?.attachments)
        }),
    }
}

fn single(
    run: &mut RunTransaction,
    request: &Request,
    command: impl FnOnce(&mut RunTransaction) -> Result<Option<pb::Reservation>>,
) -> Result<Outcome> {
    let reply = run.command_once(request.id, request.incarnation, |run| {
        let reservation = command(run)?;
        Ok(pb::ReserveOffsetsResponse {
            incarnation: run.incarnation()?,
            reservation,
            ..Default::default()
        })
    })?;
    let range = reply.reservation.map(|it| (it.seed(), it.offset()));
    Ok(Outcome { incarnation: reply.incarnation, range, states: Vec::new() })
}

fn collective(
    run: &mut RunTransaction,
    request: &Request,
    members: usize,
    apply: impl FnOnce(&mut RunTransaction) -> Result<Vec<Attachment>>,
) -> Result<Outcome> {
    let tokens = (0..members as u64).map(|member| request.id.sequence << 8 | member).collect_vec();
    let replies = run.collective_once(&tokens, request.incarnation, |run| {
        let (attachments, incarnation) = (apply(run)?, run.incarnation()?);
        let reply = |it: Attachment| pb::ResumeResponse {
            incarnation,
            attachment: Some(it.into()),
            ..Default::default()
        };
        Ok(attachments.into_iter().map(reply).collect())
    })?;
    let states = replies.iter().flat_map(|it| &it.attachment).flat_map(|it| it.states.values());
    let states = states.map(|it| it.data[0]).collect();
    Ok(Outcome { incarnation: replies[0].incarnation, range: None, states })
}

fn contribution(state: &u8) -> Contribution {
    let states = [("own".to_owned(), LocalState::new(vec![*state]))].into();
    let attachment = Attachment { states, ..Attachment::default() };
    Contribution { attachment, distinct: Vec::new(), keep: 0, replace: false }
}

fn claim(label: &str) -> Claim {
    Claim {
        checkpoint: CheckpointName::Label(label.to_owned()),
        file: None,
        registered: Default::default(),
        allow_resize: false,
        keep_shared: false,
    }
}
