//! The life of a request that missed the fast path.

use std::panic::resume_unwind;
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::{BoxFuture, OptionFuture, poll_immediate};
use tokio::sync::oneshot;

use super::call::{Reply, Seat};
use super::errand::Errand;
use super::flight::Outcome;
use super::plan::{Plan, Visit};
use super::supervisor::{Purpose, launch};
use super::waiter::Waiter;
use super::{Call, Caller, Engine, Entry, Fate, Fill, Lifetimes, Protocol};
use crate::Reason;
use crate::observe::{Cause, Count};
use crate::origin::{Refusal, Shed};

/// Flights that a request sits through before it makes its own call. Regrouping, a purge and the
/// fleet each take one; only an origin that never settles on its variants takes more.
const MOST_FLIGHTS: usize = 5;

pub(crate) enum Served<P: Protocol, Own> {
    Shared(Found<P>),
    /// The response to the caller's own request.
    Own(Own),
    /// The failure of others' calls.
    Failed(Arc<P::Failure>),
    Shed(Shed),
    /// The caller still has its request, and is to make the call inline.
    Alone(Alone),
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
    /// In place of a failure, or of a call that may not go.
    Fallback,
    /// From another request's call.
    Collapsed,
    /// From another node's call.
    Fleet,
}

impl Source {
    #[inline]
    pub(super) fn count(self) -> Count {
        match self {
            Self::Fresh => Count::Hit,
            Self::Stale | Self::Fallback => Count::StaleHit,
            Self::Fleet => Count::SharedTierHit,
            Self::Collapsed => Count::Collapsed,
        }
    }
}

#[derive(Clone, Copy)]
pub(crate) enum Alone {
    Unshareable(Reason),
    /// The request comes from inside the call that it would wait for.
    Reentered,
    /// No flight brought a response that suits it.
    Unmatched,
}

impl Alone {
    /// What the request is counted as, once it makes its call.
    pub fn count(self) -> Option<Count> {
        (!matches!(self, Self::Reentered)).then_some(Count::Miss)
    }
}

impl<P: Protocol, Own> Served<P, Own> {
    fn count(&self) -> Option<Count> {
        Some(match self {
            Self::Shared(found) => found.source.count(),
            Self::Own(_) => Count::Miss,
            Self::Failed(_) => Count::Collapsed,
            Self::Shed(_) => Count::Shed,
            Self::Alone(_) => return None,
        })
    }
}

type ServedTo<P, C> = Served<P, <<C as Caller<P>>::Fill as Fill<P>>::Own>;

