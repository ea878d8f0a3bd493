//! The engine's promises, through the public layers.

#[path = "../support/rig.rs"]
mod rig;

mod collapsing;
mod failure;
mod invalidation;
mod keyed;
mod options;
mod staleness;
mod statistics;
mod threads;
