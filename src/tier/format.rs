//! What is shared: digests of keys and labels, and records. `docs/fleet.md` lays it out.

use std::sync::Arc;
use std::time::Duration;

use serde_bytes::{ByteArray, Bytes};
use sha2::{Digest, Sha256};

use super::client::{FetchedEntry, Format, Maker, News, Question, TierClient, TierReply, in_clear};
use super::codec::{Portable, millis};
use super::interface::{self, Key, LABEL_PART, Record, SharedTier, Write};
use crate::freshness::{Freshness, Stage};
use crate::label::{Label, LabelKind};
use crate::observe::Reason;

/// Version 1 lacks the maker, and is still read.
const VERSION: u8 = 2;
/// A variant rule is kept at least this long, even if the responses that declare it are not.
const VARIANT_RULE_LIFE: Duration = Duration::from_secs(600);

impl<P: Portable> TierClient<P> {
    /// Only the nodes of one `release` share records.
    pub(crate) fn new(tier: Arc<dyn SharedTier>, protocol: &mut P, release: &str) -> Self {
        let rules = Sha256::new_with_prefix(Sha256::digest(protocol.join_fleet()));
        Self { tier, format: Arc::new(Version2 { rules, release: release.to_owned() }) }
    }
}

struct Version2 {
    rules: Sha256,
    release: String,
}

impl<P: Portable> Format<P> for Version2 {
    fn key_digest(&self, key: &P::Key) -> Option<Key> {
        let digest = key_digest::<P>(key)?;
        let of_release =
            || Sha256::new_with_prefix(digest).chain_update(&self.release).finalize().into();
        Some(if self.release.is_empty() { digest } else { of_release() })
    }

    /// They are the same in every release, so that a purge reaches all.
    fn key_labels(&self, key: &P::Key) -> Vec<interface::Label> {
        [key_digest::<P>(key), P::hash_key(key)]
            .iter()
            .flatten()
            .map(|it| it[..LABEL_PART].into())
            .collect()
    }

    /// Each field gives one part, so a label's digest covers the digests of the labels that it covers.
    fn label_digest(&self, label: &Label) -> interface::Label {
        let mut hasher = Sha256::new();
        let mut digest = Vec::with_capacity(3 * LABEL_PART);
        for field in in_clear(label).split_inclusive(|&byte| byte == 0) {
            hasher.update(field);
            digest.extend_from_slice(&hasher.clone().finalize()[..LABEL_PART]);
        }
        digest
    }

    /// All the variants of a key have one maker.
    fn maker(&self, protocol: &P, key: &P::Key) -> Maker {
        let mut hasher = self.rules.clone().chain_update(P::hash_key(key).unwrap_or_default());
        protocol.service_of(key).inspect(|service| hasher.update(service.to_be_bytes()));
        let digest = hasher.finalize();
        std::array::from_fn(|at| digest[at])
    }

    fn read(&self, question: &Question<P>, key: &Key, record: &Record) -> Option<TierReply<P>> {
        let Envelope { kind, timetable, tags, payload, maker } = Envelope::open(&record.data, key)?;
        let protocol = question.protocol;
        maker.is_none_or(|maker| maker == self.maker(protocol, question.key)).then_some(())?;
        let Record { version, age, is_outdated: is_soft_purged, .. } = *record;
        Some(match kind {
            Kind::Entry | Kind::WaitersOnly => {
                let (value, heap_size) = protocol.decode_value(question.key, payload, age)?;
                let freshness = Freshness::from_fields(timetable.map(Duration::from_millis));
                let own = protocol.expiry_of(&value, freshness.after(age).fresh_for());
                let freshness =
                    own.map_or(freshness, |own| freshness.within(own, question.lifetimes));
                TierReply::Entry(FetchedEntry {
                    value,
                    freshness: freshness.after(age),
                    tags: tags.into_iter().map(|tag| Label::new(LabelKind::Digest, tag)).collect(),
                    heap_size: (kind == Kind::Entry).then_some(heap_size),
                    version,
                    is_soft_purged,
                })
            }
            Kind::Variants => TierReply::Variants(P::decode_variant_rule(payload)?),
            Kind::Unshareable => TierReply::Unshareable(
                *Reason::ALL.iter().find(|reason| reason.as_str().as_bytes() == payload)?,
            ),
            Kind::Error => TierReply::Error { version },
            Kind::Failure => TierReply::Failure(P::decode_failure(payload, age)?),
        })
    }

