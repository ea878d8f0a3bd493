//! Real tonic clients and servers on loopback. `tests/engine` holds gRPC to the engine's promises.

mod calls;
mod options;
mod placement;
mod shop;
mod statuses;
mod streaming;
