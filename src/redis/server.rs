//! Finds out whether a server can do the tier's work.

use redis::aio::MultiplexedConnection;
use redis::{InfoDict, RedisResult};

use super::Client;
use super::connection::is_migrating;
use super::scripts::CHECK;

impl Client {
    /// Fails with the name of a command that the server lacks, or that its ACL forbids.
    pub(super) async fn check_server(
        &self,
        connection: &mut MultiplexedConnection,
    ) -> RedisResult<()> {
        // This comes first, since a cluster answers it with the place of the namespace.
        let mut script = CHECK.key(&self.names.log);
        script.key(&self.names.scratch).arg(&self.names.channel);
        let checked = self.in_time(script.invoke_async::<()>(connection)).await;
        checked.or_else(|error| if is_migrating(&error) { Ok(()) } else { Err(error) })?;

        // A server may keep its settings to itself, which does no harm.
        let memory = redis::cmd("INFO").arg("memory").clone();
        if let Ok(memory) = self.in_time(memory.query_async::<InfoDict>(connection)).await
            && memory.get::<u64>("maxmemory") > Some(0)
            && let Some(policy) = memory.get::<String>("maxmemory_policy")
            && (policy.ends_with("-random") || policy.ends_with("-ttl"))
        {
            tracing::warn!(
                "Redis's `maxmemory-policy` is `{policy}`, which when it is full evicts the log of \
                 invalidations, and so voids every shared entry; choose an LRU or LFU policy"
            );
        }
        Ok(())
    }
}
