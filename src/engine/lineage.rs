//! The flights that the running code is filling. Waiting for one of them would never end.

use std::sync::Arc;

use super::Ticket;

tokio::task_local! {
    static CURRENT: Lineage;
}

/// An engine's id and the ticket of one of its flights.
type FlightId = (usize, Ticket);

#[derive(Clone)]
pub(super) struct Lineage {
    flight: FlightId,
    parent: Option<Arc<Lineage>>,
}

impl Lineage {
    /// The lineage of a call for `flight` that the running code starts.
    pub fn descend(flight: FlightId) -> Self {
        Self { flight, parent: CURRENT.try_with(|parent| Arc::new(parent.clone())).ok() }
    }

    pub fn scope<F: Future>(self, call: F) -> impl Future<Output = F::Output> {
        CURRENT.scope(self, call)
    }

    pub fn is_inside(flight: FlightId) -> bool {
        let includes = |lineage: &Lineage| {
            std::iter::successors(Some(lineage), |step| step.parent.as_deref())
                .any(|step| step.flight == flight)
        };
        CURRENT.try_with(includes).unwrap_or(false)
    }
}
