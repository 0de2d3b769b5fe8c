//! The hash of a snapshot's RFC 8785 form, computed in one pass.
//!
//! Our numbers are small integers and serde_json escapes text as the RFC does, so all that is left
//! is the order of keys. A general canonicalizer has to buffer every object to sort it, which takes
//! seconds for a large run. Here the fields are listed in order, and a test holds the result
//! against such a canonicalizer.

use std::collections::BTreeMap;
use std::io::{self, BufWriter, Write};

use itertools::Itertools;
use serde::ser::{Serialize, SerializeMap, Serializer};
use sha2::{Digest, Sha256};

use super::contents::{Contents, Generator, Id, Key, Node, SeedOverride, State};
use super::members::{self, Member};

pub fn sha256(sorted: &impl Serialize) -> String {
    let mut hasher = BufWriter::new(Hasher(Sha256::new()));
    serde_json::to_writer(&mut hasher, sorted).expect("map keys are strings");
    let Ok(Hasher(hasher)) = hasher.into_inner() else { unreachable!("hashing cannot fail") };
    hex::encode(hasher.finalize())
}

struct Hasher(Sha256);

impl Write for Hasher {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.update(bytes);
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Serializes as `T` does, but with the keys of every object in canonical order.
pub struct Sorted<'a, T>(pub &'a T);

macro_rules! object {
    ($out:ident, { $($key:literal: $value:expr),+ $(,)? }) => {{
        let mut object = $out.serialize_map(None)?;
        $(object.serialize_entry($key, &$value)?;)+
        object
    }};
}

/// The patterns are exhaustive, so that no new field can be left out of the hash.
macro_rules! sorted {
    ($($type:ty: $pattern:pat => $fields:tt)+) => {$(
        impl Serialize for Sorted<'_, $type> {
            fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
                let $pattern = self.0;
                object!(out, $fields).end()
            }
        }
    )+};
}

pub(super) use {object, sorted};

sorted! {
    Node: Node { derives_as, device_counts } => {
        "derives_as": derives_as, "device_counts": Sorted(device_counts),
    }
    Generator: Generator { created_seed, id, state_index, states } => {
        "created_seed": created_seed,
        "id": Sorted(id),
        "state_index": state_index,
        "states": Sorted(states),
    }
    State: State { cpu_engine, keys, offset, retired_prefixes, seed } => {
        "cpu_engine": cpu_engine,
        "keys": Sorted(keys),
        "offset": offset,
        "retired_prefixes": retired_prefixes,
        "seed": seed,
    }
    Key: Key { alignment, count, offset, seed } => {
        "alignment": alignment, "count": count, "offset": offset, "seed": seed,
    }
    Member: Member { environment, states } => {
        "environment": Sorted(environment), "states": Sorted(states),
    }
    members::State: members::State { base64, registered } => {
        "base64": base64, "registered": registered,
    }
}

impl Serialize for Sorted<'_, Contents> {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        let Contents {
            fenced,
            first_offset,
            generators,
            members,
            nodes,
            root_seed,
            seed_overrides,
        } = self.0;
        let mut object = out.serialize_map(None)?;
        if let Some(fenced) = fenced {
            object.serialize_entry("fenced", fenced)?;
        }
        if let Some(first_offset) = first_offset {
            object.serialize_entry("first_offset", first_offset)?;
        }
        object.serialize_entry("generators", &Sorted(generators))?;
        if let Some(members) = members {
            object.serialize_entry("members", &Sorted(members))?;
        }
        object.serialize_entry("nodes", &Sorted(nodes))?;
        object.serialize_entry("root_seed", root_seed)?;
        object.serialize_entry("seed_overrides", &Sorted(seed_overrides))?;
        object.end()
    }
}

impl Serialize for Sorted<'_, SeedOverride> {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        let SeedOverride { distinct, first_offset, node, seed, device_type } = self.0;
        let mut object = object!(out, { "distinct": distinct });
        if let Some(first_offset) = first_offset {
            object.serialize_entry("first_offset", first_offset)?;
        }
        object.serialize_entry("node", node)?;
        object.serialize_entry("seed", seed)?;
        object.serialize_entry("type", device_type)?;
        object.end()
    }
}

impl Serialize for Sorted<'_, Id> {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        let Id::Device { index, node, device_type } = self.0 else { return self.0.serialize(out) };
        let device = serde_json::json!({ "index": index, "node": node, "type": device_type });
        object!(out, { "device": device }).end()
    }
}

impl<T> Serialize for Sorted<'_, Vec<T>>
where
    for<'a> Sorted<'a, T>: Serialize,
{
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        out.collect_seq(self.0.iter().map(Sorted::<T>))
    }
}

impl<T> Serialize for Sorted<'_, BTreeMap<String, T>>
where
    for<'a> Sorted<'a, T>: Serialize,
{
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        // The RFC sorts by UTF-16, which differs from UTF-8 beyond U+FFFF.
        let entries = self.0.iter().sorted_by(|a, b| a.0.encode_utf16().cmp(b.0.encode_utf16()));
        out.collect_map(entries.map(|(key, value)| (key, Sorted::<T>(value))))
    }
}

impl Serialize for Sorted<'_, u32> {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        self.0.serialize(out)
    }
}

impl Serialize for Sorted<'_, String> {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        self.0.serialize(out)
    }
}
