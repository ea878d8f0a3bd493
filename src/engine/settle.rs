//! What the end of a call does to the store and to its flight.

use std::sync::Arc;
use std::time::Duration;

use super::call::Seat;
use super::entry::Setback;
use super::flight::{Flight, Outcome};
use super::freshness::{Freshness, Phase};
use super::ledger::Writer;
use super::store::Content;
use super::{Engine, Entry, Fate, Lifetimes, Protocol, Shareable, Ticket, Verdict};
use crate::origin::Refusal;

/// The first call that goes wrong may be its request's fault. The second speaks for all.
const STRIKES: u8 = 2;

/// What came of a call, and of its flight if that is over.
type Ending<P> = (Fate<P>, Option<Outcome<P>>);

impl<P: Protocol> Seat<P> {
    /// Returns whether the value was stored.
    pub(super) fn settle(&mut self, verdict: Verdict<P>, lifetimes: &Lifetimes) -> bool {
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
                    (Fate::NotStored(P::describe(reason)), None)
                }
            }),
            Verdict::Failed(failure) => self.end(|seat, _| {
                (
                    Fate::Failed,
                    seat.strike(Setback::Failed).then(|| Outcome::Failed(Arc::new(failure))),
                )
            }),
        }
    }

    /// Ends a call that may not go.
    pub(super) fn refuse(&mut self, refusal: Refusal) {
        self.end(|_, _| (Fate::Shed, Some(Outcome::Refused(refusal))));
    }

    /// Ends a call that was dropped.
    pub(super) fn abandon(&mut self) {
        self.end(|seat, writer| {
            let released = seat.flight.state().released();
            // A stream that was given up: spare the next crowd the wait.
            released.map_or((Fate::Failed, None), |reason| seat.skip_queue(writer, reason))
        });
    }

    /// Takes the call out of its flight, and returns whether it was stored.
    fn end(&mut self, conclude: impl FnOnce(&Self, &mut Writer<P>) -> Ending<P>) -> bool {
        if self.is_settled {
            return false;
        }
        self.pass = None;
        let mut writer = self.engine.write();
        let (fate, outcome) = conclude(self, &mut writer);
        let is_stored = matches!(fate, Fate::Stored(_));
        self.is_settled = true;
        if outcome.is_some() {
            writer.unlist(&self.flight);
        }
        let mut state = self.flight.state();
        state.calls -= 1;
        state.timely_call.take_if(|ticket| *ticket == self.ticket);
        if state.outcome.is_none() {
            (state.outcome, state.fate) = (outcome, Some(fate));
        } else {
            state.fate.get_or_insert(fate);
        }
        drop(state);
        writer.unlist_if_spent(&self.flight);
        drop(writer);
        self.flight.changes.notify_waiters();
        is_stored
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

        self.end(|seat, writer| {
            let tags = &entry.labels[seat.flight.labels.len()..];
            let purged_at = writer.purges.first_covering(tags, seat.ticket);
            let may_write = seat.flight.state().listed && purged_at.is_none();
            if may_write {
                seat.note_split(writer, split.as_ref(), &entry.key);
            }
            let fate = if !may_write {
                Fate::NotStored("invalidated")
            } else if !keep {
                writer.remove(&entry.key, seat.ticket);
                Fate::NotStored("no-lifetime")
            } else if writer.put(&entry.key, Content::Entry(entry.clone()), seat.ticket, heap_size)
            {
                Fate::Stored(entry.clone())
            } else {
                Fate::NotStored("out-of-memory")
            };
            (fate, Some(Outcome::Shared { entry: entry.clone(), split, purged_at }))
        })
    }

    /// Points the flight's base key at its variants, of which the response is `variant_key`'s.
    fn note_split(&self, writer: &mut Writer<P>, split: Option<&P::Split>, variant_key: &P::Key) {
        let Flight { key, base_key, .. } = &*self.flight;
        if let Some(split) = split {
            writer.put(
                base_key.as_ref().unwrap_or(key),
                Content::Split(split.clone()),
                self.ticket,
                0,
            );
        }
        if base_key.is_some() && key != variant_key {
            writer.remove(key, self.ticket);
        }
    }

    /// Makes the key skip the queue, in place of any entry that it had.
    fn skip_queue(&self, writer: &mut Writer<P>, reason: P::Reason) -> Ending<P> {
        if self.flight.state().listed && !self.is_probe {
            writer.put(&self.flight.key, Content::Pass(reason), self.ticket, 0);
        }
        (Fate::NotStored(P::describe(reason)), Some(Outcome::Released(reason)))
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
        flight.update(|state| {
            state.timely_call.take_if(|timely| *timely == ticket);
            state.failing = true;
            state.fate.get_or_insert(
                released.map_or(Fate::Failed, |it| Fate::NotStored(P::describe(it))),
            );
        });
    }

    fn back_off(&self, entry: Option<&Entry<P>>, setback: Setback) {
        if let Some(entry) = entry {
            entry.back_off(setback, self.settings.backoff, self.random.draw());
        }
    }
}
