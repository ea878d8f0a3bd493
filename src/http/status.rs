//! `Cache-Status` (RFC 9211): what the guard did with a request, and why.

use http::header::CACHE_STATUS;
use http::{HeaderMap, HeaderValue};

use crate::engine::Source;

/// Checked and laid out at compile time, so that reporting allocates nothing.
macro_rules! status {
    ($($part:expr),+) => {
        const { HeaderValue::from_static(concat!("stampede; ", $($part),+)) }
    };
}

macro_rules! reasons {
    ($($reason:ident => $detail:literal,)+) => {
        /// Why a request bypassed the guard, or its response was not shared.
        #[derive(Clone, Copy, Debug, PartialEq)]
        pub enum Reason {
            $($reason,)+
        }

        impl Reason {
            pub(crate) fn name(self) -> &'static str {
                match self {
                    $(Self::$reason => $detail,)+
                }
            }

            fn bypassed(self) -> HeaderValue {
                match self {
                    $(Self::$reason => status!("fwd=bypass; detail=", $detail),)+
                }
            }

            fn unshared(self) -> HeaderValue {
                match self {
                    $(Self::$reason => status!("fwd=miss; detail=", $detail),)+
                }
            }
        }
    };
}

reasons! {
    // Requests.
    Method => "method",
    RequestBody => "request-body",
    Authorization => "authorization",
    Cookie => "cookie",
    Upgrade => "upgrade",
    Precondition => "precondition",
    AmbiguousHost => "ambiguous-host",
    Skipped => "skipped",
    KeyTooLong => "key-too-long",
    // Responses.
    Status => "status",
    SetCookie => "set-cookie",
    Private => "private",
    NoStore => "no-store",
    NoCache => "no-cache",
    InvalidCacheControl => "invalid-cache-control",
    InvalidCacheGroups => "invalid-cache-groups",
    Vary => "vary",
    Nonce => "csp-nonce",
    Stream => "stream",
    TooLarge => "too-large",
    OutOfMemory => "out-of-memory",
}

#[derive(Clone, Copy)]
pub(crate) enum Status {
    Shared(Source),
    /// The request's own call. `had_entry` if it was to replace one.
    Called {
        had_entry: bool,
        stored: bool,
    },
    /// The request's own call, whose response nobody else gets.
    Unshared(Reason),
    Bypassed(Reason),
    Shed {
        is_circuit_open: bool,
    },
}

impl Status {
    pub const HIT: Self = Self::Shared(Source::Fresh);

    #[inline]
    pub fn value(self) -> HeaderValue {
        match self {
            Self::Shared(Source::Fresh) => status!("hit"),
            Self::Shared(Source::Stale) => status!("hit; detail=stale"),
            Self::Shared(Source::Fallback) => status!("hit; detail=stale-if-error"),
            Self::Shared(Source::Collapsed) => status!("fwd=miss; collapsed"),
            Self::Called { had_entry: false, stored: false } => status!("fwd=miss"),
            Self::Called { had_entry: false, stored: true } => status!("fwd=miss; stored"),
            Self::Called { had_entry: true, stored: false } => status!("fwd=stale"),
            Self::Called { had_entry: true, stored: true } => status!("fwd=stale; stored"),
            Self::Unshared(reason) => reason.unshared(),
            Self::Shed { is_circuit_open: true } => status!("detail=circuit-open"),
            Self::Shed { is_circuit_open: false } => status!("detail=shed"),
            Self::Bypassed(Reason::Method) => status!("fwd=method"),
            Self::Bypassed(reason) => reason.bypassed(),
        }
    }

    /// Adds this after the reports of any caches nearer the origin.
    #[inline]
    pub fn append_to(self, headers: &mut HeaderMap) {
        // A full map loses only the report.
        let _ = headers.try_append(CACHE_STATUS, self.value());
    }
}
