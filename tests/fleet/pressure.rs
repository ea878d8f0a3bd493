//! A fleet under steady writes, hung calls and large reads, on a Redis that is distant, full or restricted.

use std::future::pending;
use std::time::Duration;

use futures_util::TryFutureExt;
use futures_util::future::join_all;
use tokio::time::{Instant, interval, sleep, timeout};
use tower_stampede::{RedisTier, StampedeGuardLayer};

use crate::log::lines_during;
use crate::relay::Relay;
use crate::rig::*;
use crate::servers::*;

crate::trials!(
    an_overdue_holder_lets_another_node_call,
    warming_ends_though_another_node_hangs,
    fills_stop_at_maxmemory_and_purges_go_on,
    a_policy_that_would_evict_the_log_is_named,
    a_node_rejoins_under_steady_writes,
    a_page_that_is_written_faster_than_it_is_made_is_still_read,
    a_voided_lease_serves_only_the_nodes_that_asked_before_the_purge,
    time_in_a_nodes_own_queue_is_no_outage,
    steady_purges_by_prefix_delay_no_other_miss,
    writes_to_uncached_urls_on_a_node_that_is_cut_off_empty_no_other,
    a_command_that_the_server_refuses_is_named,
    the_documented_acl_is_enough,
    a_parameter_that_would_be_ignored_is_an_error,
    a_pause_that_one_node_is_told_holds_for_all,
);

fn node(protocol: Protocol, url: &str, origin: &Origin) -> (Rig, Svc) {
    protocol.set_up(Options { redis: Some(url.to_owned()), ..Options::default() }, origin)
}

fn pages(rig: &Rig) -> &StampedeGuardLayer {
    let Rig::Http(guard) = rig else { unreachable!() };
    guard
}

async fn is_up(rig: &Rig, is_up: bool) {
    eventually("the link has changed", async || rig.stats().is_shared_tier_up == Some(is_up)).await;
}

/// Two nodes, of which the first has a call that hangs for good, and that nobody waits for.
async fn beside_a_hung_call(redis: &Redis) -> [(Rig, Svc); 2] {
    let origin =
        Origin::new(async |call, _| if call == 1 { pending().await } else { Ok("page".into()) });
    let options = Options { redis: Some(redis.url()), fill_timeout: ms(500), ..Options::default() };
    let nodes = [(); 2].map(|()| Protocol::Keyed.set_up(options.clone(), &origin));
    let caller = start(&nodes[0].1, 1);
    eventually("the call has begun", async || origin.calls() == 1).await;
    caller.abort();
    nodes
}

async fn an_overdue_holder_lets_another_node_call() {
    let redis = Redis::start().await;
    let [_holder, (_rig, guard)] = beside_a_hung_call(&redis).await;
    eventually("an impatient caller is served", async || {
        timeout(ms(100), get(&guard, 1)).await.is_ok()
    })
    .await;
}

async fn warming_ends_though_another_node_hangs() {
    let redis = Redis::start().await;
    let [_holder, (rig, guard)] = beside_a_hung_call(&redis).await;
    eventually("the key is warm", async || {
        timeout(secs(5), rig.warm(&guard, [1])).await.unwrap().is_complete()
    })
    .await;
}

async fn fills_stop_at_maxmemory_and_purges_go_on() {
    let redis = Redis::with("maxmemory 8mb").await;
    let origin = Origin::new(|call, _| after(ms(0), Ok(format!("{call:0>50000}"))));
    let [(first, guard), (_second, other)] =
        [(); 2].map(|()| node(Protocol::Keyed, &redis.url(), &origin));
    for key in 0..600 {
        get(&guard, key).await.unwrap();
    }
    redis.settled().await;
    let memory: redis::InfoDict = redis.run("INFO memory").await;
    assert!(memory.get::<u64>("used_memory_peak").unwrap() < 12 << 20);
    let old = get(&other, 0).await.unwrap();
    assert_eq!((origin.calls(), first.stats().is_shared_tier_up), (600, Some(true)));
    first.purge(Purge::Key(0)).await;
    eventually("the purge arrives", async || get(&other, 0).await.unwrap() != old).await;
}

async fn a_policy_that_would_evict_the_log_is_named() {
    for (policy, is_named) in
        [("volatile-ttl", true), ("allkeys-random", true), ("allkeys-lru", false)]
    {
        let redis = Redis::with(&format!("maxmemory 50mb\nmaxmemory-policy {policy}")).await;
        let lines = lines_during(async {
            StampedeGuardLayer::http().redis(redis.url(), "test").build().clear().await.unwrap()
        });
        assert_eq!(lines.await.concat().contains(policy), is_named);
    }
}

