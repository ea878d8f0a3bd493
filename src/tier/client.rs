//! Speaks to a [`SharedTier`] in a protocol's own types.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use futures_util::FutureExt;
use futures_util::future::{BoxFuture, join_all};
use tokio::runtime::Handle;
use tokio::sync::watch;

use super::interface::{
    self, Answer, Key, Lease, Purge, Query, Record, Scope, SharedTier, TierError, Write,
};
use crate::freshness::{Freshness, Lifetimes};
use crate::label::{Label, LabelKind, Purging, Selector, Severity};
use crate::observe::{Count, Observer, Reason};
use crate::protocol::Protocol;
use crate::sync::{Mutex, lock};

pub(crate) type LabelDigest = Box<dyn Fn(&Label) -> Label + Send + Sync>;

type SentPurge = BoxFuture<'static, Result<(), TierError>>;

/// After this many unreadable records in a row, a flight goes on without the tier.
const MOST_UNREADABLE: usize = 3;

/// Stands for the key rules, the service and the exact key that a record was made under.
pub(super) type Maker = [u8; 16];

/// Turns a protocol's keys and results into a tier's digests and bytes, and back.
pub(super) trait Format<P>: Send + Sync {
    /// `None` if the key cannot be encoded, and so is never shared.
    fn key_digest(&self, key: &P::Key) -> Option<Key>
    where
        P: Protocol;

    /// What a purge of the key finds its entries by.
    fn key_labels(&self, key: &P::Key) -> Vec<interface::Label>
    where
        P: Protocol;

    fn label_digest(&self, label: &Label) -> interface::Label;

    fn digest(&self, label: &Label) -> Label {
        Label::new(LabelKind::Digest, self.label_digest(label))
    }

    fn maker(&self, protocol: &P, key: &P::Key) -> Maker
    where
        P: Protocol;

    /// `None` if the record is corrupt, foreign, of a newer version or made under other rules.
    fn read(&self, question: &Question<P>, key: &Key, record: &Record) -> Option<TierReply<P>>
    where
        P: Protocol;

    /// The tags and writes that tell `news` of `key`, which is `base_key` or a variant of it.
    fn write(
        &self,
        key: Key,
        base_key: Key,
        maker: Maker,
        news: News<P>,
    ) -> Option<(Vec<interface::Label>, Vec<Write>)>
    where
        P: Protocol;
}

pub(crate) struct TierClient<P> {
    pub(super) tier: Arc<dyn SharedTier>,
    pub(super) format: Arc<dyn Format<P>>,
}

/// What a flight wants of the tier.
pub(crate) struct Question<'a, P: Protocol> {
    pub protocol: &'a P,
    pub key: &'a P::Key,
    /// The key that `key` is a variant of, or else the same.
    pub base_key: &'a P::Key,
    pub labels: &'a [Label],
    pub lifetimes: &'a Lifetimes,
    /// The version and age of the entry that is no longer good enough.
    pub previous: Option<(u64, Duration)>,
    /// The version of the last error that the flight has heard of.
    pub errors_heard: Option<u64>,
}

pub(crate) enum TierReply<P: Protocol> {
    /// There is no lease if the tier is down, or if its holder has let its waiters go.
    CallOrigin(Option<TierLease<P>>),
    Entry(FetchedEntry<P>),
    Variants(P::VariantRule),
    Unshareable(Reason),
    /// Another node's call went wrong, and one more may be made.
    Error {
        version: u64,
    },
    /// The fleet's last try has failed.
    Failure(P::Failure),
}

pub(crate) struct FetchedEntry<P: Protocol> {
    pub value: P::Value,
    pub freshness: Freshness,
    pub tags: Vec<Label>,
    /// `None` if the value is only for those who waited for it.
    pub heap_size: Option<usize>,
    pub version: u64,
    pub is_soft_purged: bool,
}

/// What the holder of a lease tells the other nodes.
pub(crate) enum News<'a, P: Protocol> {
    Entry(SharedEntry<'a, P>),
    Unshareable(Reason),
    Error,
    Failure(&'a P::Failure),
}

pub(crate) struct SharedEntry<'a, P: Protocol> {
    pub key: &'a P::Key,
    pub value: &'a P::Value,
    pub variant_rule: Option<&'a P::VariantRule>,
    pub tags: &'a [Label],
    pub freshness: Freshness,
    pub age: Duration,
}

