//! The engine, which collapses and caches for every protocol and knows none of them.
//!
//! A hit reads the [`store`] and nothing else. Any other request is a [`miss`]. It is [`plan`]ned
//! under its shard's lock, and [`serve`]d from an [`entry`] or a [`flight`], as [`decide`] says. A
//! flight's [`call`] brings a new entry. `docs/architecture.md` has a glossary.
//!
//! Locks nest in one order: a shard's, then a flight's or an entry's, then the budget's.

// Only HTTP with a shared tier uses all of the engine.
#![cfg_attr(not(all(feature = "http", feature = "tier")), allow(dead_code, unused_imports))]

mod call;
mod context;
mod decide;
mod entry;
mod flight;
mod follow;
mod miss;
mod plan;
mod purge;
mod serve;
mod store;
mod warm;

use std::borrow::Borrow;
use std::hash::Hash;
use std::ops::Deref;
use std::sync::{Arc, Weak};
use std::time::Duration;

use equivalent::Equivalent;
use futures_util::future::OptionFuture;
use tokio::time::Instant;

use self::call::CallStack;
pub(crate) use self::call::{BatchMember, BatchTrace, Call, Fill, call_for_batch};
use self::context::Handle;
pub(crate) use self::context::{Context, Settings};
pub(crate) use self::entry::Entry;
pub(crate) use self::flight::{Extent, LeaderGuard, WarmResult};
pub(crate) use self::miss::{Miss, Shareable, Verdict};
pub(crate) use self::plan::Alone;
use self::plan::Visit;
pub(crate) use self::serve::Served;
use self::warm::WarmRequest;
use crate::error::InvalidateError;
use crate::freshness::{Lifetimes, Stage};
use crate::label::{self, Label, Selector, Severity};
use crate::memory::Capacity;
use crate::observe::{Count, Observer, Source, Stats};
use crate::origin::{BodyPermit, Route, Shed};
use crate::protocol::Protocol;
use crate::tier::TierClient;

/// A handle on one store and all that works on it.
pub(crate) struct Engine<P: Protocol>(Handle<P>);

impl<P: Protocol> Engine<P> {
    pub fn new(
        protocol: P,
        capacity: Capacity,
        settings: Settings,
        observer: Observer,
        tier: Option<TierClient<P>>,
    ) -> Self {
        let context = Arc::new_cyclic(|context: &Weak<Context<P>>| {
            let context = context.clone();
            let purge = move |tag: &Label, severity, hops| {
                context.upgrade()?.purge(&Selector::Label(tag.clone()), severity, hops)
            };
            let source = label::Source::new(tier.is_some(), Box::new(purge));
            Context::new(protocol, capacity, settings, observer, tier, source)
        });
        if let Some(tier) = &context.tier {
            let context = Arc::downgrade(&context);
            tier.on_purge(move |selector, severity| {
                context.upgrade()?.purge_here(&selector, severity, 0, true)
            });
        }
        Self(Arc::new(context.into()))
    }

    /// A clone with a reference count of its own.
    pub fn split(&self) -> Self {
        Self(Arc::new(Arc::clone(&**self.0).into()))
    }

    /// Replays an entry for which this request need start no refresh, given how long it has been
    /// stored. `narrow` turns `key` into the key of its variant.
    #[inline]
    pub fn hit<Q: Hash + Equivalent<P::Key> + ?Sized, K: Borrow<Q>, T>(
        &self,
        key: &mut K,
        narrow: impl FnOnce(&mut K, &P::VariantRule),
        accepts: impl FnOnce(&P::Value, Duration) -> bool,
        replay: impl FnOnce(&P::Value, Duration, Source) -> T,
    ) -> Option<T> {
        // The clock is read before the lookup, since reading it waits for all earlier memory loads.
        let now = Instant::now();
        self.find(key, narrow, |hash, entry| {
            self.warm_request().is_none().then_some(())?;
            entry.set_read();
            let age = entry.age_at(now);
            let source = if entry.is_due() {
                Self::repeat_decision(entry, age)?
            } else if entry.freshness.is_due(age, || self.draw()) {
                entry.set_due();
                return None;
            } else {
                Source::Fresh
            };
            accepts(&entry.value, age).then(|| {
                self.observer.count(source.count());
                self.source.note_read(hash, || &*entry.labels);
                replay(&entry.value, age, source)
            })
        })
    }

