//! What a protocol must be able to turn into bytes, for its guard to have a shared tier.

use std::time::Duration;

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::Key;
use crate::ConfigError;
use crate::freshness::Expiry;
use crate::protocol::Protocol;

/// A [`Protocol`] that can have a shared tier: HTTP, gRPC, and `keyed` with a `Serialize` key and a
/// `Serialize + DeserializeOwned` response.
// Each decoder gives `None` for bytes that it did not encode.
pub trait Portable: Protocol {
    /// Keeps protocols apart, should two share a namespace.
    #[doc(hidden)]
    const NAME: &'static str;

    #[doc(hidden)]
    fn encode_key(key: &Self::Key) -> Option<impl AsRef<[u8]>>;

    /// A digest that goes by the key's equality, where its encoding may not.
    #[doc(hidden)]
    fn hash_key(_: &Self::Key) -> Option<Key> {
        None
    }

    /// The service that answers the key, if the key does not say and another node may have another.
    #[doc(hidden)]
    fn service_of(&self, _: &Self::Key) -> Option<u64> {
        None
    }

    /// Refuses a tier to a guard that could share no record.
    #[doc(hidden)]
    fn check_can_share(&self) -> Result<(), ConfigError> {
        Ok(())
    }

    /// Readies a guard for a tier. Returns the rules that another node must have for its records to be used.
    #[doc(hidden)]
    fn join_fleet(&mut self) -> Vec<u8>;

    /// What this node's options make of another's value, which has `left` to live by its record.
    /// `None` if the record's word holds.
    #[doc(hidden)]
    fn expiry_of(&self, value: &Self::Value, left: Duration) -> Option<Expiry>;

    #[doc(hidden)]
    fn encode_value(value: &Self::Value) -> Option<Vec<u8>>;

    /// The value as it is `age` after it was encoded, and its heap size.
    #[doc(hidden)]
    fn decode_value(
        &self,
        key: &Self::Key,
        bytes: &[u8],
        age: Duration,
    ) -> Option<(Self::Value, usize)>;

    #[doc(hidden)]
    fn encode_variant_rule(rule: &Self::VariantRule) -> Vec<u8>;

    #[doc(hidden)]
    fn decode_variant_rule(bytes: &[u8]) -> Option<Self::VariantRule>;

    #[doc(hidden)]
    fn encode_failure(failure: &Self::Failure) -> Vec<u8>;

    #[doc(hidden)]
    fn decode_failure(bytes: &[u8], age: Duration) -> Option<Self::Failure>;
}

/// MessagePack with field names, so that a changed type fails to decode instead of being misread.
pub(crate) fn pack(value: &impl Serialize) -> Option<Vec<u8>> {
    rmp_serde::to_vec_named(value).ok()
}

/// A time as it is stored. `Duration::MAX` stays the longest that there is.
pub(crate) fn millis(time: Duration) -> u64 {
    time.as_millis().try_into().unwrap_or(u64::MAX)
}

pub(crate) fn unpack<T: DeserializeOwned>(bytes: &[u8]) -> Option<T> {
    rmp_serde::from_slice(bytes).ok()
}
