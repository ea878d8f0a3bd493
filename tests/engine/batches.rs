//! Many keys in one call.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures_util::future::join_all;
use tokio::time::{Instant, sleep, timeout};
use tower_stampede::{
    BatchLoader, Builder, Cache, CacheError, CircuitBreaker, CircuitState, Keyed, OriginBudget,
};

use crate::rig::*;

const WORK: Duration = ms(50);
const MISSING: u32 = 9999;

/// A key's value is the number of the call that loaded it.
struct Table {
    loader: BatchLoader<u32, usize, &'static str>,
    calls: Arc<Mutex<Vec<Vec<u32>>>>,
}

fn usual() -> Builder<Keyed<u32, u32, usize>> {
    Cache::builder().ttl(secs(60))
}

fn one_at_a_time() -> OriginBudget {
    OriginBudget::builder().max_concurrent(1).build()
}

impl Table {
    fn new(builder: Builder<Keyed<u32, u32, usize>>, fails: fn(usize) -> bool) -> Self {
        let calls = Arc::<Mutex<Vec<Vec<u32>>>>::default();
        let log = calls.clone();
        let loader = builder.build().batch_loader(move |mut keys: Vec<u32>| {
            let mut log = log.lock().unwrap();
            keys.sort_unstable();
            log.push(keys.clone());
            let call = log.len();
            let rows = keys.into_iter().filter(|key| *key != MISSING).map(move |key| (key, call));
            after(WORK, if fails(call) { Err("down") } else { Ok(rows) })
        });
        Self { loader, calls }
    }

    fn calls(&self) -> Vec<Vec<u32>> {
        self.calls.lock().unwrap().clone()
    }

    fn sizes(&self) -> Vec<usize> {
        self.calls().iter().map(Vec::len).collect()
    }
}

#[tokio::test(start_paused = true)]
async fn only_keys_that_are_neither_stored_nor_in_flight_are_loaded() {
    let (table, began) = (Table::new(usual(), |_| false), Instant::now());
    let cache = table.loader.cache();
    cache.insert(1, 10).await;
    let (single, many) = tokio::join!(
        cache.get_with(&2, || after(WORK / 2, Ok::<_, ()>(20))),
        table.loader.get_many([1, 2, 3, 4, 4, MISSING])
    );
    assert_eq!((single, many), (Ok(20), Ok(HashMap::from([(1, 10), (2, 20), (3, 1), (4, 1)]))));
    assert_eq!((table.calls(), began.elapsed()), (vec![vec![3, 4, MISSING]], WORK));
    assert_eq!(
        (table.loader.get_many([]).await, cache.stats().origin_calls),
        (Ok(HashMap::new()), 2)
    );
}

#[tokio::test(start_paused = true)]
async fn a_batch_takes_one_permit_and_has_a_thousand_keys_at_most() {
    let table = Table::new(usual().budget(one_at_a_time()), |_| false);
    let began = Instant::now();
    assert_eq!(table.loader.get_many(0..2500).await.unwrap().len(), 2500);
    let mut sizes = table.sizes();
    sizes.sort_unstable();
    assert_eq!((sizes, began.elapsed()), (vec![500, 1000, 1000], 3 * WORK));
}

#[tokio::test(start_paused = true)]
async fn refreshes_that_fall_due_together_go_as_one_batch() {
    let table = Table::new(usual().budget(one_at_a_time()), |_| false);
    table.loader.get_many(0..200).await.unwrap();
    sleep(secs(90)).await;
    let began = Instant::now();
    assert!(table.loader.get_many(0..200).await.unwrap().values().all(|call| *call == 1));
    assert!(began.elapsed().is_zero());
    sleep(secs(90)).await;
    assert!(
        join_all((0..200).map(async |key| table.loader.get(&key).await))
            .await
            .iter()
            .all(|it| *it == Ok(Some(2)))
    );
    sleep(secs(1)).await;
    assert_eq!(table.sizes(), [200; 3]);
}

#[tokio::test(start_paused = true)]
async fn concurrent_single_gets_make_one_call() {
    let table = Table::new(usual(), |_| false);
    let get = |key| {
        let loader = table.loader.clone();
        tokio::spawn(async move { loader.get(&key).await })
    };
    let answers = join_all((0..200).chain(0..200).chain([MISSING]).map(get)).await;
    assert_eq!(answers.into_iter().flatten().filter(|it| *it == Ok(Some(1))).count(), 400);
    assert_eq!((table.sizes(), table.loader.get(&MISSING).await), (vec![201], Ok(None)));
}

#[tokio::test(start_paused = true)]
async fn a_steady_stream_of_gets_does_not_hold_a_batch_open() {
    let table = Table::new(usual(), |_| false);
    let get = async |key: u32| {
        sleep(ms(1) * (key / 2)).await;
        timeout(WORK + ms(25), table.loader.get(&key)).await.unwrap().unwrap()
    };
    assert!(join_all((0..1000).map(get)).await.iter().all(Option::is_some));
}

#[tokio::test(start_paused = true)]
async fn a_failed_batch_is_one_failure_and_its_waiters_try_once_more_together() {
    let table = Table::new(usual().circuit_breaker(CircuitBreaker::default()), |call| call == 1);
    let (first, second) =
        tokio::join!(table.loader.get_many(0..500), table.loader.get_many(0..500));
    assert_eq!((first, second.unwrap().len()), (Err(CacheError::Load("down".into())), 500));
    let stats = table.loader.cache().stats();
    assert_eq!(
        (table.sizes(), stats.failures, stats.circuit),
        (vec![500; 2], 1, Some(CircuitState::Closed))
    );
}

