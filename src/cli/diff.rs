//! `seedbank diff`. As with diff(1), every failure is exit code 2.

use itertools::Itertools;
use serde_json::{Value, json};

use super::number;
use super::output::{Report, joined};
use super::remote::Remote;
use crate::base::error::Result;
use crate::base::text::listed;
use crate::evidence::{
    Cause, Comparison, DiffPoint, Ending, Finding, Side, Stream, Totals, compare, other_settings,
    patiently,
};
use crate::model::source;

pub const EXIT_CODES: &str = "\
Exit codes:
  0  equal        2  an error
  1  different    3  equal where comparable, but unfinished, with gaps or with nothing to compare";

/// How many records are read only to count the differences after the first.
pub const COUNTED_RECORDS: u64 = 100_000;

#[derive(clap::Args)]
pub struct Args {
    /// The first job's output folder, or its run on the server
    run_a: String,
    /// The second job's
    run_b: String,
    /// Also list every stream of records: where it first differs, and how often
    #[arg(long)]
    all: bool,
    /// Read a history that the first job has set aside. `seedbank steps` lists them
    #[arg(long, value_name = "ID", value_parser = number::history)]
    history_a: Option<u64>,
    /// The same for the second job
    #[arg(long, value_name = "ID", value_parser = number::history)]
    history_b: Option<u64>,
}

pub async fn execute(args: Args, remote: &Remote) -> Report {
    let Args { run_a, run_b, all, history_a, history_b } = &args;
    let read = || async {
        let chosen = remote.chosen_run()?;
        let (a, b) =
            rayon::join(|| Side::in_folder(run_a, chosen), || Side::in_folder(run_b, chosen));
        let a = remote.side(run_a, a?).await?.at_history(*history_a);
        let b = remote.side(run_b, b?).await?.at_history(*history_b);
        compare([&a, &b], .., COUNTED_RECORDS).await
    };
    or_failure(patiently(&[run_a, run_b], read).await.map(|it| report(&it, *all)))
}

pub fn or_failure(outcome: Result<Report>) -> Report {
    outcome.unwrap_or_else(|cause| {
        Report::default().followed_by(vec![format!("error: {cause}")]).with_exit_code(2)
    })
}

pub fn report(comparison: &Comparison, lists_streams: bool) -> Report {
    let Totals { compared, differences, first_difference, gaps, first_gap, incomplete } =
        &comparison.totals;
    let (exit_code, result) = match (differences, compared) {
        (1.., _) => (1, "different"),
        (_, 0) => (3, "nothing to compare"),
        _ if *gaps > 0 || *incomplete || shortfall(comparison).is_some() => (3, "equal with gaps"),
        _ => (0, "equal"),
    };
    let finding = Finding::of(comparison);
    let found = finding.as_ref();
    let head = json!({
        "result": result,
        "cause": found.map(|it| <&str>::from(it.cause)),
        "sample": found.and_then(|it| it.sample),
        "parameter": found.and_then(|it| it.parameter),
        "module": found.and_then(|it| it.module),
    });
    let totals = json!({
        "compared": compared.to_string(),
        "differences": differences.to_string(),
        "gaps": gaps.to_string(),
        "records_dropped": incomplete,
        "ends_early": early(comparison),
        "environment": found.and_then(|_| environment(comparison)),
        "streams": lists_streams.then(|| streams(comparison)),
    });
    let first = describe(first_difference.as_ref().or(first_gap.as_ref()));
    Report::new(joined(joined(head, first), totals))
        .with_json_only("differences_are_a_minimum", comparison.is_estimate.into())
        .concluding("summary", Some(summary(comparison)))
        .concluding("advice", found.map(Finding::advice))
        .with_exit_code(exit_code)
}

fn early(comparison: &Comparison) -> Option<&'static str> {
    match comparison.endings.map(|it| it == Ending::Early) {
        [true, true] => Some("both"),
        [true, false] => Some("a"),
        [false, true] => Some("b"),
        [false, false] => None,
    }
}

/// Why equal records do not show that the jobs ended alike.
fn shortfall(comparison: &Comparison) -> Option<String> {
    match (early(comparison), comparison.endings) {
        (Some(side), _) => Some(format!(
            "The records of {side} end early, as they do while a job runs, after a crash, and when its server was lost."
        )),
        (None, [Ending::At(a), Ending::At(b)]) if a != b => {
            Some(format!("The jobs ended after {a} and {b} steps."))
        }
        _ => None,
    }
}