/// The fleet's lease on a key. Dropping it releases it, with nothing to tell.
pub(crate) struct TierLease<P: Protocol> {
    lease: Box<dyn Lease>,
    format: Arc<dyn Format<P>>,
    key: Key,
    base_key: Key,
    maker: Maker,
}

impl<P: Protocol> TierClient<P> {
    /// Has `apply` called for each purge that another node makes. It gives what is left of that to do.
    pub fn on_purge(
        &self,
        apply: impl Fn(Selector<P::Key>, Severity) -> Option<Purging> + Send + Sync + 'static,
    ) {
        // Each closes when its purge is through.
        let unfinished = Arc::<Mutex<Vec<watch::Receiver<()>>>>::default();
        let so_far = unfinished.clone();
        self.tier.wait_for_purges_with(Box::new(move || {
            let ends = lock(&so_far).clone().into_iter().map(async |mut it| it.changed().await);
            join_all(ends).map(drop).boxed()
        }));
        self.tier.listen(Box::new(move |purge| {
            let severity = if purge.is_soft { Severity::Outdate } else { Severity::Remove };
            if let Some(rest) = apply(selector_of(&purge.scope), severity)
                && let Ok(runtime) = Handle::try_current()
            {
                let ((running, end), mut unfinished) = (watch::channel(()), lock(&unfinished));
                unfinished.retain(|it| it.has_changed().is_ok());
                unfinished.push(end);
                runtime.spawn(rest.map(move |_| drop(running)));
            }
        }));
    }

