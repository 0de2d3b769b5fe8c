//! What is left of a training step in brief, and once it is folded.

use super::World;
use crate::wire::pb::{self, slot_loss::Loss, slot_record::What};

#[test]
fn a_brief_step_and_a_folded_one_have_the_losses_the_kinds_and_the_digest() {
    let slot = |what| pb::SlotRecord {
        slot: 3,
        stream: "train".into(),
        repeat: 1,
        what: Some(what),
        made_at_ns: 0,
    };
    let loss = slot(What::Loss(pb::SlotLoss {
        loss: Some(Loss::Value(0.5)),
        dtype: "float32".into(),
        scale: 2.0,
    }));
    let data = slot(What::Data(pb::SlotData { indices: vec![7], ..Default::default() }));
    let kind = pb::Tensors { kind: pb::TensorsKind::Weights.into(), ..Default::default() };
    let names = vec![pb::TensorName { name: "w".into(), ..Default::default() }];
    let weights = pb::Tensors { names, checksums: vec![u64::MAX], ..kind.clone() };
    let record = |step, slots, tensors| pb::StepRecord {
        step,
        attempt: 9,
        slots,
        tensors,
        ..Default::default()
    };
    let second_step = |limit, brief, without_digests| {
        let parts = (0..3)
            .map(|step| record(step, vec![data.clone(), loss.clone()], vec![weights.clone()]));
        let request = pb::ListStepsRequest { brief, without_digests, ..Default::default() };
        let listed = World::default().on_run(|run| {
            run.join(None).and_then(|_| run.record_steps(parts.collect(), limit))?;
            run.list_steps(request)
        });
        listed.unwrap().items.remove(1)
    };

    let whole = second_step(u64::MAX, false, false);
    assert_eq!((whole.record.unwrap().slots.len(), whole.streams.len()), (2, 3));
    let record = Some(record(1, vec![loss.clone()], vec![kind]));
    let brief = pb::StepPiece { record, streams: whole.streams, folded: false };
    assert_eq!(second_step(u64::MAX, true, false), brief);
    assert_eq!(second_step(0, false, false), pb::StepPiece { folded: true, ..brief.clone() });
    assert_eq!(second_step(u64::MAX, true, true), pb::StepPiece { streams: Vec::new(), ..brief });
}
