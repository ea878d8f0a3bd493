//! Stale values: when they are served, and when no longer.

use std::future::pending;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::time::{Instant, sleep, timeout};
use tower_stampede::{CircuitBreaker, OriginBudget};

use crate::for_every_protocol;
use crate::rig::*;

for_every_protocol!(
    a_refresh_outlives_the_request_that_started_it,
    stale_is_served_for_one_ttl_by_default,
    stale_survives_failed_refreshes_up_to_its_limit,
    stale_survives_a_hung_refresh_up_to_its_limit,
    stale_stands_in_for_errors_up_to_its_limit,
    stale_stands_in_for_an_overdue_call,
    a_recovered_origin_is_not_hidden_by_an_old_failure,
    failed_refreshes_back_off_by_doubling,
    hung_refreshes_give_way_to_new_ones,
    forever_overflows_nothing,
    expired_entries_are_released_with_no_traffic,
    busy_traffic_refreshes_at_once_and_stops_at_the_limit,
    busy_traffic_does_not_answer_a_refresh_from_its_own_entry,
);

fn works_once<F: Future<Output = Answer> + Send + 'static>(
    then: impl Fn() -> F + Clone + Send + Sync + 'static,
) -> Origin {
    Origin::new(move |call, _| {
        let later = (call > 1).then(&then);
        async move { if let Some(later) = later { later.await } else { Ok("v1".to_owned()) } }
    })
}

fn in_reserve(window: Duration) -> Options {
    Options {
        stale_while_revalidate: Some(secs(0)),
        stale_if_error: Some(window),
        ..Options::default()
    }
}

async fn a_refresh_outlives_the_request_that_started_it(protocol: Protocol) {
    let origin = Origin::versions(secs(45));
    let guard = protocol.guard(Options::default(), &origin);
    get(&guard, 1).await.unwrap();
    sleep(secs(61)).await;
    assert_eq!(get(&guard, 1).await.unwrap(), "v1");
    sleep(secs(46)).await;
    assert_eq!(timeout(ms(1), get(&guard, 1)).await.unwrap().unwrap(), "v2");
}

async fn stale_is_served_for_one_ttl_by_default(protocol: Protocol) {
    let guard = protocol.guard(Options::default(), &Origin::versions(ms(0)));
    assert_eq!(outcomes(vec![start(&guard, 1), start(&guard, 2)]).await, ["v1", "v2"]);
    sleep(ms(119_999)).await;
    assert_eq!(get(&guard, 1).await.unwrap(), "v1");
    sleep(ms(1)).await;
    assert_eq!(get(&guard, 2).await.unwrap(), "v4");
}

/// Asks every second, and returns the first second at which `v1` does not come at once.
async fn served_until(guard: &Svc) -> u64 {
    let began = Instant::now();
    while timeout(ms(1), get(guard, 1))
        .await
        .is_ok_and(|answer| answer.is_ok_and(|text| text == "v1"))
    {
        sleep(secs(1)).await;
    }
    began.elapsed().as_secs()
}

async fn stale_survives_failed_refreshes_up_to_its_limit(protocol: Protocol) {
    let guard = protocol.guard(Options::default(), &works_once(async || Err("down".into())));
    assert_eq!(served_until(&guard).await, 120);
    assert!(get(&guard, 1).await.is_err());
}

async fn stale_survives_a_hung_refresh_up_to_its_limit(protocol: Protocol) {
    let origin = works_once(pending);
    let guard = protocol.guard(Options::default(), &origin);
    assert_eq!(served_until(&guard).await, 120);
    assert!(
        (3..=10).contains(&origin.calls()) && origin.running() <= 3,
        "a few refreshes, each when the last is late"
    );
    assert!(timeout(secs(100), get(&guard, 1)).await.is_err());
}

async fn stale_stands_in_for_errors_up_to_its_limit(protocol: Protocol) {
    let origin = works_once(async || Err("down".into()));
    let guard = protocol.guard(in_reserve(secs(300)), &origin);
    assert_eq!(served_until(&guard).await, 360);
    assert!(origin.calls() < 25, "{} calls", origin.calls());
}

async fn stale_stands_in_for_an_overdue_call(protocol: Protocol) {
    let guard = protocol.guard(in_reserve(secs(300)), &works_once(pending));
    get(&guard, 1).await.unwrap();
    sleep(secs(61)).await;
    for wait in [secs(30), secs(0)] {
        let began = Instant::now();
        assert_eq!(outcomes(crowd(&guard, 1, 10)).await, ["v1"; 10]);
        assert_eq!(began.elapsed(), wait);
    }
}

async fn a_recovered_origin_is_not_hidden_by_an_old_failure(protocol: Protocol) {
    let origin = Origin::new(|call, _| {
        after(ms(100), if call == 2 { Err("down".into()) } else { Ok(format!("v{call}")) })
    });
    let guard = protocol.guard(in_reserve(secs(300)), &origin);
    for expected in ["v1", "v1", "v3"] {
        assert_eq!(get(&guard, 1).await.unwrap(), expected);
        sleep(secs(61)).await;
    }
}

