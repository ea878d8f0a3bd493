//! The options that every protocol has.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;

use crate::engine::{Engine, Settings};
use crate::error::{ConfigError, or_panic};
use crate::freshness::Lifetimes;
use crate::layer::{Owner, StampedeGuardLayer};
use crate::observe::Observer;
use crate::origin::{Backoff, Breaker, CircuitBreaker, OriginBudget};
use crate::protocol::Protocol;
use crate::tier::TierClient;
#[cfg(feature = "tier")]
use crate::tier::{Portable, SharedTier};

/// Builds a [`StampedeGuardLayer`].
///
/// Most guards need only [`ttl`](Self::ttl). The options are grouped below by what they apply to,
/// and the manual's pages for [HTTP](crate::manual::http), [gRPC](crate::manual::grpc) and
/// [any service](crate::manual::keyed) show those that each protocol uses.
///
/// Any duration may be [`Duration::MAX`], which means forever.
#[must_use = "a builder does nothing until `build` is called"]
pub struct Builder<T> {
    pub(crate) target: T,
    pub(crate) lifetimes: Lifetimes,
    pub(crate) settings: Settings,
    pub(crate) observer: Observer,
    capacity: Option<usize>,
    tier: Option<JoinFleet<T>>,
    version: String,
    pub(crate) error: Option<ConfigError>,
}

/// Makes the tier's client, given the protocol with all its options, and the version.
type JoinFleet<P> =
    Box<dyn FnOnce(&mut P, &str) -> Result<TierClient<P>, ConfigError> + Send + Sync>;

/// What [`StampedeGuardLayer::derive`] builds: a layer over an existing store.
pub struct Derived<P: Protocol> {
    owner: Arc<Owner<P>>,
    pub(crate) scope: P::Scope,
}

/// # Lifetimes, for every protocol and for derived layers
impl<T> Builder<T> {
    pub(crate) fn new(target: T) -> Self {
        let (lifetimes, settings, observer, version) = Default::default();
        Self {
            target,
            lifetimes,
            settings,
            observer,
            capacity: None,
            tier: None,
            version,
            error: None,
        }
    }

    /// Keeps the first problem for `build` to report.
    pub(crate) fn reject(&mut self, option: &'static str, problem: impl fmt::Display) {
        self.error.get_or_insert_with(|| ConfigError::new(option, problem));
    }

    /// For a change of protocol, which must come before the shared tier is chosen.
    #[cfg(feature = "http")]
    pub(crate) fn map<U>(
        mut self,
        option: &'static str,
        change: impl FnOnce(T) -> U,
    ) -> Builder<U> {
        if self.tier.is_some() {
            self.reject(option, "call it before `redis` or `shared_tier`");
        }
        let Self { target, lifetimes, settings, observer, capacity, version, error, .. } = self;
        Builder {
            target: change(target),
            lifetimes,
            settings,
            observer,
            capacity,
            tier: None,
            version,
            error,
        }
    }

    /// Parses the values of `option`, or rejects it.
    #[cfg(feature = "http")]
    pub(crate) fn parse_all<V>(
        &mut self,
        option: &'static str,
        texts: &[String],
        parse: impl Fn(&str) -> Result<V, String>,
    ) -> Vec<V> {
        let parsed: Result<_, _> = texts.iter().map(|text| parse(text)).collect();
        parsed.map_err(|problem| self.reject(option, problem)).unwrap_or_default()
    }

    /// How long a response that states no lifetime of its own stays fresh.
    ///
    /// Without it, concurrent requests still collapse, and only responses that state a lifetime
    /// are kept.
    ///
    /// ```
    /// # use std::time::Duration;
    /// # use tower_stampede::StampedeGuardLayer;
    /// let guard = StampedeGuardLayer::http().ttl(Duration::from_secs(60)).build();
    /// ```
    pub fn ttl(mut self, ttl: Duration) -> Self {
        self.lifetimes.ttl = Some(ttl);
        self
    }

    /// How long an answer that says "there is no such thing" is kept: a 300, 404, 405, 410 or 414 that
    /// states no lifetime, a `NOT_FOUND`, an expected error, or a key that a batch left out.
    ///
    /// By default, where there is a `ttl`, it is kept for a second at most once it is asked for twice.
    pub fn negative_ttl(mut self, ttl: Duration) -> Self {
        self.lifetimes.negative_ttl = Some(ttl);
        self
    }

    /// Spreads expiries, so that entries filled together are not refreshed together.
    ///
    /// Each entry gets up to this fraction of `ttl` added. A lifetime that the response states is
    /// never stretched: its refresh comes up to this fraction earlier. From 0 to 1; default 0.2.
    pub fn jitter(mut self, fraction: f64) -> Self {
        if !(0.0..=1.0).contains(&fraction) {
            self.reject("jitter", format_args!("{fraction} is not a fraction from 0 to 1"));
        }
        self.lifetimes.jitter = fraction;
        self
    }

