//! Caps that hold across processes. A call asks for its part of them once its own node has let it go.

use std::any::Any;

use futures_util::future::BoxFuture;

use super::scheduler::Caps;

/// A call's place under the fleet's `max_concurrent`, given back on drop.
pub(crate) type QuotaPermit = Box<dyn Any + Send + Sync>;

pub(crate) trait Quota: Send + Sync {
    /// Waits for a call's turn, which comes at once if it `is_nested`. Gives `None` after `max_wait`.
    fn take(&self, caps: Caps, is_nested: bool) -> BoxFuture<'_, Option<QuotaPermit>>;
}
