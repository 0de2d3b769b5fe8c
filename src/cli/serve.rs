//! `seedbank serve`.

use std::env;
use std::io::{self, IsTerminal};
use std::path::PathBuf;

use futures_util::{FutureExt, StreamExt, stream};
use tracing::Level;
use tracing_subscriber::{filter::Targets, fmt, prelude::*};

use super::output::Report;
use super::{exit_code, open_files, signals};
use crate::bank::store::with_remedy;
use crate::base::error::Result;
use crate::server;

#[derive(clap::Args)]
pub struct Args {
    /// A TOML file with these flags as keys. Flags and variables override it
    #[arg(long, value_name = "FILE", env = "SEEDBANK_CONFIG")]
    pub config: Option<PathBuf>,
    /// Threads that serve connections [default: one for every two cores]
    #[arg(long, value_name = "N", env = "SEEDBANK_THREADS", value_parser = clap::value_parser!(u16).range(1..=1024))]
    pub threads: Option<u16>,
    /// How to write the log, which goes to stderr
    #[arg(long, value_name = "FORMAT", env = "SEEDBANK_LOG_FORMAT", default_value = "text")]
    #[arg(ignore_case = true)]
    log_format: LogFormat,
    /// The least severe level to log. At debug, every call is logged
    #[arg(long, value_name = "LEVEL", env = "SEEDBANK_LOG_LEVEL", default_value = "info")]
    log_level: Level,
    #[command(flatten)]
    settings: server::Settings,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum LogFormat {
    Text,
    Json,
}

pub async fn execute(args: Args) -> Result<Report> {
    start_logging(args.log_format, args.log_level);
    // Registered before anything else, so that a signal during start-up also ends in exit code 0.
    let stop = signals::catch_stop()?.map(drop);
    // With nothing to reload, a server ends with its terminal. Under systemd it has none.
    let reloads = match args.settings.has_credentials() || env::var_os("NOTIFY_SOCKET").is_some() {
        true => signals::catch_hangups()?.left_stream(),
        false => stream::pending().right_stream(),
    };
    signals::survive_file_size_limit()?;
    open_files::raise_limit();
    let nothing = Report::raw(Vec::new());
    match (server::serve(&args.settings, stop, reloads).await.map_err(with_remedy), args.log_format)
    {
        // The last line of a JSON log is the one that a collector must not drop.
        (Err(cause), LogFormat::Json) => {
            tracing::error!(reason = cause.kind().reason(), "{cause}");
            Ok(nothing.with_exit_code(exit_code(cause.kind())))
        }
        (outcome, _) => outcome.map(|()| nothing),
    }
}

fn start_logging(format: LogFormat, level: Level) {
    // HTTP/2's own debug output would drown ours.
    let filter = Targets::new().with_default(level.min(Level::WARN)).with_target("seedbank", level);
    let layer = fmt::layer().with_writer(io::stderr).with_target(false).log_internal_errors(false);
    let layer = match format {
        LogFormat::Text => layer.with_ansi(io::stderr().is_terminal()).boxed(),
        LogFormat::Json => layer.json().flatten_event(true).boxed(),
    };
    // A program that embeds this command may have a subscriber of its own.
    _ = tracing_subscriber::registry().with(filter).with(layer).try_init();
}
