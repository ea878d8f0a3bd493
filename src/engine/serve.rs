//! The life of a request that was no hit: it is planned, and waits in flights until it has an answer.

use std::any::Any;
use std::panic::resume_unwind;
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::Either::{self, Left, Right};
use futures_util::future::{BoxFuture, poll_immediate, select_all};
use tokio::sync::oneshot;
use tokio::time::error::Elapsed;
use tokio::time::timeout;

use super::call::{Call, CallGuard, Fill, Purpose, Reply, task_of};
use super::decide::{Action, FlightView, Progress, Role, decide};
use super::flight::{Answer, Flight, LeaderGuard, Outcome, State, WarmResult};
use super::follow::Following;
use super::miss::Miss;
use super::plan::{Alone, Found, Plan, Visit, WaiterGuard, view};
use crate::freshness::Lifetimes;
use crate::label::note_soft_purged_read;
use crate::observe::{Count, Reason, Source, WarmOutcome};
use crate::origin::Shed;
use crate::protocol::Protocol;

/// A request sits through this many flights before it makes its own call. Finding its variant, a
/// purge and the tier each take one; only an origin that keeps changing its variant rule takes more.
const MOST_FLIGHTS: usize = 5;

pub(crate) enum Served<P: Protocol, F: Fill<P>> {
    Shared(Found<P>),
    /// A response whose body is still arriving. Its call goes on for as long as the guard is held.
    Following(Found<P>, LeaderGuard),
    /// The response to the request's own call.
    Own(F::Response),
    /// What the request's own call gave it in place of an answer. The request is not yet counted.
    HandedBack(F::Response),
    /// The failure of others' calls.
    Failed(Arc<P::Failure>),
    Shed(Shed),
    /// The request is handed back, to be sent inline.
    Alone(Alone, F),
}

/// A request's part in a flight.
enum Part<'a, P: Protocol, F: Fill<P>> {
    Waiter(WaiterGuard<'a, P>, F),
    Leader(
        #[expect(dead_code, reason = "held for its drop")] LeaderGuard,
        oneshot::Receiver<Reply<F::Response>>,
    ),
}

/// How a request leaves a flight.
enum Exit<P: Protocol, F: Fill<P>> {
    Served(Served<P, F>),
    PlanAgain(F),
    /// Its own call panicked.
    Panic(Box<dyn Any + Send>),
}

impl<'a, P: Protocol, M: Miss<P>> Visit<'a, P, M> {
    pub(super) async fn serve<F: Fill<P>>(
        mut self,
        mut fill: F,
        lifetimes: &Lifetimes,
    ) -> Served<P, F> {
        let mut tally = self.context.observer.tally(self.warm.is_none());
        let mut flights = 1..MOST_FLIGHTS;
        let source = &self.context.source;
        source.note_read(self.hash, || self.destination().labels);
        let served = loop {
            let (flight, part, task) = match self.plan() {
                Plan::Fail(failure) => {
                    self.warm.as_ref().inspect(|warm| warm.end(WarmOutcome::Failed));
                    break Served::Failed(failure);
                }
                Plan::WaitForCalls(flights) => {
                    fill.begin_waiting();
                    self.is_impatient = Box::pin(self.wait_for_one_of(flights)).await.is_err();
                    continue;
                }
                Plan::Serve(found, refresh) => {
                    if let Some((guard, purpose)) = refresh {
                        tokio::spawn(task_of(Call::new(guard, *lifetimes, None), fill, purpose));
                    }
                    source.note_read(self.hash, || &*found.entry.labels);
                    break Served::Shared(found);
                }
                Plan::GoAlone(why) => break Served::Alone(why, fill),
                Plan::Wait(waiter) => {
                    fill.begin_waiting();
                    (waiter.flight.clone(), Part::Waiter(waiter, fill), None)
                }
                Plan::Lead(guard) => {
                    let (flight, (part, task)) =
                        (guard.flight.clone(), self.lead(guard, fill, lifetimes));
                    (flight, part, Some(task))
                }
            };
            tally.begin_waiting();
            let exit = self.wait(&flight, part, task, lifetimes).await;
            source.note_read(self.hash, || flight.read(State::answers_labels));
            match exit {
                Exit::Served(served) => break served,
                Exit::PlanAgain(unsent) if flights.next().is_some() => fill = unsent,
                Exit::PlanAgain(unsent) => break Served::Alone(Alone::Unmatched, unsent),
                Exit::Panic(payload) => {
                    tally.conclude(Some(Count::Miss));
                    resume_unwind(payload)
                }
            }
        };
        if matches!(&served, Served::Shared(found) if found.entry.is_soft_purged()) {
            note_soft_purged_read();
        }
        tally.conclude(match &served {
            Served::Shared(found) | Served::Following(found, _) => Some(found.source.count()),
            Served::Own(_) => Some(Count::Miss),
            Served::Failed(_) => Some(Count::Collapsed),
            Served::Shed(_) => Some(Count::Shed),
            Served::Alone(..) | Served::HandedBack(_) => None,
        });
        self.conclude_warming(served)
    }

