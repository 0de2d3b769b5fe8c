//! A folder of `torch.distributed.checkpoint`. Its `.metadata` says where each value lies in the
//! other files, and each value is a `torch.save` file of its own.

use std::io::{BufRead, Cursor};

use itertools::Itertools;

use super::found::Found;
use super::objects::{Node, Object, Objects, check_state_count, field};
use super::{pickle, search, torch_save};
use crate::base::error::{Result, ensure, error};
use crate::base::limits::STATE_TEXT_BYTES;

pub const METADATA: &str = ".metadata";
/// A larger tensor is a weight.
const TENSOR_BYTES: u64 = 1 << 16;

/// Where a value lies.
pub struct Extent<'a> {
    pub file: &'a str,
    pub offset: u64,
    pub length: u64,
}

pub fn distributed_states(
    metadata: &mut dyn BufRead,
    read: impl Fn(Extent) -> Result<Vec<u8>>,
) -> Result<Found> {
    let mut objects = Objects::default();
    let root = pickle::read(metadata, &mut objects)?;
    let root = objects.node(root);
    let is_metadata = root.callee().is_some_and(|it| it.starts_with("torch.distributed."));
    ensure!(is_metadata, InvalidArgument, "it is not from torch.distributed.checkpoint");

    let mut found = Found::nothing("the distributed checkpoint holds no RNG state");
    let values = root.state().get("storage_data").entries();
    for (index, place) in values.sorted_by_key(|(index, _)| index.state().get("fqn").text()) {
        let name = field(index.state().get("fqn").text(), "value's name")?;
        let extent = extent(place.state())?;
        let is_tensor = !index.state().get("offset").is_none();
        if extent.length > if is_tensor { TENSOR_BYTES } else { STATE_TEXT_BYTES } {
            continue;
        }
        match read(extent).and_then(|bytes| states_of_value(name, &bytes)) {
            Ok(more) => found.append(more),
            Err(cause) if found.unreadable.is_empty() => found.unreadable.push(cause.within(name)),
            // A file that is missing would otherwise be reported for each of its values.
            Err(_) => {}
        }
        check_state_count(found.states.len())?;
    }
    Ok(found)
}

fn extent(place: Node<'_>) -> Result<Extent<'_>> {
    let file = place.get("relative_path").text().filter(|it| !it.contains('/'));
    Ok(Extent {
        file: field(file, "file's name")?,
        offset: field(place.get("offset").integer(), "offset")?,
        length: field(place.get("length").integer(), "length")?,
    })
}

fn states_of_value(name: &str, bytes: &[u8]) -> Result<Found> {
    let mut objects = Objects::default();
    let value =
        torch_save::is_zip(bytes).then(|| torch_save::read_zip(Cursor::new(bytes), &mut objects));
    let mut value = value.transpose()?.flatten().ok_or_else(|| {
        error!(InvalidArgument, "it is compressed, or otherwise not a torch.save file")
    })?;
    // A name is the keys of the state dict with dots between, and keys tell what a tensor is.
    for key in name.rsplit('.') {
        let key = objects.add(Object::Text(key.to_owned()))?;
        value = objects.add(Object::Dict(vec![key, value]))?;
    }
    search::states(objects.node(value))
}
