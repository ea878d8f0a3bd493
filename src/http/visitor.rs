//! A guarded request that missed the fast path.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::BoxFuture;
use http::request::Parts;
use http::{HeaderMap, Request, Response};
use http_body::Body;
use tower::BoxError;
use tower_service::Service;

use super::bypass::{Bypass, refusal};
use super::dialect::Dialect;
use super::fill::{Asked, Outbound};
use super::request::{Admitted, Target};
use super::response::{Directives, Stored, Vary, tailor};
use super::{GuardBody, Http};
use crate::engine::{Alone, Caller, Fate, Label, Lifetimes, Protocol, Served};
use crate::future::call_alone;
use crate::layer::Guard;
use crate::{CacheStatus, Reason};

type Outcome<B, E> = Result<Response<GuardBody<B>>, E>;

pub(super) struct Visitor<D: Dialect, S, In> {
    guard: Arc<Guard<Http<D>>>,
    key: Arc<[u8]>,
    admitted: Admitted,
    request: Held<S, In>,
}

enum Held<S, In> {
    Unsent(S, Parts, In),
    Sent(Arc<Asked>),
    Gone,
}

impl<D: Dialect, S, In> Visitor<D, S, In> {
    pub fn new(
        guard: Arc<Guard<Http<D>>>,
        inner: S,
        request: Request<In>,
        key: &[u8],
        admitted: Admitted,
    ) -> Self {
        let (head, body) = request.into_parts();
        Self { guard, key: key.into(), admitted, request: Held::Unsent(inner, head, body) }
    }

    fn headers(&self) -> &HeaderMap {
        match &self.request {
            Held::Unsent(_, head, _) => &head.headers,
            Held::Sent(asked) => &asked.headers,
            Held::Gone => unreachable!("the request was taken for an inline call"),
        }
    }

    /// Its body, if that is keyed.
    fn content(&self) -> &[u8] {
        &self.key[self.key.len() - self.admitted.content_length..]
    }

    fn take(&mut self) -> (S, Request<In>) {
        match std::mem::replace(&mut self.request, Held::Gone) {
            Held::Unsent(inner, head, body) => (inner, Request::from_parts(head, body)),
            _ => unreachable!("a request is sent at most once"),
        }
    }
}

impl<D: Dialect, S, In, Out> Visitor<D, S, In>
where
    S: Service<Request<In>, Response = Response<Out>, Error: Send, Future: Send> + Send + 'static,
    In: Send + 'static,
    Out: Body<Data = Bytes, Error: Into<BoxError>> + Send + 'static,
{
    /// Not an `async fn`, whose future would hold the request twice.
    pub fn serve(mut self, lifetimes: Lifetimes) -> BoxFuture<'static, Outcome<Out, S::Error>> {
        Box::pin(async move { self.answer(&lifetimes).await })
    }

    async fn answer(&mut self, lifetimes: &Lifetimes) -> Outcome<Out, S::Error> {
        let guard = self.guard.clone();
        let rules = &guard.engine.protocol.rules;
        if let (Some(errand), Held::Unsent(_, head, _)) = (guard.engine.errand(), &self.request) {
            if Target::of(head).host.is_empty() && D::needs_host(head) {
                errand.end(Fate::NoHost);
                return Ok(Http::<D>::lost().replay(&self.key, &head.headers, rules.reporting));
            }
            rules.advice.warmed.note_errand(head, self.content(), &rules.headers);
        }
        let mut response = match guard.engine.serve(self, lifetimes).await {
            Served::Own(result) => return result,
            Served::Shared(found) => found.entry.value.replay_as(
                CacheStatus::from_source(found.source),
                rules.reporting,
                found.age,
            ),
            Served::Failed(failure) => failure.replay(&self.key, self.headers(), rules.reporting),
            Served::Shed(shed) => return Ok(refusal::<D, Out>(shed, rules.reporting)),
            Served::Alone(why) => {
                let status = match why {
                    Alone::Unshareable(reason) => Some(CacheStatus::NotShared(reason)),
                    Alone::Unmatched => Some(CacheStatus::NotShared(Reason::Vary)),
                    Alone::Reentered => None,
                };
                let bypass = Bypass::<D>::new(status, rules.reporting);
                let (inner, request) = self.take();
                return Box::pin(call_alone(&guard.engine, why.count(), inner, request, bypass))
                    .await;
            }
        };
        tailor(&mut response, self.admitted, self.headers());
        Ok(response)
    }
}

impl<D: Dialect, S, In, Out> Caller<Http<D>> for Visitor<D, S, In>
where
    S: Service<Request<In>, Response = Response<Out>, Error: Send, Future: Send> + Send + 'static,
    In: Send + 'static,
    Out: Body<Data = Bytes, Error: Into<BoxError>> + Send + 'static,
{
    type Fill = Outbound<S, In>;

    fn key(&self) -> &Arc<[u8]> {
        &self.key
    }

    fn variant_key(&self, vary: &Vary) -> Arc<[u8]> {
        vary.variant_key(&self.key, self.headers())
    }

    fn labels(&self) -> Vec<Label> {
        let Held::Unsent(_, head, _) = &self.request else {
            unreachable!("a flight is opened before its request is sent")
        };
        let Http { rules, dialect } = &self.guard.engine.protocol;
        dialect.labels(rules, head, self.content())
    }

    fn accepts(&self, stored: &Stored, stored_for: Option<Duration>) -> bool {
        self.admitted.accepts(&self.guard.engine.protocol.rules, self.headers(), stored, stored_for)
    }

    fn may_store(&self) -> bool {
        !(self.admitted.has_directives && Directives::from_cache_control(self.headers()).no_store)
    }

    fn hand_over(&mut self) -> Outbound<S, In> {
        let may_store = self.may_store();
        if let Held::Unsent(_, head, _) = &self.request {
            let rules = &self.guard.engine.protocol.rules;
            rules.advice.note_call(&head.headers, &rules.headers);
            rules.advice.warmed.note_call(head, self.content(), &rules.headers);
        }
        let (inner, request) = self.take();
        let asked = Arc::new(Asked {
            key: self.key.clone(),
            admitted: self.admitted,
            may_store,
            headers: request.headers().clone(),
            uri: request.uri().clone(),
            engine: self.guard.engine.id(),
            inner_lifetimes: OnceLock::new(),
        });
        self.request = Held::Sent(asked.clone());
        Outbound { inner, request, asked }
    }
}
