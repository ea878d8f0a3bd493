//! A cache together with the function that loads many of its keys at once.

use std::borrow::Borrow;
use std::collections::{HashMap, HashSet};
use std::fmt;
use std::future::ready;
use std::hash::Hash;
use std::marker::PhantomData;
use std::sync::Arc;

use futures_util::future::{BoxFuture, Either, join_all};
use futures_util::{FutureExt, TryFutureExt};

use super::batch::{Batcher, Gathering, MOST_KEYS, Ticket};
use super::{Cache, CacheError};
use crate::Error;
use crate::keyed::miss::KeyedMiss;
use crate::keyed::services::ServiceKey;

/// A [`Cache`] with a function that loads many keys in one call. [`Cache::batch_loader`] makes it.
///
/// Concurrent gets gather into one call, as with a DataLoader. Clones share their batches.
pub struct BatchLoader<K, V, E>
where
    K: Hash + Eq + Clone + Send + Sync + 'static,
    V: Send + Sync + 'static,
{
    cache: Cache<K, V>,
    batcher: Arc<Batcher<K, V>>,
    error: PhantomData<fn() -> E>,
}

impl<K, V> Cache<K, V>
where
    K: Hash + Eq + Clone + Send + Sync + 'static,
    V: Clone + Send + Sync + 'static,
{
    /// Binds a function that gives the values of up to 1,000 keys, and leaves out the keys that have none.
    /// Make one, and clone it.
    ///
    /// ```
    /// # use std::{convert::Infallible, time::Duration};
    /// # #[tokio::main] async fn main() {
    /// let cache = tower_stampede::Cache::<u64, u64>::builder().ttl(Duration::from_secs(60)).build();
    /// let halves = cache.batch_loader(async |keys: Vec<u64>| {
    ///     Ok::<_, Infallible>(keys.into_iter().filter(|it| it % 2 == 0).map(|it| (it, it / 2)))
    /// });
    /// assert_eq!(tokio::join!(halves.get(&8), halves.get(&9)), (Ok(Some(4)), Ok(None)));
    /// assert_eq!(cache.stats().origin_calls, 1);
    /// # }
    /// ```
    pub fn batch_loader<E, F, Rows>(
        &self,
        load: impl Fn(Vec<K>) -> F + Send + Sync + 'static,
    ) -> BatchLoader<K, V, E>
    where
        F: Future<Output = Result<Rows, E>> + Send + 'static,
        Rows: IntoIterator<Item = (K, V)>,
        E: Send + Sync + 'static,
    {
        let load = move |keys| {
            load(keys)
                .map_ok_or_else(
                    |it| Err(Error::of_loader(it)),
                    |rows| Ok(rows.into_iter().collect()),
                )
                .boxed()
        };
        BatchLoader {
            cache: self.clone(),
            batcher: Batcher::new(Box::new(load)),
            error: PhantomData,
        }
    }
}

impl<K, V, E> BatchLoader<K, V, E>
where
    K: Hash + Eq + Clone + Send + Sync + 'static,
    V: Clone + Send + Sync + 'static,
    E: Send + Sync + 'static,
{
    /// The key's value, or `None` if it has none.
    ///
    /// A miss waits for others to join its batch: until a millisecond brings none, and 20 ms at most.
    pub fn get<Q>(
        &self,
        key: &Q,
    ) -> impl Future<Output = Result<Option<V>, CacheError<E>>> + Send + use<K, V, E, Q>
    where
        K: Borrow<Q>,
        Q: ToOwned<Owned = K> + Hash + Eq + ?Sized,
    {
        let answer = match self.cache.hit(key, |_| true) {
            Some(answer) => Either::Left(ready(answer)),
            None => Either::Right(self.serve(key.to_owned(), self.batcher.open_gathering())),
        };
        answer.map(Self::value_of)
    }

    /// The values of those of `keys` that have one. The missing and the stale go to the loader in one call,
    /// which waits for no other get.
    ///
    /// If any key fails, so does this, and the values of the others are still stored.
    pub fn get_many(
        &self,
        keys: impl IntoIterator<Item = K>,
    ) -> BoxFuture<'static, Result<HashMap<K, V>, CacheError<E>>> {
        let keys = keys.into_iter();
        let (mut values, mut missed) = (HashMap::with_capacity(keys.size_hint().0), Vec::new());
        let mut seen = HashSet::new();
        for key in keys {
            match self.cache.hit(&key, |_| true) {
                Some(answer) => values.extend(answer.ok().map(|value| (key, value))),
                None => missed.extend(seen.insert(key.clone()).then_some(key)),
            }
        }
        let answers = join_all(missed.chunks(MOST_KEYS).flat_map(|keys| {
            let gathering = Gathering::new(false);
            keys.iter().map(move |key| self.serve(key.clone(), gathering.clone()))
        }));
        Box::pin(answers.map(|answers| {
            for (key, answer) in missed.into_iter().zip(answers) {
                values.extend(Self::value_of(answer)?.map(|value| (key, value)));
            }
            Ok(values)
        }))
    }

    /// The cache, for its writes and its stats.
    pub fn cache(&self) -> &Cache<K, V> {
        &self.cache
    }

    fn serve(&self, key: K, gathering: Gathering<K, V>) -> BoxFuture<'static, Result<V, Error>> {
        let miss =
            KeyedMiss { key: ServiceKey::lone(key), is_batched: true, understands: |_| true };
        let (guard, ticket) = (
            self.cache.0.local(),
            Ticket { batcher: self.batcher.clone(), gathering: Some(gathering) },
        );
        Box::pin(async move {
            let alone = |ticket: Ticket<K, V>| ticket.batcher.load_alone(miss.key.key.clone());
            guard.serve(&miss, ticket, alone).await
        })
    }

    /// An error that is an answer says that the key has no value.
    fn value_of(answer: Result<V, Error>) -> Result<Option<V>, CacheError<E>> {
        match answer {
            Ok(value) => Ok(Some(value)),
            Err(error) if error.is_answer() => Ok(None),
            Err(error) => Err(CacheError::of(error)),
        }
    }
}

impl<K, V, E> Clone for BatchLoader<K, V, E>
where
    K: Hash + Eq + Clone + Send + Sync + 'static,
    V: Send + Sync + 'static,
{
    fn clone(&self) -> Self {
        Self { cache: self.cache.clone(), batcher: self.batcher.clone(), error: PhantomData }
    }
}

impl<K, V, E> fmt::Debug for BatchLoader<K, V, E>
where
    K: Hash + Eq + Clone + Send + Sync + 'static,
    V: Send + Sync + 'static,
{
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("BatchLoader").field("cache", &self.cache).finish_non_exhaustive()
    }
}
