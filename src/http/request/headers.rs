//! What each request header means for the key.

use http::header::FORWARDED;
use http::{HeaderMap, HeaderName, HeaderValue};
use smallvec::SmallVec;

use super::address::{Carrier, Carriers, forwarded_pairs};
use super::cookies::CookieRole;
use super::names::NamePattern;
use super::neutral::{is_essential, is_neutral, is_original_url, is_withheld};
use super::{KeyRules, Mode};
use crate::http::MOST_HEADERS;
use crate::http::syntax::split;
use crate::observe::Reason;

const MOST_KEYED_LINES: usize = 64;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum HeaderRole {
    Keyed,
    /// It says which URL is meant or how the body is read, so even `public` keeps it in the key.
    Essential,
    /// It repeats the URL, and is keyed and sent with only the query parameters that stay.
    OriginalUrl,
    /// It is sent with the shared call, and is not in the key.
    Neutral,
    /// It is taken off, unless `Vary` names it.
    Withheld,
    Address(Carrier),
    AcceptEncoding,
    Host,
    Cookie,
    Credential,
    /// It is answered for each caller, from the shared response.
    Conditional,
    /// It is a precondition that only the origin may evaluate (RFC 9111, 4.3.2).
    OriginConditional,
    Directives,
    Upgrade,
}

impl HeaderRole {
    /// The role of a header that the user has said nothing of.
    #[inline]
    pub fn usual(name: &str) -> Self {
        match name {
            "host" => Self::Host,
            "cookie" => Self::Cookie,
            "authorization" | "proxy-authorization" => Self::Credential,
            "if-none-match" | "if-modified-since" | "range" | "if-range" => Self::Conditional,
            "if-match" | "if-unmodified-since" => Self::OriginConditional,
            "cache-control" | "pragma" => Self::Directives,
            "upgrade" => Self::Upgrade,
            "accept-encoding" => Self::AcceptEncoding,
            // Nearly every request has these, so they are spared the walk through the lists.
            "accept" | "accept-language" => Self::Keyed,
            name if is_neutral(name) => Self::Neutral,
            name if is_withheld(name) => Self::Withheld,
            name if is_essential(name) => Self::Essential,
            name if is_original_url(name) => Self::OriginalUrl,
            name => Carrier::of_header(name).map_or(Self::Keyed, Self::Address),
        }
    }

    /// Whether options may change the role. The guard handles the other headers itself.
    pub fn is_adjustable(self) -> bool {
        !matches!(
            self,
            Self::Host
                | Self::Conditional
                | Self::OriginConditional
                | Self::Directives
                | Self::Upgrade
        )
    }

    pub fn is_keyed(self) -> bool {
        matches!(self, Self::Keyed | Self::Essential | Self::OriginalUrl)
    }
}

#[derive(Clone, Default)]
pub(crate) struct HeaderRules {
    pub keyed: Vec<NamePattern>,
    pub ignored: Vec<NamePattern>,
}

impl HeaderRules {
    #[inline(always)]
    pub fn role(&self, name: &str, mode: Mode) -> HeaderRole {
        use HeaderRole::*;

        let usual = HeaderRole::usual(name);
        if mode == Mode::Default && self.keyed.is_empty() && self.ignored.is_empty() {
            return usual;
        }
        if self.keys_on(name) && usual.is_adjustable() {
            return Keyed;
        }
        // A wildcard never ignores credentials, since whoever wrote it may not have thought of them.
        let ignores = |by_wildcard: bool| {
            self.ignored
                .iter()
                .any(|it| (by_wildcard || !it.is_open) && it.matches(name.as_bytes()))
        };
        match (usual, mode) {
            (Credential, Mode::Default | Mode::TrustVary) | (Credential | Cookie, Mode::Client)
                if ignores(false) =>
            {
                Neutral
            }
            (Keyed | Essential | OriginalUrl | Withheld | Address(_) | AcceptEncoding, _)
                if mode == Mode::TrustVary || ignores(true) =>
            {
                Neutral
            }
            // It comes with the trace context, and differs as often.
            (Withheld, Mode::Client) if name == "baggage" => Neutral,
            (
                Credential | Cookie | OriginalUrl | Withheld | Address(_) | AcceptEncoding,
                Mode::Client,
            ) => Keyed,
            (Keyed, Mode::Public) => Withheld,
            (role, _) => role,
        }
    }

    #[inline]
    pub fn keys_on(&self, name: &str) -> bool {
        self.keyed.iter().any(|pattern| pattern.matches(name.as_bytes()))
    }
}

