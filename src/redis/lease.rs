//! Asking for a key, waiting for another node's lease, and holding our own.

use std::fmt;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use futures_util::future::{BoxFuture, OptionFuture, join};
use redis::aio::ConnectionLike;
use redis::{ScriptInvocation, Value};
use tokio::sync::{Notify, watch};
use tokio::task::AbortHandle;
use tokio::time::{Instant, timeout};

use super::Client;
use super::connection::Connection;
use super::purges::covers_any;
use super::scripts::{ACQUIRE, Event, RELEASE, RENEW, pack_labels, purge_of};
use crate::sync::lock;
use crate::tier::{Answer, Key, Label, Lease, Query, Record, TierError, Write};

/// The safety net for a wake-up that is lost.
const POLL: Duration = Duration::from_millis(500);
/// How long the waiters of a lease have to read its news.
const NEWS_LIFE: Duration = Duration::from_secs(5);
/// How often a record may be replaced between being named and being read.
const MOST_LOST_RACES: u8 = 8;
const LONGEST_LIFE: Duration = Duration::from_secs(7 * 86_400);

/// A record's version, stamp, time, tags and data.
type Fields = (u64, u64, u64, Vec<u8>, Vec<u8>);

impl Client {
    pub(super) async fn acquire(self: &Arc<Self>, query: &Query) -> Result<Answer, TierError> {
        let answer = self.ask_until_answered(query).await;
        if answer.is_err() {
            lock(&self.purges).has_gone_alone = true;
        }
        answer
    }

    async fn ask_until_answered(self: &Arc<Self>, query: &Query) -> Result<Answer, TierError> {
        let (token, labels) = (rand::random::<[u8; 16]>(), pack_labels(&query.labels));
        let (mut news_after, mut lost_races) = (query.news_after, 0);
        let names = self.names.of(&query.key);
        // Listening starts before Redis is asked, so that a lease that ends just after the answer
        // is not missed.
        let mut wake = Awaited::new(self, query.key);
        loop {
            if self.has_unsent() {
                return Err(TierError::new("purges are waiting to be replayed"));
            }
            let mut link = self.link.subscribe();
            let script = self.acquire_script(query, &names, &token, &labels, news_after);

            // A node with no copy will want the record, so both go in one round trip.
            let wants_record = query.newer_than == 0 && news_after.is_none() && !query.preempt;
            let early = OptionFuture::from(wants_record.then(|| self.read(names[0].as_bytes())));
            let asked = Instant::now();
            let (reply, mut early) = join(self.run_unless_migrating(&script), early).await;
            let reply: Vec<Value> = match reply? {
                Some(reply) => reply,
                // A migrating slot takes one key in a command, so the record is shown to the log.
                None => {
                    let read = self.read(names[0].as_bytes()).await?;
                    let Some((version, stamp, time, tags, _)) = &read else {
                        return Ok(Answer::GoAlone);
                    };
                    let mut script = self.acquire_script(query, &[], &token, &labels, None);
                    script.arg(&names[0]).arg(version).arg(stamp).arg(time).arg(tags);
                    early = Some(Ok(read));
                    self.run(&script).await?
                }
            };
            let [Value::BulkString(kind), Value::Array(unheard), fields @ ..] = &reply[..] else {
                break;
            };
            let covers = |member: &Value| matches!(member, Value::BulkString(it) if purge_of(it).is_some_and(|it| covers_any(&it, &query.paths)));
            match (if unheard.iter().any(covers) { b"behind" } else { &kind[..] }, fields) {
                (
                    b"record",
                    [
                        Value::Int(version),
                        Value::Int(age),
                        Value::Int(outdated),
                        Value::BulkString(name),
                    ],
                ) => {
                    let (version, age) = (*version as u64, Duration::from_micros(*age as u64));
                    let read = match early.filter(|_| name == names[0].as_bytes()) {
                        Some(read) => read,
                        None => self.read(name).await,
                    };
                    match read? {
                        Some((found, .., data)) if found == version => {
                            // The reply may have been on its way for all this time.
                            let (age, is_outdated) = (age + asked.elapsed(), *outdated == 1);
                            return Ok(Answer::Record(Record { version, age, is_outdated, data }));
                        }
                        // It was replaced between the two commands.
                        _ if lost_races < MOST_LOST_RACES => lost_races += 1,
                        _ => break,
                    }
                }
                (b"lease", [Value::Int(version), Value::Int(stamp)]) => {
                    let terms = Terms {
                        client: self.clone(),
                        key: query.key,
                        token,
                        labels,
                        version: *version as u64,
                        stamp: *stamp as u64,
                        granted: Instant::now(),
                        let_go: Notify::new(),
                        news_life: OnceLock::new(),
                    };
                    return Ok(Answer::Lease(Box::new(RedisLease::hold(terms))));
                }
                (b"held", [Value::Int(version), Value::Int(left)]) => {
                    news_after.get_or_insert((*version as u64).saturating_sub(1));
                    _ = timeout(
                        POLL.min(Duration::from_millis(*left as u64 + 1)),
                        wake.receiver.changed(),
                    )
                    .await;
                }
                (b"behind", _) => {
                    self.behind.notify_one();
                    _ = timeout(self.timeout, link.changed()).await;
                }
                (b"alone", _) => return Ok(Answer::GoAlone),
                (b"foreign", _) => return Ok(Answer::Foreign),
                _ => break,
            }
        }
        Err(TierError::new("Redis gave a reply that cannot be read"))
    }

