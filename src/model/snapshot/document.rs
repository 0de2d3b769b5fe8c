//! The envelope around a snapshot's contents: format, version, origin and checksum.

use std::sync::OnceLock;
use std::time::SystemTime;

use jiff::Timestamp;
use serde::ser::{SerializeMap, Serializer};
use serde::{Deserialize, Serialize};

use super::Snapshot;
use super::canonical::{self, Sorted, object, sorted};
use super::contents::Contents;
use crate::base::error::{Error, Result, ensure, error};
use crate::base::text;
use crate::rng::DERIVATION_VERSION;

pub const FORMAT: &str = "seedbank-snapshot";
/// Only a run that is fenced or has been skipped ahead needs it. Any other is written in version 1.
const FORMAT_VERSION: u32 = 2;

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Document {
    /// Read by way of `Preamble`, and written by `Checksummed`.
    #[serde(default, skip_serializing, rename = "sha256")]
    _sha256: serde::de::IgnoredAny,
    /// Computed at most once, since it reads the whole run.
    #[serde(skip)]
    digest: OnceLock<String>,
    format: String,
    pub format_version: u32,
    pub run: String,
    #[serde(deserialize_with = "Option::deserialize")]
    pub label: Option<String>,
    created_at: String,
    pub derivation_version: u32,
    pub contents: Contents,
}

#[derive(Serialize)]
struct Checksummed<'a> {
    sha256: &'a str,
    #[serde(flatten)]
    document: &'a Document,
}

/// The fields that every version of the format has.
#[derive(Deserialize)]
struct Preamble {
    format: Option<String>,
    #[serde(default)]
    format_version: serde_json::Value,
    sha256: Option<String>,
}

impl Snapshot {
    pub(crate) fn new(run: &str, label: Option<&str>, now: SystemTime, contents: Contents) -> Self {
        let needs_version_2 = contents.fenced.is_some() || contents.first_offset.is_some();
        let document = Document {
            _sha256: serde::de::IgnoredAny,
            digest: OnceLock::new(),
            format: FORMAT.to_owned(),
            format_version: if needs_version_2 { FORMAT_VERSION } else { 1 },
            run: run.to_owned(),
            label: label.map(str::to_owned),
            created_at: Timestamp::try_from(now).unwrap_or_default().to_string(),
            derivation_version: DERIVATION_VERSION,
            contents,
        };
        Self { document }
    }

    /// Reads the JSON form, however it has been indented, sorted or re-encoded since.
    pub fn from_json(bytes: &[u8]) -> Result<Self> {
        let text = text::decode(bytes)
            .ok_or_else(|| error!(InvalidSnapshot, "this is not a snapshot: it is not text"))?;
        let preamble: Preamble = serde_json::from_str(&text).map_err(unreadable)?;
        let snapshot = Self { document: Document::parse(&text, &preamble)? };
        let stated =
            preamble.sha256.ok_or_else(|| error!(InvalidSnapshot, "the snapshot has no sha256"))?;
        let actual = snapshot.sha256();
        ensure!(
            stated == actual,
            InvalidSnapshot,
            "the snapshot has been altered: its checksum is {actual}, not the sha256 that it states"
        );
        snapshot.validate().map(|()| snapshot)
    }

    /// The JSON form, indented and with its checksum.
    pub fn to_json(&self) -> Vec<u8> {
        let checksummed = Checksummed { sha256: self.sha256(), document: &self.document };
        let mut json = serde_json::to_vec_pretty(&checksummed).expect("map keys are strings");
        json.push(b'\n');
        json
    }

    /// The store has checksums of its own, so its copy goes without one and without indentation.
    pub(crate) fn to_stored(&self) -> Vec<u8> {
        serde_json::to_vec(&self.document).expect("map keys are strings")
    }

    pub(crate) fn from_stored(bytes: &[u8]) -> Result<Self> {
        Ok(Self { document: serde_json::from_slice(bytes).map_err(unreadable)? })
    }
}

