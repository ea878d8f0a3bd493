//! Requests that are sent to fill the store, and what came of them.
//!
//! An errand travels beside its request in a task-local, so it reaches the engine through any
//! layers and with any type of request.

use std::any::Any;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::flight::Flight;
use super::{Engine, Entry, Protocol};
use crate::Reason;
use crate::sync::atomic::AtomicBool;
use crate::sync::{Mutex, lock};

tokio::task_local! {
    static CURRENT: Arc<dyn Any + Send + Sync>;
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Intent {
    /// Call the origin, unless the entry is fresh and not due.
    Warm,
    /// The inner service is no origin, and its response replaces whatever is there or in flight.
    Insert,
}

/// What a call came to, as far as the store is concerned.
pub(crate) enum Fate<P: Protocol> {
    Stored(Arc<Entry<P>>),
    AlreadyFresh(Arc<Entry<P>>),
    NotStored(Reason),
    Bypassed(Reason),
    NoHost,
    Failed,
    Shed,
}

pub(crate) struct Errand<P: Protocol> {
    engine: usize,
    pub(super) intent: Intent,
    /// Requests that the first one's handler makes are not part of the errand.
    is_claimed: AtomicBool,
    trail: Mutex<Option<Trail<P>>>,
}

enum Trail<P: Protocol> {
    Ended(Fate<P>),
    Boarded(Arc<Flight<P>>),
}

impl<P: Protocol> Engine<P> {
    /// Runs `request` as an errand. `None` if it never came to this engine.
    pub async fn run_errand(&self, intent: Intent, request: impl Future) -> Option<Fate<P>> {
        let errand = Arc::new(Errand {
            engine: self.id(),
            intent,
            is_claimed: AtomicBool::new(false),
            trail: Mutex::new(None),
        });
        // Held to the end, since a call may end with its response's body.
        let _response = CURRENT.scope(errand.clone(), request).await;
        let trail = lock(&errand.trail).take()?;
        let flight = match trail {
            Trail::Ended(fate) => return Some(fate),
            Trail::Boarded(flight) => flight,
        };
        flight.until(|state| state.fate.is_some()).await;
        flight.state().fate.clone().or(Some(Fate::Failed))
    }

    /// The errand that the running request is on.
    #[inline]
    pub fn errand(&self) -> Option<Arc<Errand<P>>> {
        let errand = CURRENT.try_with(Arc::clone).ok()?.downcast::<Errand<P>>().ok()?;
        (errand.engine == self.id() && !errand.is_claimed.load(Relaxed)).then_some(errand)
    }
}

impl<P: Protocol> Errand<P> {
    pub fn end(&self, fate: Fate<P>) {
        self.leave(Trail::Ended(fate));
    }

    pub(super) fn board(&self, flight: &Arc<Flight<P>>) {
        self.leave(Trail::Boarded(flight.clone()));
    }

    fn leave(&self, trail: Trail<P>) {
        self.is_claimed.store(true, Relaxed);
        *lock(&self.trail) = Some(trail);
    }
}

impl<P: Protocol> Fate<P> {
    pub(super) fn as_str(&self) -> &'static str {
        match self {
            Self::Stored(_) | Self::AlreadyFresh(_) => "stored",
            Self::NotStored(reason) | Self::Bypassed(reason) => reason.as_str(),
            Self::Shed => "shed",
            Self::NoHost | Self::Failed => "failed",
        }
    }
}

impl<P: Protocol> Clone for Fate<P> {
    fn clone(&self) -> Self {
        match self {
            Self::Stored(entry) => Self::Stored(entry.clone()),
            Self::AlreadyFresh(entry) => Self::AlreadyFresh(entry.clone()),
            Self::NotStored(reason) => Self::NotStored(*reason),
            Self::Bypassed(reason) => Self::Bypassed(*reason),
            Self::NoHost => Self::NoHost,
            Self::Failed => Self::Failed,
            Self::Shed => Self::Shed,
        }
    }
}
