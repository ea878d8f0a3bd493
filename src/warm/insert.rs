//! Storing a value that is at hand, by sending its request to a service that answers with it.

use std::convert::Infallible;
use std::future::{Ready, ready};
use std::sync::Arc;
use std::task::{Context, Poll};

use tower_service::Service;

use super::{WarmOutcome, send};
use crate::engine::{Intent, Protocol};
use crate::sync::{Mutex, lock};
use crate::{StampedeGuard, StampedeGuardLayer};

impl<P: Protocol> StampedeGuardLayer<P> {
    /// Stores `response` as the answer to `request`, with no call to the origin.
    ///
    /// It is held to the same rules as a response from the origin, and replaces any entry or call
    /// in flight for its key. Where the guard is inside a nested router, use [`warm`](Self::warm).
    ///
    /// ```
    /// # use std::time::Duration;
    /// # use tower_stampede::{StampedeGuardLayer, WarmOutcome};
    /// # #[tokio::main] async fn main() {
    /// let prices = StampedeGuardLayer::keyed(|id: &u32| Some(*id)).ttl(Duration::MAX).build();
    /// assert_eq!(prices.insert(7, 4.50).await, WarmOutcome::Stored);
    /// # }
    /// ```
    pub async fn insert<Req, Res>(&self, request: Req, response: Res) -> WarmOutcome
    where
        StampedeGuard<Published<Res>, P>: Service<Req>,
    {
        let service = StampedeGuard::new(Published(Arc::new(Mutex::new(Some(response)))), self);
        WarmOutcome::of(send(&self.0.engine, Intent::Insert, service, request).await.as_ref())
    }
}

/// Answers one request.
#[expect(missing_debug_implementations, reason = "unnameable by users")]
pub struct Published<Res>(Arc<Mutex<Option<Res>>>);

impl<Res> Clone for Published<Res> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<Req, Res> Service<Req> for Published<Res> {
    type Response = Res;
    type Error = Infallible;
    type Future = Ready<Result<Res, Infallible>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Infallible>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, _: Req) -> Self::Future {
        ready(Ok(lock(&self.0).take().expect("no request causes more than one call")))
    }
}
