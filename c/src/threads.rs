//! The thread behind a connection, and the handles that depend on it.

use std::sync::Arc;
use std::{mem, thread};

use forkguard::atfork::Guard;
use tokio::runtime::{Builder, Handle, Runtime};

use crate::status::{Failure, Result, Status, guarded};

#[derive(Clone)]
pub struct Threads {
    runtime: Arc<Runtime>,
    process: Guard,
}

impl Threads {
    pub fn start() -> Result<Self> {
        let failure = |cause: &dyn std::error::Error| {
            Failure(Status::SeedbankIo, format!("cannot start seedbank's thread: {cause}"))
        };
        let mut builder = Builder::new_multi_thread();
        let runtime = builder.worker_threads(1).thread_name("seedbank").enable_all().build();
        let runtime = Arc::new(runtime.map_err(|cause| failure(&cause))?);
        Ok(Self { runtime, process: Guard::try_new().map_err(|cause| failure(&cause))? })
    }

    pub fn wait<T: Send>(
        &self,
        call: impl Future<Output = seedbank::Result<T>> + Send,
    ) -> Result<T> {
        if self.are_the_parents() {
            let text =
                "the handle belongs to the process that this one was forked from; connect anew";
            return Err(Failure::invalid(text.into()));
        }
        Ok(on_a_live_thread(|| self.runtime.block_on(call))?)
    }

    /// A forked child leaks the handle instead, since it would wait for threads that it lacks.
    pub fn free<T: Send>(self, handle: T) {
        if self.are_the_parents() {
            return mem::forget((self, handle));
        }
        guarded(|| {
            on_a_live_thread(|| drop((handle, self)));
            Ok(())
        });
    }

    fn are_the_parents(&self) -> bool {
        self.process.clone().detected_fork()
    }
}

/// Static destructors and `atexit` handlers run after their thread's storage has gone, which tokio needs.
fn on_a_live_thread<T: Send>(work: impl FnOnce() -> T + Send) -> T {
    if Handle::try_current().is_err_and(|cause| cause.is_thread_local_destroyed()) {
        return thread::scope(|scope| scope.spawn(work).join().expect("the work does not panic"));
    }
    work()
}
