//! What each cookie means for the key.

use http::header::COOKIE;
use http::{HeaderMap, HeaderValue};

use super::Mode;
use super::names::{NamePattern, is_listed, name_of};
use super::tracking::is_tracking_cookie;
use crate::http::syntax::split;

#[derive(Clone, Default)]
pub(crate) struct CookieRules {
    pub keyed: Vec<NamePattern>,
    pub ignored: Vec<NamePattern>,
    /// `ignore_header("cookie")` has said that no response depends on the others.
    pub ignores_header: bool,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum CookieRole {
    Keyed,
    /// It is sent with the shared call, and is not in the key.
    Neutral,
    TakenOff,
    /// It may be a session. It makes the request bypass, or under `public` it is taken off.
    Credential,
}

impl CookieRules {
    #[inline]
    pub fn role(&self, pair: &[u8], mode: Mode) -> CookieRole {
        let name = name_of(pair);
        if is_listed(name, &self.keyed) {
            CookieRole::Keyed
        } else if is_listed(name, &self.ignored)
            || (mode != Mode::TrustVary && is_tracking_cookie(name))
        {
            CookieRole::TakenOff
        } else if mode == Mode::TrustVary || (mode == Mode::Default && self.ignores_header) {
            CookieRole::Neutral
        } else {
            CookieRole::Credential
        }
    }

    pub(super) fn has_all_keyed(&self, headers: &HeaderMap) -> bool {
        let has =
            |pattern: &NamePattern| cookies(headers).any(|pair| pattern.matches(name_of(pair)));
        !self.keyed.is_empty() && self.keyed.iter().all(has)
    }

    /// The keyed cookies, in the order of the options that name them.
    pub(super) fn keyed<'a>(&self, headers: &'a HeaderMap) -> impl Iterator<Item = &'a [u8]> {
        self.keyed
            .iter()
            .flat_map(|pattern| cookies(headers).filter(|pair| pattern.matches(name_of(pair))))
    }
}

/// Each `name=value`, over all lines.
pub(crate) fn cookies(headers: &HeaderMap) -> impl Iterator<Item = &[u8]> {
    headers.get_all(COOKIE).into_iter().flat_map(|line| split(line.as_bytes(), b";"))
}

/// Whether a `Set-Cookie` is that of a CDN, a load balancer or the like, and not the origin's.
pub(crate) fn sets_tracking_cookie(line: &HeaderValue) -> bool {
    is_tracking_cookie(name_of(line.as_bytes().trim_ascii()))
}

/// The name in `name=value`, if it is safe to log. A cookie with no name is all value, and so is a
/// token that ends in padding.
pub(crate) fn loggable_name(pair: &[u8]) -> Option<&str> {
    let (name, value) = str::from_utf8(pair).ok()?.split_once('=')?;
    (!value.trim_start_matches('=').is_empty()).then_some(name)
}
