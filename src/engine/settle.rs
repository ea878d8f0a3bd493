//! What the end of a call does to the store and to its flight.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use super::call::Seat;
use super::entry::Setback;
use super::flight::{Flight, Outcome};
use super::freshness::{Freshness, Phase};
use super::ledger::Writer;
use super::store::Content;
use super::{Engine, Entry, Fate, Lifetimes, Protocol, Shareable, Source, Ticket, Verdict};
use crate::Reason;
use crate::observe::Count;
use crate::origin::Refusal;

/// The first call that goes wrong may be its request's fault. The second speaks for all.
const STRIKES: u8 = 2;

/// What came of a call, and of its flight if that is over.
pub(super) type Ending<P> = (Option<Fate<P>>, Option<Outcome<P>>);

impl<P: Protocol> Seat<P> {
    /// Returns whether the value was stored.
    pub(super) fn settle(&mut self, verdict: Verdict<P>, lifetimes: &Lifetimes) -> bool {
        if self.is_settled {
            return false;
        }
        if let Verdict::Failed(_) = verdict {
            self.engine.observer().count(Count::Failure);
        }
        match &verdict {
            Verdict::Failed(failure) if !P::blames_origin(failure) => {}
            _ => self
                .engine
                .settings
                .gate
                .record(&self.flight.key, matches!(verdict, Verdict::Failed(_))),
        }
        match verdict {
            Verdict::Shareable(shareable) => self.share(shareable, lifetimes),
            Verdict::Unshareable(reason) => {
                self.end(|seat, writer| seat.skip_queue(writer, reason))
            }
            Verdict::Rejected(reason) => self.end(|seat, writer| {
                let last = seat.previous.as_ref().and_then(|entry| entry.setbacks().last);
                if seat.strike(Setback::Rejected) || last == Some(Setback::Rejected) {
                    seat.skip_queue(writer, reason)
                } else {
                    (Some(Fate::NotStored(reason)), None)
                }
            }),
            Verdict::Failed(failure) => self.end(|seat, _| {
                (
                    Some(Fate::Failed),
                    seat.strike(Setback::Failed).then(|| Outcome::Failed(Arc::new(failure))),
                )
            }),
        }
    }

    /// Ends a call that may not go.
    pub(super) fn refuse(&mut self, refusal: Refusal) {
        self.end(|_, _| (Some(Fate::Shed), Some(Outcome::Refused(refusal))));
    }

    /// Leaves the call to a waiter.
    pub(super) fn pass_on(&mut self) {
        self.end(|_, _| (None, None));
    }

    /// Ends a refresh that may not go now, and spares the fleet the question for a while.
    pub(super) fn put_off(&mut self) {
        self.engine.back_off(self.previous.as_deref(), Setback::PutOff);
        self.pass_on();
    }

    /// Ends a call that was dropped.
    pub(super) fn abandon(&mut self) {
        self.end(|seat, writer| {
            let released = seat.flight.state().released();
            // A stream that was given up: spare the next crowd the wait.
            released.map_or((Some(Fate::Failed), None), |reason| seat.skip_queue(writer, reason))
        });
    }

    /// Takes the call out of its flight, and returns whether it was stored.
    pub(super) fn end(
        &mut self,
        conclude: impl FnOnce(&Self, &mut Writer<P>) -> Ending<P>,
    ) -> bool {
        if self.is_settled {
            return false;
        }
        self.pass = None;
        let mut writer = self.engine.write();
        let (fate, outcome) = conclude(self, &mut writer);
        let is_stored = matches!(fate, Some(Fate::Stored(_)));
        self.is_settled = true;
        if outcome.is_some() {
            writer.unlist(&self.flight);
        }
        let mut state = self.flight.state();
        state.calls -= 1;
        state.timely_call.take_if(|ticket| *ticket == self.ticket);
        state
            .span
            .record("waiters", state.waiters)
            .record("outcome", fate.as_ref().map(Fate::as_str));
        let has_claim = state.claim.is_some();
        if state.outcome.is_none() {
            (state.outcome, state.fate) = (outcome.clone(), fate);
        } else if state.fate.is_none() {
            state.fate = fate;
        }
        drop(state);
        writer.unlist_if_spent(&self.flight);
        drop(writer);
        if has_claim {
            self.flight.release_lease(outcome.as_ref());
        }
        self.flight.changes.notify_waiters();
        is_stored
    }

