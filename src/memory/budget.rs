//! The one budget that the entries of all shards, and the bodies outside them, draw on.

use std::hash::{Hash, Hasher};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use crate::sync::atomic::AtomicUsize;

/// The size of a store.
#[derive(Clone, Copy, Debug)]
pub enum Capacity {
    Entries(usize),
    /// `total` bytes, of which the store leaves `headroom` to bodies that are being buffered.
    Bytes {
        total: usize,
        headroom: usize,
    },
}

impl Capacity {
    pub(crate) const DEFAULT_BYTES: usize = 256 << 20;
}

/// Its amounts are weights: bytes, or where the capacity counts entries, one for each.
pub(crate) struct Memory {
    pub counts_bytes: bool,
    /// The most that entries and markers may weigh.
    pub store_limit: usize,
    total_limit: usize,
    stored: AtomicUsize,
    buffered: AtomicUsize,
    /// The part of `buffered` that is bodies whose entries have gone, which no rule can make smaller.
    pinned: AtomicUsize,
    /// Evicts entries until the budget holds.
    evict: Box<dyn Fn() + Send + Sync>,
}

impl Memory {
    pub fn new(capacity: Capacity, evict: Box<dyn Fn() + Send + Sync>) -> Self {
        let (counts_bytes, total_limit, headroom) = match capacity {
            Capacity::Entries(entries) => (false, entries, 0),
            Capacity::Bytes { total, headroom } => (true, total, headroom),
        };
        let (store_limit, (stored, buffered, pinned)) =
            (total_limit - headroom, Default::default());
        Self { counts_bytes, store_limit, total_limit, stored, buffered, pinned, evict }
    }

    pub fn used(&self) -> usize {
        self.stored.load(Relaxed) + self.buffered.load(Relaxed)
    }

    /// Whether the store would be too heavy if a shard's weight went from `before` to `after`.
    pub fn is_exceeded_by(&self, before: usize, after: usize) -> bool {
        let stored = (self.stored.load(Relaxed) + after).saturating_sub(before);
        let buffered = self.buffered.load(Relaxed).min(self.buffer_limit());
        stored > self.store_limit || stored + buffered > self.total_limit
    }

    pub fn record(&self, before: usize, after: usize) {
        // A full store mostly swaps like for like, and threads then share no write.
        if before != after {
            self.stored.fetch_add(after.wrapping_sub(before), Relaxed);
        }
    }

    /// The store keeps the last quarter, whatever buffers hold.
    fn buffer_limit(&self) -> usize {
        self.total_limit - self.total_limit / 4
    }
}

/// A buffer's part of the budget, given back on drop.
#[expect(missing_debug_implementations, reason = "unnameable by users")]
pub struct Charge {
    memory: Arc<Memory>,
    amount: usize,
    is_pinned: bool,
}

impl Charge {
    /// A buffer this small is never short of room, so that small pages go on when memory is spent.
    pub(crate) const SMALL: usize = 16 << 10;

    pub(crate) fn new(memory: &Arc<Memory>) -> Self {
        Self { memory: memory.clone(), amount: 0, is_pinned: false }
    }

    /// An empty charge on the same budget.
    pub(crate) fn another(&self) -> Self {
        Self::new(&self.memory)
    }

    /// It cannot fail, since the bytes are there already. What a buffer can choose is to stop growing.
    pub(crate) fn set(&mut self, amount: usize) {
        let before = std::mem::replace(&mut self.amount, amount);
        if before != amount {
            self.memory.buffered.fetch_add(amount.wrapping_sub(before), Relaxed);
        }
    }

    /// Charges, for good, for a body that only its readers still hold.
    pub(crate) fn pin(&mut self, amount: usize) {
        self.set(amount);
        self.is_pinned = true;
        self.memory.pinned.fetch_add(amount, Relaxed);
    }

    /// Evicts entries in favour of buffers, if that is due. No lock may be held.
    pub(crate) fn make_room(&self) {
        if self.memory.is_exceeded_by(0, 0) {
            (self.memory.evict)();
        }
    }

    /// Whether there is memory to spare for bytes that no reader has asked for yet.
    pub(crate) fn is_ample(&self) -> bool {
        self.memory.buffered.load(Relaxed) <= self.memory.total_limit / 4
    }

    /// Whether the buffer may go on growing. It must leave as much free as it holds, so the largest
    /// stop first and there is room for a smaller one (Choudhury and Hahne's dynamic threshold).
    pub(crate) fn has_room(&self) -> bool {
        let Self { memory, amount, .. } = self;
        let pinned = memory.pinned.load(Relaxed);
        // Pinned bodies leave a little room, or they would keep all new entries out of the store.
        let room = memory.buffer_limit().saturating_sub(pinned).max(memory.total_limit / 32);
        *amount <= Self::SMALL.max(memory.total_limit / 1024)
            || memory.buffered.load(Relaxed).saturating_sub(pinned) + amount <= room
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        if self.is_pinned {
            self.memory.pinned.fetch_sub(self.amount, Relaxed);
        }
        self.set(0);
    }
}

/// Estimates the bytes that a key of any type holds by those that it hashes.
pub(crate) fn key_size(key: &impl Hash) -> usize {
    struct Counter(usize);

    impl Hasher for Counter {
        fn write(&mut self, bytes: &[u8]) {
            self.0 += bytes.len();
        }

        fn finish(&self) -> u64 {
            self.0 as u64
        }
    }

    let mut counter = Counter(0);
    key.hash(&mut counter);
    counter.0
}
