//! Where a tier that is shared with other processes plugs in, below the store.
//!
//! A flight consults the fleet once, before its first call. Either that ends the flight, or the
//! flight goes on to the origin, holding the fleet's lease on its key if there is one to be had.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use futures_util::FutureExt;
use futures_util::future::{BoxFuture, join_all};
use tokio::time::Instant;

use super::call::Seat;
use super::entry::Setback;
use super::flight::{Flight, Outcome};
use super::freshness::{Freshness, Phase};
use super::store::Content;
use super::{Engine, Entry, Fate, Label, Protocol, Purge, Severity, Source};
use crate::InvalidateError;
use crate::Reason;

pub(crate) trait Fleet<P: Protocol>: Send + Sync {
    /// Further labels for a request's key and labels, by which other nodes' purges find them.
    fn labels(&self, key: &P::Key, labels: &[Label]) -> Vec<Label>;

    /// The form of a tag's label that is the same on every node.
    fn tag(&self, label: &Label) -> Label;

    /// Resolves once there is a result or a lease for the key, waiting for another node if need be.
    fn consult<'a>(&'a self, question: Question<'a, P>) -> BoxFuture<'a, Counsel<P>>;

    /// Begins the purge here at once, and ends it everywhere before the future resolves. It goes on if the
    /// future is dropped.
    fn purge(
        &self,
        purge: &Purge<P::Key>,
        severity: Severity,
    ) -> BoxFuture<'static, Result<(), InvalidateError>>;

    /// Voids other nodes' entries and leases for `base_key`, and takes the lease on its `key`.
    fn preempt<'a>(
        &'a self,
        base_key: &'a P::Key,
        key: &'a P::Key,
        labels: &'a [Label],
    ) -> BoxFuture<'a, Option<Box<dyn Claim<P>>>>;

    /// The time by the fleet's clock.
    fn now(&self) -> Option<SystemTime>;

    fn is_available(&self) -> bool;
}

pub(crate) struct Question<'a, P: Protocol> {
    pub key: &'a P::Key,
    pub labels: &'a [Label],
    /// The entry that is not good enough.
    pub previous: Option<&'a Entry<P>>,
    /// The version of the last strikes that were heard of.
    pub heard: Option<u64>,
}

pub(crate) enum Counsel<P: Protocol> {
    /// Call the origin, with the lease or, if the tier cannot say, without.
    Call(Option<Box<dyn Claim<P>>>),
    Entry(Fetched<P>),
    Split(P::Split),
    Unshareable(Reason),
    /// Another node's calls went wrong. With a failure, they were the flight's last.
    Strikes {
        version: u64,
        failure: Option<P::Failure>,
    },
}

pub(crate) struct Fetched<P: Protocol> {
    pub value: P::Value,
    pub freshness: Freshness,
    pub tags: Vec<Label>,
    pub heap_size: usize,
    pub version: u64,
    pub is_outdated: bool,
    /// It is for those who waited for it, and not to be kept.
    pub is_momentary: bool,
}

/// The fleet's lease on a key. Dropping it releases it, with nothing to tell.
pub(crate) trait Claim<P: Protocol>: Send + Sync {
    fn version(&self) -> u64;

    /// Lets waiting nodes make their own calls. The lease can still store a value.
    fn let_go(&self);

    /// `outcome` is `None` for a flight that ended after one strike.
    fn release(self: Box<Self>, flight: Leased<P>, outcome: Option<Told<P>>);
}

/// What a lease needs to know of its flight.
pub(crate) struct Leased<P: Protocol> {
    pub key: P::Key,
    pub base_key: P::Key,
    /// How many of an entry's labels come from its request.
    pub request_labels: usize,
}

pub(crate) enum Told<P: Protocol> {
    Shared(Arc<Entry<P>>, Option<P::Split>),
    Unshareable(Reason),
    Failed(Arc<P::Failure>),
}

impl<P: Protocol> Engine<P> {
    /// Begins the purges. Unless that is all there is to them, the future tells when and how they
    /// have ended. They go on if it is dropped.
    pub fn purge_everywhere(
        self: &Arc<Self>,
        purges: &[Purge<P::Key>],
        severity: Severity,
    ) -> Option<impl Future<Output = Result<(), InvalidateError>> + use<P>> {
        let begin = |purge| match &self.fleet {
            Some(fleet) => Some(fleet.purge(purge, severity)),
            None => Some(self.purge(purge, severity)?.map(Ok).boxed()),
        };
        let unfinished: Vec<_> = purges.iter().filter_map(begin).collect();
        (!unfinished.is_empty()).then(|| join_all(unfinished).map(Result::from_iter))
    }

