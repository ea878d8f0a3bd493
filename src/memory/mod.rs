//! How much may be held, and what is evicted when that is reached.

// Only HTTP buffers bodies.
#![cfg_attr(not(feature = "http"), allow(dead_code))]

mod budget;
mod eviction;

pub use self::budget::{Capacity, Charge};
pub(crate) use self::budget::{Memory, key_size};
pub(crate) use self::eviction::Table;
