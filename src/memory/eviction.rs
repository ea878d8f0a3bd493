//! A map from hashes that can say what to evict next, by S3-FIFO (Yang and others, 2023).
//!
//! A new item is on probation, and is evicted soon unless it is read. So a scan of keys that are
//! each asked for once leaves the hot ones in place. The table has no capacity of its own, because
//! all shards draw on one budget.

use std::collections::VecDeque;
use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::Relaxed;

use nohash_hasher::IntMap;

/// Items on probation are evicted first while they make up over one part in this many.
const PROBATION_SHARE: usize = 32;
/// An item that is no longer read survives at most this many rounds of the main queue.
const MOST_READS: u8 = 3;

/// Its hashes must come from a hasher with a secret seed, since it uses them as they are.
pub(crate) struct Table<T> {
    slots: IntMap<u64, Slot<T>>,
    /// The main queue and that of probation. They hold each item's hash and id, and so may hold
    /// items that have since been removed.
    queues: [VecDeque<(u64, u32)>; 2],
    weights: [usize; 2],
    /// Fingerprints of items that failed probation. One that comes back joins the main queue, and
    /// so does every item until the first eviction, before which this is empty.
    ghosts: Vec<u16>,
    last_id: u32,
}

struct Slot<T> {
    item: T,
    weight: usize,
    id: u32,
    reads: AtomicU8,
    is_on_probation: bool,
}

impl<T> Table<T> {
    /// The bytes that the table takes for an item, when both its map and its queue have just doubled.
    pub const OVERHEAD: usize = 5 * (size_of::<(u64, Slot<T>)>() + size_of::<(u64, u32)>()) / 2;

    pub fn new() -> Self {
        let (slots, queues, weights, ghosts, last_id) = Default::default();
        Self { slots, queues, weights, ghosts, last_id }
    }

    pub fn weight(&self) -> usize {
        self.weights.iter().sum()
    }

    /// Finds an item for a request, which counts against its eviction.
    #[inline]
    pub fn get(&self, hash: u64) -> Option<&T> {
        let slot = self.slots.get(&hash)?;
        let reads = slot.reads.load(Relaxed);
        if reads < MOST_READS {
            slot.reads.store(reads + 1, Relaxed);
        }
        Some(&slot.item)
    }

    pub fn peek(&self, hash: u64) -> Option<&T> {
        self.slots.get(&hash).map(|slot| &slot.item)
    }

    /// Returns the item that it replaces, whose place in its queue it keeps.
    pub fn insert(&mut self, hash: u64, item: T, weight: usize) -> Option<T> {
        if let Some(slot) = self.slots.get_mut(&hash) {
            let queue_weight = &mut self.weights[usize::from(slot.is_on_probation)];
            *queue_weight = *queue_weight - std::mem::replace(&mut slot.weight, weight) + weight;
            return Some(std::mem::replace(&mut slot.item, item));
        }
        let is_on_probation = self.ghost(hash).is_some_and(|ghost| *ghost != fingerprint(hash));
        self.last_id = self.last_id.wrapping_add(1);
        let (id, reads) = (self.last_id, AtomicU8::new(0));
        self.slots.insert(hash, Slot { item, weight, id, reads, is_on_probation });
        self.weights[usize::from(is_on_probation)] += weight;
        let queue = &mut self.queues[usize::from(is_on_probation)];
        queue.push_back((hash, id));
        if queue.len() > 2 * self.slots.len() {
            queue.retain(|(hash, id)| self.slots.get(hash).is_some_and(|slot| slot.id == *id));
        }
        None
    }

    pub fn remove(&mut self, hash: u64) -> Option<T> {
        let slot = self.slots.remove(&hash)?;
        self.weights[usize::from(slot.is_on_probation)] -= slot.weight;
        Some(slot.item)
    }

    /// Removes the item that is least likely to be read again.
    pub fn evict(&mut self) -> Option<T> {
        loop {
            let from_probation = self.weights[1] > self.weight() / PROBATION_SHARE;
            let (hash, id) = self.queues[usize::from(from_probation)].pop_front()?;
            let Some(slot) = self.slots.get_mut(&hash).filter(|slot| slot.id == id) else {
                continue;
            };
            let reads = slot.reads.get_mut();
            if *reads == 0 {
                self.remember(hash, from_probation);
                return self.remove(hash);
            }
            *reads -= 1;
            if std::mem::take(&mut slot.is_on_probation) {
                self.weights = [self.weights[0] + slot.weight, self.weights[1] - slot.weight];
            }
            self.queues[0].push_back((hash, id));
        }
    }

    pub fn hashes(&self) -> Vec<u64> {
        self.slots.keys().copied().collect()
    }

    pub fn into_items(self) -> impl ExactSizeIterator<Item = T> {
        self.slots.into_values().map(|slot| slot.item)
    }

    fn remember(&mut self, hash: u64, failed_probation: bool) {
        if self.ghosts.len() <= self.slots.len() / 2 {
            self.ghosts = vec![0; self.slots.len()];
        }
        if let Some(ghost) = self.ghost(hash).filter(|_| failed_probation) {
            *ghost = fingerprint(hash);
        }
    }

    fn ghost(&mut self, hash: u64) -> Option<&mut u16> {
        let index = (hash as usize).checked_rem(self.ghosts.len())?;
        self.ghosts.get_mut(index)
    }
}

fn fingerprint(hash: u64) -> u16 {
    (hash >> 48) as u16 | 1
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn items_that_are_read_outlast_a_scan_and_removed_ones_leave_no_trace() {
        let hasher = ahash::RandomState::with_seeds(1, 2, 3, 4);
        let mut table = Table::new();
        for key in 0..10_000 {
            if table.weight() == 100 {
                assert!(table.evict().is_some_and(|evicted| evicted >= 10));
            }
            table.insert(hasher.hash_one(key), key, 1);
            assert!(table.get(hasher.hash_one(key % 10)).is_some());
        }
        for key in 10_000..20_000 {
            table.insert(hasher.hash_one(key), key, 1);
            table.remove(hasher.hash_one(key));
        }
        assert!(table.queues.iter().all(|queue| queue.len() <= 202));
        assert_eq!(std::iter::from_fn(|| table.evict()).count(), 100);
    }
}
