//! One shard's entries, flights and indexes, which one lock guards.

use std::sync::Arc;

use equivalent::Equivalent;
use nohash_hasher::IntMap;
use tokio::time::Instant;

use super::setbacks::{FirstSetbacks, Setback};
use crate::engine::entry::Entry;
use crate::engine::flight::{EffectsGuard, Flight, State};
use crate::label::{Label, LabelIndex, PurgeLog, Sequence, Severity};
use crate::memory::Table;
use crate::observe::Reason;
use crate::protocol::Protocol;
use crate::sync::atomic::AtomicBool;

/// What the store knows of a key.
pub(in crate::engine) enum Item<P: Protocol> {
    Entry(Arc<Entry<P>>),
    Marker(Box<Marker<P>>),
}

pub(in crate::engine) struct Marker<P: Protocol> {
    pub key: P::Key,
    /// When the call that it came from began.
    pub sequence: Sequence,
    pub kind: MarkerKind<P>,
    /// What purges find it by, if they are to remove it.
    pub labels: Box<[Label]>,
}

impl<P: Protocol> Marker<P> {
    pub fn new(key: P::Key, sequence: Sequence, kind: MarkerKind<P>) -> Self {
        Self { key, sequence, kind, labels: Box::default() }
    }
}

pub(in crate::engine) enum MarkerKind<P: Protocol> {
    /// The key's last response was not for sharing, so its requests do not wait for each other.
    Uncacheable(Uncacheable),
    /// The key's responses are kept under the keys of its variants.
    Variants(P::VariantRule),
    Setback(Setback<P>),
    /// Until this moment, the key's response is taken to be too large to keep.
    Oversized(Instant),
}

pub(in crate::engine) struct Uncacheable {
    pub reason: Reason,
    /// Whether a caller's own response has since looked as if it could be shared.
    pub has_doubt: AtomicBool,
    /// A doubt counts from this moment, which is later for each probe that has confirmed the marker.
    pub paused_until: Instant,
    pub probes: u32,
}

impl<P: Protocol> Item<P> {
    #[inline]
    pub fn key(&self) -> &P::Key {
        match self {
            Self::Entry(entry) => &entry.key,
            Self::Marker(marker) => &marker.key,
        }
    }

    pub(super) fn sequence(&self) -> Sequence {
        match self {
            Self::Entry(entry) => entry.sequence,
            Self::Marker(marker) => marker.sequence,
        }
    }

    #[inline]
    pub fn entry(&self) -> Option<&Arc<Entry<P>>> {
        if let Self::Entry(entry) = self { Some(entry) } else { None }
    }

    #[inline]
    pub fn variant_rule(&self) -> Option<&P::VariantRule> {
        let Self::Marker(marker) = self else { return None };
        if let MarkerKind::Variants(rule) = &marker.kind { Some(rule) } else { None }
    }

    pub(super) fn labels(&self) -> &[Label] {
        match self {
            Self::Entry(entry) => &entry.labels,
            Self::Marker(marker) => &marker.labels,
        }
    }

    /// How many of the key's latest calls have gone wrong.
    pub fn setbacks(&self) -> u32 {
        self.entry().map_or(self.setback().map_or(0, Setback::recent_count), |entry| {
            entry.refresh_errors().count
        })
    }

    /// The failure that the key's callers get, while it makes no call.
    pub fn remembered_failure(&self) -> Option<&Arc<P::Failure>> {
        self.setback().filter(|it| it.at.elapsed() < it.pause).map(|it| &it.failure)
    }

    pub fn is_oversized(&self) -> bool {
        matches!(self, Self::Marker(it) if matches!(it.kind, MarkerKind::Oversized(until) if Instant::now() < until))
    }

    /// When it was made, for one that has yet to be stored.
    pub(super) fn made_at(&self) -> Instant {
        self.entry().map_or_else(Instant::now, |entry| entry.arrived())
    }

    /// When it is of no more use, if ever.
    pub fn expiry(&self) -> Option<Instant> {
        match self {
            Self::Entry(entry) => entry.expiry(),
            Self::Marker(marker) => match &marker.kind {
                MarkerKind::Setback(setback) => setback.expiry(),
                MarkerKind::Oversized(until) => Some(*until),
                MarkerKind::Uncacheable(_) | MarkerKind::Variants(_) => None,
            },
        }
    }

    fn setback(&self) -> Option<&Setback<P>> {
        let Self::Marker(marker) = self else { return None };
        if let MarkerKind::Setback(it) = &marker.kind { Some(it) } else { None }
    }

    pub fn uncacheable(&self) -> Option<&Uncacheable> {
        let Self::Marker(marker) = self else { return None };
        if let MarkerKind::Uncacheable(it) = &marker.kind { Some(it) } else { None }
    }
}

