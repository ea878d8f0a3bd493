//! The shared call: sends a plain request, and collects its response for others.

use std::future::poll_fn;
use std::pin::pin;
use std::sync::{Arc, OnceLock};

use bytes::Bytes;
use futures_util::future::{Either, poll_immediate, select};
use http::response::Parts;
use http::{Extensions, HeaderMap, Request, Response, StatusCode, Uri};
use http_body::Body;
use tokio::time::{Instant, timeout};
use tower::{BoxError, ServiceExt};
use tower_service::Service;

use super::body::{Collected, Pump, declared_length};
use super::request::{Admitted, host_of};
use super::response::{
    Exchange, Failure, Judgement, Sharing, Stored, add_validators, freshen, make_plain, tailor,
};
use super::status::{Reason, Status};
use super::{Http, ResponseBody};
use crate::engine::{Call, Fill, Lifetime, Lifetimes, Protocol, Shareable, Verdict};
use crate::layer::Guard;

/// What is remembered of a request once it has been sent.
pub(super) struct Asked {
    pub key: Arc<[u8]>,
    pub admitted: Admitted,
    pub may_store: bool,
    pub headers: HeaderMap,
    pub uri: Uri,
}

/// A request extension that marks the shared call of an engine.
#[derive(Clone)]
pub(super) struct Filling {
    engine: usize,
    /// Those of a layer over the same store that the call passed on its way in.
    inner_lifetimes: Arc<OnceLock<Lifetimes>>,
}

impl Filling {
    /// Whether the request has been through this guard already.
    #[inline]
    pub fn lets_through(request: &Extensions, guard: &Guard<Http>) -> bool {
        let filling = request.get::<Self>().filter(|filling| filling.engine == guard.engine.id());
        filling.inspect(|filling| _ = filling.inner_lifetimes.set(guard.lifetimes)).is_some()
    }
}

pub(super) struct Outbound<S, In> {
    pub inner: S,
    pub request: Request<In>,
    pub asked: Arc<Asked>,
}

type Own<B, E> = Result<Response<ResponseBody<B>>, E>;

impl<S, In, Out> Fill<Http> for Outbound<S, In>
where
    S: Service<Request<In>, Response = Response<Out>, Error: Send, Future: Send> + Send + 'static,
    In: Send + 'static,
    Out: Body<Data = Bytes, Error: Into<BoxError>> + Send + 'static,
{
    type Own = Own<Out, S::Error>;

    async fn run(self, call: &mut Call<Http, Self::Own>) {
        let Self { inner, mut request, asked } = self;
        let http = &call.engine().protocol;
        http.advice.note_call(&asked.headers, &http.headers);
        let validated = call.revalidatable().filter(|entry| entry.value.has_validator()).cloned();
        if !call.is_probe() {
            make_plain(&mut request, asked.admitted);
        }
        if let Some(entry) = &validated {
            add_validators(request.headers_mut(), &entry.value);
        }
        let filling = Filling { engine: call.engine().id(), inner_lifetimes: Arc::default() };
        request.extensions_mut().insert(filling.clone());

        let response = match inner.oneshot(request).await {
            Ok(response) => response,
            Err(error) => {
                call.settle(Verdict::Failed(Http::lost()));
                return call.reply(Err(error), true);
            }
        };
        call.lifetimes = *filling.inner_lifetimes.get().unwrap_or(&call.lifetimes);
        let (response, may_keep) = match validated {
            Some(entry) if response.status() == StatusCode::NOT_MODIFIED => {
                freshen(&entry.value, response.into_parts().0)
            }
            _ => (response.map(ResponseBody::inner), true),
        };
        Arrival { call, asked: &asked, may_keep: may_keep && asked.may_store }
            .receive(response)
            .await;
    }
}

/// A call whose response has begun to arrive.
struct Arrival<'a, B, E> {
    call: &'a mut Call<Http, Own<B, E>>,
    asked: &'a Asked,
    may_keep: bool,
}

