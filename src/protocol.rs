//! What a guard can wrap.

use std::hash::Hash;
use std::time::Duration;

use crate::error::ConfigError;
use crate::freshness::Lifetimes;
use crate::memory::{Capacity, Charge};

/// Keeps the crate's traits from being implemented elsewhere.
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
    /// Says how the requests with one key divide into variants, as HTTP's `Vary` does.
    #[doc(hidden)]
    type VariantRule: Clone + PartialEq + Send + Sync;
    /// A failure in the form that waiters can share.
    #[doc(hidden)]
    type Failure: Send + Sync;
    /// What the layer notes about each service that it wraps.
    #[doc(hidden)]
    type Wrapped: Copy + Send + Sync;
    /// The rules that each layer over a store has for itself.
    #[doc(hidden)]
    type Scope: Clone + Send + Sync;

    /// The scope of the first layer, or else that of a derived one once its options are set.
    #[doc(hidden)]
    fn complete_scope(&self, derived: Option<Self::Scope>) -> Self::Scope;

    /// Fills in the options that depend on others, and says what `capacity` measures.
    #[doc(hidden)]
    fn complete(
        &mut self,
        capacity: Option<usize>,
        lifetimes: &Lifetimes,
    ) -> Result<Capacity, ConfigError>;

    /// The failure of a call that panicked or was dropped with its runtime.
    #[doc(hidden)]
    fn lost() -> Self::Failure;

    /// Whether a failure shows that the origin is in trouble. A rate limit on one client does not.
    #[doc(hidden)]
    fn blames_origin(_: &Self::Failure) -> bool {
        true
    }

    /// How long the origin has asked to be left alone.
    #[doc(hidden)]
    fn retry_after(_: &Self::Failure) -> Option<Duration> {
        None
    }

    /// Whether a value is worth keeping after it has expired.
    #[doc(hidden)]
    fn can_revalidate(_: &Self::Value) -> bool {
        false
    }

    /// Has a value from the shared tier charge for what its readers still hold once it is gone.
    #[doc(hidden)]
    fn track_readers(_: &mut Self::Value, _: Charge) {}

    /// The bytes that a failure holds outside itself.
    #[doc(hidden)]
    fn failure_size(&self, failure: &Self::Failure) -> usize;
}
