//! Limits on the load that the guard itself puts on the origin.

mod background;
mod backoff;

pub(crate) use background::{Background, BackgroundPermit};
pub(crate) use backoff::Backoff;
