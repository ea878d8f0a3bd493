//! A guarded request that was no hit.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::TryFutureExt;
use futures_util::future::BoxFuture;
use http::request::Parts;
use http::{Request, Response, StatusCode};
use http_body::Body;
use tower::{BoxError, ServiceExt};
use tower_service::Service;

use super::bypass::{Bypass, refusal};
use super::collector::ResponseCollector;
use super::dialect::Dialect;
use super::fill::{Led, Remake, Unsent, with_early_trailers};
use super::nesting::OwnCall;
use super::request::{Admitted, KeyedRequest, Mode, Target};
use super::response::{Exchange, Judgement, Stored, Vary, service_error, tailor};
use super::retry::{OwnResult, Retry};
use super::{CacheStatus, GuardBody, Http};
use crate::engine::{Alone, Miss, Served};
use crate::freshness::Lifetimes;
use crate::future::{self, Finish};
use crate::label::Label;
use crate::layer::Guard;
use crate::observe::{Reason, WarmOutcome};
use crate::origin::Route;
use crate::protocol::Protocol;

/// A leader whose call brought another variant than its own looks again this often at most.
const MOST_REGROUPINGS: usize = 2;

type Answer<B, E> = Result<Response<GuardBody<B>>, E>;

pub(super) struct HttpMiss<D: Dialect> {
    guard: Arc<Guard<Http<D>>>,
    request: Arc<KeyedRequest>,
    lifetimes: Lifetimes,
    /// Why the request can be no part of a shared call, if that is known from the start.
    objection: Option<Alone>,
}

impl<D: Dialect> HttpMiss<D> {
    /// `content` is where the request's body lies in `key`.
    pub fn new(
        guard: Arc<Guard<Http<D>>>,
        head: Parts,
        admitted: Admitted,
        key: &mut Vec<u8>,
        content: Range<usize>,
        lifetimes: Lifetimes,
        is_insert: bool,
    ) -> Self {
        let is_warming = is_insert || guard.engine.warm_request().is_some();
        let mut request = guard.key_miss(head, admitted, key, content, is_warming);
        // This runs the user's closures, which may read the caller's task-locals.
        let spared = request.find_spared();
        let objection = match admitted.mode {
            // A shared call is a plain GET, and a client must send what it was asked to.
            Mode::Client if admitted.is_head => Some(Alone::Uncacheable(Reason::Method)),
            Mode::Client if admitted.is_conditional => {
                Some(Alone::Uncacheable(Reason::Precondition))
            }
            // It has too many parts for the guard to tell which its key is made from.
            _ => spared.is_none().then_some(Alone::Unmatched),
        };
        request.spared = spared.unwrap_or_default();
        Self { guard, request: Arc::new(request), lifetimes, objection }
    }

    pub fn serve<S, In, Out>(
        self,
        inner: S,
        body: In,
        remake: Remake<In>,
    ) -> BoxFuture<'static, Answer<Out, S::Error>>
    where
        S: Service<Request<In>, Response = Response<Out>, Error: Send, Future: Send>
            + Clone
            + Send
            + 'static,
        In: Send + 'static,
        Out: Body<Data = Bytes, Error: Into<BoxError>> + Send + 'static,
    {
        let marker = self.request.rules.private_marker.clone();
        let served = async move {
            let (engine, request) = (&self.guard.engine, &*self.request);
            let reporting = engine.protocol.rules.reporting;
            let warm = engine.warm_request();
            if let Some((warm, outcome)) =
                warm.as_ref().and_then(|warm| Some((warm, self.check_warming().err()?)))
            {
                warm.end(outcome);
                return Ok(Http::<D>::lost().replay::<D, _>(request, reporting));
            }
            let mut fill = Unsent {
                inner,
                request: self.request.clone(),
                body,
                remake,
                is_warming: warm.is_some(),
            };
            let mut tries = 0..if self.objection.is_some() { 0 } else { 1 + MOST_REGROUPINGS };
            let (fill, why, retry) = loop {
                let Some(_) = tries.next() else {
                    break (fill, self.objection.unwrap_or(Alone::Unmatched), None);
                };
                let mut response = match engine.serve(&self, fill, &self.lifetimes).await {
                    Served::Own(led) | Served::HandedBack(led) => match led {
                        Led::Answer(result) => return result,
                        Led::Regroup(unsent) => {
                            fill = unsent;
                            continue;
                        }
                        Led::GoAlone(fill, reason, retry) => {
                            break (fill, Alone::Uncacheable(reason), retry);
                        }
                    },
                    Served::Alone(why, fill) => break (fill, why, None),
                    Served::Shed(shed) => return refusal::<D, Out, _>(shed, reporting),
                    Served::Shared(found) => found.entry.value.replay_as(
                        CacheStatus::from_source(found.source),
                        reporting,
                        found.age,
                    ),
                    Served::Following(found, call) => {
                        let stored = &found.entry.value;
                        let mut response =
                            stored.replay_as(CacheStatus::Collapsed, reporting, found.age);
                        if let Some(seat) = &stored.arriving {
                            *response.body_mut() = seat.read(call, false);
                        }
                        response
                    }
                    Served::Failed(failure) => {
                        service_error::<D, _>(|| failure.error.clone()).map_or(Ok(()), Err)?;
                        failure.replay::<D, _>(request, reporting)
                    }
                };
                tailor(&mut response, &request.rules, request.admitted, &request.head);
                return Ok(response);
            };
            // The box spares the many requests that never get here the room for this future.
            Box::pin(self.go_alone(fill, why, retry)).await
        };
        Box::pin(served.map_ok(move |mut response| {
            marker.inspect(|it| it.mark(response.headers_mut()));
            response
        }))
    }

