//! `seedbank exec`, which makes the trainers in a command ours. `python/seedbank/_site` and
//! `python/seedbank/_trainers/exec.py` are the job's side.

use std::ffi::OsString;
use std::num::NonZeroU64;
use std::os::fd::OwnedFd;
use std::os::unix::process::CommandExt;
use std::path::{self, Path, PathBuf};
use std::process::{Command, Stdio};
use std::{env, fs, io};

use clap::builder::BoolishValueParser;
use rustix::io::{FdFlags, fcntl_dupfd_cloexec, fcntl_setfd};
use serde::Serialize;
use tempfile::TempDir;

use super::output::{Report, to_stderr};
use super::remote;
use crate::base::error::{Result, error};

pub const EXIT_CODES: &str = "\
The command takes this process's place, so it gets all signals and gives the exit code.
That is 127 if there is no such command, and 126 if it cannot be run.";

pub const NO_TRAINER: &str = "never started a Hugging Face or Lightning trainer";

/// For a binary that has come without the Python package.
const SITE: [(&str, &str); 2] = [
    ("sitecustomize.py", include_str!("../../python/seedbank/_site/sitecustomize.py")),
    ("seedbank_imports.py", include_str!("../../python/seedbank/_site/seedbank_imports.py")),
];

/// Waits in the background until its input is closed, says `$2` unless a trainer has left its note
/// in the folder `$1`, and removes that. A launcher may send its signals to every process.
const WATCHER: &str = r#"
trap '' HUP INT PIPE QUIT TERM USR1 USR2
exec 3<&0
{
    read -r _ <&3
    [ -e "$1/started" ] || { printf '%s\n' "$2"; [ ! -e "$1/lacking" ] || cat "$1/lacking"; } >&2
    rm -rf "$1"
} &
"#;

/// Scripts take the descriptors below this for themselves.
const SPARE_DESCRIPTOR: i32 = 111;

#[derive(clap::Args)]
pub struct Args {
    /// Have a training that names no checkpoint take the last one in its folder
    #[arg(long)]
    resume: bool,
    #[command(flatten)]
    job: Job,
}

/// A command that trains.
#[derive(clap::Args)]
pub struct Job {
    #[command(flatten)]
    options: Options,
    /// Where to make the scratch folder. All of the job's hosts must see it [default: TMPDIR]
    #[arg(long, value_name = "FOLDER")]
    scratch: Option<PathBuf>,
    /// The job's command, as it is used for training
    #[arg(last = true, required = true)]
    command: Vec<OsString>,
}

/// The arguments that our trainers take beside the stock ones.
#[derive(clap::Args, Serialize)]
struct Options {
    /// The samples in a step, on any number of ranks [default: what the job's settings make it]
    #[arg(long, value_name = "N")]
    global_batch_size: Option<NonZeroU64>,
    /// With false, warn of what cannot be exact, and go on [default: true]
    #[arg(long, value_name = "BOOL", value_parser = BoolishValueParser::new())]
    exact: Option<bool>,
    /// With false, leave the gradient sum to DDP, which is not exact [default: true]
    #[arg(long, value_name = "BOOL", value_parser = BoolishValueParser::new())]
    fixed_sum: Option<bool>,
    /// Record every Nth step, or with 0 none [default: 1]
    #[arg(long, value_name = "N")]
    watch_every: Option<u64>,
    /// A function that gives each slot its own part of a stream
    #[arg(long, value_name = "MODULE:NAME")]
    split: Option<String>,
    /// A private generator of the data, or a function that seeds one. It may be repeated
    #[arg(long, value_name = "MODULE:NAME")]
    reseed: Vec<String>,
}

#[derive(Serialize)]
struct Flags<'a> {
    resume: bool,
    #[serde(flatten)]
    options: &'a Options,
}

/// Returns only if the command cannot be run. `site` is the Python package's `_site`.
pub fn execute(args: Args, remote: &remote::Options, site: Option<&Path>) -> Result<Report> {
    let scratch = args.job.scratch()?;
    let mut command = args.job.adopted(args.job.command(), args.resume, site, scratch.path())?;
    command.envs(remote.as_variables());
    let _until_the_end = watch(scratch.path())
        .map_err(|cause| error!(Io, "cannot start sh to watch the command: {cause}"))?;
    // A process in between would pass on a second copy of each signal that goes to the whole job.
    let cause = command.exec();
    to_stderr(format_args!("error: cannot run {}: {cause}", command.get_program().display()));
    // The watcher has nothing to add.
    _ = fs::write(scratch.keep().join("started"), "");
    let exit_code = if cause.kind() == io::ErrorKind::NotFound { 127 } else { 126 };
    Ok(Report::raw(Vec::new()).with_exit_code(exit_code))
}

impl Job {
    pub fn command(&self) -> Command {
        let mut command = Command::new(&self.command[0]);
        command.args(&self.command[1..]);
        command
    }

    pub fn scratch(&self) -> Result<TempDir> {
        path::absolute(self.scratch.clone().unwrap_or_else(env::temp_dir))
            .and_then(|parent| TempDir::with_prefix_in("seedbank-", parent))
            .map_err(|cause| error!(Io, "cannot make a scratch folder: {cause}"))
    }

    /// Makes the trainers of every Python that `command` starts ours.
    pub fn adopted(
        &self,
        mut command: Command,
        resume: bool,
        site: Option<&Path>,
        scratch: &Path,
    ) -> Result<Command> {
        let site = site
            .map_or_else(|| write_site(scratch), path::absolute)
            .map_err(|cause| error!(Io, "cannot write to the scratch folder: {cause}"))?;
        let mut paths = env::join_paths([&site]).map_err(|cause| {
            error!(InvalidArgument, "cannot put {} on PYTHONPATH: {cause}", site.display())
        })?;
        if let Some(own) = env::var_os("PYTHONPATH").filter(|it| !it.is_empty()) {
            paths.extend([":".as_ref(), own.as_os_str()]);
        }
        let flags = serde_json::json!(Flags { resume, options: &self.options });
        command
            .env("PYTHONPATH", paths)
            .env("SEEDBANK_EXEC", flags.to_string())
            .env("SEEDBANK_EXEC_SITE", site)
            .env("SEEDBANK_EXEC_NOTES", scratch);
        Ok(command)
    }
}

fn write_site(scratch: &Path) -> io::Result<PathBuf> {
    let site = scratch.join("site");
    fs::create_dir_all(&site)?;
    SITE.iter().try_for_each(|(name, text)| fs::write(site.join(name), text))?;
    Ok(site)
}

/// Starts the watcher, which waits until no process has the returned descriptor.
fn watch(scratch: &Path) -> io::Result<OwnedFd> {
    let message = format!("seedbank: the command ended and {NO_TRAINER} on this host.");
    let (input, held) = io::pipe()?;
    let mut shell = Command::new("/bin/sh");
    shell.args(["-c", WATCHER, "seedbank"]).arg(scratch).arg(message);
    // In a group of its own, it outlives a kill of the whole job.
    shell.stdin(input).stdout(Stdio::null()).process_group(0).status()?;
    let held = fcntl_dupfd_cloexec(&held, SPARE_DESCRIPTOR)?;
    fcntl_setfd(&held, FdFlags::empty())?;
    Ok(held)
}
