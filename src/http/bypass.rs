//! What is left to do when a request that went round the engine has its response.

use std::fmt;
use std::marker::PhantomData;

use bytes::Bytes;
use futures_util::future::BoxFuture;
use http::header::CACHE_CONTROL;
use http::request::Parts;
use http::{HeaderMap, HeaderValue, Response, StatusCode};
use http_body::Body;
use tower::BoxError;

use super::dialect::Dialect;
use super::invalidate::Write;
use super::nesting::InnerGuard;
use super::response::{PrivateMarker, is_endless, service_error};
use super::status::Reporting;
use super::{CacheStatus, GuardBody, Http};
use crate::future::Finish;
use crate::layer::Guard;
use crate::origin::BodyPermit;
use crate::{Error, Reason, Shed};

/// A request in flight that may write.
pub(crate) trait Invalidates: Send + Sync {
    /// Invalidates what the response shows to have changed. If that is not done at once, the
    /// future ends when it is, or when the fleet's part has been put off.
    fn invalidate(
        self: Box<Self>,
        status: StatusCode,
        response: &HeaderMap,
    ) -> Option<BoxFuture<'static, ()>>;
}

/// What is left to do when an HTTP or gRPC request that went round the guard has its response.
pub struct Bypass<D: Dialect> {
    /// `None` for a request that has been through the guard already.
    status: Option<CacheStatus>,
    reporting: Reporting,
    note: Option<Box<InnerGuard>>,
    write: Option<Box<dyn Invalidates>>,
    private_marker: Option<PrivateMarker>,
    pending_purge: Option<BoxFuture<'static, ()>>,
    dialect: PhantomData<D>,
}

impl<D: Dialect> Bypass<D> {
    /// For a request that another guard has dealt with.
    pub(crate) fn let_through(note: Option<InnerGuard>) -> Self {
        Self { note: note.map(Box::new), ..Self::new(None, Reporting::SILENT) }
    }

    /// For a request whose response is to be left as it is.
    #[cfg(feature = "grpc")]
    pub(crate) fn untouched(write: Option<Box<dyn Invalidates>>) -> Self {
        Self { write, ..Self::new(Some(CacheStatus::Bypassed(Reason::Method)), Reporting::SILENT) }
    }

    #[inline]
    pub(super) const fn new(status: Option<CacheStatus>, reporting: Reporting) -> Self {
        Self {
            status,
            reporting,
            note: None,
            write: None,
            private_marker: None,
            pending_purge: None,
            dialect: PhantomData,
        }
    }

    #[inline]
    pub(crate) fn bypass_reason(&self) -> Option<Reason> {
        if let Some(CacheStatus::Bypassed(reason)) = self.status { Some(reason) } else { None }
    }

    /// For a request that only reads.
    #[inline]
    pub(crate) fn of_read(guard: &Guard<Http<D>>, reason: Reason, request: &Parts) -> Self {
        let rules = &guard.engine.protocol.rules;
        rules.advice.note_bypass(reason, request, &guard.scope);
        let private_marker = guard.scope.private_marker.clone();
        Self { private_marker, ..Self::new(Some(CacheStatus::Bypassed(reason)), rules.reporting) }
    }

    /// For a request that writes if its method is unsafe.
    #[inline]
    pub(crate) fn of_any(guard: &Guard<Http<D>>, reason: Reason, request: &Parts) -> Self {
        let mut bypass = Self::of_read(guard, reason, request);
        if !request.method.is_safe() {
            bypass.write = Some(Box::new(Write::new(&guard.engine, &guard.scope, request)));
        }
        bypass
    }
}

impl<D: Dialect, B, E: 'static> Finish<Result<Response<B>, E>> for Bypass<D>
where
    B: Body<Data = Bytes, Error: Into<BoxError>>,
{
    type Output = Result<Response<GuardBody<B>>, E>;

    #[inline]
    fn finish(&mut self, result: Result<Response<B>, E>) -> Self::Output {
        let mut response = result?;
        if let Some(write) = self.write.take() {
            self.pending_purge = write.invalidate(response.status(), response.headers());
        }
        self.private_marker.iter().for_each(|it| it.mark(response.headers_mut()));
        if let Some(note) = self.note.take() {
            if matches!(*note, InnerGuard::TakesOver) {
                // The header keeps the response private even if a layer drops the extension.
                response.headers_mut().append(CACHE_CONTROL, HeaderValue::from_static("private"));
            }
            // The innermost guard's word holds.
            response.extensions_mut().get_or_insert(*note);
        }
        if let Some(status) = self.status {
            self.reporting.report(status, &mut response);
        }
        Ok(response.map(GuardBody::inner))
    }

    fn keep_permit(output: &mut Self::Output, permit: BodyPermit) {
        if let Ok(response) = output
            && !is_endless(response.status(), response.headers())
        {
            response.body_mut().keep_permit(permit);
        }
    }

    #[inline]
    fn pending_purge(&mut self) -> Option<BoxFuture<'static, ()>> {
        self.pending_purge.take()
    }

    fn shed(&mut self, shed: Shed) -> Self::Output {
        refusal::<D, B, E>(shed, self.reporting)
    }

    #[inline]
    fn reason(&self) -> Option<Reason> {
        self.bypass_reason()
    }
}

/// The answer to a request that was shed.
pub(super) fn refusal<D: Dialect, B, E: 'static>(
    shed: Shed,
    reporting: Reporting,
) -> Result<Response<GuardBody<B>>, E> {
    service_error::<D, E>(|| Some(Error::shed(shed))).map_or(Ok(()), Err)?;
    let mut response = D::refuse(shed).map(|()| GuardBody::default());
    reporting.report(CacheStatus::from_shed(shed), &mut response);
    Ok(response)
}

impl<D: Dialect> fmt::Debug for Bypass<D> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Bypass").finish_non_exhaustive()
    }
}
