//! The races of plain keys and values.

use std::convert::Infallible;
use std::hint::black_box;
use std::time::Duration;

use tower::{Layer, Service, ServiceExt, service_fn};
use tower_stampede::StampedeGuardLayer;

use crate::harness::{Contender, Race, count_origin_call};

const TTL: Duration = Duration::from_secs(3600);
const ENTRIES: u64 = 100_000;

pub fn races() -> Vec<Race> {
    let hits = || vec![guard(|_| 7), moka(|_| 7), amalgam()];
    let misses =
        || vec![guard(|number| number).calling_origin(), moka(|number| number).calling_origin()];
    vec![
        Race::new("keyed hit", hits),
        Race::new("keyed hit", hits).on_threads(2),
        Race::new("keyed miss, store full", misses).warmed_by(ENTRIES),
    ]
}

async fn origin(key: u64) -> Result<u64, Infallible> {
    count_origin_call();
    Ok(key)
}

fn guard(key: impl Fn(u64) -> u64 + Sync + 'static) -> Contender {
    let layer = StampedeGuardLayer::keyed(|key: &u64| Some(*key))
        .ttl(TTL)
        .capacity(ENTRIES as usize)
        .build();
    Contender::new(
        "tower-stampede",
        layer.layer(service_fn(origin)),
        async move |service, number| {
            black_box(service.ready().await.unwrap().call(black_box(key(number))).await.unwrap());
        },
    )
}

fn moka(key: impl Fn(u64) -> u64 + Sync + 'static) -> Contender {
    let cache = moka::future::Cache::builder().max_capacity(ENTRIES).time_to_live(TTL).build();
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
