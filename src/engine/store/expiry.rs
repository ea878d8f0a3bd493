//! Releases what has expired, with no request to find it.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use tokio::runtime::Handle;
use tokio::task::{AbortHandle, yield_now};
use tokio::time::{Instant, sleep};

use super::Store;
use crate::protocol::Protocol;
use crate::sync::{Mutex, lock};

/// An expired item is left for this many seconds, since it tells its key's next call what is usual.
/// Sweeps are at least as far apart.
const GRACE: u64 = 10;
/// Sweeps of a large store are further apart, so that they look at no more items a second than this.
const ITEMS_PER_SECOND: u64 = 10_000;
/// A sweep that is this many seconds late was left on a runtime that has stopped.
const PATIENCE: u64 = 60;
/// A sweep looks at this many items before it lets other tasks run.
const BATCH: usize = 256;
const NEVER: u64 = u64::MAX;

/// Its times are whole seconds since `start`.
pub(super) struct Sweeper {
    start: Instant,
    next_sweep: AtomicU64,
    /// No sweep is to begin before this.
    rests_until: AtomicU64,
    task: Mutex<Option<AbortHandle>>,
}

impl Sweeper {
    pub fn new() -> Self {
        let (next_sweep, (rests_until, task)) = (NEVER.into(), Default::default());
        Self { start: Instant::now(), next_sweep, rests_until, task }
    }

    fn second_of(&self, moment: Instant) -> u64 {
        moment.duration_since(self.start).as_secs()
    }
}

impl Drop for Sweeper {
    fn drop(&mut self) {
        if let Ok(Some(task)) = self.task.get_mut() {
            task.abort();
        }
    }
}

impl<P: Protocol> Store<P> {
    /// Sees to it that a sweep follows `expiry`. `now` need only be recent.
    pub fn sweep_after(self: &Arc<Self>, expiry: Instant, now: Instant) {
        let sweeper = &self.sweeper;
        let at = (sweeper.second_of(expiry) + 1 + GRACE).max(sweeper.rests_until.load(Relaxed));
        let is_needed = || {
            let next = sweeper.next_sweep.load(Relaxed);
            at < next || next.saturating_add(PATIENCE) < sweeper.second_of(now)
        };
        // Shuttle's timers do not wait, so its models would never stop sweeping.
        if !is_needed() || cfg!(feature = "shuttle") {
            return;
        }
        let mut task = lock(&sweeper.task);
        if let (true, Ok(runtime)) = (is_needed(), Handle::try_current()) {
            sweeper.next_sweep.store(at, Relaxed);
            let pause = Duration::from_secs(at).saturating_sub(sweeper.start.elapsed());
            let store = Arc::downgrade(self);
            let sweep = runtime.spawn(async move {
                sleep(pause).await;
                if let Some(store) = store.upgrade() {
                    store.sweep().await;
                }
            });
            task.replace(sweep.abort_handle()).inspect(|later| later.abort());
        }
    }

    async fn sweep(self: Arc<Self>) {
        let (sweeper, now) = (&self.sweeper, Instant::now());
        let rest = GRACE.max(self.entries() as u64 / ITEMS_PER_SECOND);
        sweeper.rests_until.store(sweeper.second_of(now) + rest, Relaxed);
        // From here on an item that is stored asks for another sweep, which leaves this one running.
        {
            let mut task = lock(&sweeper.task);
            *task = None;
            sweeper.next_sweep.store(NEVER, Relaxed);
        }
        let mut next: Option<Instant> = None;
        for (index, shard) in self.shards.iter().enumerate() {
            let hashes = shard.read(|shard| shard.items.hashes());
            for batch in hashes.chunks(BATCH) {
                self.write_shard(index, |shard| {
                    for &hash in batch {
                        match shard.items.peek(hash).and_then(|item| item.expiry()) {
                            Some(expiry) if now.duration_since(expiry).as_secs() >= GRACE => {
                                shard.remove(hash, u64::MAX)
                            }
                            expiry => next = next.into_iter().chain(expiry).min(),
                        }
                    }
                });
                yield_now().await;
            }
        }
        next.inspect(|expiry| self.sweep_after(*expiry, now));
    }
}
