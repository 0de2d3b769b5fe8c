//! A run: the connection, and what acts on the run as a whole.

mod checkpoints;
mod generators;
mod leases;
mod patience;
mod records;

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

pub use leases::Lease;
use pyo3::prelude::*;
use seedbank::internal::Auditor;
use seedbank::{Client, ClientBuilder};

use crate::error::{Error, Result};
use crate::process::{PerProcess, runtime, wait};

#[pyclass(frozen, module = "seedbank._native")]
pub struct Run {
    endpoint: String,
    name: String,
    builder: ClientBuilder,
    /// All that a forked child keeps.
    incarnation: AtomicU64,
    handles: PerProcess<Handles>,
}

#[derive(FromPyObject)]
struct Credentials {
    token: Option<String>,
    ca_cert: Option<PathBuf>,
    client_cert: Option<PathBuf>,
    client_key: Option<PathBuf>,
    reads_environment: bool,
    pinned: Option<String>,
    allows_plaintext: bool,
}

struct Handles {
    client: Client,
    run: seedbank::Run,
    auditor: Auditor,
}

#[pymethods]
impl Run {
    /// Connects only when it is first used.
    #[new]
    fn new(
        endpoint: String,
        name: String,
        timeout: f64,
        credentials: Credentials,
        incarnation: u64,
    ) -> Result<Self> {
        let Credentials {
            token,
            ca_cert,
            client_cert,
            client_key,
            reads_environment,
            pinned,
            allows_plaintext,
        } = credentials;
        let builder = Client::builder().timeout(seconds(timeout)?);
        let builder = if reads_environment { builder.credentials_from_env() } else { builder };
        let builder = if allows_plaintext { builder.allow_plaintext() } else { builder };
        let builder = pinned.into_iter().fold(builder, ClientBuilder::pinned);
        let builder = token.into_iter().fold(builder, ClientBuilder::token);
        let builder = ca_cert.into_iter().fold(builder, ClientBuilder::ca_cert);
        let builder = client_cert.into_iter().fold(builder, ClientBuilder::client_cert);
        let builder = client_key.into_iter().fold(builder, ClientBuilder::client_key);
        Ok(Self {
            endpoint,
            name,
            builder,
            incarnation: incarnation.into(),
            handles: PerProcess::new(),
        })
    }

    #[getter]
    fn incarnation(&self) -> u64 {
        self.incarnation.load(Relaxed)
    }

    /// Unlike any other call, this fails at once if no server answers.
    fn connect(&self, py: Python<'_>) -> Result<()> {
        let client = wait(py, self.builder.clone().connect(&self.endpoint))?;
        self.handles.set(py, self.bind(client)?);
        Ok(())
    }

    fn join(&self, py: Python<'_>, seed: Option<u64>) -> Result<u64> {
        let run = self.run(py)?;
        let root_seed = wait(py, run.join(seed))?;
        self.adopt(py, run)?;
        Ok(root_seed)
    }

    fn delete(&self, py: Python<'_>, purge: bool) -> Result<()> {
        let run = self.run(py)?;
        if purge { wait(py, run.delete_for_good()) } else { wait(py, run.delete()) }
    }

    fn close(&self, py: Python<'_>) -> Result<()> {
        let Some(handles) = self.handles.get(py) else { return Ok(()) };
        wait(py, async {
            handles.run.clone().close().await;
            Ok(())
        })
    }
}

impl Run {
    fn run(&self, py: Python<'_>) -> Result<seedbank::Run> {
        Ok(self.handles(py)?.run.clone())
    }

    fn handles(&self, py: Python<'_>) -> Result<Arc<Handles>> {
        self.handles.get_or_make(py, || {
            let runtime = runtime(py)?;
            let _within = runtime.enter();
            self.bind(self.builder.clone().connect_lazily(&self.endpoint)?)
        })
    }

    fn bind(&self, client: Client) -> Result<Handles> {
        let run = client.run_at_incarnation(&self.name, self.incarnation())?;
        Ok(Handles { client, auditor: Auditor::start(&run), run })
    }

    /// A Rust handle stays with one incarnation, where a Python run follows its own restores.
    fn adopt(&self, py: Python<'_>, run: seedbank::Run) -> Result<()> {
        let client = self.handles(py)?.client.clone();
        self.incarnation.store(run.incarnation().unwrap_or_default(), Relaxed);
        self.handles.set(py, Handles { client, auditor: Auditor::start(&run), run });
        Ok(())
    }
}

fn seconds(value: f64) -> Result<Duration> {
    Duration::try_from_secs_f64(value).map_err(|_| {
        Error::invalid(format!("the timeout must be a number of seconds, not {value}"))
    })
}
