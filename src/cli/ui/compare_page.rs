//! Two jobs side by side, with what `seedbank diff` finds.

use std::sync::Arc;

use futures_util::future::join_all;
use maud::html;
use serde::Deserialize;
use serde_json::{Map, Value};

use super::Site;
use super::html::{self, Page, section, url};
use super::plot::{Mark, Plot};
use crate::base::error::Result;
use crate::cli::output::{cell, visible};

/// Those of the report's fields that say where the jobs part.
const FINDING: [&str; 9] =
    ["result", "step", "cause", "slot", "sample", "parameter", "module", "a", "b"];

#[derive(Deserialize)]
pub struct Choice {
    a: String,
    b: String,
}

pub async fn show(site: Arc<Site>, Choice { a, b }: Choice) -> Result<Page> {
    // Reading a folder keeps a thread busy, so each gets its own.
    let opening = [a.clone(), b.clone()].map(|name| {
        let site = site.clone();
        tokio::spawn(async move { site.jobs.with(&name, async |_| Ok(())).await })
    });
    join_all(opening).await;
    let (jobs, compared) = site.jobs.compare([&a, &b]).await?;
    let (fields, losses) = (&compared.fields, jobs.each_ref().map(|it| it.timeline.losses()));
    let is_different = fields["result"] == "different";
    let parting = cell(&fields["step"]).parse::<u64>().ok().filter(|_| is_different);
    let names = [format!("A: {a}"), format!("B: {b}")];
    let plot = Plot {
        lines: &[(&names[0], &losses[0]), (&names[1], &losses[1])],
        marks: parting.map(|it| (it, Mark::Parting)).into_iter().collect(),
        spikes: Vec::new(),
        link: None,
    };
    let shown = FINDING.iter().take(if is_different { FINDING.len() } else { 1 });
    let finding: Map<_, _> = shown.map(|&it| (it.to_owned(), fields[it].clone())).collect();
    let to_job = |name: &str| match parting {
        Some(step) => url("/job", &[("name", name), ("step", &step.to_string())]) + "#step",
        None => url("/job", &[("name", name)]),
    };
    let body = html! {
        (html::facts(&Value::Object(finding)))
        (plot.draw()?)
        (html::notice(html! {
            @for text in [&fields["advice"], &fields["summary"]] { @if !text.is_null() { p { (cell(text)) } } }
        }))
        @if let Some(settings) = fields["environment"].as_array() {
            (section("Settings that differ", html::table(settings, "")))
        }
        nav.pager aria-label="The two jobs" {
            @for name in [&a, &b] { a href=(to_job(name)) { "Open " (visible(name)) } }
        }
    };
    Ok(Page { title: format!("{a} and {b}"), body })
}
