//! `seedbank verify`.

use std::path::PathBuf;
use std::time::SystemTime;

use serde_json::{Value, json};

use super::output::Report;
use crate::bank::machine::{Bank, Verified};
use crate::bank::store::{EmbeddedStore, Store, with_remedy};
use crate::base::entropy;
use crate::base::error::{Result, error};

#[derive(clap::Args)]
pub struct Args {
    /// A data directory that no server is using. Nothing is written to it
    #[arg(value_name = "DIR", env = "SEEDBANK_DATA_DIR", default_value = "seedbank-data")]
    directory: PathBuf,
    /// The same, spelled as for serve
    #[arg(long, value_name = "DIR")]
    data_dir: Option<PathBuf>,
}

pub fn execute(Args { directory, data_dir }: Args) -> Result<Report> {
    let directory = data_dir.unwrap_or(directory);
    let (store, mut entropy) =
        (EmbeddedStore::open_read_only(&directory).map_err(with_remedy)?, entropy::next_u64);
    let runs = Bank::new(store.records(), SystemTime::now(), &mut entropy)
        .verify()
        .map_err(|cause| error!(Storage, "{} is damaged: {cause}", directory.display()))?;
    let fields = |Verified { info, key_count }: &Verified| {
        json!({
            "run": info.name,
            "incarnation": info.incarnation.to_string(),
            "generator_count": info.generator_count.to_string(),
            "key_count": key_count.to_string(),
            "snapshot_count": info.snapshot_count.to_string(),
        })
    };
    Ok(Report::new(json!({
        "verified": directory.display().to_string(),
        "runs": runs.iter().map(fields).collect::<Value>(),
    })))
}
