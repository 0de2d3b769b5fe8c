//! What the first difference means, and what to try next.

use itertools::Itertools;

use super::compare::{Cause, Comparison, Mismatch};
use crate::model::source;

pub struct Finding<'a> {
    pub cause: Cause,
    pub sample: Option<&'a str>,
    pub parameter: Option<&'a str>,
    pub module: Option<&'a str>,
    comparison: &'a Comparison,
    first: &'a Mismatch,
    /// The sample that the second run has in its place.
    other_sample: Option<&'a str>,
    traced: Option<&'a Mismatch>,
}

impl<'a> Finding<'a> {
    pub fn of(comparison: &'a Comparison) -> Option<Self> {
        let Comparison { mismatches, root_seeds: [seed_a, seed_b], .. } = comparison;
        let first = comparison.first()?;
        // A run that was given no seed has a random one, which named generators do not follow.
        let follows_seed =
            |it: &Mismatch| it.stream.cause <= Cause::Draws && it.stream.source != "key";
        let is_seed = seed_a != seed_b && mismatches.iter().any(follows_seed);
        let cause = if is_seed { Cause::Seed } else { first.stream.cause };

        let is_of_parameter = first.stream.is_of_parameters();
        let slot = first.number().filter(|_| !is_of_parameter);
        let traced = Mismatch::first_traced(mismatches, slot).filter(|it| it.stream.cause <= cause);
        let (sample, other_sample) = first_samples(first).filter(|_| cause == Cause::Data).unzip();
        let subject = |it: &'a Mismatch| it.point.path.texts().nth(1);
        let parameter = subject(first).filter(|_| is_of_parameter || cause == Cause::State);
        let module = traced.and_then(subject);
        Some(Self { cause, sample, parameter, module, comparison, first, other_sample, traced })
    }

    /// As in `the data of step 3, slot 0, sample 17`.
    pub fn subject(&self) -> String {
        let what = match self.cause {
            Cause::Forward => "loss",
            cause => cause.into(),
        };
        let step = self.first.point.path.step().unwrap_or_default();
        let slot = self.first.number().filter(|_| !self.first.stream.is_of_parameters());
        let places = [
            Some(format!("the {what} of step {step}")),
            slot.map(|it| format!("slot {it}")),
            self.sample.map(|it| format!("sample {it}")),
            self.parameter.map(|it| format!("at {it}")),
        ];
        places.into_iter().flatten().join(", ")
    }

