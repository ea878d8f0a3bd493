//! Runs a call apart from its caller, and decides when it is overdue or no longer worth running.

use std::panic::AssertUnwindSafe;
use std::pin::pin;
use std::sync::Arc;

use futures_util::FutureExt;
use futures_util::future::{BoxFuture, Either, select};
use tracing::Instrument;
use tracing::field::Empty;

use super::call::{Reply, Seat};
use super::flight::Flight;
use super::lineage::Lineage;
use super::{Call, Engine, Fill, Protocol, Ticket, Verdict};
use crate::observe::{Cause, Count};
use crate::origin::BackgroundPermit;

/// Whom a call is made for.
pub(super) enum Purpose {
    Request,
    Warming,
    Insert,
    Refresh(Cause, BackgroundPermit),
}

/// The task of one call, in the context of the code that starts it.
pub(super) fn launch<P: Protocol, F: Fill<P>>(
    mut call: Call<P, F::Own>,
    fill: F,
    purpose: Purpose,
) -> BoxFuture<'static, ()> {
    let engine = call.engine().clone();
    let lineage = Lineage::descend(
        Some((engine.id(), call.seat.flight.ticket)),
        engine.settings.gate.budget_id(),
    );
    let is_insert = matches!(purpose, Purpose::Insert);
    let cause = match purpose {
        Purpose::Refresh(cause, _) => Some(cause),
        Purpose::Warming => Some(Cause::Warming),
        Purpose::Request | Purpose::Insert => None,
    };
    let span = tracing::info_span!(
        "stampede.fill",
        guard = engine.observer().name.as_deref(),
        cause = cause.map_or("miss", Cause::as_str),
        waiters = Empty,
        outcome = Empty,
    );
    if !span.is_disabled() {
        call.seat.flight.state().span = span.clone();
    }
    let mut supervisor = Supervisor {
        engine: engine.clone(),
        flight: call.seat.flight.clone(),
        ticket: call.seat.ticket,
        is_refresh: matches!(purpose, Purpose::Refresh(..)),
        is_warming: matches!(purpose, Purpose::Warming),
        permit: if let Purpose::Refresh(_, permit) = purpose { Some(permit) } else { None },
    };
    let task = async move {
        if let Some(fleet) = &supervisor.engine.fleet {
            let flight = &supervisor.flight;
            if is_insert {
                let claim = fleet.preempt(flight.unsplit_key(), &flight.key, &flight.labels).await;
                flight.state().claim = claim;
            } else if supervisor.is_refresh && !Box::pin(ready_refresh(&mut call.seat)).await {
                return;
            }
        }
        if call.seat.pass.is_none() {
            match supervisor.engine.admit(&supervisor.flight).await {
                Some(Ok(pass)) => call.seat.start(pass),
                Some(Err(refusal)) => {
                    call.seat.refuse(refusal);
                    return call.send(Reply::Refused(refusal));
                }
                None => return,
            }
        }
        let engine = supervisor.engine.clone();
        let (observer, started) = (engine.observer(), call.seat.started);
        let in_flight = (!is_insert).then(|| {
            observer.count(Count::OriginCall);
            cause.inspect(|cause| observer.count(Count::Refresh(*cause)));
            observer.in_flight.raise()
        });
        // Pinned where they are made, since both are large.
        let panic = {
            let (run, watch) = (pin!(fill.run(&mut call)), pin!(supervisor.watch()));
            match select(AssertUnwindSafe(run).catch_unwind(), watch).await {
                Either::Left((result, _)) => result.err(),
                Either::Right(_) => None,
            }
        };
        if in_flight.is_some() {
            observer.time_fill(started);
        }
        if let Some(payload) = panic {
            call.send(Reply::Panic(payload));
            call.settle(Verdict::Failed(P::lost()));
        }
    };
    let task = lineage.scope(task).instrument(span.or_current()).boxed();
    match &engine.settings.carry {
        Some(carry) => carry(task),
        None => task,
    }
}

/// Asks the fleet before a refresh, and returns whether the origin is to be called now.
async fn ready_refresh<P: Protocol>(seat: &mut Seat<P>) -> bool {
    let engine = seat.engine.clone();
    let must_call = !seat.must_consult()
        || tokio::select! {
            must_call = seat.consult() => must_call,
            () = engine.background.cancelled() => false,
        };
    match must_call.then(|| engine.try_admit(&seat.flight.key)) {
        Some(Some(pass)) => seat.start(pass),
        Some(None) => seat.put_off(),
        None => {}
    }
    seat.pass.is_some()
}

struct Supervisor<P: Protocol> {
    engine: Arc<Engine<P>>,
    flight: Arc<Flight<P>>,
    ticket: Ticket,
    is_refresh: bool,
    is_warming: bool,
    /// Held while nobody waits for the call.
    permit: Option<BackgroundPermit>,
}

impl<P: Protocol> Supervisor<P> {
    /// Resolves when the call is to be dropped, which is never while someone awaits it.
    async fn watch(&mut self) {
        let (engine, flight) = (self.engine.clone(), self.flight.clone());
        let mut deadline = pin!(tokio::time::sleep(engine.settings.fill_timeout));
        let mut is_overdue = false;
        loop {
            let changed = flight.changed();
            if !self.may_go_on(is_overdue) {
                return;
            }
            let is_unattended = self.permit.is_some();
            tokio::select! {
                biased;
                () = changed => {}
                () = &mut deadline, if !is_overdue => {
                    is_overdue = true;
                    engine.overdue(&flight, self.ticket);
                }
                () = engine.background.cancelled(), if is_unattended => return,
                () = engine.background.crowded(), if is_unattended && is_overdue => return,
                () = engine.settings.gate.crowded(), if is_unattended && is_overdue => return,
            }
        }
    }

    fn may_go_on(&mut self, is_overdue: bool) -> bool {
        let state = self.flight.state();
        if state.is_attended() {
            self.permit = None;
            return true;
        }
        // A released call, such as a stream, ends with its client, as it would without the guard.
        let may_be_stored = state.listed && (self.is_refresh || state.outcome.is_none());
        drop(state);
        // Or a schedule's next call would overlap it.
        let is_useful = may_be_stored && !(self.is_warming && is_overdue);
        if is_useful && self.permit.is_none() {
            self.permit = self.engine.background.try_enter();
        }
        is_useful && self.permit.is_some()
    }
}
