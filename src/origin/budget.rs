//! The user's caps on concurrent calls and on calls per second.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use super::Quota;
use super::scheduler::{Caps, Scheduler};
use crate::error::{ConfigError, or_panic};

/// A hard cap on the calls that reach an origin. Below it, each route still finds its own limit.
///
/// When it is spent, the key with the most waiters goes first, refreshes are put off, and stale
/// values are served where allowed. Past the queue's bounds, requests are [`Shed`](crate::Shed).
/// Give clones to several layers, and they share it.
///
/// ```
/// use tower_stampede::{OriginBudget, StampedeGuardLayer};
///
/// let database = OriginBudget::builder().max_concurrent(20).per_second(500).build();
/// let guard = StampedeGuardLayer::http().budget(database.clone()).build();
/// ```
#[derive(Clone)]
pub struct OriginBudget(pub(super) Arc<Scheduler>);

/// Builds an [`OriginBudget`]. It needs `max_concurrent`, `per_second` or both.
#[derive(Clone)]
#[must_use = "a builder does nothing until `build` is called"]
pub struct OriginBudgetBuilder {
    caps: Caps,
    pub(crate) quota: Option<Arc<dyn Quota>>,
}

impl OriginBudgetBuilder {
    /// The most calls in progress at a time. A call counts until its body ends, or stalls. Event
    /// streams and upgrades stop counting at their heads.
    pub fn max_concurrent(mut self, calls: usize) -> Self {
        self.caps.max_concurrent = Some(calls);
        self
    }

    /// The most calls that start in any second. They are evenly paced.
    pub fn per_second(mut self, calls: u32) -> Self {
        self.caps.per_second = Some(calls);
        self
    }

    /// The most calls that wait for the budget, however many requests share each. Default 10,000.
    pub fn max_queue(mut self, calls: usize) -> Self {
        self.caps.max_queue = calls;
        self
    }

    /// The longest that a call waits for the budget. Default 5 s.
    pub fn max_wait(mut self, wait: Duration) -> Self {
        self.caps.max_wait = wait;
        self
    }

    /// Makes bypassed requests, such as writes, take their turn too. By default they go at once.
    pub fn count_bypassed(mut self) -> Self {
        self.caps.count_bypassed = true;
        self
    }

    /// Builds the budget.
    ///
    /// # Panics
    ///
    /// With the message of [`try_build`](Self::try_build), if an option is invalid.
    #[track_caller]
    pub fn build(self) -> OriginBudget {
        or_panic(self.try_build())
    }

    /// Builds the budget, or names the first invalid option.
    pub fn try_build(self) -> Result<OriginBudget, ConfigError> {
        match (self.caps.max_concurrent, self.caps.per_second) {
            (Some(0), _) => Err(ConfigError::new("max_concurrent", "it must be above zero")),
            (_, Some(0)) => Err(ConfigError::new("per_second", "it must be above zero")),
            (None, None) => {
                Err(ConfigError::new("budget", "it needs `max_concurrent`, `per_second` or both"))
            }
            _ => Ok(OriginBudget(Scheduler::new(self.caps, self.quota))),
        }
    }
}

impl OriginBudget {
    /// Starts a budget.
    pub fn builder() -> OriginBudgetBuilder {
        let caps = Caps {
            max_concurrent: None,
            per_second: None,
            max_queue: 10_000,
            max_wait: Duration::from_secs(5),
            count_bypassed: false,
        };
        OriginBudgetBuilder { caps, quota: None }
    }
}

impl fmt::Debug for OriginBudgetBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("OriginBudgetBuilder").field(&self.caps).finish()
    }
}

impl fmt::Debug for OriginBudget {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("OriginBudget").field(&self.0.caps).finish()
    }
}
