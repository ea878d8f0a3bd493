//! Real tonic clients and servers on loopback. `tests/engine` holds gRPC to the engine's promises.

#[path = "../support/log.rs"]
mod log;
#[path = "../support/subscriber.rs"]
mod subscriber;

mod callers;
mod calls;
mod options;
mod placement;
mod shop;
mod statuses;
mod streaming;
mod writes;
