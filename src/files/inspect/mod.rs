//! Looking over the RNG files of a checkpoint: what they hold, and what is wrong with them.

mod gaps;
mod rank_files;
mod shared_streams;

use std::collections::HashSet;
use std::path::{Path, PathBuf};
use std::{fmt, fs};

use gaps::Families;
use rank_files::{RankFile, Writer, megatron_shard};
use strum::Display;
use walkdir::{DirEntry, WalkDir};

use crate::base::error::{Error, Result, bail, ensure};
use crate::files::{find_states, parent_directory};
use crate::formats::{Found, METADATA, SavedState};

/// What a folder is searched for. Other files, such as weights in safetensors, are not opened.
const EXTENSIONS: [&str; 10] =
    ["bin", "ckpt", "npy", "pdstate", "pdstates", "pickle", "pkl", "pt", "pth", "tar"];
/// Most such files are about something else, so large ones are left and bad ones not mentioned.
const TEXT_EXTENSIONS: [&str; 2] = ["json", "txt"];
const TEXT_BYTES: u64 = 4 << 20;

/// The states in some files and folders.
#[derive(Clone, Debug, Default)]
pub struct Inspection {
    /// In the order of the paths, and within a folder by name.
    pub states: Vec<InspectedState>,
    /// What may be wrong.
    pub warnings: Vec<Warning>,
    /// What should be a state and could not be read.
    pub errors: Vec<Error>,
}

/// One state of an [`Inspection`].
#[derive(Clone, Debug)]
pub struct InspectedState {
    /// Where it was found.
    pub file: PathBuf,
    /// Whose it is, if the file's path or layout says. That is one number, or for Megatron those
    /// of its folder's name and then, if the file lists several, the data-parallel rank.
    pub rank: Vec<u32>,
    /// The state itself.
    pub state: SavedState,
}

/// Something that an [`Inspection`] noticed. It prints as its message.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Warning {
    /// For programs.
    pub kind: WarningKind,
    /// For people.
    pub message: String,
}

/// What a [`Warning`] is about. It prints as `shared-stream` and so on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Display)]
#[strum(serialize_all = "kebab-case")]
pub enum WarningKind {
    /// Several ranks, or several GPUs of one process, hold one stream.
    SharedStream,
    /// A rank's states are not there.
    MissingRank,
    /// Something that may hold a state was not read.
    PassedOver,
}

impl Inspection {
    /// Reads files, and searches folders. A missing last rank leaves no gap, so it shows only if
    /// `world_size` is given or the checkpoint records it.
    pub fn of(paths: &[impl AsRef<Path>], world_size: Option<u32>) -> Self {
        let mut inspector = Inspector { world_size, ..Inspector::default() };
        for path in paths.iter().map(AsRef::as_ref) {
            let outcome =
                if path.is_dir() { inspector.folder(path) } else { inspector.file(path, false) };
            inspector.inspection.errors.extend(outcome.err());
        }
        let Inspector { mut inspection, families, .. } = inspector;
        for message in families.missing(world_size) {
            inspection.warn(WarningKind::MissingRank, message);
        }
        for message in shared_streams::warnings(&inspection.states) {
            inspection.warn(WarningKind::SharedStream, message);
        }
        inspection
    }

    fn warn(&mut self, kind: WarningKind, message: String) {
        self.warnings.push(Warning { kind, message });
    }

    fn pass_over(&mut self, what: impl fmt::Display) {
        self.warn(WarningKind::PassedOver, format!("passed over {what}"));
    }
}

