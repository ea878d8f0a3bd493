//! The service of an HTTP guard.

use std::future::ready;
use std::io::Write;
use std::sync::Arc;
use std::task::{Context, Poll};

use bytes::Bytes;
use futures_util::future::BoxFuture;
use http::{Request, Response};
use http_body::Body;
use tower::BoxError;
use tower_layer::Layer;
use tower_service::Service;

use super::body::empty_body;
use super::bypass::Bypass;
use super::dialect::{Dialect, Plain};
use super::fill::Remake;
use super::miss::HttpMiss;
use super::nesting::{Nested, turned_back};
use super::request::KeyBuffer;
use super::{GuardBody, Http};
use crate::layer::Guard;
use crate::warm::Insert;
use crate::{ResponseFuture, StampedeGuard, StampedeGuardLayer, WarmOutcome, future};

impl<S: Clone, D: Dialect> Layer<S> for StampedeGuardLayer<Http<D>> {
    type Service = StampedeGuard<S, Http<D>>;

    fn layer(&self, inner: S) -> Self::Service {
        StampedeGuard::new(inner, self, rand::random::<u64>().max(1))
    }
}

impl<S, In, Out> Service<Request<In>> for StampedeGuard<S, Http>
where
    S: Service<Request<In>, Response = Response<Out>, Error: Send, Future: Send>
        + Clone
        + Send
        + 'static,
    In: Body + Send + 'static,
    Out: Body<Data = Bytes, Error: Into<BoxError>> + Send + 'static,
{
    type Response = Response<GuardBody<Out>>;
    type Error = S::Error;
    type Future = ResponseFuture<S::Future, Bypass<Plain>>;

    #[inline]
    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), S::Error>> {
        Poll::Ready(Ok(()))
    }

    #[inline]
    fn call(&mut self, request: Request<In>) -> Self::Future {
        self.guard.call_by_head(&mut self.inner, None, request, empty_body())
    }
}

impl<In: Body, Out> Insert<Request<In>, Response<Out>> for Http
where
    Out: Body<Data = Bytes, Error: Into<BoxError>> + Send + 'static,
{
    fn insert(
        layer: &StampedeGuardLayer,
        request: Request<In>,
        response: Response<Out>,
    ) -> BoxFuture<'_, WarmOutcome> {
        insert_by_head(&layer.0, request, response)
    }
}

/// Inserts the response to a request whose body is no part of its key.
pub(super) fn insert_by_head<D: Dialect, Out>(
    guard: &Arc<Guard<Http<D>>>,
    request: Request<impl Body>,
    response: Response<Out>,
) -> BoxFuture<'static, WarmOutcome>
where
    Out: Body<Data = Bytes, Error: Into<BoxError>> + Send + 'static,
{
    let ((head, body), mut key) = (request.into_parts(), Vec::new());
    match guard.scope.admit_get(&head, &body, true, &mut key) {
        Ok(admitted) => {
            let no_content = key.len()..key.len();
            let miss = HttpMiss::new(
                guard.local(),
                head,
                admitted,
                &mut key,
                no_content,
                guard.lifetimes,
                true,
            );
            Box::pin(miss.insert(response))
        }
        Err(reason) => Box::pin(ready(WarmOutcome::Bypassed(reason))),
    }
}

impl<D: Dialect> Guard<Http<D>> {
    /// Guards a request whose body is no part of its key. Without `empty_body` it cannot be sent twice.
    /// `client` tells apart the services that add credentials of their own.
    #[inline]
    pub(super) fn call_by_head<S, In, Out>(
        &self,
        inner: &mut S,
        client: Option<u64>,
        request: Request<In>,
        empty_body: Option<fn() -> In>,
    ) -> ResponseFuture<S::Future, Bypass<D>>
    where
        S: Service<Request<In>, Response = Response<Out>, Error: Send, Future: Send>
            + Clone
            + Send
            + 'static,
        In: Body + Send + 'static,
        Out: Body<Data = Bytes, Error: Into<BoxError>> + Send + 'static,
    {
        let (head, body) = request.into_parts();
        let mut key = KeyBuffer::take();
        let bypass = match self.nested(&head, &self.lifetimes) {
            Some(Nested::TurnBack) => return ResponseFuture::ready(Ok(turned_back())),
            Some(Nested::LetThrough(note)) => Bypass::let_through(note),
            None => match self.scope.admit_get(&head, &body, empty_body.is_some(), &mut key) {
                Ok(admitted) => {
                    if let Some(client) = client {
                        // The leading `:` tells this line from a header's.
                        _ = writeln!(key, ":{client}");
                    }
                    if let Some(response) = self.hit(&mut key, admitted, &head) {
                        return ResponseFuture::ready(Ok(response));
                    }
                    let no_content = key.len()..key.len();
                    let miss = HttpMiss::new(
                        self.local(),
                        head,
                        admitted,
                        &mut key,
                        no_content,
                        self.lifetimes,
                        false,
                    );
                    let remake = empty_body.map_or(Remake::Never, Remake::Empty);
                    return ResponseFuture::boxed(miss.serve(inner.clone(), body, remake));
                }
                Err(reason) => Bypass::of_any(self, reason, &head),
            },
        };
        future::bypass(&self.engine, inner, Request::from_parts(head, body), bypass)
    }
}