    pub fn fleet_time(&self) -> Option<SystemTime> {
        self.fleet.as_ref()?.now()
    }
}

impl<P: Protocol> Flight<P> {
    /// Releases the lease, if the flight holds it and `outcome` or the lack of callers ends it.
    pub(super) fn release_lease(&self, outcome: Option<&Outcome<P>>) {
        let mut state = self.state();
        let is_over = outcome.is_some() || state.calls + state.waiters == 0;
        let Some(claim) = state.claim.take_if(|_| is_over) else { return };
        let told = match outcome {
            Some(Outcome::Shared { entry, split, .. }) => {
                Some(Told::Shared(entry.clone(), split.clone()))
            }
            Some(Outcome::Released(reason)) => Some(Told::Unshareable(*reason)),
            Some(Outcome::Failed(failure)) => Some(Told::Failed(failure.clone())),
            None if state.strikes > 0 => None,
            _ => return,
        };
        drop(state);
        let base_key = self.unsplit_key().clone();
        claim.release(
            Leased { key: self.key.clone(), base_key, request_labels: self.labels.len() },
            told,
        );
    }
}

impl<P: Protocol> Seat<P> {
    /// Whether the fleet must be asked before this call is made.
    pub(super) fn must_consult(&self) -> bool {
        self.engine.fleet.is_some() && !self.is_probe && !self.flight.state().has_consulted
    }

    /// Asks the fleet on behalf of the flight's waiters, one of whom calls if that is needed.
    pub(super) async fn consult_for_waiters(mut self) {
        let flight = self.flight.clone();
        tokio::select! {
            biased;
            must_call = self.consult() => if must_call { self.pass_on() },
            () = flight.until(|state| !state.is_attended()) => {}
        }
    }

    /// Returns whether the origin must be called. If not, the seat has ended.
    pub(super) async fn consult(&mut self) -> bool {
        let (engine, flight) = (self.engine.clone(), self.flight.clone());
        let Some(fleet) = &engine.fleet else { return true };
        let mut heard = None;
        loop {
            let question = Question {
                key: &flight.key,
                labels: &flight.labels,
                previous: self.previous.as_deref(),
                heard,
            };
            // Nobody hangs on another node's call either.
            let counsel =
                tokio::time::timeout(engine.settings.fill_timeout, fleet.consult(question)).await;
            let is_overdue = counsel.is_err();
            match counsel.unwrap_or(Counsel::Call(None)) {
                Counsel::Call(claim) => {
                    let mut state = flight.state();
                    (state.claim, state.has_consulted) = (claim, true);
                    state.failing |= is_overdue;
                    return true;
                }
                Counsel::Strikes { version, failure: None } => {
                    heard = Some(version);
                    flight.state().strikes = 1;
                    continue;
                }
                Counsel::Strikes { failure: Some(failure), .. } => self.end(|seat, _| {
                    seat.strike(Setback::Failed);
                    (Some(Fate::Failed), Some(Outcome::Failed(Arc::new(failure))))
                }),
                Counsel::Unshareable(reason) => {
                    self.end(|seat, writer| seat.skip_queue(writer, reason))
                }
                Counsel::Split(split) => self.end(|seat, writer| {
                    if seat.flight.state().listed {
                        writer.put(&seat.flight.key, Content::Split(split.clone()), seat.ticket, 0);
                    }
                    (None, Some(Outcome::LookAgain(Some(split))))
                }),
                Counsel::Entry(fetched) => self.adopt(fetched),
            };
            return false;
        }
    }

    /// Stores another node's entry. Unless it is fresh, the waiters find it there, and treat it as
    /// they would any stale entry.
    fn adopt(&mut self, fetched: Fetched<P>) -> bool {
        let Fetched { value, freshness, tags, heap_size, version, is_outdated, is_momentary } =
            fetched;
        let is_answer =
            is_momentary || (freshness.phase(Duration::ZERO) == Phase::Fresh && !is_outdated);
        let labels = self.flight.labels.iter().cloned().chain(tags).collect();
        let entry = Arc::new(Entry::new(
            self.flight.key.clone(),
            value,
            labels,
            self.ticket,
            freshness,
            Instant::now(),
            version,
        ));
        if is_outdated {
            entry.set_outdated();
        }
        self.end(|seat, writer| {
            let (fate, purged_at) = seat.store(writer, &entry, None, !is_momentary, heap_size);
            let shared = Outcome::Shared {
                entry: entry.clone(),
                split: None,
                purged_at,
                source: Source::Fleet,
            };
            if is_answer {
                (Some(fate), Some(shared))
            } else {
                (None, Some(Outcome::LookAgain(None)))
            }
        })
    }
}
