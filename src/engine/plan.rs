//! A request's arrival: it looks at its key under the shard's lock, and does what [`decide`] says.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use tokio::time::Instant;
use tracing::Span;

use super::call::{CallGuard, CallStack, Purpose, flight_id};
use super::context::{Context, Handle};
use super::decide::{Action, EntryView, Mode, Role, decide};
use super::entry::{Entry, RefreshError};
use super::flight::{Destination, Flight, Hashed, State};
use super::miss::Miss;
use super::store::{Item, Shard};
use super::warm::WarmRequest;
use crate::label::Sequence;
use crate::observe::{Cause, Count, Reason, Source};
use crate::protocol::Protocol;

/// An entry that answers a request.
pub(crate) struct Found<P: Protocol> {
    pub entry: Arc<Entry<P>>,
    pub age: Duration,
    pub source: Source,
}

/// Why a request is to make its own call, inline.
#[derive(Clone, Copy)]
pub(crate) enum Alone {
    Uncacheable(Reason),
    /// The request comes from inside the call that it would wait for.
    Reentered,
    /// No flight brought a response that suits it.
    Unmatched,
}

impl Alone {
    /// What the request is counted as, once it makes its call.
    pub fn count(self) -> Option<Count> {
        (!matches!(self, Self::Reentered)).then_some(Count::Miss)
    }
}

pub(super) enum Plan<'a, P: Protocol> {
    /// The request is answered, and may also be given to a refresh.
    Serve(Found<P>, Option<(CallGuard<P>, Purpose)>),
    Lead(CallGuard<P>),
    Wait(WaiterGuard<'a, P>),
    GoAlone(Alone),
    /// The key is backing off from this failure.
    Fail(Arc<P::Failure>),
    /// The key has as many calls as it may, all overtaken by purges, and one of them must end first.
    WaitForCalls(Vec<Arc<Flight<P>>>),
}

/// However often a key is purged, no more of its calls than this run at once, unless they are late.
const MOST_OVERTAKEN: usize = 2;

/// A request on its way through the engine, with what it remembers from one flight to the next.
pub(super) struct Visit<'a, P: Protocol, M> {
    pub context: &'a Handle<P>,
    pub miss: &'a M,
    pub warm: Option<Arc<WarmRequest<P>>>,
    pub mode: Mode,
    pub hash: u64,
    /// Whether it has waited too long for calls that purges have overtaken.
    pub is_impatient: bool,
    /// When it first began to wait. It may still take a value that was purged after that.
    pub arrived: Option<Sequence>,
    /// When the call that it leads began.
    pub own_call: Option<Sequence>,
    /// The rule that its key was last known to have, and its own variant under that rule.
    variant: Option<(P::VariantRule, Hashed<P::Key>)>,
}

/// Work that a request must do outside the lock before it can look again.
enum Needs<P: Protocol> {
    Variant(Option<P::VariantRule>),
    Destination,
}

impl<'a, P: Protocol, M: Miss<P>> Visit<'a, P, M> {
    pub fn new(context: &'a Handle<P>, miss: &'a M, warm: Option<Arc<WarmRequest<P>>>) -> Self {
        let read = if miss.may_store() { Mode::Read } else { Mode::ReadWithoutStoring };
        let (mode, hash) =
            (if warm.is_some() { Mode::Warm } else { read }, context.store.hash(miss.key()));
        Self {
            context,
            miss,
            warm,
            mode,
            hash,
            is_impatient: false,
            arrived: None,
            own_call: None,
            variant: None,
        }
    }

    /// What it adds to its call's priority in the budget.
    pub fn demand(&self) -> isize {
        self.warm.is_none().into()
    }

    pub fn set_variant_rule(&mut self, rule: Option<P::VariantRule>) {
        self.variant = rule.map(|rule| {
            let key = self.context.store.hashed(self.miss.variant_key(&rule));
            (rule, key)
        });
    }

