//! Whether a response may go to anyone but its own caller (RFC 9111, 3).

use std::time::{Duration, SystemTime};

use http::header::{
    CONTENT_SECURITY_POLICY, CONTENT_SECURITY_POLICY_REPORT_ONLY, CONTENT_TYPE, HOST, SET_COOKIE,
};
use http::response::Parts;
use http::{HeaderMap, HeaderName, StatusCode};

use super::directives::has_only_pragma_no_cache;
use super::lifetime::{Dating, expiry};
use super::{Directives, Vary, tags};
use crate::Reason;
use crate::freshness::{Expiry, Lifetime};
use crate::http::dialect::Dialect;
use crate::http::request::{KeyedRequest, Mode, host_of, sets_tracking_cookie};
use crate::http::syntax::{contains_ignore_case, starts_with_ignore_case};
use crate::http::{MOST_HEADERS, Rules};
use crate::label::Label;

/// A response extension by which a handler says how its response is shared, with no header that
/// clients would see.
///
/// ```
/// use std::time::Duration;
/// use axum::{Extension, response::IntoResponse};
/// use tower_stampede::Share;
///
/// async fn prices() -> impl IntoResponse {
///     (Extension(Share::For(Duration::from_secs(5))), "the prices")
/// }
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Share {
    /// States the response's lifetime, in place of its headers or `ttl`. It lifts no ban on
    /// sharing, such as that of `Set-Cookie` or `private`.
    For(Duration),
    /// Keeps the response for its own caller, as `Cache-Control: private` does.
    Never,
}

/// What the judgement needs to know of the call.
pub(crate) struct Exchange<'a> {
    /// The status that the response is treated as.
    pub status: StatusCode,
    pub host: &'a [u8],
    pub trusts_vary: bool,
    pub is_public: bool,
    /// The response is for one user, so the rules of a private cache hold.
    pub is_private: bool,
    /// The request was sent with credentials that are not in its key.
    pub is_authorized: bool,
    /// The time from the request to the response's headers.
    pub delay: Duration,
    /// The time by the clock of the fleet, if there is one.
    pub tier_time: Option<SystemTime>,
    /// Whether a stored response could stand in for a failure.
    pub has_fallback: bool,
}

impl<'a> Exchange<'a> {
    /// As much as can be said without the call.
    pub fn of<D: Dialect>(request: &'a KeyedRequest, response: &Parts) -> Self {
        let trusts_vary = request.admitted.mode == Mode::TrustVary;
        Self {
            status: D::status(response),
            host: host_of(&request.head.uri, request.head.headers.get(HOST)),
            trusts_vary,
            is_public: request.admitted.mode == Mode::Public,
            is_private: request.admitted.is_private,
            is_authorized: trusts_vary && request.admitted.has_credentials,
            delay: Duration::ZERO,
            tier_time: None,
            has_fallback: false,
        }
    }

    /// For a response that another node has shared, and whose request has passed the same key rules.
    #[cfg(feature = "tier")]
    pub fn of_stored<D: Dialect>(response: &Parts, is_private: bool) -> Self {
        let (is_public, is_authorized, has_fallback, delay, tier_time) = Default::default();
        let status = D::status(response);
        Self {
            status,
            host: b"",
            trusts_vary: true,
            is_public,
            is_private,
            is_authorized,
            delay,
            tier_time,
            has_fallback,
        }
    }
}

pub(crate) enum Judgement {
    Shareable(Sharing),
    Unshareable(Reason),
    /// A status that may speak of this request alone.
    Rejected,
    /// It holds `Some` if waiters may have the whole response, and `None` if only its status.
    Failure(Option<Sharing>),
}

pub(crate) struct Sharing {
    pub expiry: Expiry,
    /// The age at which its headers arrived.
    pub age: Duration,
    pub vary: Option<Vary>,
    pub private_headers: Vec<HeaderName>,
    pub tags: Vec<Label>,
}

impl Judgement {
    pub fn vary(&self) -> Option<&Vary> {
        match self {
            Self::Shareable(sharing) | Self::Failure(Some(sharing)) => sharing.vary.as_ref(),
            _ => None,
        }
    }
}

