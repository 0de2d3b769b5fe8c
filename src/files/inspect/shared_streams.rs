//! Finding ranks that would draw the same numbers.

use std::collections::HashSet;
use std::path::Path;

use itertools::Itertools;

use super::InspectedState;
use super::rank_files::{RankFile, Writer, megatron_shard};
use crate::base::text::listed;
use crate::files::parent_directory;
use crate::formats::{Kind, Stream};
use crate::rng::Mt19937;

/// Words that tell a job's checkpoints apart, with or without a number after them.
const MOMENTS: [&str; 11] = [
    "checkpoint",
    "ckpt",
    "epoch",
    "step",
    "global",
    "iter",
    "iteration",
    "last",
    "latest",
    "best",
    "final",
];
/// How far one unseeded MT19937 is run on in search of another: 640,000 words.
const BLOCKS_AHEAD: usize = 1024;

/// Ranks are compared by stream. Files of no known rank may well be one generator at different
/// times, so they are compared only for being identical.
pub fn warnings(states: &[InspectedState]) -> Vec<String> {
    let (in_use, blocks) =
        (meant_to_differ(states), states.iter().filter_map(|it| it.state.mt19937()));
    let blocks = blocks.map(block).collect();
    let stream = |it: &InspectedState| match (it.state.stream(), it.state.mt19937()) {
        _ if it.rank.is_empty() => Stream::Unseeded(it.state.fingerprint()),
        (Stream::Unseeded(_), Some(engine)) => {
            Stream::Unseeded(format!("{:?}", furthest(engine, &blocks)))
        }
        (stream, _) => stream,
    };
    let groups = in_use.enumerate().into_group_map_by(|(_, it)| (it.rank.is_empty(), stream(it)));
    let in_order = groups.into_values().sorted_by_key(|group| group[0].0);
    in_order
        .filter_map(|group| warning(&group.into_iter().map(|(_, it)| it).collect_vec()))
        .chain(gpus_in_step(states))
        .collect()
}

/// One seed goes to all of a process's GPUs, so under `DataParallel` they draw the same masks.
fn gpus_in_step(states: &[InspectedState]) -> impl Iterator<Item = String> {
    let moved = states.iter().filter(|it| it.state.offset() > Some(0)).filter_map(|it| {
        let (list, index) = it.state.list_and_index()?;
        Some(((&it.file, list, it.state.seed()?, it.state.offset()?), index))
    });
    let alike = moved.into_group_map().into_iter().filter(|(_, gpus)| gpus.len() > 1);
    alike.sorted().map(|((file, list, seed, offset), gpus)| {
        let list = if list.is_empty() { String::new() } else { format!(", in {list}") };
        format!(
            "GPUs {} of {} hold the same stream (seed {seed}{list}) at the same offset {offset}, so \
             they will draw the same numbers",
            listed(&gpus),
            file.display()
        )
    })
}

/// Leaves out what ranks share on purpose, or never draw from.
fn meant_to_differ(states: &[InspectedState]) -> impl Iterator<Item = &InspectedState> {
    const HYBRID: &str = "hybrid_parallel_rng_state_tracker";
    let files = states.iter().map(|it| it.file.as_path()).dedup();
    let hybrid: HashSet<_> =
        states.iter().filter(|it| it.state.entry().contains(HYBRID)).map(|it| &it.file).collect();
    // Our trainers draw inside scopes, and leave the states outside them alike.
    let scoped: HashSet<_> =
        files.filter(|it| it.with_file_name("seedbank.json").exists()).collect();
    in_use(states).filter(move |it| {
        let entry = it.state.entry();
        // PaddleNLP's hybrid jobs have one stream for what must differ between all ranks.
        let is_local = ["local_seed", "model_parallel_rng"].iter().any(|it| entry.contains(it));
        let is_scoped =
            scoped.contains(it.file.as_path()) || entry.starts_with("seedbank.checkpoint.");
        !is_scoped && (is_local || !hybrid.contains(&it.file))
    })
}

/// A rank saves the generators of all its node's GPUs. If one has moved, that is the rank's own.
fn in_use(states: &[InspectedState]) -> impl Iterator<Item = &InspectedState> {
    fn list(it: &InspectedState) -> Option<(&Path, &str)> {
        let (list, _) = it.state.list_and_index().filter(|_| !it.rank.is_empty())?;
        Some((&it.file, list))
    }
    let moved: HashSet<_> =
        states.iter().filter(|it| it.state.offset() > Some(0)).filter_map(list).collect();
    states.iter().filter(move |it| {
        it.state.offset() != Some(0) || !list(it).is_some_and(|it| moved.contains(&it))
    })
}

