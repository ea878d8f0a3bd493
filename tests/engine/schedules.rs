//! `keep_warm`, and the end of background work.

use std::future::pending;
use std::time::Duration;

use tokio::runtime::Handle;
use tokio::time::{Instant, sleep};
use tower_stampede::WarmOutcome;

use crate::for_every_protocol;
use crate::rig::*;

for_every_protocol!(
    a_schedule_ends_with_its_handle,
    a_schedule_backs_off_and_recovers,
    a_schedule_never_overlaps_itself,
    a_schedule_can_stop_when_its_key_goes_idle,
    schedules_started_together_drift_apart,
    shutdown_drains_then_cancels,
    dropping_the_last_handle_leaks_no_task,
);

async fn a_schedule_ends_with_its_handle(protocol: Protocol) {
    let origin = Origin::versions(ms(100));
    let (rig, guard) = protocol.set_up(Options::default(), &origin);
    let schedule = rig.keep_warm(&guard, 1);
    sleep(secs(100)).await;
    assert_eq!((schedule.last_outcome(), schedule.is_running()), (Some(WarmOutcome::Stored), true));
    drop(schedule);
    sleep(secs(1000)).await;
    assert_eq!(origin.calls(), 2);
}

async fn a_schedule_backs_off_and_recovers(protocol: Protocol) {
    let log = Log::default();
    let origin = log.origin(|call, _| {
        after(ms(0), if call <= 10 { Err("down".into()) } else { Ok(String::new()) })
    });
    let (rig, guard) = protocol.set_up(Options::default(), &origin);
    let schedule = rig.keep_warm(&guard, 1);
    sleep(secs(10)).await;
    assert_eq!(schedule.last_outcome(), Some(WarmOutcome::Failed));
    sleep(secs(200)).await;
    let pauses: Vec<_> = log.times().windows(2).map(|pair| pair[1] - pair[0]).collect();
    for (doublings, pause) in pauses[..10].iter().enumerate() {
        let full = ms(250 << doublings).min(secs(30));
        assert!((full * 3 / 4..=full).contains(pause), "{pauses:?}");
    }
    assert!((secs(54)..=secs(57)).contains(&pauses[10]), "{pauses:?}");
}

async fn a_schedule_never_overlaps_itself(protocol: Protocol) {
    for delay in [secs(10), Duration::MAX] {
        let origin = Origin::versions(delay);
        let (rig, guard) =
            protocol.set_up(Options { ttl: Some(secs(1)), ..Options::default() }, &origin);
        let _schedule = rig.keep_warm(&guard, 1);
        for _ in 0..3000 {
            sleep(ms(100)).await;
            assert!(origin.running() <= 1);
        }
        assert!(origin.calls() > 5);
    }
}

async fn a_schedule_can_stop_when_its_key_goes_idle(protocol: Protocol) {
    let (rig, guard) = protocol.set_up(Options::default(), &Origin::versions(ms(100)));
    let schedule = rig.keep_warm(&guard, 1).stop_when_idle(secs(150));
    for _ in 0..10 {
        sleep(secs(140)).await;
        assert!(schedule.is_running());
        get(&guard, 1).await.unwrap();
    }
    sleep(secs(270)).await;
    assert!(!schedule.is_running());
}

async fn schedules_started_together_drift_apart(protocol: Protocol) {
    let log = Log::default();
    let (rig, guard) = protocol.set_up(Options::default(), &log.numbers(ms(1)));
    let _schedules: Vec<_> = (0..1000).map(|key| rig.keep_warm(&guard, key)).collect();
    sleep(secs(60)).await;
    let times = log.times();
    assert_eq!((times.len(), log.peak(ms(1))), (2000, 64), "max_background paces the start");
    assert!(times[1900] - times[1100] > secs(2));
}

async fn shutdown_drains_then_cancels(protocol: Protocol) {
    for (refresh_time, took, text) in [(secs(2), secs(2), "v2"), (secs(20), secs(5), "v1")] {
        let origin = Origin::new(move |call, _| {
            after(if call == 2 { refresh_time } else { ms(1) }, Ok(format!("v{call}")))
        });
        let (rig, guard) = protocol.set_up(Options::default(), &origin);
        get(&guard, 1).await.unwrap();
        sleep(secs(61)).await;
        get(&guard, 1).await.unwrap();
        sleep(ms(0)).await;
        let schedule = rig.keep_warm(&guard, 2);

        let began = Instant::now();
        rig.shutdown(secs(5)).await;
        assert_eq!((began.elapsed(), origin.running(), schedule.is_running()), (took, 0, false));
        let calls = origin.calls();
        assert_eq!(get(&guard, 1).await.unwrap(), text);
        rig.shutdown(secs(5)).await;
        sleep(secs(200)).await;
        assert_eq!(origin.calls(), calls, "nothing refreshes");
        assert!(get(&guard, 3).await.is_ok(), "misses are still served");
    }
}

async fn dropping_the_last_handle_leaks_no_task(protocol: Protocol) {
    let origin =
        Origin::new(async |call, _| if call == 1 { Ok(String::new()) } else { pending().await });
    let budget = tower_stampede::OriginBudget::builder().max_concurrent(2).build();
    let (rig, guard) =
        protocol.set_up(Options { budget: Some(budget), ..Options::default() }, &origin);
    get(&guard, 1).await.unwrap();
    sleep(secs(61)).await;
    get(&guard, 1).await.unwrap();
    let schedules = [rig.keep_warm(&guard, 2), rig.keep_warm(&guard, 3)];
    sleep(secs(1)).await;
    assert_eq!(origin.running(), 2);
    drop((rig, guard, schedules));
    sleep(ms(1)).await;
    assert_eq!((origin.running(), Handle::current().metrics().num_alive_tasks()), (0, 0));
}
