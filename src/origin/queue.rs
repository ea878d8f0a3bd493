//! The order in which waiting calls get the budget.

use std::cmp::Reverse;
use std::collections::{BTreeSet, HashMap};

use tokio::time::Instant;

/// One turn in this many goes to the call that has been wanted longest, so that no key starves.
const OLDEST_EVERY: u64 = 10;

pub(super) type CallId = u64;

/// Calls by their demand: the number of requests that wait for each. Warming has none.
pub(super) struct Queue<T> {
    calls: HashMap<CallId, Queued<T>>,
    by_demand: BTreeSet<(Reverse<usize>, CallId)>,
    /// Only the calls with demand.
    by_age: BTreeSet<(Instant, CallId)>,
    last_id: CallId,
    turns: u64,
}

struct Queued<T> {
    item: T,
    demand: usize,
    wanted_since: Option<Instant>,
}

impl<T> Queue<T> {
    pub fn push(&mut self, item: T, demand: usize) -> CallId {
        self.last_id += 1;
        self.calls.insert(self.last_id, Queued { item, demand: 0, wanted_since: None });
        self.set_demand(self.last_id, demand);
        self.last_id
    }

    pub fn set_demand(&mut self, id: CallId, demand: usize) {
        let Some(call) = self.calls.get_mut(&id) else { return };
        self.by_demand.remove(&(Reverse(call.demand), id));
        self.by_demand.insert((Reverse(demand), id));
        call.demand = demand;
        if demand > 0 && call.wanted_since.is_none() {
            self.by_age.insert((*call.wanted_since.insert(Instant::now()), id));
        } else if let Some(since) = call.wanted_since.take_if(|_| demand == 0) {
            self.by_age.remove(&(since, id));
        }
    }

    pub fn remove(&mut self, id: CallId) -> Option<T> {
        self.set_demand(id, 0);
        self.by_demand.remove(&(Reverse(0), id));
        self.calls.remove(&id).map(|call| call.item)
    }

    pub fn pop(&mut self) -> Option<T> {
        self.turns += 1;
        let oldest = self.oldest().filter(|_| self.turns.is_multiple_of(OLDEST_EVERY));
        let id = oldest.map(|(_, id)| id).or(self.by_demand.first().map(|&(_, id)| id))?;
        self.remove(id)
    }

    /// The call that has been wanted longest, and since when.
    pub fn oldest(&self) -> Option<(Instant, CallId)> {
        self.by_age.first().copied()
    }

    /// The number of calls with demand.
    pub fn wanted(&self) -> usize {
        self.by_age.len()
    }

    pub fn is_empty(&self) -> bool {
        self.calls.is_empty()
    }
}

impl<T> Default for Queue<T> {
    fn default() -> Self {
        Self {
            calls: HashMap::new(),
            by_demand: BTreeSet::new(),
            by_age: BTreeSet::new(),
            last_id: 0,
            turns: 0,
        }
    }
}
