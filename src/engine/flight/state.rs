//! A flight's state, with a method for each event.
//!
//! ```text
//!            begin_call
//!  Vacant --------------> AskingTier --> Queued --> Calling --> Done
//!    ^                        |            |         |  |  \
//!    +------------------------+------------+---------+  |   +--> Unshared: the response is private
//!      the call is abandoned or late, its body cannot   |
//!      be kept, or it is the first to go wrong          +------> Streaming: its body may never end
//! ```
//!
//! A call skips `AskingTier` and `Queued` if it has no need of them. While `Calling`, it may offer a
//! body that is still arriving. A late or streaming call keeps running beside the next one, and
//! whichever answers first takes the flight to `Done`.

use std::sync::Arc;
use std::time::Duration;

use tracing::Span;

use super::outcome::{CallEnd, Offer, Outcome, Release, WarmResult};
use crate::engine::decide::{FlightView, Progress};
use crate::label::{Label, Sequence};
use crate::observe::{Reason, WarmOutcome};
use crate::origin::Place;
use crate::protocol::Protocol;
use crate::tier::TierLease;

/// The first call that goes wrong may be its request's fault, so a flight ends only at the second.
const MOST_ERRORS: u8 = 2;
/// With this many calls open, the newest must end before another begins. The older ones are left to
/// run, since they are the nearest to an answer if the origin is only slow.
const MOST_CALLS: usize = 3;

/// The sequence in a phase is that of the flight's newest call.
enum Phase<P: Protocol> {
    Vacant,
    AskingTier(Sequence),
    Queued(Sequence),
    Calling(Sequence),
    /// As `Vacant`, except that no refresh begins.
    Streaming(Sequence),
    /// Requests make their own calls. The flight stays listed while its call may store a value.
    Unshared(Reason),
    Done(Outcome<P>),
}

pub(in crate::engine) struct State<P: Protocol> {
    phase: Phase<P>,
    /// Whether new requests can find the flight. Only a listed flight may write to the store.
    is_listed: bool,
    /// The calls that have begun and not ended, late ones included.
    calls: usize,
    newest_call: Sequence,
    late_calls: u32,
    /// The calls that no longer count towards `MOST_CALLS`, since nothing runs them.
    stalled_calls: usize,
    soft_purged_at: Sequence,
    /// The calls whose bodies are arriving, which do not count towards `MOST_CALLS` either.
    receiving: Vec<Sequence>,
    offer: Option<Arc<Offer<P>>>,
    /// Only the requests that came before this may still take the offer.
    offer_closed_at: Option<Sequence>,
    /// Whether one of its calls has been taken for a stream.
    is_streaming: bool,
    waiters: usize,
    leaders: usize,
    /// The waiters and leaders that are not warming. The budget serves the greatest demand first.
    demand: usize,
    place: Option<Place>,
    /// Whether a request in it comes from inside a call that holds a permit of the same budget.
    is_nested: bool,
    has_asked_tier: bool,
    lease: Option<Box<TierLease<P>>>,
    /// The calls that have failed or been rejected, here or on another node.
    errors: u8,
    is_failing: bool,
    was_rejected: bool,
    span: Span,
    /// What the latest call came to. It is `None` only while a call is running.
    result: Option<WarmResult<P>>,
    effects: Effects<P>,
}

/// What an event leaves to be done once the locks are released.
pub(super) struct Effects<P: Protocol> {
    pub wake: bool,
    pub release: Option<Box<Release<P>>>,
    /// An offer to drop, which may wake its call.
    withdrawn: Option<Arc<Offer<P>>>,
}

impl<P: Protocol> Effects<P> {
    const NONE: Self = Self { wake: false, release: None, withdrawn: None };
}

/// The events.
impl<P: Protocol> State<P> {
    /// The flight of an uncacheable key starts as `Unshared`, so that nobody waits for its call.
    pub(super) fn new(uncacheable: Option<Reason>) -> Self {
        Self {
            phase: uncacheable.map_or(Phase::Vacant, Phase::Unshared),
            is_listed: true,
            calls: 0,
            newest_call: 0,
            late_calls: 0,
            stalled_calls: 0,
            soft_purged_at: 0,
            receiving: Vec::new(),
            offer: None,
            offer_closed_at: None,
            is_streaming: false,
            waiters: 0,
            leaders: 0,
            // A probe stands for all the requests that go alone meanwhile, so it goes before them.
            demand: uncacheable.is_some().into(),
            place: None,
            is_nested: false,
            has_asked_tier: false,
            lease: None,
            errors: 0,
            is_failing: false,
            was_rejected: false,
            span: Span::none(),
            result: None,
            effects: Effects::NONE,
        }
    }

