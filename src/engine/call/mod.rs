//! One call to the origin: it asks the [`tier`], waits for [`admission`], runs under a
//! [`supervisor`], may [`offer`] a body that is still arriving, and ends through its [`guard`].
//! Several may go as one [`batch`]. This file is the call as a protocol sees it.

mod admission;
mod batch;
mod guard;
mod lateness;
mod offer;
mod stack;
mod supervisor;
mod tier;

use std::any::Any;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;
use tokio::sync::oneshot;

pub(super) use self::admission::call_alone;
pub(crate) use self::batch::{BatchMember, BatchTrace, call_for_batch};
pub(super) use self::guard::CallGuard;
pub(super) use self::stack::CallStack;
pub(super) use self::supervisor::{Purpose, flight_id, task_of};
use super::context::Context;
use super::entry::Entry;
use super::flight::{Dependencies, LeaderGuard, State};
use super::miss::Verdict;
use crate::freshness::Lifetimes;
use crate::observe::WarmOutcome;
use crate::origin::{BodyPermit, Refusal};
use crate::protocol::Protocol;

/// A request that has yet to be sent to the origin.
pub(crate) trait Fill<P: Protocol>: Send + 'static {
    /// The response as the request's own caller gets it.
    type Response: Send + 'static;

    /// Whether the call must not see its leader's task-locals, and so always gets a task of its own.
    const HIDES_TASK_LOCALS: bool;

    /// Hears that its request is about to wait for another's call.
    fn begin_waiting(&mut self) {}

    /// Calls the origin, then settles `call` and replies to it, in either order.
    fn run(self, call: &mut Call<P, Self::Response>) -> impl Future<Output = ()> + Send;
}

/// What a call tells its leader.
pub(super) enum Reply<R> {
    Response(R),
    /// A stale value is served in its place, where one is allowed.
    Failure(R),
    HandedBack(R),
    Refused(Refusal),
    Panic(Box<dyn Any + Send>),
}

pub(crate) struct Call<P: Protocol, R> {
    /// The lifetimes that its response will be stored under.
    pub lifetimes: Lifetimes,
    guard: CallGuard<P>,
    /// `None` for a refresh or an insert, and once the leader has had its reply.
    leader: Option<oneshot::Sender<Reply<R>>>,
    dependencies: Option<Arc<Dependencies>>,
    /// What its task does once the call is over, with no supervisor.
    pub sequel: Option<BoxFuture<'static, ()>>,
}

impl<P: Protocol, R> Call<P, R> {
    pub(super) fn new(
        guard: CallGuard<P>,
        lifetimes: Lifetimes,
        leader: Option<oneshot::Sender<Reply<R>>>,
    ) -> Self {
        Self { lifetimes, guard, leader, dependencies: None, sequel: None }
    }

    pub fn context(&self) -> &Context<P> {
        &self.guard.context
    }

    pub fn key(&self) -> &P::Key {
        &self.guard.flight.key().key
    }

    /// Tells the flight and the store what came of the call, and returns whether it was stored.
    /// After this, the call may be dropped at any await.
    pub fn settle(&mut self, verdict: Verdict<P>) -> bool {
        self.guard.settle(verdict, &self.lifetimes)
    }

    /// What a call that has been settled did for the store.
    pub fn outcome(&self) -> WarmOutcome {
        self.guard.flight.read(|state| state.result().map_or(WarmOutcome::Failed, |it| it.outcome))
    }

    /// Gives the leader its response.
    pub fn reply(&mut self, response: R, is_failure: bool) {
        self.send(if is_failure { Reply::Failure(response) } else { Reply::Response(response) });
    }

    fn send(&mut self, reply: Reply<R>) {
        // Sending fails if the leader has left, which harms nobody.
        _ = self.leader.take().map(|leader| leader.send(reply));
    }

    pub fn elapsed(&self) -> Duration {
        self.guard.started.elapsed()
    }

    /// The rule under which the call's key is a variant.
    pub fn variant_rule(&self) -> Option<&P::VariantRule> {
        self.guard.flight.to.variant.as_ref().map(|(rule, _)| rule)
    }

    /// Whether a leader is waiting for its reply.
    pub fn has_leader(&self) -> bool {
        self.leader.as_ref().is_some_and(|leader| !leader.is_closed())
    }

    /// Gives the leader something that is no answer, such as its request to send again.
    pub fn hand_back(&mut self, response: R) {
        self.send(Reply::HandedBack(response));
    }

    /// Lets other calls have this one's part of the budget.
    pub fn release_permit(&mut self) {
        self.guard.permit.take().into_iter().for_each(|mut permit| permit.conclude(true, true));
    }

    /// Takes the call's permit, for a body that goes at its readers' pace.
    pub fn permit_for_body(&mut self) -> Option<BodyPermit> {
        self.guard.permit.take()?.for_body(self.context().settings.fill_timeout)
    }

    /// Counts a failed call that the leader made by itself as one of the flight's.
    pub fn count_error(&self) {
        self.guard.flight.apply(State::count_error);
    }

    /// Whether a waiter would make another call if this one were rejected.
    pub fn could_try_again(&self) -> bool {
        self.guard.flight.read(|state| state.has_waiters() && !state.is_last_try())
    }

    /// The entry that the call is to replace.
    pub fn previous(&self) -> Option<&Arc<Entry<P>>> {
        self.guard.previous.as_ref()
    }

    /// The entry that the call is to replace, unless a purge has said, or may say, that it is wrong.
    pub fn revalidatable(&self) -> Option<&Arc<Entry<P>>> {
        self.previous().filter(|entry| !self.guard.began_during_purge && !entry.is_soft_purged())
    }

    /// Whether a stored entry could stand in for a failure.
    pub fn has_fallback(&self) -> bool {
        self.guard.has_fallback()
    }

    /// Keeps the call going for a leader that has its response but not yet all of the body.
    pub fn leader_guard(&self) -> LeaderGuard {
        LeaderGuard::of_reader(&self.guard.flight, self.dependencies.clone())
    }
}
