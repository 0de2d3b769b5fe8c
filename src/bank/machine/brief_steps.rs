//! Reading only what folding would leave of a stored step. Decoding all of it, to throw most away,
//! would take most of the time of a long job's plot. The tags are those of `step.proto`.

use bytes::Bytes;
use itertools::Itertools;
use prost::Message;

use super::records::{Record, StepPiece};
use crate::base::error::{Result, error};
use crate::wire::pb::{self, slot_record::What};

#[derive(Message)]
pub struct BriefStepPiece {
    #[prost(message, required, tag = "1")]
    piece: Piece,
}

impl Record for BriefStepPiece {
    const TABLE: u8 = StepPiece::TABLE;
}

#[derive(Message)]
struct Piece {
    #[prost(message, required, tag = "1")]
    record: Step,
    #[prost(bytes = "bytes", repeated, tag = "2")]
    streams: Vec<Bytes>,
    #[prost(bool, tag = "3")]
    folded: bool,
}

#[derive(Message)]
struct Step {
    #[prost(uint64, tag = "1")]
    step: u64,
    #[prost(fixed64, tag = "2")]
    attempt: u64,
    #[prost(message, repeated, tag = "4")]
    slots: Vec<Slot>,
    #[prost(message, repeated, tag = "5")]
    tensors: Vec<Tensors>,
}

#[derive(Message)]
struct Slot {
    #[prost(uint32, tag = "1")]
    slot: u32,
    #[prost(bytes = "bytes", tag = "2")]
    stream: Bytes,
    #[prost(uint32, tag = "3")]
    repeat: u32,
    #[prost(message, optional, tag = "7")]
    loss: Option<pb::SlotLoss>,
}

#[derive(Message)]
struct Tensors {
    #[prost(int32, tag = "1")]
    kind: i32,
}

impl BriefStepPiece {
    pub fn into_piece(self, with_digests: bool) -> Result<pb::StepPiece> {
        let Piece { record: Step { step, attempt, slots, tensors }, streams, folded } = self.piece;
        let slots = slots.into_iter().filter_map(|Slot { slot, stream, repeat, loss }| {
            let (what, stream) = (Some(What::Loss(loss?)), String::from_utf8_lossy(&stream).into());
            Some(pb::SlotRecord { slot, stream, repeat, what, made_at_ns: 0 })
        });
        let kinds = tensors.iter().map(|it| it.kind).unique();
        let tensors = kinds.map(|kind| pb::Tensors { kind, ..Default::default() }).collect();
        let record =
            pb::StepRecord { step, attempt, slots: slots.collect(), tensors, ..Default::default() };
        let streams = streams.into_iter().filter(|_| with_digests).map(pb::AuditStream::decode);
        let streams = streams
            .try_collect()
            .map_err(|cause| error!(Storage, "a step's digest is unreadable: {cause}"))?;
        Ok(pb::StepPiece { record: Some(record), streams, folded })
    }
}
