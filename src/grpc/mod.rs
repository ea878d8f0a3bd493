//! gRPC, as a dialect of HTTP: calls with one request message, keyed by it.

mod messages;
mod methods;
mod options;
mod service;
mod wire;
mod writes;

use std::fmt;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use bytes::Bytes;
use http::{HeaderMap, Response, StatusCode, request, response};
use sha2::{Digest, Sha256};
use tonic::Code;

use self::methods::{MethodName, Methods};
pub use self::options::GrpcMethod;
use crate::freshness::Lifetimes;
use crate::http::Http;
use crate::http::bypass::Bypass;
use crate::http::content::ReadsContent;
use crate::http::dialect::{Conclusion, Dialect};
use crate::http::request::KeyRules;
use crate::http::response::Stored;
use crate::label::{Label, LabelKind, Selector, field};
use crate::layer::Guard;
use crate::protocol::Sealed;
use crate::{ConfigError, InvalidateError, Invalidation, Reason, Shed, StampedeGuardLayer};

const UNSHARED_CHANNELS: &str = "each channel has entries of its own, so a fleet would share none; if all lead to \
                                 the same backend, add `one_backend()`";

/// The protocol of [`StampedeGuardLayer::grpc`].
pub type Grpc = Http<Unary>;

/// The dialect of [`Grpc`].
#[derive(Default)]
pub struct Unary {
    methods: Methods,
    has_one_backend: bool,
    is_client: bool,
    has_warned_of_backend: AtomicBool,
}

impl fmt::Debug for Unary {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Unary").finish_non_exhaustive()
    }
}

impl Sealed for Unary {}

impl Dialect for Unary {
    const IS_DATED: bool = false;
    const STATUS_COMES_LAST: bool = true;

    /// A method is taken to be unary until a descriptor or a second message shows otherwise.
    fn is_status_near(&self, request: &request::Parts, chunks: &[Bytes]) -> bool {
        let method = MethodName::of_path(request.uri.path()).and_then(|it| self.methods.get(&it));
        method.is_some_and(|method| {
            if wire::has_second_message(chunks) {
                method.streams_responses.store(true, Relaxed);
            }
            !method.streams_responses.load(Relaxed)
        })
    }

    fn complete(&mut self, lifetimes: &Lifetimes) -> Result<(), ConfigError> {
        self.methods.complete(lifetimes)
    }

    fn check_can_share(&self) -> Result<(), ConfigError> {
        let can_share = self.has_one_backend || !self.is_client;
        can_share.then_some(()).ok_or_else(|| ConfigError::new("redis", UNSHARED_CHANNELS))
    }

    fn labels(&self, _: &KeyRules, request: &request::Parts, content: &[u8]) -> Vec<Label> {
        let message = wire::only_message(content).filter(|message| !message.is_compressed);
        let label = |method| Self::message_label(&method, message.map(|message| message.bytes));
        MethodName::of_path(request.uri.path()).map(label).into_iter().collect()
    }

    /// The leader's short deadline must not fail every waiter, so the call has one of its own for the
    /// handler to pass on. A channel would enforce it, so a client's call with none gets none.
    fn make_shared(request: &mut HeaderMap, fill_timeout: Duration, is_server: bool) {
        let own = wire::timeout(request);
        request.remove(wire::TIMEOUT);
        if is_server || own.is_some() {
            wire::set_timeout(request, own.unwrap_or_default().max(fill_timeout));
        }
    }

    fn retry_after(headers: &HeaderMap) -> Option<Duration> {
        Some(Duration::from_millis(
            headers.get(wire::PUSHBACK)?.to_str().ok()?.trim().parse().ok()?,
        ))
    }

    fn set_retry_after(headers: &mut HeaderMap, wait: Duration) {
        headers.insert(wire::PUSHBACK, (wait.as_millis() as u64).into());
    }

    fn status(response: &response::Parts) -> StatusCode {
        match wire::code(&response.headers).map(|code| (code, conclusion_of(code))) {
            Some((Code::InvalidArgument, _)) => StatusCode::BAD_REQUEST,
            Some((Code::Unauthenticated | Code::PermissionDenied, _)) => StatusCode::FORBIDDEN,
            Some((Code::ResourceExhausted, _)) => StatusCode::TOO_MANY_REQUESTS,
            Some((Code::Internal | Code::Unknown, _)) => StatusCode::INTERNAL_SERVER_ERROR,
            Some((_, Conclusion::Failure)) => StatusCode::SERVICE_UNAVAILABLE,
            Some((_, Conclusion::Rejected)) => StatusCode::CONFLICT,
            _ => response.status,
        }
    }