    fn share(&mut self, shareable: Shareable<P>, lifetimes: &Lifetimes) -> bool {
        let Shareable { value, terms, keep_expired, mut tags, heap_size, variant } = shareable;
        let now = Instant::now();
        let freshness =
            Freshness::new(terms, lifetimes, now - self.started, self.engine.random.draw());
        let keep =
            freshness.is_some_and(|it| keep_expired || it.phase(Duration::ZERO) != Phase::Expired);
        // A variant's response that declares no split stays that variant's (RFC 9111, 4.1).
        let (split, key) = variant.unzip();
        let key = key.unwrap_or_else(|| self.flight.key.clone());
        let mut version = 0;
        if let Some(fleet) = &self.engine.fleet {
            tags.iter_mut().for_each(|tag| *tag = fleet.tag(tag));
            version = self.flight.state().claim.as_ref().map_or(0, |claim| claim.version());
        }
        let labels = self.flight.labels.iter().cloned().chain(tags).collect();
        let entry = Arc::new(Entry::new(
            key,
            value,
            labels,
            self.ticket,
            freshness.unwrap_or_default(),
            now,
            version,
        ));
        self.end(|seat, writer| {
            let (fate, purged_at) = seat.store(writer, &entry, split.as_ref(), keep, heap_size);
            (
                Some(fate),
                Some(Outcome::Shared {
                    entry: entry.clone(),
                    split,
                    purged_at,
                    source: Source::Collapsed,
                }),
            )
        })
    }

    /// Writes `entry` unless a purge got there first. Gives that purge too, if it was by tag.
    pub(super) fn store(
        &self,
        writer: &mut Writer<P>,
        entry: &Arc<Entry<P>>,
        split: Option<&P::Split>,
        keep: bool,
        heap_size: usize,
    ) -> (Fate<P>, Option<Ticket>) {
        let purged_at =
            writer.purges.first_covering(&entry.labels[self.flight.labels.len()..], self.ticket);
        if !self.flight.state().listed || purged_at.is_some() {
            return (Fate::NotStored(Reason::Invalidated), purged_at);
        }
        self.note_split(writer, split, &entry.key);
        let fate = if !keep {
            writer.remove(&entry.key, self.ticket);
            Fate::NotStored(Reason::NoLifetime)
        } else if writer.put(&entry.key, Content::Entry(entry.clone()), self.ticket, heap_size) {
            Fate::Stored(entry.clone())
        } else {
            Fate::NotStored(Reason::OutOfMemory)
        };
        (fate, None)
    }

    /// Points the flight's base key at its variants, of which the response is `variant_key`'s.
    fn note_split(&self, writer: &mut Writer<P>, split: Option<&P::Split>, variant_key: &P::Key) {
        let Flight { key, base_key, .. } = &*self.flight;
        if let Some(split) = split {
            writer.put(self.flight.unsplit_key(), Content::Split(split.clone()), self.ticket, 0);
        }
        if base_key.is_some() && key != variant_key {
            writer.remove(key, self.ticket);
        }
    }

    /// Makes the key skip the queue, in place of any entry that it had.
    pub(super) fn skip_queue(&self, writer: &mut Writer<P>, reason: Reason) -> Ending<P> {
        if self.flight.state().listed && !self.is_probe {
            writer.put(&self.flight.key, Content::Pass(reason), self.ticket, 0);
        }
        (Some(Fate::NotStored(reason)), Some(Outcome::Released(reason)))
    }

    /// Counts a call that went wrong, and returns whether the flight has had its last.
    pub(super) fn strike(&self, setback: Setback) -> bool {
        self.engine.back_off(self.previous.as_deref(), setback);
        let mut state = self.flight.state();
        state.failing |= setback == Setback::Failed;
        state.strikes = state.strikes.saturating_add(1);
        state.strikes >= STRIKES
    }
}

impl<P: Protocol> Engine<P> {
    /// The call with `ticket` has passed `fill_timeout`: let another go beside it.
    pub(super) fn overdue(&self, flight: &Flight<P>, ticket: Ticket) {
        let mut writer = self.write();
        let (listed, released) = {
            let state = flight.state();
            (state.listed, state.released())
        };
        if let Some(reason) = released {
            if listed {
                writer.put(&flight.key, Content::Pass(reason), ticket, 0);
                writer.unlist(flight);
            }
        } else {
            self.settings.gate.record(&flight.key, true);
            let store = self.store.read();
            self.back_off(
                store.peek_entry(&flight.key).filter(|_| listed).map(Arc::as_ref),
                Setback::Failed,
            );
        }
        drop(writer);
        // A stream that is given up must not keep the fleet's lease.
        flight.release_lease(released.map(Outcome::Released).as_ref());
        flight.update(|state| {
            state.timely_call.take_if(|timely| *timely == ticket);
            state.failing = true;
            state.fate.get_or_insert(released.map_or(Fate::Failed, |it| Fate::NotStored(it)));
        });
    }

    fn back_off(&self, entry: Option<&Entry<P>>, setback: Setback) {
        if let Some(entry) = entry {
            entry.back_off(setback, self.settings.backoff, self.random.draw());
        }
    }
}
