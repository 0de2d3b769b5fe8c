//! Keyed reservations, in the form of audit records.

use itertools::Itertools;

use crate::base::error::Result;
use crate::model::snapshot::Snapshot;
use crate::model::{AuditRecord, GeneratorKind, ScopePath};
use crate::rng::PathElement;

/// In the order of audit records.
pub fn keys(snapshot: &Snapshot) -> Result<Vec<AuditRecord>> {
    let mut keys = Vec::new();
    for generator in &snapshot.contents().generators {
        let (owner, of) = match generator.id.kind()? {
            GeneratorKind::Named(name) => (name, ""),
            GeneratorKind::Device(device) => (device.to_string(), " of the device"),
        };
        for (index, state) in generator.states.iter().enumerate() {
            let within = if index == 0 { String::new() } else { format!(" in state {index}") };
            for (name, key) in &state.keys {
                let path =
                    [owner.as_str().into()].into_iter().chain(cut_at_numbers(name)).collect_vec();
                keys.push(AuditRecord {
                    path: ScopePath::unchecked(&path),
                    source: format!("key {name:?}{of}{within}"),
                    fingerprints: vec![key.to_string()],
                    made_at_ns: 0,
                    detail: String::new(),
                });
            }
        }
    }
    keys.sort_by(super::by_place);
    Ok(keys)
}

/// So that `step9` comes before `step10`, and among the audit records of step 9.
fn cut_at_numbers(mut rest: &str) -> impl Iterator<Item = PathElement<'_>> {
    std::iter::from_fn(move || {
        let is_number = rest.chars().next()?.is_ascii_digit();
        let end = rest.find(|it: char| it.is_ascii_digit() != is_number).unwrap_or(rest.len());
        let piece;
        (piece, rest) = rest.split_at(end);
        Some(piece.parse::<u64>().map_or(piece.into(), Into::into))
    })
}
