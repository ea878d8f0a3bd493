//! The store: shards that are locked one at a time, under one memory budget.

mod expiry;
mod purge;
mod setbacks;
mod shard;

use std::hash::Hash;
use std::num::NonZero;
use std::ops::{Deref, DerefMut};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};

use crossbeam_utils::CachePadded;
use smallvec::SmallVec;

use self::expiry::Sweeper;
pub(super) use self::setbacks::Setback;
pub(super) use self::shard::{Item, Marker, MarkerKind, Shard, Uncacheable};
use super::entry::Entry;
use super::flight::Hashed;
use crate::label::Sequence;
use crate::memory::{Capacity, Memory, Table, key_size};
use crate::observe::{Count, Observer};
use crate::protocol::Protocol;
use crate::sync::BiasedLock;
use crate::sync::atomic::AtomicUsize;

/// With this many shards for each core, two misses seldom want the same lock.
const SHARDS_PER_CORE: usize = 8;

pub(super) struct Store<P: Protocol> {
    shards: Box<[CachePadded<BiasedLock<Shard<P>>>]>,
    /// Its key is secret, so that clients cannot choose keys that collide.
    hasher: ahash::RandomState,
    pub memory: Arc<Memory>,
    observer: Arc<Observer>,
    sweeper: Sweeper,
    /// The shard that last gave up an item for another's sake.
    last_donor: CachePadded<AtomicUsize>,
}

/// An item that has been hashed and weighed, and so is ready to be stored under a lock.
pub(super) struct Prepared<P: Protocol> {
    pub hash: u64,
    item: Item<P>,
    weight: usize,
}

impl<P: Protocol> Store<P> {
    pub fn new(capacity: Capacity, observer: Arc<Observer>) -> Arc<Self> {
        Arc::new_cyclic(|store: &Weak<Self>| {
            let store = store.clone();
            let evict = move || _ = store.upgrade().inspect(|store| store.evict_elsewhere(None));
            Self::with_memory(Memory::new(capacity, Box::new(evict)), observer)
        })
    }

    fn with_memory(memory: Memory, observer: Arc<Observer>) -> Self {
        let [a, b, c, d] = rand::random();
        let hasher = ahash::RandomState::with_seeds(a, b, c, d);
        let cores = std::thread::available_parallelism().map_or(1, NonZero::get);
        // A small store has fewer shards, since each must hold enough items to choose a victim well.
        let least_share = if memory.counts_bytes { 512 << 10 } else { 512 };
        let count = (SHARDS_PER_CORE * cores).min(memory.store_limit / least_share);
        // Shuttle's models need two shards for as few as two entries, and more would only slow them.
        let count = if cfg!(feature = "shuttle") {
            memory.store_limit.min(2)
        } else {
            count.next_power_of_two()
        };
        let shards = (0..count).map(|_| BiasedLock::new(Shard::new(&hasher)).into()).collect();
        let (memory, sweeper) = (Arc::new(memory), Sweeper::new());
        Self { shards, hasher, memory, observer, sweeper, last_donor: Default::default() }
    }

    #[inline]
    pub fn hash(&self, key: &(impl Hash + ?Sized)) -> u64 {
        self.hasher.hash_one(key)
    }

    pub fn hashed(&self, key: P::Key) -> Hashed<P::Key> {
        Hashed { hash: self.hash(&key), key }
    }

    /// Reads the shard of the key with `hash`.
    #[inline]
    pub fn read<R>(&self, hash: u64, read: impl FnOnce(&Shard<P>) -> R) -> R {
        self.shards[self.index_of(hash)].read(read)
    }

    /// Changes the shard of the key with `hash`.
    pub fn write<R>(&self, hash: u64, write: impl FnOnce(&mut ShardGuard<P>) -> R) -> R {
        let index = self.index_of(hash);
        let (result, has_grown) = self.write_shard(index, |shard| {
            let before = shard.items.weight();
            (write(shard), shard.items.weight() > before)
        });
        if has_grown {
            self.evict_elsewhere(Some(index));
        }
        result
    }

    pub fn entries(&self) -> usize {
        self.shards.iter().map(|shard| shard.read(|shard| shard.entries)).sum()
    }

    /// `heap_size` is the bytes that a value holds outside itself.
    pub fn prepare(self: &Arc<Self>, item: Item<P>, heap_size: usize) -> Prepared<P> {
        /// A share of a B-tree node, which may be half empty, and the label's allocation.
        const PER_LABEL: usize = 160;
        /// The reference counts and the allocator's rounding.
        const PER_ITEM: usize = 64;

        item.expiry().inspect(|expiry| self.sweep_after(*expiry, item.made_at()));
        let bytes = || {
            let labels = item.labels().iter().map(|label| PER_LABEL + label.bytes.len());
            let own = item.entry().map_or(size_of::<Marker<P>>(), |_| size_of::<Entry<P>>())
                + labels.sum::<usize>();
            heap_size
                .saturating_add(PER_ITEM + Table::<Item<P>>::OVERHEAD + key_size(item.key()) + own)
        };
        let weight = if self.memory.counts_bytes { bytes() } else { 1 };
        Prepared { hash: self.hash(item.key()), item, weight }
    }

