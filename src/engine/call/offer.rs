//! A call whose response has begun, and whose body is still arriving.
//!
//! The call offers the response to its flight, and requests follow the body from its start. The offer
//! closes when a newcomer would be better served by another call. The call may still store its value.

use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use tokio::time::Instant;

use super::{Call, CallGuard};
use crate::engine::entry::{Entry, History, RefreshError};
use crate::engine::flight::{Dependencies, Extent, Offer, Outcome, State};
use crate::engine::store::{Item, MarkerKind};
use crate::label::{Label, Reads};
use crate::protocol::Protocol;
use crate::tier::TierClient;

impl<P: Protocol, R> Call<P, R> {
    /// From now on the protocol says when the call is late, since only it sees the body's progress.
    pub fn begin_receiving(&mut self) {
        self.count_as_running();
        self.guard.flight.apply(|state| state.begin_receiving(self.guard.sequence));
    }

    /// Lets the flight's requests, and those that join it, have `value` before it is whole.
    pub fn offer(
        &mut self,
        value: P::Value,
        tags: Vec<Label>,
        variant: Option<(P::VariantRule, P::Key)>,
        extent: Extent,
    ) {
        let (guard, (variant_rule, key)) = (&self.guard, variant.unzip());
        let (flight, base) = (&guard.flight, &guard.flight.to.base);
        let entry = Entry {
            key: key.unwrap_or_else(|| flight.key().key.clone()),
            value,
            labels: guard.labels_of_response(tags),
            version: 0,
            sequence: guard.sequence,
            freshness: Default::default(),
            history: History::starting(Instant::now()),
        };
        let mut marker =
            variant_rule.clone().map(|rule| guard.marker(base, MarkerKind::Variants(rule)));
        let dependencies = Arc::new(Dependencies {
            guard: guard.context.source.clone(),
            key: base.hash,
            labels: entry.labels.clone(),
            reads: Reads::of_running_call(),
            digest: guard.context.tier.as_ref().map(TierClient::label_digest),
        });
        self.dependencies = Some(dependencies.clone());
        let offer = Arc::new(Offer { entry: Arc::new(entry), variant_rule, extent, dependencies });
        guard.context.store.write(base.hash, |shard| {
            if flight.read(State::is_listed) {
                if flight.read(State::unshared).is_some() {
                    shard.remove(flight.key().hash, guard.sequence);
                }
                // Requests for other variants would be sent back to this flight by an outdated item.
                let rule = shard.get(base.hash, &base.key).map(Item::variant_rule);
                let is_outdated = rule.is_some_and(|rule| rule != offer.variant_rule.as_ref());
                marker.take_if(|_| is_outdated).map(|marker| shard.put(marker));
            }
            shard.apply(flight, |state| state.offer(offer))
        });
    }

    /// Later requests are to make another call, since this one's body may never end.
    pub fn close_offer(&self) {
        self.close(State::take_for_stream);
    }

    /// Later requests are to make another call, since this one's body has stopped.
    pub fn report_hang(&self) {
        self.close(State::late);
    }

    /// Other nodes cannot follow the body, so they are to make calls of their own.
    pub fn let_other_nodes_go(&self) {
        self.guard.flight.read(State::let_go_of_lease);
    }

    /// Lets the stale entry stand in for the call.
    pub fn falter(&self) {
        self.context().back_off(self.previous(), RefreshError::Failed, Duration::ZERO);
        self.guard.flight.apply(State::falter);
    }

    /// How many of the flight's calls have been late.
    pub fn late_calls(&self) -> u32 {
        self.guard.flight.read(State::late_calls)
    }

    /// Whether anyone waits in the flight.
    pub fn has_waiters(&self) -> bool {
        self.guard.flight.read(State::has_waiters)
    }

    /// Whether its value could be stored.
    pub fn is_listed(&self) -> bool {
        self.guard.flight.read(State::is_listed)
    }

    /// Whether another call has given the flight a whole value.
    pub fn is_answered(&self) -> bool {
        self.guard.flight.read(|state| matches!(state.outcome(), Some(Outcome::Answered(_))))
    }

    /// Whether another call needs its permit, or the flight is receiving an older and a newer body too.
    pub fn is_in_the_way(&self) -> bool {
        let CallGuard { context, flight, sequence, route, permit, .. } = &self.guard;
        flight.read(|state| state.is_between_others(*sequence))
            || (permit.is_some() && context.settings.gate.crowded(*route).now_or_never().is_some())
    }

    fn close(&self, event: fn(&mut State<P>, u64)) {
        let (flight, call) = (&self.guard.flight, self.guard.sequence);
        self.context().store.write(flight.to.base.hash, |shard| {
            let at = shard.next_sequence();
            shard.apply(flight, |state| {
                state.close_offer(call, at);
                event(state, call);
            })
        });
    }
}
