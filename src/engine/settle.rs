//! What the end of a call does to the store and to its flight.

use std::sync::Arc;
use std::time::Duration;

use super::call::Seat;
use super::entry::Setback;
use super::flight::{Flight, Outcome};
use super::freshness::{Freshness, Phase};
use super::ledger::Writer;
use super::store::Content;
use super::{Engine, Entry, Lifetimes, Protocol, Shareable, Ticket, Verdict};

/// The first call that goes wrong may be its request's fault. The second speaks for all.
const STRIKES: u8 = 2;

impl<P: Protocol> Seat<P> {
    /// Returns whether the value was stored.
    pub(super) fn settle(&mut self, verdict: Verdict<P>, lifetimes: &Lifetimes) -> bool {
        let mut stored = false;
        match verdict {
            Verdict::Shareable(shareable) => stored = self.share(shareable, lifetimes),
            Verdict::Unshareable(reason) => self.end(|seat, writer| seat.pass(writer, reason)),
            Verdict::Rejected(reason) => self.end(|seat, writer| {
                let again = seat.previous.as_ref().and_then(|entry| entry.setbacks().last);
                let is_out = seat.strike(Setback::Rejected) || again == Some(Setback::Rejected);
                is_out.then(|| seat.pass(writer, reason)).flatten()
            }),
            Verdict::Failed(failure) => self.end(|seat, _| {
                seat.strike(Setback::Failed).then(|| Outcome::Failed(Arc::new(failure)))
            }),
        }
        stored
    }

    /// Ends a call that was dropped.
    pub(super) fn abandon(&mut self) {
        self.end(|seat, writer| {
            // A stream that was given up: spare the next crowd the wait.
            let reason = seat.flight.state().released()?;
            seat.pass(writer, reason)
        });
    }

    /// Takes the call out of its flight, which is over if `conclude` gives an outcome.
    fn end(&mut self, conclude: impl FnOnce(&Self, &mut Writer<P>) -> Option<Outcome<P>>) {
        if self.is_settled {
            return;
        }
        let mut writer = self.engine.write();
        let outcome = conclude(self, &mut writer);
        self.is_settled = true;
        if outcome.is_some() {
            writer.unlist(&self.flight);
        }
        let mut state = self.flight.state();
        state.calls -= 1;
        state.timely_call.take_if(|ticket| *ticket == self.ticket);
        if state.outcome.is_none() {
            state.outcome = outcome;
        }
        drop(state);
        writer.unlist_if_spent(&self.flight);
        drop(writer);
        self.flight.changes.notify_waiters();
    }

    fn share(&mut self, shareable: Shareable<P>, lifetimes: &Lifetimes) -> bool {
        let Shareable { value, terms, keep_expired, tags, heap_size, variant } = shareable;
        let freshness =
            Freshness::new(terms, lifetimes, self.started.elapsed(), self.engine.random.draw());
        let keep =
            freshness.is_some_and(|it| keep_expired || it.phase(Duration::ZERO) != Phase::Expired);
        // A variant's response that declares no split stays that variant's (RFC 9111, 4.1).
        let (split, key) = variant.unzip();
        let key = key.unwrap_or_else(|| self.flight.key.clone());
        let labels = self.flight.labels.iter().cloned().chain(tags).collect();
        let entry =
            Arc::new(Entry::new(key, value, labels, self.ticket, freshness.unwrap_or_default()));

        let mut stored = false;
        self.end(|Self { flight, ticket, .. }, writer| {
            let tags = &entry.labels[flight.labels.len()..];
            let purged_at = writer.purges.first_covering(tags, *ticket);
            if flight.state().listed && purged_at.is_none() {
                if let Some(split) = &split {
                    let base_key = flight.base_key.as_ref().unwrap_or(&flight.key);
                    writer.put(base_key, Content::Split(split.clone()), *ticket, 0);
                }
                if flight.base_key.is_some() && flight.key != entry.key {
                    writer.remove(&flight.key, *ticket);
                }
                if keep {
                    stored =
                        writer.put(&entry.key, Content::Entry(entry.clone()), *ticket, heap_size);
                } else {
                    writer.remove(&entry.key, *ticket);
                }
            }
            Some(Outcome::Shared { entry: entry.clone(), split, purged_at })
        });
        stored
    }

    /// Makes the key skip the queue, in place of any entry that it had.
    fn pass(&self, writer: &mut Writer<P>, reason: P::Reason) -> Option<Outcome<P>> {
        if self.flight.state().listed && !self.is_probe {
            writer.put(&self.flight.key, Content::Pass(reason), self.ticket, 0);
        }
        Some(Outcome::Released(reason))
    }

    /// Counts a call that went wrong, and returns whether the flight has had its last.
    fn strike(&self, setback: Setback) -> bool {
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
        match released {
            Some(reason) if listed => {
                writer.put(&flight.key, Content::Pass(reason), ticket, 0);
                writer.unlist(flight);
            }
            None if listed => {
                self.back_off(
                    self.store.read().peek_entry(&flight.key).map(Arc::as_ref),
                    Setback::Failed,
                );
            }
            _ => {}
        }
        drop(writer);
        flight.update(|state| {
            state.timely_call.take_if(|timely| *timely == ticket);
            state.failing = true;
        });
    }

    fn back_off(&self, entry: Option<&Entry<P>>, setback: Setback) {
        if let Some(entry) = entry {
            entry.back_off(setback, self.settings.backoff, self.random.draw());
        }
    }
}
