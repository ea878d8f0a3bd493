//! Sends the shared call, and hands the request back to its leader if the answer is not for it.

use std::panic::{AssertUnwindSafe, resume_unwind};
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::FutureExt;
use http::response::Parts;
use http::{Request, Response, StatusCode};
use http_body::Body;
use tokio::sync::oneshot;
use tower::{BoxError, ServiceExt};
use tower_service::Service;

use super::collector::ResponseCollector;
use super::dialect::Dialect;
use super::nesting::{InnerGuard, SharedCall};
use super::request::KeyedRequest;
use super::response::{Failure, Judgement, add_validators, freshen, make_plain, shared_error};
use super::retry::{Lack, OwnResult, Retry, Step};
use super::{GuardBody, Http};
use crate::engine::{Call, Fill, Verdict};
use crate::observe::Reason;

/// Makes a request's body again, given its content.
pub(super) enum Remake<In> {
    Never,
    Empty(fn() -> In),
    FromContent(BodyFrom<In>),
}

type BodyFrom<In> = Box<dyn Fn(&[u8]) -> In + Send>;

pub(super) struct Unsent<S, In> {
    pub inner: S,
    pub request: Arc<KeyedRequest>,
    pub body: In,
    pub remake: Remake<In>,
    /// Whether the request is sent to fill the store, and so has no use for an answer of its own.
    pub is_warming: bool,
}

/// What the leader of a shared call gets.
pub(super) enum Led<S, In, T> {
    Answer(T),
    /// The response is of another variant than the leader's, which is to look again.
    Regroup(Unsent<S, In>),
    /// The leader is to send its own whole request, for this reason.
    GoAlone(Unsent<S, In>, Reason, Option<Retry>),
}

type Answer<Out, E> = Result<Response<GuardBody<Out>>, E>;

impl<In> Remake<In> {
    fn body(&self, request: &KeyedRequest) -> Option<In> {
        match self {
            Self::Never => None,
            Self::Empty(make) => Some(make()),
            Self::FromContent(make) => Some(make(request.content())),
        }
    }
}

