//! A guarded request that missed the fast path.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http::request::Parts;
use http::{HeaderMap, Request, Response};
use http_body::Body;
use tower::{BoxError, ServiceExt};
use tower_service::Service;

use super::bypass::Bypass;
use super::dialect::Dialect;
use super::fill::{Asked, Outbound};
use super::request::Admitted;
use super::response::{Directives, Stored, Vary, tailor};
use super::status::{Reason, Status};
use super::{GuardBody, Http};
use crate::engine::{Alone, Caller, Label, Lifetimes, Served, Source};
use crate::future::Finish;
use crate::layer::Guard;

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
    pub async fn serve(
        mut self,
        lifetimes: Lifetimes,
    ) -> Result<Response<GuardBody<Out>>, S::Error> {
        let guard = self.guard.clone();
        let rules = &guard.engine.protocol.rules;
        let mut response = match guard.engine.serve(&mut self, &lifetimes).await {
            Served::Own(result) => return result,
            Served::Shared(found) => {
                found.entry.value.replay_as(Status::Shared(found.source), found.age)
            }
            Served::Failed(failure) => failure.replay(
                &self.key,
                self.headers(),
                rules.report(Status::Shared(Source::Collapsed)),
            ),
            Served::Alone(why) => {
                let mut bypass = match why {
                    Alone::Unshareable(reason) => {
                        Bypass::reporting(rules, Status::Unshared(reason))
                    }
                    Alone::Unmatched => Bypass::reporting(rules, Status::Unshared(Reason::Vary)),
                    Alone::Reentered => Bypass::<D>::UNTOUCHED,
                };
                let (inner, request) = self.take();
                // Boxed, so that the waiters who never get here do not carry room for it.
                return bypass.finish(Box::pin(inner.oneshot(request)).await);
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
        dialect.labels(rules, head, &self.key[self.key.len() - self.admitted.content_length..])
    }

    fn accepts(&self, stored: &Stored, stored_for: Option<Duration>) -> bool {
        self.admitted.accepts(&self.guard.engine.protocol.rules, self.headers(), stored, stored_for)
    }

    fn may_store(&self) -> bool {
        !(self.admitted.has_directives && Directives::from_cache_control(self.headers()).no_store)
    }

    fn hand_over(&mut self) -> Outbound<S, In> {
        let may_store = self.may_store();
        let (inner, request) = self.take();
        let asked = Arc::new(Asked {
            key: self.key.clone(),
            admitted: self.admitted,
            may_store,
            headers: request.headers().clone(),
            uri: request.uri().clone(),
        });
        self.request = Held::Sent(asked.clone());
        Outbound { inner, request, asked }
    }
}
