//! Spreads a namespace over the slots of a cluster.
//!
//! Each shard has a log, a channel and a link of its own, so it is exact by itself and fails by itself.

use crate::tier::Key;

const SLOTS: usize = 16_384;
pub(super) const MOST_SHARDS: usize = 64;

/// The hash tag of each shard. Their slots are evenly spaced, so a cluster whose primaries have equal
/// runs of slots gets equally many on each.
pub(super) fn tags(namespace: &str, shards: usize) -> Vec<String> {
    if shards == 1 {
        return vec![namespace.to_owned()];
    }
    let tag_near = |slot: usize| {
        // No namespace has a slash, so these tags are no other's.
        let mut tags = (0u32..).map(|salt| format!("{namespace}/{shards}/{salt}"));
        tags.find(|tag| slot_of(tag).abs_diff(slot) < 32).expect("one salt in 260 fits")
    };
    (0..shards).map(|shard| tag_near((2 * shard + 1) * SLOTS / (2 * shards))).collect()
}

/// The shard of a key and of all its variants, which one script writes together.
pub(super) fn shard_of(base_key: &Key, shards: usize) -> usize {
    usize::from(u16::from_be_bytes([base_key[30], base_key[31]])) % shards
}

fn slot_of(tag: &str) -> usize {
    usize::from(crc16::State::<crc16::XMODEM>::calculate(tag.as_bytes())) % SLOTS
}