fn describe(point: Option<&DiffPoint>) -> Value {
    let integer =
        |index| point.and_then(|it| it.path.integers().nth(index)).map(|it| it.to_string());
    let has_slot = point.is_some_and(|it| !Stream::new("", &it.source).is_of_parameters());
    let side = |value: &Option<String>| value.clone().unwrap_or_else(|| "absent".to_owned());
    json!({
        "stream": point.and_then(|it| it.path.texts().next()),
        "step": integer(0),
        "slot": integer(1).filter(|_| has_slot),
        "path": point.map(|it| it.path.to_string()),
        "source": point.map(|it| &it.source),
        "a": point.map(|it| side(&it.left)),
        "b": point.map(|it| side(&it.right)),
    })
}

/// Nothing, unless a difference is known.
fn environment(comparison: &Comparison) -> Option<Vec<Value>> {
    let row = |(name, a, b)| json!({ "setting": name, "a": a, "b": b });
    Some(other_settings(comparison).into_iter().map(row).collect_vec()).filter(|it| !it.is_empty())
}

fn streams(comparison: &Comparison) -> Vec<Value> {
    let rows = comparison.streams.iter().map(|(Stream { cause, name, source }, tally)| {
        json!({
            "stream": name,
            "source": source,
            "cause": <&str>::from(cause),
            "first_difference": tally.different.first.map(|it| it.to_string()),
            "different_steps": tally.different.count.to_string(),
            "compared_steps": tally.compared.count.to_string(),
            "steps_with_gaps": tally.gaps.count.to_string(),
        })
    });
    rows.collect()
}

const AT_THE_END: &str = "at the end";

/// When the whole states were compared.
fn states(comparison: &Comparison) -> Vec<String> {
    let compared =
        |source| comparison.streams.get(&Stream::new("state", source)).map(|it| &it.compared);
    let is_last = |step| {
        comparison
            .endings
            .iter()
            .all(|it| matches!(*it, Ending::At(end) if Some(end.into()) == step))
    };
    let times = [
        compared(source::START_STATE).map(|_| "at the start".to_owned()),
        compared(source::CHECKPOINT_STATE).map(|it| {
            format!("at {} checkpoint{}", it.count, if it.count == 1 { "" } else { "s" })
        }),
        compared(source::END_STATE)
            .filter(|it| it.last.is_some_and(is_last))
            .map(|_| AT_THE_END.to_owned()),
    ];
    times.into_iter().flatten().collect()
}

/// What was compared, and what was not.
fn summary(comparison: &Comparison) -> String {
    let kinds = [
        (Cause::Data, "data"),
        (Cause::Draws, "draws"),
        (Cause::Forward, "losses"),
        (Cause::Gradients, "gradients"),
        (Cause::Weights, "weights"),
        (Cause::Buffers, "buffers"),
        (Cause::Record, "the job's own records"),
    ];
    let steps = |cause| {
        let streams =
            comparison.streams.iter().filter(|(it, _)| it.cause == cause && !it.is_trace());
        streams.map(|(_, tally)| tally.compared.count).max().filter(|&it| it > 0)
    };
    let seen = kinds.iter().filter_map(|&(cause, name)| Some((steps(cause)?, name)));
    let by_steps = seen.chunk_by(|&(steps, _)| steps);
    let mut seen = by_steps.into_iter().map(|(steps, kinds)| {
        let unit = if steps == 1 { "step" } else { "steps" };
        format!("{} in {steps} {unit}", listed(&kinds.map(|(_, name)| name).collect_vec()))
    });
    let unseen = kinds[..5].iter().filter(|&&(cause, _)| steps(cause).is_none());
    let mut unseen = unseen.map(|&(_, name)| name).collect_vec();
    let (seen, states) = (seen.join("; "), states(comparison));
    let is_training = comparison.environments.iter().any(|it| !it.is_empty());
    if is_training && !states.iter().any(|it| it == AT_THE_END) {
        unseen.push("the whole state at the end");
    }
    let (states, unseen) = (listed(&states), listed(&unseen));

    let Totals { first_difference, first_gap, .. } = &comparison.totals;
    let verb = if first_difference.is_some() { "Compared" } else { "Equal" };
    let gap = first_gap
        .as_ref()
        .map(|it| it.path.step())
        .filter(|&gap| first_difference.as_ref().is_some_and(|it| gap < it.path.step()));
    let sentences = [
        (!seen.is_empty()).then(|| format!("{verb}: {seen}.")),
        (!states.is_empty() && first_difference.is_none())
            .then(|| format!("The model's whole state and the optimizer's are equal {states}.")),
        (!unseen.is_empty()).then(|| format!("Not looked at: {unseen}.")),
        shortfall(comparison).filter(|_| first_difference.is_none()),
        comparison
            .is_estimate
            .then(|| "There may be more differences than were counted.".to_owned()),
        gap.map(|_| "They may have parted earlier, where only one run has records.".to_owned()),
        (comparison.is_thinned() && first_difference.is_some())
            .then(|| "They may have parted earlier, in a step that was not recorded.".to_owned()),
    ];
    sentences.into_iter().flatten().join(" ")
}
