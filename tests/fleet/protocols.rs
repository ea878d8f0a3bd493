//! Each protocol, as several guards in this process with a Redis between them.

use serde::{Deserialize, Serialize};
use tokio::time::sleep;
use tower::{Layer, ServiceExt, service_fn};
use tower_stampede::{OriginBudget, StampedeGuardLayer, WarmOutcome};

use crate::rig::*;
use crate::servers::*;

crate::trials!(
    every_protocol_shares_calls_entries_and_purges,
    every_protocol_shares_failures_and_keeps_private_responses,
    early_and_scheduled_refreshes_are_once_a_fleet,
    shared_hits_spend_no_budget,
    a_body_too_large_to_store_makes_one_call_on_each_node,
    the_link_outlives_the_runtime_that_built_the_guard,
    a_shared_entry_goes_with_its_source,
    a_warmed_page_serves_every_address_on_every_node,
    a_refresh_over_the_budget_is_put_off_and_frees_its_lease,
    stale_stands_in_for_another_nodes_overdue_call,
    a_record_past_its_lifetime_is_no_answer_however_late_it_was_written,
    a_changed_type_is_a_miss,
    servers_that_are_called_by_their_own_addresses_can_share,
    unrelated_writes_do_not_keep_a_tagged_response_from_being_stored,
    channels_are_shared_only_when_declared_one_backend,
    a_malformed_url_is_an_error_that_hides_the_password,
);

fn fleet<const N: usize>(
    protocol: Protocol,
    redis: &Redis,
    options: Options,
    origin: &Origin,
) -> [(Rig, Svc); N] {
    [(); N]
        .map(|()| protocol.set_up(Options { redis: Some(redis.url()), ..options.clone() }, origin))
}

async fn ask_all(nodes: &[(Rig, Svc)], key: u32) -> Vec<String> {
    outcomes(nodes.iter().flat_map(|(_, guard)| crowd(guard, key, 10)).collect()).await
}

async fn every_protocol_shares_calls_entries_and_purges() {
    // One namespace for all, to show that they do not collide. A `Cache` is `keyed`, so it has its own.
    let redis = [Redis::start().await, Redis::start().await];
    for protocol in PROTOCOLS {
        let redis = &redis[usize::from(matches!(protocol, Protocol::Cache))];
        let origin = Origin::versions(ms(20));
        let nodes: [_; 3] = fleet(protocol, redis, Options::default(), &origin);
        assert_eq!(ask_all(&nodes, 1).await, ["v1"; 30]);
        for (purge, expected) in
            [Purge::Key(1), Purge::Tag(1), Purge::All].into_iter().zip(["v2", "v3", "v4"])
        {
            nodes[0].0.purge(purge).await;
            assert_eq!(get(&nodes[0].1, 1).await.unwrap(), expected, "{protocol:?} {purge:?}");
            eventually("the purge arrives", async || ask_all(&nodes, 1).await == [expected; 30])
                .await;
        }
        assert_eq!(nodes[1].0.insert(1, "published").await, WarmOutcome::Stored);
        eventually("the insert arrives", async || ask_all(&nodes, 1).await == ["published"; 30])
            .await;
        let [(newcomer, guard)] = fleet(protocol, redis, Options::default(), &origin);
        assert!(newcomer.warm(&guard, [1]).await.is_complete());
        assert_eq!(origin.calls(), 4);
    }
}

async fn every_protocol_shares_failures_and_keeps_private_responses() {
    for protocol in PROTOCOLS {
        let redis = Redis::start().await;
        let origin = Origin::new(|call, key| {
            after(
                ms(500),
                if key == 1 { Err("down".into()) } else { Ok(format!("{PRIVATE}{call}")) },
            )
        });
        let nodes: [_; 3] = fleet(protocol, &redis, Options::default(), &origin);
        assert_eq!((ask_all(&nodes, 1).await, origin.calls()), (vec!["error".to_owned(); 30], 2));
        assert_eq!(
            ask_all(&nodes, 2).await.into_iter().collect::<std::collections::HashSet<_>>().len(),
            30
        );
    }
}