    /// Whether the key has an entry that can still be served, and whose value passes `test`.
    pub fn has_entry<Q: Hash + Equivalent<P::Key> + ?Sized, K: Borrow<Q>>(
        &self,
        key: &mut K,
        narrow: impl FnOnce(&mut K, &P::VariantRule),
        test: impl FnOnce(&P::Value) -> bool,
    ) -> bool {
        self.find(key, narrow, |_, entry| {
            (test(&entry.value) && entry.stage(entry.age()) != Stage::Expired).then_some(())
        })
        .is_some()
    }

    /// Reads the value of a key with no variants, given whether a request would be served it at once.
    pub fn peek<Q: Hash + Equivalent<P::Key> + ?Sized, T>(
        &self,
        mut key: &Q,
        read: impl FnOnce(&P::Value, bool) -> Option<T>,
    ) -> Option<T> {
        self.find::<Q, _, _>(
            &mut key,
            |_, _| {},
            |hash, entry| {
                self.source.note_read(hash, || &*entry.labels);
                read(&entry.value, matches!(entry.stage(entry.age()), Stage::Fresh | Stage::Stale))
            },
        )
    }

    pub fn hash_of(&self, key: &impl Hash) -> u64 {
        self.store.hash(key)
    }

    /// Whether the key has an entry or a marker.
    pub fn knows<Q: Hash + Equivalent<P::Key> + ?Sized>(&self, key: &Q) -> bool {
        let hash = self.store.hash(key);
        self.store.read(hash, |shard| shard.get(hash, key).is_some())
    }

    #[inline]
    fn find<Q: Hash + Equivalent<P::Key> + ?Sized, K: Borrow<Q>, T>(
        &self,
        key: &mut K,
        narrow: impl FnOnce(&mut K, &P::VariantRule),
        read: impl FnOnce(u64, &Entry<P>) -> Option<T>,
    ) -> Option<T> {
        let hash = self.store.hash((*key).borrow());
        self.store.read(hash, |shard| {
            let mut item = shard.get::<Q>(hash, (*key).borrow())?;
            if let Some(rule) = item.variant_rule() {
                narrow(key, rule);
                item = shard.get::<Q>(self.store.hash((*key).borrow()), (*key).borrow())?;
            }
            read(hash, item.entry()?)
        })
    }

    /// Serves a due entry if `decide` has just done so for another request. A request from inside a
    /// call may be the entry's own refresh, which the entry must not answer.
    #[cold]
    fn repeat_decision(entry: &Entry<P>, age: Duration) -> Option<Source> {
        let holds = entry.decision_holds(age) && !CallStack::is_inside_a_call();
        holds.then(|| decide::source(entry.stage(age), entry.is_soft_purged()))
    }

