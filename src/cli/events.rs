//! `seedbank events`.

use std::collections::HashMap;
use std::io;
use std::time::Duration;

use futures_util::{StreamExt, TryStreamExt, stream};
use itertools::Itertools;
use serde_json::{Value, json};
use tokio::time::sleep;

use super::output::{self, Format, Report};
use super::remote::Remote;
use super::signals;
use crate::base::error::Result;
use crate::client::Client;
use crate::wire::{pb, system_time};

const RUNS_AT_ONCE: usize = 32;
const LOOK_EVERY: Duration = Duration::from_millis(500);

#[derive(clap::Args)]
pub struct Args {
    /// Go on showing new events, until Ctrl-C
    #[arg(long, short)]
    follow: bool,
    /// Show this many of the latest events
    #[arg(long, value_name = "N", default_value = "100")]
    rows: usize,
}

/// The events of one run or of all, each given once.
struct Feed<'a> {
    client: Client,
    chosen: Option<&'a str>,
    /// The number of each run's last event.
    seen: HashMap<String, u64>,
}

pub async fn execute(args: Args, remote: &Remote, format: Format) -> Result<Report> {
    let (chosen, client) = (remote.chosen_run()?, remote.client().await?);
    if !args.follow {
        return Ok(Report::new(json!({ "events": latest(client, chosen, args.rows).await? })));
    }
    let feed = Feed { client, chosen, seen: HashMap::new() };
    tokio::select! {
        _ = signals::catch_stop()? => {}
        outcome = follow(feed, args.rows, format) => outcome?,
    }
    Ok(Report::default())
}

/// Oldest first.
pub async fn latest(client: Client, chosen: Option<&str>, most: usize) -> Result<Vec<Value>> {
    Feed { client, chosen, seen: HashMap::new() }.news(most).await
}

async fn follow(mut feed: Feed<'_>, mut most: usize, format: Format) -> Result<()> {
    loop {
        for event in feed.news(std::mem::replace(&mut most, usize::MAX)).await? {
            let line = match format {
                Format::Json => format!("{event}\n"),
                Format::Table => output::line(&event),
            };
            if !output::write(&mut io::stdout(), line.as_bytes())? {
                return Ok(());
            }
        }
        sleep(LOOK_EVERY).await;
    }
}

impl Feed<'_> {
    /// The latest `most` of those that have not been given, oldest first.
    async fn news(&mut self, most: usize) -> Result<Vec<Value>> {
        let mut logs = self.client.list_event_logs().await?;
        logs.retain(|log| self.chosen.is_none_or(|name| name == log.run));
        logs.sort_by_key(|log| system_time(log.last_time).ok());
        let now = logs.iter().map(|log| (log.run.clone(), log.last_number)).collect();
        let seen = std::mem::replace(&mut self.seen, now);
        logs.retain(|log| seen.get(&log.run) != Some(&log.last_number));

        // The latest events are in the logs that have grown last.
        let (client, seen) = (&self.client, &seen);
        let read = |log: pb::EventLog| async move {
            // A log that has shrunk is that of another store.
            let after = seen.get(&log.run).copied().filter(|&it| it < log.last_number).unwrap_or(0);
            let request = pb::ListEventsRequest { after, ..Default::default() };
            let events = client.run(&log.run)?.call(request).await?.events;
            let listed = events.into_iter().filter(|it| it.number <= log.last_number);
            Result::<_>::Ok(listed.map(|it| (log.run.clone(), it)).collect_vec())
        };
        let latest =
            stream::iter(logs.into_iter().rev().take(most)).map(read).buffered(RUNS_AT_ONCE);
        let mut events = latest.try_concat().await?;
        events.sort_by_key(|(_, it)| system_time(it.time).ok());
        let earlier = events.len().saturating_sub(most);
        Ok(events.into_iter().skip(earlier).map(fields).collect())
    }
}

pub fn fields((run, event): (String, pb::Event)) -> Value {
    let pb::Actor { name, address } = event.actor.unwrap_or_default();
    json!({
        "time": output::timestamp(event.time),
        "run": run,
        "who": name,
        "address": address,
        "action": event.action,
        "subject": event.subject,
        "old": event.old,
        "new": event.new,
    })
}
