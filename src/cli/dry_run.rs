//! `seedbank check` and `seedbank replay`. Each runs a few steps of a job's own command in a scratch
//! folder, and compares their records. `python/seedbank/_trainers/dry_run.py` is the job's side.

use std::ffi::OsString;
use std::net::{Ipv4Addr, TcpListener};
use std::path::{Path, PathBuf};
use std::process::{Command, ExitStatus};
use std::time::Duration;
use std::{fs, io, path};

use futures_util::stream;
use rustix::process::{Pid, Signal, kill_process};
use serde::{Deserialize, Serialize};
use serde_json::json;
use tokio_util::sync::CancellationToken;

use super::diff::{self, COUNTED_RECORDS};
use super::exec::{Job, NO_TRAINER};
use super::output::{Report, to_stderr};
use super::remote::Remote;
use super::{number, signals};
use crate::base::error::{Result, bail, ensure, error};
use crate::evidence::{Ending, HOSTED, Side, compare, patiently, slots};
use crate::server::{self, Settings};

const REMINDER: Duration = Duration::from_secs(120);
const OF_THE_REAL_JOB: [&str; 7] = [
    "SEEDBANK_RUN",
    "SEEDBANK_BRANCH",
    "SEEDBANK_TOKEN",
    "SEEDBANK_TOKEN_FILE",
    "SEEDBANK_CA_CERT",
    "SEEDBANK_CLIENT_CERT",
    "SEEDBANK_CLIENT_KEY",
];

#[derive(clap::Args)]
pub struct CheckArgs {
    /// Resume under this shell command, such as the same job on another number of ranks
    #[arg(long, value_name = "COMMAND")]
    then: Option<OsString>,
    /// How many steps to run. The resume repeats the second half
    #[arg(long, value_name = "N", default_value = "6", value_parser = clap::value_parser!(u64).range(2..))]
    steps: u64,
    #[command(flatten)]
    job: Job,
}

#[derive(clap::Args)]
pub struct ReplayArgs {
    /// The job's output folder
    folder: String,
    /// The last step to run again, which is traced. Steps count from 0
    #[arg(long, value_name = "N", value_parser = number::unsigned)]
    step: u64,
    #[command(flatten)]
    job: Job,
}

/// What the trainer is asked to do. Steps are counted as done.
#[derive(Default, Serialize)]
struct DryRun {
    folder: PathBuf,
    stop_after: u64,
    save_after: Option<u64>,
    checkpoint: Option<String>,
    replayed: Option<PathBuf>,
    history: Option<String>,
}

#[derive(Deserialize)]
struct Answer {
    checkpoint: Option<String>,
    refusal: Option<String>,
    /// What the job has and the resumed steps have not come to, such as `an evaluation`.
    #[serde(default)]
    unreached: Vec<String>,
}

pub async fn check(
    CheckArgs { then, steps, job }: CheckArgs,
    site: Option<&Path>,
) -> Result<Report> {
    let scratch = job.scratch()?;
    let unbroken = DryRun {
        folder: scratch.path().join("unbroken"),
        stop_after: steps,
        save_after: Some(steps / 2),
        ..Default::default()
    };
    let adopted = |command| job.adopted(command, false, site, scratch.path());
    let checkpoint = match unbroken.run(adopted(job.command())?).await? {
        Answer { refusal: Some(refusal), .. } => return Ok(refused(refusal)),
        Answer { checkpoint: None, .. } => {
            bail!(InvalidArgument, "the job ended before step {}; lower --steps", steps / 2)
        }
        Answer { checkpoint, .. } => checkpoint,
    };
    let folder = scratch.path().join("resumed");
    let resumed = DryRun { folder, stop_after: steps, checkpoint, ..Default::default() };
    let command = adopted(then.map_or_else(|| job.command(), in_a_shell))?;
    let unreached = match resumed.run(command).await? {
        Answer { refusal: Some(refusal), .. } => return Ok(refused(refusal)),
        Answer { unreached, .. } => unreached,
    };
    let (unbroken, resumed) = (unbroken.records()?, resumed.records()?);
    let repeated = Some(first_step(&resumed).await?)..;
    let comparison = compare([&unbroken, &resumed], repeated, COUNTED_RECORDS).await?;
    let note = (!unreached.is_empty()).then(|| {
        format!(
            "The resumed steps did not reach {}; raise --steps to check that.",
            unreached.join(" or ")
        )
    });
    Ok(diff::report(&comparison, false).concluding("unreached", note))
}

