//! Refreshing an entry before it expires, with no traffic needed.

use std::sync::{Arc, Weak};
use std::time::Duration;

use tokio::task::AbortHandle;
use tokio::time::{Instant, sleep};
use tower_service::Service;

use super::{WarmOutcome, send};
use crate::StampedeGuardLayer;
use crate::engine::{Engine, Entry, Fate, Intent, Protocol};
use crate::sync::{Mutex, lock};

impl<P: Protocol> StampedeGuardLayer<P> {
    /// Keeps one entry fresh until the returned handle is dropped, by sending `request()` to
    /// `service` now and shortly before each expiry.
    ///
    /// `service` and the request are as for [`warm`](Self::warm). A schedule makes one call per
    /// lifetime, never overlaps itself, and backs off when a call stores nothing.
    ///
    /// # Panics
    ///
    /// Outside a tokio runtime.
    pub fn keep_warm<S, R>(
        &self,
        service: S,
        request: impl FnMut() -> R + Send + 'static,
    ) -> KeepWarm
    where
        S: Service<R, Response: Send, Future: Send> + Clone + Send + 'static,
        R: Send + 'static,
    {
        let shared = Arc::<Mutex<Shared>>::default();
        let task = tokio::spawn(run(self.0.engine.clone(), service, request, shared.clone()));
        KeepWarm { shared, task: task.abort_handle() }
    }
}

/// A running schedule, which ends when this is dropped.
#[derive(Debug)]
#[must_use = "the schedule ends when this is dropped"]
pub struct KeepWarm {
    shared: Arc<Mutex<Shared>>,
    task: AbortHandle,
}

#[derive(Debug, Default)]
struct Shared {
    idle_limit: Option<Duration>,
    last_outcome: Option<WarmOutcome>,
}

impl KeepWarm {
    /// Ends the schedule at the first refresh for which nobody has read the entry in `limit`.
    pub fn stop_when_idle(self, limit: Duration) -> Self {
        lock(&self.shared).idle_limit = Some(limit);
        self
    }

    /// What came of its latest request.
    pub fn last_outcome(&self) -> Option<WarmOutcome> {
        lock(&self.shared).last_outcome
    }

    /// `false` once it has gone idle, the guard has shut down, or its request has turned out to
    /// have no host or to bypass the guard.
    pub fn is_running(&self) -> bool {
        !self.task.is_finished()
    }
}

impl Drop for KeepWarm {
    fn drop(&mut self) {
        self.task.abort();
    }
}

async fn run<P: Protocol, S: Service<R> + Clone, R>(
    engine: Arc<Engine<P>>,
    service: S,
    mut request: impl FnMut() -> R,
    shared: Arc<Mutex<Shared>>,
) {
    let background = &engine.background;
    // Weak, so that an evicted entry is freed.
    let mut kept = Weak::<Entry<P>>::new();
    let (mut failures, mut last_read) = (0, Instant::now());
    loop {
        let permit = tokio::select! {
            biased;
            () = background.draining() => return,
            Some(permit) = background.enter() => permit,
        };
        // If traffic has refreshed the entry meanwhile, the request finds that one fresh.
        kept.upgrade().inspect(|entry| entry.set_due());
        let fate = tokio::select! {
            biased;
            () = background.cancelled() => return,
            // Boxed, so that a sleeping schedule is small.
            fate = Box::pin(send(&engine, Intent::Warm, service.clone(), request())) => fate,
        };
        drop(permit);

        let outcome = WarmOutcome::of(fate.as_ref());
        if lock(&shared).last_outcome.replace(outcome) != Some(outcome) && !outcome.is_warm() {
            tracing::warn!("a scheduled refresh stored nothing: {outcome}");
        }
        let mut pause = None;
        match fate {
            Some(Fate::Stored(entry) | Fate::AlreadyFresh(entry)) => {
                pause = entry.time_to_scheduled_refresh(engine.draw());
                kept = Arc::downgrade(&entry);
            }
            Some(Fate::NoHost | Fate::Bypassed(_)) => return,
            _ => {}
        }
        failures = if pause.is_some() { 0 } else { u32::saturating_add(failures, 1) };
        tokio::select! {
            () = background.draining() => return,
            () = sleep(pause.unwrap_or_else(|| engine.pause_after(failures))) => {}
        }

        // An entry that is gone may have been replaced by its readers.
        if kept.upgrade().map_or(pause.is_some(), |entry| entry.take_was_read()) {
            last_read = Instant::now();
        } else if lock(&shared).idle_limit.is_some_and(|limit| last_read.elapsed() >= limit) {
            return;
        }
    }
}
