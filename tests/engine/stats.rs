//! Every request is counted exactly once.

use tokio::time::sleep;
use tower_stampede::{CircuitState, OriginBudget, Stats};

use crate::for_every_protocol;
use crate::rig::*;

for_every_protocol!(
    each_request_is_counted_once,
    refreshes_are_counted_by_cause,
    levels_follow_the_store_and_the_queue
);

fn requests(stats: &Stats) -> [u64; 6] {
    [stats.hits, stats.stale_hits, stats.collapsed, stats.misses, stats.shed, stats.cancelled]
}

async fn each_request_is_counted_once(protocol: Protocol) {
    let origin = Origin::new(async |_, key| match after(ms(100), key).await {
        2 => Ok(PRIVATE.to_owned()),
        3 => Err("down".into()),
        4 => panic!("a scripted panic"),
        _ => Ok(String::new()),
    });
    let budget = OriginBudget::builder().max_concurrent(2).max_queue(0).build();
    let rig = protocol.rig(Options { budget: Some(budget), ..Options::default() });
    // Applied twice, which must not count twice.
    let guard = rig.wrap(rig.wrap(origin.service.clone()));
    let leaving = crowd(&guard, 1, 10);
    sleep(ms(10)).await;
    leaving[..3].iter().for_each(|request| request.abort());
    outcomes(leaving).await;
    assert_eq!(requests(&rig.stats()), [0, 0, 7, 0, 0, 3]);

    let (rig, guard) = protocol.set_up(
        Options {
            budget: Some(OriginBudget::builder().max_concurrent(2).max_queue(0).build()),
            ..Options::default()
        },
        &origin,
    );
    let steps = [
        (0, 1, [0, 0, 4, 1, 0, 0]),
        (0, 1, [5, 0, 4, 1, 0, 0]),
        (61, 1, [5, 5, 4, 1, 0, 0]),
        (1, 2, [5, 5, 4, 4, 2, 0]),
        (0, 3, [5, 5, 7, 6, 2, 0]),
        (0, 4, [5, 5, 10, 8, 2, 0]),
    ];
    for (pause, key, expected) in steps {
        sleep(secs(pause)).await;
        outcomes(crowd(&guard, key, 5)).await;
        assert_eq!(requests(&rig.stats()), expected, "key {key}");
    }
    let stats = rig.stats();
    assert_eq!(
        (stats.requests(), stats.origin_calls, origin.calls() - 1, stats.failures),
        (30, 9, 9, 4)
    );
    assert_eq!(
        (stats.origin_calls_saved(), stats.hit_ratio(), stats.largest_herd),
        (21, 20.0 / 28.0, 5)
    );
}

async fn refreshes_are_counted_by_cause(protocol: Protocol) {
    let (rig, guard) =
        protocol.set_up(Options { beta: 1e6, ..Options::default() }, &Origin::versions(ms(100)));
    assert!(rig.warm(&guard, 1..5).await.is_complete());
    assert!(rig.insert(9, "no call").await.is_warm());
    rig.purge_softly(Purge::Key(1)).await;
    for (pause, keys) in [(0, 1..2), (40, 2..3), (25, 3..5)] {
        sleep(secs(pause)).await;
        outcomes(keys.map(|key| start(&guard, key)).collect()).await;
    }
    sleep(secs(1)).await;
    let stats = rig.stats();
    let causes = stats.refreshes;
    assert_eq!([causes.warming, causes.invalidated, causes.early, causes.stale], [4, 1, 1, 2]);
    assert_eq!((stats.requests(), stats.origin_calls), (4, 8));
}

async fn levels_follow_the_store_and_the_queue(protocol: Protocol) {
    let budget = Some(OriginBudget::builder().max_concurrent(10).build());
    let options =
        Options { budget, breaker: Some(Default::default()), bytes: 100_000, ..Options::default() };
    let (rig, guard) =
        protocol.set_up(options, &Origin::new(|_, _| after(ms(100), Ok("x".repeat(1000)))));
    let requests = (0..200).map(|key| start(&guard, key)).collect();
    sleep(ms(150)).await;
    let stats = rig.stats();
    assert_eq!((stats.entries, stats.fills_in_flight, stats.fills_queued), (10, 10, 180));
    assert_eq!((stats.circuit, stats.is_shared_tier_up), (Some(CircuitState::Closed), None));

    outcomes(requests).await;
    let stats = rig.stats();
    assert_eq!(
        (stats.entries as u64 + stats.evictions, stats.fills_in_flight, stats.fills_queued),
        (200, 0, 0)
    );
    assert!(stats.evictions > 100 && (80_000..=100_000).contains(&stats.bytes.unwrap()));
    rig.purge(Purge::All).await;
    assert_eq!(
        (rig.stats().entries, rig.stats().bytes, rig.stats().evictions),
        (0, Some(0), stats.evictions)
    );
}