    pub fn confirm(&self) -> BoxFuture<'_, Result<(), TierError>> {
        self.tier.confirm()
    }

    /// The form of a label that is the same on every node.
    pub fn digest(&self, label: &Label) -> Label {
        self.format.digest(label)
    }

    /// [`digest`](Self::digest), for what must not keep the tier alive.
    pub fn label_digest(&self) -> LabelDigest {
        let format = self.format.clone();
        Box::new(move |label| format.digest(label))
    }

    /// Adds the labels by which other nodes' purges find an entry: its own, and those of `keys`.
    pub fn add_digests<'a>(&self, keys: impl Iterator<Item = &'a P::Key>, labels: &mut Vec<Label>) {
        let of_keys = keys
            .flat_map(|key| self.format.key_labels(key))
            .map(|it| Label::new(LabelKind::Digest, it));
        let digests: Vec<_> =
            labels.iter().map(|label| self.digest(label)).chain(of_keys).collect();
        labels.extend(digests);
    }

    /// Resolves once there is a result or a lease for the key, waiting for another node if need be.
    pub async fn ask(&self, question: Question<'_, P>, observer: &Observer) -> TierReply<P> {
        let Some(mut query) = self.query(&question) else {
            return TierReply::CallOrigin(None);
        };
        match question.previous {
            // An entry that was filled without the tier has no version to compare.
            Some((0, age)) => query.younger_than = age,
            Some((version, _)) => query.newer_than = version,
            None => {}
        }
        for _ in 0..MOST_UNREADABLE {
            match self.tier.acquire(&query).await {
                Ok(Answer::Lease(lease)) => {
                    return TierReply::CallOrigin(Some(self.hold(lease, &question, &query)));
                }
                Ok(Answer::Record(record)) => {
                    match self.format.read(&question, &query.key, &record) {
                        Some(reply) => return reply,
                        None => query.newer_than = query.newer_than.max(record.version),
                    }
                }
                Ok(Answer::Foreign) => {}
                Ok(Answer::GoAlone) | Err(_) => break,
            }
            observer.count(Count::UnreadableRecord);
        }
        TierReply::CallOrigin(None)
    }

    /// Voids other nodes' entries and leases for the base key, and takes the lease on the key.
    pub async fn preempt(&self, question: Question<'_, P>) -> Option<TierLease<P>> {
        let query = self.query(&question)?;
        self.purge(&Selector::Key(question.base_key.clone()), Severity::Remove).1.await.ok()?;
        let query = Query { preempt: true, ..query };
        match self.tier.acquire(&query).await {
            Ok(Answer::Lease(lease)) => Some(self.hold(lease, &question, &query)),
            _ => None,
        }
    }

    /// A purge as every node applies it, and the future that sends it.
    pub fn purge(
        &self,
        selector: &Selector<P::Key>,
        severity: Severity,
    ) -> (Vec<Selector<P::Key>>, SentPurge) {
        let scopes = match selector {
            Selector::All => vec![Scope::Label(Vec::new())],
            Selector::Key(key) => {
                self.format.key_labels(key).into_iter().map(Scope::Label).collect()
            }
            Selector::Label(label) => vec![Scope::Label(self.format.label_digest(label))],
            Selector::Prefix(prefix) => vec![Scope::Prefix(in_clear(prefix))],
        };
        let (tier, is_soft) = (self.tier.clone(), severity == Severity::Outdate);
        let selectors = scopes.iter().map(selector_of).collect();
        let send = async move {
            let sent = scopes.into_iter().map(|scope| tier.purge(Purge { scope, is_soft }));
            join_all(sent).await.into_iter().collect()
        };
        (selectors, Box::pin(send))
    }

    pub fn now(&self) -> Option<SystemTime> {
        self.tier.now()
    }

    pub fn is_available(&self) -> bool {
        self.tier.is_available()
    }

    fn query(&self, question: &Question<P>) -> Option<Query> {
        let key = self.format.key_digest(question.key)?;
        let is_variant = question.key != question.base_key;
        let base_key = if is_variant { self.format.key_digest(question.base_key)? } else { key };
        let of_kind = |is_digest| {
            question.labels.iter().filter(move |it| (it.kind == LabelKind::Digest) == is_digest)
        };
        Some(Query {
            key,
            base_key,
            labels: of_kind(true).map(|label| label.bytes.to_vec()).collect(),
            paths: of_kind(false).map(|label| in_clear(label).into()).collect(),
            newer_than: 0,
            younger_than: Duration::MAX,
            news_after: question.errors_heard,
            preempt: false,
        })
    }

    fn hold(&self, lease: Box<dyn Lease>, question: &Question<P>, query: &Query) -> TierLease<P> {
        let Query { key, base_key, .. } = *query;
        let maker = self.format.maker(question.protocol, question.key);
        TierLease { lease, format: self.format.clone(), key, base_key, maker }
    }
}

impl<P: Protocol> TierLease<P> {
    pub fn version(&self) -> u64 {
        self.lease.version()
    }

    /// Lets waiting nodes make their own calls. The lease can still store a value.
    pub fn let_go(&self) {
        self.lease.let_go();
    }

    pub fn keep_news_for(&self, time: Duration) {
        self.lease.keep_news_for(time);
    }

    /// `is_withdrawn` says that the key's record must not be served again, whatever the news.
    pub async fn release(self, news: News<'_, P>, is_withdrawn: bool) {
        let (tags, mut writes) =
            self.format.write(self.key, self.base_key, self.maker, news).unwrap_or_default();
        if is_withdrawn {
            writes.insert(0, Write::Remove);
        }
        self.lease.release(tags, writes).await;
    }
}

/// A label as the stored format spells it, with a letter for its kind.
pub(super) fn in_clear(label: &Label) -> Vec<u8> {
    let letter = match label.kind {
        LabelKind::Url => b'u',
        LabelKind::Queries => b'q',
        LabelKind::Method => b'm',
        LabelKind::Tag => b't',
        LabelKind::Digest => b'#',
    };
    [&[letter], &*label.bytes].concat()
}

fn selector_of<K>(scope: &Scope) -> Selector<K> {
    match scope {
        Scope::Label(digest) if digest.is_empty() => Selector::All,
        Scope::Label(digest) => Selector::Label(Label::new(LabelKind::Digest, &digest[..])),
        // Only URLs are purged by prefix.
        Scope::Prefix(prefix) => {
            Selector::Prefix(Label::new(LabelKind::Url, prefix.get(1..).unwrap_or_default()))
        }
    }
}