async fn a_body_too_large_to_store_makes_one_call_on_each_node() {
    let (redis, page) = (Redis::start().await, "x".repeat(200_000));
    let of_origin = page.clone();
    let origin = Origin::new(move |_, _| after(ms(500), Ok(of_origin.clone())));
    let nodes: [_; 3] =
        fleet(Protocol::Http, &redis, Options { bytes: 1 << 20, ..Options::default() }, &origin);
    assert!(ask_all(&nodes, 1).await == vec![page; 30]);
    assert_eq!(origin.calls(), 3);
}

async fn early_and_scheduled_refreshes_are_once_a_fleet() {
    for is_scheduled in [false, true] {
        let (redis, log) = (Redis::start().await, Log::default());
        let options = Options {
            ttl: Some(secs(1)),
            beta: if is_scheduled { 0.0 } else { 3.0 },
            ..Options::default()
        };
        let origin = log.numbers(ms(20));
        let nodes: [_; 4] = fleet(Protocol::Keyed, &redis, options, &origin);
        let _schedules: Vec<_> = nodes
            .iter()
            .filter(|_| is_scheduled)
            .map(|(rig, guard)| rig.keep_warm(guard, 1))
            .collect();
        eventually("five lifetimes pass", async || {
            if !is_scheduled {
                ask_all(&nodes, 1).await;
            }
            origin.calls() >= 5
        })
        .await;
        assert_eq!(log.peak(ms(450)), 1);
    }
}

async fn shared_hits_spend_no_budget() {
    let (redis, origin) = (Redis::start().await, Origin::versions(ms(0)));
    let [(filler, guard)] = fleet(Protocol::Keyed, &redis, Options::default(), &origin);
    assert!(filler.warm(&guard, 0..100).await.is_complete());
    redis.settled().await;
    let budget = Some(OriginBudget::builder().per_second(1).max_queue(0).build());
    let [(_rig, guard)] =
        fleet(Protocol::Keyed, &redis, Options { budget, ..Options::default() }, &origin);
    let answers = outcomes((0..103).map(|key| start(&guard, key)).collect()).await;
    assert_eq!(
        (answers.iter().filter(|answer| *answer == "error").count(), origin.calls()),
        (2, 101)
    );
    redis.settled().await;
}

async fn a_record_past_its_lifetime_is_no_answer_however_late_it_was_written() {
    let (redis, origin) = (Redis::start().await, Origin::versions(ms(50)));
    let options = Options {
        ttl: Some(ms(300)),
        stale_while_revalidate: Some(ms(0)),
        stale_if_error: Some(secs(60)),
        ..Options::default()
    };
    let [(_filler, first), (_newcomer, second)] = fleet(Protocol::Keyed, &redis, options, &origin);
    let request = start(&first, 1);
    eventually("the origin is called", async || origin.calls() == 1).await;
    redis.process.signal("STOP");
    request.await.unwrap().unwrap();
    // Redis's clock cannot be paused.
    sleep(ms(350)).await;
    redis.process.signal("CONT");
    redis.settled().await;
    assert_eq!(get(&second, 1).await.unwrap(), "v2");
}

async fn a_refresh_over_the_budget_is_put_off_and_frees_its_lease() {
    let redis = Redis::start().await;
    let origin = Origin::new(|call, key| after(secs(u64::from(key) * 99), Ok(format!("v{call}"))));
    let budget = Some(OriginBudget::builder().max_concurrent(1).build());
    let [(rig, guard)] =
        fleet(Protocol::Keyed, &redis, Options { budget, ..Options::default() }, &origin);
    let [(_rig, other)] = fleet(Protocol::Keyed, &redis, Options::default(), &origin);
    get(&guard, 0).await.unwrap();
    redis.settled().await;
    let _slow = start(&guard, 1);
    eventually("the budget is spent", async || origin.calls() == 2).await;
    rig.purge_softly(Purge::Key(0)).await;
    assert_eq!(get(&guard, 0).await.unwrap(), "v1");
    eventually("the other node refreshes", async || get(&other, 0).await.unwrap() == "v3").await;
    assert_eq!(rig.stats().origin_calls, 2);
}

