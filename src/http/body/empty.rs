//! Makes a second empty body, so that a request can be sent again.

use std::any::Any;

use bytes::Bytes;
use http_body_util::combinators::{BoxBody, UnsyncBoxBody};
use http_body_util::{Empty, Full};
use tower::BoxError;

/// An empty `B`, if that is one of the usual types. hyper's `Incoming` has no constructor.
///
/// The guard's bounds do not ask for `Default`, since it must wrap services that take `Incoming`.
#[inline]
pub(crate) fn empty_body<B: 'static>() -> Option<fn() -> B> {
    fn of<Known: Default + 'static, B: 'static>() -> Option<fn() -> B> {
        (&(Known::default as fn() -> Known) as &dyn Any).downcast_ref().copied()
    }

    let makers = [
        #[cfg(feature = "axum")]
        of::<axum::body::Body, B>(),
        #[cfg(feature = "grpc")]
        of::<tonic::body::Body, B>(),
        #[cfg(feature = "reqwest")]
        of::<reqwest::Body, B>(),
        of::<String, B>(),
        of::<Empty<Bytes>, B>(),
        of::<Full<Bytes>, B>(),
        of::<BoxBody<Bytes, BoxError>, B>(),
        of::<UnsyncBoxBody<Bytes, BoxError>, B>(),
    ];
    makers.into_iter().flatten().next()
}
