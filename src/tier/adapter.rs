//! Fits a [`SharedTier`] to the engine: keys become digests, and values bytes.

use std::sync::{Arc, Weak};
use std::time::{Duration, SystemTime};

use futures_util::FutureExt;
use futures_util::future::{BoxFuture, OptionFuture, join};
use tokio::runtime::Handle;

use super::format::{Envelope, Kind, key_digest, label_digest};
use super::portable::Portable;
use super::{Answer, Key, LABEL_PART, Lease, Purge, Query, Record, Scope, SharedTier, Write};
use crate::builder::JoinFleet;
use crate::engine::fleet::{Claim, Counsel, Fetched, Fleet, Leased, Question, Told};
use crate::engine::{self, Engine, Freshness, Label, Rest, Severity};
use crate::observe::Count;
use crate::{Builder, InvalidateError, Reason};

/// Starts the engine's labels that are digests. No other label starts with it.
const DIGEST: u8 = b'#';
/// How long a split outlives responses that are not kept.
const SPLIT_LIFE: Duration = Duration::from_secs(600);
/// Unreadable records met in a row before a node gives up on the tier for one flight.
const MOST_UNREADABLE: usize = 3;

impl<P: Portable> Builder<P> {
    /// Shares entries, leases and invalidations with other processes through `tier`.
    ///
    /// For `keyed`, keys and responses go through serde, and must do so whole: two keys that
    /// serialize alike are one key to the fleet.
    pub fn shared_tier(mut self, tier: impl SharedTier) -> Self {
        self.join_fleet = Some(Box::new(Arc::new(tier) as Arc<dyn SharedTier>));
        self
    }
}

impl<P: Portable> JoinFleet<P> for Arc<dyn SharedTier> {
    fn join(self: Box<Self>, engine: Weak<Engine<P>>) -> Box<dyn Fleet<P>> {
        let local = engine.clone();
        self.listen(Box::new(move |purge| {
            if let (Some(rest), Ok(runtime)) = (apply(&local, &purge), Handle::try_current()) {
                runtime.spawn(rest);
            }
        }));
        Box::new(Adapter { tier: *self, engine })
    }
}

struct Adapter<P: Portable> {
    tier: Arc<dyn SharedTier>,
    engine: Weak<Engine<P>>,
}

fn as_label(digest: &[u8]) -> Label {
    [&[DIGEST], digest].concat().into()
}

fn as_digest(label: &Label) -> Option<&[u8]> {
    label.strip_prefix(&[DIGEST])
}

fn apply<P: Portable>(engine: &Weak<Engine<P>>, purge: &Purge) -> Option<Rest> {
    let local = match &purge.scope {
        Scope::Label(digest) if digest.is_empty() => engine::Purge::All,
        // A digest does not show whether it is a tag's.
        Scope::Label(digest) => engine::Purge::Tags(as_label(digest)),
        Scope::Prefix(prefix) => engine::Purge::Labels(prefix[..].into()),
    };
    engine
        .upgrade()?
        .purge(&local, if purge.is_soft { Severity::Outdate } else { Severity::Remove })
}

fn query(key: Key, labels: &[Label]) -> Query {
    Query {
        key,
        labels: labels.iter().filter_map(as_digest).map(Vec::from).collect(),
        paths: labels.iter().filter(|label| as_digest(label).is_none()).cloned().collect(),
        newer_than: 0,
        younger_than: Duration::MAX,
        news_after: None,
        preempt: false,
    }
}

impl<P: Portable> Fleet<P> for Adapter<P> {
    fn labels(&self, key: &P::Key, labels: &[Label]) -> Vec<Label> {
        let own = key_digest::<P>(key).map(|key| as_label(&key[..LABEL_PART]));
        labels.iter().map(|label| self.tag(label)).chain(own).collect()
    }

    fn tag(&self, label: &Label) -> Label {
        as_label(&label_digest(label))
    }

    fn consult<'a>(&'a self, question: Question<'a, P>) -> BoxFuture<'a, Counsel<P>> {
        let Some(key) = key_digest::<P>(question.key) else {
            return Box::pin(async { Counsel::Call(None) });
        };
        let mut query = Query { news_after: question.heard, ..query(key, question.labels) };
        match question.previous {
            // It was filled without the tier.
            Some(entry) if entry.version == 0 => query.younger_than = entry.age(),
            Some(entry) => query.newer_than = entry.version,
            None => {}
        }
        Box::pin(async move {
            for _ in 0..MOST_UNREADABLE {
                let answer = self.tier.acquire(&query).await;
                let Some(engine) = self.engine.upgrade() else { break };
                match answer {
                    Ok(Answer::Lease(lease)) => return Counsel::Call(Some(Box::new(Held(lease)))),
                    Ok(Answer::Record(record)) => match read(&engine.protocol, &key, &record) {
                        Some(counsel) => return counsel,
                        None => query.newer_than = query.newer_than.max(record.version),
                    },
                    Ok(Answer::Foreign) => {}
                    Ok(Answer::GoAlone) | Err(_) => break,
                }
                engine.observer().count(Count::UnreadableRecord);
            }
            Counsel::Call(None)
        })
    }

