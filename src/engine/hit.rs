//! The fast path, which takes no lock that other threads' hits do.

use std::borrow::Borrow;
use std::hash::Hash;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use tokio::time::Instant;

use super::freshness::Phase;
use super::lineage::Lineage;
use super::store::Content;
use super::{Engine, Entry, Protocol, Source};

impl<P: Protocol> Engine<P> {
    /// Replays an entry for which this request need start no refresh, given how long it has been
    /// stored. `narrow` turns `key` into the key of its variant.
    #[inline]
    pub fn hit<Q: Hash + Eq + ?Sized, K: Borrow<Q>, T>(
        &self,
        key: &mut K,
        narrow: impl FnOnce(&mut K, &P::Split),
        accepts: impl FnOnce(&P::Value, Duration) -> bool,
        replay: impl FnOnce(&P::Value, Duration, Source) -> T,
    ) -> Option<T>
    where
        P::Key: Borrow<Q>,
    {
        // First, since reading the clock waits for earlier loads, which would then not overlap.
        let now = Instant::now();
        let store = self.store.read();
        let mut content = store.get::<Q>((*key).borrow())?;
        if let Content::Split(split) = content {
            narrow(key, split);
            content = store.get::<Q>((*key).borrow())?;
        }
        let Content::Entry(entry) = content else { return None };
        if self.errand().is_some() {
            return None;
        }
        entry.set_read();
        let age = entry.age_at(now);
        let source = if entry.is_due() || entry.ticket < self.outdated_before.load(Relaxed) {
            self.source_in_lull(entry, age)?
        } else if entry.freshness.is_due(age, || self.random.draw()) {
            entry.set_due();
            return None;
        } else {
            Source::Fresh
        };
        accepts(&entry.value, age).then(|| {
            // First, so that the replay is built where it is returned.
            self.observer().count(source.count());
            replay(&entry.value, age, source)
        })
    }

    /// A request from inside a call may be the entry's own refresh, which it must not answer.
    #[cold]
    fn source_in_lull(&self, entry: &Entry<P>, age: Duration) -> Option<Source> {
        (entry.is_in_lull(age) && !Lineage::is_inside_a_call()).then(|| self.source_of(entry, age))
    }

    /// What serving `entry` at `age` amounts to.
    pub(super) fn source_of(&self, entry: &Entry<P>, age: Duration) -> Source {
        match entry.freshness.phase(age) {
            Phase::Fresh if !self.is_outdated(entry) => Source::Fresh,
            Phase::Fresh | Phase::Stale => Source::Stale,
            Phase::Reserve | Phase::Expired => Source::Fallback,
        }
    }
}
