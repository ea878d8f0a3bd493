//! The interface of a tier that a fleet of processes shares, under each one's own store.
//!
//! `RedisTier` implements it. A tier sees keys and labels only as digests, and values only as bytes.

// Without the feature, the engine still names these types, but no tier can be given to it.
#![cfg_attr(not(feature = "tier"), allow(dead_code, unused_imports))]

mod client;
#[cfg(feature = "tier")]
pub(crate) mod codec;
#[cfg(feature = "tier")]
mod format;
mod interface;

pub(crate) use self::client::{
    FetchedEntry, LabelDigest, News, Question, SharedEntry, TierClient, TierLease, TierReply,
};
#[cfg(feature = "tier")]
pub use self::codec::Portable;
pub use self::interface::{
    Answer, Key, LABEL_PART, Label, Lease, Purge, Query, Record, Scope, SharedTier, TierError,
    Write,
};
