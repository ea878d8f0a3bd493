//! A body as chunks of data and then one ending.

use std::any::Any;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::pin::Pin;
use std::sync::{Mutex, PoisonError};
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use http::HeaderMap;
use http_body::{Body, Frame};
use tower::BoxError;

use super::GuardBody;
use crate::origin::BodyPermit;

pub(super) enum Ending {
    Done,
    Trailers(HeaderMap),
    Error(BoxError),
    /// The lock only keeps bodies `Sync`.
    Panic(Mutex<Box<dyn Any + Send>>),
}

impl Ending {
    /// The body's last frame, if it has one. After this the body is done.
    pub fn take(&mut self) -> Option<Result<Frame<Bytes>, BoxError>> {
        match std::mem::replace(self, Self::Done) {
            Self::Done => None,
            Self::Trailers(trailers) => Some(Ok(Frame::trailers(trailers))),
            Self::Error(error) => Some(Err(error)),
            Self::Panic(it) => {
                resume_unwind(it.into_inner().unwrap_or_else(PoisonError::into_inner))
            }
        }
    }
}

/// The length that a response's head gives its body.
#[derive(Clone, Copy, Default)]
pub(crate) struct Declared {
    pub length: Option<u64>,
    /// Whether the body may be left out all the same, as that of a HEAD is.
    pub may_be_empty: bool,
}

pub(super) struct Source<B> {
    /// `None` once it has ended.
    body: Option<Pin<Box<GuardBody<B>>>>,
    pub ending: Ending,
    /// The bytes that have come so far.
    pub length: u64,
    /// The length that the body itself gave, before it was read.
    pub announced: Option<u64>,
    declared: Declared,
    pub permit: Option<BodyPermit>,
}

impl<B> Source<B> {
    pub fn has_ended(&self) -> bool {
        self.body.is_none()
    }

    pub fn expected_length(&self) -> Option<u64> {
        self.announced.or(self.declared.length)
    }

    /// Whether only the ending is still to come.
    pub fn has_all_data(&self) -> bool {
        self.has_ended() || self.expected_length() == Some(self.length)
    }

    pub fn is_broken(&self) -> bool {
        matches!(self.ending, Ending::Error(_) | Ending::Panic(_))
    }

    pub fn trailers(&self) -> Option<&HeaderMap> {
        if let Ending::Trailers(trailers) = &self.ending { Some(trailers) } else { None }
    }

    fn end(&mut self, ending: Ending) {
        (self.body, self.permit, self.ending) = (None, None, ending);
        let (Declared { length, may_be_empty }, actual) = (self.declared, self.length);
        if let Some(length) = length.filter(|it| *it != actual && !(may_be_empty && actual == 0))
            && !self.is_broken()
        {
            let problem =
                format!("the body has {actual} bytes, and its Content-Length is {length}");
            self.ending = Ending::Error(problem.into());
        }
    }
}

impl<B: Body<Data = Bytes, Error: Into<BoxError>>> Source<B> {
    pub fn new(body: GuardBody<B>, declared: Declared) -> Self {
        let (announced, has_ended) = (body.size_hint().exact(), body.is_end_stream());
        let body = (!has_ended).then(|| Box::pin(body));
        let mut source =
            Self { body, ending: Ending::Done, length: 0, announced, declared, permit: None };
        if has_ended {
            source.end(Ending::Done);
        }
        source
    }

    /// The next chunk, which is never empty, or `None` once the body has ended.
    pub fn poll_chunk(&mut self, cx: &mut Context<'_>) -> Poll<Option<Bytes>> {
        while let Some(body) = &mut self.body {
            // A body that is always ready must not hog the thread.
            let budget = ready!(tokio::task::coop::poll_proceed(cx));
            let polled = catch_unwind(AssertUnwindSafe(|| body.as_mut().poll_frame(cx)));
            self.permit.as_ref().inspect(|it| it.note_poll(matches!(polled, Ok(Poll::Pending))));
            let frame = match polled {
                Ok(polled) => ready!(polled),
                Err(payload) => {
                    self.end(Ending::Panic(payload.into()));
                    break;
                }
            };
            budget.made_progress();
            match frame.map(|frame| frame.map(Frame::into_data)) {
                Some(Ok(Ok(chunk))) => {
                    self.length += chunk.len() as u64;
                    if body.is_end_stream() {
                        self.end(Ending::Done);
                    }
                    if !chunk.is_empty() {
                        return Poll::Ready(Some(chunk));
                    }
                }
                Some(Ok(Err(frame))) => {
                    self.end(frame.into_trailers().map_or(Ending::Done, Ending::Trailers))
                }
                Some(Err(error)) => self.end(Ending::Error(error)),
                None => self.end(Ending::Done),
            }
        }
        Poll::Ready(None)
    }
}
