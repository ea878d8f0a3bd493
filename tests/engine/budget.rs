//! The origin budget, and who goes first when it is spent.

use std::future::pending;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use tokio::time::{Instant, sleep, timeout};
use tower_stampede::{OriginBudget, OriginBudgetBuilder};

use crate::for_every_protocol;
use crate::rig::*;

for_every_protocol!(
    concurrent_calls_stay_within_the_limit,
    no_second_has_more_calls_than_the_rate,
    the_key_with_most_waiters_goes_first,
    a_lone_key_does_not_starve_behind_crowds,
    refreshes_yield_to_misses,
    stale_is_served_where_allowed_rather_than_queueing,
    past_the_queues_length_a_request_is_shed_at_once,
    past_the_queues_time_all_waiters_are_shed,
    a_queued_key_whose_waiters_have_left_is_dropped,
    a_queued_key_outlives_its_leader,
    a_leader_that_has_left_no_longer_counts,
    released_waiters_count_against_it,
    time_in_the_queue_is_not_held_against_a_call,
    a_fill_that_needs_another_does_not_wait_for_its_own_permit,
    a_hung_refresh_gives_its_permit_to_a_miss,
);

fn within(budget: OriginBudgetBuilder) -> Options {
    Options { budget: Some(budget.build()), ..Options::default() }
}

fn one_at_a_time() -> OriginBudgetBuilder {
    OriginBudget::builder().max_concurrent(1)
}

fn each_of(
    guard: &Svc,
    keys: impl IntoIterator<Item = u32>,
) -> Vec<tokio::task::JoinHandle<Answer>> {
    keys.into_iter().map(|key| start(guard, key)).collect()
}

async fn concurrent_calls_stay_within_the_limit(protocol: Protocol) {
    let log = Log::default();
    let guard =
        protocol.guard(within(OriginBudget::builder().max_concurrent(4)), &log.numbers(ms(100)));
    let began = Instant::now();
    assert!(!outcomes(each_of(&guard, 0..40)).await.contains(&"error".into()));
    assert_eq!((log.peak(ms(100)), began.elapsed()), (4, secs(1)));
}

async fn no_second_has_more_calls_than_the_rate(protocol: Protocol) {
    for rate in [1, 7, 500, 3000] {
        let log = Log::default();
        let guard =
            protocol.guard(within(OriginBudget::builder().per_second(rate)), &log.numbers(ms(0)));
        let began = Instant::now();
        assert!(!outcomes(each_of(&guard, 0..3 * rate)).await.contains(&"error".into()));
        assert!(log.peak(secs(1)) <= rate as usize && began.elapsed() < ms(3050), "{rate}");
    }
}

#[tokio::test(start_paused = true)]
async fn layers_of_any_protocols_share_one_budget() {
    let (log, options) = (Log::default(), within(OriginBudget::builder().max_concurrent(2)));
    let origin = log.numbers(ms(100));
    let requests = PROTOCOLS
        .into_iter()
        .flat_map(|protocol| each_of(&protocol.guard(options.clone(), &origin), 0..4));
    outcomes(requests.collect()).await;
    assert_eq!((origin.calls(), log.peak(ms(100))), (4 * PROTOCOLS.len(), 2));
}

async fn the_key_with_most_waiters_goes_first(protocol: Protocol) {
    let log = Log::default();
    let guard = protocol.guard(within(one_at_a_time()), &log.numbers(ms(100)));
    let requests = each_of(&guard, [0, 1, 2, 3, 4, 3, 3, 2]);
    let fickle = crowd(&guard, 4, 10);
    sleep(ms(50)).await;
    fickle.iter().for_each(|request| request.abort());
    outcomes(requests).await;
    assert_eq!(log.keys(), [0, 3, 2, 1, 4]);
}

async fn a_lone_key_does_not_starve_behind_crowds(protocol: Protocol) {
    let guard =
        protocol.guard(within(one_at_a_time().max_wait(Duration::MAX)), &Origin::versions(ms(100)));
    let lone = each_of(&guard, [0, 1]).pop().unwrap();
    for key in 2..26 {
        crowd(&guard, key, 5);
        sleep(ms(50)).await;
    }
    assert!(lone.is_finished() && lone.await.unwrap().is_ok());
}

async fn refreshes_yield_to_misses(protocol: Protocol) {
    let log = Log::default();
    let guard = protocol.guard(within(one_at_a_time()), &log.numbers(ms(100)));
    get(&guard, 0).await.unwrap();
    sleep(secs(61)).await;
    each_of(&guard, 1..4);
    for _ in 0..20 {
        sleep(ms(30)).await;
        timeout(ms(0), get(&guard, 0)).await.unwrap().unwrap();
    }
    assert_eq!(log.keys(), [0, 1, 2, 3, 0]);
}

