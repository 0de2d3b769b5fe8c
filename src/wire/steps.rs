//! A training step as the points at which two runs are compared, each with a path and a source.
//!
//! Stored digests are sums over these points, so their spelling never changes.

use std::collections::HashMap;

use itertools::Itertools;
use prost::Message;

use super::pb::{self, TensorsKind, slot_loss::Loss, slot_record::What};
use super::required;
use crate::base::error::{Result, ensure};
use crate::base::limits::{MEMBERS, NAME_BYTES, SETTINGS_BYTES};
use crate::model::names::check_text;
use crate::model::{AuditRecord, NO_UPDATE, ScopePath, source};
use crate::rng::PathElement;

/// Lists of tensors, by their ids.
pub type Names = HashMap<u64, Vec<pb::TensorName>>;

/// The end of a parameter's name that its path has.
const NAME_IN_A_PATH: usize = 240;

impl TensorsKind {
    pub fn is_state(self) -> bool {
        matches!(self, Self::StartState | Self::CheckpointState | Self::EndState)
    }

    fn source(self) -> &'static str {
        match self {
            Self::Unspecified | Self::Gradients | Self::SkippedUpdate => source::GRADIENT,
            Self::Weights => source::WEIGHT,
            Self::Buffers => source::BUFFER,
            Self::StartState => source::START_STATE,
            Self::CheckpointState => source::CHECKPOINT_STATE,
            Self::EndState => source::END_STATE,
        }
    }
}

impl pb::SlotData {
    /// Each sample's index or key.
    pub fn samples(&self) -> impl Iterator<Item = String> {
        self.indices.iter().map(u64::to_string).chain(self.keys.iter().cloned())
    }
}

/// Of a part that a member sends.
pub fn check(part: &pb::StepRecord) -> Result<()> {
    ensure!(part.step < u64::MAX, InvalidArgument, "step {} has no next one", part.step);
    ensure!(part.member < MEMBERS, InvalidArgument, "the limit is {MEMBERS} members");
    let settings = part.start.as_ref().map_or(0, Message::encoded_len);
    ensure!(
        settings <= SETTINGS_BYTES,
        InvalidArgument,
        "the limit is {SETTINGS_BYTES} bytes of settings"
    );
    let verdict = part.verdict.as_ref().map_or(0, Message::encoded_len);
    ensure!(
        verdict <= SETTINGS_BYTES,
        InvalidArgument,
        "the limit is {SETTINGS_BYTES} bytes of a verdict"
    );
    for slot in &part.slots {
        check_text("stream's name", &slot.stream, NAME_BYTES)?;
        required(slot.what.as_ref(), "slot's data, draws or loss")?;
    }
    for tensors in &part.tensors {
        let kind = Some(tensors.kind()).filter(|&it| it != TensorsKind::Unspecified);
        required(kind, "kind of the tensors")?;
    }
    Ok(())
}

pub fn check_names(tensors: &pb::Tensors, names: &[pb::TensorName]) -> Result<()> {
    let (count, is_skipped) =
        (tensors.checksums.len(), tensors.kind() == TensorsKind::SkippedUpdate);
    ensure!(
        !names.is_empty() && names.len() == if is_skipped { 1 } else { count },
        InvalidArgument,
        "the list of tensors {} has {} names for {count} checksums; send the names the first time",
        tensors.list,
        names.len()
    );
    Ok(())
}

/// In no order. A point has half a checksum where the server has kept only that.
pub fn points(record: &pb::StepRecord, names: &Names) -> Vec<AuditRecord> {
    let of_slots = record.slots.iter().filter_map(|it| point_of_slot(record.step, it));
    let of_tensors = record.tensors.iter().flat_map(|it| {
        let names = names.get(&it.list).unwrap_or(&it.names);
        (0..).zip(names).filter_map(|(place, name)| point_of_tensor(record.step, it, place, name))
    });
    of_slots.chain(of_tensors).collect()
}

/// Adds to the stream of the same name and source, if there is one.
pub fn add_stream(streams: &mut Vec<pb::AuditStream>, more: pb::AuditStream) {
    match streams.iter_mut().find(|it| it.source == more.source && it.name == more.name) {
        Some(stream) => {
            stream.sum = stream.sum.wrapping_add(more.sum);
            stream.records = stream.records.wrapping_add(more.records);
            stream.blank_records = stream.blank_records.wrapping_add(more.blank_records);
            stream.order = stream.order.min(more.order);
        }
        None => streams.push(more),
    }
}

