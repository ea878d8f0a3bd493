//! When an entry is fresh, due or stale: pure functions of its lifetime, its age and chance.

// Only HTTP with a shared tier uses all of this.
#![cfg_attr(not(all(feature = "http", feature = "tier")), allow(dead_code))]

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
pub struct Expiry {
    pub(crate) lifetime: Lifetime,
    pub(crate) stale_while_revalidate: Option<Duration>,
    pub(crate) stale_if_error: Option<Duration>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) enum Lifetime {
    /// The user's `ttl` applies.
    #[default]
    Usual,
    /// The thing is missing, so the user's `negative_ttl` applies.
    Negative,
    /// The response states its own, of which `spent` had passed when it arrived.
    Stated { total: Duration, spent: Duration },
    /// The response goes to the requests that wait for it, and is not stored.
    WaitersOnly,
}

impl Expiry {
    /// How long a missing thing is remembered where there is no `negative_ttl`, if it is much asked for.
    pub const BRIEF: Duration = Duration::from_secs(1);

    /// The expiry that a response has if its key is hot, where that differs from its own.
    pub fn if_hot(self, user: &Lifetimes) -> Option<Self> {
        let ttl = user
            .ttl
            .filter(|_| self.lifetime == Lifetime::Negative && user.negative_ttl.is_none())?;
        let (lifetime, none) = (
            Lifetime::Stated { total: ttl.min(Self::BRIEF), spent: Duration::ZERO },
            Some(Duration::ZERO),
        );
        Some(Self { lifetime, stale_while_revalidate: none, stale_if_error: none })
    }
}

/// How far an entry is through its life.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Stage {
    Fresh,
    /// Served while one call refreshes it.
    Stale,
    /// Served only in place of a call that has failed, is overdue, is queued or was refused.
    StaleIfError,
    Expired,
}

/// An entry's timetable, counted from the moment it was stored. The default has expired.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Freshness {
    /// No early refresh can start before this, so most hits need no random number.
    quiet_until: Duration,
    due_at: Duration,
    fresh_until: Duration,
    stale_until: Duration,
    if_error_until: Duration,
    /// XFetch's `delta * beta`.
    head_start: Duration,
    fill_time: Duration,
}

/// The most that chance multiplies the head start by: `-ln` of the smallest draw, 2^-53.
const LONGEST_HEAD_START: u32 = 37;