/// Its maps go by the hashes of keys. Keys are compared whole on the way out, so two with one hash
/// only displace each other.
pub(in crate::engine) struct Shard<P: Protocol> {
    pub(super) items: Table<Item<P>>,
    pub(super) entries_by_label: LabelIndex,
    pub(super) entries: usize,
    flights: IntMap<u64, Arc<Flight<P>>>,
    flights_by_label: LabelIndex,
    /// The flights that a purge has unlisted, for as long as their calls run and are not late.
    overtaken: IntMap<u64, Vec<Arc<Flight<P>>>>,
    pub first_setbacks: Box<FirstSetbacks>,
    purges: PurgeLog,
    last_sequence: Sequence,
    /// A soft purge of everything has covered the entries whose calls began before this.
    pub(super) soft_purged_before: Sequence,
    /// The large purges that have yet to reach some of its entries.
    pub(super) unfinished_purges: usize,
}

impl<P: Protocol> Shard<P> {
    pub(super) fn new(hasher: &ahash::RandomState) -> Self {
        Self {
            items: Table::new(),
            entries_by_label: LabelIndex::new(hasher.clone()),
            entries: 0,
            flights: IntMap::default(),
            flights_by_label: LabelIndex::new(hasher.clone()),
            overtaken: IntMap::default(),
            first_setbacks: Box::new(FirstSetbacks::new()),
            purges: PurgeLog::default(),
            last_sequence: 0,
            soft_purged_before: 0,
            unfinished_purges: 0,
        }
    }

    /// Looks a key up for a request.
    #[inline]
    pub fn get<Q: Equivalent<P::Key> + ?Sized>(&self, hash: u64, key: &Q) -> Option<&Item<P>> {
        let item = self.items.get(hash).filter(|item| key.equivalent(item.key()))?;
        if let Some(entry) = item.entry().filter(|entry| entry.sequence < self.soft_purged_before) {
            entry.set_soft_purged();
        }
        Some(item)
    }

    pub fn flight(&self, hash: u64) -> Option<&Arc<Flight<P>>> {
        self.flights.get(&hash)
    }

    pub fn next_sequence(&mut self) -> Sequence {
        self.last_sequence += 1;
        self.last_sequence
    }

    pub fn is_being_purged(&self) -> bool {
        self.unfinished_purges > 0
    }

    /// The first purge after `started` that may cover one of `tags`.
    pub fn first_purge_of(
        &self,
        tags: &[Label],
        started: Sequence,
        severity: Severity,
    ) -> Option<Sequence> {
        self.purges.first_covering(tags, started, severity)
    }

    /// Lets new requests and purges find a flight.
    pub fn list(&mut self, flight: &Arc<Flight<P>>) {
        let hash = flight.key().hash;
        self.flights.insert(hash, flight.clone());
        self.flights_by_label.insert(&flight.to.labels, flight.sequence, hash);
        self.flights_by_label.insert(&flight.inherited_labels, flight.sequence, hash);
    }

    /// Applies an event that may unlist a flight. Drop the result after the shard is unlocked.
    pub fn apply<'a>(
        &mut self,
        flight: &'a Flight<P>,
        event: impl FnOnce(&mut State<P>),
    ) -> EffectsGuard<'a, P> {
        let (is_unlisted, effects) = flight.apply_deferred(|state| {
            let was_listed = state.is_listed();
            event(state);
            was_listed && !state.is_listed()
        });
        let hash = flight.key().hash;
        if is_unlisted {
            let unlisted = self.flights.remove(&hash).filter(|it| is_running(it));
            unlisted.into_iter().for_each(|it| self.overtaken.entry(hash).or_default().push(it));
            self.flights_by_label.remove(&flight.to.labels, flight.sequence);
            self.flights_by_label.remove(&flight.inherited_labels, flight.sequence);
        } else if let Some(flights) = self.overtaken.get_mut(&hash) {
            flights.retain(|it| is_running(it));
            flights.is_empty().then(|| self.overtaken.remove(&hash));
        }
        effects
    }

    /// The key's flights that are still running, though a purge has overtaken them.
    pub fn overtaken(&self, hash: u64) -> Vec<Arc<Flight<P>>> {
        self.overtaken
            .get(&hash)
            .into_iter()
            .flatten()
            .filter(|it| is_running(it))
            .cloned()
            .collect()
    }

    /// The flights that `label` is known to cover, or with none, all flights.
    pub(super) fn flights_under(&self, label: Option<&Label>) -> Vec<Arc<Flight<P>>> {
        let Some(label) = label else { return self.flights.values().cloned().collect() };
        let near =
            self.flights_by_label.scan(label, None).filter_map(|(_, hash)| self.flight(hash));
        near.filter(|it| label.covers_any(&it.to.labels) || label.covers_any(&it.inherited_labels))
            .cloned()
            .collect()
    }

    /// Notes a purge for the flights whose responses may turn out to have its tag.
    pub(super) fn log_purge(&mut self, at: Sequence, label: &Label, severity: Severity) {
        if label.may_be_a_tag() && !self.flights.is_empty() {
            let oldest = || self.flights.values().map(|flight| flight.sequence).min().unwrap_or(at);
            self.purges.record(at, label, severity, oldest);
        }
    }
}

fn is_running<P: Protocol>(flight: &Flight<P>) -> bool {
    flight.read(State::current_call).is_some()
}
