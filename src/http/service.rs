//! An HTTP request's way through the engine.

use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use bytes::Bytes;
use http::request::Parts;
use http::{HeaderMap, Request, Response};
use http_body::Body;
use tower::{BoxError, ServiceExt};
use tower_layer::Layer;
use tower_service::Service;

use super::fill::{Asked, Filling, Outbound};
use super::invalidate::Write;
use super::request::{Admitted, KeyBuffer, Target};
use super::response::{Directives, Stored, Vary, tailor};
use super::status::{Reason, Status};
use super::{Http, ResponseBody};
use crate::engine::{Alone, Caller, Label, Served, Source};
use crate::future::Finish;
use crate::layer::Guard;
use crate::{ResponseFuture, StampedeGuard, StampedeGuardLayer};

impl<S> Layer<S> for StampedeGuardLayer<Http> {
    type Service = StampedeGuard<S, Http>;

    fn layer(&self, inner: S) -> Self::Service {
        StampedeGuard::new(inner, self)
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
    type Response = Response<ResponseBody<Out>>;
    type Error = S::Error;
    type Future = ResponseFuture<S::Future, Bypass>;

    #[inline]
    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), S::Error>> {
        Poll::Ready(Ok(()))
    }

    #[inline]
    fn call(&mut self, request: Request<In>) -> Self::Future {
        if Filling::lets_through(request.extensions(), &self.guard) {
            return ResponseFuture::bypass(&mut self.inner, request, Bypass::default());
        }
        let (request, body) = request.into_parts();
        let engine = &self.guard.engine;
        let http = &engine.protocol;
        let mut key = KeyBuffer::take();
        let admitted = match http.admit(&request, &body, &mut key) {
            Ok(admitted) => admitted,
            Err(reason) => {
                let bypass = Bypass::new(reason, &request, &self.guard);
                return ResponseFuture::bypass(
                    &mut self.inner,
                    Request::from_parts(request, body),
                    bypass,
                );
            }
        };

        let base_length = key.len();
        let hit = engine.hit::<[u8], Vec<u8>, _>(
            &mut key,
            |key, vary| vary.narrow(key, &request.headers),
            |stored, stored_for| {
                admitted
                    .accepts(http, &request.headers, stored, Some(stored_for))
                    .then(|| stored.replay(stored_for))
            },
        );
        if let Some(mut response) = hit {
            tailor(&mut response, admitted, &request.headers);
            return ResponseFuture::ready(Ok(response));
        }
        ResponseFuture::boxed(
            self.visit(key[..base_length].into(), admitted, request, body).serve(),
        )
    }
}

impl<S: Clone> StampedeGuard<S, Http> {
    fn visit<In>(
        &self,
        key: Arc<[u8]>,
        admitted: Admitted,
        request: Parts,
        body: In,
    ) -> Visitor<S, In> {
        let guard = self.guard.clone();
        Visitor { guard, key, admitted, request: Held::Unsent(self.inner.clone(), request, body) }
    }
}

/// What is left to do when a bypassed request has its response.
#[derive(Default)]
pub struct Bypass {
    status: Option<Status>,
    write: Option<Box<Write>>,
}

impl Bypass {
    #[inline]
    fn new(reason: Reason, request: &Parts, guard: &Guard<Http>) -> Self {
        let http = &guard.engine.protocol;
        http.advice.note_bypass(reason, &request.headers, &http.headers);
        Self {
            status: http.report(Status::Bypassed(reason)),
            write: (!request.method.is_safe())
                .then(|| Box::new(Write::new(&guard.engine, request))),
        }
    }
}

impl<B, E> Finish<Result<Response<B>, E>> for Bypass {
    type Output = Result<Response<ResponseBody<B>>, E>;

    #[inline]
    fn finish(&mut self, result: Result<Response<B>, E>) -> Self::Output {
        let mut response = result?;
        if let Some(write) = self.write.take() {
            write.invalidate(response.status(), response.headers());
        }
        if let Some(status) = self.status {
            status.append_to(response.headers_mut());
        }
        Ok(response.map(ResponseBody::inner))
    }
}

