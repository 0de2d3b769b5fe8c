//! The thread behind a connection, and the handles that depend on it.

use std::mem;
use std::sync::Arc;

use forkguard::atfork::Guard;
use tokio::runtime::{Builder, Runtime};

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

    pub fn wait<T>(&self, call: impl Future<Output = seedbank::Result<T>>) -> Result<T> {
        if self.are_the_parents() {
            let text =
                "the handle belongs to the process that this one was forked from; connect anew";
            return Err(Failure::invalid(text.into()));
        }
        Ok(self.runtime.block_on(call)?)
    }

    /// A forked child leaks the handle instead, since it would wait for threads that it lacks.
    pub fn free<T>(self, handle: T) {
        if self.are_the_parents() {
            return mem::forget((self, handle));
        }
        guarded(|| {
            drop((handle, self));
            Ok(())
        });
    }

    fn are_the_parents(&self) -> bool {
        self.process.clone().detected_fork()
    }
}
