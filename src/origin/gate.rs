//! What a call passes on its way to the origin: the breaker, then its lane and the budget.

use std::error::Error;
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::oneshot;

use super::breaker::BreakerPermit;
use super::scheduler::{Caps, LaneId, Place, Scheduler, Slot};
use super::{BodyPermit, Breaker, OriginBudget, Route};

/// The error of a request that was turned away to protect the origin.
///
/// HTTP answers it with 503 and `Retry-After`, and gRPC with `UNAVAILABLE`. From `keyed` it is
/// reached through [`Error::downcast_ref`](crate::Error::downcast_ref).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Shed {
    is_circuit_open: bool,
    retry_after: Duration,
}

impl Shed {
    /// Whether the circuit breaker turned it away, and not a limit on calls.
    pub fn is_circuit_open(&self) -> bool {
        self.is_circuit_open
    }

    /// When to try again. It differs from request to request, so that they do not return together.
    pub fn retry_after(&self) -> Duration {
        self.retry_after
    }
}

impl fmt::Display for Shed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if self.is_circuit_open {
            "the circuit breaker is open"
        } else {
            "the origin budget is spent"
        })
    }
}

impl Error for Shed {}

/// Why a call may not go, for all who wait for it.
#[derive(Clone, Copy)]
pub(crate) enum Refusal {
    BudgetSpent,
    CircuitOpen,
}

/// It knows keys by their hashes.
pub(crate) struct Gate {
    scheduler: Arc<Scheduler>,
    pub breaker: Option<Arc<Breaker>>,
    /// Whether each route has a limit that finds its own level.
    pub is_adaptive: bool,
    /// How long a call waits in a queue, where no budget says.
    pub max_wait: Duration,
    /// Tells its lanes from those of other guards with the same budget.
    id: u64,
}

/// The right to call the origin, held for as long as the call.
pub(crate) struct OriginPermit {
    route: Route,
    /// While nothing is near a limit, a call takes its slot only when it first has to wait. Those
    /// that end at once then write to nothing that threads share.
    slot: Option<Box<Slot>>,
    _breaker: Option<BreakerPermit>,
}

pub(crate) enum Admission<'a> {
    Now(OriginPermit),
    Queued(Place, QueuedCall<'a>),
}

/// A call that waits for its turn.
pub(crate) struct QueuedCall<'a> {
    gate: &'a Gate,
    route: Route,
    key: Option<u64>,
    slot: oneshot::Receiver<Slot>,
}

impl Gate {
    pub fn new(max_wait: Duration) -> Self {
        let (max_concurrent, per_second, count_bypassed) = Default::default();
        let caps =
            Caps { max_concurrent, per_second, max_queue: usize::MAX, max_wait, count_bypassed };
        Self {
            scheduler: Scheduler::new(caps, None),
            breaker: None,
            is_adaptive: true,
            max_wait,
            id: rand::random(),
        }
    }

    pub fn set_budget(&mut self, budget: OriginBudget) {
        self.scheduler = budget.0;
    }

    /// Tells its permits from those of gates that do not share its budget.
    pub fn budget_id(&self) -> usize {
        Arc::as_ptr(&self.scheduler).addr()
    }

    #[inline]
    pub fn counts_bypassed(&self) -> bool {
        self.scheduler.caps.count_bypassed
    }

    /// The lowest limit that a route has now.
    pub fn limit(&self) -> Option<usize> {
        self.is_adaptive.then(|| self.scheduler.lowest_limit(self.id))
    }

    /// How long a call of `route` may run before it is far past what is usual, if that is known.
    pub fn late_after(&self, route: Route) -> Option<Duration> {
        self.scheduler.late_after(self.lane(route))
    }

    /// The longest that a call of `route` is meant to stay in a queue.
    pub fn max_wait_of(&self, route: Route) -> Duration {
        match (route, &self.scheduler.caps) {
            // The call that a hedge stands in for may yet answer, so a budget's short wait is no reason to fail.
            (Route::Named(_) | Route::Bypasses, caps) if caps.has_any() => caps.max_wait,
            _ => self.max_wait,
        }
    }

    /// A permit for a refresh, which is not to wait.
    pub fn try_enter(&self, route: Route, key: u64) -> Option<OriginPermit> {
        self.check_breaker(Some(key)).ok()?;
        self.permit(
            route,
            Some(self.scheduler.try_acquire(self.lane(route))?.for_refresh()),
            Some(key),
        )
        .ok()
    }

