//! The layer, which is also the guard's handle.

use std::fmt;
use std::sync::Arc;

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
}

impl<P: Protocol> StampedeGuardLayer<P> {
    pub(crate) fn new(engine: Arc<Engine<P>>, lifetimes: Lifetimes) -> Self {
        Self(Arc::new(Guard { engine, lifetimes }))
    }

    /// Starts a layer with other lifetimes over the same store and rules.
    ///
    /// It begins with this layer's lifetimes. Where both wrap one HTTP route, the inner one's hold.
    pub fn derive(&self) -> Builder<Derived<P>> {
        Builder::derived(self.0.engine.clone(), self.0.lifetimes)
    }

    /// Invalidates every entry with `tag`. Letter case matters; spaces around it do not.
    pub fn invalidate_tag(&self, tag: impl AsRef<str>) -> Invalidation<P> {
        self.invalidation(Ok([Purge::Tags(tag_label(tag.as_ref()).into())]))
    }

    /// Invalidates everything.
    pub fn clear(&self) -> Invalidation<P> {
        self.invalidation(Ok([Purge::All]))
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
