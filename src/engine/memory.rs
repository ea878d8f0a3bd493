//! The one budget that stored entries and bodies being buffered draw on.

use std::hash::{Hash, Hasher};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use crate::sync::atomic::AtomicUsize;

#[derive(Clone, Copy, Debug)]
pub enum Capacity {
    Entries(usize),
    /// `total` bytes, of which the store leaves `headroom` to buffers.
    Bytes {
        total: usize,
        headroom: usize,
    },
}

impl Capacity {
    pub fn of_store(self) -> usize {
        match self {
            Self::Entries(entries) => entries,
            Self::Bytes { total, headroom } => total - headroom,
        }
    }

    pub fn weigh(self, bytes: impl FnOnce() -> usize) -> usize {
        match self {
            Self::Entries(_) => 1,
            Self::Bytes { .. } => bytes(),
        }
    }
}

pub(crate) struct Memory {
    used: AtomicUsize,
    limit: usize,
}

impl Memory {
    pub fn new(capacity: Capacity) -> Arc<Self> {
        let limit = match capacity {
            Capacity::Bytes { total, headroom: 1.. } => total,
            // With no buffers, the store's own eviction is the whole limit.
            _ => usize::MAX,
        };
        Arc::new(Self { used: AtomicUsize::new(0), limit })
    }

    pub fn used(&self) -> usize {
        self.used.load(Relaxed)
    }

    pub fn empty_charge(self: &Arc<Self>) -> Charge {
        Charge { memory: self.clone(), amount: 0 }
    }
}

/// A part of the budget, given back on drop.
pub(crate) struct Charge {
    memory: Arc<Memory>,
    amount: usize,
}

impl Charge {
    /// Raises the charge to `amount`, unless that would overdraw the budget.
    #[must_use]
    pub fn raise_to(&mut self, amount: usize) -> bool {
        let more = amount.saturating_sub(self.amount);
        let within = |used: usize| used.checked_add(more).filter(|&n| n <= self.memory.limit);
        let raised = more == 0 || self.memory.used.fetch_update(Relaxed, Relaxed, within).is_ok();
        if raised {
            self.amount += more;
        }
        raised
    }

    pub fn amount(&self) -> usize {
        self.amount
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.memory.used.fetch_sub(self.amount, Relaxed);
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