/// Enough of an engine's words to tell them from any others. The first is only partly in use.
fn block(engine: &Mt19937) -> [u32; 4] {
    [1, 2, 3, 4].map(|index| engine.words()[index])
}

/// The last of `blocks` that `engine` comes to.
fn furthest(engine: &Mt19937, blocks: &HashSet<[u32; 4]>) -> [u32; 4] {
    let (mut ahead, mut draws) = (engine.clone(), [0; 624]);
    let later = (0..BLOCKS_AHEAD).map(|_| {
        ahead.fill(&mut draws);
        block(&ahead)
    });
    later.filter(|it| blocks.contains(it)).last().unwrap_or_else(|| block(engine))
}

fn warning(group: &[&InspectedState]) -> Option<String> {
    if group.iter().map(|it| party(it)).all_equal() {
        return None;
    }
    let first = group[0];
    let is_spread = !group.iter().map(|it| folder(it)).all_equal();
    let holder = |it: &&InspectedState| match it.rank.iter().join(".") {
        _ if it.rank.is_empty() => it.file.display().to_string(),
        rank if is_spread => format!("{rank} of {}", folder(it).display()),
        rank => rank,
    };
    let holders = group.iter().map(holder).unique().collect_vec();

    let by_position = group.iter().into_group_map_by(|it| it.state.fingerprint()).into_values();
    let alike = by_position.map(|it| it.into_iter().map(holder).unique().collect_vec());
    let effect = match alike.max_by(|a, b| a.len().cmp(&b.len()).then_with(|| b.cmp(a)))? {
        alike if alike.len() == holders.len() => {
            " at the same position, so they will draw the same numbers".into()
        }
        alike if alike.len() == 1 => {
            " at different positions, so one will draw what another has drawn".into()
        }
        alike => format!(", and {} are at the same position", listed(&alike)),
    };
    let seed = first.state.seed().map(|seed| format!("seed {seed}"));
    let entries = group.iter().map(|it| it.state.entry()).filter(|it| !it.is_empty()).unique();
    let entries = Some(entries.collect_vec()).filter(|it| !it.is_empty());
    let facts = seed.into_iter().chain(entries.map(|it| format!("in {}", listed(&it)))).join(", ");
    let facts = if facts.is_empty() { facts } else { format!(" ({facts})") };
    let (who, kind) = (if first.rank.is_empty() { "files" } else { "ranks" }, first.state.kind());
    Some(format!("{who} {} hold the same {kind} stream{facts}{effect}", listed(&holders)))
}

/// Those of one party are meant to share a stream. Megatron's tensor-parallel ranks are one, but
/// for the tracker's streams that exist to tell them apart.
fn party(it: &InspectedState) -> (&[u32], Option<String>) {
    let is_own = it.state.kind() == Kind::TorchCuda
        && ["model-parallel", "expert-parallel"].iter().any(|name| it.state.entry().contains(name));
    match it.rank.as_slice() {
        [] => (&[], Some(job_of(&it.file))),
        [_, others @ ..] if is_megatrons(it) && !is_own => (others, None),
        rank => (rank, None),
    }
}

/// The words and numbers of a path, less those that only tell which checkpoint of a job it is.
fn job_of(file: &Path) -> String {
    let text = file.to_string_lossy().to_lowercase();
    let kinds = text.chars().chunk_by(|it| (it.is_alphabetic(), it.is_numeric()));
    let pieces = kinds.into_iter().filter(|(kind, _)| *kind != (false, false));
    let pieces = pieces.map(|(_, piece)| piece.collect::<String>()).collect_vec();
    let is_moment = |piece: &String| MOMENTS.contains(&piece.as_str());
    let kept = pieces.iter().enumerate().filter(|&(at, piece)| {
        let is_its_number =
            piece.starts_with(char::is_numeric) && pieces[..at].last().is_some_and(is_moment);
        !is_moment(piece) && !is_its_number
    });
    kept.map(|(_, piece)| piece).join("/")
}

fn is_megatrons(it: &InspectedState) -> bool {
    megatron_shard(it.state.entry()).is_some()
        || RankFile::parse(&it.file).is_some_and(|file| file.pattern.writer == Writer::Megatron)
}

/// The folder of the checkpoint, above any that is named for the rank.
fn folder(it: &InspectedState) -> &Path {
    let is_named = RankFile::parse(&it.file).is_some_and(|file| file.pattern.after.contains('/'));
    let parent = parent_directory(&it.file);
    if is_named { parent_directory(parent) } else { parent }
}
