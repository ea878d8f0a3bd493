//! One origin budget for a whole fleet.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use futures_util::future::BoxFuture;
use redis::AsyncCommands;
use redis::aio::MultiplexedConnection;
use tokio::sync::oneshot;
use tokio::time::{Instant, sleep, timeout};

use super::scripts::QUOTA;
use super::{Client, RedisTier};
use crate::OriginBudgetBuilder;
use crate::origin::{Caps, Quota, Turn};
use crate::tier::{SharedTier, TierError};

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
        self.quota = Some(Arc::new(tier));
        self
    }
}

impl Quota for RedisTier {
    fn take(&self, caps: Caps, is_nested: bool) -> BoxFuture<'_, Turn> {
        let (client, token, began) = (&self.clients()[0], rand::random(), Instant::now());
        Box::pin(async move {
            // It is made first, so that a call that is dropped while it asks leaves nothing behind.
            let (permit, released) = oneshot::channel::<()>();
            let (placed, is_placed) = oneshot::channel::<()>();
            if caps.max_concurrent.is_some() {
                tokio::spawn(client.clone().hold_place(token, caps, is_placed, released));
            }
            while let Some(left) = caps.max_wait.checked_sub(began.elapsed()) {
                let caps = Caps { max_wait: left.min(LONGEST_RESERVATION), ..caps };
                let Ok(wait) = client.ask_for_turn(&token, caps, is_nested).await else {
                    return Turn::Unknown;
                };
                if let Ok(wait) = u64::try_from(wait) {
                    _ = placed.send(());
                    if wait > 0 {
                        sleep(Duration::from_micros(wait)).await;
                    }
                    return Turn::Granted(Box::new(permit));
                }
                sleep(POLL.mul_f64(rand::random())).await;
            }
            Turn::TooLate
        })
    }

    fn divisor(&self) -> usize {
        if self.is_available() { 1 } else { self.clients()[0].nodes.load(Relaxed).max(1) }
    }
}

impl Client {
    async fn ask_for_turn(
        &self,
        token: &[u8; 16],
        caps: Caps,
        is_forced: bool,
    ) -> Result<i64, TierError> {
        let micros = |time: Duration| u64::try_from(time.as_micros()).unwrap_or(u64::MAX);
        let mut script = QUOTA.key(&self.names.log);
        script.key(&self.names.calls).key(&self.names.pace).arg(&token[..]);
        script.arg(caps.max_concurrent.unwrap_or(0)).arg(caps.interval().map_or(0, micros));
        script.arg(micros(caps.max_wait)).arg(micros(self.lease_time)).arg(u8::from(is_forced));
        self.run(&script).await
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

    /// Notes how many nodes listen. The count falls by one at a time, since as Redis fails they all leave.
    pub(super) async fn count_nodes(
        &self,
        connection: &mut MultiplexedConnection,
    ) -> redis::RedisResult<()> {
        let count = self.in_time(self.listening(connection.clone())).await?;
        self.nodes.store(count.max(self.nodes.load(Relaxed).saturating_sub(1)), Relaxed);
        Ok(())
    }
}
