//! Takes calls through the origin's gate.

use std::pin::pin;

use super::flight::Flight;
use super::lineage::Lineage;
use super::{Engine, Protocol};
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

    /// Makes a call that serves one request, inline and within the budget.
    pub async fn call_alone<F: Future>(&self, call: impl FnOnce() -> F) -> Result<F::Output, Shed> {
        let gate = &self.settings.gate;
        let admission = match Lineage::holds_permit_of(gate.budget_id()) {
            true => Ok(Entrance::Now(gate.overdraw())),
            false => gate.enter(None, 1),
        };
        let _pass = match admission.map_err(|refusal| self.shed(refusal))? {
            Entrance::Now(pass) => pass,
            Entrance::Queued(_place, turn) => {
                turn.wait().await.map_err(|refusal| self.shed(refusal))?
            }
        };
        // Boxed, so that the many requests that never get here do not carry room for it.
        Ok(Box::pin(Lineage::descend(None, gate.budget_id()).scope(call())).await)
    }

    #[inline]
    pub fn counts_bypassed(&self) -> bool {
        self.settings.gate.counts_bypassed()
    }

    pub(super) fn shed(&self, refusal: Refusal) -> Shed {
        self.settings.gate.shed(refusal, self.random.draw())
    }
}