impl<B: Body<Data = Bytes, Error: Into<BoxError>>, E> Arrival<'_, B, E> {
    fn http(&self) -> &Http {
        &self.call.engine().protocol
    }

    async fn receive(mut self, response: Response<ResponseBody<B>>) {
        let (head, body) = response.into_parts();
        let exchange = Exchange {
            host: host_of(&self.asked.uri, self.asked.headers.get(http::header::HOST)),
            is_authorized: self.asked.admitted.is_authorized,
            delay: self.call.started().elapsed(),
            has_fallback: self.call.has_fallback(),
        };
        let limit = self.http().max_body.unwrap_or_default();
        let length = body.size_hint().exact().or(declared_length(&head.headers));
        let fits = length.is_none_or(|length| length <= limit as u64);
        let bare_failure = || Verdict::Failed(Failure::bare(head.status, Some(&head.headers)));
        let (verdict, reason) = match self.http().judge(&head, &exchange) {
            Judgement::Shareable(sharing) if fits => {
                return self.collect(head, body, sharing, false).await;
            }
            Judgement::Failure(Some(sharing)) if fits => {
                return self.collect(head, body, sharing, true).await;
            }
            Judgement::Shareable(_) => (Verdict::Unshareable(Reason::TooLarge), Reason::TooLarge),
            Judgement::Unshareable(reason) => (Verdict::Unshareable(reason), reason),
            Judgement::Rejected => (Verdict::Rejected(Reason::Status), Reason::Status),
            Judgement::Failure(_) => (bare_failure(), Reason::Status),
        };
        let is_failure = matches!(verdict, Verdict::Failed(_));
        self.call.settle(verdict);
        self.reply(Response::from_parts(head, body), Status::Unshared(reason), is_failure);
    }

    /// Reads a body that others may have, while the leader reads it too.
    async fn collect(
        mut self,
        head: Parts,
        body: ResponseBody<B>,
        sharing: Sharing,
        is_failure: bool,
    ) {
        let arrived = Instant::now();
        let http = self.http();
        let mut stored = Stored::new(&head, &sharing.private_headers, http.cache_status);
        let declared = declared_length(&head.headers);
        let has_length = declared.or(body.size_hint().exact()).is_some();
        let limit = http.max_body.unwrap_or_default();
        let (mut pump, live) = Pump::new(body, limit, self.call.charge(), self.call.presence());
        let mut unsent = Some(Response::from_parts(head, live));
        let had_entry = self.call.previous().is_some();

        let collected = match poll_immediate(poll_fn(|cx| pump.poll(cx))).await {
            Some(collected) => collected,
            None => {
                if let Some(response) = unsent.take() {
                    self.reply(response, Status::Called { had_entry, stored: false }, is_failure);
                }
                self.await_body(&mut pump, has_length, is_failure).await
            }
        };

        let mut unshared = None;
        let bare =
            |stored: &Stored| Verdict::Failed(Failure::bare(stored.status, Some(&stored.headers)));
        let verdict = match collected {
            Collected::Whole(data, trailers) => {
                stored.is_head_only = self.asked.admitted.is_head && data.is_empty();
                let is_complete = declared.is_none_or(|length| length == data.len() as u64);
                if is_complete || stored.is_head_only || stored.status == StatusCode::NO_CONTENT {
                    stored.body = data;
                    stored.age_when_stored = sharing.age + arrived.elapsed();
                    if let Some(trailers) = &trailers {
                        stored.set_trailers(trailers, &sharing.private_headers);
                    }
                    self.verdict(stored, sharing, is_failure)
                } else {
                    Verdict::Failed(Http::lost())
                }
            }
            _ if is_failure => bare(&stored),
            Collected::Broken => Verdict::Failed(Http::lost()),
            Collected::Overflow(reason) => Verdict::Unshareable(*unshared.insert(reason)),
        };
        let is_failure = matches!(verdict, Verdict::Failed(_));
        let stored = self.call.settle(verdict);
        drop(pump);
        if let Some(response) = unsent {
            self.reply(
                response,
                unshared.map_or(Status::Called { had_entry, stored }, Status::Unshared),
                is_failure,
            );
        }
    }

    /// Waits for a body that was not there at once. One of unknown length may never end, so the
    /// waiters are let go after `stream_after`, and it is collected only while it could be stored.
    async fn await_body(
        &mut self,
        pump: &mut Pump<B>,
        has_length: bool,
        is_failure: bool,
    ) -> Collected {
        let mut whole = pin!(poll_fn(|cx| pump.poll(cx)));
        if has_length && !is_failure {
            return whole.await;
        }
        match timeout(self.http().stream_after, whole.as_mut()).await {
            Ok(collected) => return collected,
            Err(_) if is_failure => return Collected::Broken,
            Err(_) => self.call.release_waiters(Reason::Stream),
        }
        match select(whole, pin!(self.call.barred())).await {
            Either::Left((collected, _)) => collected,
            Either::Right(_) => Collected::Overflow(Reason::Stream),
        }
    }

    fn verdict(&self, stored: Stored, sharing: Sharing, is_failure: bool) -> Verdict<Http> {
        let Sharing { mut terms, vary, tags, .. } = sharing;
        let variant = vary.map(|vary| {
            let key = vary.variant_key(&self.asked.key, &self.asked.headers);
            (vary, key)
        });
        if is_failure {
            return Verdict::Failed(Failure::whole(stored, variant));
        }
        match &mut terms.lifetime {
            lifetime if !self.may_keep => *lifetime = Lifetime::Momentary,
            Lifetime::Stated { spent, .. } => *spent = stored.age_when_stored,
            _ => {}
        }
        let (keep_expired, heap_size) = (stored.has_validator(), stored.heap_size());
        Verdict::Shareable(Shareable {
            value: stored,
            terms,
            keep_expired,
            tags,
            heap_size,
            variant,
        })
    }

    fn reply(&mut self, mut response: Response<ResponseBody<B>>, status: Status, is_failure: bool) {
        if !self.call.is_probe() {
            tailor(&mut response, self.asked.admitted, &self.asked.headers);
        }
        if let Some(status) = self.http().report(status) {
            status.append_to(response.headers_mut());
        }
        self.call.reply(Ok(response), is_failure);
    }
}
