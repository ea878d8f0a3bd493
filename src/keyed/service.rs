//! The service of a `keyed` guard.

use std::hash::Hash;
use std::task::{Context, Poll};
use std::time::Duration;

use futures_util::TryFutureExt;
use futures_util::future::BoxFuture;
use tower::{BoxError, ServiceExt};
use tower_layer::Layer;
use tower_service::Service;

use super::error::ErrorConversion;
use super::miss::{KeyedMiss, Load};
use super::services::ServiceKey;
use super::{Error, Keyed, WrapError};
use crate::future::{self, ResponseFuture};
use crate::layer::StampedeGuardLayer;
use crate::observe::{Reason, WarmOutcome};
use crate::service::StampedeGuard;
use crate::warm::Insert;

impl<S, Req: 'static, K, V> Layer<S> for StampedeGuardLayer<Keyed<Req, K, V>>
where
    // `Clone` is asked for here, where the compiler can name what is missing.
    S: Service<Req, Response = V, Error: Into<BoxError> + 'static> + Clone + 'static,
    K: Hash + Eq + Clone + Send + Sync + 'static,
    V: Send + Sync + 'static,
{
    type Service = StampedeGuard<S, Keyed<Req, K, V>>;

    #[track_caller]
    fn layer(&self, inner: S) -> Self::Service {
        let id = self.0.engine.protocol.services.register::<S>();
        StampedeGuard::new(inner, self, (id, ErrorConversion::of::<S::Error>()))
    }
}

impl<S, Req, K, V> Service<Req> for StampedeGuard<S, Keyed<Req, K, V>>
where
    S: Service<Req, Response = V, Future: Send> + Clone + Send + 'static,
    Req: Send + 'static,
    K: Hash + Eq + Clone + Send + Sync + 'static,
    V: Clone + Send + Sync + 'static,
{
    type Response = V;
    type Error = Error;
    type Future = ResponseFuture<S::Future, WrapError<S::Error>>;

    #[inline]
    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Error>> {
        Poll::Ready(Ok(()))
    }

    #[inline]
    fn call(&mut self, request: Req) -> Self::Future {
        let (engine, wrap) = (&self.guard.engine, self.wrapped.1.typed());
        let Some(key) = (engine.protocol.key)(&request) else {
            return future::bypass(engine, &mut self.inner, request, wrap);
        };
        let mut key = engine.protocol.services.key(key, self.wrapped.0);
        if let Some(answer) = engine.hit::<ServiceKey<K>, _, _>(
            &mut key,
            |_, _| {},
            |answer, _| !answer.as_ref().is_err_and(Error::is_absence),
            |answer, _, _| answer.clone(),
        ) {
            return ResponseFuture::ready(answer);
        }

        let (guard, inner) = (self.guard.local(), self.inner.clone());
        let fill = Load(move || inner.oneshot(request).map_err(move |error| wrap.apply(error)));
        ResponseFuture::boxed(Box::pin(async move {
            guard.serve(&KeyedMiss::new(key), fill, |Load(load)| load()).await
        }))
    }
}

impl<Req: Send + 'static, K, V> Insert<Req, V> for Keyed<Req, K, V>
where
    K: Hash + Eq + Clone + Send + Sync + 'static,
    V: Clone + Send + Sync + 'static,
{
    fn insert(
        guard: &StampedeGuardLayer<Self>,
        request: Req,
        value: V,
    ) -> BoxFuture<'_, WarmOutcome> {
        let (engine, lifetimes) = (&guard.0.engine, guard.0.lifetimes);
        Box::pin(async move {
            let Some(key) = (engine.protocol.key)(&request) else {
                return WarmOutcome::Bypassed(Reason::Skipped);
            };
            let (keys, mut outcome) = (engine.protocol.services.all_keys(key), WarmOutcome::Stored);
            let (in_use, mut value) = (usize::from(keys.len() > 1), Ok(value));
            for key in keys.into_iter().skip(in_use) {
                let mut call = engine.overtake::<()>(&KeyedMiss::new(key), lifetimes).await;
                call.settle(engine.protocol.judge(&call.key().key, &mut value, Duration::ZERO));
                outcome = if outcome.is_warm() { call.outcome() } else { outcome };
            }
            outcome
        })
    }
}
