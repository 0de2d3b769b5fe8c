//! A stream that is polled only once it has asked to be.
//!
//! Sending one reply polls the requests beside it four times more, and each poll goes through every
//! layer down to a lock in HTTP/2.

use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::AcqRel, Ordering::Release};
use std::task::{Context, Poll, Wake, Waker};

use futures_util::Stream;
use futures_util::task::AtomicWaker;

pub struct WhenWoken<S> {
    stream: Pin<Box<S>>,
    signal: Arc<Signal>,
    /// Made of `signal`.
    waker: Waker,
}

struct Signal {
    is_due: AtomicBool,
    task: AtomicWaker,
}

impl Wake for Signal {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        self.is_due.store(true, Release);
        self.task.wake();
    }
}

impl<S> WhenWoken<S> {
    pub fn new(stream: S) -> Self {
        let signal = Arc::new(Signal { is_due: true.into(), task: AtomicWaker::new() });
        Self { stream: Box::pin(stream), waker: signal.clone().into(), signal }
    }
}

impl<S: Stream> Stream for WhenWoken<S> {
    type Item = S::Item;

    fn poll_next(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<S::Item>> {
        let Self { stream, signal, waker } = self.get_mut();
        signal.task.register(context.waker());
        if !signal.is_due.swap(false, AcqRel) {
            return Poll::Pending;
        }
        let polled = stream.as_mut().poll_next(&mut Context::from_waker(waker));
        if polled.is_ready() {
            signal.is_due.store(true, Release);
        }
        polled
    }
}
