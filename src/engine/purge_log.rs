//! Recent purges by tag. A call's tags are known only when it ends, so it checks them here.

use std::collections::VecDeque;

use super::labels::is_under;
use super::{Label, Ticket};

/// Past this, the oldest purge is forgotten, and the calls older than it are not stored.
const MOST_PURGES: usize = 16_384;
/// A shorter prefix only matches more, so cutting one is safe.
const LONGEST_PREFIX: usize = 256;

#[derive(Default)]
pub(super) struct PurgeLog {
    purges: VecDeque<(Ticket, Box<[u8]>)>,
    forgotten_through: Ticket,
}

impl PurgeLog {
    /// `oldest_flight` is asked now and then, to drop the purges that no open flight predates.
    pub fn record(&mut self, ticket: Ticket, prefix: &[u8], oldest_flight: impl Fn() -> Ticket) {
        self.purges.push_back((ticket, prefix[..prefix.len().min(LONGEST_PREFIX)].into()));
        if self.purges.len().is_multiple_of(64) {
            let needless = self.position_after(oldest_flight());
            let excess = self.purges.len().saturating_sub(MOST_PURGES);
            if let Some((last, _)) = self.purges.drain(..needless.max(excess)).next_back() {
                self.forgotten_through = last;
            }
        }
    }

    /// The first purge after `started` that may cover one of `tags`.
    pub fn first_covering(&self, tags: &[Label], started: Ticket) -> Option<Ticket> {
        if tags.is_empty() {
            return None;
        }
        if started < self.forgotten_through {
            return Some(started);
        }
        self.purges
            .range(self.position_after(started)..)
            .find(|(_, prefix)| is_under(tags, prefix))
            .map(|(ticket, _)| *ticket)
    }

    fn position_after(&self, ticket: Ticket) -> usize {
        self.purges.partition_point(|(purged_at, _)| *purged_at <= ticket)
    }
}
