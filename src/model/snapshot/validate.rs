//! Checks that a snapshot describes a run that could have come about. Anyone can compute a
//! checksum, so a right one is no proof of that.

use std::collections::BTreeSet;

use super::Snapshot;
use super::contents::{Contents, Generator, Key, State};
use super::document::Document;
use crate::base::error::{Result, ensure, error};
use crate::base::limits::{GENERATORS_PER_RUN, KEYS_PER_STATE, STATES_PER_GENERATOR};
use crate::model::names::{check_key, check_name, check_node};
use crate::model::{GeneratorKind, Reservation, check_device_counts, device_type};
use crate::rng::DERIVATION_VERSION;

impl Snapshot {
    pub(crate) fn validate(&self) -> Result<()> {
        check_document(&self.document)
            .map_err(|cause| error!(InvalidSnapshot, "the snapshot is invalid: {cause}"))
    }
}

fn check_document(document: &Document) -> Result<()> {
    check_name("run name", &document.run)?;
    document.label.as_deref().map_or(Ok(()), |label| check_name("label", label))?;
    document.created_at()?;
    ensure!(
        document.derivation_version == DERIVATION_VERSION,
        InvalidSnapshot,
        "it derives seeds with version {}, and this seedbank knows only {DERIVATION_VERSION}",
        document.derivation_version
    );
    check_layout(&document.contents)?;

    for member in document.contents.members.iter().flatten() {
        member.attachment()?.check()?;
    }
    ensure!(
        document.contents.generators.len() as u64 <= GENERATORS_PER_RUN,
        InvalidSnapshot,
        "it has over {GENERATORS_PER_RUN} generators, which is the limit"
    );
    let mut seen = BTreeSet::new();
    for generator in &document.contents.generators {
        let kind = generator.id.kind()?;
        check_generator(&kind, generator).map_err(|cause| cause.within(&kind))?;
        ensure!(!seen.contains(&kind), InvalidSnapshot, "{kind} appears twice");
        seen.insert(kind);
    }
    Ok(())
}

fn check_layout(contents: &Contents) -> Result<()> {
    for rule in &contents.seed_overrides {
        rule.node.as_deref().map_or(Ok(()), check_node)?;
        rule.device_type.as_deref().map_or(Ok(()), check_spelling)?;
    }
    let (mut renamed, mut derived_as) = (BTreeSet::new(), BTreeSet::new());
    for (label, node) in &contents.nodes {
        check_node(label)?;
        node.device_counts.keys().try_for_each(|device_type| check_spelling(device_type))?;
        check_device_counts(&node.device_counts)?;
        if let Some(other) = &node.derives_as {
            renamed.insert(label);
            derived_as.insert(other);
        }
    }
    ensure!(renamed == derived_as, InvalidSnapshot, "two nodes would derive the same seeds");
    Ok(())
}

fn check_spelling(spelling: &str) -> Result<()> {
    let usual = device_type(spelling)?;
    ensure!(usual == spelling, InvalidSnapshot, "the device type {spelling:?} must be {usual:?}");
    Ok(())
}

fn check_generator(kind: &GeneratorKind, generator: &Generator) -> Result<()> {
    ensure!(
        generator.created_seed.is_some() == matches!(kind, GeneratorKind::Named(_)),
        InvalidSnapshot,
        "named generators, and no others, have a created_seed"
    );
    let (index, count) = (generator.state_index as usize, generator.states.len());
    ensure!(
        count <= STATES_PER_GENERATOR as usize,
        InvalidSnapshot,
        "it has over {STATES_PER_GENERATOR} states"
    );
    ensure!(
        index < count,
        InvalidSnapshot,
        "its state_index is {index}, but it has {count} states"
    );
    generator.states.iter().try_for_each(check_state)
}

fn check_state(state: &State) -> Result<()> {
    state.moved_engine()?;
    ensure!(
        state.keys.len() as u64 <= KEYS_PER_STATE,
        InvalidSnapshot,
        "a state has over {KEYS_PER_STATE} keys, which is the limit"
    );
    let mut ranges = Vec::with_capacity(state.keys.len());
    for (name, key) in &state.keys {
        check_key("key", name)?;
        let range = range_of(key).filter(|range| range.end() <= state.offset.0);
        let range = range.ok_or_else(|| {
            error!(InvalidSnapshot, "key {name:?} is not an aligned range below the state's offset")
        })?;
        ranges.push((range.offset, range.end(), name));
    }
    ranges.sort_unstable();
    for [(_, end, first), (start, _, second)] in ranges.array_windows() {
        ensure!(end <= start, InvalidSnapshot, "keys {first:?} and {second:?} overlap");
    }
    for prefix in &state.retired_prefixes {
        check_key("retired prefix", prefix)?;
        let next_key = state.keys.range::<String, _>(prefix..).next();
        let in_use = next_key.is_some_and(|(name, _)| name.starts_with(prefix));
        ensure!(!in_use, InvalidSnapshot, "a key starts with the retired prefix {prefix:?}");
    }
    Ok(())
}

fn range_of(key: &Key) -> Option<Reservation> {
    Reservation::place(key.seed.0, key.offset.0, key.count.0, key.alignment)
        .filter(|range| range.offset == key.offset.0 && range.count > 0)
}
