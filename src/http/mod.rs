//! The HTTP protocol: a shared cache that misses when in doubt.
//!
//! [`request`] decides whether a request is guarded and what its key is; [`response`] whether a
//! response is shared, for how long, and how it is replayed. [`service`] and [`fill`] take both
//! through the engine.

mod advice;
mod body;
mod fill;
mod invalidate;
mod options;
mod request;
mod response;
mod service;
mod status;
mod syntax;

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use http::{HeaderName, StatusCode};

use self::advice::Advice;
pub use self::body::ResponseBody;
use self::request::{HeaderRules, Scope, TargetRules};
pub use self::response::Tags;
use self::response::{Failure, Stored, Vary};
use self::status::{Reason, Status};
use crate::ConfigError;
use crate::builder::{Configure, DEFAULT_BYTES};
use crate::engine::{Capacity, Protocol};

const DEFAULT_MAX_BODY: usize = 8 << 20;

/// The protocol of [`StampedeGuardLayer::http`](crate::StampedeGuardLayer::http).
pub struct Http {
    scope: Scope,
    target: TargetRules,
    headers: HeaderRules,
    obey_reloads: bool,
    targeted_fields: Vec<HeaderName>,
    /// `None` until the capacity is known, unless the user chose it.
    max_body: Option<usize>,
    stream_after: Duration,
    cache_status: bool,
    advice: Advice,
}

impl Http {
    fn new() -> Self {
        Self {
            scope: Scope::default(),
            target: TargetRules::default(),
            headers: HeaderRules::default(),
            obey_reloads: false,
            targeted_fields: Vec::new(),
            max_body: None,
            stream_after: Duration::from_millis(500),
            cache_status: true,
            advice: Advice::default(),
        }
    }

    /// `status`, if it is to be reported.
    #[inline]
    fn report(&self, status: Status) -> Option<Status> {
        self.cache_status.then_some(status)
    }
}

impl Protocol for Http {
    type Key = Arc<[u8]>;
    type Value = Stored;
    type Split = Vary;
    type Reason = Reason;
    type Failure = Failure;

    fn lost() -> Failure {
        Failure::bare(StatusCode::BAD_GATEWAY, None)
    }
}

impl Configure for Http {
    fn capacity(&mut self, chosen: Option<usize>) -> Result<Capacity, ConfigError> {
        let total = chosen.unwrap_or(DEFAULT_BYTES);
        let max_body = *self.max_body.get_or_insert(DEFAULT_MAX_BODY.min(total / 8));
        if max_body > total / 4 {
            let problem = format_args!("{max_body} bytes is over a quarter of `capacity`, {total}");
            return Err(ConfigError::new("max_body", problem));
        }
        // A full store must leave room to buffer the body that would replace an entry.
        Ok(Capacity::Bytes { total, headroom: max_body.max(total / 8) })
    }
}

impl fmt::Debug for Http {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Http").finish_non_exhaustive()
    }
}
