//! Asks the shared tier before a flight's first call.
//!
//! Either the tier's reply ends the flight, or the flight goes on to the origin, holding the fleet's
//! lease on its key if there is one to be had.

use std::time::Duration;

use tokio::time::{Instant, timeout};

use super::guard::CallGuard;
use crate::engine::entry::{Entry, History, RefreshError};
use crate::engine::flight::{CallEnd, State};
use crate::engine::store::MarkerKind;
use crate::freshness::{Lifetimes, Stage};
use crate::observe::{Reason, Source};
use crate::origin::OriginPermit;
use crate::protocol::Protocol;
use crate::tier::{FetchedEntry, Question, TierReply};

impl<P: Protocol> CallGuard<P> {
    /// Asks on behalf of the flight's waiters. They all keep their requests, since the tier may say
    /// that the key is uncacheable. If the origin must be called, one of them then leads.
    pub(in crate::engine) async fn ask_tier_for_waiters(mut self, lifetimes: Lifetimes) {
        let flight = self.flight.clone();
        tokio::select! {
            biased;
            () = self.ask_tier(&lifetimes) => {}
            () = flight.until(|state| (!state.is_attended()).then_some(())) => {}
        }
    }

    /// Returns whether the origin is to be called.
    pub(super) async fn ask_before_refresh(&mut self, lifetimes: &Lifetimes) -> bool {
        let context = self.context.clone();
        if self.asks_tier {
            tokio::select! {
                () = self.ask_tier(lifetimes) => {}
                () = context.background.cancelled() => return false,
            }
        }
        !self.has_ended
    }

    /// Asks before a refresh, and takes a permit if the origin is to be called and has room now.
    pub(super) async fn prepare_refresh(&mut self, lifetimes: &Lifetimes) -> Option<OriginPermit> {
        self.ask_before_refresh(lifetimes).await.then_some(())?;
        let context = &self.context;
        let permit = context.settings.gate.try_enter(self.route, self.flight.key().hash);
        if permit.is_none() {
            // The pause spares the tier the same question from every request.
            context.back_off(self.previous.as_ref(), RefreshError::Refused, Duration::ZERO);
        }
        permit
    }

    /// Takes the key's lease from whichever node has it, for a value that is at hand.
    pub(in crate::engine) async fn preempt_tier(&mut self, lifetimes: &Lifetimes) {
        if let Some(tier) = &self.context.tier {
            let lease = tier.preempt(self.question(lifetimes)).await;
            self.flight.apply(|state| state.tier_answered(self.sequence, lease, false));
        }
    }

    /// The call has ended afterwards, unless the origin must be called.
    async fn ask_tier(&mut self, lifetimes: &Lifetimes) {
        let context = self.context.clone();
        let Some(tier) = &context.tier else { return };
        let mut errors_heard = None;
        loop {
            let question = Question { errors_heard, ..self.question(lifetimes) };
            let asked = tier.ask(question, &context.observer);
            // Nobody hangs on another node's call either.
            let reply = timeout(context.settings.fill_timeout, asked).await;
            let was_late = reply.is_err();
            return match reply.unwrap_or(TierReply::CallOrigin(None)) {
                TierReply::CallOrigin(lease) => {
                    self.flight.apply(|state| state.tier_answered(self.sequence, lease, was_late))
                }
                TierReply::Error { version } => {
                    self.flight.apply(|state| {
                        state.count_error();
                        state.falter();
                    });
                    errors_heard = Some(version);
                    continue;
                }
                TierReply::Failure(failure) => {
                    self.flight.apply(State::count_error);
                    self.fail(failure);
                }
                // A body that the tier cannot carry may still be shared within each node.
                TierReply::Unshareable(Reason::TooLarge | Reason::OutOfMemory | Reason::Stream) => {
                    self.flight.apply(|state| state.tier_answered(self.sequence, None, false))
                }
                TierReply::Unshareable(reason) => self.end_as_uncacheable(reason),
                TierReply::Variants(rule) => {
                    let mut marker =
                        Some(self.marker(self.flight.key(), MarkerKind::Variants(rule.clone())));
                    self.end(|shard, is_listed| {
                        marker.take_if(|_| is_listed).map(|marker| shard.put(marker));
                        CallEnd::LookAgain(Some(rule))
                    });
                }
                TierReply::Entry(fetched) => self.adopt(fetched),
            };
        }
    }

    fn question<'a>(&'a self, lifetimes: &'a Lifetimes) -> Question<'a, P> {
        let (flight, to) = (&self.flight, &self.flight.to);
        let previous = self.previous.as_ref().map(|entry| (entry.version, entry.age()));
        Question {
            protocol: &self.context.protocol,
            key: &flight.key().key,
            base_key: &to.base.key,
            labels: &to.labels,
            lifetimes,
            previous,
            errors_heard: None,
        }
    }

    /// Stores another node's entry. Unless it is fresh, the waiters look for it in the store, and
    /// treat it as they would any stale entry.
    fn adopt(&mut self, fetched: FetchedEntry<P>) {
        let FetchedEntry { mut value, freshness, tags, heap_size, version, is_soft_purged } =
            fetched;
        P::track_readers(&mut value, self.context.charge());
        let (key, labels) = (self.flight.key().key.clone(), self.labels_with(tags));
        let (sequence, history) = (self.sequence, History::starting(Instant::now()));
        let entry = Entry { key, value, labels, version, sequence, freshness, history };
        if is_soft_purged {
            entry.set_soft_purged();
        }
        let is_answer = heap_size.is_none()
            || (freshness.stage(Duration::ZERO) == Stage::Fresh && !is_soft_purged);
        self.store(entry, None, heap_size, is_answer.then_some(Source::Tier));
    }
}
