//! Bounds what a call holds: a place among the calls in progress, the size of its messages, the
//! bytes it has sent or left unread, and the time for which it may stand still.

use std::pin::Pin;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use http_body::Frame;
use tokio::time::{Sleep, sleep};
use tonic::Status;
use tonic::body::Body;

use super::Frames;
use super::framing::{Framing, Largest};
use crate::base::error::{Result, ensure, error};
use crate::base::limits::{MESSAGE_FIELDS, STALL};
use crate::server::link::Link;
use crate::server::methods::Method;
use crate::server::quota::Share;

/// Less than this is not counted, so that small calls go on however much the large ones hold.
const SMALL_BYTES: usize = 16 << 10;

/// What a call has taken, kept until its response has ended.
pub struct Holdings {
    method: &'static Method,
    link: Arc<Link>,
    _place: Share,
    request_bytes: Mutex<Option<Share>>,
}

struct BoundedRequest<B> {
    body: B,
    holdings: Arc<Holdings>,
    framing: Framing,
    /// So far in the call or, in a conversation, in the message.
    received: usize,
    stall: Option<Pin<Box<Sleep>>>,
}

struct Counted {
    data: Bytes,
    _share: Share,
}

impl Holdings {
    pub fn take(method: &'static Method, link: &Arc<Link>) -> Result<Arc<Self>> {
        let calls = if method.role.is_some() { &link.calls } else { &link.public_calls };
        let (link, _place) = (link.clone(), calls.take(1)?);
        Ok(Arc::new(Self { method, link, _place, request_bytes: None.into() }))
    }

    pub fn bound(self: &Arc<Self>, body: impl Frames) -> Body {
        let (holdings, framing) = (self.clone(), Framing::default());
        Body::new(BoundedRequest { body, holdings, framing, received: 0, stall: None })
    }

    /// HTTP/2 keeps a frame until the peer has room for it, and the share lasts just as long.
    pub fn count_until_read(&self, frame: Frame<Bytes>) -> Frame<Bytes> {
        let Some(data) = frame.data_ref().filter(|it| it.len() > SMALL_BYTES) else { return frame };
        match self.link.unread_bytes.take(data.len()) {
            Ok(_share) => Frame::data(Bytes::from_owner(Counted { data: data.clone(), _share })),
            // Not a refusal, since the call has taken effect.
            Err(cause) => {
                let mut trailers = http::HeaderMap::new();
                _ = Status::from(error!(Unavailable, "{cause}")).add_header(&mut trailers);
                Frame::trailers(trailers)
            }
        }
    }
}

impl AsRef<[u8]> for Counted {
    fn as_ref(&self) -> &[u8] {
        &self.data
    }
}

impl<B> BoundedRequest<B> {
    fn count(&mut self, data: &[u8]) -> Result<()> {
        let Method { name, message_bytes: limit, is_conversation, .. } = *self.holdings.method;
        let Largest { bytes: longest, fields } = self.framing.advance(data);
        ensure!(
            fields <= MESSAGE_FIELDS,
            LimitExceeded,
            "the message has over {MESSAGE_FIELDS} entries, which is the limit"
        );
        ensure!(
            longest <= limit,
            LimitExceeded,
            "the message has {longest} bytes, and the limit for {name} is {limit}"
        );
        let before = self.received;
        self.received = match is_conversation {
            true => self.framing.partial_bytes().unwrap_or_default(),
            false => before + data.len(),
        };
        if before.max(self.received) <= SMALL_BYTES {
            return Ok(());
        }
        let mut held = self.holdings.request_bytes.lock().expect("no holder panics");
        match &mut *held {
            Some(share) if self.received >= before => share.grow(self.received - before)?,
            _ if self.received <= SMALL_BYTES => *held = None,
            _ => *held = Some(self.holdings.link.held_bytes.take(self.received)?),
        }
        Ok(())
    }
}

impl<B: Frames> http_body::Body for BoundedRequest<B> {
    type Data = Bytes;
    type Error = Status;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Status>>> {
        if let Poll::Ready(next) = Pin::new(&mut self.body).poll_frame(context) {
            self.stall = None;
            if let Some(data) = next.iter().flatten().find_map(Frame::data_ref) {
                self.count(data)?;
            }
            return Poll::Ready(next);
        }
        if self.holdings.method.is_conversation && self.framing.partial_bytes().is_none() {
            return Poll::Pending;
        }
        ready!(self.stall.get_or_insert_with(|| Box::pin(sleep(STALL))).as_mut().poll(context));
        // Of this kind because a retry may fare better.
        let stalled =
            error!(Overloaded, "the request stood still for {STALL:?}, which is the limit");
        Poll::Ready(Some(Err(stalled.into())))
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }
}
