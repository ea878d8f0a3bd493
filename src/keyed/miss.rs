//! A `keyed` request's way through the engine, whether a service or a function answers it.

use std::convert::Infallible;
use std::hash::Hash;

use super::services::ServiceKey;
use super::{Error, Keyed};
use crate::engine::{Alone, Call, Fill, Miss, Served, Verdict};
use crate::layer::Guard;
use crate::origin::Route;
use crate::protocol::Protocol;

/// Batches take longer than single calls, so they have a lane of their own.
const BATCHES: Route = Route::Named(u64::MAX);

pub(super) struct KeyedMiss<K> {
    pub key: ServiceKey<K>,
    pub is_batched: bool,
    /// Whether an error that is an answer means anything to this request's caller.
    pub understands: fn(&Error) -> bool,
}

impl<K> KeyedMiss<K> {
    pub fn new(key: ServiceKey<K>) -> Self {
        Self { key, is_batched: false, understands: |error| !error.is_absence() }
    }
}

impl<K: Clone + Sync, V, P> Miss<P> for KeyedMiss<K>
where
    P: Protocol<Key = ServiceKey<K>, Value = Result<V, Error>, VariantRule = Infallible>,
{
    fn key(&self) -> &P::Key {
        &self.key
    }

    /// The key with no service, by which a node that wraps other services can still invalidate this
    /// entry.
    fn parent_key(&self) -> Option<P::Key> {
        (self.key.service != 0).then(|| ServiceKey::lone(self.key.key.clone()))
    }

    fn route(&self) -> Route {
        if self.is_batched { BATCHES } else { Route::Named(self.key.service) }
    }

    fn variant_key(&self, rule: &Infallible) -> P::Key {
        match *rule {}
    }

    fn accepts(&self, answer: &P::Value, _: Option<std::time::Duration>) -> bool {
        answer.as_ref().err().is_none_or(self.understands)
    }

    fn is_batched(&self) -> bool {
        self.is_batched
    }
}

impl<Req: 'static, K, V> Guard<Keyed<Req, K, V>>
where
    K: Hash + Eq + Clone + Send + Sync + 'static,
    V: Clone + Send + Sync + 'static,
{
    /// Answers a request that was no hit. `alone` sends it if it can share no call.
    pub(super) async fn serve<F, A>(
        &self,
        miss: &KeyedMiss<K>,
        fill: F,
        alone: impl FnOnce(F) -> A,
    ) -> Result<V, Error>
    where
        F: Fill<Keyed<Req, K, V>, Response = Result<V, Error>>,
        A: Future<Output = Result<V, Error>>,
    {
        let served = match self.engine.protocol.services.is_calling(&miss.key) {
            true => Served::Alone(Alone::Reentered, fill),
            false => self.engine.serve(miss, fill, &self.lifetimes).await,
        };
        match served {
            Served::Shared(found) | Served::Following(found, _) => found.entry.value.clone(),
            Served::Own(result) | Served::HandedBack(result) => result,
            Served::Failed(failure) => Result::clone(&failure),
            Served::Shed(shed) => Err(Error::shed(shed)),
            Served::Alone(why, fill) => {
                let route = Miss::<Keyed<Req, K, V>>::route(miss);
                let called = self.engine.call_alone(route, why.count(), || alone(fill));
                Box::pin(called).await.map_err(Error::shed)?.0
            }
        }
    }
}

impl<Req: 'static, K, V> Call<Keyed<Req, K, V>, Result<V, Error>>
where
    K: Hash + Eq + Clone + Send + Sync + 'static,
    V: Clone + Send + Sync + 'static,
{
    /// Settles the call with the origin's result, and gives that to its leader.
    pub(super) fn finish(&mut self, mut result: Result<V, Error>) {
        let verdict = self.context().protocol.judge(&self.key().key, &mut result, self.elapsed());
        let is_failure = matches!(verdict, Verdict::Failed(_));
        self.settle(verdict);
        self.reply(result, is_failure);
    }
}

/// A call for one key, which has yet to be made.
pub(super) struct Load<F>(pub F);

impl<Req: 'static, K, V, F, Loading> Fill<Keyed<Req, K, V>> for Load<F>
where
    F: FnOnce() -> Loading + Send + 'static,
    Loading: Future<Output = Result<V, Error>> + Send,
    K: Hash + Eq + Clone + Send + Sync + 'static,
    V: Clone + Send + Sync + 'static,
{
    type Response = Result<V, Error>;

    /// The key holds all that the response depends on, and a call that ends at once is spared a task.
    const HIDES_TASK_LOCALS: bool = false;

    async fn run(self, call: &mut Call<Keyed<Req, K, V>, Self::Response>) {
        let response = call.context().protocol.services.calling(call.key(), self.0());
        if let Some(result) = call.await_origin(response).await {
            call.finish(result);
        }
    }
}