    pub fn plan(&mut self) -> Plan<'a, P> {
        self.with_shard(Self::plan_in)
    }

    /// Opens a flight in place of any that the key has, for a value that is at hand.
    pub fn overtake(&mut self) -> CallGuard<P> {
        let overtaken = std::cell::OnceCell::new();
        let (guard, _effects) = self.with_shard(|visit, shard, destination| {
            let destination = destination.take().ok_or(Needs::Destination)?;
            let older = overtaken.get_or_init(|| shard.flight(visit.key().0).cloned());
            let effects = older.as_ref().map(|older| shard.apply(older, State::void));
            Ok((visit.open(shard, destination), effects))
        });
        guard
    }

    /// Takes the flight's vacancy, unless another waiter was quicker.
    pub fn try_lead(&self, flight: &Arc<Flight<P>>) -> Option<CallGuard<P>> {
        self.context.store.write(self.hash, |shard| {
            let action = decide(None, flight.read(State::view), Role::Waiter, self.mode);
            (action == Action::Lead).then(|| self.claim(shard, flight.clone()))
        })
    }

    /// The entry that suits the request, as the store has it now.
    pub fn look_up(&self) -> Option<(Arc<Entry<P>>, Duration)> {
        self.context.store.read(self.hash, |shard| self.entry_in(shard))
    }

    /// Runs `step` under the shard's write lock. Keys and labels can be costly to make, so each is
    /// made only when it turns out to be needed, with the lock released meanwhile.
    fn with_shard<T>(
        &mut self,
        step: impl Fn(&mut Self, &mut Shard<P>, &mut Option<Destination<P>>) -> Result<T, Needs<P>>,
    ) -> T {
        let (store, mut destination) = (&self.context.store, None);
        loop {
            let attempt = store.write(self.hash, |shard| {
                // If the store has nothing, the rule from the last flight still holds.
                let rule = shard.get(self.hash, self.miss.key()).map(Item::variant_rule);
                match rule.filter(|rule| *rule != self.variant.as_ref().map(|(rule, _)| rule)) {
                    Some(rule) => Err(Needs::Variant(rule.cloned())),
                    None => step(self, shard, &mut destination),
                }
            });
            destination = match attempt {
                Ok(done) => return done,
                Err(Needs::Destination) => Some(self.destination()),
                Err(Needs::Variant(rule)) => {
                    self.set_variant_rule(rule);
                    None
                }
            };
        }
    }

    /// Looking under the lock means that a flight and its value cannot both be missed.
    fn plan_in(
        &mut self,
        shard: &mut Shard<P>,
        destination: &mut Option<Destination<P>>,
    ) -> Result<Plan<'a, P>, Needs<P>> {
        let (context, (hash, key)) = (self.context, self.key());
        let flight = shard.flight(hash).cloned();
        match &flight {
            Some(flight) if flight.key().key != *key => return Ok(Plan::GoAlone(Alone::Unmatched)),
            Some(flight) if CallStack::is_inside(flight_id(context, flight)) => {
                return Ok(Plan::GoAlone(Alone::Reentered));
            }
            _ => {}
        }
        if let Some(reason) = self.objection(shard) {
            return Ok(Plan::GoAlone(Alone::Uncacheable(reason)));
        }
        if flight.is_none()
            && let Some(failure) = self.item_in(shard).and_then(Item::remembered_failure)
        {
            return Ok(Plan::Fail(failure.clone()));
        }
        let entry = self.entry_in(shard);
        let flight_view =
            flight.as_ref().map(|flight| flight.read(State::view)).unwrap_or_default();
        let action = decide(entry.as_ref().map(view), flight_view, Role::Arriving, self.mode);
        let needs_call = matches!(action, Action::Lead | Action::ServeAndRefresh(_));
        if action == Action::Lead && flight.is_none() && !self.is_impatient {
            let overtaken = shard.overtaken(hash);
            if overtaken.len() >= MOST_OVERTAKEN
                && !overtaken.iter().any(|it| CallStack::is_inside(flight_id(context, it)))
            {
                return Ok(Plan::WaitForCalls(overtaken));
            }
        }
        if needs_call && flight.is_none() && destination.is_none() {
            return Err(Needs::Destination);
        }
        let mut claim = |shard: &mut Shard<P>| match destination.take_if(|_| flight.is_none()) {
            Some(destination) => Some(self.open(shard, destination)),
            None => flight.clone().map(|flight| self.claim(shard, flight)),
        };
        Ok(match (action, entry) {
            (Action::Serve(source) | Action::ServeAndRefresh(source), Some((entry, age))) => {
                let cause = match source {
                    Source::Fresh => Cause::Early,
                    _ if entry.is_soft_purged() => Cause::Invalidated,
                    _ => Cause::Stale,
                };
                // The refresh is left out if `max_background` or the origin has no room for it.
                let refresh = needs_call.then(|| {
                    let background = context.background.try_enter_as(self.miss.is_batched())?;
                    // With a tier, a refresh takes its permit only once it has the lease. A batch takes its own.
                    let permit = if context.tier.is_some() || self.miss.is_batched() {
                        None
                    } else {
                        let route = flight
                            .as_ref()
                            .map_or(self.miss.route(), |it| it.read(|state| it.route(state)));
                        Some(context.settings.gate.try_enter(route, hash)?)
                    };
                    let mut guard = claim(shard)?;
                    permit.into_iter().for_each(|permit| guard.start(Some(permit)));
                    Some((guard, Purpose::Refresh(cause, background)))
                });
                let refresh = refresh.flatten();
                if self.warm.is_none() {
                    entry.set_read();
                }
                if refresh.is_none() && self.mode == Mode::Read {
                    entry.remember_decision(age);
                }
                Plan::Serve(Found { entry, age, source }, refresh)
            }
            (Action::GoAlone(reason), _) => Plan::GoAlone(Alone::Uncacheable(reason)),
            (Action::Lead, _) => Plan::Lead(claim(shard).ok_or(Needs::Destination)?),
            _ => {
                self.arrived.get_or_insert_with(|| shard.next_sequence());
                Plan::Wait(self.wait_in(flight.ok_or(Needs::Destination)?))
            }
        })
    }

    /// Why the request may neither lead nor join a flight of its key.
    fn objection(&self, shard: &Shard<P>) -> Option<Reason> {
        let marker = self.item_in(shard).and_then(Item::uncacheable).filter(|it| {
            let is_in_doubt = it.has_doubt.load(Relaxed) && it.paused_until <= Instant::now();
            !self.miss.may_probe(it.reason, is_in_doubt || self.mode == Mode::Warm)
        });
        let is_oversized =
            self.miss.wants_part() && self.item_in(shard).is_some_and(Item::is_oversized);
        marker
            .map(|it| it.reason)
            .or(is_oversized.then_some(Reason::TooLarge))
            .or_else(|| self.miss.objection_to(&self.variant.as_ref()?.0))
    }

    /// Lets a request probe the key, if it is marked uncacheable.
    pub fn doubt_marker(&mut self) {
        self.with_shard(|visit, shard, _| {
            let marker = visit.item_in(shard).and_then(Item::uncacheable);
            marker.inspect(|it| it.has_doubt.store(true, Relaxed));
            Ok(())
        });
    }

    /// Its variant's key, or else its own, with the hash.
    fn key(&self) -> (u64, &P::Key) {
        self.variant.as_ref().map_or((self.hash, self.miss.key()), |(_, it)| (it.hash, &it.key))
    }

    fn item_in<'s>(&self, shard: &'s Shard<P>) -> Option<&'s Item<P>> {
        shard.get(self.key().0, self.key().1)
    }

    fn entry_in(&self, shard: &Shard<P>) -> Option<(Arc<Entry<P>>, Duration)> {
        let entry = self.item_in(shard)?.entry()?;
        let age = entry.age();
        self.miss.accepts(&entry.value, Some(age)).then(|| (entry.clone(), age))
    }

    pub fn destination(&self) -> Destination<P> {
        let (key, mut labels) = (self.miss.key(), self.miss.labels());
        if let Some(tier) = &self.context.tier {
            tier.add_digests([key].into_iter().chain(&self.miss.parent_key()), &mut labels);
        }
        Destination {
            base: Hashed { hash: self.hash, key: key.clone() },
            variant: self.variant.clone(),
            labels,
            route: self.miss.route(),
        }
    }

    fn open(&self, shard: &mut Shard<P>, destination: Destination<P>) -> CallGuard<P> {
        let item = self.item_in(shard);
        let inherited =
            item.and_then(Item::entry).map_or(Vec::new(), |entry| entry.labels.to_vec());
        let uncacheable = item.and_then(Item::uncacheable).map(|it| it.reason);
        let flight =
            Arc::new(Flight::new(destination, shard.next_sequence(), inherited, uncacheable));
        shard.list(&flight);
        self.claim(shard, flight)
    }

    fn claim(&self, shard: &mut Shard<P>, flight: Arc<Flight<P>>) -> CallGuard<P> {
        self.announce(&flight);
        let sequence = shard.next_sequence();
        CallGuard::claim(
            self.context.clone(),
            shard,
            flight,
            self.item_in(shard),
            sequence,
            self.miss.is_batched(),
        )
    }

    pub fn wait_in(&self, flight: Arc<Flight<P>>) -> WaiterGuard<'a, P> {
        self.announce(&flight);
        flight.apply(|state| {
            state.count_waiter(1, self.demand());
            self.context.observer.note_herd(state.demand());
        });
        WaiterGuard { context: self.context, flight, demand: self.demand() }
    }

    fn announce(&self, flight: &Arc<Flight<P>>) {
        self.warm.as_ref().inspect(|warm| warm.join(flight));
        if CallStack::holds_permit_of(self.context.settings.gate.budget_id()) {
            flight.apply(State::set_nested);
        }
    }
}

pub(super) fn view<P: Protocol>((entry, age): &(Arc<Entry<P>>, Duration)) -> EntryView {
    let errors = entry.refresh_errors();
    EntryView {
        stage: entry.stage(*age),
        is_soft_purged: entry.is_soft_purged(),
        is_due: entry.is_due(),
        is_backing_off: *age < errors.retry_at,
        last_refresh_failed: errors.last == Some(RefreshError::Failed),
    }
}

/// A waiter's place in a flight.
pub(super) struct WaiterGuard<'a, P: Protocol> {
    context: &'a Context<P>,
    pub flight: Arc<Flight<P>>,
    demand: isize,
}

impl<P: Protocol> Drop for WaiterGuard<'_, P> {
    fn drop(&mut self) {
        let flight = &self.flight;
        let (is_spent, span) = flight.apply(|state| {
            state.count_waiter(-1, self.demand);
            (state.is_spent(), state.span().clone())
        });
        if !span.is_disabled() {
            Span::current().follows_from(&span);
        }
        if is_spent {
            self.context
                .store
                .write(flight.to.base.hash, |shard| shard.apply(flight, State::unlist_if_spent));
        }
    }
}
