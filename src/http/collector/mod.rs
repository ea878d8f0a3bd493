//! Takes in the response to a shared call, and gives the engine a verdict on it.

mod arriving;

use std::future::poll_fn;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::poll_immediate;
use http::response::Parts;
use http::{HeaderMap, Response, StatusCode};
use http_body::Body;
use tokio::time::Instant;
use tower::BoxError;

use super::body::{Buffer, Collected, Declared, Whole, declared_length};
use super::dialect::{Conclusion, Dialect};
use super::request::{Audience, KeyedRequest};
use super::response::{Exchange, Failure, Judgement, Sharing, Stored, Vary, is_endless, tailor};
use super::{GuardBody, Http, MOST_HEADERS, Rules};
use crate::engine::{Call, Shareable, Verdict};
use crate::freshness::Lifetime;
use crate::protocol::Protocol;
use crate::{CacheStatus, Reason};

/// `R` is what the call's leader gets.
pub(super) struct ResponseCollector<'a, D: Dialect, B, R> {
    call: &'a mut Call<Http<D>, R>,
    request: &'a KeyedRequest,
    may_keep: bool,
    /// The response's `Vary`, and the key of the variant that the shared call asked for.
    variant: Option<(Vary, Arc<[u8]>)>,
    for_leader: fn(Response<GuardBody<B>>) -> R,
    is_failure: bool,
    /// What to hand back to a leader that wants a range, if the whole turns out too large.
    pub own_request: Option<R>,
    pub is_warming: bool,
    pub has_inner_lifetimes: bool,
}