async fn stale_is_served_where_allowed_rather_than_queueing(protocol: Protocol) {
    let options = Options { stale_if_error: Some(secs(600)), ..within(one_at_a_time()) };
    let guard = protocol.guard(options, &Origin::versions(secs(1)));
    get(&guard, 0).await.unwrap();
    sleep(secs(200)).await;
    let busy = start(&guard, 1);
    sleep(ms(1)).await;
    assert_eq!(timeout(ms(0), get(&guard, 0)).await.unwrap().unwrap(), "v1");
    busy.await.unwrap().unwrap();
    assert_eq!(get(&guard, 0).await.unwrap(), "v3");
}

async fn past_the_queues_length_a_request_is_shed_at_once(protocol: Protocol) {
    let guard = protocol.guard(within(one_at_a_time().max_queue(2)), &Origin::versions(ms(100)));
    let admitted = each_of(&guard, [0, 1, 2, 2, 2]);
    sleep(ms(1)).await;
    assert!(timeout(ms(0), get(&guard, 3)).await.unwrap().is_err());
    assert_eq!(outcomes(admitted).await, ["v1", "v3", "v2", "v2", "v2"]);
    assert_eq!(get(&guard, 3).await.unwrap(), "v4");
}

async fn past_the_queues_time_all_waiters_are_shed(protocol: Protocol) {
    let origin = Origin::versions(secs(20));
    let guard = protocol.guard(within(one_at_a_time()), &origin);
    start(&guard, 0);
    let began = Instant::now();
    assert_eq!(outcomes(crowd(&guard, 1, 100)).await, ["error"; 100]);
    assert_eq!((began.elapsed(), origin.calls()), (secs(5), 1));
}

async fn a_queued_key_whose_waiters_have_left_is_dropped(protocol: Protocol) {
    let log = Log::default();
    let guard = protocol.guard(within(one_at_a_time().max_queue(1)), &log.numbers(ms(100)));
    start(&guard, 0);
    let leaving = crowd(&guard, 1, 3);
    sleep(ms(10)).await;
    leaving.iter().for_each(|request| request.abort());
    sleep(ms(10)).await;
    get(&guard, 2).await.unwrap();
    sleep(secs(1)).await;
    assert_eq!(log.keys(), [0, 2]);
}

async fn a_queued_key_outlives_its_leader(protocol: Protocol) {
    let guard = protocol.guard(within(one_at_a_time()), &Origin::versions(ms(100)));
    let requests = each_of(&guard, [0, 1, 1]);
    sleep(ms(10)).await;
    requests[1].abort();
    assert_eq!(outcomes(requests).await[2], "v2");
}

async fn released_waiters_count_against_it(protocol: Protocol) {
    let log = Log::default();
    let origin = log.origin(|_, _| after(ms(100), Ok(PRIVATE.to_owned())));
    let guard = protocol.guard(within(OriginBudget::builder().max_concurrent(5)), &origin);
    for _ in 0..2 {
        assert_eq!(outcomes(crowd(&guard, 1, 50)).await, [PRIVATE; 50]);
    }
    assert_eq!((origin.calls(), log.peak(ms(100))), (100, 5));
}

async fn time_in_the_queue_is_not_held_against_a_call(protocol: Protocol) {
    let origin = Origin::versions(secs(20));
    let guard = protocol.guard(within(one_at_a_time().max_wait(Duration::MAX)), &origin);
    assert_eq!(outcomes(each_of(&guard, [0, 1, 2, 0, 1, 2])).await, ["v1", "v2", "v3"].repeat(2));
    sleep(secs(100)).await;
    assert_eq!(origin.calls(), 3);
}

async fn a_fill_that_needs_another_does_not_wait_for_its_own_permit(protocol: Protocol) {
    let own = Arc::new(OnceLock::new());
    let handle = own.clone();
    let origin = Origin::new(move |_, key| {
        let own = handle.clone();
        async move {
            sleep(ms(10)).await;
            if key == 0 { Ok("end".to_owned()) } else { get(own.get().unwrap(), key - 1).await }
        }
    });
    let guard = own.get_or_init(|| protocol.guard(within(one_at_a_time()), &origin));
    // Key 2 holds the permit. It needs key 1, which is queued already, and that needs key 0.
    assert_eq!(timeout(ms(50), outcomes(each_of(guard, [2, 1]))).await.unwrap(), ["end"; 2]);
}

async fn a_hung_refresh_gives_its_permit_to_a_miss(protocol: Protocol) {
    let origin = Origin::new(
        async |call, _| if call == 2 { pending().await } else { Ok(format!("v{call}")) },
    );
    let guard = protocol.guard(within(one_at_a_time()), &origin);
    for pause in [61, 31] {
        get(&guard, 0).await.unwrap();
        sleep(secs(pause)).await;
    }
    assert_eq!(get(&guard, 1).await.unwrap(), "v3");
}

async fn a_leader_that_has_left_no_longer_counts(protocol: Protocol) {
    let log = Log::default();
    let guard = protocol.guard(within(one_at_a_time()), &log.numbers(ms(100)));
    let mut requests = each_of(&guard, [0, 1, 1, 2, 2]);
    sleep(ms(10)).await;
    requests.remove(1).abort();
    outcomes(requests).await;
    assert_eq!(log.keys(), [0, 2, 1]);
}
