//! Stops cache stampedes in any tower service.

mod builder;
mod engine;
mod error;
mod future;
#[cfg(feature = "http")]
mod http;
mod invalidation;
mod keyed;
mod layer;
mod origin;
mod service;
mod sync;

pub use self::builder::{Builder, Derived};
pub use self::error::{ConfigError, Error, InvalidateError};
pub use self::future::ResponseFuture;
#[cfg(feature = "http")]
pub use self::http::{Http, ResponseBody, Tags};
pub use self::invalidation::Invalidation;
pub use self::keyed::Keyed;
pub use self::layer::StampedeGuardLayer;
pub use self::service::StampedeGuard;