impl fmt::Display for Warning {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

#[derive(Default)]
struct Inspector {
    inspection: Inspection,
    world_size: Option<u32>,
    families: Families,
    /// A file that is named twice must not be taken for two.
    seen: HashSet<PathBuf>,
}

impl Inspector {
    fn folder(&mut self, folder: &Path) -> Result<()> {
        for entry in WalkDir::new(folder).follow_links(true).sort_by_file_name() {
            match entry {
                Ok(entry) if entry.file_type().is_file() => self.file_in_folder(&entry),
                Ok(_) => {}
                Err(cause) => self.inspection.pass_over(format_args!("a path: {cause}")),
            }
        }
        let Inspection { states, errors, .. } = &self.inspection;
        let has_any = !errors.is_empty() || states.iter().any(|it| it.file.starts_with(folder));
        ensure!(has_any, InvalidArgument, "{} has no RNG state in it", folder.display());
        Ok(())
    }

    fn file_in_folder(&mut self, entry: &DirEntry) {
        let path = entry.path();
        let ends_in = |extensions: &[&str]| {
            path.extension().is_some_and(|own| extensions.iter().any(|it| own == *it))
        };
        let folder = parent_directory(path);
        if entry.file_name() == "__0_0.distcp" && !folder.join(METADATA).exists() {
            let folder = folder.display();
            self.inspection.pass_over(format_args!("{folder}: its {METADATA} was never written"));
        } else if ends_in(&TEXT_EXTENSIONS)
            && entry.metadata().is_ok_and(|it| it.len() <= TEXT_BYTES)
        {
            _ = self.file(path, true);
        } else if ends_in(&EXTENSIONS) || entry.file_name() == METADATA {
            match self.file(path, true) {
                Err(cause) if is_rng_file(path) => self.inspection.errors.push(cause),
                Err(cause) => self.inspection.pass_over(cause),
                Ok(()) => {}
            }
        }
    }

    fn file(&mut self, path: &Path, is_in_folder: bool) -> Result<()> {
        if !self.seen.insert(fs::canonicalize(path).unwrap_or_else(|_| path.to_owned())) {
            return Ok(());
        }
        let Found { states, unreadable, doubtful, otherwise } = find_states(path)?;
        doubtful
            .into_iter()
            .for_each(|cause| self.inspection.pass_over(cause.within(path.display())));
        let is_empty = states.is_empty() && unreadable.is_empty();
        self.inspection.errors.extend(unreadable.into_iter().map(|it| it.within(path.display())));
        if is_empty && (!is_in_folder || is_rng_file(path)) {
            bail!(InvalidArgument, "{}: {otherwise}", path.display());
        }
        let Some(first) = states.first() else { return Ok(()) };

        let mut rank_file = RankFile::parse(path);
        // PaddleNLP writes one list of all ranks, and the number in its name is their count.
        if let Some((_, listed)) = first.listed_rank.filter(|_| first.entry().starts_with('[')) {
            let named = rank_file
                .take_if(|it| it.pattern.writer == Writer::HuggingFace)
                .map(|it| it.numbers[0]);
            if let Some(ranks) = self.world_size.or(named).filter(|&ranks| listed < ranks as usize)
            {
                let message =
                    format!("{} has the states of {listed} of {ranks} ranks", path.display());
                self.inspection.warn(WarningKind::MissingRank, message);
            }
        }
        let of_file = rank_file.as_ref().map(|it| it.numbers.clone()).unwrap_or_default();
        self.families.add(rank_file, is_in_folder);
        self.inspection.states.extend(states.into_iter().map(|state| {
            let of_file = megatron_shard(state.entry()).unwrap_or_else(|| of_file.clone());
            let listed = state.listed_rank.filter(|&(_, of)| of > 1 || of_file.is_empty());
            let rank = of_file.into_iter().chain(listed.map(|(index, _)| index as u32)).collect();
            InspectedState { file: path.to_owned(), rank, state }
        }));
        Ok(())
    }
}

/// Whether the name is one that a trainer gives to a file of states.
fn is_rng_file(path: &Path) -> bool {
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    (name.starts_with("rng_state") && name.ends_with(".pth"))
        || (name.starts_with("random_states") && name.ends_with(".pkl"))
        || name == "model_optim_rng.pt"
}
