//! A `keyed` request's way through the engine.

use std::convert::Infallible;
use std::hash::Hash;
use std::task::{Context, Poll};

use tower::{BoxError, ServiceExt};
use tower_layer::Layer;
use tower_service::Service;

use super::Keyed;
use crate::Reason;
use crate::engine::{Call, Caller, Fill, Served, Verdict};
use crate::future::{self, Finish, call_alone};
use crate::{Error, ResponseFuture, Shed, StampedeGuard, StampedeGuardLayer};

impl<S, Req: 'static, K, V> Layer<S> for StampedeGuardLayer<Keyed<Req, K, V>>
where
    // `Clone` is asked for here, where the compiler can name what is missing.
    S: Service<Req, Response = V> + Clone,
    K: Hash + Eq + Clone + Send + Sync + 'static,
    V: Send + Sync + 'static,
{
    type Service = StampedeGuard<S, Keyed<Req, K, V>>;

    fn layer(&self, inner: S) -> Self::Service {
        StampedeGuard::new(inner, self)
    }
}

impl<S, Req, K, V> Service<Req> for StampedeGuard<S, Keyed<Req, K, V>>
where
    S: Service<Req, Response = V, Error: Into<BoxError>, Future: Send> + Clone + Send + 'static,
    Req: Send + 'static,
    K: Hash + Eq + Clone + Send + Sync + 'static,
    V: Clone + Send + Sync + 'static,
{
    type Response = V;
    type Error = Error;
    type Future = ResponseFuture<S::Future, WrapError>;

    #[inline]
    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Error>> {
        Poll::Ready(Ok(()))
    }

    #[inline]
    fn call(&mut self, request: Req) -> Self::Future {
        let engine = &self.guard.engine;
        let Some(mut key) = (engine.protocol.key)(&request) else {
            return future::bypass(engine, &mut self.inner, request, WrapError);
        };
        if let Some(value) =
            engine.hit::<K, K, V>(&mut key, |_, _| {}, |_, _| true, |value, _, _| value.clone())
        {
            return ResponseFuture::ready(Ok(value));
        }

        let guard = self.guard.clone();
        let mut visitor = Visitor { key, unsent: Some((self.inner.clone(), request)) };
        ResponseFuture::boxed(Box::pin(async move {
            match guard.engine.serve(&mut visitor, &guard.lifetimes).await {
                Served::Shared(found) => Ok(found.entry.value.clone()),
                Served::Own(result) => result,
                Served::Failed(error) => Err(Error::clone(&error)),
                Served::Shed(shed) => Err(Error::shed(shed)),
                Served::Alone(why) => {
                    let (inner, request) = visitor.take();
                    call_alone(&guard.engine, why.count(), inner, request, WrapError).await
                }
            }
        }))
    }
}

/// Wraps the error of a bypassed call.
#[derive(Debug)]
pub struct WrapError;

impl<V, E: Into<BoxError>> Finish<Result<V, E>> for WrapError {
    type Output = Result<V, Error>;

    fn finish(&mut self, result: Result<V, E>) -> Self::Output {
        result.map_err(Error::inner)
    }

    fn shed(&mut self, shed: Shed) -> Self::Output {
        Err(Error::shed(shed))
    }

    fn reason(&self) -> Option<Reason> {
        Some(Reason::Skipped)
    }
}

struct Visitor<S, Req, K> {
    key: K,
    unsent: Option<(S, Req)>,
}

impl<S, Req, K> Visitor<S, Req, K> {
    fn take(&mut self) -> (S, Req) {
        self.unsent.take().expect("a request is sent at most once")
    }
}

impl<S, Req, K, V> Caller<Keyed<Req, K, V>> for Visitor<S, Req, K>
where
    S: Service<Req, Response = V, Error: Into<BoxError>, Future: Send> + Send + 'static,
    Req: Send + 'static,
    K: Hash + Eq + Clone + Send + Sync + 'static,
    V: Clone + Send + Sync + 'static,
{
    type Fill = Outbound<S, Req>;

    fn key(&self) -> &K {
        &self.key
    }

    fn variant_key(&self, split: &Infallible) -> K {
        match *split {}
    }

    fn hand_over(&mut self) -> Self::Fill {
        let (inner, request) = self.take();
        Outbound { inner, request }
    }
}

struct Outbound<S, Req> {
    inner: S,
    request: Req,
}

impl<S, Req, K, V> Fill<Keyed<Req, K, V>> for Outbound<S, Req>
where
    S: Service<Req, Response = V, Error: Into<BoxError>, Future: Send> + Send + 'static,
    Req: Send + 'static,
    K: Hash + Eq + Clone + Send + Sync + 'static,
    V: Clone + Send + Sync + 'static,
{
    type Own = Result<V, Error>;

    async fn run(self, call: &mut Call<Keyed<Req, K, V>, Self::Own>) {
        let result = self.inner.oneshot(self.request).await.map_err(Error::inner);
        let verdict = match &result {
            Ok(value) => call.engine().protocol.judge(call.key(), value),
            Err(error) => Verdict::Failed(error.clone()),
        };
        call.settle(verdict);
        let is_failure = result.is_err();
        call.reply(result, is_failure);
    }
}
