//! `seedbank steps`.

use itertools::Itertools;
use serde_json::{Value, json};

use super::number;
use super::output::{Report, joined, tables};
use super::remote::Remote;
use crate::base::error::Result;
use crate::base::text::listed;
use crate::evidence::{Side, Slots, Timeline, patiently, slots, timeline};

pub const FOLDED: &str = "This step was folded to save room, so its samples are no longer known.";
const WORST: usize = 5;
/// On each side of a step. Their median is what is usual there.
const NEIGHBOURS: usize = 10;
const COLUMNS: usize = 64;
const ROWS: usize = 8;
const BARS: [char; 9] = [' ', '▁', '▂', '▃', '▄', '▅', '▆', '▇', '█'];

#[derive(clap::Args)]
pub struct Args {
    /// The job's output folder, or its run on the server
    job: String,
    /// Show this step's slots, with their losses and samples. Steps count from 0
    #[arg(long, value_name = "N", value_parser = number::unsigned)]
    step: Option<u64>,
    /// Read a history that was set aside
    #[arg(long, value_name = "ID", value_parser = number::history)]
    history: Option<u64>,
}

pub async fn execute(Args { job, step, history }: Args, remote: &Remote) -> Result<Report> {
    let read = || async {
        let found = Side::in_folder(&job, remote.chosen_run()?)?;
        let side = remote.side(&job, found).await?.at_history(history);
        match step {
            Some(step) => one_step(&side, step).await,
            None => all_steps(&side).await,
        }
    };
    patiently(&[&job], read).await
}

async fn one_step(side: &Side, step: u64) -> Result<Report> {
    let found = slots(side, step).await?;
    let shown = json!({
        "step": step,
        "logged_as": found.logged_as,
        "loss": found.loss.map(short),
        "slots": slot_rows(&found),
    });
    let folded = if found.is_folded { format!("\n{FOLDED}\n") } else { String::new() };
    Ok(Report::new(json!(found)).shown_as(tables(&shown) + &folded))
}

pub fn slot_rows(found: &Slots) -> Vec<Value> {
    let rows = found.slots.iter().map(|it| {
        let mut samples =
            it.samples.iter().map(|it| it.as_str().map_or_else(|| it.to_string(), str::to_owned));
        json!({ "slot": it.slot, "loss": it.loss.map(short), "samples": samples.join(" ") })
    });
    rows.collect()
}

async fn all_steps(side: &Side) -> Result<Report> {
    let found = timeline(side).await?;
    let (losses, resumes) = (found.losses(), found.resumes.iter());
    let worst = worst(&losses);
    let resumes = resumes.map(|it| {
        let verdict = it.verdict.as_ref().map(|it| format!(" ({it})"));
        format!("{} on {}{}", it.step, ranks(it.ranks), verdict.unwrap_or_default())
    });
    let summary = json!({
        "steps": found.steps.len(),
        "finished": found.is_finished,
        "checkpoints_before": latest(found.checkpoints.iter().map(u64::to_string)),
        "resumed_at": latest(resumes),
    });
    let earlier = found
        .other_histories
        .iter()
        .map(|it| json!({ "other_history": it.history, "steps": it.steps }));
    let list = |rows: Vec<Value>| (!rows.is_empty()).then(|| tables(&json!({ "rows": rows })));
    let parts = [
        plot(&losses),
        Some(tables(&summary)),
        list(worst_rows(&found, &worst)),
        list(earlier.collect()),
    ];
    let fields =
        joined(json!(found), json!({ "worst_steps": worst.iter().map(|it| it.0).collect_vec() }));
    Ok(Report::new(fields).shown_as(parts.into_iter().flatten().join("\n")))
}

pub fn worst_rows(found: &Timeline, worst: &[(u64, f64, f64)]) -> Vec<Value> {
    let logged_as = |step: u64| found.logs_from.map(|it| step.saturating_add(it.into()));
    let rows = worst.iter().map(|&(step, loss, usual)| {
        json!({ "worst_step": step, "logged_as": logged_as(step), "loss": short(loss), "usual": short(usual) })
    });
    rows.collect()
}

/// The steps that stand highest above their neighbours, each with its loss and the usual one. Once
/// a loss has diverged, only the first such step is of interest.
pub fn worst(losses: &[(u64, f64)]) -> Vec<(u64, f64, f64)> {
    let diverged = losses.iter().position(|(_, loss)| !loss.is_finite());
    let rated = losses
        .iter()
        .enumerate()
        .filter(|&(place, it)| it.1.is_finite() || Some(place) == diverged);
    let rated = rated.map(|(place, &(step, loss))| {
        // As many on both sides, or the start of a falling loss would pass for a spike.
        let reach = NEIGHBOURS.min(place);
        let near = losses[place - reach..].iter().take(2 * reach + 1).map(|it| it.1);
        let near = near.filter(|it| it.is_finite()).sorted_by(f64::total_cmp).collect_vec();
        (step, loss, near.get(near.len().saturating_sub(1) / 2).copied().unwrap_or(loss))
    });
    let excess = |&(_, loss, usual): &(u64, f64, f64)| {
        if loss.is_finite() { loss - usual } else { f64::INFINITY }
    };
    rated.k_largest_by(WORST, |a, b| excess(a).total_cmp(&excess(b))).collect()
}

/// A column shows the highest loss among its steps, so that no spike is averaged away.
fn plot(losses: &[(u64, f64)]) -> Option<String> {
    let ((first, _), (last, _)) = losses.first().zip(losses.last())?;
    let highest = |steps: &[(u64, f64)]| {
        steps
            .iter()
            .map(|it| if it.1.is_finite() { it.1 } else { f64::INFINITY })
            .fold(f64::MIN, f64::max)
    };
    let columns = losses.chunks(losses.len().div_ceil(COLUMNS)).map(highest).collect_vec();
    let (low, high) = columns.iter().copied().filter(|it| it.is_finite()).minmax().into_option()?;
    let eighths = |loss: f64| 1 + ((loss - low) / (high - low) * (8 * ROWS - 1) as f64) as usize;
    let labels = [short(high), short(low)];
    let margin = labels.iter().map(String::len).max()?;
    let mut text = String::new();
    for row in (0..ROWS).rev() {
        let bar = |&loss: &f64| {
            if loss.is_finite() { BARS[eighths(loss).saturating_sub(8 * row).min(8)] } else { '!' }
        };
        let label = if row == ROWS - 1 {
            &labels[0]
        } else if row == 0 {
            &labels[1]
        } else {
            ""
        };
        let line = format!("{label:>margin$} │{}", columns.iter().map(bar).collect::<String>());
        text += &[line.trim_end(), "\n"].concat();
    }
    let width = columns.len().saturating_sub(first.to_string().len() + 1);
    Some(format!("{text}{:margin$}  {first} {last:>width$}\n", ""))
}

/// Four digits, or more before the point.
pub fn short(loss: f64) -> String {
    match loss.abs() {
        0.0 => "0".to_owned(),
        size @ 1e-3..1e6 => format!("{loss:.*}", (3 - size.log10().floor() as i32).max(0) as usize),
        _ => format!("{loss:.3e}").to_lowercase(),
    }
}

fn ranks(count: u32) -> String {
    format!("{count} rank{}", if count == 1 { "" } else { "s" })
}

/// A long list keeps its end.
pub fn latest(items: impl ExactSizeIterator<Item = String>) -> String {
    const MOST: usize = 8;
    let earlier = items.len().saturating_sub(MOST);
    let rest = (earlier > 0).then(|| format!("{earlier} earlier ones"));
    listed(&items.skip(earlier).chain(rest).collect_vec())
}
