//! What a shared tier must do.

use std::error::Error;
use std::fmt;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use futures_util::future::BoxFuture;

/// The digest of a key.
pub type Key = [u8; 32];

/// The length of each part of a label.
pub const LABEL_PART: usize = crate::label::LABEL_PART;

/// What purges find records by: a run of digests, each [`LABEL_PART`] bytes and each narrower than
/// the last, such as a path, its query and its host.
pub type Label = Vec<u8>;

/// A store of records, with a lease per key and purges that reach every node.
///
/// No method may take long to fail: requests wait for them.
pub trait SharedTier: Send + Sync + 'static {
    /// Called once, when the guard is built. The tier passes it other nodes' purges from then on.
    fn listen(&self, listener: Box<dyn Fn(Purge) + Send + Sync>);

    /// Gives a record that `query` accepts, or else the key's lease. While another node holds that,
    /// it waits.
    fn acquire<'a>(&'a self, query: &'a Query) -> BoxFuture<'a, Result<Answer, TierError>>;

    /// Voids the records and leases that `purge` covers, and tells the other nodes. If it fails,
    /// the tier must apply it before it gives any record again.
    fn purge(&self, purge: Purge) -> BoxFuture<'_, Result<(), TierError>>;

    /// Resolves once every live node has applied the purges that this one has sent. The guard sets the
    /// deadline.
    fn confirm(&self) -> BoxFuture<'_, Result<(), TierError>> {
        Box::pin(async { Err(TierError::new("this tier cannot ask other nodes")) })
    }

    /// Called once, before `listen`. A large purge goes on after the listener returns, so a node awaits
    /// what `applied` gives before it answers another's [`confirm`](Self::confirm).
    fn wait_for_purges_with(&self, applied: Box<dyn Fn() -> BoxFuture<'static, ()> + Send + Sync>) {
        drop(applied);
    }

    /// Whether it is in use, and not waiting to recover.
    fn is_available(&self) -> bool;

    /// The time by its own clock, which all nodes share.
    fn now(&self) -> Option<SystemTime> {
        None
    }
}

/// What a node wants of a key.
#[derive(Clone)]
#[non_exhaustive]
pub struct Query {
    /// Which key.
    pub key: Key,
    /// The key that it is a variant of, or else the same. A lease writes only to variants of this.
    pub base_key: Key,
    /// The labels of the request.
    pub labels: Vec<Label>,
    /// What [`Scope::Prefix`] matches against. These are in the clear, and must stay in the process.
    pub paths: Vec<Arc<[u8]>>,
    /// A record that is kept must have a greater version than this.
    pub newer_than: u64,
    /// A stored record is accepted only if it is younger than this.
    pub younger_than: Duration,
    /// Besides the news of a lease that it waits for, it takes news with a greater version than this.
    pub news_after: Option<u64>,
    /// It wants the lease now, whoever has it, and no record.
    pub preempt: bool,
}

/// What [`SharedTier::acquire`] gives.
#[derive(Debug)]
#[non_exhaustive]
pub enum Answer {
    /// What another node left.
    Record(Record),
    /// The right to fill the key.
    Lease(Box<dyn Lease>),
    /// The holder of the lease has [let go](Lease::let_go).
    GoAlone,
    /// Something that is no record was under the key, and has been removed. Ask again.
    Foreign,
}

/// What a lease left behind.
#[derive(Clone)]
pub struct Record {
    /// That of its lease.
    pub version: u64,
    /// How long ago it was written, by the tier's clock.
    pub age: Duration,
    /// Whether a soft purge has covered it.
    pub is_outdated: bool,
    /// As it was written.
    pub data: Vec<u8>,
}

/// The right to fill a key. It lasts until it is released or dropped, or its node dies.
pub trait Lease: fmt::Debug + Send + Sync {
    /// Greater than that of any earlier lease on the key.
    fn version(&self) -> u64;

    /// Makes those who wait for it, now or later, go alone.
    fn let_go(&self);

    /// Has the news that it leaves given to every node that asks within `time`, and not only to those
    /// that waited. The origin has asked for a pause.
    fn keep_news_for(&self, _time: Duration) {}

    /// Makes the writes and ends the lease in one step. They are left out if the lease has passed
    /// to another node, or a purge since it began covers the request's labels or `tags`. The result
    /// may then still go to the nodes that asked before that purge.
    fn release(self: Box<Self>, tags: Vec<Label>, writes: Vec<Write>) -> BoxFuture<'static, ()>;
}

/// A change that a lease makes.
pub enum Write {
    /// Keeps a record, unless a later lease has written there.
    Keep {
        /// Where: the leased key, or another variant of it.
        key: Key,
        /// The record.
        data: Vec<u8>,
        /// How long it is of use.
        life: Duration,
    },
    /// Removes the record of the leased key.
    Remove,
    /// Leaves a record for those who waited for the lease, and nobody else.
    News(Vec<u8>),
}

/// An invalidation.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Purge {
    /// What it covers.
    pub scope: Scope,
    /// Whether records are only marked as outdated.
    pub is_soft: bool,
}

/// What a [`Purge`] covers.
#[derive(Clone, PartialEq, Eq, Hash)]
pub enum Scope {
    /// All that has a label that starts with these parts. With none, everything.
    Label(Label),
    /// All whose [`Query::paths`] has one that starts with these bytes.
    Prefix(Vec<u8>),
}

/// The tier cannot be used for now.
#[derive(Clone, Debug)]
pub struct TierError(String);

impl TierError {
    /// `problem` may end up in a log, so it should hold no key and no password.
    pub fn new(problem: impl fmt::Display) -> Self {
        Self(problem.to_string())
    }
}

impl fmt::Display for TierError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl Error for TierError {}

/// Their contents come from requests and responses, which stay out of logs.
macro_rules! opaque_debug {
    ($($name:ident),+) => {$(
        impl fmt::Debug for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.debug_struct(stringify!($name)).finish_non_exhaustive()
            }
        }
    )+};
}

opaque_debug!(Query, Record, Write, Purge, Scope);
