//! A shared value, and what has happened to it since it arrived.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use tokio::time::Instant;

use crate::freshness::{Freshness, Stage};
use crate::label::{Label, Sequence};
use crate::protocol::Protocol;
use crate::sync::atomic::{AtomicBool, AtomicU64};
use crate::sync::{Mutex, lock};

/// How long a decision to serve an entry with no refresh holds for other requests.
const DECISION_LIFE: Duration = Duration::from_millis(1);

pub(crate) struct Entry<P: Protocol> {
    pub key: P::Key,
    pub value: P::Value,
    /// The request's labels, then the response's tags.
    pub(super) labels: Box<[Label]>,
    /// The version of the tier's lease under which it was filled, or zero.
    pub(super) version: u64,
    /// When the call that brought it began.
    pub(super) sequence: Sequence,
    pub(super) freshness: Freshness,
    pub(super) history: History,
}

/// The part of an entry that changes.
pub(super) struct History {
    arrived: Instant,
    is_due: AtomicBool,
    is_soft_purged: AtomicBool,
    is_withdrawn: AtomicBool,
    was_read: AtomicBool,
    /// The age, in nanoseconds, at which it was last due and yet served with no new refresh.
    decided_at: AtomicU64,
    errors: Mutex<RefreshErrors>,
}

/// A way for a refresh to bring no new value.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum RefreshError {
    Failed,
    Rejected,
    /// The budget or the breaker refused it after the tier had been asked, or its body could not be kept.
    Refused,
}

#[derive(Clone, Copy, Default)]
pub(super) struct RefreshErrors {
    pub last: Option<RefreshError>,
    /// The age before which no refresh starts.
    pub retry_at: Duration,
    pub count: u32,
}

impl History {
    pub fn starting(arrived: Instant) -> Self {
        let [is_due, is_soft_purged, is_withdrawn, was_read] = [false; 4].map(AtomicBool::new);
        let (decided_at, errors) = (AtomicU64::new(u64::MAX), Mutex::default());
        Self { arrived, is_due, is_soft_purged, is_withdrawn, was_read, decided_at, errors }
    }
}

impl<P: Protocol> Entry<P> {
    #[inline]
    pub(super) fn age_at(&self, now: Instant) -> Duration {
        now.duration_since(self.history.arrived)
    }

    pub(super) fn arrived(&self) -> Instant {
        self.history.arrived
    }

    pub(super) fn age(&self) -> Duration {
        self.age_at(Instant::now())
    }

    pub(super) fn stage(&self, age: Duration) -> Stage {
        if self.history.is_withdrawn.load(Relaxed) {
            Stage::Expired
        } else {
            self.freshness.stage(age)
        }
    }

    /// When it is of no more use, if ever.
    pub(super) fn expiry(&self) -> Option<Instant> {
        self.history
            .arrived
            .checked_add(self.freshness.end())
            .filter(|_| !P::can_revalidate(&self.value))
    }

    /// The origin has rejected its refresh, so it is not served again, even in place of a failure.
    pub(super) fn withdraw(&self) {
        raise(&self.history.is_withdrawn);
    }

    /// Whether it wants a refresh. Once due, an entry stays so until it is replaced.
    #[inline]
    pub(super) fn is_due(&self) -> bool {
        self.history.is_due.load(Relaxed)
    }

    pub fn set_due(&self) {
        raise(&self.history.is_due);
    }

    /// Whether a soft purge has covered it.
    pub(super) fn is_soft_purged(&self) -> bool {
        self.history.is_soft_purged.load(Relaxed)
    }

    pub(super) fn set_soft_purged(&self) {
        raise(&self.history.is_soft_purged);
        self.set_due();
    }

    #[inline]
    pub(super) fn set_read(&self) {
        raise(&self.history.was_read);
    }

    /// Whether a request has found it since this was last asked.
    pub fn take_was_read(&self) -> bool {
        self.history.was_read.swap(false, Relaxed)
    }

    /// Notes that a request at `age` was served with no new refresh, since one is running or none
    /// may start. The requests of the next moment do the same without taking the write lock.
    pub(super) fn remember_decision(&self, age: Duration) {
        self.history.decided_at.store(age.as_nanos() as u64, Relaxed);
    }

    /// The instant of the decision itself is left out, so that none holds while a test's clock is
    /// paused.
    pub(super) fn decision_holds(&self, age: Duration) -> bool {
        let decided_at = Duration::from_nanos(self.history.decided_at.load(Relaxed));
        decided_at < age
            && age < decided_at + DECISION_LIFE
            && self.freshness.stage(decided_at) == self.stage(age)
    }

    /// `None` if it was never fresh. `random` is in `[0, 1)`.
    pub fn time_to_scheduled_refresh(&self, random: f64) -> Option<Duration> {
        Some(self.freshness.scheduled_refresh(random)?.saturating_sub(self.age()))
    }

    pub(super) fn refresh_errors(&self) -> RefreshErrors {
        *lock(&self.history.errors)
    }

    /// `pause` is given the number of errors in a row.
    pub(super) fn back_off(&self, error: RefreshError, pause: impl FnOnce(u32) -> Duration) {
        let mut errors = lock(&self.history.errors);
        let count = errors.count.saturating_add(1);
        let retry_at = self.age().saturating_add(pause(count));
        *errors = RefreshErrors { last: Some(error), retry_at, count };
    }
}

/// Reads first, because a write would take the cache line from every other thread.
#[inline]
fn raise(flag: &AtomicBool) {
    if !flag.load(Relaxed) {
        flag.store(true, Relaxed);
    }
}
