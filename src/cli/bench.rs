//! `seedbank bench`: load on one generator, through the same client that workers use.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use futures_util::future::try_join_all;
use futures_util::{StreamExt, TryStreamExt, stream};
use hdrhistogram::Histogram;
use serde_json::json;
use tokio::sync::mpsc;

use super::output::Report;
use super::remote::Remote;
use super::{number, open_files};
use crate::base::entropy;
use crate::base::error::{ErrorKind, Result, ensure, error};
use crate::client::{Generator, Lease, Run};
use crate::model::Reserve;

const CONNECTING_AT_ONCE: usize = 64;
/// Latencies that a caller keeps before it hands them in.
const SAMPLES_KEPT: usize = 256;
/// Reservations from memory are timed this many at once, since reading the clock takes longer.
const BURST: u64 = 4096;

#[derive(clap::Args)]
pub struct Args {
    /// The named generator to reserve from, which is created if need be. Its offsets are used up
    #[arg(long, value_name = "NAME")]
    generator: String,
    /// One call for each reservation, a stream for each client, or a lease for each client
    #[arg(long, default_value = "stream")]
    mode: Mode,
    /// Clients, each with a connection of its own
    #[arg(long, value_name = "N", default_value = "1", value_parser = clap::value_parser!(u32).range(1..=50_000))]
    clients: u32,
    /// Reservations that each client keeps in flight
    #[arg(long, value_name = "N", default_value = "1", value_parser = clap::value_parser!(u32).range(1..=1024))]
    depth: u32,
    /// How long to go on
    #[arg(long, value_name = "S", default_value = "5", value_parser = number::seconds)]
    seconds: Duration,
    /// Stop early after this many reservations
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u64).range(1..))]
    reservations: Option<u64>,
    /// The offsets in each reservation
    #[arg(long, value_name = "N", default_value = "4", value_parser = clap::value_parser!(u32).range(1..))]
    count: u32,
    /// Give each reservation a new key, which stays until its prefix "bench/" is retired
    #[arg(long)]
    keyed: bool,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Mode {
    Unary,
    Stream,
    Lease,
}

/// How long each of some reservations took, in nanoseconds, and how many they were.
type Sample = (u64, u64);

struct Load {
    args: Args,
    /// Tells this benchmark's keys from those of an earlier one.
    nonce: u32,
    tickets: AtomicU64,
    is_over: AtomicBool,
}

#[derive(Clone)]
struct Caller {
    generator: Generator,
    lease: Option<Lease>,
}

pub async fn execute(args: Args, remote: &mut Remote) -> Result<Report> {
    open_files::raise_limit();
    let generator = find_or_create(&remote.run().await?, &args.generator).await?;
    let connect = |_| async {
        let run = remote.separate_run().await?;
        run.warm_up().await.map(|()| run)
    };
    ensure!(
        args.mode != Mode::Lease || !args.keyed,
        InvalidArgument,
        "a lease gives no keys; leave out --keyed, or choose another mode"
    );
    let connecting =
        stream::iter(0..args.clients).map(connect).buffer_unordered(CONNECTING_AT_ONCE);
    let runs: Vec<Run> = connecting.try_collect().await?;

    let (tickets, is_over) = Default::default();
    let load = Arc::new(Load { args, nonce: entropy::next_u32(), tickets, is_over });
    let before = generator.info().await?.offset;
    let generators = runs.iter().map(|run| run.generator(generator.id().clone()));
    let callers = stream::iter(generators).map(|it| load.caller(it));
    let callers: Vec<_> = callers.buffer_unordered(CONNECTING_AT_ONCE).try_collect().await?;
    let started = Instant::now();
    let latencies = load.apply(&callers).await?;
    let elapsed = started.elapsed().as_secs_f64();
    try_join_all(callers.iter().flat_map(|it| &it.lease).map(Lease::release)).await?;
    let after = generator.info().await?.offset;
    stream::iter(runs).for_each_concurrent(CONNECTING_AT_ONCE, Run::close).await;

    let reservations = latencies.len();
    let offsets = reservations * u64::from(load.args.count);
    // More is no fault, since others may be using the generator too.
    ensure!(
        after.checked_sub(before).is_some_and(|moved| moved >= offsets),
        Internal,
        "{offsets} offsets were reserved, but the generator went from {before} to {after}"
    );
    let microseconds = |quantile| match latencies.value_at_quantile(quantile) as f64 / 1000.0 {
        brief @ ..10.0 => brief,
        long => long.round(),
    };
    Ok(Report::new(json!({
        "reservations": reservations.to_string(),
        "offsets": offsets.to_string(),
        "first_offset": before.to_string(),
        "final_offset": after.to_string(),
        "seconds": (elapsed * 1000.0).round() / 1000.0,
        "per_second": (reservations as f64 / elapsed).round(),
        "p50_us": microseconds(0.5),
        "p99_us": microseconds(0.99),
        "max_us": microseconds(1.0),
    })))
}

