//! One origin budget for a whole fleet.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures_util::future::BoxFuture;
use redis::AsyncCommands;
use tokio::sync::oneshot;
use tokio::time::{Instant, sleep, timeout};

use super::connection::Connection;
use super::scripts::{CENSUS, QUOTA};
use super::{Client, RedisTier};
use crate::OriginBudgetBuilder;
use crate::origin::{Caps, Quota, QuotaPermit};
use crate::sync::lock;
use crate::tier::TierError;

/// A call that finds the fleet at its cap asks again within this time.
const POLL: Duration = Duration::from_millis(20);

/// A turn is taken no further ahead than this, since it is wasted if the callers leave meanwhile.
const LONGEST_RESERVATION: Duration = Duration::from_millis(100);

impl OriginBudgetBuilder {
    /// Makes `max_concurrent` and `per_second` hold for all the nodes whose budgets have this Redis and
    /// namespace, at the cost of a round trip for each call. Without Redis, each takes an even share.
    ///
    /// Give the budget a namespace that no guard has.
    ///
    /// ```
    /// # use tower_stampede::*;
    /// # fn main() -> Result<(), ConfigError> {
    /// let quota = RedisTier::new("redis://127.0.0.1:6379", "geocoder-quota")?;
    /// let geocoder = OriginBudget::builder().per_second(10).across_fleet(quota).build();
    /// # Ok(()) }
    /// ```
    pub fn across_fleet(mut self, tier: RedisTier) -> Self {
        let tier = RedisTier { counts_nodes: true, ..tier.shards(1) };
        tier.clients();
        let (running, next_turn) = (Arc::new(()), Mutex::new(Instant::now()));
        self.quota = Some(Arc::new(FleetQuota { tier, running, next_turn }));
        self
    }
}

struct FleetQuota {
    tier: RedisTier,
    /// Each of this node's running calls holds a clone.
    running: Arc<()>,
    /// When this node's even share of the rate would allow its next call.
    next_turn: Mutex<Instant>,
}

impl Quota for FleetQuota {
    fn take(&self, caps: Caps, is_nested: bool) -> BoxFuture<'_, Option<QuotaPermit>> {
        let (client, token, began) = (&self.tier.clients()[0], rand::random(), Instant::now());
        Box::pin(async move {
            // It is made first, so that a call that is dropped while it asks leaves nothing behind.
            let (place, released) = oneshot::channel::<()>();
            let (placed, is_placed) = oneshot::channel::<()>();
            if caps.max_concurrent.is_some() {
                tokio::spawn(client.clone().hold_place(token, caps, is_placed, released));
            }
            loop {
                let left = caps.max_wait.saturating_sub(began.elapsed());
                let caps = Caps { max_wait: left.min(LONGEST_RESERVATION), ..caps };
                // A Redis that has just returned knows nothing of the calls that began without it.
                let is_settling = client.is_settling();
                let answer = if is_settling {
                    None
                } else {
                    client.ask_for_turn(&token, caps, is_nested).await.ok()
                };
                if let Some((wait, running)) = self.take_turn(answer, caps, is_nested) {
                    if is_settling {
                        _ = client.ask_for_turn(&token, caps, true).await;
                    }
                    _ = placed.send(());
                    if !wait.is_zero() {
                        sleep(wait).await;
                    }
                    return Some(Box::new((place, running)) as QuotaPermit);
                }
                (!left.is_zero()).then_some(())?;
                sleep(POLL.mul_f64(rand::random())).await;
            }
        })
    }
}

impl FleetQuota {
    /// The wait for a call's turn: as Redis has answered, or else by this node's share. Redis's turns
    /// count against that share too, so that losing Redis causes no burst.
    fn take_turn(
        &self,
        answer: Option<Option<Duration>>,
        caps: Caps,
        is_nested: bool,
    ) -> Option<(Duration, Arc<()>)> {
        let nodes = self.tier.clients()[0].nodes.load(Relaxed).max(1);
        let (mut next_turn, now) = (lock(&self.next_turn), Instant::now());
        let wait = match answer {
            Some(wait) => wait?,
            None => {
                let (wait, running) = (*next_turn - now, Arc::strong_count(&self.running) - 1);
                let has_room =
                    caps.max_concurrent.is_none_or(|most| running < (most / nodes).max(1));
                (is_nested || (has_room && wait <= caps.max_wait)).then_some(wait)?
            }
        };
        *next_turn = now + wait + caps.interval().unwrap_or_default() * nodes as u32;
        Some((if is_nested { Duration::ZERO } else { wait }, self.running.clone()))
    }
}

impl Client {
    /// Gives the wait for the turn, or `None` if there is none to be had yet.
    async fn ask_for_turn(
        &self,
        token: &[u8; 16],
        caps: Caps,
        is_forced: bool,
    ) -> Result<Option<Duration>, TierError> {
        let micros = |time: Duration| u64::try_from(time.as_micros()).unwrap_or(u64::MAX);
        let mut script = QUOTA.key(&self.names.log);
        script.key(&self.names.calls).key(&self.names.pace).arg(&token[..]);
        script.arg(caps.max_concurrent.unwrap_or(0)).arg(caps.interval().map_or(0, micros));
        script.arg(micros(caps.max_wait)).arg(micros(self.lease_time)).arg(u8::from(is_forced));
        Ok(u64::try_from(self.run::<i64>(&script).await?).ok().map(Duration::from_micros))
    }

    /// Renews a running call's place as a lease is renewed, so that a node that dies frees its own.
    async fn hold_place(
        self: Arc<Self>,
        token: [u8; 16],
        caps: Caps,
        is_placed: oneshot::Receiver<()>,
        mut released: oneshot::Receiver<()>,
    ) {
        _ = is_placed.await;
        while timeout(self.lease_time / 4, &mut released).await.is_err() {
            _ = self.ask_for_turn(&token, Caps { per_second: None, ..caps }, true).await;
        }
        let calls = &self.names.calls;
        _ = self
            .over_link(|mut it| async move { it.zrem::<_, _, ()>(calls, &token[..]).await })
            .await;
    }

    /// Counts the nodes by their heartbeats. Subscribers would not do: they all leave as Redis fails,
    /// and some servers miscount them.
    pub(super) async fn count_nodes(&self, connection: &mut Connection) -> redis::RedisResult<()> {
        let mut script = CENSUS.key(&self.names.nodes);
        let count: usize =
            self.in_time(script.arg(&self.node[..]).invoke_async(connection)).await?;
        let least = if self.is_settling() { self.nodes.load(Relaxed) } else { 1 };
        self.nodes.store(count.max(least), Relaxed);
        Ok(())
    }
}
