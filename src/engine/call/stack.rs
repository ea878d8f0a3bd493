//! The calls that the running code is inside. Waiting for their flights, or for the permits that
//! they hold, would never end.

use std::sync::Arc;

tokio::task_local! {
    static CURRENT: CallStack;
}

#[derive(Clone)]
pub(in crate::engine) struct CallStack {
    flight: Option<FlightId>,
    budget: usize,
    caller: Option<Arc<CallStack>>,
}

/// An engine's id, the hash of a key, and the sequence at which its flight was opened.
pub(in crate::engine) type FlightId = (usize, u64, u64);

impl CallStack {
    /// Runs `call` on top of the stack of the code that is running now.
    pub fn enter<F: Future>(
        flight: Option<FlightId>,
        budget: usize,
        call: F,
    ) -> impl Future<Output = F::Output> {
        let caller = CURRENT.try_with(|caller| Arc::new(caller.clone())).ok();
        CURRENT.scope(Self { flight, budget, caller }, call)
    }

    pub fn current() -> Option<Self> {
        CURRENT.try_with(Self::clone).ok()
    }

    /// Runs `call` inside all of `stacks`, of which there must be one.
    pub fn enter_all<F: Future>(
        stacks: Vec<&Self>,
        call: F,
    ) -> impl Future<Output = F::Output> + use<F> {
        let joined =
            stacks.into_iter().flat_map(Self::calls).fold(None, |below: Option<Self>, it| {
                Some(Self { caller: below.map(Arc::new), ..*it })
            });
        CURRENT.scope(joined.expect("a call has a stack"), call)
    }

    fn calls(&self) -> impl Iterator<Item = &Self> {
        std::iter::successors(Some(self), |call| call.caller.as_deref())
    }

    pub fn is_inside_a_call() -> bool {
        Self::any(|_| true)
    }

    pub fn is_inside(flight: FlightId) -> bool {
        Self::any(|call| call.flight == Some(flight))
    }

    pub fn holds_permit_of(budget: usize) -> bool {
        Self::any(|call| call.budget == budget)
    }

    fn any(test: impl Fn(&Self) -> bool) -> bool {
        CURRENT.try_with(|top| top.calls().any(test)).unwrap_or(false)
    }
}
