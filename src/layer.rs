//! The layer, which is also the guard's handle.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use crate::builder::{Builder, Derived};
use crate::engine::{Engine, Lifetimes, Protocol, Purge, tag_label};
use crate::invalidation::Invalidation;

#[cfg(feature = "http")]
pub(crate) type DefaultProtocol = crate::Http;
#[cfg(not(feature = "http"))]
pub(crate) type DefaultProtocol = crate::Keyed<(), (), ()>;

/// A layer that keeps crowds away from the service that it wraps.
///
/// Start from `StampedeGuardLayer::http` or [`StampedeGuardLayer::keyed`]. A clone is a handle on
/// the same store, and so is every service that the layer makes.
pub struct StampedeGuardLayer<P: Protocol = DefaultProtocol>(pub(crate) Arc<Guard<P>>);

pub(crate) struct Guard<P: Protocol> {
    pub engine: Arc<Engine<P>>,
    pub lifetimes: Lifetimes,
    pub owner: Arc<Owner<P>>,
}

/// Held by every layer and service over an engine, and by none of its calls, which it cancels when
/// nobody is left to use what they would store.
pub(crate) struct Owner<P: Protocol>(pub Arc<Engine<P>>);

impl<P: Protocol> Drop for Owner<P> {
    fn drop(&mut self) {
        self.0.background.cancel();
    }
}

impl<P: Protocol> StampedeGuardLayer<P> {
    pub(crate) fn new(owner: Arc<Owner<P>>, lifetimes: Lifetimes) -> Self {
        Self(Arc::new(Guard { engine: owner.0.clone(), lifetimes, owner }))
    }

    /// Starts a layer with other lifetimes over the same store and rules.
    ///
    /// It begins with this layer's lifetimes. Where both wrap one HTTP route, the inner one's hold.
    pub fn derive(&self) -> Builder<Derived<P>> {
        Builder::derived(self.0.owner.clone(), self.0.lifetimes)
    }

    /// Invalidates every entry with `tag`. Letter case matters; spaces around it do not.
    pub fn invalidate_tag(&self, tag: impl AsRef<str>) -> Invalidation<P> {
        self.invalidation(Ok([Purge::Tags(tag_label(tag.as_ref()).into())]))
    }

    /// Invalidates everything.
    pub fn clear(&self) -> Invalidation<P> {
        self.invalidation(Ok([Purge::All]))
    }

    /// Ends all background work: schedules stop, no refresh starts, and calls that nobody waits for
    /// get `grace` to finish before they are cancelled.
    ///
    /// Requests are still served afterwards, with no refreshes. Dropping every layer and service
    /// over the store cancels background work too.
    pub async fn shutdown(&self, grace: Duration) {
        self.0.engine.background.shut_down(grace).await;
    }
}

impl<P: Protocol> Clone for StampedeGuardLayer<P> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<P: Protocol> fmt::Debug for StampedeGuardLayer<P> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("StampedeGuardLayer")
            .field("lifetimes", &self.0.lifetimes)
            .finish_non_exhaustive()
    }
}
