use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::futures::Notified;
use tokio::sync::{Notify, OwnedSemaphorePermit, Semaphore, watch};

/// The right to run one call that nobody waits for.
pub(crate) type BackgroundPermit = OwnedSemaphorePermit;

/// Bounds the calls that nobody waits for, and ends them at shutdown.
pub(crate) struct Background {
    permits: Arc<Semaphore>,
    size: u32,
    crowded: Notify,
    stage: watch::Sender<Stage>,
}

#[derive(Clone, Copy, PartialEq, PartialOrd)]
enum Stage {
    Running,
    Draining,
    Cancelled,
}

impl Background {
    pub fn new(max: usize) -> Self {
        let size = max.min(Semaphore::MAX_PERMITS).try_into().unwrap_or(u32::MAX);
        let permits = Arc::new(Semaphore::new(size as usize));
        Self { permits, size, crowded: Notify::new(), stage: watch::channel(Stage::Running).0 }
    }

    pub fn try_enter(&self) -> Option<BackgroundPermit> {
        self.try_enter_as(false)
    }

    /// A call that `is_batched` takes no room, since its batch does. It is still refused after shutdown.
    pub fn try_enter_as(&self, is_batched: bool) -> Option<BackgroundPermit> {
        let permit = self.permits.clone().try_acquire_many_owned((!is_batched).into()).ok();
        if permit.is_none() {
            self.crowded.notify_waiters();
        }
        permit
    }

    /// Waits for a permit. There is none after shutdown.
    pub async fn enter(&self) -> Option<BackgroundPermit> {
        match self.try_enter() {
            Some(permit) => Some(permit),
            None => self.permits.clone().acquire_owned().await.ok(),
        }
    }

    /// Resolves when a call is next refused. Overdue calls give way then, or hung ones would hold
    /// every permit for good.
    pub fn crowded(&self) -> Notified<'_> {
        self.crowded.notified()
    }

    /// Resolves when no new work is to start.
    pub async fn draining(&self) {
        self.reached(Stage::Draining).await;
    }

    /// Resolves when running work is to be dropped.
    pub async fn cancelled(&self) {
        self.reached(Stage::Cancelled).await;
    }

    pub async fn shut_down(&self, grace: Duration) {
        self.advance(Stage::Draining);
        // The semaphore is fair, so while this waits nobody else enters.
        let mut drained = pin!(self.permits.acquire_many(self.size));
        let _all = match tokio::time::timeout(grace, drained.as_mut()).await {
            Ok(all) => all,
            Err(_) => {
                self.advance(Stage::Cancelled);
                drained.await
            }
        };
        self.cancel();
    }

    pub fn cancel(&self) {
        self.permits.close();
        self.advance(Stage::Cancelled);
    }

    fn advance(&self, to: Stage) {
        self.stage.send_modify(|stage| *stage = if *stage < to { to } else { *stage });
    }

    async fn reached(&self, stage: Stage) {
        // It cannot fail, since `self` holds the sender.
        _ = self.stage.subscribe().wait_for(|current| *current >= stage).await;
    }
}
