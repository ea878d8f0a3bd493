//! Admits a request to the guard, and writes its key.

use std::cell::Cell;
use std::ops::{Deref, DerefMut};
use std::time::Duration;

use http::header::{ACCEPT_ENCODING, AUTHORIZATION, COOKIE, PROXY_AUTHORIZATION, REFERER};
use http::request::Parts;
use http::{HeaderMap, Method};
use http_body::Body;

use super::address::Carriers;
use super::cookies::{CookieRole, cookies};
use super::extensions::write_peer_identity;
use super::headers::{HeaderRole, Scan, names_a_secret};
use super::{KeyRules, Mode, Target, encoding};
use crate::http::response::{Directives, Stored, Vary};
use crate::observe::Reason;

const LONGEST_KEY: usize = 16 << 10;

/// What is known of a guarded request beyond its key.
#[derive(Clone, Copy)]
pub(crate) struct Admitted {
    /// The mode that its headers are treated in.
    pub mode: Mode,
    /// Its key holds all that says who its one user is.
    pub is_private: bool,
    pub carriers: Carriers,
    pub is_head: bool,
    pub is_conditional: bool,
    pub has_directives: bool,
    /// It has cookies or credentials that are not in its key, as `public` and `trust_vary` allow.
    pub has_credentials: bool,
    /// A shared call would lack some of its headers, cookies, parameters or extensions.
    pub has_parts_taken_off: bool,
    /// How much of the start of its key is its URL.
    pub url_length: usize,
}

impl KeyRules {
    /// As [`admit`](Self::admit), for GET and HEAD with no body alone.
    #[inline]
    pub(crate) fn admit_get(
        &self,
        request: &Parts,
        body: &impl Body,
        can_resend: bool,
        key: &mut Vec<u8>,
    ) -> Result<Admitted, Reason> {
        if !matches!(request.method, Method::GET | Method::HEAD) {
            return Err(Reason::Method);
        }
        if !body.is_end_stream() && body.size_hint().exact() != Some(0) {
            return Err(Reason::RequestBody);
        }
        self.admit(request, can_resend, key)
    }

    /// Writes the key of a request's head to the empty `key`, or says why it bypasses the guard.
    #[inline]
    pub(crate) fn admit(
        &self,
        request: &Parts,
        can_resend: bool,
        key: &mut Vec<u8>,
    ) -> Result<Admitted, Reason> {
        // `public` relies on sending a request again if the headers that it took off were needed.
        let mode =
            if self.mode() == Mode::Public && !can_resend { Mode::Default } else { self.mode() };
        let mut scan = Scan::default();
        let scanned = self.scan(&request.headers, mode, &mut scan);
        let target = Target::with_host(request, scan.host);
        if !self.filter.includes(target.uri.path(), request) {
            return Err(Reason::Skipped);
        }
        scanned?;
        let mut unknown = 0;
        if mode != Mode::TrustVary {
            self.extensions.scan(&request.extensions, &mut scan.carriers, |_| unknown += 1);
        }
        if unknown > 0 && !(unknown == 1 && self.keys_on_an_extension(request)) {
            return Err(Reason::Extension);
        }
        let has_params_taken_off = self.target.write_url(&target, key)?;
        let url_length = key.len();
        self.target.write_additions(request, key)?;
        self.write_headers(&mut scan, &request.headers, key);
        write_peer_identity(&request.extensions, key);
        if let Some(scope) = self.scope {
            // A zero marks the scope, since no header's line starts with one.
            key.push(0);
            key.extend_from_slice(&scope.to_be_bytes());
        }
        if key.len() > LONGEST_KEY {
            return Err(Reason::KeyTooLong);
        }
        let Scan { carriers, is_conditional, has_directives, has_credentials, .. } = scan;
        let has_parts_taken_off = scan.has_parts_taken_off
            || has_params_taken_off
            || (has_credentials && mode == Mode::Public)
            || self.extensions.hidden.iter().any(|it| (it.is_in)(&request.extensions));
        let is_head = request.method == Method::HEAD;
        Ok(Admitted {
            mode,
            is_private: mode == Mode::Client
                || (self.is_private && self.names_a_user(&request.headers)),
            carriers,
            is_head,
            is_conditional,
            has_directives,
            has_credentials,
            has_parts_taken_off,
            url_length,
        })
    }

    /// Whether a request has a credential that is keyed, every cookie that is, or an addition to its key.
    fn names_a_user(&self, request: &HeaderMap) -> bool {
        let is_credential = |name: &str| names_a_secret(name) && self.headers.keys_on(name);
        !self.target.additions.is_empty()
            || request.keys().any(|name| is_credential(name.as_str()))
            || self.cookies.has_all_keyed(request)
    }

