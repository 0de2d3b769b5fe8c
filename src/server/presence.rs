//! Noticing that a member has vanished while it waits for the others.
//!
//! Its connection is closed if it does not answer HTTP/2's pings, and that gives up its seat. Other
//! connections are not pinged: there may be tens of thousands, and their callers may be too busy to
//! answer. hyper has no switch for that, so it gets a timer that fires only while a member waits.

use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use futures_util::task::AtomicWaker;
use hyper::rt::{Sleep, Timer};

/// A member that has been silent for this long is pinged.
pub const PING_AFTER: Duration = Duration::from_secs(2);
pub const PING_TIMEOUT: Duration = Duration::from_secs(4);
/// By then, a member that has vanished has lost its seat.
pub const NOTICED_WITHIN: Duration =
    PING_AFTER.saturating_add(PING_TIMEOUT).saturating_add(Duration::from_secs(1));

/// One connection's.
#[derive(Clone, Default)]
pub struct Presence(Arc<Shared>);

#[derive(Default)]
struct Shared {
    waiting_members: AtomicUsize,
    connection: AtomicWaker,
}

/// The connection is pinged for as long as one of these lives.
pub struct Watch(Arc<Shared>);

struct Alarm {
    shared: Arc<Shared>,
    sleep: Pin<Box<tokio::time::Sleep>>,
}

impl Presence {
    pub fn watch(&self) -> Watch {
        self.0.waiting_members.fetch_add(1, SeqCst);
        self.0.connection.wake();
        Watch(self.0.clone())
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        self.0.waiting_members.fetch_sub(1, SeqCst);
    }
}

impl Timer for Presence {
    fn sleep(&self, duration: Duration) -> Pin<Box<dyn Sleep>> {
        self.sleep_until(Instant::now() + duration)
    }

    fn sleep_until(&self, deadline: Instant) -> Pin<Box<dyn Sleep>> {
        let sleep = Box::pin(tokio::time::sleep_until(deadline.into()));
        Box::pin(Alarm { shared: self.0.clone(), sleep })
    }
}

impl Sleep for Alarm {}

impl Future for Alarm {
    type Output = ();

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<()> {
        self.shared.connection.register(context.waker());
        match self.shared.waiting_members.load(SeqCst) {
            0 => Poll::Pending,
            _ => self.sleep.as_mut().poll(context),
        }
    }
}

#[cfg(test)]
mod tests {
    use tokio::time::sleep;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn the_timer_fires_only_while_a_member_waits() {
        let presence = Presence::default();
        drop(presence.watch());
        let alarm = tokio::spawn(presence.sleep(PING_AFTER));
        sleep(10 * PING_AFTER).await;
        assert!(!alarm.is_finished());
        let _watch = presence.watch();
        sleep(PING_AFTER).await;
        assert!(alarm.is_finished());
    }
}
