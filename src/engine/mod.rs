//! The engine, which knows no protocol: lookup, flight, call, store.
//!
//! A [`hit`] reads the [`store`] and nothing else. Every other request is [`plan`]ned under the
//! [`ledger`]'s lock, and [`serve`]d from an entry or a [`flight`]. A flight's [`call`]s gain
//! [`admission`], run under a [`supervisor`] and [`settle`] into the store, unless a [`purge`] got there first.
//!
//! Locks nest in one order: ledger, store, then a flight's or an entry's own, then the gate's.

// Only HTTP with a shared tier uses all of the engine.
#![cfg_attr(not(all(feature = "http", feature = "redis")), allow(dead_code, unused_imports))]

mod admission;
mod call;
mod entry;
mod errand;
pub(crate) mod fleet;
mod flight;
mod freshness;
mod hit;
mod labels;
mod ledger;
mod lineage;
mod memory;
mod plan;
mod protocol;
mod purge;
mod purge_log;
mod random;
mod report;
mod serve;
mod settle;
mod store;
mod supervisor;
mod waiter;

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use futures_util::future::BoxFuture;

pub(crate) use self::call::Call;
pub(crate) use self::entry::Entry;
pub(crate) use self::errand::{Fate, Intent};
pub(crate) use self::flight::Presence;
pub use self::freshness::Lifetimes;
pub(crate) use self::freshness::{Freshness, Lifetime, Terms, Timetable};
pub(crate) use self::labels::{Label, MOST_TAGS, field, tag_label};
use self::ledger::Ledger;
use self::memory::Memory;
pub(crate) use self::memory::{Capacity, Charge};
pub use self::protocol::Protocol;
pub(crate) use self::protocol::{Caller, Fill, Sealed, Shareable, Verdict};
pub(crate) use self::purge::{Purge, Rest, Severity};
use self::random::Random;
pub(crate) use self::serve::{Alone, Served, Source};
use self::store::Store;
use crate::observe::Observer;
use crate::origin::{Background, Backoff, Gate};
use crate::sync::Mutex;
use crate::sync::atomic::AtomicU64;

/// A place in the one order of an engine's calls and purges.
type Ticket = u64;

type Carry = Box<dyn Fn(BoxFuture<'static, ()>) -> BoxFuture<'static, ()> + Send + Sync>;

/// The options that all layers over one store share.
pub(crate) struct Settings {
    pub fill_timeout: Duration,
    pub max_background: usize,
    pub backoff: Backoff,
    pub gate: Gate,
    pub observer: Observer,
    pub seed: Option<u64>,
    pub carry: Option<Carry>,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            fill_timeout: Duration::from_secs(30),
            max_background: 64,
            backoff: Backoff::default(),
            gate: Gate::default(),
            observer: Observer::default(),
            seed: None,
            carry: None,
        }
    }
}

pub(crate) struct Engine<P: Protocol> {
    pub protocol: P,
    store: Store<P>,
    /// A soft purge of everything: entries with earlier tickets are outdated.
    outdated_before: AtomicU64,
    /// Each large purge holds a clone while it lasts.
    sweeps: Arc<()>,
    random: Random,
    ledger: Mutex<Ledger<P>>,
    capacity: Capacity,
    memory: Arc<Memory>,
    pub background: Background,
    settings: Settings,
    fleet: Option<Box<dyn fleet::Fleet<P>>>,
}

impl<P: Protocol> Engine<P> {
    pub fn new(
        protocol: P,
        capacity: Capacity,
        settings: Settings,
        fleet: Option<Box<dyn fleet::Fleet<P>>>,
    ) -> Self {
        Self {
            protocol,
            store: Store::new(capacity),
            outdated_before: AtomicU64::new(0),
            sweeps: Arc::default(),
            random: Random::new(settings.seed),
            ledger: Mutex::default(),
            capacity,
            memory: Memory::new(capacity),
            background: Background::new(settings.max_background),
            settings,
            fleet,
        }
    }

    /// A number in `[0, 1)`.
    pub fn draw(&self) -> f64 {
        self.random.draw()
    }

    /// The back-off after `failures` in a row.
    pub fn pause_after(&self, failures: u32) -> Duration {
        self.settings.backoff.pause(failures, self.draw())
    }

    /// An empty charge on the memory budget, for a buffer.
    pub fn charge(&self) -> Charge {
        self.memory.empty_charge()
    }

    /// Tells this engine from every other that is alive.
    pub fn id(&self) -> usize {
        std::ptr::from_ref(self).addr()
    }

    fn is_outdated(&self, entry: &Entry<P>) -> bool {
        entry.is_outdated() || entry.ticket < self.outdated_before.load(Relaxed)
    }
}
