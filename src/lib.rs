//! Stops cache stampedes in any tower service.
//!
//! When a hot entry expires or a cache starts cold, [`StampedeGuardLayer`] keeps the crowd away
//! from the origin: equal requests collapse into one call, stale values are served while one call
//! refreshes, and expiries are spread out and anticipated.
//!
//! ```
//! use std::time::Duration;
//! use axum::{Router, routing::get};
//! use tower_stampede::StampedeGuardLayer;
//!
//! let guard = StampedeGuardLayer::http().ttl(Duration::from_secs(60)).build();
//! let app: Router = Router::new().route("/featured", get(async || "a slow page")).layer(guard);
//! ```
//!
//! | to guard | start from | and read |
//! |---|---|---|
//! | an axum router, or any HTTP service | [`StampedeGuardLayer::http`] | [`manual::http`] |
//! | reqwest, or any HTTP client | [`StampedeGuardLayer::http_client`] | [`manual::clients`] |
//! | a query, or any other function | [`Cache`] | [`manual::cache`] |
//! | a tonic server or client | [`StampedeGuardLayer::grpc`] | [`manual::grpc`] |
//! | any other service | [`StampedeGuardLayer::keyed`] | [`manual::keyed`] |
//!
//! [`Builder`] has the options, and the [`manual`] says how they work together.
//!
//! # Features
//!
//! - `http` (default): the guard for HTTP.
//! - `axum` (default): knows axum's routes, peer addresses and bodies. Keep it on wherever the
//!   guard is used with axum.
//! - `grpc`: the guard for tonic.
//! - `reqwest`: [`StampedeGuardLayer::reqwest`], for reqwest 0.13.
//! - `redis`: [`Builder::redis`], for one call and one cache across a fleet.
//! - `tier`: [`Builder::shared_tier`], for the same on a store of your own.
//! - `metrics`: guards with a [name](Builder::name) export their [`Stats`] through the `metrics` crate.

#![cfg_attr(docsrs, feature(doc_cfg))]
// The docs link to the items of every feature.
#![cfg_attr(
    not(all(feature = "grpc", feature = "redis", feature = "reqwest")),
    allow(rustdoc::broken_intra_doc_links)
)]

mod builder;
mod engine;
mod error;
mod freshness;
mod future;
#[cfg(feature = "grpc")]
mod grpc;
#[cfg(feature = "http")]
mod http;
mod invalidation;
mod keyed;
mod label;
mod layer;
#[cfg(all(doc, not(doctest)))]
pub mod manual;
mod memory;
mod monitoring;
mod observe;
mod origin;
mod protocol;
#[cfg(feature = "redis")]
mod redis;
mod service;
mod sync;
#[cfg(feature = "tier")]
pub mod tier;
#[cfg(not(feature = "tier"))]
mod tier;
mod warm;

pub use self::builder::{Builder, Derived};
pub use self::error::{ConfigError, InvalidateError};
pub use self::future::ResponseFuture;
#[cfg(feature = "grpc")]
pub use self::grpc::{Grpc, GrpcMethod};
#[cfg(feature = "http")]
pub use self::http::{BodyKeyed, CacheStatus, GuardBody, Http, HttpClient, Share, Tags};
pub use self::invalidation::Invalidation;
pub use self::keyed::{BatchLoader, Cache, CacheError, Error, Keyed};
pub use self::layer::StampedeGuardLayer;
pub use self::observe::{Reason, Refreshes, Stats, WarmOutcome};
pub use self::origin::{CircuitBreaker, CircuitState, OriginBudget, OriginBudgetBuilder, Shed};
pub use self::protocol::Protocol;
#[cfg(feature = "redis")]
pub use self::redis::RedisTier;
pub use self::service::StampedeGuard;
pub use self::warm::{KeepWarm, WarmProgress, WarmReport, Warming};

/// Types and traits that appear in signatures. Name them only to write generic code or a full type.
pub mod parts {
    pub use crate::future::Finish;
    #[cfg(feature = "grpc")]
    pub use crate::grpc::Unary;
    #[cfg(feature = "http")]
    pub use crate::http::{
        Bodies, Bypass, Dialect, KeyOptions, Names, Outbound, Plain, UrlOptions, Web,
    };
    pub use crate::keyed::WrapError;
    pub use crate::protocol::Sealed;
    pub use crate::warm::Insert;
}

#[cfg(feature = "http")]
type DefaultProtocol = Http;
#[cfg(not(feature = "http"))]
type DefaultProtocol = Keyed<(), (), ()>;
