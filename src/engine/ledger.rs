//! Open flights and the label indexes, under the one lock that orders all writes.

use std::collections::HashMap;
use std::ops::{Deref, DerefMut};
use std::sync::Arc;

use super::flight::Flight;
use super::labels::LabelIndex;
use super::purge_log::PurgeLog;
use super::random::secret_hasher;
use super::store::{Content, Slot, footprint};
use super::{Engine, Entry, Protocol, Ticket};
use crate::observe::Count;
use crate::sync::{MutexGuard, lock};

pub(super) struct Ledger<P: Protocol> {
    last_ticket: Ticket,
    pub flights: HashMap<P::Key, Arc<Flight<P>>, ahash::RandomState>,
    pub flights_by_label: LabelIndex<Arc<Flight<P>>>,
    pub entries_by_label: LabelIndex<Arc<Entry<P>>>,
    pub entries: usize,
    pub purges: PurgeLog,
}

impl<P: Protocol> Ledger<P> {
    pub fn next_ticket(&mut self) -> Ticket {
        self.last_ticket += 1;
        self.last_ticket
    }

    pub fn list(&mut self, flight: &Arc<Flight<P>>) {
        self.flights.insert(flight.key.clone(), flight.clone());
        self.flights_by_label.insert(&flight.labels, flight.ticket, flight);
        self.flights_by_label.insert(&flight.inherited_labels, flight.ticket, flight);
    }

    /// Hides `flight` from new requests and bars it from the store. Its callers keep it. The
    /// caller wakes them, outside the lock.
    pub fn unlist(&mut self, flight: &Flight<P>) {
        if std::mem::take(&mut flight.state().listed) {
            self.flights.remove(&flight.key);
            self.flights_by_label.remove(&flight.labels, flight.ticket);
            self.flights_by_label.remove(&flight.inherited_labels, flight.ticket);
        }
    }

    pub fn unlist_if_spent(&mut self, flight: &Flight<P>) {
        let is_spent = flight.state().is_spent();
        if is_spent {
            self.unlist(flight);
        }
    }
}

impl<P: Protocol> Default for Ledger<P> {
    fn default() -> Self {
        Self {
            last_ticket: 0,
            flights: HashMap::with_hasher(secret_hasher()),
            flights_by_label: LabelIndex::default(),
            entries_by_label: LabelIndex::default(),
            entries: 0,
            purges: PurgeLog::default(),
        }
    }
}

/// The locked ledger, and with it the right to write to the store.
pub(super) struct Writer<'a, P: Protocol> {
    ledger: MutexGuard<'a, Ledger<P>>,
    engine: &'a Engine<P>,
    /// Declared after the lock, so that users' values are dropped outside it.
    displaced: Vec<Slot<P>>,
}

impl<P: Protocol> Engine<P> {
    pub(super) fn write(&self) -> Writer<'_, P> {
        Writer { ledger: lock(&self.ledger), engine: self, displaced: Vec::new() }
    }
}

impl<P: Protocol> Writer<'_, P> {
    /// Stores what the call with `ticket` brought, unless a later call has written to `key`.
    /// Returns whether it is now in the store.
    pub fn put(&mut self, key: &P::Key, content: Content<P>, ticket: Ticket, heap: usize) -> bool {
        let Engine { store, memory, capacity, .. } = self.engine;
        let replaced = store.read().peek(key).map(|slot| slot.ticket);
        if replaced > Some(ticket) {
            return false;
        }
        let weight = capacity.weigh(|| footprint(key, &content).saturating_add(heap));
        let mut charge = memory.empty_charge();
        if weight > capacity.of_store() || !charge.raise_to(weight) {
            self.remove(key, ticket);
            return false;
        }
        if let Content::Entry(entry) = &content {
            self.ledger.entries_by_label.insert(&entry.labels, ticket, entry);
            self.ledger.entries += 1;
        }
        let known = self.displaced.len();
        store.insert(key.clone(), Slot { content, ticket, charge }, &mut self.displaced);
        self.unindex_from(known);
        let evicted = (self.displaced.len() - known).saturating_sub(replaced.is_some().into());
        self.engine.observer().add(Count::Eviction, evicted as u64);
        self.displaced[known..].iter().all(|slot| slot.ticket != ticket)
    }

    /// Removes what is under `key`, unless it is later than `ticket`.
    pub fn remove(&mut self, key: &P::Key, ticket: Ticket) {
        let store = &self.engine.store;
        if store.read().peek(key).is_some_and(|slot| slot.ticket <= ticket) {
            let known = self.displaced.len();
            self.displaced.extend(store.remove(key));
            self.unindex_from(known);
        }
    }

    fn unindex_from(&mut self, first: usize) {
        for slot in &self.displaced[first..] {
            if let Content::Entry(entry) = &slot.content {
                self.ledger.entries_by_label.remove(&entry.labels, entry.ticket);
                self.ledger.entries -= 1;
            }
        }
    }
}

impl<P: Protocol> Deref for Writer<'_, P> {
    type Target = Ledger<P>;

    fn deref(&self) -> &Ledger<P> {
        &self.ledger
    }
}

impl<P: Protocol> DerefMut for Writer<'_, P> {
    fn deref_mut(&mut self) -> &mut Ledger<P> {
        &mut self.ledger
    }
}
