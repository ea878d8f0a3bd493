//! What a protocol must be able to turn into bytes, for its guard to have a shared tier.

use std::time::Duration;

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::engine::Protocol;

/// A [`Protocol`] that can have a shared tier: HTTP, gRPC, and `keyed` with a `Serialize` key and a
/// `Serialize + DeserializeOwned` response.
// Each decoder gives `None` for bytes that it did not encode.
pub trait Portable: Protocol {
    /// Keeps protocols apart, should two share a namespace.
    #[doc(hidden)]
    const NAME: &'static str;

    #[doc(hidden)]
    fn encode_key(key: &Self::Key) -> Option<impl AsRef<[u8]>>;

    #[doc(hidden)]
    fn encode_value(value: &Self::Value) -> Option<Vec<u8>>;

    /// The value as it is `age` after it was encoded, and its heap size.
    #[doc(hidden)]
    fn decode_value(&self, bytes: &[u8], age: Duration) -> Option<(Self::Value, usize)>;

    #[doc(hidden)]
    fn encode_split(split: &Self::Split) -> Vec<u8>;

    #[doc(hidden)]
    fn decode_split(bytes: &[u8]) -> Option<Self::Split>;

    #[doc(hidden)]
    fn encode_failure(failure: &Self::Failure) -> Vec<u8>;

    #[doc(hidden)]
    fn decode_failure(bytes: &[u8]) -> Option<Self::Failure>;
}

/// MessagePack with field names, so that a changed type fails to decode instead of being misread.
pub(crate) fn pack(value: &impl Serialize) -> Option<Vec<u8>> {
    rmp_serde::to_vec_named(value).ok()
}

pub(crate) fn unpack<T: DeserializeOwned>(bytes: &[u8]) -> Option<T> {
    rmp_serde::from_slice(bytes).ok()
}
