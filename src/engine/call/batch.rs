//! One call to the origin that stands for the calls of several flights.
//!
//! Each key is claimed, supervised and settled as if it were alone. Only what concerns the origin is
//! done once for all: the permit, the breaker and the counts.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::future::BoxFuture;
use futures_util::stream::FuturesUnordered;
use tracing::Instrument;

use super::admission::admit_alone;
use super::stack::CallStack;
use super::{Call, Reply};
use crate::engine::context::Handle;
use crate::engine::entry::RefreshError;
use crate::engine::flight::{CallEnd, Flight, State};
use crate::label::{Provenance, building};
use crate::observe::Count;
use crate::origin::Refusal;
use crate::protocol::Protocol;

/// What a batch needs to know of one of its calls.
pub(crate) struct BatchMember<P: Protocol> {
    context: Handle<P>,
    flight: Arc<Flight<P>>,
    stack: Option<CallStack>,
}

/// What all the entries of one batch have in common.
pub(crate) struct BatchTrace {
    provenance: Provenance,
    /// They get one jitter, so that they fall due, and are refreshed, together.
    jitter: f64,
}

impl<P: Protocol, R> Call<P, R> {
    pub fn inherit(&mut self, batch: &BatchTrace) {
        batch.provenance.add_to_running_call();
        self.guard.jitter = Some(batch.jitter);
    }

    pub fn as_batch_member(&self) -> BatchMember<P> {
        let (context, flight) = (self.guard.context.clone(), self.guard.flight.clone());
        BatchMember { context, flight, stack: CallStack::current() }
    }

    /// Runs a batch in a task of its own, with this call's span and context.
    pub fn spawn_batch(&self, batch: impl Future<Output = ()> + Send + 'static) {
        let batch: BoxFuture<_> = Box::pin(batch.in_current_span());
        tokio::spawn(self.context().settings.carried(batch));
    }

    /// Ends a call that may not go to the origin.
    pub fn refuse(&mut self, refusal: Refusal) {
        if self.guard.is_batched && !self.guard.flight.read(State::is_attended) {
            // The pause spares each later request a batch that would be refused too.
            self.context().back_off(self.previous(), RefreshError::Refused, Duration::ZERO);
        }
        self.guard.end(|_, _| CallEnd::Refused(refusal));
        self.send(Reply::Refused(refusal));
    }
}

/// Makes the call of a batch, which must have a member.
pub(crate) async fn call_for_batch<P: Protocol, T, E, F: Future<Output = Result<T, E>>>(
    members: &[BatchMember<P>],
    call: impl FnOnce() -> F,
) -> Result<(Result<T, E>, BatchTrace), Refusal> {
    let BatchMember { context, flight: first, .. } = &members[0];
    let (gate, route, key) = (&context.settings.gate, first.to.route, first.key().hash);
    let mut background = None;
    let mut permit = if any(members, State::is_attended) {
        let demand = members.iter().map(|it| it.flight.read(State::demand)).sum();
        let nested =
            members.iter().map(|it| it.flight.until(|state| state.is_nested().then_some(())));
        tokio::select! {
            biased;
            permit = admit_alone(context, route, any(members, State::is_nested), demand) => permit?,
            () = all_left(members) => return Err(Refusal::BudgetSpent),
            _ = async { FuturesUnordered::from_iter(nested).next().await } => gate.overdraw(route).confirm().await?,
        }
    } else {
        // As any refresh is, it is put off unless there is room for it now.
        background = context.background.try_enter();
        let permit = background.as_ref().and_then(|_| gate.try_enter(route, key));
        permit.ok_or(Refusal::BudgetSpent)?.confirm().await?
    };
    gate.count(&mut permit);
    let _in_flight = context.observer.begin_origin_call();
    let called = building(context.clone(), async { (call().await, Provenance::of_running_call()) });
    let mut called =
        pin!(CallStack::enter_all(members.iter().flat_map(|it| &it.stack).collect(), called));
    let (result, provenance) = loop {
        tokio::select! {
            biased;
            done = &mut called => break done,
            () = all_left(members), if background.is_none() => {
                background = Some(context.background.try_enter().ok_or(Refusal::BudgetSpent)?);
            }
        }
    };
    permit.conclude(result.is_ok(), any(members, State::is_attended));
    gate.record(key, result.is_err());
    result.is_err().then(|| context.observer.count(Count::Failure));
    Ok((result, BatchTrace { provenance, jitter: context.draw() }))
}

fn any<P: Protocol>(members: &[BatchMember<P>], test: fn(&State<P>) -> bool) -> bool {
    members.iter().any(|it| it.flight.read(test))
}

/// Resolves once no request waits for any of them.
async fn all_left<P: Protocol>(members: &[BatchMember<P>]) {
    while any(members, State::is_attended) {
        for member in members {
            member.flight.until(|state| (!state.is_attended()).then_some(())).await;
        }
    }
}
