//! The standard streams: `-` in place of a file, and questions to the user.

use std::io::{self, IsTerminal};
use std::path::Path;

use super::output::{self, Report};
use crate::base::error::Result;
use crate::files::Output;

pub fn is_dash(file: &Path) -> bool {
    file == Path::new("-")
}

pub fn input(file: &Path) -> &Path {
    if is_dash(file) { Path::new("/dev/stdin") } else { file }
}

/// For what holds seeds.
pub fn private_output(file: &Path) -> Result<Output> {
    if is_dash(file) { Output::stdout() } else { Output::create_private(file) }
}

/// Keeps the report out of the data.
pub fn report_beside(file: &Path, report: Report) -> Report {
    if is_dash(file) { report.on_stderr() } else { report }
}

pub fn can_ask() -> bool {
    io::stdin().is_terminal() && io::stderr().is_terminal()
}

pub fn is_confirmed(question: &str) -> bool {
    output::to_stderr(format_args!("{question} [y/N]"));
    let line = io::stdin().lines().next().and_then(io::Result::ok).unwrap_or_default();
    ["y", "yes"].contains(&&*line.trim().to_lowercase())
}
