//! The protocol for any service or function: the user says what the key is.

mod cache;
#[cfg(feature = "tier")]
mod codec;
mod error;
mod expected;
mod miss;
mod service;
mod services;

use std::convert::Infallible;
use std::fmt;
use std::hash::Hash;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

pub use self::cache::{BatchLoader, Cache, CacheError};
use self::error::ErrorConversion;
pub use self::error::{Error, WrapError};
use self::expected::ExpectedErrors;
use self::services::{ServiceKey, Services};
use crate::builder::Builder;
use crate::engine::{Shareable, Verdict};
use crate::error::ConfigError;
use crate::freshness::{Expiry, Lifetime, Lifetimes};
use crate::invalidation::Invalidation;
use crate::label::{Label, MOST_TAGS, Selector};
use crate::layer::StampedeGuardLayer;
use crate::memory::Capacity;
use crate::observe::Reason;
use crate::protocol::{Protocol, Sealed};

const DEFAULT_ENTRIES: usize = 100_000;
/// What an error that is kept as an answer is taken to weigh.
const ERROR_SIZE: usize = 256;

type Rule<In, Out> = Box<dyn Fn(&In) -> Out + Send + Sync>;
type Tagger<K, V> = Box<dyn Fn(&K, &V) -> Vec<Label> + Send + Sync>;

/// The protocol of [`StampedeGuardLayer::keyed`]: requests `Req`, with keys `K` and responses `V`.
pub struct Keyed<Req, K, V> {
    key: Rule<Req, Option<K>>,
    lifetime: Option<Rule<V, Option<Duration>>>,
    store_if: Option<Rule<V, bool>>,
    share_if: Option<Rule<V, bool>>,
    failure_if: Option<Rule<V, bool>>,
    weigher: Option<Rule<V, usize>>,
    tags: Option<Tagger<K, V>>,
    expected: ExpectedErrors<K>,
    services: Services,
    /// The `invalidate_if`s of one key take turns, under the lock that its hash picks.
    conditional_purges: [tokio::sync::Mutex<()>; 16],
    /// The value that other nodes would get in place of this one, if there are any and it can be sent.
    as_fleet_sees: fn(&Self, &V) -> Option<V>,
    #[cfg_attr(not(feature = "tier"), expect(dead_code))]
    has_reported_loss: AtomicBool,
}

impl<Req: 'static, K, V> StampedeGuardLayer<Keyed<Req, K, V>>
where
    K: Hash + Eq + Clone + Send + Sync + 'static,
    V: Clone + Send + Sync + 'static,
{
    /// Starts a guard for any `Clone` service with a `Clone` response.
    ///
    /// Requests with equal keys get the same response, so the key must hold everything that the
    /// response depends on, the user included. A request whose key is `None` bypasses the guard.
    /// Every hit clones the response: put a large one in an `Arc`.
    ///
    /// Services of different types have separate entries, even under one guard. Two values of one
    /// type count as one service, so give those a guard each if they answer differently.
    ///
    /// ```
    /// use std::time::Duration;
    /// use tower::{BoxError, ServiceBuilder, ServiceExt};
    /// use tower_stampede::StampedeGuardLayer;
    ///
    /// # #[tokio::main] async fn main() -> Result<(), BoxError> {
    /// let guard = StampedeGuardLayer::keyed(|id: &u32| Some(*id)).ttl(Duration::from_secs(60)).build();
    /// let products = ServiceBuilder::new()
    ///     .layer(guard.clone())
    ///     .service_fn(async |id: u32| Ok::<_, BoxError>(format!("product {id}")));
    ///
    /// assert_eq!(products.oneshot(7).await?, "product 7");
    /// guard.invalidate(&7).await?;
    /// # Ok(()) }
    /// ```
    pub fn keyed(
        key: impl Fn(&Req) -> Option<K> + Send + Sync + 'static,
    ) -> Builder<Keyed<Req, K, V>> {
        Builder::new(Keyed {
            key: Box::new(key),
            lifetime: None,
            store_if: None,
            share_if: None,
            failure_if: None,
            weigher: None,
            tags: None,
            expected: ExpectedErrors::new(),
            services: Services::default(),
            conditional_purges: std::array::from_fn(|_| tokio::sync::Mutex::new(())),
            as_fleet_sees: |_, _| None,
            has_reported_loss: AtomicBool::new(false),
        })
    }

    /// Invalidates the entry for `key`, of every service that the guard wraps.
    ///
    /// ```
    /// # use tower_stampede::*;
    /// # async fn purge(guard: StampedeGuardLayer<Keyed<String, String, u32>>) -> Result<(), InvalidateError> {
    /// guard.invalidate("ann").await?;
    /// # Ok(()) }
    /// ```
    pub fn invalidate(
        &self,
        key: &(impl ToOwned<Owned = K> + ?Sized),
    ) -> Invalidation<Keyed<Req, K, V>> {
        let keys = self.0.engine.protocol.services.all_keys(key.to_owned());
        self.invalidation(Ok(Vec::from_iter(keys.into_iter().map(Selector::Key))))
    }
}

/// # Responses, for `keyed` and `Cache`
impl<Req, K, V> Builder<Keyed<Req, K, V>> {
    /// Lets each response state its own lifetime, or leave it to `ttl` with `None`.
    ///
    /// A stated lifetime, such as a token's, counts from the start of the call, and is never overrun
    /// unless you set a stale window.
    pub fn lifetime(mut self, of: impl Fn(&V) -> Option<Duration> + Send + Sync + 'static) -> Self {
        self.target.lifetime = Some(Box::new(of));
        self
    }

    /// Keeps only the responses that pass. The others still go to the requests waiting for them.
    pub fn store_if(mut self, test: impl Fn(&V) -> bool + Send + Sync + 'static) -> Self {
        self.target.store_if = Some(Box::new(test));
        self
    }

