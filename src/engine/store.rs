//! The bounded map from keys to what is known of them.

use std::borrow::Borrow;
use std::hash::Hash;
use std::sync::{Arc, PoisonError};

use quick_cache::{Lifecycle, Weighter};

use super::memory::{Capacity, Charge, key_size};
use super::random::secret_hasher;
use super::{Entry, Protocol, Ticket};
use crate::Reason;
use crate::sync::{ShardedLock, ShardedLockReadGuard, ShardedLockWriteGuard};

pub(super) enum Content<P: Protocol> {
    Entry(Arc<Entry<P>>),
    /// The key's last response was not for sharing, so its requests skip the queue.
    Pass(Reason),
    /// The key's responses are kept under the keys of its variants.
    Split(P::Split),
}

pub(super) struct Slot<P: Protocol> {
    pub content: Content<P>,
    /// The ticket of the call that it came from.
    pub ticket: Ticket,
    pub charge: Charge,
}

/// The bytes that `content` takes under `key`, apart from a value's own heap.
pub(super) fn footprint<P: Protocol>(key: &P::Key, content: &Content<P>) -> usize {
    /// The eviction queues, the hash table and the allocator's rounding.
    const PER_SLOT: usize = 64;
    /// A share of a B-tree node, which may be half empty, and the label's allocation.
    const PER_LABEL: usize = 160;

    // The slab of slots doubles as it grows, so up to half of it is spare.
    let slot = PER_SLOT + 2 * size_of::<(P::Key, Slot<P>)>() + key_size(key);
    let Content::Entry(entry) = content else { return slot };
    let labels: usize = entry.labels.iter().map(|label| PER_LABEL + label.len()).sum();
    slot + size_of::<Entry<P>>() + key_size(key) + labels
}

type Map<P> =
    quick_cache::unsync::Cache<<P as Protocol>::Key, Slot<P>, Hooks, ahash::RandomState, Hooks>;

/// Readers on different threads take different locks, so that hits on one hot key write to no
/// shared cache line. All writes go through the ledger.
pub(super) struct Store<P: Protocol>(ShardedLock<Map<P>>);

impl<P: Protocol> Store<P> {
    pub fn new(capacity: Capacity) -> Self {
        Self(ShardedLock::new(Map::with(capacity.of_store() as u64, Hooks, secret_hasher(), Hooks)))
    }

    #[inline]
    pub fn read(&self) -> Reader<'_, P> {
        Reader(self.0.read().unwrap_or_else(PoisonError::into_inner))
    }

    /// Stores `slot`, and adds to `displaced` what it replaces or evicts: itself, if too heavy.
    pub fn insert(&self, key: P::Key, slot: Slot<P>, displaced: &mut Vec<Slot<P>>) {
        self.write().insert_with_lifecycle(key, slot, displaced);
    }

    /// One key at a time, which is short enough that a waiting hit spins, and does not sleep.
    pub fn remove(&self, key: &P::Key) -> Option<Slot<P>> {
        self.write().remove(key).map(|(_, slot)| slot)
    }

    /// Empties the store in constant time. The caller drops the old contents, outside any lock.
    pub fn take_all(&self) -> Map<P> {
        let mut map = self.write();
        let empty = Map::with(map.capacity(), Hooks, secret_hasher(), Hooks);
        std::mem::replace(&mut *map, empty)
    }

    fn write(&self) -> ShardedLockWriteGuard<'_, Map<P>> {
        self.0.write().unwrap_or_else(PoisonError::into_inner)
    }
}

pub(super) struct Reader<'a, P: Protocol>(ShardedLockReadGuard<'a, Map<P>>);

impl<P: Protocol> Reader<'_, P> {
    /// Looks `key` up on behalf of a request, which counts against its eviction.
    #[inline]
    pub fn get<Q: Hash + Eq + ?Sized>(&self, key: &Q) -> Option<&Content<P>>
    where
        P::Key: Borrow<Q>,
    {
        self.0.get(key).map(|slot| &slot.content)
    }

    pub fn peek(&self, key: &P::Key) -> Option<&Slot<P>> {
        self.0.peek(key)
    }

    pub fn peek_entry(&self, key: &P::Key) -> Option<&Arc<Entry<P>>> {
        match &self.peek(key)?.content {
            Content::Entry(entry) => Some(entry),
            _ => None,
        }
    }
}

#[derive(Clone)]
pub(super) struct Hooks;

impl<K, P: Protocol> Weighter<K, Slot<P>> for Hooks {
    fn weight(&self, _: &K, slot: &Slot<P>) -> u64 {
        slot.charge.amount() as u64
    }
}

impl<K, P: Protocol> Lifecycle<K, Slot<P>> for Hooks {
    type RequestState = Vec<Slot<P>>;

    fn on_evict(&self, displaced: &mut Vec<Slot<P>>, _: K, slot: Slot<P>) {
        displaced.push(slot);
    }
}
