//! Being told to stop.

use tokio::signal::unix::{SignalKind, signal};

use crate::error::{Result, error};

/// From now on, SIGINT and SIGTERM no longer end the process. The future gives the number of the
/// first that arrives.
pub fn catch_stop() -> Result<impl Future<Output = u8>> {
    let listen_for =
        |kind| signal(kind).map_err(|cause| error!(Io, "cannot handle signals: {cause}"));
    let mut terminate = listen_for(SignalKind::terminate())?;
    let mut interrupt = listen_for(SignalKind::interrupt())?;
    Ok(async move {
        let kind = tokio::select! {
            _ = terminate.recv() => SignalKind::terminate(),
            _ = interrupt.recv() => SignalKind::interrupt(),
        };
        kind.as_raw_value() as u8
    })
}
