//! The async client.

mod auditor;
mod caller;
mod checkpoints;
mod connection;
mod devices;
mod diff;
mod generator;
mod merger;
mod run;
mod session;
mod snapshots;

use std::sync::Arc;
use std::time::Duration;

pub use auditor::Auditor;
pub use checkpoints::{Checkpoint, Checkpointed, Resume, Resumed};
use connection::Connection;
pub use diff::{DiffPoint, RunDiff};
pub use generator::Generator;
pub use run::Run;
pub use snapshots::{Restore, Restored};

use crate::error::{Error, Result};
use crate::model::RunInfo;
use crate::model::names::run_name;
use crate::wire::pb::{self, run_service_client::RunServiceClient};

/// A connection to a server. Clones share it, and it mends itself when it breaks.
#[derive(Clone, Debug)]
pub struct Client {
    connection: Arc<Connection>,
}

/// Settings for a [`Client`].
#[derive(Clone, Debug)]
#[must_use]
pub struct ClientBuilder {
    timeout: Duration,
}

impl Client {
    /// Connects with the default settings; see [`ClientBuilder::connect`].
    pub async fn connect(endpoints: &str) -> Result<Self> {
        Self::builder().connect(endpoints).await
    }

    /// Starts from the default settings.
    pub fn builder() -> ClientBuilder {
        ClientBuilder { timeout: Duration::from_secs(60) }
    }

    /// A handle on a run, which need not exist yet. The empty name means `default`.
    ///
    /// The handle keeps the first incarnation that it sees. To join the run again after a
    /// restore, take a new handle.
    pub fn run(&self, name: &str) -> Result<Run> {
        self.run_at_incarnation(name, 0)
    }

    /// A handle bound from the start to an incarnation, such as one that a launcher passed on.
    /// 0 means none.
    pub fn run_at_incarnation(&self, name: &str, incarnation: u64) -> Result<Run> {
        Ok(Run::new(self.connection.clone(), run_name(name)?, incarnation))
    }

    /// Every run on the server, by name.
    pub async fn list_runs(&self) -> Result<Vec<RunInfo>> {
        all_pages(|page_token| async {
            let request = pb::ListRunsRequest { page_size: 0, page_token };
            let send = |channel| {
                let request = request.clone();
                async { Ok(RunServiceClient::new(channel).list_runs(request).await?.into_inner()) }
            };
            let page = self.connection.retry(self.connection.deadline(), send).await?;
            Ok((page.runs, page.next_page_token))
        })
        .await
    }
}

impl ClientBuilder {
    /// How long a call keeps trying before it fails as
    /// [`Unavailable`](crate::ErrorKind::Unavailable). The default, 60 seconds, rides out a restart.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.timeout = timeout;
        self
    }

    /// Connects to `host:port` or `http://host:port`, or to the first that answers of several
    /// separated by commas. Unlike later calls, this fails at once if none does.
    pub async fn connect(self, endpoints: &str) -> Result<Client> {
        let client = self.connect_lazily(endpoints)?;
        client.connection.probe().await.map(|()| client)
    }

    /// Like [`connect`](Self::connect), but leaves reaching a server to the first call.
    ///
    /// # Panics
    ///
    /// Outside a tokio runtime.
    pub fn connect_lazily(self, endpoints: &str) -> Result<Client> {
        Ok(Client { connection: Arc::new(Connection::new(endpoints, self.timeout)?) })
    }
}

/// Follows page tokens to the end. `fetch` returns a page's items and the next token.
async fn all_pages<M, T, F>(fetch: impl Fn(String) -> F) -> Result<Vec<T>>
where
    T: TryFrom<M, Error = Error>,
    F: Future<Output = Result<(Vec<M>, String)>>,
{
    let (mut all, mut token) = (Vec::new(), String::new());
    loop {
        let (items, next_token) = fetch(token).await?;
        for item in items {
            all.push(item.try_into()?);
        }
        if next_token.is_empty() {
            return Ok(all);
        }
        token = next_token;
    }
}
