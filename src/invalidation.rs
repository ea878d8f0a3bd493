//! An invalidation on its way to the engine.

use std::fmt;
use std::time::Duration;

use futures_util::future::{BoxFuture, OptionFuture};

use crate::engine::Engine;
use crate::error::InvalidateError;
use crate::label::{Label, Selector, Severity};
use crate::layer::StampedeGuardLayer;
use crate::protocol::Protocol;

/// An invalidation, which takes effect when it is awaited.
///
/// Once it has returned, no later request sees the values that it covers, and those still in
/// flight are never stored. With a shared tier it has then taken effect there too, and other nodes
/// follow as they are notified.
#[must_use = "an invalidation does nothing until it is awaited"]
pub struct Invalidation<P: Protocol> {
    engine: Engine<P>,
    selectors: Result<Vec<Selector<P::Key>>, InvalidateError>,
    severity: Severity,
    confirm_within: Option<Duration>,
}

impl<P: Protocol> StampedeGuardLayer<P> {
    /// Invalidates every entry with `tag`. Letter case matters; spaces around it do not.
    ///
    /// ```
    /// # use tower_stampede::*;
    /// # async fn purge(guard: StampedeGuardLayer) -> Result<(), InvalidateError> {
    /// guard.invalidate_tag("product:7").await?;
    /// guard.invalidate_tag("prices").soft().await?;
    /// # Ok(()) }
    /// ```
    pub fn invalidate_tag(&self, tag: impl AsRef<str>) -> Invalidation<P> {
        self.invalidation(Ok([Selector::Label(Label::tag(tag.as_ref()))]))
    }

    /// Invalidates everything.
    pub fn clear(&self) -> Invalidation<P> {
        self.invalidation(Ok([Selector::All]))
    }

    pub(crate) fn invalidation(
        &self,
        selectors: Result<impl Into<Vec<Selector<P::Key>>>, InvalidateError>,
    ) -> Invalidation<P> {
        Invalidation {
            engine: self.0.engine.clone(),
            selectors: selectors.map(Into::into),
            severity: Severity::Remove,
            confirm_within: None,
        }
    }
}

impl<P: Protocol> Invalidation<P> {
    /// Marks the entries stale instead of removing them.
    ///
    /// The next request for each starts one refresh and nobody waits. A refresh that is running
    /// finishes first. The old value is served until that succeeds, and never for longer than it
    /// would have been anyway.
    pub fn soft(mut self) -> Self {
        self.severity = Severity::Outdate;
        self
    }

    /// Also waits until every node that is linked to the shared tier has applied it, so that a read
    /// on any of them sees the write, or if it is `soft`, starts a refresh. If one has not `within`
    /// this long after the tier did, the error [is unconfirmed](InvalidateError::is_unconfirmed).
    ///
    /// ```
    /// # use {std::time::Duration, tower_stampede::*};
    /// # async fn purge(guard: StampedeGuardLayer) -> Result<(), InvalidateError> {
    /// guard.invalidate_path("/cart").everywhere(Duration::from_millis(500)).await?;
    /// # Ok(()) }
    /// ```
    pub fn everywhere(mut self, within: Duration) -> Self {
        self.confirm_within = Some(within);
        self
    }
}

impl<P: Protocol> IntoFuture for Invalidation<P> {
    type Output = Result<(), InvalidateError>;
    type IntoFuture = BoxFuture<'static, Self::Output>;

    fn into_future(self) -> Self::IntoFuture {
        Box::pin(async move {
            let unfinished = self.engine.purge(&self.selectors?, self.severity);
            OptionFuture::from(unfinished).await.transpose()?;
            match self.confirm_within {
                Some(within) => self.engine.confirm(within).await,
                None => Ok(()),
            }
        })
    }
}

impl<P: Protocol> fmt::Debug for Invalidation<P> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Invalidation").field("severity", &self.severity).finish_non_exhaustive()
    }
}
