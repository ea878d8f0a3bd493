//! The options of an HTTP guard.

mod key;

use std::time::Duration;

use http::HeaderName;

pub use self::key::{KeyOptions, UrlOptions};
use super::Http;
use super::dialect::{Dialect, Plain, Web};
use super::request::Names;
use crate::{Builder, StampedeGuardLayer};

impl StampedeGuardLayer<Http> {
    /// Starts a guard for an HTTP server or proxy. A client has [`http_client`](Self::http_client).
    ///
    /// It guards GET and HEAD. The call that serves everyone is given nothing of one caller: a
    /// request with a session cookie, credentials or an extension of an unknown type bypasses, and
    /// any unknown header separates callers. A hit runs nothing inside the guard, so access checks
    /// go outside it.
    ///
    /// ```
    /// use std::time::Duration;
    /// use axum::{Router, routing::get};
    /// use tower_stampede::StampedeGuardLayer;
    ///
    /// let guard = StampedeGuardLayer::http().ttl(Duration::from_secs(60)).build();
    /// let app: Router = Router::new().route("/featured", get(async || "a slow page")).layer(guard);
    /// ```
    pub fn http() -> Builder<Http> {
        Builder::new(Http::new(Plain))
    }
}

/// # Bodies and reporting, for HTTP and gRPC
impl<D: Dialect> Builder<Http<D>> {
    /// The largest body that is stored, in bytes. A larger one is shared only by the callers that come
    /// before this much of it has, and the fastest of them is at most this far ahead of the slowest.
    ///
    /// The default is 8 MiB, or an eighth of `capacity` if that is less. The most is a quarter.
    pub fn max_body(mut self, bytes: usize) -> Self {
        self.target.rules.max_body = Some(bytes);
        self
    }

    /// How long after its headers a body of unknown length is taken for a stream, which later callers do
    /// not join. It is the longest replay that a caller of an endless feed can get. Default 5 s.
    ///
    /// If set, it is also how long such a body is waited for where it is needed whole: in a request
    /// that is keyed by it, and on other nodes of a fleet. That is otherwise 500 ms.
    pub fn stream_after(mut self, delay: Duration) -> Self {
        (self.target.rules.stream_after, self.target.rules.patience) = (delay, delay);
        self
    }

    /// Treats the responses whose heads pass `test` as failures, as 5xx, 408 and 429 are: they are not
    /// stored, a stale response stands in where one is allowed, and their key backs off.
    ///
    /// ```
    /// # use tower_stampede::StampedeGuardLayer;
    /// let guard = StampedeGuardLayer::http()
    ///     .failure_if(|response| response.headers.contains_key("x-degraded"))
    ///     .build();
    /// ```
    pub fn failure_if(
        mut self,
        test: impl Fn(&http::response::Parts) -> bool + Send + Sync + 'static,
    ) -> Self {
        self.target.rules.failure_tests.push(Box::new(test));
        self
    }

    /// Leaves out the `Cache-Status` header (RFC 9211), so that clients do not see it. Responses
    /// then carry a [`CacheStatus`](crate::CacheStatus) extension instead.
    pub fn without_status_header(mut self) -> Self {
        self.target.rules.reporting.header = false;
        self.status_extension()
    }

    /// Gives every response a [`CacheStatus`](crate::CacheStatus) extension, which costs a hit three
    /// allocations. [`CacheStatus::of`](crate::CacheStatus::of) works without it.
    pub fn status_extension(mut self) -> Self {
        self.target.rules.reporting.extension = true;
        self
    }

    /// The largest request body that is keyed, in bytes. Larger ones pass through whole,
    /// unguarded. Default 1 MiB. It matters only to gRPC and after `key_on_body`.
    pub fn max_request_body(mut self, bytes: usize) -> Self {
        self.target.rules.max_request_body = bytes;
        self
    }
}

/// # Freshness, for HTTP alone
impl<D: Web> Builder<Http<D>> {
    /// Lets a client's `no-cache` or `max-age` force a refresh, which is still collapsed.
    ///
    /// Off by default, since a crowd pressing reload is a stampede.
    pub fn obey_reloads(mut self) -> Self {
        self.target.rules.obey_reloads = true;
        self
    }

    /// Reads directives from this response header (RFC 9213), where present, in place of
    /// `Cache-Control` and `Expires`. A handler can then cache here and not in the browser.
    ///
    /// Of several, the one named first wins.
    pub fn targeted_field<F>(mut self, names: impl Names<F>) -> Self {
        let names = self.parse_all("targeted_field", &names.into_names(), header_name);
        self.target.rules.targeted_fields.extend(names);
        self
    }
}

fn header_name(name: &str) -> Result<HeaderName, String> {
    let parsed = name.trim().parse().ok().filter(|_| !name.contains('*'));
    parsed.ok_or_else(|| format!("{name:?} is not the name of one header"))
}