async fn a_node_rejoins_under_steady_writes() {
    let redis = Redis::start().await;
    let relay = Relay::to(&redis, ms(4)).await;
    let (rig, _) = node(Protocol::Http, &relay.url, &Origin::versions(ms(0)));
    let guard = pages(&rig).clone();
    tokio::spawn(async move {
        let mut ticks = interval(ms(1));
        for number in 0.. {
            ticks.tick().await;
            tokio::spawn(guard.invalidate_path(format!("/{number}")).into_future());
        }
    });
    is_up(&rig, true).await;
    relay.cut(true);
    is_up(&rig, false).await;
    sleep(ms(200)).await;
    relay.cut(false);
    timeout(secs(3), is_up(&rig, true)).await.unwrap();
}

async fn a_page_that_is_written_faster_than_it_is_made_is_still_read() {
    for has_soft_purges in [false, true] {
        let (redis, origin) = (Redis::start().await, Origin::versions(ms(150)));
        let nodes = [(); 3].map(|()| node(Protocol::Keyed, &redis.url(), &origin));
        let read = async |number: u32| {
            sleep(ms(14) * number).await;
            match number % 5 {
                0 => nodes[0].0.purge(Purge::Key(1)).await,
                2 if has_soft_purges => nodes[1].0.purge_softly(Purge::Key(1)).await,
                _ => {}
            }
            let began = Instant::now();
            get(&nodes[number as usize % 3].1, 1).await.unwrap();
            began.elapsed()
        };
        let longest = join_all((0..300).map(read)).await.into_iter().max().unwrap();
        println!(
            "a page that is written 14 times a second: {} calls, longest read {longest:?}",
            origin.calls()
        );
        let purges = if has_soft_purges { 120 } else { 60 };
        assert!(longest < secs(1) && origin.calls() <= purges + 1);
    }
}

async fn a_voided_lease_serves_only_the_nodes_that_asked_before_the_purge() {
    for purge in [Purge::Key(1), Purge::Tag(1)] {
        let (redis, gate) = (Redis::start().await, tokio::sync::watch::Sender::new(0));
        let opened = gate.subscribe();
        let origin = Origin::new(move |call, _| {
            let mut opened = opened.clone();
            async move { Ok(opened.wait_for(|it| *it >= call).await.map(|_| format!("v{call}"))?) }
        });
        let [holder, early, late] = [(); 3].map(|()| node(Protocol::Keyed, &redis.url(), &origin));
        let first = start(&holder.1, 1);
        eventually("the call has begun", async || origin.calls() == 1).await;
        let (waiter, lease) = (start(&early.1, 1), redis.leases().await.remove(0));
        eventually("a node waits", async || redis.run(&format!("HEXISTS {lease} awaited")).await)
            .await;
        late.0.purge(purge).await;
        let newcomer = start(&late.1, 1);
        // A node's questions are answered in order, so the newcomer has asked once this is through.
        late.0.purge(Purge::Tag(2)).await;
        gate.send_replace(1);
        assert_eq!(first.await.unwrap().unwrap(), "v1");
        if let Purge::Key(_) = purge {
            eventually("the waiter has the first call's answer", async || waiter.is_finished())
                .await;
        }
        gate.send_replace(9);
        assert_eq!(newcomer.await.unwrap().unwrap(), "v2");
        for (_, guard) in [&holder, &early] {
            eventually("the old value is gone", async || get(guard, 1).await.unwrap() == "v2")
                .await;
        }
        assert_eq!(origin.calls(), 2);
    }
}

async fn time_in_a_nodes_own_queue_is_no_outage() {
    let redis = Redis::start().await;
    for (namespace, keys, size) in [("large", 60, 1 << 20), ("many", 15_000, 10)] {
        let node = |url: &str| {
            let tier = RedisTier::new(url, namespace).unwrap();
            StampedeGuardLayer::keyed(|key: &u32| Some(*key))
                .ttl(secs(600))
                .shared_tier(tier)
                .build()
        };
        let writer = node(&redis.url());
        for batch in Vec::from_iter(0..keys).chunks(20) {
            join_all(batch.iter().map(|key| writer.insert(*key, "x".repeat(size)))).await;
        }
        redis.settled().await;
        // The relay passes 2 MiB in each delay, so the large values take three times the deadline.
        let (relay, origin) = (Relay::to(&redis, ms(100)).await, Origin::versions(ms(0)));
        // The relay shares this thread, which the many requests keep busy.
        let reader = node(&if size > 10 { relay.url.clone() } else { redis.url() });
        eventually("the link is up", async || reader.stats().is_shared_tier_up == Some(true)).await;
        let guard = tower::Layer::layer(&reader, origin.service.clone());
        join_all((0..keys).map(|key| tokio::spawn(tower::ServiceExt::oneshot(guard.clone(), key))))
            .await;
        assert_eq!((origin.calls(), reader.stats().entries), (0, keys as usize));
    }
}

