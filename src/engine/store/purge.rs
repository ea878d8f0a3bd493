//! Purges: of the entries in the store, and of the flights that would replace them.

use std::sync::Arc;

use futures_util::future::BoxFuture;
use tokio::task::yield_now;

use super::{Item, ShardGuard, Store};
use crate::engine::flight::{Flight, State};
use crate::label::{Label, LabelIndex, Position, Selector, Sequence, Severity};
use crate::memory::Table;
use crate::protocol::Protocol;

/// A purge deals with this many entries before it lets other tasks run.
const BATCH: usize = 64;

impl<P: Protocol> Store<P> {
    /// Voids the flights that `selector` covers, and deals with the first of its entries. Awaiting
    /// the result does the rest in batches, and dropping it does the rest at once.
    #[must_use = "dropping the rest of a purge stalls the thread"]
    pub fn purge(
        self: &Arc<Self>,
        selector: &Selector<P::Key>,
        severity: Severity,
    ) -> Option<BoxFuture<'static, ()>> {
        match selector {
            Selector::Key(key) => {
                let hash = self.hash(key);
                let flights = |shard: &ShardGuard<P>| Vec::from_iter(shard.flight(hash).cloned());
                self.begin_purge(self.index_of(hash), severity, flights, |shard, at| {
                    shard.purge(hash, at, severity)
                });
                None
            }
            Selector::Label(label) | Selector::Prefix(label) => Sweep::begin(self, label, severity),
            Selector::All => self.purge_all(severity),
        }
    }

    /// Tells one shard's `flights` and runs `purge` under one lock, so that no call slips between.
    fn begin_purge<R>(
        &self,
        index: usize,
        severity: Severity,
        flights: impl FnOnce(&ShardGuard<P>) -> Vec<Arc<Flight<P>>>,
        purge: impl FnOnce(&mut ShardGuard<P>, Sequence) -> R,
    ) -> R {
        let voided = std::cell::OnceCell::new();
        let (result, _effects) = self.write_shard(index, |shard| {
            let (at, voided) = (shard.next_sequence(), voided.get_or_init(|| flights(shard)));
            let result = purge(shard, at);
            let event = |state: &mut State<P>| match severity {
                Severity::Remove => state.void(),
                Severity::Outdate => state.soft_purge(at),
            };
            (result, Vec::from_iter(voided.iter().map(|flight| shard.apply(flight, event))))
        });
        result
    }

    /// This takes effect at once. What is left to the result is to free the memory.
    fn purge_all(&self, severity: Severity) -> Option<BoxFuture<'static, ()>> {
        let empty = |shard: &mut ShardGuard<P>, at| {
            shard.soft_purged_before = at;
            (severity == Severity::Remove).then_some(())?;
            shard.entries = 0;
            let items = std::mem::replace(&mut shard.items, Table::new());
            let index = std::mem::replace(
                &mut shard.entries_by_label,
                LabelIndex::new(self.hasher.clone()),
            );
            Some((items.into_items(), index.into_items()))
        };
        let emptied = (0..self.shards.len()).filter_map(|index| {
            self.begin_purge(index, severity, |shard| shard.flights_under(None), empty)
        });
        let garbage: Vec<_> = emptied.collect();
        (garbage.iter().map(|(items, _)| items.len()).sum::<usize>() > BATCH).then_some(())?;
        let mut steps =
            garbage.into_iter().flat_map(|(items, index)| items.map(drop).chain(index.map(drop)));
        Some(Box::pin(async move {
            while steps.nth(BATCH).is_some() {
                yield_now().await;
            }
        }))
    }
}

impl<P: Protocol> ShardGuard<'_, P> {
    fn purge(&mut self, hash: u64, at: Sequence, severity: Severity) {
        match (severity, self.items.peek(hash).and_then(Item::entry)) {
            (Severity::Outdate, Some(entry)) => entry.set_soft_purged(),
            _ => self.remove(hash, at),
        }
    }
}

/// A purge's way through the entries that a label covers.
struct Sweep<P: Protocol> {
    store: Arc<Store<P>>,
    label: Label,
    severity: Severity,
    /// For each shard that has entries left: its index, when the purge began there, and where to resume.
    unfinished: Vec<(usize, Sequence, Position)>,
}

impl<P: Protocol> Sweep<P> {
    fn begin(
        store: &Arc<Store<P>>,
        label: &Label,
        severity: Severity,
    ) -> Option<BoxFuture<'static, ()>> {
        let mut sweep =
            Self { store: store.clone(), label: label.clone(), severity, unfinished: Vec::new() };
        let mut allowance = BATCH;
        for index in 0..store.shards.len() {
            store.begin_purge(
                index,
                severity,
                |shard| shard.flights_under(Some(label)),
                |shard, at| {
                    shard.log_purge(at, label, severity);
                    sweep.step(shard, (index, at, None), &mut allowance);
                },
            );
        }
        sweep.unfinished.first()?;
        Some(Box::pin(async move {
            while !sweep.unfinished.is_empty() {
                yield_now().await;
                sweep.resume();
            }
        }))
    }

    fn resume(&mut self) {
        let (store, mut allowance) = (self.store.clone(), BATCH);
        while let Some((index, at, from)) = self.unfinished.pop_if(|_| allowance > 0) {
            store.write_shard(index, |shard| {
                shard.unfinished_purges -= 1;
                self.step(shard, (index, at, Some(from)), &mut allowance);
            });
        }
    }

    fn step(
        &mut self,
        shard: &mut ShardGuard<P>,
        (index, at, from): (usize, Sequence, Option<Position>),
        allowance: &mut usize,
    ) {
        // Later entries do not count, or a busy store could keep the sweep from ever ending.
        let earlier =
            shard.entries_by_label.scan(&self.label, from).filter(|((_, began), _)| *began < at);
        let mut batch: Vec<_> = earlier.take(*allowance + 1).collect();
        if batch.len() > *allowance {
            self.unfinished.extend(batch.pop().map(|(next, _)| (index, at, next)));
            shard.unfinished_purges += 1;
        }
        *allowance -= batch.len();
        for (_, hash) in batch {
            if shard.items.peek(hash).is_some_and(|item| self.label.covers_any(item.labels())) {
                shard.purge(hash, at, self.severity);
            }
        }
    }
}

impl<P: Protocol> Drop for Sweep<P> {
    fn drop(&mut self) {
        while !self.unfinished.is_empty() {
            self.resume();
        }
    }
}
