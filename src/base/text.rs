//! Text that comes from outside, and text for messages.

use std::borrow::Cow;
use std::fmt::Display;

use encoding_rs::{Encoding, UTF_8};
use itertools::Itertools;

/// Reads UTF-8, or whatever a byte order mark announces: PowerShell's `>` writes UTF-16.
pub fn decode(bytes: &[u8]) -> Option<Cow<'_, str>> {
    let (encoding, mark_length) = Encoding::for_bom(bytes).unwrap_or((UTF_8, 0));
    encoding.decode_without_bom_handling_and_without_replacement(&bytes[mark_length..])
}

/// The number of the line that has the byte at `offset`, from 1.
pub fn line_at(text: &str, offset: usize) -> usize {
    1 + text.bytes().take(offset).filter(|&byte| byte == b'\n').count()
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

/// As in `a, b and c`. A long list ends in a count of the rest.
pub fn listed(items: &[impl Display]) -> String {
    const MOST: usize = 8;
    match items {
        [] | [_] => items.iter().join(""),
        [most @ .., last] if most.len() <= MOST => format!("{} and {last}", most.iter().join(", ")),
        _ => format!("{} and {} more", items[..MOST].iter().join(", "), items.len() - MOST),
    }
}

/// As in `member 3` or `members 0, 2, 4-7`. `indices` are in order.
pub fn members(indices: impl IntoIterator<Item = u32>) -> String {
    let runs = indices.into_iter().map(|index| (index, index));
    let runs = runs.coalesce(|a, b| if a.1 + 1 == b.0 { Ok((a.0, b.1)) } else { Err((a, b)) });
    let spell = |(first, last): (u32, u32)| match last - first {
        0 => first.to_string(),
        1 => format!("{first}, {last}"),
        _ => format!("{first}-{last}"),
    };
    let list = runs.map(spell).join(", ");
    format!("member{} {}", if list.contains([',', '-']) { "s" } else { "" }, abridge(&list))
}
