//! `seedbank top`.

use std::collections::HashMap;
use std::io::{self, IsTerminal};
use std::time::{Duration, Instant, SystemTime};

use futures_util::{StreamExt, TryStreamExt, future, stream};
use serde_json::{Value, json};
use tokio::time::{MissedTickBehavior, interval_at};

use super::output::{self, Format, Report};
use super::rates::Reading;
use super::remote::Remote;
use super::{activity, number, signals};
use crate::base::error::{ErrorKind, Result};
use crate::client::Client;
use crate::model::{GeneratorInfo, RunInfo};
use crate::wire::pb;

const CLEAR_SCREEN: &[u8] = b"\x1b[H\x1b[2J";
const RUNS_AT_ONCE: usize = 128;
const INTERVAL: Duration = Duration::from_secs(1);

#[derive(clap::Args)]
pub struct Args {
    /// The time between updates [default: 1, and a quarter of that before the first]
    #[arg(long, value_name = "SECONDS", value_parser = number::seconds)]
    interval: Option<Duration>,
    /// Stop after this many updates [default: at Ctrl-C]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u64).range(1..))]
    count: Option<u64>,
    /// Show this many of the busiest runs, and of the busiest generators
    #[arg(long, value_name = "N", default_value = "15")]
    rows: usize,
}

/// One run at one moment.
struct Frame {
    run: RunInfo,
    activity: pb::GetRunActivityResponse,
    reading: Reading,
}

/// By incarnation, since a rate across a restore would mean nothing.
type Frames = HashMap<u64, Frame>;

pub async fn execute(args: Args, remote: &Remote, format: Format) -> Result<Report> {
    tokio::select! {
        _ = signals::catch_stop()? => {}
        outcome = watch(&args, remote, format) => outcome?,
    }
    Ok(Report::default())
}

async fn watch(args: &Args, remote: &Remote, format: Format) -> Result<()> {
    let (chosen, client) = (remote.chosen_run()?, remote.client().await?);
    if let Some(name) = chosen {
        client.run(name)?.info().await?;
    }
    let period = args.interval.unwrap_or(INTERVAL).clamp(INTERVAL / 1000, INTERVAL * u32::MAX);
    let first = Instant::now() + if args.interval.is_some() { period } else { period / 4 };
    let mut updates = interval_at(first.into(), period);
    updates.set_missed_tick_behavior(MissedTickBehavior::Delay);
    let mut earlier = read(&client, chosen).await?;
    for _ in 0..args.count.unwrap_or(u64::MAX) {
        updates.tick().await;
        let later = read(&client, chosen).await?;
        let fields = compare(&earlier, &later, args.rows);
        let screen = match format {
            // A line for each update, for a program that reads as they come.
            Format::Json => format!("{fields}\n").into_bytes(),
            Format::Table if io::stdout().is_terminal() => {
                [CLEAR_SCREEN, output::tables(&fields).as_bytes()].concat()
            }
            Format::Table => (output::tables(&fields) + "\n").into_bytes(),
        };
        if !output::write(&mut io::stdout(), &screen)? {
            break;
        }
        earlier = later;
    }
    Ok(())
}

async fn read(client: &Client, chosen: Option<&str>) -> Result<Frames> {
    let mut runs = client.list_runs().await?;
    runs.retain(|run| chosen.is_none_or(|name| name == run.name));
    let readings = stream::iter(runs).map(|run| read_run(client, run));
    readings.buffer_unordered(RUNS_AT_ONCE).try_filter_map(future::ok).try_collect().await
}

/// None if the run has been restored or deleted since it was listed.
async fn read_run(client: &Client, run: RunInfo) -> Result<Option<(u64, Frame)>> {
    let handle = client.run_at_incarnation(&run.name, run.incarnation)?;
    let read = async {
        // First, since listing the generators recalls their leases.
        let activity = activity::of(&handle).await?;
        let listed =
            if run.generator_count == 0 { Vec::new() } else { handle.list_generators().await? };
        Result::<_>::Ok((activity, listed))
    };
    let (activity, listed) = match read.await {
        Err(cause) if cause.kind() == ErrorKind::StaleIncarnation => return Ok(None),
        outcome => outcome?,
    };
    Ok(Some((run.incarnation, Frame { run, activity, reading: Reading::now(listed) })))
}

fn compare(earlier: &Frames, later: &Frames, rows: usize) -> Value {
    let (mut runs, mut generators) = (Vec::new(), Vec::new());
    for (incarnation, now) in later {
        let rated = now.reading.generators.values().map(|it| {
            let then = earlier.get(incarnation).map(|it| &it.reading);
            (then.and_then(|then| now.reading.rate_since(then, &it.id)), &now.run.name, it)
        });
        let first = generators.len();
        generators.extend(rated);
        runs.push((
            generators[first..].iter().filter_map(|it| it.0).fold(0, u64::saturating_add),
            now,
        ));
    }
    runs.sort_by(|a, b| (b.0, &a.1.run.name).cmp(&(a.0, &b.1.run.name)));
    generators.sort_by(|a, b| (b.0, a.1, &a.2.id.kind).cmp(&(a.0, b.1, &b.2.id.kind)));
    let run = |(rate, Frame { run, activity, .. }): &(u64, &Frame)| {
        json!({
            "run": run.name,
            "generator_count": run.generator_count.to_string(),
            "snapshot_count": run.snapshot_count.to_string(),
            "client_count": activity.client_count.to_string(),
            "lease_count": activity.lease_count.to_string(),
            "offsets_per_second": rate.to_string(),
        })
    };
    let waits = runs.iter().flat_map(|(_, Frame { run, activity, .. })| {
        activity
            .waits
            .iter()
            .map(|it| output::joined(json!({ "run": run.name }), activity::wait(it)))
    });
    let generator = |(rate, run, info): &(Option<u64>, &String, &GeneratorInfo)| {
        let fields = json!({
            "offset": info.offset.to_string(),
            "key_count": info.key_count.to_string(),
            "offsets_per_second": rate.map(|it| it.to_string()),
        });
        output::joined(json!({ "run": run }), output::about(Some(&info.id), fields))
    };
    json!({
        "time": output::time(SystemTime::now()),
        "run_count": runs.len().to_string(),
        "generator_count": generators.len().to_string(),
        "runs": runs.iter().take(rows).map(run).collect::<Value>(),
        "generators": generators.iter().take(rows).map(generator).collect::<Value>(),
        "waits": waits.take(rows).collect::<Value>(),
    })
}
