//! Gathers the calls of several keys into one.
//!
//! Each request that may lead a call holds a sender of its gathering's channel. It sends its key if it
//! does, and drops the sender if it turns out not to. So the batch is whole when the channel closes.

use std::collections::{HashMap, HashSet};
use std::hash::Hash;
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::{BoxFuture, Either};
use tokio::sync::{mpsc, oneshot};
use tokio::time::{Instant, sleep, timeout};

use crate::engine::{BatchMember, BatchTrace, Call, Fill, call_for_batch};
use crate::keyed::expected::Absent;
use crate::keyed::{Error, Keyed};
use crate::origin::Refusal;
use crate::sync::{Mutex, lock};

/// Databases limit a statement's parameters, and a failure should not take too many keys with it.
pub(super) const MOST_KEYS: usize = 1000;
/// Single gets may join a batch until this long passes with no new one, and for `LONGEST_LINGER` at most.
const LINGER: Duration = Duration::from_millis(1);
const LONGEST_LINGER: Duration = Duration::from_millis(20);
/// A batch waits at least this long for its next key, which another node's lease may be holding up.
const PATIENCE: Duration = Duration::from_millis(10);

type Loaded<K, V> = Result<HashMap<K, V>, Error>;
type LoadMany<K, V> = Box<dyn Fn(Vec<K>) -> BoxFuture<'static, Loaded<K, V>> + Send + Sync>;
type Outcome<K, V> = Result<Arc<(Loaded<K, V>, BatchTrace)>, Refusal>;
/// A key, its call, and where the batch's outcome is to go.
type Order<K, V> = (K, BatchMember<Keyed<K, K, V>>, oneshot::Sender<Outcome<K, V>>);

/// The bounds of a cache's keys and values.
pub(super) trait Key: Hash + Eq + Clone + Send + Sync + 'static {}

impl<K: Hash + Eq + Clone + Send + Sync + 'static> Key for K {}

pub(super) struct Batcher<K: Key, V: Send + Sync + 'static> {
    load: LoadMany<K, V>,
    /// The gathering that single gets join, and how many have.
    open: Mutex<Option<(Gathering<K, V>, usize)>>,
}

/// A batch that is being put together.
#[derive(Clone)]
pub(super) struct Gathering<K: Key, V: Send + Sync + 'static> {
    orders: mpsc::UnboundedSender<Order<K, V>>,
    /// The first to send takes it, and starts the batch's task.
    receiver: Arc<Mutex<Option<Orders<K, V>>>>,
    lingers: bool,
    opened: Instant,
}

type Orders<K, V> = mpsc::UnboundedReceiver<Order<K, V>>;

/// A request's place in a gathering, which it gives up if it must wait for another's call.
pub(super) struct Ticket<K: Key, V: Send + Sync + 'static> {
    pub batcher: Arc<Batcher<K, V>>,
    pub gathering: Option<Gathering<K, V>>,
}

impl<K: Key, V: Send + Sync + 'static> Gathering<K, V> {
    pub fn new(lingers: bool) -> Self {
        let (orders, receiver) = mpsc::unbounded_channel();
        Self {
            orders,
            receiver: Arc::new(Mutex::new(Some(receiver))),
            lingers,
            opened: Instant::now(),
        }
    }
}

