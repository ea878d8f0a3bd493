//! The calls that the running code is inside. Waiting for their flights, or for the permits that
//! they hold, would never end.

use std::sync::Arc;

use super::Ticket;

tokio::task_local! {
    static CURRENT: Lineage;
}

/// An engine's id and the ticket of one of its flights.
type FlightId = (usize, Ticket);

#[derive(Clone)]
pub(super) struct Lineage {
    flight: Option<FlightId>,
    budget: Option<usize>,
    parent: Option<Arc<Lineage>>,
}

impl Lineage {
    /// The lineage of a call that the running code starts.
    pub fn descend(flight: Option<FlightId>, budget: Option<usize>) -> Self {
        Self { flight, budget, parent: CURRENT.try_with(|parent| Arc::new(parent.clone())).ok() }
    }

    pub fn scope<F: Future>(self, call: F) -> impl Future<Output = F::Output> {
        CURRENT.scope(self, call)
    }

    pub fn is_inside_a_call() -> bool {
        Self::any(|_| true)
    }

    pub fn is_inside(flight: FlightId) -> bool {
        Self::any(|call| call.flight == Some(flight))
    }

    pub fn holds_permit_of(budget: Option<usize>) -> bool {
        budget.is_some() && Self::any(|call| call.budget == budget)
    }

    fn any(test: impl Fn(&Self) -> bool) -> bool {
        let search = |lineage: &Self| {
            std::iter::successors(Some(lineage), |call| call.parent.as_deref()).any(test)
        };
        CURRENT.try_with(search).unwrap_or(false)
    }
}