    #[inline]
    fn index_of(&self, hash: u64) -> usize {
        (hash >> 32) as usize & (self.shards.len() - 1)
    }

    /// What each shard would weigh in a full store, were all equal.
    fn even_share(&self) -> usize {
        self.memory.store_limit / self.shards.len()
    }

    fn write_shard<R>(&self, index: usize, write: impl FnOnce(&mut ShardGuard<P>) -> R) -> R {
        // These are dropped after the lock, since a user's `Drop` must not run under it.
        let mut removed = SmallVec::new();
        self.shards[index].write(|shard| {
            let recorded = shard.items.weight();
            write(&mut ShardGuard { shard, store: self, removed: &mut removed, recorded })
        })
    }

    /// Brings the store back within its budget after `receiver`, or a buffer, has grown, by
    /// evicting from the other shards in turn. It evicts from `receiver` only when they have
    /// nothing left.
    fn evict_elsewhere(&self, receiver: Option<usize>) {
        let mut refusals = 0;
        while self.memory.is_exceeded_by(0, 0) && refusals < 3 * self.shards.len() {
            let donor = self.last_donor.fetch_add(1, Relaxed) % self.shards.len();
            let is_spared = Some(donor) == receiver && refusals < 2 * self.shards.len();
            let has_given = !is_spared && self.write_shard(donor, |shard| shard.evict());
            refusals = if has_given { 0 } else { refusals + 1 };
        }
    }
}

/// A shard that is locked for writing.
pub(super) struct ShardGuard<'a, P: Protocol> {
    shard: &'a mut Shard<P>,
    store: &'a Store<P>,
    removed: &'a mut SmallVec<[Item<P>; 2]>,
    /// The shard's weight as the memory budget knows it.
    recorded: usize,
}

impl<P: Protocol> ShardGuard<'_, P> {
    /// Stores an item, unless it is too heavy or a later call has written to its key. Returns
    /// whether it did.
    pub fn put(&mut self, Prepared { hash, item, weight }: Prepared<P>) -> bool {
        let is_overtaken =
            self.items.peek(hash).is_some_and(|old| old.sequence() > item.sequence());
        if is_overtaken || weight > self.store.memory.store_limit {
            self.remove(hash, item.sequence());
            self.removed.push(item);
            return false;
        }
        // A shard makes its own room, unless it is short of its share or the item is a large one.
        let (share, memory) = (self.store.even_share(), &self.store.memory);
        while self.items.peek(hash).is_none()
            && memory.is_exceeded_by(self.recorded, self.items.weight() + weight)
            && (self.store.shards.len() == 1
                || (self.items.weight() > share / 2 && weight < share / 16))
            && self.evict()
        {}
        let replaced = self.items.insert(hash, item, weight);
        self.discard(replaced);
        let Shard { items, entries_by_label, entries, .. } = &mut *self.shard;
        if let Some(item) = items.peek(hash) {
            entries_by_label.insert(item.labels(), item.sequence(), hash);
            *entries += usize::from(item.entry().is_some());
        }
        true
    }

    /// Removes the item with `hash`, unless its call began after `sequence`.
    pub fn remove(&mut self, hash: u64, sequence: Sequence) {
        if self.items.peek(hash).is_some_and(|item| item.sequence() <= sequence) {
            let item = self.items.remove(hash);
            self.discard(item);
        }
    }

    fn evict(&mut self) -> bool {
        let victim = self.items.evict().inspect(|_| self.store.observer.count(Count::Eviction));
        let has_evicted = victim.is_some();
        self.discard(victim);
        has_evicted
    }

    fn discard(&mut self, item: Option<Item<P>>) {
        if let Some(item) = &item {
            self.entries_by_label.remove(item.labels(), item.sequence());
            self.entries -= usize::from(item.entry().is_some());
        }
        self.removed.extend(item);
    }
}

impl<P: Protocol> Drop for ShardGuard<'_, P> {
    fn drop(&mut self) {
        self.store.memory.record(self.recorded, self.items.weight());
    }
}

impl<P: Protocol> Deref for ShardGuard<'_, P> {
    type Target = Shard<P>;

    fn deref(&self) -> &Shard<P> {
        self.shard
    }
}

impl<P: Protocol> DerefMut for ShardGuard<'_, P> {
    fn deref_mut(&mut self) -> &mut Shard<P> {
        self.shard
    }
}