    /// Sends the caller's own whole request, inline.
    async fn go_alone<S, In, Out>(
        &self,
        fill: Unsent<S, In>,
        why: Alone,
        retry: Option<Retry>,
    ) -> Answer<Out, S::Error>
    where
        S: Service<Request<In>, Response = Response<Out>, Error: Send, Future: Send>
            + Clone
            + Send
            + 'static,
        In: Send + 'static,
        Out: Body<Data = Bytes, Error: Into<BoxError>> + Send + 'static,
    {
        let (engine, Unsent { mut inner, body, .. }) = (&self.guard.engine, fill);
        let mut request = Request::from_parts(self.request.head.clone(), body);
        request
            .extensions_mut()
            .insert(OwnCall { store: engine.id(), rules: self.request.rules.clone() });
        let reason = match why {
            Alone::Uncacheable(Reason::Nested) => {
                return future::bypass(engine, &mut inner, request, Bypass::<D>::let_through(None))
                    .await;
            }
            Alone::Uncacheable(reason) => Some(reason),
            Alone::Unmatched => Some(Reason::Vary),
            Alone::Reentered => None,
        };
        let reporting = engine.protocol.rules.reporting;
        // A call that fails, or whose caller leaves first, does not show that the key is uncacheable.
        let mut doubt = Doubt(retry.is_none().then_some(self));
        let ((head, body), permit) =
            match engine.call_alone(self.route(), why.count(), || inner.oneshot(request)).await {
                Ok((result, permit)) => (result?.into_parts(), permit),
                Err(shed) => return refusal::<D, Out, _>(shed, reporting),
            };
        let (rules, mut body, mut whole_head) =
            (&engine.protocol.rules, GuardBody::inner(body), None);
        if D::STATUS_COMES_LAST && retry.is_some() && !body.is_end_stream() {
            whole_head = with_early_trailers(&head, &mut body, rules.stream_after).await;
        }
        // This is what the response would be taken for, had it come from a shared call.
        let judged = whole_head.as_ref().unwrap_or(&head);
        let (status, judgement) =
            (D::status(judged), rules.judge(judged, &Exchange::of::<D>(&self.request, judged)));
        let own_result = match judgement {
            Judgement::Failure(_) => OwnResult::Failed,
            // A caller that is sent elsewhere, as the shared call was, has not succeeded.
            Judgement::Rejected if !status.is_success() && status != StatusCode::NOT_MODIFIED => {
                OwnResult::Rejected
            }
            _ if status == StatusCode::NOT_FOUND => OwnResult::Rejected,
            _ => OwnResult::Succeeded,
        };
        let reason = match (retry, own_result) {
            (Some(retry), own_result) => {
                _ = retry.sender.send(own_result);
                match own_result {
                    OwnResult::Succeeded => reason,
                    OwnResult::Rejected | OwnResult::Failed => Some(Reason::Status),
                }
            }
            (None, _) => reason,
        };
        if matches!(judgement, Judgement::Unshareable(_) | Judgement::Rejected)
            && status != StatusCode::NOT_MODIFIED
        {
            doubt.0 = None;
        }
        let mut response = Response::from_parts(head, body);
        reason.inspect(|reason| reporting.report(CacheStatus::NotShared(*reason), &mut response));
        let mut answer = Ok(response);
        permit.into_iter().for_each(|permit| Bypass::<D>::keep_permit(&mut answer, permit));
        answer
    }

