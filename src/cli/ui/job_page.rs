//! A job's loss, and the slots of one step.

use std::sync::Arc;

use itertools::Itertools;
use maud::{Markup, html};
use serde::Deserialize;
use serde_json::{Value, json};

use super::html::{self, Page, section, url};
use super::jobs::Job;
use super::plot::{Mark, Plot};
use super::{ROWS, Site};
use crate::base::error::{ErrorKind, Result};
use crate::cli::steps::{self, short};
use crate::evidence::{Slots, slots};

#[derive(Deserialize)]
pub struct Choice {
    name: String,
    step: Option<u64>,
}

pub async fn show(site: Arc<Site>, Choice { name, step }: Choice) -> Result<Page> {
    let read = |job: Arc<Job>| async move {
        let Some(step) = step else { return Ok((job, None)) };
        match slots(&job.side, step).await {
            Err(cause) if cause.kind() == ErrorKind::NotFound => Ok((job, None)),
            found => Ok((job, Some(found?))),
        }
    };
    let (job, found) = site.jobs.with(&name, read).await?;
    let (timeline, losses) = (&job.timeline, job.timeline.losses());
    if losses.is_empty() {
        let body = html::notice(html! { p { "This job has recorded no loss yet." } });
        return Ok(Page { title: name, body });
    }

    let to_step =
        |step: u64| url("/job", &[("name", &name), ("step", &step.to_string())]) + "#step";
    let mut worst = steps::worst(&losses);
    worst.retain(|&(_, loss, usual)| loss > usual || !loss.is_finite());
    let checkpoints = timeline.checkpoints.iter().map(|&it| (it, Mark::Checkpoint));
    let resumes = timeline.resumes.iter().map(|it| (it.step, Mark::Resume));
    let plot = Plot {
        lines: &[("Loss", &losses)],
        marks: checkpoints.chain(resumes).chain(step.map(|it| (it, Mark::Chosen))).collect(),
        spikes: worst.iter().map(|&(step, loss, _)| (step, loss)).collect(),
        link: Some(&to_step),
    };
    let facts = json!({
        "steps": timeline.steps.len(),
        "last_loss": losses.last().map(|it| short(it.1)),
        "checkpoints_before": steps::latest(timeline.checkpoints.iter().map(u64::to_string)),
        "records": if timeline.is_finished { "finished" } else { "not finished" },
    });
    let resumes = timeline.resumes.iter().rev().take(ROWS).map(|it| {
        let text = it.verdict_text.as_deref().map(html::sentence);
        let verdict = it.verdict.as_deref().unwrap_or("not recorded");
        json!({ "step": it.step, "ranks": it.ranks, "verdict": verdict, "what_was_checked": text })
    });
    let link = |row: &Value, column: &str| {
        (column == "worst_step").then_some(to_step(row[column].as_u64()?))
    };
    let body = html! {
        (html::facts(&facts))
        (plot.draw()?)
        @if let Some(step) = step { (one_step(step, found.as_ref(), &losses, &to_step)) }
        (section("Steps that stand out", html::linked_table(&steps::worst_rows(timeline, &worst), "No loss is above that of its neighbours.", &link)))
        (section("Resumes", html::table(&resumes.collect_vec(), "This history has not been resumed.")))
        (section("Look further", forms(&site, &name)))
        @if !site.jobs.are_in_folders() {
            a href=(url("/run", &[("name", &name)])) { "The run's generators, snapshots and events" }
        }
    };
    Ok(Page { title: name, body })
}

fn one_step(
    step: u64,
    found: Option<&Slots>,
    losses: &[(u64, f64)],
    to_step: &dyn Fn(u64) -> String,
) -> Markup {
    let earlier = losses.iter().map(|it| it.0).rfind(|&it| it < step);
    let later = losses.iter().map(|it| it.0).find(|&it| it > step);
    html! {
        section #step {
            h2 {
                "Step " (step)
                @if let Some(logged_as) = found.and_then(|it| it.logged_as) {
                    span.quiet { ", which the trainer logs as " (logged_as) }
                }
            }
            @if let Some(found) = found {
                (html::table(&slot_rows(found), ""))
                @if found.is_folded { p.quiet { (steps::FOLDED) } }
            } @else {
                p.quiet { "This step has no record." }
            }
            nav.pager aria-label="Steps" {
                @if let Some(step) = earlier { a href=(to_step(step)) { "Previous step" } }
                @if let Some(step) = later { a href=(to_step(step)) { "Next step" } }
            }
        }
    }
}

/// The slot with the highest loss is marked.
fn slot_rows(found: &Slots) -> Vec<Value> {
    let height = |loss: Option<f64>| {
        loss.map_or(f64::MIN, |it| if it.is_nan() { f64::INFINITY } else { it })
    };
    let highest = found.slots.iter().map(|it| height(it.loss)).position_max_by(f64::total_cmp);
    let mut rows = steps::slot_rows(found);
    if let Some(highest) = highest.filter(|_| rows.len() > 1) {
        rows[highest]["marked"] = true.into();
        for (place, row) in rows.iter_mut().enumerate() {
            row["note"] = (place == highest).then_some("highest loss").into();
        }
    }
    rows
}

fn forms(site: &Site, name: &str) -> Markup {
    let others =
        site.jobs.find().into_iter().map(|(it, _)| it).filter(|it| it != name).collect_vec();
    html! {
        form action="/job#step" {
            input type="hidden" name="name" value=(name);
            label for="number" { "Step" }
            input #number type="number" name="step" min="0" required;
            button { "Show its samples" }
        }
        @if !(site.jobs.are_in_folders() && others.is_empty()) {
            form action="/compare" {
                input type="hidden" name="a" value=(name);
                label for="other" { "Other job" }
                @if others.is_empty() {
                    input #other name="b" required;
                } @else {
                    select #other name="b" { @for other in &others { option value=(other) { (other) } } }
                }
                button { "Compare" }
            }
        }
    }
}
