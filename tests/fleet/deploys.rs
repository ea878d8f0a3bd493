//! Nodes of different releases on one Redis, and what serde does to keys and values.

use std::collections::HashSet;
use std::hash::Hash;
use std::net::IpAddr;
use std::path::PathBuf;

use axum::body::Body;
use http::{Request, Response};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::time::sleep;
use tower::{Layer, ServiceExt, service_fn};
use tower_stampede::{Builder, Http, Keyed, StampedeGuardLayer};

use crate::log::lines_during;
use crate::rig::*;
use crate::servers::*;

crate::trials!(
    entries_made_under_other_key_rules_are_never_used,
    the_readers_lifetimes_hold_too,
    a_value_of_another_shape_is_a_miss,
    keys_that_serialize_alike_stay_two,
    equal_keys_that_serialize_differently_are_invalidated_together,
    nodes_agree_on_a_value_that_serde_changes,
    versions_have_their_own_entries_and_one_purge,
    services_that_are_wrapped_for_each_request_stay_apart_in_any_order,
);

trait Plain: Serialize + Clone + Send + Sync + 'static {}

impl<T: Serialize + Clone + Send + Sync + 'static> Plain for T {}

type Node<K, V> = StampedeGuardLayer<Keyed<(K, V), K, V>>;

/// A request is a key, and what the origin would answer.
fn builder<K: Plain + Hash + Eq, V: Plain + DeserializeOwned>(
    redis: &Redis,
) -> Builder<Keyed<(K, V), K, V>> {
    StampedeGuardLayer::keyed(|(key, _): &(K, V)| Some(key.clone()))
        .ttl(secs(60))
        .redis(redis.url(), "test")
}

async fn ask<K: Plain + Hash + Eq, V: Plain>(node: &Node<K, V>, key: K, answer: V) -> V {
    let origin = service_fn(|(_, answer)| std::future::ready(Ok::<V, String>(answer)));
    node.layer(origin).oneshot((key, answer)).await.unwrap()
}

/// What a new node gets, once it has told Redis.
async fn ask_anew<K: Plain + Hash + Eq, V: Plain + DeserializeOwned>(
    redis: &Redis,
    key: K,
    answer: V,
) -> V {
    let node = builder(redis).build();
    let got = ask(&node, key, answer).await;
    redis.settled().await;
    got
}

async fn entries_made_under_other_key_rules_are_never_used() {
    let redis = Redis::start().await;
    let page = async |guard: Builder<Http>, tenant: Option<&str>| {
        let guard = guard.ttl(secs(60)).redis(redis.url(), "test").build();
        let echo = service_fn(|request: Request<Body>| {
            let tenant =
                request.headers().get("x-tenant").map_or("nobody", |it| it.to_str().unwrap());
            std::future::ready(Ok::<_, String>(Response::new(tenant.to_owned())))
        });
        let mut request = Request::get("/").body(Body::empty()).unwrap();
        tenant.map(|tenant| request.headers_mut().insert("x-tenant", tenant.parse().unwrap()));
        let body = Body::new(guard.layer(echo).oneshot(request).await.unwrap().into_body());
        redis.settled().await;
        axum::body::to_bytes(body, 99).await.unwrap()
    };
    let http = StampedeGuardLayer::http;
    assert_eq!(page(http().ignore_header(["x-tenant", "x-b"]), Some("ann")).await, "ann");
    assert_eq!(page(http().ignore_header("X-B").ignore_header("x-tenant"), None).await, "ann");
    assert_eq!(page(http().ignore_header("x-b"), None).await, "nobody");
}

async fn the_readers_lifetimes_hold_too() {
    for protocol in PROTOCOLS {
        let redis = Redis::start().await;
        let origin = Origin::versions(ms(0));
        let ask = async |ttl| {
            let (_rig, guard) = protocol.set_up(
                Options { redis: Some(redis.url()), ttl: Some(ttl), ..Options::default() },
                &origin,
            );
            let answer = get(&guard, 1).await.unwrap();
            redis.settled().await;
            answer
        };
        assert_eq!([ask(secs(3600)).await, ask(secs(600)).await], ["v1"; 2]);
        sleep(ms(30)).await;
        assert_eq!(ask(ms(10)).await, "v2", "{protocol:?}");
    }
}

