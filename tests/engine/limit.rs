//! The limit that finds its own level. These print the figures in `docs/cold-start.md`.

use std::time::Duration;

use axum::body::Body;
use futures_util::future::join_all;
use tokio::time::{Instant, sleep};
use tower::ServiceExt;
use tower_stampede::{OriginBudget, StampedeGuardLayer};

use crate::for_every_protocol;
use crate::load::{CHANGES, Figures, Scene, cold_start, random_scene};
use crate::rig::*;

for_every_protocol!(
    a_cold_start_needs_no_budget,
    an_origin_that_scales_is_not_held_back,
    a_patient_batch_is_not_shed,
    the_stats_show_the_limit_and_one_option_turns_it_off,
);

async fn run(protocol: Protocol, scene: Scene, options: Options) -> Figures {
    let rig = protocol.rig(options);
    scene.run(|origin| rig.wrap(origin)).await
}

fn fixed(calls: Option<usize>) -> Options {
    let budget = |calls| {
        OriginBudget::builder().max_concurrent(calls).max_queue(usize::MAX).max_wait(Duration::MAX)
    };
    Options { is_adaptive: false, budget: calls.map(|calls| budget(calls).build()), ..readme() }
}

async fn a_cold_start_needs_no_budget(protocol: Protocol) {
    for is_pool in [false, true] {
        let Figures { served, most_at_once } = run(protocol, cold_start(is_pool), readme()).await;
        println!("{protocol:?}, pool {is_pool}: {served:.3} served, {most_at_once} calls at once");
        assert!(served >= 0.7 && most_at_once <= 300);
    }
}

#[tokio::test(start_paused = true)]
async fn with_no_limit_a_cold_start_floods_the_origin() {
    for is_pool in [false, true] {
        let Figures { served, most_at_once } =
            run(Protocol::Keyed, cold_start(is_pool), fixed(None)).await;
        println!("no limit, pool {is_pool}: {served:.3} served, {most_at_once} calls at once");
        assert!(most_at_once > 5000);
    }
}

async fn an_origin_that_scales_is_not_held_back(protocol: Protocol) {
    let latency =
        |key: u32| ms(if key.wrapping_mul(2_654_435_761) < u32::MAX / 10 { 900 } else { 100 });
    let guard = protocol
        .guard(readme(), &Origin::new(move |_, key| after(latency(key), Ok(String::new()))));
    let mut requests = Vec::new();
    for key in 0..25_000 {
        let (answer, began) = (guard.clone().oneshot(key), Instant::now());
        requests.push(tokio::spawn(async move {
            answer.await.map(|_| began.elapsed() - latency(key)).unwrap()
        }));
        if key % 5 == 4 {
            sleep(ms(1)).await;
        }
    }
    let waits: Vec<_> = join_all(requests).await.into_iter().map(Result::unwrap).collect();
    let (longest, last) =
        (waits.iter().max().unwrap(), waits.iter().rposition(|wait| !wait.is_zero()).unwrap() / 5);
    println!(
        "{protocol:?}, scaling: the longest wait is {longest:?}, and the last begins at {last} ms"
    );
    assert!(*longest < ms(600) && last < 2000);
}

async fn a_patient_batch_is_not_shed(protocol: Protocol) {
    let machines = cold_start(true).machines;
    let scene = Scene {
        machines,
        per_second: 30_000.0,
        keys: None,
        seconds: 1.0,
        patience: 100.0,
        ..cold_start(true)
    };
    assert_eq!(run(protocol, scene, readme()).await.served, 1.0);
}

async fn the_stats_show_the_limit_and_one_option_turns_it_off(protocol: Protocol) {
    let capped =
        Options { budget: Some(OriginBudget::builder().max_concurrent(9).build()), ..readme() };
    for (options, limit) in [(readme(), Some(128)), (capped, Some(9)), (fixed(None), None)] {
        let origin = Origin::versions(secs(1));
        let (rig, guard) = protocol.set_up(options, &origin);
        (0..500).for_each(|key| drop(start(&guard, key)));
        sleep(ms(1)).await;
        assert_eq!((rig.stats().origin_limit, origin.running()), (limit, limit.unwrap_or(500)));
    }
}