async fn stale_stands_in_for_another_nodes_overdue_call() {
    let redis = Redis::start().await;
    let origin =
        Origin::new(|call, _| after(secs(if call == 1 { 0 } else { 99 }), Ok(format!("v{call}"))));
    let options = Options {
        ttl: Some(ms(1)),
        stale_while_revalidate: Some(ms(0)),
        stale_if_error: Some(secs(60)),
        fill_timeout: secs(1),
        ..Options::default()
    };
    let [(_holder, first), (_waiter, second)] = fleet(Protocol::Keyed, &redis, options, &origin);
    get(&first, 1).await.unwrap();
    redis.settled().await;
    sleep(ms(2)).await;
    let _hung = start(&first, 1);
    eventually("the refresh has begun", async || origin.calls() == 2).await;
    assert_eq!((get(&second, 1).await.unwrap().as_str(), origin.calls()), ("v1", 2));
}

async fn servers_that_are_called_by_their_own_addresses_can_share() {
    use catalog::{ProductId, catalog_client::CatalogClient, catalog_server::CatalogServer};
    let (redis, origin) = (Redis::start().await, Origin::versions(ms(0)));
    for pod in ["http://10.0.0.1:50051", "http://10.0.0.2:50051"] {
        let guard = StampedeGuardLayer::grpc(["/shop.Catalog/GetProduct"]).one_backend();
        let guard = guard.ttl(secs(60)).redis(redis.url(), "test").build();
        let server = guard.layer(CatalogServer::new(Shop(origin.service.clone())));
        let mut client = CatalogClient::with_origin(server, pod.parse().unwrap());
        assert_eq!(client.get_product(ProductId { id: 1 }).await.unwrap().get_ref().name, "v1");
        redis.settled().await;
    }
}

async fn unrelated_writes_do_not_keep_a_tagged_response_from_being_stored() {
    let (redis, (open, gate)) = (Redis::start().await, tokio::sync::watch::channel(false));
    let origin = Origin::new(move |_, _| {
        let mut gate = gate.clone();
        async move { gate.wait_for(|is_open| *is_open).await.map(|_| Ok(String::new()))? }
    });
    let [(rig, guard)] = fleet(Protocol::Http, &redis, Options::default(), &origin);
    let (Rig::Http(pages), call) = (&rig, start(&guard, 0)) else { unreachable!() };
    eventually("the call has begun", async || origin.calls() == 1).await;
    for number in 1..=8400 {
        pages.invalidate_path(format!("/{number}")).await.unwrap();
    }
    open.send_replace(true);
    call.await.unwrap().unwrap();
    assert_eq!(rig.stats().entries, 1);
}

async fn a_changed_type_is_a_miss() {
    #[derive(Clone, Serialize, Deserialize)]
    struct Old {
        price: u32,
    }
    #[derive(Clone, Serialize, Deserialize)]
    struct New {
        stock: u32,
    }
    let redis = Redis::start().await;
    let old = StampedeGuardLayer::keyed(|key: &u32| Some(*key))
        .ttl(secs(60))
        .redis(redis.url(), "test")
        .build();
    old.insert(1, Old { price: 5 }).await;
    redis.settled().await;
    let new = StampedeGuardLayer::keyed(|key: &u32| Some(*key))
        .ttl(secs(60))
        .redis(redis.url(), "test")
        .build();
    let answer =
        new.layer(service_fn(async |_| Ok::<_, String>(New { stock: 9 }))).oneshot(1).await;
    assert_eq!((answer.unwrap().stock, new.stats().unreadable_records), (9, 1));
}

async fn channels_are_shared_only_when_declared_one_backend() {
    use catalog::{ProductId, catalog_client::CatalogClient, catalog_server::CatalogServer};
    for (is_declared, second) in [(false, "v2"), (true, "v1")] {
        let (redis, origin) = (Redis::start().await, Origin::versions(ms(0)));
        for expected in ["v1", second] {
            let guard = StampedeGuardLayer::grpc(["shop.Catalog/GetProduct"])
                .ttl(secs(60))
                .redis(redis.url(), "test");
            let guard = if is_declared { guard.one_backend() } else { guard }.build();
            let mut client =
                CatalogClient::new(guard.layer(CatalogServer::new(Shop(origin.service.clone()))));
            assert_eq!(
                client.get_product(ProductId { id: 1 }).await.unwrap().into_inner().name,
                expected
            );
            sleep(ms(0)).await;
            redis.settled().await;
        }
    }
}

