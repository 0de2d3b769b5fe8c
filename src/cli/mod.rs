//! The `seedbank` command. This module is its entry point, and no part of the library's API.

mod activity;
mod array_output;
mod backup;
mod bench;
mod config;
mod devices;
mod diff;
mod dry_run;
mod events;
mod exec;
mod fill;
mod generator;
mod health;
mod node;
mod number;
mod open_files;
mod output;
mod rates;
mod remote;
mod reserve;
mod run;
mod sample;
mod seed;
mod serve;
mod signals;
mod snapshot;
mod state;
mod state_file;
mod stdio;
mod steps;
mod target;
mod top;
mod ui;
mod verify;

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::thread;

use clap::parser::ValueSource;
use clap::{CommandFactory, FromArgMatches, Parser, Subcommand};
use output::{Format, Report};
use remote::Remote;

use crate::base::error::{ErrorKind, Result, error};

const EXIT_CODES: &str = "\
Exit codes:
  0  success                      5  stale or fenced run, retired key, expired session
  1  snapshots or runs differ     6  offset, device index or limit exceeded
  2  bad arguments or input       7  server unreachable
  3  not found                    8  data directory damaged or in use
  4  already exists               9  any other failure
                                 10  token missing, unknown or not allowed";

/// Durable random-number state for distributed training.
#[derive(Parser)]
#[command(name = "seedbank", version, after_help = EXIT_CODES, max_term_width = 100)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    remote: remote::Options,
    /// How to print results
    #[arg(long, short, global = true, default_value = "table", help_heading = remote::HEADING)]
    output: Format,
}

#[derive(Subcommand)]
enum Command {
    /// Run the service
    Serve(Box<serve::Args>),
    /// List, show, delete and undelete runs
    #[command(subcommand)]
    Run(run::Command),
    /// Create, inspect, draw from and delete generators
    #[command(subcommand)]
    Generator(generator::Command),
    /// Seed one generator, or all devices
    Seed(seed::Args),
    /// Reserve a range of Philox offsets
    Reserve(reserve::Args),
    /// Draw an array as Paddle, NumPy or AKG would
    #[command(subcommand)]
    Sample(sample::Command),
    /// Turn a Philox seed and offset into values, as cuRAND or torch would
    Fill(fill::Args),
    /// Inspect saved RNG states, and copy them to and from hosted generators
    #[command(subcommand)]
    State(state::Command),
    /// List this machine's CPU and GPUs
    Devices(devices::Args),
    /// Declare a node's devices
    #[command(subcommand)]
    Node(node::Command),
    /// Save, restore, inspect and compare whole runs
    #[command(subcommand)]
    Snapshot(snapshot::Command),
    /// Save all runs to one file, and restore them on an empty server
    #[command(subcommand)]
    Backup(backup::Command),
    /// Show who has reseeded, restored or deleted what
    Events(events::Args),
    /// Find where two runs first differ, and why
    #[command(after_help = diff::EXIT_CODES)]
    Diff(diff::Args),
    /// Show a job's loss step by step, or the samples of one step
    Steps(steps::Args),
    /// Run a command with exact Hugging Face and Lightning trainers in place of the stock ones
    #[command(after_help = exec::EXIT_CODES)]
    Exec(exec::Args),
    /// Tell whether a training command resumes exactly, by running a few of its steps twice
    #[command(after_help = diff::EXIT_CODES)]
    Check(dry_run::CheckArgs),
    /// Run a job's steps again from its nearest checkpoint, and compare them with its records
    #[command(after_help = diff::EXIT_CODES)]
    Replay(dry_run::ReplayArgs),
    /// Succeed if a server is serving. This needs no token
    Health(health::Args),
    /// Watch runs and generators, with their offsets and rates
    Top(top::Args),
    /// Show a server, or jobs' folders, in a browser
    Ui(ui::Args),
    /// Measure how fast the server hands out reservations
    Bench(bench::Args),
    /// Check a data directory while no server is using it
    Verify(verify::Args),
    /// Print a shell completion script
    Completions {
        /// The shell to complete for
        shell: clap_complete::Shell,
    },
}

/// Runs the command line `arguments`, program name first, and returns the exit code. `site` is the
/// folder `_site` of the Python package, if the command has come with that.
pub fn main(arguments: impl IntoIterator<Item = OsString>, site: Option<&Path>) -> u8 {
    let outcome = parse(arguments.into_iter().collect()).and_then(|parsed| match parsed {
        Ok(cli) => execute(cli, site),
        Err(usage) => {
            _ = usage.print();
            Ok(usage.exit_code() as u8)
        }
    });
    outcome.unwrap_or_else(|cause| {
        output::to_stderr(format_args!("error: {cause}"));
        exit_code(cause.kind())
    })
}

