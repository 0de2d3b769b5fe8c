//! The lists: of runs or of jobs' folders, of events, and of deleted runs.

use std::cmp::Reverse;
use std::sync::Arc;

use futures_util::future::join_all;
use itertools::Itertools;
use maud::{Markup, html};
use serde::Deserialize;
use serde_json::{Value, json};

use super::html::{self, Page, url};
use super::{ROWS, Site};
use crate::base::error::Result;
use crate::cli::{activity, events, output, run};
use crate::client::Client;
use crate::model::RunInfo;

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Choice {
    /// What the names must contain.
    find: String,
    page: usize,
}

pub async fn home(site: Arc<Site>, choice: Choice) -> Result<Page> {
    if site.jobs.are_in_folders() {
        Ok(folders(&site, &choice))
    } else {
        runs(&site, &choice).await
    }
}

async fn runs(site: &Site, choice: &Choice) -> Result<Page> {
    let client = site.server().await?;
    let mut all = client.list_runs().await?;
    if all.is_empty() {
        let body = html::notice(html! {
            p { "This server has no runs yet. A run appears here as soon as a job joins it." }
            pre { "seedbank generator create dropout --seed 42 --run first --endpoint " (site.endpoint) }
        });
        return Ok(Page { title: "Runs".into(), body });
    }
    all.retain(|it| choice.has(&it.name));
    all.sort_by_key(|it| Reverse(it.active_at));
    let rows = join_all(choice.page_of(&all).iter().map(|it| run_row(client, it))).await;
    let body =
        choice.around(all.len(), html::linked_table(&rows, "No run has such a name.", &to_run));
    Ok(Page { title: "Runs".into(), body })
}

async fn run_row(client: &Client, info: &RunInfo) -> Value {
    let now = async { activity::of(&client.run(&info.name)?).await }.await.ok();
    let waiting = now.iter().flat_map(|it| &it.waits).map(|it| format!("waiting in {}", it.name));
    let mut notes = info.is_fenced.then(|| "fenced".to_owned()).into_iter().chain(waiting);
    json!({
        "run": info.name,
        "root_seed": info.root_seed.map(|it| it.to_string()),
        "generator_count": info.generator_count,
        "snapshot_count": info.snapshot_count,
        "client_count": now.as_ref().map(|it| it.client_count),
        "lease_count": now.as_ref().map(|it| it.lease_count),
        "last_activity": info.active_at.map(output::time),
        "note": notes.join(", "),
    })
}

fn folders(site: &Site, choice: &Choice) -> Page {
    let mut all = site.jobs.find();
    if all.is_empty() {
        let body = html::notice(html! {
            p { "These folders have no job's records yet. A job appears here as soon as it starts." }
            pre { "from seedbank.transformers import Trainer" }
        });
        return Page { title: "Jobs".into(), body };
    }
    all.retain(|(name, _)| choice.has(name));
    let row = |(name, time): &(String, Option<_>)| json!({ "job": name, "last_record": time.map(output::time) });
    let rows = choice.page_of(&all).iter().map(row).collect_vec();
    let to_job = |row: &Value, column: &str| {
        (column == "job").then_some(url("/job", &[("name", row["job"].as_str()?)]))
    };
    let table = html::linked_table(&rows, "No job has such a name.", &to_job);
    Page { title: "Jobs".into(), body: choice.around(all.len(), table) }
}

pub async fn events(site: Arc<Site>, _: Choice) -> Result<Page> {
    let mut rows = events::latest(site.server().await?.clone(), None, 2 * ROWS).await?;
    rows.reverse();
    let body =
        html::linked_table(&rows, "Nothing has been reseeded, restored or deleted.", &to_run);
    Ok(Page { title: "Events".into(), body })
}

pub async fn deleted(site: Arc<Site>, choice: Choice) -> Result<Page> {
    let mut all = site.server().await?.list_deleted_runs().await?;
    all.retain(|it| choice.has(&it.name));
    let rows = choice.page_of(&all).iter().map(run::deleted).collect_vec();
    let body = html! {
        p { "The server keeps a deleted run for a week. " code { "seedbank run undelete RUN" } " brings it back." }
        (choice.around(all.len(), html::table(&rows, "There is no such deleted run.")))
    };
    Ok(Page { title: "Deleted runs".into(), body })
}

fn to_run(row: &Value, column: &str) -> Option<String> {
    (column == "run").then_some(url("/run", &[("name", row["run"].as_str()?)]))
}

impl Choice {
    fn has(&self, name: &str) -> bool {
        name.to_lowercase().contains(&self.find.trim().to_lowercase())
    }

    fn page_of<'a, T>(&self, all: &'a [T]) -> &'a [T] {
        all.chunks(ROWS).nth(self.page).unwrap_or_default()
    }

    /// Puts a search above a page of a list, and the way to the other pages below it.
    fn around(&self, count: usize, table: Markup) -> Markup {
        let to = |page: usize| url("", &[("find", &self.find), ("page", &page.to_string())]);
        let pages = count.div_ceil(ROWS);
        html! {
            form role="search" {
                label for="find" { "Name" }
                input #find type="search" name="find" value=(self.find);
                button { "Find" }
            }
            (table)
            @if pages > 1 && self.page < pages {
                nav.pager aria-label="Pages" {
                    span.quiet { "Page " (self.page + 1) " of " (pages) ", with " (count) " in all" }
                    @if self.page > 0 { a href=(to(self.page - 1)) { "Previous" } }
                    @if self.page + 1 < pages { a href=(to(self.page + 1)) { "Next" } }
                }
            }
        }
    }
}
