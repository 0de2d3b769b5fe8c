//! Working out what a file is from its bytes. Its name plays no part.

use std::io::{self, BufRead, Cursor, Read, Seek, SeekFrom};

use super::found::Found;
use super::objects::Objects;
use super::saved::{Contents, SavedState};
use super::{json, native, npy, paddle, pickle, search, torch, torch_save};
use crate::base::error::{Error, Result, ensure, error};
use crate::base::limits::STATE_TEXT_BYTES;
use crate::base::text;

/// Holds any bare torch state whole.
const HEAD_BYTES: u64 = 8192;

impl SavedState {
    /// Every state in the contents of a file, in order. It is an error if there is none.
    pub fn from_bytes(bytes: &[u8]) -> Result<Vec<Self>> {
        states_in(Cursor::new(bytes))?.states()
    }
}

pub fn states_in(mut input: impl BufRead + Seek) -> Result<Found> {
    let mut head = Vec::new();
    input.by_ref().take(HEAD_BYTES).read_to_end(&mut head).map_err(unreadable)?;
    let length = input.seek(SeekFrom::End(0)).map_err(unreadable)?;
    input.rewind().map_err(unreadable)?;

    let mut objects = Objects::default();
    let (format, root) = if is_bare_state(&head) {
        return Ok(listed(vec![torch::read(&head)?]));
    } else if torch_save::is_zip(&head) {
        match torch_save::read_zip(input, &mut objects)? {
            Some(root) => ("torch.save file", root),
            None => return Ok(Found::nothing("the zip archive is not from torch.save")),
        }
    } else if npy::has_magic(&head) {
        let Some(start) = npy::start_of_objects(&head) else {
            return Ok(Found::nothing("the .npy file holds numbers, and no RNG state"));
        };
        input.seek(SeekFrom::Start(start)).map_err(unreadable)?;
        (".npy file", pickle::read(&mut input, &mut objects)?)
    } else if pickle::has_magic(&head) {
        ("pickle", torch_save::read_pickle(&mut input, &mut objects)?)
    } else {
        let mut bytes = Vec::new();
        if length <= STATE_TEXT_BYTES {
            input.read_to_end(&mut bytes).map_err(unreadable)?;
        }
        let text = text::decode(&bytes).unwrap_or_default();
        ensure!(
            !text.starts_with("version https://git-lfs."),
            InvalidArgument,
            "it is a Git LFS pointer, not the file that it stands for; fetch that with `git lfs pull`"
        );
        if paddle::looks_like_text(&text) {
            return paddle::read_text(&text).map(listed);
        } else if !text.trim_start().starts_with(['{', '[']) {
            return unknown(&head, length);
        } else if let Some(states) = native::read(&text)? {
            return Ok(listed(states.into_iter().map(Contents::Seedbank).collect()));
        }
        ("JSON", json::read(&text, &mut objects)?)
    };
    let otherwise = format!("the {format} holds no RNG state");
    Ok(Found { otherwise, ..search::states(objects.node(root))? })
}

/// A setting that a trainer saved anywhere in a `torch.save` file.
pub fn recorded_integer(input: impl Read + Seek, name: &str) -> Option<u32> {
    let mut objects = Objects::default();
    torch_save::read_zip(input, &mut objects).ok()?;
    objects.nodes().find_map(|node| node.get(name).integer())
}

/// A bare state starts with its seed, which can look like the start of anything. So sixteen bytes
/// are a state unless all of them make sense as something else.
fn is_bare_state(whole: &[u8]) -> bool {
    if whole.len() != torch::CUDA_BYTES {
        return torch::is_unmistakable(whole);
    }
    // What is left of a file that was cut short. As a state, the pickle would be past offset 2^40.
    if let [b'P', b'K', 3, 4, 0, 0, 8, 8, ..]
    | [0x80, 2..=5, 0x95 | 0x8a | b'c', .., 1..=255, _, _] = whole
    {
        return false;
    }
    let mut rest = whole;
    let is_pickle = pickle::has_magic(whole)
        && pickle::read(&mut rest, &mut Objects::default()).is_ok()
        && rest.is_empty();
    !is_pickle && !whole.iter().all(|it| it.is_ascii_graphic() || it.is_ascii_whitespace())
}

fn unknown(head: &[u8], length: u64) -> Result<Found> {
    if torch::has_telling_size(head) && str::from_utf8(head).is_err() {
        torch::read(head)?;
    }
    Ok(Found::nothing(format!(
        "its {length} bytes are no RNG state: {}. Nor is it a torch.save or .npy file, a pickle \
         of protocol 2 or later, or JSON or Paddle's text of up to {STATE_TEXT_BYTES} bytes",
        torch::accepted_sizes()
    )))
}

fn listed(all: Vec<Contents>) -> Found {
    if all.is_empty() {
        return Found::nothing("its list of states is empty");
    }
    let is_alone = all.len() == 1;
    let state = |(index, contents)| {
        let entry = if is_alone { String::new() } else { format!("[{index}]") };
        SavedState { entry, listed_rank: None, contents }
    };
    Found { states: all.into_iter().enumerate().map(state).collect(), ..Found::default() }
}

fn unreadable(cause: io::Error) -> Error {
    error!(Io, "it cannot be read: {cause}")
}