    async fn wait_for_one_of(&self, flights: Vec<Arc<Flight<P>>>) -> Result<(), Elapsed> {
        let ends = flights
            .iter()
            .map(|it| Box::pin(it.until(|state| state.current_call().is_none().then_some(()))));
        timeout(self.context.settings.fill_timeout, select_all(ends)).await.map(drop)
    }

    /// Makes the task that fills a flight's vacancy, and the request's part while that runs.
    fn lead<F: Fill<P>>(
        &mut self,
        guard: CallGuard<P>,
        fill: F,
        lifetimes: &Lifetimes,
    ) -> (Part<'a, P, F>, BoxFuture<'static, ()>) {
        self.arrived.get_or_insert(guard.sequence - 1);
        // While the tier is asked, this request waits like the others. One of them leads afterwards.
        if guard.asks_tier {
            let waiter = self.wait_in(guard.flight.clone());
            return (Part::Waiter(waiter, fill), guard.ask_tier_for_waiters(*lifetimes).boxed());
        }
        let purpose = if self.warm.is_some() { Purpose::Warming } else { Purpose::Request };
        let (leader, (sender, reply)) =
            (LeaderGuard::new(&guard.flight, self.demand()), oneshot::channel());
        self.own_call = Some(guard.sequence);
        (
            Part::Leader(leader, reply),
            task_of(Call::new(guard, *lifetimes, Some(sender)), fill, purpose),
        )
    }

    /// The one loop in which waiters and leaders wait. Dropping it is how a request leaves.
    async fn wait<F: Fill<P>>(
        &mut self,
        flight: &Arc<Flight<P>>,
        mut part: Part<'a, P, F>,
        mut task: Option<BoxFuture<'static, ()>>,
        lifetimes: &Lifetimes,
    ) -> Exit<P, F> {
        loop {
            // A call that does not end at once gets a task of its own, so that it can outlive this request.
            if let Some(mut task) = task.take()
                && poll_immediate(&mut task).await.is_none()
            {
                tokio::spawn(task);
            }
            let changed = flight.changed();
            let (seen, outcome, call, offer) = flight.read(|state| {
                (
                    state.view(),
                    state.outcome().cloned(),
                    state.newest_call(),
                    state.offer_for(self.arrived),
                )
            });
            // The reply is read after the state, since a panic is sent before it marks the flight as failing.
            if let Part::Leader(_, reply) = &mut part
                && let Some(reply) = reply.now_or_never()
            {
                return self.take_reply(reply.ok());
            }
            if let Some(Outcome::Answered(answer)) = &outcome
                && self.can_take(answer)
            {
                let (entry, source) = (answer.entry.clone(), answer.source);
                return Exit::Served(Served::Shared(Found { entry, age: Duration::ZERO, source }));
            }
            let role = if let Part::Leader(..) = part { Role::Leader } else { Role::Waiter };
            let action = self.stale_or_action(seen, role);
            if let Some((offer, is_closed)) = offer.filter(|_| matches!(action, Right(_))) {
                part = match (self.consider(flight, &offer, is_closed), part) {
                    (Following::Now(found), _part) => {
                        let guard =
                            LeaderGuard::of_reader(flight, Some(offer.dependencies.clone()));
                        return Exit::Served(Served::Following(found, guard));
                    }
                    (Following::Elsewhere, Part::Waiter(_, fill)) => return Exit::PlanAgain(fill),
                    (Following::Never(reason), Part::Waiter(_, fill)) => {
                        return Exit::Served(Served::Alone(Alone::Uncacheable(reason), fill));
                    }
                    (_, part) => part,
                };
            }
            part = match (action, outcome, part) {
                (
                    _,
                    Some(Outcome::Answered(Answer { variant_rule, .. })),
                    Part::Waiter(_, fill),
                ) => {
                    self.set_variant_rule(variant_rule);
                    return Exit::PlanAgain(fill);
                }
                (_, Some(Outcome::LookAgain(rule)), Part::Waiter(_, fill)) => {
                    rule.into_iter().for_each(|rule| self.set_variant_rule(Some(rule)));
                    return Exit::PlanAgain(fill);
                }
                (Left(found), ..) => return Exit::Served(Served::Shared(found)),
                (Right(Action::Fail), outcome, _) => return Exit::Served(self.failure(outcome)),
                (Right(Action::GoAlone(reason)), _, Part::Waiter(_, fill)) => {
                    return Exit::Served(Served::Alone(Alone::Uncacheable(reason), fill));
                }
                (Right(Action::Lead), _, Part::Waiter(waiter, fill)) => match self.try_lead(flight)
                {
                    Some(guard) => {
                        let (part, new_task) = self.lead(guard, fill, lifetimes);
                        task = Some(new_task);
                        part
                    }
                    None => Part::Waiter(waiter, fill),
                },
                (.., mut part) => {
                    match &mut part {
                        Part::Waiter(..) => {
                            if Box::pin(timeout(self.longest_silence(flight, seen), changed))
                                .await
                                .is_err()
                            {
                                flight.apply(|state| state.stalled(call));
                            }
                        }
                        Part::Leader(_, reply) => tokio::select! {
                            biased;
                            reply = reply => return self.take_reply(reply.ok()),
                            () = changed => {}
                        },
                    }
                    part
                }
            };
        }
    }