async fn a_malformed_url_is_an_error_that_hides_the_password() {
    let build = |url: &str, namespace| StampedeGuardLayer::http().redis(url, namespace).try_build();
    for url in [
        "",
        "secret@host:6379",
        "http://:secret@host",
        "redis://:secret@host:port",
        "redis://:secret@",
        "redis://:secret@a,,b",
        "redis://:secret@host/db",
        "redis://:secret/1@host",
        "redis+sentinel://:secret@host",
        "redis+sentinel://host/shop?password=secret",
    ] {
        let message = build(url, "test").unwrap_err().to_string();
        assert!(message.contains("`redis`") && !message.contains("secret"), "{url}: {message}");
    }
    for namespace in [" ", "{a}", "redis://:secret@host"] {
        assert!(build("redis://host", namespace).unwrap_err().to_string().contains("namespace"));
    }
    let redis = Redis::start().await;
    for url in [
        " REDIS://127.0.0.1:PORT/ ",
        "valkey://127.0.0.1:PORT/0",
        "redis://127.0.0.1:1, 127.0.0.1:PORT",
    ] {
        build(&url.replace("PORT", &redis.port.to_string()), "test")
            .unwrap()
            .clear()
            .await
            .unwrap();
    }
}

async fn the_link_outlives_the_runtime_that_built_the_guard() {
    let (mut redis, origin) = (Redis::start().await, Origin::versions(ms(20)));
    let options = Options { redis: Some(redis.url()), ..Options::default() };
    let build = move || {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        runtime.block_on(async { after(ms(50), Protocol::Keyed.rig(options)).await })
    };
    let rig = std::thread::spawn(build).join().unwrap();
    let (guard, [(other, _)]) = (
        rig.wrap(origin.service.clone()),
        fleet(Protocol::Keyed, &redis, Options::default(), &origin),
    );
    assert_eq!(get(&guard, 1).await.unwrap(), "v1");
    other.purge(Purge::Key(1)).await;
    eventually("the purge arrives", async || get(&guard, 1).await.unwrap() == "v2").await;
    redis.process.kill();
    eventually("the link is down", async || rig.stats().is_shared_tier_up == Some(false)).await;
}

async fn a_shared_entry_goes_with_its_source() {
    let (redis, origin) = (Redis::start().await, Origin::versions(ms(20)));
    let [(prices, price)] = fleet(Protocol::Keyed, &redis, Options::default(), &origin);
    let totals = Origin::new(move |_, key| price.clone().oneshot(key));
    let nodes: [_; 2] = fleet(Protocol::Http, &redis, Options::default(), &totals);
    assert_eq!((ask_all(&nodes, 1).await, totals.calls()), (vec!["v1".to_owned(); 20], 1));
    prices.purge(Purge::Key(1)).await;
    eventually("the totals follow", async || ask_all(&nodes, 1).await == ["v2"; 20]).await;
}

async fn a_warmed_page_serves_every_address_on_every_node() {
    let (redis, calls) = (Redis::start().await, Log::default());
    let request = || http::Request::get("http://shop/");
    for _node in 0..2 {
        let guard =
            StampedeGuardLayer::http().ttl(secs(60)).public().redis(redis.url(), "pages").build();
        let origin = calls.numbers(ms(20)).service;
        let page = async move || get(&origin, 1).await.unwrap();
        let app = axum::Router::new().fallback(page).layer(guard.clone());
        assert!(
            guard.warm(app.clone(), [request().body(String::new()).unwrap()]).await.is_complete()
        );
        let visit = request().header("x-forwarded-for", "203.0.113.7").body(String::new()).unwrap();
        assert_eq!(app.oneshot(visit).await.unwrap().headers()["cache-status"], "stampede; hit");
        redis.settled().await;
    }
    assert_eq!(calls.keys().len(), 1);
}
