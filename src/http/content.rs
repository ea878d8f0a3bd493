//! The way of a request whose body is part of its key: a gRPC call, a QUERY or a POST that reads.

use std::io::Write;
use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use futures_util::future::poll_immediate;
use http::header::{CONTENT_ENCODING, CONTENT_TYPE};
use http::request::Parts;
use http::{HeaderName, Request, Response};
use http_body::Body;
use tokio::time::timeout;
use tower::BoxError;
use tower_service::Service;

use super::body::{Buffer, Collected, Declared, Whole};
use super::bypass::Bypass;
use super::dialect::Dialect;
use super::fill::Remake;
use super::miss::HttpMiss;
use super::request::{Admitted, KeyBuffer};
use super::{GuardBody, Http};
use crate::freshness::Lifetimes;
use crate::layer::Guard;
use crate::{Reason, WarmOutcome, future};

/// What gives a body its meaning, and its response a form. No option takes these out of the key.
const METADATA: [HeaderName; 4] = [
    CONTENT_TYPE,
    CONTENT_ENCODING,
    HeaderName::from_static("grpc-encoding"),
    HeaderName::from_static("grpc-accept-encoding"),
];

/// A dialect that keys requests by their bodies.
pub(crate) trait ReadsContent: Dialect + Sized {
    /// Whether the request with this body only reads.
    fn is_read(&self, request: &Parts, content: &[u8]) -> Result<(), Reason>;

    /// For a request that bypasses before it is known to be a read.
    fn bypass(guard: &Guard<Http<Self>>, reason: Reason, request: &Parts) -> Bypass<Self>;
}

pub(crate) struct WithContent<D: Dialect> {
    guard: Arc<Guard<Http<D>>>,
    key: Vec<u8>,
    admitted: Admitted,
    /// Where the body lies in the key, once it has been read.
    content: Range<usize>,
}

impl<D: ReadsContent> WithContent<D> {
    /// Admits a request as far as its head can. `backend` tells apart the services that the head
    /// does not.
    pub fn admit(
        guard: &Arc<Guard<Http<D>>>,
        request: &Parts,
        backend: u64,
    ) -> Result<Self, Reason> {
        let mut key = KeyBuffer::take();
        let admitted = guard.scope.admit(request, true, &mut key)?;
        if admitted.is_conditional && !request.method.is_safe() {
            return Err(Reason::Precondition);
        }
        // The leading `:` tells this line from a header's. The `METADATA` follows it, and then the
        // body.
        _ = writeln!(key, ":{} {backend}", request.method);
        for name in METADATA {
            for value in request.headers.get_all(name) {
                key.extend_from_slice(value.as_bytes());
                key.push(b',');
            }
            key.push(b'\n');
        }
        Ok(Self { guard: guard.local(), key: key.clone(), admitted, content: 0..0 })
    }

    /// Reads the body, and serves the request. `wrap` makes the inner service's kind of body.
    pub async fn serve<S, In, Sent, Out>(
        mut self,
        mut inner: S,
        request: Request<In>,
        wrap: fn(GuardBody<In>) -> Sent,
        lifetimes: Lifetimes,
    ) -> Result<Response<GuardBody<Out>>, S::Error>
    where
        S: Service<Request<Sent>, Response = Response<Out>, Error: Send, Future: Send>
            + Clone
            + Send
            + 'static,
        In: Body<Data = Bytes, Error: Into<BoxError>> + 'static,
        Sent: Send + 'static,
        Out: Body<Data = Bytes, Error: Into<BoxError>> + Send + 'static,
    {
        let (head, body) = request.into_parts();
        let (keyed, body) = self.add_content(&head, body).await;
        let Self { guard, mut key, admitted, content } = self;
        if let Err(reason) = keyed {
            let bypass = D::bypass(&guard, reason, &head);
            let request = Request::from_parts(head, wrap(body));
            return Box::pin(future::bypass(&guard.engine, &mut inner, request, bypass)).await;
        }
        if let Some(response) = guard.hit(&mut key, admitted, &head) {
            return Ok(response);
        }
        let miss = HttpMiss::new(guard, head, admitted, &mut key, content, lifetimes, false);
        drop(key);
        let remake =
            move |content: &[u8]| wrap(GuardBody::whole(Bytes::copy_from_slice(content), None));
        miss.serve(inner, wrap(body), Remake::FromContent(Box::new(remake))).await
    }

    /// Reads the request's body, and stores `response` as its answer.
    pub async fn insert<In, Out>(
        mut self,
        request: Request<In>,
        response: Response<Out>,
        lifetimes: Lifetimes,
    ) -> WarmOutcome
    where
        In: Body<Data = Bytes, Error: Into<BoxError>>,
        Out: Body<Data = Bytes, Error: Into<BoxError>>,
    {
        let (head, body) = request.into_parts();
        if let (Err(reason), _) = self.add_content(&head, body).await {
            return WarmOutcome::Bypassed(reason);
        }
        HttpMiss::new(self.guard, head, self.admitted, &mut self.key, self.content, lifetimes, true)
            .insert(response)
            .await
    }

    /// Adds the body to the key, if it can be had whole and the request only reads. Either way, it
    /// gives a body that replays the request's.
    async fn add_content<B>(&mut self, head: &Parts, body: B) -> (Result<(), Reason>, GuardBody<B>)
    where
        B: Body<Data = Bytes, Error: Into<BoxError>>,
    {
        let engine = &self.guard.engine;
        let (limit, patience) =
            (engine.protocol.rules.max_request_body, engine.protocol.rules.patience);
        let hint = body.size_hint();
        if hint.lower() > limit as u64 {
            return (Err(Reason::TooLarge), GuardBody::inner(body));
        }
        let mut buffer =
            Buffer::new(GuardBody::inner(body), Declared::default(), limit, engine.charge());
        let collected = match poll_immediate(buffer.collect()).await {
            Some(collected) => collected,
            None if hint.exact().is_some() => buffer.collect().await,
            // The wait for a body of unknown length is limited, since its sender may want a
            // response before it sends more.
            None => Box::pin(timeout(patience, buffer.collect()))
                .await
                .unwrap_or(Collected::Overflow(Reason::Stream)),
        };
        let content = match collected {
            Collected::Whole(Whole { data, trailers: None, .. }) => Ok(data),
            Collected::Whole(_) | Collected::Broken => Err(Reason::RequestBody),
            Collected::Overflow(reason) => Err(reason),
        };
        let keyed = content.and_then(|content| {
            engine.protocol.dialect.is_read(head, &content)?;
            self.key.extend_from_slice(&(content.len() as u64).to_be_bytes());
            self.content = self.key.len()..self.key.len() + content.len();
            self.key.extend_from_slice(&content);
            Ok(())
        });
        (keyed, buffer.into_body())
    }
}
