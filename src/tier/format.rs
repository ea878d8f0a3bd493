//! Version 1 of what is shared: digests of keys and labels, and records. `docs/fleet.md` lays it out.

use serde_bytes::Bytes;
use sha2::{Digest, Sha256};

use super::portable::Portable;
use super::{Key, LABEL_PART, Label};
use crate::engine::Timetable;

const VERSION: u8 = 1;

/// `None` if the key cannot be encoded.
pub(super) fn key_digest<P: Portable>(key: &P::Key) -> Option<Key> {
    Some(
        Sha256::new()
            .chain_update(P::NAME)
            .chain_update([0])
            .chain_update(P::encode_key(key)?)
            .finalize()
            .into(),
    )
}

/// A part for each field of `label`, which ends in a zero. So a prefix that ends with a field is
/// still a prefix afterwards.
pub(super) fn label_digest(label: &[u8]) -> Label {
    let mut hasher = Sha256::new();
    let mut digest = Vec::with_capacity(3 * LABEL_PART);
    for field in label.split_inclusive(|&byte| byte == 0) {
        hasher.update(field);
        digest.extend_from_slice(&hasher.clone().finalize()[..LABEL_PART]);
    }
    digest
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Kind {
    Entry = 0,
    /// An entry that only its waiters get.
    Momentary = 1,
    Split = 2,
    Unshareable = 3,
    Strike = 4,
    Failure = 5,
}

/// A record: the version, a checksum, then the kind, timetable, tags and payload in MessagePack.
pub(super) struct Envelope<'a> {
    pub kind: Kind,
    pub timetable: Timetable,
    pub tags: Vec<&'a [u8]>,
    pub payload: &'a [u8],
}

impl<'a> Envelope<'a> {
    pub fn plain(kind: Kind, payload: &'a [u8]) -> Self {
        Self { kind, timetable: Timetable::default(), tags: Vec::new(), payload }
    }

    pub fn seal(&self, key: &Key) -> Vec<u8> {
        let tags: Vec<_> = self.tags.iter().map(|tag| Bytes::new(tag)).collect();
        let mut record = Vec::with_capacity(self.payload.len() + 128);
        record.extend([VERSION, 0, 0, 0, 0]);
        let content = (self.kind as u8, self.timetable, tags, Bytes::new(self.payload));
        rmp_serde::encode::write(&mut record, &content).expect("writing to a vector cannot fail");
        let sum = checksum(key, &record[5..]);
        record[1..5].copy_from_slice(&sum);
        record
    }

    /// `None` if it is corrupt, of another version, or of another key.
    pub fn open(record: &'a [u8], key: &Key) -> Option<Self> {
        let (&[VERSION, sum @ ..], content) = record.split_first_chunk::<5>()? else { return None };
        (sum == checksum(key, content)).then_some(())?;
        let (kind, timetable, tags, payload): (u8, _, _, _) =
            rmp_serde::from_slice(content).ok()?;
        let kinds = [
            Kind::Entry,
            Kind::Momentary,
            Kind::Split,
            Kind::Unshareable,
            Kind::Strike,
            Kind::Failure,
        ];
        Some(Self { kind: *kinds.get(usize::from(kind))?, timetable, tags, payload })
    }
}

fn checksum(key: &Key, content: &[u8]) -> [u8; 4] {
    let mut hasher = crc32fast::Hasher::new();
    hasher.update(key);
    hasher.update(content);
    hasher.finalize().to_be_bytes()
}
