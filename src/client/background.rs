//! A thread that talks to the server however busy the program's own runtime is.

use std::sync::Arc;
use std::thread;

use tokio::runtime::Builder;
use tokio::sync::oneshot;

use super::connection::Connection;
use crate::base::error::{Result, error};

/// The thread ends when this is dropped.
#[derive(Debug)]
pub struct Background {
    /// Its runtime is the thread's.
    pub connection: Arc<Connection>,
    _stop: oneshot::Sender<()>,
}

impl Background {
    /// The one thread of a client, which this starts if need be.
    pub async fn of(client: &Connection) -> Result<Arc<Self>> {
        let start = async || {
            let started = Self::start(client).map(Arc::new);
            started.map_err(|cause| error!(Io, "cannot start the thread for leases: {cause}"))
        };
        client.background.get_or_try_init(start).await.cloned()
    }

    fn start(client: &Connection) -> std::io::Result<Self> {
        let runtime = Builder::new_current_thread().enable_all().build()?;
        let connection = {
            let _within = runtime.enter();
            Arc::new(client.tireless_twin())
        };
        let (_stop, stopped) = oneshot::channel();
        thread::Builder::new()
            .name("seedbank-lease".into())
            .spawn(move || runtime.block_on(stopped))?;
        Ok(Self { connection, _stop })
    }
}
