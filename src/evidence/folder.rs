//! Finding the records of the job that last ran in a folder.

use std::fs;
use std::io::ErrorKind::NotFound;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use walkdir::WalkDir;

use crate::bank::store::directory_modified;
use crate::base::error::{Result, bail, error};

/// Where a job that hosts its own server keeps that server's data.
pub const HOSTED: &str = "_seedbank";
const NOTE: &str = "elsewhere.json";

/// The note of a job whose records are not in its folder's store. A job that has none leaves the
/// note empty, which works on a full disk too.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Elsewhere {
    /// The way from this job's folder to another's.
    Folder(String),
    /// On a shared server.
    Run(String),
}

pub enum Place {
    Directory(PathBuf),
    Run(String),
}

impl Elsewhere {
    /// Says where the records of the job that starts in `folder` will be.
    pub fn leave(note: Option<&Self>, folder: &Path) -> std::io::Result<()> {
        fs::create_dir_all(folder.join(HOSTED))?;
        let text = note.map(serde_json::to_vec).transpose()?.unwrap_or_default();
        fs::write(folder.join(HOSTED).join(NOTE), text)
    }

    /// For a job that has taken up the folder's own store.
    pub fn remove(folder: &Path) -> std::io::Result<()> {
        fs::remove_file(folder.join(HOSTED).join(NOTE))
            .or_else(|it| if it.kind() == NotFound { Ok(()) } else { Err(it) })
    }
}

/// `folder` is a data directory, a job's folder, or holds Lightning's `version_N` folders.
pub fn locate(folder: &Path) -> Result<Option<Place>> {
    if has_store(folder) && !folder.join(HOSTED).is_dir() {
        return Ok(Some(Place::Directory(folder.to_owned())));
    }
    let Some(job) =
        Some(folder.to_owned()).filter(|it| is_a_jobs(it)).or_else(|| last_version(folder))
    else {
        return Ok(None);
    };
    let (own, file) = (job.join(HOSTED), job.join(HOSTED).join(NOTE));
    let note = match fs::read(&file) {
        Err(cause) if cause.kind() == NotFound => return Ok(Some(Place::Directory(own))),
        read => read.map_err(|cause| error!(Io, "cannot read {}: {cause}", file.display()))?,
    };
    Ok(Some(match serde_json::from_slice(&note) {
        Ok(Elsewhere::Folder(way)) => Place::Directory(job.join(way).join(HOSTED)),
        Ok(Elsewhere::Run(name)) => Place::Run(name),
        Err(_) => bail!(
            NotFound,
            "the last job in {} has no records, since it could not start its server; to read \
             those of the job before, give {}",
            job.display(),
            own.display()
        ),
    }))
}

fn has_store(directory: &Path) -> bool {
    !directory_modified(directory).is_empty()
}

fn is_a_jobs(folder: &Path) -> bool {
    has_store(&folder.join(HOSTED)) || folder.join(HOSTED).join(NOTE).exists()
}

/// By number, since copying a folder changes its times.
fn last_version(root: &Path) -> Option<PathBuf> {
    let nearby = WalkDir::new(root).min_depth(1).max_depth(2).into_iter().flatten();
    let versions = nearby.filter_map(|it| {
        let number: u64 = it.file_name().to_str()?.strip_prefix("version_")?.parse().ok()?;
        is_a_jobs(it.path()).then(|| (number, it.into_path()))
    });
    versions.max().map(|(_, folder)| folder)
}