    /// Answers a request that was no hit. `miss` describes it, and `fill` sends it.
    pub fn serve<'a, F: Fill<P>>(
        &'a self,
        miss: &'a impl Miss<P>,
        fill: F,
        lifetimes: &'a Lifetimes,
    ) -> impl Future<Output = Served<P, F>> {
        self.start_publishing();
        Visit::new(&self.0, miss, self.warm_request()).serve(fill, lifetimes)
    }

    /// Notes that a caller's own response looked as if it could have been shared.
    pub fn doubt_marker(&self, miss: &impl Miss<P>) {
        Visit::new(&self.0, miss, None).doubt_marker();
    }

    /// Makes a call that serves one request, inline and within the budget. Its body is to keep the permit.
    pub fn call_alone<F: Future>(
        &self,
        route: Route,
        count: Option<Count>,
        call: impl FnOnce() -> F,
    ) -> impl Future<Output = Result<(F::Output, Option<BodyPermit>), Shed>> {
        call::call_alone(&self.0, route, count, call)
    }

    /// Claims the key of `miss` from any call in flight on any node, for a value that is at hand.
    pub async fn overtake<R>(&self, miss: &impl Miss<P>, lifetimes: Lifetimes) -> Call<P, R> {
        let mut guard = Visit::new(&self.0, miss, None).overtake();
        guard.preempt_tier(&lifetimes).await;
        Call::new(guard, lifetimes, None)
    }

    /// Runs `request` in order to fill the store. Gives `None` if it never came to this engine.
    pub async fn warm(&self, request: impl Future) -> Option<WarmResult<P>> {
        WarmRequest::follow(self.id(), request).await
    }

    /// The warm request that the running code serves, if any.
    #[inline]
    pub fn warm_request(&self) -> Option<Arc<WarmRequest<P>>> {
        WarmRequest::current(self.id())
    }

    /// Begins purges here and in the tier. Unless they are done at once, the future tells when and
    /// how they have ended. They go on if it is dropped.
    pub fn purge(
        &self,
        selectors: &[Selector<P::Key>],
        severity: Severity,
    ) -> Option<impl Future<Output = Result<(), InvalidateError>> + use<P>> {
        let purge = move |context: &Arc<Context<P>>, selectors: &[_]| {
            let unfinished =
                Vec::from_iter(selectors.iter().filter_map(|it| context.purge(it, severity, 0)));
            (!unfinished.is_empty()).then(|| purge::all(unfinished))
        };
        // A read in the meantime may have reached a replica that lacked the write.
        if !self.settings.replica_lag.is_zero() {
            let (context, selectors) = (Arc::downgrade(&**self.0), selectors.to_vec());
            let lag = tokio::time::sleep(self.settings.replica_lag);
            tokio::spawn(async move {
                lag.await;
                OptionFuture::from(context.upgrade().and_then(|it| purge(&it, &selectors))).await
            });
        }
        purge(&self.0, selectors)
    }

    /// Waits until every other node has applied the purges that this one has sent.
    pub async fn confirm(&self, within: Duration) -> Result<(), InvalidateError> {
        let Some(tier) = &self.tier else { return Ok(()) };
        match tokio::time::timeout(within, tier.confirm()).await {
            Ok(confirmed) => confirmed.map_err(InvalidateError::unconfirmed),
            Err(_) => Err(InvalidateError::unconfirmed(format_args!("no answer in {within:?}"))),
        }
    }

    pub fn stats(&self) -> Stats {
        let Context { store, tier, settings, observer, .. } = &**self;
        Stats {
            entries: store.entries(),
            bytes: store.memory.counts_bytes.then(|| store.memory.used()),
            is_shared_tier_up: tier.as_ref().map(TierClient::is_available),
            origin_limit: settings.gate.limit(),
            circuit: settings.gate.breaker.as_ref().map(|breaker| breaker.state()),
            ..observer.snapshot()
        }
    }

    /// Starts to publish metrics every second, once there is a runtime to do it on.
    pub fn start_publishing(&self) {
        #[cfg(feature = "metrics")]
        self.observer.start_publisher(|| {
            let engine = self.clone();
            let second = Duration::from_secs(1);
            async move {
                while tokio::time::timeout(second, engine.background.cancelled()).await.is_err() {
                    engine.observer.publish(|| engine.stats());
                }
                engine.observer.publish(|| engine.stats());
            }
        });
    }
}

impl<P: Protocol> Deref for Engine<P> {
    type Target = Context<P>;

    #[inline]
    fn deref(&self) -> &Context<P> {
        &self.0
    }
}

impl<P: Protocol> Clone for Engine<P> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}
