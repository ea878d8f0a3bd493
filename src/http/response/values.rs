//! The header values of stored responses, static wherever they can be.
//!
//! Cloning and dropping an ordinary value are two atomic writes, to a cache line that all threads
//! share. A static value needs neither.

use std::sync::OnceLock;

use http::{HeaderName, HeaderValue};

/// Headers that have few values across a whole site.
#[rustfmt::skip]
const REPETITIVE: [&str; 21] = [
    "cache-status",
    "content-type", "cache-control", "vary", "content-encoding", "content-language", "server",
    "accept-ranges", "cdn-cache-control", "content-security-policy", "strict-transport-security",
    "referrer-policy", "permissions-policy", "x-content-type-options", "x-frame-options",
    "x-xss-protection", "access-control-allow-origin", "access-control-allow-credentials",
    "access-control-expose-headers", "cross-origin-opener-policy", "cross-origin-resource-policy",
];
const VALUES_EACH: usize = 16;
const LONGEST: usize = 512;

/// An equal of `value` that shares no allocation with it. A parsed value would pin its whole read
/// buffer.
pub(super) fn detached(name: &HeaderName, value: &HeaderValue) -> HeaderValue {
    interned(name, value).unwrap_or_else(|| {
        let mut copy = HeaderValue::from_bytes(value.as_bytes()).expect("a copy of a valid value");
        copy.set_sensitive(value.is_sensitive());
        copy
    })
}

/// A static equal of `value`, if it is among the first few that the process has seen for a
/// repetitive header. They are never freed, and come to under 200 KiB at the very most.
pub(super) fn interned(name: &HeaderName, value: &HeaderValue) -> Option<HeaderValue> {
    static KNOWN: [[OnceLock<HeaderValue>; VALUES_EACH]; REPETITIVE.len()] =
        [const { [const { OnceLock::new() }; VALUES_EACH] }; REPETITIVE.len()];

    let known = &KNOWN[REPETITIVE.iter().position(|repetitive| *repetitive == name.as_str())?];
    let text = value.to_str().ok().filter(|text| text.len() <= LONGEST && !value.is_sensitive())?;
    let leak = || HeaderValue::from_static(text.to_owned().leak());
    known.iter().map(|slot| slot.get_or_init(leak)).find(|known| *known == value).cloned()
}

/// A number of seconds. Those under 10,000 are cut from a table, with no allocation.
#[inline]
pub(super) fn seconds(seconds: u64) -> HeaderValue {
    static DIGITS: [u8; 40_000] = {
        let mut digits = [0; 40_000];
        let mut at = 0;
        while at < digits.len() {
            digits[at] = b'0' + (at / 4 / [1000, 100, 10, 1][at % 4] % 10) as u8;
            at += 1;
        }
        digits
    };
    static TABLE: &str = match str::from_utf8(&DIGITS) {
        Ok(table) => table,
        Err(_) => unreachable!(),
    };
    if seconds >= 10_000 {
        return seconds.into();
    }
    let end = 4 * (seconds as usize + 1);
    let length = 1 + seconds.checked_ilog10().unwrap_or(0) as usize;
    HeaderValue::from_static(&TABLE[end - length..end])
}
