//! Runs a call apart from its caller, and decides when it is overdue or no longer worth running.

use std::panic::AssertUnwindSafe;
use std::pin::pin;
use std::sync::Arc;

use futures_util::FutureExt;
use futures_util::future::{BoxFuture, Either, select};
use tracing::Instrument;

use super::call::Reply;
use super::flight::Flight;
use super::lineage::Lineage;
use super::{Call, Engine, Fill, Protocol, Ticket, Verdict};
use crate::origin::BackgroundPermit;

/// The task of one call, in the context of the code that starts it. A refresh brings its `permit`.
pub(super) fn launch<P: Protocol, F: Fill<P>>(
    mut call: Call<P, F::Own>,
    fill: F,
    permit: Option<BackgroundPermit>,
) -> BoxFuture<'static, ()> {
    let engine = call.engine().clone();
    let lineage = Lineage::descend((engine.id(), call.seat.flight.ticket));
    let supervisor = Supervisor {
        engine: engine.clone(),
        flight: call.seat.flight.clone(),
        ticket: call.seat.ticket,
        is_refresh: permit.is_some(),
        permit,
    };
    let task = async move {
        let panic = {
            let work = pin!(AssertUnwindSafe(fill.run(&mut call)).catch_unwind());
            match select(work, pin!(supervisor.watch())).await {
                Either::Left((result, _)) => result.err(),
                Either::Right(_) => None,
            }
        };
        if let Some(payload) = panic {
            call.send(Reply::Panic(payload));
            call.settle(Verdict::Failed(P::lost()));
        }
    };
    let task = lineage.scope(task).in_current_span().boxed();
    match &engine.settings.carry {
        Some(carry) => carry(task),
        None => task,
    }
}

struct Supervisor<P: Protocol> {
    engine: Arc<Engine<P>>,
    flight: Arc<Flight<P>>,
    ticket: Ticket,
    is_refresh: bool,
    /// Held while nobody waits for the call.
    permit: Option<BackgroundPermit>,
}

impl<P: Protocol> Supervisor<P> {
    /// Resolves when the call is to be dropped, which is never while someone awaits it.
    async fn watch(mut self) {
        let (engine, flight) = (self.engine.clone(), self.flight.clone());
        let mut deadline = pin!(tokio::time::sleep(engine.settings.fill_timeout));
        let mut is_overdue = false;
        loop {
            let changed = pin!(flight.changed());
            if !self.may_go_on() {
                return;
            }
            if !is_overdue {
                is_overdue = matches!(select(changed, deadline.as_mut()).await, Either::Right(_));
                if is_overdue {
                    engine.overdue(&flight, self.ticket);
                }
            } else if self.permit.is_none() {
                changed.await;
            } else if let Either::Right(_) =
                select(changed, pin!(engine.background.crowded())).await
            {
                return;
            }
        }
    }

    fn may_go_on(&mut self) -> bool {
        let state = self.flight.state();
        if state.is_attended() {
            self.permit = None;
            return true;
        }
        // A released call, such as a stream, ends with its client, as it would without the guard.
        let is_useful = state.listed && (self.is_refresh || state.outcome.is_none());
        drop(state);
        if is_useful && self.permit.is_none() {
            self.permit = self.engine.background.try_enter();
        }
        is_useful && self.permit.is_some()
    }
}
