//! A response in the form that is kept and replayed.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use bytes::Bytes;
use http::header::{AGE, CACHE_STATUS, CONNECTION, DATE, Entry};
use http::response::Parts;
use http::{HeaderMap, HeaderName, HeaderValue, Response, StatusCode};

use super::replica::{Content, Replicas};
use super::{Share, Tags, values};
use crate::CacheStatus;
use crate::http::GuardBody;
use crate::http::body::{Cover, Seat};
use crate::http::request::{is_connection_header, is_trace_header};
use crate::http::status::Reporting;
use crate::http::syntax::members;

pub struct Stored {
    pub(crate) status: StatusCode,
    /// Laid out for a hit to clone: `Age` comes first, and the last `Cache-Status` is ours.
    pub(crate) content: Content,
    replicas: Replicas,
    /// It is dropped after the body and its copies, so that it finds only readers left.
    pub(crate) cover: Cover,
    /// The body, in place of that in `content`, if it is still arriving.
    pub(crate) arriving: Option<Arc<Seat>>,
    pub(crate) trailers: Option<Box<HeaderMap>>,
    pub(crate) age_when_stored: Duration,
    /// It is empty, and may have come from a handler for HEAD.
    pub(crate) is_head_only: bool,
    /// It was warmed or inserted, and so suits a request with any address or none.
    pub(crate) is_for_anyone: bool,
    /// It was kept by the rules of a private cache.
    pub(crate) is_private: bool,
    /// A guard further in gave it its lifetimes.
    pub(crate) has_inner_lifetimes: bool,
    /// The handler's extensions, kept for a 304 that does not repeat them.
    pub(crate) tags: Option<Tags>,
    pub(crate) share: Option<Share>,
    #[cfg(feature = "tier")]
    pub(crate) reports_status: bool,
}

impl Stored {
    /// Copies what others may see of a response's head. If it lacks a `Date`, it gets that of its
    /// arrival, `ago`: a server would date each hit anew, and `Age` would count twice (RFC 9110,
    /// 6.6.1).
    pub(crate) fn new(
        response: &Parts,
        private: &[HeaderName],
        reports_status: bool,
        ago: Option<Duration>,
    ) -> Self {
        let mut headers = HeaderMap::with_capacity(response.headers.keys_len() + 3);
        headers.insert(AGE, HeaderValue::from_static("0"));
        copy_shareable(&response.headers, private, &mut headers);
        if let (Some(ago), Entry::Vacant(date)) = (ago, headers.entry(DATE)) {
            let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default();
            let arrival = httpdate::fmt_http_date(UNIX_EPOCH + now.saturating_sub(ago));
            date.insert(HeaderValue::from_str(&arrival).expect("a date is a valid value"));
        }
        if reports_status {
            headers.append(CACHE_STATUS, CacheStatus::Hit.value());
        }
        Self {
            status: response.status,
            content: Content { headers: compact(headers), body: Bytes::new() },
            replicas: Replicas::default(),
            cover: Cover::default(),
            arriving: None,
            trailers: None,
            age_when_stored: Duration::ZERO,
            is_head_only: false,
            is_for_anyone: false,
            is_private: false,
            has_inner_lifetimes: false,
            tags: response.extensions.get().cloned(),
            share: response.extensions.get().copied(),
            #[cfg(feature = "tier")]
            reports_status,
        }
    }

    pub(crate) fn set_trailers(&mut self, trailers: &HeaderMap, private: &[HeaderName]) {
        self.trailers = Some(Box::new(compact(shareable_fields(trailers, private))));
    }

    #[inline]
    pub(crate) fn age(&self, stored_for: Duration) -> Duration {
        self.age_when_stored.saturating_add(stored_for)
    }

    #[inline(always)]
    pub(crate) fn replay<B>(&self, stored_for: Duration) -> Response<GuardBody<B>> {
        // Each part is made well before it is moved, which spares the processor a stall apiece.
        let age = values::seconds(self.age(stored_for).as_secs());
        let content = self.replicas.pick(&self.content, stored_for);
        let data = content.body.clone();
        let mut headers = content.headers.clone();
        if let Some(first) = headers.values_mut().next() {
            *first = age;
        }
        let mut response = Response::new(GuardBody::whole(data, self.trailers.clone()));
        *response.status_mut() = self.status;
        *response.headers_mut() = headers;
        response
    }

    /// As [`replay`](Self::replay), for anything but a fresh hit.
    pub(crate) fn replay_as<B>(
        &self,
        status: CacheStatus,
        reporting: Reporting,
        stored_for: Duration,
    ) -> Response<GuardBody<B>> {
        let mut response = self.replay(stored_for);
        reporting.amend(status, &mut response);
        response
    }

    pub(crate) fn heap_size(&self) -> usize {
        /// A header's place in its map and in the map's index.
        const PER_HEADER: usize = 112;
        /// The rounding and reference counts of a response's handful of allocations.
        const PER_RESPONSE: usize = 192;

        let size = |map: &HeaderMap| {
            let text: usize =
                map.iter().map(|(name, value)| name.as_str().len() + value.len()).sum();
            text + PER_HEADER * (map.len() + 1)
        };
        let tags =
            self.tags.iter().flat_map(|tags| &tags.0).map(|tag| size_of::<String>() + tag.len());
        PER_RESPONSE
            + self.content.body.len()
            + size(&self.content.headers)
            + self.trailers.as_deref().map_or(0, size)
            + tags.sum::<usize>()
    }
}

/// A map may have room for twice its lines, and a clone has none to spare.
fn compact(map: HeaderMap) -> HeaderMap {
    if map.capacity() > map.len() + 1 { map.clone() } else { map }
}

/// What others may see of these headers or trailers.
pub(crate) fn shareable_fields(fields: &HeaderMap, private: &[HeaderName]) -> HeaderMap {
    let mut shareable = HeaderMap::new();
    copy_shareable(fields, private, &mut shareable);
    shareable
}

fn copy_shareable(from: &HeaderMap, private: &[HeaderName], to: &mut HeaderMap) {
    let nominated = members(from, CONNECTION).filter_map(|name| HeaderName::from_bytes(name).ok());
    let withheld: HashSet<_> = nominated.chain(private.iter().cloned()).collect();
    for (name, value) in from {
        if !is_leaders_alone(name.as_str()) && !withheld.contains(name) {
            to.append(name, values::detached(name, value));
        }
    }
}

/// Headers that describe one connection, one call or one client.
#[rustfmt::skip]
fn is_leaders_alone(name: &str) -> bool {
    matches!(
        name,
        "age" | "baggage" | "set-cookie" | "server-timing" | "authentication-info" | "proxy-authenticate"
            | "proxy-authentication-info" | "proxy-authorization"
    ) || is_connection_header(name)
        || is_trace_header(name)
        || ["ratelimit", "x-ratelimit", "x-rate-limit"].iter().any(|start| name.starts_with(start))
}