impl Rules {
    pub(crate) fn judge(&self, response: &Parts, exchange: &Exchange) -> Judgement {
        let mut directives = Directives::of_response(&response.headers, &self.targeted_fields);
        if exchange.is_private {
            directives = directives.for_private_cache(&response.headers);
        }
        let dating = Dating::of(&response.headers, &directives, exchange);
        let stated = match response.extensions.get() {
            Some(&Share::For(total)) => Some(Lifetime::Stated { total, spent: exchange.delay }),
            _ => dating.stated_lifetime.map(|total| Lifetime::Stated { total, spent: dating.age }),
        };
        // A blanket `max-age` also lands on error pages, so it takes `trust_vary` to keep those.
        let stated_error = stated.filter(|_| exchange.trusts_vary);
        let lifetime = match exchange.status.as_u16() {
            100..=199 => return Judgement::Unshareable(Reason::Upgrade),
            200 | 203 | 204 | 301 | 308 => stated.or(Some(Lifetime::Usual)),
            300 | 404 | 405 | 410 | 414 => stated.or(Some(Lifetime::Negative)),
            // These answer something in the request that the key does not hold.
            206 | 304 | 401 | 403 | 407 | 408 | 412 | 416 | 428 | 429 | 431 | 511 => None,
            // A blanket `max-age` also lands on the redirect to a login page.
            302 | 303 | 307 if exchange.is_public && !directives.public => None,
            200..=399 => stated,
            400..=499 => stated_error,
            _ => stated_error.filter(|_| !exchange.has_fallback),
        };
        let is_named_failure = self.failure_tests.iter().any(|test| test(response));
        let is_failure = is_named_failure || matches!(exchange.status.as_u16(), 408 | 429 | 500..);
        let lifetime = lifetime.filter(|_| !is_named_failure);
        if lifetime.is_none() && !is_failure {
            return Judgement::Rejected;
        }
        let expiry = expiry(lifetime.unwrap_or(Lifetime::WaitersOnly), &directives);
        match sharing(response, exchange, directives, expiry, dating.age) {
            Ok(sharing) if lifetime.is_some() => Judgement::Shareable(sharing),
            sharing if is_failure => Judgement::Failure(sharing.ok()),
            sharing => Judgement::Unshareable(sharing.err().unwrap_or(Reason::Status)),
        }
    }
}

fn sharing(
    response: &Parts,
    exchange: &Exchange,
    directives: Directives,
    expiry: Expiry,
    age: Duration,
) -> Result<Sharing, Reason> {
    let headers = &response.headers;
    let is_understood = response.status.canonical_reason().is_some();
    let is_for_everyone =
        directives.public || directives.must_revalidate || directives.s_maxage.is_some();
    // `max-age=0, must-revalidate` is another spelling of `no-cache`.
    let is_never_fresh = match expiry.lifetime {
        _ if exchange.is_private => false,
        Lifetime::Stated { total, .. } => {
            total.is_zero() && expiry.stale_while_revalidate == Some(Duration::ZERO)
        }
        _ => has_only_pragma_no_cache(headers) && !directives.is_targeted,
    };
    let is_for_caching = directives.public || directives.s_maxage.or(directives.max_age).is_some();
    let withholds_cookie = match exchange.is_private {
        // A cookie of the origin's own may open a session, which each caller must have for itself.
        true => {
            (is_for_caching && directives.max_age != Some(Duration::ZERO))
                || headers.get_all(SET_COOKIE).iter().all(sets_tracking_cookie)
        }
        // Load balancers add `no-cache="set-cookie"` by themselves, so it takes the handler's word too.
        false => is_for_caching && directives.private_headers.contains(&SET_COOKIE),
    };
    let objections = [
        (headers.contains_key(SET_COOKIE) && !withholds_cookie, Reason::SetCookie),
        (directives.private || response.extensions.get() == Some(&Share::Never), Reason::Private),
        (
            if directives.must_understand { !is_understood } else { directives.no_store },
            Reason::NoStore,
        ),
        (directives.no_cache || is_never_fresh, Reason::NoCache),
        (directives.is_malformed, Reason::InvalidCacheControl),
        (exchange.is_authorized && !is_for_everyone, Reason::Authorization),
        (headers.len() > MOST_HEADERS, Reason::TooLarge),
        (has_nonce(headers), Reason::Nonce),
        (is_event_stream(headers), Reason::Stream),
    ];
    if let Some((_, reason)) = objections.into_iter().find(|(holds, _)| *holds) {
        return Err(reason);
    }
    Ok(Sharing {
        expiry,
        age,
        vary: Vary::of(headers)?,
        private_headers: directives.private_headers,
        tags: tags::labels(response, exchange.host)?,
    })
}

/// A nonce that others have seen protects nothing.
fn has_nonce(headers: &HeaderMap) -> bool {
    [CONTENT_SECURITY_POLICY, CONTENT_SECURITY_POLICY_REPORT_ONLY]
        .into_iter()
        .flat_map(|name| headers.get_all(name))
        .any(|policy| contains_ignore_case(policy.as_bytes(), "'nonce-"))
}

/// Whether a response's head says that it lasts for as long as its client stays.
pub(crate) fn is_endless(status: StatusCode, headers: &HeaderMap) -> bool {
    status.is_informational() || is_event_stream(headers)
}

fn is_event_stream(headers: &HeaderMap) -> bool {
    headers.get(CONTENT_TYPE).is_some_and(|media_type| {
        let is = |name| starts_with_ignore_case(media_type.as_bytes().trim_ascii(), name);
        is("text/event-stream") || is("multipart/x-mixed-replace")
    })
}
