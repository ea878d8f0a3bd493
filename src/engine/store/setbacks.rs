//! The keys whose calls have lately failed or found nothing.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use crate::protocol::Protocol;

/// A setback that has been over for this long says nothing of the next call.
const MEMORY: Duration = Duration::from_secs(1);
const SLOTS: usize = 64;

/// A failure that a key's callers get for a while, in place of a call.
pub(in crate::engine) struct Setback<P: Protocol> {
    pub failure: Arc<P::Failure>,
    /// How many calls in a row have failed.
    pub count: u32,
    pub at: Instant,
    pub pause: Duration,
}

impl<P: Protocol> Setback<P> {
    pub(super) fn expiry(&self) -> Option<Instant> {
        self.at.checked_add(self.pause)
    }

    pub(super) fn recent_count(&self) -> u32 {
        if self.at.elapsed().saturating_sub(self.pause) < MEMORY { self.count } else { 0 }
    }
}

/// A key's first setback is noted here and not in the store, so that a crawl of keys that each fail
/// once takes no memory. Keys with one slot displace each other, which costs a call.
pub(in crate::engine) struct FirstSetbacks {
    /// A part of each key's hash, and the millisecond since `start` of its setback.
    slots: [(u32, u32); SLOTS],
    start: Instant,
}

impl FirstSetbacks {
    pub(super) fn new() -> Self {
        Self { slots: [(0, 0); SLOTS], start: Instant::now() }
    }

    pub fn has(&self, key: u64) -> bool {
        let (hash, at) = self.slots[key as usize % SLOTS];
        hash == key as u32 && u128::from(self.now().wrapping_sub(at)) < MEMORY.as_millis()
    }

    /// Notes how a key's latest call ended.
    pub fn note(&mut self, key: u64, is_setback: bool) {
        let index = key as usize % SLOTS;
        if is_setback {
            self.slots[index] = (key as u32, self.now());
        } else if self.slots[index].0 == key as u32 {
            self.slots[index] = (0, 0);
        }
    }

    fn now(&self) -> u32 {
        self.start.elapsed().as_millis() as u32
    }
}
