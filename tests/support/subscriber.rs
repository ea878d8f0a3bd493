//! A tracing subscriber for one test, among others that run on other threads.

use std::sync::LazyLock;

use tracing::level_filters::LevelFilter;
use tracing::subscriber::DefaultGuard;
use tracing::{Dispatch, Subscriber};
use tracing_subscriber::layer::SubscriberExt;

/// While a process has one subscriber, tracing asks only the thread that first reaches a span
/// whether it is wanted, and keeps the answer for all. With a second, it asks every subscriber.
static SECOND: LazyLock<Dispatch> =
    LazyLock::new(|| Dispatch::new(tracing_subscriber::registry().with(LevelFilter::OFF)));

pub fn set(subscriber: impl Subscriber + Send + Sync) -> DefaultGuard {
    LazyLock::force(&SECOND);
    tracing::subscriber::set_default(subscriber)
}