    /// Returns whether the call must ask the shared tier first, which a flight does once.
    pub fn begin_call(&mut self, call: Sequence, has_tier: bool) -> bool {
        (self.calls, self.newest_call, self.result) = (self.calls + 1, call, None);
        if let Phase::Vacant | Phase::Streaming(_) = self.phase {
            let asks_tier = has_tier && !self.has_asked_tier;
            self.phase = if asks_tier { Phase::AskingTier(call) } else { Phase::Calling(call) };
        }
        matches!(self.phase, Phase::AskingTier(_))
    }

    /// The tier has no answer, so this node is to call the origin.
    pub fn tier_answered(&mut self, call: Sequence, lease: Option<TierLease<P>>, was_late: bool) {
        (self.has_asked_tier, self.lease) = (true, lease.map(Box::new));
        self.is_failing |= was_late;
        self.advance(call, Phase::Calling(call));
    }

    /// A call that this flight did not make has gone wrong, such as another node's.
    pub fn count_error(&mut self) {
        self.errors = MOST_ERRORS - 1;
    }

    pub fn enqueue(&mut self, call: Sequence, place: Place) {
        place.set_demand(self.demand);
        self.place = Some(place);
        self.advance(call, Phase::Queued(call));
        // Requests that may have a stale value do not wait for a queued call.
        self.effects.wake = true;
    }

    pub fn dequeue(&mut self, call: Sequence) {
        self.place = None;
        self.advance(call, Phase::Calling(call));
    }

    pub fn begin_receiving(&mut self, call: Sequence) {
        self.receiving.push(call);
    }

    /// The flight's requests are to follow this body. If its call was a probe, they collapse again.
    pub fn offer(&mut self, offer: Arc<Offer<P>>) {
        if self.is_closed() && !self.is_listed {
            self.effects.withdrawn = Some(offer);
        } else {
            self.phase = Phase::Calling(offer.entry.sequence);
            self.effects.withdrawn = self.offer.replace(offer);
            (self.offer_closed_at, self.effects.wake) = (None, true);
        }
    }

    /// The waiters that are there can still take the offer, however long they take to wake.
    pub fn close_offer(&mut self, call: Sequence, at: Sequence) {
        if self.is_offer_of(call) {
            self.offer_closed_at.get_or_insert(at);
            self.withdraw_offer_if(self.waiters == 0);
            self.effects.wake = true;
        }
    }

    /// The call's body may never end, so newcomers make another call.
    pub fn take_for_stream(&mut self, call: Sequence) {
        self.advance(call, Phase::Streaming(call));
        self.let_go_of_lease();
        (self.is_streaming, self.effects.wake) = (true, true);
    }

    /// The origin has asked for a pause, which no second call is to cut short, here or on another node.
    pub fn pause(&mut self, time: Duration) {
        self.count_error();
        self.lease.as_ref().inspect(|lease| lease.keep_news_for(time));
    }

    pub fn let_go_of_lease(&self) {
        self.lease.as_ref().inspect(|lease| lease.let_go());
    }

    /// A stale entry is now the better answer, as when a body has paused or another node has failed.
    pub fn falter(&mut self) {
        (self.is_failing, self.effects.wake) = (true, true);
    }

    /// The call is far past what is usual, so another may begin beside it.
    pub fn late(&mut self, call: Sequence) {
        if self.advance(call, Phase::Vacant) {
            (self.late_calls, self.effects.wake) = (self.late_calls.saturating_add(1), true);
        }
    }

    /// A waiter has heard nothing for longer than any call may take, so the flight's calls must be on
    /// a runtime that has stopped.
    pub fn stalled(&mut self, newest_call: Sequence) {
        if self.newest_call == newest_call {
            self.overdue(newest_call);
            self.stalled_calls = self.calls;
        }
    }

    /// The call has passed `fill_timeout`, so it counts as a failure as well as being late.
    pub fn overdue(&mut self, call: Sequence) {
        let unshared = self.unshared();
        if let Some(reason) = unshared {
            self.is_listed = false;
            self.release_lease(Some(&Outcome::Unshared(reason)));
        }
        // Another node is to try, or a call that hangs here would shut the whole fleet out.
        if let Some(lease) = self.lease.take() {
            let was_rejected = self.was_rejected;
            self.effects.release =
                Some(Box::new(Release { lease: *lease, outcome: None, was_rejected }));
        }
        self.result
            .get_or_insert(unshared.map_or(WarmOutcome::Failed, WarmOutcome::NotStored).into());
        self.late(call);
        (self.is_failing, self.effects.wake) = (true, true);
    }

