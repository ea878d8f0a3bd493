//! Collects a body that nobody is reading yet. It can then be read from its start, whole or not.

use std::future::poll_fn;
use std::task::{Context, Poll, Waker, ready};
use std::time::Duration;

use bytes::Bytes;
use http::HeaderMap;
use http_body::{Body, Frame, SizeHint};
use smallvec::SmallVec;
use tokio::time::timeout;
use tower::BoxError;

use super::source::{Declared, Ending, Source};
use super::{GuardBody, Kind, PER_CHUNK, Polled, Whole};
use crate::Reason;
use crate::memory::Charge;
use crate::origin::BodyPermit;

pub(crate) enum Collected {
    Whole(Whole),
    Broken,
    /// There is more, and this is why it is not collected.
    Overflow(Reason),
}

pub(crate) struct Buffer<B> {
    pub(super) source: Source<B>,
    pub(super) chunks: SmallVec<[Bytes; 1]>,
    pub(super) limit: u64,
    pub(super) charge: Charge,
}

impl<B: Body<Data = Bytes, Error: Into<BoxError>>> Buffer<B> {
    pub fn new(body: GuardBody<B>, declared: Declared, limit: usize, charge: Charge) -> Self {
        let source = Source::new(body, declared);
        Self { source, chunks: SmallVec::new(), limit: limit as u64, charge }
    }

    pub fn length(&self) -> u64 {
        self.source.length
    }

    pub fn chunks(&self) -> &[Bytes] {
        &self.chunks
    }

    pub fn has_length(&self) -> bool {
        self.source.expected_length().is_some()
    }

    pub fn may_fit(&self) -> bool {
        self.source.length.max(self.source.expected_length().unwrap_or(0)) <= self.limit
    }

    /// Reads to the end, if memory allows.
    pub fn collect(&mut self) -> impl Future<Output = Collected> + Unpin {
        poll_fn(|cx| self.poll_collect(cx, false))
    }

    /// Reads on, but stops sooner when memory is short, since the body's readers may be slow.
    pub fn poll_read_ahead(&mut self, cx: &mut Context<'_>) -> Poll<Collected> {
        self.poll_collect(cx, true)
    }

    fn poll_collect(&mut self, cx: &mut Context<'_>, needs_ample_memory: bool) -> Poll<Collected> {
        loop {
            let weight =
                self.source.length as usize + PER_CHUNK * self.chunks.len().saturating_sub(1);
            // Small bodies are not charged, so that their threads write to nothing that they share.
            let is_small = weight <= Charge::SMALL;
            self.charge.set(if is_small { 0 } else { weight });
            if self.source.is_broken() {
                return Poll::Ready(Collected::Broken);
            } else if !self.may_fit() {
                return Poll::Ready(Collected::Overflow(Reason::TooLarge));
            } else if !self.charge.has_room() {
                return Poll::Ready(Collected::Overflow(Reason::OutOfMemory));
            } else if self.source.has_ended() {
                let whole = Whole::of(&mut self.chunks, self.source.trailers(), &self.charge);
                self.chunks = SmallVec::from_buf([whole.data.clone()]);
                self.charge.set(0);
                return Poll::Ready(Collected::Whole(whole));
            } else if !is_small {
                if needs_ample_memory && !self.charge.is_ample() {
                    return Poll::Ready(Collected::Overflow(Reason::OutOfMemory));
                }
                self.charge.make_room();
            }
            self.chunks.extend(ready!(self.source.poll_chunk(cx)));
        }
    }

    /// The body from its start. The rest of it is not buffered.
    pub fn into_body(mut self) -> GuardBody<B> {
        let Self { source, chunks, .. } = &mut self;
        let is_whole = source.has_ended() && chunks.len() == 1;
        match &mut source.ending {
            // It gets a known length only if it had one, since its head may say that it is chunked.
            Ending::Done if is_whole && source.announced == Some(source.length) => {
                GuardBody::whole(chunks.remove(0), None)
            }
            Ending::Trailers(trailers) if is_whole => {
                GuardBody::whole(chunks.remove(0), Some(Box::new(std::mem::take(trailers))))
            }
            _ => Resumed::body(self.source, self.chunks, Some(self.charge)),
        }
    }
}

/// What has been buffered of a body, and then the rest.
pub(super) struct Resumed<B> {
    /// The last comes first.
    chunks: SmallVec<[Bytes; 1]>,
    charge: Option<Charge>,
    source: Source<B>,
    sent: u64,
}

impl<B: Body<Data = Bytes, Error: Into<BoxError>>> GuardBody<B> {
    /// Keeps `permit` until the body ends, which one that is in memory does at once.
    pub(in crate::http) fn keep_permit(&mut self, permit: BodyPermit) {
        let mut source = Source::new(std::mem::take(self), Declared::default());
        let (mut chunks, cx) = (SmallVec::new(), &mut Context::from_waker(Waker::noop()));
        while chunks.len() < 2
            && let Poll::Ready(Some(chunk)) = source.poll_chunk(cx)
        {
            chunks.push(chunk);
        }
        source.permit = (!source.has_ended()).then_some(permit);
        *self = Resumed::body(source, chunks, None);
    }

    /// Waits for the first frame, up to `patience`, and gives the trailers if it is those.
    pub(in crate::http) async fn early_trailers(
        &mut self,
        patience: Duration,
    ) -> Option<HeaderMap> {
        let mut source = Source::new(std::mem::take(self), Declared::default());
        let first = timeout(patience, poll_fn(|cx| source.poll_chunk(cx))).await.ok().flatten();
        let trailers = source.trailers().cloned();
        *self = Resumed::body(source, first.into_iter().collect(), None);
        trailers
    }
}

impl<B: Body<Data = Bytes, Error: Into<BoxError>>> Resumed<B> {
    fn body(
        source: Source<B>,
        mut chunks: SmallVec<[Bytes; 1]>,
        charge: Option<Charge>,
    ) -> GuardBody<B> {
        chunks.reverse();
        chunks.retain(|chunk| !chunk.is_empty());
        GuardBody {
            kind: Kind::Resumed { body: Box::new(Self { chunks, charge, source, sent: 0 }) },
        }
    }

    pub fn poll_frame(&mut self, cx: &mut Context<'_>) -> Polled {
        let chunk = match self.chunks.pop() {
            Some(chunk) => Some(chunk),
            None => {
                self.charge = None;
                ready!(self.source.poll_chunk(cx))
            }
        };
        self.sent += chunk.as_ref().map_or(0, Bytes::len) as u64;
        Poll::Ready(chunk.map(|chunk| Ok(Frame::data(chunk))).or_else(|| self.source.ending.take()))
    }

    pub fn is_end_stream(&self) -> bool {
        self.chunks.is_empty()
            && self.source.has_ended()
            && matches!(self.source.ending, Ending::Done)
    }

    pub fn size_hint(&self) -> SizeHint {
        let left = self.source.announced.map(|length| length.saturating_sub(self.sent));
        left.map_or_else(SizeHint::default, SizeHint::with_exact)
    }
}

impl<B> Resumed<B> {
    pub fn whole_length(&self) -> Option<u64> {
        (self.source.has_ended() && !self.source.is_broken()).then_some(self.source.length)
    }
}
