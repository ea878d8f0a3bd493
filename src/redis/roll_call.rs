//! Asks every node whether it has applied the purges so far.
//!
//! The question names the last of them, and Redis says how many nodes it went to. Each answers on the
//! asker's own channel.

use std::sync::Arc;

use futures_util::future::OptionFuture;
use redis::{AsyncCommands, RedisResult};
use tokio::sync::Semaphore;
use tokio::time::timeout;

use super::Client;
use super::connection::Connection;
use super::scripts::Event;
use crate::sync::lock;
use crate::tier::TierError;

/// A question that is waiting for its answers, each of which adds a permit.
struct RollCall<'a> {
    client: &'a Client,
    id: [u8; 8],
}

impl Client {
    pub(super) async fn confirm(&self) -> Result<(), TierError> {
        self.until_settled().await;
        let number = lock(&self.purges).last_sent;
        let (call, answers) =
            (RollCall { client: self, id: rand::random() }, Arc::new(Semaphore::new(0)));
        lock(&self.roll_calls).insert(call.id, answers.clone());
        let nodes = self
            .publish(&self.names.channel, Event::roll_call(&self.node, &call.id, number))
            .await?;
        // That count includes monitors that listen by a pattern, and this one does not.
        let nodes = self.over_link(|it| self.listening(it)).await?.min(nodes.into()) as u32;
        answers.acquire_many(nodes).await.map(drop).map_err(TierError::new)
    }

    /// Answers once the purges up to `number` are through.
    pub(super) fn answer_roll_call(self: &Arc<Self>, asker: &[u8; 16], id: &[u8; 8], number: u64) {
        let (client, channel, answer) =
            (self.clone(), self.names.channel_of(asker), Event::present(id));
        tokio::spawn(async move {
            // In a cluster, the question may overtake a purge that was published on another server.
            let mut link = client.link.subscribe();
            while lock(&client.purges).known < number {
                client.behind.notify_one();
                timeout(4 * client.timeout, link.changed()).await.ok()?.ok()?;
            }
            OptionFuture::from(client.listeners.applied.get().map(|applied| applied())).await;
            client.publish(&channel, answer).await.ok()
        });
    }

    pub(super) fn count_present(&self, id: &[u8; 8]) {
        lock(&self.roll_calls).get(id).inspect(|answers| answers.add_permits(1));
    }

    /// How many nodes have the namespace's channel open.
    async fn listening(&self, mut connection: Connection) -> RedisResult<u64> {
        let ask = redis::cmd("PUBSUB").arg("NUMSUB").arg(&self.names.channel).clone();
        let counts: Vec<(String, u64)> = ask.query_async(&mut connection).await?;
        Ok(counts.first().map_or(0, |(_, count)| *count))
    }

    /// Gives the number of nodes that the message went to.
    async fn publish(&self, channel: &str, message: Vec<u8>) -> Result<u32, TierError> {
        self.over_link(|mut connection| async move { connection.publish(channel, message).await })
            .await
    }
}

impl Drop for RollCall<'_> {
    fn drop(&mut self) {
        lock(&self.client.roll_calls).remove(&self.id);
    }
}
