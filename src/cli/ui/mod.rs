//! `seedbank ui`: pages that show what the other commands print, and change nothing.

mod compare_page;
mod html;
mod job_page;
mod jobs;
mod list_pages;
mod plot;
mod recent;
mod run_page;
mod serving;

use std::path::PathBuf;
use std::time::Duration;

use jobs::Jobs;
use recent::Recent;

use super::output::{self, Report};
use super::rates::Reading;
use super::remote::Remote;
use super::signals;
use crate::base::error::{Result, ensure};
use crate::client::Client;
use crate::server::{Port, resolve};

pub const THREADS: usize = 4;
const PATIENCE: Duration = Duration::from_secs(15);
/// Those of a list that one page shows.
const ROWS: usize = 50;

#[derive(clap::Args)]
pub struct Args {
    /// Jobs' folders, or folders that hold them [default: the server of --endpoint]
    #[arg(value_name = "FOLDER")]
    folders: Vec<PathBuf>,
    /// A loopback address. Port 0 picks a free one
    #[arg(long, value_name = "ADDRESS", default_value = "127.0.0.1:50052")]
    listen: String,
}

/// What all pages share.
struct Site {
    client: Client,
    endpoint: String,
    jobs: Jobs,
    /// By incarnation and page. The next reading gives the rates.
    readings: Recent<(u64, String), Reading>,
}

pub async fn execute(Args { folders, listen }: Args, remote: &Remote) -> Result<Report> {
    for folder in &folders {
        ensure!(folder.is_dir(), NotFound, "there is no folder {}", folder.display());
    }
    let address = resolve(&listen).await?;
    ensure!(
        address.ip().to_canonical().is_loopback(),
        InvalidArgument,
        "the pages show every seed, so they are served only on loopback; from another machine, \
         use `ssh -L 50052:127.0.0.1:50052`"
    );
    let (client, stop) = (remote.lazy_client(PATIENCE)?, signals::catch_stop()?);
    let jobs = Jobs::new(folders, client.clone(), remote.chosen_run()?);
    let site =
        Site { client, endpoint: remote.endpoint().to_owned(), jobs, readings: Recent::new(64) };
    let listener = Port::bind(address)?.open()?;
    output::to_stderr(format_args!(
        "Open http://{}/ in a browser. Ctrl-C stops.",
        listener.address
    ));
    tokio::select! {
        _ = stop => Ok(Report::default()),
        never = serving::serve(listener, site) => match never {},
    }
}

impl Site {
    /// Fails at once if the server is away, where a call would wait for it.
    async fn server(&self) -> Result<&Client> {
        ensure!(!self.jobs.are_in_folders(), NotFound, "this page shows folders, and no server");
        self.client.check_health().await.map(|_| &self.client)
    }
}
