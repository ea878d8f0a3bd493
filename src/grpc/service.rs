//! The service of a gRPC guard.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll};

use bytes::Bytes;
use futures_util::future::BoxFuture;
use http::request::Parts;
use http::{Method, Request, Response};
use http_body::Body;
use tonic::Code;
use tonic::body::Body as TonicBody;
use tonic::server::NamedService;
use tower::BoxError;
use tower_service::Service;

use super::writes::Write;
use super::{Grpc, UNSHARED_CHANNELS, Unary, is_from_generated_client, wire};
use crate::freshness::Lifetimes;
use crate::http::bypass::Bypass;
use crate::http::content::{ReadsContent, WithContent};
use crate::http::nesting::{Nested, turned_back};
use crate::http::request::Target;
use crate::layer::Guard;
use crate::warm::Insert;
use crate::{GuardBody, ResponseFuture, StampedeGuard, StampedeGuardLayer, WarmOutcome, future};

impl<S, In, Out> Service<Request<In>> for StampedeGuard<S, Grpc>
where
    S: Service<Request<TonicBody>, Response = Response<Out>, Error: Send, Future: Send>
        + Clone
        + Send
        + 'static,
    In: Body<Data = Bytes, Error: Into<BoxError>> + Send + 'static,
    Out: Body<Data = Bytes, Error: Into<BoxError>> + Send + 'static,
{
    type Response = Response<GuardBody<Out>>;
    type Error = S::Error;
    type Future = ResponseFuture<S::Future, Bypass<Unary>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), S::Error>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: Request<In>) -> Self::Future {
        let (head, body) = request.into_parts();
        let (admitted, lifetimes) = match admit(&self.guard, self.wrapped, &head) {
            Ok(admitted) => admitted,
            Err(None) => return ResponseFuture::ready(Ok(turned_back())),
            Err(Some(bypass)) => {
                let request = Request::from_parts(head, TonicBody::new(body));
                return future::bypass(&self.guard.engine, &mut self.inner, request, bypass);
            }
        };
        // The shared call has a deadline of its own, so each caller's is kept here.
        let patience = wire::timeout(&head.headers);
        let served = admitted.serve(
            self.inner.clone(),
            Request::from_parts(head, body),
            TonicBody::new,
            lifetimes,
        );
        let Some(patience) = patience else { return ResponseFuture::boxed(Box::pin(served)) };
        ResponseFuture::boxed(Box::pin(async move {
            tokio::time::timeout(patience, served).await.unwrap_or_else(|_| {
                let late = wire::trailers_only(Code::DeadlineExceeded, "the deadline passed");
                Ok(late.map(|()| GuardBody::default()))
            })
        }))
    }
}

impl<In, Out> Insert<Request<In>, Response<Out>> for Grpc
where
    In: Body<Data = Bytes, Error: Into<BoxError>> + Send + 'static,
    Out: Body<Data = Bytes, Error: Into<BoxError>> + Send + 'static,
{
    fn insert(
        layer: &StampedeGuardLayer<Self>,
        request: Request<In>,
        response: Response<Out>,
    ) -> BoxFuture<'_, WarmOutcome> {
        Box::pin(async move {
            let (head, body) = request.into_parts();
            let (admitted, lifetimes) = match admit(&layer.0, 0, &head) {
                Ok(admitted) => admitted,
                Err(bypass) => {
                    return bypass
                        .and_then(|it| it.bypass_reason())
                        .map_or(WarmOutcome::NotReached, WarmOutcome::Bypassed);
                }
            };
            admitted.insert(Request::from_parts(head, body), response, lifetimes).await
        })
    }
}

/// `service` is the id of the guarded service, which stands for the backend of a client. An
/// error with no bypass means that the request is turned back to an outer guard.
fn admit(
    guard: &Arc<Guard<Grpc>>,
    service: u64,
    request: &Parts,
) -> Result<(WithContent<Unary>, Lifetimes), Option<Bypass<Unary>>> {
    let protocol = &guard.engine.protocol;
    let is_call = request.method == Method::POST && wire::is_grpc(&request.headers);
    let method = is_call.then(|| protocol.dialect.methods.called_at(request.uri.path()));
    let Some(Some(method)) = method else {
        let tags = protocol.dialect.methods.tags_written_at(request.uri.path());
        let write = is_call.then(|| Box::new(Write { engine: guard.engine.clone(), tags }) as _);
        return Err(Some(Bypass::untouched(write)));
    };
    let lifetimes = method.lifetimes.unwrap_or(guard.lifetimes);
    match guard.nested(request, &lifetimes) {
        Some(Nested::LetThrough(note)) => return Err(Some(Bypass::let_through(note))),
        Some(Nested::TurnBack) => return Err(None),
        None => {}
    }
    // A channel sets the host itself, later, so a client's request does not say where it goes.
    let is_client = protocol.dialect.is_client
        || is_from_generated_client(request)
        || Target::of(request).host.is_empty();
    let backend = if is_client && !protocol.dialect.has_one_backend { service } else { 0 };
    if backend != 0
        && guard.engine.has_tier()
        && !protocol.dialect.has_warned_of_backend.swap(true, Relaxed)
    {
        tracing::warn!("a gRPC client's guard has a shared tier, but {UNSHARED_CHANNELS}");
    }
    let admitted = WithContent::admit(guard, request, backend);
    Ok((admitted.map_err(|reason| Some(Unary::bypass(guard, reason, request)))?, lifetimes))
}

impl<S: NamedService> NamedService for StampedeGuard<S, Grpc> {
    const NAME: &'static str = S::NAME;
}