    fn write(
        &self,
        key: Key,
        base_key: Key,
        maker: Maker,
        news: News<P>,
    ) -> Option<(Vec<interface::Label>, Vec<Write>)> {
        let plain = |kind, payload: &[u8], key: &Key| {
            Envelope { kind, timetable: [0; 7], tags: Vec::new(), payload, maker: Some(maker) }
                .seal(key)
        };
        let tell = |kind, payload: &[u8]| Write::News(plain(kind, payload, &key));
        let entry = match news {
            News::Entry(entry) => entry,
            News::Unshareable(reason) => {
                let news = tell(Kind::Unshareable, reason.as_str().as_bytes());
                return Some((Vec::new(), vec![Write::Remove, news]));
            }
            News::Failure(failure) => {
                return Some((Vec::new(), vec![tell(Kind::Failure, &P::encode_failure(failure))]));
            }
            News::Error => return Some((Vec::new(), vec![tell(Kind::Error, &[])])),
        };

        let tags: Vec<_> = entry.tags.iter().map(|tag| &*tag.bytes).collect();
        let left = entry.freshness.after(entry.age);
        let (timetable, life) = (left.to_fields().map(millis), left.end());
        let Some(payload) = P::encode_value(entry.value) else {
            // Each node is to make a call of its own, as for any value that the tier cannot carry.
            return self.write(key, base_key, maker, News::<P>::Unshareable(Reason::TooLarge));
        };
        let seal = |kind, key| {
            Envelope { kind, timetable, tags: tags.clone(), payload: &payload, maker: Some(maker) }
                .seal(key)
        };
        let mut writes = vec![Write::Remove];
        if let Some(rule) = entry.variant_rule {
            let data = plain(Kind::Variants, &P::encode_variant_rule(rule), &base_key);
            writes.push(Write::Keep { key: base_key, data, life: life.max(VARIANT_RULE_LIFE) });
        }
        let own_key = Format::<P>::key_digest(self, entry.key)?;
        if !life.is_zero() {
            writes.push(Write::Keep { key: own_key, data: seal(Kind::Entry, &own_key), life });
        }
        if entry.freshness.stage(Duration::ZERO) != Stage::Fresh && own_key == key {
            writes.push(Write::News(seal(Kind::WaitersOnly, &key)));
        }
        Some((tags.iter().map(|tag| tag.to_vec()).collect(), writes))
    }
}

fn key_digest<P: Portable>(key: &P::Key) -> Option<Key> {
    let hasher = Sha256::new().chain_update(P::NAME).chain_update([0]);
    Some(hasher.chain_update(P::encode_key(key)?).finalize().into())
}

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Entry = 0,
    /// An entry that only its waiters get.
    WaitersOnly = 1,
    Variants = 2,
    Unshareable = 3,
    Error = 4,
    Failure = 5,
}

/// A record: the version, a checksum, then the kind, timetable, tags, payload and maker in
/// MessagePack.
struct Envelope<'a> {
    kind: Kind,
    timetable: [u64; 7],
    tags: Vec<&'a [u8]>,
    payload: &'a [u8],
    maker: Option<Maker>,
}

impl<'a> Envelope<'a> {
    fn seal(&self, key: &Key) -> Vec<u8> {
        let tags: Vec<_> = self.tags.iter().map(|tag| Bytes::new(tag)).collect();
        let mut record = Vec::with_capacity(self.payload.len() + 128);
        record.extend([VERSION, 0, 0, 0, 0]);
        let content = (
            self.kind as u8,
            self.timetable,
            tags,
            Bytes::new(self.payload),
            self.maker.map(ByteArray::new),
        );
        rmp_serde::encode::write(&mut record, &content).expect("writing to a vector cannot fail");
        let sum = checksum(key, &record[5..]);
        record[1..5].copy_from_slice(&sum);
        record
    }

    /// `None` if it is corrupt, of another version, or of another key.
    fn open(record: &'a [u8], key: &Key) -> Option<Self> {
        let (&[version, sum @ ..], content) = record.split_first_chunk::<5>()?;
        (sum == checksum(key, content)).then_some(())?;
        let (kind, timetable, tags, payload, maker): (u8, _, _, _, Option<ByteArray<16>>) =
            match version {
                1 => rmp_serde::from_slice(content).map(|(a, b, c, d)| (a, b, c, d, None)).ok()?,
                VERSION => rmp_serde::from_slice(content).ok()?,
                _ => return None,
            };
        let maker = maker.map(ByteArray::into_array);
        let kinds = [
            Kind::Entry,
            Kind::WaitersOnly,
            Kind::Variants,
            Kind::Unshareable,
            Kind::Error,
            Kind::Failure,
        ];
        Some(Self { kind: *kinds.get(usize::from(kind))?, timetable, tags, payload, maker })
    }
}

fn checksum(key: &Key, content: &[u8]) -> [u8; 4] {
    let mut hasher = crc32fast::Hasher::new();
    hasher.update(key);
    hasher.update(content);
    hasher.finalize().to_be_bytes()
}
