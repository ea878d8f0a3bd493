//! What is left to do when a request that went round the engine has its response.

use std::fmt;

use http::Response;
use http::request::Parts;

use super::dialect::Dialect;
use super::invalidate::Write;
use super::status::{Reason, Status};
use super::{GuardBody, Http, Rules};
use crate::future::Finish;
use crate::layer::Guard;

pub struct Bypass<D: Dialect> {
    status: Option<Status>,
    write: Option<Box<Write<D>>>,
}

impl<D: Dialect> Bypass<D> {
    /// Leaves the response as it is.
    pub(crate) const UNTOUCHED: Self = Self { status: None, write: None };

    #[inline]
    pub(crate) fn reporting(rules: &Rules, status: Status) -> Self {
        Self { status: rules.report(status), write: None }
    }

    /// For a request that only reads.
    #[inline]
    pub(crate) fn of_read(rules: &Rules, reason: Reason, request: &Parts) -> Self {
        rules.advice.note_bypass(reason, &request.headers, &rules.headers);
        Self::reporting(rules, Status::Bypassed(reason))
    }

    /// For a request that writes if its method is unsafe.
    #[inline]
    pub(crate) fn of_any(guard: &Guard<Http<D>>, reason: Reason, request: &Parts) -> Self {
        let mut bypass = Self::of_read(&guard.engine.protocol.rules, reason, request);
        if !request.method.is_safe() {
            bypass.write = Some(Box::new(Write::new(&guard.engine, request)));
        }
        bypass
    }
}

impl<D: Dialect, B, E> Finish<Result<Response<B>, E>> for Bypass<D> {
    type Output = Result<Response<GuardBody<B>>, E>;

    #[inline]
    fn finish(&mut self, result: Result<Response<B>, E>) -> Self::Output {
        let mut response = result?;
        if let Some(write) = self.write.take() {
            write.invalidate(response.status(), response.headers());
        }
        if let Some(status) = self.status {
            status.append_to(response.headers_mut());
        }
        Ok(response.map(GuardBody::inner))
    }
}

impl<D: Dialect> fmt::Debug for Bypass<D> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Bypass").finish_non_exhaustive()
    }
}
