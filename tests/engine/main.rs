//! The engine's promises, through the public layers.

#[path = "../support/rig.rs"]
mod rig;
#[path = "../support/subscriber.rs"]
mod subscriber;

#[path = "../support/load.rs"]
mod load;

mod bad_days;
mod batches;
mod breaker;
mod budget;
mod cache;
mod collapsing;
mod failure;
mod invalidation;
mod keyed;
mod limit;
mod options;
mod runtimes;
mod scenarios;
mod schedules;
mod simulation;
mod sources;
mod staleness;
mod statistics;
mod stats;
mod threads;
mod warming;
