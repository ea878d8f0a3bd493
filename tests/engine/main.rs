//! The engine's promises, through the public layers.

#[path = "../support/rig.rs"]
mod rig;
#[path = "../support/subscriber.rs"]
mod subscriber;

mod breaker;
mod budget;
mod collapsing;
mod failure;
mod invalidation;
mod keyed;
mod options;
mod scenarios;
mod schedules;
mod simulation;
mod staleness;
mod statistics;
mod stats;
mod threads;
mod warming;
