//! The one decision, made under the ledger's lock, of what a request does next.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::Notify;

use super::call::Seat;
use super::entry::Setback;
use super::errand::{Errand, Intent};
use super::flight::{Flight, Outcome, State};
use super::freshness::Phase;
use super::ledger::Writer;
use super::lineage::Lineage;
use super::serve::{Found, Source};
use super::store::Content;
use super::waiter::Waiter;
use super::{Alone, Caller, Engine, Entry, Protocol, Ticket};
use crate::Reason;
use crate::origin::{BackgroundPermit, Pass};
use crate::sync::Mutex;

pub(super) enum Plan<'a, P: Protocol> {
    Replay(Found<P>),
    ReplayAndRefresh(Found<P>, Seat<P>, BackgroundPermit),
    Lead(Seat<P>),
    Wait(Waiter<'a, P>),
    Alone(Alone),
}

/// What a request remembers from one flight to the next.
pub(super) struct Visit<P: Protocol> {
    /// Taken when it first waits.
    pub arrived: Option<Ticket>,
    /// The split that sent it on from the last flight, in case the store did not keep it.
    pub split: Option<P::Split>,
    pub errand: Option<Arc<Errand<P>>>,
}

impl<P: Protocol> Visit<P> {
    /// What it adds to its call's priority in the budget.
    pub fn demand(&self) -> usize {
        self.errand.is_none().into()
    }

    pub fn is_insert(&self) -> bool {
        self.errand.as_ref().is_some_and(|errand| errand.intent == Intent::Insert)
    }

    /// Whether it would take a stale value, if it may, sooner than wait for a flight in this state.
    pub fn would_give_up(&self, flight: &State<P>) -> bool {
        flight.failing || (flight.place.is_some() && self.errand.is_none())
    }
}

/// An entry that answers a request, and the right to refresh it if that is due.
struct Use<P: Protocol> {
    found: Found<P>,
    refresh: Option<(BackgroundPermit, Option<Pass>)>,
}

/// What the store holds for a request.
struct Lookup<P: Protocol> {
    variant_key: Option<P::Key>,
    entry: Option<Arc<Entry<P>>>,
    pass: Option<Reason>,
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
        let key = lookup.variant_key.as_ref().unwrap_or(caller.key());
        let mut flight = writer.flights.get(key).cloned();
        if flight.as_ref().is_some_and(|flight| Lineage::is_inside((self.id(), flight.ticket))) {
            return Plan::Alone(Alone::Reentered);
        }

        let usable = lookup.entry.as_ref().map(|entry| (entry, entry.age()));
        let usable = usable.filter(|(entry, age)| caller.accepts(&entry.value, Some(*age)));
        let pass = match (visit.errand.as_ref().map(|errand| errand.intent), usable) {
            (Some(Intent::Insert), _) => {
                if let Some(older) = flight.take() {
                    writer.unlist(&older);
                    older.changes.notify_waiters();
                }
                Some(Pass::default())
            }
            (Some(Intent::Warm), Some((entry, age))) if self.is_restful(entry, age) => {
                return Plan::Replay(Found { entry: entry.clone(), age, source: Source::Fresh });
            }
            (None, Some((entry, age))) => {
                match self.use_of(entry, age, caller, flight.as_deref()) {
                    Some(Use { found, refresh: None }) => return Plan::Replay(found),
                    Some(Use { found, refresh: Some((permit, pass)) }) => {
                        let seat = self.lead(&mut writer, caller, lookup, flight, pass);
                        return Plan::ReplayAndRefresh(found, seat, permit);
                    }
                    None => None,
                }
            }
            _ => None,
        };

        match flight {
            Some(flight) if !flight.state().has_vacancy() => {
                if let Some(reason) = flight.state().released() {
                    return Plan::Alone(Alone::Unshareable(reason));
                }
                visit.arrived.get_or_insert_with(|| writer.next_ticket());
                self.board(&flight, visit);
                Plan::Wait(Waiter::join(self, flight, visit.demand()))
            }
            flight => {
                let seat = self.lead(&mut writer, caller, lookup, flight, pass);
                self.board(&seat.flight, visit);
                Plan::Lead(seat)
            }
        }
    }

    fn use_of(
        &self,
        entry: &Arc<Entry<P>>,
        age: Duration,
        caller: &impl Caller<P>,
        flight: Option<&Flight<P>>,
    ) -> Option<Use<P>> {
        entry.set_read();
        let (wants_call, is_queued) = flight.map_or((true, false), |flight| {
            let state = flight.state();
            (state.has_vacancy(), state.place.is_some())
        });
        let setbacks = entry.setbacks();
        let may_call = wants_call && age >= setbacks.retry_at;
        let found = Found { entry: entry.clone(), age, source: self.source_of(entry, age) };
        let wants_refresh = (found.source != Source::Fresh || entry.is_due()) && caller.may_store();
        let refresh = match entry.freshness.phase(age) {
            Phase::Fresh | Phase::Stale if wants_refresh && may_call => self.try_refresh(entry),
            Phase::Fresh | Phase::Stale => None,
            Phase::Reserve if is_queued => None,
            Phase::Reserve if setbacks.last == Some(Setback::Failed) && !may_call => None,
            Phase::Reserve | Phase::Expired => return None,
        };
        if wants_refresh && refresh.is_none() {
            entry.begin_lull(age);
        }
        Some(Use { found, refresh })
    }

    /// A refresh never queues. With a fleet it needs a pass only once it has the lease.
    fn try_refresh(&self, entry: &Entry<P>) -> Option<(BackgroundPermit, Option<Pass>)> {
        let permit = self.background.try_enter()?;
        let pass = if self.fleet.is_some() { None } else { Some(self.try_admit(&entry.key)?) };
        Some((permit, pass))
    }

    /// Whether an entry needs no refresh yet.
    fn is_restful(&self, entry: &Entry<P>, age: Duration) -> bool {
        self.source_of(entry, age) == Source::Fresh && !entry.is_due()
    }

    /// Notes who is going to wait for `flight`.
    fn board(&self, flight: &Arc<Flight<P>>, visit: &Visit<P>) {
        if let Some(errand) = &visit.errand {
            errand.board(flight);
        }
        if Lineage::holds_permit_of(self.settings.gate.budget_id()) {
            flight.update(|state| state.is_sponsored = true);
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
        pass: Option<Pass>,
    ) -> Seat<P> {
        let ticket = writer.next_ticket();
        let flight = flight.unwrap_or_else(|| {
            let base_key = lookup.variant_key.is_some().then(|| caller.key().clone());
            let key = lookup.variant_key.unwrap_or_else(|| caller.key().clone());
            let mut labels = caller.labels();
            if let Some(fleet) = &self.fleet {
                labels.extend(fleet.labels(base_key.as_ref().unwrap_or(&key), &labels));
            }
            let flight = Arc::new(Flight {
                ticket,
                key,
                base_key,
                labels,
                inherited_labels: lookup.entry.as_ref().map_or(Vec::new(), |e| e.labels.to_vec()),
                // A key that skips the queue still has one call watched, for a shareable response.
                state: Mutex::new(State::new(lookup.pass.map(Outcome::Released))),
                changes: Notify::new(),
            });
            writer.list(&flight);
            flight
        });
        Seat::take(self, flight, ticket, lookup.entry, pass)
    }
}