impl Freshness {
    /// `None` if neither the response nor the user gives a lifetime. `random` is in `[0, 1)`.
    pub fn new(expiry: Expiry, user: &Lifetimes, fill_time: Duration, random: f64) -> Option<Self> {
        let jitter = |lifetime| scale(lifetime, user.jitter * random);
        let from_ttl = |ttl: Duration| {
            let lifetime = ttl.saturating_add(jitter(ttl));
            (lifetime, Duration::ZERO, Duration::ZERO, ttl)
        };
        let (total, spent, brought_forward, usual_stale) = match expiry.lifetime {
            Lifetime::Usual => from_ttl(user.ttl?),
            Lifetime::Negative => from_ttl(user.negative_ttl?),
            // A stated lifetime cannot grow, so its jitter brings the refresh forward.
            Lifetime::Stated { total, spent } => {
                (total, spent, jitter(total.saturating_sub(spent)), Duration::ZERO)
            }
            Lifetime::WaitersOnly => return None,
        };
        let stale = expiry.stale_while_revalidate.or(user.stale_while_revalidate);
        let if_error = expiry.stale_if_error.or(user.stale_if_error);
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
            if_error_until: until(if_error.unwrap_or_default()),
            head_start,
            fill_time,
        })
    }

    /// Fixes the moment of its early refresh, at about where a busy entry's would fall by chance.
    pub fn without_chance(mut self) -> Self {
        let early = self.due_at.saturating_sub(self.head_start.saturating_mul(4));
        self.due_at = early.max(self.quiet_until);
        Self { quiet_until: self.due_at, head_start: Duration::ZERO, ..self }
    }

    /// Its fields in order, as the shared tier stores them.
    pub fn to_fields(self) -> [Duration; 7] {
        let Self { quiet_until, due_at, fresh_until, stale_until, if_error_until, .. } = self;
        [
            quiet_until,
            due_at,
            fresh_until,
            stale_until,
            if_error_until,
            self.head_start,
            self.fill_time,
        ]
    }

    pub fn from_fields(fields: [Duration; 7]) -> Self {
        let [quiet_until, due_at, fresh_until, stale_until, if_error_until, head_start, fill_time] =
            fields;
        Self {
            quiet_until,
            due_at,
            fresh_until,
            stale_until,
            if_error_until,
            head_start,
            fill_time,
        }
    }

    /// What is left of it at `age`.
    pub fn after(mut self, age: Duration) -> Self {
        let Self { quiet_until, due_at, fresh_until, stale_until, if_error_until, .. } = &mut self;
        for moment in [quiet_until, due_at, fresh_until, stale_until, if_error_until] {
            *moment = moment.saturating_sub(age);
        }
        self
    }

    /// Cuts it to the longest that this node would have given a response with `expiry`.
    pub fn within(mut self, expiry: Expiry, user: &Lifetimes) -> Self {
        let mut expiry = expiry.if_hot(user).unwrap_or(expiry);
        if let Lifetime::Stated { total, spent } = &mut expiry.lifetime {
            (*total, *spent) = (self.fresh_until.min(*total), Duration::ZERO);
        }
        let limit = Self::new(expiry, user, Duration::ZERO, 1.0).unwrap_or_default();
        for moment in [&mut self.quiet_until, &mut self.due_at, &mut self.fresh_until] {
            *moment = limit.fresh_until.min(*moment);
        }
        self.stale_until = self.stale_until.min(limit.stale_until);
        self.if_error_until = self.if_error_until.min(limit.if_error_until);
        self
    }

    /// How long it is fresh.
    pub fn fresh_for(&self) -> Duration {
        self.fresh_until
    }

    /// How long the call that brought it took.
    pub fn fill_time(&self) -> Duration {
        self.fill_time
    }

    /// The age from which it cannot be served at all.
    pub fn end(&self) -> Duration {
        self.stale_until.max(self.if_error_until)
    }

    pub fn stage(&self, age: Duration) -> Stage {
        if age < self.fresh_until {
            Stage::Fresh
        } else if age < self.stale_until {
            Stage::Stale
        } else if age < self.if_error_until {
            Stage::StaleIfError
        } else {
            Stage::Expired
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

#[cfg(test)]
mod tests {
    use super::Stage::*;
    use super::*;

    const fn secs(seconds: u64) -> Duration {
        Duration::from_secs(seconds)
    }

    fn of(lifetime: Lifetime) -> Option<Freshness> {
        let (ttl, stale_if_error) = (Some(secs(100)), Some(secs(300)));
        let user = Lifetimes { ttl, stale_if_error, ..Lifetimes::default() };
        Freshness::new(Expiry { lifetime, ..Expiry::default() }, &user, secs(1), 0.5)
    }

    #[test]
    fn jitter_stretches_the_ttl_and_both_windows_count_from_its_end() {
        let stages =
            [109, 110, 209, 210, 409, 410].map(|age| of(Lifetime::Usual).unwrap().stage(secs(age)));
        assert_eq!(stages, [Fresh, Stale, Stale, StaleIfError, StaleIfError, Expired]);
        assert!(of(Lifetime::Negative).or(of(Lifetime::WaitersOnly)).is_none());
    }

    #[test]
    fn jitter_brings_the_refresh_of_a_stated_lifetime_forward() {
        let it = of(Lifetime::Stated { total: secs(60), spent: secs(10) }).unwrap();
        assert_eq!([44, 45].map(|age| it.is_due(secs(age), || 0.0)), [false, true]);
        assert_eq!([24, 25].map(|age| it.is_due(secs(age), || 1.0 - 1e-15)), [false, true]);
        let received = Freshness::from_fields(it.after(secs(20)).to_fields()).after(secs(5));
        assert_eq!([24, 25].map(|age| received.stage(secs(age))), [Fresh, StaleIfError]);
    }
}
