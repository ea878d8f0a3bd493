//! `keyed` keys and responses as bytes, through serde.
//!
//! serde may lose something either way, and reads leniently. So a key is also known by its `Hash`, and a
//! value is trusted only if it comes back from its bytes as it went in.

use std::any::type_name;
use std::convert::Infallible;
use std::hash::{Hash, Hasher};
use std::mem::discriminant;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_value::Value;
use sha2::{Digest, Sha256};

use super::services::ServiceKey;
use super::{ERROR_SIZE, Error, Keyed};
use crate::freshness::{Expiry, Lifetime};
use crate::tier::Key;
use crate::tier::codec::{Portable, pack, unpack};

/// MessagePack's byte for `None`, and so for `Some(None)` too.
const NIL: u8 = 0xc0;

/// MessagePack never uses this byte, so it marks an error that is an answer. A digest of that follows.
const ERROR: u8 = 0xc1;

impl<Req: 'static, K, V> Portable for Keyed<Req, K, V>
where
    K: Serialize + Hash + Eq + Clone + Send + Sync + 'static,
    V: Serialize + DeserializeOwned + Send + Sync + 'static,
{
    const NAME: &'static str = "keyed";

    fn join_fleet(&mut self) -> Vec<u8> {
        self.as_fleet_sees = |keyed, value| {
            let report = |problem: &String| {
                if !keyed.has_reported_loss.swap(true, Relaxed) {
                    let name = type_name::<V>();
                    tracing::warn!("a `{name}` is not shared with other nodes, since it {problem}");
                }
            };
            round_trip(value).inspect_err(report).ok().map(|(_, copy)| copy)
        };
        Vec::new()
    }

    fn encode_key(ServiceKey { key, service }: &ServiceKey<K>) -> Option<impl AsRef<[u8]>> {
        let mut bytes = pack(key)?;
        bytes.extend((*service != 0).then(|| service.to_be_bytes()).into_iter().flatten());
        Some(bytes)
    }

    fn hash_key(key: &ServiceKey<K>) -> Option<Key> {
        struct Digesting(Sha256);

        impl Hasher for Digesting {
            fn write(&mut self, bytes: &[u8]) {
                self.0.update(bytes);
            }

            fn finish(&self) -> u64 {
                0
            }
        }

        let mut hasher = Digesting(Sha256::new_with_prefix("keyed hash\0"));
        key.hash(&mut hasher);
        Some(hasher.0.finalize().into())
    }

    fn service_of(&self, key: &ServiceKey<K>) -> Option<u64> {
        self.services.first_if_late().filter(|_| key.service == 0)
    }

    fn encode_value(answer: &Self::Value) -> Option<Vec<u8>> {
        match answer {
            Ok(value) => round_trip(value).ok().map(|(bytes, _)| bytes),
            Err(error) => encode_error(error),
        }
    }

    /// A record of another shape may decode, with a field left out or made up, but is written back otherwise.
    fn decode_value(
        &self,
        key: &ServiceKey<K>,
        bytes: &[u8],
        _: Duration,
    ) -> Option<(Self::Value, usize)> {
        if bytes.first() == Some(&ERROR) {
            let is_meant = |error: &Error| encode_error(error).as_deref() == Some(bytes);
            return Some((Err(self.expected.portable(&key.key).find(is_meant)?), ERROR_SIZE));
        }
        let value = unpack(bytes)?;
        let again = pack(&value)?;
        (again == bytes || unordered(unpack(&again)?) == unordered(unpack(bytes)?)).then_some(())?;
        let heap_size = self.heap_size(&value);
        Some((Ok(value), heap_size))
    }

    fn expiry_of(&self, answer: &Self::Value, left: Duration) -> Option<Expiry> {
        let Ok(value) = answer else {
            return Some(Expiry { lifetime: Lifetime::Negative, ..Expiry::default() });
        };
        let lifetime = match self.lifetime_of(value, Duration::ZERO) {
            _ if self.is_failure(value) || !self.may_share(value) => Lifetime::WaitersOnly,
            // It may be what is left of the value's life, as for a token, and so agree with the record.
            Lifetime::Stated { total, spent }
                if total >= left.saturating_sub(Duration::from_secs(1)) =>
            {
                Lifetime::Stated { total: Duration::MAX, spent }
            }
            lifetime => lifetime,
        };
        Some(Expiry { lifetime, ..Expiry::default() })
    }

    fn encode_variant_rule(rule: &Infallible) -> Vec<u8> {
        match *rule {}
    }

    fn decode_variant_rule(_: &[u8]) -> Option<Infallible> {
        None
    }

    /// Nothing is sent, since an error's type cannot travel, and its text may hold a secret.
    fn encode_failure(_: &Self::Failure) -> Vec<u8> {
        Vec::new()
    }

    fn decode_failure(_: &[u8], _: Duration) -> Option<Self::Failure> {
        Some(Err(Error::on_another_node()))
    }
}

fn encode_error(error: &Error) -> Option<Vec<u8>> {
    Some([&[ERROR], &Sha256::digest(error.portable_form()?)[..]].concat())
}

/// A value's bytes and what they decode to, or else how it fails to survive. serde's own message is
/// left out, since it may quote the value.
fn round_trip<V: Serialize + DeserializeOwned>(value: &V) -> Result<(Vec<u8>, V), String> {
    let bytes = pack(value).ok_or("cannot be serialized")?;
    let copy =
        unpack(&bytes).ok_or("cannot be read back from MessagePack, as happens under `flatten`")?;
    let tree = |value| serde_value::to_value(value).ok().map(unordered);
    // Where there is no tree, as for 128-bit integers, the bytes must do. Only nil is ambiguous in those.
    let is_same = match tree(value) {
        Some(original) => tree(&copy) == Some(original),
        None => !bytes.contains(&NIL) && pack(&copy).as_ref() == Some(&bytes),
    };
    // An untagged enum may come back as another variant that is written alike.
    let is_same = is_same && discriminant(value) == discriminant(&copy);
    is_same
        .then_some((bytes, copy))
        .ok_or("comes back from MessagePack changed, as `Some(None)` does".into())
}

/// Sorts every sequence, since two equal sets may list their members in any order.
fn unordered(value: Value) -> Value {
    match value {
        Value::Seq(items) => {
            let mut items: Vec<_> = items.into_iter().map(unordered).collect();
            items.sort_unstable();
            Value::Seq(items)
        }
        Value::Map(map) => {
            Value::Map(map.into_iter().map(|(key, it)| (key, unordered(it))).collect())
        }
        Value::Option(inner) => Value::Option(inner.map(|it| unordered(*it).into())),
        Value::Newtype(inner) => Value::Newtype(unordered(*inner).into()),
        other => other,
    }
}
