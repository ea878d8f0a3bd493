//! Labels are what purges find entries by.

// Only HTTP and gRPC with a shared tier use every kind of label.
#![cfg_attr(not(all(feature = "grpc", feature = "tier")), allow(dead_code))]

mod index;
mod purge_log;
mod source;

use std::sync::Arc;

pub(crate) use self::index::{LabelIndex, Position};
pub(crate) use self::purge_log::PurgeLog;
pub(crate) use self::source::{
    Builds, Provenance, Purging, Reads, Source, building, has_read_soft_purged,
    note_soft_purged_read, sources_read,
};

/// A place in the order of one shard's calls, purges and arrivals of waiters.
pub(crate) type Sequence = u64;

/// A response with more tags is not shared, since each tag is work under a shard's lock.
pub(crate) const MOST_TAGS: usize = 1000;

/// The bytes that each field of a digest takes.
pub(crate) const LABEL_PART: usize = 16;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum LabelKind {
    /// A path, a query and a host.
    Url,
    /// A path and a host, of a URL that has a query.
    Queries,
    /// A gRPC method and a message.
    Method,
    /// A tag, and for HTTP a host.
    Tag,
    /// Any of the others, or a key, in the form that is the same on every node of a fleet.
    Digest,
}

/// A run of fields from the widest to the narrowest, each ended by a zero. A label covers the
/// labels that start with it, so that of a path covers all its queries and hosts.
#[derive(Clone, PartialEq)]
#[allow(
    missing_debug_implementations,
    reason = "it holds parts of requests, which stay out of logs"
)]
pub struct Label {
    pub kind: LabelKind,
    pub bytes: Arc<[u8]>,
}

impl Label {
    pub fn new(kind: LabelKind, bytes: impl Into<Arc<[u8]>>) -> Self {
        Self { kind, bytes: bytes.into() }
    }

    pub fn tag(tag: &str) -> Self {
        Self { kind: LabelKind::Tag, bytes: field(tag.trim().bytes()).collect() }
    }

    pub fn covers_any(&self, labels: &[Self]) -> bool {
        labels.iter().any(|label| label.kind == self.kind && label.bytes.starts_with(&self.bytes))
    }

    /// Whether it may come from a response, so that it is unknown while a call runs.
    pub fn may_be_a_tag(&self) -> bool {
        matches!(self.kind, LabelKind::Tag | LabelKind::Digest)
    }
}

/// `text` as a whole field of a label.
pub(crate) fn field(text: impl IntoIterator<Item = u8>) -> impl Iterator<Item = u8> {
    text.into_iter().map(|byte| byte.max(1)).chain([0])
}

/// What a purge covers.
#[derive(Clone)]
pub(crate) enum Selector<K> {
    Key(K),
    Label(Label),
    /// A label whose last field is cut short, such as the start of a path.
    Prefix(Label),
    All,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Severity {
    Remove,
    /// The entries are still served, within their limits, while one call refreshes each.
    Outdate,
}