impl<K: Key, V: Clone + Send + Sync + 'static> Batcher<K, V> {
    pub fn new(load: LoadMany<K, V>) -> Arc<Self> {
        Arc::new(Self { load, open: Mutex::new(None) })
    }

    pub fn open_gathering(&self) -> Gathering<K, V> {
        let mut open = lock(&self.open);
        open.take_if(|(gathering, joined)| *joined == MOST_KEYS || gathering.orders.is_closed());
        let (gathering, joined) = open.get_or_insert_with(|| (Gathering::new(true), 0));
        *joined += 1;
        gathering.clone()
    }

    pub async fn load_alone(self: Arc<Self>, key: K) -> Result<V, Error> {
        answer_in(&(self.load)(vec![key.clone()]).await, &key)
    }

    /// Leaves a gathering open for as long as gets keep coming.
    async fn linger(&self, gathering: Gathering<K, V>) {
        let is_this = |open: &Gathering<K, V>| Arc::ptr_eq(&open.receiver, &gathering.receiver);
        let joined = || lock(&self.open).as_ref().filter(|it| is_this(&it.0)).map(|it| it.1);
        let (began, mut seen) = (Instant::now(), None);
        while began.elapsed() < LONGEST_LINGER
            && let Some(count) = joined().filter(|count| Some(*count) != seen)
        {
            seen = Some(count);
            sleep(LINGER).await;
        }
        lock(&self.open).take_if(|it| is_this(&it.0));
    }

    async fn run(self: Arc<Self>, gathering: Gathering<K, V>, mut receiver: Orders<K, V>) {
        let mut patience = PATIENCE;
        if gathering.lingers {
            self.linger(gathering).await;
        } else {
            // If the tier was slow with the first key, as on a busy node, it may be as slow with the next.
            patience = patience.max(gathering.opened.elapsed());
            drop(gathering);
        }
        let mut orders = Vec::new();
        while let Ok(Some(order)) = timeout(patience, receiver.recv()).await {
            orders.push(order);
        }
        receiver.close();
        while let Some(order) = receiver.recv().await {
            orders.push(order);
        }
        let wanted = orders.into_iter().filter(|(.., reply)| !reply.is_closed());
        let (mut keys, members, mut replies): (Vec<_>, Vec<_>, Vec<_>) = wanted.collect();
        // A purge may have given a key a second flight.
        let mut seen = HashSet::new();
        keys.retain(|key| seen.insert(key.clone()));
        let all_dropped = async {
            for reply in &mut replies {
                reply.closed().await;
            }
        };
        let outcome = tokio::select! {
            biased;
            () = all_dropped => return,
            outcome = async { call_for_batch(&members, || (self.load)(keys)).await } => outcome.map(Arc::new),
        };
        replies.into_iter().for_each(|reply| _ = reply.send(outcome.clone()));
    }
}

impl<K: Key, V: Clone + Send + Sync + 'static> Fill<Keyed<K, K, V>> for Ticket<K, V> {
    type Response = Result<V, Error>;

    const HIDES_TASK_LOCALS: bool = false;

    fn begin_waiting(&mut self) {
        self.gathering = None;
    }

    async fn run(mut self, call: &mut Call<Keyed<K, K, V>, Self::Response>) {
        let (reply, outcome) = oneshot::channel();
        let mut order = (call.key().key.clone(), call.as_batch_member(), reply);
        // A request that has missed its own batch joins the single gets.
        let gathering = loop {
            let gathering = self.gathering.take().unwrap_or_else(|| self.batcher.open_gathering());
            match gathering.orders.send(order) {
                Ok(()) => break gathering,
                Err(unsent) => order = unsent.0,
            }
        };
        // A single get did not choose its company, so it is not left hanging on a stranger's key.
        let outcome = match gathering.lingers {
            true => Either::Left(
                timeout(call.context().settings.fill_timeout, outcome).map(|it| it.ok()?.ok()),
            ),
            false => Either::Right(outcome.map(Result::ok)),
        };
        let receiver = lock(&gathering.receiver).take();
        match receiver {
            Some(receiver) => call.spawn_batch(self.batcher.run(gathering, receiver)),
            None => drop(gathering),
        }
        match call.await_origin(outcome).await {
            Some(Some(Ok(outcome))) => {
                call.inherit(&outcome.1);
                call.finish(answer_in(&outcome.0, &call.key().key));
            }
            Some(Some(Err(refusal))) => call.refuse(refusal),
            // The loader has panicked or hung.
            Some(None) => call.finish(Err(Error::lost())),
            None => {}
        }
    }
}

fn answer_in<K: Key, V: Clone>(loaded: &Loaded<K, V>, key: &K) -> Result<V, Error> {
    loaded.as_ref().map_err(Error::clone)?.get(key).cloned().ok_or_else(|| Error::portable(Absent))
}
