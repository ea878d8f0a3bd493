//! The connections to Redis, and the circuit breaker around them.
//!
//! Any operation that fails or passes its deadline takes the link down. Others then fail at once,
//! until a task has reconnected and caught up with the log.

use std::convert::Infallible;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use redis::{
    AsyncConnectionConfig, FromRedisValue, PushInfo, PushKind, RedisError, RedisResult,
    ScriptInvocation, Value,
};
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep, sleep_until, timeout, timeout_at};

use super::Client;
use super::address::Servers;
use super::connection::{Connection, has_moved, is_migrating};
use super::scripts::Event;
use crate::origin::Backoff;
use crate::sync::lock;
use crate::tier::TierError;

/// How often the log is read, in case a message was lost.
const HEARTBEAT: Duration = Duration::from_secs(1);
const RECONNECT: Backoff =
    Backoff { first: Duration::from_millis(50), longest: Duration::from_secs(1) };

/// After a slot has moved or Redis has returned, every node has followed within this time.
const SETTLING: Duration = Duration::from_millis(1500);

pub(super) enum Link {
    /// The first attempt is under way, and is worth a short wait: it is what makes a node start warm.
    Starting,
    Up {
        connection: Connection,
        session: u64,
        /// Until then, other nodes may still be on their way to this server.
        settled_at: Instant,
    },
    Down(String),
}

impl Client {
    /// Runs a script, within the deadline.
    pub(super) async fn run<T: FromRedisValue>(
        &self,
        script: &ScriptInvocation<'_>,
    ) -> Result<T, TierError> {
        let reply = self.run_unless_migrating(script).await?;
        reply.ok_or_else(|| TierError::new("the namespace's slot is being migrated"))
    }

    /// As [`run`](Self::run), but gives `None` if the script's slot is being migrated.
    pub(super) async fn run_unless_migrating<T: FromRedisValue>(
        &self,
        script: &ScriptInvocation<'_>,
    ) -> Result<Option<T>, TierError> {
        self.over_link(|mut connection| async move {
            match script.invoke_async(&mut connection).await {
                Err(error) if is_migrating(&error) => Ok(None),
                reply => reply.map(Some),
            }
        })
        .await
    }

    /// Takes the link down if `operation` fails or is late.
    pub(super) async fn over_link<T, F: Future<Output = RedisResult<T>>>(
        &self,
        operation: impl FnOnce(Connection) -> F,
    ) -> Result<T, TierError> {
        let deadline = Instant::now() + self.timeout;
        if matches!(*self.link.borrow(), Link::Starting) {
            let mut link = self.link.subscribe();
            _ = timeout_at(deadline, link.wait_for(|link| !matches!(link, Link::Starting))).await;
        }
        let (connection, used) = match &*self.link.borrow() {
            Link::Up { connection, session, .. } => (connection.clone(), *session),
            Link::Down(problem) => {
                return Err(TierError::new(format!("Redis is unavailable: {problem}")));
            }
            Link::Starting => return Err(TierError::new("Redis has not answered yet")),
        };
        self.unless_silent(self.timeout, operation(connection)).await.map_err(|error| {
            self.take_down(Some(used), &error);
            TierError::new(format!("Redis is unavailable: {error}"))
        })
    }

    /// Whether this node has come back to Redis so lately that others may not have.
    pub(super) fn is_settling(&self) -> bool {
        matches!(*self.link.borrow(), Link::Up { settled_at, .. } if Instant::now() < settled_at)
    }

    /// Resolves once all live nodes are on this node's server, or the link is down.
    pub(super) async fn until_settled(&self) {
        let has_moved = |link: &Link| matches!(link, Link::Up { connection, .. } if connection.check_is_home().is_err());
        let mut link = self.link.subscribe();
        if has_moved(&link.borrow()) {
            self.behind.notify_one();
        }
        let settled_at = match link.wait_for(|link| !has_moved(link)).await.as_deref() {
            Ok(Link::Up { settled_at, .. }) if Instant::now() < *settled_at => *settled_at,
            _ => return,
        };
        sleep_until(settled_at).await;
    }

    /// For the link's own operations. They get longer, since a busy application may be slow to note the
    /// answers that they wait behind.
    pub(super) fn in_time<T>(
        &self,
        operation: impl Future<Output = RedisResult<T>>,
    ) -> impl Future<Output = RedisResult<T>> {
        self.unless_silent(4 * self.timeout, operation)
    }

    /// An operation is late only if no other has had its answer meanwhile, since the time that it
    /// spends behind them in this node's own queue is not Redis's.
    async fn unless_silent<T>(
        &self,
        patience: Duration,
        operation: impl Future<Output = RedisResult<T>>,
    ) -> RedisResult<T> {
        let late = || {
            std::io::Error::new(std::io::ErrorKind::TimedOut, format!("no answer in {patience:?}"))
        };
        let (mut operation, mut quiet_since) = (pin!(operation), Instant::now());
        loop {
            if let Ok(answer) = timeout_at(quiet_since + patience, &mut operation).await {
                *lock(&self.last_answer) = Instant::now();
                return answer;
            }
            let last_answer = *lock(&self.last_answer);
            if std::mem::replace(&mut quiet_since, last_answer) >= last_answer {
                return Err(late().into());
            }
        }
    }