impl<'a, D: Dialect, B: Body<Data = Bytes, Error: Into<BoxError>>, R>
    ResponseCollector<'a, D, B, R>
{
    pub fn new(
        call: &'a mut Call<Http<D>, R>,
        request: &'a KeyedRequest,
        may_keep: bool,
        variant: Option<(Vary, Arc<[u8]>)>,
        for_leader: fn(Response<GuardBody<B>>) -> R,
    ) -> Self {
        Self {
            call,
            request,
            may_keep,
            variant,
            for_leader,
            is_failure: false,
            own_request: None,
            is_warming: false,
            has_inner_lifetimes: false,
        }
    }

    pub fn judge(call: &Call<Http<D>, R>, request: &KeyedRequest, response: &Parts) -> Judgement {
        let (delay, tier_time, has_fallback) =
            (call.elapsed(), call.context().tier_time(), call.has_fallback());
        let exchange =
            Exchange { delay, tier_time, has_fallback, ..Exchange::of::<D>(request, response) };
        call.context().protocol.rules.judge(response, &exchange)
    }

    fn rules(&self) -> &Rules {
        &self.call.context().protocol.rules
    }

    /// Takes in the origin's response.
    pub async fn receive(mut self, response: Response<GuardBody<B>>, judgement: Judgement)
    where
        B: Send + 'static,
    {
        let (head, mut body) = response.into_parts();
        match self.sharing(judgement, &head) {
            Ok(sharing) => {
                let mut buffer = self.buffer(&head, body);
                match poll_immediate(poll_fn(|cx| buffer.poll_read_ahead(cx))).await {
                    Some(collected @ (Collected::Whole(_) | Collected::Broken)) => {
                        self.finish(head, sharing, buffer, collected, Duration::ZERO)
                    }
                    // The box keeps its timers from doubling the size of every call.
                    _ => Box::pin(self.receive_slowly(head, sharing, buffer)).await,
                }
            }
            Err(verdict) => {
                if !self.is_failure && !is_endless(head.status, &head.headers) {
                    self.call.permit_for_body().into_iter().for_each(|it| body.keep_permit(it));
                }
                let status = self.settle(*verdict);
                self.reply(Response::from_parts(head, body), status, self.is_failure);
            }
        }
    }

    /// Takes in a response that is at hand, which nobody follows.
    pub async fn insert(mut self, response: Response<GuardBody<B>>, judgement: Judgement) {
        let (head, body) = response.into_parts();
        match self.sharing(judgement, &head) {
            Ok(sharing) => {
                let (mut buffer, began) = (self.buffer(&head, body), Instant::now());
                let patience = self.call.context().settings.fill_timeout;
                let collected = tokio::time::timeout(patience, buffer.collect()).await;
                let collected = collected.unwrap_or(Collected::Overflow(Reason::Stream));
                self.finish(head, sharing, buffer, collected, began.elapsed());
            }
            Err(verdict) => _ = self.settle(*verdict),
        }
    }

    /// How the response is shared, or else the verdict that its head is enough for.
    fn sharing(
        &mut self,
        judgement: Judgement,
        head: &Parts,
    ) -> Result<Sharing, Box<Verdict<Http<D>>>> {
        self.is_failure = matches!(judgement, Judgement::Failure(_));
        Err(Box::new(match judgement {
            Judgement::Shareable(sharing) | Judgement::Failure(Some(sharing)) => {
                return Ok(sharing);
            }
            Judgement::Unshareable(reason) => Verdict::Unshareable(reason),
            Judgement::Rejected => Verdict::Rejected(Reason::Status),
            Judgement::Failure(None) => Self::bare_failure(head.status, &head.headers),
        }))
    }

    fn buffer(&self, head: &Parts, body: GuardBody<B>) -> Buffer<B> {
        let may_be_empty = self.request.admitted.is_head || head.status == StatusCode::NO_CONTENT;
        let declared = Declared { length: declared_length(&head.headers), may_be_empty };
        Buffer::new(
            body,
            declared,
            self.rules().max_body.unwrap_or_default(),
            self.call.context().charge(),
        )
    }

    fn stored(&self, head: &Parts, sharing: &Sharing) -> Stored {
        let mut stored = Stored::new(
            head,
            &sharing.private_headers,
            self.rules().reporting.header,
            D::IS_DATED.then_some(Duration::ZERO),
        );
        stored.has_inner_lifetimes = self.has_inner_lifetimes;
        stored.is_private = self.request.admitted.is_private;
        stored.is_for_anyone = self.request.audience == Audience::Anyone;
        stored
    }

    /// Ends a call whose body nobody has begun to read.
    fn finish(
        mut self,
        head: Parts,
        sharing: Sharing,
        buffer: Buffer<B>,
        collected: Collected,
        took: Duration,
    ) {
        let status =
            self.settle(self.complete(self.stored(&head, &sharing), sharing, collected, took));
        if self.call.has_leader() {
            self.reply(Response::from_parts(head, buffer.into_body()), status, self.is_failure);
        }
    }

    fn complete(
        &self,
        mut stored: Stored,
        sharing: Sharing,
        body: Collected,
        took: Duration,
    ) -> Verdict<Http<D>> {
        let Whole { data, trailers, cover } = match body {
            Collected::Whole(whole)
                if whole.trailers.as_ref().is_some_and(|it| it.len() > MOST_HEADERS) =>
            {
                return Verdict::Unshareable(Reason::TooLarge);
            }
            Collected::Whole(whole) => whole,
            _ if self.is_failure => {
                return Self::bare_failure(stored.status, &stored.content.headers);
            }
            Collected::Broken => return Verdict::Failed(Http::<D>::lost()),
            Collected::Overflow(reason) => return Verdict::Unkept(reason, self.variant.clone()),
        };
        stored.is_head_only = self.request.admitted.is_head && data.is_empty();
        (stored.content.body, stored.cover, stored.age_when_stored) =
            (data, cover, sharing.age + took);
        if let Some(trailers) = &trailers {
            stored.set_trailers(trailers, &sharing.private_headers);
        }
        self.verdict(stored, sharing)
    }

    fn verdict(&self, stored: Stored, sharing: Sharing) -> Verdict<Http<D>> {
        let (Sharing { mut expiry, tags, age, .. }, variant) = (sharing, self.variant.clone());
        let conclusion = if self.is_failure { Conclusion::Failure } else { D::conclude(&stored) };
        match (conclusion, &mut expiry.lifetime) {
            (Conclusion::Rejected, _) => return Verdict::Rejected(Reason::Status),
            (Conclusion::Failure, _) => {
                let summary = D::summarize(
                    stored.status,
                    stored.trailers.as_deref().unwrap_or(&stored.content.headers),
                );
                return Verdict::Failed(Failure::whole::<D>(summary, stored, variant));
            }
            (_, lifetime) if !self.may_keep => *lifetime = Lifetime::WaitersOnly,
            (Conclusion::NotFound, lifetime) => *lifetime = Lifetime::Negative,
            (_, Lifetime::Stated { spent, .. }) => *spent += stored.age_when_stored - age,
            _ => {}
        }
        let heap_size = stored.heap_size();
        Verdict::Shareable(Shareable { value: stored, expiry, tags, heap_size, variant })
    }

    fn bare_failure(status: StatusCode, headers: &HeaderMap) -> Verdict<Http<D>> {
        Verdict::Failed(Failure::bare::<D>(D::summarize(status, headers)))
    }

    /// Settles the call, and returns what its leader is to be told.
    fn settle(&mut self, verdict: Verdict<Http<D>>) -> CacheStatus {
        let unshared = match verdict {
            Verdict::Unkept(reason, _)
            | Verdict::Unshareable(reason)
            | Verdict::Rejected(reason) => Some(CacheStatus::NotShared(reason)),
            Verdict::Failed(_) | Verdict::Shareable(_) => None,
        };
        self.is_failure = matches!(verdict, Verdict::Failed(_));
        let stored = self.call.settle(verdict);
        unshared.unwrap_or(self.called(stored))
    }

    fn called(&self, stored: bool) -> CacheStatus {
        CacheStatus::Miss { had_entry: self.call.previous().is_some(), stored }
    }

    fn reply(
        &mut self,
        mut response: Response<GuardBody<B>>,
        status: CacheStatus,
        prefers_stale: bool,
    ) {
        tailor(&mut response, &self.request.rules, self.request.admitted, &self.request.head);
        self.rules().reporting.report(status, &mut response);
        self.call.reply((self.for_leader)(response), prefers_stale);
    }
}
