//! Where protocols that travel over HTTP differ from it. The defaults are HTTP's own.

use std::time::{Duration, SystemTime};

use bytes::Bytes;
use http::header::RETRY_AFTER;
use http::{HeaderMap, Response, StatusCode, request, response};

use super::audience::matched_path;
use super::request::{KeyRules, Target};
use super::response::Stored;
use super::syntax::{date, seconds};
use crate::freshness::Lifetimes;
use crate::label::Label;
use crate::protocol::Sealed;
use crate::{ConfigError, Shed};

/// A protocol that travels over HTTP: [`Plain`], `Bodies`, `Outbound` or `Unary`. It is sealed.
pub trait Dialect: Sealed + Send + Sync + 'static {
    /// Whether its responses have a `Date`.
    #[doc(hidden)]
    const IS_DATED: bool = true;

    /// Whether its responses say in their trailers how the call went.
    #[doc(hidden)]
    const STATUS_COMES_LAST: bool = false;

    /// Whether its services' errors are [`Error`](crate::Error)s, which waiters can have.
    #[doc(hidden)]
    const HAS_SHARED_ERRORS: bool = false;

    /// Refuses a shared tier, if no other node could use its entries.
    #[doc(hidden)]
    fn check_can_share(&self) -> Result<(), ConfigError> {
        Ok(())
    }

    /// Whether a body that begins with `chunks` is about to say in its trailers how the call went.
    #[doc(hidden)]
    fn is_status_near(&self, _request: &request::Parts, _chunks: &[Bytes]) -> bool {
        false
    }

    /// Checks its own options, once all are known.
    #[doc(hidden)]
    fn complete(&mut self, _: &Lifetimes) -> Result<(), ConfigError> {
        Ok(())
    }

    /// What purges find a request's entry by. `content` is its body, if that is keyed.
    #[doc(hidden)]
    fn labels(&self, rules: &KeyRules, request: &request::Parts, _content: &[u8]) -> Vec<Label> {
        rules.target.labels(&Target::of(request))
    }

    /// Takes what is one caller's alone off a request that others will wait for.
    #[doc(hidden)]
    fn make_shared(_request: &mut HeaderMap, _fill_timeout: Duration, _is_server: bool) {}

    /// The HTTP status that a response is treated as, going by its head.
    #[doc(hidden)]
    fn status(response: &response::Parts) -> StatusCode {
        response.status
    }

    /// What a response that looked shareable is, now that it is whole.
    #[doc(hidden)]
    fn conclude(_: &Stored) -> Conclusion {
        Conclusion::AsItsHeadSaid
    }

    /// As much of a failure as anyone may see.
    #[doc(hidden)]
    fn summarize(status: StatusCode, headers: &HeaderMap) -> Response<()> {
        let mut summary = Response::new(());
        *summary.status_mut() = status;
        summary.headers_mut().extend(headers.get(RETRY_AFTER).map(|it| (RETRY_AFTER, it.clone())));
        summary
    }

    /// How long a failure with these headers asks its client to stay away.
    #[doc(hidden)]
    fn retry_after(headers: &HeaderMap) -> Option<Duration> {
        let value = headers.get(RETRY_AFTER)?;
        seconds(value.as_bytes().trim_ascii())
            .or_else(|| date(value)?.duration_since(SystemTime::now()).ok())
    }

    #[doc(hidden)]
    fn set_retry_after(headers: &mut HeaderMap, wait: Duration) {
        headers.insert(RETRY_AFTER, (wait.as_millis().div_ceil(1000) as u64).into());
    }

    /// Whether a summarized failure speaks of one client's rate, and not of the origin.
    #[doc(hidden)]
    fn is_rate_limit(summary: &Response<()>) -> bool {
        summary.status() == StatusCode::TOO_MANY_REQUESTS
    }

    #[doc(hidden)]
    fn refuse(shed: Shed) -> Response<()> {
        let mut refusal = Response::new(());
        *refusal.status_mut() = StatusCode::SERVICE_UNAVAILABLE;
        refusal.headers_mut().insert(RETRY_AFTER, shed.retry_after().as_secs().into());
        refusal
    }

    /// Whether a response, going by its head, is the thing that was asked for.
    #[doc(hidden)]
    fn is_success(response: &response::Parts) -> bool {
        response.status.is_success()
    }

    /// The route pattern or the method that a request is for, if that is known.
    #[doc(hidden)]
    fn route(request: &request::Parts) -> Option<&str> {
        matched_path(request)
    }

    /// Whether real requests like this one may come to a server, and so have a host and an address.
    #[doc(hidden)]
    fn is_server(_: &request::Parts) -> bool {
        true
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
#[cfg_attr(not(feature = "grpc"), allow(dead_code))]
pub enum Conclusion {
    AsItsHeadSaid,
    /// The thing is missing, as it is for a 404.
    NotFound,
    Rejected,
    Failure,
}

/// A dialect whose requests are named by their URLs.
pub trait Web: Dialect {}

/// HTTP that guards only GET and HEAD.
#[derive(Debug)]
pub struct Plain;

impl Sealed for Plain {}

impl Dialect for Plain {}

impl Web for Plain {}
