//! A job's records: encoding a member's part of a step, and reading what a job has left.

use std::collections::BTreeMap;
use std::path::PathBuf;

use prost::Message;
use pyo3::prelude::*;
use seedbank::Client;
use seedbank::internal::pb::{self, slot_loss::Loss, slot_record::What};
use seedbank::internal::{Elsewhere, Place, Side, locate, patiently, slots, timeline};
use xxhash_rust::xxh3::xxh3_64;

use crate::error::Result;
use crate::process::wait;

#[pyclass(
    frozen,
    eq,
    hash,
    from_py_object,
    module = "seedbank._native",
    rename_all = "SCREAMING_SNAKE_CASE"
)]
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum TensorsKind {
    Gradients = pb::TensorsKind::Gradients as isize,
    Weights = pb::TensorsKind::Weights as isize,
    Buffers = pb::TensorsKind::Buffers as isize,
    SkippedUpdate = pb::TensorsKind::SkippedUpdate as isize,
    StartState = pb::TensorsKind::StartState as isize,
    CheckpointState = pb::TensorsKind::CheckpointState as isize,
    EndState = pb::TensorsKind::EndState as isize,
}

/// The stream, the slot, how often it has had such a record before, and the time.
type SlotPlace = (String, u32, u32, u64);

/// The `StepRecord` of `step.proto`.
#[pyclass(module = "seedbank._native")]
pub struct StepRecord(pb::StepRecord);

#[pymethods]
impl StepRecord {
    #[new]
    fn new(step: u64, attempt: u64, member: u32) -> Self {
        Self(pb::StepRecord { step, attempt, member, ..Default::default() })
    }

    fn add_data(
        &mut self,
        place: SlotPlace,
        checksum: u64,
        samples: (Vec<u64>, Vec<String>),
        checks: Vec<u64>,
    ) {
        let sample_checks =
            checks.iter().flat_map(|it| it.to_be_bytes().into_iter().take(3)).collect();
        let (indices, keys) = samples;
        self.add(place, What::Data(pb::SlotData { checksum, indices, keys, sample_checks }));
    }

    fn add_draws(&mut self, place: SlotPlace, ends: Vec<(String, u64)>) {
        let generators =
            ends.into_iter().map(|(library, checksum)| pb::GeneratorEnd { library, checksum });
        self.add(place, What::Draws(pb::SlotDraws { generators: generators.collect() }));
    }

    fn add_loss(&mut self, place: SlotPlace, value: f64, dtype: String, scale: f32) {
        self.add(place, What::Loss(pb::SlotLoss { loss: Some(Loss::Value(value)), dtype, scale }));
    }

    fn add_loss_checksum(&mut self, place: SlotPlace, checksum: u64) {
        let loss = Some(Loss::Checksum(checksum));
        self.add(place, What::Loss(pb::SlotLoss { loss, ..Default::default() }));
    }

    fn add_tensors(
        &mut self,
        kind: TensorsKind,
        names: Vec<(String, u32, u32)>,
        checksums: Vec<u64>,
        amended: BTreeMap<u32, u64>,
        made_at_ns: u64,
    ) {
        let names =
            names.into_iter().map(|(name, number, repeat)| pb::TensorName { name, number, repeat });
        let named = pb::Tensors { names: names.collect(), ..Default::default() };
        let (kind, list) = (kind as i32, xxh3_64(&named.encode_to_vec()));
        self.0.tensors.push(pb::Tensors { kind, list, checksums, amended, made_at_ns, ..named });
    }

    fn set_start(
        &mut self,
        members: u32,
        every: u64,
        settings: BTreeMap<String, String>,
        logs_from: Option<u32>,
    ) {
        self.0.start = Some(pb::Start { members, every, settings, logs_from });
    }

    fn set_verdict(&mut self, outcome: String, text: String) {
        self.0.verdict = Some(pb::Verdict { outcome, text });
    }

    fn set_last(&mut self) {
        self.0.is_last = true;
    }

    fn __bytes__(&self) -> Vec<u8> {
        self.0.encode_to_vec()
    }
}

impl StepRecord {
    fn add(&mut self, (stream, slot, repeat, made_at_ns): SlotPlace, what: What) {
        self.0.slots.push(pb::SlotRecord { slot, stream, repeat, made_at_ns, what: Some(what) });
    }
}

/// As JSON, what `seedbank steps` says of a folder or of a run on the server at `endpoint`.
#[pyfunction]
pub fn read_steps(
    py: Python<'_>,
    job: &str,
    step: Option<u64>,
    history: Option<u64>,
    endpoint: &str,
) -> Result<String> {
    let read = || async {
        let side = match Side::in_folder(job, None)? {
            Some(side) => side,
            None => Side::on_server(job, Client::connect(endpoint)).await?,
        };
        let side = side.at_history(history);
        Ok(match step {
            Some(step) => serde_json::json!(slots(&side, step).await?),
            None => serde_json::json!(timeline(&side).await?),
        })
    };
    Ok(wait(py, patiently(&[job], read))?.to_string())
}

/// The store with the records of the last job in `folder`, whether its current history has come to
/// its end, and all of its histories, that one first.
#[pyfunction]
pub fn histories_in(py: Python<'_>, folder: PathBuf) -> Result<Option<(PathBuf, bool, Vec<u64>)>> {
    let Some(Place::Directory(directory)) = locate(&folder)? else { return Ok(None) };
    let found = wait(py, async { Side::stored(&directory, None)?.history().await })?;
    let is_finished = found.attempts.last().is_some_and(|it| it.ended_at_step.is_some());
    Ok(Some((
        directory,
        is_finished,
        found.history.iter().chain(&found.others).map(|it| it.id).collect(),
    )))
}

/// Says that the job in `folder` keeps its records in another folder, in a run, or nowhere.
#[pyfunction]
#[pyo3(signature = (folder, *, in_folder = None, run = None))]
pub fn leave_note(folder: PathBuf, in_folder: Option<String>, run: Option<String>) -> PyResult<()> {
    let note = in_folder.map(Elsewhere::Folder).or(run.map(Elsewhere::Run));
    Ok(Elsewhere::leave(note.as_ref(), &folder)?)
}

#[pyfunction]
pub fn remove_note(folder: PathBuf) -> PyResult<()> {
    Ok(Elsewhere::remove(&folder)?)
}

/// What is wrong with the store in a data directory that no server is using, if it is damaged.
#[pyfunction]
pub fn damage_in(py: Python<'_>, directory: PathBuf) -> Option<String> {
    py.detach(|| seedbank::internal::damage_in(&directory)).map(|it| it.to_string())
}
