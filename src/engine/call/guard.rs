//! The claim to a flight's next call, and what its end does to the store.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use crate::engine::context::Handle;
use crate::engine::entry::{Entry, History, RefreshError};
use crate::engine::flight::{Answer, CallEnd, Flight, Hashed, State};
use crate::engine::miss::{Shareable, Verdict};
use crate::engine::store::{Item, Marker, MarkerKind, Prepared, Setback, Shard, ShardGuard};
use crate::freshness::{Expiry, Freshness, Lifetimes, Stage};
use crate::label::{Label, Sequence, Severity, has_read_soft_purged, sources_read};
use crate::observe::{Count, Reason, Source};
use crate::origin::{OriginPermit, Route};
use crate::protocol::Protocol;

/// Requests for parts of a value go straight to the origin for this long after it has proved too large.
const OVERSIZED_FOR: Duration = Duration::from_secs(60);

/// The right and the duty to make a flight's next call. Dropping it passes both to a waiter.
pub(in crate::engine) struct CallGuard<P: Protocol> {
    pub(super) context: Handle<P>,
    pub flight: Arc<Flight<P>>,
    pub sequence: Sequence,
    pub route: Route,
    /// Whether the shared tier must be asked before the origin is.
    pub asks_tier: bool,
    /// Whether it is part of a batch, which holds the permit and answers to the breaker.
    pub is_batched: bool,
    pub(super) jitter: Option<f64>,
    /// `None` until the call has been admitted, and again once it has ended.
    pub(super) permit: Option<OriginPermit>,
    pub(super) started: Instant,
    /// The entry that the call is to replace.
    pub(super) previous: Option<Arc<Entry<P>>>,
    /// Whether a large purge may have been about to reach `previous`.
    pub(super) began_during_purge: bool,
    /// Which probe of a key that is marked uncacheable this call is, from 1, or else 0.
    probe: u32,
    /// The calls just before this one that failed or found nothing.
    setbacks: u32,
    /// Whether this call has done so too.
    is_setback: bool,
    /// Whether it went to the origin, which an insert does not.
    is_started: bool,
    pub(super) has_ended: bool,
}

impl<P: Protocol> CallGuard<P> {
    /// The guard locks the shard when it is dropped, so it must outlive the lock that `shard` is under.
    pub fn claim(
        context: Handle<P>,
        shard: &Shard<P>,
        flight: Arc<Flight<P>>,
        item: Option<&Item<P>>,
        sequence: Sequence,
        is_batched: bool,
    ) -> Self {
        let previous = item.and_then(Item::entry).cloned();
        let probe = item.and_then(Item::uncacheable).map_or(0, |it| it.probes.saturating_add(1));
        // If one layer wraps the service twice, the inner one sees this call as a request, and must
        // not answer it from the entry that it replaces.
        previous.as_ref().inspect(|entry| entry.set_due());

        let setbacks =
            item.map_or(0, Item::setbacks).max(shard.first_setbacks.has(flight.key().hash).into());
        let (asks_tier, route) = flight.apply(|state| {
            (state.begin_call(sequence, context.tier.is_some()), flight.route(state))
        });
        let (started, began_during_purge) = (Instant::now(), shard.is_being_purged());
        Self {
            context,
            flight,
            sequence,
            route,
            asks_tier,
            is_batched,
            jitter: None,
            permit: None,
            started,
            previous,
            began_during_purge,
            probe,
            setbacks,
            is_setback: false,
            is_started: false,
            has_ended: false,
        }
    }

    /// Starts the call's clock, since time in the budget's queue is no part of the call's.
    pub fn start(&mut self, permit: Option<OriginPermit>) {
        (self.permit, self.started, self.is_started) = (permit, Instant::now(), true);
    }

