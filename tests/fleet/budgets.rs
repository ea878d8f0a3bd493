//! One origin budget for all nodes.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;

use futures_util::future::join_all;
use tokio::time::{Instant, sleep};
use tower_stampede::{OriginBudget, OriginBudgetBuilder, RedisTier};

use crate::relay::Relay;
use crate::rig::*;
use crate::servers::*;

crate::trials!(
    eight_nodes_keep_to_one_rate_and_divide_it_without_redis,
    calls_that_outlast_a_restart_of_redis_still_count,
    one_busy_node_has_the_whole_rate,
    nodes_keep_to_one_max_concurrent,
    the_rate_is_spent_on_callers_that_are_still_there,
);

fn nodes(count: usize, url: &str, budget: OriginBudgetBuilder, origin: &Origin) -> Vec<Svc> {
    let node = |_| {
        let budget = budget.clone().across_fleet(RedisTier::new(url, "quota").unwrap()).build();
        Protocol::Keyed.guard(Options { budget: Some(budget), ..Options::default() }, origin)
    };
    (0..count).map(node).collect()
}

/// Keeps many new keys waiting on each node, until the test ends.
fn keep_busy(nodes: &[Svc]) {
    for (number, node) in nodes.iter().cloned().cycle().take(20 * nodes.len()).enumerate() {
        tokio::spawn(async move {
            for key in number as u32 * 1_000_000.. {
                _ = get(&node, key).await;
            }
        });
    }
}

/// The most calls in any second of the next three, and the mean.
async fn rates(log: &Log) -> (usize, usize) {
    let began = Instant::now();
    sleep(secs(3)).await;
    let times =
        Vec::from_iter(log.times().into_iter().filter(|at| (began..began + secs(3)).contains(at)));
    let in_second =
        |from: &Instant| times.iter().filter(|at| (*from..*from + secs(1)).contains(at)).count();
    (times.iter().map(in_second).max().unwrap(), times.len() / 3)
}

async fn eight_nodes_keep_to_one_rate_and_divide_it_without_redis() {
    let (redis, log) = (Redis::start().await, Log::default());
    let relay = Relay::to(&redis, ms(4)).await;
    let nodes = nodes(8, &relay.url, OriginBudget::builder().per_second(100), &log.numbers(ms(0)));
    keep_busy(&nodes);
    // Each node counts the others once a second.
    sleep(ms(1500)).await;
    for is_cut in [false, true] {
        relay.cut(is_cut);
        let (most, mean) = rates(&log).await;
        println!("eight nodes, cut off {is_cut}: at most {most} calls a second, {mean} on average");
        assert!(most <= 110 && mean >= 90);
    }
}

async fn calls_that_outlast_a_restart_of_redis_still_count() {
    let (mut redis, origin) = (Redis::start().await, Origin::versions(secs(60)));
    let nodes = nodes(4, &redis.url(), OriginBudget::builder().max_concurrent(4), &origin);
    for (key, node) in (900..).zip(&nodes) {
        start(node, key);
    }
    sleep(ms(1500)).await;
    keep_busy(&nodes);
    for _ in 0..2 {
        redis.process.kill();
        redis.restart().await;
        sleep(secs(3)).await;
    }
    assert_eq!(origin.calls(), 4);
}

async fn one_busy_node_has_the_whole_rate() {
    let (redis, log) = (Redis::start().await, Log::default());
    let nodes =
        nodes(3, &redis.url(), OriginBudget::builder().per_second(100), &log.numbers(ms(0)));
    keep_busy(&nodes[..1]);
    let (most, mean) = rates(&log).await;
    assert!(most <= 110 && mean >= 80, "{most} at most, {mean} on average");
}

async fn nodes_keep_to_one_max_concurrent() {
    let (redis, counts) = (Redis::start().await, Arc::<[AtomicUsize; 2]>::default());
    let of_origin = counts.clone();
    let origin = Origin::new(move |_, key| {
        let counts = of_origin.clone();
        async move {
            let [running, most] = &*counts;
            most.fetch_max(running.fetch_add(1, SeqCst) + 1, SeqCst);
            // One call outlasts the lease time, and must keep its place.
            sleep(ms(if key == 0 { 2500 } else { 50 })).await;
            running.fetch_sub(1, SeqCst);
            Ok(String::new())
        }
    });
    let nodes = nodes(
        4,
        &redis.url(),
        OriginBudget::builder().max_concurrent(3).max_wait(secs(60)),
        &origin,
    );
    let answers = join_all((0..100).map(|key| get(&nodes[key as usize % 4], key))).await;
    assert!(answers.iter().all(Result::is_ok));
    assert_eq!(counts[1].load(SeqCst), 3);
    eventually("all places are free", async || {
        redis.run::<usize>("ZCARD stampede:{quota}:calls").await == 0
    })
    .await;
}

async fn the_rate_is_spent_on_callers_that_are_still_there() {
    let (redis, origin) = (Redis::start().await, Origin::versions(ms(0)));
    let nodes = nodes(12, &redis.url(), OriginBudget::builder().per_second(5), &origin);
    let caller = async |key: u32| {
        sleep(ms(30) * key).await;
        tokio::time::timeout(secs(1), get(&nodes[key as usize % 12], key)).await.is_ok()
    };
    let served = join_all((0..100).map(caller)).await.into_iter().filter(|it| *it).count();
    sleep(secs(1)).await;
    assert!(
        served >= 12 && origin.calls() <= served + 3,
        "{} calls served {served}",
        origin.calls()
    );
}
