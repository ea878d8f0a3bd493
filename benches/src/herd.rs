//! The time from an origin's answer until the last of its waiters has read it.

use std::convert::Infallible;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use bytes::Bytes;
use futures_util::FutureExt;
use futures_util::future::{BoxFuture, WeakShared};
use http::{Request, Response};
use http_body::Body;
use http_body_util::{BodyExt, Empty, Full};
use tokio::sync::Semaphore;
use tower::{Service, ServiceExt};

use crate::harness::Contender;
use crate::workload::{Origin, Workload};

const WAITERS: usize = 10_000;

/// An origin that answers one call each time that it is opened.
#[derive(Clone)]
pub struct Gate(Workload, Arc<Semaphore>);

impl Gate {
    pub fn new(workload: Workload) -> Self {
        Self(workload, Arc::new(Semaphore::new(0)))
    }

    pub fn open(&self) {
        self.1.add_permits(1);
    }
}

impl<B> Service<Request<B>> for Gate {
    type Response = Response<Full<Bytes>>;
    type Error = Infallible;
    type Future = Answer;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Infallible>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, _: Request<B>) -> Self::Future {
        let Self(workload, openings) = self.clone();
        Box::pin(async move {
            openings.acquire().await.unwrap().forget();
            Origin(workload).await
        })
    }
}

/// The least that collapsing can do: each waiter keeps its request, and clones the one response.
#[derive(Clone)]
pub struct Broadcast(Gate, Arc<Mutex<Option<WeakShared<Answer>>>>);

type Get = Request<Empty<Bytes>>;
type Answer = BoxFuture<'static, Result<Response<Full<Bytes>>, Infallible>>;

impl Broadcast {
    pub fn new(gate: Gate) -> Self {
        Self(gate, Arc::default())
    }
}

impl Service<Get> for Broadcast {
    type Response = Response<Full<Bytes>>;
    type Error = Infallible;
    type Future = Answer;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Infallible>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: Get) -> Self::Future {
        let mut flight = self.1.lock().unwrap();
        let running = flight.as_ref().and_then(WeakShared::upgrade);
        let call = running.unwrap_or_else(|| self.0.call(Get::default()).shared());
        *flight = call.downgrade();
        call.inspect(|_| drop(request)).boxed()
    }
}

pub fn release<S, Out>(name: &'static str, service: S, gate: Gate) -> Contender
where
    S: Service<Get, Response = Response<Out>, Error = Infallible, Future: Send>
        + Clone
        + Send
        + Sync
        + 'static,
    Out: Body<Data: Send> + Send + 'static,
{
    let operation = async move |service: &mut S, number| {
        let wait = |_| {
            let response = service.clone().oneshot(gate.0.request(number));
            tokio::spawn(async {
                assert!(response.await.unwrap().into_body().collect().await.is_ok())
            })
        };
        let waiters: Vec<_> = (0..WAITERS).map(wait).collect();
        // Queued behind them all, so they are parked when it ends.
        tokio::spawn(tokio::time::sleep(Duration::from_millis(2))).await.unwrap();
        let began = Instant::now();
        gate.open();
        for waiter in waiters {
            waiter.await.unwrap();
        }
        began.elapsed()
    };
    Contender::timing_itself(name, service, operation).calling_origin()
}
