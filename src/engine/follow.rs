//! Whether a request in a flight follows a body that is still arriving.

use super::decide::Mode;
use super::flight::{Extent, Flight, Offer, State};
use super::miss::Miss;
use super::plan::{Found, Visit};
use crate::label::Severity;
use crate::observe::{Reason, Source};
use crate::protocol::Protocol;

pub(super) enum Following<P: Protocol> {
    Now(Found<P>),
    /// It waits to see how the call ends.
    NotYet,
    /// It needs another flight.
    Elsewhere,
    /// It makes its own call.
    Never(Reason),
}

impl<P: Protocol, M: Miss<P>> Visit<'_, P, M> {
    pub(super) fn consider(
        &mut self,
        flight: &Flight<P>,
        Offer { entry, variant_rule, extent, dependencies }: &Offer<P>,
        is_closed: bool,
    ) -> Following<P> {
        // A leader gets its own call's response as a reply, and warming reads no body.
        if self.own_call == Some(entry.sequence) || self.mode == Mode::Warm {
            return Following::NotYet;
        }
        if variant_rule.as_ref().is_some_and(|rule| self.miss.variant_key(rule) != entry.key) {
            self.set_variant_rule(variant_rule.clone());
            return Following::Elsewhere;
        }
        // A purge by tag could not find the flight, which was listed before its tags were known.
        let (store, mut tags) = (&self.context.store, dependencies.sources());
        tags.extend_from_slice(&entry.labels[flight.to.labels.len()..]);
        let purged_at = store
            .read(self.hash, |shard| shard.first_purge_of(&tags, entry.sequence, Severity::Remove));
        if purged_at.is_some() && self.arrived >= purged_at {
            store.write(self.hash, |shard| shard.apply(flight, State::void));
            return Following::Elsewhere;
        }
        match extent {
            _ if !self.miss.accepts(&entry.value, None) => Following::NotYet,
            Extent::TooLarge if self.miss.wants_part() => Following::Never(Reason::TooLarge),
            Extent::Unknown if self.miss.wants_part() && is_closed => {
                Following::Never(Reason::TooLarge)
            }
            Extent::Unknown if self.miss.wants_part() => Following::NotYet,
            _ => Following::Now(Found {
                entry: entry.clone(),
                age: entry.age(),
                source: Source::Collapsed,
            }),
        }
    }
}
