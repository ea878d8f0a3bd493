//! A failure as waiters get it.

use std::any::Any;
use std::sync::Arc;
use std::time::Duration;

use http::{HeaderMap, Response, StatusCode};
use tokio::time::Instant;

use super::{Stored, Vary};
use crate::http::GuardBody;
use crate::http::dialect::Dialect;
use crate::http::request::KeyedRequest;
use crate::http::status::Reporting;
use crate::{CacheStatus, Error};

pub struct Failure {
    /// What any waiter may see.
    pub(crate) summary: Response<()>,
    /// The response itself, if it is for sharing.
    whole: Option<Stored>,
    variant: Option<(Vary, Arc<[u8]>)>,
    /// What the call met in place of a response, if waiters can have it.
    pub(crate) error: Option<Error>,
    arrived: Instant,
    pub(crate) retry_after: Option<Duration>,
}

impl Failure {
    pub(crate) fn bare<D: Dialect>(summary: Response<()>) -> Self {
        let retry_after = D::retry_after(summary.headers());
        Self {
            summary,
            retry_after,
            whole: None,
            variant: None,
            error: None,
            arrived: Instant::now(),
        }
    }

    /// For a call that gave no response.
    pub(crate) fn of_error<D: Dialect>(error: Option<Error>) -> Self {
        Self { error, ..Self::bare::<D>(D::summarize(StatusCode::BAD_GATEWAY, &HeaderMap::new())) }
    }

    pub(crate) fn whole<D: Dialect>(
        summary: Response<()>,
        stored: Stored,
        variant: Option<(Vary, Arc<[u8]>)>,
    ) -> Self {
        Self {
            whole: (!stored.is_head_only).then_some(stored),
            variant,
            ..Self::bare::<D>(summary)
        }
    }

    pub(crate) fn heap_size(&self) -> usize {
        /// A header map with a few lines.
        const SUMMARY: usize = 512;
        SUMMARY + self.whole.as_ref().map_or(0, Stored::heap_size)
    }

    /// The response for one caller, who is told how much is left of the time to stay away.
    pub(crate) fn replay<D: Dialect, B>(
        &self,
        request: &KeyedRequest,
        reporting: Reporting,
    ) -> Response<GuardBody<B>> {
        let suits =
            self.variant.as_ref().is_none_or(|(vary, own)| request.variant_key(vary) == *own);
        let mut response = match self.whole.as_ref().filter(|_| suits) {
            Some(whole) => whole.replay_as(CacheStatus::Collapsed, reporting, Duration::ZERO),
            None => {
                let mut response = self.summary.clone().map(|()| GuardBody::default());
                reporting.report(CacheStatus::Collapsed, &mut response);
                response
            }
        };
        if let Some(wait) = self.retry_after {
            D::set_retry_after(response.headers_mut(), wait.saturating_sub(self.arrived.elapsed()));
        }
        response
    }
}

/// A service's error as waiters can have it, where the dialect says that they can.
pub(crate) fn shared_error<D: Dialect>(error: &dyn Any) -> Option<Error> {
    error.downcast_ref().filter(|_| D::HAS_SHARED_ERRORS).cloned()
}

/// The reverse of [`shared_error`].
pub(crate) fn service_error<D: Dialect, E: 'static>(
    error: impl FnOnce() -> Option<Error>,
) -> Option<E> {
    let mut error = D::HAS_SHARED_ERRORS.then(error)?;
    (&mut error as &mut dyn Any).downcast_mut::<Option<E>>()?.take()
}
