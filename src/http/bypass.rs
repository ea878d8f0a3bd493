//! What is left to do when a request that went round the engine has its response.

use std::fmt;

use http::Response;
use http::request::Parts;

use super::dialect::Dialect;
use super::invalidate::Write;
use super::status::{Reason, Status};
use super::{GuardBody, Http, Rules};
use crate::Shed;
use crate::future::Finish;
use crate::layer::Guard;

pub struct Bypass<D: Dialect> {
    /// `None` for a request that is none of the guard's business.
    status: Option<Status>,
    is_reported: bool,
    write: Option<Box<Write<D>>>,
}

impl<D: Dialect> Bypass<D> {
    /// Leaves the response as it is.
    pub(crate) const UNTOUCHED: Self = Self { status: None, is_reported: false, write: None };

    #[inline]
    pub(crate) fn reporting(rules: &Rules, status: Status) -> Self {
        Self { status: Some(status), is_reported: rules.cache_status, write: None }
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
        if let Some(status) = self.status.filter(|_| self.is_reported) {
            status.append_to(response.headers_mut());
        }
        Ok(response.map(GuardBody::inner))
    }

    fn shed(&mut self, shed: Shed) -> Self::Output {
        Ok(refusal::<D, B>(shed, self.is_reported))
    }

    fn reason(&self) -> Option<&'static str> {
        match self.status? {
            Status::Bypassed(reason) | Status::Unshared(reason) => Some(reason.name()),
            _ => None,
        }
    }
}

/// The response to a request that was shed.
pub(super) fn refusal<D: Dialect, B>(shed: Shed, is_reported: bool) -> Response<GuardBody<B>> {
    let mut response = D::refuse(shed).map(|()| GuardBody::default());
    if is_reported {
        Status::Shed { is_circuit_open: shed.is_circuit_open() }.append_to(response.headers_mut());
    }
    response
}

impl<D: Dialect> fmt::Debug for Bypass<D> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Bypass").finish_non_exhaustive()
    }
}
