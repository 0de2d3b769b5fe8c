//! The envelope around a snapshot's contents: format, version, origin and checksum.

use std::sync::OnceLock;
use std::time::SystemTime;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::canonical;
use super::contents::Contents;
use crate::error::{Error, Result, ensure, error};
use crate::rng::DERIVATION_VERSION;
use crate::text;

pub const FORMAT: &str = "seedbank-snapshot";
const FORMAT_VERSION: u32 = 1;

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Document {
    /// Read by way of `Preamble`, and written by `Checksummed`.
    #[serde(default, skip_serializing, rename = "sha256")]
    pub(super) _sha256: serde::de::IgnoredAny,
    /// Computed at most once, since it reads the whole run.
    #[serde(skip)]
    pub(super) digest: OnceLock<String>,
    pub(super) format: String,
    pub format_version: u32,
    pub run: String,
    #[serde(deserialize_with = "Option::deserialize")]
    pub label: Option<String>,
    pub(super) created_at: String,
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
    format_version: Option<u64>,
    sha256: Option<String>,
}

impl Document {
    pub fn new(run: &str, label: Option<&str>, now: SystemTime, contents: Contents) -> Self {
        Self {
            _sha256: serde::de::IgnoredAny,
            digest: OnceLock::new(),
            format: FORMAT.to_owned(),
            format_version: FORMAT_VERSION,
            run: run.to_owned(),
            label: label.map(str::to_owned),
            created_at: Timestamp::try_from(now).unwrap_or_default().to_string(),
            derivation_version: DERIVATION_VERSION,
            contents,
        }
    }

    pub fn from_checksummed(bytes: &[u8]) -> Result<Self> {
        let text = text::decode(bytes)
            .ok_or_else(|| error!(InvalidSnapshot, "this is not a snapshot: it is not text"))?;
        let preamble: Preamble = serde_json::from_str(&text).map_err(unreadable)?;
        let (document, stated) = (Self::parse(&text, &preamble)?, preamble.sha256);
        let stated = stated.ok_or_else(|| error!(InvalidSnapshot, "the snapshot has no sha256"))?;
        let actual = document.sha256();
        ensure!(
            stated == actual,
            InvalidSnapshot,
            "the snapshot has been altered: its checksum is {actual}, not the sha256 that it states"
        );
        Ok(document)
    }

    pub fn to_checksummed(&self) -> Vec<u8> {
        let checksummed = Checksummed { sha256: self.sha256(), document: self };
        let mut json = serde_json::to_vec_pretty(&checksummed).expect("map keys are strings");
        json.push(b'\n');
        json
    }

    pub fn from_compact(bytes: &[u8]) -> Result<Self> {
        serde_json::from_slice(bytes).map_err(unreadable)
    }

    pub fn to_compact(&self) -> Vec<u8> {
        serde_json::to_vec(self).expect("map keys are strings")
    }

    /// The hash of the RFC 8785 form of everything but the `sha256` field.
    pub fn sha256(&self) -> &str {
        self.digest.get_or_init(|| canonical::sha256(self))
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
        let version = preamble.format_version.unwrap_or_default();
        ensure!(version > 0, InvalidSnapshot, "the snapshot has no format_version of 1 or more");
        ensure!(
            version <= FORMAT_VERSION.into(),
            InvalidSnapshot,
            "the snapshot has format version {version}, newer than the {FORMAT_VERSION} that this \
             seedbank reads; upgrade seedbank"
        );
        serde_json::from_str(text).map_err(unreadable)
    }
}

fn unreadable(cause: serde_json::Error) -> Error {
    let state = if cause.is_eof() { "truncated" } else { "altered or malformed" };
    error!(InvalidSnapshot, "the snapshot is {state}: {}", text::abridge(&cause.to_string()))
}