    pub fn end_call(&mut self, call: Sequence, end: CallEnd<P>) {
        let result = end.result();
        self.span.record("waiters", self.waiters).record("outcome", result.outcome.as_str());
        if self.result.is_none() || !self.is_closed() {
            self.result = Some(result);
        }
        let is_last_try = self.is_last_try();
        let is_failure = matches!(end, CallEnd::Failed(_));
        self.errors =
            self.errors.saturating_add((is_failure || matches!(end, CallEnd::Rejected(_))).into());
        self.is_failing |= is_failure;
        self.was_rejected |= matches!(end, CallEnd::Rejected(_));
        match end {
            CallEnd::Unkept(reason, at) => {
                self.close_offer(call, at);
                self.release_lease(Some(&Outcome::Unshared(reason)));
            }
            _ => self.withdraw_offer_if(self.is_offer_of(call)),
        }
        let outcome = match end {
            CallEnd::Answered(answer, _) => Some(Outcome::Answered(answer)),
            CallEnd::Unshareable(reason) => Some(Outcome::Unshared(reason)),
            CallEnd::Failed(failure) if is_last_try => Some(Outcome::Failed(failure)),
            CallEnd::Refused(refusal) => Some(Outcome::Refused(refusal)),
            CallEnd::LookAgain(rule) => Some(Outcome::LookAgain(rule)),
            CallEnd::Unkept(..)
            | CallEnd::Failed(_)
            | CallEnd::Rejected(_)
            | CallEnd::Abandoned => None,
        };
        self.calls -= 1;
        self.receiving.retain(|it| *it != call);
        self.stalled_calls = self.stalled_calls.min(self.calls);
        self.advance(call, Phase::Vacant);
        self.is_listed &= outcome.is_none() && !self.is_spent();
        self.release_lease(outcome.as_ref());
        match outcome.filter(|_| !self.is_closed()) {
            Some(Outcome::Unshared(reason)) => self.phase = Phase::Unshared(reason),
            Some(outcome) => self.phase = Phase::Done(outcome),
            None => {}
        }
        self.withdraw_offer_if(self.outcome().is_some());
        self.effects.wake = true;
    }

    /// A purge or an insert has overtaken the flight. Its requests keep it, but it stores nothing.
    pub fn void(&mut self) {
        (self.is_listed, self.effects.wake) = (false, true);
    }

    /// The running call may still store its value, but that is due for a refresh at once.
    pub fn soft_purge(&mut self, at: Sequence) {
        self.soft_purged_at = at;
    }

    pub fn unlist_if_spent(&mut self) {
        self.is_listed &= !self.is_spent();
    }

    /// A waiter joins with a `change` of 1, and leaves with one of -1.
    pub fn count_waiter(&mut self, change: isize, demand: isize) {
        self.attend(change, 0, change * demand);
    }

    /// A leader joins with a `change` of 1, and leaves with one of -1.
    pub fn count_leader(&mut self, change: isize, demand: isize) {
        self.attend(0, change, change * demand);
    }

    fn attend(&mut self, waiters: isize, leaders: isize, demand: isize) {
        let was_attended = self.is_attended();
        self.waiters = self.waiters.strict_add_signed(waiters);
        self.leaders = self.leaders.strict_add_signed(leaders);
        self.demand = self.demand.strict_add_signed(demand);
        self.place.as_ref().inspect(|place| place.set_demand(self.demand));
        self.release_lease(None);
        self.withdraw_offer_if(self.offer_closed_at.is_some() && self.waiters == 0);
        // A call's supervisor needs to know when the first request comes and the last one leaves.
        self.effects.wake |= self.calls > 0 && self.is_attended() != was_attended;
        // The newest call of a full flight needs to know when the first waiter comes.
        self.effects.wake |= self.is_full() && waiters > 0 && self.waiters == 1;
    }

    pub fn set_nested(&mut self) {
        self.effects.wake |= !std::mem::replace(&mut self.is_nested, true);
    }

    pub fn set_span(&mut self, span: Span) {
        self.span = span;
    }

    pub(super) fn take_effects(&mut self) -> Effects<P> {
        std::mem::replace(&mut self.effects, Effects::NONE)
    }

    /// Changes the phase, unless a newer call has taken the flight over or it has closed. Returns
    /// whether it did.
    fn advance(&mut self, call: Sequence, to: Phase<P>) -> bool {
        let is_current = self.current_call() == Some(call)
            || matches!(self.phase, Phase::Streaming(it) if it == call);
        if is_current {
            self.phase = to;
        }
        is_current
    }

    fn withdraw_offer_if(&mut self, is_due: bool) {
        if is_due && self.offer.is_some() {
            self.effects.withdrawn = self.offer.take();
        }
    }

    fn is_offer_of(&self, call: Sequence) -> bool {
        self.offer.as_ref().is_some_and(|offer| offer.entry.sequence == call)
    }

