//! The service of a gRPC guard.

use std::task::{Context, Poll};

use bytes::Bytes;
use http::request::Parts;
use http::{Method, Request, Response};
use http_body::Body;
use tonic::Code;
use tonic::body::Body as TonicBody;
use tonic::server::NamedService;
use tower::BoxError;
use tower_service::Service;

use super::{Grpc, Unary, is_from_generated_client, wire};
use crate::engine::Lifetimes;
use crate::http::bypass::Bypass;
use crate::http::content::{ReadsContent, WithContent};
use crate::http::fill::Filling;
use crate::http::request::Target;
use crate::{GuardBody, ResponseFuture, StampedeGuard, future};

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
        let (admitted, lifetimes) = match self.admit(&head) {
            Ok(admitted) => admitted,
            Err(bypass) => {
                let request = Request::from_parts(head, TonicBody::new(body));
                return future::bypass(&self.guard.engine, &mut self.inner, request, bypass);
            }
        };
        // The shared call has no deadline, so each caller's is kept here.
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

impl<S> StampedeGuard<S, Grpc> {
    fn admit(&self, request: &Parts) -> Result<(WithContent<Unary>, Lifetimes), Bypass<Unary>> {
        let guard = &self.guard;
        let is_call = request.method == Method::POST && wire::is_grpc(&request.headers);
        let method = is_call
            .then(|| guard.engine.protocol.dialect.methods.called_at(request.uri.path()))
            .flatten()
            .ok_or(Bypass::UNTOUCHED)?;
        let lifetimes = method.lifetimes.unwrap_or(guard.lifetimes);
        if Filling::lets_through(&request.extensions, guard.engine.id(), &lifetimes) {
            return Err(Bypass::SECOND_TIME);
        }
        // A channel sets the host itself, later, so only the service that it is tells backends apart.
        let is_client = is_from_generated_client(request) || Target::of(request).host.is_empty();
        let admitted = WithContent::admit(
            guard,
            request,
            if is_client && !guard.engine.protocol.dialect.has_one_backend { self.id } else { 0 },
        );
        Ok((admitted.map_err(|reason| Unary::bypass(guard, reason, request))?, lifetimes))
    }
}

impl<S: NamedService> NamedService for StampedeGuard<S, Grpc> {
    const NAME: &'static str = S::NAME;
}