#[tokio::test(start_paused = true)]
async fn long_polls_all_begin_and_delay_no_other_route() {
    let began = Instant::now();
    let poll = async move || after(secs(25), began.elapsed().as_millis().to_string()).await;
    let app = axum::Router::new()
        .route("/poll/{id}", axum::routing::get(poll))
        .route("/page/{id}", axum::routing::get(|| after(ms(20), "")))
        .layer(StampedeGuardLayer::http().ttl(secs(60)).build());
    let send =
        |path: String| app.clone().oneshot(http::Request::get(path).body(Body::empty()).unwrap());
    let polls: Vec<_> = (0..1500).map(|id| tokio::spawn(send(format!("/poll/{id}")))).collect();
    for round in 0..200 {
        let sent = Instant::now();
        join_all((0..50).map(|id| send(format!("/page/{round}-{id}")))).await;
        assert_eq!(sent.elapsed(), ms(20));
    }
    let mut last = 0;
    for poll in polls {
        let body =
            axum::body::to_bytes(poll.await.unwrap().unwrap().into_body(), 100).await.unwrap();
        last = last.max(str::from_utf8(&body).unwrap().parse().unwrap());
    }
    println!("the last long poll begins at {last} ms");
    assert!(last < 2000);
}

#[tokio::test(start_paused = true)]
async fn a_crowd_of_long_polls_is_not_held_to_the_few_that_came_before() {
    let origin = Origin::versions(secs(25));
    let guard = Protocol::Keyed.guard(readme(), &origin);
    for key in 0..200 {
        start(&guard, key);
        sleep(secs(1)).await;
    }
    (1000..2500).for_each(|key| drop(start(&guard, key)));
    sleep(secs(3)).await;
    assert_eq!(origin.calls(), 1700);
}

#[tokio::test(start_paused = true)]
async fn an_origin_that_only_becomes_slower_or_comes_back_loses_next_to_nothing() {
    for change in CHANGES {
        let rig = Protocol::Keyed.rig(readme());
        let lost = change.seconds_lost(|origin| rig.wrap(origin)).await;
        println!("{change:?}: {lost:.2} s lost");
        assert!(lost <= 0.1);
    }
}

/// `SCENES=200` runs more of them.
#[tokio::test(start_paused = true)]
async fn on_random_origins_it_is_near_the_best_fixed_limit() {
    let count = std::env::var("SCENES").map_or(12, |it| it.parse().expect("a number in SCENES"));
    let (mut near_best, mut as_good_as_none, mut totals) = (0, 0, [0.0; 3]);
    for scene in (0..count).map(random_scene) {
        let served = async |options| run(Protocol::Keyed, scene, options).await.served;
        let (ours, none) = (served(readme()).await, served(fixed(None)).await);
        let mut best = none;
        for calls in scene
            .machines
            .iter()
            .flat_map(|it| [it.capacity, 2 * it.capacity])
            .filter(|_| none < 0.99)
        {
            best = best.max(served(fixed(Some(calls))).await);
        }
        near_best += u64::from(ours >= 0.9 * best);
        as_good_as_none += u64::from(ours >= none - 0.02);
        totals = [totals[0] + ours, totals[1] + none, totals[2] + best];
    }
    let [ours, none, best] = totals.map(|total| total / count as f64);
    println!(
        "of {count} origins, {near_best} are near the best and {as_good_as_none} as good as no limit"
    );
    println!("served: {ours:.3}; with no limit {none:.3}; with the best fixed limit {best:.3}");
    assert!(ours >= 0.9 * best && ours > none && 6 * near_best >= 5 * count);
    assert!(100 * as_good_as_none >= 95 * count);
}
