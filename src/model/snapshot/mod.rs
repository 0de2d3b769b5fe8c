//! A consistent cut of one run, and its JSON form. `docs/formats.md` specifies the format.

mod canonical;
pub(crate) mod contents;
mod decimal;
mod diff;
mod document;
mod members;
mod rename;
mod validate;

use std::time::SystemTime;

use contents::Contents;
pub(crate) use decimal::Decimal;
pub use diff::{Difference, differences};
use document::Document;
pub(crate) use document::FORMAT;

use crate::base::error::{Result, ensure};
use crate::base::limits::SNAPSHOT_FILE_BYTES;
use crate::model::names::check_name;
use crate::model::{Attachment, GeneratorId, GeneratorInfo};

/// Every generator, state and key of a run at one instant, with its root seed and overrides.
///
/// A value of this type is always valid: reading one checks its checksum and its contents.
#[derive(Clone, Debug)]
pub struct Snapshot {
    document: Document,
}

impl Snapshot {
    /// The run that a file names. The rest is looked at only if that is not plain to see.
    pub(crate) fn run_in(bytes: &[u8]) -> Result<String> {
        #[derive(serde::Deserialize)]
        struct Named {
            run: String,
        }
        match serde_json::from_slice(bytes) {
            Ok(Named { run }) if check_name("run name", &run).is_ok() => Ok(run),
            _ => Ok(Self::from_json(bytes)?.document.run),
        }
    }

    /// As [`to_json`](Self::to_json), unless that is too long to be read back.
    pub(crate) fn to_file(&self) -> Result<Vec<u8>> {
        let file = self.to_json();
        let members = self.contents().members.iter().flatten();
        let states = members.flat_map(|member| member.states.values());
        let remedy = match states.map(|it| it.base64.len()).sum::<usize>() > file.len() / 2 {
            true => {
                "most of that is the members' states, so checkpoint fewer members or smaller states"
            }
            false => "retire keys or delete generators",
        };
        ensure!(
            file.len() <= SNAPSHOT_FILE_BYTES,
            LimitExceeded,
            "the snapshot file would have {} bytes, and the limit is {SNAPSHOT_FILE_BYTES}; {remedy}",
            file.len()
        );
        Ok(file)
    }

    /// The run that the cut was taken of.
    pub fn run(&self) -> &str {
        &self.document.run
    }

    /// The label that it was stored under, if it was stored.
    pub fn label(&self) -> Option<&str> {
        self.document.label.as_deref()
    }

    /// When the cut was taken.
    pub fn created_at(&self) -> SystemTime {
        self.document.created_at().expect("validated")
    }

    /// The version of the format that it is written in.
    pub fn format_version(&self) -> u32 {
        self.document.format_version
    }

    /// The SHA-256 of the canonical form, in hexadecimal.
    pub fn sha256(&self) -> &str {
        self.document.sha256()
    }

    /// The run's root seed.
    pub fn root_seed(&self) -> u64 {
        self.contents().root_seed.0
    }

    /// Each generator with its current state.
    pub fn generators(&self) -> Vec<GeneratorInfo> {
        let summarize = |generator: &contents::Generator| {
            let state = &generator.states[generator.state_index as usize];
            GeneratorInfo {
                id: GeneratorId::current(generator.id.kind().expect("validated")),
                seed: state.seed.0,
                offset: state.offset.0,
                state_index: generator.state_index,
                state_count: generator.states.len() as u32,
                key_count: state.keys.len() as u64,
            }
        };
        self.contents().generators.iter().map(summarize).collect()
    }

    /// What each member attached, if this is a checkpoint.
    pub fn attachments(&self) -> Vec<Attachment> {
        let members = self.contents().members.iter().flatten();
        members.map(|member| member.attachment().expect("validated")).collect()
    }

    /// Says which snapshot this is, for an event of run `here`.
    pub(crate) fn origin(&self, here: &str) -> String {
        let time = || jiff::Timestamp::try_from(self.created_at()).unwrap_or_default();
        let name = self
            .label()
            .map_or_else(|| format!("the cut of {:.0}", time()), |it| format!("{it:?}"));
        if self.run() == here { name } else { format!("{name} of run {:?}", self.run()) }
    }

    pub(crate) fn generator_count(&self) -> u64 {
        self.contents().generators.len() as u64
    }

    pub(crate) fn key_count(&self) -> u64 {
        let states = self.contents().generators.iter().flat_map(|generator| &generator.states);
        states.map(|state| state.keys.len() as u64).sum()
    }

    pub(crate) fn contents(&self) -> &Contents {
        &self.document.contents
    }

    pub(crate) fn into_contents(self) -> Contents {
        self.document.contents
    }
}
