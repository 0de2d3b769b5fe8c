//! One run on the server.

use std::sync::Arc;

use futures_util::try_join;
use itertools::Itertools;
use maud::{Markup, html};
use serde::Deserialize;
use serde_json::{Value, json};

use super::html::{self, Page, section, url};
use super::{ROWS, Site};
use crate::base::error::Result;
use crate::cli::rates::Reading;
use crate::cli::{activity, events, output, run, snapshot};
use crate::client::Run;
use crate::evidence::Side;
use crate::model::GeneratorInfo;
use crate::wire::pb;

#[derive(Deserialize)]
pub struct Choice {
    name: String,
    /// The token of a page of generators.
    #[serde(default)]
    from: String,
}

pub async fn show(site: Arc<Site>, Choice { name, from }: Choice) -> Result<Page> {
    let run = site.server().await?.run(&name)?;
    // First, since listing the generators recalls their leases.
    let (info, now) = (run.info().await?, activity::of(&run).await?);
    let side = Side::served(run.clone());
    let (generators, snapshots, events, history) = try_join!(
        generators(&site, &run, from),
        run.list_snapshots(),
        run.call(pb::ListEventsRequest::default()),
        side.history(),
    )?;
    let steps = history.history.map_or(0, |it| it.steps);
    let waits = now.waits.iter().map(activity::wait).collect_vec();
    let clients = now.clients.iter().take(ROWS).map(activity::client).collect_vec();
    let leases = now.leases.iter().take(ROWS).map(activity::lease).collect_vec();
    let latest_snapshots = snapshots.iter().rev().take(ROWS).map(snapshot::stored).collect_vec();
    let event = |it: &pb::Event| without("run", events::fields((String::new(), it.clone())));
    let latest_events = events.events.iter().rev().take(ROWS).map(event).collect_vec();
    let body = html! {
        @if info.is_fenced {
            (html::notice(html! { p {
                "This run has come from a backup. It hands out nothing until its job resumes from a "
                "checkpoint, or until " code { "seedbank run skip" } "."
            } }))
        }
        (html::facts(&without("run", run::fields(&info))))
        @if steps > 0 {
            p { a.button href=(url("/job", &[("name", &name)])) { "See the loss of its " (steps) " steps" } }
        }
        @if !waits.is_empty() { (section("Members that are waiting", html::table(&waits, ""))) }
        (section("Generators", generators))
        (section("Clients", html! {
            (html::table(&clients, "No client has a session."))
            (html::remainder(now.client_count as usize, ROWS, "seedbank run show"))
        }))
        (section("Leases", html! {
            (html::table(&leases, "No state is lent."))
            (html::remainder(now.lease_count as usize, ROWS, "seedbank run show"))
        }))
        (section("Snapshots", html! {
            (html::table(&latest_snapshots, "No snapshot is stored."))
            (html::remainder(snapshots.len(), ROWS, "seedbank snapshot list"))
        }))
        (section("Events", html! {
            (html::table(&latest_events, "Nothing has been reseeded, restored or deleted."))
            (html::remainder(events.events.len(), ROWS, "seedbank events"))
        }))
    };
    Ok(Page { title: name, body })
}

async fn generators(site: &Site, run: &Run, from: String) -> Result<Markup> {
    let (page_size, page_token) = (ROWS as u32, from.clone());
    let page =
        run.call(pb::ListGeneratorsRequest { page_size, page_token, ..Default::default() }).await?;
    let listed: Vec<GeneratorInfo> =
        page.generators.into_iter().map(TryInto::try_into).try_collect()?;
    let key = (page.incarnation, from.clone());
    let (then, now) =
        (site.readings.get(&key), site.readings.put(key, Reading::now(listed.clone())));
    let row = |info: &GeneratorInfo| {
        let rate = then.as_ref().and_then(|then| now.rate_since(then, &info.id));
        output::joined(output::generator(info), json!({ "offsets_per_second": rate }))
    };
    let to = |from: &str| url("/run", &[("name", run.name()), ("from", from)]);
    Ok(html! {
        (html::table(&listed.iter().map(row).collect_vec(), "The run has no generator."))
        nav.pager aria-label="Pages of generators" {
            @if !from.is_empty() { a href=(to("")) { "First" } }
            @if !page.next_page_token.is_empty() { a href=(to(&page.next_page_token)) { "Next" } }
        }
    })
}

fn without(field: &str, mut fields: Value) -> Value {
    fields[field] = Value::Null;
    fields
}