    /// A permit, or a place in the queue, for a call that `demand` requests wait for.
    pub fn enter(
        &self,
        route: Route,
        key: Option<u64>,
        demand: usize,
    ) -> Result<Admission<'_>, Refusal> {
        self.check_breaker(key)?;
        if self.scheduler.is_quiet() {
            return self.permit(route, None, key).map(Admission::Now);
        }
        if let Some(slot) = self.scheduler.try_acquire(self.lane(route)) {
            return self.permit(route, Some(slot), key).map(Admission::Now);
        }
        let (place, slot) =
            self.scheduler.enqueue(self.lane(route), demand).ok_or(Refusal::BudgetSpent)?;
        Ok(Admission::Queued(place, QueuedCall { gate: self, route, key, slot }))
    }

    /// A permit for a call that a running call of the same budget needs, which would otherwise wait
    /// for the very permit that waits for it.
    pub fn overdraw(&self, route: Route) -> OriginPermit {
        let slot = (!self.scheduler.is_quiet()).then(|| self.scheduler.overdraw(self.lane(route)));
        OriginPermit { route, slot: slot.map(Box::new), _breaker: None }
    }

    /// Counts a call that has had to wait, and so is running beside others.
    pub fn count(&self, permit: &mut OriginPermit) {
        permit.slot.get_or_insert_with(|| self.scheduler.overdraw(self.lane(permit.route)).into());
    }

    pub fn record(&self, key: u64, failed: bool) {
        if let Some(breaker) = &self.breaker {
            breaker.record(key, failed);
        }
    }

    /// Resolves when a running call of `route` is in another's way.
    pub async fn crowded(&self, route: Route) {
        self.scheduler.crowded(self.lane(route)).await;
    }

    /// The error for one refused request, with a retry delay of its own. `random` is in `[0, 1)`.
    pub fn shed(&self, refusal: Refusal, random: f64) -> Shed {
        let usual = match refusal {
            Refusal::BudgetSpent => self.max_wait_of(Route::Bypasses),
            Refusal::CircuitOpen => {
                self.breaker.as_deref().map(Breaker::open_for).unwrap_or_default()
            }
        };
        let usual = usual.clamp(Duration::from_secs(2), Duration::from_secs(60));
        Shed {
            is_circuit_open: matches!(refusal, Refusal::CircuitOpen),
            retry_after: usual.mul_f64(0.5 + random),
        }
    }

    fn lane(&self, route: Route) -> LaneId {
        LaneId {
            guard: self.id,
            route,
            is_adaptive: self.is_adaptive,
            max_wait: self.max_wait_of(route),
        }
    }

    /// Spends no slot on a call that the breaker would stop.
    fn check_breaker(&self, key: Option<u64>) -> Result<(), Refusal> {
        let is_allowed = self.breaker.as_ref().is_none_or(|breaker| breaker.would_allow(key));
        is_allowed.then_some(()).ok_or(Refusal::CircuitOpen)
    }

    fn permit(
        &self,
        route: Route,
        slot: Option<Slot>,
        key: Option<u64>,
    ) -> Result<OriginPermit, Refusal> {
        let enter = |breaker: &Arc<Breaker>| breaker.try_enter(key).ok_or(Refusal::CircuitOpen);
        Ok(OriginPermit {
            route,
            slot: slot.map(Box::new),
            _breaker: self.breaker.as_ref().map(enter).transpose()?,
        })
    }
}

impl OriginPermit {
    /// Says how its call went, and whether a caller had stayed. A call that is dropped first counts as wasted.
    pub fn conclude(&mut self, has_succeeded: bool, is_wanted: bool) {
        self.slot.iter_mut().for_each(|slot| slot.conclude(has_succeeded, is_wanted));
    }

    pub fn is_unconfirmed(&self) -> bool {
        self.slot.as_ref().is_some_and(|slot| slot.is_unconfirmed())
    }

    /// Waits for the call's turn across the fleet, if the budget is shared by one.
    pub async fn confirm(mut self) -> Result<Self, Refusal> {
        let Some(slot) = self.slot.as_mut().filter(|it| it.is_unconfirmed()) else {
            return Ok(self);
        };
        Box::pin(slot.confirm()).await.then_some(self).ok_or(Refusal::BudgetSpent)
    }

    /// What is left of the permit of a call that has succeeded, while its body goes at a reader's pace.
    /// That pace says nothing of the origin, so the call leaves its lane and only a cap still counts it.
    pub fn for_body(self, longest_silence: Duration) -> Option<BodyPermit> {
        let mut slot = *self.slot?;
        slot.conclude(true, true);
        slot.is_capped().then(|| {
            slot.release(false);
            BodyPermit::new(slot, longest_silence)
        })
    }
}

impl QueuedCall<'_> {
    pub async fn wait(self) -> Result<OriginPermit, Refusal> {
        let Self { gate, route, key, slot } = self;
        let slot = gate.scheduler.wait(gate.lane(route), slot).await.ok_or(Refusal::BudgetSpent)?;
        gate.permit(route, Some(slot), key)
    }
}
