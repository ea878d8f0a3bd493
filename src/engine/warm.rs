//! Follows a request that was sent to fill the store.
//!
//! A task-local marks it, so that it is recognized through any layers and with any type of request.

use std::any::Any;
use std::sync::Arc;

use futures_util::future::BoxFuture;

use super::flight::{Flight, WarmResult};
use crate::protocol::Protocol;
use crate::sync::{Mutex, lock};

tokio::task_local! {
    static CURRENT: Arc<dyn Any + Send + Sync>;
}

/// Takes the mark along to a call's task, since it may be meant for a guard further in.
pub(super) fn carry_warm_request(
    task: impl Future<Output = ()> + Send + 'static,
) -> BoxFuture<'static, ()> {
    match CURRENT.try_with(Arc::clone) {
        Ok(warm) => Box::pin(CURRENT.scope(warm, task)),
        Err(_) => Box::pin(task),
    }
}

pub(crate) struct WarmRequest<P: Protocol> {
    engine: usize,
    /// `None` until the request reaches the engine.
    position: Mutex<Option<Position<P>>>,
}

enum Position<P: Protocol> {
    InFlight(Arc<Flight<P>>),
    Ended(WarmResult<P>),
}

impl<P: Protocol> WarmRequest<P> {
    /// Runs `request` as a warm request of `engine`. Gives `None` if it never came to that engine.
    pub(super) async fn follow(engine: usize, request: impl Future) -> Option<WarmResult<P>> {
        let warm = Arc::new(Self { engine, position: Mutex::new(None) });
        // The response is held to the end, since dropping its body may cancel the call.
        let _response = CURRENT.scope(warm.clone(), request).await;
        let position = lock(&warm.position).take()?;
        Some(match position {
            Position::InFlight(flight) => {
                flight
                    .until(|state| {
                        state.result().map(|it| WarmResult { entry: it.entry.clone(), ..*it })
                    })
                    .await
            }
            Position::Ended(result) => result,
        })
    }

    /// Only the first request to reach the engine counts. Those that its handler makes are ordinary.
    #[inline]
    pub(super) fn current(engine: usize) -> Option<Arc<Self>> {
        CURRENT.try_with(|warm| Self::if_unclaimed(warm, engine)).ok()?
    }

    #[cold]
    fn if_unclaimed(warm: &Arc<dyn Any + Send + Sync>, engine: usize) -> Option<Arc<Self>> {
        let warm = warm.clone().downcast::<Self>().ok()?;
        (warm.engine == engine && lock(&warm.position).is_none()).then_some(warm)
    }

    pub fn end(&self, result: impl Into<WarmResult<P>>) {
        *lock(&self.position) = Some(Position::Ended(result.into()));
    }

    /// The request is to come to the engine once more, and that time counts.
    pub(super) fn restart(&self) {
        *lock(&self.position) = None;
    }

    pub(super) fn join(&self, flight: &Arc<Flight<P>>) {
        *lock(&self.position) = Some(Position::InFlight(flight.clone()));
    }
}
