//! The HTTP protocol: a shared cache that misses when in doubt.
//!
//! [`request`] decides whether a request is guarded, what its key is and what the shared call is
//! made of. [`response`] decides whether a response is shared, for how long, and how it is replayed.
//!
//! In [`service`], a request is a [`bypass`], a hit in [`lookup`], or a [`miss`]. If it leads, [`fill`]
//! sends it and [`collector`] takes in the response. A [`dialect`] fits all this to gRPC.

mod advice;
mod audience;
mod body;
mod body_keyed;
pub(crate) mod bypass;
mod client;
#[cfg(feature = "tier")]
mod codec;
mod collector;
pub(crate) mod content;
pub(crate) mod dialect;
mod fill;
mod invalidate;
mod lookup;
mod miss;
pub(crate) mod nesting;
mod options;
pub(crate) mod request;
pub(crate) mod response;
mod retry;
mod service;
mod status;
mod syntax;

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use http::HeaderName;

use self::advice::Advice;
use self::audience::Audiences;
use self::body::Cover;
pub use self::body::GuardBody;
pub use self::body_keyed::{Bodies, BodyKeyed};
pub use self::bypass::Bypass;
pub use self::client::{HttpClient, Outbound};
pub use self::dialect::{Dialect, Plain, Web};
pub use self::options::{KeyOptions, UrlOptions};
pub use self::request::Names;
use self::request::{KeyRules, QueryRules};
use self::response::{Failure, PrivateMarker, Stored, Vary};
pub use self::response::{Share, Tags};
pub use self::status::CacheStatus;
use self::status::Reporting;
use crate::ConfigError;
use crate::freshness::Lifetimes;
use crate::memory::{Capacity, Charge};
use crate::protocol::{Protocol, Sealed};
use crate::sync::{Mutex, lock};

/// A request with more header lines bypasses. A response with more, or more trailers, is not shared.
const MOST_HEADERS: usize = 1000;
const DEFAULT_MAX_BODY: usize = 8 << 20;

/// The protocol of [`StampedeGuardLayer::http`](crate::StampedeGuardLayer::http), and with another
/// `D` of [`BodyKeyed`] and gRPC guards.
pub struct Http<D = Plain> {
    pub(crate) rules: Rules,
    pub(crate) dialect: D,
    /// The key rules of the layer that was built first. Derived layers may have others.
    key_rules: Arc<KeyRules>,
    /// The query rules of every layer over the store, each of which may label a URL differently.
    query_rules: Mutex<Vec<QueryRules>>,
    audiences: Audiences,
}

type FailureTest = Box<dyn Fn(&http::response::Parts) -> bool + Send + Sync>;

/// The options that all layers over one store share, in every dialect.
pub(crate) struct Rules {
    obey_reloads: bool,
    failure_tests: Vec<FailureTest>,
    targeted_fields: Vec<HeaderName>,
    /// `None` until the capacity is known, unless the user chose it.
    max_body: Option<usize>,
    max_request_body: usize,
    stream_after: Duration,
    /// How long a body of unknown length is waited for by those who need it whole.
    patience: Duration,
    reporting: Reporting,
    advice: Advice,
}

impl<D> Http<D> {
    pub(crate) fn new(dialect: D) -> Self {
        let rules = Rules {
            obey_reloads: false,
            failure_tests: Vec::new(),
            targeted_fields: Vec::new(),
            max_body: None,
            max_request_body: 1 << 20,
            stream_after: Duration::from_secs(5),
            patience: Duration::from_millis(500),
            reporting: Reporting { header: true, extension: false },
            advice: Advice::new(),
        };
        let (key_rules, query_rules) = Default::default();
        Self { rules, dialect, key_rules, query_rules, audiences: Audiences::new() }
    }

    #[cfg(feature = "grpc")]
    pub(crate) fn ignore_host(&mut self, option: &'static str) {
        let rules = Arc::make_mut(&mut self.key_rules);
        rules.record(request::Effect::Widens, option, "", 0);
        rules.target.ignores_host = true;
    }

    fn with_dialect<E>(self, dialect: E) -> Http<E> {
        let Self { rules, key_rules, query_rules, audiences, .. } = self;
        Http { rules, dialect, key_rules, query_rules, audiences }
    }
}

impl<D> Sealed for Http<D> {}

impl<D: Dialect> Protocol for Http<D> {
    type Key = Arc<[u8]>;
    type Value = Stored;
    type VariantRule = Vary;
    type Failure = Failure;
    /// An id that only the clones of one service share, in any process. It is never zero.
    type Wrapped = u64;
    type Scope = Arc<KeyRules>;

    /// Rules that an option has just changed are not shared with any layer yet.
    fn complete_scope(&self, derived: Option<Arc<KeyRules>>) -> Arc<KeyRules> {
        let is_derived = derived.is_some();
        let mut rules = derived.unwrap_or_else(|| Arc::new(KeyRules::clone(&self.key_rules)));
        if let Some(rules) = Arc::get_mut(&mut rules) {
            rules.complete(is_derived);
            let marks = rules.is_private && rules.mode() != request::Mode::Client;
            rules.private_marker =
                marks.then(|| PrivateMarker(self.rules.targeted_fields[..].into()));
            let mut known = lock(&self.query_rules);
            if !known.contains(&rules.target.query) {
                known.push(rules.target.query.clone());
            }
        }
        rules
    }

    fn lost() -> Failure {
        Failure::of_error::<D>(D::HAS_SHARED_ERRORS.then(crate::Error::lost))
    }

    fn retry_after(failure: &Failure) -> Option<Duration> {
        failure.retry_after
    }

    fn can_revalidate(stored: &Stored) -> bool {
        stored.has_validator()
    }

    fn track_readers(stored: &mut Stored, budget: Charge) {
        stored.cover = Cover::over(&mut stored.content.body, &budget);
    }

    fn failure_size(&self, failure: &Failure) -> usize {
        failure.heap_size()
    }

    fn blames_origin(failure: &Failure) -> bool {
        !D::is_rate_limit(&failure.summary)
    }

    fn complete(
        &mut self,
        capacity: Option<usize>,
        lifetimes: &Lifetimes,
    ) -> Result<Capacity, ConfigError> {
        self.dialect.complete(lifetimes)?;
        let total = capacity.unwrap_or(Capacity::DEFAULT_BYTES);
        let max_body = *self.rules.max_body.get_or_insert(DEFAULT_MAX_BODY.min(total / 8));
        if max_body > total / 4 {
            let problem = format_args!("{max_body} bytes is over a quarter of `capacity`, {total}");
            return Err(ConfigError::new("max_body", problem));
        }
        // A full store leaves some room, so that the usual buffers evict nothing.
        Ok(Capacity::Bytes { total, headroom: max_body.max(total / 8) })
    }
}

impl<D> fmt::Debug for Http<D> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Http").finish_non_exhaustive()
    }
}
