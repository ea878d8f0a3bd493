//! Function calls and HTTP clients across a fleet.

use std::io::{Error, ErrorKind};

use futures_util::future::join_all;
use tokio::time::{Instant, timeout};
use tower::{Layer, ServiceExt};
use tower_stampede::{Cache, StampedeGuardLayer};

use crate::relay::Relay;
use crate::rig::*;
use crate::servers::*;

crate::trials!(
    an_expected_error_reaches_the_waiters_of_other_nodes,
    a_batch_asks_redis_in_one_round_trip,
    a_fleet_that_finds_a_token_bad_fetches_few_more,
    clients_share_private_responses_only_under_one_identity,
);

async fn node(url: &str) -> Cache<u32, String> {
    let builder =
        Cache::builder().ttl(secs(600)).expect_error(|_| Error::from(ErrorKind::NotFound));
    let cache = builder.redis(url, "test").build();
    eventually("the link is up", async || cache.stats().is_shared_tier_up == Some(true)).await;
    cache
}

fn calls(nodes: &[Cache<u32, String>]) -> u64 {
    nodes.iter().map(|node| node.stats().origin_calls).sum()
}

async fn an_expected_error_reaches_the_waiters_of_other_nodes() {
    let redis = Redis::start().await;
    let url = redis.url();
    let nodes = join_all([(); 3].map(|()| node(&url))).await;
    let load = || after(ms(500), Err(Error::from(ErrorKind::NotFound)));
    for answer in join_all(nodes.iter().map(|node| node.get_with(&1, load))).await {
        assert_eq!(answer.unwrap_err().load_error().unwrap().kind(), ErrorKind::NotFound);
    }
    let none = |_| after(ms(500), Ok::<_, Error>([]));
    for answer in join_all(nodes.iter().map(|node| node.get_many([2], none))).await {
        assert!(answer.unwrap().is_empty());
    }
    assert_eq!(calls(&nodes), 2);
}

async fn a_batch_asks_redis_in_one_round_trip() {
    let redis = Redis::start().await;
    let relay = Relay::to(&redis, ms(300)).await;
    let (near, far) = (node(&redis.url()).await, node(&relay.url).await);
    let load = |text: &'static str| {
        move |keys: Vec<u32>| {
            after(ms(0), Ok::<_, ()>(keys.into_iter().map(move |key| (key, text.to_owned()))))
        }
    };
    near.get_many(0..20, load("near")).await.unwrap();
    redis.settled().await;
    let began = Instant::now();
    let values = far.get_many(0..40, load("far")).await.unwrap();
    assert!(began.elapsed() < ms(600), "{:?}", began.elapsed());
    assert!(values.iter().all(|(key, text)| (text == "near") == (*key < 20)));
    assert_eq!((values.len(), far.stats().shared_tier_hits), (40, 20));

    // Each of two nodes may hold leases that the other's batch wants.
    let other = node(&redis.url()).await;
    let both = join_all([
        near.get_many(Vec::from_iter(100..300), load("a")),
        other.get_many(Vec::from_iter((100..300).rev()), load("b")),
    ]);
    let both = timeout(secs(5), both).await.unwrap();
    assert_eq!(both[0], both[1]);
}

async fn a_fleet_that_finds_a_token_bad_fetches_few_more() {
    let (redis, origin) = (Redis::start().await, Origin::versions(ms(50)));
    let url = redis.url();
    let nodes = join_all([(); 3].map(|()| node(&url))).await;
    let token = async |node: &Cache<u32, String>| {
        let service = origin.service.clone();
        node.get_with(&0, || service.oneshot(0)).await.unwrap()
    };
    assert_eq!(join_all(nodes.iter().map(token)).await, ["v1"; 3]);
    let retries = join_all(nodes.iter().cycle().take(99).map(async |node| {
        node.invalidate_if(&0, |it| it == "v1").await.unwrap();
        token(node).await
    }));
    assert!(retries.await.iter().all(|it| it != "v1"));
    assert!(origin.calls() <= 1 + nodes.len(), "{} calls", origin.calls());
}

async fn clients_share_private_responses_only_under_one_identity() {
    let (redis, origin) = (Redis::start().await, Origin::versions(ms(0)));
    let builder = || StampedeGuardLayer::http_client().redis(redis.url(), "test");
    let grpc =
        || StampedeGuardLayer::grpc_client(["/shop.Catalog/GetProduct"]).redis(redis.url(), "grpc");
    assert!(builder().try_build().unwrap_err().to_string().contains("one_identity()"));
    assert!(grpc().try_build().unwrap_err().to_string().contains("one_backend()"));
    grpc().one_backend().try_build().unwrap();

    let respond = |text| {
        http::Response::builder().header("cache-control", "private, max-age=60").body(text).unwrap()
    };
    let api =
        origin.service.clone().map_request(|_: http::Request<String>| 0).map_response(respond);
    for _ in 0..2 {
        let guard = builder().one_identity().build();
        guard.layer(api.clone()).oneshot(http::Request::default()).await.unwrap();
        redis.settled().await;
    }
    assert_eq!(origin.calls(), 1);
}
