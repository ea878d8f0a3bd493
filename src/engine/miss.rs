//! What a protocol tells the engine of a request that was no hit, and of its response.

use std::time::Duration;

use crate::freshness::Expiry;
use crate::label::Label;
use crate::observe::Reason;
use crate::origin::Route;
use crate::protocol::Protocol;

/// Describes a request that the store could not answer at once. The request itself is a
/// [`Fill`](super::Fill), which is consumed when it is sent, while this lasts until it is answered.
pub(crate) trait Miss<P: Protocol>: Sync {
    fn key(&self) -> &P::Key;

    /// A wider key, a purge of which on any node of a fleet covers this one too.
    fn parent_key(&self) -> Option<P::Key>;

    /// The calls that are like this one's, and so share a limit and a usual latency.
    fn route(&self) -> Route;

    fn variant_key(&self, rule: &P::VariantRule) -> P::Key;

    /// Why no variant under `rule` can be for this request, if none can.
    fn objection_to(&self, _rule: &P::VariantRule) -> Option<Reason> {
        None
    }

    /// Whether this request may find out if a key that is marked uncacheable still is.
    fn may_probe(&self, _marked_for: Reason, _is_in_doubt: bool) -> bool {
        true
    }

    /// The labels that the request alone determines.
    fn labels(&self) -> Vec<Label> {
        Vec::new()
    }

    /// Whether `value` can answer this request. `stored_for` is `None` if it has just arrived.
    fn accepts(&self, _value: &P::Value, _stored_for: Option<Duration>) -> bool {
        true
    }

    /// Whether it asks for a part of the value, which is not worth following a long body for.
    fn wants_part(&self) -> bool {
        false
    }

    /// Whether its call is to be part of a batch, which holds one permit for all its keys.
    fn is_batched(&self) -> bool {
        false
    }

    /// Whether a response to this request may be stored.
    fn may_store(&self) -> bool {
        true
    }
}

/// What a call's response means to everyone but its leader.
pub(crate) enum Verdict<P: Protocol> {
    Shareable(Shareable<P>),
    /// It is for sharing but cannot be kept, and only those who follow it get it. It comes with the
    /// variant, as a `Shareable` does.
    Unkept(Reason, Option<(P::VariantRule, P::Key)>),
    /// It is a good response, but not for others.
    Unshareable(Reason),
    /// The origin turned this request down, and may accept another.
    Rejected(Reason),
    Failed(P::Failure),
}

pub(crate) struct Shareable<P: Protocol> {
    pub value: P::Value,
    pub expiry: Expiry,
    pub tags: Vec<Label>,
    /// The bytes that the value holds outside itself.
    pub heap_size: usize,
    /// The variant rule that the response declares, and the key of its own variant.
    pub variant: Option<(P::VariantRule, P::Key)>,
}