    /// Ends the call with the origin's response, and returns whether that was stored.
    pub(super) fn settle(&mut self, verdict: Verdict<P>, lifetimes: &Lifetimes) -> bool {
        if self.has_ended {
            return false;
        }
        let failure = if let Verdict::Failed(failure) = &verdict { Some(failure) } else { None };
        failure
            .filter(|_| !self.is_batched)
            .inspect(|_| self.context.observer.count(Count::Failure));
        if self.is_started && !self.is_batched && failure.is_none_or(P::blames_origin) {
            self.context.settings.gate.record(self.flight.key().hash, failure.is_some());
        }
        if let Some(permit) = &mut self.permit {
            permit.conclude(failure.is_none(), self.flight.read(State::is_attended));
        }
        match verdict {
            Verdict::Shareable(shareable) => return self.share(shareable, lifetimes),
            Verdict::Unkept(reason, variant) => self.end_unkept(reason, variant),
            Verdict::Unshareable(reason) => self.end_as_uncacheable(reason),
            Verdict::Rejected(reason) => {
                let last_error =
                    self.previous.as_ref().and_then(|entry| entry.refresh_errors().last);
                self.context.back_off(
                    self.previous.as_ref(),
                    RefreshError::Rejected,
                    Duration::ZERO,
                );
                self.previous.as_ref().inspect(|entry| entry.withdraw());
                if self.probe > 0
                    || last_error == Some(RefreshError::Rejected)
                    || self.flight.read(State::is_last_try)
                {
                    self.end_as_uncacheable(reason);
                } else {
                    self.end(|_, _| CallEnd::Rejected(reason));
                }
            }
            Verdict::Failed(failure) => self.fail(failure),
        }
        false
    }

    /// With no stale entry to stand in, the key's callers get the failure itself for a while: from its
    /// second in a row, or at once if the origin has said how long to stay away.
    pub(super) fn fail(&mut self, failure: P::Failure) {
        let (context, failure) = (&self.context, Arc::new(failure));
        let backoff = context.settings.backoff;
        let told = P::retry_after(&failure).unwrap_or_default().min(backoff.longest);
        context.back_off(self.previous.as_ref(), RefreshError::Failed, told);
        if !told.is_zero() {
            self.flight.apply(|state| state.pause(told));
        }
        let pause = match self.setbacks {
            0 => told,
            setbacks => backoff.brief().pause(setbacks, context.draw()).max(told),
        };
        let mut marker = (!self.has_fallback() && !pause.is_zero())
            .then(|| self.setback(failure.clone(), pause));
        let (hash, sequence, was_probe) = (self.flight.key().hash, self.sequence, self.probe > 0);
        self.is_setback = true;
        self.end(|shard, is_listed| {
            match marker.take() {
                Some(marker) if is_listed => _ = shard.put(marker),
                // The key's requests collapse again, since they would all fail alone.
                _ if was_probe => shard.remove(hash, sequence),
                _ => {}
            }
            CallEnd::Failed(failure)
        });
    }

    pub(super) fn has_fallback(&self) -> bool {
        self.previous.as_ref().is_some_and(|entry| entry.stage(entry.age()) != Stage::Expired)
    }

    /// A value that has outgrown the store, or that was to be inserted, takes the key's entry with it.
    fn end_unkept(&mut self, reason: Reason, variant: Option<(P::VariantRule, P::Key)>) {
        let (mut markers, (rule, key)) = (Vec::new(), variant.unzip());
        if reason == Reason::TooLarge {
            let key = key.unwrap_or_else(|| self.flight.key().key.clone());
            let kind = MarkerKind::Oversized(Instant::now() + OVERSIZED_FOR);
            markers
                .extend(rule.map(|it| self.marker(&self.flight.to.base, MarkerKind::Variants(it))));
            markers.push(self.purgeable_marker(key, kind, 0));
        } else if self.previous.as_ref().is_some_and(|it| it.refresh_errors().retry_at <= it.age())
        {
            self.context.back_off(self.previous.as_ref(), RefreshError::Refused, Duration::ZERO);
        }
        let (hash, sequence, is_insert) = (self.flight.key().hash, self.sequence, !self.is_started);
        self.end(|shard, is_listed| {
            is_insert.then(|| shard.remove(hash, sequence));
            if is_listed {
                markers.drain(..).for_each(|marker| _ = shard.put(marker));
            }
            CallEnd::Unkept(reason, shard.next_sequence())
        });
    }