    /// How eagerly busy entries refresh before they expire: XFetch's beta.
    ///
    /// The head start grows with `beta`, the entry's traffic and the time that its last call took.
    /// It never reaches into the first half of a lifetime. 0 turns it off; default 1.
    pub fn early_refresh(mut self, beta: f64) -> Self {
        if !(0.0..f64::INFINITY).contains(&beta) {
            self.reject(
                "early_refresh",
                format_args!("beta {beta} is not a finite number from 0 up"),
            );
        }
        self.lifetimes.early_refresh = beta;
        self
    }

    /// How long past its lifetime an entry is still served while one call refreshes it.
    ///
    /// The default is one `ttl`, and nothing for a response that states its own lifetime. A
    /// response's own directives outrank this.
    pub fn stale_while_revalidate(mut self, window: Duration) -> Self {
        self.lifetimes.stale_while_revalidate = Some(window);
        self
    }

    /// How long past its lifetime an entry is served in place of a call that has failed, is
    /// overdue, is queued or was shed.
    ///
    /// Off by default. A response's own directives outrank this.
    ///
    /// ```
    /// # use std::time::Duration;
    /// # use tower_stampede::StampedeGuardLayer;
    /// let guard = StampedeGuardLayer::http()
    ///     .ttl(Duration::from_secs(60))
    ///     .stale_if_error(Duration::from_secs(3600))
    ///     .build();
    /// ```
    pub fn stale_if_error(mut self, window: Duration) -> Self {
        self.lifetimes.stale_if_error = Some(window);
        self
    }
}

/// # The store and the origin, for every protocol
impl<P: Protocol> Builder<P> {
    /// The size of the store, past which little-used entries are evicted.
    ///
    /// For HTTP, and for `keyed` with a weigher, it is in bytes and 256 MiB by default. For `keyed`
    /// without one it is in entries, 100,000 by default.
    pub fn capacity(mut self, capacity: usize) -> Self {
        if capacity == 0 {
            self.reject("capacity", "it must be above zero; to keep nothing, leave out `ttl`");
        }
        self.capacity = Some(capacity);
        self
    }

    /// The longest that requests wait for a call before one of them makes another. Default 30 s.
    ///
    /// They do so sooner if the call is far past what is usual for its route, unless this is
    /// [`Duration::MAX`]. The first good answer serves all, and a key has at most three calls open.
    /// To cut a call that its own caller awaits, put a timeout layer inside the guard.
    pub fn fill_timeout(mut self, timeout: Duration) -> Self {
        if timeout.is_zero() {
            self.reject("fill_timeout", "it must be above zero, or every request would call");
        }
        self.settings.fill_timeout = timeout;
        self.settings.gate.max_wait = timeout.max(self.settings.gate.max_wait);
        self
    }

    /// How many calls may run with nobody waiting for them. Default 64.
    ///
    /// Past that, refreshes are put off and calls whose callers have all left are dropped.
    pub fn max_background(mut self, calls: usize) -> Self {
        self.settings.max_background = calls;
        self
    }

    /// The pause after a failed refresh of a key: `first`, doubling to `longest`, with jitter.
    /// Default 250 ms to 30 s.
    ///
    /// With no stale value to serve, callers get the failure during the pause, which is then a
    /// second at most. A `Retry-After` is obeyed up to `longest`.
    pub fn backoff(mut self, first: Duration, longest: Duration) -> Self {
        if first > longest {
            self.reject(
                "backoff",
                format_args!("the first pause, {first:?}, is over the longest, {longest:?}"),
            );
        }
        self.settings.backoff = Backoff { first, longest };
        self
    }

    /// Sets a hard cap on the calls that reach the origin.
    pub fn budget(mut self, budget: OriginBudget) -> Self {
        self.settings.gate.set_budget(budget);
        self
    }

    /// Turns off the limit that each route finds for itself, so that only a
    /// [`budget`](Self::budget) makes calls wait.
    pub fn without_adaptive_limit(mut self) -> Self {
        self.settings.gate.is_adaptive = false;
        self
    }

    /// States how far behind a write the origin's reads may be, as when they go to a replica. Each
    /// invalidation is then made a second time, when that has passed.
    ///
    /// ```
    /// # use std::time::Duration;
    /// # use tower_stampede::StampedeGuardLayer;
    /// let guard = StampedeGuardLayer::http().replica_lag(Duration::from_millis(500)).build();
    /// ```
    pub fn replica_lag(mut self, lag: Duration) -> Self {
        self.settings.replica_lag = lag;
        self
    }

    /// Stops calling the origin while it keeps failing. Off by default.
    pub fn circuit_breaker(mut self, options: CircuitBreaker) -> Self {
        match Breaker::new(options) {
            Ok(breaker) => self.settings.gate.breaker = Some(Arc::new(breaker)),
            Err(error) => _ = self.error.get_or_insert(error),
        }
        self
    }

