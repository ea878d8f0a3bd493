//! The races of function calls.

use std::collections::HashMap;
use std::convert::{Infallible, identity};
use std::hint::black_box;
use std::sync::Arc;
use std::time::Duration;

use tower_stampede::Cache;

use crate::harness::{Contender, Race, count_origin_call};
use crate::workload::Keys;

const TTL: Duration = Duration::from_secs(3600);
const ENTRIES: u64 = 100_000;

pub fn races() -> Vec<Race> {
    let zipf = |number| Keys::Zipf(1_000_000).pick(number).unwrap();
    let misses =
        |yields| move || get_with(ENTRIES, identity, yields).map(Contender::calling_origin).into();
    let mut races = vec![
        Race::new("get_with hit", || get_with(ENTRIES, |_| 7, false).into()),
        Race::new("get_with hit", || get_with(ENTRIES, |_| 7, false).into()).on_threads(2),
        Race::new("get_with hit, a borrowed text", by_text),
        Race::new("get_with hit, Zipf over 1,000,000 keys", move || {
            get_with(1_100_000, zipf, false).into()
        })
        .warmed_by(1_000_000),
        Race::new("get_with miss, store full", misses(false)).warmed_by(ENTRIES),
        Race::new("get_with miss, store full", misses(false)).warmed_by(ENTRIES).on_threads(2),
        Race::new("get_with miss, of an origin that yields", misses(true)).warmed_by(ENTRIES),
    ];
    for size in [10, 1000] {
        let misses = move || get_many(size, identity).map(Contender::calling_origin).into();
        races.extend([
            Race::new(&format!("get_many of {size} hits"), move || get_many(size, |_| 0).into())
                .warmed_by(ENTRIES / size),
            Race::new(&format!("get_many of {size} misses"), misses).warmed_by(ENTRIES / size),
        ]);
    }
    races
}

async fn origin(key: u64, yields: bool) -> Result<u64, Infallible> {
    count_origin_call();
    if yields {
        tokio::task::yield_now().await;
    }
    Ok(key)
}

type Caches<K> =
    (Cache<K, u64>, moka::future::Cache<K, u64>, Arc<quick_cache::sync::Cache<K, u64>>);

fn caches<K>(entries: u64) -> Caches<K>
where
    K: std::hash::Hash + Eq + Clone + Send + Sync + 'static,
{
    (
        Cache::builder().ttl(TTL).capacity(entries as usize).build(),
        moka::future::Cache::builder().max_capacity(entries).time_to_live(TTL).build(),
        Arc::new(quick_cache::sync::Cache::new(entries as usize)),
    )
}

fn get_with(
    entries: u64,
    key: impl Fn(u64) -> u64 + Copy + Sync + 'static,
    yields: bool,
) -> [Contender; 3] {
    let (ours, moka, quick) = caches(entries);
    [
        Contender::new("tower-stampede", ours, async move |cache, number| {
            let key = black_box(key(number));
            black_box(cache.get_with(&key, move || origin(key, yields)).await.unwrap());
        }),
        Contender::new("moka", moka, async move |cache, number| {
            let key = black_box(key(number));
            black_box(cache.try_get_with(key, origin(key, yields)).await.unwrap());
        }),
        Contender::new("quick_cache", quick, async move |cache, number| {
            let key = black_box(key(number));
            black_box(cache.get_or_insert_async(&key, origin(key, yields)).await.unwrap());
        }),
    ]
}

fn by_text() -> Vec<Contender> {
    const KEY: &str = "tenants/7/users/ann@example.com";
    let (ours, moka, quick) = caches::<String>(ENTRIES);
    vec![
        Contender::new("tower-stampede", ours, async |cache, _| {
            black_box(cache.get_with(black_box(KEY), || origin(7, false)).await.unwrap());
        }),
        Contender::new("moka", moka, async |cache, _| {
            black_box(cache.try_get_with_by_ref(black_box(KEY), origin(7, false)).await.unwrap());
        }),
        Contender::new("quick_cache", quick, async |cache, _| {
            black_box(cache.get_or_insert_async(black_box(KEY), origin(7, false)).await.unwrap());
        }),
    ]
}

async fn rows(keys: Vec<u64>) -> Result<impl Iterator<Item = (u64, u64)>, Infallible> {
    count_origin_call();
    Ok(keys.into_iter().map(|key| (key, key)))
}

/// The peers have no batches, so they get, load and insert, which collapses nothing.
async fn by_hand(
    keys: impl Iterator<Item = u64>,
    get: impl AsyncFn(u64) -> Option<u64>,
    insert: impl AsyncFn(u64, u64),
) -> HashMap<u64, u64> {
    let (mut values, mut missed) = (HashMap::with_capacity(keys.size_hint().0), Vec::new());
    for key in keys {
        match get(key).await {
            Some(value) => _ = values.insert(key, value),
            None => missed.push(key),
        }
    }
    if !missed.is_empty() {
        for (key, value) in rows(missed).await.unwrap() {
            insert(key, value).await;
            values.insert(key, value);
        }
    }
    values
}

fn get_many(size: u64, page: fn(u64) -> u64) -> [Contender; 3] {
    let ((ours, moka, quick), keys) =
        (caches(ENTRIES), move |number| page(number) * size..(page(number) + 1) * size);
    [
        Contender::new("tower-stampede", ours.batch_loader(rows), async move |loader, number| {
            black_box(loader.get_many(keys(number)).await.unwrap());
        }),
        Contender::new("moka", moka, async move |cache, number| {
            let insert = async |key, value| cache.insert(key, value).await;
            black_box(by_hand(keys(number), async |key| cache.get(&key).await, insert).await);
        }),
        Contender::new("quick_cache", quick, async move |cache, number| {
            let insert = async |key, value| cache.insert(key, value);
            black_box(by_hand(keys(number), async |key| cache.get(&key), insert).await);
        }),
    ]
}
