//! Looking over the RNG files of a checkpoint: what they hold, and what is wrong with them.

mod rank_files;
mod shared_streams;

use std::collections::HashSet;
use std::fs;
use std::path::{Path, PathBuf};

use rank_files::{Families, RankFile};
use walkdir::WalkDir;

use crate::error::{Error, Result, ensure, error};
use crate::files::find_states;
use crate::formats::{Found, SavedState};

/// What a folder is searched for. Other files, such as weights in safetensors, are not opened.
const EXTENSIONS: [&str; 11] =
    ["bin", "ckpt", "json", "pdstate", "pdstates", "pickle", "pkl", "pt", "pth", "tar", "txt"];

/// The states in some files and folders.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Inspection {
    /// In the order of the paths, and within a folder by name.
    pub states: Vec<InspectedState>,
    /// Ranks that share a stream, ranks whose files are missing, and files that were passed over.
    pub warnings: Vec<String>,
    /// The files that should hold a state and could not be read.
    pub errors: Vec<Error>,
}

/// One state of an [`Inspection`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct InspectedState {
    /// Where it was found.
    pub file: PathBuf,
    /// Whose it is, if the file's path or layout says: `3`, or for Megatron the tensor, pipeline
    /// and data-parallel ranks that there are, as in `1.0`.
    pub rank: Option<String>,
    /// The state itself.
    pub state: SavedState,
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
        inspection.warnings.extend(families.missing(world_size));
        inspection.warnings.extend(shared_streams::warnings(&inspection.states));
        inspection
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
        let before = (self.inspection.states.len(), self.inspection.errors.len());
        let by_name = WalkDir::new(folder).follow_links(true).sort_by_file_name();
        for entry in by_name {
            let entry = match entry {
                Ok(entry) => entry,
                Err(cause) => {
                    self.inspection.warnings.push(format!("passed over: {cause}"));
                    continue;
                }
            };
            let (path, extension) = (entry.path(), entry.path().extension().unwrap_or_default());
            if entry.file_name() == "__0_0.distcp" {
                self.inspection.warnings.push(format!(
                    "passed over: {} is a torch distributed checkpoint, which seedbank cannot read",
                    crate::files::parent_directory(path).display()
                ));
            }
            let is_candidate = is_rng_file(path) || EXTENSIONS.iter().any(|it| extension == *it);
            if entry.file_type().is_file() && is_candidate {
                match self.file(path, true) {
                    Err(cause) if is_rng_file(path) => self.inspection.errors.push(cause),
                    Err(_) if extension == "json" || extension == "txt" => {}
                    Err(cause) => self.inspection.warnings.push(format!("passed over {cause}")),
                    Ok(()) => {}
                }
            }
        }
        let after = (self.inspection.states.len(), self.inspection.errors.len());
        ensure!(after != before, InvalidArgument, "{} has no RNG state in it", folder.display());
        Ok(())
    }

    fn file(&mut self, path: &Path, is_in_folder: bool) -> Result<()> {
        if !self.seen.insert(fs::canonicalize(path).unwrap_or_else(|_| path.to_owned())) {
            return Ok(());
        }
        let states = match find_states(path)? {
            Found::States(states) => states,
            Found::Nothing(_) if is_in_folder && !is_rng_file(path) => return Ok(()),
            Found::Nothing(why) => {
                return Err(error!(InvalidArgument, "{}: {why}", path.display()));
            }
        };
        let mut rank_file = RankFile::parse(path);
        // PaddleNLP writes one list of all ranks, and the number in its name is their count.
        if let Some((_, listed)) =
            states[0].listed_rank.filter(|_| states[0].entry().starts_with('['))
        {
            let named = rank_file.take_if(|it| it.is_hugging_face_style()).map(|it| it.numbers[0]);
            if let Some(ranks) = self.world_size.or(named).filter(|&ranks| listed < ranks as usize)
            {
                let warning =
                    format!("{} has the states of {listed} of {ranks} ranks", path.display());
                self.inspection.warnings.push(warning);
            }
        }
        let of_file = rank_file.as_ref().map(RankFile::label);
        self.families.add(rank_file, is_in_folder);
        self.inspection.states.extend(states.into_iter().map(|state| {
            let rank = match (&of_file, state.listed_rank) {
                (Some(of_file), Some((index, 2..))) => Some(format!("{of_file}.{index}")),
                (None, Some((index, _))) => Some(index.to_string()),
                (of_file, _) => of_file.clone(),
            };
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
}
