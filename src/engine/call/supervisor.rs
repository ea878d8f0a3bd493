//! Runs a call apart from its leader, and decides when it is overdue or no longer worth running.

use std::future::poll_fn;
use std::panic::AssertUnwindSafe;
use std::pin::pin;
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::{BoxFuture, Either, select};
use tracing::Instrument;
use tracing::field::Empty;

use super::stack::{CallStack, FlightId};
use super::{Call, Fill, Reply};
use crate::engine::context::{Context, Handle};
use crate::engine::entry::RefreshError;
use crate::engine::flight::{Flight, State};
use crate::engine::miss::Verdict;
use crate::engine::store::{Item, Marker};
use crate::engine::warm::carry_warm_request;
use crate::label::{Sequence, building};
use crate::observe::{Cause, Count};
use crate::origin::{BackgroundPermit, Route};
use crate::protocol::Protocol;

/// Whom a call is made for.
pub(in crate::engine) enum Purpose {
    Request,
    Warming,
    Refresh(Cause, BackgroundPermit),
}

pub(in crate::engine) fn flight_id<P: Protocol>(
    context: &Context<P>,
    flight: &Flight<P>,
) -> FlightId {
    (context.id(), flight.to.base.hash, flight.sequence)
}

/// The task of one call, in the tracing span of the code that starts it.
pub(in crate::engine) fn task_of<P: Protocol, F: Fill<P>>(
    mut call: Call<P, F::Response>,
    fill: F,
    purpose: Purpose,
) -> BoxFuture<'static, ()> {
    let (context, flight) = (call.guard.context.clone(), call.guard.flight.clone());
    let (cause, background) = match purpose {
        Purpose::Request => (None, None),
        Purpose::Warming => (Some(Cause::Warming), None),
        Purpose::Refresh(cause, permit) => (Some(cause), Some(permit)),
    };
    let span = tracing::info_span!(
        "stampede.fill",
        guard = context.observer.name.as_deref(),
        cause = cause.map_or("miss", Cause::as_str),
        waiters = Empty,
        outcome = Empty,
    );
    if !span.is_disabled() {
        flight.apply(|state| state.set_span(span.clone()));
    }
    let (id, budget) = (flight_id(&context, &flight), context.settings.gate.budget_id());
    let supervisor = Supervisor {
        context: context.clone(),
        flight,
        sequence: call.guard.sequence,
        route: call.guard.route,
        is_batched: call.guard.is_batched,
        cause,
    };
    let task = async move {
        if !call.gain_permit(supervisor.is_refresh()).await {
            return;
        }
        if F::HIDES_TASK_LOCALS && !supervisor.is_refresh() {
            call.count_as_running();
            yield_until_spawned().await;
        }
        let (observer, started) = (&supervisor.context.observer, call.guard.started);
        let in_flight = (!supervisor.is_batched).then(|| observer.begin_origin_call());
        cause.inspect(|cause| observer.count(Count::Refresh(*cause)));
        let panic = {
            // The box spares the calls that end at once the room for the supervisor's timers.
            let watch = pin!(async { Box::pin(supervisor.watch(background)).await });
            match select(AssertUnwindSafe(pin!(fill.run(&mut call))).catch_unwind(), watch).await {
                Either::Left((result, _)) => result.err(),
                Either::Right(_) => None,
            }
        };
        observer.time_fill(started);
        if let Some(payload) = panic {
            call.send(Reply::Panic(payload));
            call.settle(Verdict::Failed(P::lost()));
        }
        if let Some(sequel) = call.sequel.take() {
            drop((in_flight, call));
            drop(supervisor);
            sequel.await;
        }
    };
    let task = building(context.clone(), task);
    let task =
        carry_warm_request(CallStack::enter(Some(id), budget, task).instrument(span.or_current()));
    context.settings.carried(task)
}

/// A leader polls its call once and then spawns it, so one pause moves the call to a task of its own.
async fn yield_until_spawned() {
    let mut has_paused = false;
    poll_fn(|cx| match std::mem::replace(&mut has_paused, true) {
        true => Poll::Ready(()),
        false => {
            cx.waker().wake_by_ref();
            Poll::Pending
        }
    })
    .await;
}