    fn acquire_script(
        &self,
        query: &Query,
        names: &[String],
        token: &[u8],
        labels: &[u8],
        news_after: Option<u64>,
    ) -> ScriptInvocation<'static> {
        let younger_than = u64::try_from(query.younger_than.as_micros()).unwrap_or(u64::MAX);
        let mut script = ACQUIRE.key(&self.names.log);
        script.key(names).arg(token).arg(millis(self.lease_time)).arg(labels);
        script.arg(query.newer_than).arg(younger_than);
        script.arg(news_after.map_or(String::new(), |it| it.to_string()));
        let purges = lock(&self.purges);
        script.arg(purges.known).arg(&purges.by_prefix(&query.paths)[..]);
        script.arg(u8::from(query.preempt)).arg(&self.names.channel).arg(Event::wake(&query.key));
        script
    }

    async fn read(&self, name: &[u8]) -> Result<Option<Fields>, TierError> {
        let mut command = redis::cmd("HMGET");
        command.arg(name).arg(&["version", "stamp", "time", "tags", "data"]);
        // Unlike a query, this gives a refusal as a value: a key of another type is no outage.
        let send = |mut connection: Connection| async move {
            connection.req_packed_command(&command).await
        };
        Ok(redis::from_redis_value(self.over_link(send).await?).ok())
    }
}

fn millis(duration: Duration) -> u64 {
    duration.min(LONGEST_LIFE).as_millis().max(1) as u64
}

/// A wish to be woken when a key's lease ends.
struct Awaited<'a> {
    client: &'a Client,
    key: Key,
    receiver: watch::Receiver<()>,
}

impl<'a> Awaited<'a> {
    fn new(client: &'a Client, key: Key) -> Self {
        Self { client, key, receiver: lock(&client.awaited).entry(key).or_default().subscribe() }
    }
}

impl Drop for Awaited<'_> {
    fn drop(&mut self) {
        let mut awaited = lock(&self.client.awaited);
        if awaited.get(&self.key).is_some_and(|sender| sender.receiver_count() == 1) {
            awaited.remove(&self.key);
        }
    }
}

struct RedisLease {
    /// `None` once it has been released.
    terms: Option<Arc<Terms>>,
    version: u64,
    renewal: AbortHandle,
}

struct Terms {
    client: Arc<Client>,
    key: Key,
    token: [u8; 16],
    labels: Vec<u8>,
    version: u64,
    /// The head of the log when it was granted.
    stamp: u64,
    granted: Instant,
    let_go: Notify,
    /// How long its news is for every node, if it is.
    news_life: OnceLock<Duration>,
}

impl RedisLease {
    fn hold(terms: Terms) -> Self {
        let (version, terms) = (terms.version, Arc::new(terms));
        Self {
            renewal: tokio::spawn(terms.clone().renew()).abort_handle(),
            terms: Some(terms),
            version,
        }
    }
}

impl Terms {
    /// Renews the lease until it is lost.
    async fn renew(self: Arc<Self>) {
        let (lease_time, mut is_open) = (self.client.lease_time, false);
        loop {
            is_open |= timeout(lease_time / 4, self.let_go.notified()).await.is_ok();
            if let Ok(false) = self.set_life(lease_time, is_open).await {
                return;
            }
        }
    }

    /// Returns whether the lease is still this node's.
    async fn set_life(&self, life: Duration, is_open: bool) -> Result<bool, TierError> {
        let names = &self.client.names;
        let mut script = RENEW.key(&names.of(&self.key)[1]);
        script.arg(&self.token[..]).arg(millis(life));
        script.arg(&names.channel).arg(Event::wake(&self.key)).arg(u8::from(is_open));
        self.client.run(&script).await
    }

    async fn release(self: Arc<Self>, tags: Vec<Label>, writes: Vec<Write>) {
        let names = &self.client.names;
        let [record, lease, news] = names.of(&self.key);
        let mut script = RELEASE.key(&names.log);
        script.key(&record).key(lease).key(&news).arg(&self.token[..]);
        script.arg(&names.channel).arg(Event::wake(&self.key)).arg(self.version).arg(self.stamp);
        script.arg(&self.labels).arg(pack_labels(&tags));
        script.arg(self.granted.elapsed().as_micros() as u64);
        let news_life = self.news_life.get().copied();
        script.arg(u8::from(news_life.is_some())).arg(millis(NEWS_LIFE));
        for write in writes {
            match write {
                Write::Keep { key, data, life } => {
                    script.key(&names.of(&key)[0]).arg(millis(life)).arg(data)
                }
                Write::Remove => script.key(&record).arg(0).arg(""),
                Write::News(data) => {
                    script.key(&news).arg(millis(news_life.unwrap_or(NEWS_LIFE))).arg(data)
                }
            };
        }
        // If this fails the lease runs out by itself.
        if let Ok(None) = self.client.run_unless_migrating::<bool>(&script).await {
            _ = self.set_life(Duration::ZERO, true).await;
        }
    }
}

impl Lease for RedisLease {
    fn version(&self) -> u64 {
        self.version
    }

    fn let_go(&self) {
        self.terms.as_ref().inspect(|terms| terms.let_go.notify_one());
    }

    fn keep_news_for(&self, time: Duration) {
        self.terms.as_ref().map(|terms| terms.news_life.set(time));
    }

    fn release(
        mut self: Box<Self>,
        tags: Vec<Label>,
        writes: Vec<Write>,
    ) -> BoxFuture<'static, ()> {
        let release = self.terms.take().map(|terms| terms.release(tags, writes));
        Box::pin(async { _ = OptionFuture::from(release).await })
    }
}

impl Drop for RedisLease {
    fn drop(&mut self) {
        self.renewal.abort();
        if let (Some(terms), Ok(runtime)) =
            (self.terms.take(), tokio::runtime::Handle::try_current())
        {
            runtime.spawn(terms.release(Vec::new(), Vec::new()));
        }
    }
}

impl fmt::Debug for RedisLease {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RedisLease").field("version", &self.version).finish_non_exhaustive()
    }
}