async fn a_value_of_another_shape_is_a_miss() {
    macro_rules! shapes {
        ($($name:ident $fields:tt)+) => {$(
            #[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
            struct $name $fields
        )+};
    }
    shapes!(
        Old { cents: u32, note: Option<u8> }
        Reordered { note: Option<u8>, cents: u64 }
        Added { cents: u32, note: Option<u8>, sale: Option<u8> }
        Renamed { cents: u32, remark: Option<u8> }
        Defaulted { cents: u32, note: Option<u8>, #[serde(default)] is_sold: bool }
        Float { cents: f64, note: Option<u8> }
    );
    async fn is_missed<V: Plain + DeserializeOwned + Default + PartialEq>(
        redis: &Redis,
        key: u8,
    ) -> bool {
        ask_anew(redis, key, Old { cents: 1999, note: Some(1) }).await;
        ask_anew(redis, key, V::default()).await == V::default()
    }
    let redis = Redis::start().await;
    assert!(!is_missed::<Reordered>(&redis, 0).await);
    assert!(is_missed::<Added>(&redis, 1).await && is_missed::<Renamed>(&redis, 2).await);
    assert!(is_missed::<Defaulted>(&redis, 3).await && is_missed::<Float>(&redis, 4).await);

    let set: HashSet<u32> = (0..50).collect();
    ask_anew(&redis, 5, set.clone()).await;
    assert_eq!(ask_anew(&redis, 5, HashSet::new()).await, set, "a set has no order to change");
}

async fn keys_that_serialize_alike_stay_two() {
    #[derive(Clone, PartialEq, Eq, Hash, Serialize)]
    struct Page(u8, #[serde(skip)] u8);

    let redis = Redis::start().await;
    assert_eq!(
        [ask_anew(&redis, Page(1, 1), 1).await, ask_anew(&redis, Page(1, 2), 2).await],
        [1, 2]
    );
    assert_eq!(
        [
            ask_anew(&redis, None::<Option<u8>>, 1).await,
            ask_anew(&redis, Some(None::<u8>), 2).await
        ],
        [1, 2]
    );
}

async fn equal_keys_that_serialize_differently_are_invalidated_together() {
    let (redis, path) = (Redis::start().await, PathBuf::from);
    let [first, second] = [(); 2].map(|()| builder(&redis).build());
    assert_eq!(ask(&first, path("x/y"), 1).await, 1);
    redis.settled().await;
    assert_eq!(ask(&second, path("x/y"), 2).await, 1);
    first.invalidate(&path("x/y/")).await.unwrap();
    assert_eq!(ask(&first, path("x/y"), 3).await, 3);
    eventually("the purge arrives", async || ask(&second, path("x/y"), 3).await == 3).await;
}

async fn nodes_agree_on_a_value_that_serde_changes() {
    #[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
    struct Skipping(u8, #[serde(skip)] u8);
    #[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
    struct Peer {
        address: IpAddr,
    }
    #[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
    struct Flat {
        #[serde(flatten)]
        peer: Peer,
    }

    let redis = Redis::start().await;
    assert_eq!(
        ask_anew(&redis, 1, Skipping(1, 7)).await,
        ask_anew(&redis, 1, Skipping(2, 7)).await
    );
    #[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
    #[serde(untagged)]
    enum Alike {
        Allowed(u8),
        Denied(u8),
    }
    let wide = (1u128, Some(None::<u8>));
    for _ in 0..2 {
        assert_eq!(ask_anew(&redis, 4, Alike::Denied(1)).await, Alike::Denied(1));
        assert_eq!(ask_anew(&redis, 5, wide).await, wide);
    }
    let flat = Flat { peer: Peer { address: [10, 0, 0, 1].into() } };
    let lines = lines_during(async {
        for _ in 0..2 {
            assert_eq!(ask_anew(&redis, 2, Some(None::<u8>)).await, Some(None));
            assert_eq!(ask_anew(&redis, 3, flat.clone()).await, flat);
        }
    });
    let lines = lines.await.concat();
    assert!(lines.contains("Flat` is not shared") && lines.contains("Some(None)"), "{lines}");
    assert_eq!(redis.records().await.len(), 1);
}

async fn versions_have_their_own_entries_and_one_purge() {
    let redis = Redis::start().await;
    let nodes = ["", "a", "b", " a "].map(|version| builder(&redis).version(version).build());
    for (node, (answer, expected)) in nodes.iter().zip([(0, 0), (1, 1), (2, 2), (3, 1)]) {
        assert_eq!(ask(node, 'k', answer).await, expected);
        redis.settled().await;
    }
    nodes[2].invalidate(&'k').await.unwrap();
    for node in &nodes {
        eventually("the purge arrives", async || ask(node, 'k', 9).await == 9).await;
    }
}

async fn services_that_are_wrapped_for_each_request_stay_apart_in_any_order() {
    let redis = Redis::start().await;
    let handle = async |node: &Node<u8, String>, field: &'static str| {
        let (node, request) = (node.clone(), (7, String::new()));
        let handler = tokio::spawn(async move {
            let answer = |text: &str| std::future::ready(Ok::<_, String>(text.to_owned()));
            match field {
                "name" => node.layer(service_fn(move |_| answer("name"))).oneshot(request).await,
                _ => node.layer(service_fn(move |_| answer("mail"))).oneshot(request).await,
            }
        });
        assert_eq!(handler.await.unwrap().unwrap(), field);
        redis.settled().await;
    };
    let [first, second] = [(); 2].map(|()| builder(&redis).build());
    for field in ["name", "mail", "name"] {
        handle(&first, field).await;
    }
    for field in ["mail", "name", "mail"] {
        handle(&second, field).await;
    }
    assert_eq!(second.stats().origin_calls, 1, "only its first request is not shared");
}