    /// The lease is kept for as long as the flight has no outcome and could still make a call.
    fn release_lease(&mut self, outcome: Option<&Outcome<P>>) {
        let is_over = outcome.is_some() || self.calls + self.waiters == 0;
        let lease = self.lease.take_if(|_| is_over);
        if let Some(lease) = lease.filter(|_| outcome.is_some() || self.errors > 0) {
            self.effects.release = Some(Box::new(Release {
                lease: *lease,
                outcome: outcome.cloned(),
                was_rejected: self.was_rejected,
            }));
        }
    }
}

/// The questions.
impl<P: Protocol> State<P> {
    pub fn view(&self) -> FlightView {
        let progress = match self.phase {
            Phase::Vacant | Phase::Streaming(_) if self.is_full() => Progress::Running,
            Phase::Streaming(_) => Progress::Streaming,
            Phase::Vacant => Progress::Vacant,
            Phase::Queued(_) => Progress::Queued,
            Phase::Unshared(reason) => Progress::Unshared(reason),
            Phase::Done(Outcome::Failed(_) | Outcome::Refused(_)) => Progress::Failed,
            Phase::AskingTier(_) | Phase::Calling(_) | Phase::Done(_) => Progress::Running,
        };
        FlightView { progress, is_failing: self.is_failing }
    }

    /// The call that the flight is waiting for, unless that is late.
    pub fn current_call(&self) -> Option<Sequence> {
        match self.phase {
            Phase::AskingTier(call) | Phase::Queued(call) | Phase::Calling(call) => Some(call),
            _ => None,
        }
    }

    pub fn newest_call(&self) -> Sequence {
        self.newest_call
    }

    /// Whether another call could begin only if this one were dropped.
    pub fn needs_place_of(&self, call: Sequence) -> bool {
        self.is_full() && self.newest_call == call && matches!(self.phase, Phase::Vacant)
    }

    fn is_full(&self) -> bool {
        self.calls >= MOST_CALLS + self.stalled_calls + self.receiving.len()
    }

    pub fn late_calls(&self) -> u32 {
        self.late_calls
    }

    /// The offer that a request which `arrived` then may take, and whether it has closed.
    pub fn offer_for(&self, arrived: Option<Sequence>) -> Option<(Arc<Offer<P>>, bool)> {
        let closed_at = self.offer_closed_at;
        let offer = self.offer.as_ref().filter(|_| closed_at.is_none() || arrived < closed_at)?;
        Some((offer.clone(), closed_at.is_some()))
    }

    pub fn is_receiving(&self, call: Sequence) -> bool {
        self.receiving.contains(&call)
    }

    pub fn is_between_others(&self, call: Sequence) -> bool {
        self.receiving.iter().any(|it| *it < call) && self.receiving.iter().any(|it| *it > call)
    }

    pub fn is_streaming(&self) -> bool {
        self.is_streaming
    }

    pub fn was_soft_purged_since(&self, call: Sequence) -> bool {
        self.soft_purged_at > call
    }

    pub fn outcome(&self) -> Option<&Outcome<P>> {
        if let Phase::Done(outcome) = &self.phase { Some(outcome) } else { None }
    }

    pub fn answers_labels(&self) -> Box<[Label]> {
        if let Some(Outcome::Answered(answer)) = self.outcome() {
            answer.entry.labels.clone()
        } else {
            Box::default()
        }
    }

    pub fn unshared(&self) -> Option<Reason> {
        if let Phase::Unshared(reason) = self.phase { Some(reason) } else { None }
    }

    /// Whether its waiters have had their answer, or been sent away.
    pub fn is_closed(&self) -> bool {
        matches!(self.phase, Phase::Unshared(_) | Phase::Done(_))
    }

    /// Whether it is listed though it has no call and nobody who would make one.
    pub fn is_spent(&self) -> bool {
        self.is_listed && self.calls == 0 && (self.waiters == 0 || self.is_closed())
    }

    /// Whether one more failure or rejection ends the flight.
    pub fn is_last_try(&self) -> bool {
        self.errors >= MOST_ERRORS - 1
    }

    pub fn is_listed(&self) -> bool {
        self.is_listed
    }

    pub fn is_attended(&self) -> bool {
        self.waiters + self.leaders > 0
    }

    pub fn has_waiters(&self) -> bool {
        self.waiters > 0
    }

    pub fn is_nested(&self) -> bool {
        self.is_nested
    }

    pub fn demand(&self) -> usize {
        self.demand
    }

    pub fn lease_version(&self) -> u64 {
        self.lease.as_deref().map_or(0, TierLease::version)
    }

    pub fn result(&self) -> Option<&WarmResult<P>> {
        self.result.as_ref()
    }

    pub fn span(&self) -> &Span {
        &self.span
    }
}
