//! This node's side of the log of purges: what it has seen, and what it has yet to send.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, UNIX_EPOCH};

use redis::{RedisResult, ScriptInvocation};

use super::Client;
use super::connection::Connection;
use super::scripts::{PURGE, SYNC, member, purge_of};
use crate::sync::lock;
use crate::tier::{Purge, Scope, TierError};

/// Purges as the log holds them, each with its number.
type Page = Vec<(u64, Vec<u8>)>;

/// Past this, the purges made without Redis are replayed as one of everything. The log holds no more.
const MOST_UNSENT: usize = 100_000;
const BATCH: usize = 500;

#[derive(Default)]
pub(super) struct Purges {
    /// Every purge up to this number has been applied. Zero before the first contact.
    pub known: u64,
    /// The number of the last purge that this node has sent.
    pub last_sent: u64,
    /// The numbers of the purges by prefix that are in the log.
    prefixes: HashMap<Purge, u64>,
    /// Each with the count of deferrals when it was last made.
    unsent: HashMap<Purge, u64>,
    deferrals: u64,
    /// Whether a call has gone to the origin without Redis.
    pub has_gone_alone: bool,
}

impl Purges {
    /// The last hard and soft purges by prefix that cover any of `paths`.
    pub fn by_prefix(&self, paths: &[Arc<[u8]>]) -> [u64; 2] {
        let mut last = [0; 2];
        for (purge, &number) in self.prefixes.iter().filter(|(it, _)| covers_any(it, paths)) {
            let last = &mut last[usize::from(purge.is_soft)];
            *last = number.max(*last);
        }
        last
    }

    fn note(&mut self, number: u64, purge: &Purge) {
        if let Scope::Prefix(_) = purge.scope {
            self.prefixes.insert(purge.clone(), number);
        }
    }

    fn defer(&mut self, purge: Purge) {
        self.deferrals += 1;
        self.unsent.insert(purge, self.deferrals);
        if self.unsent.len() > MOST_UNSENT {
            self.unsent = HashMap::from([(everything(false), self.deferrals)]);
        }
    }
}

/// Whether `purge` is of a prefix of any of `paths`.
pub(super) fn covers_any(purge: &Purge, paths: &[Arc<[u8]>]) -> bool {
    matches!(&purge.scope, Scope::Prefix(prefix) if paths.iter().any(|path| path.starts_with(prefix)))
}

fn everything(is_soft: bool) -> Purge {
    Purge { scope: Scope::Label(Vec::new()), is_soft }
}

impl Client {
    pub(super) async fn purge(&self, purge: Purge) -> Result<(), TierError> {
        let sent = self.run::<u64>(&self.purge_script([&purge])).await;
        if sent.is_err() {
            lock(&self.purges).defer(purge);
            // The link may have come up again since.
            self.behind.notify_one();
        }
        let (number, mut purges) = (sent?, lock(&self.purges));
        purges.last_sent = purges.last_sent.max(number);
        Ok(())
    }

    /// Whether records must not be read, since they may be ones that this node has purged.
    pub(super) fn has_unsent(&self) -> bool {
        !lock(&self.purges).unsent.is_empty()
    }

    fn purge_script<'a>(
        &self,
        purges: impl IntoIterator<Item = &'a Purge>,
    ) -> ScriptInvocation<'static> {
        let mut script = PURGE.key(&self.names.log);
        script.arg(&self.names.channel).arg(&self.node[..]);
        for purge in purges {
            script.arg(member(purge));
        }
        script
    }

    /// Sends the purges that were made without Redis.
    pub(super) async fn replay(&self, connection: &mut Connection) -> RedisResult<()> {
        loop {
            let (batch, round): (Vec<_>, _) = {
                let purges = lock(&self.purges);
                (purges.unsent.keys().take(BATCH).cloned().collect(), purges.deferrals)
            };
            if batch.is_empty() {
                return Ok(());
            }
            self.in_time(self.purge_script(&batch).invoke_async::<u64>(connection)).await?;
            let mut purges = lock(&self.purges);
            for purge in &batch {
                // A purge that was deferred again while this batch was being sent must be replayed
                // once more.
                if purges.unsent.get(purge).is_some_and(|deferred| *deferred <= round) {
                    purges.unsent.remove(purge);
                }
            }
        }
    }

    /// Takes an announced purge, and returns whether it is the next, or one that was seen before.
    pub(super) fn follow(&self, number: u64, purge: Purge, is_own: bool) -> bool {
        let mut purges = lock(&self.purges);
        if number != purges.known + 1 {
            return number <= purges.known;
        }
        purges.note(number, &purge);
        purges.known = number;
        drop(purges);
        if !is_own {
            self.tell(purge);
        }
        true
    }

    /// Applies every purge in the log that this node has not seen.
    pub(super) async fn catch_up(&self, connection: &mut Connection) -> RedisResult<()> {
        loop {
            let known = lock(&self.purges).known;
            let mut script = SYNC.key(&self.names.log);
            let (time, head, floor, born, through, page): (u64, u64, u64, u64, u64, Page) =
                self.in_time(script.arg(known).invoke_async(connection)).await?;
            *lock(&self.clock) =
                Some((UNIX_EPOCH + Duration::from_micros(time), tokio::time::Instant::now()));

            let page: Vec<_> = page
                .iter()
                .filter_map(|(number, member)| Some((*number, purge_of(member)?)))
                .collect();
            let mut purges = lock(&self.purges);
            page.iter().for_each(|(number, purge)| purges.note(*number, purge));
            purges.prefixes.retain(|_, number| *number > floor);
            purges.known = through;
            let has_entries = known > 0 || purges.has_gone_alone;
            drop(purges);

            if has_entries && known < floor {
                // This node may have missed purges, so it purges all its entries. If the log
                // overflowed, it removes them and refills from the tier. If the log is new, the
                // tier is empty, so it purges softly to avoid a stampede.
                self.tell(everything(floor == born || known == 0));
            }
            page.into_iter().filter(|_| has_entries).for_each(|(_, purge)| self.tell(purge));
            if through == head {
                // Those who were told that they are behind wait for this.
                self.link.send_modify(|_| {});
                return Ok(());
            }
        }
    }

    fn tell(&self, purge: Purge) {
        self.listeners.purge.get().inspect(|listener| listener(purge));
    }
}
