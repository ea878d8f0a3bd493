//! One call to the inner service, as the protocol that makes it sees it.

use std::any::Any;
use std::sync::Arc;

use tokio::sync::oneshot;
use tokio::time::Instant;

use super::flight::{Flight, Outcome};
use super::freshness::Phase;
use super::{Engine, Entry, Lifetimes, Presence, Protocol, Ticket, Verdict};
use crate::Reason;
use crate::origin::{Pass, Refusal};

/// The right and the duty to make a flight's next call. Dropping it passes both on.
pub(super) struct Seat<P: Protocol> {
    pub engine: Arc<Engine<P>>,
    pub flight: Arc<Flight<P>>,
    pub ticket: Ticket,
    /// `None` until the call has been through the gate, and once it has ended.
    pub pass: Option<Pass>,
    pub started: Instant,
    /// The entry that the call is to replace.
    pub previous: Option<Arc<Entry<P>>>,
    /// Whether the key was skipping the queue when the call began.
    pub is_probe: bool,
    /// Whether it began during a large purge, which may have been about to reach `previous`.
    began_in_sweep: bool,
    pub is_settled: bool,
}

impl<P: Protocol> Seat<P> {
    /// Call with the ledger locked, and drop the seat only after it is unlocked.
    pub fn take(
        engine: &Arc<Engine<P>>,
        flight: Arc<Flight<P>>,
        ticket: Ticket,
        previous: Option<Arc<Entry<P>>>,
        pass: Option<Pass>,
    ) -> Self {
        if let Some(entry) = &previous {
            // Or a second application of the guard would answer this call from the entry.
            entry.set_due();
        }
        let mut state = flight.state();
        state.calls += 1;
        state.timely_call = Some(ticket);
        state.fate = None;
        let is_probe = state.outcome.is_some();
        drop(state);
        let (engine, started) = (engine.clone(), Instant::now());
        let began_in_sweep = engine.is_sweeping();
        Self {
            engine,
            flight,
            ticket,
            pass,
            started,
            previous,
            is_probe,
            began_in_sweep,
            is_settled: false,
        }
    }

    /// Time in the budget's queue is no part of the call's.
    pub fn start(&mut self, pass: Pass) {
        (self.pass, self.started) = (Some(pass), Instant::now());
    }
}

impl<P: Protocol> Drop for Seat<P> {
    fn drop(&mut self) {
        if !self.is_settled {
            self.abandon();
        }
    }
}

pub(super) enum Reply<Own> {
    Answer(Own),
    /// A stale value is served in its place, where one is allowed.
    Failure(Own),
    Refused(Refusal),
    Panic(Box<dyn Any + Send>),
}

pub(crate) struct Call<P: Protocol, Own> {
    /// The lifetimes that its response will be stored under.
    pub lifetimes: Lifetimes,
    pub(super) seat: Seat<P>,
    reply_to: Option<oneshot::Sender<Reply<Own>>>,
}

impl<P: Protocol, Own> Call<P, Own> {
    pub(super) fn new(
        seat: Seat<P>,
        lifetimes: Lifetimes,
        reply_to: Option<oneshot::Sender<Reply<Own>>>,
    ) -> Self {
        Self { lifetimes, seat, reply_to }
    }

    pub fn engine(&self) -> &Arc<Engine<P>> {
        &self.seat.engine
    }

    pub fn key(&self) -> &P::Key {
        &self.seat.flight.key
    }

    /// Tells the flight and the store what came of the call, and returns whether it was stored.
    /// The call may be dropped at its next await.
    pub fn settle(&mut self, verdict: Verdict<P>) -> bool {
        self.seat.settle(verdict, &self.lifetimes)
    }

    /// Gives the call's own caller its response.
    pub fn reply(&mut self, own: Own, is_failure: bool) {
        self.send(if is_failure { Reply::Failure(own) } else { Reply::Answer(own) });
    }

    pub(super) fn send(&mut self, reply: Reply<Own>) {
        if let Some(reply_to) = self.reply_to.take() {
            // The caller may have left.
            let _ = reply_to.send(reply);
        }
    }

    pub fn started(&self) -> Instant {
        self.seat.started
    }

    /// Whether the key skips the queue. Nobody waits for such a call, so it goes out as it came.
    pub fn is_probe(&self) -> bool {
        self.seat.is_probe
    }

    /// The entry that the call is to replace.
    pub fn previous(&self) -> Option<&Arc<Entry<P>>> {
        self.seat.previous.as_ref()
    }

    /// That entry, unless a purge has said, or may say, that it is wrong.
    pub fn revalidatable(&self) -> Option<&Arc<Entry<P>>> {
        self.previous()
            .filter(|entry| !self.seat.began_in_sweep && !self.engine().is_outdated(entry))
    }

    /// Whether that entry could stand in for a failure.
    pub fn has_fallback(&self) -> bool {
        self.previous().is_some_and(|entry| entry.freshness.phase(entry.age()) != Phase::Expired)
    }

    /// Keeps the call going for a leader that has its response but not yet all of it.
    pub fn presence(&self) -> Presence {
        self.seat.flight.presence(0)
    }

    /// Sends the waiters off to make their own calls. This one's value can still be stored.
    pub fn release_waiters(&mut self, reason: Reason) {
        // It may never end, and must not hold a part of the budget for good.
        self.seat.engine.settings.gate.record(&self.seat.flight.key, false);
        self.seat.pass = None;
        self.seat.flight.update(|state| {
            state.outcome.get_or_insert(Outcome::Released(reason));
            state.claim.as_ref().inspect(|claim| claim.let_go());
        });
    }

    /// Resolves when the call's value can no longer be stored.
    pub fn barred(&self) -> impl Future<Output = ()> + use<P, Own> {
        let flight = self.seat.flight.clone();
        async move { flight.until(|state| !state.listed).await }
    }
}
