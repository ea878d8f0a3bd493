//! The one decision, made under the ledger's lock, of what a request does next.

use std::sync::{Arc, Mutex};

use tokio::sync::Notify;

use super::call::Seat;
use super::entry::Setback;
use super::flight::{Flight, Outcome, State};
use super::freshness::Phase;
use super::ledger::Writer;
use super::lineage::Lineage;
use super::serve::{Found, Source};
use super::store::Content;
use super::{Alone, Caller, Engine, Entry, Protocol, Ticket};
use crate::origin::BackgroundPermit;

pub(super) enum Plan<'a, P: Protocol> {
    Replay(Found<P>),
    ReplayAndRefresh(Found<P>, Seat<P>, BackgroundPermit),
    Lead(Seat<P>),
    Wait(Waiter<'a, P>),
    Alone(Alone<P::Reason>),
}

/// What a request remembers from one flight to the next.
pub(super) struct Visit<P: Protocol> {
    /// Taken when it first waits.
    pub arrived: Option<Ticket>,
    /// The split that sent it on from the last flight, in case the store did not keep it.
    pub split: Option<P::Split>,
}

/// What the store holds for a request.
struct Lookup<P: Protocol> {
    variant_key: Option<P::Key>,
    entry: Option<Arc<Entry<P>>>,
    pass: Option<P::Reason>,
}

impl<P: Protocol> Engine<P> {
    pub(super) fn plan<'a>(
        self: &'a Arc<Self>,
        caller: &impl Caller<P>,
        visit: &mut Visit<P>,
    ) -> Plan<'a, P> {
        // Looking under the lock means that a flight and its value cannot both be missed.
        let mut writer = self.write();
        let lookup = self.look_up(caller, visit.split.as_ref());
        let flight =
            writer.flights.get(lookup.variant_key.as_ref().unwrap_or(caller.key())).cloned();
        if flight.as_ref().is_some_and(|flight| Lineage::is_inside((self.id(), flight.ticket))) {
            return Plan::Alone(Alone::Reentered);
        }
        let wants_call = flight.as_ref().is_none_or(|flight| flight.state().has_vacancy());

        if let Some(entry) = lookup.entry.clone()
            && let age = entry.age()
            && caller.accepts(&entry.value, Some(age))
        {
            let setbacks = entry.setbacks();
            let may_call = wants_call && age >= setbacks.retry_at;
            match entry.freshness.phase(age) {
                phase @ (Phase::Fresh | Phase::Stale) => {
                    let is_stale = phase == Phase::Stale || self.is_outdated(&entry);
                    let refresh = (is_stale || entry.is_due()) && may_call && caller.may_store();
                    let source = if is_stale { Source::Stale } else { Source::Fresh };
                    let found = Found { entry, age, source };
                    return match refresh.then(|| self.background.try_enter()).flatten() {
                        Some(permit) => {
                            let seat = self.lead(&mut writer, caller, lookup, flight);
                            Plan::ReplayAndRefresh(found, seat, permit)
                        }
                        None => Plan::Replay(found),
                    };
                }
                Phase::Reserve if setbacks.last == Some(Setback::Failed) && !may_call => {
                    return Plan::Replay(Found { entry, age, source: Source::Fallback });
                }
                Phase::Reserve | Phase::Expired => {}
            }
        }

        match flight {
            Some(flight) if !wants_call => {
                if let Some(reason) = flight.state().released() {
                    return Plan::Alone(Alone::Unshareable(reason));
                }
                visit.arrived.get_or_insert_with(|| writer.next_ticket());
                flight.attend(|state| state.waiters += 1);
                Plan::Wait(Waiter { engine: self, flight })
            }
            flight => Plan::Lead(self.lead(&mut writer, caller, lookup, flight)),
        }
    }

    /// The value that may stand in for a failure, as the store has it now.
    pub(super) fn fallback(&self, caller: &impl Caller<P>) -> Option<Found<P>> {
        let entry = self.look_up(caller, None).entry?;
        let age = entry.age();
        let usable =
            entry.freshness.phase(age) != Phase::Expired && caller.accepts(&entry.value, Some(age));
        usable.then_some(Found { entry, age, source: Source::Fallback })
    }

    fn look_up(&self, caller: &impl Caller<P>, known_split: Option<&P::Split>) -> Lookup<P> {
        let store = self.store.read();
        let base = store.get(caller.key());
        let variant_key = match base {
            Some(Content::Split(split)) => Some(caller.variant_key(split)),
            Some(_) => None,
            None => known_split.map(|split| caller.variant_key(split)),
        };
        let (entry, pass) = match variant_key.as_ref().map_or(base, |key| store.get(key)) {
            Some(Content::Entry(entry)) => (Some(entry.clone()), None),
            Some(Content::Pass(reason)) => (None, Some(*reason)),
            Some(Content::Split(_)) | None => (None, None),
        };
        Lookup { variant_key, entry, pass }
    }

    /// Fills the vacancy in `flight`, or opens a flight.
    fn lead(
        self: &Arc<Self>,
        writer: &mut Writer<P>,
        caller: &impl Caller<P>,
        lookup: Lookup<P>,
        flight: Option<Arc<Flight<P>>>,
    ) -> Seat<P> {
        let ticket = writer.next_ticket();
        let flight = flight.unwrap_or_else(|| {
            let base_key = lookup.variant_key.is_some().then(|| caller.key().clone());
            let flight = Arc::new(Flight {
                ticket,
                key: lookup.variant_key.unwrap_or_else(|| caller.key().clone()),
                base_key,
                labels: caller.labels(),
                inherited_labels: lookup.entry.as_ref().map_or(Vec::new(), |e| e.labels.to_vec()),
                // A key that skips the queue still has one call watched, for a shareable response.
                state: Mutex::new(State::new(lookup.pass.map(Outcome::Released))),
                changes: Notify::new(),
            });
            writer.list(&flight);
            flight
        });
        Seat::take(self, flight, ticket, lookup.entry)
    }
}

/// A request's place in a flight.
pub(super) struct Waiter<'a, P: Protocol> {
    engine: &'a Arc<Engine<P>>,
    pub flight: Arc<Flight<P>>,
}

impl<P: Protocol> Waiter<'_, P> {
    /// Fills the flight's vacancy, unless another waiter was quicker.
    pub fn try_lead(&self) -> Option<Seat<P>> {
        let mut writer = self.engine.write();
        self.flight.state().has_vacancy().then_some(())?;
        let previous = self.engine.store.read().peek_entry(&self.flight.key).cloned();
        Some(Seat::take(self.engine, self.flight.clone(), writer.next_ticket(), previous))
    }
}

impl<P: Protocol> Drop for Waiter<'_, P> {
    fn drop(&mut self) {
        let is_spent = self.flight.attend(|state| {
            state.waiters -= 1;
            state.is_spent()
        });
        if is_spent {
            self.engine.write().unlist_if_spent(&self.flight);
        }
    }
}
