//! A byte range of a body that is still arriving.

use std::ops::Range;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use http_body::{Body, Frame};
use tower::BoxError;

use super::{GuardBody, Polled};

pub(super) struct Window<B> {
    body: Pin<Box<GuardBody<B>>>,
    /// Counted from what `body` yields next.
    range: Range<u64>,
}

impl<B> Window<B> {
    pub fn new(body: GuardBody<B>, range: Range<u64>) -> Self {
        Self { body: Box::pin(body), range }
    }

    pub fn remaining(&self) -> u64 {
        self.range.end - self.range.start
    }
}

impl<B: Body<Data = Bytes, Error: Into<BoxError>>> Window<B> {
    pub fn poll_frame(&mut self, cx: &mut Context<'_>) -> Polled {
        while self.remaining() > 0 {
            let frame = ready!(self.body.as_mut().poll_frame(cx))
                .ok_or("the body ended before the range")??;
            let Ok(data) = frame.into_data() else { continue };
            let length = data.len() as u64;
            let (start, end) = (self.range.start.min(length), self.range.end.min(length));
            self.range = self.range.start - start..self.range.end - end;
            if start < end {
                return Poll::Ready(Some(Ok(Frame::data(
                    data.slice(start as usize..end as usize),
                ))));
            }
        }
        Poll::Ready(None)
    }
}
