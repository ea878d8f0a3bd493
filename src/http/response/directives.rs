//! Cache directives, from `Cache-Control` (RFC 9111, 5.2) or a targeted field (RFC 9213).
//!
//! Written here because the `headers` crate is case-sensitive, and lacks the stale directives and
//! the qualified forms.

use std::time::Duration;

use http::header::{CACHE_CONTROL, PRAGMA};
use http::{HeaderMap, HeaderName};
use sfv::{BareItem, Dictionary, ListEntry, Parser};

use crate::http::syntax::{contains_ignore_case, joined, members, seconds, split};

/// A number of seconds that is invalid, or given twice with different values, reads as zero.
#[derive(Debug, Default, PartialEq)]
pub(crate) struct Directives {
    pub max_age: Option<Duration>,
    pub s_maxage: Option<Duration>,
    pub stale_while_revalidate: Option<Duration>,
    pub stale_if_error: Option<Duration>,
    pub public: bool,
    pub private: bool,
    pub no_cache: bool,
    pub no_store: bool,
    pub must_revalidate: bool,
    pub proxy_revalidate: bool,
    pub must_understand: bool,
    /// The headers that a qualified `private` or `no-cache` keeps from other callers.
    pub private_headers: Vec<HeaderName>,
    /// Some of it could not be read, and may have forbidden sharing.
    pub is_malformed: bool,
    /// It comes from a targeted field, which also overrides `Expires`.
    pub is_targeted: bool,
}

impl Directives {
    pub fn of_response(headers: &HeaderMap, targeted_fields: &[HeaderName]) -> Self {
        let mut unreadable = Vec::new();
        for field in targeted_fields.iter().filter_map(|name| joined(headers, name)) {
            match Parser::new(&field.to_ascii_lowercase()).parse() {
                Ok(dictionary) => return Self::from_dictionary(dictionary),
                Err(_) => unreadable.extend(field),
            }
        }
        // An unreadable targeted field is ignored, but never in favour of sharing more than asked.
        let mut directives = Self::from_cache_control(headers);
        let states_lifetime = directives.max_age.or(directives.s_maxage).is_some();
        let forbids = ["private", "no-store", "no-cache"]
            .iter()
            .any(|word| contains_ignore_case(&unreadable, word));
        directives.is_malformed |= forbids || (!unreadable.is_empty() && !states_lifetime);
        directives
    }

    pub fn from_cache_control(headers: &HeaderMap) -> Self {
        let mut directives = Self::default();
        for line in headers.get_all(CACHE_CONTROL) {
            directives.is_malformed |= directives.read_line(line.as_bytes()).is_none();
        }
        directives
    }

    /// As a private cache reads them. It may keep what must be revalidated, which has no lifetime.
    pub fn for_private_cache(mut self, headers: &HeaderMap) -> Self {
        if self.no_cache || (has_only_pragma_no_cache(headers) && !self.is_targeted) {
            (self.max_age, self.must_revalidate) = (Some(Duration::ZERO), true);
        }
        Self { s_maxage: None, proxy_revalidate: false, private: false, no_cache: false, ..self }
    }

    /// The age from which a request, such as a browser's reload, wants no stored response.
    pub fn oldest_acceptable(request: &HeaderMap) -> Option<Duration> {
        let directives = Self::from_cache_control(request);
        let no_cache = directives.no_cache || has_only_pragma_no_cache(request);
        if no_cache { Some(Duration::ZERO) } else { directives.max_age }
    }

    fn read_line(&mut self, mut rest: &[u8]) -> Option<()> {
        loop {
            rest = rest.trim_ascii_start();
            let name = take_token(&mut rest);
            let argument = match rest {
                [b'=', b'"', after @ ..] => {
                    rest = after;
                    Some(take_quoted(&mut rest)?)
                }
                [b'=', after @ ..] => {
                    rest = after;
                    Some(take_token(&mut rest))
                }
                _ => None,
            };
            self.set(name, argument);
            rest = match rest.trim_ascii_start() {
                [] => return Some(()),
                [b',', after @ ..] => after,
                _ => return None,
            };
        }
    }