async fn steady_purges_by_prefix_delay_no_other_miss() {
    let (redis, origin) = (Redis::start().await, Origin::versions(ms(0)));
    let relay = Relay::to(&redis, ms(50)).await;
    let ((near, near_guard), (far, guard)) =
        (node(Protocol::Http, &redis.url(), &origin), node(Protocol::Http, &relay.url, &origin));
    is_up(&far, true).await;
    let purger = pages(&near).clone();
    tokio::spawn(async move {
        loop {
            sleep(ms(20)).await;
            purger.invalidate_prefix("/other/").await.unwrap();
        }
    });
    timeout(secs(3), async {
        for key in 0..10 {
            get(&guard, key).await.unwrap();
        }
    })
    .await
    .unwrap();
    for key in 10..20 {
        let old = get(&near_guard, key).await.unwrap();
        redis.settled().await;
        // The request is on its way to Redis before the purge, and gets there after it.
        let read = start(&guard, key);
        sleep(ms(2)).await;
        pages(&near).invalidate_prefix(format!("/{key}")).await.unwrap();
        read.await.unwrap().unwrap();
        eventually("the purge holds", async || get(&guard, key).await.unwrap() != old).await;
    }
}

async fn writes_to_uncached_urls_on_a_node_that_is_cut_off_empty_no_other() {
    let (redis, origin) = (Redis::start().await, Origin::versions(ms(0)));
    let relay = Relay::to(&redis, Duration::ZERO).await;
    let ((writer, _), (_reader, guard)) =
        (node(Protocol::Http, &relay.url, &origin), node(Protocol::Http, &redis.url(), &origin));
    assert_eq!([get(&guard, 1).await.unwrap(), get(&guard, 0).await.unwrap()], ["v1", "v2"]);
    relay.cut(true);
    is_up(&writer, false).await;
    for number in 2..12_000 {
        assert!(
            pages(&writer).invalidate_path(format!("/{number}")).await.unwrap_err().is_local_only()
        );
    }
    relay.cut(false);
    is_up(&writer, true).await;
    writer.purge(Purge::Key(0)).await;
    eventually("all have arrived", async || get(&guard, 0).await.unwrap() == "v3").await;
    assert_eq!(get(&guard, 1).await.unwrap(), "v1");
}

async fn a_command_that_the_server_refuses_is_named() {
    for (configuration, named) in [
        ("rename-command ZMSCORE \"\"", "Redis 6.2"),
        ("user default on nopass ~* &* +@all -hexists", "HEXISTS"),
        ("user default on nopass ~* resetchannels +@all", "channel"),
    ] {
        let redis = Redis::with(configuration).await;
        let lines = lines_during(async {
            StampedeGuardLayer::http().redis(redis.url(), "test").build().clear().await.unwrap_err()
        });
        let lines = lines.await.concat();
        assert!(lines.contains(named), "{lines}");
    }
}

async fn the_documented_acl_is_enough() {
    let manual = include_str!("../../docs/fleet.md");
    let (redis, origin) = (Redis::start().await, Origin::versions(ms(0)));
    redis.order(manual.lines().find(|line| line.starts_with("ACL SETUSER")).unwrap()).await;
    let url = redis.url().replace("//", "//stampede:PASSWORD@");
    let [(rig, first), (_rig, second)] = [(); 2].map(|()| node(Protocol::Http, &url, &origin));
    assert_eq!([get(&first, 1).await.unwrap(), get(&second, 1).await.unwrap()], ["v1"; 2]);
    rig.purge(Purge::Tag(1)).await;
    eventually("the purge arrives", async || get(&second, 1).await.unwrap() == "v2").await;
    assert!(redis.run::<Vec<redis::Value>>("ACL LOG").await.is_empty());
}

async fn a_parameter_that_would_be_ignored_is_an_error() {
    let error = RedisTier::new("redis://host?ssl=true&db=3", "test").unwrap_err().to_string();
    assert!(error.contains("\"ssl\"") && error.contains("rediss://"), "{error}");
}

async fn a_pause_that_one_node_is_told_holds_for_all() {
    use tower::{Layer, ServiceExt};

    let (redis, calls) = (Redis::start().await, Origin::versions(ms(0)));
    let counted = calls.service.clone();
    let limited = tower::service_fn(move |_: http::Request<String>| {
        let refusal = http::Response::builder().status(429).header("retry-after", "20");
        counted.clone().oneshot(0).map_ok(|_| refusal.body(String::new()).unwrap())
    });
    let nodes = [(); 3].map(|()| StampedeGuardLayer::http().redis(redis.url(), "test").build());
    let ask = async |node: &StampedeGuardLayer| {
        let response = node.layer(limited.clone()).oneshot(http::Request::default()).await.unwrap();
        redis.settled().await;
        assert_eq!(response.status(), 429);
        response.headers()["retry-after"].to_str().unwrap().parse::<u32>().unwrap()
    };
    assert_eq!(ask(&nodes[0]).await, 20);
    sleep(secs(1)).await;
    assert!((10..20).contains(&ask(&nodes[1]).await) && calls.calls() == 1);
    nodes[0].invalidate_path("/").await.unwrap();
    assert_eq!((ask(&nodes[2]).await, calls.calls()), (20, 2));
}
