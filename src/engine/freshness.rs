//! When an entry is fresh, due or stale: pure functions of its terms, its age and chance.

use std::time::Duration;

/// The user's options on how long responses live.
#[derive(Clone, Copy, Debug)]
pub struct Lifetimes {
    pub ttl: Option<Duration>,
    pub negative_ttl: Option<Duration>,
    pub jitter: f64,
    pub early_refresh: f64,
    pub stale_while_revalidate: Option<Duration>,
    pub stale_if_error: Option<Duration>,
}

impl Default for Lifetimes {
    fn default() -> Self {
        Self {
            ttl: None,
            negative_ttl: None,
            jitter: 0.2,
            early_refresh: 1.0,
            stale_while_revalidate: None,
            stale_if_error: None,
        }
    }
}

/// What a response says of its own life. It outranks [`Lifetimes`].
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Terms {
    pub lifetime: Lifetime,
    pub stale_while_revalidate: Option<Duration>,
    pub stale_if_error: Option<Duration>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) enum Lifetime {
    /// The user's `ttl`.
    #[default]
    Usual,
    /// The user's `negative_ttl`.
    Negative,
    /// The response's own, of which `spent` had passed when it arrived.
    Stated { total: Duration, spent: Duration },
    /// For those who wait for it now, and nobody later.
    Momentary,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Phase {
    Fresh,
    /// Served while one call refreshes it.
    Stale,
    /// Served only in place of a failure.
    Reserve,
    Expired,
}

/// An entry's timetable, counted from the moment it was stored. The default has expired.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Freshness {
    /// No draw can call for a refresh before this, so most hits draw nothing.
    quiet_until: Duration,
    due_at: Duration,
    fresh_until: Duration,
    stale_until: Duration,
    reserve_until: Duration,
    /// XFetch's `delta * beta`.
    head_start: Duration,
    fill_time: Duration,
}

/// A [`Freshness`] as it travels: its fields in order, in milliseconds.
pub(crate) type Timetable = [u64; 7];

/// `-ln` of the smallest draw, 2^-53.
const LONGEST_HEAD_START: u32 = 37;

impl Freshness {
    /// `None` if neither the response nor the user gives a lifetime. `random` is in `[0, 1)`.
    pub fn new(terms: Terms, user: &Lifetimes, fill_time: Duration, random: f64) -> Option<Self> {
        let jitter = |lifetime| scale(lifetime, user.jitter * random);
        let from_ttl = |ttl: Duration| {
            let lifetime = ttl.saturating_add(jitter(ttl));
            (lifetime, Duration::ZERO, Duration::ZERO, ttl)
        };
        let (total, spent, brought_forward, usual_stale) = match terms.lifetime {
            Lifetime::Usual => from_ttl(user.ttl?),
            Lifetime::Negative => from_ttl(user.negative_ttl?),
            // A stated lifetime cannot grow, so its jitter brings the refresh forward.
            Lifetime::Stated { total, spent } => {
                (total, spent, jitter(total.saturating_sub(spent)), Duration::ZERO)
            }
            Lifetime::Momentary => return None,
        };
        let stale = terms.stale_while_revalidate.or(user.stale_while_revalidate);
        let reserve = terms.stale_if_error.or(user.stale_if_error);
        let until = |grace| total.saturating_add(grace).saturating_sub(spent);

        let fresh_until = until(Duration::ZERO);
        let due_at = fresh_until.saturating_sub(brought_forward);
        let head_start = scale(fill_time, user.early_refresh);
        let earliest = due_at.saturating_sub(head_start.saturating_mul(LONGEST_HEAD_START));
        Some(Self {
            quiet_until: earliest.max(fresh_until / 2).min(due_at),
            due_at,
            fresh_until,
            stale_until: until(stale.unwrap_or(usual_stale)),
            reserve_until: until(reserve.unwrap_or_default()),
            head_start,
            fill_time,
        })
    }

    /// Its timetable from `age` on, and how long from then it can be served at all.
    pub fn timetable(&self, age: Duration) -> (Timetable, Duration) {
        let it = self.after(age);
        let fields = [
            it.quiet_until,
            it.due_at,
            it.fresh_until,
            it.stale_until,
            it.reserve_until,
            it.head_start,
            it.fill_time,
        ];
        (
            fields.map(|field| field.as_millis().try_into().unwrap_or(u64::MAX)),
            it.stale_until.max(it.reserve_until),
        )
    }

    /// What is left of `timetable` after `age`.
    pub fn from_timetable(timetable: Timetable, age: Duration) -> Self {
        let [quiet_until, due_at, fresh_until, stale_until, reserve_until, head_start, fill_time] =
            timetable.map(Duration::from_millis);
        Self { quiet_until, due_at, fresh_until, stale_until, reserve_until, head_start, fill_time }
            .after(age)
    }

    fn after(mut self, age: Duration) -> Self {
        for moment in [
            &mut self.quiet_until,
            &mut self.due_at,
            &mut self.fresh_until,
            &mut self.stale_until,
            &mut self.reserve_until,
        ] {
            *moment = moment.saturating_sub(age);
        }
        self
    }

    pub fn phase(&self, age: Duration) -> Phase {
        if age < self.fresh_until {
            Phase::Fresh
        } else if age < self.stale_until {
            Phase::Stale
        } else if age < self.reserve_until {
            Phase::Reserve
        } else {
            Phase::Expired
        }
    }

    /// The age at which a schedule refreshes: early enough for a call twice as slow as the last,
    /// and for a retry. `None` if the entry was never fresh.
    pub fn scheduled_refresh(&self, random: f64) -> Option<Duration> {
        let margin = scale(self.fresh_until, 0.05 * (1.0 + random));
        let early = self
            .fresh_until
            .saturating_sub(margin)
            .saturating_sub(self.fill_time.saturating_mul(2));
        (!self.fresh_until.is_zero()).then(|| early.min(self.due_at).max(self.fresh_until / 2))
    }

    /// Whether a request at `age` should start a refresh. This is XFetch: the chance grows
    /// exponentially towards expiry, so the busier and slower the key, the earlier it refreshes.
    #[inline]
    pub fn is_due(&self, age: Duration, random: impl FnOnce() -> f64) -> bool {
        age >= self.quiet_until && {
            let left = self.due_at.saturating_sub(age).as_secs_f64();
            self.head_start.as_secs_f64() * -(1.0 - random()).ln() >= left
        }
    }
}

fn scale(duration: Duration, factor: f64) -> Duration {
    Duration::try_from_secs_f64(duration.as_secs_f64() * factor).unwrap_or(Duration::MAX)
}