    /// Carries context, such as task-locals, from a request into the call that it starts.
    ///
    /// Calls outlive their callers, so they run in tasks of their own. `wrap` runs in the caller
    /// and returns the future for that task. The tracing span is carried without this.
    ///
    /// ```
    /// # use tower_stampede::StampedeGuardLayer;
    /// tokio::task_local!(static REQUEST_ID: u64);
    ///
    /// let guard = StampedeGuardLayer::keyed(|id: &u32| Some(*id))
    ///     .carry_context(|call| REQUEST_ID.scope(REQUEST_ID.get(), call))
    ///     .build();
    /// # let _: StampedeGuardLayer<tower_stampede::Keyed<u32, u32, ()>> = guard;
    /// ```
    pub fn carry_context<F>(
        mut self,
        wrap: impl Fn(BoxFuture<'static, ()>) -> F + Send + Sync + 'static,
    ) -> Self
    where
        F: Future<Output = ()> + Send + 'static,
    {
        self.settings.carry = Some(Box::new(move |call| Box::pin(wrap(call))));
        self
    }

    /// Makes jitter and early refreshes repeat from run to run, for tests.
    pub fn seed(mut self, seed: u64) -> Self {
        self.settings.seed = Some(seed);
        self
    }

    /// Builds the layer and its store.
    ///
    /// # Panics
    ///
    /// With the message of [`try_build`](Self::try_build), if an option is invalid.
    #[track_caller]
    pub fn build(self) -> StampedeGuardLayer<P> {
        or_panic(self.try_build())
    }

    /// Builds the layer and its store, or names the first invalid option.
    pub fn try_build(mut self) -> Result<StampedeGuardLayer<P>, ConfigError> {
        self.error.map_or(Ok(()), Err)?;
        let capacity = self.target.complete(self.capacity, &self.lifetimes)?;
        let tier = self.tier.map(|join| join(&mut self.target, &self.version)).transpose()?;
        let engine = Engine::new(self.target, capacity, self.settings, self.observer, tier);
        engine.start_publishing();
        let scope = engine.protocol.complete_scope(None);
        Ok(StampedeGuardLayer::new(Arc::new(Owner(engine)), self.lifetimes, scope))
    }
}

/// # A fleet, on any tier
#[cfg(feature = "tier")]
impl<P: Portable> Builder<P> {
    /// Shares entries, leases and invalidations with other processes through `tier`.
    ///
    /// For `keyed`, keys and responses go through serde. A response then loses the fields that serde
    /// skips, on the node that made it too.
    pub fn shared_tier(mut self, tier: impl SharedTier) -> Self {
        self.tier = Some(Box::new(|protocol, version| {
            protocol.check_can_share()?;
            Ok(TierClient::new(Arc::new(tier), protocol, version))
        }));
        self
    }

    /// Keeps this release's shared entries apart from those of releases with another `version`.
    /// Invalidations still reach them all.
    ///
    /// Change it when a release answers differently under the same options, as with new templates.
    pub fn version(mut self, version: impl AsRef<str>) -> Self {
        self.version = version.as_ref().trim().to_owned();
        self
    }
}

impl<P: Protocol> StampedeGuardLayer<P> {
    /// Starts a layer over the same store, which begins with this layer's lifetimes and key rules.
    ///
    /// All such layers share one memory budget, one namespace and one purge. For HTTP and gRPC each
    /// may have key rules of its own. Where two wrap one route, the inner one's options hold.
    ///
    /// ```
    /// # use std::time::Duration;
    /// # use tower_stampede::StampedeGuardLayer;
    /// let guard = StampedeGuardLayer::http().ttl(Duration::from_secs(60)).build();
    /// let brief = guard.derive().ttl(Duration::from_secs(2)).build();
    /// let public = guard.derive().public().build();
    /// let per_token = guard.derive().key_on_header("authorization").build();
    /// ```
    pub fn derive(&self) -> Builder<Derived<P>> {
        let derived = Derived { owner: self.0.owner.clone(), scope: self.0.scope.clone() };
        Builder { lifetimes: self.0.lifetimes, ..Builder::new(derived) }
    }
}

/// # Finishing a derived layer
impl<P: Protocol> Builder<Derived<P>> {
    /// Builds the layer.
    ///
    /// # Panics
    ///
    /// With the message of [`try_build`](Self::try_build), if an option is invalid.
    #[track_caller]
    pub fn build(self) -> StampedeGuardLayer<P> {
        or_panic(self.try_build())
    }

    /// Builds the layer, or names the first invalid option.
    pub fn try_build(self) -> Result<StampedeGuardLayer<P>, ConfigError> {
        self.error.map_or(Ok(()), Err)?;
        let Derived { owner, scope } = self.target;
        let scope = owner.0.protocol.complete_scope(Some(scope));
        Ok(StampedeGuardLayer::new(owner, self.lifetimes, scope))
    }
}

impl<T> fmt::Debug for Builder<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Builder").field("lifetimes", &self.lifetimes).finish_non_exhaustive()
    }
}

impl<P: Protocol> fmt::Debug for Derived<P> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Derived").finish_non_exhaustive()
    }
}
