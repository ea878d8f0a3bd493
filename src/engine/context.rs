//! What all the parts of one engine share.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use crossbeam_utils::CachePadded;
use futures_util::future::BoxFuture;
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use tokio::time::Instant;

use super::entry::{Entry, RefreshError};
use super::store::{MarkerKind, Store, Uncacheable};
use crate::label::{Builds, Source};
use crate::memory::{Capacity, Charge};
use crate::observe::{Observer, Reason};
use crate::origin::{Background, Backoff, Gate, Refusal, Shed};
use crate::protocol::Protocol;
use crate::sync::{Mutex, lock};
use crate::tier::TierClient;

/// The user's `carry_context`, which wraps the task of each call.
type Carry = Box<dyn Fn(BoxFuture<'static, ()>) -> BoxFuture<'static, ()> + Send + Sync>;

/// The options that all layers over one store share.
pub(crate) struct Settings {
    pub fill_timeout: Duration,
    pub max_background: usize,
    pub backoff: Backoff,
    pub gate: Gate,
    pub replica_lag: Duration,
    pub seed: Option<u64>,
    pub carry: Option<Carry>,
}

impl Settings {
    /// A call's task, with the context of the code that starts it.
    pub fn carried(&self, task: BoxFuture<'static, ()>) -> BoxFuture<'static, ()> {
        match &self.carry {
            Some(carry) => carry(task),
            None => task,
        }
    }
}

impl Default for Settings {
    fn default() -> Self {
        let (backoff, seed, carry, replica_lag) = Default::default();
        let fill_timeout = Duration::from_secs(30);
        Self {
            fill_timeout,
            max_background: 64,
            backoff,
            gate: Gate::new(fill_timeout),
            replica_lag,
            seed,
            carry,
        }
    }
}

/// Every call holds a handle. Its outer reference count can be one thread's own, so that the misses
/// of different threads write to no common cache line.
pub(super) type Handle<P> = Arc<CachePadded<Arc<Context<P>>>>;

pub(crate) struct Context<P: Protocol> {
    pub protocol: P,
    pub(super) store: Arc<Store<P>>,
    pub settings: Settings,
    pub background: Background,
    pub observer: Arc<Observer>,
    pub(super) tier: Option<TierClient<P>>,
    pub(super) source: Arc<Source>,
    seeded: Option<Mutex<StdRng>>,
}

impl<P: Protocol> Context<P> {
    pub(super) fn new(
        protocol: P,
        capacity: Capacity,
        settings: Settings,
        observer: Observer,
        tier: Option<TierClient<P>>,
        source: Arc<Source>,
    ) -> Self {
        let observer = Arc::new(observer);
        let store = Store::new(capacity, observer.clone());
        let background = Background::new(settings.max_background);
        let seeded = settings.seed.map(|seed| Mutex::new(StdRng::seed_from_u64(seed)));
        Self { protocol, store, settings, background, observer, tier, source, seeded }
    }

    /// Tells this engine from every other that is alive.
    #[inline]
    pub fn id(&self) -> usize {
        std::ptr::from_ref(self).addr()
    }

    /// A random number in `[0, 1)`. Without a seed, threads share nothing to draw it.
    pub fn draw(&self) -> f64 {
        self.seeded.as_ref().map_or_else(rand::random, |seeded| lock(seeded).random())
    }

    /// An empty charge on the memory budget, for a buffer.
    pub fn charge(&self) -> Charge {
        Charge::new(&self.store.memory)
    }

    #[cfg(feature = "grpc")]
    pub fn has_tier(&self) -> bool {
        self.tier.is_some()
    }

    /// The time by the shared tier's clock, if there is one.
    pub fn tier_time(&self) -> Option<SystemTime> {
        self.tier.as_ref()?.now()
    }

    pub fn shed(&self, refusal: Refusal) -> Shed {
        self.settings.gate.shed(refusal, self.draw())
    }

    /// A marker for a key whose response is not for sharing, as `probes` probes have confirmed.
    pub(super) fn uncacheable(&self, reason: Reason, probes: u32) -> MarkerKind<P> {
        let pause = if probes == 0 {
            Duration::ZERO
        } else {
            // A response that depends on its caller always looks as if it could be shared.
            let backoff = self.settings.backoff;
            if reason == Reason::Caller { backoff } else { backoff.brief() }
                .pause(probes, self.draw())
        };
        // `Instant` overflows on an endless pause.
        let paused_until = Instant::now() + pause.min(Duration::from_secs(86_400));
        MarkerKind::Uncacheable(Uncacheable {
            reason,
            has_doubt: false.into(),
            paused_until,
            probes,
        })
    }

    /// Pauses the refreshes of `entry`, for `at_least` if that is longer than its back-off.
    pub(super) fn back_off(
        &self,
        entry: Option<&Arc<Entry<P>>>,
        error: RefreshError,
        at_least: Duration,
    ) {
        entry.inspect(|entry| {
            entry.back_off(error, |count| {
                self.settings.backoff.pause(count, self.draw()).max(at_least)
            })
        });
    }
}

impl<P: Protocol> Builds for CachePadded<Arc<Context<P>>> {
    fn source(&self) -> &Arc<Source> {
        &self.source
    }
}
