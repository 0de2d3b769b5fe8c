//! Finding ranks that would draw the same numbers.

use std::fmt::Display;

use itertools::Itertools;

use super::InspectedState;
use crate::formats::Stream;

const MOST_LISTED: usize = 8;

/// Ranks are compared by stream. Files of no known rank may well be one generator at different
/// times, so they are compared only for being identical.
pub fn warnings(states: &[InspectedState]) -> Vec<String> {
    let key = |(_, it): &(usize, &InspectedState)| match it.rank {
        Some(_) => (true, it.state.stream()),
        None => (false, Stream::Unseeded { fingerprint: it.state.fingerprint() }),
    };
    let groups = states.iter().enumerate().into_group_map_by(key).into_values();
    let in_order = groups.sorted_by_key(|group| group[0].0);
    in_order
        .filter_map(|group| warning(&group.into_iter().map(|(_, it)| it).collect_vec()))
        .collect()
}

fn warning(group: &[&InspectedState]) -> Option<String> {
    let holder =
        |it: &InspectedState| it.rank.clone().unwrap_or_else(|| it.file.display().to_string());
    let holders = group.iter().map(|it| holder(it)).unique().collect_vec();
    if holders.len() < 2 {
        return None;
    }
    let first = group[0];
    let who = if first.rank.is_some() { "ranks" } else { "files" };
    let seed = first.state.seed().map(|seed| format!("seed {seed}"));
    let entries = group.iter().map(|it| it.state.entry()).filter(|it| !it.is_empty()).unique();
    let entries = Some(entries.collect_vec()).filter(|it| !it.is_empty());
    let facts = seed.into_iter().chain(entries.map(|it| format!("in {}", listed(&it)))).join(", ");

    let positions = group.iter().map(|it| (it.state.fingerprint(), holder(it))).unique();
    let effect = match positions.map(|(fingerprint, _)| fingerprint).all_unique() {
        true => "at different positions, so one will draw what another has drawn",
        false => "at the same position, so they will draw the same numbers",
    };
    let facts = if facts.is_empty() { facts } else { format!(" ({facts})") };
    Some(format!(
        "{who} {} hold the same {} stream{facts} {effect}",
        listed(&holders),
        first.state.kind()
    ))
}

fn listed(items: &[impl Display]) -> String {
    match items {
        [] => String::new(),
        [only] => only.to_string(),
        [most @ .., last] if most.len() <= MOST_LISTED => {
            format!("{} and {last}", most.iter().join(", "))
        }
        _ => format!(
            "{} and {} more",
            items[..MOST_LISTED].iter().join(", "),
            items.len() - MOST_LISTED
        ),
    }
}
