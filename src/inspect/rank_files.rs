//! Files whose path says which rank wrote them, and the gaps among them.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::BufReader;
use std::path::{Path, PathBuf};

use itertools::Itertools;

use crate::files::parent_directory;
use crate::formats::process_count;

const HUGGING_FACE: &str = "rng_state_";
/// What comes just before the number: Hugging Face's, Accelerate's, and Megatron's among others.
const MARKERS: [&str; 5] = [HUGGING_FACE, "random_states_", "rank_", "rank-", "rank"];
/// Longer numbers are not ranks, and would make the search for gaps endless.
const MOST_DIGITS: usize = 5;
const MOST_LISTED: usize = 8;

/// A path, taken apart around its rank. Megatron's has several numbers, as in `mp_rank_01_002`.
pub struct RankFile {
    pattern: Pattern,
    pub numbers: Vec<u32>,
    /// The digits of each number, if it has leading zeros.
    widths: Vec<usize>,
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Pattern {
    before: String,
    axes: usize,
    after: String,
}

impl RankFile {
    /// Looks in the name of the file, and then in that of its folder.
    pub fn parse(path: &Path) -> Option<Self> {
        let text = path.to_str()?;
        let folder_start = text.rmatch_indices('/').nth(1).map_or(0, |(at, _)| at + 1);
        let marked =
            |marker| text[folder_start..].match_indices(marker).map(|(at, it)| at + it.len());
        let mut starts = MARKERS.into_iter().flat_map(marked).sorted().rev();
        starts.find_map(|start| Self::split(text, folder_start + start))
    }

    pub fn label(&self) -> String {
        self.numbers.iter().join(".")
    }

    pub fn is_hugging_face_style(&self) -> bool {
        self.pattern.is_hugging_face_style()
    }

    fn split(text: &str, start: usize) -> Option<Self> {
        let (before, mut after) = text.split_at(start);
        let most_axes = if before.ends_with("mp_rank_") { 3 } else { 1 };
        let (mut numbers, mut widths, mut rest) = (Vec::new(), Vec::new(), Some(after));
        while let Some(field) = rest.filter(|_| numbers.len() < most_axes) {
            let digits = field.bytes().take_while(u8::is_ascii_digit).count();
            let Some(number) = field[..digits].parse().ok().filter(|_| digits <= MOST_DIGITS)
            else {
                break;
            };
            numbers.push(number);
            widths.push(if field.starts_with('0') { digits } else { 1 });
            after = &field[digits..];
            rest = after.strip_prefix('_');
        }
        let pattern = Pattern { before: before.into(), axes: numbers.len(), after: after.into() };
        (!numbers.is_empty()).then_some(Self { pattern, numbers, widths })
    }
}

impl Pattern {
    fn is_hugging_face_style(&self) -> bool {
        self.before.ends_with(HUGGING_FACE) && self.after == ".pth"
    }

    fn path(&self, numbers: &[u32], widths: &[usize]) -> PathBuf {
        let numbers =
            numbers.iter().zip(widths).map(|(it, &width)| format!("{it:0width$}")).join("_");
        format!("{}{numbers}{}", self.before, self.after).into()
    }

    /// How many ranks the checkpoint itself says that there were.
    fn recorded_world_size(&self) -> Option<u32> {
        self.is_hugging_face_style().then(|| {
            let arguments = parent_directory(Path::new(&self.before)).join("training_args.bin");
            let recorded = File::open(arguments).ok().map(BufReader::new).and_then(process_count);
            // A job of one process leaves the number out of the name.
            recorded.unwrap_or(0).max(2)
        })
    }
}

/// The files that differ only in their rank.
#[derive(Default)]
pub struct Families(BTreeMap<Pattern, Family>);

struct Family {
    /// One more than the greatest number on each axis.
    extents: Vec<u32>,
    widths: Vec<usize>,
    /// One file that was named by itself says nothing about the others.
    should_be_whole: bool,
}

impl Families {
    pub fn add(&mut self, file: Option<RankFile>, is_in_folder: bool) {
        let Some(RankFile { pattern, numbers, widths }) = file else { return };
        let family =
            self.0.entry(pattern).and_modify(|it| it.should_be_whole = true).or_insert(Family {
                extents: vec![0; numbers.len()],
                widths: widths.clone(),
                should_be_whole: is_in_folder,
            });
        for axis in 0..numbers.len() {
            family.extents[axis] = family.extents[axis].max(numbers[axis] + 1);
            family.widths[axis] = family.widths[axis].max(widths[axis]);
        }
    }

    pub fn missing(self, world_size: Option<u32>) -> impl Iterator<Item = String> {
        let to_check =
            self.0.into_iter().filter(move |(_, it)| it.should_be_whole || world_size.is_some());
        to_check.flat_map(move |(pattern, Family { mut extents, widths, .. })| {
            // Megatron has a file for each model-parallel rank, not for each process.
            if !pattern.before.ends_with("mp_rank_") {
                let ranks = world_size.or_else(|| pattern.recorded_world_size());
                extents[0] = extents[0].max(ranks.unwrap_or(0));
            }
            let all = extents.into_iter().map(|extent| 0..extent).multi_cartesian_product();
            let absent =
                all.map(|it| (pattern.path(&it, &widths), it)).filter(|(path, _)| !path.exists());
            let warning = |(index, (path, numbers)): (usize, (PathBuf, Vec<u32>))| {
                let more = if index == MOST_LISTED { ", and perhaps later ones" } else { "" };
                format!(
                    "the file of rank {} is missing{more}: {}",
                    numbers.iter().join("."),
                    path.display()
                )
            };
            absent.take(MOST_LISTED + 1).enumerate().map(warning).collect_vec()
        })
    }
}
