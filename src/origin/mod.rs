//! Limits on the load that reaches the origin.

// Only HTTP has bodies.
#![cfg_attr(not(feature = "http"), allow(dead_code))]

mod background;
mod backoff;
mod body_permit;
mod breaker;
mod budget;
mod gate;
mod lane;
mod limit;
mod queue;
mod quota;
mod sample;
mod scheduler;

pub(crate) use background::{Background, BackgroundPermit};
pub(crate) use backoff::Backoff;
pub use body_permit::BodyPermit;
#[cfg(feature = "http")]
pub(crate) use body_permit::STALL;
pub(crate) use breaker::Breaker;
pub use breaker::{CircuitBreaker, CircuitState};
pub use budget::{OriginBudget, OriginBudgetBuilder};
pub use gate::Shed;
pub(crate) use gate::{Admission, Gate, OriginPermit, QueuedCall, Refusal};
pub(crate) use lane::Route;
pub(crate) use quota::{Quota, QuotaPermit};
#[cfg(feature = "redis")]
pub(crate) use scheduler::Caps;
pub(crate) use scheduler::Place;
