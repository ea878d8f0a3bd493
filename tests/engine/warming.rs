//! Pre-warming, and inserting a value at hand.

use std::future::pending;
use std::sync::{Arc, Mutex};

use tokio::time::{Instant, sleep, timeout};
use tower_stampede::{OriginBudget, Reason, WarmOutcome::*};

use crate::for_every_protocol;
use crate::rig::*;

for_every_protocol!(
    warmed_keys_are_hits,
    each_outcome_is_reported_with_its_reason,
    warming_renews_what_is_stale_and_leaves_what_is_fresh,
    warming_runs_under_the_budget_behind_real_traffic,
    warming_shares_a_call_with_real_traffic,
    an_inserted_value_beats_an_older_call_and_needs_no_budget,
);

async fn warmed_keys_are_hits(protocol: Protocol) {
    let log = Log::default();
    let origin = log.numbers(ms(100));
    let (rig, guard) = protocol.set_up(Options::default(), &origin);
    let seen = Arc::new(Mutex::new(Vec::new()));
    let progress = seen.clone();
    let warming = rig
        .warm(&guard, 0..20)
        .concurrency(5)
        .on_progress(move |step| progress.lock().unwrap().push((step.done, step.total)));
    let report = warming.await;
    assert!(report.is_complete() && report.outcomes() == [Stored; 20]);
    assert_eq!(*seen.lock().unwrap(), (1..=20).map(|done| (done, 20)).collect::<Vec<_>>());
    outcomes((0..20).map(|key| start(&guard, key)).collect()).await;
    assert_eq!((origin.calls(), log.peak(ms(100))), (20, 5));
}

async fn each_outcome_is_reported_with_its_reason(protocol: Protocol) {
    let origin = Origin::new(async |_, key| match after(ms(100), key).await {
        1 => Ok(PRIVATE.to_owned()),
        2 => Err("down".into()),
        3 => panic!("a scripted panic"),
        4 => pending().await,
        _ => Ok("well".to_owned()),
    });
    let (rig, guard) = protocol.set_up(Options::default(), &origin);
    let purge = async {
        sleep(ms(50)).await;
        rig.purge(Purge::Key(5)).await;
    };
    let (report, ()) = tokio::join!(rig.warm(&guard, 0..6).into_future(), purge);
    assert_eq!(
        report.outcomes(),
        [
            Stored,
            NotStored(Reason::Private),
            Failed,
            Failed,
            Failed,
            NotStored(Reason::Invalidated)
        ]
    );
    assert_eq!(
        report.to_string(),
        "1 of 6 warm; 1 not stored (private); 3 failed; 1 not stored (invalidated)"
    );
    assert_eq!(rig.warm(&origin.service, [0]).await.outcomes(), [NotReached]);

    let (rig, guard) = protocol.set_up(Options { ttl: None, ..Options::default() }, &origin);
    assert_eq!(rig.warm(&guard, [0]).await.outcomes(), [NotStored(Reason::NoLifetime)]);
    assert_eq!(origin.running(), 0, "the hung call was given up");
}

async fn warming_renews_what_is_stale_and_leaves_what_is_fresh(protocol: Protocol) {
    let (rig, guard) = protocol.set_up(Options::default(), &Origin::versions(ms(100)));
    for (pause, outcome, text) in [(0, Stored, "v1"), (59, AlreadyFresh, "v1"), (2, Stored, "v2")] {
        sleep(secs(pause)).await;
        assert_eq!(rig.warm(&guard, [1]).await.outcomes(), [outcome]);
        assert_eq!(get(&guard, 1).await.unwrap(), text);
    }
}

async fn warming_runs_under_the_budget_behind_real_traffic(protocol: Protocol) {
    let log = Log::default();
    let budget = OriginBudget::builder().max_concurrent(1).max_queue(2).max_wait(secs(3)).build();
    let (rig, guard) = protocol
        .set_up(Options { budget: Some(budget), ..Options::default() }, &log.numbers(secs(1)));
    let warming = tokio::spawn(rig.warm(&guard, 0..6).into_future());
    sleep(ms(10)).await;
    outcomes(vec![start(&guard, 9), start(&guard, 4)]).await;
    assert!(warming.await.unwrap().is_complete());
    assert_eq!((log.keys(), log.peak(secs(1))), (vec![0, 4, 9, 1, 2, 3, 5], 1));
}

async fn warming_shares_a_call_with_real_traffic(protocol: Protocol) {
    let origin = Origin::versions(ms(100));
    let (rig, guard) = protocol.set_up(Options::default(), &origin);
    start(&guard, 1);
    sleep(ms(10)).await;
    let began = Instant::now();
    assert_eq!(rig.warm(&guard, [1, 1]).await.outcomes(), [Stored; 2]);
    assert_eq!((origin.calls(), began.elapsed()), (1, ms(90)));
}

async fn an_inserted_value_beats_an_older_call_and_needs_no_budget(protocol: Protocol) {
    let budget = OriginBudget::builder().max_concurrent(1).build();
    let (rig, guard) = protocol
        .set_up(Options { budget: Some(budget), ..Options::default() }, &Origin::versions(ms(100)));
    let older = start(&guard, 1);
    sleep(ms(10)).await;
    for text in ["published", "corrected"] {
        assert_eq!(timeout(ms(0), rig.insert(1, text)).await.unwrap(), Stored);
        assert_eq!(get(&guard, 1).await.unwrap(), text);
    }
    assert_eq!(older.await.unwrap().unwrap(), "v1");
    assert_eq!(get(&guard, 1).await.unwrap(), "corrected");
}