fn parse(mut arguments: Vec<OsString>) -> Result<Result<Cli, clap::Error>> {
    let definition = Cli::command();
    if let Ok(matches) = definition.clone().try_get_matches_from(&arguments)
        && let Some(given) = matches.subcommand_matches("serve")
        && let Some(serve) = definition.find_subcommand("serve")
    {
        config::refuse_empty_variables(serve, given)?;
        if let Some(file) = given.get_one::<PathBuf>("config") {
            arguments.extend(config::flags(file, serve, given)?);
        }
    }
    Ok(definition.try_get_matches_from(arguments).and_then(|matches| {
        let mut cli = Cli::from_arg_matches(&matches)?;
        cli.remote.is_run_inherited = matches.value_source("run") == Some(ValueSource::EnvVariable);
        cli.remote.is_endpoint_named =
            matches.value_source("endpoint") != Some(ValueSource::DefaultValue);
        Ok(cli)
    }))
}

fn execute(Cli { command, remote, output }: Cli, site: Option<&Path>) -> Result<u8> {
    if let Command::Serve(_) = command {
        remote.refuse_credentials()?;
    }
    // The other half is for the kernel's share of each call, snapshots and samples.
    let half_the_cores = thread::available_parallelism().map_or(1, usize::from).div_ceil(2);
    let threads = match &command {
        Command::Serve(args) => Some(args.threads.map_or(half_the_cores, usize::from)),
        Command::Bench(_) if half_the_cores > 1 => Some(half_the_cores),
        // Reading a folder keeps a thread busy.
        Command::Ui(_) => Some(ui::THREADS),
        _ => None,
    };
    let mut builder = match threads {
        Some(_) => tokio::runtime::Builder::new_multi_thread(),
        None => tokio::runtime::Builder::new_current_thread(),
    };
    builder.worker_threads(threads.unwrap_or(1));
    let runtime =
        builder.enable_all().build().map_err(|cause| error!(Io, "cannot start: {cause}"))?;
    let exit_code = runtime.block_on(async {
        let mut remote = Remote::new(remote);
        let exit_code = dispatch(command, &mut remote, output, site)
            .await
            .and_then(|report| report.print(output));
        remote.close().await;
        exit_code
    });
    if threads.is_some() {
        // A snapshot that nobody is waiting for any more must not hold up the exit.
        runtime.shutdown_background();
    }
    exit_code
}

async fn dispatch(
    command: Command,
    remote: &mut Remote,
    format: Format,
    site: Option<&Path>,
) -> Result<Report> {
    match command {
        Command::Serve(args) => serve::execute(*args).await,
        Command::Run(command) => run::execute(command, remote).await,
        Command::Generator(command) => generator::execute(command, remote).await,
        Command::Seed(args) => seed::execute(args, remote).await,
        Command::Reserve(args) => reserve::execute(args, remote).await,
        Command::Sample(command) => sample::execute(command, remote).await,
        Command::Fill(args) => fill::execute(args).await,
        Command::Devices(args) => devices::execute(args, remote).await,
        Command::State(command) => state::execute(command, remote).await,
        Command::Node(command) => node::execute(command, remote).await,
        Command::Snapshot(command) => snapshot::execute(command, remote).await,
        Command::Backup(command) => backup::execute(command, remote).await,
        Command::Events(args) => events::execute(args, remote, format).await,
        Command::Diff(args) => Ok(diff::execute(args, remote).await),
        Command::Steps(args) => steps::execute(args, remote).await,
        Command::Exec(args) => exec::execute(args, remote.options(), site),
        Command::Check(args) => Ok(diff::or_failure(dry_run::check(args, site).await)),
        Command::Replay(args) => Ok(diff::or_failure(dry_run::replay(args, remote, site).await)),
        Command::Health(args) => health::execute(args, remote).await,
        Command::Top(args) => top::execute(args, remote, format).await,
        Command::Ui(args) => ui::execute(args, remote).await,
        Command::Bench(args) => bench::execute(args, remote).await,
        Command::Verify(args) => verify::execute(args),
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "seedbank", &mut script);
            Ok(Report::raw(script))
        }
    }
}

fn exit_code(kind: ErrorKind) -> u8 {
    match kind {
        ErrorKind::InvalidArgument | ErrorKind::InvalidSnapshot => 2,
        ErrorKind::NotFound => 3,
        ErrorKind::AlreadyExists => 4,
        ErrorKind::StaleIncarnation
        | ErrorKind::RunFenced
        | ErrorKind::KeyRetired
        | ErrorKind::SessionExpired => 5,
        ErrorKind::OutOfRange | ErrorKind::LimitExceeded => 6,
        ErrorKind::Unavailable | ErrorKind::Overloaded => 7,
        ErrorKind::Unauthenticated | ErrorKind::PermissionDenied => 10,
        ErrorKind::Storage => 8,
        ErrorKind::Io
        | ErrorKind::Gpu
        | ErrorKind::MembersMissing
        | ErrorKind::CheckpointMismatch
        | ErrorKind::Internal => 9,
    }
}