fn point_of_slot(step: u64, slot: &pb::SlotRecord) -> Option<AuditRecord> {
    let path = path([slot.stream.as_str().into(), step.into(), slot.slot.into()], slot.repeat);
    let made_at_ns = slot.made_at_ns;
    let (source, fingerprint, detail) = match slot.what.as_ref()? {
        What::Data(data) => {
            let checks = data.sample_checks.chunks(3).map(hex::encode);
            let mut samples = data.samples().zip(checks).map(|(it, check)| format!("{it}={check}"));
            (source::DATA, format!("{:016x}", data.checksum), samples.join(" "))
        }
        What::Draws(pb::SlotDraws { generators }) => {
            let ends = generators.iter().map(|it| (it.library.as_str(), it.checksum));
            return Some(AuditRecord { made_at_ns, ..AuditRecord::of_scope(path, ends) });
        }
        What::Loss(pb::SlotLoss { loss, dtype, .. }) => {
            let fingerprint = match (*loss)? {
                Loss::Value(value) => format!("{} dtype={dtype}", as_python_prints(value)),
                Loss::Checksum(checksum) => format!("{checksum:016x}"),
            };
            (source::LOSS, fingerprint, String::new())
        }
    };
    Some(AuditRecord {
        path,
        source: source.to_owned(),
        fingerprints: vec![fingerprint],
        made_at_ns,
        detail,
    })
}

fn point_of_tensor(
    step: u64,
    all: &pb::Tensors,
    place: u32,
    tensor: &pb::TensorName,
) -> Option<AuditRecord> {
    let (kind, index, name) = (all.kind(), place as usize, tensor.name.as_str());
    let whole = all.checksums.get(index).map(|it| format!("{it:016x}"));
    let checksum = whole.or_else(|| all.halves.get(index).map(|it| format!("{it:08x}")));
    let fingerprint = match (kind, all.amended.get(&place)) {
        (TensorsKind::SkippedUpdate, _) => NO_UPDATE.to_owned(),
        (_, Some(later)) => format!("{} then {later:016x}", checksum?),
        (_, None) => checksum?,
    };
    // A state's paths have no numbers, so that one more tensor does not move the others.
    let (path, order) = if kind.is_state() {
        (path(["state".into(), step.into(), name.into()], 0), tensor.number)
    } else {
        let end = &name[name.ceil_char_boundary(name.len().saturating_sub(NAME_IN_A_PATH))..];
        (path(["train".into(), step.into(), tensor.number.into(), end.into()], tensor.repeat), 0)
    };
    Some(AuditRecord {
        path,
        source: kind.source().to_owned(),
        fingerprints: vec![fingerprint],
        made_at_ns: all.made_at_ns.saturating_add(order.into()),
        detail: String::new(),
    })
}

fn path<const N: usize>(elements: [PathElement; N], repeat: u32) -> ScopePath {
    let repeat = (repeat > 0).then(|| repeat.into());
    ScopePath::unchecked(&elements.into_iter().chain(repeat).collect_vec())
}

/// Both languages print the shortest digits, and use an exponent for the same numbers.
fn as_python_prints(value: f64) -> String {
    let text = format!("{value:?}").to_lowercase();
    match text.split_once('e').map(|(digits, exponent)| (digits, exponent.parse::<i32>())) {
        Some((digits, Ok(exponent))) => format!("{digits}e{exponent:+03}"),
        _ => text,
    }
}

#[cfg(test)]
mod tests {
    use super::as_python_prints;

    /// The texts are CPython's `repr` of the same numbers.
    #[test]
    fn a_loss_is_spelled_as_python_spells_it() {
        let texts = [
            "0.0",
            "-0.0",
            "2.0",
            "0.0001",
            "9.5e-05",
            "1e-300",
            "1000000000000000.0",
            "1e+16",
            "-inf",
            "nan",
        ];
        assert_eq!(texts.map(|it| as_python_prints(it.parse().unwrap())), texts);
    }
}