impl<P: Protocol, R> Call<P, R> {
    /// Returns whether the call may go to the origin.
    async fn gain_permit(&mut self, is_refresh: bool) -> bool {
        if self.guard.is_batched {
            self.guard.start(None);
            return !is_refresh || Box::pin(self.guard.ask_before_refresh(&self.lifetimes)).await;
        }
        let admitted = match self.guard.permit.take() {
            Some(permit) => Some(Ok(permit)),
            None if is_refresh => {
                Box::pin(self.guard.prepare_refresh(&self.lifetimes)).await.map(Ok)
            }
            None => self.guard.admit().await,
        };
        let confirmed = match admitted {
            Some(Ok(permit)) if permit.is_unconfirmed() => {
                let Some(confirmed) = Box::pin(self.guard.confirm(permit, is_refresh)).await else {
                    return false;
                };
                confirmed
            }
            Some(admitted) => admitted,
            None => return false,
        };
        match confirmed {
            Ok(permit) => self.guard.start(Some(permit)),
            Err(refusal) => self.refuse(refusal),
        }
        self.guard.permit.is_some()
    }
}

struct Supervisor<P: Protocol> {
    context: Handle<P>,
    flight: Arc<Flight<P>>,
    sequence: Sequence,
    route: Route,
    is_batched: bool,
    cause: Option<Cause>,
}

impl<P: Protocol> Supervisor<P> {
    fn is_refresh(&self) -> bool {
        self.cause.is_some_and(|cause| cause != Cause::Warming)
    }

    /// Resolves when the call is to be dropped, which while a request awaits it is only if it is
    /// overdue and its flight needs its place. Once all have left, it goes on only if it may still
    /// store a value and `max_background` has room.
    async fn watch(&self, mut background: Option<BackgroundPermit>) {
        let Context { settings, background: pool, .. } = &***self.context;
        let mut deadline = pin!(tokio::time::sleep(settings.fill_timeout));
        let (mut is_timed, mut is_overdue) = (true, false);
        loop {
            let changed = self.flight.changed();
            let (is_attended, is_useful) =
                self.flight.read(|state| (state.is_attended(), self.is_useful(state, is_overdue)));
            // A call holds a background permit only while nobody waits for it.
            background = if !is_attended && is_useful {
                background.or_else(|| pool.try_enter_as(self.is_batched))
            } else {
                None
            };
            let is_displaced = is_overdue
                && self
                    .flight
                    .read(|state| state.has_waiters() && state.needs_place_of(self.sequence));
            if is_displaced || (!is_attended && background.is_none()) {
                return;
            }
            tokio::select! {
                biased;
                () = changed => {}
                () = &mut deadline, if is_timed => {
                    is_timed = false;
                    is_overdue = !self.flight.read(|state| state.is_receiving(self.sequence));
                    is_overdue.then(|| self.report_overdue());
                }
                () = pool.cancelled(), if !is_attended => return,
                // An overdue call that nobody awaits gives way to any call that needs its permits.
                () = pool.crowded(), if !is_attended && is_overdue => return,
                () = settings.gate.crowded(self.route), if !is_attended && is_overdue => return,
            }
        }
    }

    /// Whether the call is worth finishing for the store alone.
    fn is_useful(&self, state: &State<P>, is_overdue: bool) -> bool {
        // A stream ends with its clients, as it would without the guard.
        let may_be_stored = state.is_listed() && (self.is_refresh() || !state.is_streaming());
        // An overdue call of a schedule is dropped, so that the schedule's next does not overlap it.
        may_be_stored && !(is_overdue && self.cause == Some(Cause::Warming))
    }

    fn report_overdue(&self) {
        let Self { context, flight, sequence, .. } = self;
        let key = flight.key();
        let mut marker = flight.read(State::unshared).map(|reason| {
            let marker = Marker::new(key.key.clone(), *sequence, context.uncacheable(reason, 0));
            context.store.prepare(Item::Marker(Box::new(marker)), 0)
        });
        if marker.is_none() {
            context.settings.gate.record(key.hash, true);
        }
        context.store.write(flight.to.base.hash, |shard| {
            if flight.read(State::is_listed) {
                match marker.take() {
                    Some(marker) => _ = shard.put(marker),
                    None => context.back_off(
                        shard.get(key.hash, &key.key).and_then(Item::entry),
                        RefreshError::Failed,
                        Duration::ZERO,
                    ),
                }
            }
            shard.apply(flight, |state| state.overdue(*sequence))
        });
    }
}
