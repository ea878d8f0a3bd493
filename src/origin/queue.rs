//! The order in which waiting calls of one lane get their turns.

use std::cmp::Reverse;
use std::collections::{BTreeSet, HashMap};

use tokio::time::Instant;

/// A queue is overrun when this share of about this many calls is given up.
pub(super) const OVERRUN: f64 = 0.1;
const MEMORY: f64 = 64.0;

pub(super) type CallId = u64;

/// Calls by their demand: the number of requests that wait for each. Warming has none.
pub(super) struct Queue<T> {
    calls: HashMap<CallId, Queued<T>>,
    by_demand: BTreeSet<(Reverse<usize>, CallId)>,
    /// Only the calls with demand.
    by_age: BTreeSet<(Instant, CallId)>,
    /// The share of the latest calls whose callers gave up, since the queue was last empty.
    given_up: f64,
    was_overrun: bool,
}

struct Queued<T> {
    item: T,
    demand: usize,
    wanted_since: Option<Instant>,
}

impl<T> Queue<T> {
    /// Each call has a higher `id` than those before it.
    pub fn push(&mut self, id: CallId, item: T, demand: usize) {
        if self.is_empty() {
            (self.given_up, self.was_overrun) = (0.0, false);
        }
        self.calls.insert(id, Queued { item, demand: 0, wanted_since: None });
        self.set_demand(id, demand);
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

    /// Removes a call that nobody wants any more, and returns whether it was still there.
    pub fn abandon(&mut self, id: CallId) -> bool {
        let was_queued = self.remove(id).is_some();
        if was_queued {
            self.note_end(false);
        }
        was_queued
    }

    /// Notes whether a call that was queued had a caller to the end.
    pub fn note_end(&mut self, was_wanted: bool) {
        self.given_up += (f64::from(u8::from(!was_wanted)) - self.given_up) / MEMORY;
        self.was_overrun |= self.given_up > OVERRUN;
    }

    /// Whether the queue has outgrown its callers' patience. It stays so until it is empty.
    pub fn is_overrun(&self) -> bool {
        self.was_overrun && !self.is_empty()
    }

    /// The call with the most demand. Of several it is the first to have come, unless callers have
    /// begun to give up. Then it is the last, whose callers are the likeliest to stay for the answer.
    pub fn most_wanted(&self) -> Option<(Reverse<usize>, CallId)> {
        let first @ (demand, _) = *self.by_demand.first()?;
        let last = || self.by_demand.range(..=(demand, CallId::MAX)).next_back().copied();
        if self.is_overrun() { last() } else { Some(first) }
    }

    /// When the latest call began to be wanted.
    pub fn newest(&self) -> Option<Instant> {
        self.by_age.last().map(|(since, _)| *since)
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
            given_up: 0.0,
            was_overrun: false,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn drain(queue: &mut Queue<char>) -> String {
        std::iter::from_fn(|| queue.remove(queue.most_wanted()?.1)).collect()
    }

    #[test]
    fn demand_comes_first_and_then_arrival_until_callers_give_up() {
        let mut queue = Queue::default();
        let fill = |queue: &mut Queue<char>| {
            (1..)
                .zip(['a', 'b', 'c', 'd'])
                .for_each(|(id, call)| queue.push(id, call, usize::from(id > 1)));
            queue.push(5, 'e', 1);
            queue.set_demand(4, 2);
        };
        fill(&mut queue);
        assert_eq!((queue.wanted(), queue.oldest().unwrap().1), (4, 2));
        assert!(queue.abandon(5) && !queue.abandon(5));
        assert!(!queue.is_overrun());
        (0..10).for_each(|_| queue.note_end(false));
        assert_eq!(drain(&mut queue), "dcba");
        fill(&mut queue);
        assert_eq!(drain(&mut queue), "dbcea");
    }
}