    fn conclude(stored: &Stored) -> Conclusion {
        match wire::code(stored.trailers.as_deref().unwrap_or(&stored.content.headers)) {
            Some(code) => conclusion_of(code),
            None => Conclusion::Failure,
        }
    }

    fn summarize(_: StatusCode, headers: &HeaderMap) -> Response<()> {
        let code = wire::code(headers).filter(|code| *code != Code::Ok);
        let mut summary =
            wire::trailers_only(code.unwrap_or(Code::Unavailable), "the shared call failed");
        summary
            .headers_mut()
            .extend(headers.get(wire::PUSHBACK).map(|it| (wire::PUSHBACK, it.clone())));
        summary
    }

    fn is_rate_limit(summary: &Response<()>) -> bool {
        wire::code(summary.headers()) == Some(Code::ResourceExhausted)
    }

    fn refuse(shed: Shed) -> Response<()> {
        let mut refusal = wire::trailers_only(Code::Unavailable, &shed.to_string());
        Self::set_retry_after(refusal.headers_mut(), shed.retry_after());
        refusal
    }

    fn is_success(response: &response::Parts) -> bool {
        response.status.is_success()
            && wire::code(&response.headers).is_none_or(|it| it == Code::Ok)
    }

    fn route(request: &request::Parts) -> Option<&str> {
        Some(request.uri.path())
    }

    fn is_server(request: &request::Parts) -> bool {
        !is_from_generated_client(request)
    }
}

fn is_from_generated_client(request: &request::Parts) -> bool {
    request.extensions.get::<tonic::GrpcMethod>().is_some()
}

fn conclusion_of(code: Code) -> Conclusion {
    match code {
        Code::Ok => Conclusion::AsItsHeadSaid,
        Code::NotFound => Conclusion::NotFound,
        Code::Unavailable
        | Code::Internal
        | Code::Unknown
        | Code::DeadlineExceeded
        | Code::Cancelled
        | Code::ResourceExhausted
        | Code::DataLoss => Conclusion::Failure,
        _ => Conclusion::Rejected,
    }
}

impl ReadsContent for Unary {
    fn is_read(&self, _: &request::Parts, content: &[u8]) -> Result<(), Reason> {
        wire::only_message(content).map(drop).ok_or(Reason::Stream)
    }

    fn bypass(guard: &Guard<Grpc>, reason: Reason, request: &request::Parts) -> Bypass<Self> {
        Bypass::of_read(guard, reason, request)
    }
}

impl Unary {
    /// `None` stands for every compressed message, since we do not read those.
    fn message_label(method: &MethodName, message: Option<&[u8]>) -> Label {
        let digest = message.map(Sha256::digest);
        let bytes = method.label().into_iter().chain(field(digest.into_iter().flatten())).collect();
        Label { kind: LabelKind::Method, bytes }
    }

    fn guarded(&self, method: &str) -> Result<MethodName, InvalidateError> {
        let name = MethodName::parse(method).map_err(InvalidateError::invalid)?;
        let is_guarded = self.methods.get(&name).is_some();
        is_guarded
            .then_some(name)
            .ok_or_else(|| InvalidateError::invalid(format!("{method:?} is not a guarded method")))
    }
}

impl StampedeGuardLayer<Grpc> {
    /// Invalidates every response of a method.
    ///
    /// ```
    /// # use tower_stampede::*;
    /// # async fn purge(guard: StampedeGuardLayer<Grpc>) -> Result<(), InvalidateError> {
    /// guard.invalidate_method("/shop.Catalog/GetProduct").await?;
    /// # Ok(()) }
    /// ```
    pub fn invalidate_method(&self, method: impl AsRef<str>) -> Invalidation<Grpc> {
        let method = self.0.engine.protocol.dialect.guarded(method.as_ref());
        self.invalidation(
            method.map(|method| [Selector::Label(Label::new(LabelKind::Method, method.label()))]),
        )
    }

    /// Invalidates a method's responses to one request message, for every caller.
    ///
    /// `message` is its encoding, such as prost's `encode_to_vec()` gives, and is matched byte for
    /// byte: where clients may encode a message differently, as they do maps, use tags. Responses
    /// to compressed requests of the method are all invalidated with it.
    pub fn invalidate_message(
        &self,
        method: impl AsRef<str>,
        message: impl AsRef<[u8]>,
    ) -> Invalidation<Grpc> {
        let unary = &self.0.engine.protocol.dialect;
        let purges = |method| {
            [Some(message.as_ref()), None]
                .map(|message| Selector::Label(Unary::message_label(&method, message)))
        };
        self.invalidation(unary.guarded(method.as_ref()).map(purges))
    }
}
