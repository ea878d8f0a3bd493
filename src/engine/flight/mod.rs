//! A flight is where the requests that want one key at one time meet.
//!
//! One of them, the leader, gives its request to a call. The others are waiters, and keep theirs. A
//! leader that leaves only drops its [`LeaderGuard`]: the call runs in a task of its own, and goes
//! on for the waiters. If there are none, a call that is queued or asking the tier is abandoned,
//! and the supervisor of a running one decides whether it is worth finishing.

mod outcome;
mod state;

use std::sync::{Arc, Weak};

use tokio::runtime::Handle;
use tokio::sync::Notify;
use tokio::sync::futures::Notified;

pub(super) use self::outcome::{Answer, CallEnd, Dependencies, Offer, Outcome};
pub(crate) use self::outcome::{Extent, WarmResult};
use self::state::Effects;
pub(super) use self::state::State;
use crate::label::{Label, Sequence};
use crate::observe::Reason;
use crate::origin::Route;
use crate::protocol::Protocol;
use crate::sync::{Mutex, lock};

/// What a flight is for. It is worked out before a lock is taken, since it may hold digests.
pub(super) struct Destination<P: Protocol> {
    /// The request's key. Its hash picks the shard, so all its variants are in one.
    pub base: Hashed<P::Key>,
    pub variant: Option<(P::VariantRule, Hashed<P::Key>)>,
    pub labels: Vec<Label>,
    pub route: Route,
}

/// A key with its hash, so that the user's `Hash` never runs under a lock.
#[derive(Clone)]
pub(super) struct Hashed<K> {
    pub hash: u64,
    pub key: K,
}

pub(super) struct Flight<P: Protocol> {
    pub to: Destination<P>,
    /// When it was opened.
    pub sequence: Sequence,
    /// The labels of the entry that it refreshes, which its response is likely to carry too.
    pub inherited_labels: Vec<Label>,
    state: Mutex<State<P>>,
    changes: Notify,
}

impl<P: Protocol> Flight<P> {
    pub fn new(
        to: Destination<P>,
        sequence: Sequence,
        inherited_labels: Vec<Label>,
        uncacheable: Option<Reason>,
    ) -> Self {
        let state = Mutex::new(State::new(uncacheable));
        Self { to, sequence, inherited_labels, state, changes: Notify::new() }
    }

    pub fn key(&self) -> &Hashed<P::Key> {
        self.to.variant.as_ref().map_or(&self.to.base, |(_, key)| key)
    }

    /// The lane of its next call.
    pub fn route(&self, state: &State<P>) -> Route {
        if state.late_calls() > 0 { Route::Hedges } else { self.to.route }
    }

    pub fn read<T>(&self, question: impl FnOnce(&State<P>) -> T) -> T {
        question(&lock(&self.state))
    }

    /// Applies an event and carries out its effects.
    pub fn apply<T>(&self, event: impl FnOnce(&mut State<P>) -> T) -> T {
        self.apply_deferred(event).0
    }

    /// Applies an event, and leaves its effects until the guard is dropped. Waking a crowd takes
    /// too long to be done under a shard's lock.
    pub fn apply_deferred<T>(
        &self,
        event: impl FnOnce(&mut State<P>) -> T,
    ) -> (T, EffectsGuard<'_, P>) {
        let mut state = lock(&self.state);
        (event(&mut state), EffectsGuard { flight: self, effects: state.take_effects() })
    }

    /// Resolves at the first change after this call, even one before the first poll.
    pub fn changed(&self) -> Notified<'_> {
        self.changes.notified()
    }

    /// Resolves once `question` has an answer.
    pub async fn until<T>(&self, question: impl Fn(&State<P>) -> Option<T>) -> T {
        loop {
            let changed = self.changed();
            if let Some(answer) = self.read(&question) {
                return answer;
            }
            changed.await;
        }
    }
}

/// Carries out an event's effects when it is dropped. This is the only place that wakes anyone.
pub(super) struct EffectsGuard<'a, P: Protocol> {
    flight: &'a Flight<P>,
    effects: Effects<P>,
}

impl<P: Protocol> Drop for EffectsGuard<'_, P> {
    fn drop(&mut self) {
        if let Some(release) = self.effects.release.take()
            && let Ok(runtime) = Handle::try_current()
        {
            // A task does this, so that no request waits for the encoding or for the tier.
            runtime.spawn(outcome::publish(*release, self.flight.to.labels.len()));
        }
        if self.effects.wake {
            self.flight.changes.notify_waiters();
        }
    }
}

/// Shows that a leader, or a reader of its body, still wants a response. No call is dropped while
/// its flight has one.
pub(crate) struct LeaderGuard {
    /// The flight, without its protocol, which the type of a response body cannot name. A slow
    /// reader must not keep it, and its entry, alive.
    flight: Weak<dyn AnyFlight>,
    demand: isize,
    /// They are noted once more on drop, since a body may read its sources as it is made.
    dependencies: Option<Arc<Dependencies>>,
}

trait AnyFlight: Send + Sync {
    fn count_leader(&self, change: isize, demand: isize);
}

impl<P: Protocol> AnyFlight for Flight<P> {
    fn count_leader(&self, change: isize, demand: isize) {
        self.apply(|state| state.count_leader(change, demand));
    }
}

impl LeaderGuard {
    pub(super) fn new<P: Protocol>(flight: &Arc<Flight<P>>, demand: isize) -> Self {
        flight.count_leader(1, demand);
        Self { flight: Arc::<Flight<P>>::downgrade(flight), demand, dependencies: None }
    }

    pub(super) fn of_reader<P: Protocol>(
        flight: &Arc<Flight<P>>,
        dependencies: Option<Arc<Dependencies>>,
    ) -> Self {
        let mut guard = Self::new(flight, 0);
        guard.dependencies = dependencies;
        guard
    }

    /// Makes the running call, if there is one, depend on the body that is being read.
    pub fn note_read(&self) {
        self.dependencies.as_deref().inspect(|it| it.note());
    }
}

impl Drop for LeaderGuard {
    fn drop(&mut self) {
        self.note_read();
        self.flight.upgrade().inspect(|flight| flight.count_leader(-1, self.demand));
    }
}
