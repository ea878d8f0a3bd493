//! The shared tier on Redis or Valkey.
//!
//! [`link`] keeps the connections and is the circuit breaker; [`purges`] follows the log of
//! invalidations; [`lease`] asks for records and holds leases; [`scripts`] is what runs in Redis. A
//! [`Client`] has all these for one of the [`shards`].

mod address;
mod connection;
mod lease;
mod link;
mod purges;
mod quota;
mod roll_call;
mod scripts;
mod server;
mod shards;

use std::collections::HashMap;
use std::fmt;
use std::sync::atomic::AtomicUsize;
use std::sync::{Arc, Mutex, OnceLock};
use std::time::{Duration, SystemTime};

use futures_util::future::{BoxFuture, join_all, select, try_join_all};
use tokio::sync::{Notify, Semaphore, oneshot, watch};
use tokio::time::Instant;
use tracing::instrument::WithSubscriber;

use self::address::Servers;
use self::link::Link;
use self::purges::Purges;
use self::scripts::Names;
use crate::sync::lock;
use crate::tier::{Answer, Key, Portable, Purge, Query, SharedTier, TierError};
use crate::{Builder, ConfigError};

/// # A fleet on Redis
impl<P: Portable> Builder<P> {
    /// Shares entries, leases and invalidations with every guard that has the same Redis and
    /// `namespace`, so that a whole fleet makes one call. The URL is as for [`RedisTier::new`].
    ///
    /// Give each guard of an application its own namespace. Redis is never a reason for a request
    /// to fail, nor needed to start.
    ///
    /// ```
    /// # use tower_stampede::StampedeGuardLayer;
    /// let guard = StampedeGuardLayer::http().redis("redis://127.0.0.1:6379", "shop-pages").build();
    /// ```
    pub fn redis(mut self, url: impl AsRef<str>, namespace: impl AsRef<str>) -> Self {
        match RedisTier::new(url, namespace) {
            Ok(tier) => return self.shared_tier(tier),
            Err(error) => self.error.get_or_insert(error),
        };
        self
    }
}

/// A [`SharedTier`] on Redis 6.2 or later, or Valkey. [`Builder::redis`] makes one with the defaults.
pub struct RedisTier {
    servers: Servers,
    namespace: String,
    timeout: Duration,
    lease_time: Duration,
    shards: usize,
    counts_nodes: bool,
    listeners: Arc<Listeners>,
    /// A client for each shard, and what ends their links' thread when it is dropped.
    running: OnceLock<(Vec<Arc<Client>>, oneshot::Sender<()>)>,
}

#[derive(Default)]
struct Listeners {
    purge: OnceLock<Box<dyn Fn(Purge) + Send + Sync>>,
    applied: OnceLock<Box<dyn Fn() -> BoxFuture<'static, ()> + Send + Sync>>,
}

/// What one shard's leases and its link's task share.
struct Client {
    names: Names,
    timeout: Duration,
    lease_time: Duration,
    /// Tells this node's purges from others'.
    node: [u8; 16],
    link: watch::Sender<Link>,
    last_answer: Mutex<Instant>,
    counts_nodes: bool,
    /// How many nodes had the namespace when they were last counted.
    nodes: AtomicUsize,
    /// Asks the link's task to read the log now.
    behind: Notify,
    purges: Mutex<Purges>,
    listeners: Arc<Listeners>,
    roll_calls: Mutex<HashMap<[u8; 8], Arc<Semaphore>>>,
    /// The keys whose leases this node waits for.
    awaited: Mutex<HashMap<Key, watch::Sender<()>>>,
    /// A reading of Redis's clock, and when it was taken.
    clock: Mutex<Option<(SystemTime, Instant)>>,
}

impl RedisTier {
    /// Checks the URL and the namespace. It connects later, in the background.
    ///
    /// | servers | URL |
    /// |---|---|
    /// | one | `redis://[USER:PASSWORD@]HOST[:PORT][/DB]` |
    /// | Cluster | the same, with any of its nodes, or several between commas |
    /// | Sentinel | `redis+sentinel://[USER:PASSWORD@]HOST,HOST/SERVICE[/DB][?sentinel_password=...]` |
    ///
    /// `rediss` in place of `redis` uses TLS, with the system's roots or those in `SSL_CERT_FILE`.
    /// The application chooses rustls's provider, as by a dependency on `rustls` with its default
    /// features.
    pub fn new(url: impl AsRef<str>, namespace: impl AsRef<str>) -> Result<Self, ConfigError> {
        let servers =
            Servers::parse(url.as_ref()).map_err(|problem| ConfigError::new("redis", problem))?;
        Self::on(servers, namespace.as_ref())
    }

    /// Connects as a client of the `redis` crate would, such as one from `Client::build_with_tls` with a
    /// private CA or a client certificate. Its server may be a node of a cluster.
    pub fn from_client(
        client: &redis::Client,
        namespace: impl AsRef<str>,
    ) -> Result<Self, ConfigError> {
        Self::on(Servers::of(client), namespace.as_ref())
    }

