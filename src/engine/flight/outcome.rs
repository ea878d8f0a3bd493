//! How calls and flights end.

use std::sync::Arc;

use crate::engine::entry::Entry;
use crate::label::{self, Label, Reads, Sequence};
use crate::observe::{Reason, Source, WarmOutcome};
use crate::origin::Refusal;
use crate::protocol::Protocol;
use crate::tier::{LabelDigest, News, SharedEntry, TierLease};

/// How one call ends.
pub(in crate::engine) enum CallEnd<P: Protocol> {
    /// It brought a value for everyone, which was stored unless a reason says why not.
    Answered(Answer<P>, Result<(), Reason>),
    /// Its body goes on to those who follow it, which only requests from before this moment may.
    Unkept(Reason, Sequence),
    Unshareable(Reason),
    /// The origin turned its request down, and another request is to try.
    Rejected(Reason),
    Failed(Arc<P::Failure>),
    Refused(Refusal),
    LookAgain(Option<P::VariantRule>),
    /// It was dropped or never sent, which leaves the flight to a waiter.
    Abandoned,
}

/// How a flight ends, for its waiters.
pub(in crate::engine) enum Outcome<P: Protocol> {
    Answered(Answer<P>),
    Unshared(Reason),
    Failed(Arc<P::Failure>),
    Refused(Refusal),
    /// The tier had a variant rule or a stale entry, and the store has it now.
    LookAgain(Option<P::VariantRule>),
}

pub(in crate::engine) struct Answer<P: Protocol> {
    pub entry: Arc<Entry<P>>,
    pub variant_rule: Option<P::VariantRule>,
    /// A purge by tag that hit the value in flight. Requests that came after it must not see it.
    pub purged_at: Option<Sequence>,
    pub source: Source,
}

/// A response whose body is still arriving. Its entry is never stored.
pub(in crate::engine) struct Offer<P: Protocol> {
    pub entry: Arc<Entry<P>>,
    pub variant_rule: Option<P::VariantRule>,
    pub extent: Extent,
    pub dependencies: Arc<Dependencies>,
}

/// What an entry that is built from an arriving body depends on.
pub(in crate::engine) struct Dependencies {
    pub guard: Arc<label::Source>,
    pub key: u64,
    pub labels: Box<[Label]>,
    pub reads: Reads,
    pub digest: Option<LabelDigest>,
}

impl Dependencies {
    /// The tags for all that the body's call has read so far.
    pub fn sources(&self) -> Vec<Label> {
        let tags = self.reads.tags();
        self.digest.as_ref().map(|digest| tags.iter().map(digest).collect()).unwrap_or(tags)
    }

    /// Notes them for the running call, if that is another.
    pub fn note(&self) {
        if !self.reads.are_of_running_call() {
            self.guard.note_read(self.key, || [&self.labels[..], &self.sources()].concat());
        }
    }
}

/// What the head of a response says of its body's size.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Extent {
    Fits,
    TooLarge,
    Unknown,
}

/// What a call did for the store, which is all that warming wants to know.
pub(crate) struct WarmResult<P: Protocol> {
    pub outcome: WarmOutcome,
    /// The entry that the key now has.
    pub entry: Option<Arc<Entry<P>>>,
}

impl<P: Protocol> Clone for Outcome<P> {
    fn clone(&self) -> Self {
        match self {
            Self::Answered(it) => Self::Answered(Answer {
                entry: it.entry.clone(),
                variant_rule: it.variant_rule.clone(),
                ..*it
            }),
            Self::Unshared(reason) => Self::Unshared(*reason),
            Self::Failed(failure) => Self::Failed(failure.clone()),
            Self::Refused(refusal) => Self::Refused(*refusal),
            Self::LookAgain(rule) => Self::LookAgain(rule.clone()),
        }
    }
}

impl<P: Protocol> From<WarmOutcome> for WarmResult<P> {
    fn from(outcome: WarmOutcome) -> Self {
        Self { outcome, entry: None }
    }
}

impl<P: Protocol> CallEnd<P> {
    pub fn result(&self) -> WarmResult<P> {
        match self {
            Self::Answered(answer, Ok(())) => {
                WarmResult { outcome: WarmOutcome::Stored, entry: Some(answer.entry.clone()) }
            }
            Self::Answered(_, Err(reason))
            | Self::Unkept(reason, _)
            | Self::Unshareable(reason)
            | Self::Rejected(reason) => WarmOutcome::NotStored(*reason).into(),
            Self::Refused(_) => WarmOutcome::Shed.into(),
            Self::Failed(_) | Self::LookAgain(_) | Self::Abandoned => WarmOutcome::Failed.into(),
        }
    }
}

/// The end of a flight's lease.
pub(super) struct Release<P: Protocol> {
    pub lease: TierLease<P>,
    /// With none, the other nodes are told that one call went wrong.
    pub outcome: Option<Outcome<P>>,
    pub was_rejected: bool,
}

/// Tells the other nodes a flight's outcome. The first `request_labels` of an entry's are no tags.
pub(super) async fn publish<P: Protocol>(release: Release<P>, request_labels: usize) {
    let Release { lease, outcome, was_rejected } = release;
    let news = match &outcome {
        Some(Outcome::Answered(answer)) => {
            let entry = &answer.entry;
            News::Entry(SharedEntry {
                key: &entry.key,
                value: &entry.value,
                variant_rule: answer.variant_rule.as_ref(),
                tags: &entry.labels[request_labels..],
                freshness: entry.freshness,
                age: entry.age(),
            })
        }
        Some(Outcome::Unshared(reason)) => News::Unshareable(*reason),
        Some(Outcome::Failed(failure)) => News::Failure(&**failure),
        Some(Outcome::Refused(_) | Outcome::LookAgain(_)) => return,
        None => News::Error,
    };
    lease.release(news, was_rejected).await;
}
