//! What each request extension means for the key.
//!
//! An outer layer may put anything of the caller in an extension, so one of an unknown type makes
//! the request bypass. `Extensions` shows which types it holds only through `Debug`.

use std::any::type_name;
use std::fmt::{self, Write};

use http::Extensions;

use super::address::{Carrier, Carriers};

#[derive(Clone, Default)]
pub(crate) struct ExtensionRules {
    /// The types that the user has said are the same for everyone.
    pub ignored: Vec<&'static str>,
    pub hidden: Vec<HiddenExtension>,
    /// Whether another option has already said what tells callers apart.
    pub allows_unknown: bool,
    /// Whether that option was about cookies, and so speaks for the sessions made from them.
    pub allows_sessions: bool,
}

#[derive(Clone, Copy)]
pub(crate) struct HiddenExtension {
    pub name: &'static str,
    pub is_in: fn(&Extensions) -> bool,
    pub remove: fn(&mut Extensions),
}

impl HiddenExtension {
    pub fn of<T: Send + Sync + 'static>() -> Self {
        Self {
            name: type_name::<T>(),
            is_in: |all| all.get::<T>().is_some(),
            remove: |all| drop(all.remove::<T>()),
        }
    }
}

impl ExtensionRules {
    /// Notes the extensions that hold an address, and calls `unknown` with the name of each type that
    /// makes the request bypass.
    #[inline]
    pub fn scan(
        &self,
        extensions: &Extensions,
        carriers: &mut Carriers,
        mut unknown: impl FnMut(&str),
    ) {
        if extensions.is_empty() {
            return;
        }
        let mut seen = 0;
        let sort = |name: &str| {
            seen += 1;
            if is_of_axums_router(name)
                || self.ignored.contains(&name)
                || self.hidden.iter().any(|it| it.name == name)
            {
            } else if let Some(carrier) = Carrier::of_extension(name) {
                carriers.add(carrier);
            } else if !self.allows(name) {
                unknown(name);
            }
        };
        _ = write!(TypeNames(sort), "{extensions:?}");
        #[cfg(feature = "grpc")]
        carriers.add_listener(extensions);
        if seen != extensions.len() {
            unknown("an extension that this version of `http` does not name");
        }
    }

    fn allows(&self, name: &str) -> bool {
        let name = name.strip_prefix("alloc::sync::Arc<").unwrap_or(name);
        let path = name.split(['<', '>']).next().unwrap_or(name);
        let (krate, item) =
            (path.split(':').next().unwrap_or(path), path.rsplit(':').next().unwrap_or(path));
        if is_session(krate) {
            self.allows_sessions
        } else {
            self.allows_unknown || is_neutral(krate, item) || is_keyed(name)
        }
    }
}

/// Passes on the names in the `Debug` form of `Extensions`, which writes each in one piece.
struct TypeNames<F>(F);

impl<F: FnMut(&str)> Write for TypeNames<F> {
    #[inline]
    fn write_str(&mut self, text: &str) -> fmt::Result {
        if !matches!(text, "{" | "}" | ", " | "") {
            self.0(text);
        }
        Ok(())
    }
}

/// Nearly every request has these, and [`is_neutral`] would take longer to say the same.
#[inline]
fn is_of_axums_router(name: &str) -> bool {
    matches!(
        name,
        "axum::extract::original_uri::OriginalUri"
            | "axum::extract::matched_path::MatchedPath"
            | "axum::routing::url_params::UrlParams"
    )
}

/// The types that say nothing of the caller. No pool or client is among them, since a layer may choose
/// one for each tenant. Modules are left out of the match, since most are private and may move.
/// `docs/lists.md` repeats the list.
#[rustfmt::skip]
fn is_neutral(krate: &str, item: &str) -> bool {
    matches!(
        (krate, item),
        ("tower_stampede", _)
            | ("axum", "OriginalUri" | "MatchedPath" | "MatchedNestedPath" | "NestedPath" | "UrlParams")
            | ("axum_core", "DefaultBodyLimitKind")
            | ("hyper", "OnUpgrade" | "HeaderCaseMap" | "OriginalHeaderOrder")
            | ("reqwest", "RequestConfig")
            | ("tonic", "GrpcMethod")
            | ("tower_http", "RequestId")
            | ("tracing", "Span")
            )
}

/// The crates whose extensions give a handler the caller's cookies or session.
fn is_session(krate: &str) -> bool {
    matches!(
        krate,
        "tower_sessions_core" | "tower_cookies" | "axum_login" | "axum_session" | "axum_messages"
    )
}

#[cfg(not(feature = "grpc"))]
mod peer_identity {
    pub fn is_keyed(_: &str) -> bool {
        false
    }

    pub fn write_key(_: &http::Extensions, _: &mut Vec<u8>) {}
}

/// Who tonic says is at the other end of the connection.
#[cfg(feature = "grpc")]
mod peer_identity {
    #[cfg(unix)]
    use tonic::transport::server::UdsConnectInfo;

    use crate::http::request::address::TlsPeer;

    pub fn is_keyed(_name: &str) -> bool {
        #[cfg(unix)]
        return _name == std::any::type_name::<UdsConnectInfo>();
        #[cfg(not(unix))]
        false
    }

    /// Appends the peer's identity to the key. It starts with `<`, as no header's line does.
    #[inline]
    pub fn write_key(extensions: &http::Extensions, key: &mut Vec<u8>) {
        let mut write = |identity: &[u8]| {
            key.push(b'<');
            key.extend((identity.len() as u64).to_be_bytes());
            key.extend_from_slice(identity);
        };
        let chain = extensions.get::<TlsPeer>().and_then(TlsPeer::peer_certs);
        chain.iter().flat_map(|chain| chain.first()).for_each(|certificate| write(certificate));
        #[cfg(unix)]
        extensions.get::<UdsConnectInfo>().inspect(|peer| write(format!("{peer:?}").as_bytes()));
    }
}

use self::peer_identity::is_keyed;
pub(super) use self::peer_identity::write_key as write_peer_identity;
