//! Requests to etcd, which move on from a member that fails or falls silent.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicI64, AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use etcd_client::{Client, ConnectOptions, Txn, TxnOp, TxnResponse};
use tokio::sync::Mutex;
use tokio::time::{Instant, sleep, timeout};
use tonic::Code;
use tonic::transport::ClientTlsConfig;

use crate::base::error::{Result, bail, error};
use crate::wire::root_cause;

/// Outlasts an election.
pub const PATIENCE: Duration = Duration::from_secs(4);
/// Short enough that a lease is renewed at another member before it ends. It doubles once every
/// member has been tried, in case etcd is slow rather than silent.
const FIRST_ATTEMPT: Duration = Duration::from_millis(750);
const PAUSE: Duration = Duration::from_millis(25);
const REPLY_BYTES: usize = 256 << 20;

pub struct Login {
    pub user: String,
    pub password: String,
}

pub struct Etcd {
    urls: Vec<String>,
    options: ConnectOptions,
    /// Asked for each new client, since certificates can be replaced.
    tls: Box<dyn Fn() -> Option<ClientTlsConfig> + Send + Sync>,
    /// How many times the member has been changed, and a client of the present one.
    current: Mutex<(usize, Option<Client>)>,
    /// Of the first member that answered.
    cluster_id: OnceLock<u64>,
    revision: AtomicI64,
    written_bytes: AtomicUsize,
}

impl Etcd {
    pub fn new(
        urls: Vec<String>,
        tls: impl Fn() -> Option<ClientTlsConfig> + Send + Sync + 'static,
        login: Option<Login>,
    ) -> Self {
        let options = ConnectOptions::new().with_require_leader(true);
        let options =
            login.into_iter().fold(options, |all, it| all.with_user(it.user, it.password));
        let (current, cluster_id, revision, written_bytes) = Default::default();
        Self { urls, options, tls: Box::new(tls), current, cluster_id, revision, written_bytes }
    }

    /// A transaction that timed out may still land, so it must be guarded against landing twice.
    pub async fn transact(&self, txn: Txn, patience: Duration) -> Result<TxnResponse> {
        let send = |client: Client| {
            let (mut kv, txn) =
                (client.kv_client().max_decoding_message_size(REPLY_BYTES), txn.clone());
            async move { kv.txn(txn).await }
        };
        let reply = self.request(patience, send).await?;
        self.revision.fetch_max(revision_of(&reply), Relaxed);
        Ok(reply)
    }

    /// A transaction of nothing but lookups.
    pub async fn read(&self, lookups: impl Into<Vec<TxnOp>>) -> Result<TxnResponse> {
        self.transact(Txn::new().and_then(lookups), PATIENCE).await
    }

    /// Repeats `send` until it is answered. The error is `Unavailable` if etcd may yet answer, and
    /// `Storage` if it has refused.
    pub async fn request<T, F>(&self, patience: Duration, send: impl Fn(Client) -> F) -> Result<T>
    where
        F: Future<Output = Result<T, etcd_client::Error>>,
    {
        let (deadline, mut silences) = (Instant::now() + patience, 0);
        loop {
            let turn = self.current.lock().await.0;
            let allowed = FIRST_ATTEMPT * (1 << (silences / self.urls.len()).min(4));
            let attempt = async { send(self.client(turn).await?).await };
            let cause = match timeout(allowed, attempt).await {
                Ok(Ok(reply)) => return Ok(reply),
                Ok(Err(cause)) => classify(cause)?,
                Err(_) => {
                    silences += 1;
                    "no reply".to_owned()
                }
            };
            self.move_on(turn).await;
            if Instant::now() >= deadline {
                let url = self.url(turn);
                bail!(Unavailable, "etcd is unreachable or has no quorum ({url}: {cause})");
            }
            sleep(PAUSE).await;
        }
    }

    /// The newest that any reply has shown.
    pub fn revision(&self) -> i64 {
        self.revision.load(Relaxed)
    }

    pub fn note_written(&self, bytes: usize) {
        self.written_bytes.fetch_add(bytes, Relaxed);
    }

    pub fn written_bytes(&self) -> usize {
        self.written_bytes.load(Relaxed)
    }

    /// Logging in takes etcd a bcrypt, so those who arrive meanwhile wait and share the result.
    async fn client(&self, turn: usize) -> Result<Client, etcd_client::Error> {
        let mut current = self.current.lock().await;
        if let Some(client) = &current.1 {
            return Ok(client.clone());
        }
        let url = self.url(turn.max(current.0));
        let options = (self.tls)().into_iter().fold(self.options.clone(), ConnectOptions::with_tls);
        let mut client = Client::connect([url], Some(options)).await?;
        // Another etcd would know nothing of our runs, and let each start over.
        // Any login may ask this, which some versions do not allow of the list of members.
        let id = client.txn(Txn::new()).await?.header().map_or(0, |header| header.cluster_id());
        if id != *self.cluster_id.get_or_init(|| id) {
            tracing::error!(url, "this is not a member of the etcd that the server started with");
            return Err(etcd_client::Error::EndpointError("it belongs to another etcd".into()));
        }
        Ok(current.1.insert(client).clone())
    }

    /// Of the requests that fail together, only the first moves on.
    async fn move_on(&self, turn: usize) {
        let mut current = self.current.lock().await;
        if current.0 == turn {
            *current = (turn + 1, None);
        }
    }

    fn url(&self, turn: usize) -> &str {
        &self.urls[turn % self.urls.len()]
    }
}

pub fn revision_of(reply: &TxnResponse) -> i64 {
    reply.header().map_or(0, |header| header.revision())
}

/// Says what went wrong if trying again could help, and otherwise fails.
fn classify(cause: etcd_client::Error) -> Result<String> {
    let refused = |cause: &str| Err(error!(Storage, "etcd refused: {cause}"));
    let status = match cause {
        etcd_client::Error::GRpcStatus(status) => status,
        etcd_client::Error::LeaseKeepAliveError(cause) => return refused(&cause),
        other => return Ok(other.to_string()),
    };
    let message = status.message();
    match status.code() {
        // etcd has no code of its own for a login that its last change of users outdated.
        _ if message.contains("revision of auth store is old") => Ok(root_cause(&status)),
        Code::ResourceExhausted if !message.contains("too many requests") => {
            Err(error!(Unavailable, "etcd is full: {message}"))
        }
        Code::InvalidArgument
        | Code::PermissionDenied
        | Code::FailedPrecondition
        | Code::NotFound
        | Code::OutOfRange => refused(message),
        _ => Ok(root_cause(&status)),
    }
}