async fn failed_refreshes_back_off_by_doubling(protocol: Protocol) {
    let times = Arc::new(Mutex::new(Vec::new()));
    let log = times.clone();
    let origin = works_once(move || {
        log.lock().unwrap().push(Instant::now());
        async { Err("down".into()) }
    });
    let guard = protocol.guard(in_reserve(secs(600)), &origin);
    for _ in 0..20_000 {
        assert_eq!(get(&guard, 1).await.unwrap(), "v1");
        sleep(ms(10)).await;
    }
    let pauses: Vec<_> = times.lock().unwrap().windows(2).map(|pair| pair[1] - pair[0]).collect();
    assert!(pauses.len() >= 10);
    for (doublings, pause) in pauses.iter().enumerate() {
        let full = ms(250 << doublings).min(secs(30));
        assert!((full * 3 / 4..=full + ms(10)).contains(pause), "{pauses:?}");
    }
    assert_ne!(pauses[8], pauses[9], "pauses are jittered");
}

async fn hung_refreshes_give_way_to_new_ones(protocol: Protocol) {
    let origin = Origin::new(|call, _| {
        after(if call == 3 { Duration::MAX } else { ms(1) }, Ok(format!("v{call}")))
    });
    let guard = protocol.guard(Options { max_background: 1, ..Options::default() }, &origin);
    assert_eq!(outcomes(vec![start(&guard, 1), start(&guard, 2)]).await, ["v1", "v2"]);
    sleep(secs(61)).await;
    get(&guard, 1).await.unwrap();
    sleep(secs(31)).await;
    for expected in ["v2", "v2", "v4"] {
        assert_eq!(get(&guard, 2).await.unwrap(), expected);
        sleep(secs(1)).await;
    }
}

async fn forever_overflows_nothing(protocol: Protocol) {
    let forever = Some(Duration::MAX);
    let options = Options {
        ttl: forever,
        jitter: 1.0,
        beta: f64::MAX,
        stale_while_revalidate: forever,
        stale_if_error: forever,
        fill_timeout: Duration::MAX,
        max_background: usize::MAX,
        bytes: usize::MAX,
        #[cfg(feature = "redis")]
        redis: None,
        budget: Some(OriginBudget::builder().per_second(u32::MAX).max_wait(Duration::MAX).build()),
        breaker: Some(CircuitBreaker::default().open_for(Duration::MAX).ramp(Duration::MAX)),
        replica_lag: Duration::MAX,
        is_adaptive: true,
    };
    let origin = Origin::versions(secs(100));
    let guard = protocol.guard(options, &origin);
    assert_eq!(outcomes(crowd(&guard, 1, 3)).await, ["v1"; 3]);
    tokio::time::advance(secs(100 * 365 * 86_400)).await;
    assert_eq!(get(&guard, 1).await.unwrap(), "v1");
    tokio::task::yield_now().await;
    assert_eq!(origin.calls(), 1);
}

/// A step short enough that stale hits skip the engine's lock.
const MOMENT: Duration = Duration::from_micros(300);

async fn busy_traffic_refreshes_at_once_and_stops_at_the_limit(protocol: Protocol) {
    let origin = works_once(|| after(ms(0), Err("down".into())));
    let options = Options { ttl: Some(ms(500)), ..Options::default() };
    let (rig, guard) = protocol.set_up(options, &origin);
    let stored = Instant::now();
    while get(&guard, 1).await.is_ok() {
        assert!(stored.elapsed() < secs(1), "served past its limit");
        // One refresh when it goes stale, and the next after a back-off of at most 250 ms.
        let due = [ms(501), ms(753)].iter().filter(|&&time| stored.elapsed() > time).count();
        assert!((1 + due..=3).contains(&origin.calls()), "at {:?}", stored.elapsed());
        tokio::time::advance(MOMENT).await;
    }
    assert!(stored.elapsed() >= secs(1));
    assert_eq!((rig.stats().hits, rig.stats().stale_hits), (1666, 1667));
}

async fn busy_traffic_does_not_answer_a_refresh_from_its_own_entry(protocol: Protocol) {
    let (origin, rig) = (Origin::versions(ms(0)), protocol.rig(Options::default()));
    let (inner, gate) =
        (rig.wrap(origin.service.clone()), Arc::new(tokio::sync::Semaphore::new(1)));
    let opening = gate.clone();
    let between = Origin::new(move |_, key| {
        let (inner, gate) = (inner.clone(), gate.clone());
        async move {
            gate.acquire().await.unwrap().forget();
            get(&inner, key).await
        }
    });
    let guard = rig.wrap(between.service.clone());
    get(&guard, 1).await.unwrap();
    sleep(secs(61)).await;
    assert_eq!(outcomes(crowd(&guard, 1, 2)).await, ["v1"; 2]);
    tokio::time::advance(MOMENT).await;
    opening.add_permits(1);
    sleep(secs(1)).await;
    assert_eq!(get(&guard, 1).await.unwrap(), "v2");
}

async fn expired_entries_are_released_with_no_traffic(protocol: Protocol) {
    let (rig, guard) = protocol.set_up(Options::default(), &Origin::versions(ms(0)));
    for keys in [0..10_000, 10_000..10_100] {
        for key in keys {
            get(&guard, key).await.unwrap();
        }
        sleep(secs(100)).await;
    }
    assert_eq!(rig.stats().entries, 100, "they may still be served stale");
    sleep(secs(60)).await;
    assert_eq!((rig.stats().entries, rig.stats().bytes.unwrap_or(0)), (0, 0));
}
