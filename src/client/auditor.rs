//! Sending audit records in the background.

use std::collections::{HashSet, VecDeque};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, SystemTime};

use prost::Message;
use tokio::sync::mpsc;
use tokio::time::sleep;

use super::Run;
use super::caller::Caller;
use crate::base::error::{Error, ErrorKind, Result};
use crate::base::limits::{AUDIT_BUFFER, AUDIT_BUFFER_BYTES};
use crate::model::AuditRecord;
use crate::wire::pb;

/// How long records collect before they are sent, which bounds the calls that a worker makes.
const LINGER: Duration = Duration::from_millis(50);
const MESSAGE_RECORDS: usize = 300;
/// A message takes no further record once it has this much.
const MESSAGE_BYTES: usize = 1 << 20;

/// Takes audit records without ever waiting on the network. Clones share one buffer.
///
/// The buffer holds 65,536 records. While the server is away and it is full, new ones are dropped,
/// and the run's audit is marked as incomplete.
#[derive(Clone, Debug)]
pub struct Auditor {
    shared: Arc<Shared>,
    wake: mpsc::Sender<()>,
}

#[derive(Debug)]
struct Shared {
    caller: Arc<Caller>,
    buffer: Mutex<Buffer>,
    sending: tokio::sync::Mutex<()>,
}

#[derive(Debug, Default)]
struct Buffer {
    /// A record leaves only once the server has it, so a send that is abandoned loses nothing.
    records: VecDeque<Entry>,
    /// Of the parts of steps among them.
    bytes: usize,
    /// The lists of tensors whose names have been queued.
    named: HashSet<u64>,
    has_dropped: bool,
    refusal: Option<Error>,
}

#[derive(Debug)]
enum Entry {
    Record(AuditRecord),
    Step(Box<pb::StepRecord>),
}

impl Entry {
    fn bytes(&self) -> usize {
        match self {
            Self::Record(_) => 0,
            Self::Step(part) => part.encoded_len(),
        }
    }
}

impl Buffer {
    fn is_full(&self) -> bool {
        self.records.len() >= AUDIT_BUFFER || self.bytes >= AUDIT_BUFFER_BYTES
    }

    fn push(&mut self, entry: Entry) {
        self.bytes += entry.bytes();
        self.records.push_back(entry);
    }

    fn forget(&mut self, count: usize) {
        self.bytes -= self.records.drain(..count).map(|it| it.bytes()).sum::<usize>();
    }
}

impl Auditor {
    /// For the incarnation that `run` is bound to.
    pub fn start(run: &Run) -> Self {
        let (buffer, sending) = Default::default();
        let shared = Arc::new(Shared { caller: run.caller.clone(), buffer, sending });
        let (wake, woken) = mpsc::channel(1);
        run.caller.connection.runtime.spawn(send_when_woken(shared.clone(), woken));
        Self { shared, wake }
    }

    /// Queues a record.
    pub fn record(&self, record: AuditRecord) {
        let is_timed = record.made_at_ns != 0;
        let record = if is_timed { record } else { record.made_at(SystemTime::now()) };
        let mut buffer = self.shared.buffer();
        if buffer.is_full() {
            buffer.has_dropped = true;
        } else {
            buffer.push(Entry::Record(record));
        }
        _ = self.wake.try_send(());
    }

    /// Queues a member's part of a training step. Its lists of tensors have their names, which are
    /// sent only the first time.
    pub fn record_step(&self, mut part: pb::StepRecord) {
        let mut buffer = self.shared.buffer();
        if buffer.is_full() && part.start.is_none() && !part.is_last {
            buffer.has_dropped = true;
        } else {
            let known = part.tensors.iter_mut().filter(|it| !buffer.named.insert(it.list));
            known.for_each(|it| it.names = Vec::new());
            buffer.push(Entry::Step(part.into()));
        }
        _ = self.wake.try_send(());
    }

    /// Makes a history the run's current one, after sending the records so far. If it is new, it
    /// gets what the one before has up to the step `branch_at`.
    pub async fn open_history(&self, history: u64, branch_at: Option<u64>) -> Result<()> {
        self.flush().await?;
        let request =
            pb::OpenHistoryRequest { history, branch_at_step: branch_at, ..Default::default() };
        self.shared.caller.call(request).await?;
        self.shared.buffer().named.clear();
        Ok(())
    }

    /// Fails, from then on, once the server has refused a record. That is how a worker which makes
    /// no other calls learns that it is stale.
    pub fn check(&self) -> Result<()> {
        self.shared.buffer().refusal.clone().map_or(Ok(()), Err)
    }

    /// Waits until the server has every record so far.
    pub async fn flush(&self) -> Result<()> {
        self.shared.send_all().await
    }
}

impl Shared {
    fn buffer(&self) -> MutexGuard<'_, Buffer> {
        self.buffer.lock().expect("no holder panics")
    }

    async fn send_all(&self) -> Result<()> {
        let _turn = self.sending.lock().await;
        while let Some(request) = self.next_request()? {
            let sent = request.records.len() + request.steps.len();
            match self.caller.call(request).await {
                Ok(_) => self.buffer().forget(sent),
                Err(cause) if cause.kind() == ErrorKind::Unavailable => return Err(cause),
                Err(cause) => self.buffer().refusal = Some(cause),
            }
        }
        Ok(())
    }

    fn next_request(&self) -> Result<Option<pb::RecordAuditRequest>> {
        let Buffer { records, has_dropped, refusal, .. } = &*self.buffer();
        refusal.clone().map_or(Ok(()), Err)?;
        let mut request = pb::RecordAuditRequest { incomplete: *has_dropped, ..Default::default() };
        let mut bytes = 0;
        for entry in records.iter().take(MESSAGE_RECORDS) {
            match entry {
                Entry::Record(record) => request.records.push(record.clone().into()),
                Entry::Step(part) => request.steps.push(*part.clone()),
            }
            bytes += entry.bytes();
            if bytes > MESSAGE_BYTES {
                break;
            }
        }
        Ok((!records.is_empty()).then_some(request))
    }
}

/// Outlasts any outage, but not the last `Auditor`.
async fn send_when_woken(shared: Arc<Shared>, mut woken: mpsc::Receiver<()>) {
    while woken.recv().await.is_some() {
        loop {
            sleep(LINGER).await;
            let outcome = shared.send_all().await;
            if woken.is_closed() || !outcome.is_err_and(|it| it.kind() == ErrorKind::Unavailable) {
                break;
            }
        }
    }
}
