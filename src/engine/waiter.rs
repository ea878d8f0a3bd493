use std::sync::Arc;

use tracing::Span;

use super::call::Seat;
use super::flight::Flight;
use super::{Engine, Protocol};

/// A request's place in a flight.
pub(super) struct Waiter<'a, P: Protocol> {
    engine: &'a Arc<Engine<P>>,
    pub flight: Arc<Flight<P>>,
    demand: usize,
}

impl<'a, P: Protocol> Waiter<'a, P> {
    pub fn join(engine: &'a Arc<Engine<P>>, flight: Arc<Flight<P>>, demand: usize) -> Self {
        flight.attend(|state| {
            state.waiters += 1;
            state.demand += demand;
            engine.observer().note_herd(state.demand);
        });
        Self { engine, flight, demand }
    }

    /// Fills the flight's vacancy, unless another waiter was quicker.
    pub fn try_lead(&self) -> Option<Seat<P>> {
        let mut writer = self.engine.write();
        self.flight.state().has_vacancy().then_some(())?;
        let previous = self.engine.store.read().peek_entry(&self.flight.key).cloned();
        Some(Seat::take(self.engine, self.flight.clone(), writer.next_ticket(), previous, None))
    }
}

impl<P: Protocol> Drop for Waiter<'_, P> {
    fn drop(&mut self) {
        let (is_spent, span) = self.flight.attend(|state| {
            state.waiters -= 1;
            state.demand -= self.demand;
            (state.is_spent(), state.span.clone())
        });
        if !span.is_disabled() {
            Span::current().follows_from(&span);
        }
        if self.engine.fleet.is_some() {
            self.flight.release_lease(None);
        }
        if is_spent {
            self.engine.write().unlist_if_spent(&self.flight);
        }
    }
}