    /// `blamed` is the session in which it went wrong, so that a late failure spares the next one.
    fn take_down(&self, blamed: Option<u64>, error: &RedisError) {
        self.link.send_if_modified(|link| {
            let applies = match link {
                Link::Up { session, .. } => blamed.is_none_or(|blamed| blamed == *session),
                Link::Starting => true,
                Link::Down(_) => false,
            };
            if applies {
                tracing::warn!("going on without Redis: {error}");
                *link = Link::Down(error.to_string());
            }
            applies
        });
    }

    /// Keeps the link up, for as long as the tier lives.
    pub(super) async fn keep_link(self: Arc<Self>, mut servers: Servers) {
        let (mut failures, mut tried) = (0, 0);
        for session in 0.. {
            let began = Instant::now();
            let Err(error) = self.session(&mut servers, session).await;
            let redirect = error.redirect_node().map(|(address, _)| address);
            servers.pass_over(redirect);
            if began.elapsed() > HEARTBEAT + 2 * self.timeout {
                (failures, tried) = (0, 0);
            }
            // Each server, and a redirect from each, is tried before any pause.
            tried += if redirect.is_some() { 1 } else { 2 };
            let has_tried_all = tried >= 2 * servers.count() + usize::from(redirect.is_some());
            // The old connection follows a slot that has moved, until the next session replaces it.
            if has_tried_all
                || !(has_moved(&error) || matches!(*self.link.borrow(), Link::Starting))
            {
                self.take_down(None, &error);
            }
            // This wakes the calls that wait for another node's lease. If the link is down, they go
            // on without Redis.
            lock(&self.awaited).values().for_each(|waiters| waiters.send_replace(()));
            if has_tried_all {
                (failures, tried) = (failures + 1, 0);
                sleep(RECONNECT.pause(failures, rand::random())).await;
            }
        }
    }

    async fn session(
        self: &Arc<Self>,
        servers: &mut Servers,
        session: u64,
    ) -> RedisResult<Infallible> {
        // The subscription has its own connection, since large replies would overrun a subscriber's
        // output limit.
        let (push_sender, mut pushes) = mpsc::unbounded_channel();
        let open = async {
            let primary = servers.candidate().await?;
            let subscriber = servers.connect(
                primary.clone(),
                AsyncConnectionConfig::new().set_push_sender(push_sender),
            );
            let (commands, mut subscriber) = tokio::try_join!(
                servers.connect(primary, AsyncConnectionConfig::new()),
                subscriber
            )?;
            subscriber.subscribe(self.names.channel_of(&self.node)).await?;
            subscriber.subscribe(&self.names.channel).await?;
            RedisResult::Ok((commands, subscriber))
        };
        // Connecting takes several round trips.
        let opened = timeout(4 * self.timeout, open).await;
        let (mut commands, mut subscriber) = opened.map_err(std::io::Error::from)??;
        self.check_server(&mut commands).await?;
        _ = timeout(self.timeout, servers.explore(&mut commands)).await;
        let mut commands = Connection::new(commands, servers.clone());
        self.catch_up(&mut commands).await?;
        let mut link = self.link.subscribe();
        // New purges go straight to Redis from here on, so the replay ends however many are made.
        let is_first = matches!(*link.borrow(), Link::Starting);
        let settled_at = Instant::now() + if is_first { Duration::ZERO } else { SETTLING };
        self.link.send_replace(Link::Up { connection: commands.clone(), session, settled_at });
        self.replay(&mut commands).await?;
        tracing::info!("connected to Redis");

        let mut next_beat = Instant::now() + HEARTBEAT;
        loop {
            commands.check_is_home()?;
            if self.counts_nodes {
                self.count_nodes(&mut commands).await?;
            }
            tokio::select! {
                push = pushes.recv() => {
                    if self.receive(push)? {
                        continue;
                    }
                }
                () = self.behind.notified() => {}
                () = sleep_until(next_beat) => self.unless_silent(self.timeout, redis::cmd("PING").exec_async(&mut subscriber)).await?,
                _ = async { link.wait_for(|link| matches!(link, Link::Down(_))).await.is_ok() } => {
                    return Err((redis::ErrorKind::Io, "an operation failed").into());
                }
            }
            self.catch_up(&mut commands).await?;
            self.replay(&mut commands).await?;
            next_beat = Instant::now() + HEARTBEAT;
        }
    }

    /// Acts on a message, and returns whether none has been missed before it.
    fn receive(self: &Arc<Self>, push: Option<PushInfo>) -> RedisResult<bool> {
        let push = push.filter(|push| push.kind != PushKind::Disconnection);
        let push = push.ok_or((redis::ErrorKind::Io, "the subscription was lost"))?;
        let [_, Value::BulkString(message)] = &push.data[..] else { return Ok(true) };
        match Event::parse(message) {
            Some(Event::Purged { node, number, purge }) => {
                return Ok(self.follow(number, purge, *node == self.node));
            }
            Some(Event::Wake(key)) => {
                _ = lock(&self.awaited).get(&key).map(|waiters| waiters.send_replace(()))
            }
            Some(Event::RollCall { asker, id, number }) => self.answer_roll_call(asker, id, number),
            Some(Event::Present(id)) => self.count_present(id),
            None => {}
        }
        Ok(true)
    }
}