impl Document {
    /// The hash of the RFC 8785 form of everything but the `sha256` field.
    pub fn sha256(&self) -> &str {
        self.digest.get_or_init(|| canonical::sha256(&Sorted(self)))
    }

    pub fn created_at(&self) -> Result<SystemTime> {
        let parsed = self.created_at.parse::<Timestamp>().and_then(SystemTime::try_from);
        parsed.map_err(|_| error!(InvalidSnapshot, "created_at is not an RFC 3339 time"))
    }

    /// Checks the version before the fields, which a newer format may have changed.
    fn parse(text: &str, preamble: &Preamble) -> Result<Self> {
        ensure!(
            preamble.format.as_deref() == Some(FORMAT),
            InvalidSnapshot,
            "this is not a snapshot: its \"format\" is not {FORMAT:?}"
        );
        let version = preamble.format_version.as_u64().unwrap_or_default();
        ensure!(
            version > 0,
            InvalidSnapshot,
            "the snapshot has no format_version of 1 or more, as a number without quotes"
        );
        ensure!(
            version <= FORMAT_VERSION.into(),
            InvalidSnapshot,
            "the snapshot has format version {version}, newer than the {FORMAT_VERSION} that this \
             seedbank reads; upgrade seedbank"
        );
        serde_json::from_str(text).map_err(unreadable)
    }
}

sorted! {
    Document: Document {
        contents, created_at, derivation_version, format, format_version, label, run,
        _sha256, digest: _,
    } => {
        "contents": Sorted(contents),
        "created_at": created_at,
        "derivation_version": derivation_version,
        "format": format,
        "format_version": format_version,
        "label": label,
        "run": run,
    }
}

fn unreadable(cause: serde_json::Error) -> Error {
    let state = if cause.is_eof() { "truncated" } else { "altered or malformed" };
    error!(InvalidSnapshot, "the snapshot is {state}: {}", text::abridge(&cause.to_string()))
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;
    use serde_json::{Value, json};
    use sha2::{Digest, Sha256};

    use super::*;
    use crate::base::testing::seeded;

    fn text() -> impl Strategy<Value = String> {
        r#"[a-c"\\/\x00\x08\x1f\x7f\u{e9}\u{2028}\u{ff5e}\u{1f600}]{0,3}"#
    }

    proptest! {
        #![proptest_config(seeded(64))]

        #[test]
        fn the_hash_is_that_of_a_general_canonicalizer(
            names in vec(text(), 0..8),
            word in text(),
            number: u32,
            has_members: bool,
            has_skipped: bool,
        ) {
            let map = |value: Value| names.iter().map(|name| (name, value.clone())).collect::<Value>();
            let key = json!({ "seed": "1", "offset": "2", "count": "3", "alignment": number });
            let state = json!({
                "seed": "4", "offset": "5", "cpu_engine": word, "keys": map(key), "retired_prefixes": names,
            });
            let generator = |id: Value| json!({
                "id": id, "created_seed": null, "state_index": number, "states": [state],
            });
            let mut contents = json!({
                "root_seed": "6",
                "seed_overrides": [{ "node": word, "type": null, "seed": "7", "distinct": true }],
                "nodes": map(json!({ "device_counts": map(number.into()), "derives_as": word })),
                "generators": [
                    generator(json!({ "name": word })),
                    generator(json!({ "device": { "node": word, "type": "cuda", "index": "8" } })),
                ],
            });
            if has_skipped {
                contents["fenced"] = json!(true);
                contents["first_offset"] = json!("9");
                contents["seed_overrides"][0]["first_offset"] = json!("10");
            }
            if has_members {
                let states = map(json!({ "registered": false, "base64": word }));
                contents["members"] = json!([{ "environment": map(json!(word)), "states": states }]);
            }
            let whole = json!({
                "format": "f", "format_version": 1, "run": word, "label": null, "created_at": "t",
                "derivation_version": 2, "contents": contents,
            });
            let expected = Sha256::digest(serde_json_canonicalizer::to_vec(&whole).unwrap());
            assert_eq!(Document::deserialize(whole).unwrap().sha256(), hex::encode(expected));
        }
    }
}