    /// Shares only the responses that pass. Any other goes to its own caller alone, and the
    /// requests for its key stop waiting for each other until a response passes.
    pub fn share_if(mut self, test: impl Fn(&V) -> bool + Send + Sync + 'static) -> Self {
        self.target.share_if = Some(Box::new(test));
        self
    }

    /// Treats the responses that pass `test` as failures: they are not stored, a stale value stands in
    /// where one is allowed, and their key backs off.
    pub fn failure_if(mut self, test: impl Fn(&V) -> bool + Send + Sync + 'static) -> Self {
        self.target.failure_if = Some(Box::new(test));
        self
    }

    /// Measures `capacity` in bytes. `heap_size` gives those that a response holds; the guard adds
    /// the key, the tags and its own bookkeeping.
    pub fn weigher(mut self, heap_size: impl Fn(&V) -> usize + Send + Sync + 'static) -> Self {
        self.target.weigher = Some(Box::new(heap_size));
        self
    }

    /// Tags each entry, for [`invalidate_tag`](StampedeGuardLayer::invalidate_tag). A response with
    /// more than 1,000 tags is not shared.
    pub fn tags<T>(mut self, of: impl Fn(&K, &V) -> T + Send + Sync + 'static) -> Self
    where
        T: IntoIterator<Item: AsRef<str>>,
    {
        self.target.tags = Some(Box::new(move |key, value| {
            of(key, value).into_iter().map(|tag| Label::tag(tag.as_ref())).collect()
        }));
        self
    }
}

impl<Req, K, V> Keyed<Req, K, V> {
    fn heap_size(&self, value: &V) -> usize {
        self.weigher.as_ref().map_or(0, |weigh| weigh(value))
    }

    fn is_failure(&self, value: &V) -> bool {
        self.failure_if.as_ref().is_some_and(|test| test(value))
    }

    fn may_share(&self, value: &V) -> bool {
        self.share_if.as_ref().is_none_or(|test| test(value))
    }

    fn lifetime_of(&self, value: &V, spent: Duration) -> Lifetime {
        if self.store_if.as_ref().is_some_and(|test| !test(value)) {
            return Lifetime::WaitersOnly;
        }
        let stated = self.lifetime.as_ref().and_then(|of| of(value));
        stated.map_or(Lifetime::Usual, |total| Lifetime::Stated { total, spent })
    }
}

impl<Req, K, V: Clone> Keyed<Req, K, V>
where
    Self: Protocol<Value = Result<V, Error>, Failure = Result<V, Error>>,
{
    /// A stated lifetime counts from when the call began, `elapsed` ago. In a fleet, a value for sharing
    /// loses what serde skips, so that it is the same on every node.
    fn judge(&self, key: &K, result: &mut Result<V, Error>, elapsed: Duration) -> Verdict<Self> {
        let shareable = |value, lifetime, tags, heap_size| {
            let expiry = Expiry { lifetime, ..Expiry::default() };
            Verdict::Shareable(Shareable { value, expiry, tags, heap_size, variant: None })
        };
        let value = match result {
            Ok(value) => value,
            Err(error) => {
                let Some(answer) = self.expected.answer_for(key, error) else {
                    return Verdict::Failed(Err(error.clone()));
                };
                return shareable(Err(answer), Lifetime::Negative, Vec::new(), ERROR_SIZE);
            }
        };
        if self.is_failure(value) {
            let hidden = || Error::inner("the shared call failed");
            return Verdict::Failed(
                self.may_share(value).then(|| value.clone()).ok_or_else(hidden),
            );
        }
        if !self.may_share(value) {
            return Verdict::Unshareable(Reason::Private);
        }
        let tags = self.tags.as_ref().map_or(Vec::new(), |of| of(key, value));
        if tags.len() > MOST_TAGS {
            return Verdict::Unshareable(Reason::TooLarge);
        }
        let lifetime = self.lifetime_of(value, elapsed);
        if let Some(copy) = (self.as_fleet_sees)(self, value) {
            *value = copy;
        }
        shareable(Ok(value.clone()), lifetime, tags, self.heap_size(value))
    }
}

impl<Req, K, V> Sealed for Keyed<Req, K, V> {}

impl<Req: 'static, K, V> Protocol for Keyed<Req, K, V>
where
    K: Hash + Eq + Clone + Send + Sync + 'static,
    V: Send + Sync + 'static,
{
    type Key = ServiceKey<K>;
    /// It is `Err` for an error that is an answer.
    type Value = Result<V, Error>;
    type VariantRule = Infallible;
    /// It is `Ok` for a response that `failure_if` has picked.
    type Failure = Result<V, Error>;
    /// The service's id, and how its errors are converted.
    type Wrapped = (u64, ErrorConversion);
    type Scope = ();

    fn complete_scope(&self, _: Option<()>) {}

    fn lost() -> Self::Failure {
        Err(Error::lost())
    }

    fn failure_size(&self, failure: &Self::Failure) -> usize {
        failure.as_ref().map_or(0, |value| self.heap_size(value))
    }

    fn complete(&mut self, chosen: Option<usize>, _: &Lifetimes) -> Result<Capacity, ConfigError> {
        Ok(match self.weigher {
            Some(_) => {
                // The headroom is for the shards themselves, and for values on their way in.
                let total = chosen.unwrap_or(Capacity::DEFAULT_BYTES);
                Capacity::Bytes { total, headroom: total / 64 }
            }
            None => Capacity::Entries(chosen.unwrap_or(DEFAULT_ENTRIES)),
        })
    }
}

impl<Req, K, V> fmt::Debug for Keyed<Req, K, V> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Keyed").finish_non_exhaustive()
    }
}
