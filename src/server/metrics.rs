//! The Prometheus metrics. Every label comes from a fixed list, and none from a caller.

use std::sync::OnceLock;
use std::sync::atomic::AtomicU64;
use std::time::Duration;

use prometheus_client::encoding::{EncodeLabelSet, text};
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::metrics::info::Info;
use prometheus_client::registry::{Metric, Registry};
use tonic::Code;

use super::link::Capacity;
use super::methods::Method;

/// By number.
const CODES: [&str; 17] = [
    "OK",
    "CANCELLED",
    "UNKNOWN",
    "INVALID_ARGUMENT",
    "DEADLINE_EXCEEDED",
    "NOT_FOUND",
    "ALREADY_EXISTS",
    "PERMISSION_DENIED",
    "RESOURCE_EXHAUSTED",
    "FAILED_PRECONDITION",
    "ABORTED",
    "OUT_OF_RANGE",
    "UNIMPLEMENTED",
    "INTERNAL",
    "UNAVAILABLE",
    "DATA_LOSS",
    "UNAUTHENTICATED",
];

#[derive(Clone, Debug, PartialEq, Eq, Hash, EncodeLabelSet)]
struct ByMethod {
    method: &'static str,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, EncodeLabelSet)]
struct ByOutcome {
    method: &'static str,
    code: &'static str,
}

/// What nearly every call of a method counts in, kept so that its labels need no lookup.
#[derive(Clone, Default)]
struct Usual {
    successes: OnceLock<Counter>,
    seconds: OnceLock<Histogram>,
}

pub struct Metrics {
    /// By the method's number.
    usual: Vec<Usual>,
    requests: Family<ByOutcome, Counter>,
    request_seconds: Family<ByMethod, Histogram>,
    pub reservations: Counter,
    pub recalls: Counter,
    pub expired_leases: Counter,
    pub batch_size: Histogram,
    pub sync_seconds: Histogram,
    pub commit_failures: Counter,
    pub queue_depth: Gauge,
    /// NaN while it is unknown.
    pub store_bytes: Gauge<f64, AtomicU64>,
    pub disk_full: Gauge,
    pub last_backup: Gauge,
    pub backup_interval: Gauge,
    pub serving: Gauge,
    /// NaN if there is none.
    pub certificate_expiry: Gauge<f64, AtomicU64>,
    pub handshake_failures: Counter,
    pub reload_failed: Gauge,
    #[cfg_attr(not(feature = "etcd"), expect(dead_code))]
    pub owned_runs: Gauge,
    #[cfg_attr(not(feature = "etcd"), expect(dead_code))]
    pub takeovers: Counter,
    #[cfg_attr(not(feature = "etcd"), expect(dead_code))]
    pub forwarded: Counter,
    connections: Gauge,
    calls: Gauge,
    held_bytes: Gauge,
    resident_bytes: Gauge,
    registry: Registry,
}

impl Metrics {
    pub fn new(store: &'static str) -> Self {
        let mut registry = Registry::default();
        let version = Info::new([("version", env!("CARGO_PKG_VERSION")), ("store", store)]);
        registry.register("seedbank_build", "The running version, and its kind of store", version);
        let all = &mut registry;
        let request_seconds: Family<_, _> = Family::new_with_constructor(seconds);
        let batch_size = Histogram::new(exponential_buckets(1.0, 2.0, 13));
        let store_bytes = Gauge::<f64, AtomicU64>::default();
        store_bytes.set(f64::NAN);
        Self {
            usual: vec![Usual::default(); Method::count()],
            requests: new(all, "seedbank_requests", "Calls, and messages of reservation streams"),
            request_seconds: add(
                all,
                "seedbank_request_duration_seconds",
                "Time to answer",
                request_seconds,
            ),
            reservations: new(
                all,
                "seedbank_reservations",
                "Ranges handed out, but not from leases",
            ),
            recalls: new(all, "seedbank_recalled_leases", "Leases that another call has needed"),
            expired_leases: new(all, "seedbank_expired_leases", "Recalls that got no answer"),
            batch_size: add(all, "seedbank_commit_batch_size", "Calls in one commit", batch_size),
            sync_seconds: add(
                all,
                "seedbank_sync_duration_seconds",
                "Time to make a commit durable",
                seconds(),
            ),
            commit_failures: new(all, "seedbank_commit_failures", "Commits that failed"),
            queue_depth: new(all, "seedbank_queue_depth", "Calls that wait for a commit"),
            store_bytes: add(
                all,
                "seedbank_store_size_bytes",
                "The data directory, or etcd's database",
                store_bytes,
            ),
            disk_full: new(all, "seedbank_disk_full", "1 while the disk has no room for more"),
            last_backup: new(
                all,
                "seedbank_last_backup_timestamp_seconds",
                "When the last scheduled backup began",
            ),
            backup_interval: new(
                all,
                "seedbank_backup_interval_seconds",
                "The time between scheduled backups",
            ),
            serving: new(all, "seedbank_serving", "1 while health says SERVING"),
            certificate_expiry: new(
                all,
                "seedbank_certificate_expiry_timestamp_seconds",
                "When the first of the server's certificates expires",
            ),
            handshake_failures: new(
                all,
                "seedbank_tls_handshake_failures",
                "TLS handshakes that failed",
            ),
            reload_failed: new(
                all,
                "seedbank_reload_failed",
                "1 if the last SIGHUP left the old tokens and certificates in use",
            ),
            owned_runs: new(all, "seedbank_owned_runs", "Runs that this server owns in etcd"),
            takeovers: new(all, "seedbank_takeovers", "Runs loaded from etcd"),
            forwarded: new(all, "seedbank_forwarded", "Calls passed on to a run's owner"),
            connections: new(all, "seedbank_connections", "Open connections"),
            calls: new(all, "seedbank_calls_in_progress", "Calls and streams in progress"),
            held_bytes: new(all, "seedbank_held_bytes", "Held for uploads, downloads and samples"),
            resident_bytes: new(all, "process_resident_memory_bytes", "Resident memory"),
            registry,
        }
    }

