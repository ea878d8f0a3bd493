//! Invalidation: of the entries in the store, and of the flights that would replace them.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::flight::Flight;
use super::ledger::Writer;
use super::{Engine, Label, Protocol, Ticket};

/// Entries removed in one hold of the lock, so that a large purge stalls nobody.
const BATCH: usize = 128;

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

impl<P: Protocol> Engine<P> {
    pub fn purge(&self, purge: &Purge<P::Key>, severity: Severity) {
        let mut writer = self.write();
        let ticket = writer.next_ticket();
        let voided = void_flights(&mut writer, purge, ticket);
        match (purge, severity) {
            (Purge::Key(key), _) => {
                self.purge_key(&mut writer, key, ticket, severity);
                drop(writer);
            }
            (Purge::Labels(prefix) | Purge::Tags(prefix), _) => {
                self.sweep(writer, prefix, ticket, severity);
            }
            (Purge::All, Severity::Outdate) => {
                self.outdated_before.store(ticket, Relaxed);
                drop(writer);
            }
            (Purge::All, Severity::Remove) => {
                let everything =
                    (self.store.take_all(), std::mem::take(&mut writer.entries_by_label));
                writer.entries = 0;
                drop(writer);
                drop(everything);
            }
        }
        for flight in voided {
            flight.changes.notify_waiters();
        }
    }

    fn sweep<'a>(
        &'a self,
        mut writer: Writer<'a, P>,
        prefix: &Label,
        ticket: Ticket,
        severity: Severity,
    ) {
        let mut position = None;
        loop {
            let mut scan = writer.entries_by_label.scan(prefix, position);
            let batch: Vec<_> = scan.by_ref().take(BATCH).map(|(_, entry)| entry.clone()).collect();
            position = scan.next().map(|(position, _)| position.clone());
            drop(scan);
            for entry in batch.iter().filter(|entry| entry.ticket < ticket) {
                self.purge_key(&mut writer, &entry.key, ticket, severity);
            }
            drop(writer);
            drop(batch);
            if position.is_none() {
                return;
            }
            writer = self.write();
        }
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
            ledger.flights_by_label.scan(prefix, None).map(|(_, flight)| flight.clone()).collect()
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
