//! Filling the store ahead of traffic: once, on a schedule, or with a value at hand.

mod batch;
mod insert;
mod outcome;
mod schedule;

pub use batch::{WarmProgress, WarmReport, Warming};
pub use outcome::WarmOutcome;
pub use schedule::KeepWarm;

use std::panic::AssertUnwindSafe;

use futures_util::FutureExt;
use tower::ServiceExt;
use tower_service::Service;

use crate::engine::{Engine, Fate, Intent, Protocol};

/// Sends `request` to a service with the engine's guard somewhere in it. `None` if it did not get
/// that far.
async fn send<P: Protocol, S: Service<R>, R>(
    engine: &Engine<P>,
    intent: Intent,
    service: S,
    request: R,
) -> Option<Fate<P>> {
    // A handler's panic is a failure like any other, and must not end a whole batch or schedule.
    let response = AssertUnwindSafe(service.oneshot(request).map(Result::ok)).catch_unwind();
    engine.run_errand(intent, response).await
}
