//! A lane is the calls of one route. Each has its own limit and queue, so none holds another up.

use std::time::Duration;

use tokio::time::Instant;

use super::limit::{Ending, Limit};
use super::queue::{OVERRUN, Queue};
use super::sample::SampleId;

/// A call is late once it has run this many times as long as the slowest of its route's recent calls.
const LATE_FACTOR: u32 = 4;

/// Which calls share a lane, among those of one guard.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Route {
    /// Those of one route pattern, gRPC method or `keyed` service, by its hash.
    Named(u64),
    /// Those for keys that have had a late call. They may hang too, so they get few permits.
    Hedges,
    Bypasses,
}

pub(super) enum Allowed {
    Adaptive(Box<Limit>),
    Fixed(usize),
}

pub(super) struct Lane<T> {
    pub allowed: Allowed,
    pub running: usize,
    pub queue: Queue<T>,
    /// How long a call may stay in the queue.
    pub max_wait: Duration,
    /// The longest latency of late. It fades with each faster call.
    slowest: Option<Duration>,
    /// The share of the latest calls that ended with all their callers gone.
    unwanted: f64,
}

impl<T> Lane<T> {
    pub fn new(allowed: Allowed, max_wait: Duration) -> Self {
        Self {
            allowed,
            running: 0,
            queue: Queue::default(),
            max_wait,
            slowest: None,
            unwanted: 0.0,
        }
    }

    pub fn is_full(&self) -> bool {
        self.running
            >= match &self.allowed {
                Allowed::Adaptive(limit) => limit.get(),
                Allowed::Fixed(limit) => *limit,
            }
    }

    /// Whether a new call may pass as far as this lane goes.
    pub fn is_open(&self) -> bool {
        !self.is_full() && self.queue.is_empty()
    }

    /// How long a call may run before it is late, if any has succeeded.
    pub fn late_after(&self) -> Option<Duration> {
        Some(self.slowest?.saturating_mul(LATE_FACTOR))
    }

    pub fn begin(&mut self, now: Instant) -> Option<SampleId> {
        self.running += 1;
        let (running, has_queue) = (self.running, !self.queue.is_empty());
        self.limit()?.begin(running, has_queue, now)
    }

    pub fn end(&mut self, sample: Option<SampleId>, ending: Ending, is_wanted: bool, now: Instant) {
        self.unwanted += (f64::from(!is_wanted) - self.unwanted) / self.running.max(16) as f64;
        self.running -= 1;
        if let Ending::Succeeded(latency) = ending {
            self.slowest = Some(latency).max(self.slowest.map(|slowest| slowest - slowest / 256));
        }
        let (running, is_overrun) = (self.running, self.is_overrun());
        self.limit()
            .into_iter()
            .for_each(|limit| limit.end(sample, ending, running, is_overrun, now));
    }

    /// Lets the limit of a full lane grow with time. Returns when to ask again.
    pub fn bear_silence(&mut self, now: Instant) -> Option<Instant> {
        let hung_after = self.late_after().unwrap_or_default().max(Duration::from_secs(1));
        self.is_full().then_some(())?;
        let is_overrun = self.is_overrun();
        Some(self.limit()?.bear_silence(hung_after, is_overrun, now))
    }

    /// Whether callers are giving up, in the queue or after it.
    fn is_overrun(&self) -> bool {
        self.queue.is_overrun() || self.unwanted > OVERRUN
    }

    pub fn limit(&mut self) -> Option<&mut Limit> {
        if let Allowed::Adaptive(limit) = &mut self.allowed { Some(limit) } else { None }
    }
}