pub async fn replay(args: ReplayArgs, remote: &Remote, site: Option<&Path>) -> Result<Report> {
    let (ReplayArgs { folder, step, job }, names) = (&args, [args.folder.as_str()]);
    ensure!(Path::new(folder).is_dir(), NotFound, "there is no folder {folder}");
    let recorded =
        || async { remote.side(folder, Side::in_folder(folder, remote.chosen_run()?)?).await };
    let history = patiently(&names, || async {
        let side = recorded().await?;
        // So that a step without a record is refused before anything runs.
        slots(&side, *step).await?;
        Ok(side.history().await?.history.unwrap_or_default().id)
    });
    let history = Some(format!("{:016x}", history.await?));
    let scratch = job.scratch()?;
    let dry_run = DryRun {
        folder: scratch.path().to_owned(),
        stop_after: step.saturating_add(1),
        replayed: Some(absolute(Path::new(folder))?),
        history,
        ..Default::default()
    };
    let mut command = job.adopted(job.command(), false, site, scratch.path())?;
    command.env("SEEDBANK_TRACE", step.to_string());
    if let Some(refusal) = dry_run.run(command).await?.refusal {
        return Ok(refused(refusal));
    }
    let replayed = dry_run.records()?;
    let repeated = Some(first_step(&replayed).await?)..=Some(i128::from(*step));
    let mut comparison = patiently(&names, || async {
        compare([&recorded().await?, &replayed], repeated.clone(), COUNTED_RECORDS).await
    })
    .await?;
    // Only the steps in between matter.
    comparison.endings = [Ending::Unknown; 2];
    let kept = format!(
        "The replay's records are in {}. To find the module in which step {step} varies, give \
         that folder and another replay's to `seedbank diff`.",
        scratch.keep().display()
    );
    Ok(diff::report(&comparison, false).followed_by(vec![kept]))
}

impl DryRun {
    async fn run(&self, mut command: Command) -> Result<Answer> {
        let asked = serde_json::to_string(self)
            .map_err(|cause| error!(InvalidArgument, "cannot name the folder: {cause}"))?;
        command.env("SEEDBANK_DRY_RUN", asked).stdout(io::stderr());
        for name in OF_THE_REAL_JOB {
            command.env_remove(name);
        }
        // The script's own calls go to a scratch server, and not to the job's or the default one.
        let address = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))
            .and_then(|it| it.local_addr())
            .map_err(|cause| error!(Io, "cannot find a port for a scratch server: {cause}"))?;
        command.env("SEEDBANK_ENDPOINT", address.to_string());
        let (settings, ended) =
            (Settings::scratch(address, self.folder.join("server")), CancellationToken::new());
        let job = async {
            let status = self.wait_for(command).await;
            ended.cancel();
            status
        };
        let (served, status) =
            tokio::join!(server::serve(&settings, ended.cancelled(), stream::pending()), job);
        let status = served.and(status)?;
        let answer = fs::read(self.answer()).ok().and_then(|it| serde_json::from_slice(&it).ok());
        match answer {
            Some(answer @ Answer { refusal: Some(_), .. }) => Ok(answer),
            Some(answer) if status.success() => Ok(answer),
            Some(_) => bail!(Io, "the job failed ({status})"),
            None => bail!(
                InvalidArgument,
                "the command ended ({status}) and {NO_TRAINER}; if it did so on another \
                 host, give a --scratch folder that both can see"
            ),
        }
    }

    /// A signal goes on to the job, so that the scratch folder is removed after it has ended.
    async fn wait_for(&self, mut command: Command) -> Result<ExitStatus> {
        let program = command.get_program().to_owned();
        let failure = |cause: io::Error| error!(Io, "cannot run {}: {cause}", program.display());
        let stop = signals::catch_stop()?;
        let mut child = command.spawn().map_err(failure)?;
        let id = Pid::from_child(&child);
        let mut ended = tokio::task::spawn_blocking(move || child.wait());
        let remind = async {
            tokio::time::sleep(REMINDER).await;
            if !self.answer().exists() {
                to_stderr(format_args!(
                    "note: so far the command has {NO_TRAINER}; any other training runs to its end"
                ));
            }
            std::future::pending().await
        };
        tokio::select! {
            status = &mut ended => status.map_err(io::Error::from).flatten().map_err(failure),
            _ = stop => {
                _ = kill_process(id, Signal::TERM);
                _ = ended.await;
                bail!(Io, "interrupted")
            }
            never = remind => never,
        }
    }

    fn answer(&self) -> PathBuf {
        self.folder.join("answer.json")
    }

    fn records(&self) -> Result<Side> {
        Side::stored(&self.folder.join(HOSTED), None)
    }
}

async fn first_step(side: &Side) -> Result<i128> {
    Ok(side.history().await?.attempts.last().map_or(0, |it| it.first_step.into()))
}

fn in_a_shell(line: OsString) -> Command {
    let mut command = Command::new("sh");
    command.arg("-c").arg(line);
    command
}

fn absolute(folder: &Path) -> Result<PathBuf> {
    path::absolute(folder).map_err(|cause| error!(Io, "cannot find {}: {cause}", folder.display()))
}

fn refused(refusal: String) -> Report {
    Report::new(json!({ "result": "refused", "cause": null }))
        .concluding("summary", Some("The job cannot be exact.".to_owned()))
        .concluding("advice", Some(refusal))
        .with_exit_code(1)
}
