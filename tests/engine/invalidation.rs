//! Invalidation wins, and touches nothing else.

use tokio::time::{Instant, sleep, timeout};

use crate::for_every_protocol;
use crate::rig::*;

for_every_protocol!(
    a_purge_removes_its_entry_and_no_other,
    a_purge_during_a_first_fill_hides_its_value,
    a_purge_during_a_refresh_hides_its_value,
    a_purged_fill_is_not_stored,
    calls_side_by_side_share_only_what_a_purge_allows,
    an_unrelated_purge_leaves_a_fill_alone,
    constant_purging_starves_nobody,
    a_fill_older_than_the_purge_log_is_not_stored,
    a_soft_purge_costs_one_refresh_and_no_wait,
    a_soft_purge_does_not_lengthen_a_life,
);

const PURGES: [Purge; 3] = [Purge::Key(1), Purge::Tag(1), Purge::All];

fn set_up(protocol: Protocol, origin: Origin) -> (Rig, Svc, Origin) {
    let (rig, guard) = protocol.set_up(Options::default(), &origin);
    (rig, guard, origin)
}

async fn a_purge_removes_its_entry_and_no_other(protocol: Protocol) {
    for (purge, other) in PURGES.into_iter().zip(["v2", "v2", "v4"]) {
        let (rig, guard, _) = set_up(protocol, Origin::versions(ms(10)));
        // The path and the tag of 1 are prefixes of those of 10.
        let both = || outcomes(vec![start(&guard, 1), start(&guard, 10)]);
        assert_eq!(both().await, ["v1", "v2"]);
        rig.purge(purge).await;
        assert_eq!(both().await, ["v3", other], "{purge:?}");
    }
}

async fn a_purge_during_a_first_fill_hides_its_value(protocol: Protocol) {
    for purge in PURGES {
        let slow_first = Origin::new(|call, _| {
            after(if call == 1 { ms(500) } else { ms(10) }, Ok(format!("v{call}")))
        });
        let (rig, guard, origin) = set_up(protocol, slow_first);
        let before = crowd(&guard, 1, 5);
        sleep(ms(100)).await;
        rig.purge(purge).await;
        assert_eq!(outcomes(crowd(&guard, 1, 5)).await, ["v2"; 5], "{purge:?}");
        assert_eq!(outcomes(before).await, ["v1"; 5], "{purge:?}");
        assert_eq!(get(&guard, 1).await.unwrap(), "v2", "{purge:?}");
        assert_eq!(origin.calls(), 2);
    }
}

async fn a_purge_during_a_refresh_hides_its_value(protocol: Protocol) {
    for purge in PURGES {
        let slow_second = Origin::new(|call, _| {
            after(if call == 2 { ms(500) } else { ms(10) }, Ok(format!("v{call}")))
        });
        let (rig, guard, _) = set_up(protocol, slow_second);
        get(&guard, 1).await.unwrap();
        sleep(secs(61)).await;
        assert_eq!(get(&guard, 1).await.unwrap(), "v1");
        sleep(ms(100)).await;
        rig.purge(purge).await;
        assert_eq!(timeout(ms(20), get(&guard, 1)).await.unwrap().unwrap(), "v3", "{purge:?}");
        sleep(secs(1)).await;
        assert_eq!(get(&guard, 1).await.unwrap(), "v3", "{purge:?}");
    }
}

/// Purges while the first call for key 1 runs, and returns what the next request gets.
async fn next_after_purging(protocol: Protocol, purges: impl IntoIterator<Item = Purge>) -> String {
    let (rig, guard, _) = set_up(protocol, Origin::versions(ms(500)));
    let first = start(&guard, 1);
    sleep(ms(100)).await;
    for purge in purges {
        rig.purge(purge).await;
    }
    assert_eq!(first.await.unwrap().unwrap(), "v1");
    get(&guard, 1).await.unwrap()
}

async fn a_purged_fill_is_not_stored(protocol: Protocol) {
    for purge in PURGES {
        assert_eq!(next_after_purging(protocol, [purge]).await, "v2", "{purge:?}");
    }
}

async fn an_unrelated_purge_leaves_a_fill_alone(protocol: Protocol) {
    let unrelated = (2..2000).flat_map(|key| [Purge::Key(key), Purge::Tag(key)]);
    assert_eq!(next_after_purging(protocol, unrelated).await, "v1");
}

async fn a_fill_older_than_the_purge_log_is_not_stored(protocol: Protocol) {
    assert_eq!(next_after_purging(protocol, (1..70_000).map(Purge::Tag)).await, "v2");
}

async fn constant_purging_starves_nobody(protocol: Protocol) {
    let (rig, guard, origin) = set_up(protocol, Origin::versions(ms(500)));
    let mut requests = Vec::new();
    for _ in 0..200 {
        requests
            .push(tokio::spawn(timeout(ms(1010), tower::ServiceExt::oneshot(guard.clone(), 1))));
        sleep(ms(10)).await;
        rig.purge(Purge::Tag(1)).await;
    }
    for request in requests {
        request.await.unwrap().expect("served by the second flight at the latest").unwrap();
    }
    assert!(origin.calls() <= 6, "{} calls", origin.calls());
}

async fn a_soft_purge_costs_one_refresh_and_no_wait(protocol: Protocol) {
    for purge in PURGES {
        let (rig, guard, origin) = set_up(protocol, Origin::versions(ms(500)));
        get(&guard, 1).await.unwrap();
        rig.purge_softly(purge).await;
        let began = Instant::now();
        assert_eq!(outcomes(crowd(&guard, 1, 100)).await, ["v1"; 100]);
        assert_eq!(began.elapsed(), ms(0));
        for _ in 0..2 {
            sleep(secs(1)).await;
            assert_eq!(get(&guard, 1).await.unwrap(), "v2", "{purge:?}");
        }
        assert_eq!(origin.calls(), 2);
    }
}

async fn a_soft_purge_does_not_lengthen_a_life(protocol: Protocol) {
    let (rig, guard, _) = set_up(protocol, Origin::versions(ms(0)));
    get(&guard, 1).await.unwrap();
    sleep(secs(119)).await;
    rig.purge_softly(Purge::Key(1)).await;
    sleep(secs(1)).await;
    assert_eq!(get(&guard, 1).await.unwrap(), "v2");
}

async fn calls_side_by_side_share_only_what_a_purge_allows(protocol: Protocol) {
    // The first call is overdue at 30 s, and the second begins at 40 s.
    let cases = [(secs(45), secs(35), ["v1", "v2"]), (secs(99), secs(45), ["v2", "v2"])];
    for (first_takes, purged_at, answers) in cases {
        let origin = Origin::new(move |call, _| {
            after(if call == 1 { first_takes } else { secs(10) }, Ok(format!("v{call}")))
        });
        let (rig, guard, _origin) = set_up(protocol, origin);
        let first = start(&guard, 1);
        let second = tokio::spawn(async move {
            sleep(secs(40)).await;
            get(&guard, 1).await
        });
        sleep(purged_at).await;
        rig.purge(Purge::Tag(1)).await;
        assert_eq!(outcomes(vec![first, second]).await, answers);
    }
}
