//! HTTP on a client: a private cache whose callers get errors, and never a made-up response.

#[cfg(feature = "reqwest")]
mod reqwest;

use std::task::{Context, Poll};

use bytes::Bytes;
use http::{Request, Response, request};
use http_body::Body;
use tower::util::MapErr;
use tower::{BoxError, ServiceExt};
use tower_service::Service;

use super::body::empty_body;
use super::bypass::Bypass;
use super::dialect::{Dialect, Web};
use super::request::Mode;
use super::{GuardBody, Http};
use crate::protocol::Sealed;
use crate::{Builder, ConfigError, Error, ResponseFuture, StampedeGuard, StampedeGuardLayer};

/// The protocol of [`StampedeGuardLayer::http_client`].
pub type HttpClient = Http<Outbound>;

/// The dialect of [`HttpClient`].
#[derive(Debug)]
pub struct Outbound {
    has_one_identity: bool,
}

impl StampedeGuardLayer<HttpClient> {
    /// Starts a guard for an HTTP client, such as reqwest's or hyper's.
    ///
    /// It is a private cache (RFC 9111). Nothing is taken off a request, and its credentials are part of
    /// its key. Each client that the guard wraps has entries of its own, since it may add more. Waiters
    /// get the [`Error`] that their call met.
    ///
    /// ```
    /// # use std::time::Duration;
    /// # use tower_stampede::{OriginBudget, StampedeGuardLayer};
    /// let quota = OriginBudget::builder().per_second(10).build();
    /// let guard = StampedeGuardLayer::http_client().ttl(Duration::from_secs(60)).budget(quota).build();
    /// ```
    pub fn http_client() -> Builder<HttpClient> {
        Builder::new(Http::new(Outbound { has_one_identity: false }))
            .set_mode("http_client", Mode::Client)
    }
}

/// # Identity, for an HTTP client
impl Builder<HttpClient> {
    /// Declares that every client that this guard wraps, on any node, adds the same credentials, so that
    /// they share entries. A shared tier needs it.
    pub fn one_identity(mut self) -> Self {
        self.target.dialect.has_one_identity = true;
        self
    }
}

impl Sealed for Outbound {}

impl Web for Outbound {}

impl Dialect for Outbound {
    const HAS_SHARED_ERRORS: bool = true;

    fn check_can_share(&self) -> Result<(), ConfigError> {
        let problem = "each client has entries of its own, so a fleet would share none; if all have the same \
                       credentials, add `one_identity()`";
        self.has_one_identity.then_some(()).ok_or_else(|| ConfigError::new("redis", problem))
    }

    fn is_server(_: &request::Parts) -> bool {
        false
    }
}

type WithSharedErrors<S, R> = MapErr<S, fn(<S as Service<R>>::Error) -> Error>;

impl<S, In, Out> Service<Request<In>> for StampedeGuard<S, HttpClient>
where
    S: Service<Request<In>, Response = Response<Out>, Error: Into<BoxError>, Future: Send>
        + Clone
        + Send
        + 'static,
    In: Body + Send + 'static,
    Out: Body<Data = Bytes, Error: Into<BoxError>> + Send + 'static,
{
    type Response = Response<GuardBody<Out>>;
    type Error = Error;
    type Future = ResponseFuture<
        <WithSharedErrors<S, Request<In>> as Service<Request<In>>>::Future,
        Bypass<Outbound>,
    >;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Error>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: Request<In>) -> Self::Future {
        let mut inner: WithSharedErrors<S, Request<In>> = self.inner.clone().map_err(Error::inner);
        let client = (!self.guard.engine.protocol.dialect.has_one_identity).then_some(self.wrapped);
        self.guard.call_by_head(&mut inner, client, request, empty_body())
    }
}