    fn setback(&self, failure: Arc<P::Failure>, pause: Duration) -> Prepared<P> {
        let size = size_of::<P::Failure>() + self.context.protocol.failure_size(&failure);
        let setback =
            Setback { failure, count: self.setbacks.saturating_add(1), at: Instant::now(), pause };
        self.purgeable_marker(self.flight.key().key.clone(), MarkerKind::Setback(setback), size)
    }

    fn purgeable_marker(&self, key: P::Key, kind: MarkerKind<P>, size: usize) -> Prepared<P> {
        let marker = Marker {
            labels: self.labels_with(Vec::new()),
            ..Marker::new(key, self.sequence, kind)
        };
        self.context.store.prepare(Item::Marker(Box::new(marker)), size)
    }

    /// Marks the key uncacheable, in place of any entry that it had, and sends the waiters off.
    pub(super) fn end_as_uncacheable(&mut self, reason: Reason) {
        let mut marker =
            Some(self.marker(self.flight.key(), self.context.uncacheable(reason, self.probe)));
        self.end(|shard, is_listed| {
            marker.take_if(|_| is_listed).map(|marker| shard.put(marker));
            CallEnd::Unshareable(reason)
        });
    }

    /// Takes the call out of its flight. `write` may change the store if it is told that the flight
    /// is still listed.
    pub(super) fn end(&mut self, write: impl FnOnce(&mut ShardGuard<P>, bool) -> CallEnd<P>) {
        self.permit = None;
        let Self { context, flight, sequence, has_ended, is_setback, .. } = self;
        context.store.write(flight.to.base.hash, |shard| {
            let end = write(shard, flight.read(State::is_listed));
            *has_ended = true;
            shard.first_setbacks.note(flight.key().hash, *is_setback);
            shard.apply(flight, |state| state.end_call(*sequence, end))
        });
    }

    fn share(&mut self, shareable: Shareable<P>, lifetimes: &Lifetimes) -> bool {
        let Shareable { value, mut expiry, tags, heap_size, variant } = shareable;
        // A missing thing is kept only once it is asked for again, so that one who then makes it finds it.
        if let Some(brief) = expiry.if_hot(lifetimes) {
            let was_just_kept =
                self.previous.as_ref().is_some_and(|entry| entry.age() < 2 * Expiry::BRIEF);
            match self.setbacks > 0 || was_just_kept || self.flight.read(State::has_waiters) {
                true => expiry = brief,
                false => self.is_setback = true,
            }
        }
        let (now, jitter) = (Instant::now(), self.jitter.unwrap_or_else(|| self.context.draw()));
        let freshness = Freshness::new(expiry, lifetimes, now - self.started, jitter)
            .map(|it| if self.is_batched { it.without_chance() } else { it });
        let keep = freshness.is_some_and(|it| {
            P::can_revalidate(&value) || it.stage(Duration::ZERO) != Stage::Expired
        });
        let version =
            self.context.tier.as_ref().map_or(0, |_| self.flight.read(State::lease_version));
        let (variant_rule, key) = variant.unzip();
        let entry = Entry {
            // A variant's response that declares no rule stays that variant's (RFC 9111, 4.1).
            key: key.unwrap_or_else(|| self.flight.key().key.clone()),
            value,
            labels: self.labels_of_response(tags),
            version,
            sequence: self.sequence,
            freshness: freshness.unwrap_or_default(),
            history: History::starting(now),
        };
        if self.is_started && has_read_soft_purged() {
            entry.set_soft_purged();
        }
        let is_stored =
            self.store(entry, variant_rule, keep.then_some(heap_size), Some(Source::Collapsed));
        if !self.is_started {
            self.context.purge_dependents_of(self.flight.to.base.hash, &self.flight.to.labels);
        }
        is_stored
    }