async fn find_or_create(run: &Run, name: &str) -> Result<Generator> {
    match run.get_random_seed_generator(name).await {
        Err(cause) if cause.kind() == ErrorKind::NotFound => {
            run.ensure_random_seed_generator(name, 0).await
        }
        found => found,
    }
}

impl Load {
    async fn caller(&self, generator: Generator) -> Result<Caller> {
        let lease =
            if self.args.mode == Mode::Lease { Some(generator.lease().await?) } else { None };
        Ok(Caller { generator, lease })
    }

    /// Returns the latency of every reservation, in nanoseconds.
    async fn apply(self: &Arc<Self>, callers: &[Caller]) -> Result<Histogram<u64>> {
        let (report, mut reports) = mpsc::unbounded_channel();
        let callers = callers.iter().flat_map(|it| vec![it.clone(); self.args.depth as usize]);
        let tasks: Vec<_> =
            callers.map(|it| tokio::spawn(self.clone().call(it, report.clone()))).collect();
        drop(report);
        let load = self.clone();
        tokio::spawn(async move {
            tokio::time::sleep(load.args.seconds).await;
            load.is_over.store(true, Relaxed);
        });
        let mut latencies = Histogram::new(3).expect("three digits are allowed");
        while let Some(samples) = reports.recv().await {
            for (nanoseconds, count) in samples {
                latencies.record_n(nanoseconds, count).expect("the histogram grows to fit");
            }
        }
        let outcomes = try_join_all(tasks).await.map_err(|cause| error!(Internal, "{cause}"))?;
        outcomes.into_iter().collect::<Result<()>>().map(|()| latencies)
    }

    async fn call(
        self: Arc<Self>,
        caller: Caller,
        report: mpsc::UnboundedSender<Vec<Sample>>,
    ) -> Result<()> {
        let (mut samples, mut sent) = (Vec::new(), Instant::now());
        let mut note = |count: u64| {
            let answered = Instant::now();
            samples.push(((answered - sent).as_nanos() as u64 / count, count));
            sent = answered;
            if samples.len() >= SAMPLES_KEPT {
                _ = report.send(std::mem::replace(&mut samples, Vec::with_capacity(SAMPLES_KEPT)));
            }
        };
        let mut tickets = 0..0;
        while !self.is_over.load(Relaxed) {
            if tickets.is_empty() {
                tickets = self.take_tickets(if caller.lease.is_some() { BURST } else { 1 });
            }
            let Some(ticket) = tickets.next() else { break };
            let request = self.request(ticket);
            let outcome = match &caller.lease {
                Some(lease) => lease.reserve(request).await,
                None if self.args.mode == Mode::Stream => caller.generator.reserve(request).await,
                None => Box::pin(caller.generator.reserve_alone(request)).await,
            };
            outcome.inspect_err(|_| self.is_over.store(true, Relaxed))?;
            note(1);
            if let Some(lease) = &caller.lease {
                let request = self.request(ticket);
                let served = tickets.clone().take_while(|_| lease.try_reserve(&request).is_some());
                if let count @ 1.. = served.count() as u64 {
                    tickets.start += count;
                    // The timer that ends the load needs a turn.
                    tokio::task::yield_now().await;
                    note(count);
                }
            }
        }
        _ = report.send(samples);
        Ok(())
    }

    /// There is one ticket for each reservation that is to be made.
    fn take_tickets(&self, count: u64) -> Range<u64> {
        let first = self.tickets.fetch_add(count, Relaxed);
        first..(first + count).min(self.args.reservations.unwrap_or(u64::MAX))
    }

    fn request(&self, ticket: u64) -> Reserve {
        let request = Reserve::new(self.args.count.into());
        // Laid out as a job's are, by step and slot.
        let key =
            || format!("bench/{:08x}/step{}/slot{}", self.nonce, ticket / 1024, ticket % 1024);
        if self.args.keyed { request.key(key()) } else { request }
    }
}
