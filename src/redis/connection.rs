//! A connection that follows a cluster's redirects, so that a slot can move while it is in use.
//!
//! The `redis` crate's own cluster client hides which server it is on and when it reconnects. A link
//! must know both, to keep its subscription beside the log and to catch up after a gap.

use std::sync::{Arc, OnceLock};

use redis::aio::{ConnectionLike, MultiplexedConnection};
use redis::{
    Cmd, ErrorKind, Pipeline, RedisError, RedisFuture, RedisResult, ServerErrorKind, Value,
};
use tokio::sync::Mutex;

use super::address::Servers;
use super::scripts;

#[derive(Clone)]
pub(super) struct Connection {
    primary: MultiplexedConnection,
    detour: Arc<Detour>,
}

struct Detour {
    servers: Servers,
    /// The server that the primary last pointed at.
    target: Mutex<Option<(String, MultiplexedConnection)>>,
    moved: OnceLock<RedisError>,
}

impl Connection {
    pub fn new(primary: MultiplexedConnection, servers: Servers) -> Self {
        let (target, moved) = Default::default();
        Self { primary, detour: Arc::new(Detour { servers, target, moved }) }
    }

    /// Fails with the redirect, once the slot has left the primary for good.
    pub fn check_is_home(&self) -> RedisResult<()> {
        self.detour.moved.get().cloned().map_or(Ok(()), Err)
    }

    async fn send(&mut self, command: &Cmd) -> RedisResult<Value> {
        let reply = self.primary.send_packed_command(command).await?;
        let Value::ServerError(error) = &reply else { return Ok(reply) };
        let error = RedisError::from(error.clone());
        let Some((address, _)) = error.redirect_node() else { return Ok(reply) };
        if has_moved(&error) {
            _ = self.detour.moved.set(error.clone());
        }
        let mut asking = redis::pipe();
        asking.cmd("ASKING").add_command(command.clone());
        let mut target = self.detour.connect(address).await?;
        Ok(target.send_packed_commands(&asking, 0, 2).await?.pop().unwrap_or(Value::Nil))
    }
}

impl Detour {
    async fn connect(&self, address: &str) -> RedisResult<MultiplexedConnection> {
        let mut target = self.target.lock().await;
        if let Some((_, connection)) = target.as_ref().filter(|(known, _)| known == address) {
            return Ok(connection.clone());
        }
        let mut connection = self.servers.connect_to(address).await?;
        // The library would load a missing script on the primary.
        for script in scripts::all() {
            script.load_async(&mut connection).await?;
        }
        *target = Some((address.to_owned(), connection.clone()));
        Ok(connection)
    }
}

impl ConnectionLike for Connection {
    fn req_packed_command<'a>(&'a mut self, command: &'a Cmd) -> RedisFuture<'a, Value> {
        Box::pin(self.send(command))
    }

    fn req_packed_commands<'a>(
        &'a mut self,
        pipeline: &'a Pipeline,
        offset: usize,
        count: usize,
    ) -> RedisFuture<'a, Vec<Value>> {
        self.primary.req_packed_commands(pipeline, offset, count)
    }

    fn get_db(&self) -> i64 {
        self.primary.get_db()
    }
}

/// Whether the slot is on its way to another server, and so refuses a command with several keys.
pub(super) fn is_migrating(error: &RedisError) -> bool {
    matches!(error.kind(), ErrorKind::Server(ServerErrorKind::Ask | ServerErrorKind::TryAgain))
}

pub(super) fn has_moved(error: &RedisError) -> bool {
    error.kind() == ErrorKind::Server(ServerErrorKind::Moved)
}
