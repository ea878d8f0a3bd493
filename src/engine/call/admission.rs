//! Takes calls through the origin's breaker and limits.

use std::pin::pin;

use super::guard::CallGuard;
use super::stack::CallStack;
use crate::engine::context::Context;
use crate::observe::Count;
use crate::origin::{Admission, BodyPermit, OriginPermit, Place, QueuedCall, Refusal, Route, Shed};
use crate::protocol::Protocol;

impl<P: Protocol> CallGuard<P> {
    /// Waits for the call's turn. Gives `None` if everyone who wanted it has left.
    pub(super) async fn admit(&self) -> Option<Result<OriginPermit, Refusal>> {
        let (gate, flight) = (&self.context.settings.gate, &self.flight);
        let (is_nested, demand) = flight.read(|state| (state.is_nested(), state.demand()));
        if is_nested {
            return Some(Ok(gate.overdraw(self.route)));
        }
        let (place, turn) = match gate.enter(self.route, Some(flight.key().hash), demand) {
            Ok(Admission::Queued(place, turn)) => (place, turn),
            Ok(Admission::Now(permit)) => return Some(Ok(permit)),
            Err(refusal) => return Some(Err(refusal)),
        };
        // The box spares the many calls that go at once the room for this future.
        Box::pin(self.wait_in_queue(place, turn)).await
    }

    /// Waits for the call's turn across the fleet. Gives `None` if everyone who wanted it has left.
    pub(super) async fn confirm(
        &self,
        permit: OriginPermit,
        is_refresh: bool,
    ) -> Option<Result<OriginPermit, Refusal>> {
        tokio::select! {
            biased;
            confirmed = permit.confirm() => Some(confirmed),
            () = self.flight.until(|state| (!state.is_attended()).then_some(())), if !is_refresh => None,
        }
    }

    async fn wait_in_queue(
        &self,
        place: Place,
        turn: QueuedCall<'_>,
    ) -> Option<Result<OriginPermit, Refusal>> {
        let (gate, flight) = (&self.context.settings.gate, &self.flight);
        flight.apply(|state| state.enqueue(self.sequence, place));
        let _queued = self.context.observer.queued.raise();
        let leaves_queue = flight.until(|state| {
            (state.is_nested() || !state.is_attended()).then(|| state.is_attended())
        });
        let admission = tokio::select! {
            biased;
            is_wanted = leaves_queue => is_wanted.then(|| Ok(gate.overdraw(self.route))),
            admission = pin!(turn.wait()) => Some(admission),
        };
        flight.apply(|state| state.dequeue(self.sequence));
        admission
    }
}

/// Waits for the turn of a call that no one flight speaks for.
pub(super) async fn admit_alone(
    context: &Context<impl Protocol>,
    route: Route,
    is_nested: bool,
    demand: usize,
) -> Result<OriginPermit, Refusal> {
    let gate = &context.settings.gate;
    let admission = if is_nested {
        Admission::Now(gate.overdraw(route))
    } else {
        gate.enter(route, None, demand)?
    };
    let permit = match admission {
        Admission::Now(permit) => permit,
        Admission::Queued(_place, turn) => {
            let _queued = context.observer.queued.raise();
            turn.wait().await?
        }
    };
    permit.confirm().await
}

/// Makes a call that serves one request, inline and within the budget. Unless it is shed, the
/// request is counted as `count`.
pub(in crate::engine) async fn call_alone<F: Future>(
    context: &Context<impl Protocol>,
    route: Route,
    count: Option<Count>,
    call: impl FnOnce() -> F,
) -> Result<(F::Output, Option<BodyPermit>), Shed> {
    let (observer, gate) = (&context.observer, &context.settings.gate);
    let tally = observer.tally(count.is_some());
    let permit = admit_alone(context, route, CallStack::holds_permit_of(gate.budget_id()), 1).await;
    tally.conclude(if permit.is_ok() { count } else { Some(Count::Shed) });
    let mut permit = permit.map_err(|refusal| context.shed(refusal))?;
    gate.count(&mut permit);
    let _in_flight = matches!(count, Some(Count::Miss)).then(|| observer.begin_origin_call());
    // The box spares the many requests that never get here the room for this future.
    let output = Box::pin(CallStack::enter(None, gate.budget_id(), call())).await;
    Ok((output, permit.for_body(context.settings.fill_timeout)))
}
