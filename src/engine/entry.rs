//! A shared value and what has happened to it since it arrived.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use tokio::time::Instant;

use super::freshness::{Freshness, Phase, Timetable};
use super::{Label, Protocol, Ticket};
use crate::origin::Backoff;
use crate::sync::atomic::{AtomicBool, AtomicU64};
use crate::sync::{Mutex, lock};

/// How long one request's finding that a due entry can have no refresh holds for others.
const LULL: Duration = Duration::from_millis(1);

pub(crate) struct Entry<P: Protocol> {
    pub key: P::Key,
    pub value: P::Value,
    /// The request's labels, then the response's tags.
    pub labels: Box<[Label]>,
    /// That of the fleet's lease under which it was filled, or zero.
    pub version: u64,
    pub(super) ticket: Ticket,
    pub(super) freshness: Freshness,
    arrived: Instant,
    due: AtomicBool,
    /// Its age, in nanoseconds, when the last lull began.
    lull: AtomicU64,
    outdated: AtomicBool,
    was_read: AtomicBool,
    setbacks: Mutex<Setbacks>,
}

/// A way for a refresh to bring no new value.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Setback {
    Failed,
    Rejected,
    /// The gate was shut.
    PutOff,
}

#[derive(Clone, Copy, Default)]
pub(super) struct Setbacks {
    pub last: Option<Setback>,
    /// The age before which no refresh starts.
    pub retry_at: Duration,
    count: u32,
}

impl<P: Protocol> Entry<P> {
    pub(super) fn new(
        key: P::Key,
        value: P::Value,
        labels: Box<[Label]>,
        ticket: Ticket,
        freshness: Freshness,
        arrived: Instant,
        version: u64,
    ) -> Self {
        Self {
            key,
            value,
            labels,
            version,
            ticket,
            freshness,
            arrived,
            due: AtomicBool::new(false),
            lull: AtomicU64::new(u64::MAX),
            outdated: AtomicBool::new(false),
            was_read: AtomicBool::new(false),
            setbacks: Mutex::default(),
        }
    }

    pub fn age(&self) -> Duration {
        self.age_at(Instant::now())
    }

    #[inline]
    pub(super) fn age_at(&self, now: Instant) -> Duration {
        now.duration_since(self.arrived)
    }

    /// Once due, an entry stays so until it is replaced.
    #[inline]
    pub(super) fn is_due(&self) -> bool {
        self.due.load(Relaxed)
    }

    pub fn set_due(&self) {
        if !self.is_due() {
            self.due.store(true, Relaxed);
        }
    }

    /// Spares the requests of the next moment the ledger's lock: at `age` the entry was served
    /// with no refresh, since one is running or none may start.
    pub(super) fn begin_lull(&self, age: Duration) {
        self.lull.store(age.as_nanos() as u64, Relaxed);
    }

    /// A lull leaves out its first instant, so that there is none while a test's clock is paused.
    #[inline]
    pub(super) fn is_in_lull(&self, age: Duration) -> bool {
        let began = Duration::from_nanos(self.lull.load(Relaxed));
        began < age
            && age < began + LULL
            && self.freshness.phase(began) == self.freshness.phase(age)
    }

    #[inline]
    pub(super) fn set_read(&self) {
        if !self.was_read.load(Relaxed) {
            self.was_read.store(true, Relaxed);
        }
    }

    /// Whether a request has found it since this was last asked.
    pub fn take_was_read(&self) -> bool {
        self.was_read.swap(false, Relaxed)
    }

    pub fn was_ever_fresh(&self) -> bool {
        self.freshness.phase(Duration::ZERO) == Phase::Fresh
    }

    /// Its timetable from now on, and how long it can still be served.
    pub fn timetable(&self) -> (Timetable, Duration) {
        self.freshness.timetable(self.age())
    }

    /// `None` if it was never fresh. `random` is in `[0, 1)`.
    pub fn time_to_scheduled_refresh(&self, random: f64) -> Option<Duration> {
        Some(self.freshness.scheduled_refresh(random)?.saturating_sub(self.age()))
    }

    pub(super) fn is_outdated(&self) -> bool {
        self.outdated.load(Relaxed)
    }

    pub(super) fn set_outdated(&self) {
        self.outdated.store(true, Relaxed);
        self.set_due();
    }

    pub(super) fn setbacks(&self) -> Setbacks {
        *lock(&self.setbacks)
    }

    pub(super) fn back_off(&self, setback: Setback, backoff: Backoff, random: f64) {
        let mut setbacks = lock(&self.setbacks);
        let count = setbacks.count.saturating_add(1);
        let retry_at = self.age().saturating_add(backoff.pause(count, random));
        *setbacks = Setbacks { last: Some(setback), retry_at, count };
    }
}