    pub fn advice(&self) -> String {
        let step = self.first.point.path.step().unwrap_or_default();
        let settings = other_settings(self.comparison);
        let differs = |prefix| settings.iter().any(|(name, ..)| name.starts_with(prefix));
        if self.cause == Cause::Seed {
            return "Give both jobs the same seed.".to_owned();
        }
        if self.cause == Cause::State && self.first.details.is_none() {
            return format!(
                "The whole states before step {step} differ, and no tensor can be named: one job has a tensor that the other lacks, or only a digest is left."
            );
        }
        if self.first.details.is_none() {
            return format!(
                "Only a digest is left of step {step}, so rerun both from a checkpoint before it \
                 with SEEDBANK_TRACE={step}, stop them after it, and compare again."
            );
        }
        let at_start =
            self.comparison.mismatches.iter().filter(|it| it.stream.source == source::START_STATE);
        let at_start = at_start.min_by_key(|it| it.made_at_ns);
        // Records without attempts have one checksum of all the weights among their settings.
        if self.cause >= Cause::Forward && (at_start.is_some() || differs("weights before step")) {
            let tensor = at_start.and_then(|it| it.point.path.texts().nth(1));
            return format!(
                "The jobs started from different weights{}, so seed the model's initialization, or \
                 load the same checkpoint in both.",
                tensor.map(|it| format!(", such as {it}")).unwrap_or_default()
            );
        }
        if let Some(tensor) = self.parameter.filter(|_| self.cause == Cause::State) {
            return format!(
                "The recorded steps before were equal, so look for what changes {tensor} outside \
                 the optimizer's update: a callback, a buffer's own module, or loading a checkpoint."
            );
        }
        if let Some((module, traced)) = self.module.zip(self.traced) {
            return advice_on_module(module, traced);
        }
        let is_traced = self.comparison.streams.keys().any(|it| it.is_trace());
        let is_watched = self.comparison.environments.iter().all(|it| !it.is_empty());
        let zoom_in = match (is_watched, is_traced) {
            (false, _) => format!(
                "call run.watch(model, optimizer) in both jobs, and rerun them with \
                 SEEDBANK_TRACE={step} to find the module"
            ),
            (true, false) => format!(
                "rerun both from a checkpoint with SEEDBANK_TRACE={step} to find the module"
            ),
            (true, true) => format!(
                "make sure that SEEDBANK_TRACE was {step} in both, and then look outside the \
                 model's modules, at the loss function, hooks and the gradient sum"
            ),
        };
        match (self.cause, self.sample.zip(self.other_sample)) {
            (Cause::Data, Some((a, b))) if a != b => format!(
                "One job has sample {a} where the other has {b}, so compare their samplers, their \
                 data seeds and the lengths of their datasets."
            ),
            (Cause::Data, Some((sample, _))) => format!(
                "Compare sample {sample} in both datasets, and if a private generator augments it, \
                 give that generator to reseed=."
            ),
            (Cause::Data, None) => "Compare the batch sizes, the order of the samples and the \
                collators, and give any private generator to reseed=."
                .to_owned(),
            (Cause::Draws, _) if self.first.stream.source == "key" => {
                "Compare that generator's seed, and the order and sizes of its reservations."
                    .to_owned()
            }
            (Cause::Draws, _) => format!("Look for a draw that only one job makes, or {zoom_in}."),
            (Cause::Weights, _) => {
                "The gradients were equal, so compare the clipping, the learning \
                rate, the optimizer's state and anything else that changes the weights."
                    .to_owned()
            }
            (Cause::Buffers, _) => format!(
                "The trained weights were equal, so look for what changes {} outside the \
                 optimizer's update: a callback, or its own module.",
                self.parameter.unwrap_or("that tensor")
            ),
            (Cause::Record, _) => {
                format!("Look at what that record is computed from, or {zoom_in}.")
            }
            _ if !settings.is_empty() => format!("Make the settings above equal, or {zoom_in}."),
            _ => format!(
                "With equal settings, suspect a private generator or a nondeterministic kernel, and {zoom_in}."
            ),
        }
    }
}

fn advice_on_module(module: &str, traced: &Mismatch) -> String {
    // An output's detail is the checksum of the module's input, and then that of its own weights.
    let given = |index| traced.details.iter().flatten().map(move |it| it.split(' ').nth(index));
    let [has_equal_input, has_equal_weights] = [0, 1].map(|index| given(index).all_equal());
    match traced.stream.cause {
        Cause::Draws => format!("Look in {module} for a draw that only one job makes."),
        Cause::Forward if !has_equal_weights => format!(
            "The weights or buffers of {module} were different already, so look at what changes \
             them after the optimizer's update, and at any earlier step that was not recorded."
        ),
        Cause::Forward if has_equal_input => format!(
            "{module} gave different outputs for equal inputs, so look there for a private \
             generator, a hook or a nondeterministic kernel."
        ),
        Cause::Forward => format!(
            "The input of {module} was different already, so look at the code just before its call."
        ),
        _ => format!(
            "The backward pass first differs in {module}, so look there for a gradient hook, a \
             custom backward function or a nondeterministic kernel."
        ),
    }
}

/// The indices that the runs have at the first place where a slot's samples differ. A slot's detail
/// is `INDEX=HASH` for each sample, with spaces between.
fn first_samples(mismatch: &Mismatch) -> Option<(&str, &str)> {
    let [a, b] = mismatch.details.as_ref()?.each_ref().map(|it| it.split_whitespace());
    let (a, b) = a.zip(b).find(|(a, b)| a != b)?;
    Some((a.rsplit_once('=')?.0, b.rsplit_once('=')?.0))
}

/// The name and both values of each setting that both runs state, and differently.
pub fn other_settings(comparison: &Comparison) -> Vec<(&str, String, String)> {
    let Comparison { environments: [a, b], root_seeds: [seed_a, seed_b], .. } = comparison;
    let stated =
        a.iter().filter_map(|(name, a)| Some((name.as_str(), a.clone(), b.get(name)?.clone())));
    let all = [("root seed", seed_a.to_string(), seed_b.to_string())].into_iter().chain(stated);
    all.filter(|(_, a, b)| a != b).collect()
}
