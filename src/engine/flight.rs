//! The meeting place of the requests that want one key at one time.

use std::sync::Arc;

use tokio::sync::Notify;
use tokio::sync::futures::Notified;
use tracing::Span;

use super::fleet::Claim;
use super::{Entry, Fate, Label, Protocol, Source, Ticket};
use crate::Reason;
use crate::origin::{Place, Refusal};
use crate::sync::{Mutex, MutexGuard, lock};

pub(super) struct Flight<P: Protocol> {
    pub ticket: Ticket,
    pub key: P::Key,
    /// The key that `key` is a variant of.
    pub base_key: Option<P::Key>,
    pub labels: Vec<Label>,
    /// The labels of the entry that it refreshes: its response is likely to carry them too.
    pub inherited_labels: Vec<Label>,
    pub state: Mutex<State<P>>,
    pub changes: Notify,
}

pub(super) struct State<P: Protocol> {
    /// Whether new requests can find the flight. Only a listed flight may write to the store.
    pub listed: bool,
    pub outcome: Option<Outcome<P>>,
    /// The running call that is not overdue, if any.
    pub timely_call: Option<Ticket>,
    pub calls: usize,
    /// Callers that still hold their request.
    pub waiters: usize,
    /// Callers that gave their request to a call, and still want its response.
    pub leaders: usize,
    /// The waiters and leaders that are not errands.
    pub demand: usize,
    /// Its call's place in the budget's queue, which follows `demand`.
    pub place: Option<Place>,
    /// Whether a call that holds a permit of the budget is waiting for this flight.
    pub is_sponsored: bool,
    /// Whether the fleet has been asked, and the lease that it gave.
    pub has_consulted: bool,
    pub claim: Option<Box<dyn Claim<P>>>,
    /// The span of its latest call.
    pub span: Span,
    /// What its latest call came to, for errands.
    pub fate: Option<Fate<P>>,
    /// Calls that failed or were rejected.
    pub strikes: u8,
    /// Whether a call has failed or is overdue, which lets a stale value stand in.
    pub failing: bool,
}

pub(super) enum Outcome<P: Protocol> {
    Shared {
        entry: Arc<Entry<P>>,
        split: Option<P::Split>,
        /// A purge that hit the value in flight. Requests that came after it must not see it.
        purged_at: Option<Ticket>,
        source: Source,
    },
    Failed(Arc<P::Failure>),
    Refused(Refusal),
    /// The fleet had a split, or an entry that is not fresh, and the store has it now.
    LookAgain(Option<P::Split>),
    /// Everyone makes their own call. A flight stays listed in this state while its call may yet
    /// bring something to store.
    Released(Reason),
}

impl<P: Protocol> Flight<P> {
    /// The key of its requests, before any split.
    pub fn unsplit_key(&self) -> &P::Key {
        self.base_key.as_ref().unwrap_or(&self.key)
    }

    pub fn state(&self) -> MutexGuard<'_, State<P>> {
        lock(&self.state)
    }

    /// Resolves at the first change after this call, even one before the first poll.
    pub fn changed(&self) -> Notified<'_> {
        self.changes.notified()
    }

    /// Changes the state, and wakes all who watch it.
    pub fn update<T>(&self, change: impl FnOnce(&mut State<P>) -> T) -> T {
        let result = change(&mut self.state());
        self.changes.notify_waiters();
        result
    }

    /// Counts a caller in or out, and wakes the supervisors if the first came or the last left.
    pub fn attend<T>(&self, change: impl FnOnce(&mut State<P>) -> T) -> T {
        let mut state = self.state();
        let was_attended = state.is_attended();
        let result = change(&mut state);
        if let Some(place) = &state.place {
            place.set_demand(state.demand);
        }
        let wake = state.calls > 0 && state.is_attended() != was_attended;
        drop(state);
        if wake {
            self.changes.notify_waiters();
        }
        result
    }

    /// Resolves once `test` holds.
    pub async fn until(&self, test: impl Fn(&State<P>) -> bool) {
        loop {
            let changed = self.changed();
            if test(&self.state()) {
                return;
            }
            changed.await;
        }
    }

    pub fn presence(self: &Arc<Self>, demand: usize) -> Presence {
        self.attend(|state| {
            state.leaders += 1;
            state.demand += demand;
        });
        Presence { flight: self.clone(), demand }
    }
}

impl<P: Protocol> State<P> {
    pub fn new(outcome: Option<Outcome<P>>) -> Self {
        Self {
            listed: true,
            outcome,
            timely_call: None,
            calls: 0,
            waiters: 0,
            leaders: 0,
            demand: 0,
            place: None,
            is_sponsored: false,
            has_consulted: false,
            claim: None,
            span: Span::none(),
            fate: None,
            strikes: 0,
            failing: false,
        }
    }

    /// Whether the flight wants another call.
    pub fn has_vacancy(&self) -> bool {
        self.outcome.is_none() && self.timely_call.is_none()
    }

    pub fn is_attended(&self) -> bool {
        self.waiters + self.leaders > 0
    }

    /// Whether the flight is listed though nothing can come of it.
    pub fn is_spent(&self) -> bool {
        self.listed && self.calls == 0 && (self.waiters == 0 || self.outcome.is_some())
    }

    pub fn released(&self) -> Option<Reason> {
        match self.outcome {
            Some(Outcome::Released(reason)) => Some(reason),
            _ => None,
        }
    }
}

impl<P: Protocol> Clone for Outcome<P> {
    fn clone(&self) -> Self {
        match self {
            Self::Shared { entry, split, purged_at, source } => Self::Shared {
                entry: entry.clone(),
                split: split.clone(),
                purged_at: *purged_at,
                source: *source,
            },
            Self::Failed(failure) => Self::Failed(failure.clone()),
            Self::Refused(refusal) => Self::Refused(*refusal),
            Self::LookAgain(split) => Self::LookAgain(split.clone()),
            Self::Released(reason) => Self::Released(*reason),
        }
    }
}

/// Shows that a leader still wants its call, which is not cut while this lives.
pub(crate) struct Presence {
    flight: Arc<dyn Led>,
    demand: usize,
}

trait Led: Send + Sync {
    fn leader_left(&self, demand: usize);
}

impl<P: Protocol> Led for Flight<P> {
    fn leader_left(&self, demand: usize) {
        self.attend(|state| {
            state.leaders -= 1;
            state.demand -= demand;
        });
    }
}

impl Drop for Presence {
    fn drop(&mut self) {
        self.flight.leader_left(self.demand);
    }
}
