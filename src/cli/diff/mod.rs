//! `seedbank diff`. As with diff(1), every failure is exit code 2.

mod compare;
mod finding;
mod side;
#[cfg(test)]
mod tests;

use std::path::{Path, PathBuf};

use compare::{Cause, Comparison, DiffPoint, Stream, Totals, compare};
use finding::Finding;
use itertools::Itertools;
use serde_json::{Value, json};
use side::{Side, Stored};

use super::output::{Report, joined};
use super::remote::Remote;
use crate::bank::store::directory_modified;
use crate::base::error::{ErrorKind, Result};
use crate::base::text::listed;

pub const EXIT_CODES: &str = "\
Exit codes:
  0  equal        2  an error
  1  different    3  equal where comparable, but with gaps or with nothing to compare";

/// How many records are read only to count the differences after the first.
const COUNTED_RECORDS: u64 = 100_000;
/// How often a directory is read, while its server keeps overwriting what is being read.
const ATTEMPTS: u32 = 20;

#[derive(clap::Args)]
pub struct Args {
    /// The first job's output folder, or its run on the server
    run_a: String,
    /// The second job's
    run_b: String,
    /// Also list every stream of records: where it first differs, and how often
    #[arg(long)]
    all: bool,
}

pub async fn execute(args: Args, remote: &Remote) -> Report {
    match open_and_compare(&args, remote).await {
        Ok(comparison) => report(&comparison, args.all),
        Err(cause) => {
            Report::default().followed_by(vec![format!("error: {cause}")]).with_exit_code(2)
        }
    }
}

async fn open_and_compare(Args { run_a, run_b, .. }: &Args, remote: &Remote) -> Result<Comparison> {
    let [in_a, in_b] = [run_a, run_b]
        .map(|name| Some(Path::new(name)).filter(|it| it.is_dir()).and_then(side::find_directory));
    let modified = || [&in_a, &in_b].map(|it| it.as_deref().map(directory_modified));
    let mut attempts = 1..ATTEMPTS;
    loop {
        let before = modified();
        let outcome = async {
            // Most of the time goes into checking the stores for damage.
            let chosen = remote.chosen_run()?;
            let open = |it: &Option<PathBuf>| it.as_ref().map(|it| Stored::open(it, chosen));
            let (a, b) = rayon::join(|| open(&in_a), || open(&in_b));
            let a = Side::of(run_a, a.transpose()?, remote).await?;
            let b = Side::of(run_b, b.transpose()?, remote).await?;
            compare([&a, &b], COUNTED_RECORDS).await
        };
        match outcome.await {
            Err(cause) if cause.kind() == ErrorKind::Storage && modified() != before => {
                if attempts.next().is_none() {
                    return Err(cause.within("the job writes faster than its folder can be read"));
                }
            }
            outcome => return outcome,
        }
    }
}

fn report(comparison: &Comparison, lists_streams: bool) -> Report {
    let Totals { compared, differences, first_difference, gaps, first_gap, incomplete } =
        &comparison.totals;
    let (exit_code, result) = match (differences, compared) {
        (1.., _) => (1, "different"),
        (_, 0) => (3, "nothing to compare"),
        _ if *gaps > 0 || *incomplete => (3, "equal with gaps"),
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
    Some(finding::other_settings(comparison).into_iter().map(row).collect_vec())
        .filter(|it| !it.is_empty())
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

/// What was compared, and what was not.
fn summary(comparison: &Comparison) -> String {
    let kinds = [
        (Cause::Data, "data"),
        (Cause::Draws, "draws"),
        (Cause::Forward, "losses"),
        (Cause::Gradients, "gradients"),
        (Cause::Weights, "weights"),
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
    let (seen, unseen) = (seen.join("; "), listed(&unseen.map(|&(_, name)| name).collect_vec()));

    let Totals { first_difference, first_gap, .. } = &comparison.totals;
    let verb = if first_difference.is_some() { "Compared" } else { "Equal" };
    let gap = first_gap
        .as_ref()
        .map(|it| it.path.step())
        .filter(|&gap| first_difference.as_ref().is_some_and(|it| gap < it.path.step()));
    let is_thinned = (comparison.environments.iter())
        .any(|it| it.get("steps between records").is_some_and(|every| every != "1"));
    let sentences = [
        (!seen.is_empty()).then(|| format!("{verb}: {seen}.")),
        (!unseen.is_empty()).then(|| format!("Not looked at: {unseen}.")),
        comparison
            .is_estimate
            .then(|| "There may be more differences than were counted.".to_owned()),
        gap.map(|_| "They may have parted earlier, where only one run has records.".to_owned()),
        (is_thinned && first_difference.is_some())
            .then(|| "They may have parted earlier, in a step that was not recorded.".to_owned()),
    ];
    sentences.into_iter().flatten().join(" ")
}