    /// A call's own timers end each phase before this, unless its runtime has stopped.
    fn longest_silence(&self, flight: &Flight<P>, seen: FlightView) -> Duration {
        let settings = &self.context.settings;
        let queued = (seen.progress == Progress::Queued)
            .then(|| settings.gate.max_wait_of(flight.read(|state| flight.route(state))));
        queued.unwrap_or(settings.fill_timeout).saturating_add(Duration::from_millis(100))
    }

    /// The stale entry that is to be served, or else what is to be done.
    fn stale_or_action(&self, flight: FlightView, role: Role) -> Either<Found<P>, Action> {
        // A crowd in a healthy flight has no need to look at the store.
        let entry = flight.prefers_stale(role).then(|| self.look_up()).flatten();
        match (decide(entry.as_ref().map(view), flight, role, self.mode), entry) {
            (Action::Serve(source), Some((entry, age))) => Left(Found { entry, age, source }),
            (action, _) => Right(action),
        }
    }

    /// A leader takes another call's answer, but waits for its own call's reply.
    fn can_take(&self, Answer { entry, variant_rule, purged_at, .. }: &Answer<P>) -> bool {
        self.own_call != Some(entry.sequence)
            && (purged_at.is_none() || self.arrived < *purged_at)
            && variant_rule.as_ref().is_none_or(|rule| self.miss.variant_key(rule) == entry.key)
            && self.miss.accepts(&entry.value, None)
    }

    /// There is no reply if the call was given up, or dropped with its runtime.
    fn take_reply<F: Fill<P>>(&self, reply: Option<Reply<F::Response>>) -> Exit<P, F> {
        // To its leader, a call that went wrong is as a flight that has failed.
        let or_stale = |served| {
            let failed = FlightView { progress: Progress::Failed, is_failing: true };
            match self.stale_or_action(failed, Role::Leader) {
                Left(found) => Served::Shared(found),
                Right(_) => served,
            }
        };
        Exit::Served(match reply {
            Some(Reply::Response(response)) => Served::Own(response),
            Some(Reply::HandedBack(response)) => Served::HandedBack(response),
            Some(Reply::Failure(response)) => or_stale(Served::Own(response)),
            Some(Reply::Refused(refusal)) => or_stale(Served::Shed(self.context.shed(refusal))),
            Some(Reply::Panic(payload)) => return Exit::Panic(payload),
            None => or_stale(self.failure(None)),
        })
    }

    fn failure<F: Fill<P>>(&self, outcome: Option<Outcome<P>>) -> Served<P, F> {
        match outcome {
            Some(Outcome::Failed(failure)) => Served::Failed(failure),
            Some(Outcome::Refused(refusal)) => Served::Shed(self.context.shed(refusal)),
            _ => Served::Failed(Arc::new(P::lost())),
        }
    }

    /// Ends a warm request that is in no flight. It needs no response, so it makes no call alone.
    fn conclude_warming<F: Fill<P>>(&self, served: Served<P, F>) -> Served<P, F> {
        let Some(warm) = &self.warm else { return served };
        match &served {
            Served::Shared(Found { entry, source: Source::Fresh, .. }) => {
                warm.end(WarmResult {
                    outcome: WarmOutcome::AlreadyFresh,
                    entry: Some(entry.clone()),
                });
            }
            Served::HandedBack(_) | Served::Alone(Alone::Uncacheable(Reason::Nested), _) => {
                warm.restart();
                return served;
            }
            Served::Alone(Alone::Uncacheable(reason), _) => {
                warm.end(WarmOutcome::NotStored(*reason))
            }
            Served::Alone(..) => warm.end(WarmOutcome::Failed),
            _ => {}
        }
        if let Served::Alone(..) = served { self.failure(None) } else { served }
    }
}
