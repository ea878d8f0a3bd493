//! Labels are what purges select by: runs of fields, matched by prefix.

use std::collections::btree_map::{BTreeMap, Range};
use std::sync::Arc;

use super::Ticket;
use super::random::secret_hasher;

pub(crate) type Label = Arc<[u8]>;

/// A response with more tags is not shared, since each is work under the ledger's lock.
pub(crate) const MOST_TAGS: usize = 1000;

/// The label of a tag, and the prefix of any label that narrows it.
pub(crate) fn tag_label(tag: &str) -> Vec<u8> {
    [b't'].into_iter().chain(field(tag.trim().bytes())).chain([0]).collect()
}

/// Text for a field of a label, which a zero ends.
pub(crate) fn field(text: impl Iterator<Item = u8>) -> impl Iterator<Item = u8> {
    text.map(|byte| byte.max(1))
}

/// Whether any of `labels` starts with `prefix`.
pub(super) fn is_under(labels: &[Label], prefix: &[u8]) -> bool {
    labels.iter().any(|label| label.starts_with(prefix))
}

/// The bytes of a label that its abbreviation holds as they are.
const HEAD: usize = 36;

/// A label's abbreviation, then its item's ticket.
pub(super) type Position = ([u64; 6], Ticket);

/// Finds the items under a label prefix, and few others.
///
/// It is ordered by abbreviations, which are compared where they lie: following a pointer for each
/// comparison would be a quarter of the cost of a miss.
pub(super) struct LabelIndex<T> {
    items: BTreeMap<Position, T>,
    hasher: ahash::RandomState,
}

impl<T: Clone> LabelIndex<T> {
    pub fn insert(&mut self, labels: &[Label], ticket: Ticket, item: &T) {
        for label in labels {
            self.items.insert((self.abbreviate(label, 0), ticket), item.clone());
        }
    }

    pub fn remove(&mut self, labels: &[Label], ticket: Ticket) {
        for label in labels {
            self.items.remove(&(self.abbreviate(label, 0), ticket));
        }
    }

    pub fn into_items(self) -> impl Iterator<Item = T> {
        self.items.into_values()
    }

    /// The items that may be under `prefix`, from position `from` on, each with its position.
    pub fn scan(&self, prefix: &[u8], from: Option<Position>) -> Range<'_, Position, T> {
        let first = from.unwrap_or((self.abbreviate(prefix, 0), 0));
        self.items.range(first..=(self.abbreviate(prefix, u8::MAX), Ticket::MAX))
    }

    /// The head of `label`, a hash of each of the next three whole fields, and `padding` for the
    /// rest. So the abbreviation of a prefix starts those of the labels under it.
    fn abbreviate(&self, label: &[u8], padding: u8) -> [u64; 6] {
        let (head, tail) = label.split_at(label.len().min(HEAD));
        let mut words = [[padding; 8]; 6];
        let (start, hashes) = words.as_flattened_mut().split_at_mut(HEAD);
        start[..head.len()].copy_from_slice(head);
        let fields = tail.split_inclusive(|&byte| byte == 0).filter(|field| field.ends_with(&[0]));
        for (hash, field) in hashes.as_chunks_mut().0.iter_mut().zip(fields) {
            *hash = (self.hasher.hash_one(field) as u32).to_be_bytes();
        }
        words.map(u64::from_be_bytes)
    }
}

impl<T> Default for LabelIndex<T> {
    fn default() -> Self {
        Self { items: BTreeMap::new(), hasher: secret_hasher() }
    }
}
