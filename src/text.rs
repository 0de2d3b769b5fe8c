//! Text that comes from outside.

use std::borrow::Cow;

use encoding_rs::{Encoding, UTF_8};

/// Reads UTF-8, or whatever a byte order mark announces: PowerShell's `>` writes UTF-16.
pub fn decode(bytes: &[u8]) -> Option<Cow<'_, str>> {
    let (encoding, mark_length) = Encoding::for_bom(bytes).unwrap_or((UTF_8, 0));
    encoding.decode_without_bom_handling_and_without_replacement(&bytes[mark_length..])
}

/// Cuts the middle out of a long text, so that it fits in an error message.
pub fn abridge(text: &str) -> Cow<'_, str> {
    const KEPT_BYTES: usize = 150;
    if text.len() <= 3 * KEPT_BYTES {
        return text.into();
    }
    let head = &text[..text.floor_char_boundary(KEPT_BYTES)];
    let tail = &text[text.ceil_char_boundary(text.len() - KEPT_BYTES)..];
    format!("{head} ... {tail}").into()
}
