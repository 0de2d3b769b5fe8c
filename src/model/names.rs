//! What may be a name. Stored keys rely on names holding no NUL, and logs and tables on their
//! holding no line breaks or escape sequences.

use crate::base::error::{Result, ensure};
use crate::base::limits;

/// The run meant by an empty name.
const DEFAULT_RUN: &str = "default";

/// Checks a run name, generator name or snapshot label. `what` says which, for the message.
pub fn check_name(what: &str, name: &str) -> Result<()> {
    ensure!(!name.is_empty(), InvalidArgument, "the {what} is empty");
    check_text(what, name, limits::NAME_BYTES)
}

/// Checks a run's name, where the empty one means the default run.
pub fn run_name(name: &str) -> Result<&str> {
    let name = if name.is_empty() { DEFAULT_RUN } else { name };
    check_name("run name", name).map(|()| name)
}

/// Checks a node label, which may be empty.
pub fn check_node(label: &str) -> Result<()> {
    check_text("node label", label, limits::NAME_BYTES)
}

/// Checks a reservation key or a prefix of one.
pub fn check_key(what: &str, key: &str) -> Result<()> {
    ensure!(!key.is_empty(), InvalidArgument, "the {what} is empty");
    check_text(what, key, limits::KEY_BYTES)
}

/// Checks the length first, so that no message repeats a huge input.
pub fn check_text(what: &str, text: &str, limit: usize) -> Result<()> {
    ensure!(
        text.len() <= limit,
        InvalidArgument,
        "the {what} is too long: {} bytes, and the limit is {limit}",
        text.len()
    );
    // With no early exit, this looks at many bytes at once.
    let is_printable_ascii = text.bytes().fold(true, |all, it| all & matches!(it, b' '..=b'~'));
    ensure!(
        is_printable_ascii || !text.contains(char::is_control),
        InvalidArgument,
        "the {what} {text:?} contains a control character"
    );
    Ok(())
}
