//! Labels are what purges select by: runs of fields, matched by prefix.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::Ticket;

pub(crate) type Label = Arc<[u8]>;

/// The label of a tag, and the prefix of any label that narrows it.
pub(crate) fn tag_label(tag: &str) -> Vec<u8> {
    [b't'].into_iter().chain(field(tag.trim().bytes())).chain([0]).collect()
}

/// Text for a field of a label, which a zero ends.
pub(crate) fn field(text: impl Iterator<Item = u8>) -> impl Iterator<Item = u8> {
    text.map(|byte| byte.max(1))
}

/// Finds the items under a label prefix without visiting any other.
pub(crate) struct LabelIndex<T>(BTreeMap<(Label, Ticket), T>);

impl<T: Clone> LabelIndex<T> {
    pub fn insert(&mut self, labels: &[Label], ticket: Ticket, item: &T) {
        for label in labels {
            self.0.insert((label.clone(), ticket), item.clone());
        }
    }

    pub fn remove(&mut self, labels: &[Label], ticket: Ticket) {
        for label in labels {
            self.0.remove(&(label.clone(), ticket));
        }
    }

    /// The items under `prefix` from position `from` on, each with its position.
    pub fn scan<'a>(
        &'a self,
        prefix: &'a Label,
        from: Option<(Label, Ticket)>,
    ) -> impl Iterator<Item = (&'a (Label, Ticket), &'a T)> {
        let from = from.unwrap_or_else(|| (prefix.clone(), 0));
        self.0.range(from..).take_while(move |((label, _), _)| label.starts_with(prefix))
    }
}

impl<T> Default for LabelIndex<T> {
    fn default() -> Self {
        Self(BTreeMap::new())
    }
}
