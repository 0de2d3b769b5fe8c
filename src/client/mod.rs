//! The async client.

mod auditor;
mod background;
mod backups;
mod bearer;
mod builder;
mod caller;
mod checkpoints;
mod connection;
mod devices;
mod dial;
mod generator;
mod lease;
mod merger;
mod open_sockets;
mod run;
mod server_channel;
mod session;
mod snapshots;
mod socket;

use std::sync::Arc;

pub use auditor::Auditor;
pub use builder::ClientBuilder;
use caller::unary_at;
pub use checkpoints::{Checkpoint, Checkpointed, Resume, Resumed};
use connection::Connection;
pub use generator::Generator;
pub use lease::Lease;
pub use open_sockets::OpenSockets;
use prost::Message;
pub use run::Run;
use server_channel::ServerChannel;
pub use snapshots::{Restore, Restored};
pub(crate) use socket::Line;
use tonic::codegen::http::uri::PathAndQuery;

use crate::base::error::{Error, Result};
use crate::model::RunInfo;
use crate::model::names::run_name;
use crate::wire::pb;

/// A connection to a server. Clones share it, and it mends itself when it breaks.
#[derive(Clone, Debug)]
pub struct Client {
    connection: Arc<Connection>,
}

impl Client {
    /// Connects with the [credentials in the environment](ClientBuilder::credentials_from_env), if
    /// any; see [`ClientBuilder::connect`].
    pub async fn connect(endpoints: &str) -> Result<Self> {
        Self::builder().credentials_from_env().connect(endpoints).await
    }

    /// Starts from the default settings.
    pub fn builder() -> ClientBuilder {
        ClientBuilder::new()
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

    /// The address of a server that is serving. Unlike other calls, this is tried only once.
    pub async fn check_health(&self) -> Result<String> {
        self.connection.probe(true).await.map(str::to_owned)
    }

    /// Every run on the server that the token may reach, by name.
    pub async fn list_runs(&self) -> Result<Vec<RunInfo>> {
        self.runs(false).await
    }

    /// As [`list_runs`](Self::list_runs), with each run's [size](RunInfo::stored_bytes).
    pub async fn measure_runs(&self) -> Result<Vec<RunInfo>> {
        self.runs(true).await
    }

    pub(crate) async fn list_deleted_runs(&self) -> Result<Vec<pb::DeletedRun>> {
        all_pages(|page_token| async {
            let request = pb::ListDeletedRunsRequest { page_size: 0, page_token };
            let page: pb::ListDeletedRunsResponse =
                self.read("/seedbank.v1.RunService/ListDeletedRuns", request).await?;
            Ok((page.runs, page.next_page_token))
        })
        .await
    }

    pub(crate) async fn list_event_logs(&self) -> Result<Vec<pb::EventLog>> {
        all_pages(|page_token| async {
            let request = pb::ListEventLogsRequest { page_size: 0, page_token };
            let page: pb::ListEventLogsResponse =
                self.read("/seedbank.v1.EventService/ListEventLogs", request).await?;
            Ok((page.logs, page.next_page_token))
        })
        .await
    }

    pub(crate) async fn list_servers(&self) -> Result<Vec<String>> {
        let reply: pb::ListServersResponse =
            self.read("/seedbank.v1.RunService/ListServers", pb::ListServersRequest {}).await?;
        Ok(reply.addresses)
    }

    async fn runs(&self, measure: bool) -> Result<Vec<RunInfo>> {
        all_pages(|page_token| async {
            let request = pb::ListRunsRequest { page_size: 0, page_token, measure };
            let page: pb::ListRunsResponse =
                self.read("/seedbank.v1.RunService/ListRuns", request).await?;
            Ok((page.runs, page.next_page_token))
        })
        .await
    }

    /// Makes a call that is about no one run.
    async fn read<A: Message + Default + 'static>(
        &self,
        path: &'static str,
        request: impl Message + Clone + 'static,
    ) -> Result<A> {
        let send = |server: Arc<ServerChannel>| {
            let request = server.request(request.clone());
            async move { unary_at(&server, PathAndQuery::from_static(path), request).await }
        };
        self.connection.retry(self.connection.deadline(), send).await
    }
}

/// Follows page tokens to the end. `fetch` returns a page's items and the next token.
async fn all_pages<M, T, F>(fetch: impl Fn(String) -> F) -> Result<Vec<T>>
where
    T: TryFrom<M, Error: Into<Error>>,
    F: Future<Output = Result<(Vec<M>, String)>>,
{
    let (mut all, mut token) = (Vec::new(), String::new());
    loop {
        let (items, next_token) = fetch(token).await?;
        for item in items {
            all.push(T::try_from(item).map_err(Into::into)?);
        }
        if next_token.is_empty() {
            return Ok(all);
        }
        token = next_token;
    }
}