    /// The `Referer` that the default rules would take off, if a browser says that it is the page of this
    /// site on which its visitor followed a link.
    pub(crate) fn referer_of_click<'a>(
        &self,
        request: &'a HeaderMap,
        admitted: Admitted,
    ) -> Option<&'a [u8]> {
        (admitted.has_parts_taken_off && self.mode() == Mode::Default).then_some(())?;
        let is_click = request.get("sec-fetch-mode")? == "navigate"
            && request.get("sec-fetch-site")? == "same-origin";
        let mut lines = request.get_all(REFERER).into_iter();
        let referer = lines.next().filter(|_| is_click && lines.next().is_none())?;
        (self.headers.role(REFERER.as_str(), admitted.mode) == HeaderRole::Withheld)
            .then_some(referer.as_bytes())
    }

    /// Under `public`, `add_to_key` speaks only for an extension that it reads.
    #[cold]
    fn keys_on_an_extension(&self, request: &Parts) -> bool {
        self.mode() == Mode::Public && !self.target.additions.is_empty() && {
            let mut bare = request.clone();
            bare.extensions.clear();
            self.target.closures_of(&bare) != self.target.closures_of(request)
        }
    }

    /// Turns a request's key into the key of its variant, going by its headers as a shared call
    /// would send them.
    #[inline]
    pub(crate) fn narrow(
        &self,
        vary: &Vary,
        request: &HeaderMap,
        admitted: Admitted,
        key: &mut Vec<u8>,
    ) {
        for name in vary.names() {
            // No line of the key itself is empty, so this cannot be mistaken for one.
            key.push(b'\n');
            key.extend_from_slice(name.as_str().as_bytes());
            if admitted.hides_credentials_in(name) {
                key.push(b'!');
            } else if name == ACCEPT_ENCODING
                && self.headers.role(name.as_str(), admitted.mode) == HeaderRole::AcceptEncoding
            {
                encoding::reduced(request)
                    .into_iter()
                    .for_each(|value| key.extend([b':'].iter().chain(value.as_bytes())));
            } else if name == COOKIE {
                let is_sent = |pair: &&[u8]| {
                    matches!(
                        self.cookies.role(pair, admitted.mode),
                        CookieRole::Keyed | CookieRole::Neutral
                    )
                };
                for (index, pair) in cookies(request).filter(is_sent).enumerate() {
                    key.extend_from_slice(if index == 0 { b":" } else { b"; " });
                    key.extend_from_slice(pair);
                }
            } else {
                Vary::write_value(name, request, key);
            }
        }
    }
}

impl Admitted {
    /// Whether `stored` can answer this request. `stored_for` is `None` if it has just arrived.
    #[inline]
    pub fn accepts(
        self,
        obeys_reloads: bool,
        headers: &HeaderMap,
        stored: &Stored,
        stored_for: Option<Duration>,
    ) -> bool {
        let is_too_old = |stored_for| {
            Directives::oldest_acceptable(headers)
                .is_some_and(|oldest| stored.age(stored_for) >= oldest)
        };
        (self.is_head || !stored.is_head_only)
            && !(self.has_directives && obeys_reloads && stored_for.is_some_and(is_too_old))
    }

    /// Whether `public` takes cookies or credentials off this request, and `name` is a header of those.
    #[inline]
    pub fn hides_credentials_in(self, name: &http::HeaderName) -> bool {
        self.hides_credentials() && [COOKIE, AUTHORIZATION, PROXY_AUTHORIZATION].contains(name)
    }

    #[inline]
    pub fn hides_credentials(self) -> bool {
        self.has_credentials && self.mode == Mode::Public
    }
}

thread_local! {
    static SPARE: Cell<Vec<u8>> = const { Cell::new(Vec::new()) };
}

/// An empty buffer that the thread reuses, so that a hit allocates nothing for its key.
pub(crate) struct KeyBuffer(Vec<u8>);

impl KeyBuffer {
    #[inline]
    pub fn take() -> Self {
        Self(SPARE.take())
    }
}

impl Drop for KeyBuffer {
    #[inline]
    fn drop(&mut self) {
        if self.0.capacity() <= 2 * LONGEST_KEY {
            self.0.clear();
            SPARE.set(std::mem::take(&mut self.0));
        }
    }
}

impl Deref for KeyBuffer {
    type Target = Vec<u8>;

    #[inline]
    fn deref(&self) -> &Vec<u8> {
        &self.0
    }
}

impl DerefMut for KeyBuffer {
    #[inline]
    fn deref_mut(&mut self) -> &mut Vec<u8> {
        &mut self.0
    }
}
