//! Sending audit records in the background.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, SystemTime};

use tokio::sync::mpsc;
use tokio::time::sleep;

use super::Run;
use super::caller::Caller;
use crate::base::error::{Error, ErrorKind, Result};
use crate::base::limits::AUDIT_BUFFER;
use crate::model::AuditRecord;
use crate::wire::pb;

/// How long records collect before they are sent, which bounds the calls that a worker makes.
const LINGER: Duration = Duration::from_millis(50);
/// Keeps a message within 4 MiB however long its paths and details are.
const MESSAGE_RECORDS: usize = 300;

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
    records: VecDeque<AuditRecord>,
    has_dropped: bool,
    refusal: Option<Error>,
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
        if buffer.records.len() < AUDIT_BUFFER {
            buffer.records.push_back(record);
        } else {
            buffer.has_dropped = true;
        }
        _ = self.wake.try_send(());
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
            let sent = request.records.len();
            match self.caller.call(request).await {
                Ok(_) => drop(self.buffer().records.drain(..sent)),
                Err(cause) if cause.kind() == ErrorKind::Unavailable => return Err(cause),
                Err(cause) => self.buffer().refusal = Some(cause),
            }
        }
        Ok(())
    }

    fn next_request(&self) -> Result<Option<pb::RecordAuditRequest>> {
        let Buffer { records, has_dropped, refusal } = &*self.buffer();
        refusal.clone().map_or(Ok(()), Err)?;
        Ok((!records.is_empty()).then(|| pb::RecordAuditRequest {
            records: records.iter().take(MESSAGE_RECORDS).cloned().map(Into::into).collect(),
            incomplete: *has_dropped,
            ..Default::default()
        }))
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
