//! Long computations inside async code.

use crate::error::{Result, error};

/// Runs `work` where it holds up no other task.
pub async fn run<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> Result<T> {
    tokio::task::spawn_blocking(work).await.map_err(|cause| error!(Internal, "{cause}"))
}