impl<D: Dialect, S, In, Out> Fill<Http<D>> for Unsent<S, In>
where
    S: Service<Request<In>, Response = Response<Out>, Error: Send, Future: Send> + Send + 'static,
    In: Send + 'static,
    Out: Body<Data = Bytes, Error: Into<BoxError>> + Send + 'static,
{
    type Response = Led<S, In, Answer<Out, S::Error>>;

    const HIDES_TASK_LOCALS: bool = true;

    async fn run(self, call: &mut Call<Http<D>, Self::Response>) {
        let Self { mut inner, request: keyed, body, remake, is_warming } = self;
        let (protocol, is_server) = (&call.context().protocol, D::is_server(&keyed.head));
        protocol.rules.advice.note_call(&keyed);
        let mut lack = Lack::of_task_locals(&keyed.head, call.context().settings.carry.is_some());
        let head = keyed
            .shared_head(call.variant_rule(), is_server, |_| lack = Lack::of_parts(keyed.admitted));
        let mut request = Request::from_parts(head, body);
        make_plain(&mut request, keyed.admitted);
        D::make_shared(request.headers_mut(), call.context().settings.fill_timeout, is_server);
        // On a POST, a validator would be a precondition.
        let previous = call.revalidatable().filter(|_| request.method().is_safe());
        let validated = previous.filter(|entry| entry.value.has_validator()).cloned();
        if let Some(entry) = &validated {
            add_validators(request.headers_mut(), &entry.value);
        }
        let (store, can_resend) = (call.context().id(), !matches!(remake, Remake::Never));
        request.extensions_mut().insert(SharedCall { store, request: keyed.clone(), can_resend });

        let result = AssertUnwindSafe(async {
            let response = inner.ready().await?.call(request);
            response.await
        });
        let Some(result) = call.await_origin(result.catch_unwind()).await else { return };
        let mut spare = Some((inner, remake));
        let mut again = |call: &Call<Http<D>, Self::Response>| {
            let (inner, remake) = spare.take()?;
            let body = remake.body(&keyed).filter(|_| call.has_leader())?;
            Some(Self { inner, request: keyed.clone(), body, remake, is_warming })
        };
        let mut response = match result {
            Ok(Ok(response)) => response,
            Ok(Err(error)) => {
                call.settle(Verdict::Failed(Failure::of_error::<D>(shared_error::<D>(&error))));
                return call.reply(Led::Answer(Err(error)), true);
            }
            Err(panic) => {
                let may_retry = !is_warming && !call.has_fallback() && lack.explains_panic(&*panic);
                if let Some(unsent) = may_retry.then(|| again(call)).flatten()
                    && unsent.retry(call, true).await
                {
                    return;
                }
                resume_unwind(panic)
            }
        };
        let inner_guard = response.extensions_mut().remove();
        let has_inner_lifetimes = matches!(inner_guard, Some(InnerGuard::Lifetimes(_)));
        match inner_guard {
            Some(InnerGuard::Lifetimes(lifetimes)) => call.lifetimes = lifetimes,
            Some(InnerGuard::TakesOver) => {
                call.settle(Verdict::Unshareable(Reason::Nested));
                return match again(call) {
                    Some(unsent) => call.hand_back(Led::GoAlone(unsent, Reason::Nested, None)),
                    None => call.reply(Led::Answer(Ok(response.map(GuardBody::inner))), false),
                };
            }
            None => {}
        }
        let (response, may_keep) = match validated {
            Some(entry) if response.status() == StatusCode::NOT_MODIFIED => {
                freshen(&entry.value, response.into_parts().0)
            }
            _ => (response.map(GuardBody::inner), true),
        };
        let (head, mut body) = response.into_parts();
        let mut whole_head = None;
        if D::STATUS_COMES_LAST && !body.is_end_stream() {
            let stream_after = call.context().protocol.rules.stream_after;
            let patience = if call.has_fallback() { Duration::ZERO } else { stream_after };
            let early = call.await_origin(with_early_trailers(&head, &mut body, patience));
            let Some(early) = Box::pin(early).await else { return };
            whole_head = early;
        }
        let judged = whole_head.as_ref().unwrap_or(&head);
        let (status, mut judgement) =
            (D::status(judged), ResponseCollector::<D, Out, _>::judge(call, &keyed, judged));
        let variant = judgement.vary().map(|vary| {
            let sent = keyed.shared_head(call.variant_rule(), is_server, |_| {});
            (vary.clone(), keyed.variant_key_of(&sent, vary))
        });

        call.context().protocol.audiences.note_answer::<D>(&keyed, judged, &judgement);
        let is_failure = matches!(judgement, Judgement::Failure(_));
        let may_resend = !(is_warming || (is_failure && call.has_fallback()));
        match lack.next_step(&keyed, &judgement, status, &head.headers, call.variant_rule()) {
            Step::Retry if may_resend => {
                if let Some(unsent) = again(call)
                    && unsent.retry(call, is_failure).await
                {
                    return;
                }
            }
            Step::GoAlone(reason) => {
                let unsent = again(call).filter(|_| may_resend);
                unsent.into_iter().for_each(|it| call.hand_back(Led::GoAlone(it, reason, None)));
                judgement = Judgement::Unshareable(reason);
            }
            Step::SendOthersWhole if call.previous().is_none() && !call.could_try_again() => {
                judgement = Judgement::Unshareable(Reason::Status);
            }
            _ if matches!(judgement, Judgement::Shareable(_))
                && variant.as_ref().is_some_and(|(vary, key)| keyed.variant_key(vary) != *key) =>
            {
                again(call).into_iter().for_each(|unsent| call.hand_back(Led::Regroup(unsent)));
            }
            _ => {}
        }
        let may_keep = may_keep && keyed.may_store();
        let own_request = (keyed.is_range() && !is_warming).then(|| again(call)).flatten();
        let mut collector = ResponseCollector::new(call, &keyed, may_keep, variant, |response| {
            Led::Answer(Ok(response))
        });
        collector.own_request = own_request.map(|it| Led::GoAlone(it, Reason::TooLarge, None));
        (collector.is_warming, collector.has_inner_lifetimes) = (is_warming, has_inner_lifetimes);
        collector.receive(Response::from_parts(head, body), judgement).await;
    }
}

/// The head that a stream is judged by, if it ends within `patience` and before its first message.
pub(super) async fn with_early_trailers<B>(
    head: &Parts,
    body: &mut GuardBody<B>,
    patience: Duration,
) -> Option<Parts>
where
    B: Body<Data = Bytes, Error: Into<BoxError>>,
{
    let trailers = body.early_trailers(patience).await?;
    let mut head = head.clone();
    head.headers.try_reserve(trailers.len()).ok()?;
    head.headers.extend(trailers);
    Some(head)
}

impl<S, In> Unsent<S, In> {
    /// Has the leader send its own whole request while the flight's waiters wait on. Returns whether
    /// that succeeded, which ends the call.
    async fn retry<D: Dialect, T>(
        self,
        call: &mut Call<Http<D>, Led<S, In, T>>,
        has_failed: bool,
    ) -> bool {
        let (request, (sender, own_result)) = (self.request.clone(), oneshot::channel());
        let retry = Retry { sender, _leader: call.leader_guard() };
        call.release_permit();
        call.hand_back(Led::GoAlone(self, Reason::Caller, Some(retry)));
        match own_result.await {
            // One bad answer may be chance, so a crowd is let through only after a second shared call.
            Ok(OwnResult::Succeeded) if call.could_try_again() => {
                _ = call.settle(Verdict::Rejected(Reason::Caller))
            }
            Ok(OwnResult::Succeeded) => {
                call.context()
                    .protocol
                    .rules
                    .advice
                    .note_dependence::<D>(&request, call.variant_rule());
                call.settle(Verdict::Unshareable(Reason::Caller));
            }
            Ok(OwnResult::Failed) if has_failed => {
                call.count_error();
                return false;
            }
            _ => return false,
        }
        true
    }
}
