//! `keyed` for function calls: each request brings the code that would answer it.

mod batch;
mod error;
mod loader;

use std::borrow::Borrow;
use std::collections::HashMap;
use std::future::ready;
use std::hash::Hash;

use futures_util::TryFutureExt;
use futures_util::future::{BoxFuture, Either};

pub use self::error::CacheError;
pub use self::loader::BatchLoader;
use super::miss::{KeyedMiss, Load};
use super::services::{BorrowedKey, ServiceKey};
use super::{Error, Keyed};
use crate::{Builder, InvalidateError, StampedeGuardLayer};

/// A guard for function calls, such as a database's queries.
///
/// It is a `keyed` guard whose requests are its keys, so it has all of [`StampedeGuardLayer`]'s methods
/// and [`Builder`]'s options. A clone is a handle on the same store.
///
/// ```
/// use std::time::Duration;
/// use tower_stampede::Cache;
///
/// # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// let files = Cache::<String, String>::builder().ttl(Duration::from_secs(60)).build();
/// let text = files.get_with("manifest", || async { std::fs::read_to_string("Cargo.toml") }).await?;
///
/// files.insert("manifest".into(), text).await; // after a write, or else
/// files.invalidate("manifest").await?;
/// # Ok(()) }
/// ```
pub type Cache<K, V> = StampedeGuardLayer<Keyed<K, K, V>>;

impl<K, V> Cache<K, V>
where
    K: Hash + Eq + Clone + Send + Sync + 'static,
    V: Clone + Send + Sync + 'static,
{
    /// Starts a cache. Without a [`ttl`](Builder::ttl) it collapses calls and keeps nothing.
    pub fn builder() -> Builder<Keyed<K, K, V>> {
        Self::keyed(|key: &K| Some(key.clone()))
    }

    /// The key's value, from the store, from another caller's call, or from `load`.
    ///
    /// The key must hold everything that the value depends on, so give each query a cache of its
    /// own. `load` owns what it uses, since it may refresh the value after this has returned, or go
    /// on for other callers after this one has left. The store is read when this is called, and not
    /// when it is awaited.
    #[inline]
    pub fn get_with<Q, E, F, L>(
        &self,
        key: &Q,
        load: L,
    ) -> impl Future<Output = Result<V, CacheError<E>>> + Send + use<K, V, Q, E, F, L>
    where
        K: Borrow<Q>,
        Q: ToOwned<Owned = K> + Hash + Eq + ?Sized,
        L: FnOnce() -> F + Send + 'static,
        F: Future<Output = Result<V, E>> + Send + 'static,
        E: Send + Sync + 'static,
    {
        let understands = |error: &Error| error.loaded::<E>().is_some();
        match self.hit(key, understands) {
            Some(answer) => Either::Left(ready(answer.map_err(CacheError::of))),
            None => Either::Right(self.miss(key.to_owned(), understands, load)),
        }
    }

    /// The values of many keys. `load` is given those that are neither stored nor in flight, in one call.
    ///
    /// It is as [`BatchLoader::get_many`], for a loader that is used once.
    ///
    /// ```
    /// # use std::{convert::Infallible, time::Duration};
    /// # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
    /// let squares = tower_stampede::Cache::<u64, u64>::builder().ttl(Duration::from_secs(60)).build();
    /// let load = async |keys: Vec<u64>| Ok::<_, Infallible>(keys.into_iter().map(|it| (it, it * it)));
    /// assert_eq!(squares.get_many([2, 3], load).await?[&3], 9);
    /// # Ok(()) }
    /// ```
    pub fn get_many<E, F, Rows>(
        &self,
        keys: impl IntoIterator<Item = K>,
        load: impl Fn(Vec<K>) -> F + Send + Sync + 'static,
    ) -> BoxFuture<'static, Result<HashMap<K, V>, CacheError<E>>>
    where
        F: Future<Output = Result<Rows, E>> + Send + 'static,
        Rows: IntoIterator<Item = (K, V)>,
        E: Send + Sync + 'static,
    {
        self.batch_loader(load).get_many(keys)
    }

    /// The key's value, if this process has one that a request would be served at once. It makes no call,
    /// starts no refresh and is not counted.
    pub fn peek<Q: Hash + Eq + ?Sized>(&self, key: &Q) -> Option<V>
    where
        K: Borrow<Q>,
    {
        self.0.engine.peek(&BorrowedKey(key), |answer, is_served| {
            answer.as_ref().ok().filter(|_| is_served).cloned()
        })
    }

    /// Invalidates the key if the value that this process has for it passes `test`, and says whether it did.
    ///
    /// Of a crowd that has found one value bad, only the first invalidates, so their retries share one call.
    /// A call in flight is not tested.
    ///
    /// ```
    /// # use tower_stampede::*;
    /// # async fn on_401(tokens: Cache<(), String>, refused: String) -> Result<(), InvalidateError> {
    /// tokens.invalidate_if(&(), |token| *token == refused).await?;
    /// # Ok(()) }
    /// ```
    pub fn invalidate_if<'a>(
        &'a self,
        key: &(impl ToOwned<Owned = K> + ?Sized),
        test: impl FnOnce(&V) -> bool + Send + 'a,
    ) -> BoxFuture<'a, Result<bool, InvalidateError>> {
        let (engine, key) = (&self.0.engine, ServiceKey::lone(key.to_owned()));
        Box::pin(async move {
            // The others wait until the purge is through, or they could read the old value from the tier.
            let turns = &engine.protocol.conditional_purges;
            let _turn = turns[engine.hash_of(&key) as usize % turns.len()].lock().await;
            let value = engine.peek(&key, |answer, _| answer.clone().ok());
            let passes = value.is_some_and(|value| test(&value));
            if passes {
                self.invalidate(&key.key).await?;
            }
            Ok(passes)
        })
    }

    /// The box keeps a hit's future small.
    fn miss<E: Send + Sync + 'static, F: Future<Output = Result<V, E>> + Send + 'static>(
        &self,
        key: K,
        understands: fn(&Error) -> bool,
        load: impl FnOnce() -> F + Send + 'static,
    ) -> BoxFuture<'static, Result<V, CacheError<E>>> {
        let (guard, miss) =
            (self.0.local(), KeyedMiss { understands, ..KeyedMiss::new(ServiceKey::lone(key)) });
        let fill = Load(|| load().map_err(Error::of_loader));
        Box::pin(async move {
            guard.serve(&miss, fill, |Load(load)| load()).await.map_err(CacheError::of)
        })
    }

    #[inline]
    fn hit<Q: Hash + Eq + ?Sized>(
        &self,
        key: &Q,
        understands: impl FnOnce(&Error) -> bool,
    ) -> Option<Result<V, Error>>
    where
        K: Borrow<Q>,
    {
        self.0.engine.hit::<BorrowedKey<Q>, _, _>(
            &mut BorrowedKey(key),
            |_, _| {},
            |answer, _| answer.as_ref().err().is_none_or(understands),
            |answer, _, _| answer.clone(),
        )
    }
}
