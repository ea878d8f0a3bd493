use std::sync::Arc;

use tokio::sync::futures::Notified;
use tokio::sync::{Notify, OwnedSemaphorePermit, Semaphore};

/// The right to run one call that nobody waits for.
pub(crate) type BackgroundPermit = OwnedSemaphorePermit;

/// Bounds the calls that nobody waits for.
pub(crate) struct Background {
    permits: Arc<Semaphore>,
    crowded: Notify,
}

impl Background {
    pub fn new(max: usize) -> Self {
        let permits = Arc::new(Semaphore::new(max.min(Semaphore::MAX_PERMITS)));
        Self { permits, crowded: Notify::new() }
    }

    pub fn try_enter(&self) -> Option<BackgroundPermit> {
        let permit = self.permits.clone().try_acquire_owned().ok();
        if permit.is_none() {
            self.crowded.notify_waiters();
        }
        permit
    }

    /// Resolves when a call is next refused. Overdue calls give way then, or hung ones would hold
    /// every permit for good.
    pub fn crowded(&self) -> Notified<'_> {
        self.crowded.notified()
    }
}