    /// Stores `response` as this request's answer, if the rules allow.
    pub async fn insert<B>(self, response: Response<B>) -> WarmOutcome
    where
        B: Body<Data = Bytes, Error: Into<BoxError>>,
    {
        if let Err(outcome) = self.check_warming() {
            return outcome;
        }
        let (request, (head, body)) = (&*self.request, response.into_parts());
        let mut call = self.guard.engine.overtake(&self, self.lifetimes).await;
        let judgement = ResponseCollector::<D, B, _>::judge(&call, request, &head);
        let variant = judgement.vary().map(|vary| (vary.clone(), request.variant_key(vary)));
        let collector =
            ResponseCollector::new(&mut call, request, request.may_store(), variant, drop);
        collector.insert(Response::from_parts(head, GuardBody::inner(body)), judgement).await;
        call.outcome()
    }

    /// Refuses to fill a key that no real request could have.
    fn check_warming(&self) -> Result<(), WarmOutcome> {
        if Target::of(&self.request.head).host.is_empty() && D::is_server(&self.request.head) {
            return Err(WarmOutcome::NoHost);
        }
        self.guard.engine.protocol.rules.advice.warmed.note_warming(&self.request);
        Ok(())
    }
}

/// Lets a later request probe the key, unless it is emptied before it is dropped.
struct Doubt<'a, D: Dialect>(Option<&'a HttpMiss<D>>);

impl<D: Dialect> Drop for Doubt<'_, D> {
    fn drop(&mut self) {
        self.0.inspect(|miss| miss.guard.engine.doubt_marker(*miss));
    }
}

impl<D: Dialect> Miss<Http<D>> for HttpMiss<D> {
    fn key(&self) -> &Arc<[u8]> {
        &self.request.key
    }

    /// The key without its audience, so that an insert under that replaces every audience's entry
    /// across a fleet.
    fn parent_key(&self) -> Option<Arc<[u8]>> {
        let KeyedRequest { key, content, .. } = &*self.request;
        (content.end < key.len()).then(|| key[..content.end].into())
    }

    /// With no router to ask, paths are divided by their first segment into a few lanes.
    fn route(&self) -> Route {
        const HASHER: ahash::RandomState = ahash::RandomState::with_seeds(0, 0, 0, 0);
        let head = &self.request.head;
        let directory = || {
            head.uri.path().get(1..).and_then(|path| path.split_once('/')).map(|(first, _)| first)
        };
        let lane = || directory().map_or(0, |first| 1 + HASHER.hash_one(first) % 16);
        Route::Named(D::route(head).map_or_else(lane, |route| HASHER.hash_one(route)))
    }

    fn variant_key(&self, vary: &Vary) -> Arc<[u8]> {
        self.request.variant_key(vary)
    }

    /// No variant suits a request if `Vary` names a header from which `public` took its cookies or
    /// credentials.
    fn objection_to(&self, vary: &Vary) -> Option<Reason> {
        vary.names()
            .any(|name| self.request.admitted.hides_credentials_in(name))
            .then_some(Reason::Vary)
    }

    fn labels(&self) -> Vec<Label> {
        let KeyedRequest { rules, head, .. } = &*self.request;
        self.guard.engine.protocol.dialect.labels(rules, head, self.request.content())
    }

    fn accepts(&self, stored: &Stored, stored_for: Option<Duration>) -> bool {
        let KeyedRequest { admitted, audience, head, .. } = &*self.request;
        self.guard.accepts(*admitted, *audience, head, stored, stored_for)
    }

    fn wants_part(&self) -> bool {
        self.request.is_range()
    }

    fn may_store(&self) -> bool {
        self.request.may_store()
    }

    /// A probe is a shared call. That costs its leader nothing only if it is the leader's whole
    /// request, and is not likely to be rejected and sent again.
    fn may_probe(&self, reason: Reason, is_in_doubt: bool) -> bool {
        match reason {
            Reason::Nested => false,
            Reason::Status | Reason::Caller => is_in_doubt,
            _ => self.request.is_sent_whole() || is_in_doubt,
        }
    }
}
