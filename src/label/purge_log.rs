//! A shard's recent purges by tag. A call's tags are known only when it ends, so it checks them here.

use std::collections::VecDeque;

use super::{Label, Sequence, Severity};

/// Past this, the oldest purge is forgotten, and the calls older than it are not stored.
const MOST_PURGES: usize = 65_536;
/// A shorter label only covers more, so cutting one is safe.
const LONGEST_LABEL: usize = 256;

#[derive(Default)]
pub(crate) struct PurgeLog {
    purges: VecDeque<(Sequence, Label, Severity)>,
    forgotten_through: Sequence,
}

impl PurgeLog {
    /// `oldest_flight` is asked now and then, to drop the purges that no open flight predates.
    pub fn record(
        &mut self,
        at: Sequence,
        label: &Label,
        severity: Severity,
        oldest_flight: impl Fn() -> Sequence,
    ) {
        let cut = label.bytes.get(..LONGEST_LABEL).map(|bytes| Label::new(label.kind, bytes));
        self.purges.push_back((at, cut.unwrap_or_else(|| label.clone()), severity));
        if self.purges.len().is_multiple_of(64) {
            let needless = self.position_after(oldest_flight());
            let excess = self.purges.len().saturating_sub(MOST_PURGES);
            if let Some((last, ..)) = self.purges.drain(..needless.max(excess)).next_back() {
                self.forgotten_through = last;
            }
        }
    }

    /// The first purge of this severity after `started` that may cover one of `tags`.
    pub fn first_covering(
        &self,
        tags: &[Label],
        started: Sequence,
        severity: Severity,
    ) -> Option<Sequence> {
        tags.first()?;
        if started < self.forgotten_through {
            return Some(started);
        }
        let mut later = self.purges.range(self.position_after(started)..);
        later.find(|(_, label, it)| *it == severity && label.covers_any(tags)).map(|(at, ..)| *at)
    }

    fn position_after(&self, sequence: Sequence) -> usize {
        self.purges.partition_point(|(at, ..)| *at <= sequence)
    }
}

#[cfg(test)]
mod tests {
    use super::Severity::*;
    use super::*;

    #[test]
    fn a_call_meets_the_purges_after_it_or_assumes_the_worst() {
        let (mut log, tea) = (PurgeLog::default(), [Label::tag("tea")]);
        log.record(5, &tea[0], Remove, || 1);
        assert_eq!(log.first_covering(&tea, 4, Outdate), None);
        assert_eq!(
            [4, 6].map(|started| log.first_covering(&tea, started, Remove)),
            [Some(5), None]
        );
        (10..70_000).for_each(|at| log.record(at, &Label::tag("team"), Remove, || 1));
        assert_eq!(
            [6, 9_000].map(|started| log.first_covering(&tea, started, Remove)),
            [Some(6), None]
        );
        assert_eq!(log.first_covering(&[], 6, Remove), None);
    }
}
