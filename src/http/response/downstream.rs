//! Keeps a per-user response out of the shared caches between this server and its user.

use std::sync::Arc;

use http::header::CACHE_CONTROL;
use http::{HeaderMap, HeaderName, HeaderValue};

use super::tags::{CACHE_GROUP_INVALIDATION, CACHE_GROUPS};
use crate::http::syntax::{members, starts_with_ignore_case};

/// Holds the targeted fields, which were written for this guard. A CDN would obey those, and its own, over `private`.
#[derive(Clone)]
pub(crate) struct PrivateMarker(pub Arc<[HeaderName]>);

impl PrivateMarker {
    pub fn mark(&self, headers: &mut HeaderMap) {
        let is_for_cdns =
            |name: &str| name.ends_with("-cache-control") || name == "surrogate-control";
        let is_ours = |name: &HeaderName| {
            self.0.contains(name) || [CACHE_GROUPS, CACHE_GROUP_INVALIDATION].contains(name)
        };
        headers.retain(|name, _| !is_for_cdns(name.as_str()) && !is_ours(name));
        let stays = |it: &&[u8]| {
            !(it.eq_ignore_ascii_case(b"public")
                || it.eq_ignore_ascii_case(b"private")
                || starts_with_ignore_case(it, "s-maxage"))
        };
        let directives =
            [&b"private"[..]].into_iter().chain(members(headers, CACHE_CONTROL).filter(stays));
        let value = HeaderValue::try_from(Vec::from_iter(directives).join(&b", "[..]));
        headers.insert(CACHE_CONTROL, value.expect("it is made of valid values"));
    }
}
