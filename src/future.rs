//! The future of a guarded request.

use std::fmt;
use std::pin::Pin;
use std::task::{Context, Poll, Waker, ready};

use futures_util::FutureExt;
use futures_util::future::{BoxFuture, OptionFuture};
use pin_project_lite::pin_project;
use tower::ServiceExt;
use tower_service::Service;

use crate::engine::Engine;
use crate::observe::{Count, Reason, WarmOutcome};
use crate::origin::{BodyPermit, Route, Shed};
use crate::protocol::Protocol;

const POLLED_AGAIN: &str = "polled after completion";

/// Turns the inner service's result into the guard's, for a request that bypasses it.
pub trait Finish<Inner> {
    /// The guard's result.
    type Output;

    #[doc(hidden)]
    fn finish(&mut self, result: Inner) -> Self::Output;

    #[doc(hidden)]
    fn shed(&mut self, shed: Shed) -> Self::Output;

    /// Has the result's body, if it has one, keep its call's permit until it ends.
    #[doc(hidden)]
    fn keep_permit(_: &mut Self::Output, _: BodyPermit) {}

    /// The purge that `finish` began, which must end before its result is returned.
    #[doc(hidden)]
    fn pending_purge(&mut self) -> Option<BoxFuture<'static, ()>> {
        None
    }

    /// Why the request bypasses. `None` if it has been through the guard already.
    #[doc(hidden)]
    fn reason(&self) -> Option<Reason>;
}

/// Makes a call that serves one request, inline and within the budget.
async fn call_alone<S: Service<R>, R, M>(
    engine: &Engine<impl Protocol>,
    route: Route,
    count: Option<Count>,
    inner: S,
    request: R,
    mut finish: M,
) -> M::Output
where
    M: Finish<Result<S::Response, S::Error>>,
{
    let concluded = match engine.call_alone(route, count, || inner.oneshot(request)).await {
        Ok((result, permit)) => conclude(finish, result, permit),
        Err(shed) => return finish.shed(shed),
    };
    concluded.await
}

fn conclude<T, M: Finish<T>>(
    mut finish: M,
    result: T,
    permit: Option<BodyPermit>,
) -> impl Future<Output = M::Output> {
    let (mut output, pending_purge) = (finish.finish(result), finish.pending_purge());
    permit.into_iter().for_each(|permit| M::keep_permit(&mut output, permit));
    OptionFuture::from(pending_purge).map(|_| output)
}

pin_project! {
    /// The future of a [`StampedeGuard`](crate::StampedeGuard). Hits and bypasses do not box it.
    pub struct ResponseFuture<F: Future, M: Finish<F::Output>> {
        #[pin]
        state: State<F, M, M::Output>,
    }
}

pin_project! {
    #[project = StateProjection]
    enum State<F, M, Output> {
        Ready { output: Option<Output> },
        Bypass { #[pin] call: F, finish: M },
        Purging { purge: BoxFuture<'static, ()>, output: Option<Output> },
        Boxed { future: BoxFuture<'static, Output> },
    }
}

impl<F: Future, M: Finish<F::Output>> ResponseFuture<F, M> {
    #[inline]
    pub(crate) fn ready(output: M::Output) -> Self {
        Self { state: State::Ready { output: Some(output) } }
    }

    pub(crate) fn boxed(future: BoxFuture<'static, M::Output>) -> Self {
        Self { state: State::Boxed { future } }
    }
}

/// Calls `inner` inline, with no clone if it is ready.
#[inline]
pub(crate) fn bypass<S, R, M>(
    engine: &Engine<impl Protocol>,
    inner: &mut S,
    request: R,
    mut finish: M,
) -> ResponseFuture<S::Future, M>
where
    S: Service<R, Future: Send> + Clone + Send + 'static,
    R: Send + 'static,
    M: Finish<Result<S::Response, S::Error>, Output: Send> + Send + 'static,
{
    if let Some(reason) = finish.reason() {
        let warm = engine.warm_request().inspect(|warm| warm.end(WarmOutcome::Bypassed(reason)));
        let count = warm.is_none().then_some(Count::Bypass(reason));
        if engine.settings.gate.counts_bypassed() {
            let (engine, inner) = (engine.clone(), inner.clone());
            return ResponseFuture::boxed(Box::pin(async move {
                call_alone(&engine, Route::Bypasses, count, inner, request, finish).await
            }));
        }
        count.inspect(|count| engine.observer.count(*count));
    }
    let readiness = inner.poll_ready(&mut Context::from_waker(Waker::noop()));
    if let Poll::Ready(Ok(())) = readiness {
        return ResponseFuture { state: State::Bypass { call: inner.call(request), finish } };
    }
    // The polled service may hold a place in a queue, so it is the one that goes on waiting.
    let unpolled = inner.clone();
    let polled = std::mem::replace(inner, unpolled);
    match readiness {
        Poll::Ready(Err(error)) => ResponseFuture::ready(finish.finish(Err(error))),
        _ => ResponseFuture::boxed(Box::pin(
            polled.oneshot(request).then(|result| conclude(finish, result, None)),
        )),
    }
}

impl<F: Future, M: Finish<F::Output>> Future for ResponseFuture<F, M> {
    type Output = M::Output;

    #[inline]
    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<M::Output> {
        match self.as_mut().project().state.project() {
            StateProjection::Ready { output } => Poll::Ready(output.take().expect(POLLED_AGAIN)),
            StateProjection::Bypass { call, finish } => {
                let output = finish.finish(ready!(call.poll(cx)));
                let Some(purge) = finish.pending_purge() else { return Poll::Ready(output) };
                self.as_mut().project().state.set(State::Purging { purge, output: Some(output) });
                cx.waker().wake_by_ref();
                Poll::Pending
            }
            StateProjection::Purging { purge, output } => {
                purge.as_mut().poll(cx).map(|()| output.take().expect(POLLED_AGAIN))
            }
            StateProjection::Boxed { future } => future.as_mut().poll(cx),
        }
    }
}

impl<F: Future, M: Finish<F::Output>> fmt::Debug for ResponseFuture<F, M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ResponseFuture").finish_non_exhaustive()
    }
}
