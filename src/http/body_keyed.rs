//! HTTP that also guards QUERY, and POSTs that only read.

use std::fmt;
use std::task::{Context, Poll};

use bytes::Bytes;
use futures_util::future::BoxFuture;
use http::request::Parts;
use http::{Method, Request, Response};
use http_body::Body;
use tower::BoxError;
use tower_service::Service;

use super::bypass::Bypass;
use super::content::{ReadsContent, WithContent};
use super::dialect::{Dialect, Web};
use super::request::{PathPattern, Target};
use super::service::insert_by_head;
use super::{GuardBody, Http};
use crate::layer::Guard;
use crate::protocol::Sealed;
use crate::warm::Insert;
use crate::{
    Builder, Reason, ResponseFuture, StampedeGuard, StampedeGuardLayer, WarmOutcome, future,
};

type IsRead = Box<dyn Fn(&[u8]) -> bool + Send + Sync>;

/// The protocol of an HTTP guard after [`key_on_body`](Builder::key_on_body).
pub type BodyKeyed = Http<Bodies>;

/// The dialect of [`BodyKeyed`].
pub struct Bodies {
    posts: Vec<(PathPattern, IsRead)>,
}

/// # Request bodies in the key, for HTTP
impl Builder<Http> {
    /// Also guards QUERY requests, and the POSTs named by [`post_reads`](Builder::post_reads), with
    /// their bodies in the key.
    ///
    /// The inner service then gets requests with a [`GuardBody`], as any axum route can.
    ///
    /// ```
    /// # use tower_stampede::StampedeGuardLayer;
    /// let guard = StampedeGuardLayer::http().key_on_body().post_reads("/search", |_body| true).build();
    /// ```
    pub fn key_on_body(self) -> Builder<BodyKeyed> {
        self.map("key_on_body", |http| http.with_dialect(Bodies { posts: Vec::new() }))
    }
}

impl Builder<BodyKeyed> {
    /// Guards the POSTs to exactly `path` whose bodies pass `is_read`. `{id}` stands for any one
    /// segment.
    ///
    /// A request that passes may never reach the handler, so `is_read` must refuse every write,
    /// such as a GraphQL mutation. One that it refuses invalidates the reads at its URL.
    pub fn post_reads(
        mut self,
        path: impl AsRef<str>,
        is_read: impl Fn(&[u8]) -> bool + Send + Sync + 'static,
    ) -> Self {
        if let Some(path) = self
            .parse_all("post_reads", &[path.as_ref().to_owned()], PathPattern::parse_exact)
            .pop()
        {
            self.target.dialect.posts.push((path, Box::new(is_read)));
        }
        self
    }
}

impl Bodies {
    fn is_keyed_by_body(&self, request: &Parts) -> bool {
        request.method == Method::QUERY
            || (request.method == Method::POST && self.test_for(request).is_some())
    }

    fn test_for(&self, request: &Parts) -> Option<&IsRead> {
        let path = Target::of(request).uri.path();
        self.posts.iter().find(|(pattern, _)| pattern.covers(path)).map(|(_, is_read)| is_read)
    }
}

impl fmt::Debug for Bodies {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Bodies").finish_non_exhaustive()
    }
}

impl Sealed for Bodies {}

impl Dialect for Bodies {}

impl Web for Bodies {}

impl ReadsContent for Bodies {
    fn is_read(&self, request: &Parts, content: &[u8]) -> Result<(), Reason> {
        let is_read = request.method == Method::QUERY
            || self.test_for(request).is_some_and(|is_read| is_read(content));
        is_read.then_some(()).ok_or(Reason::Method)
    }

    fn bypass(guard: &Guard<BodyKeyed>, reason: Reason, request: &Parts) -> Bypass<Self> {
        Bypass::of_any(guard, reason, request)
    }
}

impl<S, In, Out> Service<Request<In>> for StampedeGuard<S, BodyKeyed>
where
    S: Service<Request<GuardBody<In>>, Response = Response<Out>, Error: Send, Future: Send>
        + Clone
        + Send
        + 'static,
    In: Body<Data = Bytes, Error: Into<BoxError>> + Send + 'static,
    Out: Body<Data = Bytes, Error: Into<BoxError>> + Send + 'static,
{
    type Response = Response<GuardBody<Out>>;
    type Error = S::Error;
    type Future = ResponseFuture<S::Future, Bypass<Bodies>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), S::Error>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: Request<In>) -> Self::Future {
        let (head, body) = request.into_parts();
        let (engine, protocol) = (&self.guard.engine, &self.guard.engine.protocol);
        if !protocol.dialect.is_keyed_by_body(&head)
            || self.guard.nested(&head, &self.guard.lifetimes).is_some()
        {
            return self.guard.call_by_head(
                &mut self.inner,
                None,
                Request::from_parts(head, GuardBody::inner(body)),
                Some(GuardBody::default),
            );
        }
        match WithContent::admit(&self.guard, &head, 0) {
            Ok(admitted) => {
                let request = Request::from_parts(head, body);
                ResponseFuture::boxed(Box::pin(admitted.serve(
                    self.inner.clone(),
                    request,
                    |body| body,
                    self.guard.lifetimes,
                )))
            }
            Err(reason) => {
                let bypass = Bodies::bypass(&self.guard, reason, &head);
                future::bypass(
                    engine,
                    &mut self.inner,
                    Request::from_parts(head, GuardBody::inner(body)),
                    bypass,
                )
            }
        }
    }
}

impl<In, Out> Insert<Request<In>, Response<Out>> for BodyKeyed
where
    In: Body<Data = Bytes, Error: Into<BoxError>> + Send + 'static,
    Out: Body<Data = Bytes, Error: Into<BoxError>> + Send + 'static,
{
    fn insert(
        layer: &StampedeGuardLayer<Self>,
        request: Request<In>,
        response: Response<Out>,
    ) -> BoxFuture<'_, WarmOutcome> {
        let (guard, (head, body)) = (&layer.0, request.into_parts());
        if !guard.engine.protocol.dialect.is_keyed_by_body(&head) {
            return insert_by_head(guard, Request::from_parts(head, body), response);
        }
        Box::pin(async move {
            match WithContent::admit(guard, &head, 0) {
                Ok(admitted) => {
                    admitted
                        .insert(Request::from_parts(head, body), response, guard.lifetimes)
                        .await
                }
                Err(reason) => WarmOutcome::Bypassed(reason),
            }
        })
    }
}