    pub fn record(&self, method: &Method, code: Code, took: Option<Duration>) {
        let (usual, method) = (&self.usual[method.number], method.name);
        let count = |code| self.requests.get_or_create_owned(&ByOutcome { method, code });
        match code {
            Code::Ok => usual.successes.get_or_init(|| count(CODES[0])).inc(),
            code => count(CODES[code as usize]).inc(),
        };
        if let Some(took) = took {
            let seconds = || self.request_seconds.get_or_create_owned(&ByMethod { method });
            usual.seconds.get_or_init(seconds).observe(took.as_secs_f64());
        }
    }

    /// In the OpenMetrics text format.
    pub fn render(&self, capacity: &Capacity) -> String {
        self.connections.set(capacity.connections.used() as i64);
        self.calls.set(capacity.calls.used() as i64);
        self.held_bytes.set(capacity.held_bytes.used() as i64);
        self.resident_bytes.set(resident_bytes().unwrap_or_default());
        let mut page = String::new();
        text::encode(&mut page, &self.registry).expect("a string takes any text");
        page
    }
}

/// 50 µs to 26 s.
fn seconds() -> Histogram {
    Histogram::new(exponential_buckets(50e-6, 2.0, 20))
}

fn new<M: Metric + Clone + Default>(registry: &mut Registry, name: &str, help: &str) -> M {
    add(registry, name, help, M::default())
}

fn add<M: Metric + Clone>(registry: &mut Registry, name: &str, help: &str, metric: M) -> M {
    registry.register(name, help, metric.clone());
    metric
}

fn resident_bytes() -> Option<i64> {
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    let line = status.lines().find_map(|line| line.strip_prefix("VmRSS:"))?;
    Some(line.trim_end_matches("kB").trim().parse::<i64>().ok()? * 1024)
}