/// A request's part in a flight.
enum Role<'a, P: Protocol> {
    Leader(Seat<P>),
    /// With the question to the fleet, if it is the one to ask.
    Waiter(Waiter<'a, P>, Option<BoxFuture<'static, ()>>),
}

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
        self.start_publishing();
        let mut visit = Visit { arrived: None, split: None, errand: self.errand() };
        let mut tally = self.observer().tally(visit.errand.is_none());
        let mut flights = 0..MOST_FLIGHTS;
        let served = loop {
            let Some(_) = flights.next() else { break Served::Alone(Alone::Unmatched) };
            // A crowd is as many copies of this future, so nothing large is held across an await.
            let role = match self.plan(caller, &mut visit) {
                Plan::Replay(found) => break Served::Shared(found),
                Plan::ReplayAndRefresh(found, seat, permit) => {
                    let purpose = Purpose::Refresh(self.cause_of_refresh(&found), permit);
                    let call = Call::new(seat, *lifetimes, None);
                    tokio::spawn(launch(call, caller.hand_over(), purpose));
                    break Served::Shared(found);
                }
                Plan::Alone(why) => break Served::Alone(why),
                Plan::Lead(seat) if seat.must_consult() && !visit.is_insert() => {
                    // The fleet may have the answer, so the caller keeps its request for now.
                    let waiter = Waiter::join(self, seat.flight.clone(), visit.demand());
                    visit.arrived.get_or_insert(seat.ticket - 1);
                    Role::Waiter(waiter, Some(seat.consult_for_waiters().boxed()))
                }
                Plan::Lead(seat) => Role::Leader(seat),
                Plan::Wait(waiter) => Role::Waiter(waiter, None),
            };
            tally.begin_waiting();
            let seat = match role {
                Role::Leader(seat) => seat,
                Role::Waiter(waiter, consultation) => {
                    OptionFuture::from(consultation.map(run_or_spawn)).await;
                    match self.wait(waiter, caller, &mut visit).await {
                        Turn::Done(served) => break served,
                        Turn::Lead(seat) => seat,
                        Turn::TryAgain => continue,
                    }
                }
            };
            match Box::pin(self.call_and_wait(seat, caller, &visit, lifetimes)).await {
                Ok(served) => break served,
                Err(panic) => {
                    tally.conclude(Some(Count::Miss));
                    resume_unwind(panic)
                }
            }
        };
        tally.conclude(served.count());
        match &visit.errand {
            Some(errand) => close(errand, served),
            None => served,
        }
    }

    fn cause_of_refresh(&self, found: &Found<P>) -> Cause {
        match found.source {
            Source::Fresh => Cause::Early,
            _ if self.is_outdated(&found.entry) => Cause::Invalidated,
            _ => Cause::Stale,
        }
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
                (state.outcome.clone(), visit.would_give_up(&state), state.has_vacancy())
            };
            match outcome {
                Some(Outcome::Shared { entry, split, purged_at, source }) => {
                    let came_in_time = purged_at.is_none() || visit.arrived < purged_at;
                    if came_in_time && suits(caller, &entry, split.as_ref()) {
                        return Turn::Done(just_arrived(entry, source));
                    }
                    visit.split = split;
                    return Turn::TryAgain;
                }
                Some(Outcome::Released(reason)) => {
                    return Turn::Done(Served::Alone(Alone::Unshareable(reason)));
                }
                Some(Outcome::Refused(refusal)) => {
                    return Turn::Done(self.refused(refusal, caller, visit));
                }
                Some(Outcome::Failed(failure)) => {
                    return Turn::Done(
                        self.stand_in(caller, visit).unwrap_or(Served::Failed(failure)),
                    );
                }
                Some(Outcome::LookAgain(split)) => {
                    visit.split = split.or(visit.split.take());
                    return Turn::TryAgain;
                }
                None => {}
            }
            if failing && let Some(served) = self.stand_in(caller, visit) {
                return Turn::Done(served);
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
        visit: &Visit<P>,
        lifetimes: &Lifetimes,
    ) -> std::thread::Result<ServedTo<P, C>> {
        let (flight, ticket) = (seat.flight.clone(), seat.ticket);
        let _presence = flight.presence(visit.demand());
        let purpose = match &visit.errand {
            Some(_) if visit.is_insert() => Purpose::Insert,
            Some(_) => Purpose::Warming,
            None => Purpose::Request,
        };
        let (reply_to, mut own_reply) = oneshot::channel();
        run_or_spawn(launch(
            Call::new(seat, *lifetimes, Some(reply_to)),
            caller.hand_over(),
            purpose,
        ))
        .await;

        let reply = loop {
            let changed = flight.changed();
            let (outcome, failing) = {
                let state = flight.state();
                (state.outcome.clone(), visit.would_give_up(&state))
            };
            // After the state was read: a panic is sent before it marks the flight as failing.
            if let Some(reply) = (&mut own_reply).now_or_never() {
                break reply;
            }
            if let Some(Outcome::Shared { entry, split, purged_at, source }) = outcome {
                let came_in_time = purged_at.is_none_or(|purged_at| ticket < purged_at);
                if entry.ticket != ticket && came_in_time && suits(caller, &entry, split.as_ref()) {
                    return Ok(just_arrived(entry, source));
                }
            } else if failing && let Some(served) = self.stand_in(caller, visit) {
                return Ok(served);
            }
            tokio::select! {
                biased;
                reply = &mut own_reply => break reply,
                () = changed => {}
            }
        };
        Ok(match reply {
            Ok(Reply::Answer(own)) => Served::Own(own),
            Ok(Reply::Failure(own)) => self.stand_in(caller, visit).unwrap_or(Served::Own(own)),
            Ok(Reply::Refused(refusal)) => self.refused(refusal, caller, visit),
            Ok(Reply::Panic(payload)) => return Err(payload),
            Err(_) => Served::Failed(Arc::new(P::lost())),
        })
    }

    /// What ends a request's wait once its flight is in trouble. An errand wants no stale value.
    fn stand_in<Own>(&self, caller: &impl Caller<P>, visit: &Visit<P>) -> Option<Served<P, Own>> {
        match visit.errand {
            Some(_) => Some(Served::Failed(Arc::new(P::lost()))),
            None => self.fallback(caller).map(Served::Shared),
        }
    }

    fn refused<Own>(
        &self,
        refusal: Refusal,
        caller: &impl Caller<P>,
        visit: &Visit<P>,
    ) -> Served<P, Own> {
        self.stand_in(caller, visit).unwrap_or_else(|| Served::Shed(self.shed(refusal)))
    }
}

/// Work that ends at once needs no task. Any other gets one, to outlive the caller.
async fn run_or_spawn(mut work: BoxFuture<'static, ()>) {
    if poll_immediate(&mut work).await.is_none() {
        tokio::spawn(work);
    }
}

/// Ends an errand that is on no flight. It needs no response, so it makes no call alone.
fn close<P: Protocol, Own>(errand: &Errand<P>, served: Served<P, Own>) -> Served<P, Own> {
    match served {
        Served::Shared(Found { ref entry, source: Source::Fresh, .. }) => {
            errand.end(Fate::AlreadyFresh(entry.clone()));
            served
        }
        Served::Alone(why) => {
            errand.end(if let Alone::Unshareable(reason) = why {
                Fate::NotStored(reason)
            } else {
                Fate::Failed
            });
            Served::Failed(Arc::new(P::lost()))
        }
        served => served,
    }
}

fn suits<P: Protocol>(caller: &impl Caller<P>, entry: &Entry<P>, split: Option<&P::Split>) -> bool {
    split.is_none_or(|split| caller.variant_key(split) == entry.key)
        && caller.accepts(&entry.value, None)
}

fn just_arrived<P: Protocol, Own>(entry: Arc<Entry<P>>, source: Source) -> Served<P, Own> {
    Served::Shared(Found { entry, age: Duration::ZERO, source })
}