    fn purge(
        &self,
        purge: &engine::Purge<P::Key>,
        severity: Severity,
    ) -> BoxFuture<'static, Result<(), InvalidateError>> {
        let scope = match purge {
            engine::Purge::All => Some(Scope::Label(Vec::new())),
            engine::Purge::Key(key) => {
                key_digest::<P>(key).map(|key| Scope::Label(key[..LABEL_PART].into()))
            }
            engine::Purge::Labels(prefix) if !prefix.ends_with(&[0]) => {
                Some(Scope::Prefix(prefix[..].into()))
            }
            engine::Purge::Labels(prefix) | engine::Purge::Tags(prefix) => {
                Some(Scope::Label(label_digest(prefix)))
            }
        };
        let Some(scope) = scope else {
            // A key that cannot be encoded was never shared.
            let rest = self.engine.upgrade().and_then(|engine| engine.purge(purge, severity));
            return OptionFuture::from(rest).map(|_| Ok(())).boxed();
        };
        let purge = Purge { scope, is_soft: severity == Severity::Outdate };
        let (tier, engine) = (self.tier.clone(), self.engine.clone());
        let rest = OptionFuture::from(apply(&engine, &purge));
        let sent = tokio::spawn(async move {
            let (sent, _) = join(tier.purge(purge.clone()), rest).await;
            // Again, for what was read from the tier in the meantime.
            OptionFuture::from(apply(&engine, &purge)).await;
            sent
        });
        Box::pin(async {
            sent.await.map_err(InvalidateError::local_only)?.map_err(InvalidateError::local_only)
        })
    }

    fn preempt<'a>(
        &'a self,
        base_key: &'a P::Key,
        key: &'a P::Key,
        labels: &'a [Label],
    ) -> BoxFuture<'a, Option<Box<dyn Claim<P>>>> {
        Box::pin(async move {
            let (base_key, key) = (key_digest::<P>(base_key)?, key_digest::<P>(key)?);
            self.tier
                .purge(Purge { scope: Scope::Label(base_key[..LABEL_PART].into()), is_soft: false })
                .await
                .ok()?;
            match self.tier.acquire(&Query { preempt: true, ..query(key, labels) }).await {
                Ok(Answer::Lease(lease)) => Some(Box::new(Held(lease)) as _),
                _ => None,
            }
        })
    }

    fn now(&self) -> Option<SystemTime> {
        self.tier.now()
    }

    fn is_available(&self) -> bool {
        self.tier.is_available()
    }
}

fn read<P: Portable>(protocol: &P, key: &Key, record: &Record) -> Option<Counsel<P>> {
    let Envelope { kind, timetable, tags, payload } = Envelope::open(&record.data, key)?;
    let version = record.version;
    Some(match kind {
        Kind::Entry | Kind::Momentary => {
            let (value, heap_size) = protocol.decode_value(payload, record.age)?;
            Counsel::Entry(Fetched {
                value,
                freshness: Freshness::from_timetable(timetable, record.age),
                tags: tags.into_iter().map(as_label).collect(),
                heap_size,
                version,
                is_outdated: record.is_outdated,
                is_momentary: kind == Kind::Momentary,
            })
        }
        Kind::Split => Counsel::Split(P::decode_split(payload)?),
        Kind::Unshareable => Counsel::Unshareable(
            *Reason::ALL.iter().find(|reason| reason.as_str().as_bytes() == payload)?,
        ),
        Kind::Strike => Counsel::Strikes { version, failure: None },
        Kind::Failure => Counsel::Strikes { version, failure: Some(P::decode_failure(payload)?) },
    })
}

struct Held(Box<dyn Lease>);

impl<P: Portable> Claim<P> for Held {
    fn version(&self) -> u64 {
        self.0.version()
    }

    fn let_go(&self) {
        self.0.let_go();
    }

    fn release(self: Box<Self>, flight: Leased<P>, outcome: Option<Told<P>>) {
        // In a task, so that the leader waits neither for the encoding nor for the tier.
        let Ok(runtime) = Handle::try_current() else { return };
        runtime.spawn(async move {
            let (tags, writes) = writes(&flight, outcome).unwrap_or_default();
            self.0.release(tags, writes).await;
        });
    }
}

/// The tags and writes that tell the fleet of a flight's outcome.
fn writes<P: Portable>(
    flight: &Leased<P>,
    outcome: Option<Told<P>>,
) -> Option<(Vec<super::Label>, Vec<Write>)> {
    let key = key_digest::<P>(&flight.key)?;
    let news = |kind, payload: &[u8]| Write::News(Envelope::plain(kind, payload).seal(&key));
    let (entry, split) = match outcome {
        Some(Told::Shared(entry, split)) => (entry, split),
        Some(Told::Unshareable(reason)) => {
            return Some((
                Vec::new(),
                vec![Write::Remove, news(Kind::Unshareable, reason.as_str().as_bytes())],
            ));
        }
        Some(Told::Failed(failure)) => {
            return Some((Vec::new(), vec![news(Kind::Failure, &P::encode_failure(&failure))]));
        }
        None => return Some((Vec::new(), vec![news(Kind::Strike, &[])])),
    };

    let tags: Vec<_> = entry.labels[flight.request_labels..].iter().filter_map(as_digest).collect();
    let (timetable, life) = entry.timetable();
    let payload = P::encode_value(&entry.value)?;
    let seal =
        |kind, key| Envelope { kind, timetable, tags: tags.clone(), payload: &payload }.seal(key);
    let mut writes = vec![Write::Remove];
    if let Some(split) = split {
        let key = key_digest::<P>(&flight.base_key)?;
        let data = Envelope::plain(Kind::Split, &P::encode_split(&split)).seal(&key);
        writes.push(Write::Keep { key, data, life: life.max(SPLIT_LIFE) });
    }
    let own_key = key_digest::<P>(&entry.key)?;
    if !life.is_zero() {
        writes.push(Write::Keep { key: own_key, data: seal(Kind::Entry, &own_key), life });
    }
    if !entry.was_ever_fresh() && own_key == key {
        writes.push(Write::News(seal(Kind::Momentary, &key)));
    }
    Some((tags.iter().map(|tag| tag.to_vec()).collect(), writes))
}
