//! The `seedbank` command. This module is its entry point, and no part of the library's API.

mod array_output;
mod devices;
mod diff;
mod fill;
mod generator;
mod node;
mod number;
mod output;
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
mod target;

use std::ffi::OsString;

use clap::{CommandFactory, Parser, Subcommand};
use output::{Format, Report};
use remote::Remote;

use crate::error::{ErrorKind, Result, error};

const EXIT_CODES: &str = "\
Exit codes:
  0  success                      5  stale incarnation, retired key or expired session
  1  snapshots or runs differ     6  offset, device index or limit exceeded
  2  bad arguments or input       7  server unreachable
  3  not found                    8  data directory damaged or in use
  4  already exists               9  any other failure";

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
    Serve(serve::Args),
    /// List, show and delete runs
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
    /// Find the first point at which two runs differ
    #[command(after_help = diff::EXIT_CODES)]
    Diff(diff::Args),
    /// Print a shell completion script
    Completions {
        /// The shell to complete for
        shell: clap_complete::Shell,
    },
}

/// Runs the command line `arguments`, program name first, and returns the exit code.
pub fn main(arguments: impl IntoIterator<Item = OsString>) -> u8 {
    let cli = match Cli::try_parse_from(arguments) {
        Ok(cli) => cli,
        Err(usage) => {
            _ = usage.print();
            return usage.exit_code() as u8;
        }
    };
    execute(cli).unwrap_or_else(|cause| {
        output::to_stderr(format_args!("error: {cause}"));
        exit_code(cause.kind())
    })
}

fn execute(Cli { command, remote, output }: Cli) -> Result<u8> {
    let mut builder = match command {
        Command::Serve(_) => tokio::runtime::Builder::new_multi_thread(),
        _ => tokio::runtime::Builder::new_current_thread(),
    };
    let runtime =
        builder.enable_all().build().map_err(|cause| error!(Io, "cannot start: {cause}"))?;
    runtime.block_on(async {
        let mut remote = Remote::new(remote);
        let exit_code =
            dispatch(command, &mut remote).await.and_then(|report| report.print(output));
        remote.close().await;
        exit_code
    })
}

async fn dispatch(command: Command, remote: &mut Remote) -> Result<Report> {
    match command {
        Command::Serve(args) => serve::execute(args).await,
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
        Command::Diff(args) => Ok(diff::execute(args, remote).await),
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
        ErrorKind::StaleIncarnation | ErrorKind::KeyRetired | ErrorKind::SessionExpired => 5,
        ErrorKind::OutOfRange | ErrorKind::LimitExceeded => 6,
        ErrorKind::Unavailable => 7,
        ErrorKind::Storage => 8,
        ErrorKind::Io
        | ErrorKind::Gpu
        | ErrorKind::MembersMissing
        | ErrorKind::CheckpointMismatch
        | ErrorKind::Internal => 9,
    }
}