    fn from_dictionary(dictionary: Dictionary) -> Self {
        let mut directives = Self { is_targeted: true, ..Self::default() };
        for (name, member) in &dictionary {
            let name = name.as_str();
            let item =
                if let ListEntry::Item(item) = member { Some(&item.bare_item) } else { None };
            let number;
            let argument = match item {
                Some(BareItem::Boolean(false)) => continue,
                Some(BareItem::Integer(integer)) => {
                    number = integer.to_string();
                    Some(number.as_str())
                }
                Some(BareItem::String(names)) if matches!(name, "private" | "no-cache") => {
                    Some(names.as_str())
                }
                _ => None,
            };
            directives.set(name.as_bytes(), argument.map(str::as_bytes));
        }
        directives
    }

    fn set(&mut self, name: &[u8], argument: Option<&[u8]>) {
        let set_seconds = |slot: &mut Option<Duration>| {
            let value = argument
                .and_then(seconds)
                .filter(|value| slot.is_none_or(|earlier| earlier == *value));
            *slot = Some(value.unwrap_or_default());
        };
        let mut lower = [0; "stale-while-revalidate".len()];
        let Some(lower) = lower.get_mut(..name.len()) else { return };
        lower.copy_from_slice(name);
        lower.make_ascii_lowercase();
        match &*lower {
            b"max-age" => set_seconds(&mut self.max_age),
            b"s-maxage" => set_seconds(&mut self.s_maxage),
            b"stale-while-revalidate" => set_seconds(&mut self.stale_while_revalidate),
            b"stale-if-error" => set_seconds(&mut self.stale_if_error),
            b"public" => self.public = true,
            b"private" => self.private |= !self.qualify(argument),
            b"no-cache" => self.no_cache |= !self.qualify(argument),
            b"no-store" => self.no_store = true,
            b"must-revalidate" => self.must_revalidate = true,
            b"proxy-revalidate" => self.proxy_revalidate = true,
            b"must-understand" => self.must_understand = true,
            _ => {}
        }
    }

    /// Notes the header names in `argument`, and returns whether it is a list of some.
    fn qualify(&mut self, argument: Option<&[u8]>) -> bool {
        // `private=true` and `no-cache=1` mean the plain directive, not a header of that name.
        let is_flag = |name: &[u8]| name.eq_ignore_ascii_case(b"true") || seconds(name).is_some();
        let names = split(argument.unwrap_or_default(), b",")
            .map(|name| HeaderName::from_bytes(name).ok().filter(|_| !is_flag(name)));
        let names = names.collect::<Option<Vec<_>>>().unwrap_or_default();
        let is_qualified = !names.is_empty();
        self.private_headers.extend(names);
        is_qualified
    }
}

/// HTTP/1.0's way to say `no-cache`, which counts only without `Cache-Control`.
pub(super) fn has_only_pragma_no_cache(headers: &HeaderMap) -> bool {
    members(headers, PRAGMA).any(|member| member.eq_ignore_ascii_case(b"no-cache"))
        && !headers.contains_key(CACHE_CONTROL)
}

fn take_token<'a>(rest: &mut &'a [u8]) -> &'a [u8] {
    let is_token = |byte: &&u8| byte.is_ascii_alphanumeric() || b"!#$%&'*+-.^_`|~".contains(byte);
    let token;
    (token, *rest) = rest.split_at(rest.iter().take_while(is_token).count());
    token
}

/// Takes a quoted string, from after its opening quote. Escapes are left in: no argument that we
/// read has a use for one, so they make it invalid.
fn take_quoted<'a>(rest: &mut &'a [u8]) -> Option<&'a [u8]> {
    let mut is_escaped = false;
    let end = rest.iter().position(|&byte| {
        let closes = byte == b'"' && !is_escaped;
        is_escaped = byte == b'\\' && !is_escaped;
        closes
    })?;
    let text = &rest[..end];
    *rest = &rest[end + 1..];
    Some(text)
}
