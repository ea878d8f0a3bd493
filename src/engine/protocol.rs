//! What a protocol tells the engine.

use std::hash::Hash;
use std::time::Duration;

use super::{Call, Capacity, Label, Lifetimes, Terms};
use crate::{ConfigError, Reason};

/// Keeps [`Protocol`] from being implemented elsewhere.
pub trait Sealed {}

/// What a guard wraps: [`Keyed`](crate::Keyed), `Http`, `BodyKeyed` or `Grpc`.
///
/// It is sealed, and is there for code that takes any guard.
///
/// ```
/// use tower_stampede::{Protocol, StampedeGuardLayer};
///
/// fn hit_ratio<P: Protocol>(guard: &StampedeGuardLayer<P>) -> f64 {
///     guard.stats().hit_ratio()
/// }
/// ```
pub trait Protocol: Sealed + Send + Sync + Sized + 'static {
    /// Requests with equal keys may share a response.
    #[doc(hidden)]
    type Key: Hash + Eq + Clone + Send + Sync;
    /// A response in the form that can be replayed.
    #[doc(hidden)]
    type Value: Send + Sync;
    /// Says how the requests with one key divide into variants.
    #[doc(hidden)]
    type Split: Clone + Send + Sync;
    /// A failure in the form that waiters can share.
    #[doc(hidden)]
    type Failure: Send + Sync;

    /// Settles what depends on the other options, and says what `capacity` measures.
    #[doc(hidden)]
    fn complete(
        &mut self,
        capacity: Option<usize>,
        lifetimes: &Lifetimes,
    ) -> Result<Capacity, ConfigError>;

    /// The failure of a call that panicked or was dropped with its runtime.
    #[doc(hidden)]
    fn lost() -> Self::Failure;

    /// Whether a failure speaks of the origin, and not of one client.
    #[doc(hidden)]
    fn blames_origin(_: &Self::Failure) -> bool {
        true
    }
}

/// One request that the store could not answer at once.
pub(crate) trait Caller<P: Protocol>: Send {
    type Fill: Fill<P>;

    fn key(&self) -> &P::Key;

    fn variant_key(&self, split: &P::Split) -> P::Key;

    /// The labels that the request alone determines.
    fn labels(&self) -> Vec<Label> {
        Vec::new()
    }

    /// Whether `value` can answer this request. `stored_for` is `None` if it has just arrived.
    fn accepts(&self, _value: &P::Value, _stored_for: Option<Duration>) -> bool {
        true
    }

    /// Whether a response to this request may be stored.
    fn may_store(&self) -> bool {
        true
    }

    /// Gives the request away. The engine asks at most once.
    fn hand_over(&mut self) -> Self::Fill;
}

/// A request on its way to the inner service.
pub(crate) trait Fill<P: Protocol>: Send + 'static {
    /// The response as its own caller gets it.
    type Own: Send + 'static;

    /// Calls the inner service, then settles `call` and replies to it, in either order.
    fn run(self, call: &mut Call<P, Self::Own>) -> impl Future<Output = ()> + Send;
}

/// What a call's result means to everyone but its own caller.
pub(crate) enum Verdict<P: Protocol> {
    Shareable(Shareable<P>),
    /// A good response that is not for others.
    Unshareable(Reason),
    /// The origin turned this request down; it may accept another's.
    Rejected(Reason),
    Failed(P::Failure),
}

pub(crate) struct Shareable<P: Protocol> {
    pub value: P::Value,
    pub terms: Terms,
    /// Whether the value is of use past its last moment of being served, for revalidation.
    pub keep_expired: bool,
    /// Labels that come from the response, so that no purge could know them in advance.
    pub tags: Vec<Label>,
    /// Bytes that the value holds outside itself.
    pub heap_size: usize,
    /// The split that the response declares, and the key of its own variant.
    pub variant: Option<(P::Split, P::Key)>,
}
