//! The body of a guarded response, or of a request that is keyed by it.
//!
//! A [`buffer`] collects a [`source`] until it is [`whole`]. If that takes time, a [`pump`] takes over,
//! and fills a [`backlog`] from which each caller's [`reader`] takes chunks at its own pace.

mod backlog;
mod buffer;
mod empty;
mod pump;
mod reader;
mod source;
mod whole;
mod window;

use std::fmt;
use std::ops::Range;
use std::pin::Pin;
use std::task::{Context, Poll};

use bytes::Bytes;
use http::HeaderMap;
use http::header::CONTENT_LENGTH;
use http_body::{Body, Frame, SizeHint};
use pin_project_lite::pin_project;
use tower::BoxError;

use self::buffer::Resumed;
pub(super) use self::buffer::{Buffer, Collected};
pub(super) use self::empty::empty_body;
pub(super) use self::pump::{Pump, Waiting};
use self::reader::Reader;
pub(super) use self::reader::Seat;
pub(super) use self::source::Declared;
pub(super) use self::whole::{Cover, Whole};
use self::window::Window;

/// A chunk's place in a list, and its allocation, so that tiny chunks count too.
const PER_CHUNK: usize = 4 * size_of::<Bytes>();

type Polled = Poll<Option<Result<Frame<Bytes>, BoxError>>>;

pin_project! {
    /// A body that has been through a guard: a `B`, or a replay of one.
    pub struct GuardBody<B> {
        #[pin]
        kind: Kind<B>,
    }
}

pin_project! {
    #[project = KindProjection]
    enum Kind<B> {
        Inner { #[pin] body: B },
        Whole { data: Bytes, trailers: Option<Box<HeaderMap>> },
        Resumed { body: Box<Resumed<B>> },
        Shared { reader: Box<Reader> },
        Part { window: Window<B> },
        // Of a HEAD or a 304. It has no length, or servers would announce a length of zero.
        Omitted,
    }
}

impl<B> GuardBody<B> {
    #[inline]
    pub(crate) fn inner(body: B) -> Self {
        Self { kind: Kind::Inner { body } }
    }

    #[inline]
    pub(crate) fn whole(data: Bytes, trailers: Option<Box<HeaderMap>>) -> Self {
        Self { kind: Kind::Whole { data, trailers } }
    }

    pub(super) fn omitted() -> Self {
        Self { kind: Kind::Omitted }
    }

    /// The length of the data, even where trailers keep it from being announced.
    pub(super) fn known_length(&self) -> Option<u64>
    where
        Self: Body,
    {
        match &self.kind {
            Kind::Whole { data, .. } => Some(data.len() as u64),
            Kind::Resumed { body } => body.whole_length(),
            Kind::Shared { reader } => reader.whole_length(),
            _ => None,
        }
        .or(self.size_hint().exact())
    }

    /// Keeps only `range`, which lies within the data.
    pub(super) fn keep(&mut self, range: Range<u64>) {
        *self = match std::mem::take(self) {
            Self { kind: Kind::Whole { data, .. } } => {
                Self::whole(data.slice(range.start as usize..range.end as usize), None)
            }
            body => Self { kind: Kind::Part { window: Window::new(body, range) } },
        };
    }
}

impl<B: Body<Data = Bytes, Error: Into<BoxError>>> Body for GuardBody<B> {
    type Data = Bytes;
    type Error = BoxError;

    #[inline]
    fn poll_frame(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Polled {
        match self.project().kind.project() {
            KindProjection::Inner { body } => body.poll_frame(cx).map_err(Into::into),
            KindProjection::Whole { data, .. } if !data.is_empty() => {
                Poll::Ready(Some(Ok(Frame::data(std::mem::take(data)))))
            }
            KindProjection::Whole { trailers, .. } => {
                Poll::Ready(trailers.take().map(|trailers| Ok(Frame::trailers(*trailers))))
            }
            KindProjection::Resumed { body } => body.poll_frame(cx),
            KindProjection::Shared { reader } => reader.poll_frame(cx),
            KindProjection::Part { window } => window.poll_frame(cx),
            KindProjection::Omitted => Poll::Ready(None),
        }
    }

    #[inline]
    fn is_end_stream(&self) -> bool {
        match &self.kind {
            Kind::Inner { body } => body.is_end_stream(),
            Kind::Whole { data, trailers } => data.is_empty() && trailers.is_none(),
            Kind::Resumed { body } => body.is_end_stream(),
            Kind::Shared { reader } => reader.is_end_stream(),
            Kind::Part { window } => window.remaining() == 0,
            Kind::Omitted => true,
        }
    }

    #[inline]
    fn size_hint(&self) -> SizeHint {
        match &self.kind {
            Kind::Inner { body } => body.size_hint(),
            Kind::Whole { data, trailers: None } => SizeHint::with_exact(data.len() as u64),
            Kind::Resumed { body } => body.size_hint(),
            Kind::Shared { reader } => reader.size_hint(),
            Kind::Part { window } => SizeHint::with_exact(window.remaining()),
            // With an exact length HTTP/1.1 would not be chunked, and would lose the trailers.
            Kind::Whole { .. } | Kind::Omitted => SizeHint::default(),
        }
    }
}

/// An empty body.
impl<B> Default for GuardBody<B> {
    fn default() -> Self {
        Self::whole(Bytes::new(), None)
    }
}

impl<B> fmt::Debug for GuardBody<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("GuardBody").finish_non_exhaustive()
    }
}

pub(super) fn declared_length(headers: &HeaderMap) -> Option<u64> {
    headers.get(CONTENT_LENGTH)?.to_str().ok()?.trim().parse().ok()
}
