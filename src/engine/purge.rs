//! Invalidation: of the entries in the store, and of the flights that would replace them.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use futures_util::future::BoxFuture;
use tokio::task::yield_now;

use super::flight::Flight;
use super::labels::{Position, is_under};
use super::ledger::Writer;
use super::{Engine, Label, Protocol, Ticket};

/// Entries that a purge deals with before it lets go of the locks, and of its thread.
const BATCH: usize = 64;

pub(crate) enum Purge<K> {
    Key(K),
    /// The prefix of labels that come from requests.
    Labels(Label),
    /// The prefix of labels that come from responses.
    Tags(Label),
    All,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Severity {
    Remove,
    /// Keep serving the entries, within their limits, while one call refreshes each.
    Outdate,
}

/// The rest of a large purge. Awaiting it lets other tasks run between its batches; dropping it
/// does them all at once.
pub(crate) type Rest = BoxFuture<'static, ()>;

impl<P: Protocol> Engine<P> {
    /// Voids the flights that `purge` covers, and deals with the first of its entries.
    #[must_use = "dropping the rest stalls the thread"]
    pub fn purge(self: &Arc<Self>, purge: &Purge<P::Key>, severity: Severity) -> Option<Rest> {
        let mut writer = self.write();
        let ticket = writer.next_ticket();
        let voided = void_flights(&mut writer, purge, ticket);
        let rest = match (purge, severity) {
            (Purge::Key(key), _) => {
                self.purge_key(&mut writer, key, ticket, severity);
                drop(writer);
                None
            }
            (Purge::Labels(prefix) | Purge::Tags(prefix), _) => {
                let (engine, prefix) = (self.clone(), prefix.clone());
                let mut sweep =
                    Sweep { engine, prefix, next: None, underway: None, ticket, severity };
                sweep.step(writer);
                sweep.into_rest()
            }
            (Purge::All, Severity::Outdate) => {
                self.outdated_before.store(ticket, Relaxed);
                drop(writer);
                None
            }
            (Purge::All, Severity::Remove) => self.empty(writer),
        };
        for flight in voided {
            flight.changes.notify_waiters();
        }
        rest
    }

    /// Whether an entry in the store may be one that a purge has yet to reach.
    pub(super) fn is_sweeping(&self) -> bool {
        Arc::strong_count(&self.sweeps) > 1
    }

    fn purge_key(&self, writer: &mut Writer<P>, key: &P::Key, ticket: Ticket, severity: Severity) {
        match severity {
            Severity::Remove => writer.remove(key, ticket),
            Severity::Outdate => {
                if let Some(entry) = self.store.read().peek_entry(key) {
                    entry.set_outdated();
                }
            }
        }
    }

    /// Takes effect at once. What is left is to free the memory.
    fn empty(&self, mut writer: Writer<P>) -> Option<Rest> {
        let (mut slots, index) =
            (self.store.take_all(), std::mem::take(&mut writer.entries_by_label));
        writer.entries = 0;
        drop(writer);
        (slots.len() > BATCH).then_some(())?;
        Some(Box::pin(async move {
            for (freed, ()) in
                index.into_items().map(drop).chain(slots.drain().map(drop)).enumerate()
            {
                if freed.is_multiple_of(BATCH) {
                    yield_now().await;
                }
            }
        }))
    }
}

/// A purge's way through the entries under a label prefix.
struct Sweep<P: Protocol> {
    engine: Arc<Engine<P>>,
    prefix: Label,
    /// Where the next batch starts, if there is to be one.
    next: Option<Position>,
    /// Of the engine's `sweeps`, between batches.
    underway: Option<Arc<()>>,
    ticket: Ticket,
    severity: Severity,
}

impl<P: Protocol> Sweep<P> {
    fn step(&mut self, mut writer: Writer<P>) {
        // Later entries fill no batch, or a busy store could keep the sweep from ever ending.
        let scan = writer.entries_by_label.scan(&self.prefix, self.next.take());
        let mut earlier = scan.filter(|((_, ticket), _)| *ticket < self.ticket);
        let batch: Vec<_> = earlier.by_ref().take(BATCH).map(|(_, entry)| entry.clone()).collect();
        self.next = earlier.next().map(|(position, _)| *position);
        self.underway = self.next.map(|_| self.engine.sweeps.clone());
        for entry in batch.iter().filter(|entry| is_under(&entry.labels, &self.prefix)) {
            self.engine.purge_key(&mut writer, &entry.key, self.ticket, self.severity);
        }
        // Before the batch, so that users' values are dropped outside the lock.
        drop(writer);
    }

    fn resume(&mut self) {
        self.step(self.engine.clone().write());
    }

    fn into_rest(mut self) -> Option<Rest> {
        self.next.as_ref()?;
        Some(Box::pin(async move {
            while self.next.is_some() {
                yield_now().await;
                self.resume();
            }
        }))
    }
}

impl<P: Protocol> Drop for Sweep<P> {
    fn drop(&mut self) {
        while self.next.is_some() {
            self.resume();
        }
    }
}

fn void_flights<P: Protocol>(
    writer: &mut Writer<P>,
    purge: &Purge<P::Key>,
    ticket: Ticket,
) -> Vec<Arc<Flight<P>>> {
    let ledger = &mut **writer;
    let voided: Vec<_> = match purge {
        Purge::Key(key) => ledger.flights.get(key).cloned().into_iter().collect(),
        Purge::Labels(prefix) | Purge::Tags(prefix) => {
            let near = ledger.flights_by_label.scan(prefix, None).map(|(_, flight)| flight);
            near.filter(|it| is_under(&it.labels, prefix) || is_under(&it.inherited_labels, prefix))
                .cloned()
                .collect()
        }
        Purge::All => ledger.flights.values().cloned().collect(),
    };
    if let Purge::Tags(prefix) = purge {
        let oldest = || ledger.flights.values().map(|flight| flight.ticket).min().unwrap_or(ticket);
        ledger.purges.record(ticket, prefix, oldest);
    }
    for flight in &voided {
        ledger.unlist(flight);
    }
    voided
}
