//! The life of a request that missed the fast path.

use std::panic::resume_unwind;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::{Either, poll_immediate, select};
use tokio::sync::oneshot;

use super::call::{Reply, Seat};
use super::flight::Outcome;
use super::plan::{Plan, Visit, Waiter};
use super::supervisor::launch;
use super::{Call, Caller, Engine, Entry, Fill, Lifetimes, Protocol};

/// Flights that a request sits through before it makes its own call. Regrouping takes one and a
/// purge another; only an origin that never settles on its variants takes more.
const MOST_FLIGHTS: usize = 4;

pub(crate) enum Served<P: Protocol, Own> {
    Shared(Found<P>),
    /// The response to the caller's own request.
    Own(Own),
    /// The failure of others' calls.
    Failed(Arc<P::Failure>),
    /// The caller still has its request, and is to make the call inline.
    Alone(Alone<P::Reason>),
}

pub(crate) struct Found<P: Protocol> {
    pub entry: Arc<Entry<P>>,
    pub age: Duration,
    pub source: Source,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Source {
    Fresh,
    Stale,
    /// In place of a failure.
    Fallback,
    /// From another request's call.
    Collapsed,
}

#[derive(Clone, Copy)]
pub(crate) enum Alone<Reason> {
    Unshareable(Reason),
    /// The request comes from inside the call that it would wait for.
    Reentered,
    /// No flight brought a response that suits it.
    Unmatched,
}

type ServedTo<P, C> = Served<P, <<C as Caller<P>>::Fill as Fill<P>>::Own>;

/// How a wait ends.
enum Turn<P: Protocol, Own> {
    Done(Served<P, Own>),
    Lead(Seat<P>),
    TryAgain,
}

impl<P: Protocol> Engine<P> {
    pub async fn serve<C: Caller<P>>(
        self: &Arc<Self>,
        caller: &mut C,
        lifetimes: &Lifetimes,
    ) -> ServedTo<P, C> {
        let mut visit = Visit { arrived: None, split: None };
        for _ in 0..MOST_FLIGHTS {
            let seat = match self.plan(caller, &mut visit) {
                Plan::Replay(found) => return Served::Shared(found),
                Plan::ReplayAndRefresh(found, seat, permit) => {
                    let call = Call::new(seat, *lifetimes, None);
                    tokio::spawn(launch(call, caller.hand_over(), Some(permit)));
                    return Served::Shared(found);
                }
                Plan::Alone(why) => return Served::Alone(why),
                Plan::Lead(seat) => seat,
                Plan::Wait(waiter) => match self.wait(waiter, caller, &mut visit).await {
                    Turn::Done(served) => return served,
                    Turn::Lead(seat) => seat,
                    Turn::TryAgain => continue,
                },
            };
            return self.call_and_wait(seat, caller, lifetimes).await;
        }
        Served::Alone(Alone::Unmatched)
    }

    async fn wait<Own>(
        &self,
        waiter: Waiter<'_, P>,
        caller: &mut impl Caller<P>,
        visit: &mut Visit<P>,
    ) -> Turn<P, Own> {
        loop {
            let changed = waiter.flight.changed();
            let (outcome, failing, has_vacancy) = {
                let state = waiter.flight.state();
                (state.outcome.clone(), state.failing, state.has_vacancy())
            };
            let failure = match outcome {
                Some(Outcome::Shared { entry, split, purged_at }) => {
                    let came_in_time = purged_at.is_none() || visit.arrived < purged_at;
                    if came_in_time && suits(caller, &entry, split.as_ref()) {
                        return Turn::Done(collapsed(entry));
                    }
                    visit.split = split;
                    return Turn::TryAgain;
                }
                Some(Outcome::Released(reason)) => {
                    return Turn::Done(Served::Alone(Alone::Unshareable(reason)));
                }
                Some(Outcome::Failed(failure)) => Some(failure),
                None => None,
            };
            if failing && let Some(found) = self.fallback(caller) {
                return Turn::Done(Served::Shared(found));
            }
            if let Some(failure) = failure {
                return Turn::Done(Served::Failed(failure));
            }
            if has_vacancy && let Some(seat) = waiter.try_lead() {
                return Turn::Lead(seat);
            }
            changed.await;
        }
    }

    /// Makes the caller's call, and waits for it or for anything better.
    async fn call_and_wait<C: Caller<P>>(
        &self,
        seat: Seat<P>,
        caller: &mut C,
        lifetimes: &Lifetimes,
    ) -> ServedTo<P, C> {
        let (flight, ticket) = (seat.flight.clone(), seat.ticket);
        let _presence = flight.presence();
        let (reply_to, mut own_reply) = oneshot::channel();
        let mut task =
            launch(Call::new(seat, *lifetimes, Some(reply_to)), caller.hand_over(), None);
        // A call that ends at once needs no task. Any other gets one, to outlive this caller.
        if poll_immediate(&mut task).await.is_none() {
            tokio::spawn(task);
        }

        let reply = loop {
            let changed = pin!(flight.changed());
            let (outcome, failing) = {
                let state = flight.state();
                (state.outcome.clone(), state.failing)
            };
            // After the state was read: a panic is sent before it marks the flight as failing.
            if let Some(reply) = (&mut own_reply).now_or_never() {
                break reply;
            }
            match outcome {
                Some(Outcome::Shared { entry, split, purged_at }) => {
                    let came_in_time = purged_at.is_none_or(|purged_at| ticket < purged_at);
                    if entry.ticket != ticket
                        && came_in_time
                        && suits(caller, &entry, split.as_ref())
                    {
                        return collapsed(entry);
                    }
                }
                Some(Outcome::Released(_)) => {}
                Some(Outcome::Failed(_)) | None => {
                    if failing && let Some(found) = self.fallback(caller) {
                        return Served::Shared(found);
                    }
                }
            }
            if let Either::Left((reply, _)) = select(&mut own_reply, changed).await {
                break reply;
            }
        };
        match reply {
            Ok(Reply::Answer(own)) => Served::Own(own),
            Ok(Reply::Failure(own)) => {
                self.fallback(caller).map_or(Served::Own(own), Served::Shared)
            }
            Ok(Reply::Panic(payload)) => resume_unwind(payload),
            Err(_) => Served::Failed(Arc::new(P::lost())),
        }
    }
}

fn suits<P: Protocol>(caller: &impl Caller<P>, entry: &Entry<P>, split: Option<&P::Split>) -> bool {
    split.is_none_or(|split| caller.variant_key(split) == entry.key)
        && caller.accepts(&entry.value, None)
}

fn collapsed<P: Protocol, Own>(entry: Arc<Entry<P>>) -> Served<P, Own> {
    Served::Shared(Found { entry, age: Duration::ZERO, source: Source::Collapsed })
}
