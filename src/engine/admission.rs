//! Takes calls through the origin's gate.

use std::pin::pin;

use super::flight::Flight;
use super::lineage::Lineage;
use super::{Engine, Protocol};
use crate::observe::Count;
use crate::origin::{Entrance, Pass, Refusal, Shed};

impl<P: Protocol> Engine<P> {
    /// Waits for the turn of a flight's call. `None` if everyone who wanted it has left.
    pub(super) async fn admit(&self, flight: &Flight<P>) -> Option<Result<Pass, Refusal>> {
        let gate = &self.settings.gate;
        let (is_sponsored, demand) = {
            let state = flight.state();
            (state.is_sponsored, state.demand)
        };
        if is_sponsored {
            return Some(Ok(gate.overdraw()));
        }
        let (place, turn) = match gate.enter(gate.digest(&flight.key), demand) {
            Ok(Entrance::Queued(place, turn)) => (place, turn),
            Ok(Entrance::Now(pass)) => return Some(Ok(pass)),
            Err(refusal) => return Some(Err(refusal)),
        };
        flight.attend(|state| state.place = Some(place));
        // Those who may have a stale value need not wait for this.
        flight.changes.notify_waiters();
        let _queued = self.observer().queued.raise();
        let mut turn = pin!(turn.wait());
        loop {
            let changed = flight.changed();
            let (is_wanted, is_sponsored) = {
                let state = flight.state();
                (state.is_attended(), state.is_sponsored)
            };
            let admission = match (is_wanted, is_sponsored) {
                (false, _) => None,
                (true, true) => Some(Ok(gate.overdraw())),
                (true, false) => tokio::select! {
                    biased;
                    admission = &mut turn => Some(admission),
                    () = changed => continue,
                },
            };
            flight.state().place = None;
            return admission;
        }
    }

    /// A pass for a call that is not to wait.
    pub(super) fn try_admit(&self, key: &P::Key) -> Option<Pass> {
        self.settings.gate.try_enter(self.settings.gate.digest(key))
    }

    /// Makes a call that serves one request, inline and within the budget. Unless it is shed, the
    /// request is counted as `count`.
    pub async fn call_alone<F: Future>(
        &self,
        count: Option<Count>,
        call: impl FnOnce() -> F,
    ) -> Result<F::Output, Shed> {
        let observer = self.observer();
        let tally = observer.tally(count.is_some());
        let pass = self.admit_alone().await;
        tally.conclude(if pass.is_ok() { count } else { Some(Count::Shed) });
        let _pass = pass.map_err(|refusal| self.shed(refusal))?;
        let _in_flight = matches!(count, Some(Count::Miss)).then(|| {
            observer.count(Count::OriginCall);
            observer.in_flight.raise()
        });
        // Boxed, so that the many requests that never get here do not carry room for it.
        Ok(Box::pin(Lineage::descend(None, self.settings.gate.budget_id()).scope(call())).await)
    }

    async fn admit_alone(&self) -> Result<Pass, Refusal> {
        let gate = &self.settings.gate;
        if Lineage::holds_permit_of(gate.budget_id()) {
            return Ok(gate.overdraw());
        }
        match gate.enter(None, 1)? {
            Entrance::Now(pass) => Ok(pass),
            Entrance::Queued(_place, turn) => {
                let _queued = self.observer().queued.raise();
                turn.wait().await
            }
        }
    }

    #[inline]
    pub fn counts_bypassed(&self) -> bool {
        self.settings.gate.counts_bypassed()
    }

    pub(super) fn shed(&self, refusal: Refusal) -> Shed {
        self.settings.gate.shed(refusal, self.random.draw())
    }
}