impl std::fmt::Debug for Bypass {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Bypass").finish_non_exhaustive()
    }
}

/// A guarded request that missed the fast path.
struct Visitor<S, In> {
    guard: Arc<Guard<Http>>,
    key: Arc<[u8]>,
    admitted: Admitted,
    request: Held<S, In>,
}

enum Held<S, In> {
    Unsent(S, Parts, In),
    Sent(Arc<Asked>),
    Gone,
}

impl<S, In> Visitor<S, In> {
    fn headers(&self) -> &HeaderMap {
        match &self.request {
            Held::Unsent(_, request, _) => &request.headers,
            Held::Sent(asked) => &asked.headers,
            Held::Gone => unreachable!("the request was taken for an inline call"),
        }
    }

    fn take(&mut self) -> (S, Parts, In) {
        match std::mem::replace(&mut self.request, Held::Gone) {
            Held::Unsent(inner, request, body) => (inner, request, body),
            _ => unreachable!("a request is sent at most once"),
        }
    }
}

impl<S, In, Out> Visitor<S, In>
where
    S: Service<Request<In>, Response = Response<Out>, Error: Send, Future: Send> + Send + 'static,
    In: Send + 'static,
    Out: Body<Data = Bytes, Error: Into<BoxError>> + Send + 'static,
{
    async fn serve(mut self) -> Result<Response<ResponseBody<Out>>, S::Error> {
        let guard = self.guard.clone();
        let http = &guard.engine.protocol;
        let mut response = match guard.engine.serve(&mut self, &guard.lifetimes).await {
            Served::Own(result) => return result,
            Served::Shared(found) => {
                found.entry.value.replay_as(Status::Shared(found.source), found.age)
            }
            Served::Failed(failure) => failure.replay(
                &self.key,
                self.headers(),
                http.report(Status::Shared(Source::Collapsed)),
            ),
            Served::Alone(why) => {
                let status = match why {
                    Alone::Unshareable(reason) => http.report(Status::Unshared(reason)),
                    Alone::Unmatched => http.report(Status::Unshared(Reason::Vary)),
                    Alone::Reentered => None,
                };
                let (inner, request, body) = self.take();
                // Boxed, so that the waiters who never get here do not carry room for it.
                let result = Box::pin(inner.oneshot(Request::from_parts(request, body))).await;
                return Bypass { status, write: None }.finish(result);
            }
        };
        tailor(&mut response, self.admitted, self.headers());
        Ok(response)
    }
}

impl<S, In, Out> Caller<Http> for Visitor<S, In>
where
    S: Service<Request<In>, Response = Response<Out>, Error: Send, Future: Send> + Send + 'static,
    In: Send + 'static,
    Out: Body<Data = Bytes, Error: Into<BoxError>> + Send + 'static,
{
    type Fill = Outbound<S, In>;

    fn key(&self) -> &Arc<[u8]> {
        &self.key
    }

    fn variant_key(&self, vary: &Vary) -> Arc<[u8]> {
        vary.variant_key(&self.key, self.headers())
    }

    fn labels(&self) -> Vec<Label> {
        match &self.request {
            Held::Unsent(_, request, _) => {
                self.guard.engine.protocol.target.labels(&Target::of(request))
            }
            _ => unreachable!("a flight is opened before its request is sent"),
        }
    }

    fn accepts(&self, stored: &Stored, stored_for: Option<Duration>) -> bool {
        self.admitted.accepts(&self.guard.engine.protocol, self.headers(), stored, stored_for)
    }

    fn may_store(&self) -> bool {
        !(self.admitted.has_directives && Directives::from_cache_control(self.headers()).no_store)
    }

    fn hand_over(&mut self) -> Outbound<S, In> {
        let may_store = self.may_store();
        let (inner, request, body) = self.take();
        let asked = Arc::new(Asked {
            key: self.key.clone(),
            admitted: self.admitted,
            may_store,
            headers: request.headers.clone(),
            uri: request.uri.clone(),
        });
        self.request = Held::Sent(asked.clone());
        Outbound { inner, request: Request::from_parts(request, body), asked }
    }
}
