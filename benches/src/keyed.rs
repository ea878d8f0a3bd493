//! The races of plain keys and values.

use std::convert::{Infallible, identity};
use std::hint::black_box;
use std::time::Duration;

use tower::{Layer, Service, ServiceExt, service_fn};
use tower_stampede::{Builder, Keyed, StampedeGuardLayer};

use crate::harness::{Contender, Race, count_origin_call};
use crate::workload::Keys;

const TTL: Duration = Duration::from_secs(3600);
const ENTRIES: u64 = 100_000;

pub fn races() -> Vec<Race> {
    let hits = || vec![guard(ENTRIES, |_| 7), moka(ENTRIES, |_| 7), amalgam()];
    let zipf = |number| Keys::Zipf(1_000_000).pick(number).unwrap();
    let many = move || vec![guard(1_100_000, zipf), moka(1_100_000, zipf)];
    let misses = || {
        [guard(ENTRIES, identity), moka(ENTRIES, identity)].map(Contender::calling_origin).into()
    };
    let stale = || {
        let builder = StampedeGuardLayer::keyed(|key: &u64| Some(*key)).ttl(Duration::ZERO);
        vec![guarded(builder.stale_while_revalidate(TTL).max_background(0), |_| 7)]
    };
    vec![
        Race::new("keyed hit", hits),
        Race::new("keyed hit", hits).on_threads(2),
        Race::new("keyed hit, Zipf over 1,000,000 keys", many).warmed_by(1_000_000),
        Race::new("keyed stale hit", stale),
        Race::new("keyed stale hit", stale).on_threads(2),
        Race::new("keyed miss, store full", misses).warmed_by(ENTRIES),
        Race::new("keyed miss, store full", misses).warmed_by(ENTRIES).on_threads(2),
    ]
}

async fn origin(key: u64) -> Result<u64, Infallible> {
    count_origin_call();
    Ok(key)
}

fn guard(entries: u64, key: impl Fn(u64) -> u64 + Sync + 'static) -> Contender {
    guarded(
        StampedeGuardLayer::keyed(|key: &u64| Some(*key)).ttl(TTL).capacity(entries as usize),
        key,
    )
}

fn guarded(
    builder: Builder<Keyed<u64, u64, u64>>,
    key: impl Fn(u64) -> u64 + Sync + 'static,
) -> Contender {
    let layer = builder.build();
    Contender::new(
        "tower-stampede",
        layer.layer(service_fn(origin)),
        async move |service, number| {
            black_box(service.ready().await.unwrap().call(black_box(key(number))).await.unwrap());
        },
    )
}

fn moka(entries: u64, key: impl Fn(u64) -> u64 + Sync + 'static) -> Contender {
    let cache = moka::future::Cache::builder().max_capacity(entries).time_to_live(TTL).build();
    Contender::new("moka", cache, async move |cache, number| {
        let key = black_box(key(number));
        black_box(cache.try_get_with(key, origin(key)).await.unwrap());
    })
}

/// Its keys are strings.
fn amalgam() -> Contender {
    let cache: amalgam::Cache<u64> = amalgam::Cache::builder().try_build().unwrap();
    Contender::new("amalgam-cache", cache, async |cache, _| {
        black_box(cache.get_or_set(black_box("7"), |_| origin(7)).await.unwrap());
    })
}