#[tokio::test(start_paused = true)]
async fn a_batch_outlives_its_caller_and_stores_no_key_that_was_purged_meanwhile() {
    let table = Table::new(usual(), |_| false);
    timeout(WORK / 2, table.loader.get_many(0..200)).await.unwrap_err();
    table.loader.cache().invalidate(&7).await.unwrap();
    sleep(WORK).await;
    table.loader.get_many(0..200).await.unwrap();
    assert_eq!(table.calls()[1..], [[7]]);
}

#[tokio::test(start_paused = true)]
async fn a_queued_batch_is_dropped_with_its_callers_or_shed() {
    let budget = OriginBudget::builder().max_concurrent(1).max_wait(WORK / 2).build();
    let table = Table::new(usual().budget(budget), |_| false);
    let (first, left, shed) = tokio::join!(
        table.loader.get_many([1]),
        timeout(ms(5), table.loader.get_many([2])),
        table.loader.get_many([3, 4])
    );
    assert!(first.is_ok() && left.is_err() && matches!(shed, Err(CacheError::Shed(_))));
    sleep(secs(1)).await;
    assert_eq!(table.calls(), [[1]]);
}

#[tokio::test(start_paused = true)]
async fn a_key_that_a_batch_left_out_is_loaded_anew_for_a_caller_that_needs_an_error() {
    let table = Table::new(usual().negative_ttl(secs(60)), |_| false);
    assert_eq!(
        [table.loader.get(&MISSING).await, table.loader.get(&MISSING).await],
        [Ok(None), Ok(None)]
    );
    let own = table.loader.cache().get_with(&MISSING, async || Err("no row")).await;
    assert_eq!((own, table.sizes()), (Err(CacheError::Load("no row".into())), vec![1]));
}

#[tokio::test(start_paused = true)]
async fn a_loader_may_read_its_own_keys_and_other_guards_under_one_budget() {
    let budget = one_at_a_time();
    let [prices, totals] = [(); 2].map(|()| usual().budget(budget.clone()).build());
    let (source, own) = (prices.clone(), totals.clone());
    let totals = totals.batch_loader(move |keys: Vec<u32>| {
        let (source, own) = (source.clone(), own.clone());
        async move {
            let one = own.get_with(&keys[keys.len() - 1], async || Ok::<_, ()>(1)).await.unwrap();
            let price = source.get_many([0], async |_| Ok::<_, ()>([(0, 5)])).await.unwrap()[&0];
            Ok::<_, ()>(keys.into_iter().map(move |key| (key, one * price)))
        }
    });
    assert_eq!(timeout(ms(100), totals.get_many(0..10)).await.unwrap().unwrap()[&3], 5);
    prices.insert(0, 6).await;
    assert!(totals.get_many(0..10).await.unwrap().values().all(|total| *total == 6));
}

#[tokio::test(start_paused = true)]
async fn a_loader_that_panics_leaves_nobody_waiting() {
    let cache = usual().build();
    let loaded =
        cache.get_many(0..10, async |_| -> Result<[(u32, usize); 0], ()> { panic!("on purpose") });
    assert_eq!(timeout(ms(100), loaded).await, Ok(Err(CacheError::Lost)));
}

#[tokio::test(start_paused = true)]
async fn a_queued_batch_goes_at_once_when_a_call_that_holds_the_permit_needs_it() {
    let budget = one_at_a_time();
    let (table, pages) =
        (Table::new(usual().budget(budget.clone()), |_| false), usual().budget(budget).build());
    let loader = table.loader.clone();
    let page = pages.get_with(&0, async move || {
        sleep(WORK).await;
        loader.get(&7).await.map(Option::unwrap)
    });
    let both = timeout(3 * WORK, async { tokio::join!(page, table.loader.get(&7)) }).await;
    assert_eq!(both, Ok((Ok(1), Ok(Some(1)))));
}

#[tokio::test(start_paused = true)]
async fn keys_that_were_loaded_together_stay_together_under_steady_reads() {
    let table = Table::new(usual().seed(1), |_| false);
    for _ in 0..6000 {
        table.loader.get_many(0..50).await.unwrap();
        sleep(ms(100)).await;
    }
    assert!(
        table.sizes().len() >= 8 && table.sizes().iter().all(|it| *it == 50),
        "{:?}",
        table.sizes()
    );
}

#[tokio::test(start_paused = true)]
async fn a_batch_that_its_callers_have_left_gets_its_grace_at_shutdown() {
    let table = Table::new(usual(), |_| false);
    timeout(ms(10), table.loader.get_many(0..100)).await.unwrap_err();
    sleep(ms(1)).await;
    table.loader.cache().shutdown(secs(1)).await;
    sleep(ms(1)).await;
    assert_eq!(table.loader.cache().stats().entries, 100);
}

#[tokio::test(start_paused = true)]
async fn a_single_get_does_not_hang_on_the_keys_that_joined_it() {
    let loader =
        usual().build().batch_loader(|_| std::future::pending::<Result<[(u32, usize); 0], ()>>());
    let both = timeout(secs(31), async { tokio::join!(loader.get(&1), loader.get(&2)) }).await;
    assert_eq!(both, Ok((Err(CacheError::Lost), Err(CacheError::Lost))));
}
