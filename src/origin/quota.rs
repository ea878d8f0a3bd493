//! Caps that hold across processes. A call asks for its part of them once its own node has let it go.

use std::any::Any;

use futures_util::future::BoxFuture;

use super::scheduler::Caps;

/// A call's place under the fleet's `max_concurrent`, given back on drop.
pub(crate) type QuotaPermit = Box<dyn Any + Send + Sync>;

#[cfg_attr(not(feature = "redis"), allow(dead_code))]
pub(crate) enum Turn {
    Granted(QuotaPermit),
    /// It would take longer than `max_wait`.
    TooLate,
    /// The fleet cannot be asked.
    Unknown,
}

pub(crate) trait Quota: Send + Sync {
    /// Waits for a call's turn, which comes at once if it `is_nested`.
    fn take(&self, caps: Caps, is_nested: bool) -> BoxFuture<'_, Turn>;

    /// How many nodes divide the caps evenly, while the fleet cannot be asked. Otherwise it is one.
    fn divisor(&self) -> usize;
}
