//! The future of a guarded request.

use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker, ready};

use futures_util::future::BoxFuture;
use pin_project_lite::pin_project;
use tower::ServiceExt;
use tower_service::Service;

use crate::Shed;
use crate::engine::{Engine, Fate, Protocol};

/// Turns the inner service's result into the guard's, for a request that bypasses it.
pub trait Finish<Inner> {
    /// The guard's result.
    type Output;

    #[doc(hidden)]
    fn finish(&mut self, result: Inner) -> Self::Output;

    #[doc(hidden)]
    fn shed(&mut self, shed: Shed) -> Self::Output;

    /// Why the request bypasses. `None` if it is none of the guard's business.
    #[doc(hidden)]
    fn reason(&self) -> Option<&'static str>;
}

/// Makes a call that serves one request, inline and within the budget.
pub(crate) async fn call_alone<S: Service<R>, R, M>(
    engine: &Engine<impl Protocol>,
    inner: S,
    request: R,
    mut finish: M,
) -> M::Output
where
    M: Finish<Result<S::Response, S::Error>>,
{
    match engine.call_alone(|| inner.oneshot(request)).await {
        Ok(result) => finish.finish(result),
        Err(shed) => finish.shed(shed),
    }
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
        Boxed { future: BoxFuture<'static, Output> },
    }
}

impl<F: Future, M: Finish<F::Output>> ResponseFuture<F, M> {
    #[inline]
    pub(crate) fn ready(output: M::Output) -> Self {
        Self { state: State::Ready { output: Some(output) } }
    }

    pub(crate) fn boxed(future: impl Future<Output = M::Output> + Send + 'static) -> Self {
        Self { state: State::Boxed { future: Box::pin(future) } }
    }

    /// Calls `inner` inline, with no clone if it is ready.
    #[inline]
    pub(crate) fn bypass<S, R>(
        engine: &Arc<Engine<impl Protocol>>,
        inner: &mut S,
        request: R,
        mut finish: M,
    ) -> Self
    where
        S: Service<R, Future = F> + Clone + Send + 'static,
        F: Future<Output = Result<S::Response, S::Error>> + Send,
        R: Send + 'static,
        M: Send + 'static,
    {
        if let Some(errand) = engine.errand() {
            errand.end(Fate::Bypassed(finish.reason().unwrap_or("method")));
        }
        if engine.counts_bypassed() && finish.reason().is_some() {
            let (engine, inner) = (engine.clone(), inner.clone());
            return Self::boxed(async move { call_alone(&engine, inner, request, finish).await });
        }
        let readiness = inner.poll_ready(&mut Context::from_waker(Waker::noop()));
        if let Poll::Ready(Ok(())) = readiness {
            return Self { state: State::Bypass { call: inner.call(request), finish } };
        }
        // The polled service may hold a place in a queue, so it is the one that goes on waiting.
        let unpolled = inner.clone();
        let polled = std::mem::replace(inner, unpolled);
        match readiness {
            Poll::Ready(Err(error)) => Self::ready(finish.finish(Err(error))),
            _ => Self::boxed(async move { finish.finish(polled.oneshot(request).await) }),
        }
    }
}

impl<F: Future, M: Finish<F::Output>> Future for ResponseFuture<F, M> {
    type Output = M::Output;

    #[inline]
    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<M::Output> {
        match self.project().state.project() {
            StateProjection::Ready { output } => {
                Poll::Ready(output.take().expect("polled after completion"))
            }
            StateProjection::Bypass { call, finish } => {
                Poll::Ready(finish.finish(ready!(call.poll(cx))))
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