    /// The labels of a response with these tags, which the sources that it was built from add to.
    pub(super) fn labels_of_response(&self, mut tags: Vec<Label>) -> Box<[Label]> {
        tags.extend(self.is_started.then(sources_read).into_iter().flatten());
        if let Some(tier) = &self.context.tier {
            tags.iter_mut().for_each(|tag| *tag = tier.digest(tag));
        }
        self.labels_with(tags)
    }

    pub(super) fn labels_with(&self, tags: Vec<Label>) -> Box<[Label]> {
        self.flight.to.labels.iter().cloned().chain(tags).collect()
    }

    /// Ends the call with `entry`, and returns whether it was stored. It is kept only if it has a
    /// `heap_size`. The waiters are given it as from `source`, or else look in the store again.
    pub(super) fn store(
        &mut self,
        entry: Entry<P>,
        variant_rule: Option<P::VariantRule>,
        heap_size: Option<usize>,
        source: Option<Source>,
    ) -> bool {
        let (entry, flight, sequence) = (Arc::new(entry), &self.flight, self.sequence);
        let item = self.context.store.prepare(Item::Entry(entry.clone()), heap_size.unwrap_or(0));
        let mut rule = variant_rule
            .clone()
            .map(|rule| self.marker(&flight.to.base, MarkerKind::Variants(rule)));
        // The rule has changed if the response is not of the variant that was asked for.
        let obsolete =
            flight.to.variant.as_ref().map(|(_, key)| key.hash).filter(|hash| *hash != item.hash);
        let (tags, mut is_stored) = (&entry.labels[flight.to.labels.len()..], false);
        let flight = flight.clone();
        let was_soft_purged = || flight.read(|state| state.was_soft_purged_since(sequence));
        self.end(|shard, is_listed| {
            let purged_at = shard.first_purge_of(tags, sequence, Severity::Remove);
            if was_soft_purged()
                || shard.first_purge_of(tags, sequence, Severity::Outdate).is_some()
            {
                entry.set_soft_purged();
            }
            let stored = if is_listed && purged_at.is_none() {
                rule.take().map(|rule| shard.put(rule));
                obsolete.inspect(|hash| shard.remove(*hash, sequence));
                if heap_size.is_some() {
                    shard.put(item).then_some(()).ok_or(Reason::OutOfMemory)
                } else {
                    shard.remove(item.hash, sequence);
                    Err(Reason::NoLifetime)
                }
            } else {
                Err(Reason::Invalidated)
            };
            is_stored = stored.is_ok();
            // They would not find an entry that was not stored.
            let is_served = matches!(entry.stage(Duration::ZERO), Stage::Fresh | Stage::Stale);
            let Some(source) = source.or((is_served && !is_stored).then_some(Source::Stale)) else {
                return CallEnd::LookAgain(None);
            };
            CallEnd::Answered(
                Answer { entry: entry.clone(), variant_rule, purged_at, source },
                stored,
            )
        });
        is_stored
    }

    pub(super) fn marker(&self, at: &Hashed<P::Key>, kind: MarkerKind<P>) -> Prepared<P> {
        let marker = Marker::new(at.key.clone(), self.sequence, kind);
        self.context.store.prepare(Item::Marker(Box::new(marker)), 0)
    }
}

impl<P: Protocol> Drop for CallGuard<P> {
    fn drop(&mut self) {
        if !self.has_ended {
            match self.flight.read(State::unshared) {
                // A probe that is dropped leaves its key uncacheable.
                Some(reason) => self.end_as_uncacheable(reason),
                None => self.end(|_, _| CallEnd::Abandoned),
            }
        }
    }
}