    fn on(servers: Servers, namespace: &str) -> Result<Self, ConfigError> {
        let namespace = namespace.trim().to_owned();
        if namespace.is_empty() || namespace.contains(['{', '}', '/', '@']) {
            return Err(ConfigError::new(
                "redis",
                "the namespace must be a name, without `{`, `}`, `/` or `@`",
            ));
        }
        let (timeout, lease_time) = (Duration::from_millis(500), Duration::from_secs(2));
        let (listeners, running) = Default::default();
        Ok(Self {
            servers,
            namespace,
            timeout,
            lease_time,
            shards: 1,
            counts_nodes: false,
            listeners,
            running,
        })
    }

    /// How long Redis may answer nothing, after which the node goes on without Redis until it
    /// answers again. From 1 ms to a minute; default 500 ms.
    #[must_use]
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.timeout = timeout.clamp(Duration::from_millis(1), Duration::from_secs(60));
        self
    }

    /// How long the lease of a node that has died holds the others up. A live node renews its own.
    /// From 100 ms to an hour; default 2 s.
    #[must_use]
    pub fn lease_time(mut self, time: Duration) -> Self {
        self.lease_time = time.clamp(Duration::from_millis(100), Duration::from_secs(3600));
        self
    }

    /// Spreads the namespace over this many slots of a cluster, from 1 to 64. Give the number of its
    /// primaries, or a multiple of that to leave room for more.
    ///
    /// Each invalidation goes to every shard. Nodes with another count share nothing with this one, not
    /// even invalidations.
    #[must_use]
    pub fn shards(mut self, count: usize) -> Self {
        self.shards = count.clamp(1, shards::MOST_SHARDS);
        self
    }

    fn client(&self, tag: &str) -> Arc<Client> {
        Arc::new(Client {
            names: Names::new(tag, self.servers.database()),
            timeout: self.timeout,
            lease_time: self.lease_time,
            node: rand::random(),
            link: watch::Sender::new(Link::Starting),
            last_answer: Mutex::new(Instant::now()),
            counts_nodes: self.counts_nodes,
            nodes: AtomicUsize::new(1),
            behind: Notify::new(),
            purges: Mutex::default(),
            listeners: self.listeners.clone(),
            roll_calls: Mutex::default(),
            awaited: Mutex::default(),
            clock: Mutex::default(),
        })
    }

    /// Starts the links. They have a thread and a runtime of their own, since any of the
    /// application's may end or go idle, and the node would then miss purges while it seemed to be
    /// up.
    fn clients(&self) -> &[Arc<Client>] {
        let (clients, _) = self.running.get_or_init(|| {
            let tags = shards::tags(&self.namespace, self.shards);
            let (clients, (stop, stopped)) =
                (Vec::from_iter(tags.iter().map(|tag| self.client(tag))), oneshot::channel());
            let links =
                join_all(clients.iter().map(|it| it.clone().keep_link(self.servers.clone())));
            let links = links.with_current_subscriber();
            let run = move || {
                let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
                runtime.block_on(select(links, stopped));
                std::io::Result::Ok(())
            };
            let report = |error| tracing::error!("the link to Redis cannot start: {error}");
            let thread = std::thread::Builder::new().name("stampede-redis".into());
            _ = thread.spawn(move || run().map_err(report)).map_err(report);
            (clients, stop)
        });
        clients
    }
}

impl SharedTier for RedisTier {
    fn listen(&self, listener: Box<dyn Fn(Purge) + Send + Sync>) {
        _ = self.listeners.purge.set(listener);
        self.clients();
    }

    fn acquire<'a>(&'a self, query: &'a Query) -> BoxFuture<'a, Result<Answer, TierError>> {
        Box::pin(self.clients()[shards::shard_of(&query.base_key, self.shards)].acquire(query))
    }

    /// Every shard is tried, since one that fails must keep the purge for later.
    fn purge(&self, purge: Purge) -> BoxFuture<'_, Result<(), TierError>> {
        let sent = join_all(self.clients().iter().map(|client| client.purge(purge.clone())));
        Box::pin(async { sent.await.into_iter().collect() })
    }

    fn confirm(&self) -> BoxFuture<'_, Result<(), TierError>> {
        Box::pin(async {
            try_join_all(self.clients().iter().map(|it| it.confirm())).await.map(drop)
        })
    }

    fn wait_for_purges_with(&self, applied: Box<dyn Fn() -> BoxFuture<'static, ()> + Send + Sync>) {
        _ = self.listeners.applied.set(applied);
    }

    fn is_available(&self) -> bool {
        let is_up =
            |it: &Arc<Client>| matches!(*it.link.borrow(), Link::Up { .. }) && !it.has_unsent();
        self.running.get().is_some_and(|(clients, _)| clients.iter().all(is_up))
    }

    fn now(&self) -> Option<SystemTime> {
        let (time, read_at) = self.running.get()?.0.iter().find_map(|it| *lock(&it.clock))?;
        Some(time + read_at.elapsed())
    }
}

impl fmt::Debug for RedisTier {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RedisTier").field("namespace", &self.namespace).finish_non_exhaustive()
    }
}