/// What one pass over a request's headers finds.
#[derive(Default)]
pub(super) struct Scan<'a> {
    pub host: Option<&'a HeaderValue>,
    pub carriers: Carriers,
    pub is_conditional: bool,
    pub has_directives: bool,
    /// It has cookies or credentials that are not in the key, as `public` and `trust_vary` allow.
    pub has_credentials: bool,
    pub has_parts_taken_off: bool,
    has_keyed_cookies: bool,
    keyed: SmallVec<[(&'a HeaderName, &'a HeaderValue, HeaderRole); 8]>,
}

impl KeyRules {
    #[inline]
    pub(super) fn scan<'a>(
        &self,
        headers: &'a HeaderMap,
        mode: Mode,
        scan: &mut Scan<'a>,
    ) -> Result<(), Reason> {
        if headers.len() > MOST_HEADERS {
            return Err(Reason::TooLarge);
        }
        for (name, value) in headers {
            match self.headers.role(name.as_str(), mode) {
                HeaderRole::Neutral | HeaderRole::AcceptEncoding => {}
                role @ (HeaderRole::Keyed | HeaderRole::Essential | HeaderRole::OriginalUrl) => {
                    scan.keyed.push((name, value, role))
                }
                HeaderRole::Withheld => {
                    scan.has_parts_taken_off = true;
                    scan.has_credentials |= mode == Mode::Public && names_a_secret(name.as_str());
                }
                role @ HeaderRole::Address(carrier) => {
                    scan.carriers.add_line(carrier, value);
                    scan.keyed
                        .extend((carrier == Carrier::FORWARDED).then_some((name, value, role)));
                }
                HeaderRole::Host if scan.host.is_some() => return Err(Reason::AmbiguousHost),
                HeaderRole::Host => scan.host = Some(value),
                HeaderRole::Cookie => {
                    for pair in split(value.as_bytes(), b";") {
                        match self.cookies.role(pair, mode) {
                            CookieRole::Keyed => scan.has_keyed_cookies = true,
                            CookieRole::Neutral => {}
                            CookieRole::TakenOff => scan.has_parts_taken_off = true,
                            CookieRole::Credential if mode == Mode::Public => {
                                scan.has_credentials = true
                            }
                            CookieRole::Credential => return Err(Reason::Cookie),
                        }
                    }
                }
                HeaderRole::Credential if mode == Mode::Default => {
                    return Err(Reason::Authorization);
                }
                HeaderRole::Credential => scan.has_credentials = true,
                HeaderRole::Conditional => scan.is_conditional = true,
                HeaderRole::OriginConditional => return Err(Reason::Precondition),
                HeaderRole::Directives => scan.has_directives = true,
                // Some clients offer this on every request, and servers answer as if they had not.
                HeaderRole::Upgrade if value == "h2c" => {}
                HeaderRole::Upgrade => return Err(Reason::Upgrade),
            }
        }
        (scan.keyed.len() <= MOST_KEYED_LINES).then_some(()).ok_or(Reason::KeyTooLong)
    }

    /// Appends a line to `key` for each keyed header. No value can hold a line break.
    #[inline]
    pub(super) fn write_headers(&self, scan: &mut Scan, headers: &HeaderMap, key: &mut Vec<u8>) {
        // The sort is stable, since the order of one header's lines does matter.
        scan.keyed.sort_by(|(a, ..), (b, ..)| {
            let (a, b) = (a.as_str(), b.as_str());
            a.len().cmp(&b.len()).then_with(|| a.cmp(b))
        });
        for &(name, value, role) in &scan.keyed {
            match role {
                HeaderRole::Address(_) => forwarded_pairs(value, false)
                    .for_each(|pair| write_line(key, FORWARDED.as_str(), pair)),
                HeaderRole::OriginalUrl => {
                    let mut url = Vec::new();
                    self.target.query.write_target(value.as_bytes(), |_| true, &mut url);
                    write_line(key, name.as_str(), &url);
                }
                _ => write_line(key, name.as_str(), value.as_bytes()),
            }
        }
        if scan.has_keyed_cookies {
            self.cookies.keyed(headers).for_each(|pair| write_line(key, "cookie", pair));
        }
        if scan.has_credentials && self.mode() == Mode::TrustVary {
            // Without this line, a private answer would remove the entry of anonymous requests.
            write_line(key, "", b"authorized");
        }
    }
}

/// Whether a header that the guard does not know, such as `X-Api-Key`, looks like a credential.
#[inline]
pub(super) fn names_a_secret(name: &str) -> bool {
    !name.starts_with("accept")
        && ["key", "token", "auth", "session", "secret"].iter().any(|word| name.contains(word))
}

#[inline]
fn write_line(key: &mut Vec<u8>, name: &str, value: &[u8]) {
    key.extend_from_slice(name.as_bytes());
    key.push(b':');
    key.extend_from_slice(value);
    key.push(b'\n');
}
