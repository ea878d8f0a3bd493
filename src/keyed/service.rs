//! A `keyed` request's way through the engine.

use std::convert::Infallible;
use std::hash::Hash;
use std::task::{Context, Poll};
use std::time::Duration;

use futures_util::future::BoxFuture;
use tower::{BoxError, ServiceExt};
use tower_layer::Layer;
use tower_service::Service;

use super::error::ErrorConversion;
use super::services::ServiceKey;
use super::{Error, Keyed, WrapError};
use crate::engine::{Alone, Call, Fill, Miss, Served, Verdict};
use crate::future::{self, ResponseFuture, call_alone};
use crate::layer::StampedeGuardLayer;
use crate::observe::{Reason, WarmOutcome};
use crate::origin::Route;
use crate::protocol::Protocol;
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
        if let Some(value) = engine.hit::<ServiceKey<K>, _, V>(
            &mut key,
            |_, _| {},
            |_, _| true,
            |value, _, _| value.clone(),
        ) {
            return ResponseFuture::ready(Ok(value));
        }

        let guard = self.guard.local();
        let fill = Unsent { inner: self.inner.clone(), request, wrap };
        ResponseFuture::boxed(Box::pin(async move {
            let miss = KeyedMiss(key);
            let served = match guard.engine.protocol.services.is_calling(&miss.0) {
                true => Served::Alone(Alone::Reentered, fill),
                false => guard.engine.serve(&miss, fill, &guard.lifetimes).await,
            };
            match served {
                Served::Shared(found) | Served::Following(found, _) => {
                    Ok(found.entry.value.clone())
                }
                Served::Own(result) | Served::HandedBack(result) => result,
                Served::Failed(failure) => Result::clone(&failure),
                Served::Shed(shed) => Err(Error::shed(shed)),
                Served::Alone(why, Unsent { inner, request, wrap }) => {
                    call_alone(
                        &guard.engine,
                        Route::Named(miss.0.service),
                        why.count(),
                        inner,
                        request,
                        wrap,
                    )
                    .await
                }
            }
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
        mut value: V,
    ) -> BoxFuture<'_, WarmOutcome> {
        let (engine, lifetimes) = (&guard.0.engine, guard.0.lifetimes);
        Box::pin(async move {
            let Some(key) = (engine.protocol.key)(&request) else {
                return WarmOutcome::Bypassed(Reason::Skipped);
            };
            let (keys, mut outcome) = (engine.protocol.services.all_keys(key), WarmOutcome::Stored);
            let in_use = usize::from(keys.len() > 1);
            for key in keys.into_iter().skip(in_use) {
                let mut call = engine.overtake::<()>(&KeyedMiss(key), lifetimes).await;
                call.settle(engine.protocol.judge(&call.key().key, &mut value, Duration::ZERO));
                outcome = if outcome.is_warm() { call.outcome() } else { outcome };
            }
            outcome
        })
    }
}

struct KeyedMiss<K>(ServiceKey<K>);

impl<K: Clone + Sync, P> Miss<P> for KeyedMiss<K>
where
    P: Protocol<Key = ServiceKey<K>, VariantRule = Infallible>,
{
    fn key(&self) -> &P::Key {
        &self.0
    }

    /// The key with no service, by which a node that wraps other services can still invalidate this
    /// entry.
    fn parent_key(&self) -> Option<P::Key> {
        (self.0.service != 0).then(|| ServiceKey { key: self.0.key.clone(), service: 0 })
    }

    fn route(&self) -> Route {
        Route::Named(self.0.service)
    }

    fn variant_key(&self, rule: &Infallible) -> P::Key {
        match *rule {}
    }
}

struct Unsent<S: Service<Req>, Req> {
    inner: S,
    request: Req,
    wrap: WrapError<S::Error>,
}

impl<S, Req, K, V> Fill<Keyed<Req, K, V>> for Unsent<S, Req>
where
    S: Service<Req, Response = V, Future: Send> + Send + 'static,
    Req: Send + 'static,
    K: Hash + Eq + Clone + Send + Sync + 'static,
    V: Clone + Send + Sync + 'static,
{
    type Response = Result<V, Error>;

    /// The key holds all that the response depends on, and a call that ends at once is spared a task.
    const HIDES_TASK_LOCALS: bool = false;

    async fn run(self, call: &mut Call<Keyed<Req, K, V>, Self::Response>) {
        let response =
            call.context().protocol.services.calling(call.key(), self.inner.oneshot(self.request));
        let Some(result) = call.await_origin(response).await else {
            return;
        };
        let mut result = result.map_err(|error| self.wrap.apply(error));
        let verdict = match &mut result {
            Ok(value) => call.context().protocol.judge(&call.key().key, value, call.elapsed()),
            Err(error) => Verdict::Failed(Err(error.clone())),
        };
        let is_failure = matches!(verdict, Verdict::Failed(_));
        call.settle(verdict);
        call.reply(result, is_failure);
    }
}
