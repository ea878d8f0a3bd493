use std::collections::BTreeMap;
use std::sync::atomic::Ordering::Relaxed;

use super::{Cause, Count, Observer, Reason};
use crate::origin::CircuitState;

/// What a guard has done since it was built, and its state now.
///
/// Each request is in exactly one of the first eight fields, from when it is answered. Requests
/// sent by warming are in none.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Stats {
    /// Requests answered by a fresh entry.
    pub hits: u64,
    /// Requests answered by a stale entry, during its refresh or in place of a failure.
    pub stale_hits: u64,
    /// Requests answered by what another node had fetched.
    pub shared_tier_hits: u64,
    /// Requests that shared the result of another's call, good or bad.
    pub collapsed: u64,
    /// Requests that made their own call.
    pub misses: u64,
    /// Requests that a limit or the breaker turned away.
    pub shed: u64,
    /// Requests whose callers left while they waited.
    pub cancelled: u64,
    /// Requests that went round the guard, by their reason.
    pub bypasses: BTreeMap<Reason, u64>,

    /// Calls to the inner service, apart from bypasses.
    pub origin_calls: u64,
    /// Those of them that no request waited for, by their cause.
    pub refreshes: Refreshes,
    /// Shared calls that failed or panicked.
    pub failures: u64,
    /// Entries and markers that were removed to make room.
    pub evictions: u64,
    /// Records in the shared tier that were corrupt, foreign or of a newer format.
    pub unreadable_records: u64,

    /// Responses in the store.
    pub entries: usize,
    /// The memory that entries and bodies being read take, unless `capacity` counts entries.
    pub bytes: Option<usize>,
    /// Calls to the inner service that are running, apart from bypasses.
    pub fills_in_flight: usize,
    /// Calls that wait for their turn at the origin.
    pub fills_queued: usize,
    /// The calls that may run at once on the route with the lowest limit, unless limits are off.
    pub origin_limit: Option<usize>,
    /// The most requests that have waited for one call at one time.
    pub largest_herd: usize,
    /// Whether the shared tier is in use, if there is one.
    pub is_shared_tier_up: Option<bool>,
    /// The state of the circuit breaker, if there is one.
    pub circuit: Option<CircuitState>,
}

/// Calls that no request waited for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Refreshes {
    /// Of an entry that was still fresh.
    pub early: u64,
    /// Of an entry past its lifetime.
    pub stale: u64,
    /// After a soft invalidation.
    pub invalidated: u64,
    /// By `warm` or `keep_warm`.
    pub warming: u64,
}

impl Stats {
    /// All requests.
    pub fn requests(&self) -> u64 {
        self.spared()
            + self.misses
            + self.shed
            + self.cancelled
            + self.bypasses.values().sum::<u64>()
    }

    /// The share of guarded, answered requests that made no call of their own. 0 before any.
    pub fn hit_ratio(&self) -> f64 {
        self.spared() as f64 / (self.spared() + self.misses).max(1) as f64
    }

    /// How many more calls the origin would have had without the guard.
    pub fn origin_calls_saved(&self) -> u64 {
        (self.spared() + self.misses + self.shed + self.cancelled).saturating_sub(self.origin_calls)
    }

    fn spared(&self) -> u64 {
        self.hits + self.stale_hits + self.shared_tier_hits + self.collapsed
    }
}

impl Observer {
    /// All but the state of the store, the tier and the breaker.
    pub fn snapshot(&self) -> Stats {
        let ended = self.total(Count::OriginCallEnded);
        let bypasses =
            Reason::ALL.iter().map(|&reason| (reason, self.total(Count::Bypass(reason))));
        Stats {
            hits: self.total(Count::Hit),
            stale_hits: self.total(Count::StaleHit),
            shared_tier_hits: self.total(Count::SharedTierHit),
            collapsed: self.total(Count::Collapsed),
            misses: self.total(Count::Miss),
            shed: self.total(Count::Shed),
            cancelled: self.total(Count::Cancelled),
            bypasses: bypasses.filter(|(_, count)| *count > 0).collect(),
            origin_calls: self.total(Count::OriginCall),
            refreshes: Refreshes {
                early: self.total(Count::Refresh(Cause::Early)),
                stale: self.total(Count::Refresh(Cause::Stale)),
                invalidated: self.total(Count::Refresh(Cause::Invalidated)),
                warming: self.total(Count::Refresh(Cause::Warming)),
            },
            failures: self.total(Count::Failure),
            evictions: self.total(Count::Eviction),
            unreadable_records: self.total(Count::UnreadableRecord),
            fills_in_flight: self.total(Count::OriginCall).saturating_sub(ended) as usize,
            fills_queued: self.queued.get(),
            largest_herd: self.largest_herd.load(Relaxed),
            ..Stats::default()
        }
    }
}
